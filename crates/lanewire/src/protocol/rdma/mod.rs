//! Transfers by RDMA, on links that offer it. `accesses` turns puts and gets into RDMA operations, and `rendezvous`
//! long messages. Each goes back to frames where that fails.

mod accesses;
mod rendezvous;

pub use accesses::{Direct, RdmaOutcome};

use super::Engine;
use crate::link::rdma::{Purpose, Rdma};

impl Engine {
    fn rdma(&mut self, slot: usize) -> Option<Rdma<'_>> {
        self.peers[slot].link.rdma(&mut self.reactor)
    }

    /// Ends the transfers whose RDMA operations have ended, or lets them go on as frames.
    pub(super) fn complete_rdma(&mut self, slot: usize) {
        while let Some((purpose, has_landed)) = self.rdma(slot).and_then(|mut rdma| rdma.take_ended()) {
            self.reactor.activity += 1;
            self.reactor.schedule_write(slot);
            match purpose {
                Purpose::Access(id) => self.on_access_rdma_done(slot, id, has_landed),
                Purpose::ReadOffer(id) => self.on_rendezvous_read(slot, id, has_landed),
            }
        }
    }

    fn abandon_rdma(&mut self, slot: usize, purpose: Purpose) {
        self.rdma(slot).into_iter().for_each(|mut rdma| rdma.abandon(purpose));
    }
}
