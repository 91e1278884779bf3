//! A TCP connection that is reset while both peers live. The client can reach only the server's one port.

use std::thread;

use lanewire::{Active, Endpoint, Envelope, ErrorKind, Filter, Level, Worker};

use crate::{
    relay::Relay,
    support::{
        KIB, MIB, Random, Settings, Transport, assert_pattern, failure, lane_totals, pattern, watched,
    },
};

/// By default, a connection through a relay is encrypted.
const IN_THE_CLEAR: Settings<'_> = &[("encrypt", "0")];

/// Runs the same part on the client and the server, through a relay that cuts after up to `2^bits` bytes.
///
/// It runs in the clear, as a part of a record is then taken, and so even the shortest connections make progress.
fn on_both_sides(bits: usize, part: fn(&mut Worker, Endpoint)) {
    on_both_sides_with(IN_THE_CLEAR, bits, part);
}

fn on_both_sides_with(settings: Settings<'static>, bits: usize, part: fn(&mut Worker, Endpoint)) {
    watched(move || {
        let [mut server, mut client] = [(); 2].map(|()| Transport::TCP.worker_with(settings));
        let relay = Relay::cutting(&server.listen("127.0.0.1:0").unwrap().to_string(), bits);
        let peers = [client.dial(&relay.address()).unwrap(), server.accept().unwrap()];
        thread::scope(|scope| {
            for (worker, peer) in [&mut client, &mut server].into_iter().zip(peers) {
                scope.spawn(move || {
                    part(worker, peer);
                    // Anything repeated would come before this, and the peer is served until it is done.
                    worker.send(peer, u64::MAX, b"").unwrap();
                    assert_eq!(worker.recv_payload(Filter::any().source(peer)).unwrap().0.tag(), u64::MAX);
                });
            }
        });
        for worker in [&mut client, &mut server] {
            let reconnects = lane_totals(worker, |lane| lane.reconnects);
            assert!(reconnects >= 20, "only {reconnects} connections were replaced");
            Transport::TCP.assert_used_by(worker);
        }
        client.close().unwrap();
    });
}

fn stream(worker: &mut Worker, peer: Endpoint, windows: u64, window: u64, len_of: fn(u64) -> usize) {
    for seeds in (0..windows).map(|at| at * window..(at + 1) * window) {
        let levels = [Level::Local, Level::Local, Level::Local, Level::Delivered, Level::Matched];
        let start = |seed| {
            let envelope = Envelope::tag(seed).level(levels[seed as usize % levels.len()]);
            worker.start_send(peer, envelope, pattern(seed, len_of(seed)))
        };
        let sends: Vec<_> = seeds.clone().map(start).collect();
        for seed in seeds {
            assert_pattern(&worker.recv_payload(Filter::any().source(peer)).unwrap().1, seed, len_of(seed));
        }
        // A completed send's buffer is its owner's again, so no replay may read it.
        sends.into_iter().for_each(|send| worker.wait(send).unwrap().1.fill(0));
    }
}

#[test]
fn small_messages_are_neither_lost_nor_repeated() {
    on_both_sides(16, |worker, peer| stream(worker, peer, 100, 100, |seed| seed as usize % 100));
}

#[test]
fn bulk_is_neither_lost_nor_repeated() {
    on_both_sides(21, |worker, peer| stream(worker, peer, 5, 2, |seed| 3 * MIB + seed as usize));
}

#[test]
fn mixed_sizes_are_neither_lost_nor_repeated() {
    on_both_sides(20, |worker, peer| stream(worker, peer, 20, 20, |seed| Random(seed).length(20)));
}

#[test]
fn encrypted_messages_are_neither_lost_nor_repeated() {
    on_both_sides_with(&[], 20, |worker, peer| {
        assert!(worker.explain(peer).unwrap().lanes.iter().all(|lane| lane.is_encrypted));
        stream(worker, peer, 20, 20, |seed| Random(seed).length(20));
    });
}

