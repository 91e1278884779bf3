//! How a handler learns that its caller no longer waits.
//!
//! A call that is not cancelled leaves no record at its receiver, and so costs nothing. The receiver remembers only the
//! cancelled ones. It cannot know whether such a call is still open, as the notice and the reply may cross. So the caller
//! tells it when to forget one: once the reply has come.
//!
//! The end of a session cancels all of its calls. An endpoint may get a new session, so each call has an [`Epoch`].

use foldhash::{HashMap, HashSet};

use crate::{
    protocol::{
        core::Core,
        ops::{Epoch, Op, OpId, Phase},
        peer::MAX_TRANSFERS,
        send::Outbound,
    },
    wire::frame::{CallNotice, Kind},
};

/// The [`arrival`](Op::arrival) of a call whose receiver has been told that it is cancelled.
const REPORTED: u64 = 2;

#[derive(Default)]
pub struct Cancellations {
    /// The ids of the cancelled calls that may still be open here, by their caller's slot.
    calls: HashMap<usize, HashSet<u64>>,
    epoch: Epoch,
    /// The epoch that began with the last end of a session in each slot.
    ends: HashMap<usize, Epoch>,
}

impl Cancellations {
    #[inline]
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn contains(&self, slot: usize, call: u64, epoch: Epoch) -> bool {
        self.ends.get(&slot).is_some_and(|&end| epoch < end)
            || self.calls.get(&slot).is_some_and(|calls| calls.contains(&call))
    }

    pub fn insert(&mut self, slot: usize, call: u64) {
        let calls = self.calls.entry(slot).or_default();
        if calls.len() < MAX_TRANSFERS {
            calls.insert(call);
        }
    }

    pub fn remove(&mut self, slot: usize, call: u64) {
        if self.calls.get_mut(&slot).is_some_and(|calls| calls.remove(&call) && calls.is_empty()) {
            self.calls.remove(&slot);
        }
    }

    pub(super) fn end_session(&mut self, slot: usize) {
        self.calls.remove(&slot);
        self.epoch.0 += 1;
        self.ends.insert(slot, self.epoch);
    }
}

fn send_notice(core: &mut Core, slot: usize, call: OpId, notice: CallNotice) {
    core.send_control(slot, Kind::Cancel, [call.0, notice as u64]);
}

/// Tells the receiver of a call that it is cancelled, unless its reply has begun to arrive. The call stays open.
pub fn report_cancellation(core: &mut Core, index: usize) {
    let op = &mut core.ops[index];
    if op.phase == Phase::Calling && op.arrival == 0 {
        op.arrival = REPORTED;
        let (slot, call) = (op.status.source.slot(), op.id());
        send_notice(core, slot, call, CallNotice::Cancelled);
    }
}

/// For a call that is about to be withdrawn.
pub fn report_withdrawal(core: &mut Core, outbound: &mut Outbound, index: usize) {
    let op = &core.ops[index];
    if !outbound.is_queued(op.transfer) {
        report_cancellation(core, index);
    } else if op.arrival == REPORTED {
        send_notice(core, op.status.source.slot(), op.id(), CallNotice::Ended);
    }
}

/// For the reply to a call that was cancelled. Gives the call if it is still open.
#[cold]
pub fn on_reply_to_cancelled(core: &mut Core, slot: usize, call: OpId) -> Option<&mut Op> {
    send_notice(core, slot, call, CallNotice::Ended);
    let source = core.peers[slot].endpoint;
    let op = core.ops.get(call);
    op.filter(|op| op.phase == Phase::Calling && op.status.source == source && op.arrival == REPORTED)
}
