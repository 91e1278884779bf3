//! Joining without an outside launcher: by hand-set variables, and by an allgather. `tests/system` has the real ones.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    process::{self, Command},
    sync::{
        Mutex,
        atomic::{AtomicU8, Ordering},
        mpsc::channel,
    },
    thread,
    time::{Duration, Instant},
};

use lanewire::{Context, ErrorKind, Job};

use crate::support::{LANEWIRE, example, finish, program, sorted_lines, start};

const RING: [&str; 3] = ["rank 0 heard from rank 2", "rank 1 heard from rank 0", "rank 2 heard from rank 1"];
const WATCHDOG: Duration = Duration::from_secs(60);

/// A free port on a loopback address that no other test uses.
fn master() -> SocketAddr {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [low, high, ..] = process::id().to_le_bytes();
    let ip = Ipv4Addr::new(127, high | 128, low, NEXT.fetch_add(1, Ordering::Relaxed));
    TcpListener::bind((ip, 0)).unwrap().local_addr().unwrap()
}

fn as_rank(mut command: Command, master: SocketAddr, rank: usize, size: usize) -> Command {
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
    command.env("MASTER_ADDR", master.ip().to_string()).env("MASTER_PORT", master.port().to_string());
    command
}

fn ring(master: SocketAddr, rank: usize, size: usize) -> Command {
    as_rank(program(example("ring"), &[]), master, rank, size)
}

