//! What a test sees of the simulator.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::{
    Address, Context, Job, Worker, error,
    job::launcher::{Backend, Launcher, RankInfo},
    world::{self, Fault, Network, World},
};

/// A set of hosts with one process each. Every network joins all of them.
pub struct Simulation {
    /// Decides every random choice, the workers' own too.
    pub seed: u64,
    /// Each host has the device `netN` on network `N`.
    pub networks: Vec<Network>,
    /// How many hosts there are.
    pub hosts: usize,
    /// The run counts as hung once this much virtual time has passed.
    pub limit: Duration,
}

/// What a run did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// A hash of all that was sent, and of when.
    pub digest: u64,
    /// UDP packets sent.
    pub packets: u64,
    /// Writes to TCP connections.
    pub writes: u64,
    /// TCP connections made.
    pub connections: u64,
}

impl Simulation {
    /// Runs `program(host)` on every host, until all have returned. A panic or a hang is the error.
    pub fn run(self, program: impl Fn(usize) + Send + Sync + 'static) -> Result<Report, String> {
        let (hosts, program) = (self.hosts, Arc::new(program));
        let world = Arc::new(Mutex::new(World::new(self)));
        for host in 0..hosts {
            let program = program.clone();
            world::spawn(&world, host, Box::new(move || program(host)));
        }
        world::run(&world)
    }
}

/// Lets virtual time pass without calling the library, as a program does while it computes.
pub fn compute(time: Duration) {
    world::sleep(&[], Some(time));
}

/// The virtual time since the run began.
pub fn elapsed() -> Duration {
    world::with(|world, _| world.now)
}

/// Injects a fault after this delay.
pub fn inject(after: Duration, fault: Fault) {
    world::with(|world, _| world.schedule(after, world::Event::Fault(fault)));
}

/// Waits for every host's worker, as a launcher would, and gives their addresses in the order of the hosts.
pub fn exchange_addresses(worker: &Worker) -> Vec<Address> {
    (0..publish(&worker.address())).map(address_of).collect()
}

/// Joins a job of all hosts through a launcher that, like PMI and PMIx, keeps the addresses and gives each on request.
pub fn join(context: &Context) -> error::Result<Job> {
    let rank_info = world::with(|world, host| RankInfo { rank: host, size: world.hosts.len() });
    Job::with_launcher(context, Launcher::new(Box::new(SimulatedLauncher), rank_info))
}

struct SimulatedLauncher;

impl Backend for SimulatedLauncher {
    fn publish(&mut self, round: usize, address: &Address) -> error::Result<()> {
        assert_eq!(round, 0, "a simulated host publishes one worker");
        publish(address);
        Ok(())
    }

    fn look_up(&mut self, _: usize, rank: usize) -> error::Result<Address> {
        Ok(address_of(rank))
    }
}

/// Waits until every host has published its address, and gives the number of hosts.
fn publish(address: &Address) -> usize {
    let count = world::with(|world, host| {
        world.addresses.insert(host, address.clone());
        world.hosts.len()
    });
    while world::with(|world, _| world.addresses.len()) < count {
        compute(Duration::from_millis(10));
    }
    count
}

fn address_of(host: usize) -> Address {
    world::lock(|world, _| world.addresses[&host].clone())
}
