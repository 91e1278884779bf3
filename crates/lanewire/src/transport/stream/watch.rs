//! Detects that a lane has failed, and that it has recovered.
//!
//! A stopped or busy peer is silent on every lane. So a silent lane counts as down only once the peer has answered
//! on another.

use std::time::{Duration, Instant};

use super::{Carrier, Lane, LaneId, MAX_RAILS, Writer, lane::LaneState};

/// All lanes are probed once one has waited this long, plus four round trips, for an acknowledgement.
const QUIET: Duration = Duration::from_millis(200);
/// A peer has no usable lane once it has answered this many probes over TCP but none over UDP. A timeout
/// alone would also expire while the peer is stopped.
const OUTAGE_PROBES: u32 = 5;
/// About how long those probes take.
const OUTAGE_PROBE_TIME: Duration = Duration::from_millis(500);

/// A probe of all lanes, which tells a failed lane from a silent peer.
#[derive(Clone, Copy)]
pub struct ProbeRound {
    since: Instant,
    /// Whether the previous check found an answer on some lane. The other lanes have then had one more
    /// interval to answer.
    has_answer: bool,
}

/// The repeated probing of all lanes while only UDP flows may carry data, and all of them have long been
/// down.
#[derive(Clone, Copy)]
pub struct UdpOutage {
    asked_at: Instant,
    answers: u32,
}

#[derive(Default)]
pub struct HealthReport {
    pub needs_recheck: bool,
    /// Whether the stream has freed what a burst had grown.
    pub has_trimmed: bool,
    pub gone_down: Vec<LaneId>,
    /// Connections whose other end's kernel has stopped answering.
    pub timed_out: Vec<LaneId>,
    /// The peer answers over TCP, which may not carry data, but on no UDP flow.
    pub has_no_usable_lane: bool,
}

impl Writer {
    /// Checks the health of every lane. A flush must follow, as probes may have been queued.
    pub fn check_health(&mut self, now: Instant, silence_limit: Duration) -> HealthReport {
        let (mut report, mut quiet) = (HealthReport::default(), [Duration::ZERO; 2 * MAX_RAILS]);
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let (is_busy, quiet_for) = match &mut lane.carrier {
                Carrier::Tcp(sender) => {
                    let health = sender.health(now);
                    report.timed_out.extend((health.silent_for >= silence_limit).then_some(LaneId(index)));
                    (health.is_busy, health.quiet_for)
                }
                Carrier::Udp(link) => (link.flow.recovery.is_waiting(), link.flow.recovery.quiet_for(now)),
                Carrier::None => (false, Duration::ZERO),
            };
            report.needs_recheck |= is_busy;
            quiet[index] = quiet_for;
        }
        if !report.needs_recheck {
            report.has_trimmed = self.outbox.is_trim_due();
            self.lanes.iter_mut().filter(|_| report.has_trimmed).for_each(Lane::trim);
            self.outbox.shed_spares();
        }
        report.gone_down = self.advance_probe_round(now, &quiet);
        report.needs_recheck |= self.probe_round.is_some() || !report.gone_down.is_empty();
        for index in 0..self.lanes.len() {
            let is_needed = !LaneId(index).is_udp() || self.is_wanted(LaneId(index));
            let lane = &mut self.lanes[index];
            if is_needed && lane.exists() && !lane.is_up() {
                lane.probe(if let LaneState::Down(since) = lane.condition { since } else { now }, now);
                report.needs_recheck = true;
            }
        }
        report.has_no_usable_lane = self.check_udp_outage(now, silence_limit);
        report
    }

    /// Whether probing is under way, so that the next check may declare a lane down.
    pub fn is_probing(&self) -> bool {
        self.probe_round.is_some() || self.udp_outage.is_some()
    }

    /// Probes during an outage of all UDP flows. True if the peer has no usable lane.
    fn check_udp_outage(&mut self, now: Instant, silence_limit: Duration) -> bool {
        let is_long_down = |(index, lane): (usize, &Lane)| {
            LaneId(index).is_udp()
                && matches!(lane.condition, LaneState::Down(since) if now - since + OUTAGE_PROBE_TIME >= silence_limit)
        };
        let mut carriers = self.lanes.iter().enumerate().filter(|(_, lane)| lane.may_carry);
        if !(self.has_carriers() && self.verbs_carrier.is_none() && carriers.all(is_long_down)) {
            self.udp_outage = None;
            return false;
        }
        let answers = match self.udp_outage {
            None => 0,
            Some(outage) if self.lanes.iter().any(|lane| lane.acked_sent_at >= Some(outage.asked_at)) => {
                outage.answers + 1
            }
            Some(_) => return false,
        };
        self.udp_outage = Some(UdpOutage { asked_at: now, answers });
        for lane in &mut self.lanes {
            match &mut lane.carrier {
                Carrier::Udp(link) => link.flow.ping(),
                _ => lane.probe(now, now),
            }
        }
        answers >= OUTAGE_PROBES
    }

    /// Starts or advances a probe round, and returns the lanes that it found to be down.
    fn advance_probe_round(&mut self, now: Instant, quiet: &[Duration]) -> Vec<LaneId> {
        let is_suspect = |index: usize| {
            let lane = &self.lanes[index];
            self.is_wanted(LaneId(index))
                && !lane.is_down()
                && quiet[index] >= QUIET + 4 * lane.meter.round_trip()
        };
        let has_other_lane = self.lanes.iter().filter(|lane| lane.exists()).count() > 1;
        if !has_other_lane || !(0..self.lanes.len()).any(is_suspect) {
            self.probe_round = None;
            return Vec::new();
        }
        let ProbeRound { since, has_answer } =
            self.probe_round.unwrap_or(ProbeRound { since: now, has_answer: false });
        if !has_answer {
            self.lanes.iter_mut().for_each(|lane| lane.probe(since, now));
            let has_answer = self.lanes.iter().any(|lane| lane.exists() && lane.acked_sent_at >= Some(since));
            self.probe_round = Some(ProbeRound { since, has_answer });
            return Vec::new();
        }
        self.probe_round = None;
        let mut gone_down = Vec::new();
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let was_heard = lane.acked_sent_at >= Some(since) || 2 * quiet[index] < QUIET.min(now - since);
            if lane.exists() && !lane.is_down() && !was_heard {
                lane.condition = LaneState::Down(now);
                gone_down.push(LaneId(index));
            }
        }
        self.update_active();
        gone_down
    }

    /// Called when something has been received on a lane. Marks the lane as up if that shows it to work, and
    /// returns whether its state changed.
    #[inline]
    pub fn revive(&mut self, id: LaneId) -> bool {
        let lane = &mut self.lanes[id.0];
        let is_back = match lane.condition {
            LaneState::Up => false,
            LaneState::Untried => true,
            // Only an acknowledgement shows that the outbound direction works too.
            LaneState::Down(since) => lane.acked_sent_at >= Some(since),
        };
        if is_back {
            lane.condition = LaneState::Up;
            lane.meter.restart();
            self.update_active();
        }
        is_back
    }

    /// Probes every UDP flow. False if there is none.
    pub fn probe_flows(&mut self, now: Instant) -> bool {
        let flows = self.lanes.iter_mut().filter(|lane| lane.udp().is_some_and(|link| link.remote.is_some()));
        flows.map(|lane| lane.probe(now, now)).count() != 0
    }

    /// The send time of the newest packet that was acknowledged on any flow.
    pub fn flows_confirmed_at(&self) -> Option<Instant> {
        self.lanes.iter().filter(|lane| lane.udp().is_some()).filter_map(|lane| lane.acked_sent_at).max()
    }
}
