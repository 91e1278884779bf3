//! Active messages that are answered: at once, later, or not at all.

use std::{
    sync::mpsc::{Receiver, channel},
    thread,
    time::Duration,
};

use lanewire::{Active, Call, ErrorKind, ReplyToken, Request};

use crate::support::{
    KIB, MIB, Pair, SIZES, SPREAD, Side, Transport, assert_mentions, assert_pattern, failure, pattern,
    ranks_with, serve_echo,
};

on_every_transport!(
    calls_of_every_size_get_their_own_reply,
    deferred_calls_are_answered_in_any_order,
    a_call_that_gets_no_reply_fails,
    a_failed_call_has_an_empty_reply,
    a_late_reply_is_dropped,
    a_reply_follows_the_messages_sent_before_it,
    a_reply_past_the_allocation_limit_fails_the_call,
    a_dropped_call_still_runs,
);
between_workers!(both_sides_call_at_once_with_large_replies, a_token_belongs_to_its_worker);

pub fn start<'a>(
    pair: &mut Pair,
    active: impl Into<Active<'a>>,
    seed: u64,
    len: usize,
) -> Request<Call<Vec<u8>>> {
    let to = pair.to_receiver;
    pair.sender().start_call(to, active, pattern(seed, len))
}

pub fn defer(pair: &mut Pair, handler: u16) -> Receiver<ReplyToken> {
    let (keep, tokens) = channel();
    pair.receiver().on_message(handler, move |message| keep.send(message.defer().unwrap()).unwrap());
    tokens
}

fn calls_of_every_size_get_their_own_reply(transport: Transport) {
    let mut pair = Pair::new(transport);
    serve_echo(pair.receiver(), 1);
    let lens = || (0..).zip((0..70).flat_map(|len| [len; 9]).chain(SIZES).chain(SPREAD.into_iter().rev()));
    let args = |seed: u64| vec![seed; seed as usize % 9];
    let calls: Vec<_> =
        lens().map(|(seed, len)| start(&mut pair, Active::handler(1).args(&args(seed)), seed, len)).collect();
    for (call, (seed, len)) in calls.into_iter().zip(lens()) {
        let (status, call) = pair.finish(Side::Sender, call).unwrap();
        assert_eq!((status.len(), call.reply.args()), (len, &args(seed)[..]));
        assert_pattern(&call.buffer, seed, len);
        assert_pattern(&call.reply.into_payload(), seed, len);
    }
    pair.expect_nothing_left();
}

fn deferred_calls_are_answered_in_any_order(transport: Transport) {
    let mut pair = Pair::new(transport);
    let tokens = defer(&mut pair, 1);
    let calls = SPREAD.map(|_| start(&mut pair, 1, 0, 8));
    let tokens = SPREAD.map(|_| pair.next_of(&tokens));
    for ((token, call), len) in tokens.into_iter().zip(calls).zip(SPREAD).rev() {
        assert!(token.caller() == pair.to_sender && !pair.sender().test(&call));
        pair.receiver().reply(token, &[len as u64], &pattern(1, len)).unwrap();
        let reply = pair.finish(Side::Sender, call).unwrap().1.reply;
        assert_eq!(reply.args(), [len as u64]);
        assert_pattern(reply.payload(), 1, len);
    }
}

fn a_call_that_gets_no_reply_fails(transport: Transport) {
    let mut pair = Pair::new(transport);
    let tokens = defer(&mut pair, 1);
    pair.receiver().on_message(2, |message| assert!(message.expects_reply()));
    for len in [8, MIB] {
        let [forgotten, ignored, unknown] = [1, 2, 3].map(|handler| start(&mut pair, handler, 0, len));
        let token = pair.next_of(&tokens);
        thread::spawn(move || drop(token)).join().unwrap();
        for (call, reason) in
            [(forgotten, "gave no reply"), (ignored, "gave no reply"), (unknown, "no handler 3")]
        {
            assert_mentions(failure(pair.finish(Side::Sender, call), ErrorKind::Rejected), &[reason]);
        }
    }
}

fn a_failed_call_has_an_empty_reply(transport: Transport) {
    let mut pair = Pair::new(transport);
    serve_echo(pair.receiver(), 1);
    let _tokens = defer(&mut pair, 2);
    let answered = start(&mut pair, Active::handler(1).args(&[1, 2, 3]), 0, 100);
    pair.finish(Side::Sender, answered).unwrap();
    let unanswered = start(&mut pair, Active::handler(2).timeout(Duration::from_millis(5)), 0, 100);
    let reply = pair.finish(Side::Sender, unanswered).unwrap_err().buffer.reply;
    assert_eq!((reply.args(), reply.payload()), (&[][..], &[][..]));
}

