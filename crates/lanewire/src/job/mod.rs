//! Jobs of ranks that were started together, their groups, and the collectives on those.

mod admit;
mod agreement;
mod arguments;
mod cell;
mod collectives;
mod combine;
mod element_type;
mod exchange;
mod executor;
mod faces;
mod failure;
mod fit;
mod grid;
mod group;
mod halo;
mod halo_barrier;
#[cfg(all(test, not(loom)))]
mod large_job_tests;
pub(crate) mod launcher;
mod ledger;
mod making;
mod operand;
mod pipeline;
mod placement;
mod roster;
mod runner;
mod script;
mod sequence;
mod shrink;
mod split;
mod staged;
mod start;
mod supervised;
mod torus;

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

pub use combine::{Combine, NamedFunction};
pub use element_type::ElementType;
use foldhash::HashMap;
pub use grid::{Grid, Side};
pub use group::Group;
pub use halo::{Halo, StagedHalo};
pub use launcher::key_value::KeyValueStore;
use launcher::{Launcher, RankInfo, key_value};
pub use making::{Made, made};
pub use operand::{DeviceArray, Elements, Input, Output};
use roster::Roster;
pub use torus::Torus;

use crate::{
    api::{Context, Worker},
    error::{Error, ErrorKind, Result, ensure},
    message::Endpoint,
    os::{
        self,
        sync::{Mutex, lock},
    },
    protocol::BufferOwner,
    redaction::impl_debug,
    wire::address::Address,
};

/// The most bytes of an address in an exchange. Its text form then fits in a PMI line.
const MAX_ADDRESS_LEN: usize = 512;

/// One rank's view of a job: its number, and a worker with a lazy endpoint to every rank.
///
/// A job dereferences to its [`Worker`]. Without a launcher it is a job of one.
///
/// ```
/// let mut job = lanewire::Job::from_env()?;
/// let (rank, size) = (job.rank(), job.size());
/// let next = job.peer((rank + 1) % size)?;
/// job.send(next, 0, &[rank])?;
///
/// let mut previous = [0usize];
/// job.recv(0, &mut previous)?;
/// assert_eq!(previous, [(rank + size - 1) % size]);
/// # Ok::<(), lanewire::Error>(())
/// ```
pub struct Job {
    // It is declared first, so that it closes before the launcher learns that this rank has finished.
    worker: Worker,
    launcher: Option<Arc<Mutex<Launcher>>>,
    roster: Arc<Roster>,
    /// The endpoints that the program has asked for, which it then gets without a lock.
    peers: HashMap<usize, Endpoint>,
    world: Option<Group>,
}

impl Job {
    /// Joins the job that a launcher started, with the settings of the environment: `lanewire run`, MPICH's
    /// `mpiexec`, Open MPI's `mpirun`, `srun --mpi=pmix` or `--mpi=pmi2`, or `torchrun`. A process joins
    /// once.
    ///
    /// It returns once every rank has called it. After `LANEWIRE_CONNECT_TIMEOUT` it fails with
    /// [`TimedOut`](ErrorKind::TimedOut), and the error names the missing ranks.
    ///
    /// Anyone who can reach `torchrun`'s port can pose as a rank, unless `LANEWIRE_SECRET` is set.
    pub fn from_env() -> Result<Self> {
        Self::with_context(&Context::new()?)
    }

    /// As [`from_env`](Self::from_env), with the caller's context.
    pub fn with_context(context: &Context) -> Result<Self> {
        match Launcher::from_env(&context.local.config)? {
            Some(launcher) => Self::with_launcher(context, launcher),
            None => Self::join(context, None, 0, 1),
        }
    }

    pub(crate) fn with_launcher(context: &Context, launcher: Launcher) -> Result<Self> {
        let RankInfo { rank, size } = launcher.rank_info;
        Self::join(context, Some(Arc::new(Mutex::new(launcher))), rank, size)
    }

    /// Joins a job through an allgather that the caller supplies, such as MPI's or `torch.distributed`'s.
    ///
    /// `allgather` is called once, with bytes that have the same length on all ranks. It must return the
    /// bytes of every rank, concatenated, and their order defines the ranks. The bytes are credentials. Any
    /// timeout is up to `allgather`.
    ///
    /// ```
    /// # let context = lanewire::Context::builder().transports("shm").build()?;
    /// let job = lanewire::Job::from_allgather(&context, |own| Ok(own.to_vec()))?;
    /// assert_eq!((job.rank(), job.size()), (0, 1));
    /// # Ok::<(), lanewire::Error>(())
    /// ```
    pub fn from_allgather(
        context: &Context,
        allgather: impl FnOnce(&[u8]) -> Result<Vec<u8>, Box<dyn std::error::Error + Send + Sync>>,
    ) -> Result<Self> {
        let mut worker = context.worker()?;
        let all = while_joining(&mut worker, 0, |own| allgather(&padded_address(own)))?.map_err(|cause| {
            let kind = cause.downcast_ref().map_or(ErrorKind::System, Error::kind);
            Error::new(kind, format!("the allgather failed: {cause}"))
        })?;
        ensure!(
            all.len().is_multiple_of(MAX_ADDRESS_LEN),
            "the allgather gave {} bytes, which is no multiple of the {MAX_ADDRESS_LEN} of each rank",
            all.len()
        );
        let read = |(rank, bytes)| {
            Address::from_bytes(bytes)
                .map_err(|error| Error::invalid(format!("the allgather's part for rank {rank} is {error}")))
        };
        let addresses = all.chunks(MAX_ADDRESS_LEN).enumerate().map(read).collect::<Result<Vec<_>>>()?;
        Self::from_addresses(worker, &addresses)
    }

