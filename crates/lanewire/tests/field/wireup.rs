//! Listeners and handshakes that meet the wrong party, or nobody.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

use lanewire::{Address, ErrorKind, Filter, Worker};

use crate::{
    server::{echo, serve},
    support::{
        MIB, Role, STEP_TIMEOUT, Transport, assert_mentions, assert_pattern, eventually, failure, pattern,
        record_errors,
        usage::{is_under_valgrind, processor_time_of_thread},
        watched,
    },
};

between_workers!(
    a_server_restarts_on_its_port_at_once,
    strangers_are_counted_and_dropped,
    another_secret_is_refused_before_any_data,
    a_first_send_needs_no_call_from_its_peer,
    a_first_send_to_a_stopped_peer_waits_without_spinning,
    a_worker_that_has_gone_is_unreachable,
);

fn listening(mut worker: Worker) -> (Worker, String) {
    let listener = worker.listen("127.0.0.1:0").unwrap().to_string();
    (worker, listener)
}

fn assert_serves(server: &mut Worker, client: &mut Worker, listener: &str) {
    let to = client.dial(listener).unwrap();
    client.send(to, 1, b"served").unwrap();
    assert_eq!(&server.recv_payload(Filter::any()).unwrap().1[..], b"served");
}

fn a_server_restarts_on_its_port_at_once(transport: Transport) {
    let server = Role::new("server", |parent| {
        let mut worker = transport.worker();
        parent.say(worker.listen(&parent.hear::<String>()).unwrap());
        serve(&parent, worker);
    });
    let [mut first, mut second] = [(); 2].map(|()| server.spawn());
    first.say("127.0.0.1:0");
    let (listener, mut worker) = (first.hear::<String>(), transport.worker());
    let old = worker.dial(&listener).unwrap();
    echo(&mut worker, old, 8).unwrap();

    first.kill();
    second.say(&listener);
    assert_eq!(second.hear::<String>(), listener);
    failure(echo(&mut worker, old, 8), ErrorKind::PeerLost);
    let new = worker.dial(&listener).unwrap();
    echo(&mut worker, new, MIB).unwrap();
    assert_mentions(worker.explain(new).unwrap().peer, &[&format!(":{})", second.pid())]);
    transport.assert_used_by(&mut worker);
}

#[test]
fn an_old_client_does_not_take_a_new_instance_for_its_server() {
    watched(|| {
        let (mut first, mut second) =
            (listening(Transport::TCP.worker()), listening(Transport::TCP.worker()));
        let relay = crate::relay::Relay::calm(&first.1);
        let mut client = Transport::TCP.worker();
        let to = client.dial(&relay.address()).unwrap();
        client.send(to, 1, b"").unwrap();
        first.0.recv_payload(1).unwrap();
        relay.redirect(&second.1);
        let error = failure(client.send(to, 1, &pattern(1, MIB)), ErrorKind::PeerLost);
        assert_mentions(error, &["a new instance"]);
        assert_eq!(second.0.stats().unwrap().lanes, []);
    });
}

