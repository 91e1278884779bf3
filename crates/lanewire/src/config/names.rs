//! Detects misspelt setting names, and suggests the setting that was meant.

use std::env;

use strsim::osa_distance as distance;

use super::{ContextBuilder, NAMES, PREFIX, Secret, files, variable};
use crate::{
    error::{Error, ErrorKind, Result},
    redaction::HIDDEN,
};

/// Not settings, but Lanewire or its command reads them.
pub const OTHER_VARIABLES: [&str; 3] = ["LANEWIRE_LOG", files::SITE_VARIABLE, files::USER_VARIABLE];
/// Words that people add to a name, as in `ENABLE_STATS`, `NET_DEVICES` or `PEER_TIMEOUT_MS`.
const FILLER_WORDS: &[&str] = &[
    "bytes", "disable", "enable", "enabled", "key", "mode", "ms", "net", "no", "sec", "seconds", "secs",
    "size", "us", "use",
];
/// Two words count as alike if one is a prefix of the other, and both are at least this long.
const SHORTEST_STEM: usize = 4;
/// Longer than any plausible misspelling of a setting, and shorter than a worker's address.
const LONGEST_NAME: usize = 32;

impl ContextBuilder {
    /// The sorted names of the environment's `LANEWIRE_` variables that Lanewire does not read. A name that
    /// is close to a setting's makes [`build`](Self::build) fail. The others are ignored.
    pub fn unknown_variables(&self) -> Vec<String> {
        let mut names: Vec<_> = self.foreign_variables().filter(|name| has_prefix(name)).collect();
        names.sort();
        names
    }

    /// Rejects misspelt settings, which would otherwise be ignored without the user knowing.
    pub(super) fn check_names(&self, secrets: &[Secret]) -> Result<()> {
        let unknown = self
            .overrides
            .iter()
            .chain(&self.defaults)
            .map(|(name, _)| name.as_str())
            .find(|name| !NAMES.contains(name));
        let misspelt = |name: String| Some((variable(variable_meant_by(&name)?), name));
        let text = if let Some(name) = unknown {
            // The name may be a credential that was passed by mistake. Its case has been changed, so `redact`
            // may no longer recognise it.
            let is_secret = secrets.iter().any(|secret| secret.is_shown_by(name));
            let name = if name.len() > LONGEST_NAME || is_secret { HIDDEN } else { name };
            match setting_meant_by(name) {
                Some(meant) => format!("{name:?}; did you mean {meant:?} ({})?", variable(meant)),
                None => format!("{name:?}; the settings are {}", NAMES.join(", ")),
            }
        } else if let Some((meant, name)) = self.foreign_variables().find_map(misspelt) {
            format!("{name:?}; did you mean {meant}? Rename that variable, or unset it")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Config, format!("there is no setting {text}")))
    }

    /// The names of the non-empty environment variables that Lanewire does not read.
    fn foreign_variables(&self) -> impl Iterator<Item = String> {
        let variables = (!self.ignore_environment).then(env::vars_os).into_iter().flatten();
        let names = variables
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, _)| name.to_string_lossy().into_owned());
        let known: Vec<_> =
            NAMES.iter().map(|name| variable(name)).chain(OTHER_VARIABLES.map(Into::into)).collect();
        names.filter(move |name| !known.contains(name))
    }
}

