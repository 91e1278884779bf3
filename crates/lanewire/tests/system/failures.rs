//! Networks that go silent or reset connections, and peers that are merely quiet.

use std::{
    thread,
    time::{Duration, Instant},
};

use lanewire::{ContextBuilder, Endpoint, Envelope, Error, ErrorKind, Filter, Level, Remote, Rights, Worker};
use rustix::process::Signal;

use crate::{defaults, hosts::Host, pattern, peer::Peer, watched};

const SHORT_TIMEOUT: Duration = Duration::from_secs(3);

fn impatient() -> ContextBuilder {
    defaults().peer_timeout(SHORT_TIMEOUT)
}

/// Cuts a working connection off, and expects `wait` to fail within `timeout`, and so the other side too.
fn assert_silence_is_noticed(
    settings: ContextBuilder,
    timeout: Duration,
    wait: fn(&mut Worker, Endpoint) -> Error,
) {
    watched(move || {
        let (near, far) = Host::pair();
        let (mut client, mut server) = (near.node(settings.clone()), far.node(settings));
        let (endpoint, back) = (client.connect(&server), server.connect(&client));
        client.exchange(endpoint, &mut server);
        for host in [&near, &far] {
            host.firewall("filter hook input", "policy drop");
        }
        let start = Instant::now();
        let error = wait(client.worker(), endpoint);
        assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(endpoint)), "{error}");
        assert!(error.to_string().contains("LANEWIRE_PEER_TIMEOUT"), "{error}");
        assert_eq!(wait_idle(server.worker(), back).kind(), ErrorKind::PeerLost);
        assert!(start.elapsed() < timeout, "it took {:?}", start.elapsed());
    });
}

fn wait_idle(worker: &mut Worker, peer: Endpoint) -> Error {
    worker.recv_payload(Filter::any().source(peer)).unwrap_err()
}

#[test]
fn silence_is_noticed_within_ten_seconds_while_idle() {
    assert_silence_is_noticed(defaults(), Duration::from_secs(10), wait_idle);
}

#[test]
fn silence_is_noticed_within_ten_seconds_while_sending() {
    assert_silence_is_noticed(defaults(), Duration::from_secs(10), |worker, peer| {
        (0..100_000).find_map(|_| worker.send(peer, 1, &[0u8; 10_000]).err()).unwrap()
    });
}

/// The send ends keepalive's watch just before that would have decided.
#[test]
fn a_late_send_does_not_postpone_a_shorter_timeout() {
    let timeout = Duration::from_secs(6);
    assert_silence_is_noticed(defaults().peer_timeout(timeout), timeout, |worker, peer| {
        thread::sleep(Duration::from_secs(3));
        worker.send(peer, Envelope::tag(1).level(Level::Delivered), b"late").unwrap_err()
    });
}

#[test]
fn a_brief_outage_loses_nothing() {
    watched(|| {
        let (near, far) = Host::pair();
        let (mut client, mut server) = (near.node(defaults()), far.node(defaults()));
        let endpoint = client.connect(&server);
        client.exchange(endpoint, &mut server);
        far.firewall("filter hook input", "policy drop");
        client.worker().send(endpoint, 5, b"during the outage").unwrap();
        let early = server.worker().recv_payload(Filter::tag(5).timeout(Duration::from_secs(2)));
        assert_eq!(early.unwrap_err().kind(), ErrorKind::TimedOut);
        far.run("nft flush ruleset");
        assert_eq!(&*server.worker().recv_payload(5).unwrap().1, b"during the outage");
        client.exchange(endpoint, &mut server);
    });
}

#[test]
fn a_send_that_a_reset_and_silence_kept_from_its_peer_fails_the_disconnect() {
    watched(|| {
        let (near, far) = Host::pair();
        let (mut client, mut server) = (near.node(impatient()), far.node(impatient()));
        let endpoint = client.connect(&server);
        client.exchange(endpoint, &mut server);
        far.firewall("filter hook input", "policy drop");
        client.worker().send(endpoint, 1, b"it never arrives").unwrap();
        near.run("ss --kill --tcp dst 10.0.0.2");
        assert_eq!(wait_idle(client.worker(), endpoint).kind(), ErrorKind::PeerLost);
        assert_eq!(client.worker().disconnect(endpoint).unwrap_err().kind(), ErrorKind::PeerLost);
    });
}

