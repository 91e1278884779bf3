use std::{fs, path::Path, process::Command};

use crate::support::{SECRET, example, finish, lanewire, program, sorted_lines, start};

fn job(ranks: usize, transport: &str, name: &str) -> Command {
    let mut command = lanewire(&format!("run -n {ranks}"));
    command.arg(example(name)).env("LANEWIRE_TRANSPORTS", transport);
    command
}

#[test]
fn the_ring_goes_round_also_without_a_launcher() {
    for transport in ["shm", "tcp"] {
        let text = finish(&mut job(3, transport, "ring")).success();
        let expected = ["rank 0 heard from rank 2", "rank 1 heard from rank 0", "rank 2 heard from rank 1"];
        assert_eq!(sorted_lines(&text), expected);
    }
    assert_eq!(finish(&mut program(example("ring"), &[])).success(), "rank 0 heard from rank 0\n");
}

#[test]
fn the_server_answers_its_clients() {
    let server = start(&mut program(example("server"), &["127.0.0.1:0"]));
    let address = server.line().replace("listening on ", "");
    // This client never reads its answer, which is too long to be sent before it does.
    let context = lanewire::Context::builder().devices("lo").secret(SECRET).build().unwrap();
    let mut idle = context.worker().unwrap();
    let to_server = idle.dial(&address).unwrap();
    idle.send(to_server, 0, &vec![b'a'; 1 << 20]).unwrap();
    for (text, answer) in [("hello", "HELLO\n"), ("again", "AGAIN\n")] {
        assert_eq!(finish(&mut program(example("client"), &[&address, text])).success(), answer);
    }
}

#[test]
fn sixty_four_ranks_exchange_all_to_all() {
    for transport in ["shm", "tcp"] {
        assert_eq!(
            finish(&mut job(64, transport, "all_to_all")).success(),
            "64 ranks exchanged 4096 messages\n"
        );
    }
}

#[test]
fn the_lattice_has_the_same_propagator_on_any_ranks() {
    let alone = finish(&mut program(example("lattice"), &[])).success();
    let at_origin = |text: &str| text.lines().nth(1).unwrap().split(';').next().unwrap().to_owned();
    for (ranks, grid) in [(1, [1; 4]), (2, [2, 1, 1, 1]), (3, [3, 1, 1, 1]), (6, [3, 2, 1, 1]), (16, [2; 4])]
    {
        for transport in ["shm", "tcp"] {
            let text = finish(&mut job(ranks, transport, "lattice")).success();
            assert!(text.contains(&format!("on {grid:?} ranks")), "{text}");
            assert_eq!(at_origin(&text), at_origin(&alone));
        }
    }
    finish(&mut job(17, "shm", "lattice")).fails_with("too few");
}

fn system_sort(path: &Path) -> Vec<u8> {
    let sorted = Command::new("sort").arg(path).env("LC_ALL", "C").output().unwrap();
    assert!(sorted.status.success());
    sorted.stdout
}

/// Seeded bytes below `limit`, which include newlines.
fn noise(len: usize, limit: u64) -> Vec<u8> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), next).map(|state| ((state >> 33) % limit) as u8).take(len).collect()
}

#[test]
fn sort_agrees_with_the_system() {
    let inputs = [
        ("empty", Vec::new()),
        ("one newline", b"\n".to_vec()),
        ("fewer lines than ranks, and no final newline", b"b\na".to_vec()),
        (
            "prefixes, blanks and bytes below the newline",
            b"a\tb\na\n\na\0\r\n\n\xff\xfe\na\x01\nA\n".to_vec(),
        ),
        ("equal lines", b"same\n".repeat(50_000)),
        ("lines longer than a share", [vec![b'z'; 300_000], b"\nm\n".to_vec(), vec![b'a'; 300_000]].concat()),
        ("any bytes", noise(2_000_000, 256)),
        ("short lines", noise(100_000, 12)),
    ];
    let directory = tempfile::tempdir().unwrap();
    let (input, output) = (directory.path().join("in put"), directory.path().join("output"));
    for (name, bytes) in inputs {
        fs::write(&input, bytes).unwrap();
        let expected = system_sort(&input);
        // The last run sorts the file onto itself.
        for (ranks, transport, output) in [(1, "shm", &output), (4, "tcp", &output), (7, "shm", &input)] {
            if *output != input {
                fs::write(output, "an older, longer result").unwrap();
            }
            finish(job(ranks, transport, "sort").arg(&input).arg(output)).success();
            assert!(fs::read(output).unwrap() == expected, "{name}, on {ranks} ranks");
        }
    }
}

#[test]
fn sort_names_a_bad_file_and_keeps_the_old_output() {
    let directory = tempfile::tempdir().unwrap();
    let (missing, old) = (directory.path().join("missing/file"), directory.path().join("old"));
    fs::write(&old, "kept").unwrap();
    finish(job(2, "shm", "sort").arg(&missing).arg(&old)).fails_with("cannot read");
    finish(job(2, "shm", "sort").arg(directory.path()).arg(&old)).fails_with("not a regular file");
    finish(job(2, "shm", "sort").arg(&old).arg(&missing)).fails_with("cannot write");
    finish(&mut job(2, "shm", "sort")).fails_with("usage");
    assert_eq!(fs::read(&old).unwrap(), b"kept");
}

#[test]
fn cache_pages_move_between_two_servers() {
    for transport in ["shm", "tcp"] {
        let text = finish(&mut job(2, transport, "kv_pages")).success();
        assert_eq!(text, "moved 800 pages of 16 KiB in 8 layers\n");
    }
    finish(&mut job(1, "shm", "kv_pages")).fails_with("needs 2 ranks");
}

#[test]
fn the_work_queue_makes_up_for_a_dead_helper() {
    let total = |helped| format!("9592 primes below 100000; helpers did {helped} of 100 tasks\n");
    for transport in ["shm", "tcp"] {
        assert_eq!(finish(&mut job(4, transport, "work_queue")).success(), total(100));
        let text = finish(job(4, transport, "work_queue").arg("2")).success();
        assert_eq!(text, format!("rank 2 is lost\n{}", total(99)));
    }
    assert_eq!(finish(&mut program(example("work_queue"), &[])).success(), total(0));
}
