//! A peer that is stopped holds up nobody else, and is not lost.

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use lanewire::{Address, Endpoint, Envelope, ErrorKind, Filter, Level, Worker};

use crate::{
    relay::Relay,
    support::{Child, MIB, Role, Transport, assert_pattern, eventually, failure, pattern, watched},
};

between_workers!(
    a_stopped_sender_does_not_block_receives_from_any_source,
    many_stopped_senders_cost_a_receive_one_wait,
    a_change_of_sender_keeps_the_order,
    a_short_buffer_does_not_wait_for_a_stopped_sender,
    long_active_messages_share_one_limit,
    late_replies_to_a_stopped_caller_are_bounded
);

/// Announces a long message, sends a short one, and then only waits.
fn sender(transport: Transport) -> Role {
    Role::new("sender", move |parent| {
        let mut worker = transport.worker();
        let to = worker.connect(&parent.hear::<Address>()).unwrap();
        let _long = worker.start_send(to, 1, pattern(1, 4 * MIB));
        worker.send(to, Envelope::tag(1).level(Level::Delivered), &pattern(2, 8)).unwrap();
        parent.say("sent");
        parent.wait();
    })
}

/// Gives the sender, once it is stopped, and another worker whose short message came later.
fn stop_a_sender(role: &Role, transport: Transport, server: &mut Worker) -> (Child, Worker, Endpoint) {
    let mut child = role.spawn();
    child.say(server.address());
    child.hear::<String>();
    child.stop();
    let mut other = transport.worker();
    let to = other.connect(&server.address()).unwrap();
    other.send(to, Envelope::tag(1).level(Level::Delivered), &pattern(3, 8)).unwrap();
    (child, other, to)
}

fn a_stopped_sender_does_not_block_receives_from_any_source(transport: Transport) {
    let role = sender(transport);
    for has_timeout in [true, false] {
        let mut server = transport.worker();
        let (child, mut other, to) = stop_a_sender(&role, transport, &mut server);
        if has_timeout {
            failure(
                server.recv_payload(Filter::tag(1).timeout(Duration::from_millis(20))),
                ErrorKind::TimedOut,
            );
            assert_eq!(server.probe(1).unwrap().len(), 8);
        }
        let mut buffer = vec![0u8; 4 * MIB];
        let len = server.recv(1, &mut buffer).unwrap().len();
        assert_pattern(&buffer[..len], 3, 8);

        // This one comes only once the receive has matched the stopped sender again.
        let receive = server.start_recv_payload(1);
        other.send(to, 1, &pattern(4, 8)).unwrap();
        assert_pattern(&server.wait(receive).unwrap().1, 4, 8);

        child.resume();
        assert_pattern(&server.recv_payload(1).unwrap().1, 1, 4 * MIB);
        assert_pattern(&server.recv_payload(1).unwrap().1, 2, 8);
    }
}

fn a_short_buffer_does_not_wait_for_a_stopped_sender(transport: Transport) {
    let (role, mut server) = (sender(transport), transport.worker_with(&[("single_copy", "off")]));
    let (_child, ..) = stop_a_sender(&role, transport, &mut server);
    let error = failure(server.recv(1, &mut [0u8; 64]), ErrorKind::TimedOut);
    assert_eq!(error.status().unwrap().len(), 4 * MIB);
    assert_eq!(server.recv(1, &mut [0u8; 64]).unwrap().len(), 8);
}

fn long_active_messages_share_one_limit(transport: Transport) {
    let role = Role::new("sender", move |parent| {
        let mut worker = transport.worker();
        let to = worker.connect(&parent.hear::<Address>()).unwrap();
        let _long = worker.start_send_active(to, 1, pattern(1, 6 * MIB));
        worker.send(to, Envelope::tag(1).level(Level::Delivered), b"").unwrap();
        parent.say("sent");
        parent.wait();
    });
    let mut server = transport.worker_with(&[("single_copy", "off"), ("max_allocation", "8M")]);
    let (record, lengths) = mpsc::channel();
    server.on_message(1, move |message| record.send(message.payload().len()).unwrap());
    let (child, mut other, to) = stop_a_sender(&role, transport, &mut server);
    server.progress().unwrap();
    let _sends = [MIB, 4 * MIB].map(|len| other.start_send_active(to, 1, pattern(2, len)));
    let mut next_length = |timeout| {
        failure(server.recv_payload(Filter::tag(9).timeout(timeout)), ErrorKind::TimedOut);
        lengths.try_recv().ok()
    };
    let pause = Duration::from_millis(10);
    eventually(|| next_length(pause) == Some(MIB));
    assert_eq!(next_length(30 * pause), None);
    child.resume();
    for len in [6 * MIB, 4 * MIB] {
        eventually(|| next_length(pause) == Some(len));
    }
}

