//! Keeps a session's verbs lanes: probes them, elects the one that carries the stream, and gives up those that fail.

use std::{
    io, mem,
    time::{Duration, Instant},
};

use super::{Lane, Rdma, State, Verbs, rdma_ops::LATE_PACKET_TIME};
use crate::{
    error::ErrorKind,
    link::{Link, Loss, NoHandlers, Protocol, Reactor, timers::LinkTimer},
    os,
    transport::verbs::{Purpose, RdmaOp},
    wire::verbs::LaneEvent,
};

/// A lane that fails sooner than this after it has come up may be flapping.
const SETTLING_TIME: Duration = Duration::from_secs(10);
/// An adapter may need this long to report a failure, however short the peer timeout is.
const LEAST_STALL: Duration = Duration::from_secs(2);

/// Does what a session's lanes were waiting for a time to do.
pub fn maintain(protocol: &mut impl Protocol, slot: usize, now: Instant) {
    // A request must not count as late while its completion lies ready.
    super::drain_whole(protocol, &mut NoHandlers);
    let Some(mut rdma) = protocol.find(slot).and_then(|(link, reactor)| link.rdma(reactor)) else { return };
    rdma.verbs.ops.release_held(|_, until| until <= now);
    rdma.verbs.offers.expire(now).inspect(|&at| rdma.maintain_at(at));
    rdma.review_trials(now);
    rdma.review_stalls(now);
    rdma.stop_awaiting();
    protocol.on_rdma_progress(slot);
    if let Some(loss) = protocol.find(slot).and_then(|(link, reactor)| redial_or_give_up(link, now, reactor))
    {
        protocol.on_loss(slot, loss);
    }
}

fn redial_or_give_up(link: &mut Link, now: Instant, reactor: &mut Reactor) -> Option<Loss> {
    let mut rdma = link.rdma(reactor)?;
    rdma.dial_lanes(now);
    let verbs = &*rdma.verbs;
    let has_worked = verbs.lanes.iter().any(|lane| lane.has_worked);
    let is_overdue = verbs.down_since.is_some_and(|since| now - since >= rdma.reactor.silence_limit());
    let is_given_up = |lane: &Lane| match has_worked {
        true => is_overdue && lane.fault.is_some() && !matches!(lane.state, State::Proposed(..)),
        false => lane.failed_attempts >= lane.quick_attempts() + lane.choices.len() as u32,
    };
    // Only the dialler gives up. To the other side, the dialler may just be stopped.
    if !verbs.is_dialler
        || rdma.writer.has_carriers()
        || rdma.is_up()
        || !verbs.lanes.iter().filter(|lane| lane.is_first()).all(is_given_up)
    {
        return None;
    }
    let faults = verbs.explain(&rdma.reactor.local).1;
    link.stream_mut()?.flush(reactor);
    let reasons: String = faults.iter().map(|fault| format!("\n  {fault}")).collect();
    let (kind, what) = match has_worked {
        true => (ErrorKind::PeerLost, "is lost: no verbs lane came back within LANEWIRE_PEER_TIMEOUT"),
        false => (ErrorKind::Unreachable, "cannot be reached by verbs"),
    };
    link.session.explanation.refusals.extend(faults);
    Some(Loss::cut_off(link.error(kind, &format!("{what}, and the settings allow no tcp or udp:{reasons}"))))
}

