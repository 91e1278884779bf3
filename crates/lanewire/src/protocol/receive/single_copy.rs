//! Copies offered payloads straight into their buffers, a piece in each turn, and shares that work with their sender.
#![allow(unsafe_code)]

use std::{mem, ops::Range};

use super::{Ended, Inbound, Transfer};
use crate::{
    link::single_copy::{PIECE, ShareState, Source, Target, Way},
    os::{self, mapping::page_size},
    protocol::{core::Core, peer::Peer},
    wire::{
        Malformed,
        frame::{Kind, Location},
    },
};

/// While the oldest copy waits for its sender, the receiver copies up to this many bytes of later ones. It then takes over
/// the sender's half.
const LOOKAHEAD: usize = 4 << 20;
/// The turns for which the receiver leaves a half to its sender. Taking it over moves both buffers' halves into this
/// core's cache and back, which costs more than a short wait.
const GRACE: u8 = 24;
/// How many copies are looked at in one turn.
const MAX_ACTIVE: usize = 32;

/// A transfer whose payload is being copied. This side fills its buffer in order, up to the sender's part.
pub(super) struct Copy {
    id: u64,
    len: usize,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// It is yet to be shared.
    New,
    Alone,
    /// With its ticket, and the end of the bytes that this side is to copy.
    Shared(u64, usize),
    /// This side has copied all of those bytes.
    Waiting(u64),
}

enum Step {
    Copied(usize),
    /// It waits for the sender.
    Blocked,
    /// The sender is at work on it, and so will get to the later ones too.
    Busy,
    Complete,
    /// The payload must come in chunks.
    Failed,
}

impl Transfer {
    /// Where its payload goes, and how much of it fits there.
    fn target(&self) -> Option<(*mut u8, usize)> {
        Some((self.buffer.span().as_run()?, self.wanted.min(self.buffer.span().len())))
    }
}

/// Where this side can read an offered payload.
fn source_of(offer: Location, len: usize, peer: &mut Peer) -> Option<Source> {
    let mapped =
        peer.accesses.mappings.locate_buffer(offer.key, offer.offset as usize, len).map(Source::Mapped);
    let is_readable = offer.address != 0 && peer.link.single_copy()?.receiver.can_read_sender();
    mapped.or(is_readable.then_some(Source::Remote(offer.address)))
}

/// The part of the bytes `from..len` of a message buffer whose pages hold nothing but the receive's `room` bytes. Only
/// such pages can be taken away from a stopped sender.
fn in_own_pages(start: usize, Range { start: from, end: len }: Range<usize>, room: usize) -> Range<usize> {
    let first = (start + from).next_multiple_of(page_size()) - start;
    first..len.min(((start + room) / page_size() * page_size()).saturating_sub(start))
}

impl Inbound {
    /// Starts to copy an offered payload, whose buffer has been chosen. False if it is to come in chunks.
    pub(super) fn start_copy(&mut self, core: &mut Core, id: u64) -> bool {
        let (peer, Some(transfer)) = (&mut core.peers[self.slot], self.transfers.get_mut(&id)) else {
            return false;
        };
        let (Some(offer), Some((start, len))) = (transfer.offer, transfer.target()) else { return false };
        let is_mapped = matches!(source_of(offer, len, peer), Some(Source::Mapped(_)))
            || core.regions.buffer_at(start, len).is_some();
        let is_chosen = |peer: &mut Peer| {
            peer.link.single_copy().is_some_and(|it| it.receiver.way(len) == Way::SingleCopy)
        };
        if !(is_mapped || offer.address != 0 && is_chosen(peer)) {
            return false;
        }
        (transfer.is_copied, transfer.is_mapped) = (true, is_mapped);
        if self.copies.is_empty() {
            core.add_copying(self.slot);
        }
        self.copies.push_back(Copy { id, len, stage: Stage::New });
        true
    }

    /// Gives up a transfer's offer, and asks for its payload in chunks.
    pub(super) fn ask_for_chunks(&mut self, core: &mut Core, id: u64) {
        self.drop_offer(core, id);
        if let Some(Transfer { is_pushed, wanted, .. }) = self.transfers.get(&id) {
            core.send_control(
                self.slot,
                if *is_pushed { Kind::Resend } else { Kind::Accept },
                [id, *wanted as u64],
            );
        }
    }

    /// Ends a transfer's copy, if it has one, and forgets what that has brought.
    pub(super) fn drop_offer(&mut self, core: &mut Core, id: u64) {
        let at = self.stop_sharing(core, id);
        at.and_then(|at| self.copies.remove(at));
        if let Some(transfer) = self.transfers.get_mut(&id).filter(|transfer| transfer.offer.is_some()) {
            (transfer.offer, transfer.is_copied, transfer.is_mapped) = (None, false, false);
            transfer.buffer.rewind();
        }
    }

