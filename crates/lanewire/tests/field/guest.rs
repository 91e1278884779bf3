//! The library as a guest in a process: idle time, files, descriptors and signals.
#![allow(unsafe_code)]

use std::{fs, thread, time::Duration};

use lanewire::{Address, ErrorKind, Worker};

use crate::{
    server::{echo, serve},
    support::{
        MIB, Pair, Role, Transport, failure, isolated, pattern, serve_echo,
        usage::{descriptors, field_of, is_under_valgrind, processor_time_of_process, shared_mappings},
    },
};

between_workers!(
    an_idle_server_sleeps_and_wakes_promptly,
    a_worker_that_waits_for_a_stopped_peer_sleeps,
    killed_jobs_leave_nothing_behind,
    descriptors_close_on_exec_and_with_their_context,
    no_signal_is_handled_or_raised,
);

const IDLE: Duration = Duration::from_secs(1);

#[track_caller]
fn assert_process_sleeps_through(wait: impl FnOnce()) {
    let before = processor_time_of_process();
    wait();
    let used = processor_time_of_process() - before;
    assert!(used < IDLE / 50 || is_under_valgrind(), "it used {used:?} of processor time in {IDLE:?}");
}

fn an_idle_server_sleeps_and_wakes_promptly(transport: Transport) {
    isolated(|| {
        let (mut server, context) = (transport.worker(), transport.context(&[]));
        serve_echo(&mut server, 1);
        let connect = |mut client: Worker| (client.connect(&server.address()).unwrap(), client);
        let mut clients: Vec<_> = (0..4).map(|_| context.worker().unwrap()).map(connect).collect();
        let serving = thread::spawn(move || server.recv_payload(1).map(|_| server).unwrap());
        clients.iter_mut().for_each(|(to, client)| echo(client, *to, MIB).unwrap());
        assert_process_sleeps_through(|| thread::sleep(IDLE));
        for (to, client) in &mut clients {
            // No timer of the server's is due this soon, so only the message can have woken it.
            client.call(*to, lanewire::Active::handler(1).timeout(Duration::from_secs(3)), b"").unwrap();
        }
        let (to, client) = &mut clients[0];
        client.send(*to, 1, b"").unwrap();
        transport.assert_used_by(&mut serving.join().unwrap());
    });
}

fn a_worker_that_waits_for_a_stopped_peer_sleeps(transport: Transport) {
    let server = Role::new("server", |parent| serve(&parent, transport.worker()));
    isolated(|| {
        let (mut server, mut worker) = (server.spawn(), transport.worker());
        let to = worker.connect(&server.hear()).unwrap();
        // This earns the credit to fill the lane.
        (0..300).for_each(|_| echo(&mut worker, to, 60_000).unwrap());
        server.stop();
        (0..400).for_each(|_| drop(worker.start_send(to, 1, vec![0u8; 60_000])));
        let last = [worker.start_send(to, 1, vec![0u8; MIB])];
        let mut wait = |time| assert_eq!(worker.wait_any(&last, Some(time)), None);
        wait(IDLE / 10);
        assert_process_sleeps_through(|| wait(IDLE));
        assert_process_sleeps_through(|| thread::sleep(IDLE));
        transport.assert_used_by(&mut worker);
        server.kill();
    });
}

/// Two workers that have exchanged a large message, and have every kind of descriptor.
fn busy_pair(transport: Transport) -> Pair {
    let mut pair = Pair::new(transport);
    pair.receiver().listen("127.0.0.1:0").unwrap();
    pair.receiver().descriptor().unwrap();
    let send = pair.start_send(1, 1, MIB);
    pair.expect_next(1, 1, MIB);
    pair.expect_sent([send]);
    pair
}

fn killed_jobs_leave_nothing_behind(transport: Transport) {
    let job = Role::new("job", |parent| {
        let (before, mut pair) = (descriptors(), busy_pair(transport));
        // Only what has a name in a file system can outlive its process.
        let is_nameless =
            |target: &str| ["socket:", "anon_inode:", "/memfd:"].iter().any(|kind| target.contains(kind));
        let opened = descriptors().into_iter().filter(|(number, _)| !before.contains_key(number));
        let named: Vec<_> = opened
            .map(|(_, target)| target)
            .chain(shared_mappings())
            .filter(|used| !is_nameless(used))
            .collect();
        assert_eq!(named, [""; 0]);
        parent.say(pair.receiver().address());
        parent.wait();
    });
    let home =
        format!("{}/killed-jobs-{}-{}", env!("CARGO_TARGET_TMPDIR"), transport.name, std::process::id());
    fs::create_dir_all(&home).unwrap();
    let places = ["HOME", "TMPDIR", "XDG_RUNTIME_DIR"].map(|variable| (variable, &home));
    let sockets_of = |address: &Address| {
        let (all, id) =
            (fs::read_to_string("/proc/net/unix").unwrap(), format!("{:016x}", address.worker_id()));
        all.lines().filter(|line| line.contains(&id)).map(String::from).collect::<Vec<_>>()
    };
    let mut jobs: Vec<_> =
        (0..20).map(|_| job.spawn_with(|command| _ = command.envs(places).current_dir(&home))).collect();
    let addresses: Vec<Address> = jobs.iter_mut().map(|job| job.hear()).collect();
    assert!(addresses.iter().flat_map(sockets_of).all(|socket| socket.contains(" @")), "a socket has a path");
    for (number, mut job) in jobs.into_iter().enumerate() {
        if number % 2 == 0 {
            job.kill();
        } else {
            job.say("end");
            job.finish();
        }
    }
    assert_eq!(addresses.iter().flat_map(sockets_of).count(), 0);
    fs::remove_dir(&home).expect("a file was left behind");
}

fn descriptors_close_on_exec_and_with_their_context(transport: Transport) {
    isolated(|| {
        let threads = || field_of("/proc/self/status", "Threads");
        let (before, threads_before, pair) = (descriptors(), threads(), busy_pair(transport));
        let opened: Vec<_> =
            descriptors().into_iter().filter(|(number, _)| !before.contains_key(number)).collect();
        assert!(!opened.is_empty());
        for (number, target) in opened {
            let flags =
                i32::from_str_radix(&field_of(&format!("/proc/self/fdinfo/{number}"), "flags"), 8).unwrap();
            assert!(flags & libc::O_CLOEXEC != 0, "{target} stays open across exec");
        }
        drop(pair);
        assert_eq!((descriptors(), shared_mappings()), (before, Vec::new()));
        crate::support::eventually(|| threads() == threads_before);
    });
}

fn no_signal_is_handled_or_raised(transport: Transport) {
    let server = Role::new("server", |parent| serve(&parent, transport.worker()));
    isolated(|| {
        // SAFETY: the default action needs no handler. A program in C starts with it.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let dispositions =
            || ["SigCgt", "SigIgn", "SigBlk"].map(|name| field_of("/proc/thread-self/status", name));
        let (mut server, before, mut worker) = (server.spawn(), dispositions(), transport.worker());
        let to = worker.connect(&server.hear()).unwrap();
        echo(&mut worker, to, 8).unwrap();
        server.kill();
        let outcome = (0..10_000).try_for_each(|_| worker.send(to, 1, &pattern(1, 10_000)));
        failure(outcome, ErrorKind::PeerLost);
        assert_eq!(dispositions(), before);
        transport.assert_used_by(&mut worker);
    });
}
