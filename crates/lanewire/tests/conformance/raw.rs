//! Pointers, tokens and the completion queue.
#![allow(unsafe_code)]

use std::time::Duration;

use lanewire::{
    Envelope, ErrorKind, Filter, Level, Result, Status,
    raw::{Completion, Started, Ticket},
};

use crate::support::{MIB, Pair, SPREAD, Side, Transport, assert_pattern, failure, pattern};

on_every_transport!(
    each_operation_ends_once_at_every_level,
    pieces_gather_and_scatter,
    failures_come_through_the_queue,
    a_claimed_message_and_an_active_one_go_raw,
);

fn pending(started: Result<Started>) -> Ticket {
    let Started::Pending(ticket) = started.unwrap() else { panic!("it has ended already") };
    ticket
}

fn next_completion(pair: &mut Pair, side: Side) -> Completion {
    let mut completion = None;
    pair.until(|pair| {
        completion = pair.side(side).raw().poll().unwrap();
        completion.is_some()
    });
    completion.unwrap()
}

/// The result of a side's only raw operation, however it ends.
fn outcome(pair: &mut Pair, side: Side, started: Result<Started>, token: u64) -> Result<Status> {
    let result = match started? {
        Started::Done(status) => Ok(status),
        Started::Pending(_) => {
            let completion = next_completion(pair, side);
            assert_eq!(completion.token, token);
            completion.result
        }
    };
    assert!(pair.side(side).raw().poll().unwrap().is_none());
    result
}

/// Posts a receive for each buffer, whose index is its tag, runs `send`, and gives the order of their ends.
pub fn with_receives<const N: usize, T>(
    pair: &mut Pair,
    buffers: [&mut [u8]; N],
    send: impl FnOnce(&mut Pair) -> T,
) -> ([u64; N], T) {
    for (tag, buffer) in (0..).zip(buffers) {
        // SAFETY: the buffer is borrowed until its completion has come.
        pending(unsafe { pair.receiver().raw().recv(tag, buffer.as_mut_ptr(), buffer.len(), tag) });
    }
    let sent = send(pair);
    let order = [(); N].map(|()| next_completion(pair, Side::Receiver));
    (order.map(|completion| completion.result.map(|_| completion.token).unwrap()), sent)
}

fn each_operation_ends_once_at_every_level(transport: Transport) {
    let mut pair = Pair::new(transport);
    let to = pair.to_receiver;
    for len in SPREAD {
        for level in [Level::Local, Level::Delivered, Level::Matched] {
            let (source, receive) = (pattern(1, len), pair.start_recv(1, len));
            // SAFETY: the source outlives the operation.
            let started = unsafe {
                pair.sender().raw().send(to, Envelope::tag(1).level(level), source.as_ptr(), len, 7)
            };
            assert_eq!(outcome(&mut pair, Side::Sender, started, 7).unwrap().len(), len);
            pair.expect(receive, 1, len);
        }
        let (mut target, send) = (vec![0u8; len], pair.start_send(1, 2, len));
        // SAFETY: the target outlives the operation.
        let started = unsafe { pair.receiver().raw().recv(1, target.as_mut_ptr(), len, u64::MAX) };
        assert_eq!(outcome(&mut pair, Side::Receiver, started, u64::MAX).unwrap().source(), pair.to_sender);
        assert_pattern(&target, 2, len);
        pair.expect_sent([send]);
    }
}

fn pieces_gather_and_scatter(transport: Transport) {
    let mut pair = Pair::new(transport);
    let to = pair.to_receiver;
    for (len, piece) in [(40, 3), (5000, 7), (MIB, 13), (MIB, 100_000)] {
        let (source, mut target) = (pattern(1, len), vec![0u8; len]);
        let pieces: Vec<_> = source.chunks(piece).map(|piece| (piece.as_ptr(), piece.len())).collect();
        let receive = pair.start_recv(1, len);
        // SAFETY: the source outlives the operation.
        let started = unsafe { pair.sender().raw().send_pieces(to, 1, &pieces, 1) };
        outcome(&mut pair, Side::Sender, started, 1).unwrap();
        pair.expect(receive, 1, len);

        // The pieces lie backwards in memory.
        let pieces: Vec<_> =
            target.rchunks_mut(piece).map(|piece| (piece.as_mut_ptr(), piece.len())).collect();
        let send = pair.start_send(1, 2, len);
        // SAFETY: the target outlives the operation.
        let started = unsafe { pair.receiver().raw().recv_pieces(1, &pieces, 2) };
        outcome(&mut pair, Side::Receiver, started, 2).unwrap();
        assert_pattern(&target.rchunks(piece).collect::<Vec<_>>().concat(), 2, len);
        pair.expect_sent([send]);
    }
}

fn failures_come_through_the_queue(transport: Transport) {
    let mut pair = Pair::new(transport);
    let mut target = [0u8; 8];
    let mut post = |pair: &mut Pair, filter: Filter| {
        // SAFETY: the target outlives each operation, and they do not overlap.
        unsafe { pair.receiver().raw().recv(filter, target.as_mut_ptr(), 8, 5) }
    };
    let stale = pending(post(&mut pair, Filter::tag(1)));
    pair.receiver().raw().cancel(stale);
    failure(outcome(&mut pair, Side::Receiver, Ok(Started::Pending(stale)), 5), ErrorKind::Cancelled);

    let started = post(&mut pair, Filter::tag(1).timeout(Duration::from_millis(5)));
    pair.receiver().raw().cancel(stale);
    failure(outcome(&mut pair, Side::Receiver, started, 5), ErrorKind::TimedOut);

    let (started, send) = (post(&mut pair, Filter::tag(1)), pair.start_send(1, 1, 9));
    let error = failure(outcome(&mut pair, Side::Receiver, started, 5), ErrorKind::Truncated);
    assert_eq!(error.status().unwrap().len(), 9);
    pair.expect_sent([send]);
}

fn a_claimed_message_and_an_active_one_go_raw(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (to, seen) = (pair.to_receiver, crate::active::record(pair.receiver(), 1));
    for len in SPREAD {
        let (mut bytes, send) = (vec![0u8; len], pair.start_send(1, 1, len));
        let claim = pair.receiver().claim(1).unwrap();
        // SAFETY: the bytes outlive the operation.
        let started = unsafe { pair.receiver().raw().recv_claimed(claim, bytes.as_mut_ptr(), len, 1) };
        outcome(&mut pair, Side::Receiver, started, 1).unwrap();
        pair.expect_sent([send]);
        // SAFETY: as above.
        let started = unsafe { pair.sender().raw().send_active(to, 1, bytes.as_ptr(), len, 2) };
        outcome(&mut pair, Side::Sender, started, 2).unwrap();
        assert_pattern(&pair.next_of(&seen).1, 1, len);
    }
}
