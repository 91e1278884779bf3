//! Decides that a lane is down, and that it is back.
//!
//! A stopped or busy peer is silent on every lane. So a silent lane counts as down only once the peer has answered
//! on another.

use std::time::{Duration, Instant};

use super::{Carrier, Lane, LaneId, MAX_RAILS, Writer, lane::Condition};

/// A lane that has been busy for this long without an answer, and four round trips, starts an inquiry.
const QUIET: Duration = Duration::from_millis(200);
/// A peer is stranded once it has answered so often over TCP alone. Time alone would also pass while it is stopped.
const ROLL_CALLS: u32 = 5;
/// About what they take.
const ROLL_CALL_TIME: Duration = Duration::from_millis(500);

/// All lanes have been asked for an answer.
#[derive(Clone, Copy)]
pub struct Inquiry {
    since: Instant,
    /// Whether the last look found one, so that the other lanes have had time too.
    has_answer: bool,
}

/// All lanes are asked again and again, as only flows may carry and they have long been down.
#[derive(Clone, Copy)]
pub struct RollCall {
    asked_at: Instant,
    answers: u32,
}

#[derive(Default)]
pub struct HealthReport {
    pub needs_another_look: bool,
    pub gone_down: Vec<LaneId>,
    /// Connections whose other end's kernel has stopped answering.
    pub timed_out: Vec<LaneId>,
    /// The peer answers, but on no flow, and connections may not carry data.
    pub has_no_usable_lane: bool,
}

impl Writer {
    /// Looks at every lane. A flush must follow, as lanes may have been asked for an answer.
    pub fn look(&mut self, now: Instant, silence_limit: Duration) -> HealthReport {
        let (mut findings, mut quiet) = (HealthReport::default(), [Duration::ZERO; 2 * MAX_RAILS]);
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let (is_busy, quiet_for) = match &mut lane.carrier {
                Carrier::Tcp(sender) => {
                    let health = sender.health(now);
                    findings.timed_out.extend((health.silent_for >= silence_limit).then_some(LaneId(index)));
                    (health.is_busy, health.quiet_for)
                }
                Carrier::Udp(link) => (link.flow.recovery.is_waiting(), link.flow.recovery.quiet_for(now)),
                Carrier::None => (false, Duration::ZERO),
            };
            findings.needs_another_look |= is_busy;
            quiet[index] = quiet_for;
        }
        if !findings.needs_another_look {
            self.outbox.shed_spares();
        }
        findings.gone_down = self.inquire(now, &quiet);
        findings.needs_another_look |= self.inquiry.is_some() || !findings.gone_down.is_empty();
        for index in 0..self.lanes.len() {
            let is_missed = !LaneId(index).is_udp() || self.is_wanted(LaneId(index));
            let lane = &mut self.lanes[index];
            if is_missed && lane.exists() && !lane.is_up() {
                lane.probe(if let Condition::Down(since) = lane.condition { since } else { now }, now);
                findings.needs_another_look = true;
            }
        }
        findings.has_no_usable_lane = self.call_roll(now, silence_limit);
        findings
    }

    /// Whether the next look may find against a lane.
    pub fn has_doubts(&self) -> bool {
        self.inquiry.is_some() || self.roll_call.is_some()
    }

    /// True if the peer is stranded.
    fn call_roll(&mut self, now: Instant, silence_limit: Duration) -> bool {
        let is_long_down = |(index, lane): (usize, &Lane)| {
            LaneId(index).is_udp()
                && matches!(lane.condition, Condition::Down(since) if now - since + ROLL_CALL_TIME >= silence_limit)
        };
        let mut carriers = self.lanes.iter().enumerate().filter(|(_, lane)| lane.may_carry);
        if !(self.has_carriers() && self.verbs_carrier.is_none() && carriers.all(is_long_down)) {
            self.roll_call = None;
            return false;
        }
        let answers = match self.roll_call {
            None => 0,
            Some(call) if self.lanes.iter().any(|lane| lane.proven_at >= Some(call.asked_at)) => {
                call.answers + 1
            }
            Some(_) => return false,
        };
        self.roll_call = Some(RollCall { asked_at: now, answers });
        for lane in &mut self.lanes {
            match &mut lane.carrier {
                Carrier::Udp(link) => link.flow.ping(),
                _ => lane.probe(now, now),
            }
        }
        answers >= ROLL_CALLS
    }

    fn inquire(&mut self, now: Instant, quiet: &[Duration]) -> Vec<LaneId> {
        let is_doubtful = |index: usize| {
            let lane = &self.lanes[index];
            self.is_wanted(LaneId(index))
                && !lane.is_down()
                && quiet[index] >= QUIET + 4 * lane.meter.round_trip()
        };
        let has_witness = self.lanes.iter().filter(|lane| lane.exists()).count() > 1;
        if !has_witness || !(0..self.lanes.len()).any(is_doubtful) {
            self.inquiry = None;
            return Vec::new();
        }
        let Inquiry { since, has_answer } = self.inquiry.unwrap_or(Inquiry { since: now, has_answer: false });
        if !has_answer {
            self.lanes.iter_mut().for_each(|lane| lane.probe(since, now));
            let has_answer = self.lanes.iter().any(|lane| lane.exists() && lane.proven_at >= Some(since));
            self.inquiry = Some(Inquiry { since, has_answer });
            return Vec::new();
        }
        self.inquiry = None;
        let mut gone_down = Vec::new();
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let was_heard = lane.proven_at >= Some(since) || 2 * quiet[index] < QUIET.min(now - since);
            if lane.exists() && !lane.is_down() && !was_heard {
                lane.condition = Condition::Down(now);
                gone_down.push(LaneId(index));
            }
        }
        self.elect();
        gone_down
    }

    /// Takes a lane on which something has just come into use, if it was not. True if so.
    #[inline]
    pub fn revive(&mut self, id: LaneId) -> bool {
        let lane = &mut self.lanes[id.0];
        let is_back = match lane.condition {
            Condition::Up => false,
            Condition::Untried => true,
            // What comes says nothing of the other direction, unless it answers something.
            Condition::Down(since) => lane.proven_at >= Some(since),
        };
        if is_back {
            lane.condition = Condition::Up;
            lane.meter.restart();
            self.elect();
        }
        is_back
    }

    /// Asks every flow for an answer. False if there is none.
    pub fn probe_flows(&mut self, now: Instant) -> bool {
        let flows =
            self.lanes.iter_mut().filter(|lane| lane.link().is_some_and(|link| link.remote.is_some()));
        flows.map(|lane| lane.probe(now, now)).count() != 0
    }

    /// When the newest packet that is known to have arrived was sent.
    pub fn flows_proven_at(&self) -> Option<Instant> {
        self.lanes.iter().filter(|lane| lane.link().is_some()).filter_map(|lane| lane.proven_at).max()
    }
}
