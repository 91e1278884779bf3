//! Keeps a sender that stops in the middle of a long message from blocking the receives that take any source.
//!
//! Such a receive gives the message back and takes another sender's. Later ones pass the stalled sender over while
//! others have a message for them. Each sender's own messages still match in order.

use std::{mem, time::Duration};

use super::{FIRST_RESERVED, Inbounds, Tagged};
use crate::{
    link::Review,
    message::{Endpoint, Pattern},
    protocol::{
        core::Core,
        ops::{Op, Phase},
        receive::Body,
    },
};

/// A sender from which nothing comes between two checks counts as stalled.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Raw receives keep their match, as MPI's rules have no way to undo one.
pub fn takes_any_sender(op: &Op) -> bool {
    let is_claim = op.order == 0;
    op.pattern.source == Endpoint::ANY && op.pattern.channel < FIRST_RESERVED && !is_claim && !op.is_raw()
}

fn may_change_sender(op: &Op) -> bool {
    op.phase == Phase::Receiving && takes_any_sender(op)
}

/// For a receive whose payload has been asked for.
#[inline]
pub fn watch(core: &mut Core, index: usize) {
    if may_change_sender(&core.ops[index]) {
        core.reactor.timers.review_after(Review::StalledTransfers, || CHECK_INTERVAL);
    }
}

fn is_stalled(core: &Core, inbound: &Inbounds, source: Endpoint, or_pinged: bool) -> bool {
    core.peer(source).is_some_and(|peer| inbound[source.slot()].is_stalled(peer, or_pinged))
}

/// Senders often stop together, as when their host does. All with an unfinished message count as stalled until they
/// answer, or a receive would wait for each in turn.
fn ping_all(core: &mut Core, inbound: &mut Inbounds) {
    core.slots().into_iter().for_each(|slot| inbound[slot].ping(core));
}

/// A receive that times out in the middle of a message counts as a stall of its sender.
pub fn before_timeout(core: &mut Core, inbound: &mut Inbounds, index: usize) {
    let op = &core.ops[index];
    if may_change_sender(op) && inbound[op.status.source.slot()].note_stall(op.transfer) {
        ping_all(core, inbound);
    }
}

impl<L: ?Sized> Tagged<L> {
    /// The position of the message to take, given that of the oldest that matches.
    #[inline]
    pub(super) fn choose(
        &mut self,
        core: &Core,
        inbound: &Inbounds,
        pattern: &Pattern,
        oldest: usize,
    ) -> usize {
        let arrival = self.unmatched.at(oldest);
        let (source, is_unfinished) = (arrival.status.source, matches!(arrival.body, Body::Transfer(_)));
        if is_unfinished && pattern.source == Endpoint::ANY && is_stalled(core, inbound, source, true) {
            // The answer of a sender that was pinged may just not have been read yet.
            let mut find = |pinged| self.find_except(pattern, |it| is_stalled(core, inbound, it, pinged));
            return find(true).or_else(|| find(false)).unwrap_or(oldest);
        }
        oldest
    }

    #[cold]
    fn find_except(&mut self, pattern: &Pattern, is_passed_over: impl Fn(Endpoint) -> bool) -> Option<usize> {
        // This search also puts the messages that were given back in order.
        self.unmatched.find(pattern)?;
        let is_ready = |status| pattern.matches(status) && !is_passed_over(status.source);
        let order = self.unmatched.iter().find(|arrival| is_ready(&arrival.status))?.order;
        self.unmatched.position_of(order)
    }

    pub fn check_stalled_transfers(&mut self, core: &mut Core, inbound: &mut Inbounds) {
        let mut has_pinged = false;
        for index in core.ops.indexes() {
            let op = &core.ops[index];
            let (slot, id) = (op.status.source.slot(), op.transfer);
            if may_change_sender(op)
                && inbound[slot]
                    .get_mut(id)
                    .is_some_and(|it| it.has_stalled_at(core.peers[slot].link.read_position()))
            {
                // Senders that have answered since the last check must stay eligible, so they are asked once for each
                // stall.
                if inbound[slot].note_stall(id) && !mem::replace(&mut has_pinged, true) {
                    ping_all(core, inbound);
                }
                self.change_sender(core, inbound, index);
            }
            watch(core, index);
        }
    }

    fn change_sender(&mut self, core: &mut Core, inbound: &mut Inbounds, index: usize) {
        let op = &core.ops[index];
        let (status, room) = (op.status, if op.allocates { usize::MAX } else { op.sink.len() });
        if self.find_except(&op.pattern, |it| is_stalled(core, inbound, it, true)).is_none() {
            return;
        } else if status.len > room {
            // It cannot be given back, as its sender has been asked only for the bytes that fit.
            let error = core
                .timed_out(status.source, "a message that does not fit the buffer stalled, and was dropped");
            self.withdraw(core, inbound, index);
            return core.fail(index, error.with_status(status));
        }
        let id = op.transfer;
        let Some(transfer) = inbound[status.source.slot()].get(id) else { return };
        // No other receive may have taken a later message of the sender, which would then have overtaken this one.
        let later = core.peers[status.source.slot()].counters.messages_received() - transfer.number();
        let waiting =
            self.unmatched.sent_by(status.source).filter(|arrival| arrival.order > op.arrival).count();
        let keeps_order = op.order == self.last_receive || later == waiting as u64;
        if keeps_order && inbound[status.source.slot()].redirect(core, id).is_some_and(|it| it.allocate()) {
            self.withdraw(core, inbound, index);
            self.repost(core, inbound, index);
        }
    }
}
