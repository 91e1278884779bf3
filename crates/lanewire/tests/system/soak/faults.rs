//! The faults of one act, drawn from the seed. Kills and brief stops overlap those of the network.

use std::{ops::Range, time::Duration};

use super::{
    cast::Cast,
    data::Random,
    network::{Cut, RAILS},
};

/// A cut up to this long must lose nothing. It leaves TCP time to try again within the peer timeout.
pub const HARMLESS: Duration = Duration::from_secs(3);
/// Milliseconds, from within the peer timeout to past it.
const LONG: Range<usize> = 6000..13_000;
const SHORT: Range<usize> = 20..2000;

#[derive(Clone, Debug)]
pub enum Step {
    Kill(usize),
    Stop(usize),
    Continue(usize),
    Cut(Cut),
    Mend(Cut),
    Reset(usize, Range<usize>),
}

struct Timeline<'a> {
    steps: Vec<(Duration, Step)>,
    random: &'a mut Random,
    cast: Cast,
    end: Duration,
}

/// Each step with its time. All is mended and running again by the last.
pub fn draw(random: &mut Random, cast: Cast, length: Duration, can_reset: bool) -> Vec<(Duration, Step)> {
    let mut timeline = Timeline { steps: Vec::new(), random, cast, end: length };
    timeline.add_kills_and_brief_stops();
    timeline.add_outages(can_reset);
    timeline.steps.sort_by_key(|&(at, _)| at);
    timeline.steps
}

impl Timeline<'_> {
    fn time(&mut self, milliseconds: Range<usize>) -> Duration {
        Duration::from_millis((milliseconds.start + self.random.below(milliseconds.len())) as u64)
    }

    fn add_span(&mut self, at: Duration, length: Duration, steps: [Step; 2]) {
        self.steps.extend([at, at + length].into_iter().zip(steps));
    }

    fn add_kills_and_brief_stops(&mut self) {
        let parts = self.cast.parts;
        let mortals: Vec<_> = (0..parts.len()).filter(|&part| parts[part].is_mortal).collect();
        let mut at = self.time(500..1500);
        while at < self.end {
            self.steps.push((at, Step::Kill(mortals[self.random.below(mortals.len())])));
            // With few mortals, each must still get the time to talk.
            at += self.time(0..9000 / mortals.len());
            let (part, length) = (self.random.below(parts.len()), self.time(SHORT) / 2);
            if at + length < self.end {
                self.add_span(at, length, [Step::Stop(part), Step::Continue(part)]);
            }
            at += length + self.time(0..1500);
        }
    }

    fn add_outages(&mut self, can_reset: bool) {
        let mut at = self.time(200..1500);
        while at < self.end {
            let (host, rail) = (self.random.below(self.cast.hosts()), self.random.below(RAILS));
            let rails = if self.random.below(2) == 0 { 0..RAILS } else { rail..rail + 1 };
            let long = Some(self.time(LONG)).filter(|&long| at + long < self.end);
            let length = match (self.random.below(12), long) {
                (0..=4, _) if can_reset => {
                    self.steps.push((at, Step::Reset(host, rails)));
                    Duration::ZERO
                }
                (5, Some(length)) => {
                    let part = self.random.below(self.cast.parts.len());
                    self.add_span(at, length, [Step::Stop(part), Step::Continue(part)]);
                    length
                }
                // Only the last host is cut off for long, so that the others' sessions last through the run.
                (6, Some(length)) => self.add_cut(at, length, self.cast.hosts() - 1, 0..RAILS),
                (7 | 8, Some(length)) => self.add_cut(at, length, host, rail..rail + 1),
                _ => {
                    let length = self.time(SHORT).min(self.end - at);
                    self.add_cut(at, length, host, rails)
                }
            };
            // TCP backs off for as long as it was cut, so two cuts in a row would act as one long one.
            at += length + length.min(HARMLESS) + self.time(500..1500);
        }
    }

    fn add_cut(&mut self, at: Duration, length: Duration, host: usize, rails: Range<usize>) -> Duration {
        let cut = Cut { host, rails, is_silent: self.random.below(2) == 0 };
        self.add_span(at, length, [Step::Cut(cut.clone()), Step::Mend(cut)]);
        length
    }
}
