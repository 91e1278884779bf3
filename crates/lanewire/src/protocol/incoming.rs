//! Payloads that come in chunks: from their announcement until they are complete or abandoned.

use super::{Engine, OpId, matching::Body, outgoing::MAX_TRANSFERS, receive::OUT_OF_MEMORY};
use crate::{
    link::CloseState,
    memory::{Held, ReceiveBuffer, Span, View},
    wire::{
        Malformed,
        frame::{Kind, Mode, Reason},
    },
};

/// The receiver's state of one chunked or rendezvous transfer.
pub struct Incoming {
    pub len: usize,
    /// How many bytes will come.
    pub wanted: usize,
    /// Whether the sender has been told to send them, or needs no telling.
    pub is_flowing: bool,
    /// Whether the sender asked to cancel it while it was claimed.
    pub is_cancel_requested: bool,
    /// Whether an RDMA read is writing the payload into `buffer`.
    pub is_read_by_rdma: bool,
    /// Its sequence number among all the messages of its sender.
    pub number: u64,
    /// The link's read position at the last check for a stalled sender.
    pub checked_at: Option<u64>,
    pub buffer: ReceiveBuffer,
    pub owner: Owner,
}

/// Where the message is that this payload belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// Among the unmatched, at this order.
    Unmatched(u64),
    Claim(usize),
    Receive(usize),
    /// In the inbox, with this sequence number.
    Inbox(usize),
    Reply(OpId),
    /// A put, in the peer's `incoming_puts`.
    Put,
    Shape,
    /// The answer to a get, which may have been withdrawn.
    Fetch(Option<OpId>),
    Nobody,
}

impl Incoming {
    /// Stops writing to a user's buffer. True if the payload goes on into one of the library's.
    pub fn leave_buffer(&mut self, is_wanted: bool) -> bool {
        if is_wanted && self.buffer.is_allocated() {
            return true;
        }
        let buffer = is_wanted.then(|| ReceiveBuffer::allocate(self.len)).flatten();
        let is_kept = buffer.is_some();
        self.buffer.move_to(buffer.unwrap_or(ReceiveBuffer::in_span(Span::EMPTY)));
        self.owner = Owner::Nobody;
        is_kept
    }

