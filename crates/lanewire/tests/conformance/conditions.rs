//! The requests that move no data: connecting, dialling, accepting, probing, claiming and disconnecting.

use std::{
    net::TcpListener,
    time::{Duration, Instant},
};

use lanewire::{Endpoint, Envelope, ErrorKind, Filter, Request, Worker};

use crate::support::{
    MIB, Pair, Role, SPREAD, Side, Transport, assert_mentions, assert_pattern, eventually, failure, pattern,
};

on_every_transport!(
    a_probe_ends_when_its_message_comes,
    claims_take_messages_in_order,
    a_claim_that_is_given_up_loses_no_message,
    a_probe_or_a_claim_times_out_or_is_cancelled,
    a_disconnected_endpoint_connects_again,
);
between_workers!(
    a_connection_is_made_or_fails,
    accepts_get_clients_in_order,
    an_accept_that_is_given_up_loses_no_client,
    an_accept_times_out_is_cancelled_or_loses_its_listener,
    a_dial_that_is_given_up_closes_its_connection,
    a_dial_fails_times_out_or_is_cancelled,
    a_disconnect_delivers_even_if_it_is_given_up,
    a_loss_is_reported_though_its_disconnect_was_given_up,
    a_stopped_peer_delays_requests_only_until_their_deadlines,
    a_worker_closes_with_requests_pending,
);

const SOON: Duration = Duration::from_millis(20);

/// The ways to give up a request, whether or not it has ended.
fn ways_to_give_up<B: Send>() -> [fn(&mut Worker, Request<B>); 2] {
    [|_, request| drop(request), |worker, request| drop(worker.abandon(request))]
}

/// Waits through the completion queue, and returns the endpoint of the request's status.
#[track_caller]
fn finish(worker: &mut Worker, request: Request<()>) -> lanewire::Result<Endpoint> {
    if worker.completions().add(&request, 7) {
        assert_eq!(worker.completions().wait(None).unwrap(), Some(7));
    }
    Ok(worker.wait(request)?.0.source())
}

fn listening(transport: Transport) -> (Worker, String) {
    let mut server = transport.worker();
    let place = server.listen("127.0.0.1:0").unwrap().to_string();
    (server, place)
}

fn a_probe_ends_when_its_message_comes(transport: Transport) {
    let mut pair = Pair::new(transport);
    let other = pair.receiver().start_probe(4);
    for len in SPREAD {
        let probes = [(); 2].map(|()| pair.receiver().start_probe(3));
        assert!(!pair.receiver().test(&probes[0]));
        let send = pair.start_send(Envelope::tag(3).data(4), 1, len);
        let [first, second] = probes.map(|probe| pair.finish(Side::Receiver, probe).unwrap().0);
        let late = pair.receiver().start_probe(Filter::any());
        assert_eq!([second, pair.receiver().wait(late).unwrap().0], [first; 2]);
        assert_eq!(pair.expect_next(3, 1, len), first);
        pair.expect_sent([send]);
    }
    assert!(!pair.receiver().test(&other));
    pair.expect_nothing_left();
}

fn claims_take_messages_in_order(transport: Transport) {
    let mut pair = Pair::new(transport);
    for len in SPREAD {
        let claims = [(); 2].map(|()| pair.receiver().start_claim(1));
        let posted = pair.start_recv(1, len);
        let sends = [0, 1, 2].map(|seed| pair.start_send(1, seed, len));
        pair.expect(posted, 0, len);
        for (claim, seed) in claims.into_iter().zip(1..) {
            let (status, claim) = pair.finish(Side::Receiver, claim).unwrap();
            let claim = claim.unwrap();
            assert_eq!((claim.status(), status.len()), (status, len));
            let receive = pair.receiver().start_recv_claimed(claim, vec![0u8; len]);
            pair.expect(receive, seed, len);
        }
        pair.expect_sent(sends);
    }
    pair.expect_nothing_left();
}

fn a_claim_that_is_given_up_loses_no_message(transport: Transport) {
    let mut pair = Pair::new(transport);
    for give_up in ways_to_give_up() {
        for len in SPREAD {
            let [unmatched, matched, next] = [(); 3].map(|()| pair.receiver().start_claim(1));
            give_up(pair.receiver(), unmatched);
            let first = pair.start_send(1, 0, len);
            pair.until(|pair| pair.receiver().test(&matched));
            give_up(pair.receiver(), matched);
            pair.until(|pair| pair.receiver().test(&next));
            let second = pair.start_send(1, 1, len);
            pair.settle();
            give_up(pair.receiver(), next);
            pair.expect_next(1, 0, len);
            pair.expect_next(1, 1, len);
            pair.expect_sent([first, second]);
        }
    }
    pair.expect_nothing_left();
}

