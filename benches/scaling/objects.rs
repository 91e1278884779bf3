//! Many endpoints, regions, blocks, waits, plans and groups.

use lanewire::{Address, Filter, Group, Job, Layout, Plan, Remote, Result, Rights, Worker};

use crate::{Case, Pair, scattered};

pub const CASES: &[Case] = &[
    ("idle endpoints, closed beside receives", |mut pair, count| {
        let _receives: Vec<_> = (0..count).map(|_| pair.near.start_recv(Filter::any(), [0u8])).collect();
        absent_peers(&pair.far, count)?.iter().try_for_each(|peer| pair.near.connect(peer).map(drop))?;
        pair.near.close()
    }),
    ("members of a group", |Pair { near, far, .. }, count| {
        let addresses = [vec![near.address()], absent_peers(&far, count)?].concat();
        Job::from_addresses(near, &addresses)?.world().map(drop)
    }),
    ("regions, keys and gets", |mut pair, count| {
        let register = |_| pair.far.context().register(vec![0u8; 8]);
        let regions = (0..count).map(register).collect::<Result<Vec<_>>>()?;
        let keys = regions.iter().map(|region| region.key(.., Rights::READ)).collect::<Result<Vec<_>>>()?;
        let gets: Vec<_> =
            keys.iter().map(|&key| pair.near.start_get(&Remote::at(pair.to, key, 0), [0u8; 8])).collect();
        assert_eq!(pair.finish(gets)?, count);
        scattered(count).try_for_each(|at| regions[at].revoke(keys[at]))
    }),
    ("blocks of a layout", |mut pair, count| {
        let region = pair.far.context().register(vec![0u8; 16 * count])?;
        let layout = Layout::blocks(scattered(count).map(|at| (16 * at, 8)))?;
        let remote = Remote::laid_out(pair.to, region.key(.., Rights::ALL)?, layout.clone())?.local(layout);
        let puts: Vec<_> = (0..10).map(|_| pair.near.start_put(&remote, vec![1u8; 16 * count])).collect();
        assert_eq!(pair.finish(puts)?, 10);
        Ok(())
    }),
    ("waits for a counter", |mut pair, count| {
        let counter = pair.near.context().counter()?;
        let waits: Vec<_> =
            (1..=count as u64).map(|value| pair.near.start_wait_counter(&counter, value)).collect();
        waits
            .into_iter()
            .try_for_each(|wait| counter.add(1).and_then(|()| Ok(pair.near.wait(wait).map(drop)?)))
    }),
    ("waits for a counter that are cancelled", |mut pair, count| {
        let counter = pair.near.context().counter()?;
        let waits: Vec<_> = (0..count).map(|_| pair.near.start_wait_counter(&counter, 1)).collect();
        scattered(count).for_each(|at| pair.near.cancel(&waits[at]));
        assert_eq!(pair.finish(waits)?, 0);
        Ok(())
    }),
    ("steps of a plan", |mut pair, count| {
        let (region, mut plan) = (pair.far.context().register(vec![0u8; 16])?, Plan::new());
        let (remote, part) = (Remote::at(pair.to, region.key(.., Rights::ALL)?, 0), region.part(8..)?);
        let mut queue = plan.queue();
        (0..count).for_each(|_| _ = queue.put(remote.clone(), part.clone()));
        let run = pair.near.start_plan(plan);
        assert_eq!(pair.finish([run])?, 1);
        Ok(())
    }),
    ("plans under way", |mut pair, count| {
        let counter = pair.near.context().counter()?;
        let start = |value| {
            let mut plan = Plan::new();
            plan.queue().wait_counter(&counter, value);
            pair.near.start_plan(plan)
        };
        let runs: Vec<_> = (1..=count as u64).map(start).collect();
        runs.into_iter()
            .try_for_each(|run| counter.add(1).and_then(|()| Ok(pair.near.wait(run).map(drop)?)))
    }),
    ("collectives under way", |pair, count| {
        let [(mut near, near_world), (mut far, far_world)] = ranks(pair)?;
        let barriers: Vec<_> = (0..count).map(|_| near_world.start_barrier(&mut near)).collect();
        for barrier in barriers {
            let answer = far_world.start_barrier(&mut far);
            while !(near.test(&barrier) & far.test(&answer)) {}
            near.wait(barrier).and(far.wait(answer))?;
        }
        Ok(())
    }),
    ("groups", |Pair { near, .. }, count| {
        let addresses = [near.address()];
        let mut job = Job::from_addresses(near, &addresses)?;
        let world = job.world()?;
        let groups = (0..count).map(|_| world.split(&mut job, 0, 0)).collect::<Result<Vec<_>>>()?;
        groups.iter().try_for_each(|group| group.barrier(&mut job))
    }),
];

/// Addresses like a worker's, with other ids. Nothing is ever sent to them.
fn absent_peers(model: &Worker, count: usize) -> Result<Vec<Address>> {
    let mut bytes = model.address().to_bytes();
    let with_id = |id: u64| {
        bytes[1..9].copy_from_slice(&id.to_le_bytes());
        Address::from_bytes(&bytes)
    };
    (1..=count as u64).map(with_id).collect()
}

fn ranks(Pair { near, far, .. }: Pair) -> Result<[(Job, Group); 2]> {
    let addresses = [near.address(), far.address()];
    let join = |worker| {
        Job::from_addresses(worker, &addresses).and_then(|mut job| job.world().map(|world| (job, world)))
    };
    Ok([join(near)?, join(far)?])
}