fn a_late_reply_is_dropped(transport: Transport) {
    let mut pair = Pair::new(transport);
    let tokens = defer(&mut pair, 1);
    for len in [8, MIB] {
        let hasty = start(&mut pair, Active::handler(1).timeout(Duration::from_millis(10)), 0, 8);
        let late = pair.next_of(&tokens);
        failure(pair.finish(Side::Sender, hasty), ErrorKind::TimedOut);
        let patient = start(&mut pair, 1, 0, 8);
        let timely = pair.next_of(&tokens);
        for (token, seed) in [(late, 1), (timely, 2)] {
            let reply = pair.receiver().start_reply(token, &[], pattern(seed, len));
            pair.finish(Side::Receiver, reply).unwrap();
        }
        assert_pattern(pair.finish(Side::Sender, patient).unwrap().1.reply.payload(), 2, len);
    }
}

fn a_reply_follows_the_messages_sent_before_it(transport: Transport) {
    let mut pair = Pair::new(transport);
    let seen = crate::active::record(pair.sender(), 2);
    pair.receiver().on_message(1, |message| {
        assert_eq!(
            message.try_send_active(message.source(), 2, message.payload()).unwrap(),
            lanewire::Flow::Accepted
        );
        message.reply(&[], b"done").unwrap();
        failure(message.reply(&[], b"again"), ErrorKind::InvalidInput);
    });
    for len in SPREAD {
        let call = start(&mut pair, 1, 1, len);
        pair.finish(Side::Sender, call).unwrap();
        assert_pattern(&seen.try_recv().expect("the reply overtook").1, 1, len);
    }
}

fn a_reply_past_the_allocation_limit_fails_the_call(transport: Transport) {
    let mut pair = Pair::with(transport, &[("max_allocation", "1M")]);
    pair.receiver()
        .on_message(1, |message| message.reply(&[], &pattern(1, message.args()[0] as usize)).unwrap());
    let [too_long, longest] =
        [MIB + 1, MIB].map(|len| start(&mut pair, Active::handler(1).args(&[len as u64]), 0, 0));
    assert_mentions(
        failure(pair.finish(Side::Sender, too_long), ErrorKind::Limit),
        &["LANEWIRE_MAX_ALLOCATION"],
    );
    assert_pattern(pair.finish(Side::Sender, longest).unwrap().1.reply.payload(), 1, MIB);
}

fn a_dropped_call_still_runs(transport: Transport) {
    let mut pair = Pair::new(transport);
    let tokens = defer(&mut pair, 1);
    for len in SPREAD {
        drop(start(&mut pair, 1, 1, len));
        let token = pair.next_of(&tokens);
        pair.receiver().reply(token, &[], &pattern(1, len)).unwrap();
    }
    pair.expect_nothing_left();
}

fn both_sides_call_at_once_with_large_replies(transport: Transport) {
    const LEN: usize = 100 * KIB;
    ranks_with(transport, 2, &[("send_queue", "64K"), ("unmatched_budget", "16K")], |rank| {
        let (peer, worker) = (rank.next(), &mut rank.worker);
        worker.on_message(1, |message| message.reply(&[], &pattern(message.args()[0], LEN)).unwrap());
        let calls: Vec<_> = (0..300)
            .map(|seed| worker.start_call(peer, Active::handler(1).args(&[seed]), [0u8; 0]))
            .collect();
        for (seed, call) in (0..).zip(calls) {
            assert_pattern(worker.wait(call).unwrap().1.reply.payload(), seed, LEN);
        }
        assert_pattern(worker.call(peer, Active::handler(1).args(&[7]), b"").unwrap().payload(), 7, LEN);
        // Each serves the other until that is done too.
        worker.send(peer, 1, b"").unwrap();
        worker.recv_payload(1).unwrap();
    });
}

fn a_token_belongs_to_its_worker(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (tokens, call) = (defer(&mut pair, 1), start(&mut pair, 1, 0, 0));
    let token = pair.next_of(&tokens);
    failure(pair.sender().reply(token, &[], b""), ErrorKind::InvalidInput);
    failure(pair.finish(Side::Sender, call), ErrorKind::Rejected);
}
