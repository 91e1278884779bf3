//! The workers that groups are made of, and their endpoints. An address is looked up, and an endpoint made, only when it is needed.

use std::sync::Weak;

use foldhash::HashMap;

use super::launcher::Launcher;
use crate::{
    api::Worker,
    error::{Error, ErrorKind, Result, ensure},
    message::Endpoint,
    os::sync::{Mutex, lock},
    protocol::Engine,
    wire::address::Address,
};

/// The ranks of a job, or those of a group that has admitted other processes.
pub struct Roster {
    pub rank: usize,
    pub size: usize,
    /// Whether its ranks are a job's, by which errors then name the peers.
    pub is_job: bool,
    source: Source,
    endpoints: Mutex<HashMap<usize, Endpoint>>,
}

enum Source {
    /// With the round in which these workers published their addresses. A group must not keep the process in its job.
    Launcher(Weak<Mutex<Launcher>>, usize, Address),
    List(List),
}

/// Addresses in little memory.
struct List {
    bytes: Vec<u8>,
    starts: Vec<usize>,
    /// Each worker's id with its rank, sorted.
    by_worker: Vec<(u64, u32)>,
}

impl List {
    fn rank_of(&self, worker: u64) -> Option<usize> {
        let at = self.by_worker.binary_search_by_key(&worker, |entry| entry.0).ok()?;
        Some(self.by_worker[at].1 as usize)
    }
}

impl Roster {
    pub fn of_launcher(
        launcher: Weak<Mutex<Launcher>>,
        round: usize,
        own: Address,
        rank: usize,
        size: usize,
    ) -> Self {
        Self {
            rank,
            size,
            is_job: true,
            source: Source::Launcher(launcher, round, own),
            endpoints: Mutex::default(),
        }
    }

    pub fn of_addresses(addresses: &[Address], own_worker: u64, is_job: bool) -> Result<Self> {
        let by_worker = addresses.iter().map(Address::worker_id).zip(0..).collect();
        let mut list = List { bytes: Vec::new(), starts: vec![0], by_worker };
        for address in addresses {
            list.bytes.extend(address.to_bytes());
            list.starts.push(list.bytes.len());
        }
        list.bytes.shrink_to_fit();
        list.starts.shrink_to_fit();
        list.by_worker.sort_unstable();
        let rank = list
            .rank_of(own_worker)
            .ok_or_else(|| Error::invalid("the list lacks this worker's own address"))?;
        ensure!(list.by_worker.is_sorted_by(|a, b| a.0 != b.0), "the list holds one worker's address twice");
        Ok(Self {
            rank,
            size: addresses.len(),
            is_job,
            source: Source::List(list),
            endpoints: Mutex::default(),
        })
    }

    /// It may wait for the launcher.
    fn address(&self, rank: usize) -> Result<Address> {
        match &self.source {
            Source::List(list) => Address::from_bytes(&list.bytes[list.starts[rank]..list.starts[rank + 1]]),
            Source::Launcher(.., own) if rank == self.rank => Ok(own.clone()),
            Source::Launcher(launcher, round, _) => {
                let launcher =
                    launcher.upgrade().ok_or_else(|| Error::new(ErrorKind::Closed, "the job was closed"))?;
                lock(&launcher).look_up(*round, rank)
            }
        }
    }

    fn known_endpoint(&self, rank: usize) -> Option<Endpoint> {
        lock(&self.endpoints).get(&rank).copied()
    }

    pub fn connect(&self, engine: &mut Engine, rank: usize, address: &Address) -> Endpoint {
        let connect = || engine.connect(address, self.is_job.then_some(rank as u32));
        *lock(&self.endpoints).entry(rank).or_insert_with(connect)
    }

    pub fn endpoint(&self, engine: &mut Engine, rank: usize) -> Result<Endpoint> {
        self.known_endpoint(rank).map_or_else(|| Ok(self.connect(engine, rank, &self.address(rank)?)), Ok)
    }

    /// As [`endpoint`](Self::endpoint), but the service thread goes on during the look-up.
    pub fn peer(&self, worker: &mut Worker, rank: usize) -> Result<Endpoint> {
        if let Some(endpoint) = self.known_endpoint(rank) {
            return Ok(endpoint);
        }
        let address = self.address(rank)?;
        Ok(self.connect(&mut worker.enter()?.engine, rank, &address))
    }

    /// `None` for a peer that is not in the roster.
    pub fn rank_of(&self, engine: &mut Engine, endpoint: Endpoint) -> Option<usize> {
        let rank = match &self.source {
            Source::List(list) => list.rank_of(engine.core.worker_id_of(endpoint)?)?,
            Source::Launcher(..) => engine.core.rank_of(endpoint)? as usize,
        };
        // The peer may have that rank in another job, or be a member's second connection through a listener.
        (rank < self.size && self.endpoint(engine, rank).ok()? == endpoint).then_some(rank)
    }
}