    /// Checks that a chunk is the one that is due. A pushed message gets its memory only now, as its
    /// receive may have been posted meanwhile.
    #[inline]
    pub fn prepare(&mut self, offset: u64, len: usize) -> Result<(), Malformed> {
        if !self.is_flowing
            || self.is_read_by_rdma
            || offset != self.buffer.filled() as u64
            || len > self.wanted - self.buffer.filled()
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

impl Engine {
    /// Registers an incoming transfer. False if it was declined, as the endpoint is closing.
    pub(super) fn expect(
        &mut self,
        slot: usize,
        id: u64,
        len: usize,
        mode: Mode,
        owner: Owner,
        needs_credit: bool,
    ) -> Result<bool, Malformed> {
        let peer = &mut self.peers[slot];
        if peer.incoming.len() >= 2 * MAX_TRANSFERS
            || peer.incoming.contains_key(&id)
            || (mode == Mode::Pushed && len == 0)
        {
            return Err(Malformed("its transfers are not in order"));
        }
        if mode == Mode::Pushed && needs_credit {
            if peer.grant.left < super::credit::cost(len) {
                return Err(super::credit::OVERDRAWN);
            }
            self.charge(slot, len)?;
        } else if mode == Mode::Announced && peer.link.session.close_state != CloseState::Open {
            self.send_control(slot, Kind::Decline, [id, Reason::Closing as u64]);
            return Ok(false);
        } else {
            peer.counters.count_received(len);
            self.review_grant(slot);
        }
        if mode == Mode::Announced {
            self.admit_announcement(slot)?;
        }
        let (buffer, is_flowing) = (ReceiveBuffer::in_span(Span::EMPTY), mode == Mode::Pushed);
        let incoming = Incoming {
            len,
            wanted: len,
            is_flowing,
            is_cancel_requested: false,
            is_read_by_rdma: false,
            number: self.peers[slot].counters.messages_received(),
            checked_at: None,
            buffer,
            owner,
        };
        self.peers[slot].incoming.insert(id, incoming);
        Ok(true)
    }

    /// Asks for as much of an announced payload as its receive buffer has room for.
    pub(super) fn accept(&mut self, slot: usize, id: u64) {
        let Some(incoming) = self.peers[slot].incoming.get_mut(&id).filter(|incoming| !incoming.is_flowing)
        else {
            return;
        };
        let wanted = incoming.len.min(incoming.buffer.span().len());
        (incoming.wanted, incoming.is_flowing) = (wanted, true);
        self.peers[slot].announced.close();
        self.send_control(slot, Kind::Accept, [id, wanted as u64]);
        if wanted == 0 {
            self.on_payload_complete(slot, id);
        }
    }

    #[inline]
    pub(super) fn take_chunk(
        &mut self,
        slot: usize,
        id: u64,
        offset: u64,
        bytes: View<'_>,
    ) -> Result<(), Malformed> {
        let incoming =
            self.peers[slot].incoming.get_mut(&id).ok_or(Malformed("a chunk belongs to no transfer"))?;
        incoming.prepare(offset, bytes.len())?;
        let is_last = incoming.buffer.filled() + bytes.len() == incoming.wanted;
        if incoming.owner == Owner::Put {
            self.on_put_chunk(slot, id, bytes);
        } else {
            incoming.buffer.append(bytes);
        }
        if is_last {
            self.on_payload_complete(slot, id);
        }
        Ok(())
    }

    /// Lets a link `read` part of a chunk straight into its buffer, if the whole chunk fits there.
    #[inline(always)]
    pub(super) fn take_chunk_in_place<R>(
        &mut self,
        slot: usize,
        (id, offset, len): (u64, u64, usize),
        read: impl FnOnce(Option<&mut ReceiveBuffer>, usize) -> R,
    ) -> Result<R, Malformed> {
        let peer = &mut self.peers[slot];
        let incoming = peer.incoming.get_mut(&id).ok_or(Malformed("a chunk belongs to no transfer"))?;
        incoming.prepare(offset, len)?;
        let table = (incoming.owner == Owner::Put).then(|| self.regions.read());
        let (buffer, wanted) = (&mut incoming.buffer, incoming.wanted);
        let fits = buffer.filled() + len <= buffer.span().len()
            && buffer.span().has_long_runs()
            && table.as_ref().is_none_or(|table| peer.rma_target.may_write_put(id, table));
        let result = read(fits.then_some(&mut *buffer), wanted);
        drop(table);
        if buffer.filled() == wanted {
            self.on_payload_complete(slot, id);
        }
        Ok(result)
    }

    pub(super) fn on_payload_complete(&mut self, slot: usize, id: u64) {
        let Some(Incoming { buffer, owner, len, .. }) = self.peers[slot].incoming.remove(&id) else {
            return;
        };
        let bytes = buffer.into_payload().map_or(Held::EMPTY, Held::Heap);
        match owner {
            Owner::Unmatched(order) => {
                if let Some(position) = self.unmatched.position_of(order) {
                    self.unmatched.at(position).body = Body::Held(bytes);
                }
            }
            Owner::Claim(index) => {
                if let Some(arrival) = &mut self.ops[index].extra().claim {
                    arrival.body = Body::Held(bytes);
                }
            }
            Owner::Receive(index) => {
                if self.ops[index].allocates {
                    self.ops[index].extra().payload = bytes;
                }
                self.reactor.has_message = true;
                self.complete_receive(index);
            }
            Owner::Inbox(number) => self.complete_queued(slot, number, Body::Held(bytes)),
            Owner::Reply(call) => self.settle_reply(slot, call, Ok(bytes)),
            Owner::Put => self.on_put_end(slot, id, Some(len)),
            Owner::Shape => self.on_long_shape(slot, &bytes),
            Owner::Fetch(get) => self.settle_fetch(slot, get, None),
            Owner::Nobody => {}
        }
    }

    /// Declines a transfer, unless it has been accepted or claimed.
    pub(super) fn decline(&mut self, slot: usize, id: u64, reason: Reason) {
        let Some(incoming) = self.peers[slot].incoming.get_mut(&id) else { return };
        incoming.is_cancel_requested =
            reason == Reason::Cancelled && matches!(incoming.owner, Owner::Claim(_));
        if !incoming.is_flowing && !incoming.is_cancel_requested {
            self.give_up(slot, id);
            self.send_control(slot, Kind::Decline, [id, reason as u64]);
        }
    }

    pub(super) fn discard_unmatched(&mut self, order: u64) {
        if let Some(arrival) = self.unmatched.position_of(order).map(|position| self.unmatched.take(position))
        {
            self.refund(arrival.status.len, arrival.is_charged);
        }
    }

    /// Forgets a transfer whose payload will never come.
    pub(super) fn give_up(&mut self, slot: usize, id: u64) {
        self.stop_rdma_read(slot, id);
        let Some(Incoming { owner, is_flowing, .. }) = self.peers[slot].incoming.remove(&id) else { return };
        if !is_flowing {
            self.peers[slot].announced.close();
        }
        match owner {
            Owner::Unmatched(order) => self.discard_unmatched(order),
            Owner::Claim(index) => {
                if let Some(arrival) = &mut self.ops[index].extra().claim {
                    arrival.body = Body::Gone;
                    let (len, is_charged) = (arrival.status.len, arrival.is_charged);
                    self.refund(len, is_charged);
                }
            }
            Owner::Receive(index) if self.peers[slot].has_ended() => {
                self.ops[index].arrival = 0;
                self.fail(index, self.loss_of_claim(self.peers[slot].endpoint));
            }
            Owner::Receive(index) => self.repost(index),
            Owner::Inbox(number) => self.complete_queued(slot, number, Body::Gone),
            Owner::Put => self.on_put_end(slot, id, None),
            Owner::Shape => {}
            Owner::Fetch(get) => {
                self.settle_fetch(slot, get, Some(self.revoked_midway(self.peers[slot].endpoint)))
            }
            Owner::Reply(call) => {
                self.settle_reply(slot, call, Err(self.loss_of_claim(self.peers[slot].endpoint)))
            }
            Owner::Nobody => {}
        }
    }
}