#[test]
fn torch_variables_start_one_program_after_another_with_and_without_a_secret() {
    for secret in ["", "sesame"] {
        let (master, path) = (master(), example("ring"));
        let thrice = || program("sh", &["-c", r#""$0" && "$0" && "$0""#, path.to_str().unwrap()]);
        let ranks =
            [2, 1, 0].map(|rank| start(as_rank(thrice(), master, rank, 3).env("LANEWIRE_SECRET", secret)));
        let text: String = ranks.map(|rank| rank.finish().success()).concat();
        assert_eq!(sorted_lines(&text), RING.map(|line| [line; 3]).concat());
    }
}

#[test]
fn rank_0_serves_on_whatever_else_comes_to_its_port() {
    let master = master();
    let (first, deadline) = (start(&mut ring(master, 0, 3)), Instant::now() + WATCHDOG);
    let connect = |bytes: &[u8]| loop {
        if let Ok(mut stream) = TcpStream::connect(master) {
            stream.write_all(bytes).unwrap();
            break stream;
        }
        assert!(Instant::now() < deadline, "rank 0 does not listen");
        thread::sleep(Duration::from_millis(10));
    };
    let _others =
        [&b""[..], b"GET / HTTP/1.0\r\n\r\n", &[1; 3000], &[3, 0, 0, 0, 0, 0, 0, 0, 0]].map(connect);
    let ranks = [first, start(&mut ring(master, 1, 3)), start(&mut ring(master, 2, 3))];
    assert_eq!(sorted_lines(&ranks.map(|rank| rank.finish().success()).concat()), RING);
}

/// Forwards one direction of a connection, and returns the bytes that passed.
fn record(mut from: &TcpStream, mut to: &TcpStream) -> Vec<u8> {
    let (mut all, mut buffer) = (Vec::new(), [0; 4096]);
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        all.extend(&buffer[..count]);
        let _ = to.write_all(&buffer[..count]);
    }
    let _ = to.shutdown(Shutdown::Write);
    all
}

#[test]
fn no_address_passes_through_the_store_in_the_clear() {
    let context = Context::builder().ignore_environment().transports("shm").build().unwrap();
    // Every address holds its host's identity, behind its format, worker and secret.
    let host = context.worker().unwrap().address().to_bytes()[25..29].to_vec();
    for secret in ["", "sesame"] {
        let (relay, master) = (TcpListener::bind(master()).unwrap(), master());
        let ports = [master, relay.local_addr().unwrap(), master];
        let ranks = [0, 1, 2].map(|rank| start(ring(ports[rank], rank, 3).env("LANEWIRE_SECRET", secret)));
        let (recorded, recording) = channel();
        thread::spawn(move || {
            let rank = relay.accept().unwrap().0;
            let dial = |_| TcpStream::connect(master).inspect_err(|_| thread::sleep(WATCHDOG / 1000)).ok();
            let store = (0..1000).find_map(dial).unwrap();
            thread::scope(|scope| {
                let answers = scope.spawn(|| record(&store, &rank));
                recorded.send([record(&rank, &store), answers.join().unwrap()].concat())
            })
        });
        assert_eq!(sorted_lines(&ranks.map(|rank| rank.finish().success()).concat()), RING);
        let bytes = recording.recv_timeout(WATCHDOG).unwrap();
        let holds = |part: &[u8]| bytes.windows(part.len()).any(|window| window == part);
        assert!(holds(b"/outcome") && !holds(&host) && !holds(b"lw:A"));
    }
}

#[test]
fn a_time_out_names_the_missing_ranks() {
    let hurried = |mut command: Command| finish(command.env("LANEWIRE_CONNECT_TIMEOUT", "300ms"));
    hurried(ring(master(), 1, 2)).fails_with("TimedOut: rank 0 did not join the job within 300ms");
    hurried(ring(master(), 0, 4)).fails_with("TimedOut: ranks 1, 2 and 3 did not join");
    hurried(ring(master(), 0, 100)).fails_with("ranks 1, 2, 3, 4, 5, 6, 7, 8 and others did not join");

    let script = r#"[ $PMI_RANK = 1 ] && exec sleep 100; LANEWIRE_CONNECT_TIMEOUT=3s exec "$0""#;
    let mut job = program(LANEWIRE, &["run", "-n", "2", "sh", "-c", script]);
    finish(job.arg(example("ring"))).fails_with("TimedOut: rank 1 did not join the job within 3s");
}

#[test]
fn ranks_that_disagree_are_told_how() {
    for secret in ["", "another"] {
        let master = master();
        for rank in [start(&mut ring(master, 0, 2)), start(ring(master, 1, 2).env("LANEWIRE_SECRET", secret))]
        {
            rank.finish().fails_with("Incompatible: rank 1 and rank 0 do not have the same LANEWIRE_SECRET");
        }
    }
    let master = master();
    let _first = start(&mut ring(master, 0, 2));
    finish(&mut ring(master, 1, 3)).fails_with("WORLD_SIZE is 3 here, but 2 on rank 0");
}

#[test]
fn variables_that_cannot_work_are_named() {
    let with = |variables: &str| {
        let variables = variables.split(' ').map(|entry| entry.split_once('=').unwrap());
        finish(program(example("ring"), &[]).envs(variables))
    };
    for (variables, reason) in [
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR must be too"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 is not below its WORLD_SIZE=2"),
        ("RANK=-1 WORLD_SIZE=2", "RANK=\"-1\" is no number"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=65536", "from 1 to 65535"),
        ("PMI_RANK=0 PMI_SIZE=2 PMI_FD=999", "PMI_FD=999"),
        ("PMI_RANK=0 PMI_SIZE=2", "offers them no exchange"),
        ("SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", "srun --mpi=pmix"),
    ] {
        with(variables).fails_with(reason);
    }
    for variables in ["RANK=0 WORLD_SIZE=1", "SLURM_PROCID=0 SLURM_NTASKS=4"] {
        assert_eq!(with(variables).success(), "rank 0 heard from rank 0\n");
    }
}

#[test]
fn an_outer_launchers_variables_are_passed_over() {
    let mut job = as_rank(program(LANEWIRE, &["run", "-n", "3"]), master(), 0, 8);
    job.env("TORCHELASTIC_RUN_ID", "outer").arg(example("ring"));
    assert_eq!(sorted_lines(&finish(&mut job).success()), RING);
}

#[test]
fn an_allgather_makes_a_job() {
    let context = Context::builder().ignore_environment().transports("shm").build().unwrap();
    let (parts, (ended, ends)) = (&*Box::leak(Box::new(Mutex::new([const { Vec::new() }; 3]))), channel());
    for rank in 0..3 {
        let (context, ended) = (context.clone(), ended.clone());
        thread::spawn(move || {
            let allgather = |own: &[u8]| {
                parts.lock().unwrap()[rank] = own.to_vec();
                while parts.lock().unwrap().iter().any(Vec::is_empty) {
                    thread::sleep(Duration::from_millis(1));
                }
                Ok(parts.lock().unwrap().concat())
            };
            let (mut job, mut all) = (Job::from_allgather(&context, allgather).unwrap(), [0; 3]);
            job.world().unwrap().allgather(&mut job, &[rank], &mut all).unwrap();
            ended.send((job.rank() == rank, all)).unwrap();
        });
    }
    (0..3).for_each(|_| assert_eq!(ends.recv_timeout(WATCHDOG), Ok((true, [0, 1, 2]))));
}

#[test]
fn an_allgather_that_fails_or_garbles_is_named() {
    let context = Context::builder().ignore_environment().transports("shm").build().unwrap();
    let failed = Job::from_allgather(&context, |_| Err("no route".into())).unwrap_err();
    assert_eq!(failed.to_string(), "the allgather failed: no route");
    let check = |garble: fn(&[u8]) -> Vec<u8>, reason| {
        let error = Job::from_allgather(&context, |own| Ok(garble(own))).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(reason), "{error:?}");
    };
    check(|own| own[1..].to_vec(), "no multiple");
    check(|own| [own, &vec![0; own.len()]].concat(), "rank 1 is not a Lanewire address");
    check(|own| own.repeat(2), "twice");
    check(|_| Vec::new(), "lacks this worker's own address");
}