impl Rdma<'_> {
    fn probe_lane(&mut self, number: u8) {
        if let Some(id) = self.verbs.lane(number).and_then(|lane| lane.if_up())
            && let Err(cause) = self.reactor.network.adapters.builder(id).probe()
        {
            self.on_post_failed(number, &cause);
        }
        self.watch();
    }

    /// An adapter that has been reset may complete nothing, and report nothing. So a timer watches what is outstanding.
    #[inline]
    pub(super) fn watch(&mut self) {
        if self.verbs.watched_until.is_none() {
            let at = os::now() + self.stall_limit() / 4;
            self.verbs.watched_until = Some(at);
            self.maintain_at(at);
        }
    }

    /// Longer than the adapter's own retries, which the specification lets take four times their nominal time.
    fn stall_limit(&self) -> Duration {
        self.reactor.silence_limit().max(LEAST_STALL)
    }

    fn review_stalls(&mut self, now: Instant) {
        if self.verbs.watched_until.take_if(|at| *at <= now).is_none() {
            return;
        }
        let limit = self.stall_limit();
        for at in 0..self.verbs.lanes.len() {
            let (lane, adapters) = (&mut self.verbs.lanes[at], &mut self.reactor.network.adapters);
            let Some(id) = lane.connection().filter(|&id| adapters.builder(id).awaits_completion()) else {
                lane.stall = None;
                continue;
            };
            let (number, activity, builder) = (lane.number, adapters.activity(id), adapters.builder(id));
            lane.stall.take_if(|(_, completed, _)| *completed != builder.completed());
            let (since, _, activity_then) = *lane.stall.get_or_insert((now, builder.completed(), activity));
            if now - since < limit {
                self.watch();
                continue;
            }
            let reason = format!("a request has not completed for {:.1} s", limit.as_secs_f32());
            if activity == activity_then {
                builder.device.fail(reason.clone());
            }
            self.lose_lane(number, Some(reason), None);
        }
    }

    /// Asks the peer's adapter for an answer. False if no lane is up.
    pub(in crate::link) fn probe(&mut self, now: Instant) -> bool {
        self.verbs.probed_at = Some(now);
        self.best_lane().map(|number| self.probe_lane(number)).is_some()
    }

    /// Unsignalled sends would hold their buffers, and hide a failure, for as long as their lane is idle.
    pub(in crate::link) fn probe_unsignalled(&mut self) {
        for at in 0..self.verbs.lanes.len() {
            let (lane, adapters) = (&self.verbs.lanes[at], &mut self.reactor.network.adapters);
            if lane.if_up().is_some_and(|id| adapters.builder(id).has_unsignalled()) {
                self.probe_lane(lane.number);
            }
        }
        self.watch();
    }

    /// A work request has completed on a lane, or a send `has_come`. True if the lane has come up by that.
    #[inline]
    pub(super) fn confirm_lane(&mut self, number: u8, has_come: bool) -> bool {
        if let Some(at) = self.verbs.probed_at.take() {
            self.verbs.proven_at = Some(at);
        }
        let Some(lane) = self.verbs.lane(number) else { return false };
        let State::Untried { id, ref mut has_answered, .. } = lane.state else { return false };
        if !has_come && !self.reactor.network.adapters.builder(id).is_idle() {
            *has_answered = true;
            return false;
        }
        lane.state = State::Up(id);
        self.on_lane_up(number);
        true
    }

    #[cold]
    fn on_lane_up(&mut self, number: u8) {
        self.verbs.down_since = None;
        self.verbs.ops.release_held(|lane, _| lane == number);
        let Some(lane) = self.verbs.lanes.iter_mut().find(|lane| lane.number == number) else { return };
        let had_worked = mem::replace(&mut lane.has_worked, true);
        (lane.failed_attempts, lane.fault, lane.reconnects) =
            (0, None, lane.reconnects + u64::from(had_worked));
        lane.up_since = Some(os::now());
        if lane.is_first() {
            // The peer opened them only to the ports that had lanes then, and its device may have been reset.
            self.verbs.windows.forget();
            if !had_worked {
                os::log!(info, peer = self.verbs.label, lane = lane.name(&self.reactor.local), "connected");
            }
        }
        if self.verbs.has_bulk {
            self.add_pairs();
        }
        self.announce(number);
        self.elect_lane();
        self.stop_awaiting();
    }

    /// The best lane carries the stream. Where there is none, the stream's other lanes do.
    fn elect_lane(&mut self) {
        self.writer.set_verbs_carrier(self.verbs.lanes.iter().find_map(Lane::if_up));
        self.reactor.activity += 1;
        self.reactor.schedule_write(self.peer.slot());
    }

    /// Wireup has ended once a lane is up. With tcp or udp, it also has once every path has been tried, or has had its time.
    pub(super) fn stop_awaiting(&mut self) {
        let is_hopeful = |lane: &Lane| (lane.failed_attempts as usize) < lane.choices.len().max(1);
        let is_late = self.verbs.awaited_until.is_some_and(|at| at <= os::now());
        let has_failed = !self.verbs.lanes.is_empty() && !self.verbs.lanes.iter().any(is_hopeful);
        if self.verbs.is_awaited && (self.is_up() || (self.writer.has_carriers() && (is_late || has_failed)))
        {
            self.verbs.is_awaited = false;
            self.reactor.activity += 1;
            self.reactor.schedule_write(self.peer.slot());
        }
    }

    /// The lane that carries the stream has refused a send.
    #[cold]
    pub(in crate::link) fn on_carrier_failed(&mut self, cause: &io::Error) {
        if let Some(number) = self.best_lane() {
            self.on_post_failed(number, cause);
        }
    }

    #[cold]
    pub(super) fn on_post_failed(&mut self, number: u8, cause: &io::Error) {
        self.lose_lane(number, Some(format!("the adapter refused a request: {cause}")), None);
    }

    pub(in crate::link) fn lose_all_lanes(&mut self, reason: &str) {
        for at in 0..self.verbs.lanes.len() {
            if self.verbs.lanes[at].connection().is_some() {
                self.lose_lane(self.verbs.lanes[at].number, Some(reason.into()), None);
            }
        }
    }

    /// Gives up a lane's connection, and tells the peer. Without a reason, the path is sound. `culprit` is the RDMA
    /// operation that made the connection fail.
    #[cold]
    pub(super) fn lose_lane(&mut self, number: u8, reason: Option<String>, culprit: Option<Purpose>) {
        if let Some(lane) = self.verbs.lane(number) {
            let (attempt, adapters) = (lane.attempt, &mut self.reactor.network.adapters);
            let has_failed =
                lane.connection().is_some_and(|id| adapters.builder(id).device.failure().is_some());
            let event = match reason.clone() {
                Some(reason) if has_failed => LaneEvent::Reset(reason),
                reason => LaneEvent::Down(reason),
            };
            self.send_note(number, attempt, event);
            self.drop_connection(number, reason, culprit);
        }
    }

    pub(super) fn drop_connection(&mut self, number: u8, reason: Option<String>, culprit: Option<Purpose>) {
        let (now, is_dialler) = (os::now(), self.verbs.is_dialler);
        let Some(lane) = self.verbs.lane(number) else { return };
        let connection = lane.connection();
        lane.failed_attempts += u32::from(lane.if_up().is_none());
        let is_fault = reason.is_some();
        if let Some(since) = lane.up_since.take().filter(|_| is_fault) {
            lane.early_failures = if now - since < SETTLING_TIME { lane.early_failures + 1 } else { 0 };
        }
        (lane.fault, lane.stall) = (reason.or(lane.fault.take()), None);
        let pause = if is_fault || lane.failed_attempts != 0 { lane.pause() } else { Duration::ZERO };
        let retry_at = is_dialler.then(|| now + pause);
        lane.state = State::Down(retry_at);
        if let Some(id) = connection {
            lane.work = lane.work.plus(self.reactor.network.adapters.work(id));
            if !self.reactor.network.adapters.builder(id).is_flushed() {
                self.verbs.ops.unflushed.on_connection_lost();
            }
            if self.verbs.ops.take_back(number, self.reactor.network.adapters.stop(id), culprit) {
                self.maintain_at(os::now() + LATE_PACKET_TIME);
            }
            self.verbs.offers.on_lane_lost(number, culprit);
            if let Some(Purpose::Access(_)) = culprit {
                self.verbs.windows.forget();
            }
            self.reactor.timers.add(now, LinkTimer::Adapters);
        }
        self.announce(number);
        if is_fault {
            self.wake_lanes();
        }
        if !self.is_up() && self.verbs.down_since.is_none() {
            self.verbs.down_since = Some(now);
            self.maintain_at(now + self.reactor.silence_limit());
        }
        // The operations that this has ended must wait for the end of the turn.
        self.maintain_at(now);
        retry_at.inspect(|&at| self.maintain_at(at));
        self.elect_lane();
        self.stop_awaiting();
    }
}

impl Verbs {
    /// For a session that ends. No adapter touches a buffer of its transfers after this.
    pub fn close(&self, reactor: &mut Reactor) {
        self.lanes.iter().filter_map(Lane::connection).for_each(|id| drop(reactor.network.adapters.stop(id)));
        self.ops.running.values().for_each(RdmaOp::revoke);
        reactor.timers.add(os::now(), LinkTimer::Adapters);
    }
}
