//! Requests that are dropped or leaked, on any thread.

use std::{mem, sync::Arc, thread};

use lanewire::{Envelope, Level};

use crate::support::{MIB, Pair, SPREAD, Side, Transport, assert_pattern, pattern};

on_every_transport!(
    a_dropped_receive_is_withdrawn,
    a_dropped_receive_that_had_matched_rejoins_in_its_old_place,
    a_receive_dropped_in_mid_transfer_loses_nothing,
    a_message_that_comes_back_goes_to_a_posted_receive,
    receives_dropped_together_lose_nothing,
    a_leaked_receive_takes_one_message,
    a_dropped_send_goes_on_and_frees_its_buffer,
    requests_outlive_their_worker,
);
between_workers!(a_dropped_receive_truncates_nothing_while_its_owner_computes);

fn drop_elsewhere(value: impl Send + 'static) {
    thread::spawn(move || drop(value)).join().unwrap();
}

fn a_dropped_receive_is_withdrawn(transport: Transport) {
    let mut pair = Pair::new(transport);
    for len in SPREAD {
        drop_elsewhere(pair.start_recv(1, len));
        assert_eq!(pair.receiver().stats().unwrap().posted_receives, 0);
        let send = pair.start_send(1, 1, len);
        pair.expect_next(1, 1, len);
        pair.expect_sent([send]);
    }
}

fn a_dropped_receive_that_had_matched_rejoins_in_its_old_place(transport: Transport) {
    let mut pair = Pair::new(transport);
    for len in SPREAD {
        let (with_buffer, allocating) = (pair.start_recv(1, len + 9), pair.receiver().start_recv_payload(3));
        let sends = [0, 1, 2, 3, 4].map(|tag| pair.start_send(Envelope::tag(tag).data(!tag), tag, len));
        pair.until(|pair| pair.receiver().test(&with_buffer) && pair.receiver().test(&allocating));
        pair.settle();
        drop_elsewhere((allocating, with_buffer));
        for tag in 0..5 {
            assert_eq!(pair.expect_next(lanewire::Filter::any(), tag, len).data(), Some(!tag));
        }
        pair.expect_sent(sends);
    }
    pair.expect_nothing_left();
}

fn a_receive_dropped_in_mid_transfer_loses_nothing(transport: Transport) {
    const LEN: usize = 8 * MIB;
    let mut pair = Pair::new(transport);
    let sends = [pair.start_send(1, 1, LEN), pair.start_send(1, 2, 8)];
    pair.settle();
    for turns in 0..4 {
        let with_buffer = pair.start_recv(1, LEN);
        (0..turns).for_each(|_| pair.progress());
        drop_elsewhere(with_buffer);
        let allocating = pair.receiver().start_recv_payload(1);
        (0..turns).for_each(|_| pair.progress());
        drop(allocating);
    }
    pair.expect_next(1, 1, LEN);
    pair.expect_next(1, 2, 8);
    pair.expect_sent(sends);
    pair.expect_nothing_left();
}

fn a_message_that_comes_back_goes_to_a_posted_receive(transport: Transport) {
    let mut pair = Pair::new(transport);
    for len in SPREAD {
        let [first, second] = [(); 2].map(|()| pair.start_recv(1, len));
        let send = pair.start_send(1, 1, len);
        pair.settle();
        drop(first);
        pair.expect(second, 1, len);
        pair.expect_sent([send]);
    }
}

fn receives_dropped_together_lose_nothing(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (matched, too_short) = (pair.start_recv(1, 100), pair.start_recv(1, 8));
    let send = pair.start_send(1, 1, 100);
    pair.settle();
    drop((matched, too_short));
    assert_eq!(pair.receiver().stats().unwrap().unmatched_messages, 1);
    pair.expect_next(1, 1, 100);
    pair.expect_sent([send]);
}

fn a_leaked_receive_takes_one_message(transport: Transport) {
    let mut pair = Pair::new(transport);
    for len in SPREAD {
        mem::forget(pair.start_recv(1, len));
        // These would get the buffer's memory, had it been freed.
        let bystanders = [(); 4].map(|()| pattern(9, len));
        let sends = [1, 2].map(|seed| pair.start_send(1, seed, len));
        pair.expect_next(1, 2, len);
        pair.expect_sent(sends);
        bystanders.iter().for_each(|bytes| assert_pattern(bytes, 9, len));
    }
}

fn a_dropped_send_goes_on_and_frees_its_buffer(transport: Transport) {
    let mut pair = Pair::new(transport);
    let to = pair.to_receiver;
    for len in SPREAD {
        let buffer: Arc<[u8]> = pattern(1, len).into();
        drop_elsewhere(pair.sender().start_send(to, Envelope::tag(1).synchronous(), buffer.clone()));
        mem::forget(pair.start_send(1, 2, len));
        pair.settle();
        assert_eq!(Arc::strong_count(&buffer), 2);
        pair.expect_next(1, 1, len);
        pair.expect_next(1, 2, len);
        pair.until(|_| Arc::strong_count(&buffer) == 1);
    }
}

fn requests_outlive_their_worker(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (to, buffer) = (pair.to_receiver, Arc::<[u8]>::from(pattern(1, MIB)));
    let (send, receive) = (pair.sender().start_send(to, 1, buffer.clone()), pair.start_recv(2, 8));
    let claim = pair.receiver().claim(1).unwrap();
    let done = pair.start_send(3, 3, 8);
    pair.finish(Side::Sender, done).unwrap();
    drop(pair);
    drop_elsewhere((send, receive, claim));
    assert_eq!(Arc::strong_count(&buffer), 1);
}

fn a_dropped_receive_truncates_nothing_while_its_owner_computes(transport: Transport) {
    let mut pair = Pair::new(transport);
    let to = pair.to_receiver;
    drop(pair.start_recv(1, 8));
    pair.sender().send(to, Envelope::tag(1).level(Level::Delivered), &pattern(1, 100)).unwrap();
    assert_eq!(pair.receiver().stats().unwrap().unmatched_messages, 1);
    pair.expect_next(1, 1, 100);
}
