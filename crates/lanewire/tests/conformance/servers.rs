//! What a server learns of its callers: their deadlines, their cancellations, their addresses and their ends.

use std::{
    iter,
    sync::mpsc::channel,
    time::{Duration, Instant},
};

use lanewire::{Active, ErrorKind, Filter, PeerEvent};

use crate::{
    calls::{defer, start},
    support::{MIB, Pair, SPREAD, Side, Transport, assert_mentions, failure, serve_echo},
};

const HOUR: Duration = Duration::from_secs(3600);

on_every_transport!(
    a_call_of_any_size_shows_its_deadline_and_others_show_none,
    a_call_that_is_given_up_in_any_way_is_cancelled_and_no_other,
    a_cancelled_call_may_still_be_answered_and_is_then_forgotten,
    a_contained_panic_fails_only_its_own_call,
);
between_workers!(
    a_deadline_passes_though_the_caller_says_nothing,
    a_caller_that_goes_has_cancelled_its_calls,
    an_abort_fails_both_sides_at_once_and_a_new_endpoint_works,
    each_subscription_gets_each_connection_and_its_end,
);

fn a_call_of_any_size_shows_its_deadline_and_others_show_none(transport: Transport) {
    let (mut pair, (record, seen)) = (Pair::new(transport), channel());
    pair.receiver().on_message(1, move |message| {
        record.send((message.deadline(), message.args().to_vec(), message.is_cancelled())).unwrap();
        message.reply(&[], b"").unwrap();
    });
    let (args, begun) = ([7; Active::MAX_ARGS], Instant::now());
    let plain = Active::handler(1).args(&args);
    let kinds = [plain.timeout(HOUR), plain, plain.timeout(Duration::MAX)];
    // Most of these wait in the sender's queue and in the receiver's inbox. The last three do not.
    for lens in [&SPREAD[..], &[8]] {
        let calls: Vec<_> =
            lens.iter().map(|&len| kinds.map(|kind| start(&mut pair, kind, 1, len))).collect();
        for (call, has_deadline) in calls.into_iter().flat_map(|it| iter::zip(it, [true, false, false])) {
            pair.finish(Side::Sender, call).unwrap();
            let (deadline, got, is_cancelled) = seen.try_recv().unwrap();
            assert_eq!((deadline.is_some(), &got[..], is_cancelled), (has_deadline, &args[..], false));
            assert!(deadline.is_none_or(|it| (begun + HOUR..=Instant::now() + HOUR).contains(&it)));
        }
    }
}

fn a_call_that_is_given_up_in_any_way_is_cancelled_and_no_other(transport: Transport) {
    let mut pair = Pair::new(transport);
    let tokens = defer(&mut pair, 1);
    let (_patient, kept) = (start(&mut pair, 1, 0, 8), pair.next_of(&tokens));
    for (way, len) in (0..3).flat_map(|way| [(way, 8), (way, MIB)]) {
        let call = start(&mut pair, Active::handler(1).timeout(HOUR), 0, len);
        let token = pair.next_of(&tokens);
        let wait = pair.receiver().start_wait_cancelled(token.id());
        pair.settle();
        assert!(!pair.receiver().test(&wait) && !pair.receiver().is_cancelled(token.id()).unwrap());
        match way {
            0 => pair.sender().cancel(&call),
            1 => drop(pair.sender().abandon(call)),
            _ => drop(call),
        }
        pair.finish(Side::Receiver, wait).unwrap();
        assert!(pair.receiver().is_cancelled(token.id()).unwrap());
    }
    assert!(!pair.receiver().is_cancelled(kept.id()).unwrap());
}

fn a_cancelled_call_may_still_be_answered_and_is_then_forgotten(transport: Transport) {
    let mut pair = Pair::new(transport);
    let tokens = defer(&mut pair, 1);
    for (is_abandoned, len) in [(false, 8), (false, MIB), (true, 8), (true, MIB)] {
        let (call, token) = (start(&mut pair, 1, 0, 8), pair.next_of(&tokens));
        let id = token.id();
        pair.sender().cancel(&call);
        let call = if is_abandoned { Err(pair.sender().abandon(call)) } else { Ok(call) };
        pair.until(|pair| pair.receiver().is_cancelled(id).unwrap());
        let reply = pair.receiver().start_reply(token, &[], vec![1u8; len]);
        pair.finish(Side::Receiver, reply).unwrap();
        if let Ok(call) = call {
            assert_eq!(pair.finish(Side::Sender, call).unwrap().1.reply.payload(), vec![1; len]);
        }
        // Otherwise a server's memory would grow with each cancellation.
        pair.until(|pair| !pair.receiver().is_cancelled(id).unwrap());
    }
}

fn a_deadline_passes_though_the_caller_says_nothing(transport: Transport) {
    let mut pair = Pair::new(transport);
    let tokens = defer(&mut pair, 1);
    let (_connects, _token) = (start(&mut pair, 1, 0, 8), pair.next_of(&tokens));
    let call = start(&mut pair, Active::handler(1).timeout(Duration::from_millis(30)), 0, 8);
    let token = pair.next_of(&tokens);
    let wait = pair.receiver().start_wait_cancelled(token.id());
    pair.receiver().wait(wait).unwrap();
    assert!(token.deadline().is_some() && pair.receiver().is_cancelled(token.id()).unwrap());
    failure(pair.finish(Side::Sender, call), ErrorKind::TimedOut);
    failure(pair.sender().is_cancelled(token.id()), ErrorKind::InvalidInput);
}

