use std::{
    collections::BTreeSet,
    fs,
    sync::mpsc::channel,
    time::{Duration, Instant},
};

use lanewire::{Context, Envelope, Filter};
use rustix::{
    process::{Pid, Signal, kill_process},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};
use serde_json::Value;

use crate::support::{Running, SECRET, finish, json_lines, lanewire, start};

const TESTS: [(&str, &str); 7] = [
    ("tag-lat", "us"),
    ("tag-rate", "Mmsg/s"),
    ("window-rate", "Mmsg/s"),
    ("tag-bw", "MiB/s"),
    ("am-lat", "us"),
    ("am-rate", "Mmsg/s"),
    ("match", "Mmsg/s"),
];

/// The tests whose traffic is not plain messages.
const ONE_SIDED: [(&str, &str); 6] = [
    ("put-lat", "us"),
    ("put-bw", "MiB/s"),
    ("get-lat", "us"),
    ("get-bw", "MiB/s"),
    ("fadd-lat", "us"),
    ("scatter", "MiB/s"),
];
const COLLECTIVES: [(&str, &str); 3] = [("halo", "us"), ("allreduce", "us"), ("barrier", "us")];

fn rows(arguments: &str) -> Vec<Value> {
    json_lines(&finish(&mut lanewire(&format!("bench --json --seconds 0.005 {arguments}"))).success())
}

fn column(rows: &[Value], name: &str) -> Vec<Value> {
    rows.iter().map(|row| row[name].clone()).collect()
}

fn listener() -> (Running, String) {
    let listener = start(&mut lanewire("bench --listen 127.0.0.1:0"));
    let address = listener.address();
    (listener, address)
}

#[test]
fn the_default_is_a_table_of_every_test_on_both_transports() {
    let directory = tempfile::tempdir().unwrap();
    let plot = directory.path().join("plot.svg");
    let table = finish(lanewire("bench --seconds 0.005 --plot").arg(&plot)).success();
    let (svg, heads) = (fs::read_to_string(plot).unwrap(), table.lines().next().unwrap());
    assert_eq!(heads.split_whitespace().collect::<Vec<_>>(), ["test", "case", "unit", "shm", "tcp"]);
    for (test, unit) in [&TESTS[..], &ONE_SIDED, &COLLECTIVES].concat() {
        assert!(table.lines().any(|line| line.starts_with(test) && line.contains(unit)), "{table}");
        assert!(svg.contains(&format!("{test} ({unit}")));
    }
    // A bar for each figure, and the background.
    assert_eq!(svg.matches("<rect").count(), (table.lines().count() - 1) * 2 + 1);
}

#[test]
fn every_test_verifies_at_every_kind_of_size() {
    for (test, unit) in &TESTS[..6] {
        let rows = rows(&format!("{test} --verify --size 0,13,64k --size 1MiB"));
        assert_eq!(column(&rows, "size"), [0, 13, 65536, 1 << 20].repeat(2));
        assert_eq!(column(&rows, "lane"), [["shm/memory"; 4], ["tcp/lo"; 4]].concat());
        assert_eq!(column(&rows, "unit"), [*unit; 8]);
        assert!(rows.iter().all(|row| row["value"].as_f64().unwrap() > 0.0 || row["size"] == 0));
    }
}

#[test]
fn one_sided_tests_verify_in_both_kinds_of_region() {
    for (flag, region) in [("", "allocated"), ("--registered", "registered")] {
        let rows = rows(&format!(
            "{} --verify --window 3 --size 0,13,1M {flag}",
            ONE_SIDED.map(|test| test.0).join(",")
        ));
        let sizes = [&[1, 13, 1 << 20][..], &[0, 13, 1 << 20].repeat(3), &[8, 4096, 4096]].concat();
        assert_eq!(column(&rows, "size"), sizes.repeat(2));
        assert!(rows.iter().all(|row| row["region"] == region));
        for (row, scattered) in
            rows.iter().filter(|row| row["test"] == "scatter").zip([true, false].repeat(2))
        {
            let [iterations, seconds, value] =
                ["iterations", "seconds", "value"].map(|name| row[name].as_f64().unwrap());
            assert!(
                row["scattered"] == scattered
                    && (value * seconds / iterations - 20_000.0 / 256.0).abs() < 1e-6
            );
        }
    }
}

#[test]
fn collectives_verify_and_say_which_size_they_took() {
    let rows = rows("halo allreduce barrier --verify --size 0,13,4K,40K");
    assert_eq!(column(&rows, "size"), [8, 8, 4096, 17 * 17 * 17 * 8, 0, 16, 4096, 40 << 10, 0].repeat(2));
}

