//! Messages from and into device memory.
#![allow(unsafe_code)]

use std::{ptr, sync::mpsc::channel, time::Duration};

use lanewire::{DeviceBuffer, Envelope, ErrorKind, Filter, Layout, PinnedBuffer, raw::Started};

use crate::{
    assert_filled, bytes_of, filled,
    support::{
        KIB, MIB, Pair, Random, SIZES, SPREAD, Side, Transport, assert_mentions, assert_pattern, failure,
        pattern,
    },
    zeroed,
};

on_every_transport!(
    every_size_passes_between_host_and_device,
    an_unexpected_message_reaches_the_device,
    a_long_message_is_truncated,
    layouts_pick_bytes_on_both_sides,
    a_short_send_waits_for_no_receive,
    a_withdrawn_receive_gives_its_message_back,
    an_abandoned_send_delivers_no_later_bytes,
    cancelling_and_timing_out_leave_the_buffer_alone,
    a_claimed_message_reaches_the_device,
    a_random_mix_arrives_in_order,
    raw_pointers_are_looked_up,
);

/// Long enough for a mapping, and for a transfer to give way to another.
pub const LONG: usize = 5 * MIB + 1;

fn every_size_passes_between_host_and_device(transport: Transport) {
    let (mut pair, from, into) = (Pair::new(transport), filled(1, LONG), zeroed(LONG + 2));
    let to = pair.to_receiver;
    for len in SIZES.into_iter().chain([LONG]) {
        let (source, target) = (from.slice(..len).unwrap(), into.slice(1..len + 2).unwrap());
        for is_from_device in [true, false] {
            target.write(0, &vec![7u8; len + 1]).unwrap();
            let receive = pair.receiver().start_recv_into(1, target.clone());
            if is_from_device {
                let send = pair.sender().start_send_from(to, 1, source.clone());
                pair.finish(Side::Sender, send).unwrap();
            } else {
                let send = pair.start_send(1, 1, len);
                pair.expect_sent([send]);
            }
            assert_eq!(pair.finish(Side::Receiver, receive).unwrap().0.len(), len);
            let bytes = bytes_of(&target);
            assert_pattern(&bytes[..len], 1, len);
            assert_eq!(bytes[len], 7);
        }
        let send = pair.sender().start_send_from(to, 1, source);
        pair.expect_next(1, 1, len);
        pair.finish(Side::Sender, send).unwrap();
    }
    let (send, pinned) =
        (pair.sender().start_send_from(to, 1, from), PinnedBuffer::allocate(0, LONG).unwrap());
    let receive = pair.receiver().start_recv(1, pinned);
    assert_pattern(&pair.finish(Side::Receiver, receive).unwrap().1, 1, LONG);
    pair.finish(Side::Sender, send).unwrap();
    pair.expect_nothing_left();
}

fn an_unexpected_message_reaches_the_device(transport: Transport) {
    let mut pair = Pair::new(transport);
    let to = pair.to_receiver;
    for len in SPREAD {
        let send = pair.sender().start_send_from(to, 1, filled(2, len));
        pair.settle();
        let receive = pair.receiver().start_recv_into(1, zeroed(len));
        assert_filled(&pair.finish(Side::Receiver, receive).unwrap().1, 2);
        pair.finish(Side::Sender, send).unwrap();
    }
    pair.expect_nothing_left();
}

fn a_long_message_is_truncated(transport: Transport) {
    let mut pair = Pair::new(transport);
    let to = pair.to_receiver;
    for len in [8, 60 * KIB, 200 * KIB, 2 * LONG] {
        let (whole, room) = (zeroed(len), len / 2 - 1);
        let receive = pair.receiver().start_recv_into(1, whole.slice(..room).unwrap());
        let send = pair.sender().start_send_from(to, 1, filled(3, len));
        let error = failure(pair.finish(Side::Receiver, receive), ErrorKind::Truncated);
        assert_eq!(error.status().unwrap().len(), len);
        pair.finish(Side::Sender, send).unwrap();
        assert!(bytes_of(&whole) == [pattern(3, room), vec![0; len - room]].concat());
    }
}

