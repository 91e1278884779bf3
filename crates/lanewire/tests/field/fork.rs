//! A process that forks while it has workers.
#![allow(unsafe_code)]

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::Ordering::SeqCst,
    time::Instant,
};

use lanewire::{ErrorKind, Filter};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::{
    deaths::assert_noticed_in_time,
    server::{echo, serve},
    support::{
        MIB, Pair, Role, Transport, assert_pattern, eventually, failure, isolated, usage::shared_mappings,
        watched,
    },
};

between_workers!(inherited_handles_fail_and_a_new_context_works, a_child_does_not_hide_its_parents_death,);

/// Runs `work` in a forked child, which takes its copy of `inherited`. The parent gets its own back.
fn fork<T>(inherited: T, work: impl FnOnce(T)) -> (Pid, T) {
    // SAFETY: the process's other threads hold no lock that the child takes, and the child never returns.
    let pid = unsafe { libc::fork() };
    if let Some(pid) = Pid::from_raw(pid) {
        return (pid, inherited);
    }
    let has_failed = catch_unwind(AssertUnwindSafe(|| work(inherited))).is_err();
    // SAFETY: it ends the process.
    unsafe { libc::_exit(has_failed.into()) }
}

fn holds_shared_memory() -> bool {
    let mut files =
        std::fs::read_dir("/proc/self/fd").unwrap().flat_map(|entry| entry.unwrap().path().read_link());
    files.any(|file| file.to_string_lossy().starts_with("/memfd:lanewire"))
}

fn inherited_handles_fail_and_a_new_context_works(transport: Transport) {
    let server = Role::new("server", |parent| serve(&parent, transport.worker()));
    isolated(|| {
        let (mut server, mut worker) = (server.spawn(), transport.worker());
        let address = server.hear();
        let (to, own) = (worker.connect(&address).unwrap(), worker.connect(&worker.address()).unwrap());
        echo(&mut worker, to, MIB).unwrap();
        let receives = [1, 2].map(|tag| worker.start_recv_payload(tag));
        let unused = worker.context().worker().unwrap();
        let _region = worker.context().allocate(8).unwrap();
        assert!(holds_shared_memory());

        let (child, (mut worker, receives, _)) =
            fork((worker, receives, unused), |(mut worker, [waited, dropped], unused)| {
                assert!(!holds_shared_memory());
                // Made first, so that its descriptors get the numbers that the inherited ones had.
                let mut pair = Pair::new(transport);
                failure(worker.send(to, 1, b""), ErrorKind::Forked);
                failure(worker.progress(), ErrorKind::Forked);
                failure(worker.descriptor(), ErrorKind::Forked);
                failure(worker.context().worker(), ErrorKind::Forked);
                failure(worker.wait(waited), ErrorKind::Forked);
                worker.waker().wake();
                drop((dropped, unused));
                failure(worker.close(), ErrorKind::Forked);

                let send = pair.start_send(1, 1, MIB);
                pair.expect_next(1, 1, MIB);
                pair.expect_sent([send]);
                let to = pair.sender().connect(&address).unwrap();
                echo(pair.sender(), to, 8).unwrap();
            });
        assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));

        echo(&mut worker, to, MIB).unwrap();
        for (tag, receive) in (1..).zip(receives) {
            worker.send(own, tag, &crate::support::pattern(tag, 8)).unwrap();
            assert_pattern(&worker.wait(receive).unwrap().1, tag, 8);
        }
        assert_eq!(crate::support::lane_totals(&mut worker, |lane| lane.reconnects), 0);
        transport.assert_used_by(&mut worker);
    });
}

fn a_child_does_not_hide_its_parents_death(transport: Transport) {
    let forking = Role::new("forking", |parent| {
        let mut worker = transport.worker();
        parent.say(worker.address());
        worker.recv_payload(1).unwrap();
        let _kept = fork(worker, |_inherited| {
            parent.say("forked");
            parent.wait();
            parent.say("alive");
        });
        loop {
            std::thread::park();
        }
    });
    let (mut peer, mut worker) = (forking.spawn(), transport.worker());
    let to = worker.connect(&peer.hear()).unwrap();
    worker.send(to, 1, b"").unwrap();
    assert_eq!(peer.hear::<String>(), "forked");
    peer.kill();
    let killed = Instant::now();
    failure(worker.recv_payload(Filter::any().source(to)), ErrorKind::PeerLost);
    assert_noticed_in_time(killed);
    peer.say("are you there?");
    assert_eq!(peer.hear::<String>(), "alive");
    transport.assert_used_by(&mut worker);
}

#[test]
fn a_child_keeps_the_regions_of_which_it_has_views_and_no_others() {
    watched(|| {
        isolated(|| {
            let context = Transport::SHM.context(&[]);
            let [viewed, pointed, unseen] = [(); 3].map(|()| context.allocate(MIB).unwrap());
            let (words, pointer) = (viewed.words().unwrap(), pointed.as_ptr());
            pointed.write(MIB - 1, &[7u8]).unwrap();
            let (child, ()) = fork((), |()| {
                assert_eq!(shared_mappings().len(), 2);
                failure(unseen.words(), ErrorKind::Forked);
                eventually(|| words[0].load(SeqCst) == 1);
                // SAFETY: the pointer was taken before the fork, and nothing writes there.
                words[1].store(unsafe { pointer.add(MIB - 1).read() }.into(), SeqCst);
            });
            drop(pointed);
            words[0].store(1, SeqCst);
            assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
            assert_eq!(words[1].load(SeqCst), 7);
        })
    });
}
