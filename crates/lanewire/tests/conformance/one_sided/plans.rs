//! Plans: restarts, waits, queues and failures.

use std::{mem, time::Duration};

use lanewire::{ErrorKind, Key, Layout, Level, Operation, Plan, Remote, Rights, Until};

use super::fixture::{KINDS, assert_untouched, contents, with_region};
use crate::{
    buffers::ALLOCATIONS,
    support::{KIB, MIB, Side, Transport, assert_pattern, eventually, failure, pattern, ranks},
};

on_every_transport!(
    every_kind_of_step_restarts_without_allocating,
    a_wait_holds_back_only_its_queue,
    a_plan_goes_on_while_its_owner_computes,
    a_failed_step_withdraws_the_others,
    a_cancelled_plan_can_start_again,
    a_plan_that_counts_its_runs_refuses_to_follow_a_failed_one,
);
between_workers!(a_worker_closes_with_plans_under_way, neighbours_keep_in_step_by_counters);

fn every_kind_of_step_restarts_without_allocating(transport: Transport) {
    const LONG: usize = 300 * KIB;
    with_region(transport, 64 + LONG, |target| {
        let (local, landed, peer) = (target.local_region(128 + 2 * LONG), target.counter(), target.peer);
        let (other, other_key) = target.another_region(target.kind, 8);
        let inbox = target.kind.region(target.pair.receiver().context(), 8);
        let word = |index: usize| local.part(8 * index..8 * index + 8).unwrap();
        let spaced = Remote::laid_out(peer, target.key, Layout::strided(32, 4, &[(2, 8)]).unwrap()).unwrap();
        let pages = Remote::pages(peer, [(other_key, 0, 4), (target.key, 48, 4)]).unwrap();
        let (mut plan, mut counterpart) = (Plan::new(), Plan::new());
        plan.queue()
            .put(target.at(64).counter(landed.key()), local.part(128..128 + LONG).unwrap())
            .get(target.at(64), local.part(128 + LONG..).unwrap());
        plan.queue()
            .accumulate::<u64>(target.at(0), Operation::Sum, word(0))
            .fetch::<u64>(target.at(0), Operation::Sum, word(0), word(1))
            .compare_swap::<u64>(target.at(8), local.part(16..32).unwrap(), word(4))
            .put(spaced.level(Level::Local), word(3))
            .put(pages, word(3))
            .send(peer, 7, word(3));
        counterpart.queue().wait_counter_each(&landed, LONG as u64).recv(7, inbox.part(..).unwrap());

        let (mut plans, mut allocations) = (Some((plan, counterpart)), Vec::new());
        for run in 0..60u64 {
            local.write(0, &[1, 0, run, run + 1]).unwrap();
            local.write(128, &pattern(run, LONG)).unwrap();
            let (before, (plan, counterpart)) = (ALLOCATIONS.get(), plans.take().unwrap());
            let (far, near) =
                (target.pair.receiver().start_plan(counterpart), target.worker().start_plan(plan));
            let (status, plan) = target.pair.finish(Side::Sender, near).unwrap();
            plans = Some((plan, target.pair.finish(Side::Receiver, far).unwrap().1));
            allocations.extend([ALLOCATIONS.get() - before]);

            assert_eq!(status.len(), 2 * LONG + 6 * 8);
            assert_pattern(&contents::<u8>(&local)[128 + LONG..], run, LONG);
            assert_eq!(contents::<u64>(&local)[1..5], [2 * run + 1, run, run + 1, run]);
            assert_eq!(contents::<u64>(&target.region)[..5], [2 * run + 2, run + 1, 0, 0, run + 1]);
            assert_eq!([contents::<u64>(&inbox), contents(&other)], [[run + 1]; 2]);
        }
        // A queue may still grow to a depth that no earlier run needed.
        let runs_that_allocated = allocations[20..].iter().filter(|&&count| count != 0).count();
        assert!(runs_that_allocated < 10, "allocations in each run: {allocations:?}");
    });
}

fn a_wait_holds_back_only_its_queue(transport: Transport) {
    with_region(transport, 16, |target| {
        let (local, gate) = (target.local_region(8), target.worker().context().counter().unwrap());
        local.write(0, &[7u64]).unwrap();
        let mut plan = Plan::new();
        plan.queue().wait_counter(&gate, 2).put(target.at(0), local.part(..).unwrap());
        plan.queue().put(target.at(8), local.part(..).unwrap());
        let run = target.worker().start_plan(plan);
        gate.add(1).unwrap();
        target.pair.until(|_| contents::<u64>(&target.region)[1] == 7);
        target.pair.settle();
        assert!(!target.worker().test(&run));
        assert_eq!(contents::<u64>(&target.region), [0, 7]);
        gate.add(1).unwrap();
        target.pair.finish(Side::Sender, run).unwrap();
        assert_eq!(contents::<u64>(&target.region), [7, 7]);
    });
}

