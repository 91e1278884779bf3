//! What becomes of unfinished sends when a session ends or the process exits.

use std::mem;

use super::{
    Outbound,
    outgoing::{Outgoing, Stage},
};
use crate::{
    error::{Error, ErrorKind},
    memory::Span,
    message::Level,
    protocol::{core::Core, ops::Phase},
    wire::frame::Kind,
};

impl Outgoing {
    /// Messages of one series are taken in the order sent, so none may arrive in place of an earlier one.
    fn series(&self) -> Option<(u32, Option<u64>)> {
        match self.header.kind {
            Kind::Tagged => Some((self.header.aux, self.header.words().first().copied())),
            Kind::Active | Kind::Call => Some((0, None)),
            _ => None,
        }
    }

    /// Whether the peer knows of this message, and may lack some of its payload. Chunks can lie behind later messages.
    fn is_unfinished(&self) -> bool {
        let went_whole = self.sent == 0 && self.ends_at != u64::MAX;
        self.header.kind.needs_credit() && !went_whole
    }
}

impl Outbound {
    /// The peer says goodbye, having read all before the position `taken`, which holds so many messages. It may have
    /// taken one and closed before it saw the request to confirm that.
    pub fn on_goodbye(&mut self, core: &mut Core, taken: u64, messages: u64, lives_on: bool) {
        let mut ids: Vec<_> =
            self.transfers.values().filter(|it| it.ends_at <= taken).map(|it| it.id).collect();
        ids.sort_unstable();
        ids.into_iter().for_each(|id| self.on_done(core, id));
        let peer = &core.peers[self.slot];
        if !peer.link.has_said_goodbye() {
            // The reader of a buffered link goes on until it has the answer to its goodbye.
            let is_unread = peer.link.is_unbuffered()
                && taken < peer.end_of_messages()
                && messages < peer.counters.messages_sent();
            self.has_missed_sends |= lives_on && (is_unread || self.holds_completed_sends());
            self.has_dropped_sends |= is_unread || self.copied != 0 || peer.link.has_unacknowledged_sends();
        }
    }

    pub fn has_dropped_sends(&self) -> bool {
        self.has_dropped_sends
    }

    pub fn has_missed_sends(&self) -> bool {
        self.has_missed_sends
    }

    /// Whether ending the session now would lose a send that no operation is left to report.
    pub fn would_lose_sends(&self, core: &Core) -> bool {
        let link = &core.peers[self.slot].link;
        // If a send's request was dropped, only the close can report that the peer was never reached.
        let is_disowned = |message: &Outgoing| message.op.is_some_and(|op| core.ops[op].is_disowned());
        self.copied != 0
            || link.has_unsent_sends()
            || (!link.is_established() && self.queue.iter().any(is_disowned))
    }

    /// Drops all messages, once their link has closed.
    pub fn end(&mut self, core: &mut Core, cause: &Error) {
        let left = mem::replace(self, Self { last_id: self.last_id, ..Self::new(self.slot) });
        let has_puts = left.queue.iter().chain(left.transfers.values()).any(|it| it.header.kind == Kind::Put);
        core.peers[self.slot].accesses.end(cause, has_puts || left.open != 0);
        core.peers[self.slot].stop_sending();
        core.check_replies(self.slot);
    }

    /// Whether a completed send would be lost if the process ended now.
    pub fn has_undelivered(&self, core: &mut Core) -> bool {
        self.holds_completed_sends()
            || !core.peers[self.slot].link.has_handed_over(&mut core.reactor)
            || self.may_leave_gap(core)
    }

    fn holds_completed_sends(&self) -> bool {
        let mut all = self.queue.iter().chain(self.answers.iter()).chain(self.transfers.values());
        self.copied != 0 && all.any(|message| message.is_copied() && message.header.kind != Kind::Answer)
    }

    /// Whether a send has completed behind an unfinished message.
    fn may_leave_gap(&self, core: &Core) -> bool {
        let first = self.transfers.values().filter(|it| it.is_unfinished()).map(|it| it.number).min();
        first.is_some_and(|first| {
            let under_way = self.transfers.values().filter(|message| message.number > first).count();
            core.peers[self.slot].counters.messages_sent() - first > under_way as u64
        })
    }

    /// Asks the receiver, by a `Cancel` frame for transfer 0, which unfinished messages it can decline. The question
    /// follows all completed sends, so the peer has them when it answers.
    pub fn ask_about_gaps(&self, core: &mut Core) {
        if !core.peers[self.slot].has_control() && !self.holds_completed_sends() && self.may_leave_gap(core) {
            core.send_control(self.slot, Kind::Cancel, [0, 0]);
        }
    }

    /// Stops reading the buffers of raw calls at an exit, and fails their sends with `cause`. False if the link refers to
    /// one, so that the session must end: no other bytes may take its place.
    pub fn release_raw_buffers(
        &mut self,
        core: &mut Core,
        has_raw_regions: bool,
        cause: &Error,
        losses: &mut Vec<Error>,
    ) -> bool {
        self.recall_offers(core);
        let is_raw = |message: &Outgoing| {
            let is_in_region = has_raw_regions && message.source.kind().is_region();
            message.op.is_some_and(|op| core.ops[op].is_raw() || is_in_region)
        };
        let is_lent = self.transfers.values().any(|message| is_raw(message) && message.is_lent);
        let raw = self.queue.iter().chain(self.transfers.values()).filter(|message| is_raw(message));
        let raw: Vec<_> = raw.filter_map(|it| Some((it.id, it.op?, it.series().is_some()))).collect();
        let (mut broken_series, mut behind) = (foldhash::HashSet::default(), Vec::new());
        for (message, series) in self.queue.iter().filter_map(|message| Some((message, message.series()?))) {
            if is_raw(message) {
                broken_series.insert(series);
            } else if message.is_copied() && broken_series.contains(&series) {
                behind.push(message.id);
            }
        }
        if !behind.is_empty() || (is_lent && self.has_undelivered(core)) {
            let what = "cannot get what was sent behind an unfinished send, whose buffer may be gone";
            losses.push(core.peers[self.slot].link.error(ErrorKind::Closed, what));
        }
        if is_lent {
            return false;
        }
        behind.into_iter().for_each(|id| drop(self.retire(core, id)));
        for (id, op, is_message) in raw {
            if let Some(message) = self.transfers.get_mut(&id).filter(|_| is_message) {
                message.revoke_read(core, self.slot, false);
                // It sends no more, and stays on the books. An abort would let a later message pass for it.
                (message.stage, message.level, message.guard) = (Stage::Unconfirmed, Level::Matched, None);
                (message.source, message.op, message.device) = (Span::EMPTY, None, None);
                self.pushing.take_if(|pushing| *pushing == id);
                self.streaming.retain(|&other| other != id);
                core.reactor.schedule_write(self.slot);
            } else if core.ops[op].phase == Phase::Sending {
                self.withdraw(core, id);
            } else {
                continue;
            }
            core.fail(op, cause.clone());
        }
        true
    }
}
