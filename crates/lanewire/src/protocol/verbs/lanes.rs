//! Keeps a session's verbs lanes: probes them, elects the one that carries the stream, and gives up those that fail.

use std::{io, mem, time::Instant};

use super::{Lane, State, Verbs, rdma_ops::LATE_PACKET_TIME};
use crate::{
    error::ErrorKind,
    os,
    protocol::{Engine, timers::Timer},
    transport::verbs::Purpose,
    wire::verbs::LaneEvent,
};

impl Engine {
    #[inline]
    pub(in crate::protocol) fn verbs(&mut self, slot: usize) -> Option<&mut Verbs> {
        self.peers.get_mut(slot)?.session.verbs.as_deref_mut()
    }

    pub(super) fn lane(&mut self, slot: usize, number: u8) -> Option<&mut Lane> {
        self.verbs(slot)?.lane(number)
    }

    /// Does what a session's lanes were waiting for a time to do.
    pub(in crate::protocol) fn maintain_verbs(&mut self, slot: usize, now: Instant) {
        self.verbs(slot).into_iter().for_each(|verbs| verbs.release_held(|_, until| until <= now));
        self.complete_rdma(slot);
        self.dial_lanes(slot, now);
        let (silence_limit, has_other) =
            (self.silence_limit(), self.writer(slot).is_some_and(|writer| writer.has_carriers()));
        // Only the dialler gives up. To the other side, it may just be stopped.
        let may_give_up = !has_other && self.peers.get(slot).is_some_and(|peer| peer.session.is_dialler);
        let Some(verbs) = self.verbs(slot).filter(|verbs| may_give_up && !verbs.is_up()) else { return };
        let has_worked = verbs.lanes.iter().any(|lane| lane.has_worked);
        let is_overdue = verbs.down_since.is_some_and(|since| now - since >= silence_limit);
        let is_given_up = |lane: &Lane| match has_worked {
            true => is_overdue && lane.fault.is_some() && !matches!(lane.state, State::Proposed(..)),
            false => lane.failed_attempts as usize >= lane.choices.len(),
        };
        if verbs.lanes.iter().all(is_given_up) {
            self.give_up_verbs(slot, has_worked);
        }
    }

    fn give_up_verbs(&mut self, slot: usize, has_worked: bool) {
        self.flush(slot);
        let faults = self.explain_verbs(slot).1;
        let reasons: String = faults.iter().map(|fault| format!("\n  {fault}")).collect();
        let (kind, what) = match has_worked {
            true => (ErrorKind::PeerLost, "is lost: no verbs lane came back within LANEWIRE_PEER_TIMEOUT"),
            false => (ErrorKind::Unreachable, "cannot be reached by verbs"),
        };
        self.peers[slot].session.explanation.refusals.extend(faults);
        let error =
            self.peers[slot].error(kind, &format!("{what}, and the settings allow no tcp or udp:{reasons}"));
        self.end_cut_off(slot, error);
    }

    pub(super) fn probe_lane(&mut self, slot: usize, number: u8) {
        if let Some(&mut Lane { state: State::Untried(id) | State::Up(id), .. }) = self.lane(slot, number)
            && let Err(cause) = self.adapters.builder(id).probe()
        {
            self.on_post_failed(slot, number, &cause);
        }
    }

    /// Asks the peer's adapter for an answer. False if no lane is up.
    pub(in crate::protocol) fn probe_verbs(&mut self, slot: usize, now: Instant) -> bool {
        let Some(verbs) = self.verbs(slot) else { return false };
        verbs.probed_at = Some(now);
        let number = verbs.lanes.iter().find(|lane| lane.if_up().is_some()).map(|lane| lane.number);
        number.map(|number| self.probe_lane(slot, number)).is_some()
    }

    /// Sends that asked for no completion would hold their buffers, and hide a failure, for as long as the lane is idle.
    pub(in crate::protocol) fn check_verbs(&mut self, slot: usize) {
        for at in 0..self.verbs(slot).map_or(0, |verbs| verbs.lanes.len()) {
            let lane = self.verbs(slot).map(|verbs| (verbs.lanes[at].number, verbs.lanes[at].if_up()));
            if let Some((number, Some(id))) = lane
                && self.adapters.builder(id).has_unsignalled()
            {
                self.probe_lane(slot, number);
            }
        }
    }

    /// Something has passed on a lane.
    #[inline]
    pub(super) fn confirm_lane(&mut self, slot: usize, number: u8) {
        let Some(verbs) = self.verbs(slot) else { return };
        if let Some(at) = verbs.probed_at.take() {
            verbs.proven_at = Some(at);
        }
        if let Some(lane) = verbs.lane(number)
            && let State::Untried(id) = lane.state
        {
            lane.state = State::Up(id);
            self.on_lane_up(slot, number);
        }
    }

