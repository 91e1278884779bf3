//! Many operations at once, and what those leave behind that nobody waits for any more.

use std::sync::mpsc;

use lanewire::{Envelope, ErrorKind, Filter, Group, Job, Operation, Plan, Remote, Rights};

use crate::support::{KIB, MIB, Pair, Transport, assert_mentions, eventually, failure, watched};

between_workers!(
    hundreds_of_collectives_end_and_fail_together,
    a_failed_group_leaves_no_message_behind,
    sends_that_are_cancelled_in_a_queue_leave_the_others_in_order,
    a_message_that_is_given_back_takes_room_in_the_budget,
);

const CROWD: usize = 300;

/// Each number below `count` once, in no useful order.
fn scattered(count: usize) -> impl Iterator<Item = usize> {
    (0..count).map(move |at| at * 7919 % count)
}

fn two_ranks(transport: Transport) -> [(Job, Group); 2] {
    let workers = [(); 2].map(|()| transport.worker());
    let addresses = workers.each_ref().map(|worker| worker.address());
    workers.map(|worker| {
        let mut job = Job::from_addresses(worker, &addresses).unwrap();
        let world = job.world().unwrap();
        (job, world)
    })
}

#[test]
fn each_of_many_waits_and_plans_ends_at_its_own_value() {
    watched(|| {
        let mut worker = Transport::SHM.worker();
        let counters = [(); 3].map(|()| worker.context().counter().unwrap());
        let mut all: Vec<_> = (0..CROWD).map(|_| None).collect();
        for at in scattered(CROWD) {
            let (counter, value, mut plan) = (&counters[at % 3], at as u64 / 3 + 1, Plan::new());
            plan.queue().wait_counter(counter, value / 2).wait_counter(counter, value);
            all[at] = Some((worker.start_wait_counter(counter, value), worker.start_plan(plan)));
        }
        let is_cancelled = |at: usize| !at.is_multiple_of(7);
        for (wait, run) in scattered(CROWD).filter(|&at| is_cancelled(at)).flat_map(|at| &all[at]) {
            worker.cancel(wait);
            worker.cancel(run);
        }
        for (at, (wait, run)) in all.into_iter().flatten().enumerate() {
            assert_eq!([worker.test(&wait), worker.test(&run)], [is_cancelled(at); 2], "{at}");
            counters[at % 3].add(1).unwrap();
            let kinds =
                [worker.wait(wait).err().map(|it| it.error), worker.wait(run).err().map(|it| it.error)];
            let due = is_cancelled(at).then_some(ErrorKind::Cancelled);
            assert_eq!(kinds.map(|error| error.map(|error| error.kind())), [due; 2], "{at}");
        }
    });
}

#[test]
fn a_sender_that_stays_ahead_does_not_keep_anothers_handler_waiting() {
    watched(|| {
        let [mut receiver, mut steady, mut other] = [(); 3].map(|()| Transport::SHM.worker());
        let (told, heard) = mpsc::channel();
        receiver.on_message(0, move |_| told.send(()).unwrap());
        let [(from_steady, source), (from_other, _)] = [&mut steady, &mut other].map(|sender| {
            let to = sender.connect(&receiver.address()).unwrap();
            sender.wait_connected(to).unwrap();
            sender.send(to, 0, &[0u8]).unwrap();
            (to, receiver.recv(0, &mut [0u8]).unwrap().source())
        });
        other.send_active(from_other, 0, &[0u8]).unwrap();
        // A request that the service thread has ended needs no turn, so one would not do.
        for _ in 0..20 {
            let request = receiver.start_recv(Filter::tag(0).source(source), [0u8]);
            steady.send(from_steady, 0, &[0u8]).unwrap();
            receiver.wait(request).unwrap();
        }
        heard.try_recv().unwrap();
    });
}

#[test]
fn a_wait_ends_once_nothing_can_move_its_counter() {
    watched(|| {
        let mut worker = Transport::SHM.worker();
        let (own, gate) = (worker.connect(&worker.address()).unwrap(), worker.context().counter().unwrap());
        let (region, mut plan) = (worker.context().register(vec![0u8; 8]).unwrap(), Plan::new());
        plan.queue().wait_counter(&gate, 100).send(own, 1, region.part(..).unwrap());
        drop(worker.start_plan(plan));
        let [reached, missed] = [8, 9].map(|value| worker.start_wait_counter(&gate, value));

        // A get that names the counter can still move it.
        let remote = Remote::at(own, region.key(.., Rights::READ).unwrap(), 0).local_counter(&gate);
        drop(gate);
        assert!(!worker.test(&reached));
        worker.get(&remote, &mut [0u8; 8]).unwrap();
        drop(remote);
        worker.wait(reached).unwrap();
        assert_mentions(failure(worker.wait(missed), ErrorKind::Closed), &["counter was dropped"]);

        let mut region = Some(region);
        eventually(|| {
            worker.progress().unwrap();
            region.take().unwrap().into_buffer::<Vec<u8>>().map_err(|it| region = Some(it.buffer)).is_ok()
        });
        assert_eq!(worker.try_probe(1).unwrap(), None);
    });
}