fn many_stopped_senders_cost_a_receive_one_wait(transport: Transport) {
    const SENDERS: usize = 40;
    let role = Role::new("senders", move |parent| {
        let address = parent.hear::<Address>();
        let context = transport.worker().context().clone();
        let start = |_| {
            let mut worker = context.worker().unwrap();
            let to = worker.connect(&address).unwrap();
            let long = worker.start_send(to, 1, vec![0u8; 4 * MIB]);
            worker.send(to, Envelope::tag(2).level(Level::Delivered), b"").unwrap();
            (worker, long)
        };
        let _senders: Vec<_> = (0..SENDERS).map(start).collect();
        parent.say("sent");
        parent.wait();
    });
    let mut server = transport.worker();
    let (_child, mut other, to) = stop_a_sender(&role, transport, &mut server);
    let _long = other.start_send(to, 1, pattern(4, 4 * MIB));
    // Half a second for each sender would take twice as long as this.
    let filter = Filter::tag(1).timeout(Duration::from_secs(10));
    assert_pattern(&server.recv_payload(filter).unwrap().1, 3, 8);
    assert_pattern(&server.recv_payload(filter).unwrap().1, 4, 4 * MIB);
}

fn late_replies_to_a_stopped_caller_are_bounded(transport: Transport) {
    const CALLS: usize = 600;
    const LEN: usize = 256 << 10;
    let role = Role::new("caller", move |parent| {
        let mut worker = transport.worker();
        let to = worker.connect(&parent.hear::<Address>()).unwrap();
        let calls: Vec<_> = (0..CALLS).map(|_| worker.start_call(to, 1, [0u8; 0])).collect();
        let outcomes =
            calls.into_iter().map(|call| worker.wait(call).map(drop).map_err(lanewire::Error::from));
        let refusals: Vec<_> = outcomes.filter_map(Result::err).collect();
        assert!(refusals.iter().all(|error| error.kind() == ErrorKind::Limit), "{refusals:?}");
        parent.say(refusals.len());
        parent.wait();
    });
    let mut server = transport.worker_with(&[("unmatched_budget", "16M")]);
    let (sender, tokens) = mpsc::channel();
    server.on_message(1, move |message| sender.send(message.defer().unwrap()).unwrap());
    let (mut child, mut deferred) = (role.spawn(), Vec::new());
    child.say(server.address());
    while deferred.len() < CALLS {
        server.progress().unwrap();
        deferred.extend(tokens.try_iter());
    }
    child.stop();
    let payload: Arc<[u8]> = pattern(1, LEN).into();
    let replies: Vec<_> =
        deferred.into_iter().map(|token| server.start_reply(token, &[], payload.clone())).collect();
    child.resume();
    let refused = replies.into_iter().filter_map(|reply| server.wait(reply).err()).count();
    assert!((CALLS - 300..=CALLS - 256).contains(&refused), "{refused}");
    assert_eq!(child.hear::<usize>(), refused);
}

fn a_change_of_sender_keeps_the_order(transport: Transport) {
    let (role, mut server) = (sender(transport), transport.worker());
    let (child, _other, _) = stop_a_sender(&role, transport, &mut server);
    let [first, second] = [(); 2].map(|()| server.start_recv_payload(1));
    assert_pattern(&server.wait(second).unwrap().1, 2, 8);
    // Its sender's next message has been received, so the first receive must keep this one.
    assert_eq!(server.wait_any(std::slice::from_ref(&first), Some(Duration::from_secs(1))), None);
    child.resume();
    assert_pattern(&server.wait(first).unwrap().1, 1, 4 * MIB);
    assert_pattern(&server.recv_payload(1).unwrap().1, 3, 8);
}

#[test]
fn a_reset_loses_a_client_only_if_it_is_dead() {
    watched(|| {
        let role = Role::new("client", |parent| {
            let mut worker = Transport::TCP.worker();
            let server = worker.dial(&parent.hear::<String>()).unwrap();
            parent.wait();
            worker.send(server, 1, b"alive").unwrap();
            parent.wait();
        });
        for is_killed in [false, true] {
            let mut server = Transport::TCP.worker_with(&[("peer_timeout", "100s")]);
            let place = server.listen("127.0.0.1:0").unwrap().to_string();
            let (relay, mut child) = (Relay::calm(&place), role.spawn());
            child.say(relay.address());
            let client = server.accept().unwrap();
            server.send(client, Envelope::tag(1).level(Level::Delivered), b"").unwrap();
            child.stop();
            relay.redirect(&place);
            server.send(client, 1, b"this byte resets the connection").unwrap();
            thread::sleep(Duration::from_secs(2));

            let from_client = Filter::any().source(client).timeout(Duration::from_secs(20));
            if is_killed {
                child.kill();
                failure(server.recv_payload(from_client), ErrorKind::PeerLost);
            } else {
                child.resume();
                child.say("go on");
                assert_eq!(*server.recv_payload(from_client).unwrap().1, *b"alive");
            }
        }
    });
}
