use crate::support::{SECRET, finish, json_lines, lanewire};

#[test]
fn shows_resources_settings_and_lanes_but_no_secret() {
    let text = finish(&mut lanewire("info")).success();
    for part in ["shm/memory", "tcp/lo", "LANEWIRE_PEER_TIMEOUT", "a peer on another host", "refused"] {
        assert!(text.contains(part), "{part} is missing from {text}");
    }
    let json = finish(lanewire("info --json").env("LANEWIRE_TRANSPORTS", "^sm")).success();
    let info = &json_lines(&json)[0];
    assert_eq!(info["local_peer"]["lanes"][0]["local"], "tcp/lo");
    assert!(info["resources"].as_array().unwrap().iter().all(|resource| resource["transport"] != "shm"));
    assert!(!text.contains(SECRET) && !json.contains(SECRET));
}

#[test]
fn a_wrong_setting_is_named() {
    finish(lanewire("info").env("LANEWIRE_TRANSPORTS", "pigeon")).fails_with("no transport \"pigeon\"");
    finish(lanewire("info").env("LANEWIRE_LOG", "lanewire=loud")).fails_with("LANEWIRE_LOG");
    // There, 1 would be an answer.
    let ended = finish(lanewire("fabric ports").env("LANEWIRE_LOG", "lanewire=loud"));
    assert_eq!(ended.fails_with("LANEWIRE_LOG").code, Some(2));
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    for arguments in ["info", "info --json", "bench tag-lat --seconds 0.01 --json"] {
        let (_, writer) = std::io::pipe().unwrap();
        let ended = finish(lanewire(arguments).stdout(writer));
        assert!(ended.stderr.lines().all(|line| line.contains("debug build")), "{ended:#?}");
        ended.success();
    }
}
