//! Peers in containers: other namespaces, and system calls that are denied.

use std::{thread, time::Duration};

use lanewire::{ErrorKind, Filter};
use rustix::{process::Uid, thread::set_thread_uid};

use crate::{defaults, hosts::Host, peer::Peer, watched};

const OWN_PIDS: &[&str] = &["unshare", "--pid", "--kill-child", "--mount-proc"];

fn assert_shm(sandbox: &'static [&str], denied_calls: &'static [libc::c_long]) {
    watched(move || {
        let host = Host::new();
        assert_eq!(Peer::start(&host, sandbox, denied_calls).lane_from(&host), "shm/memory");
    });
}

#[test]
fn large_messages_go_by_shm_when_cross_process_reads_are_denied() {
    assert_shm(&[], &[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev, libc::SYS_pidfd_getfd]);
}

#[test]
fn shm_crosses_pid_namespaces() {
    assert_shm(OWN_PIDS, &[]);
}

#[test]
fn shm_crosses_ipc_and_host_name_namespaces() {
    assert_shm(&["unshare", "--ipc", "--uts", "sh", "-ec", "hostname container; exec \"$@\"", "sh"], &[]);
}

#[test]
fn shm_crosses_user_namespaces() {
    assert_shm(&["unshare", "--user", "--map-root-user"], &[]);
}

#[test]
fn only_a_peer_of_the_same_user_maps_a_message_buffer() {
    for (user, single_copies) in [(0, 1), (20_000, 0)] {
        watched(move || {
            let _host = Host::new();
            let mut receiver = defaults().set("single_copy", "off").build().unwrap().worker().unwrap();
            let address = receiver.address();
            let sender = thread::spawn(move || {
                set_thread_uid(Uid::from_raw(user)).unwrap();
                let mut sender = defaults().build().unwrap().worker().unwrap();
                let to = sender.connect(&address).unwrap();
                sender.send(to, 1, &vec![1u8; 1 << 20]).unwrap();
            });
            let buffer = receiver.context().message_buffer(1 << 20).unwrap();
            assert_eq!(receiver.recv_into(1, &buffer).unwrap().len(), 1 << 20);
            sender.join().unwrap();
            let lanes = receiver.stats().unwrap().lanes;
            assert_eq!((&*lanes[0].name, lanes[0].single_copies), ("shm/memory", single_copies));
        });
    }
}

#[test]
fn shm_needs_no_shared_or_system_files() {
    const HIDE: &str = "for place in /dev/shm /sys /proc; do mount -t tmpfs none $place; done; exec \"$@\"";
    assert_shm(&["unshare", "--mount", "--propagation", "private", "sh", "-ec", HIDE, "sh"], &[]);
}

#[test]
fn a_container_with_its_own_network_is_reached_by_tcp() {
    watched(|| {
        let (near, far) = Host::pair();
        assert_eq!(Peer::start(&far, OWN_PIDS, &[]).lane_from(&near), "tcp/shared");
    });
}

#[test]
fn the_death_of_a_container_is_noticed() {
    watched(|| {
        let host = Host::new();
        let (peer, mut node) = (Peer::start(&host, OWN_PIDS, &[]), host.node(defaults()));
        let endpoint = peer.exchange(node.worker());
        drop(peer);
        let error = node.worker().recv_payload(Filter::any().source(endpoint)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
    });
}

#[test]
fn sleepers_wake_when_one_side_has_no_membarrier() {
    watched(|| {
        let host = Host::new();
        let peer = Peer::start(&host, &[], &[libc::SYS_membarrier]);
        let mut node = host.node(defaults().spin(Duration::ZERO));
        let (endpoint, worker) = (peer.exchange(node.worker()), node.worker());
        assert_eq!(worker.stats().unwrap().lanes[0].name, "shm/memory");
        // The pauses lie on both sides of the moment at which the peer goes to sleep.
        for round in 0..500u64 {
            thread::sleep(Duration::from_micros(round));
            worker.send(endpoint, round, b"wake up").unwrap();
            assert_eq!(worker.recv_payload(Filter::any()).unwrap().0.tag(), round);
        }
    });
}

#[test]
fn the_network_works_where_socket_options_and_queries_are_denied() {
    for (transport, call) in [
        ("tcp", libc::SYS_ioctl),
        ("tcp", libc::SYS_getsockopt),
        ("tcp", libc::SYS_setsockopt),
        ("udp", libc::SYS_getsockopt),
        ("udp", libc::SYS_setsockopt),
    ] {
        watched(move || {
            let (near, far) = Host::pair();
            let (peer, mut node) =
                (Peer::start(&far, &[], &[call]), near.node(defaults().transports(transport)));
            peer.exchange(node.worker());
            let lane = node.worker().stats().unwrap().lanes.remove(0);
            assert_eq!((lane.name, lane.reconnects), (format!("{transport}/shared"), 0));
        });
    }
}

#[test]
fn shm_needs_no_madvise() {
    assert_shm(&[], &[libc::SYS_madvise]);
}
