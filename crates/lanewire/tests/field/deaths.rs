//! Peers that are killed, stopped, busy, or gone right after their last message.

use std::{
    sync::mpsc::channel,
    thread,
    time::{Duration, Instant},
};

use lanewire::{Address, Envelope, ErrorKind, Filter, Level};

use crate::{
    server::{echo, serve},
    support::{
        KIB, MIB, Role, Transport, assert_mentions, assert_pattern, failure, pattern, record_errors,
        serve_echo,
        usage::{is_under_valgrind, repeats},
    },
};

between_workers!(
    a_killed_server_fails_every_pending_operation,
    a_client_killed_in_a_flood_spares_the_others,
    a_receiver_killed_in_mid_transfer_gives_the_buffer_back,
    a_sender_killed_in_mid_transfer_delivers_no_part,
    no_message_takes_the_place_of_one_that_died_with_its_sender,
    a_stopped_peer_is_late_but_not_lost,
    a_stopped_peer_delays_close_only_until_its_deadline,
    a_peer_that_computes_is_not_lost,
    the_last_message_before_an_exit_arrives,
);

/// The promise is one second. The rest is for a loaded machine, and still far below any other timeout.
#[track_caller]
pub fn assert_noticed_in_time(killed: Instant) {
    assert!(
        killed.elapsed() < Duration::from_secs(3) || is_under_valgrind(),
        "it took {:?}",
        killed.elapsed()
    );
}

fn a_killed_server_fails_every_pending_operation(transport: Transport) {
    let server = Role::new("server", |parent| serve(&parent, transport.worker()));
    let (mut server, mut worker) = (server.spawn(), transport.worker());
    let (to, errors) = (worker.connect(&server.hear()).unwrap(), record_errors(&mut worker));
    echo(&mut worker, to, 8).unwrap();
    server.stop();
    let (receive, from_anyone) =
        (worker.start_recv_payload(Filter::any().source(to)), worker.start_recv_payload(1));
    let sends = [(Envelope::tag(1), MIB), (Envelope::tag(1).synchronous(), 8)]
        .map(|(envelope, len)| worker.start_send(to, envelope, pattern(1, len)));
    let call = worker.start_call(to, 1, [0u8; 8]);

    server.kill();
    let killed = Instant::now();
    let error = failure(worker.wait(receive), ErrorKind::PeerLost);
    assert_noticed_in_time(killed);
    assert_eq!(error.peer(), Some(to));
    assert_mentions(error, &[&format!(":{}", server.pid()), "is lost"]);
    sends.into_iter().for_each(|send| drop(failure(worker.wait(send), ErrorKind::PeerLost)));
    failure(worker.wait(call), ErrorKind::PeerLost);
    failure(worker.send(to, 1, b""), ErrorKind::PeerLost);
    assert!(!worker.test(&from_anyone));
    assert_eq!(errors.try_iter().map(|error| error.peer()).collect::<Vec<_>>(), [Some(to)]);
    transport.assert_used_by(&mut worker);
}

fn a_client_killed_in_a_flood_spares_the_others(transport: Transport) {
    let len_of = |seed: u64| [8, 3000, 50 * KIB][seed as usize % 3];
    let client = Role::new("client", |parent| {
        let mut worker = transport.worker();
        let to = worker.dial(&parent.hear::<String>()).unwrap();
        (0..1 << 20).for_each(|seed| worker.send(to, seed, &pattern(seed, len_of(seed))).unwrap());
    });
    let mut server = transport.worker();
    let (listener, errors) = (server.listen("127.0.0.1:0").unwrap(), record_errors(&mut server));
    let mut start_client = || {
        let mut child = client.spawn();
        child.say(listener);
        (child, server.accept().unwrap())
    };
    let (mut victim, other) = (start_client(), start_client());
    let receive = |server: &mut lanewire::Worker, from, seed| {
        let received = server.recv_payload(Filter::any().source(from));
        received.map(|(_, bytes)| assert_pattern(&bytes, seed, len_of(seed)))
    };
    (0..1000).for_each(|seed| receive(&mut server, victim.1, seed).unwrap());

    victim.0.kill();
    let killed = Instant::now();
    let error = (1000..).find_map(|seed| receive(&mut server, victim.1, seed).err()).unwrap();
    assert_noticed_in_time(killed);
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(victim.1)));

    let mut later = client.spawn();
    later.say(listener);
    for from in [other.1, server.accept().unwrap()] {
        (0..1000).for_each(|seed| receive(&mut server, from, seed).unwrap());
    }
    assert_eq!(errors.try_iter().map(|error| error.peer()).collect::<Vec<_>>(), [Some(victim.1)]);
    transport.assert_used_by(&mut server);
}

