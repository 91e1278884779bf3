//! Payloads that come in chunks, by a single copy or by an RDMA read: from their announcement until they are complete or abandoned.

mod device;
mod read_offer;
mod single_copy;
mod timing;

use std::{collections::VecDeque, mem};

use device::{DeviceCopies, DeviceCopy};
use foldhash::HashMap;
use timing::Timing;

use super::{
    budget::OVERDRAWN,
    core::Core,
    ops::OpId,
    peer::{MAX_TRANSFERS, Peer, cost},
};
use crate::{
    error::Error,
    link::rdma::{Purpose, Window},
    memory::{Held, ReceiveBuffer, Span},
    wire::{
        Malformed,
        device::MapAnswer,
        frame::{Kind, Location, Mode, Reason},
    },
};

pub const OUT_OF_MEMORY: Malformed = Malformed("its message could not be kept, as memory has run out here");
const DISORDER: Malformed = Malformed("its transfers are not in order");

/// How much one turn copies straight from one peer, or one piece if that is longer. The `Done` frames leave only at the
/// end of the turn, so after a longer one the sender would have run out of work.
pub const COPIED_PER_TURN: usize = 128 << 10;

/// Where a message's payload is. `Gone` if it was taken or will never arrive.
pub enum Body {
    Held(Held),
    /// The id of the source's transfer that is to bring the payload.
    Transfer(u64),
    /// The sender's device has lost it. The message keeps its place, so that its receive fails and no later one passes for it.
    Failed,
    Gone,
}

/// Where the message is that a payload belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// Among the unmatched, at this order.
    Unmatched(u64),
    Claim(usize),
    Receive(usize),
    /// In the inbox, with this sequence number.
    Inbox(usize),
    Reply(OpId),
    Put,
    Shape,
    /// The answer to a get, which may have been withdrawn.
    Fetch(Option<OpId>),
    Nobody,
}

/// The receiver's state of one transfer. Its owner chooses the buffer.
pub struct Transfer {
    pub owner: Owner,
    /// Declared before the buffer, which it may be writing.
    device_copy: Option<Box<DeviceCopy>>,
    pub buffer: ReceiveBuffer,
    len: usize,
    /// How many bytes will come.
    wanted: usize,
    /// Whether the sender has been told to send them, or needs no telling.
    is_flowing: bool,
    /// Whether it is an eager message, whose sender needs no telling.
    is_pushed: bool,
    /// Where its payload may be copied from. No chunk comes while it has that.
    offer: Option<Location>,
    /// Whether that copy has begun, and whether either side of it lies in a message buffer.
    is_copied: bool,
    is_mapped: bool,
    is_timed: bool,
    /// Whether the sender asked to cancel it while it was claimed.
    is_cancel_requested: bool,
    /// Whether an RDMA read is writing the payload into `buffer`.
    is_read_by_rdma: bool,
    /// Where its sender has offered it for an RDMA read, until that begins.
    window: Option<Box<Window>>,
    /// Its sequence number among all the messages of its sender.
    number: u64,
    /// The link's read position, and the bytes that had come, at the last check for a stalled sender.
    checked_at: Option<(u64, usize)>,
}

/// A transfer that is over, for its owner to act on.
pub struct Ended {
    pub id: u64,
    pub owner: Owner,
    pub len: usize,
    /// `None` if the payload will never come. It is empty if it went to the owner's own memory.
    pub payload: Option<Held>,
    /// Why it will never come, if a device has failed.
    pub failure: Option<Error>,
}

impl Transfer {
    fn new(owner: Owner, len: usize, mode: Mode, number: u64) -> Self {
        Self {
            owner,
            device_copy: None,
            buffer: ReceiveBuffer::in_span(Span::EMPTY),
            len,
            wanted: len,
            is_flowing: mode == Mode::Pushed,
            is_pushed: mode == Mode::Pushed,
            offer: None,
            is_copied: false,
            is_mapped: false,
            is_timed: false,
            is_cancel_requested: false,
            is_read_by_rdma: false,
            window: None,
            number,
            checked_at: None,
        }
    }

    pub fn is_flowing(&self) -> bool {
        self.is_flowing
    }

