//! What needs processes of its own: idle time, threads, forks and deaths.
#![allow(unsafe_code)]

use std::{
    fs,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use lanewire::{ErrorKind, Filter};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};

use crate::{
    rig::{Drive, Pair, Rig, Wakes, block_on, echo, runtime},
    support::{
        KIB, MIB, Role, Transport, assert_pattern, eventually, failure, isolated, pattern,
        usage::{is_under_valgrind, processor_time_of_process},
        watched,
    },
};

#[allow(dead_code, reason = "its `main` only reads the arguments")]
#[path = "../../../../examples/kv_server.rs"]
mod kv_server;

macro_rules! on_shm_and_tcp {
    ($($behaviour:ident),* $(,)?) => { $(
        mod $behaviour {
            #[test]
            fn shm() {
                super::watched(|| super::$behaviour(super::Transport::SHM));
            }

            #[test]
            fn tcp() {
                super::watched(|| super::$behaviour(super::Transport::TCP));
            }
        }
    )* };
}

on_shm_and_tcp!(
    idle_handles_sleep_and_tokio_needs_no_thread,
    inherited_handles_fail_and_leave_the_parent_alone,
    short_sends_complete_while_the_peer_is_stopped,
    a_killed_peer_fails_the_futures_that_name_it,
    the_kv_server_serves_a_thousand_clients_while_some_are_killed,
);

fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

fn idle_handles_sleep_and_tokio_needs_no_thread(transport: Transport) {
    const IDLE: Duration = Duration::from_millis(400);
    async fn idle(rig: Rig, threads_before: usize) {
        let Pair { near, far, to_far, .. } = rig.pair().await;
        let (server, mut receive) = (rig.spawn(echo(&far, 1)), near.recv_payload(1));
        Wakes::new().park(&mut receive);
        for _ in 0..300 {
            near.call(to_far, 1, b"").await.unwrap();
        }
        rig.pause(IDLE / 8).await;
        let before = processor_time_of_process();
        rig.pause(IDLE).await;
        let used = processor_time_of_process() - before;
        assert!(used < IDLE / 40 || is_under_valgrind(), "it used {used:?} of processor time in {IDLE:?}");
        if rig.drive == Drive::Tokio {
            assert_eq!(threads(), threads_before + 2, "only the two contexts have threads");
        }
        near.call(to_far, 1, b"").await.unwrap();
        far.close().await.unwrap();
        server.await;
    }
    isolated(|| {
        let before = threads();
        for drive in [Drive::Thread, Drive::Plain, Drive::Tokio] {
            let rig = Rig { transport, drive };
            rig.block_on(Box::pin(idle(rig, before)));
            eventually(|| threads() == before);
        }
    });
}

fn inherited_handles_fail_and_leave_the_parent_alone(transport: Transport) {
    isolated(|| {
        let rig = Rig { transport, drive: Drive::Thread };
        let Pair { near, far, to_far, .. } = block_on(rig.pair());
        let (inbox, [waited, dropped]) = (far.serve(1).unwrap(), [1, 2].map(|tag| far.recv(tag, vec![7u8])));
        let (unused, mut driver) = transport.worker().share().unwrap();
        Wakes::new().park(&mut driver);

        // SAFETY: the process's other threads hold no lock that the child takes, and the child never returns.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            let in_child = move || {
                let failed = block_on(waited).unwrap_err();
                assert_eq!((failed.error.kind(), failed.buffer), (ErrorKind::Forked, vec![7]));
                failure(block_on(near.send(to_far, 1, b"")), ErrorKind::Forked);
                failure(block_on(inbox.recv()), ErrorKind::Forked);
                failure(block_on(far.close()), ErrorKind::Forked);
                failure(block_on(&mut driver), ErrorKind::Forked);
                drop((dropped, inbox, near, far, unused, driver));

                let Pair { near, far, to_far, .. } = block_on(rig.pair());
                drop(near.send(to_far, 1, [9u8]));
                assert_eq!(block_on(far.recv(1, [0u8])).unwrap().1, [9]);
            };
            // SAFETY: it ends the process.
            unsafe { libc::_exit(catch_unwind(AssertUnwindSafe(in_child)).is_err().into()) }
        };
        assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
        for (tag, receive) in [(1, waited), (2, dropped)] {
            drop(near.send(to_far, tag, [tag as u8]));
            assert_eq!(block_on(receive).unwrap().1, [tag as u8]);
        }
    });
}

