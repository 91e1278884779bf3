//! Settings as users type them, and the page that lists them.

use std::{env, ffi::OsStr, fs, os::unix::ffi::OsStrExt, path::Path, process::Command, time::Duration};

use lanewire::{Context, ContextBuilder, ErrorKind};

fn defaults() -> ContextBuilder {
    Context::builder().ignore_environment()
}

fn value(context: &Context, name: &str) -> String {
    let variable = format!("LANEWIRE_{}", name.to_uppercase());
    context.settings().into_iter().find(|setting| setting.name == variable).unwrap().value
}

#[track_caller]
fn assert_read_as(name: &str, spellings: &[&str], expected: &str) {
    for text in spellings {
        assert_eq!(value(&defaults().set(name, text).build().unwrap(), name), expected, "{text:?}");
    }
}

#[track_caller]
fn assert_refused(settings: ContextBuilder, parts: &[&str]) {
    let error = settings.build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
}

#[test]
fn transports_are_all_a_list_or_all_but_a_list() {
    let cases: [(&[&str], &[&str]); 7] = [
        (&["all", "ALL", "", "  "], &["self", "shm", "tcp", "udp"]),
        (&["tcp,shm", "Sm, TCP ,self", "shm tcp", "\"shm\", \"tcp\"", "^udp"], &["self", "shm", "tcp"]),
        (
            &["shm", "sm", "posix", "sysv", "cma", " SHM\r\n", "'shm'", "\u{feff}shm", "shm,", "^tcp,udp"],
            &["self", "shm"],
        ),
        (&["tcp", "tcp,tcp"], &["self", "tcp"]),
        (&["^shm", "^ sm", "\"^POSIX\"", "UDP,tcp"], &["self", "tcp", "udp"]),
        (&["self", "^shm,tcp,udp", "^shm,^tcp,^udp"], &["self"]),
        (&["^self"], &["shm", "tcp", "udp"]),
    ];
    for (spellings, expected) in cases {
        for text in spellings {
            let context = defaults().devices("127.0.0.1").transports(text).build().unwrap();
            let transports: Vec<_> = context.resources().iter().map(|resource| resource.transport).collect();
            assert_eq!(transports, expected, "{text:?}");
        }
    }
}

#[test]
fn devices_are_names_addresses_or_ranges() {
    let has_loopback = |devices| {
        let context = defaults().devices(devices).build().unwrap();
        assert!(context.resources().iter().any(|resource| resource.name == "shm/memory"), "{devices:?}");
        context.resources().iter().any(|resource| resource.ip == Some([127, 0, 0, 1].into()))
    };
    for devices in
        ["all", "lo", " LO ", "\"lo\"", "127.0.0.1", "127.0.0.0/8", "127.9.9.9/8", "::1, lo", "^::/0"]
    {
        assert!(has_loopback(devices), "{devices:?}");
    }
    for devices in ["^lo", "^ Lo", "^127.0.0.0/8", "::1/128", "127.0.0.2", "192.0.2.0/24"] {
        assert!(!has_loopback(devices), "{devices:?}");
    }
}

#[test]
fn verbs_alone_without_a_port_is_an_error_and_its_numbers_have_bounds() {
    assert_refused(
        defaults().transports("rc").devices("127.0.0.1"),
        &["verbs cannot be used", "LANEWIRE_TRANSPORTS=rc"],
    );
    assert_refused(defaults().set("service_level", "16"), &["LANEWIRE_SERVICE_LEVEL", "0 to 15"]);
    assert_refused(defaults().set("gid_index", "-1"), &["LANEWIRE_GID_INDEX", "0 to 255"]);
}

#[test]
fn an_unknown_name_lists_what_exists() {
    assert_refused(
        defaults().transports("shm,tpc"),
        &["LANEWIRE_TRANSPORTS", "\"tpc\"", "self", "posix", "tcp"],
    );
    assert_refused(defaults().transports("^dc"), &["\"dc\"", "tcp", "verbs (also rc, ib, rdma)"]);
    for devices in ["nosuch0", "10.0.0.0/33", "^10.0.0.0/33"] {
        let name = devices.trim_start_matches('^');
        assert_refused(defaults().devices(devices), &["LANEWIRE_DEVICES", name, "lo (127.0.0.1/8"]);
    }
    assert_refused(defaults().set("timeout", "1s"), &["\"timeout\"", "peer_timeout", "transports"]);
}