fn layouts_pick_bytes_on_both_sides(transport: Transport) {
    let (mut pair, from) = (Pair::new(transport), filled(4, 12 * MIB));
    let (to, all) = (pair.to_receiver, pattern(4, 12 * MIB));
    for (run, count) in [(4, 1000), (24, 30_000), (64 * KIB, 80)] {
        let strided: Vec<_> = (0..count).map(|at| (3 + at * 2 * run, run)).collect();
        let scattered: Vec<_> = (0..count).rev().map(|at| (at * 2 * run + at % 3, run)).collect();
        let whole = [(5, run * count)];
        for (picked, placed) in
            [(&strided[..], &whole[..]), (&whole, &strided), (&scattered, &strided), (&whole, &scattered)]
        {
            let (into, select) =
                (zeroed(2 * run * count + 5), |blocks: &[_]| Layout::blocks(blocks.to_vec()).unwrap());
            let send = pair.sender().start_send_from(to, 1, from.select(&select(picked)).unwrap());
            let receive = pair.receiver().start_recv_into(1, into.select(&select(placed)).unwrap());
            pair.finish(Side::Receiver, receive).unwrap();
            pair.finish(Side::Sender, send).unwrap();
            let (sent, mut expected) = (
                picked.iter().map(|&(at, len)| &all[at..at + len]).collect::<Vec<_>>().concat(),
                vec![0; into.len()],
            );
            placed
                .iter()
                .zip(sent.chunks(placed[0].1))
                .for_each(|(&(at, len), run)| expected[at..at + len].copy_from_slice(run));
            assert!(bytes_of(&into) == expected, "{count} runs of {run} bytes");
        }
    }
}

fn a_short_send_waits_for_no_receive(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (to, len) = (pair.to_receiver, pair.eager_limit());
    let buffer = zeroed(len);
    for seed in 0..40 {
        buffer.write(0, &pattern(seed, len)).unwrap();
        pair.sender().send_from(to, 1, &buffer).unwrap();
    }
    (0..40).for_each(|seed| _ = pair.expect_next(1, seed, len));
}

fn a_withdrawn_receive_gives_its_message_back(transport: Transport) {
    let mut pair = Pair::new(transport);
    let to = pair.to_receiver;
    for len in [8, 200 * KIB, LONG] {
        let (from, first) = (filled(5, len), zeroed(len));
        for turns in [0, 1, 2, 3, 4, 5, 7, 10, 20, 50] {
            let (receive, send) = (
                pair.receiver().start_recv_into(1, first.clone()),
                pair.sender().start_send_from(to, 1, from.clone()),
            );
            (0..turns).for_each(|_| pair.progress());
            pair.receiver().abandon(receive).write(0, &vec![9u8; len]).unwrap();
            let second = pair.receiver().start_recv_into(1, zeroed(len));
            assert_filled(&pair.finish(Side::Receiver, second).unwrap().1, 5);
            pair.finish(Side::Sender, send).unwrap();
            assert!(bytes_of(&first) == vec![9; len], "it was written after {turns} turns");
        }
    }
    pair.expect_nothing_left();
}

fn an_abandoned_send_delivers_no_later_bytes(transport: Transport) {
    let (mut pair, from, into) = (Pair::new(transport), zeroed(LONG), zeroed(LONG));
    let (to, (first, later)) = (pair.to_receiver, (pattern(6, LONG), pattern(7, LONG)));
    for turns in 0..12 {
        from.write(0, &first).unwrap();
        let (receive, send) = (
            pair.receiver().start_recv_into(turns, into.clone()),
            pair.sender().start_send_from(to, turns, from.clone()),
        );
        (0..turns).for_each(|_| pair.progress());
        pair.sender().abandon(send).write(0, &later).unwrap();
        let short = pair.start_send(turns, 8, 8);
        let (status, bytes) =
            pair.finish(Side::Receiver, receive).map(|(status, it)| (status, bytes_of(&it))).unwrap();
        assert!(bytes[..status.len()] == if status.len() == 8 { pattern(8, 8) } else { first.clone() });
        pair.expect_sent([short]);
    }
}

fn cancelling_and_timing_out_leave_the_buffer_alone(transport: Transport) {
    let (mut pair, buffer) = (Pair::new(transport), filled(1, MIB));
    let (to, soon) = (pair.to_receiver, Duration::from_millis(5));
    let (send, receive) = (
        pair.sender().start_send_from(to, 1, buffer.clone()),
        pair.receiver().start_recv_into(2, buffer.clone()),
    );
    pair.sender().cancel(&send);
    pair.receiver().cancel(&receive);
    failure(pair.finish(Side::Sender, send), ErrorKind::Cancelled);
    failure(pair.finish(Side::Receiver, receive), ErrorKind::Cancelled);
    failure(pair.receiver().recv_into(Filter::tag(2).timeout(soon), &buffer), ErrorKind::TimedOut);
    failure(pair.sender().send_from(to, Envelope::tag(1).timeout(soon), &buffer), ErrorKind::TimedOut);
    assert_filled(&buffer, 1);
    pair.expect_nothing_left();
}

