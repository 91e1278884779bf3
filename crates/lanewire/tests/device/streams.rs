//! Operations wait for the program's earlier work, and hold up nothing else meanwhile.
//!
//! Each test has a process of its own, as a real driver frees memory only when no stream is held up.

use std::{thread, time::Duration};

use lanewire::{DeviceArray, Envelope, ErrorKind, Filter, Level, Operation, Remote, Rights};

use crate::{
    assert_filled, bytes_of,
    collectives::{job, values_of},
    driver::Producer,
    messages::LONG,
    support::{KIB, Pair, Side, Transport, assert_mentions, failure, isolated, pattern},
    zeroed,
};

on_every_transport!(a_send_waits_for_its_producer, a_receive_and_a_get_wait_for_earlier_work);
between_workers!(a_collective_waits_for_its_producer);

fn a_send_waits_for_its_producer(transport: Transport) {
    isolated(|| {
        let mut pair = Pair::new(transport);
        let to = pair.to_receiver;
        for len in [8, 200 * KIB, LONG] {
            let (buffer, into) = (zeroed(len), zeroed(len));
            let (mut producer, from) = Producer::new(&buffer, 5);
            let (receive, send) =
                (pair.receiver().start_recv_into(1, into), pair.sender().start_send_from(to, 1, from));
            let later = pair.start_send(1, 2, 8);
            assert_eq!(
                pair.sender().wait_any(std::slice::from_ref(&send), Some(Duration::from_millis(20))),
                None
            );
            assert!(!pair.receiver().test(&receive));
            let soon = Envelope::tag(2).level(Level::Delivered).timeout(Duration::from_millis(1));
            assert_mentions(
                failure(pair.sender().send(to, soon, &[0u8]), ErrorKind::TimedOut),
                &["earlier work"],
            );
            // The sender makes no call, and the receiver sleeps.
            thread::scope(|scope| {
                scope.spawn(|| (thread::sleep(Duration::from_millis(10)), producer.release()));
                assert!(bytes_of(&pair.receiver().wait(receive).unwrap().1) == vec![5; len]);
            });
            pair.finish(Side::Sender, send).unwrap();
            pair.expect_next(1, 2, 8);
            pair.expect_sent([later]);
        }
    });
}

fn a_receive_and_a_get_wait_for_earlier_work(transport: Transport) {
    isolated(|| {
        let mut pair = Pair::new(transport);
        for len in [8, 200 * KIB, LONG] {
            let buffer = zeroed(len);
            let (mut producer, into) = Producer::new(&buffer, 5);
            let sends = [pair.start_send(1, 1, len), pair.start_send(1, 2, 8)];
            pair.settle();
            let soon = Filter::tag(1).timeout(Duration::from_millis(10));
            assert_mentions(
                failure(pair.receiver().recv_into(soon, &into), ErrorKind::TimedOut),
                &["earlier work"],
            );
            let receive = pair.receiver().start_recv_into(1, into);
            pair.expect_next(1, 2, 8);
            assert!(!pair.receiver().test(&receive));
            producer.release();
            pair.receiver().wait(receive).unwrap();
            drop(producer);
            assert_filled(&buffer, 1);
            pair.expect_sent(sends);

            let (region, to) =
                (pair.receiver().context().register(pattern(3, len)).unwrap(), pair.to_receiver);
            let (mut producer, into) = Producer::new(&buffer, 5);
            let get =
                pair.sender().start_get_into(&Remote::at(to, region.key(.., Rights::READ).unwrap(), 0), into);
            assert_eq!(
                pair.sender().wait_any(std::slice::from_ref(&get), Some(Duration::from_millis(10))),
                None
            );
            producer.release();
            pair.sender().wait(get).unwrap();
            drop(producer);
            assert_filled(&buffer, 3);
        }
    });
}

fn a_collective_waits_for_its_producer(transport: Transport) {
    isolated(|| {
        let buffers = [zeroed(800), zeroed(800)];
        job(transport, 2, |job, world| {
            let (mut producer, values) = Producer::new(&buffers[world.rank()], 1);
            let sum = world.start_allreduce(job, DeviceArray::<i64>::new(values), Operation::Sum);
            // Long enough for the ranks to ask each other whether they agree.
            assert_eq!(
                job.wait_any(
                    std::slice::from_ref(&sum),
                    Some(Duration::from_millis(100 + 100 * world.rank() as u64))
                ),
                None
            );
            producer.release();
            assert_eq!(values_of(&job.wait(sum).unwrap().1), [0x0202_0202_0202_0202; 100]);
        });
    });
}