fn strangers_are_counted_and_dropped(transport: Transport) {
    let (mut server, listener) = listening(transport.worker_with(&[("connect_timeout", "2s")]));
    let errors = record_errors(&mut server);
    let visit = |bytes: &[u8]| {
        let mut stranger = TcpStream::connect(&listener).unwrap();
        stranger.set_read_timeout(Some(STEP_TIMEOUT)).unwrap();
        stranger.write_all(bytes).unwrap();
        stranger
    };
    drop(visit(b""));
    let lingering = [visit(b""), visit(b"LN"), visit(b"GET / HTTP/1.1\r\n\r\n"), visit(&pattern(1, 5000))];
    let mut client = transport.worker();
    assert_serves(&mut server, &mut client, &listener);
    for mut stranger in lingering {
        let end = stranger.read_to_end(&mut Vec::new()).map_err(|cause| cause.kind());
        assert!(matches!(end, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
    eventually(|| server.stats().unwrap().strangers == 5);
    assert_serves(&mut server, &mut client, &listener);
    assert!(errors.try_recv().is_err());
    transport.assert_used_by(&mut server);
}

fn another_secret_is_refused_before_any_data(transport: Transport) {
    let (mut server, listener) = listening(transport.worker());
    let mut intruder = transport.worker_with(&[("secret", "another")]);
    let mut forged = server.address().to_bytes();
    forged[SECRET_AT] ^= 1;
    let by_address = intruder.connect(&Address::from_bytes(&forged).unwrap()).unwrap();
    for to in [intruder.dial_lazily(&listener).unwrap(), by_address] {
        drop(intruder.start_send(to, 1, *b"unwanted"));
        assert_mentions(failure(intruder.wait_connected(to), ErrorKind::Incompatible), &["another secret"]);
    }
    eventually(|| server.stats().unwrap().strangers == 2);
    assert_eq!(server.stats().unwrap().lanes, []);
    assert_serves(&mut server, &mut transport.worker(), &listener);

    let mut without = transport.worker_with(&[("secret", "")]);
    assert_mentions(failure(without.dial(&listener), ErrorKind::Config), &["LANEWIRE_SECRET"]);
    assert_mentions(failure(without.listen("127.0.0.1:0"), ErrorKind::Config), &["LANEWIRE_SECRET"]);
}

/// The start of a handshake in wire version 999. Every version starts with the magic and its number.
const FUTURE_GREETING: &[u8] = b"LNWR\xe7\x03\x01\0\0";

fn read_version(stream: &mut TcpStream) -> u16 {
    let mut head = [0; 6];
    stream.read_exact(&mut head).unwrap();
    assert_eq!(&head[..4], b"LNWR");
    u16::from_le_bytes([head[4], head[5]])
}

#[test]
fn another_wire_version_is_refused_and_both_are_named() {
    watched(|| {
        let future = TcpListener::bind("127.0.0.1:0").unwrap();
        let (mut worker, listener) = listening(Transport::TCP.worker());
        let to = worker.dial_lazily(&future.local_addr().unwrap().to_string()).unwrap();
        let (mut future_server, _) = future.accept().unwrap();
        let version = read_version(&mut future_server);
        future_server.write_all(FUTURE_GREETING).unwrap();
        let error = failure(worker.wait_connected(to), ErrorKind::Incompatible);
        assert_mentions(error, &["version 999", &format!("version {version}")]);

        let mut future_client = TcpStream::connect(&listener).unwrap();
        future_client.write_all(FUTURE_GREETING).unwrap();
        assert_eq!(read_version(&mut future_client), version);
        assert_eq!(worker.stats().unwrap().lanes, []);
    });
}

/// Where a packed address has its secret, its port and its list of IP addresses.
const SECRET_AT: usize = 9;
const PORT_AT: usize = 30;
const IPS_AT: usize = 32;

#[test]
fn a_path_on_which_another_worker_answers_is_dropped_for_the_next() {
    watched(|| {
        let [mut wanted, mut other] = [(); 2].map(|()| Transport::TCP.worker());
        let packed = wanted.address().to_bytes();
        let port = u16::from_le_bytes([packed[PORT_AT], packed[PORT_AT + 1]]);
        other.listen(&format!("127.0.0.2:{port}")).unwrap();
        let with_hosts = |hosts: &[u8]| {
            let entries = hosts.iter().flat_map(|&host| [3 << 5 | 4, 127, 0, 0, host]);
            let bytes: Vec<_> =
                packed[..IPS_AT].iter().copied().chain([hosts.len() as u8]).chain(entries).collect();
            Address::from_bytes(&bytes).unwrap()
        };
        let mut client = Transport::TCP.worker();
        let to = client.connect(&with_hosts(&[2])).unwrap();
        let error = failure(client.wait_connected(to), ErrorKind::Unreachable);
        assert_mentions(error, &["127.0.0.2", "another worker answered"]);

        let to = client.connect(&with_hosts(&[2, 1])).unwrap();
        client.send(to, 1, b"found").unwrap();
        assert_eq!(&wanted.recv_payload(1).unwrap().1[..], b"found");
        client.wait_connected(to).unwrap();
        assert!(client.explain(to).unwrap().refusals.iter().any(|path| path.remote.starts_with("127.0.0.2")));
        assert_eq!(other.stats().unwrap().lanes, []);
    });
}

#[test]
fn an_unreachable_peer_gives_one_error_with_every_reason() {
    watched(|| {
        let (mut worker, peer) = (Transport::SHM.worker(), Transport::TCP.worker());
        let (to, errors) = (worker.connect(&peer.address()).unwrap(), record_errors(&mut worker));
        let error = failure(worker.send(to, 1, b""), ErrorKind::Unreachable);
        let name = format!("{:016x}", peer.address().worker_id());
        assert_mentions(
            &error,
            &[&name, "the peer offers no shm", "LANEWIRE_TRANSPORTS=shm leaves tcp and udp out"],
        );
        worker.explain(to).unwrap().refusals.iter().for_each(|path| assert_mentions(&error, &[&path.reason]));
        worker.progress().unwrap();
        assert_eq!(errors.try_iter().map(|error| error.peer()).collect::<Vec<_>>(), [Some(to)]);
    });
}

fn a_worker_that_has_gone_is_unreachable(transport: Transport) {
    let (mut worker, address) = (transport.worker(), transport.worker().address());
    let to = worker.connect(&address).unwrap();
    let error = failure(worker.recv_payload(Filter::any().source(to)), ErrorKind::Unreachable);
    assert_mentions(error, &[&format!("{:016x}", address.worker_id()), transport.lane]);
}

fn a_first_send_needs_no_call_from_its_peer(transport: Transport) {
    let [mut sender, mut receiver] = [(); 2].map(|()| transport.worker());
    let to = sender.connect(&receiver.address()).unwrap();
    sender.send(to, lanewire::Envelope::tag(1).level(lanewire::Level::Delivered), b"early").unwrap();
    thread::spawn(move || assert_eq!(&receiver.recv_payload(1).unwrap().1[..], b"early")).join().unwrap();
    transport.assert_used_by(&mut sender);
}

fn a_first_send_to_a_stopped_peer_waits_without_spinning(transport: Transport) {
    let peer = Role::new("peer", |parent| {
        let mut worker = transport.worker();
        parent.say(worker.address());
        assert_pattern(&worker.recv_payload(1).unwrap().1, 1, 100);
    });
    let (mut peer, mut worker) = (peer.spawn(), transport.worker());
    let to = worker.connect(&peer.hear()).unwrap();
    peer.stop();
    let first = worker.start_send(to, 1, pattern(1, 100));
    let cancelled = worker.start_send(to, 1, pattern(2, MIB));
    worker.cancel(&cancelled);
    failure(worker.wait(cancelled), ErrorKind::Cancelled);

    let (before, filter) =
        (processor_time_of_thread(), Filter::any().source(to).timeout(Duration::from_millis(500)));
    assert_mentions(failure(worker.recv_payload(filter), ErrorKind::TimedOut), &["handshake"]);
    assert!(processor_time_of_thread() - before < Duration::from_millis(50) || is_under_valgrind());
    assert_eq!(worker.wait_any(std::slice::from_ref(&first), Some(Duration::from_millis(50))), None);
    peer.resume();
    worker.wait(first).unwrap();
    peer.finish();
    transport.assert_used_by(&mut worker);
}
