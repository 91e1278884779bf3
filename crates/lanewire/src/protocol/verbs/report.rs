//! What the user learns of a session's verbs lanes: explanations, counters and changes.

use super::{Lane, State};
use crate::{
    os,
    protocol::{Engine, LaneChange, LaneStats, Notice},
    transport::verbs::RdmaWork,
    wireup::{Choice, Role},
};

impl Engine {
    fn lane_name(&self, lane: &Lane) -> &str {
        &self.local.ports.usable[usize::from(lane.path.own.port)].resource.name
    }

    fn lanes_of(&self, slot: usize) -> impl Iterator<Item = &Lane> {
        self.peers[slot].session.verbs.iter().flat_map(|verbs| &verbs.lanes)
    }

    /// The lanes that are in use or about to be, and those that are down.
    pub(in crate::protocol) fn explain_verbs(&self, slot: usize) -> (Vec<Choice>, Vec<Choice>) {
        let (mut lanes, mut faults) = (Vec::new(), Vec::new());
        for lane in self.lanes_of(slot) {
            let choice = |reason: &str| Choice::refusal(self.lane_name(lane), &lane.path.remote, reason);
            match &lane.fault {
                Some(fault) if lane.has_worked => {
                    faults.push(choice(&format!("it is down, and is being probed: {fault}")))
                }
                Some(fault) => faults.push(choice(fault)),
                None => {
                    lanes.push(Choice { roles: Role::of_verbs(lanes.is_empty()), ..choice(lane.path.reason) })
                }
            }
        }
        (lanes, faults)
    }

    /// The lanes that have carried something, or may.
    pub(in crate::protocol) fn verbs_stats(&self, slot: usize) -> Vec<LaneStats> {
        let stats = |lane: &Lane| {
            let work = lane.connection().map_or(lane.work, |id| lane.work.plus(self.adapters.work(id)));
            LaneStats {
                name: self.lane_name(lane).into(),
                peer: Some(self.peers[slot].endpoint),
                reconnects: lane.reconnects,
                wire_sent: work.sent + work.written,
                wire_received: work.received + work.read,
                failures: lane.failures,
                is_up: matches!(lane.state, State::Up(_)),
                rdma: Some(RdmaWork { sent: 0, received: 0, ..work }),
                ..LaneStats::default()
            }
        };
        self.lanes_of(slot).filter(|lane| lane.has_worked || lane.fault.is_none()).map(stats).collect()
    }

    pub(super) fn trace_connected(&self, slot: usize, number: u8) {
        let lane = self.lanes_of(slot).find(|lane| lane.number == number).map(|lane| self.lane_name(lane));
        os::log!(info, peer = self.peers[slot].label(), lane, "connected");
    }

    /// Tells the user if a lane that has worked is now down, or back.
    pub(super) fn announce_verbs(&mut self, slot: usize, number: u8) {
        let Some(lane) = self.verbs(slot).and_then(|verbs| verbs.lane(number)) else { return };
        let is_up = lane.fault.is_none();
        if !lane.has_worked || lane.is_announced != is_up {
            return;
        }
        (lane.is_announced, lane.failures) = (!is_up, lane.failures + u64::from(!is_up));
        let Some(lane) = self.lanes_of(slot).find(|lane| lane.number == number) else { return };
        let change = LaneChange {
            peer: self.peers[slot].endpoint,
            lane: self.lane_name(lane).into(),
            remote: lane.path.remote.clone(),
            is_up,
            reason: lane.fault.clone().unwrap_or_else(|| "it answers again".into()),
        };
        os::log!(info, peer = self.peers[slot].label(), "{change}");
        self.notify(Notice::Lane(Box::new(change)));
    }
}
