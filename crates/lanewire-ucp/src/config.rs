//! UCX's settings. Those that choose transports, devices, ports and InfiniBand's paths become Lanewire's, and the others are ignored.

use std::{collections::BTreeMap, env, ffi::c_char};

use lanewire::ContextBuilder;
use lanewire_ffi::with_translated;

use crate::{
    abi::*,
    boundary::{quietly, status, text_at, write_to},
};

const TRANSLATED: [(&str, &str); 7] = [
    ("TLS", "TRANSPORTS"),
    ("NET_DEVICES", "DEVICES"),
    ("TCP_PORT_RANGE", "PORTS"),
    ("IB_PKEY", "PARTITION"),
    ("IB_SL", "SERVICE_LEVEL"),
    ("IB_TRAFFIC_CLASS", "TRAFFIC_CLASS"),
    ("IB_GID_INDEX", "GID_INDEX"),
];

/// The values by name, without the prefix `UCX_`.
#[derive(Clone)]
pub struct Config(BTreeMap<String, String>);

impl Config {
    /// With a `prefix`, `UCX_PREFIX_NAME` and `PREFIX_UCX_NAME` override `UCX_NAME`.
    pub fn read(prefix: Option<&str>) -> Self {
        let mut values = BTreeMap::from([("TLS".into(), "all".into()), ("NET_DEVICES".into(), "all".into())]);
        let own = prefix.into_iter().flat_map(|prefix| [format!("UCX_{prefix}_"), format!("{prefix}_UCX_")]);
        for start in ["UCX_".into()].into_iter().chain(own) {
            let variables = env::vars_os().filter_map(|(name, value)| {
                Some((name.to_str()?.strip_prefix(&start)?.into(), value.into_string().ok()?))
            });
            values.extend(variables);
        }
        Self(values)
    }

    /// A `LANEWIRE_` variable takes the place of the UCX setting that corresponds to it.
    pub fn builder(&self) -> ContextBuilder {
        let value = |name: &str| self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty());
        let mut builder = lanewire_ffi::builder();
        for (theirs, ours) in TRANSLATED {
            let translated = match (theirs, value(theirs)) {
                (_, None | Some("auto")) | ("TCP_PORT_RANGE", Some("0")) => continue,
                ("TLS", Some(list)) => transports(list),
                (_, Some(value)) => value.into(),
            };
            // `all` is UCX's default, which must not override the files of settings.
            if translated != "all" {
                builder = with_translated(builder, ours, &translated);
            }
        }
        builder
    }

    /// The translated settings that are not at their defaults, as errors name only their counterparts.
    pub fn origins(&self) -> String {
        let origin = |(theirs, ours): &(&str, &str)| {
            let value = self.0.get(*theirs).filter(|value| !["", "all", "auto"].contains(&value.trim()))?;
            Some(format!("\n  UCX_{theirs}={value} stands for LANEWIRE_{ours}, unless that is set"))
        };
        TRANSLATED.iter().filter_map(origin).collect()
    }
}