#[test]
fn a_list_that_makes_no_sense_says_why() {
    for (text, why) in
        [("shm,^tcp", "must come first"), ("^all", "nothing"), ("all,tcp", "alone"), ("^", "empty")]
    {
        assert_refused(defaults().transports(text), &["LANEWIRE_TRANSPORTS", why]);
    }
    assert_refused(
        defaults().transports("tcp").devices("127.0.0.2"),
        &["LANEWIRE_DEVICES=127.0.0.2", "no device"],
    );
}

#[test]
fn partitions_are_read_as_users_type_them() {
    assert_read_as(
        "partition",
        &["0x8010", "0x10", "0X0010", "16", " 0x10 : FULL\r\n", "32784"],
        "0x0010:full",
    );
    assert_read_as("partition", &["0x10:limited", "0x8010:Limited", "0x10=limited"], "0x0010:limited");
    assert_read_as("partition", &["", "0xffff", "0x7FFF"], "0x7fff:full");
    for (text, why) in
        [("0", "no key"), ("0x8000", "no key"), ("0x10000", "16-bit"), ("0x10:both", "`limited`")]
    {
        assert_refused(defaults().partition(text), &["LANEWIRE_PARTITION", why]);
    }
}

#[test]
fn sizes_are_read_as_users_type_them() {
    assert_read_as(
        "send_queue",
        &["65536", "65_536", "64K", "64k", "64 KB", "64KiB", "'64K'", "65536B"],
        "64K",
    );
    assert_read_as("send_queue", &["1.5G", "1536m"], "1536M");
    assert_read_as("eager_limit", &["auto", "AUTO", ""], "auto");
    assert_read_as("eager_limit", &["0"], "0");
    for text in ["-1", "lots", "64Q", "1,000", "K", "nan"] {
        assert_refused(defaults().set("send_queue", text), &["LANEWIRE_SEND_QUEUE", text, "such as"]);
    }
}

#[test]
fn times_are_read_as_users_type_them() {
    assert_read_as("peer_timeout", &["90", "90s", "90 S", "90 seconds", "1.5min", "1.5m", "90000ms"], "90s");
    assert_read_as("spin", &["50us", "50µs", "0.05ms", "50000ns"], "50us");
    assert_read_as("close_timeout", &["99999999999999999999999h"], "315360000s");
    for text in ["-1s", "soon", "10x", "inf"] {
        assert_refused(defaults().set("peer_timeout", text), &["LANEWIRE_PEER_TIMEOUT", text, "such as"]);
    }
    assert_refused(defaults().set("peer_timeout", "0"), &["LANEWIRE_PEER_TIMEOUT", "more than 0"]);
    assert_refused(defaults().connect_timeout(Duration::ZERO), &["LANEWIRE_CONNECT_TIMEOUT", "more than 0"]);
}

#[test]
fn switches_are_read_as_users_type_them() {
    assert_read_as("stats", &["1", "y", "YES", "on", "True"], "1");
    assert_read_as("stats", &["0", "n", "No", "OFF", "false", ""], "0");
    assert_refused(defaults().set("stats", "2"), &["LANEWIRE_STATS", "1 or 0"]);
}

#[test]
fn encryption_is_a_switch_or_auto() {
    assert_read_as("encrypt", &["", "auto", "AUTO"], "auto");
    assert_read_as("encrypt", &["1", "True", "on"], "1");
    assert_read_as("encrypt", &["0", "False", "off"], "0");
    assert_eq!(
        [true, false].map(|is_on| value(&defaults().encrypt(is_on).build().unwrap(), "encrypt")),
        ["1", "0"]
    );
    assert_refused(defaults().set("encrypt", "maybe"), &["LANEWIRE_ENCRYPT", "auto, 1 or 0"]);
}

#[test]
fn a_near_miss_of_a_name_suggests_the_setting() {
    for name in ["encryption", "LANEWIRE_ENCRYPTED", "enable-encrypt"] {
        assert_refused(defaults().set(name, "1"), &["did you mean \"encrypt\" (LANEWIRE_ENCRYPT)?"]);
    }
}

#[test]
fn the_last_value_wins_under_any_spelling_of_the_name() {
    for name in ["peer_timeout", "PEER-TIMEOUT", "LANEWIRE_PEER_TIMEOUT", " lanewire_peer_timeout "] {
        let settings = defaults().peer_timeout(Duration::from_secs(1)).set(name, "7s");
        assert_eq!(value(&settings.build().unwrap(), "peer_timeout"), "7s");
        let settings = settings.peer_timeout(Duration::from_millis(2500));
        assert_eq!(value(&settings.build().unwrap(), "peer_timeout"), "2.5s");
    }
}

