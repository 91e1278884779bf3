//! The table of settings. The builder, the environment variables, `lanewire info` and the docs all derive
//! from it.

pub(crate) mod files;
mod names;
mod sources;
mod values;

use std::{env, path::PathBuf, time::Duration};

pub use sources::SettingSource;
use sources::{Given, Sources};
use values::Value;
pub(crate) use values::{Bytes, Ports, Secret, Selection, Transports, UpTo};

use crate::{
    error::Result,
    redaction::{HIDDEN, impl_debug, redact},
    transport::shm::single_copy::SingleCopyMode,
    wire::{Partition, handshake::Encryption},
};

const PREFIX: &str = "LANEWIRE_";

/// One setting, with the value that a context gave it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// The name of its environment variable.
    pub name: String,
    /// Its value. A secret is never shown.
    pub value: String,
    /// Where that value came from.
    pub source: SettingSource,
    /// Its default value.
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
}

/// Collects settings for a [`Context`](crate::Context). What is set here overrides the environment, which
/// overrides the [files of settings](Self::files).
///
/// ```
/// let context = lanewire::Context::builder().transports("shm").set("peer_timeout", "30s").build()?;
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct ContextBuilder {
    overrides: Vec<(String, String)>,
    defaults: Vec<(String, String)>,
    ignore_environment: bool,
}

/// The builder converts each typed argument to text, so that it is parsed as an environment variable is.
macro_rules! settings {
    ($($name:ident: $kind:ty, from $argument:ty $(as $to_text:ident)?, default $default:literal, $help:literal;)*) => {
        #[derive(Clone, Debug)]
        pub(crate) struct Config {
            $(pub $name: $kind,)*
            pub sources: Sources,
        }

        const NAMES: &[&str] = &[$(stringify!($name)),*];

        impl Config {
            /// `chosen` has at most one value for each setting.
            fn read(chosen: &[&Given], secrets: &[Secret]) -> Result<Self> {
                let given = |name| chosen.iter().copied().find(|given| given.name == name);
                Ok(Self {
                    $($name: parse(given(stringify!($name)), $default, secrets)?,)*
                    sources: Sources(chosen.iter().map(|given| (given.name.clone(), given.source.clone())).collect()),
                })
            }

            pub fn settings(&self) -> Vec<Setting> {
                vec![$(Setting {
                    name: variable(stringify!($name)),
                    value: self.$name.show(),
                    source: self.sources.of(stringify!($name)),
                    default: $default,
                    help: $help,
                }),*]
            }
        }

        impl ContextBuilder {
            $(
                #[doc = concat!($help, "\n\nDefault: `", $default, "`.")]
                pub fn $name(self, value: $argument) -> Self {
                    self.set(stringify!($name), &$(values::$to_text)?(value).to_string())
                }
            )*
        }
    };
}