    /// Keeps the sender from writing a transfer's buffer. Gives the position of its copy, if it has one.
    pub(super) fn stop_sharing(&mut self, core: &mut Core, id: u64) -> Option<usize> {
        self.transfers.get(&id).filter(|transfer| transfer.is_copied)?;
        let at = self.copies.iter().position(|copy| copy.id == id)?;
        // It is never shared again, as `Share` frames could pile up before a stopped sender.
        if let Stage::Shared(ticket, _) | Stage::Waiting(ticket) =
            mem::replace(&mut self.copies[at].stage, Stage::Alone)
        {
            core.peers[self.slot].link.single_copy().into_iter().for_each(|it| it.receiver.close(ticket));
        }
        Some(at)
    }

    /// For an exit, after which the buffers of raw calls must not be written.
    pub fn stop_all_sharing(&mut self, core: &mut Core) {
        for id in self.copies.iter().map(|copy| copy.id).collect::<Vec<_>>() {
            self.stop_sharing(core, id);
        }
    }

    /// The sender has voided an offer. If `pushed` is not 0, so many bytes follow in chunks.
    pub fn on_recall(&mut self, core: &mut Core, id: u64, pushed: usize) -> Result<(), Malformed> {
        core.peers[self.slot]
            .link
            .start_single_copy(&core.reactor)
            .into_iter()
            .for_each(|it| it.receiver.on_recall());
        match self.transfers.get(&id) {
            Some(transfer) if transfer.is_copied && !transfer.is_pushed => self.ask_for_chunks(core, id),
            Some(_) => self.drop_offer(core, id),
            // The payload was copied before the recall.
            None if pushed != 0 => self.expect_unwanted(core, id, pushed)?,
            None => {}
        }
        Ok(())
    }

    pub fn has_copies(&self) -> bool {
        !self.copies.is_empty() || !self.device.is_empty()
    }

    /// Copies until `budget` bytes are spent, or until a transfer ends.
    pub fn advance_copies(&mut self, core: &mut Core, budget: &mut usize) -> Option<Ended> {
        if let Some(ended) = self.advance_device_copies(core) {
            return Some(ended);
        }
        (!self.copies.is_empty()).then(|| self.share_new_copies(core))?;
        // This side's own halves come first. A sender that has not begun by their end is probably busy.
        for may_claim in [false, true] {
            if may_claim && self.waited < GRACE {
                self.waited += 1;
                core.reactor.note_activity();
                break;
            }
            let (mut at, mut ahead) = (0, 0);
            while at < self.copies.len().min(MAX_ACTIVE)
                && (may_claim || ahead < LOOKAHEAD)
                && (at == 0 || *budget != 0)
            {
                // The sender works in order, so only the oldest is worth a look at its shared state.
                let is_skipped = at != 0 && !may_claim && matches!(self.copies[at].stage, Stage::Waiting(_));
                match if is_skipped { Step::Blocked } else { self.step(core, at, may_claim, *budget != 0) } {
                    Step::Busy if may_claim => break,
                    Step::Blocked | Step::Busy => (at, ahead) = (at + 1, ahead + self.copies[at].len / 2),
                    Step::Copied(count) => {
                        core.reactor.note_activity();
                        *budget = budget.saturating_sub(count);
                        // Shorter messages take turns with a long one.
                        if self.copies.get(at + 1).is_some_and(|next| next.len < self.copies[at].len / 2) {
                            self.copies.swap(at, at + 1);
                        }
                    }
                    Step::Complete => return self.finish_copy(core, at),
                    Step::Failed => self.ask_for_chunks(core, self.copies[at].id),
                }
            }
            if *budget == 0 {
                break;
            }
        }
        None
    }

    fn share_new_copies(&mut self, core: &mut Core) {
        let Some(first) = self.copies.iter().take(MAX_ACTIVE).position(|copy| copy.stage == Stage::New)
        else {
            return;
        };
        let peer = &mut core.peers[self.slot];
        for copy in
            self.copies.iter_mut().take(MAX_ACTIVE).skip(first).filter(|copy| copy.stage == Stage::New)
        {
            if !peer.link.single_copy().is_some_and(|it| it.receiver.can_share()) {
                break;
            }
            let shared = share(&self.transfers[&copy.id], peer, &core.regions);
            copy.stage = shared.map_or(Stage::Alone, |(ticket, start)| Stage::Shared(ticket, start));
            shared
                .inspect(|&(ticket, _)| peer.send_control(&mut core.reactor, Kind::Share, [copy.id, ticket]));
        }
        // The sender must hear of its halves before this side begins on its own.
        while peer.write_control() == Some(true) {}
    }