const LONG: usize = 100_000_000;

fn a_receiver_killed_in_mid_transfer_gives_the_buffer_back(transport: Transport) {
    let server = Role::new("server", |parent| serve(&parent, transport.worker()));
    let receiver = Role::new("receiver", |parent| {
        let mut worker = transport.worker();
        parent.say(worker.address());
        let claim = worker.claim(1).unwrap();
        let source = claim.status().source();
        let receive = worker.start_recv_claimed(claim, vec![0u8; LONG]);
        // The answer to this comes behind the first chunks.
        worker.send(source, Envelope::tag(2).level(lanewire::Level::Delivered), b"").unwrap();
        assert!(!worker.test(&receive));
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
    });
    let (mut server, mut receiver, mut worker) = (server.spawn(), receiver.spawn(), transport.worker());
    let [other, doomed] = [server.hear(), receiver.hear()].map(|address| worker.connect(&address).unwrap());
    echo(&mut worker, other, 8).unwrap();

    let send = worker.start_send(doomed, 1, pattern(1, LONG));
    let failed = worker.wait(send).unwrap_err();
    assert_eq!((failed.error.kind(), failed.error.peer()), (ErrorKind::PeerLost, Some(doomed)));
    assert_pattern(&failed.buffer, 1, LONG);
    assert!(worker.try_probe(2).unwrap().is_some());
    echo(&mut worker, other, MIB).unwrap();
    transport.assert_used_by(&mut worker);
}

fn a_sender_killed_in_mid_transfer_delivers_no_part(transport: Transport) {
    let sender = Role::new("sender", |parent| {
        let mut worker = transport.worker();
        let to = worker.connect(&parent.hear()).unwrap();
        let _sends =
            [(1, LONG), (1, LONG), (3, 8)].map(|(tag, len)| worker.start_send(to, tag, vec![0u8; len]));
        worker.send(to, 2, b"").unwrap();
        parent.wait();
    });
    let (mut sender, mut worker) = (sender.spawn(), transport.worker());
    sender.say(worker.address());
    let from = worker.recv_payload(2).unwrap().0.source();
    sender.stop();
    let receive = worker.start_recv(Filter::tag(1).source(from), vec![0u8; LONG]);
    let from_anyone = worker.start_recv(1, vec![0u8; LONG]);
    worker.progress().unwrap();
    sender.kill();
    let killed = Instant::now();
    assert_eq!(failure(worker.wait(receive), ErrorKind::PeerLost).peer(), Some(from));
    assert_noticed_in_time(killed);
    // What had arrived whole is still there, and what was only announced is not.
    assert_eq!(worker.recv_payload(Filter::tag(3).source(from)).unwrap().0.len(), 8);
    failure(worker.recv_payload(Filter::tag(1).source(from)), ErrorKind::PeerLost);
    assert_eq!(worker.stats().unwrap().unmatched_bytes, 0);
    // A receive from any source had matched the second message, and goes on to another sender's.
    let mut other = transport.worker();
    let to = other.connect(&worker.address()).unwrap();
    other.send(to, 1, b"next").unwrap();
    assert_eq!(worker.wait(from_anyone).unwrap().0.len(), 4);
    transport.assert_used_by(&mut worker);
}

fn no_message_takes_the_place_of_one_that_died_with_its_sender(transport: Transport) {
    const LENGTHS: [usize; 3] = [4, LONG, 8];
    let sender = Role::new("sender", |parent| {
        let mut worker = transport.worker();
        let to = worker.connect(&parent.hear()).unwrap();
        let _sends = LENGTHS.map(|len| {
            [worker.start_send(to, 1, vec![0u8; len]), worker.start_send_active(to, 1, vec![0u8; len])]
        });
        worker.send(to, Envelope::tag(2).level(Level::Delivered), b"").unwrap();
        parent.say("sent");
        parent.wait();
    });
    let (mut sender, mut worker, (record, handled)) = (sender.spawn(), transport.worker(), channel());
    worker.on_message(1, move |message| record.send(message.payload().len()).unwrap());
    // Only the service thread works until the sender has gone, so neither long payload is asked for.
    sender.say(worker.address());
    sender.hear::<String>();
    sender.kill();
    let from = worker.recv_payload(2).unwrap().0.source();
    failure(worker.recv_payload(Filter::tag(3).source(from)), ErrorKind::PeerLost);
    assert_eq!(worker.recv_payload(Filter::tag(1).source(from)).unwrap().0.len(), 4);
    failure(worker.recv_payload(Filter::tag(1).source(from)), ErrorKind::PeerLost);
    while worker.progress().unwrap() {}
    assert_eq!(handled.try_iter().collect::<Vec<_>>(), [4]);
}

