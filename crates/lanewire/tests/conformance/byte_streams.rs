//! Streams of bytes.

use std::thread;

use lanewire::{ByteStreams, ErrorKind, StreamId, Worker};

use crate::support::{Pair, Random, Transport, failure, pattern};

on_every_transport!(streams_to_one_peer_stay_apart);
between_workers!(
    bytes_keep_their_order_whatever_the_lengths_of_writes_and_reads,
    a_close_without_an_end_is_an_error_after_the_last_byte,
    a_closed_peers_bytes_are_read_while_another_stream_fills_the_budget,
);

fn streams_of(worker: &mut Worker) -> ByteStreams {
    ByteStreams::new(worker, 3, |_| {})
}

fn streams_to_one_peer_stay_apart(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (writer, reader) = (streams_of(pair.sender()), streams_of(pair.receiver()));
    let [to, from] =
        [pair.to_receiver, pair.to_sender].map(|peer| [0, u64::MAX].map(|number| StreamId { peer, number }));
    for (stream, bytes) in [(0, &b"ab"[..]), (1, b"xyz"), (0, b""), (0, b"c")] {
        writer.write(pair.sender(), to[stream], bytes).unwrap();
    }
    writer.finish(pair.sender(), to[0]).unwrap();
    writer.write(pair.sender(), to[0], b"next").unwrap();
    pair.settle();
    let mut buffer = [0; 8];
    for expected in [&b"abc"[..], b"", b"next"] {
        let len = reader.read(pair.receiver(), from[0], &mut buffer).unwrap();
        assert_eq!(&buffer[..len], expected);
    }
    assert_eq!((reader.try_read(from[0], &mut buffer), reader.unread_len(from[1])), (None, Some(3)));
    reader.discard(from[1]);
    assert_eq!(reader.try_read(from[1], &mut buffer), None);
}

/// Runs `write` on a worker of its own, which then closes, and gives what is read and how the reading ends.
fn read_from(
    transport: Transport,
    write: impl FnOnce(&ByteStreams, &mut Worker, StreamId) + Send,
) -> (Vec<u8>, lanewire::Result<usize>) {
    let [mut sender, mut receiver] = [(); 2].map(|()| transport.worker_with(&[("unmatched_budget", "1M")]));
    let (writer, reader) = (streams_of(&mut sender), streams_of(&mut receiver));
    let to = StreamId { peer: sender.connect(&receiver.address()).unwrap(), number: 1 };
    let from = StreamId { peer: receiver.connect(&sender.address()).unwrap(), number: 1 };
    receiver.wait_connected(from.peer).unwrap();
    thread::scope(|scope| {
        scope.spawn(move || write(&writer, &mut sender, to));
        let (mut all, mut random) = (Vec::new(), Random(2));
        loop {
            let mut buffer = vec![0; 1 + random.length(18)];
            match reader.read(&mut receiver, from, &mut buffer) {
                Ok(len @ 1..) => all.extend(&buffer[..len]),
                end => {
                    drop(receiver);
                    return (all, end);
                }
            }
        }
    })
}

fn bytes_keep_their_order_whatever_the_lengths_of_writes_and_reads(transport: Transport) {
    let bytes = pattern(1, 6 << 20);
    let (read, end) = read_from(transport, |streams, worker, to| {
        let ((long, mut rest), mut random) = (bytes.split_at(3 << 20), Random(1));
        streams.write(worker, to, long).unwrap();
        while !rest.is_empty() {
            streams.write(worker, to, rest.split_off(..random.length(18).min(rest.len())).unwrap()).unwrap();
        }
        streams.finish(worker, to).unwrap();
    });
    assert!(read == bytes && end.unwrap() == 0);
}

fn a_close_without_an_end_is_an_error_after_the_last_byte(transport: Transport) {
    let bytes = pattern(1, 100_000);
    let (read, end) = read_from(transport, |streams, worker, to| {
        bytes.chunks(100).for_each(|part| streams.write(worker, to, part).unwrap());
    });
    assert!(read == bytes);
    failure(end, ErrorKind::Closed);
}

fn a_closed_peers_bytes_are_read_while_another_stream_fills_the_budget(transport: Transport) {
    let (read, end) = read_from(transport, |streams, worker, to| {
        // Each unread message is charged for its bookkeeping too, so these exceed the budget while the link still has room.
        let unread = StreamId { number: 2, ..to };
        (0..4000).for_each(|_| streams.write(worker, unread, b"x").unwrap());
        streams.write(worker, to, b"last").unwrap();
        streams.finish(worker, to).unwrap();
    });
    assert_eq!((&read[..], end.unwrap()), (&b"last"[..], 0));
}
