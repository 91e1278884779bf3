//! Takes frames out of a lane and gives each to the part of the engine that it concerns.

use std::mem;

use super::{Engine, Host, OpId, close::SessionEvent, credit::CreditBatch};
use crate::{
    message::Endpoint,
    transport::{Inlet, shm},
    wire::{
        Malformed,
        frame::{DecodedFrame, Frame, FramePayload, Invocation, Kind, Reason},
        trace,
    },
};

/// The most that one turn takes from a ring: frames, and those of them that do not fit their slot.
const FRAMES_PER_TURN: usize = 512;
const BLOCKS_PER_TURN: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FrameOutcome {
    Taken,
    /// Taken, and the sender waits for an acknowledgement.
    Confirmed,
    /// Left in the lane.
    Left,
    /// Taken, and nothing may follow it.
    Last,
}

impl Engine {
    /// A lazy drain stops at a message that nothing waits for, once anything else has happened: the caller
    /// may be about to post its receive, and then the message is copied only once.
    #[inline(always)]
    pub(super) fn drain_ring(&mut self, slot: usize, host: &mut impl Host, lazy_since: Option<u64>) {
        if self.peers[slot].ring().is_some_and(shm::Reader::has_frame) {
            self.read_ring(slot, host, lazy_since);
        }
    }

    #[inline(never)]
    fn read_ring(&mut self, slot: usize, host: &mut impl Host, lazy_since: Option<u64>) {
        let (source, Some(mut inlet)) = (self.peers[slot].endpoint, self.peers[slot].inlet.take()) else {
            return;
        };
        let Inlet::Ring(ring) = &mut *inlet else { unreachable!("the caller found a ring") };
        let (mut room, mut credit_batch) = (FRAMES_PER_TURN, CreditBatch::default());
        while let Some(oldest) = ring.peek().filter(|_| room != 0) {
            room -= 1;
            if oldest.fits_slot()
                && let Ok(unread) = ring.open(oldest)
                && self.use_up(source, unread.frame(), host)
            {
                credit_batch.add(unread.frame().payload.len());
                unread.release();
                continue;
            }
            let may_wait = lazy_since.is_some_and(|since| since != self.activity || !credit_batch.is_empty());
            if !credit_batch.is_empty() {
                self.book_credit_batch(slot, mem::take(&mut credit_batch));
            }
            // While the peer has messages whose handlers are about to run, the ring is the better place for more.
            if !self.take_frame(source, ring, oldest, host, may_wait)
                || (lazy_since.is_some() && self.peers[slot].listed.inbox)
            {
                break;
            }
            if lazy_since.is_some() && !oldest.fits_slot() {
                room = room.saturating_sub(FRAMES_PER_TURN / BLOCKS_PER_TURN);
            }
        }
        // It was taken out, so there is nothing to drop.
        mem::forget(self.peers[slot].inlet.replace(inlet));
        self.book_credit_batch(slot, credit_batch);
    }

    /// True if the next frame may follow.
    #[inline(never)]
    fn take_frame(
        &mut self,
        source: Endpoint,
        ring: &mut shm::Reader,
        oldest: shm::Oldest,
        host: &mut impl Host,
        may_wait: bool,
    ) -> bool {
        let mut credit_batch = CreditBatch::default();
        let frame_outcome = ring.open(oldest).and_then(|unread| {
            let frame_outcome = self.on_frame(source, unread.frame(), host, &mut credit_batch, may_wait)?;
            if frame_outcome != FrameOutcome::Left {
                unread.release();
            }
            Ok(frame_outcome)
        });
        if !credit_batch.is_empty() {
            self.book_credit_batch(source.slot(), credit_batch);
        }
        match frame_outcome {
            Ok(frame_outcome) => matches!(frame_outcome, FrameOutcome::Taken | FrameOutcome::Confirmed),
            Err(violation) => {
                self.report(source.slot(), SessionEvent::Violation(violation));
                false
            }
        }
    }

    /// Gives a whole message to the receive or the handler that waits for it. False if it is anything else, or
    /// needs more than that.
    #[inline(always)]
    fn use_up(&mut self, source: Endpoint, frame: Frame<'_>, host: &mut impl Host) -> bool {
        let mut invocation;
        !trace::is_on()
            && match frame.whole_tagged(source) {
                Some(status) => self.fill_oldest_receive(status, frame.payload),
                None => {
                    invocation = Invocation::default();
                    frame.whole_active(&mut invocation)
                        && self.run_in_lane(source, &invocation, frame.payload, host)
                }
            }
    }