#[test]
fn the_named_transport_carries_as_many_messages_as_are_reported() {
    for (name, lane) in [("SM", "shm/memory"), ("^shm", "tcp/lo"), ("udp", "udp/lo")] {
        let mut command = lanewire(&format!("bench tag-rate --json --seconds 0.02 --transports {name}"));
        let ended = finish(command.env("LANEWIRE_STATS", "1"));
        let received =
            ended.stderr.lines().filter(|line| line.contains(&format!("lane={lane} "))).map(|line| {
                line.split(' ').find_map(|word| word.strip_prefix("messages_received=")?.parse::<u64>().ok())
            });
        let received = received.max().flatten().unwrap();
        let [row] = &json_lines(&ended.success())[..] else { panic!("expected one row") };
        let [iterations, seconds, value] =
            ["iterations", "seconds", "value"].map(|name| row[name].as_f64().unwrap());
        assert!(received as f64 > iterations && seconds >= 0.02);
        assert!((value * 1e6 * seconds / iterations - 1.0).abs() < 1e-6);
    }
}

#[test]
fn match_covers_both_queues_at_both_depths() {
    let rows = rows("match --verify --transports shm");
    assert_eq!(column(&rows, "queue"), [["posted"; 3], ["unmatched"; 3]].concat());
    assert_eq!(column(&rows, "depth"), [1, 16384, 16384].repeat(2));
    assert_eq!(column(&rows, "masks"), [1, 1, 8].repeat(2));
}

#[test]
fn a_lockstep_window_moves_whole_windows() {
    for row in rows("tag-bw --size 100K --window 5 --buffers per-slot --lockstep --verify") {
        assert!(row["window"] == 5 && row["iterations"].as_u64().unwrap() % 5 == 0, "{row}");
    }
}

#[test]
fn a_window_from_one_buffer_and_a_rewritten_one_move_every_kind_of_size() {
    for (flags, buffers) in [("", "one"), ("--lockstep --window 3", "one"), ("--rewrite", "per-slot")] {
        let rows = rows(&format!("tag-bw --size 0,13,64K,1M --warm-up 0.002 {flags}"));
        assert_eq!(column(&rows, "buffers"), [buffers; 8]);
        assert!(rows.iter().all(|row| (row["rewrite"] == true) == (flags == "--rewrite")));
    }
}

#[test]
fn tagged_tests_run_in_message_buffers() {
    for tests in ["tag-lat tag-rate tag-bw --verify --window 3", "window-rate", "tag-bw --rewrite --window 3"]
    {
        let rows = rows(&format!("{tests} --allocated --size 0,13,1M"));
        assert!(rows.len() >= 6 && rows.iter().all(|row| row["allocated"] == true), "{rows:?}");
    }
}

#[test]
fn a_row_says_whether_its_lane_was_encrypted() {
    for (setting, is_encrypted) in [("auto", false), ("1", true)] {
        let mut command = lanewire("bench tag-bw --size 1M --json --seconds 0.005 --transports tcp");
        let rows = json_lines(&finish(command.env("LANEWIRE_ENCRYPT", setting)).success());
        assert_eq!(column(&rows, "encrypted"), [is_encrypted]);
    }
}

#[test]
fn idle_endpoints_exist_and_memory_is_reported() {
    let running = under_way("tag-lat --idle 50 --transports tcp");
    for process in [Pid::from_child(&running.child), running.children()[0]] {
        assert!(fs::read_dir(format!("/proc/{}/fd", process.as_raw_pid())).unwrap().count() > 50);
    }
    running.signal(Signal::KILL);
    running.finish();

    let rows = rows("--memory --idle 100 --size 1M,8");
    assert_eq!(column(&rows, "test"), ["idle-memory", "idle-memory", "pair-memory", "pair-memory"]);
    let kib: Vec<_> = rows.iter().map(|row| row["value"].as_f64().unwrap()).collect();
    assert!(kib[0] > 0.0 && kib[1] > 0.0, "{kib:?}");
    assert!(0.0 < kib[2] && kib[2] < 256.0 && kib[2] < kib[3] && kib[3] < 2048.0, "{kib:?}");
}

#[test]
fn a_listener_serves_one_client_and_exits() {
    let (listener, address) = listener();
    let rows = rows(&format!("tag-lat am-rate --size 8 --verify --transports tcp --connect {address}"));
    assert_eq!(column(&rows, "transport"), ["tcp", "tcp"]);
    assert_eq!(listener.finish().success(), "");
}

