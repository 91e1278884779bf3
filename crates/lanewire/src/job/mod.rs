//! Jobs of ranks that were started together, their groups, and the collectives on those.

mod agreement;
mod cell;
mod collectives;
mod combine;
mod element_type;
mod exchange;
mod faces;
mod failure;
mod fit;
mod grid;
mod group;
mod halo;
mod halo_barrier;
mod launcher;
mod ledger;
mod making;
mod runner;
mod script;
mod split;
mod start;
mod supervised;
mod torus;

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
};

pub use combine::{Combine, NamedFunction};
pub use element_type::ElementType;
use foldhash::HashMap;
pub use grid::{Grid, Side};
pub use group::Group;
pub use halo::{Halo, StagedHalo};
use launcher::Launcher;
pub use making::{Made, made};
pub use torus::Torus;

use crate::{
    api::{Context, Worker},
    error::{Error, ErrorKind, Result, ensure},
    message::Endpoint,
    os::sync::{Mutex, lock},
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
    rank: usize,
    size: usize,
    /// Which of the rank's workers this is.
    number: usize,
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
            Some(launcher) => {
                let launcher::RankInfo { rank, size } = launcher.rank_info;
                Self::join(context, Some(Arc::new(Mutex::new(launcher))), rank, size)
            }
            None => Self::join(context, None, 0, 1),
        }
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
        let worker = context.worker()?;
        let mut own = shortened(worker.address()).to_bytes();
        own.resize(MAX_ADDRESS_LEN, 0);
        let all = allgather(&own).map_err(|cause| {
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

    /// Makes a job of workers that have exchanged their addresses by other means. Every rank passes the same
    /// list, in which its own address is at its rank.
    pub fn from_addresses(mut worker: Worker, addresses: &[Address]) -> Result<Self> {
        let own = worker.address().worker;
        let rank = addresses.iter().position(|address| address.worker == own);
        let rank = rank.ok_or_else(|| Error::invalid("the list lacks this worker's own address"))?;
        let connect = |(rank, address)| Ok((rank, worker.connect_rank(address, Some(rank as u32))?));
        let peers: HashMap<_, _> = addresses.iter().enumerate().map(connect).collect::<Result<_>>()?;
        let distinct: foldhash::HashSet<_> = peers.values().collect();
        ensure!(distinct.len() == peers.len(), "the list holds one worker's address twice");
        Ok(Self { worker, launcher: None, rank, size: addresses.len(), number: 0, peers, world: None })
    }

    /// Creates another worker for this rank, as a separate job whose peers are the other ranks' new workers.
    /// Every rank must call it, in the same order.
    pub fn add_worker(&self) -> Result<Self> {
        ensure!(
            self.launcher.is_some() || self.size == 1,
            "this job was made from addresses; make the next one from its workers' addresses too"
        );
        Self::join(self.context(), self.launcher.clone(), self.rank, self.size)
    }

    fn join(
        context: &Context,
        launcher: Option<Arc<Mutex<Launcher>>>,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        let worker = Worker::new(context, Some(rank as u32))?;
        let publish = |launcher: &Arc<Mutex<Launcher>>| lock(launcher).publish(&shortened(worker.address()));
        let number = launcher.as_ref().map_or(Ok(0), publish)?;
        Ok(Self { worker, launcher, rank, size, number, peers: HashMap::default(), world: None })
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The endpoint for a rank, which may be this one. It connects on first use.
    pub fn peer(&mut self, rank: usize) -> Result<Endpoint> {
        if let Some(&endpoint) = self.peers.get(&rank) {
            return Ok(endpoint);
        }
        ensure!(rank < self.size, "there is no rank {rank} in a job of {}", self.size);
        let address = match &self.launcher {
            Some(launcher) if rank != self.rank => lock(launcher).look_up(self.number, rank)?,
            _ => self.worker.address(),
        };
        let endpoint = self.worker.connect_rank(&address, Some(rank as u32))?;
        self.peers.insert(rank, endpoint);
        Ok(endpoint)
    }

    /// The endpoints of all ranks, in order.
    pub fn peers(&mut self) -> Result<Vec<Endpoint>> {
        (0..self.size).map(|rank| self.peer(rank)).collect()
    }

    /// The group of all ranks. This call sends no messages.
    pub fn world(&mut self) -> Result<Group> {
        if let Some(world) = &self.world {
            return Ok(world.clone());
        }
        let endpoints = self.peers()?.into();
        let world = Group::world(&mut self.worker.enter()?.engine, endpoints, self.rank);
        Ok(self.world.insert(world).clone())
    }

    /// The rank of an endpoint, such as a message's source. `None` for a peer outside the job.
    pub fn rank_of(&mut self, endpoint: Endpoint) -> Option<usize> {
        let rank = self.worker.rank_at(endpoint)? as usize;
        // The peer may have that rank in another job.
        (self.peer(rank).ok()? == endpoint).then_some(rank)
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

/// Drops the least preferred IP addresses until the address fits, for a host that has dozens.
fn shortened(mut address: Address) -> Address {
    while address.to_bytes().len() > MAX_ADDRESS_LEN && address.ips.pop().is_some() {}
    address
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

impl_debug!(Job, |self| { rank, size, .. });
