//! Somebody on the path changes what an encrypted connection carries.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::mpsc,
    thread,
};

use lanewire::{Envelope, Level};

use crate::support::{Transport, assert_pattern, lane_totals, pattern, watched};

type Change = Box<dyn FnOnce(&mut Vec<u8>) + Send>;

/// Relays so many connections. Each change that it is sent is made to the next bytes from the client.
fn relay(target: String, connections: usize) -> (String, mpsc::Sender<Change>) {
    let (listener, (orders, changes)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel::<Change>());
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for client in listener.incoming().take(connections) {
            let (client, server) = (client.unwrap(), TcpStream::connect(&target).unwrap());
            thread::scope(|scope| {
                scope.spawn(|| (std::io::copy(&mut &server, &mut &client), client.shutdown(Shutdown::Both)));
                let mut buffer = [0; 4096];
                while let Ok(count @ 1..) = (&client).read(&mut buffer) {
                    let mut bytes = buffer[..count].to_vec();
                    changes.try_recv().into_iter().for_each(|change| change(&mut bytes));
                    let _ = (&server).write_all(&bytes);
                }
                let _ = server.shutdown(Shutdown::Both);
            });
        }
    });
    (address, orders)
}

#[test]
fn altered_and_replayed_data_is_rejected_and_sent_again() {
    watched(|| {
        // The bytes of a record's kind, length and position, its head's padding and tag, its data and its last tag.
        let flips = [0, 5, 9, 20, 70, 100, usize::MAX].map(|at| -> Change {
            Box::new(move |bytes| {
                let at = at.min(bytes.len() - 1);
                bytes[at] ^= 1;
            })
        });
        let replay: Change = Box::new(|bytes| *bytes = bytes.repeat(2));
        let changes: Vec<_> = flips.into_iter().chain([replay]).collect();
        let count = changes.len() as u64;
        // Both ends of the relay are on loopback, as those of a tunnel are. One side's default is enough.
        let (mut server, mut client) =
            (Transport::TCP.worker_with(&[("encrypt", "0")]), Transport::TCP.worker());
        let (address, orders) = relay(server.listen("127.0.0.1:0").unwrap().to_string(), changes.len() + 1);
        let to = client.dial(&address).unwrap();
        assert!(client.explain(to).unwrap().lanes[0].is_encrypted);
        for (seed, change) in (0..).zip(changes) {
            orders.send(change).unwrap();
            for seed in [2 * seed, 2 * seed + 1] {
                client.send(to, Envelope::tag(1).level(Level::Delivered), &pattern(seed, 500)).unwrap();
                assert_pattern(&server.recv_payload(1).unwrap().1, seed, 500);
            }
        }
        let stats = server.stats().unwrap();
        assert_eq!((stats.drops.forged, stats.unmatched_messages), (count, 0));
        assert_eq!(lane_totals(&mut client, |lane| lane.reconnects), count);
    });
}
