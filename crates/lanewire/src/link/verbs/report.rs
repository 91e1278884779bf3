//! What the user learns of a session's verbs lanes: explanations, counters and changes.

use super::{Lane, Rdma, State, Verbs, trials::ADVICE};
use crate::{
    link::{LaneStats, Reactor},
    transport::verbs::RdmaWork,
    wire::verbs::MAX_LANES,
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
        let is_news = |lane: &&mut Lane| {
            lane.is_first() && lane.has_worked && lane.is_announced == lane.fault.is_none()
        };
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
        for lane in self.lanes.iter().filter(|lane| lane.is_first()) {
            let choice = |reason: &str| Choice::refusal(lane.name(local), &lane.path.remote, reason);
            match &lane.fault {
                Some(fault) if lane.has_worked => {
                    faults.push(choice(&format!("it is down, and is being probed: {fault}")))
                }
                Some(fault) => faults.push(choice(fault)),
                None if !self.is_awaited && self.lanes.iter().all(|lane| !lane.has_worked) => {
                    faults.push(choice(&format!(
                        "the other port does not answer yet, and is still being tried; {ADVICE}"
                    )))
                }
                None => {
                    let mut reason = lane.path.reason.to_owned();
                    if let Some(code) = lane.mtu_limit {
                        reason += &format!(
                            "; the path drops packets above {} bytes, so check the switches' MTU",
                            128 << code
                        );
                    }
                    lanes.push(Choice { roles: Role::of_verbs(lanes.is_empty()), ..choice(&reason) })
                }
            }
        }
        (lanes, faults)
    }

    /// The lanes that have carried something, or may.
    pub fn lane_stats(&self, blank: &LaneStats, reactor: &Reactor) -> impl Iterator<Item = LaneStats> {
        let is_used =
            |lane: &&Lane| lane.has_worked || (lane.fault.is_none() && !matches!(lane.state, State::Idle));
        self.lanes.iter().filter(|lane| lane.is_first()).filter(is_used).map(|lane| {
            let pairs = self.lanes.iter().filter(|pair| pair.number % MAX_LANES as u8 == lane.number);
            let work = pairs.fold(RdmaWork::default(), |sum, pair| {
                let current = pair.connection().map(|id| reactor.network.adapters.work(id));
                sum.plus(pair.work).plus(current.unwrap_or_default())
            });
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
