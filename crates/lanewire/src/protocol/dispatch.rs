//! Takes frames out of a lane and gives each to the part of the engine that it concerns.

use std::mem;

use super::{Engine, Host, OpId, close::Trouble, credit::Tab};
use crate::{
    message::Endpoint,
    transport::{Inlet, shm},
    wire::{
        Malformed,
        frame::{Carriage, Frame, Invocation, Kind, Meaning, Reason},
        trace,
    },
};

/// The most that one turn takes from a ring: frames, and those of them that do not fit their slot.
const FRAMES_PER_TURN: usize = 512;
const BLOCKS_PER_TURN: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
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
        let (mut room, mut tab) = (FRAMES_PER_TURN, Tab::default());
        while let Some(oldest) = ring.peek().filter(|_| room != 0) {
            room -= 1;
            if oldest.fits_slot()
                && let Ok(unread) = ring.open(oldest)
                && self.use_up(source, unread.frame(), host)
            {
                tab.add(unread.frame().payload.len());
                unread.release();
                continue;
            }
            let may_wait = lazy_since.is_some_and(|since| since != self.activity || !tab.is_empty());
            if !tab.is_empty() {
                self.settle_tab(slot, mem::take(&mut tab));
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
        self.settle_tab(slot, tab);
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
        let mut tab = Tab::default();
        let fate = ring.open(oldest).and_then(|unread| {
            let fate = self.on_frame(source, unread.frame(), host, &mut tab, may_wait)?;
            if fate != Fate::Left {
                unread.release();
            }
            Ok(fate)
        });
        if !tab.is_empty() {
            self.settle_tab(source.slot(), tab);
        }
        match fate {
            Ok(fate) => matches!(fate, Fate::Taken | Fate::Confirmed),
            Err(violation) => {
                self.report(source.slot(), Trouble::Violation(violation));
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
        tab: &mut Tab,
        may_wait: bool,
    ) -> Result<Fate, Malformed> {
        if self.use_up(source, frame, host) {
            tab.add(frame.payload.len());
            return Ok(Fate::Taken);
        }
        let fate = match frame.whole_tagged(source) {
            Some(status) if self.on_whole_tagged(source.slot(), status, frame.payload, may_wait)? => {
                Fate::Taken
            }
            Some(_) => Fate::Left,
            None => {
                // It may ask for more credit.
                self.settle_tab(source.slot(), mem::take(tab));
                self.on_other_frame(source, frame, host, may_wait)?
            }
        };
        if fate != Fate::Left {
            trace::received(source, frame);
            self.activity += 1;
        }
        Ok(fate)
    }

    #[inline(never)]
    fn on_other_frame(
        &mut self,
        source: Endpoint,
        frame: Frame<'_>,
        host: &mut impl Host,
        may_wait: bool,
    ) -> Result<Fate, Malformed> {
        let slot = source.slot();
        match frame.meaning(source)? {
            Meaning::Chunk { id, offset, bytes } => self.on_chunk(slot, id, offset, bytes)?,
            Meaning::Tagged(status, Carriage::Transfer { mode, id, .. }) => {
                if !self.on_tagged_transfer(slot, status, mode, id, may_wait)? {
                    return Ok(Fate::Left);
                }
            }
            Meaning::Active(invocation, Carriage::Transfer { mode, id, len }) => {
                self.on_active_transfer(slot, invocation, mode, id, len)?
            }
            Meaning::Active(invocation, Carriage::Whole(payload)) => {
                self.on_whole_active(source, &invocation, payload, host)?
            }
            Meaning::Tagged(..) => {
                return Err(Malformed("a message changed while it was read"));
            }
            Meaning::Reply { call, outcome, carriage } => {
                self.on_reply(slot, OpId(call), outcome, carriage)?
            }
            Meaning::Put(access, carriage) => self.on_put(slot, &access, carriage)?,
            Meaning::Get(access, operands) => self.on_get(slot, &access, operands)?,
            Meaning::Answer { get, refusal, carriage } => {
                self.on_answer(slot, OpId(get), refusal, carriage)?
            }
            Meaning::Shape(carriage) => self.on_shape(slot, carriage)?,
            Meaning::Accept { id, len } => self.on_accept(slot, id, len),
            Meaning::Decline { id, reason } => self.on_decline(slot, id, reason),
            Meaning::Cancel { id: 0 } => self.on_sender_exiting(slot),
            Meaning::Cancel { id } => self.decline(slot, id, Reason::Cancelled),
            Meaning::Abort { id } => self.give_up(slot, id),
            Meaning::Confirm { id } => {
                self.send_control(slot, Kind::Done, [id, 0]);
                return Ok(Fate::Confirmed);
            }
            Meaning::Done { id } => self.on_done(slot, id),
            Meaning::Credit { bytes } => self.on_credit(slot, bytes),
            Meaning::Hunger { bytes } => self.on_hunger(slot, bytes),
            Meaning::Ack { position } => self.on_ack(slot, position)?,
            Meaning::Open { key } => self.on_open(slot, key)?,
            Meaning::Window { key, window } => self.on_window(slot, key, window)?,
            Meaning::Loan { id, window } => self.on_loan(slot, id, window)?,
            Meaning::Resend { id } => self.on_resend(slot, id),
            Meaning::Quota { change, amount } => self.on_quota(slot, change, amount as usize),
            Meaning::Goodbye { taken } => {
                self.peers[slot].session.taken = taken;
                self.writer(slot).map(|writer| writer.outbox.acknowledge(taken));
                self.confirm_taken(slot, taken);
                self.report(slot, Trouble::Goodbye);
                return Ok(Fate::Last);
            }
        }
        Ok(Fate::Taken)
    }
}