    fn step(&mut self, core: &mut Core, at: usize, may_claim: bool, may_copy: bool) -> Step {
        let (copy, peer) = (&mut self.copies[at], &mut core.peers[self.slot]);
        let Some(transfer) = self.transfers.get_mut(&copy.id) else {
            unreachable!("a copy ends before its transfer")
        };
        let (Some(offer), Some((start, len))) = (transfer.offer, transfer.target()) else {
            return Step::Failed;
        };
        let (filled, source) =
            (transfer.buffer.filled(), may_copy.then(|| source_of(offer, len, peer)).flatten());
        let Some(receiver) = peer.link.single_copy().map(|it| &mut it.receiver) else { return Step::Failed };
        let end = match copy.stage {
            Stage::New | Stage::Alone if filled >= len => return Step::Complete,
            Stage::New | Stage::Alone => len,
            Stage::Shared(_, end) if filled < end => end,
            Stage::Shared(ticket, _) | Stage::Waiting(ticket) => {
                // A message buffer's pages are left to the sender, if this side would need a system call for them.
                let is_cheap =
                    matches!(source, Some(Source::Mapped(_))) || (source.is_some() && !transfer.is_mapped);
                copy.stage = match receiver.poll(ticket, filled, may_claim && is_cheap) {
                    ShareState::Pending => Stage::Waiting(ticket),
                    ShareState::Busy => {
                        copy.stage = Stage::Waiting(ticket);
                        return Step::Busy;
                    }
                    ShareState::Claimed(end) => Stage::Shared(ticket, end),
                    ShareState::Refused => Stage::Alone,
                    ShareState::Written(end) => {
                        // SAFETY: the sender has written these bytes. It could write any of this process's ordinary
                        // memory anyway, and a message buffer is always initialised.
                        unsafe { transfer.buffer.advance(end - filled) };
                        if filled < end {
                            self.waited = 0;
                        }
                        if end == len {
                            return Step::Complete;
                        }
                        Stage::Alone
                    }
                };
                return if copy.stage == Stage::Waiting(ticket) { Step::Blocked } else { Step::Copied(0) };
            }
        };
        let (Some(source), bytes) = (source, filled..end.min(filled + PIECE)) else {
            return if may_copy { Step::Failed } else { Step::Blocked };
        };
        if copy.stage == Stage::New {
            copy.stage = Stage::Alone;
        }
        // SAFETY: the bytes lie within the buffer's span, and within a mapped source, which was located for `len`.
        match unsafe { receiver.copy(source, start, bytes.clone(), len) } {
            Ok(true) => {
                // SAFETY: the copy has written them.
                unsafe { transfer.buffer.advance(bytes.len()) };
                Step::Copied(bytes.len())
            }
            Ok(false) => Step::Blocked,
            Err(cause) => {
                os::log!(
                    debug,
                    peer = peer.link.label(),
                    "a message takes two copies, as reading it failed: {cause}"
                );
                Step::Failed
            }
        }
    }

    fn finish_copy(&mut self, core: &mut Core, at: usize) -> Option<Ended> {
        let id = self.copies.remove(at)?.id;
        self.finish_single_copy(core, id)
    }

    pub(super) fn finish_single_copy(&mut self, core: &mut Core, id: u64) -> Option<Ended> {
        core.reactor.note_activity();
        core.peers[self.slot].counters.count_single_copy();
        core.send_control(self.slot, Kind::Done, [id, 0]);
        self.finish(core, id)
    }
}

/// Lets the sender write part of a payload. Gives the ticket, and where that part starts.
fn share(transfer: &Transfer, peer: &mut Peer, regions: &crate::region::Registry) -> Option<(u64, usize)> {
    let (offer, (start, len)) = (transfer.offer?, transfer.target()?);
    let is_source_mapped = matches!(source_of(offer, len, peer), Some(Source::Mapped(_)));
    let room = transfer.buffer.span().len();
    let buffer = regions.buffer_at(start, room).filter(|(buffer, _)| peer.link.pass_buffer(buffer));
    let bytes = match &buffer {
        Some((buffer, offset)) => {
            // The rest of a message buffer's last page is unused.
            let padding = if offset + room == buffer.backing.len() { page_size() - 1 } else { 0 };
            in_own_pages(start.addr(), if is_source_mapped { len / 2 } else { 0 }..len, room + padding)
        }
        // The sender would need system calls, which a message from a message buffer does without.
        None if is_source_mapped => return None,
        None => (start.addr() + len / 2).next_multiple_of(page_size()) - start.addr()..len,
    };
    let buffer = buffer.map(|(buffer, offset)| (buffer.clone() as _, buffer.key(), offset));
    // SAFETY: the bytes, or their pages, belong to the transfer's buffer, which is replaced only after `stop_sharing`.
    let ticket = unsafe { peer.link.single_copy()?.receiver.share(Target { start, buffer }, bytes.clone()) }?;
    Some((ticket, bytes.start))
}