fn a_caller_that_goes_has_cancelled_its_calls(transport: Transport) {
    for aborts in [false, true] {
        let mut pair = Pair::new(transport);
        let (tokens, to) = (defer(&mut pair, 1), pair.to_receiver);
        let (_call, token) = (start(&mut pair, 1, 0, 8), pair.next_of(&tokens));
        let wait = pair.receiver().start_wait_cancelled(token.id());
        if aborts {
            pair.sender().abort(to).unwrap()
        } else {
            drop(pair.sender().start_disconnect(to))
        }
        pair.finish(Side::Receiver, wait).unwrap();
        assert!(pair.receiver().is_cancelled(token.id()).unwrap());
    }
}

fn a_contained_panic_fails_only_its_own_call(transport: Transport) {
    let mut pair = Pair::new(transport);
    pair.receiver().contain_panics();
    pair.receiver().on_message(1, |_| panic!("in a handler"));
    pair.receiver().on_large_message(1, |_| panic!("in a chooser"));
    serve_echo(pair.receiver(), 2);
    for len in [8, MIB] {
        let [failing, next] = [1, 2].map(|handler| start(&mut pair, handler, 0, len));
        failure(pair.finish(Side::Sender, failing), ErrorKind::Rejected);
        pair.finish(Side::Sender, next).unwrap();
    }
}

fn an_abort_fails_both_sides_at_once_and_a_new_endpoint_works(transport: Transport) {
    // Either side must be told, as only the one that has dialled would find out by dialling again.
    for (side, other) in [(Side::Sender, Side::Receiver), (Side::Receiver, Side::Sender)] {
        let mut pair = Pair::with(transport, &[("peer_timeout", "1h")]);
        let first = pair.start_send(1, 1, 8);
        pair.expect_next(1, 1, 8);
        pair.expect_sent([first]);
        let (to, from) = match side {
            Side::Sender => (pair.to_receiver, pair.to_sender),
            Side::Receiver => (pair.to_sender, pair.to_receiver),
        };
        let send = pair.side(side).start_send(to, 1, vec![0u8; 8 * MIB]);
        let receive = pair.side(other).start_recv_payload(Filter::tag(2).source(from));
        pair.side(side).abort(to).unwrap();
        assert!(pair.side(side).test(&send));
        assert_mentions(failure(pair.finish(side, send), ErrorKind::Closed), &["aborted"]);
        assert_mentions(failure(pair.finish(other, receive), ErrorKind::PeerLost), &["aborted"]);

        let address = pair.side(other).address();
        let again = pair.side(side).connect(&address).unwrap();
        pair.side(side).send(again, 3, b"again").unwrap();
        let receive = pair.side(other).start_recv_payload(3);
        assert_eq!(&pair.finish(other, receive).unwrap().1[..], b"again");
        pair.side(side).abort(to).unwrap();
        assert!(pair.side(side).is_connected(again).unwrap());
    }
}

fn each_subscription_gets_each_connection_and_its_end(transport: Transport) {
    let [mut server, mut client] = [(); 2].map(|()| transport.worker());
    let subscriptions = [(); 2].map(|()| server.peer_events().unwrap());
    let (own, place) = (client.peer_events().unwrap(), server.listen("127.0.0.1:0").unwrap());
    let mut expected = Vec::new();
    for (end, aborts) in [("Closed", false), ("Lost", true)] {
        let (to_server, to_client) = (client.dial(&place.to_string()).unwrap(), server.accept().unwrap());
        assert_eq!(client.peer_addr(to_server).unwrap(), Some(place));
        let client_place = server.peer_addr(to_client).unwrap();
        assert!(client_place.is_none_or(|it| it.ip().is_loopback() && it != place));
        assert!(
            client_place.is_some() || server.explain(to_client).unwrap().to_string().contains("shm/memory")
        );
        if aborts { client.abort(to_server) } else { client.disconnect(to_server) }.unwrap();
        server.recv_payload(Filter::any().source(to_client)).unwrap_err();
        assert_eq!(server.peer_addr(to_client).unwrap(), client_place);
        expected.extend([("Connected", to_client), (end, to_client)]);
        assert!(matches!(own.try_next(), Ok(Some(PeerEvent::Connected(peer))) if peer == to_server));
        assert!(matches!(own.try_next(), Ok(Some(PeerEvent::Closed(peer))) if peer == to_server));
    }
    for events in subscriptions {
        let wait = server.start_wait_event(&events, None);
        server.wait(wait).unwrap();
        for (kind, peer) in &expected {
            let event = events.try_next().unwrap().unwrap();
            assert!(format!("{event:?}").starts_with(kind) && event.peer() == *peer, "{event:?}");
        }
        let wait = server.start_wait_event(&events, Some(Duration::from_millis(1)));
        failure(server.wait(wait), ErrorKind::TimedOut);
        let wait = client.start_wait_event(&events, None);
        failure(client.wait(wait), ErrorKind::InvalidInput);
    }
}
