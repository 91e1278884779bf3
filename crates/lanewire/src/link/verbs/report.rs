//! What the user learns of a session's verbs lanes: explanations, counters and changes.

use super::{Lane, Rdma, Verbs};
use crate::{
    link::{LaneStats, Reactor},
    transport::verbs::RdmaWork,
    wireup::{Choice, LocalResources, Role},
};

impl Lane {
    pub(super) fn name<'a>(&self, local: &'a LocalResources) -> &'a str {
        &local.ports.usable[usize::from(self.path.own.port)].resource.name
    }
}

impl Rdma<'_> {
    /// Tells the user if a lane that has worked is now down, or back.
    pub(super) fn announce(&mut self, number: u8) {
        let is_news = |lane: &&mut Lane| lane.has_worked && lane.is_announced == lane.fault.is_none();
        let Some(lane) = self.verbs.lane(number).filter(is_news) else { return };
        lane.is_announced = lane.fault.is_some();
        lane.failures += u64::from(lane.is_announced);
        let name = lane.name(&self.reactor.local).into();
        self.reactor.report_lane(self.peer, name, &lane.path.remote, lane.fault.clone());
    }
}

impl Verbs {
    /// The lanes that are in use or about to be, and those that are down.
    pub fn explain(&self, local: &LocalResources) -> (Vec<Choice>, Vec<Choice>) {
        let (mut lanes, mut faults) = (Vec::new(), Vec::new());
        for lane in &self.lanes {
            let choice = |reason: &str| Choice::refusal(lane.name(local), &lane.path.remote, reason);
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
    pub fn lane_stats(&self, blank: &LaneStats, reactor: &Reactor) -> impl Iterator<Item = LaneStats> {
        self.lanes.iter().filter(|lane| lane.has_worked || lane.fault.is_none()).map(|lane| {
            let work =
                lane.connection().map_or(lane.work, |id| lane.work.plus(reactor.network.adapters.work(id)));
            LaneStats {
                name: lane.name(&reactor.local).into(),
                reconnects: lane.reconnects,
                wire_sent: work.sent + work.written,
                wire_received: work.received + work.read,
                failures: lane.failures,
                is_up: lane.if_up().is_some(),
                rdma: Some(RdmaWork { sent: 0, received: 0, ..work }),
                ..blank.clone()
            }
        })
    }
}
