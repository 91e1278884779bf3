//! A reliable connection: the work requests that it has outstanding, and what they hold.
#![allow(unsafe_code)]

use std::{collections::VecDeque, io, slice, sync::Arc};

use super::{
    Piece, Purpose, RdmaWork,
    receives::{ReceivePool, ReceiveWindow},
    slots::{Buffers, SLOT},
};
use crate::{
    os::verbs::{Access, Completion, Failure, QueuePair, Queues, Request},
    wire::verbs::FLUSH_LEN,
};

pub const SEND_SLOTS: usize = 256;

/// What the connections of one adapter share.
pub struct SharedResources {
    pub(super) receives: ReceivePool,
    pub(super) buffers: Buffers,
    pub(super) free: Vec<u16>,
    /// A page of zeros. A peer reads it after its RDMA writes, to learn that they have reached memory. It is also the
    /// payload of probes.
    pub(super) zeros: Buffers,
    /// How many more work requests the completion queue has room for. Unsignalled ones count too, as each
    /// gives a completion if it fails.
    pub(super) room: usize,
    pub(super) capacity: usize,
    pub(super) chain: Vec<Request>,
}

impl SharedResources {
    pub(super) fn new(queues: &Arc<Queues>) -> io::Result<Self> {
        let capacity = queues.capacity - queues.receives;
        Ok(Self {
            receives: ReceivePool::new(queues.clone())?,
            buffers: Buffers::new(&queues.device, (SEND_SLOTS + 1) * SLOT, Access::TARGET)?,
            free: (0..SEND_SLOTS as u16).collect(),
            zeros: Buffers::new(&queues.device, FLUSH_LEN, Access::FLUSH)?,
            room: capacity,
            capacity,
            chain: Vec::new(),
        })
    }

    /// The destination for reads of the peers' zeros: one extra slot after the send slots.
    pub(super) fn sink(&self) -> (u64, u32) {
        self.buffers.place(SEND_SLOTS as u16)
    }

    #[inline]
    pub(super) fn is_running_low(&self) -> bool {
        2 * self.room < self.capacity || 2 * self.free.len() < SEND_SLOTS
    }
}

pub struct Connection {
    pub(super) pair: QueuePair,
    pub(super) adapter: usize,
    /// The peer's slot and the number of the lane's queue pair, until it is stopped.
    pub(super) owner: Option<(usize, u8)>,
    pub(super) max_message: usize,
    pub(super) zeros: (u64, u32),
    pub(super) work: RdmaWork,
    /// How many more sends the peer has buffers for, and how many this side keeps for the peer.
    pub(super) credit: usize,
    pub(super) window: ReceiveWindow,
    /// The bytes of the pieces that are outstanding.
    pub(super) load: usize,
    pub(super) pending: VecDeque<Pending>,
    pub(super) next_id: u64,
    /// How many work requests have followed the last signalled one.
    pub(super) unsignalled: usize,
    pub(super) slots_held: usize,
    /// The id after the last write that no flush read followed at once, and after the last flush read.
    pub(super) written_until: u64,
    pub(super) flushed_until: u64,
}

/// A work request that has not completed, with what it holds.
pub(super) struct Pending {
    pub slot: Option<u16>,
    pub piece: Option<(Purpose, Piece)>,
}

/// Why a work request failed, and the transfer that it belonged to, if any.
pub type Fault = (Failure, Option<Purpose>);

impl Connection {
    pub(super) fn new(pair: QueuePair, window: ReceiveWindow, adapter: usize, owner: (usize, u8)) -> Self {
        Self {
            pair,
            adapter,
            owner: Some(owner),
            max_message: 0,
            zeros: (0, 0),
            work: RdmaWork { queue_pairs: 1, ..RdmaWork::default() },
            credit: 0,
            window,
            load: 0,
            pending: VecDeque::new(),
            next_id: 0,
            unsignalled: 0,
            slots_held: 0,
            written_until: 0,
            flushed_until: 0,
        }
    }

    /// How many work requests have completed.
    pub(super) fn completed(&self) -> u64 {
        self.next_id - self.pending.len() as u64
    }

    /// Detaches the connection from its peer, and returns its outstanding pieces.
    pub(super) fn disown(&mut self) -> Vec<(Purpose, Piece)> {
        self.owner = None;
        self.pending.iter_mut().filter_map(|pending| pending.piece.take()).collect()
    }

    /// Destroys the queue pair, and only then gives back the buffers that it may have been using.
    pub(super) fn destroy(self, shared: &mut SharedResources) {
        let (Self { pending, window, .. }, number) = (&self, self.pair.number());
        let (window, slots) = (*window, pending.iter().filter_map(|it| it.slot).collect::<Vec<_>>());
        shared.room += pending.len();
        drop(self);
        shared.free.extend(slots);
        shared.receives.close(window, number);
    }

    /// Processes a completion from the send queue. It also completes all earlier, unsignalled work requests.
    #[inline]
    pub(super) fn complete(
        &mut self,
        shared: &mut SharedResources,
        completion: &Completion,
        mut on_piece: impl FnMut((usize, u8), Purpose, &Piece, Option<&[u8]>),
    ) -> Option<Fault> {
        let count = (completion.id() + 1).saturating_sub(self.completed()) as usize;
        if let (Some(failure), Some(_)) = (completion.failure(), self.owner) {
            let failed = count.checked_sub(1).and_then(|at| self.pending.get(at)?.piece.as_ref());
            return Some((failure, failed.map(|(purpose, _)| *purpose)));
        }
        for Pending { slot, piece } in self.pending.drain(..count.min(self.pending.len())) {
            if let (Some((purpose, piece)), Some(owner)) = (piece, self.owner) {
                // SAFETY: the adapter has finished with the slot, which is not yet free for others.
                let staged =
                    slot.map(|slot| unsafe { slice::from_raw_parts(shared.buffers.start(slot), piece.len) });
                self.load -= piece.len;
                on_piece(owner, purpose, &piece, staged);
            }
            shared.room += 1;
            shared.free.extend(slot);
            self.slots_held -= usize::from(slot.is_some());
        }
        self.work.completions += 1;
        None
    }
}