fn has_prefix(name: &str) -> bool {
    name.get(..PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
}

fn words(name: &str) -> Vec<String> {
    let words = name.split(|letter: char| !letter.is_alphanumeric());
    words.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

/// The setting that an environment variable probably means. The prefix too may be misspelt, split, or joined
/// to the rest.
fn variable_meant_by(name: &str) -> Option<&'static str> {
    let (words, prefix) = (words(name), words(PREFIX).concat());
    let is_prefix = |&count: &usize| distance(&words[..count].concat(), &prefix) <= 1;
    match (1..words.len().min(3)).find(is_prefix) {
        Some(count) => setting_meant_by(&words[count..].join("_")),
        None => setting_meant_by(words.join("_").strip_prefix(&prefix)?),
    }
}

pub fn setting_meant_by(name: &str) -> Option<&'static str> {
    // The plural of `copy`, as in the counter `single_copies`, is too many edits away otherwise.
    let mut given = words(&name.to_lowercase().replace("copies", "copy"));
    given.retain(|word| !FILLER_WORDS.contains(&word.as_str()));
    // Kubernetes sets `LANEWIRE_PORT` for a service of that name.
    if given == ["port"] {
        return None;
    }
    let is_like = |one: &String, other: &String| {
        let shares_stem = one.starts_with(other.as_str()) || other.starts_with(one.as_str());
        (shares_stem && one.len().min(other.len()) >= SHORTEST_STEM) || distance(one, other) <= 1
    };
    let closeness = |&setting: &&'static str| {
        let wanted = words(setting);
        let edits = distance(&given.concat(), &wanted.concat());
        let has_like_words = given.len() == wanted.len()
            && wanted.iter().all(|word| given.iter().any(|own| is_like(own, word)));
        // Two edits would turn a short name into other common ones, such as `STATS` into `STATIC`.
        (has_like_words || edits <= if setting.len() < 8 { 1 } else { 2 }).then_some((edits, setting))
    };
    NAMES.iter().filter_map(closeness).min().map(|(_, setting)| setting)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_misses_lead_to_their_setting() {
        for (meant, names) in [
            ("encrypt", "ENCRYPTION ENCRYPTED ENCRPYT ENCRIPT ENABLE_ENCRYPTION _ENCRYPT encrypt"),
            ("transports", "TRANSPORT TRASNPORT"),
            ("devices", "DEVICE NET_DEVICES"),
            ("secret", "SECRETS SECERT SECRET_KEY"),
            ("stats", "STAT"),
            ("connect_timeout", "CONNECTION_TIMEOUT CONN_TIMEOUT CONNECTTIMEOUT CONNECT_TIME_OUT"),
            ("peer_timeout", "TIMEOUT_PEER PEER_TIMEOUT_MS PEER-TIMEOUT"),
            ("max_allocation", "MAX_ALLOC"),
            ("gid_index", "GID_IDX"),
            ("single_copy", "SINGLE_COPIES"),
        ] {
            for name in names.split(' ') {
                assert_eq!(variable_meant_by(&format!("LANEWIRE_{name}")), Some(meant), "{name}");
            }
        }
        for name in [
            "lanewire_encrypt",
            "LANWIRE_ENCRYPT",
            "LANE_WIRE_ENCRYPT",
            "LANEWIREENCRYPT",
            "\u{feff}LANEWIRE_ENCRYPT ",
        ] {
            assert_eq!(variable_meant_by(name), Some("encrypt"), "{name}");
        }
        NAMES.iter().for_each(|&name| assert_eq!(setting_meant_by(name), Some(name)));
    }

    #[test]
    fn the_variables_of_scripts_modules_and_kubernetes_are_no_near_misses() {
        let names = "LOG TEST_PEER_OF PEERS_ISOLATED HOME ROOT DIR BIN LIB STATIC VERSION SERVER SECRET_FILE CONNECT PEER \
            KEY PORT SERVICE_HOST SERVICE_PORT PORT_7000_TCP";
        for name in names.split_whitespace().map(|name| format!("LANEWIRE_{name}")) {
            assert_eq!(variable_meant_by(&name), None, "{name}");
        }
        for name in [
            "",
            "_",
            "LANEWIRE",
            "LANEWIRE_",
            "ENCRYPT",
            "UCX_NET_DEVICES",
            "MY_LANEWIRE_SECRET",
            "LINEWIDTH_STATS",
        ] {
            assert_eq!(variable_meant_by(name), None, "{name}");
        }
    }
}
