//! One-way active messages: arguments, order, placement and handlers that are missing or panic.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc::{Receiver, channel},
    thread,
};

use lanewire::{Active, ErrorKind, Flow, LargeMessage, Level, Payload, Placement, Request, Worker};

use crate::support::{
    MIB, Pair, SIZES, SPREAD, Side, Transport, assert_mentions, assert_pattern, failure, pattern,
    record_errors,
};

on_every_transport!(
    arguments_and_payloads_of_every_size_run_in_order,
    order_holds_past_the_budget,
    nine_arguments_are_refused,
    every_level_completes,
    a_large_payload_lands_where_its_handler_chooses,
    a_refused_payload_fails_its_send_and_no_other,
    a_cancelled_message_never_runs,
    a_message_without_a_handler_is_reported,
    a_panic_in_a_handler_reaches_the_caller_and_spares_the_worker,
    a_panic_while_a_buffer_is_borrowed_loses_no_message,
    a_handler_can_send,
);
between_workers!(handlers_run_only_in_their_owners_calls);

/// Sets a handler that passes on its arguments and payload.
pub fn record(worker: &mut Worker, handler: u16) -> Receiver<(Vec<u64>, Payload)> {
    let (record, records) = channel();
    worker.on_message(handler, move |message| {
        record.send((message.args().into(), message.into_payload())).unwrap()
    });
    records
}

fn start<'a>(pair: &mut Pair, active: impl Into<Active<'a>>, seed: u64, len: usize) -> Request<Vec<u8>> {
    let to = pair.to_receiver;
    pair.sender().start_send_active(to, active, pattern(seed, len))
}

fn check_order(mut pair: Pair, lens: impl Iterator<Item = usize> + Clone) {
    let seen = record(pair.receiver(), u16::MAX);
    let args = |seed: u64| (0..seed % 9).map(|at| !(seed + at)).collect::<Vec<_>>();
    let start = |(seed, len)| start(&mut pair, Active::handler(u16::MAX).args(&args(seed)), seed, len);
    let sends: Vec<_> = (0..).zip(lens.clone()).map(start).collect();
    for (seed, len) in (0..).zip(lens) {
        let (got, payload) = pair.next_of(&seen);
        assert_eq!((got, payload.as_ptr().addr() % 64), (args(seed), 0));
        assert_pattern(&payload, seed, len);
    }
    pair.expect_sent(sends);
    pair.expect_nothing_left();
    assert!(seen.try_recv().is_err());
}

fn arguments_and_payloads_of_every_size_run_in_order(transport: Transport) {
    let tiny_with_every_count = (0..70).flat_map(|len| [len; 9]);
    let zigzag = SIZES.into_iter().rev().zip(SIZES).flat_map(<[usize; 2]>::from);
    check_order(Pair::new(transport), tiny_with_every_count.chain(zigzag));
}

fn order_holds_past_the_budget(transport: Transport) {
    for budget in ["0", "100K"] {
        check_order(
            Pair::with(transport, &[("unmatched_budget", budget)]),
            SPREAD.into_iter().cycle().take(70),
        );
    }
}

fn nine_arguments_are_refused(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (to, active) = (pair.to_receiver, Active::handler(1).args(&[0; 9]));
    assert_mentions(
        failure(pair.sender().send_active(to, active, b""), ErrorKind::InvalidInput),
        &["8", "9"],
    );
    failure(pair.sender().try_send_active(to, active, b""), ErrorKind::InvalidInput);
    failure(pair.sender().call(to, active, b""), ErrorKind::InvalidInput);
}

fn every_level_completes(transport: Transport) {
    let mut pair = Pair::new(transport);
    let seen = record(pair.receiver(), 1);
    for len in SPREAD {
        for level in [Level::Local, Level::Delivered, Level::Matched] {
            let send = start(&mut pair, Active::handler(1).level(level), 1, len);
            pair.expect_sent([send]);
            assert_pattern(&pair.next_of(&seen).1, 1, len);
        }
    }
}

fn a_large_payload_lands_where_its_handler_chooses(transport: Transport) {
    let mut pair = Pair::new(transport);
    let ((choose, chosen), (land, landed), from) = (channel(), channel(), pair.to_sender);
    pair.receiver().on_large_message(1, move |message| {
        let buffer = vec![0u8; message.payload_len() + 5];
        choose.send((message.source(), message.args().to_vec(), buffer.as_ptr().addr())).unwrap();
        Placement::buffer(buffer)
    });
    pair.receiver().on_message(1, move |message| {
        land.send((message.payload().to_vec(), message.into_buffer::<Vec<u8>>())).unwrap();
    });
    for len in [LargeMessage::THRESHOLD, LargeMessage::THRESHOLD + 1, 3 * MIB] {
        let send = start(&mut pair, Active::handler(1).args(&[4]), 1, len);
        let (payload, buffer) = pair.next_of(&landed);
        assert_pattern(&payload, 1, len);
        assert_eq!(buffer.is_some(), len > LargeMessage::THRESHOLD);
        assert_eq!(chosen.try_recv().ok(), buffer.map(|buffer| (from, vec![4], buffer.as_ptr().addr())));
        pair.expect_sent([send]);
    }
}