fn a_stopped_peer_is_late_but_not_lost(transport: Transport) {
    const COUNT: u64 = 400;
    let peer = Role::new("peer", |parent| {
        let mut worker = transport.worker();
        serve_echo(&mut worker, 1);
        parent.say(worker.address());
        (0..COUNT).for_each(|seed| assert_pattern(&worker.recv_payload(1).unwrap().1, seed, 60 * KIB));
        worker.recv_payload(2).unwrap();
    });
    let (mut peer, mut worker) = (peer.spawn(), transport.worker_with(&[("peer_timeout", "2s")]));
    let (to, errors) = (worker.connect(&peer.hear()).unwrap(), record_errors(&mut worker));
    // This earns the credit to fill the lane, and so to close a TCP window.
    (0..300).for_each(|_| echo(&mut worker, to, 60 * KIB).unwrap());
    peer.stop();
    let sends: Vec<_> = (0..COUNT).map(|seed| worker.start_send(to, 1, pattern(seed, 60 * KIB))).collect();
    let hasty = Envelope::tag(3).timeout(Duration::from_secs(3));
    let error = failure(worker.send(to, hasty, &pattern(1, MIB)), ErrorKind::TimedOut);
    assert_mentions(error, &["still connected", "stopped"]);

    peer.resume();
    sends.into_iter().for_each(|send| drop(worker.wait(send).unwrap()));
    assert!(errors.try_recv().is_err());
    worker.send(to, 2, b"").unwrap();
    peer.finish();
    transport.assert_used_by(&mut worker);
}

fn a_stopped_peer_delays_close_only_until_its_deadline(transport: Transport) {
    let server = Role::new("server", |parent| serve(&parent, transport.worker()));
    let (mut server, mut worker) = (server.spawn(), transport.worker_with(&[("close_timeout", "200ms")]));
    let to = worker.connect(&server.hear()).unwrap();
    echo(&mut worker, to, 8).unwrap();
    server.stop();
    (0..50).for_each(|_| worker.send(to, 1, &[0u8; 60 * KIB]).unwrap());
    transport.assert_used_by(&mut worker);
    let start = Instant::now();
    assert_mentions(failure(worker.close(), ErrorKind::TimedOut), &["LANEWIRE_CLOSE_TIMEOUT"]);
    assert!(start.elapsed() < Duration::from_secs(5));
}

fn a_peer_that_computes_is_not_lost(transport: Transport) {
    crate::support::ranks_with(transport, 2, &[("peer_timeout", "2s")], |rank| {
        let peer = rank.next();
        if rank.index == 0 {
            return rank.worker.send(peer, 1, &pattern(1, MIB)).unwrap();
        }
        thread::sleep(Duration::from_secs(3));
        assert_pattern(&rank.worker.recv_payload(1).unwrap().1, 1, MIB);
    });
}

fn the_last_message_before_an_exit_arrives(transport: Transport) {
    const AT_ONCE: u64 = 8;
    let len_of = |seed: u64| [0, 8, 60 * KIB, MIB][seed as usize % 4];
    let sender = Role::new("sender", |parent| {
        let (address, seed, mut worker) = (parent.hear::<Address>(), parent.hear(), transport.worker());
        let to = worker.connect(&address).unwrap();
        // It exits with a message unread, which turns the close of a socket into a reset.
        worker.send(to, 1, b"").unwrap();
        worker.probe(1).unwrap();
        worker.send(to, seed << 8, &pattern(seed, len_of(seed))).unwrap();
    });
    let mut worker = transport.worker();
    let errors = record_errors(&mut worker);
    for batch in 0..repeats(25) as u64 {
        let seeds = batch * AT_ONCE..(batch + 1) * AT_ONCE;
        let start = |seed| {
            let mut child = sender.spawn();
            child.say(format_args!("{}\n{seed}", worker.address()));
            child
        };
        let children: Vec<_> = seeds.clone().map(start).collect();
        let receives: Vec<_> = seeds.clone().map(|seed| worker.start_recv_payload(seed << 8)).collect();
        for _ in seeds.clone() {
            let from = worker.recv_payload(1).unwrap().0.source();
            let chatter = (0..20).try_for_each(|_| worker.send(from, 1, &[0u8; 1000]));
            assert!(chatter.err().is_none_or(|error| error.kind() == ErrorKind::Closed));
        }
        children.into_iter().for_each(|child| drop(child.finish()));
        for (receive, seed) in receives.into_iter().zip(seeds) {
            assert_pattern(&worker.wait(receive).unwrap().1, seed, len_of(seed));
        }
    }
    assert_eq!(errors.try_iter().map(|error| error.to_string()).collect::<Vec<_>>(), [""; 0]);
    transport.assert_used_by(&mut worker);
}
