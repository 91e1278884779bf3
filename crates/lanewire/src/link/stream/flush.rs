//! Hands a stream's bytes to its lanes, and keeps the timer of its flows.

use std::{mem, time::Duration};

use super::StreamLink;
use crate::{
    link::{Reactor, close::LinkEvent, timers::LinkTimer},
    os::{
        self,
        poller::{Interest, Poller},
    },
    transport::stream::LaneId,
    wireup::Token,
};

/// Setting the timerfd costs a system call, so a flow's timer may fire this much late. A busy flow needs none.
const SLACK: Duration = Duration::from_millis(1);

impl StreamLink {
    pub(in crate::link) fn flush_or_schedule(&mut self, reactor: &mut Reactor) {
        if self.flush(reactor) {
            reactor.schedule_write(self.slot());
        }
    }

    /// True if some bytes are left.
    pub(in crate::link) fn flush(&mut self, reactor: &mut Reactor) -> bool {
        match self.writer.flush(&mut reactor.network.batch, &mut reactor.network.adapters) {
            Ok(has_written) => {
                let has_more = self.writer.is_behind();
                // Room in the outbox lets more be written.
                reactor.activity += u64::from(has_written && (has_more || self.is_blocked));
                if has_written && !self.is_watched {
                    self.watch_health(reactor);
                }
                self.time_flows(reactor);
                has_more
            }
            Err((Some(lane), cause)) => {
                reactor.report(self.slot(), LinkEvent::Broken(lane, cause));
                false
            }
            Err((None, cause)) => {
                if let Some(mut rdma) = self.rdma(reactor) {
                    rdma.on_carrier_failed(&cause);
                }
                true
            }
        }
    }

    /// Something valid has arrived on a lane.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn after_input(&mut self, lane: LaneId, has_control_to_send: bool, reactor: &mut Reactor) {
        if self.writer.revive(lane) {
            self.announce(lane, None, reactor);
            reactor.schedule_write(self.slot());
        } else if has_control_to_send {
            self.flush_or_schedule(reactor);
        } else if lane.is_udp() {
            self.time_flows(reactor);
        }
    }

    #[inline]
    fn time_flows(&mut self, reactor: &mut Reactor) {
        if let Some(due) = self.writer.deadline()
            && self.flow_timer.is_none_or(|at| at > due + SLACK)
        {
            let (at, timer) = (due.max(os::now() + SLACK / 2), LinkTimer::Flows(self.slot()));
            if let Some(later) = self.flow_timer.replace(at) {
                reactor.timers.remove(later, timer);
            }
            // A timerfd that fires every millisecond would cost a busy worker a tenth of its time in a virtual machine.
            if reactor.polled.is_unwatched() {
                reactor.timers.add_unarmed(at, timer);
            } else {
                reactor.timers.add(at, timer);
            }
        }
    }

    pub(in crate::link) fn on_flow_timer(&mut self, reactor: &mut Reactor) {
        if self.flow_timer.take().is_some() {
            self.writer.release_paced(os::now());
            self.flush_or_schedule(reactor);
        }
    }

    /// Asks the poller to report room in the connections that are full.
    pub(in crate::link) fn await_room(&mut self, poller: &Poller) {
        for rail in 0..self.rails.len() {
            let token = Token::Connection(self.slot(), rail).bits();
            if let Some(sender) =
                self.sender(rail).filter(|sender| sender.has_backlog() && !sender.awaits_room)
            {
                sender.awaits_room = poller.change(&*sender.socket, token, Interest::ReadWrite).is_ok();
            }
        }
    }

    pub(in crate::link) fn stop_awaiting_room(&mut self, rail: usize, reactor: &mut Reactor) {
        let token = Token::Connection(self.slot(), rail).bits();
        if let Some(sender) = self.sender(rail)
            && mem::take(&mut sender.awaits_room)
        {
            let _ = reactor.poller.change(&*sender.socket, token, Interest::Read);
            // A worker that was about to sleep must prepare for that again.
            reactor.activity += 1;
        }
    }
}