#[test]
fn puts_that_were_lost_fail_no_flush_after_a_disconnect() {
    watched(|| {
        let (near, far) = Host::pair();
        let (mut client, mut server) = (near.node(impatient()), far.node(impatient()));
        let (endpoint, back) = (client.connect(&server), server.connect(&client));
        client.exchange(endpoint, &mut server);
        let region = server.worker().context().allocate(8).unwrap();
        let key = region.key(.., Rights::ALL).unwrap();
        for hook in ["filter hook input", "filter hook output"] {
            far.firewall(hook, "policy drop");
        }
        client.worker().put(&Remote::at(endpoint, key, 0).level(Level::Local), &[1u64]).unwrap();
        assert_eq!(wait_idle(client.worker(), endpoint).kind(), ErrorKind::PeerLost);
        assert_eq!(wait_idle(server.worker(), back).kind(), ErrorKind::PeerLost);
        assert_eq!(client.worker().disconnect(endpoint).unwrap_err().kind(), ErrorKind::PeerLost);

        far.run("nft flush ruleset");
        let endpoint = client.connect(&server);
        client.worker().put(&Remote::at(endpoint, key, 0).level(Level::Local), &[2u64]).unwrap();
        client.worker().flush(endpoint).unwrap();
    });
}

#[test]
fn a_computing_peer_is_not_lost() {
    watched(|| {
        let (near, far) = Host::pair();
        let (mut client, mut server) = (near.node(impatient()), far.node(impatient()));
        let endpoint = client.connect(&server);
        client.exchange(endpoint, &mut server);
        let send = client.worker().start_send(endpoint, 5, pattern(32 << 20, 0));
        let answer = client.worker().recv_payload(Filter::any().source(endpoint).timeout(3 * SHORT_TIMEOUT));
        assert_eq!(answer.unwrap_err().kind(), ErrorKind::TimedOut);
        let (_, received) = server.worker().recv_payload(5).unwrap();
        assert!(*received == client.worker().wait(send).unwrap().1);
    });
}

/// One connection is idle; on the other the peer's window closes.
#[test]
fn a_stopped_peer_is_not_lost() {
    watched(|| {
        let (near, far) = Host::pair();
        far.run("echo 4096 65536 65536 > /proc/sys/net/ipv4/tcp_rmem");
        let peer = Peer::start(&far, &[], &[]);
        let (mut idle, mut busy) = (near.node(impatient()), near.node(impatient()));
        let (from_idle, from_busy) = (peer.exchange(idle.worker()), peer.exchange(busy.worker()));
        // A slow link holds the transfer back until the peer has stopped in the middle of it.
        near.run("tc qdisc add dev shared root tbf rate 8mbit burst 32k latency 1s");
        let send = busy.worker().start_send(from_busy, 1, pattern(32 << 20, 0));
        while !near.run("ss --tcp --info").contains("notsent") {
            assert!(!busy.worker().test(&send));
        }
        peer.signal(Signal::STOP);
        let answer = busy.worker().recv_payload(Filter::any().source(from_busy).timeout(3 * SHORT_TIMEOUT));
        assert_eq!(answer.unwrap_err().kind(), ErrorKind::TimedOut);
        let sockets = near.run("ss --tcp --options; tc qdisc del dev shared root");
        assert!(sockets.contains("persist"), "the window never closed: {sockets}");

        peer.signal(Signal::CONT);
        let (_, echo) = busy.worker().recv_payload(1).unwrap();
        assert!(*echo == busy.worker().wait(send).unwrap().1);
        idle.worker().send(from_idle, Envelope::tag(1).synchronous(), b"still there").unwrap();
        assert_eq!(&*idle.worker().recv_payload(1).unwrap().1, b"still there");
    });
}