    /// Joins a job through a key-value store, as [`from_env`](Self::from_env) does under `torchrun`. It returns once every rank has
    /// called it, and after the timeout it names those that have not. Keys that an earlier job has left do no harm.
    ///
    /// Whoever can only read the store learns no address. Whoever can write it can pose as a rank, unless `LANEWIRE_SECRET` is set.
    pub fn from_store(
        context: &Context,
        store: &mut dyn KeyValueStore,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> Result<Self> {
        ensure!(rank < size && u32::try_from(size).is_ok(), "there is no rank {rank} in a job of {size}");
        let (mut worker, config) = (Worker::new(context, Some(rank as u32))?, &context.local.config);
        let exchange =
            |own| key_value::exchange(store, RankInfo { rank, size }, &shortened(own), config, timeout);
        let addresses = while_joining(&mut worker, size, exchange)??;
        Self::from_addresses(worker, &addresses)
    }

    /// Makes a job of workers that have exchanged their addresses by other means. Every rank passes the same
    /// list, in which its own address is at its rank.
    pub fn from_addresses(mut worker: Worker, addresses: &[Address]) -> Result<Self> {
        let roster = Roster::of_addresses(addresses, worker.address().worker, true)?;
        let mut guard = worker.enter()?;
        guard.engine.core.reactor.set_rank(roster.rank as u32);
        // A peer that is connected already has not told its rank.
        for (rank, address) in addresses.iter().enumerate() {
            if guard.engine.knows_worker(address.worker) {
                roster.connect(&mut guard.engine, rank, address);
            }
        }
        drop(guard);
        Ok(Self::new(worker, None, roster))
    }

    fn new(worker: Worker, launcher: Option<Arc<Mutex<Launcher>>>, roster: Roster) -> Self {
        Self { worker, launcher, roster: Arc::new(roster), peers: HashMap::default(), world: None }
    }

    /// Creates another worker for this rank, as a separate job whose peers are the other ranks' new workers.
    /// Every rank must call it, in the same order.
    pub fn add_worker(&self) -> Result<Self> {
        ensure!(
            self.launcher.is_some() || self.size() == 1,
            "this job was made from addresses; make the next one from its workers' addresses too"
        );
        Self::join(self.context(), self.launcher.clone(), self.rank(), self.size())
    }

    fn join(
        context: &Context,
        launcher: Option<Arc<Mutex<Launcher>>>,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        let mut worker = Worker::new(context, Some(rank as u32))?;
        let Some(launcher) = launcher else {
            let address = worker.address();
            return Self::from_addresses(worker, &[address]);
        };
        let round = while_joining(&mut worker, size, |own| lock(&launcher).publish(&shortened(own)))??;
        let roster = Roster::of_launcher(Arc::downgrade(&launcher), round, worker.address(), rank, size);
        Ok(Self::new(worker, Some(launcher), roster))
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.roster.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.roster.size
    }

    /// The endpoint for a rank, which may be this one. It connects on first use.
    pub fn peer(&mut self, rank: usize) -> Result<Endpoint> {
        if let Some(&endpoint) = self.peers.get(&rank) {
            return Ok(endpoint);
        }
        ensure!(rank < self.size(), "there is no rank {rank} in a job of {}", self.size());
        let endpoint = self.roster.peer(&mut self.worker, rank)?;
        self.peers.insert(rank, endpoint);
        Ok(endpoint)
    }

    /// The endpoints of all ranks, in order.
    pub fn peers(&mut self) -> Result<Vec<Endpoint>> {
        (0..self.size()).map(|rank| self.peer(rank)).collect()
    }

    /// The group of all ranks. This call sends no messages, and looks up no address.
    pub fn world(&mut self) -> Result<Group> {
        if let Some(world) = &self.world {
            return Ok(world.clone());
        }
        let world = Group::world(&mut self.worker.enter()?.engine, self.roster.clone());
        Ok(self.world.insert(world).clone())
    }

    /// The rank of an endpoint, such as a message's source. `None` for a peer outside the job.
    pub fn rank_of(&mut self, endpoint: Endpoint) -> Option<usize> {
        self.roster.rank_of(&mut self.worker.enter().ok()?.engine, endpoint)
    }

    /// Closes the worker, as [`Worker::close`] does, and leaves the job.
    pub fn close(self) -> Result<()> {
        self.worker.close()
    }

    /// The worker, and what keeps this rank in the job until it is dropped.
    pub(crate) fn into_parts(self) -> (Worker, BufferOwner) {
        (self.worker, Box::new(self.launcher))
    }
}

/// Runs the exchange of the worker's address, during which `lanewire status` shows that it is joining.
fn while_joining<T>(worker: &mut Worker, size: usize, exchange: impl FnOnce(Address) -> T) -> Result<T> {
    worker.enter()?.engine.core.history.joining = Some((size as u32, os::now()));
    let outcome = exchange(worker.address());
    worker.enter()?.engine.core.history.joining = None;
    Ok(outcome)
}

/// Drops the least preferred IP addresses until the address fits, for a host that has dozens.
fn shortened(mut address: Address) -> Address {
    while address.to_bytes().len() > MAX_ADDRESS_LEN && address.ips.pop().is_some() {}
    address
}

/// The address in [`MAX_ADDRESS_LEN`] bytes.
fn padded_address(address: Address) -> Vec<u8> {
    let mut bytes = shortened(address).to_bytes();
    bytes.resize(MAX_ADDRESS_LEN, 0);
    bytes
}

impl Deref for Job {
    type Target = Worker;

    #[inline]
    fn deref(&self) -> &Worker {
        &self.worker
    }
}

impl DerefMut for Job {
    #[inline]
    fn deref_mut(&mut self) -> &mut Worker {
        &mut self.worker
    }
}

impl_debug!(Job, |self| { rank: self.rank(), size: self.size(), .. });