fn hundreds_of_collectives_end_and_fail_together(transport: Transport) {
    let [(mut near, near_world), (mut far, far_world)] = two_ranks(transport);
    let sums: Vec<_> =
        (0..CROWD).map(|at| near_world.start_allreduce(&mut near, [at], Operation::Sum)).collect();
    for (at, sum) in sums.into_iter().enumerate() {
        let mut theirs = [1000];
        far_world.allreduce(&mut far, &mut theirs, Operation::Sum).unwrap();
        assert_eq!([near.wait(sum).unwrap().1, theirs], [[1000 + at]; 2]);
    }

    // Only the news of the failure can end these.
    let broadcasts: Vec<_> = (0..CROWD).map(|_| near_world.start_broadcast(&mut near, 1, [0u8])).collect();
    far_world.refuse("as planned");
    for broadcast in broadcasts.into_iter().rev() {
        failure(near.wait(broadcast), ErrorKind::Rejected);
    }
}

fn a_failed_group_leaves_no_message_behind(transport: Transport) {
    let [(mut near, near_world), (mut far, far_world)] = two_ranks(transport);
    // With a function, each reduction is one message.
    let sum = || lanewire::NamedFunction::new("sum", |a: u8, b: u8| a + b);
    let start = |near: &mut Job| {
        [8, 40 * KIB, MIB].map(|len| near_world.start_reduce(near, 1, vec![0u8; len], sum()))
    };
    let early = start(&mut near);
    eventually(|| {
        near.progress().and(far.progress()).is_ok() && far.stats().unwrap().unmatched_messages == 3
    });

    let in_segments = near_world.start_reduce(&mut near, 1, vec![0u8; MIB], Operation::Sum);

    // It disagrees on the length of the first, and never receives any.
    failure(far_world.reduce(&mut far, 1, &mut [0u8; 9], sum()), ErrorKind::InvalidInput);
    let late = start(&mut near);
    early.into_iter().chain([in_segments]).chain(late).for_each(|request| drop(near.wait(request)));
    failure(near_world.barrier(&mut near), ErrorKind::Rejected);

    // Behind this, nothing of the group is on its way any more.
    let peer = near.peer(1).unwrap();
    near.send(peer, 1, &[1u8]).unwrap();
    far.recv(1, &mut [0u8]).unwrap();
    for job in [&mut near, &mut far] {
        let stats = job.stats().unwrap();
        assert_eq!((stats.unmatched_messages, stats.unmatched_bytes), (0, 0));
    }
}

fn sends_that_are_cancelled_in_a_queue_leave_the_others_in_order(transport: Transport) {
    const COUNT: usize = 20_000;
    let mut pair = Pair::new(transport);
    let to = pair.to_receiver;
    // These are more than a ring holds, and none is copied.
    let sends: Vec<_> =
        (0..COUNT).map(|at| pair.sender().start_send(to, Envelope::tag(1).synchronous(), [at])).collect();
    scattered(COUNT).filter(|at| !at.is_multiple_of(5)).for_each(|at| pair.sender().cancel(&sends[at]));
    let (kept, cancelled): (Vec<_>, Vec<_>) =
        sends.into_iter().enumerate().partition(|it| it.0.is_multiple_of(5));
    for (_, send) in cancelled {
        failure(pair.sender().wait(send), ErrorKind::Cancelled);
    }
    let receives: Vec<_> = kept.iter().map(|_| pair.receiver().start_recv(1, [0usize])).collect();
    pair.until(|pair| pair.receiver().test(&receives[receives.len() - 1]));
    for ((at, send), receive) in kept.into_iter().zip(receives) {
        assert_eq!(pair.receiver().wait(receive).unwrap().1, [at]);
        pair.sender().wait(send).unwrap();
    }
    pair.expect_nothing_left();
}

fn a_message_that_is_given_back_takes_room_in_the_budget(transport: Transport) {
    let mut pair = Pair::new(transport);
    let send = pair.start_send(1, 1, 4 * MIB);
    pair.until(|pair| pair.receiver().try_probe(1).unwrap().is_some());
    drop(pair.start_recv(1, 4 * MIB));
    assert!(pair.receiver().stats().unwrap().unmatched_bytes >= 4 * MIB);
    pair.expect_next(1, 1, 4 * MIB);
    pair.expect_sent([send]);
    assert_eq!(pair.receiver().stats().unwrap().unmatched_bytes, 0);
}