#[test]
fn the_secret_is_never_shown() {
    let settings = defaults().secret("hunter2");
    let context = settings.build().unwrap();
    assert_eq!(value(&context, "secret"), "(hidden)");
    assert!(!format!("{settings:?} {context:?} {:?}", context.settings()).contains("hunter2"));
}

/// The environment cannot be changed safely beside other tests, so this one runs again in a child.
#[test]
fn the_builder_overrides_the_environment() {
    const IN_CHILD: &str = "SETTINGS_TEST_CHILD";
    if env::var_os(IN_CHILD).is_none() {
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", "the_builder_overrides_the_environment"]).env_clear().env(IN_CHILD, "1");
        child.env("LANEWIRE_TRANSPORTS", " SM\r").env("LANEWIRE_SPIN", "1ms").env("LANEWIRE_DEVICES", "");
        child.env("LANEWIRE_SITE_FILE", "/dev/null");
        let output = child.env("LANEWIRE_SECRET", OsStr::from_bytes(b"\xff")).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains("1 passed"), "{report}");
    }
    assert_refused(Context::builder(), &["LANEWIRE_SECRET", "UTF-8"]);
    let context = Context::builder().secret("text").set("spin", "2ms").build().unwrap();
    assert_eq!(["transports", "spin", "devices"].map(|name| value(&context, name)), ["sm", "2ms", "all"]);
    assert_eq!(value(&defaults().build().unwrap(), "transports"), "all");
}

#[test]
fn a_file_lies_between_a_programs_default_and_its_choice() {
    const IN_CHILD: &str = "SETTINGS_TEST_CHILD";
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("site.conf");
    if env::var_os(IN_CHILD).is_none() {
        fs::write(&path, "transports=shm\nspin=1ms\npeer_timeout=7s").unwrap();
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", "a_file_lies_between_a_programs_default_and_its_choice"]).env_clear();
        let output = child.env(IN_CHILD, "1").env("LANEWIRE_SITE_FILE", &path).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains("1 passed"), "{report}");
    }
    let builder =
        Context::builder().set_default("peer_timeout", "2min").set_default("stats", "1").set("spin", "2ms");
    let read = |builder: &ContextBuilder| {
        let settings = builder.build().unwrap().settings();
        ["LANEWIRE_PEER_TIMEOUT", "LANEWIRE_STATS", "LANEWIRE_SPIN"].map(|name| {
            let setting = settings.iter().find(|setting| setting.name == name).unwrap();
            format!("{} from {}", setting.value, setting.source)
        })
    };
    assert_eq!(
        read(&builder),
        [&format!("7s from {}:3", path.display()), "1 from default", "2ms from builder"]
    );
    assert_eq!(
        read(&builder.ignore_environment()),
        ["120s from default", "1 from default", "2ms from builder"]
    );
    assert_refused(defaults().set_default("spinn", "1"), &["did you mean \"spin\""]);
}

#[test]
fn cargo_hides_the_developers_files_from_the_tests() {
    assert_eq!(Context::builder().files(), [Path::new("/dev/null"); 2]);
}

#[test]
fn a_listener_on_port_0_stays_in_the_range() {
    // No other test uses this address, and the kernel hands out no port this low.
    let settings = defaults().transports("shm").secret("text").ports("20010-20011");
    let mut worker = settings.build().unwrap().worker().unwrap();
    assert_eq!([(); 2].map(|()| worker.listen("127.0.77.1:0").unwrap().port()), [20010, 20011]);
    let error = worker.listen("127.0.77.1:0").unwrap_err();
    assert!(error.to_string().contains("every port of LANEWIRE_PORTS=20010-20011 is taken"), "{error}");
    assert_eq!(worker.listen("127.0.77.1:20012").unwrap().port(), 20012);
}

#[test]
fn the_docs_hold_the_table_of_the_code() {
    let row = |setting: lanewire::Setting| {
        let default =
            if setting.default.is_empty() { "none".into() } else { format!("`{}`", setting.default) };
        format!("| `{}` | {default} | {} |", setting.name, setting.help)
    };
    let rows: Vec<_> = defaults().build().unwrap().settings().into_iter().map(row).collect();
    let documented = include_str!("../../../docs/configuration.md")
        .lines()
        .filter(|line| line.starts_with("| `LANEWIRE_"));
    assert!(documented.eq(&rows), "the table in docs/configuration.md should read:\n{}", rows.join("\n"));
}
