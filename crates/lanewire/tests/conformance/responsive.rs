//! Deadlines, deaths, quiet peers and handlers are served in every wait, however busy the worker is.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use lanewire::{Endpoint, ErrorKind, Filter, Flow, Worker};

use crate::support::{MIB, Transport, eventually, failure, pattern, serve_echo};

between_workers!(
    a_busy_handler_delays_nothing_else,
    waits_that_end_at_once_still_run_handlers,
    a_new_peer_is_heard_during_a_ping_pong,
    collecting_an_ended_request_takes_no_turn
);

const BUSY: u16 = 1;
const ECHO: u16 = 2;
const HANDLER_TIME: Duration = Duration::from_millis(5);
/// A turn may find 512 messages in a ring, and more in a socket. Each step here must end long before those have run.
const MOST_HANDLERS: usize = 400;

fn client_of(transport: Transport, server: &mut Worker) -> (Worker, Endpoint, Endpoint) {
    let mut client = transport.worker_with(&[("close_timeout", "50ms")]);
    let to_server = client.connect(&server.address()).unwrap();
    client.wait_connected(to_server).unwrap();
    let to_client = server.connect(&client.address()).unwrap();
    (client, to_server, to_client)
}

fn a_busy_handler_delays_nothing_else(transport: Transport) {
    let (mut server, handled) = (transport.worker(), Arc::new(AtomicUsize::new(0)));
    let count = handled.clone();
    server.on_message(BUSY, move |_| {
        count.fetch_add(1, SeqCst);
        thread::sleep(HANDLER_TIME);
    });
    serve_echo(&mut server, ECHO);
    let (mut flooder, from_flooder, _) = client_of(transport, &mut server);
    let (mut quiet, from_quiet, to_quiet) = client_of(transport, &mut server);
    let (mut victim, from_victim, to_victim) = client_of(transport, &mut server);
    for _ in 0..10_000 {
        assert_eq!(flooder.try_send_active(from_flooder, BUSY, b"").unwrap(), Flow::Accepted);
    }
    while handled.load(SeqCst) == 0 {
        server.progress().unwrap();
    }
    let in_time = |what: &str| {
        let count = handled.swap(0, SeqCst);
        assert!(count < MOST_HANDLERS, "{count} handlers ran before {what}");
    };
    in_time("a turn had ended");

    let soon = Filter::tag(1).timeout(Duration::from_millis(10));
    failure(server.recv(soon, &mut [0u8]), ErrorKind::TimedOut);
    in_time("a receive timed out");
    failure(server.probe(soon), ErrorKind::TimedOut);
    in_time("a probe timed out");
    assert_eq!(server.try_probe(1).unwrap(), None);
    in_time("a probe had looked");

    thread::scope(|scope| {
        scope.spawn(|| {
            quiet.call(from_quiet, ECHO, b"").unwrap();
            quiet.send(from_quiet, 2, b"").unwrap();
        });
        server.recv_payload(Filter::tag(2).source(to_quiet)).unwrap();
    });
    in_time("a quiet peer was served");

    // It cannot say goodbye behind a message that nobody receives. Over the network, it is given 0.7 s to come back.
    assert_eq!(victim.try_send(from_victim, 3, &pattern(1, MIB)).unwrap(), Flow::Accepted);
    drop(victim);
    failure(server.recv_payload(Filter::tag(4).source(to_victim)), ErrorKind::PeerLost);
    in_time("a loss was noticed");
    transport.assert_used_by(&mut server);
}

fn waits_that_end_at_once_still_run_handlers(transport: Transport) {
    const READY: u64 = 3000;
    let waits: [fn(&mut Worker, Filter); 3] = [
        |server, filter| _ = server.recv(filter, &mut [0u64]).unwrap(),
        |server, filter| drop(server.recv_payload(filter).unwrap()),
        |server, filter| {
            let request = server.start_recv(filter, [0u64]);
            server.wait(request).unwrap();
        },
    ];
    for wait in waits {
        let (mut server, has_run) = (transport.worker(), Arc::new(AtomicBool::new(false)));
        let flag = has_run.clone();
        server.on_message(ECHO, move |_| flag.store(true, SeqCst));
        let (mut steady, from_steady, to_steady) = client_of(transport, &mut server);
        let (mut quiet, from_quiet, _) = client_of(transport, &mut server);
        (0..=READY).for_each(|number| steady.send(from_steady, number / READY, &[number]).unwrap());
        server.recv_payload(1).unwrap();

        quiet.send_active(from_quiet, ECHO, b"").unwrap();
        let has_run = (0..READY).any(|_| {
            wait(&mut server, Filter::tag(0).source(to_steady));
            thread::sleep(Duration::from_millis(1));
            has_run.load(SeqCst)
        });
        assert!(has_run, "no handler ran while messages lay ready");
    }
}

/// A UDP socket that one peer keeps busy is connected to that peer, and must be opened again for the next.
fn a_new_peer_is_heard_during_a_ping_pong(transport: Transport) {
    let (mut server, mut newcomer) = (transport.worker(), transport.worker());
    let (mut busy, from_busy, to_busy) = client_of(transport, &mut server);
    let mut round_trip = |server: &mut Worker| {
        busy.send(from_busy, 1, b"ping").unwrap();
        server.recv(1, &mut [0u8; 4]).unwrap();
        server.send(to_busy, 1, b"pong").unwrap();
        busy.recv(1, &mut [0u8; 4]).unwrap();
    };
    (0..300).for_each(|_| round_trip(&mut server));
    let to_server = newcomer.connect(&server.address()).unwrap();
    assert_eq!(newcomer.try_send(to_server, 2, b"new").unwrap(), Flow::Accepted);
    while server.try_probe(2).unwrap().is_none() {
        round_trip(&mut server);
        newcomer.progress().unwrap();
    }
    assert_eq!(*server.recv_payload(2).unwrap().1, *b"new");
}

fn collecting_an_ended_request_takes_no_turn(transport: Transport) {
    let (mut server, handled) = (transport.worker(), Arc::new(AtomicUsize::new(0)));
    let count = handled.clone();
    server.on_message(BUSY, move |_| _ = count.fetch_add(1, SeqCst));
    let (mut client, to_server, _) = client_of(transport, &mut server);
    // A turn that has become due by the clock runs the handler too, so one wait without it is enough.
    eventually(|| {
        let receive = server.start_recv(1, [0u8]);
        server.cancel(&receive);
        while server.progress().unwrap() {}
        let before = handled.load(SeqCst);
        client.send_active(to_server, BUSY, b"").unwrap();
        failure(server.wait(receive), ErrorKind::Cancelled);
        let has_run = handled.load(SeqCst) != before;
        eventually(|| server.progress().is_ok() && handled.load(SeqCst) != before);
        !has_run
    });
}