fn a_probe_or_a_claim_times_out_or_is_cancelled(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (worker, filter) = (pair.receiver(), Filter::tag(1).timeout(SOON));
    let (probe, claim) = (worker.start_probe(filter), worker.start_claim(filter));
    assert_mentions(failure(finish(worker, probe), ErrorKind::TimedOut), &["no matching message came"]);
    let failed = worker.wait(claim).unwrap_err();
    assert!(failed.error.kind() == ErrorKind::TimedOut && failed.buffer.is_none());

    let (probe, claim) = (worker.start_probe(1), worker.start_claim(1));
    worker.cancel(&probe);
    worker.cancel(&claim);
    failure(worker.wait(probe), ErrorKind::Cancelled);
    failure(worker.wait(claim), ErrorKind::Cancelled);

    // Cancelling comes too late for a claim that has its message.
    let claim = worker.start_claim(1);
    let send = pair.start_send(1, 1, 8);
    pair.until(|pair| pair.receiver().test(&claim));
    pair.receiver().cancel(&claim);
    let claim = pair.receiver().wait(claim).unwrap().1.unwrap();
    assert_pattern(&pair.receiver().recv_claimed_payload(claim).unwrap().1, 1, 8);
    pair.expect_sent([send]);
}

fn a_disconnected_endpoint_connects_again(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (to, address) = (pair.to_receiver, pair.receiver().address());
    let probe = pair.sender().start_probe(Filter::any().source(to));
    let disconnect = pair.sender().start_disconnect(to);
    assert_eq!(finish(pair.sender(), disconnect).unwrap(), to);
    failure(finish(pair.sender(), probe), ErrorKind::Closed);
    assert_eq!(pair.sender().connect(&address).unwrap(), to);
    let connect = pair.sender().start_wait_connected(to, None);
    assert_eq!(finish(pair.sender(), connect).unwrap(), to);
    assert!(pair.sender().is_connected(to).unwrap());
}

fn a_connection_is_made_or_fails(transport: Transport) {
    let [mut worker, peer, gone] = [(); 3].map(|()| transport.worker());
    let [to_peer, to_gone] = [&peer, &gone].map(|other| worker.connect(&other.address()).unwrap());
    drop(gone);
    drop(worker.start_wait_connected(to_peer, None));
    let [made, refused] = [to_peer, to_gone].map(|to| worker.start_wait_connected(to, None));
    assert_eq!(finish(&mut worker, made).unwrap(), to_peer);
    assert_eq!(failure(finish(&mut worker, refused), ErrorKind::Unreachable).peer(), Some(to_gone));
    let again = worker.start_wait_connected(to_peer, None);
    assert!(!worker.completions().add(&again, 1));
    transport.assert_used_by(&mut worker);
}

fn accepts_get_clients_in_order(transport: Transport) {
    let ((mut server, place), mut client) = (listening(transport), transport.worker());
    let accepts = [(); 2].map(|()| server.start_accept(None));
    for tag in 0..3 {
        let dial = client.start_dial(&place, None);
        let to_server = finish(&mut client, dial).unwrap();
        client.send(to_server, tag, b"").unwrap();
    }
    for (accept, tag) in accepts.into_iter().chain([server.start_accept(None)]).zip(0..) {
        assert_eq!(finish(&mut server, accept).unwrap(), server.recv_payload(tag).unwrap().0.source());
    }
    assert_eq!(server.accept_timeout(Duration::ZERO).unwrap(), None);
    transport.assert_used_by(&mut client);
}

fn an_accept_that_is_given_up_loses_no_client(transport: Transport) {
    let ((mut server, place), mut client) = (listening(transport), transport.worker());
    for give_up in ways_to_give_up() {
        let [unmatched, matched, next] = [(); 3].map(|()| server.start_accept(None));
        give_up(&mut server, unmatched);
        let first = client.dial(&place).unwrap();
        eventually(|| server.test(&matched));
        assert!(!server.test(&next));
        give_up(&mut server, matched);
        assert!(server.test(&next));
        let second = client.dial(&place).unwrap();
        give_up(&mut server, next);
        for (to_server, tag) in [(first, 1), (second, 2)] {
            client.send(to_server, tag, b"").unwrap();
            assert_eq!(server.accept().unwrap(), server.recv_payload(tag).unwrap().0.source());
        }
    }
}

fn an_accept_times_out_is_cancelled_or_loses_its_listener(transport: Transport) {
    let mut server = transport.worker();
    let early = server.start_accept(None);
    failure(finish(&mut server, early), ErrorKind::InvalidInput);
    let place = server.listen("127.0.0.1:0").unwrap();
    let [late, cancelled, orphan] = [Some(SOON), None, None].map(|timeout| server.start_accept(timeout));
    assert_mentions(failure(finish(&mut server, late), ErrorKind::TimedOut), &["no client came"]);
    server.cancel(&cancelled);
    failure(finish(&mut server, cancelled), ErrorKind::Cancelled);
    assert!(!server.test(&orphan));
    server.stop_listening(place).unwrap();
    failure(finish(&mut server, orphan), ErrorKind::InvalidInput);
}

fn a_dial_that_is_given_up_closes_its_connection(transport: Transport) {
    let ((mut server, place), mut client) = (listening(transport), transport.worker());
    for give_up in ways_to_give_up() {
        let dial = client.start_dial(&place, None);
        eventually(|| client.test(&dial));
        let to_client = server.accept().unwrap();
        give_up(&mut client, dial);
        client.progress().unwrap();
        failure(server.recv_payload(Filter::any().source(to_client)), ErrorKind::Closed);
    }
}

