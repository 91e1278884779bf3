//! Keeps a raw operation pending while a peer has its device memory mapped, as its caller may free that memory once it is done.
//!
//! However it has ended, it waits in [`Phase::Unmapping`], and a timer completes it again. A later flush waits behind it, as UCP
//! programs take a flush to mean that the sources of their puts are free.

use std::time::Duration;

use super::{OnComplete, Op, OpId, OpRef, Ops, Phase};
use crate::{
    link::{Timer, Timers},
    os::{self, cuda::RawExport},
};

/// The timer's interval grows from the first to the longest, as a peer that is slow may be stopped.
const FIRST_INTERVAL: Duration = Duration::from_micros(20);
const LONGEST_INTERVAL: Duration = Duration::from_millis(10);

impl Op {
    /// Ends its export, and says whether a peer still has its memory mapped.
    pub fn end_export(&mut self) -> bool {
        let Some(extra) = &mut self.extra else { return false };
        extra.export.take_if(|export| !export.end());
        extra.export.is_some()
    }
}

impl Ops {
    pub fn set_export(&mut self, index: usize, export: RawExport) {
        (self[index].extra().export, self.has_exported) = (Some(export), true);
    }

    /// For an operation that is to complete. True if it must not yet.
    #[cold]
    pub(super) fn hold_if_mapped(&mut self, at: OpRef, timers: &mut Timers) -> bool {
        let Op { id, status, phase, .. } = self.table[at];
        let is_flush = matches!(self.table[at].on_complete(), Some(OnComplete::Flush { reports: true, .. }));
        let mut earlier = self.unmapping.iter().take_while(|&&other| other != id);
        let is_behind = is_flush && earlier.any(|other| self[other.index()].status.source == status.source);
        let op = &mut self.table[at];
        if !(is_behind || op.end_export()) {
            self.unmapping.retain(|&other| other != id);
            return false;
        }
        // The timer takes the place of its deadline.
        let (timer, deadline) = (Timer::Op(id.index()), &mut op.extra().deadline);
        let last = deadline.take().inspect(|&(due, _)| timers.remove(due, timer));
        let interval = match last.filter(|_| phase == Phase::Unmapping) {
            Some((_, last)) => LONGEST_INTERVAL.min(last.saturating_add(last / 4)),
            None => FIRST_INTERVAL,
        };
        timers.add(deadline.insert((os::now() + interval, interval)).0, timer);
        if phase != Phase::Unmapping {
            op.phase = Phase::Unmapping;
            self.unmapping.push(id);
        }
        true
    }

    /// Waits until the oldest of them may complete, however long that takes, and gives it.
    pub fn await_unmapping(&mut self) -> Option<OpId> {
        let id = *self.unmapping.first()?;
        self[id.index()].extra().export = None;
        Some(id)
    }
}