    pub fn is_cancel_requested(&self) -> bool {
        self.is_cancel_requested
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn wanted(&self) -> usize {
        self.wanted
    }

    pub fn is_complete(&self) -> bool {
        self.buffer.filled() == self.wanted
    }

    /// Goes on into a buffer of the library's. False if that cannot be had.
    pub fn allocate(&mut self) -> bool {
        self.buffer.is_allocated()
            || ReceiveBuffer::allocate(self.len).map(|it| self.buffer.move_to(it)).is_some()
    }

    /// Lets go of the buffer. The rest of the payload is only counted.
    pub fn discard(&mut self, owner: Owner) {
        self.buffer.discard();
        self.owner = owner;
    }

    /// Whether nothing has come since this was last asked, given the link's read position.
    pub fn has_stalled_at(&mut self, position: Option<u64>) -> bool {
        let position = position.map(|position| (position, self.buffer.filled()));
        mem::replace(&mut self.checked_at, position) == position
            && !self.is_read_by_rdma
            && self.device_copy.is_none()
    }

    /// Checks that a chunk is the one that is due. A pushed message gets its memory only now, as its
    /// receive may have been posted meanwhile.
    #[inline]
    fn prepare(&mut self, offset: u64, len: usize) -> Result<(), Malformed> {
        let filled = self.buffer.filled();
        if !self.is_flowing
            || self.is_read_by_rdma
            || self.device_copy.is_some()
            || self.offer.is_some()
            || offset != filled as u64
            || len > self.wanted - filled
        {
            return Err(Malformed("a chunk is out of place"));
        }
        if offset == 0
            && self.buffer.span().len() == 0
            && matches!(self.owner, Owner::Unmatched(_) | Owner::Claim(_) | Owner::Inbox(_) | Owner::Shape)
        {
            self.buffer = ReceiveBuffer::allocate(self.len).ok_or(OUT_OF_MEMORY)?;
        }
        Ok(())
    }
}

/// The unfinished transfers from one peer, by id.
#[derive(Default)]
pub struct Inbound {
    slot: usize,
    transfers: HashMap<u64, Transfer>,
    /// The last transfer that a receive stopped waiting for, or 0.
    stalled_on: u64,
    /// The link's read position when the peer was last pinged.
    pinged_at: Option<u64>,
    copies: VecDeque<single_copy::Copy>,
    /// The turns that those copies have waited since the sender last wrote one of its halves.
    waited: u8,
    timing: Timing,
    device: DeviceCopies,
    /// The offer for an RDMA read of the transfer that is about to begin.
    early_offer: Option<(u64, Box<Window>)>,
}

impl Inbound {
    pub fn new(slot: usize) -> Self {
        Self { slot, ..Self::default() }
    }

    pub fn slot(&self) -> usize {
        self.slot
    }

    /// Notes that a receive stops waiting for a transfer. True if that is new.
    pub fn note_stall(&mut self, id: u64) -> bool {
        mem::replace(&mut self.stalled_on, id) != id
    }

    /// Whether such a transfer is still unfinished. With `or_pinged`, a ping without an answer counts too.
    pub fn is_stalled(&self, peer: &Peer, or_pinged: bool) -> bool {
        self.transfers.contains_key(&self.stalled_on) || (or_pinged && self.has_ignored_ping(peer))
    }

    fn has_ignored_ping(&self, peer: &Peer) -> bool {
        self.pinged_at.is_some() && self.pinged_at == peer.link.read_position() && peer.has_incoming
    }

    /// Asks a peer with unfinished transfers for a sign of life.
    pub fn ping(&mut self, core: &mut Core) {
        let peer = &mut core.peers[self.slot];
        if peer.has_incoming && !self.has_ignored_ping(peer) {
            self.pinged_at = peer.link.read_position();
            // No transfer has the id 0, so the answer completes nothing.
            peer.send_control(&mut core.reactor, Kind::Confirm, [0, 0]);
            peer.wake_after_control(&mut core.reactor);
        }
    }

    pub fn get(&self, id: u64) -> Option<&Transfer> {
        self.transfers.get(&id)
    }

    /// The caller must leave the buffer in place. To replace it, use [`redirect`](Self::redirect).
    pub fn get_mut(&mut self, id: u64) -> Option<&mut Transfer> {
        self.transfers.get_mut(&id)
    }

