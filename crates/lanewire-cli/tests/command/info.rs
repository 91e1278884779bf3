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
fn each_kind_of_memory_has_devices_or_a_reason() {
    let json = finish(lanewire("info --json").env("CUDA_VISIBLE_DEVICES", "")).success();
    let kinds = &json_lines(&json)[0]["memory_kinds"];
    assert_eq!(
        kinds[0],
        serde_json::json!({ "kind": "host", "available": true, "devices": [], "reason": null })
    );
    assert_eq!((&kinds[1]["kind"], &kinds[1]["available"]), (&"cuda".into(), &false.into()));
    let reason = kinds[1]["reason"].as_str().unwrap();
    assert!(reason.contains("libcuda.so.1") || reason.contains("cuInit"), "{reason}");
}

#[test]
fn a_wrong_setting_is_named() {
    finish(lanewire("info").env("LANEWIRE_TRANSPORTS", "pigeon")).fails_with("no transport \"pigeon\"");
    finish(lanewire("info").env("LANEWIRE_LOG", "lanewire=loud")).fails_with("LANEWIRE_LOG");
    // For `fabric`, status 1 means "no", so errors exit with 2.
    let ended = finish(lanewire("fabric ports").env("LANEWIRE_LOG", "lanewire=loud"));
    assert_eq!(ended.fails_with("LANEWIRE_LOG").code, Some(2));
}

#[test]
fn a_near_miss_is_an_error_and_other_unknown_variables_are_listed() {
    let ended = finish(lanewire("info").env("LANEWIRE_SECRETS", "barley"))
        .fails_with("did you mean LANEWIRE_SECRET?");
    assert!(ended.stderr.contains("\"LANEWIRE_SECRETS\"") && !ended.stderr.contains("barley"), "{ended:#?}");

    let others = [("LANEWIRE_HOME", "barley"), ("LANEWIRE_LOG", "error"), ("LANEWIRE_ENCRYPTION", "")];
    let text = finish(lanewire("info").envs(others)).success();
    assert!(text.contains("are ignored: LANEWIRE_HOME\n") && !text.contains("barley"), "{text}");
    let json = finish(lanewire("info --json").envs(others)).success();
    assert_eq!(json_lines(&json)[0]["unknown_variables"], serde_json::json!(["LANEWIRE_HOME"]));
    assert!(!finish(&mut lanewire("info")).success().contains("are ignored"));
}

#[test]
fn shows_whether_a_lane_is_encrypted() {
    for (setting, is_encrypted) in [("auto", false), ("1", true)] {
        let settings = [("LANEWIRE_TRANSPORTS", "tcp"), ("LANEWIRE_ENCRYPT", setting)];
        let json = finish(lanewire("info --json").envs(settings)).success();
        assert_eq!(json_lines(&json)[0]["local_peer"]["lanes"][0]["encrypted"], is_encrypted);
        let text = finish(lanewire("info").envs(settings)).success();
        assert!(text.contains(if is_encrypted { "], encrypted: " } else { "], not encrypted: " }), "{text}");
    }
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