/// Both sides have heard the other's flow, and then hear nothing for longer than the peer timeout.
#[test]
fn a_peer_that_is_stopped_while_it_is_dialled_again_is_not_lost() {
    watched(|| {
        let (near, far) = Host::pair();
        let (peer, mut node) = (Peer::start(&far, &[], &[]), near.node(defaults()));
        let endpoint = peer.exchange(node.worker());
        far.firewall("filter hook input", "ip protocol tcp drop");
        for host in [&far, &near] {
            host.run("ss --kill --tcp dst 10.0.0.0/24");
        }
        peer.exchange(node.worker());
        peer.signal(Signal::STOP);
        far.run("nft flush ruleset");
        let answer =
            node.worker().recv_payload(Filter::any().source(endpoint).timeout(Duration::from_secs(10)));
        assert_eq!(answer.unwrap_err().kind(), ErrorKind::TimedOut);
        peer.signal(Signal::CONT);
        node.worker().send(endpoint, 1, b"still there").unwrap();
        assert_eq!(&*node.worker().recv_payload(Filter::any().source(endpoint)).unwrap().1, b"still there");
    });
}

#[test]
fn a_first_handshake_that_is_reset_is_begun_again() {
    watched(|| {
        let (near, far) = Host::pair();
        let (peer, mut node) = (Peer::start(&far, &[], &[]), near.node(defaults()));
        peer.signal(Signal::STOP);
        let endpoint = peer.connect(node.worker());
        let send = node.worker().start_send(endpoint, Envelope::tag(1).synchronous(), b"first");
        while !near.run("ss --kill --tcp state established").contains("10.0.0.2") {}
        peer.signal(Signal::CONT);
        node.worker().wait(send).unwrap();
    });
}

/// The peer's kernel takes the connection, and its process is never heard.
#[test]
fn silence_is_noticed_in_the_middle_of_a_handshake() {
    watched(|| {
        let (near, far) = Host::pair();
        let (peer, mut node) = (Peer::start(&far, &[], &[]), near.node(impatient()));
        peer.signal(Signal::STOP);
        let endpoint = peer.connect(node.worker());
        let early = node.worker().recv_payload(Filter::any().source(endpoint).timeout(SHORT_TIMEOUT));
        assert_eq!(early.unwrap_err().kind(), ErrorKind::TimedOut);
        far.firewall("filter hook input", "policy drop");
        // Without a word from the kernel, it would wait a minute for the process.
        let late = node.worker().recv_payload(Filter::any().source(endpoint).timeout(5 * SHORT_TIMEOUT));
        assert_eq!(late.unwrap_err().kind(), ErrorKind::Unreachable);
    });
}

#[test]
fn resets_under_load_lose_and_repeat_nothing() {
    const ROUNDS: usize = 8;
    const LENGTHS: [usize; 6] = [8, 3000, 0, 100_000, 3 << 20, 40];
    watched(|| {
        let (near, far) = Host::pair();
        // A slow link keeps data in flight while the connection is reset.
        for host in [&near, &far] {
            host.run("tc qdisc add dev shared root tbf rate 200mbit burst 128k latency 50ms");
        }
        let mut nodes = [near.node(defaults()), far.node(defaults())];
        let [first, second] = &mut nodes;
        let endpoints = [first.connect(second), second.connect(first)];
        first.exchange(endpoints[0], second);
        for round in 0..ROUNDS {
            let messages = || LENGTHS.into_iter().map(|len| pattern(len, round));
            let requests = [0, 1].map(|side| {
                let worker = nodes[side].worker();
                let start =
                    |bytes| (worker.start_recv_payload(1), worker.start_send(endpoints[side], 1, bytes));
                messages().map(start).collect::<Vec<_>>()
            });
            [&near, &far][round % 2].run("ss --kill --tcp dst 10.0.0.0/24");
            for (node, requests) in nodes.iter_mut().zip(requests) {
                for ((receive, send), expected) in requests.into_iter().zip(messages()) {
                    assert!(*node.worker().wait(receive).unwrap().1 == expected, "round {round}");
                    node.worker().wait(send).unwrap();
                }
            }
        }
        let [first, second] = &mut nodes;
        first.exchange(endpoints[0], second);
        for node in &mut nodes {
            let stats = node.worker().stats().unwrap();
            assert!(stats.lanes[0].reconnects >= ROUNDS as u64 && stats.unmatched_messages == 0, "{stats:?}");
        }
    });
}