fn a_claimed_message_reaches_the_device(transport: Transport) {
    let mut pair = Pair::new(transport);
    let to = pair.to_receiver;
    for len in SPREAD {
        let send = pair.sender().start_send_from(to, 1, filled(2, len));
        let claim = pair.receiver().claim(1).unwrap();
        let into = zeroed(claim.status().len());
        let receive = pair.receiver().start_recv_claimed_into(claim, into);
        assert_pattern(&bytes_of(&pair.finish(Side::Receiver, receive).unwrap().1), 2, len);
        pair.finish(Side::Sender, send).unwrap();
    }
}

fn a_random_mix_arrives_in_order(transport: Transport) {
    let (mut pair, mut random, all) = (Pair::new(transport), Random(1), pattern(1, 9 * MIB));
    let (to, from) = (pair.to_receiver, filled(1, all.len()));
    for _ in 0..4 {
        let ranges: Vec<_> =
            (0..24).map(|_| (random.below(MIB), random.length(23))).map(|(at, len)| at..at + len).collect();
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        while sends.len() < ranges.len() || receives.len() < ranges.len() {
            match random.below(3) {
                0 => sends.extend(
                    ranges
                        .get(sends.len())
                        .map(|it| pair.sender().start_send_from(to, 1, from.slice(it.clone()).unwrap())),
                ),
                1 => receives.extend(
                    ranges.get(receives.len()).map(|it| pair.receiver().start_recv_into(1, zeroed(it.len()))),
                ),
                _ => pair.progress(),
            }
        }
        for ((range, send), receive) in ranges.into_iter().zip(sends).zip(receives) {
            assert!(bytes_of(&pair.finish(Side::Receiver, receive).unwrap().1) == all[range]);
            pair.finish(Side::Sender, send).unwrap();
        }
    }
    pair.expect_nothing_left();
}

fn raw_pointers_are_looked_up(transport: Transport) {
    let (mut pair, from, into) = (Pair::new(transport), filled(1, LONG), zeroed(LONG));
    let pointer = |buffer: &DeviceBuffer| ptr::with_exposed_provenance_mut::<u8>(buffer.address().unwrap());
    let (to, (record, payloads)) = (pair.to_receiver, channel());
    assert!(lanewire::raw::detect_device_memory() && lanewire::raw::is_device_memory(pointer(&from)));
    pair.receiver().on_message(1, move |message| record.send(message.payload().to_vec()).unwrap());
    for len in [8, LONG] {
        let (source, target) = ([(pointer(&from).cast_const(), len)], [(pointer(&into), len)]);
        // SAFETY: both buffers outlive the operations.
        let started = unsafe {
            [
                pair.receiver().raw().recv_pieces(1, &target, 0),
                pair.sender().raw().send_pieces(to, 1, &source, 0),
                pair.sender().raw().send_active(to, 1, source[0].0, len, 0),
            ]
        };
        let mut pending =
            started.into_iter().filter(|it| matches!(it.as_ref().unwrap(), Started::Pending(_))).count();
        pair.until(|pair| {
            let completions =
                [Side::Sender, Side::Receiver].map(|side| pair.side(side).raw().poll().unwrap());
            for completion in completions.into_iter().flatten() {
                completion.result.unwrap();
                pending -= 1;
            }
            pending == 0
        });
        assert_filled(&into.slice(..len).unwrap(), 1);
        assert_pattern(&pair.next_of(&payloads), 1, len);
    }
    let mixed = [(pointer(&from).cast_const(), 8), (b"host".as_ptr(), 4)];
    // SAFETY: as above.
    let refused = unsafe { pair.sender().raw().send_pieces(to, 1, &mixed, 0) };
    assert_mentions(failure(refused, ErrorKind::InvalidInput), &["all on one device"]);
}

#[test]
fn bad_arguments_are_named() {
    let (buffer, mut host) = (zeroed(16), [0u8; 8]);
    assert_eq!(bytes_of(&buffer), [0; 16]);
    assert_mentions(failure(DeviceBuffer::allocate(63, 8), ErrorKind::InvalidInput), &["no device 63"]);
    assert_mentions(
        failure(DeviceBuffer::allocate(0, 1 << 50), ErrorKind::Limit),
        &["device 0", "out of memory"],
    );
    assert_mentions(failure(buffer.read(9, &mut host), ErrorKind::InvalidInput), &["offset 9", "16 bytes"]);
    failure(buffer.slice(8..17), ErrorKind::InvalidInput);
    // SAFETY: it is refused.
    let of_host = unsafe { DeviceBuffer::from_raw(host.as_mut_ptr(), 8, ()) };
    assert_mentions(failure(of_host, ErrorKind::InvalidInput), &["CUDA device"]);
}
