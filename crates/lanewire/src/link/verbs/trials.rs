//! Finds out whether a new connection's path works, without waiting seconds for the adapter to give up.
//!
//! The dialler sends a short packet, and then packets of the full MTU. If the short one gets no answer, other ports are
//! tried. If only the long ones are lost, a switch has a smaller MTU than the hosts, and the next smaller one is tried.

use std::time::{Duration, Instant};

use super::{Lane, Rdma, State};
use crate::os;

/// A path that works answers within microseconds. After this long the other paths are tried.
const ANSWER_TIME: Duration = Duration::from_millis(25);
/// After this long, full packets count as dropped, and wireup no longer waits for verbs if it has another transport.
pub const PATIENCE: Duration = Duration::from_millis(200);

pub const ADVICE: &str =
    "check the cables, and that both sides have the right LANEWIRE_GID_INDEX and LANEWIRE_PARTITION";

impl Lane {
    pub(super) fn mtu_bytes(&self) -> usize {
        128 << self.mtu
    }
}

impl Rdma<'_> {
    pub(super) fn start_trial(&mut self, number: u8) {
        let Some(lane) = self.verbs.lane(number) else { return };
        let State::Untried { id, since, .. } = lane.state else { return };
        if let Err(cause) = self.reactor.network.adapters.builder(id).probe_path(lane.mtu_bytes()) {
            return self.on_post_failed(number, &cause);
        }
        self.maintain_at(since + ANSWER_TIME);
        self.maintain_at(since + PATIENCE);
        self.watch();
    }

    pub(super) fn review_trials(&mut self, now: Instant) {
        for at in 0..if self.verbs.is_dialler { self.verbs.lanes.len() } else { 0 } {
            let lane = &self.verbs.lanes[at];
            let (number, State::Untried { since, has_answered, .. }) = (lane.number, &lane.state) else {
                continue;
            };
            if *has_answered && now >= *since + PATIENCE {
                self.lower_mtu(number);
            } else if !has_answered && now >= *since + ANSWER_TIME {
                if !lane.has_worked && lane.failed_attempts < lane.quick_attempts() {
                    self.lose_lane(number, Some("the other port does not answer at once".into()), None);
                }
                self.wake_lanes();
            }
        }
    }

    /// Connects a lane anew with half its MTU, if it has carried only its short probe. False if that is not so.
    pub(super) fn lower_mtu(&mut self, number: u8) -> bool {
        let drops_long = |lane: &&mut Lane| {
            matches!(lane.state, State::Untried { has_answered: true, .. }) && lane.mtu > 1
        };
        let Some(&mut Lane { mtu, failed_attempts, .. }) = self.verbs.lane(number).filter(drops_long) else {
            return false;
        };
        os::log!(info, peer = self.verbs.label, "a verbs path drops packets of {} bytes", 128 << mtu);
        self.lose_lane(number, None, None);
        if let Some(lane) = self.verbs.lane(number) {
            (lane.mtu_limit, lane.failed_attempts, lane.state) =
                (Some(mtu - 1), failed_attempts, State::Down(Some(os::now())));
        }
        self.maintain_at(os::now());
        true
    }
}
