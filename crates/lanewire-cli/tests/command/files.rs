//! The site's and the user's file of settings, as `lanewire info` shows them.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::json;
use tempfile::tempdir;

use crate::support::{finish, json_lines, lanewire};

fn write(directory: &Path, name: &str, text: &str, mode: u32) -> PathBuf {
    let path = directory.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, text).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
    path
}

fn info_at_home(arguments: &str, home: &Path) -> Command {
    let mut command = lanewire(arguments);
    command.env_remove("LANEWIRE_USER_FILE").env_remove("XDG_CONFIG_HOME").env("HOME", home);
    command
}

#[test]
fn the_environment_overrides_the_user_who_overrides_the_site() {
    let home = tempdir().unwrap();
    let site = write(home.path(), "site", "ports=50000-50100\nspin=1ms\nstats=1\n", 0o644);
    let lines = "\u{feff}# mine\r\nspin=3ms\r\nexport LANEWIRE_SPIN='2ms'\r\nstats=1\r\nports=\r\n";
    let user = write(home.path(), ".config/lanewire.conf", lines, 0o644);
    // `mpi-env` exports empty variables for Open MPI 4.
    let variables =
        [("LANEWIRE_SITE_FILE", site.to_str().unwrap()), ("LANEWIRE_STATS", "0"), ("LANEWIRE_SPIN", "")];
    let info = |arguments| finish(info_at_home(arguments, home.path()).envs(variables)).success();

    let found = &json_lines(&info("info --json"))[0];
    for (name, expected) in [
        ("LANEWIRE_PORTS", json!(["50000-50100", "file", site, 1])),
        ("LANEWIRE_SPIN", json!(["2ms", "file", user, 3])),
        ("LANEWIRE_STATS", json!(["0", "environment", null, null])),
        ("LANEWIRE_ENCRYPT", json!(["auto", "default", null, null])),
    ] {
        let it = found["settings"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
        assert_eq!(json!([it["value"], it["source"], it["file"], it["line"]]), expected);
    }
    assert_eq!(found["files"], json!([{ "path": site, "found": true }, { "path": user, "found": true }]));
    assert_eq!(found["unknown_variables"], json!([]));

    let text = info("info");
    let row = text.lines().find(|line| line.starts_with("LANEWIRE_SPIN")).unwrap();
    assert!(row.ends_with(&format!("{}:3", user.display())), "{text}");
}

#[test]
fn only_a_file_that_was_named_must_exist() {
    let home = tempdir().unwrap();
    let elsewhere = home.path().join("elsewhere");
    let text = finish(info_at_home("info", home.path()).env("XDG_CONFIG_HOME", &elsewhere)).success();
    assert!(text.contains(&format!("{}/lanewire.conf (not found)", elsewhere.display())), "{text}");
    let fifo = home.path().join("fifo");
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
    for (path, cause) in [
        (&*elsewhere, "No such file"),
        (&fifo, "it is a pipe"),
        (home.path(), "directory"),
        ("/dev/zero".as_ref(), "1 MiB"),
    ] {
        finish(lanewire("info").env("LANEWIRE_SITE_FILE", path))
            .fails_with("which LANEWIRE_SITE_FILE names")
            .fails_with(cause);
    }
}

#[test]
fn a_bad_value_gives_its_file_and_line_but_no_secret() {
    let home = tempdir().unwrap();
    for (line, cause) in [
        ("spin=soon", "write a time"),
        ("peer_timeout=0", "more than 0"),
        ("transports=barleycorn", "(hidden)"),
        ("devices=nosuch0", "nosuch0"),
    ] {
        let path = write(home.path(), "file", &format!("secret=barleycorn\n{line}"), 0o600);
        let mut info = lanewire("info");
        info.env("LANEWIRE_USER_FILE", &path).env_remove("LANEWIRE_DEVICES").env("LANEWIRE_SPIN", "1ms");
        let ended = finish(&mut info).fails_with(&format!("{}:2", path.display())).fails_with(cause);
        assert!(!ended.stderr.contains("barley"), "{ended:#?}");
    }
}

#[test]
fn a_secret_needs_a_file_that_others_cannot_read() {
    let home = tempdir().unwrap();
    for (owner, mode, is_taken) in
        [("USER", 0o600, true), ("USER", 0o640, false), ("SITE", 0o640, true), ("SITE", 0o644, false)]
    {
        let path = write(home.path(), "file", "secret=barley", mode);
        let ended = finish(
            lanewire("info").env(format!("LANEWIRE_{owner}_FILE"), path).env_remove("LANEWIRE_SECRET"),
        );
        assert!(!format!("{ended:?}").contains("barley"), "{ended:#?}");
        if is_taken {
            assert!(ended.success().contains("(hidden)"));
        } else {
            ended.fails_with("file:1: other users can read this file");
        }
    }
}
