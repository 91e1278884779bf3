//! From libfabric's addresses to the worker's endpoints and back.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
};

use lanewire::{Endpoint, Worker};

use crate::{
    abi::*,
    address_vector::AddressVector,
    boundary::{Outcome, into_code, require},
};

/// An endpoint's cache of the address vector entries that it has used, so that a send takes no lock.
#[derive(Default)]
pub struct Peers {
    vector: Option<Arc<AddressVector>>,
    by_address: Vec<Option<Endpoint>>,
    /// The vector's serial number for each entry of `by_address`.
    serials: Vec<Option<u64>>,
    by_endpoint: HashMap<Endpoint, u64>,
    /// The vector's count of removals when the cache was last pruned.
    removals: u64,
    /// The vector's count of insertions when all its entries were last cached.
    insertions: u64,
}

impl Peers {
    pub fn bind(&mut self, vector: &Arc<AddressVector>) -> Outcome {
        require(self.vector.is_none(), FI_EINVAL)?;
        self.vector = Some(vector.clone());
        Ok(())
    }

    pub fn is_bound(&self) -> bool {
        self.vector.is_some()
    }

    #[inline(always)]
    fn is_current(&self) -> bool {
        self.vector.as_ref().is_some_and(|vector| vector.removals.load(Ordering::Relaxed) == self.removals)
    }

    #[inline(always)]
    pub fn get(&mut self, address: u64, worker: &mut Worker) -> Outcome<Endpoint> {
        match self.by_address.get(address as usize) {
            Some(&Some(peer)) if self.is_current() => Ok(peer),
            _ => self.connect(address, worker),
        }
    }

    /// Drops the cached entries that have been removed from the vector, and returns the vector. The other
    /// entries stay, because connecting again would replace an endpoint that has failed.
    fn refresh(&mut self) -> Outcome<Arc<AddressVector>> {
        let vector = self.vector.clone().ok_or(FI_ENOAV)?;
        let removals = vector.removals.load(Ordering::Relaxed);
        if removals != self.removals {
            (self.removals, self.insertions) = (removals, 0);
            self.by_endpoint.clear();
            for (address, (entry, &serial)) in (0..).zip(self.by_address.iter_mut().zip(&self.serials)) {
                *entry = entry.filter(|_| vector.serial(address) == serial);
                entry.map(|peer| self.by_endpoint.entry(peer).or_insert(address));
            }
        }
        Ok(vector)
    }

    #[cold]
    #[inline(never)]
    fn connect(&mut self, address: u64, worker: &mut Worker) -> Outcome<Endpoint> {
        let vector = self.refresh()?;
        if let Some(&Some(peer)) = self.by_address.get(address as usize) {
            return Ok(peer);
        }
        let serial = vector.serial(address);
        let peer = worker.connect(&vector.get(address)?).map_err(into_code)?;
        if self.by_address.len() <= address as usize {
            self.by_address.resize(address as usize + 1, None);
            self.serials.resize(address as usize + 1, None);
        }
        (self.by_address[address as usize], self.serials[address as usize]) = (Some(peer), serial);
        self.by_endpoint.entry(peer).or_insert(address);
        Ok(peer)
    }

    pub fn address_of(&mut self, peer: Endpoint, worker: &mut Worker) -> Option<u64> {
        if let Some(&address) = self.by_endpoint.get(&peer).filter(|_| self.is_current()) {
            return Some(address);
        }
        // This side has not addressed the sender yet, so cache every entry. That opens no connections.
        let (insertions, end) = self.refresh().ok()?.extent();
        if std::mem::replace(&mut self.insertions, insertions) != insertions {
            (0..end).for_each(|address| _ = self.get(address, worker));
        }
        // After a failure the address yields a new endpoint, so fall back on the worker's id.
        self.by_endpoint
            .get(&peer)
            .copied()
            .or_else(|| self.vector.as_ref()?.index_of(worker.worker_id_of(peer)?))
    }
}