    /// In the order sent.
    pub fn ids(&self) -> Vec<u64> {
        let mut ids: Vec<_> = self.transfers.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    /// Registers a transfer. `None` if it was declined, as the endpoint is closing.
    pub fn expect(
        &mut self,
        core: &mut Core,
        id: u64,
        len: usize,
        mode: Mode,
        owner: Owner,
    ) -> Result<Option<&mut Transfer>, Malformed> {
        let (peer, is_flowing) = (&mut core.peers[self.slot], mode == Mode::Pushed);
        if self.transfers.len() >= 2 * MAX_TRANSFERS
            || self.transfers.contains_key(&id)
            || (is_flowing && len == 0)
        {
            return Err(DISORDER);
        }
        if is_flowing && matches!(owner, Owner::Unmatched(_) | Owner::Inbox(_)) {
            if peer.grant.left() < cost(len) {
                return Err(OVERDRAWN);
            }
            core.budget.charge(peer, &mut core.reactor, len)?;
        } else if !is_flowing && peer.link.is_closing() {
            core.send_control(self.slot, Kind::Decline, [id, core.reason_for_closing() as u64]);
            return Ok(None);
        } else {
            peer.counters.count_received(1, len);
            core.budget.review(peer, &mut core.reactor);
        }
        if !is_flowing {
            if peer.announced_from.is_full() {
                return Err(Malformed("it announced more messages than it may"));
            }
            peer.announced_from.open();
        }
        let (number, offer) = (peer.counters.messages_received(), core.offer.take());
        peer.has_incoming = true;
        let may_read = !is_flowing || matches!(owner, Owner::Unmatched(_));
        let window =
            self.early_offer.take_if(|(of, _)| *of == id).filter(|_| may_read).map(|(_, window)| window);
        let transfer = Transfer { offer, window, ..Transfer::new(owner, len, mode, number) };
        let transfer = self.transfers.entry(id).or_insert(transfer);
        if is_flowing && transfer.offer.is_none() && matches!(owner, Owner::Unmatched(_)) {
            self.timing.begin(core, self.slot, transfer);
        }
        Ok(Some(transfer))
    }

    /// Registers a transfer whose chunks are only to be counted.
    fn expect_unwanted(&mut self, core: &mut Core, id: u64, len: usize) -> Result<(), Malformed> {
        if self.transfers.len() >= 2 * MAX_TRANSFERS {
            return Err(DISORDER);
        }
        core.peers[self.slot].has_incoming = true;
        self.transfers.insert(id, Transfer::new(Owner::Nobody, len, Mode::Pushed, 0));
        Ok(())
    }

    /// The transfer, with a buffer that may be replaced or released. The sender stops writing it. An RDMA read or a
    /// device's copy stops too, and chunks come in its place.
    #[inline]
    pub fn redirect(&mut self, core: &mut Core, id: u64) -> Option<&mut Transfer> {
        if self.has_copies() {
            self.stop_sharing(core, id);
            self.stop_device_copy(core, id, MapAnswer::Unsuited);
        }
        if mem::take(&mut self.transfers.get_mut(&id)?.is_read_by_rdma)
            && core.peers[self.slot].link.has_rdma()
        {
            core.rdma(self.slot).into_iter().for_each(|mut rdma| rdma.abandon(Purpose::ReadOffer(id)));
            self.ask_for_chunks(core, id);
        }
        self.transfers.get_mut(&id)
    }

    /// Asks for as much of an announced or offered payload as its buffer has room for. If that is nothing, the transfer ends.
    pub fn accept(&mut self, core: &mut Core, id: u64) -> Option<Ended> {
        let transfer = self
            .transfers
            .get_mut(&id)
            .filter(|it| !it.is_flowing || (it.offer.is_some() && !it.is_copied) || it.window.is_some())?;
        if !mem::replace(&mut transfer.is_flowing, true) {
            transfer.wanted = transfer.len.min(transfer.buffer.span().len());
            core.peers[self.slot].announced_from.close();
        }
        self.timing.begin(core, self.slot, transfer);
        let (is_empty, window) = (transfer.is_complete(), transfer.window.take());
        if is_empty || !(self.start_copy(core, id) || window.is_some_and(|it| self.start_read(core, id, *it)))
        {
            self.ask_for_chunks(core, id);
        }
        is_empty.then(|| self.finish(core, id))?
    }

    /// The transfer that a chunk belongs to, if that chunk is due.
    #[inline]
    pub fn prepare(&mut self, id: u64, offset: u64, len: usize) -> Result<&mut Transfer, Malformed> {
        let transfer = self.transfers.get_mut(&id).ok_or(Malformed("a chunk belongs to no transfer"))?;
        self.timing.count_chunk(len);
        transfer.prepare(offset, len).map(|()| transfer)
    }

    fn remove(&mut self, core: &mut Core, id: u64) -> Option<Transfer> {
        let transfer = self.transfers.remove(&id);
        core.peers[self.slot].has_incoming = !self.transfers.is_empty();
        transfer.as_ref().inspect(|it| self.timing.end(core, self.slot, it, !self.copies.is_empty()));
        transfer
    }

    /// Ends a transfer that is complete.
    pub fn finish(&mut self, core: &mut Core, id: u64) -> Option<Ended> {
        let Transfer { owner, len, mut buffer, .. } = self.remove(core, id)?;
        let failure = buffer.settle().err().map(|cause| Error::device(&cause));
        let payload = failure.is_none().then(|| buffer.into_payload().map_or(Held::EMPTY, Held::Heap));
        Some(Ended { id, owner, len, payload, failure })
    }

    /// Ends a transfer whose payload will never come.
    pub fn give_up(&mut self, core: &mut Core, id: u64) -> Option<Ended> {
        self.drop_offer(core, id);
        self.redirect(core, id)?;
        let Transfer { owner, len, is_flowing, .. } = self.remove(core, id)?;
        if !is_flowing {
            core.peers[self.slot].announced_from.close();
        }
        Some(Ended { id, owner, len, payload: None, failure: None })
    }

    /// Declines a transfer, unless it has been accepted, or is claimed and its sender only asks to cancel it.
    pub fn decline(&mut self, core: &mut Core, id: u64, reason: Reason) -> Option<Ended> {
        let transfer = self.transfers.get_mut(&id)?;
        transfer.is_cancel_requested =
            reason == Reason::Cancelled && matches!(transfer.owner, Owner::Claim(_));
        (!transfer.is_flowing && !transfer.is_cancel_requested).then_some(())?;
        core.send_control(self.slot, Kind::Decline, [id, reason as u64]);
        self.give_up(core, id)
    }
}
