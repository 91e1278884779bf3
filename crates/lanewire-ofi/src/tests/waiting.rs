//! Blocking reads, descriptors, and threads.

use std::{
    os::fd::BorrowedFd,
    thread,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::harness::*;
use crate::abi::*;

const FOR_EVER: i32 = TIMEOUT.as_millis() as i32;
/// Long enough, as a rule, for a waiting thread to have gone to sleep.
const FALL_ASLEEP: Duration = Duration::from_millis(30);

/// Fails if only the time-out ended the wait.
fn wait(node: &Node) -> (isize, usize) {
    let (mut entry, start) = (fi_cq_tagged_entry::default(), Instant::now());
    let code = invoke!(node.queue, ops => sread(&raw mut entry, 1usize, NULL, FOR_EVER));
    assert!(start.elapsed() < TIMEOUT, "nothing woke the reader");
    (code, entry.op_context.addr())
}

#[test]
fn a_blocking_read_ends_by_a_message_a_local_completion_a_signal_or_time() {
    on_each_transport(|| {
        let ((sender, receiver), mut buffer) = (Setup::default().pair(), [0]);
        receiver.receive(&mut buffer, 0, 1, 1);
        let wakers: [(&dyn Fn(), _); 3] = [
            (&|| assert_eq!(sender.inject(b"x", 1), 0), (1, 1)),
            (&|| receiver.send(b"y", 1, 2), (1, 2)),
            (&|| assert_eq!(invoke!(receiver.queue, ops => signal() as i32), 0), (error(FI_EAGAIN), 0)),
        ];
        for (wake, expected) in wakers {
            thread::scope(|scope| {
                let reader = scope.spawn(|| wait(&receiver));
                thread::sleep(FALL_ASLEEP);
                wake();
                assert_eq!(reader.join().unwrap(), expected);
            });
        }
        let start = Instant::now();
        assert_eq!(invoke!(receiver.queue, ops => sread(NULL, 0usize, NULL, 20)), error(FI_EAGAIN));
        assert_eq!(invoke!(receiver.counter, ops => wait(1u64, 20) as i32), error(FI_ETIMEDOUT));
        assert!(start.elapsed() >= Duration::from_millis(40));
    });
}

#[test]
fn a_counter_wakes_its_waiter_at_the_threshold_or_an_error() {
    let node = Setup::default().node();
    thread::scope(|scope| {
        let node = &node;
        let waiter = scope.spawn(move || invoke!(node.counter, ops => wait(5u64, FOR_EVER) as i32));
        thread::sleep(FALL_ASLEEP);
        assert_eq!(invoke!(node.counter, ops => add(5u64) as i32), 0);
        assert_eq!(waiter.join().unwrap(), 0);
        let waiter = scope.spawn(move || invoke!(node.counter, ops => wait(6u64, FOR_EVER) as i32));
        while !waiter.is_finished() {
            thread::sleep(FALL_ASLEEP);
            assert_eq!(invoke!(node.counter, ops => adderr(1u64) as i32), 0);
        }
        assert_eq!(waiter.join().unwrap(), error(FI_EAVAIL));
    });
}

#[test]
fn a_waiter_that_sleeps_on_does_not_take_the_wake_up_of_another() {
    const ROUNDS: u64 = 100;
    let (node, start) = (&Setup::default().node(), Instant::now());
    let wait_for = move |count: u64| invoke!(node.counter, ops => wait(count, FOR_EVER) as i32);
    thread::scope(|scope| {
        let patient = [(); 3].map(|()| scope.spawn(move || wait_for(ROUNDS)));
        for count in 1..=ROUNDS {
            let waiter = scope.spawn(move || wait_for(count));
            thread::sleep(Duration::from_millis(1));
            assert_eq!(invoke!(node.counter, ops => add(1u64) as i32), 0);
            assert!(waiter.join().unwrap() == 0 && start.elapsed() < TIMEOUT, "nothing woke the waiter");
        }
        assert_eq!(patient.map(|waiter| waiter.join().unwrap()), [0; 3]);
    });
}

#[test]
fn the_descriptor_is_readable_when_a_message_comes() {
    on_each_transport(|| {
        let mut setup = Setup::default();
        setup.hints.domain.threading = FI_THREAD_DOMAIN;
        let ((sender, receiver), mut buffer, mut descriptor) = (setup.pair(), [0], -1);
        assert_eq!(control(receiver.queue, FI_GETWAIT, &raw mut descriptor), 0);
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        let may_sleep = || invoke!(receiver.fabric, ops => trywait(&receiver.queue, 1) as i32) == 0;
        for number in 1..20 {
            receiver.receive(&mut buffer, 0, 1, number);
            let mut is_armed = may_sleep();
            assert_eq!(sender.inject(b"x", 1), 0);
            let entry = loop {
                let timeout = Timespec::try_from(TIMEOUT).unwrap();
                assert!(
                    !is_armed
                        || poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&timeout)) == Ok(1)
                );
                match receiver.poll() {
                    Ok((entry, _)) => break entry,
                    Err(_) => is_armed = may_sleep(),
                }
            };
            assert_eq!(entry.op_context, context(number));
        }
    });
}

#[test]
fn threads_share_one_endpoint() {
    const EACH: usize = 500;
    on_each_transport(|| {
        let (sender, receiver) = Setup::default().pair();
        let mut buffers = vec![[0u8; 8]; 2 * EACH];
        let mut completed: Vec<_> = thread::scope(|scope| {
            let (sender, receiver) = (&sender, &receiver);
            let readers =
                [(); 2].map(|()| scope.spawn(move || (0..EACH).map(|_| wait(receiver)).collect::<Vec<_>>()));
            for (half, buffers) in buffers.chunks_mut(EACH).enumerate() {
                scope.spawn(move || {
                    for (number, buffer) in (half * EACH..).zip(buffers) {
                        receiver.receive(buffer, 0, number as u64, number);
                        assert_eq!(sender.inject(&number.to_le_bytes(), number as u64), 0);
                    }
                });
            }
            readers.into_iter().flat_map(|reader| reader.join().unwrap()).collect()
        });
        completed.sort_unstable();
        assert!(completed.into_iter().eq((0..2 * EACH).map(|number| (1, number))));
        assert!(buffers.into_iter().eq((0..2 * EACH).map(usize::to_le_bytes)));
    });
}