/// Translates a value of `UCX_TLS`. Those for GPUs are left out, as every transport here carries device memory.
fn transports(list: &str) -> String {
    /// Each of Lanewire's transports, the names that stand for all that UCX has of its kind, and those of its parts.
    const KINDS: [(&str, &[&str], &[&str]); 4] = [
        ("self", &["self"], &[]),
        ("shm", &["sm", "shm", "mm"], &["posix", "sysv", "cma", "knem", "xpmem"]),
        ("tcp", &["tcp"], &[]),
        ("verbs", &["ib", "rc"], &["rc_", "ud", "dc"]),
    ];
    let (excludes, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    let names: Vec<_> =
        list.split(',').map(|name| name.trim().trim_start_matches('\\').to_lowercase()).collect();
    let names: Vec<_> = names.iter().map(|name| name.split(':').next().unwrap_or(name)).collect();
    let others = ["all", "cuda", "rocm", "gdr_copy", "ze", "gaudi", "gga", "srd", "ugni"];
    let known = || KINDS.iter().flat_map(|kind| kind.1.iter().chain(kind.2)).chain(&others);
    for name in names.iter().filter(|name| !name.is_empty() && !known().any(|it| name.starts_with(it))) {
        lanewire_ffi::print(&format_args!("UCX_TLS: {name:?} is no transport; use sm, tcp, rc, self or all"));
    }
    let is_named = |(_, whole, parts): &&(&str, &[&str], &[&str])| {
        names.iter().any(|name| {
            whole.contains(name) || (!excludes && parts.iter().any(|part| name.starts_with(part)))
        })
    };
    let named: Vec<_> = KINDS.iter().filter(is_named).map(|kind| kind.0).collect();
    match (excludes, named.join(",")) {
        (false, _) if names.contains(&"all") => "all".into(),
        (false, named) if named.is_empty() => "self".into(),
        (false, named) => named,
        (true, named) if named.is_empty() => "all".into(),
        // UCX has no udp, so whoever leaves out tcp expects no sockets to be used.
        (true, named) => format!("^{}", named.replace("tcp", "tcp,udp")),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_read(
    prefix: *const c_char,
    _file: *const c_char,
    out: *mut *mut Config,
) -> i8 {
    status(|| {
        // SAFETY: the crate's contract.
        unsafe { out.write(Box::into_raw(Box::new(Config::read(text_at(prefix).as_deref())))) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(_config: Option<Box<Config>>) {}

/// Any name is accepted, as programs such as UCC give up if one of UCX's many tuning settings is refused.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_modify(config: &mut Config, name: *const c_char, value: *const c_char) -> i8 {
    status(|| {
        // SAFETY: the crate's contract.
        let (name, value) = unsafe { text_at(name).zip(text_at(value)) }.ok_or(UCS_ERR_INVALID_PARAM)?;
        config.0.insert(name, value);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_print(
    config: &Config,
    stream: *mut libc::FILE,
    _title: *const c_char,
    _flags: u32,
) {
    quietly(|| {
        let lines: String = config.0.iter().map(|(name, value)| format!("UCX_{name}={value}\n")).collect();
        // SAFETY: the crate's contract.
        unsafe { write_to(stream, &lines) }
    });
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_settings_of_infiniband_are_translated() {
        let given = [
            ("IB_PKEY", "0x8012"),
            ("IB_SL", " 3"),
            ("IB_TRAFFIC_CLASS", "106"),
            ("IB_GID_INDEX", "5"),
            ("TLS", "self"),
        ];
        let settings = |given: &[(&str, &str)]| {
            let config =
                super::Config(given.iter().map(|&(name, value)| (name.into(), value.into())).collect());
            let all = config.builder().devices("lo").build().unwrap().settings();
            let value =
                |name| all.iter().find(|it| it.name == format!("LANEWIRE_{name}")).unwrap().value.clone();
            ["PARTITION", "SERVICE_LEVEL", "TRAFFIC_CLASS", "GID_INDEX"].map(value)
        };
        assert_eq!(settings(&given), ["0x0012:full", "3", "106", "5"]);
        assert_eq!(
            settings(&[("IB_PKEY", "auto"), ("IB_SL", "auto"), ("TLS", "self")]),
            settings(&given[4..])
        );
    }

    #[test]
    fn only_what_the_user_gave_overrides_the_files() {
        use lanewire::SettingSource::{Builder, Default};
        let given = [("TLS", "self"), ("NET_DEVICES", "all")];
        let config = super::Config(given.iter().map(|&(name, value)| (name.into(), value.into())).collect());
        let all = config.builder().build().unwrap().settings();
        let find = |name| all.iter().find(|it| it.name == format!("LANEWIRE_{name}")).unwrap();
        let sources = ["TRANSPORTS", "DEVICES", "PEER_TIMEOUT"].map(|name| find(name).source.clone());
        assert_eq!((sources, &*find("PEER_TIMEOUT").value), ([Builder, Default, Default], "120s"));
    }

    #[test]
    fn lists_of_transports_are_translated() {
        for (ucx, ours) in [
            ("all", "all"),
            ("sm,self", "self,shm"),
            (" posix , TCP", "shm,tcp"),
            ("rc_x,ud:aux,cuda_copy", "verbs"),
            ("\\dc_mlx5,sysv", "shm,verbs"),
            ("cuda", "self"),
            ("^cma,ud,cuda_ipc", "all"),
            ("^tcp", "^tcp,udp"),
            ("^sm,ib", "^shm,verbs"),
        ] {
            assert_eq!(super::transports(ucx), ours, "{ucx}");
        }
    }
}