fn short_sends_complete_while_the_peer_is_stopped(transport: Transport) {
    /// Far more than a ring or the first credit holds.
    const COUNT: u64 = 200;
    let rig = Rig { transport, drive: Drive::Thread };
    let receiver = Role::new("receiver", |parent| {
        let shared = rig.share(transport.worker());
        parent.say(shared.address());
        (0..COUNT)
            .for_each(|seed| assert_pattern(&block_on(shared.recv_payload(1)).unwrap().1, seed, 8 * KIB));
        block_on(shared.close()).unwrap();
    });
    let (mut peer, shared) = (receiver.spawn(), rig.share(transport.worker()));
    let to = shared.connect(&peer.hear()).unwrap();
    block_on(shared.wait_connected(to)).unwrap();
    peer.stop();
    for seed in 0..COUNT {
        block_on(shared.send(to, 1, pattern(seed, 8 * KIB))).unwrap();
    }
    peer.resume();
    peer.finish();
}

fn a_killed_peer_fails_the_futures_that_name_it(transport: Transport) {
    let rig = Rig { transport, drive: Drive::Thread };
    let silent = Role::new("silent", |parent| {
        let shared = rig.share(transport.worker());
        let inbox = shared.serve(1).unwrap();
        parent.say(shared.address());
        let _unanswered = block_on(inbox.recv()).unwrap();
        parent.say("called");
        parent.wait();
    });
    let (mut peer, shared) = (silent.spawn(), rig.share(transport.worker()));
    let to = shared.connect(&peer.hear()).unwrap();
    let (mut call, wakes) = (shared.call(to, 1, b""), Wakes::new());
    let (send, receive) = (shared.send(to, 1, vec![0u8; MIB]), shared.recv_payload(Filter::any().source(to)));
    let mut from_anyone = shared.recv_payload(1);
    wakes.park(&mut call);
    assert_eq!(peer.hear::<String>(), "called");
    peer.kill();
    eventually(|| wakes.count() == 1);
    assert_eq!(failure(block_on(call), ErrorKind::PeerLost).peer(), Some(to));
    failure(block_on(send), ErrorKind::PeerLost);
    failure(block_on(receive), ErrorKind::PeerLost);
    wakes.park(&mut from_anyone);
}

fn the_kv_server_serves_a_thousand_clients_while_some_are_killed(transport: Transport) {
    const PROCESSES: usize = 10;
    const CLIENTS_EACH: usize = 100;
    const KILLED: usize = 3;
    let server = Role::new("server", |parent| {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        let mut worker = transport.worker();
        parent.say(worker.listen("127.0.0.1:0").unwrap());
        runtime().block_on(kv_server::serve(worker)).unwrap();
    });
    let clients = Role::new("clients", |parent| {
        let (rig, runtime) = (Rig { transport, drive: Drive::Tokio }, runtime());
        let shared = runtime.block_on(async { rig.share(transport.worker()) });
        let place: String = parent.hear();
        let clients = runtime.block_on(kv_server::Client::dial(&shared, &place, CLIENTS_EACH)).unwrap();
        rig.assert_used_by(&shared);
        loop {
            runtime.block_on(kv_server::exercise(&clients, parent.hear())).unwrap();
            let [accepted, lost] = runtime.block_on(clients[0].census()).unwrap();
            parent.say(format!("{accepted} accepted, {lost} lost"));
        }
    });
    // Its line for each lost client would fill a pipe that nobody reads.
    let mut server = server.spawn_with(|command| {
        command.stderr(std::process::Stdio::null());
    });
    let (place, mut processes) = (server.hear::<String>(), [(); PROCESSES].map(|()| clients.spawn()));
    let exercise = |processes: &mut [crate::support::Child], rounds: u64| {
        processes.iter_mut().for_each(|process| process.say(rounds));
        processes.iter_mut().map(|process| process.hear::<String>()).last().unwrap()
    };
    processes.iter_mut().for_each(|process| process.say(&place));
    exercise(&mut processes, 1);
    let (victims, survivors) = processes.split_at_mut(KILLED);
    eventually(|| exercise(&mut survivors[..1], 0) == "1000 accepted, 0 lost");

    victims.iter_mut().for_each(|victim| victim.say(100_000));
    for victim in victims {
        exercise(&mut survivors[..1], 1);
        survivors.iter_mut().for_each(|survivor| survivor.say(2));
        victim.kill();
        survivors.iter_mut().for_each(|survivor| drop(survivor.hear::<String>()));
    }
    eventually(|| exercise(&mut survivors[..1], 0) == "1000 accepted, 300 lost");
    assert_eq!(exercise(survivors, 2), "1000 accepted, 300 lost");
}