    #[inline(always)]
    pub(super) fn on_frame(
        &mut self,
        source: Endpoint,
        frame: Frame<'_>,
        host: &mut impl Host,
        credit_batch: &mut CreditBatch,
        may_wait: bool,
    ) -> Result<FrameOutcome, Malformed> {
        if self.use_up(source, frame, host) {
            credit_batch.add(frame.payload.len());
            return Ok(FrameOutcome::Taken);
        }
        let frame_outcome = match frame.whole_tagged(source) {
            Some(status) if self.on_whole_tagged(source.slot(), status, frame.payload, may_wait)? => {
                FrameOutcome::Taken
            }
            Some(_) => FrameOutcome::Left,
            None => {
                // It may ask for more credit.
                self.book_credit_batch(source.slot(), mem::take(credit_batch));
                self.on_other_frame(source, frame, host, may_wait)?
            }
        };
        if frame_outcome != FrameOutcome::Left {
            trace::received(source, frame);
            self.activity += 1;
        }
        Ok(frame_outcome)
    }

    #[inline(never)]
    fn on_other_frame(
        &mut self,
        source: Endpoint,
        frame: Frame<'_>,
        host: &mut impl Host,
        may_wait: bool,
    ) -> Result<FrameOutcome, Malformed> {
        let slot = source.slot();
        match frame.meaning(source)? {
            DecodedFrame::Chunk { id, offset, bytes } => self.on_chunk(slot, id, offset, bytes)?,
            DecodedFrame::Tagged(status, FramePayload::Transfer { mode, id, .. }) => {
                if !self.on_tagged_transfer(slot, status, mode, id, may_wait)? {
                    return Ok(FrameOutcome::Left);
                }
            }
            DecodedFrame::Active(invocation, FramePayload::Transfer { mode, id, len }) => {
                self.on_active_transfer(slot, invocation, mode, id, len)?
            }
            DecodedFrame::Active(invocation, FramePayload::Whole(payload)) => {
                self.on_whole_active(source, &invocation, payload, host)?
            }
            DecodedFrame::Tagged(..) => {
                return Err(Malformed("a message changed while it was read"));
            }
            DecodedFrame::Reply { call, outcome, frame_payload } => {
                self.on_reply(slot, OpId(call), outcome, frame_payload)?
            }
            DecodedFrame::Put(access, frame_payload) => self.on_put(slot, &access, frame_payload)?,
            DecodedFrame::Get(access, operands) => self.on_get(slot, &access, operands)?,
            DecodedFrame::Answer { get, refusal, frame_payload } => {
                self.on_answer(slot, OpId(get), refusal, frame_payload)?
            }
            DecodedFrame::Shape(frame_payload) => self.on_shape(slot, frame_payload)?,
            DecodedFrame::Accept { id, len } => self.on_accept(slot, id, len),
            DecodedFrame::Decline { id, reason } => self.on_decline(slot, id, reason),
            DecodedFrame::Cancel { id: 0 } => self.on_sender_exiting(slot),
            DecodedFrame::Cancel { id } => self.decline(slot, id, Reason::Cancelled),
            DecodedFrame::Abort { id } => self.give_up(slot, id),
            DecodedFrame::Confirm { id } => {
                self.send_control(slot, Kind::Done, [id, 0]);
                return Ok(FrameOutcome::Confirmed);
            }
            DecodedFrame::Done { id } => self.on_done(slot, id),
            DecodedFrame::Credit { bytes } => self.on_credit(slot, bytes),
            DecodedFrame::CreditRequest { bytes } => self.on_credit_request(slot, bytes),
            DecodedFrame::Ack { position } => self.on_ack(slot, position)?,
            DecodedFrame::Open { key } => self.on_open(slot, key)?,
            DecodedFrame::Window { key, window } => self.on_window(slot, key, window)?,
            DecodedFrame::ReadOffer { id, window } => self.on_read_offer(slot, id, window)?,
            DecodedFrame::Resend { id } => self.on_resend(slot, id),
            DecodedFrame::Quota { change, amount } => self.on_quota(slot, change, amount as usize),
            DecodedFrame::Goodbye { taken } => {
                self.peers[slot].session.taken = taken;
                self.writer(slot).map(|writer| writer.outbox.acknowledge(taken));
                self.confirm_taken(slot, taken);
                self.report(slot, SessionEvent::Goodbye);
                return Ok(FrameOutcome::Last);
            }
        }
        Ok(FrameOutcome::Taken)
    }
}
