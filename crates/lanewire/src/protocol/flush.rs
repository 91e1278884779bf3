//! Hands a stream's bytes to its lanes, and keeps the timer of its flows.

use std::time::Duration;

use super::{Engine, close::SessionEvent, timers::Timer};
use crate::{os, transport::Outlet, wire::Malformed};

/// Setting the alarm costs a system call, so a flow's may come this much late. A busy flow needs none.
const SLACK: Duration = Duration::from_millis(1);

impl Engine {
    #[inline]
    pub(super) fn flush_if_urgent(&mut self, slot: usize, len: usize) {
        let Outlet::Stream(stream) = &mut self.peers[slot].outlet else { return };
        if !stream.is_urgent(len, self.schedule.polls) || self.flush(slot) {
            self.schedule_pump(slot);
        }
    }

    pub(super) fn flush_or_schedule(&mut self, slot: usize) {
        if self.flush(slot) {
            self.schedule_pump(slot);
        }
    }

    /// True if some bytes are left.
    pub(super) fn flush(&mut self, slot: usize) -> bool {
        let peer = &mut self.peers[slot];
        let Outlet::Stream(stream) = &mut peer.outlet else { return false };
        match stream.flush(&mut self.batch, &mut self.adapters) {
            Ok(has_written) => {
                let has_more = stream.is_behind();
                // Room in the outbox lets more be written.
                self.activity += u64::from(has_written && (has_more || peer.outbound.is_blocked));
                if has_written && !peer.listed.watched {
                    self.watch_health(slot);
                }
                self.time_flows(slot);
                has_more
            }
            Err((Some(lane), cause)) => {
                self.report(slot, SessionEvent::Broken(lane, cause));
                false
            }
            Err((None, cause)) => {
                self.on_verbs_carrier_failed(slot, &cause);
                true
            }
        }
    }

    pub(super) fn on_ack(&mut self, slot: usize, position: u64) -> Result<(), Malformed> {
        let Some(stream) = self.writer(slot) else { return Ok(()) };
        if !stream.outbox.acknowledge(position) {
            return Err(Malformed("it acknowledged bytes that were never sent"));
        }
        // It may come long after the last look, and only a look sheds the blocks that it frees.
        if stream.outbox.has_spares_to_shed() {
            self.watch_health(slot);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn time_flows(&mut self, slot: usize) {
        let Outlet::Stream(stream) = &mut self.peers[slot].outlet else { return };
        if let Some(due) = stream.deadline()
            && stream.timer_fd.is_none_or(|at| at > due + SLACK)
        {
            let at = due.max(os::now() + SLACK / 2);
            if let Some(later) = stream.timer_fd.replace(at) {
                self.timers.remove(later, Timer::Flows(slot));
            }
            // An alarm every millisecond would cost a busy worker a tenth of its time in a virtual machine.
            if self.schedule.is_unwatched {
                self.timers.add_unarmed(at, Timer::Flows(slot));
            } else {
                self.timers.add(at, Timer::Flows(slot));
            }
        }
    }

    pub(super) fn on_flow_timer(&mut self, slot: usize) {
        if self.writer(slot).and_then(|writer| writer.timer_fd.take()).is_some() {
            self.flush_or_schedule(slot);
        }
    }
}
