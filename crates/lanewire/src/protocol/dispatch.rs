//! Takes frames out of a lane and gives each to the part of the engine that it concerns.

use super::{Engine, Host, OpId, close::Trouble, incoming::Owner};
use crate::{
    transport::{Inlet, Outlet, shm, tcp},
    wire::{
        Malformed,
        frame::{Carriage, Frame, Kind, Meaning, Reason},
        trace,
    },
};

/// The most frames, and about the most bytes, that one turn takes from a lane.
const FRAMES_PER_TURN: usize = 512;
const BYTES_PER_TURN: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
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
        let has_frame = |inlet: &mut Box<Inlet>| matches!(&**inlet, Inlet::Ring(ring) if ring.has_frame());
        let Some(mut inlet) = self.peers[slot].inlet.take_if(has_frame) else { return };
        if let Inlet::Ring(ring) = &mut *inlet
            && let Err(violation) = self.read_ring(slot, ring, host, lazy_since)
        {
            self.report(slot, Trouble::Violation(violation));
        }
        self.peers[slot].inlet = Some(inlet);
    }

    #[inline(always)]
    fn read_ring(
        &mut self,
        slot: usize,
        ring: &mut shm::Reader,
        host: &mut impl Host,
        lazy_since: Option<u64>,
    ) -> Result<(), Malformed> {
        let mut bytes = 0;
        for _ in 0..FRAMES_PER_TURN {
            let Some(unread) = ring.peek().transpose()? else { break };
            let frame = unread.frame();
            bytes += frame.payload.len();
            let fate =
                self.on_frame(slot, &frame, host, lazy_since.is_some_and(|since| since != self.activity))?;
            if fate != Fate::Left {
                unread.release();
            }
            if matches!(fate, Fate::Left | Fate::Last) || (bytes >= BYTES_PER_TURN && lazy_since.is_some()) {
                break;
            }
        }
        Ok(())
    }

    /// True if the socket had anything.
    pub(super) fn drain_stream(&mut self, slot: usize, host: &mut impl Host) -> bool {
        let Some(mut inlet) = self.peers[slot].inlet.take() else { return false };
        let has_read = match &mut *inlet {
            Inlet::Stream(stream) => self.read_stream(slot, stream, host).unwrap_or_else(|trouble| {
                self.report(slot, trouble);
                false
            }),
            Inlet::Ring(_) => false,
        };
        self.peers[slot].inlet = Some(inlet);
        has_read
    }

    fn read_stream(
        &mut self,
        slot: usize,
        stream: &mut tcp::Reader,
        host: &mut impl Host,
    ) -> Result<bool, Trouble> {
        let (start, mut is_confirmed) = (stream.position, false);
        while self.fill(slot, stream)? {
            self.activity += 1;
            while let Some(piece) = stream.next()? {
                match piece {
                    tcp::Piece::Chunk { transfer, offset, bytes } => {
                        self.on_chunk(slot, transfer, offset, bytes)?
                    }
                    tcp::Piece::Frame(frame) => match self.on_frame(slot, &frame, host, false)? {
                        Fate::Last => return Ok(false),
                        fate => is_confirmed |= fate == Fate::Confirmed,
                    },
                }
            }
            // Only bulk is worth a second read that may find nothing.
            if stream.chunk_in_progress().is_none() || stream.position - start >= BYTES_PER_TURN as u64 {
                break;
            }
        }
        if let Some(position) = stream.acknowledgement(is_confirmed) {
            self.send_control(slot, Kind::Ack, [position, 0]);
            // It frees the buffers that the frames queued before it speak of.
            let control = &mut self.peers[slot].outbound.control;
            control.rotate_right(control.len().min(1));
        }
        Ok(stream.position != start)
    }

    #[inline(always)]
    fn fill(&mut self, slot: usize, stream: &mut tcp::Reader) -> Result<bool, Trouble> {
        let Some(rest) = stream.chunk_in_progress() else { return Ok(stream.fill(None)?.is_some()) };
        let peer = &mut self.peers[slot];
        let incoming =
            peer.incoming.get_mut(&rest.transfer).ok_or(Malformed("a chunk belongs to no transfer"))?;
        incoming.prepare(rest.offset, rest.len)?;
        let table = (incoming.owner == Owner::Put).then(|| self.regions.read());
        let (landing, wanted) = (&mut incoming.landing, incoming.wanted);
        let fits = landing.filled() + rest.len <= landing.span().len()
            && landing.span().has_long_runs()
            && table.as_ref().is_none_or(|table| peer.service.may_land(rest.transfer, table));
        let has_read = stream.fill(fits.then_some(&mut *landing))?.is_some();
        drop(table);
        if landing.filled() == wanted {
            self.on_landed(slot, rest.transfer);
        }
        Ok(has_read)
    }

    #[inline(always)]
    fn on_frame(
        &mut self,
        slot: usize,
        frame: &Frame<'_>,
        host: &mut impl Host,
        may_wait: bool,
    ) -> Result<Fate, Malformed> {
        let source = self.peers[slot].endpoint;
        let fate = if let Some(status) = frame.whole_tagged(source) {
            if self.on_whole_tagged(slot, status, frame.payload, may_wait)? {
                Fate::Taken
            } else {
                Fate::Left
            }
        } else if let Some(invocation) = frame.whole_active() {
            self.on_whole_active(slot, &invocation, frame.payload, host).map(|()| Fate::Taken)?
        } else {
            self.on_other_frame(slot, frame.meaning(source)?, may_wait)?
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
        slot: usize,
        meaning: Meaning<'_>,
        may_wait: bool,
    ) -> Result<Fate, Malformed> {
        match meaning {
            Meaning::Chunk { id, offset, bytes } => self.on_chunk(slot, id, offset, bytes)?,
            Meaning::Tagged(status, Carriage::Transfer { mode, id, .. }) => {
                if !self.on_tagged_transfer(slot, status, mode, id, may_wait)? {
                    return Ok(Fate::Left);
                }
            }
            Meaning::Active(invocation, Carriage::Transfer { mode, id, len }) => {
                self.on_active_transfer(slot, invocation, mode, id, len)?
            }
            Meaning::Tagged(..) | Meaning::Active(..) => {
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
            Meaning::Cancel { id } => self.decline(slot, id, Reason::Cancelled),
            Meaning::Abort { id } => self.give_up(slot, id),
            Meaning::Confirm { id } => {
                self.send_control(slot, Kind::Done, [id, 0]);
                return Ok(Fate::Confirmed);
            }
            Meaning::Done { id } => self.on_done(slot, id),
            Meaning::Credit { bytes } => self.on_credit(slot, bytes),
            Meaning::Hunger { bytes } => self.on_hunger(slot, bytes),
            Meaning::Ack { position } => {
                if let Outlet::Stream(stream) = &mut self.peers[slot].outlet
                    && !stream.outbox.acknowledge(position)
                {
                    return Err(Malformed("it acknowledged bytes that were never sent"));
                }
            }
            Meaning::Goodbye => {
                self.report(slot, Trouble::Goodbye);
                return Ok(Fate::Last);
            }
        }
        Ok(Fate::Taken)
    }
}
