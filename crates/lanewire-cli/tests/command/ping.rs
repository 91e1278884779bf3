use crate::support::{finish, json_lines, lanewire, start};

#[test]
fn shows_lanes_and_times_to_one_client_after_another() {
    let server = start(lanewire("ping --listen 127.0.0.1:0").env("LANEWIRE_TRANSPORTS", "tcp"));
    let address = server.address();
    finish(lanewire(&format!("ping {address}")).env("LANEWIRE_SECRET", "another")).fails_with("secret");
    finish(&mut lanewire(&format!("bench --connect {address}")))
        .fails_with("is no `lanewire bench --listen`");

    let ended = finish(lanewire(&format!("ping {address}")).env("LANEWIRE_LOG", "debug"));
    assert!(ended.stderr.contains("DEBUG"), "{ended:#?}");
    let text = ended.success();
    assert!(text.contains("tcp/lo") && text.contains("10 round trips of 8 B"), "{text}");

    let json = finish(&mut lanewire(&format!("ping --connect {address} -c 3 --size 1M --json"))).success();
    let report = &json_lines(&json)[0];
    assert_eq!((&report["lanes"][0]["local"], &report["count"]), (&"tcp/lo".into(), &3.into()));
    let time = |name: &str| report["round_trip_us"][name].as_f64().unwrap();
    assert!(0.0 < time("min") && time("min") <= time("median") && time("median") <= time("max"));
}

#[test]
fn says_what_is_missing() {
    finish(&mut lanewire("ping")).fails_with("required");
    finish(&mut lanewire("ping 127.0.0.1")).fails_with("HOST:PORT");
    finish(lanewire("ping --listen 127.0.0.1:0").env_remove("LANEWIRE_SECRET")).fails_with("LANEWIRE_SECRET");
}

#[test]
fn a_link_local_address_may_name_its_device() {
    // Loopback is device 1.
    let server = start(&mut lanewire("ping --listen [fe80::1%lo]:0"));
    assert!(server.address().starts_with("[fe80::1%1]:"));
}