settings! {
    transports: Transports, from &str, default "all",
        "The transports to use: `all`, a list, or `^list` for all but those. `self` stays on unless `^` names it.";
    devices: Selection, from &str, default "all",
        "The network devices and RDMA ports to use: `all`, a list of names, addresses and CIDR ranges, or `^list`.";
    ports: Option<Ports>, from &str, default "auto",
        "The ports on which tcp and udp receive: `auto` for any, one port, or a range such as `20000-20100`. Each worker takes one TCP port, and a UDP port on each address that it uses. A listener on port 0 takes one too.";
    secret: Secret, from &str, default "",
        "The secret that both sides of a `host:port` connection must hold. Listening and dialling need one. Under torchrun, it also keeps others from posing as a rank.";
    partition: Partition, from &str, default "0x7fff:full",
        "The partition key, with or without its top bit, and `:limited` for limited membership. Peers need the same key, and one of them full membership. If it is not set, an InfiniBand port uses the first key of which it is a full member, or the default key with a peer that lacks that one.";
    encrypt: Encryption, from bool, default "auto",
        "What is encrypted and authenticated on tcp and udp: with `auto` all that leaves the host, with `1` everything, and with `0` nothing. `1` also refuses verbs. The stricter of two peers' settings applies.";
    service_level: UpTo<15>, from u8, default "0",
        "The service level of verbs packets.";
    traffic_class: Option<UpTo<255>>, from u8, default "auto",
        "The traffic class of verbs packets. On RoCE v2 it is four times the DSCP, plus the two ECN bits. `auto` is the port's own class there, or else 106, and 0 on other fabrics.";
    gid_index: Option<UpTo<255>>, from u8, default "auto",
        "The slot of the GID to use on each RDMA port. `auto` prefers RoCE v2, and an address in the peer's subnet.";
    relaxed_ordering: Option<bool>, from bool, default "auto",
        "Whether an RDMA adapter's writes may pass each other on the PCIe bus. `auto` allows it on AMD's processors from Zen on, which need it for their full bandwidth.";
    register_from: Bytes, from usize, default "256K",
        "The size from which verbs registers a buffer for one transfer. A shorter one is copied, unless it lies in a region.";
    stats: bool, from bool, default "0",
        "Print each lane's counters on standard error when a worker closes.";
    peer_timeout: Duration, from Duration as nanoseconds, default "10s",
        "The time within which a silent network makes a peer count as lost. A peer that only computes is never lost.";
    connect_timeout: Duration, from Duration as nanoseconds, default "60s",
        "How long wireup waits for a peer whose host took the connection but whose process does not answer, and how long a job waits for all its ranks.";
    close_timeout: Duration, from Duration as nanoseconds, default "10s",
        "How long closing waits for accepted sends to be delivered.";
    unmatched_budget: Bytes, from usize, default "256M",
        "The most memory that a worker spends on payloads that nothing has asked for yet. A shared worker's inboxes may hold as much again.";
    send_queue: Bytes, from usize, default "4M",
        "The copied data that may wait for one peer before senders meet back-pressure.";
    eager_limit: Option<Bytes>, from usize, default "auto",
        "The longest message that is sent before its receive is posted. `auto` derives it from the lane's costs.";
    single_copy: SingleCopyMode, from &str, default "auto",
        "How messages of over 32 KiB in ordinary memory move within a host: `off` through the ring, `receiver` by one cross-process copy, and `both` by one that the sender shares. `auto` measures whether `both` or `off` is faster. The ring is used where the kernel denies such copies. With `off`, device memory is never mapped either.";
    max_allocation: Bytes, from usize, default "16G",
        "The longest payload for which the library itself allocates a buffer, and the largest region or message buffer that it allocates.";
    spin: Duration, from Duration as nanoseconds, default "200us",
        "How long a blocking call polls without result before it sleeps. While sleeps keep ending soon, this grows up to 16-fold. A shared worker's driver and the provider's blocking reads poll as long, without the growth.";
}

impl Config {
    /// Whether any source gives this setting a value.
    pub fn is_set(&self, name: &str) -> bool {
        self.sources.0.iter().any(|(given, _)| given == name)
    }
}

fn variable(name: &str) -> String {
    format!("{PREFIX}{}", name.to_ascii_uppercase())
}

/// A setting's name as the table has it, from any of its spellings.
fn plain_name(name: &str) -> String {
    let name = name.trim().to_ascii_uppercase().replace('-', "_");
    name.strip_prefix(PREFIX).unwrap_or(&name).to_ascii_lowercase()
}

fn parse<T: Value>(given: Option<&Given>, default: &str, secrets: &[Secret]) -> Result<T> {
    let Some(Given { name, value, source }) = given else {
        return T::parse(default).map_err(|why| SettingSource::Default.error(&why));
    };
    let text = values::unquote(value);
    T::parse(text).map_err(|why| {
        // The parser's reason may quote a fragment of the value, in which a credential is no longer
        // recognisable.
        source.error(&match secrets.iter().any(|secret| secret.is_shown_by(text)) || redact(text) != text {
            true => format!("{}={HIDDEN}: the value holds an address, a key or the secret", variable(name)),
            false => format!("{}={text:?}: {why}", variable(name)),
        })
    })
}