fn a_plan_goes_on_while_its_owner_computes(transport: Transport) {
    const LEN: usize = 3 * MIB;
    with_region(transport, LEN, |target| {
        let [gate, back] = [(); 2].map(|()| target.worker().context().counter().unwrap());
        let [from, to] = [(); 2].map(|()| target.local_region(LEN));
        from.write(0, &pattern(1, LEN)).unwrap();
        let mut plan = Plan::new();
        plan.queue()
            .wait_counter(&gate, 1)
            .put(target.at(0), from.part(..).unwrap())
            .get(target.at(0).local_counter(&back), to.part(..).unwrap());
        drop((target.worker().start_plan(plan), from));
        std::thread::sleep(Duration::from_millis(10));
        gate.add(1).unwrap();
        eventually(|| back.value().unwrap() == LEN as u64);
        assert_pattern(&contents::<u8>(&to), 1, LEN);
    });
}

fn a_failed_step_withdraws_the_others(transport: Transport) {
    with_region(transport, 8, |target| {
        let (local, never) = (target.local_region(8), target.worker().context().counter().unwrap());
        local.write(0, &[7u64]).unwrap();
        let (part, mut plan) = (local.part(..).unwrap(), Plan::new());
        plan.queue().recv(1, part.clone());
        plan.queue().wait_counter(&never, 1).put(target.at(0), part.clone());
        plan.queue().put(Remote::at(target.peer, Key::default(), 0), part.clone()).put(target.at(0), part);
        for _ in 0..2 {
            failure(target.worker().run_plan(&mut plan), ErrorKind::Denied);
            assert_eq!(target.worker().stats().unwrap().posted_receives, 0);
        }
        never.add(1).unwrap();
        target.flush().unwrap();
        assert_untouched(&target.region);

        let mut late = Plan::new();
        late.queue().wait_counter(&never, Until::value(2).timeout(Duration::from_millis(2)));
        failure(target.worker().run_plan(&mut late), ErrorKind::TimedOut);
        target.worker().run_plan(&mut Plan::new()).unwrap();
    });
}

fn a_cancelled_plan_can_start_again(transport: Transport) {
    with_region(transport, 8, |target| {
        let (local, gate) = (target.local_region(8), target.worker().context().counter().unwrap());
        local.write(0, &[7u64]).unwrap();
        let mut plan = Plan::new();
        plan.queue().wait_counter(&gate, 1).put(target.at(0), local.part(..).unwrap());
        let run = target.worker().start_plan(plan);
        target.worker().cancel(&run);
        gate.add(1).unwrap();
        let mut failed = target.worker().wait(run).unwrap_err();
        assert_eq!(failed.error.kind(), ErrorKind::Cancelled);
        assert_untouched(&target.region);
        target.worker().run_plan(&mut failed.buffer).unwrap();
        assert_eq!(contents::<u64>(&target.region), [7]);
    });
}

fn a_worker_closes_with_plans_under_way(transport: Transport) {
    let mut worker = transport.worker();
    let (region, gate) =
        (worker.context().register(vec![0u8; 8]).unwrap(), worker.context().counter().unwrap());
    let [dropped, kept, leaked] = [Some(&region), Some(&region), None].map(|region| {
        let mut plan = Plan::new();
        plan.queue().wait_counter(&gate, 1);
        region.inspect(|region| _ = plan.queue().recv(1, region.part(..).unwrap()));
        worker.start_plan(plan)
    });
    drop(dropped);
    mem::forget(leaked);
    worker.close().unwrap();
    drop(kept);
    gate.add(1).unwrap();
    let mut region = Some(region);
    eventually(|| {
        region.take().unwrap().into_buffer::<Vec<u8>>().map_err(|failed| region = Some(failed.buffer)).is_ok()
    });
}

fn neighbours_keep_in_step_by_counters(transport: Transport) {
    for kind in KINDS {
        ranks(transport, 3, |rank| {
            let (next, previous, worker) = (rank.next(), (rank.index + 2) % 3, &mut rank.worker);
            let (region, landed) = (kind.region(worker.context(), 16), worker.context().counter().unwrap());
            let mut keys = [region.key(.., Rights::ALL).unwrap(), landed.key()];
            worker.send(rank.peers[previous], 0, &keys).unwrap();
            worker.recv(0, &mut keys).unwrap();
            region.write(0, &[rank.index as u64 + 1]).unwrap();
            let (remote, mut plan) =
                (Remote::at(next, keys[0], 8).counter(keys[1]).level(Level::Local), Plan::new());
            plan.queue().accumulate::<u64>(remote, Operation::Sum, region.part(..8).unwrap());
            plan.queue().wait_counter_each(&landed, Until::value(8).source(rank.peers[previous]));
            for run in 1..=300 {
                worker.run_plan(&mut plan).unwrap();
                assert!(contents::<u64>(&region)[1] >= run * (previous as u64 + 1));
            }
            assert_eq!(contents::<u64>(&region)[1], 300 * (previous as u64 + 1));
            rank.meet();
        });
    }
}

fn a_plan_that_counts_its_runs_refuses_to_follow_a_failed_one(transport: Transport) {
    let (mut worker, mut plan) = (transport.worker(), Plan::new());
    let landed = worker.context().counter().unwrap();
    plan.queue().wait_counter_each(&landed, Until::value(8).timeout(Duration::from_millis(1)));
    failure(worker.run_plan(&mut plan), ErrorKind::TimedOut);
    failure(worker.run_plan(&mut plan), ErrorKind::InvalidInput);
}