    #[cold]
    fn on_lane_up(&mut self, slot: usize, number: u8) {
        let Some(verbs) = self.verbs(slot) else { return };
        verbs.down_since = None;
        verbs.release_held(|lane, _| lane == number);
        let Some(lane) = verbs.lane(number) else { return };
        let had_worked = mem::replace(&mut lane.has_worked, true);
        (lane.failed_attempts, lane.fault, lane.reconnects) =
            (0, None, lane.reconnects + u64::from(had_worked));
        if !had_worked {
            // They were opened only to the ports that had lanes then.
            verbs.forget_windows();
            self.trace_connected(slot, number);
        }
        self.announce_verbs(slot, number);
        self.elect_lane(slot);
        self.stop_awaiting(slot);
        self.complete_rdma(slot);
    }

    /// The best lane carries the stream. Where there is none, the session's other lanes do.
    fn elect_lane(&mut self, slot: usize) {
        let best = self.verbs(slot).and_then(|verbs| verbs.lanes.iter().find_map(Lane::if_up));
        if let Some(writer) = self.writer(slot) {
            writer.set_verbs_carrier(best);
        }
        self.activity += 1;
        self.schedule_pump(slot);
    }

    /// Wireup has ended once no lane is on its first try. Without other lanes, one of them must also be up.
    pub(super) fn stop_awaiting(&mut self, slot: usize) {
        let has_other = self.writer(slot).is_some_and(|writer| writer.has_carriers());
        let is_trying = |lane: &Lane| !lane.has_worked && lane.failed_attempts == 0;
        if let Some(verbs) = self.verbs(slot).filter(|verbs| has_other || verbs.is_up()) {
            verbs.is_awaited &= verbs.lanes.iter().any(is_trying);
            self.schedule_pump(slot);
        }
    }

    #[cold]
    pub(in crate::protocol) fn on_verbs_carrier_failed(&mut self, slot: usize, cause: &io::Error) {
        let lane = self.verbs(slot).and_then(|verbs| verbs.lanes.iter().find(|lane| lane.if_up().is_some()));
        if let Some(number) = lane.map(|lane| lane.number) {
            self.on_post_failed(slot, number, cause);
        }
    }

    #[cold]
    pub(super) fn on_post_failed(&mut self, slot: usize, number: u8, cause: &io::Error) {
        self.lose_lane(slot, number, Some(format!("the adapter refused a request: {cause}")), None);
    }

    /// Gives up a lane's connection, and tells the peer. Without a reason, the path is sound.
    #[cold]
    pub(super) fn lose_lane(
        &mut self,
        slot: usize,
        number: u8,
        reason: Option<String>,
        culprit: Option<Purpose>,
    ) {
        if let Some(attempt) = self.lane(slot, number).map(|lane| lane.attempt) {
            self.tell(slot, number, attempt, LaneEvent::Down(reason.clone()));
            self.drop_connection(slot, number, reason, culprit);
        }
    }

    pub(super) fn drop_connection(
        &mut self,
        slot: usize,
        number: u8,
        reason: Option<String>,
        culprit: Option<Purpose>,
    ) {
        let (now, silence_limit, session) = (os::now(), self.silence_limit(), &mut *self.peers[slot].session);
        let Some(verbs) = session.verbs.as_deref_mut() else { return };
        let Some(lane) = verbs.lane(number) else { return };
        let connection = lane.connection();
        lane.failed_attempts += u32::from(lane.if_up().is_none());
        lane.fault = reason.or(lane.fault.take());
        let retry_at = session.is_dialler.then(|| now + lane.pause());
        lane.state = State::Down(retry_at);
        if let Some(id) = connection {
            lane.work = lane.work.plus(self.adapters.work(id));
            verbs.take_back(number, self.adapters.stop(id), culprit);
            self.timers.add(now, Timer::Adapters);
            if !verbs.held.is_empty() {
                self.timers.add(os::now() + LATE_PACKET_TIME, Timer::Verbs(slot));
            }
        }
        if !verbs.is_up() && verbs.down_since.is_none() {
            verbs.down_since = Some(now);
            self.timers.add(now + silence_limit, Timer::Verbs(slot));
        }
        // What this leaves to do must wait for the end of the turn.
        self.timers.add(now, Timer::Verbs(slot));
        retry_at.inspect(|&at| self.timers.add(at, Timer::Verbs(slot)));
        self.announce_verbs(slot, number);
        self.elect_lane(slot);
        self.stop_awaiting(slot);
    }

    /// For a session that ends. No adapter touches a buffer of its transfers after this.
    pub(in crate::protocol) fn drop_verbs(&mut self, slot: usize) {
        if let Some(verbs) = self.peers[slot].session.verbs.take() {
            verbs.lanes.iter().filter_map(Lane::connection).for_each(|id| drop(self.adapters.stop(id)));
            verbs.rdma_ops.values().for_each(|moving| moving.revoke());
            self.timers.add(os::now(), Timer::Adapters);
        }
    }
}