fn a_refused_payload_fails_its_send_and_no_other(transport: Transport) {
    let mut pair = Pair::with(transport, &[("max_allocation", "2M")]);
    let seen = record(pair.receiver(), 1);
    pair.receiver().on_large_message(1, |message| match message.args() {
        [0] => Placement::refuse(),
        [1] => Placement::buffer(vec![0u8; message.payload_len() - 1]),
        _ => Placement::allocate(),
    });
    let [refused, too_short, too_long, taken] = [(0, MIB), (1, MIB), (2, 3 * MIB), (3, MIB)]
        .map(|(choice, len)| start(&mut pair, Active::handler(1).args(&[choice]), choice, len));
    for (send, reason) in [(refused, "refused"), (too_short, "no room"), (too_long, "no room")] {
        assert_mentions(failure(pair.finish(Side::Sender, send), ErrorKind::Rejected), &[reason]);
    }
    assert_pattern(&pair.next_of(&seen).1, 3, MIB);
    pair.expect_sent([taken]);
}

fn a_cancelled_message_never_runs(transport: Transport) {
    let mut pair = Pair::new(transport);
    let seen = record(pair.receiver(), 1);
    let [before, cancelled, after] = [0, 1, 2].map(|seed| start(&mut pair, 1, seed, MIB));
    pair.sender().cancel(&cancelled);
    failure(pair.finish(Side::Sender, cancelled), ErrorKind::Cancelled);
    for seed in [0, 2] {
        assert_pattern(&pair.next_of(&seen).1, seed, MIB);
    }
    pair.expect_sent([before, after]);
}

fn a_message_without_a_handler_is_reported(transport: Transport) {
    let mut pair = Pair::new(transport);
    let errors = record_errors(pair.receiver());
    let [small, large] = [8, MIB].map(|len| start(&mut pair, 77, 1, len));
    let error = pair.next_of(&errors);
    assert_eq!((error.kind(), error.peer()), (ErrorKind::Rejected, Some(pair.to_sender)));
    assert_mentions(error, &["handler 77"]);
    assert_mentions(failure(pair.finish(Side::Sender, large), ErrorKind::Rejected), &["handler 77"]);
    pair.expect_sent([small]);
    pair.expect_nothing_left();
}

#[track_caller]
fn assert_panics(with: &str, work: impl FnOnce()) {
    let panic = catch_unwind(AssertUnwindSafe(work)).expect_err("the panic was swallowed");
    assert_eq!(panic.downcast_ref::<&str>(), Some(&with));
}

fn a_panic_in_a_handler_reaches_the_caller_and_spares_the_worker(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (to, seen) = (pair.to_receiver, record(pair.receiver(), 2));
    pair.receiver().on_message(1, |_| panic!("in a handler"));
    pair.receiver().on_large_message(1, |_| panic!("in a chooser"));
    for (len, panic) in [(8, "in a handler"), (MIB, "in a chooser")] {
        let (call, after) = (pair.sender().start_call(to, 1, pattern(1, len)), start(&mut pair, 2, 2, 8));
        assert_panics(panic, || pair.until(|_| false));
        failure(pair.finish(Side::Sender, call), ErrorKind::Rejected);
        assert_pattern(&pair.next_of(&seen).1, 2, 8);
        pair.expect_sent([after]);
    }
    pair.expect_nothing_left();
}

fn a_panic_while_a_buffer_is_borrowed_loses_no_message(transport: Transport) {
    const LEN: usize = 8 * MIB;
    let mut pair = Pair::new(transport);
    pair.receiver().on_message(1, |_| panic!("in a handler"));
    let sends = [pair.start_send(1, 1, LEN), start(&mut pair, 1, 0, 0)];
    let mut buffer = vec![0u8; LEN];
    assert_panics("in a handler", || drop(pair.receiver().recv(1, &mut buffer)));
    buffer.fill(0);
    pair.expect_next(1, 1, LEN);
    assert!(buffer == vec![0; LEN], "the buffer was written after its borrow had ended");
    pair.expect_sent(sends);
}

fn a_handler_can_send(transport: Transport) {
    let mut pair = Pair::new(transport);
    let seen = record(pair.sender(), 2);
    pair.receiver().on_message(1, |message| {
        assert!(!message.expects_reply());
        failure(message.reply(&[], b""), ErrorKind::InvalidInput);
        assert_eq!(message.try_send(message.source(), 9, message.payload()).unwrap(), Flow::Accepted);
        assert_eq!(message.try_send_active(message.source(), 2, message.payload()).unwrap(), Flow::Accepted);
    });
    for len in SPREAD {
        let (send, echo) = (start(&mut pair, 1, 1, len), pair.sender().start_recv_payload(9));
        assert_pattern(&pair.finish(Side::Sender, echo).unwrap().1, 1, len);
        assert_pattern(&pair.next_of(&seen).1, 1, len);
        pair.expect_sent([send]);
    }
}

fn handlers_run_only_in_their_owners_calls(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (to, (record, threads)) = (pair.to_receiver, channel());
    pair.receiver().on_message(1, move |_| record.send(thread::current().id()).unwrap());
    // The receiver's service thread confirms this.
    pair.sender().send_active(to, Active::handler(1).level(Level::Delivered), b"x").unwrap();
    assert!(threads.try_recv().is_err());
    assert_eq!(pair.next_of(&threads), thread::current().id());
}