/// A relay between a client and a listener flips a bit in the last byte of the third measured message.
#[test]
fn verify_catches_one_wrong_bit() {
    const MEASURED: u16 = 0;
    const CLAIM: u16 = 2;
    for (test, _) in TESTS {
        let (listener, address) = listener();
        let context = Context::builder().ignore_environment().devices("lo").secret(SECRET).build().unwrap();
        let mut relay = context.worker().unwrap();
        let server = relay.dial(&address).unwrap();
        relay.call::<u8>(server, CLAIM, &[]).unwrap();
        let (queue, active) = channel();
        relay.on_message(CLAIM, |message| message.reply::<u8>(&[], &[]).unwrap());
        relay.on_message(MEASURED, move |message| {
            queue.send((message.source(), message.into_payload())).unwrap()
        });
        let port = relay.listen("127.0.0.1:0").unwrap();

        let mut command = start(&mut lanewire(&format!("bench {test} --verify --size 8 --connect {port}")));
        let client = relay.accept_timeout(Duration::from_secs(60)).unwrap().unwrap();
        let other = |source| if source == client { server } else { client };
        let (mut count, deadline) = (0, Instant::now() + Duration::from_secs(60));
        let mut corrupt = |payload: &mut [u8]| {
            count += 1;
            payload[7] ^= u8::from(count == 3);
        };
        while command.child.try_wait().unwrap().is_none() {
            assert!(Instant::now() < deadline, "{test} does not end");
            relay.wait_for_activity(Some(Duration::from_millis(5))).unwrap();
            // Asked first, so that the server's last messages are forwarded before its close is.
            let has_server_left = relay.wait_connected(server).is_err();
            // Either side may have left by now, so sends may fail.
            for (source, mut payload) in active.try_iter() {
                corrupt(&mut payload);
                let _ = relay.send_active(other(source), MEASURED, &payload);
            }
            for channel in [MEASURED, 1] {
                while let Some(claim) = relay.try_claim(Filter::any().channel(channel)).unwrap() {
                    let (status, mut payload) = relay.recv_claimed_payload(claim).unwrap();
                    if channel == MEASURED {
                        corrupt(&mut payload);
                    }
                    let _ = relay.send(
                        other(status.source()),
                        Envelope::tag(status.tag()).channel(channel),
                        &payload,
                    );
                }
            }
            if has_server_left {
                let _ = relay.disconnect(client);
            }
        }
        assert_eq!(command.finish().fails_with("verification failed: byte 7 of message").stdout, "");
        drop(relay);
        listener.finish().fails_with("verification failed");
    }
}

/// A run that has printed its first figure, and has a thousand more to measure.
fn under_way(arguments: &str) -> Running {
    let running = start(&mut lanewire(&format!(
        "bench {arguments} --json --seconds 0.1 --size 8{}",
        ",8".repeat(1000)
    )));
    running.line();
    running
}

#[test]
fn when_either_process_dies_the_other_says_so() {
    for arguments in [
        "tag-lat --transports shm",
        "window-rate --transports shm",
        "am-lat --transports shm",
        "am-rate --transports tcp",
        "put-lat --transports tcp",
    ] {
        let running = under_way(arguments);
        kill_process(running.children()[0], Signal::KILL).unwrap();
        assert_eq!(running.finish().fails_with("the second process has died").code, Some(1));

        let running = under_way(arguments);
        running.signal(Signal::KILL);
        running.finish().fails_with("lanewire: the second process: ");
    }
    let (listener, address) = listener();
    let client = under_way(&format!("am-lat --transports tcp --connect {address}"));
    finish(&mut lanewire(&format!("bench --connect {address}"))).fails_with("has a client already");
    client.signal(Signal::KILL);
    assert_eq!(listener.finish().fails_with("lanewire: ").code, Some(1));
}

#[test]
fn the_processes_are_pinned_apart_unless_there_is_one_core() {
    let cores = |process| {
        let allowed = sched_getaffinity(process).unwrap();
        (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect::<Vec<_>>()
    };
    let pinned = || {
        let running = under_way("tag-lat --transports shm");
        [Pid::from_child(&running.child), running.children()[0]].map(|process| cores(Some(process)))
    };
    let (allowed, [first, second]) = (cores(None), pinned());
    assert_eq!((first.len(), second.len()), (1, 1));
    assert_eq!(BTreeSet::from([first, second]).len(), allowed.len().min(2));

    let (mut only, last) = (CpuSet::new(), *allowed.last().unwrap());
    only.set(last);
    sched_setaffinity(None, &only).unwrap();
    assert_eq!(pinned(), [[last], [last]]);
}

#[test]
fn bad_arguments_are_refused_with_their_cause() {
    for (arguments, reason) in [
        ("tag-latency", "tag-lat"),
        ("--size 8X", "such as 8, 64K"),
        ("--seconds 0", "above 0"),
        ("--seconds -1", "above 0"),
        ("--seconds nan", "above 0"),
        ("--seconds 86401", "up to 86400"),
        ("--window 0", "--window"),
        ("--window 65537", "65536"),
        ("--transports pigeon", "the transports are"),
        ("--transports self", "second process"),
        ("tag-bw --size 1000T", "half of this host's memory"),
        ("tag-bw --allocated --size 1000T", "half of this host's memory"),
        ("put-lat --size 1000T", "half of this host's memory"),
        ("halo --size 1000T", "half of this host's memory"),
        ("--verify --buffers one", "per-slot"),
        ("--rewrite --buffers one", "per-slot"),
        ("--warm-up 0", "above 0"),
        ("--idle 4000000000", "file descriptors"),
        ("--plot /no/such/folder/plot.svg", "cannot write the plot"),
        ("--listen 127.0.0.1:0", "LANEWIRE_SECRET"),
        ("--connect 127.0.0.1:1", "LANEWIRE_SECRET"),
    ] {
        finish(lanewire(&format!("bench {arguments}")).env_remove("LANEWIRE_SECRET")).fails_with(reason);
    }
}
