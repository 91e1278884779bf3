//! Ranks die at random moments of a shrink, and those that are left get the same group.
//!
//! `SEEDS=17..18 cargo test -p lanewire-sim --test shrinking` repeats one seed exactly.

use std::{
    collections::BTreeMap,
    env,
    sync::{Arc, Mutex},
    time::Duration,
};

use lanewire_sim::{
    Context, Fault, Job, Network, Operation, Rng, Simulation, compute, exchange_addresses, inject,
};

/// Returns how many shrinks the survivors needed.
fn run(seed: u64) -> usize {
    let mut rng = Rng::new(!seed);
    let (hosts, transports, delay) =
        (3 + rng.below(5), rng.pick(&["tcp", "udp"]), Duration::from_micros(rng.pick(&[50, 500])));
    let network = Network {
        delay,
        jitter: delay * rng.pick(&[0, 3]),
        loss: rng.pick(&[0.0, 0.02]),
        ..Network::default()
    };
    let mut victims: Vec<_> = (0..hosts).collect();
    (0..hosts).for_each(|at| victims.swap(at, rng.below(hosts)));
    victims.truncate(2 + rng.below(hosts - 2));
    // Each victim but the first dies so long after it has begun to shrink. A round takes about one delay.
    let deaths: Vec<_> =
        victims.iter().map(|&victim| (victim, rng.within(delay * 10), rng.chance(0.2))).collect();
    let histories = Arc::new(Mutex::new(BTreeMap::new()));
    let (recorded, is_connected) = (histories.clone(), rng.chance(0.7));
    let simulation = Simulation { seed, hosts, networks: vec![network], limit: Duration::from_secs(900) };
    let outcome = simulation.run(move |host| {
        let settings = Context::builder().ignore_environment().transports(transports).spin(Duration::ZERO);
        let worker = settings.build().unwrap().worker().unwrap();
        let addresses = exchange_addresses(&worker);
        let mut job = Job::from_addresses(worker, &addresses).unwrap();
        let (mut group, mut history) = (job.world().unwrap(), Vec::new());
        if is_connected {
            // With lost packets, the first victim may die before this has ended everywhere.
            let _ = group.all_to_all(&mut job, &vec![0u8; hosts], &mut vec![0; hosts]);
        }
        if host == deaths[0].0 {
            inject(delay * 100, Fault::Kill(host));
            return compute(Duration::from_secs(100));
        }
        group.barrier(&mut job).unwrap_err();
        let death = deaths.iter().find(|death| death.0 == host);
        if let Some(&(_, after, is_silent)) = death {
            inject(after, if is_silent { Fault::Unplug(host) } else { Fault::Kill(host) });
        }
        loop {
            let Ok(next) = group.shrink(&mut job) else { return assert!(death.is_some()) };
            group = next;
            if death.is_some() {
                return compute(Duration::from_secs(100));
            }
            history.push(group.ranks_in_job().unwrap());
            let mut present = [1u64 << host];
            if group.allreduce(&mut job, &mut present, Operation::Or).is_ok() {
                assert_eq!(
                    present[0],
                    group.ranks_in_job().unwrap().iter().map(|rank| 1 << rank).sum::<u64>()
                );
                break;
            }
        }
        recorded.lock().unwrap().insert(host, history);
    });
    outcome.unwrap_or_else(|why| panic!("{why}\nSEEDS={seed}..{} repeats it", seed + 1));
    let histories = histories.lock().unwrap();
    let (survivors, first): (Vec<_>, _) =
        ((0..hosts).filter(|host| !victims.contains(host)).collect(), histories.values().next().unwrap());
    assert!(
        histories.keys().eq(&survivors) && first.last() == Some(&survivors),
        "seed {seed}: {histories:?}"
    );
    assert!(histories.values().all(|history| history == first), "seed {seed}: {histories:?}");
    first.len()
}

#[test]
fn the_survivors_agree_whenever_others_die() {
    let asked = env::var("SEEDS").ok().map(|text| {
        let (from, to) = text.split_once("..").expect("SEEDS is a range, such as 17..18");
        from.parse().unwrap()..to.parse().unwrap()
    });
    let shrinks: Vec<_> = asked.clone().unwrap_or(0..150).map(run).collect();
    // Some victims must die before the decision, and some after it.
    assert!(asked.is_some() || shrinks.contains(&1) && shrinks.contains(&2), "{shrinks:?}");
}