fn a_dial_fails_times_out_or_is_cancelled(transport: Transport) {
    let (mut client, silent) = (transport.worker(), TcpListener::bind("127.0.0.1:0").unwrap());
    let place = silent.local_addr().unwrap().to_string();
    let [late, cancelled] = [Some(SOON), None].map(|timeout| client.start_dial(&place, timeout));
    let error = failure(finish(&mut client, late), ErrorKind::TimedOut);
    assert_mentions(&error, &["the connection was not made"]);
    failure(client.is_connected(error.peer().unwrap()), ErrorKind::Closed);
    client.cancel(&cancelled);
    failure(finish(&mut client, cancelled), ErrorKind::Cancelled);
    drop(silent);
    for (place, kind) in [(&*place, ErrorKind::Unreachable), ("127.0.0.1", ErrorKind::InvalidInput)] {
        let dial = client.start_dial(place, None);
        failure(finish(&mut client, dial), kind);
    }
}

fn a_disconnect_delivers_even_if_it_is_given_up(transport: Transport) {
    let cancel: fn(&mut Worker, Request<()>) = |worker, request| {
        worker.cancel(&request);
        failure(worker.wait(request), ErrorKind::Cancelled);
    };
    for give_up in ways_to_give_up().into_iter().chain([cancel]) {
        let mut pair = Pair::new(transport);
        let (to, from) = (pair.to_receiver, Filter::any().source(pair.to_sender));
        let send = pair.start_send(1, 1, MIB);
        let disconnect = pair.sender().start_disconnect(to);
        give_up(pair.sender(), disconnect);
        pair.expect_next(1, 1, MIB);
        pair.expect_sent([send]);
        failure(pair.receiver().recv_payload(from), ErrorKind::Closed);
    }
}

fn a_loss_is_reported_though_its_disconnect_was_given_up(transport: Transport) {
    for (give_up, closes) in ways_to_give_up().into_iter().flat_map(|way| [(way, false), (way, true)]) {
        let [mut worker, receiver] = [(); 2].map(|()| transport.worker_with(&[("close_timeout", "50ms")]));
        let to = worker.connect(&receiver.address()).unwrap();
        assert_eq!(worker.try_send(to, 1, &pattern(1, MIB)).unwrap(), lanewire::Flow::Accepted);
        let [given_up, ended] = [(); 2].map(|()| worker.start_disconnect(to));
        give_up(&mut worker, given_up);
        assert_eq!(worker.wait_any(std::slice::from_ref(&ended), None), Some(0));
        give_up(&mut worker, ended);
        if closes {
            failure(worker.close(), ErrorKind::TimedOut);
        } else {
            failure(worker.disconnect(to), ErrorKind::TimedOut);
            worker.close().unwrap();
        }
    }
}

fn a_stopped_peer_delays_requests_only_until_their_deadlines(transport: Transport) {
    let peer = Role::new("peer", |parent| {
        let workers = [(); 2].map(|()| transport.worker());
        workers.iter().for_each(|worker| parent.say(worker.address()));
        parent.wait();
    });
    let (mut peer, mut worker) = (peer.spawn(), transport.worker_with(&[("LANEWIRE_CLOSE_TIMEOUT", "20ms")]));
    let [known, unknown] = [(); 2].map(|()| worker.connect(&peer.hear()).unwrap());
    worker.wait_connected(known).unwrap();
    peer.stop();
    let (send, start) = (worker.start_send(known, 1, pattern(1, MIB)), Instant::now());
    let disconnect = worker.start_disconnect(known);
    assert_mentions(
        failure(finish(&mut worker, disconnect), ErrorKind::TimedOut),
        &["LANEWIRE_CLOSE_TIMEOUT"],
    );
    assert!(start.elapsed() >= SOON);
    failure(worker.wait(send), ErrorKind::TimedOut);

    let connect = worker.start_wait_connected(unknown, Some(SOON));
    failure(finish(&mut worker, connect), ErrorKind::TimedOut);
    peer.resume();
    worker.wait_connected(unknown).unwrap();
    peer.kill();
}

fn a_worker_closes_with_requests_pending(transport: Transport) {
    let ((server, _), silent) = (listening(transport), TcpListener::bind("127.0.0.1:0").unwrap());
    let place = silent.local_addr().unwrap().to_string();
    let (shared, driver) = server.share().unwrap();
    driver.spawn_thread().unwrap();
    let accept = shared.start((), |worker, ()| worker.start_accept(None));
    let probe = shared.start((), |worker, ()| worker.start_probe(1));
    let claim = shared.start(None, |worker, _| worker.start_claim(1));
    let dial = shared.start((), move |worker, ()| worker.start_dial(&place, None));
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        shared.close().await.unwrap();
        for request in [accept, probe, dial] {
            failure(request.await, ErrorKind::Closed);
        }
        failure(claim.await, ErrorKind::Closed);
    });
}