impl ContextBuilder {
    /// Sets any setting from text, as its environment variable would. The `LANEWIRE_` prefix is optional.
    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.overrides.push((plain_name(name), value.into()));
        self
    }

    /// Replaces a setting's default. Unlike with [`set`](Self::set), the environment and the files override it.
    pub fn set_default(mut self, name: &str, value: &str) -> Self {
        self.defaults.push((plain_name(name), value.into()));
        self
    }

    /// Starts from the defaults, and ignores the environment and the files of settings.
    pub fn ignore_environment(self) -> Self {
        Self { ignore_environment: true, ..self }
    }

    /// The files of settings that [`build`](Self::build) looks for: the site's, and then the user's, which overrides it.
    /// They are `/etc/lanewire.conf` and `~/.config/lanewire.conf`, unless `LANEWIRE_SITE_FILE` and `LANEWIRE_USER_FILE`
    /// name others.
    pub fn files(&self) -> Vec<PathBuf> {
        self.places().into_iter().map(|place| place.path).collect()
    }

    fn places(&self) -> Vec<files::Place> {
        if self.ignore_environment { Vec::new() } else { files::places() }
    }

    /// The settings' variables, except those that the builder overrides.
    fn environment(&self) -> Result<Vec<Given>> {
        let is_read =
            |name: &&&str| !self.ignore_environment && self.overrides.iter().all(|(set, _)| set != **name);
        let read = |name: &&str| {
            let source = SettingSource::Environment;
            Some(match env::var_os(variable(name))?.into_string() {
                Ok(value) => Ok(Given { name: name.to_string(), value, source }),
                Err(_) => Err(source.error(&format!("{} is not valid UTF-8", variable(name)))),
            })
        };
        NAMES.iter().filter(is_read).filter_map(read).collect()
    }

    /// What each source gives, from the weakest source to the strongest.
    fn layers(&self) -> Result<Vec<Vec<Given>>> {
        let layer = |pairs: &[(String, String)], source: SettingSource| {
            pairs.iter().cloned().map(|(name, value)| Given { name, value, source: source.clone() }).collect()
        };
        let mut layers = vec![layer(&self.defaults, SettingSource::Default)];
        for place in self.places() {
            layers.push(place.read()?);
        }
        layers.extend([self.environment()?, layer(&self.overrides, SettingSource::Builder)]);
        Ok(layers)
    }

    /// The secrets of all sources that can be read, so that the command can hide them. It is not API.
    #[doc(hidden)]
    pub fn secrets_to_hide(&self) -> Vec<String> {
        let given = self.layers().into_iter().flatten().flatten();
        given
            .filter(|given| given.name == "secret")
            .map(|given| values::unquote(&given.value).into())
            .collect()
    }

    pub(crate) fn config(&self) -> Result<Config> {
        let layers = self.layers()?;
        // An empty value leaves the choice to the weaker sources.
        let has_value = |given: &&Given| !values::unquote(&given.value).is_empty();
        let all = || layers.iter().flatten().filter(has_value);
        // A secret that is overridden must stay hidden too.
        let secrets = all().filter(|given| given.name == "secret");
        let secrets: Vec<_> =
            secrets.map(|given| Secret(Some(values::unquote(&given.value).into()))).collect();
        self.check_names(&secrets)?;
        // A bad line is reported even while it is overridden, so that its author sees it and not only other users.
        for line in all().filter(|given| matches!(given.source, SettingSource::File { .. })) {
            Config::read(&[line], &secrets)?.check_timeouts()?;
        }
        let strongest = |name: &&str| {
            let lasts = layers.iter().filter_map(|layer| layer.iter().rfind(|given| given.name == *name));
            lasts.rev().find(has_value)
        };
        let config = Config::read(&NAMES.iter().filter_map(strongest).collect::<Vec<_>>(), &secrets)?;
        config.check_timeouts().map(|()| config)
    }
}

impl Config {
    /// Elsewhere 0 often means "never"; here it would fail every connection.
    fn check_timeouts(&self) -> Result<()> {
        for (name, time) in [("peer_timeout", self.peer_timeout), ("connect_timeout", self.connect_timeout)] {
            if time.is_zero() {
                let text =
                    format!("{} must be more than 0; to wait long, write a time such as 24h", variable(name));
                return Err(self.sources.of(name).error(&text));
            }
        }
        Ok(())
    }
}

impl_debug!(ContextBuilder, |self| { set: Vec::from_iter(self.overrides.iter().map(|(name, _)| name)), .. });