#[test]
fn each_call_runs_once() {
    on_both_sides(18, |worker, peer| {
        let mut expected = 0;
        worker.on_message(1, move |call| {
            assert_eq!(call.args(), [expected]);
            expected += 1;
            call.reply(&[], call.payload()).unwrap();
        });
        for seed in 0..200 {
            let len = Random(seed).length(18);
            let reply = worker.call(peer, Active::handler(1).args(&[seed]), &pattern(seed, len)).unwrap();
            assert_pattern(reply.payload(), seed, len);
        }
    });
}

#[test]
fn an_answer_is_never_replayed_from_its_buffer() {
    on_both_sides(20, |worker, peer| {
        let len_of = |seed| [4, 16, 50, 64, 65, 128][seed as usize % 6] * KIB;
        let mut buffer = vec![0u8; 128 * KIB];
        for seed in 0..600 {
            let mut bytes = pattern(seed, len_of(seed));
            worker.send(peer, seed, &bytes).unwrap();
            bytes.fill(0);
            std::hint::black_box(bytes);
            let len = worker.recv(Filter::any().source(peer), &mut buffer).unwrap().len();
            assert_pattern(&buffer[..len], seed, len_of(seed));
        }
    });
}

#[test]
fn a_send_that_timed_out_is_never_replayed_from_its_buffer() {
    on_both_sides(20, |worker, peer| {
        const LEN: usize = MIB;
        let receives: Vec<_> = (0..60).map(|seed| worker.start_recv(seed, vec![0u8; LEN])).collect();
        for seed in 0..60 {
            // From 0.1 ms to 200 ms, so that some end in every phase.
            let timeout = std::time::Duration::from_micros(100 << (seed % 12));
            let mut bytes = pattern(seed, LEN);
            let outcome = worker.send(peer, Envelope::tag(seed).timeout(timeout), &bytes);
            assert!(outcome.err().is_none_or(|error| error.kind() == ErrorKind::TimedOut));
            bytes.fill(0);
            std::hint::black_box(bytes);
        }
        worker.send(peer, 100, b"").unwrap();
        worker.recv_payload(100).unwrap();
        for (seed, receive) in (0..).zip(receives) {
            worker.cancel(&receive);
            match worker.wait(receive) {
                Ok((_, bytes)) => assert_pattern(&bytes, seed, LEN),
                failed => drop(failure(failed, ErrorKind::Cancelled)),
            }
        }
    });
}

#[test]
fn completed_sends_arrive_through_resets_with_no_further_call_and_at_close() {
    watched(|| {
        for closes in [false, true] {
            let [mut server, mut client] = [(); 2].map(|()| Transport::TCP.worker_with(IN_THE_CLEAR));
            let relay = Relay::cutting(&server.listen("127.0.0.1:0").unwrap().to_string(), 17);
            let to = client.dial(&relay.address()).unwrap();
            let from = Filter::any().source(server.accept().unwrap());
            (0..100).for_each(|seed| client.send(to, 1, &pattern(seed, 20 * KIB)).unwrap());
            if closes {
                client.close().unwrap();
            }
            (0..100).for_each(|seed| assert_pattern(&server.recv_payload(from).unwrap().1, seed, 20 * KIB));
            assert!(lane_totals(&mut server, |lane| lane.reconnects) >= 10);
        }
    });
}

#[test]
fn a_message_behind_an_unfinished_one_does_not_count_as_delivered() {
    watched(|| {
        for has_gap in [false, true] {
            let mut server = Transport::TCP.worker();
            let mut client = Transport::TCP.worker_with(&[("connect_timeout", "2s")]);
            let relay = Relay::calm(&server.listen("127.0.0.1:0").unwrap().to_string());
            let (to, from) = (client.dial(&relay.address()).unwrap(), server.accept().unwrap());
            let _large = has_gap.then(|| client.start_send(to, 1, pattern(1, 4 * MIB)));
            client.send(to, Envelope::tag(1).level(Level::Delivered), b"small").unwrap();

            // It takes connections and never answers, so the server may well be alive.
            let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
            relay.redirect(&silent.local_addr().unwrap().to_string());
            server.send(from, 2, b"").unwrap();
            failure(client.recv_payload(Filter::any().source(to)), ErrorKind::PeerLost);
            let outcome = client.disconnect(to).map_err(|error| error.kind());
            assert_eq!(outcome, if has_gap { Err(ErrorKind::PeerLost) } else { Ok(()) });
        }
    });
}
