//! Back-pressure: the handlers of a sender that has too many [`Permit`]s or unread replies do not run. Its messages then
//! wait in its inbox, on its credit, and other senders go on.

use std::{mem, sync::Arc, time::Duration};

use super::{
    Entry, InboxStep, PeerInboxes,
    permit::{Account, Permit},
};
use crate::{
    link::Review,
    message::Endpoint,
    protocol::{core::Core, ops::Phase},
};

/// How many calls of one sender may be outstanding at first. Each may still add a reply of any length.
const FIRST_CALL_WINDOW: usize = 128;
/// A window that keeps a sender waiting for so long doubles, as its calls may be waiting for later ones.
const CALL_WINDOW_INTERVAL: Duration = Duration::from_millis(250);

/// The back-pressure state of one sender, created with its first permit.
pub struct Admission {
    account: Arc<Account>,
    call_window: usize,
    /// The calls that were admitted since the window was last reviewed.
    recent_calls: usize,
}

impl Admission {
    fn is_window_full(&self) -> bool {
        self.account.calls() >= self.call_window
    }

    fn review_if_full(&self, core: &mut Core) {
        if self.is_window_full() {
            core.reactor.timers.review_after(Review::CallWindows, || CALL_WINDOW_INTERVAL);
        }
    }
}

impl PeerInboxes {
    /// A permit for the message whose handler is running.
    pub fn permit(&mut self, core: &mut Core, source: Endpoint, bytes: usize, is_call: bool) -> Permit {
        let slot = source.slot();
        let admission = self.inboxes[slot].admission.get_or_insert_with(|| {
            let account = Account::new(self.totals.clone(), core.peers[slot].replies.shared_flag());
            Box::new(Admission { account, call_window: FIRST_CALL_WINDOW, recent_calls: 0 })
        });
        if is_call && admission.account.calls() == 0 {
            admission.call_window = FIRST_CALL_WINDOW;
        }
        admission.recent_calls += usize::from(is_call);
        let permit = admission.account.permit(source, bytes, is_call);
        if !self.may_run_handlers(core, slot) {
            self.pause(core, slot);
        }
        permit
    }

    pub(super) fn may_run_handlers(&self, core: &Core, slot: usize) -> bool {
        let has_room =
            |it: &Admission| it.account.has_room(core.config().unmatched_budget.0) && !it.is_window_full();
        // Replies cannot be refused, so a peer that does not read them gets no more calls run.
        !core.peers[slot].replies.are_over(core.config().send_queue.0)
            && self.inboxes[slot].admission.as_deref().is_none_or(has_room)
    }

    /// Makes a sender's active messages wait. Its replies overtake them, as the tasks that hold permits may need those.
    pub(super) fn pause(&mut self, core: &mut Core, slot: usize) {
        let inbox = &mut self.inboxes[slot];
        if mem::replace(&mut inbox.is_paused, true) {
            return;
        }
        self.paused.push(slot);
        core.reactor.require_full_turn();
        let searched = if mem::take(&mut inbox.has_new_replies) { usize::MAX } else { 0 };
        for entry in inbox.entries.iter().take(searched) {
            let &Entry::Reply(call) = entry else { continue };
            match core.ops.get(call) {
                Some(op) if op.phase == Phase::Answered => core.complete(call.index()),
                // Its payload is still on its way. It gives up its place, and ends when that has come.
                Some(op) => op.order = 0,
                None => {}
            }
        }
        inbox.admission.iter().for_each(|admission| admission.review_if_full(core));
    }

    /// Moves the last messages of an ended session's streams to the head of a paused inbox. The task that would make room
    /// may be waiting for one of those streams, and moving them takes no more memory.
    #[cold]
    pub(super) fn let_ends_overtake(&mut self, slot: usize) -> InboxStep {
        let entries = self.inboxes[slot].entries.make_contiguous();
        // Only ended sessions' entries move. They have no transfer that knows them by their sequence number.
        let ends_streams = |entry: &Entry| entry.ends_streams(&self.stream_handlers);
        let ended = entries.iter().rposition(ends_streams).map_or(0, |last| last + 1);
        entries[..ended].sort_by_key(|entry| !ends_streams(entry));
        InboxStep::Skip
    }

    pub fn review_call_windows(&mut self, core: &mut Core) {
        for &slot in &self.paused {
            let Some(admission) = &mut self.inboxes[slot].admission else { continue };
            let is_slow = mem::take(&mut admission.recent_calls) <= admission.call_window;
            if is_slow
                && admission.is_window_full()
                && !core.peers[slot].replies.are_over(core.config().send_queue.0)
            {
                admission.call_window *= 2;
            }
            admission.review_if_full(core);
        }
        self.resume(core);
    }

    /// Lets the senders go on for which there is room again, if a permit has been dropped or replies have left.
    #[inline]
    pub fn review_paused(&mut self, core: &mut Core) {
        if !self.paused.is_empty() && self.totals.take_fallen() | core.take_change_of_replies() {
            self.resume(core);
        }
    }

    /// Arranges for the worker's descriptor to become readable when a permit is dropped that a sender waits for.
    pub fn wake_on_permits(&mut self, core: &mut Core) {
        self.totals.set_awaited(!self.paused.is_empty());
        self.review_paused(core);
    }

    fn resume(&mut self, core: &mut Core) {
        let mut at = 0;
        while let Some(&slot) = self.paused.get(at) {
            if self.may_run_handlers(core, slot) {
                self.inboxes[self.paused.swap_remove(at)].is_paused = false;
                self.make_ready(core, slot);
            } else {
                at += 1;
            }
        }
    }
}
