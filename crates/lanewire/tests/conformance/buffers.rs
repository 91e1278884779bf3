//! The user's own buffer types, what may cross threads, and the budget of a small message.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
};

use bytes::Bytes;
use lanewire::{
    Active, Address, Claim, Context, Endpoint, Error, ErrorKind, Payload, Reply, ReplyToken, Request, Waker,
    Worker,
};

use crate::support::{MIB, Pair, SPREAD, Side, Transport, assert_pattern, pattern};

on_every_transport!(
    any_owner_of_a_slice_is_sent_and_handed_back,
    a_list_is_one_message,
    a_receive_fills_spare_capacity,
    a_buffer_inside_its_request_may_move,
    a_worker_and_its_requests_move_between_threads,
    small_messages_make_no_allocation,
);
between_workers!(handles_of_another_worker_are_refused);

// These bounds are promises, so the suite does not compile without them.
const _: () = {
    const fn moves<T: Send + 'static>() {}
    const fn is_shared<T: Send + Sync + 'static>() {}
    moves::<(Worker, Request<Vec<u8>>, Claim, ReplyToken, Reply)>();
    is_shared::<(Context, Address, Endpoint, Payload, Waker, Error)>();
};

fn any_owner_of_a_slice_is_sent_and_handed_back(transport: Transport) {
    fn check<B: AsRef<[u8]> + Send + 'static>(pair: &mut Pair, buffer: B) {
        let (to, start, len) = (pair.to_receiver, buffer.as_ref().as_ptr(), buffer.as_ref().len());
        let send = pair.sender().start_send(to, 1, buffer);
        pair.expect_next(1, 1, len);
        assert_eq!(pair.finish(Side::Sender, send).unwrap().1.as_ref().as_ptr(), start);
    }
    let mut pair = Pair::new(transport);
    for len in [8, MIB] {
        check(&mut pair, Arc::<[u8]>::from(pattern(1, len)));
        check(&mut pair, Bytes::from(pattern(1, len)));
        check(&mut pair, pattern(1, len).into_boxed_slice());
        check(&mut pair, Payload::from(&pattern(1, len)[..]));

        let (to, values) = (pair.to_receiver, (0..len / 8).map(|at| at as f64 / 3.0).collect::<Vec<_>>());
        let send = pair.sender().start_send(to, 1, values.clone());
        assert!(pair.receiver().recv_payload(1).unwrap().1.as_slice_of::<f64>() == Some(&values));
        pair.finish(Side::Sender, send).unwrap();
    }
}

fn a_list_is_one_message(transport: Transport) {
    let mut pair = Pair::new(transport);
    let to = pair.to_receiver;
    for len in SPREAD {
        for piece in [7, 5000, 70_000] {
            let whole = Bytes::from(pattern(1, len));
            let pieces = whole.chunks(piece).flat_map(|piece| [Bytes::new(), whole.slice_ref(piece)]);
            let pieces: Vec<_> = pieces.collect();
            let send = pair.sender().start_send_list(to, 1, pieces.clone());
            pair.expect_next(1, 1, len);
            assert!(pair.finish(Side::Sender, send).unwrap().1 == pieces);
        }
    }
}

fn a_receive_fills_spare_capacity(transport: Transport) {
    let mut pair = Pair::new(transport);
    for len in SPREAD {
        let mut buffer = Vec::with_capacity(len + 100);
        buffer.extend(b"kept");
        let (receive, send) = (pair.receiver().start_recv_append(1, buffer), pair.start_send(1, 1, len));
        let buffer: Vec<u8> = pair.finish(Side::Receiver, receive).unwrap().1;
        assert_eq!(&buffer[..4], b"kept");
        assert_pattern(&buffer[4..], 1, len);
        pair.expect_sent([send]);
    }
    let sends = [20, 1000].map(|len| pair.start_send(1, 1, len));
    let whole_elements = pair.receiver().start_recv_append(1, Vec::<u64>::with_capacity(4));
    let buffer = pair.finish(Side::Receiver, whole_elements).unwrap().1;
    assert_eq!(buffer.len(), 2);
    let truncated = pair.receiver().start_recv_append(1, buffer);
    let failed = pair.finish(Side::Receiver, truncated).unwrap_err();
    assert_eq!((failed.error.kind(), failed.buffer.len()), (ErrorKind::Truncated, 2));
    pair.expect_sent(sends);
}

fn a_buffer_inside_its_request_may_move(transport: Transport) {
    fn check<const LEN: usize>(pair: &mut Pair) {
        let (to, source) = (pair.to_receiver, <[u8; LEN]>::try_from(pattern(1, LEN)).unwrap());
        let receive = Box::new(pair.receiver().start_recv(1, [0u8; LEN]));
        let send = Box::new(pair.sender().start_send(to, lanewire::Envelope::tag(1).synchronous(), source));
        assert_eq!(pair.finish(Side::Receiver, *receive).unwrap().1, source);
        assert_eq!(pair.finish(Side::Sender, *send).unwrap().1, source);
    }
    let mut pair = Pair::new(transport);
    check::<64>(&mut pair);
    check::<65>(&mut pair);
    check::<5000>(&mut pair);
}

fn a_worker_and_its_requests_move_between_threads(transport: Transport) {
    let mut pair = Pair::new(transport);
    let (receive, send) = (pair.start_recv(1, 4 * MIB), pair.start_send(1, 1, 4 * MIB));
    pair.progress();
    let elsewhere = thread::spawn(move || {
        pair.expect(receive, 1, 4 * MIB);
        pair
    });
    elsewhere.join().unwrap().expect_sent([send]);
}

fn handles_of_another_worker_are_refused(transport: Transport) {
    let mut pair = Pair::new(transport);
    let foreign = pair.to_sender;
    let error = pair.sender().send(foreign, 1, b"x").unwrap_err();
    crate::support::assert_mentions(error, &["another worker"]);
    let receive = pair.start_recv(1, 8);
    assert!(catch_unwind(AssertUnwindSafe(|| pair.sender().wait(receive))).is_err());
    pair.expect_nothing_left();
}

thread_local! {
    pub static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

fn small_messages_make_no_allocation(transport: Transport) {
    let mut pair = Pair::new(transport);
    let to = pair.to_receiver;
    pair.receiver().on_message(1, |message| assert_eq!(message.payload(), message.args()[0].to_ne_bytes()));
    let mut allocations_in_100_rounds = || {
        let before = ALLOCATIONS.get();
        for number in 0..100u64 {
            let mut buffer = [0u64];
            pair.sender().send(to, 1, &[number]).unwrap();
            pair.receiver().recv(1, &mut buffer).unwrap();
            let (receive, send) =
                (pair.receiver().start_recv(1, [0u64]), pair.sender().start_send(to, 1, buffer));
            assert_eq!(pair.finish(Side::Receiver, receive).unwrap().1, [number]);
            pair.finish(Side::Sender, send).unwrap();
        }
        for number in 0..100 {
            pair.sender().send_active(to, Active::handler(1).args(&[number]), &[number]).unwrap();
            pair.progress();
        }
        ALLOCATIONS.get() - before
    };
    // Tables grow at first, and a stream's log takes a new block now and then.
    let counts: Vec<_> = (0..20).map(|_| allocations_in_100_rounds()).collect();
    assert!(counts[0] > 0 && counts.contains(&0), "{counts:?}");
}
