//! Ports whose error counters are high, and those whose counters have risen.

use std::cmp::Reverse;

use super::{
    check::{Checker, FaultKind},
    counted,
    grouping::Likeness,
};
use crate::{
    End, Snapshot,
    snapshot::{Counter, Counters, abbreviated_list},
    text::joined,
};

/// Counts of errors at one port: its counters, or how far they have risen.
pub(super) struct Errors {
    pub end: End,
    /// The counts in words.
    pub text: String,
    /// The counters that have reached their thresholds, with their counts.
    excessive: Vec<(Counter, u64)>,
    /// The highest count among the counters that have a threshold.
    worst: u64,
}

impl Errors {
    /// Each count comes with whether the true one may be higher without bound.
    fn new(end: End, text: String, counts: impl Iterator<Item = (Counter, u64, bool)>) -> Self {
        let mut errors = Self { end, text, excessive: vec![], worst: 0 };
        for (counter, count, is_unbounded) in counts {
            let Some(threshold) = counter.threshold() else { continue };
            errors.worst = errors.worst.max(count);
            errors.excessive.extend((count >= threshold || is_unbounded).then_some((counter, count)));
        }
        errors
    }

    /// How far a port's counters have risen at least. `None` if none has.
    ///
    /// A counter that has fallen was reset or has wrapped, and has counted at least its new value since.
    pub fn since(end: End, old: &Counters, new: &Counters) -> Option<Self> {
        let rise = |(counter, now): (Counter, u64)| {
            let before = old.get(counter);
            let rise = if now < before { now } else { now - before };
            (rise > 0 && !hides_rise(old, new, counter)).then_some((counter, rise, new.is_saturated(counter)))
        };
        let describe = |(counter, rise, is_saturated)| match old.get(counter) {
            before if before > new.get(counter) => {
                format!("{counter} +{rise} or more (reset or wrapped, from {before})")
            }
            _ if is_saturated => format!("{counter} +{rise} or more (now saturated)"),
            _ => format!("{counter} +{rise}"),
        };
        let rises = || new.nonzero().filter_map(rise);
        rises().next().map(|_| Self::new(end, joined(rises().map(describe), ", "), rises()))
    }

    pub fn is_excessive(&self) -> bool {
        !self.excessive.is_empty()
    }

    /// Ports are alike if the same counters are excessive, with counts of the same order of magnitude.
    pub fn likeness(&self, snapshot: &Snapshot, verb: &str) -> Likeness {
        let range = |&(counter, count): &(Counter, u64)| {
            let lowest = 10_u128.pow(count.ilog10());
            format!("{counter} {lowest} to {}", 10 * lowest - 1)
        };
        let family = snapshot
            .peer(self.end)
            .map_or_else(|| snapshot.family(self.end), |peer| snapshot.cable_family([self.end, peer]));
        let summary = format!("ports {verb} {}", joined(self.excessive.iter().map(range), ", "));
        Likeness::new(summary, family, snapshot.label(self.end))
    }

    /// The port, and its peer if it has one.
    pub fn ends(&self, snapshot: &Snapshot) -> Vec<End> {
        [self.end].into_iter().chain(snapshot.peer(self.end)).collect()
    }

    pub fn message(&self, snapshot: &Snapshot, verb: &str) -> String {
        let peer =
            snapshot.peer(self.end).map(|peer| format!("; its cable leads to {}", snapshot.label(peer)));
        format!("{} {verb} {}{}", snapshot.label(self.end), self.text, peer.unwrap_or_default())
    }
}

/// Whether saturation makes it impossible to tell how far a counter has risen.
pub(super) fn hides_rise(old: &Counters, new: &Counters, counter: Counter) -> bool {
    let (was, is) = (old.is_saturated(counter), new.is_saturated(counter));
    if old.is_extended == new.is_extended {
        was && is
    } else {
        was || is && old.get(counter) >= new.get(counter)
    }
}

/// Sorts ports with the worst first, and returns a note on those below the thresholds.
pub(super) fn rank(snapshot: &Snapshot, ports: &mut [Errors], what: &str) -> Option<String> {
    ports.sort_by_key(|errors| Reverse(errors.worst));
    let minor: Vec<_> = ports.iter().filter(|errors| !errors.is_excessive()).collect();
    let list = abbreviated_list(
        minor.iter().map(|errors| format!("{} ({})", snapshot.label(errors.end), errors.text)),
    );
    (!minor.is_empty())
        .then(|| format!("{what} below the thresholds at {}: {list}", counted(minor.len(), "port")))
}

impl Snapshot {
    /// The ports that have a cable, but whose counters the scan did not get.
    pub(super) fn ports_without_counters(&self) -> Vec<End> {
        self.ports()
            .filter(|(_, port)| port.link.is_some() && port.errors.is_none())
            .map(|(end, _)| end)
            .collect()
    }
}

impl Checker<'_> {
    pub fn counters(&mut self) {
        let snapshot = self.snapshot;
        if !snapshot.has_counters() {
            return self.notes.push("the file has no error counters, so they were not checked".into());
        }
        let errors = |(end, port): (End, &crate::Port)| {
            let counters = port.errors.as_ref().filter(|counters| counters.nonzero().next().is_some())?;
            let counts =
                counters.nonzero().map(|(counter, count)| (counter, count, counters.is_saturated(counter)));
            Some(Errors::new(end, counters.describe(), counts))
        };
        let mut ports: Vec<_> = snapshot.ports().filter_map(errors).collect();
        self.notes.extend(rank(snapshot, &mut ports, "errors"));
        for errors in ports {
            let fault = self.fault(
                FaultKind::PortErrors,
                None,
                &errors.ends(snapshot),
                errors.message(snapshot, "has"),
            );
            match errors.is_excessive() {
                true => self.add(fault, errors.likeness(snapshot, "have")),
                false => self.minor.push(fault),
            }
        }
        let unread = snapshot.ports_without_counters();
        if !unread.is_empty() {
            let (count, list) = (counted(unread.len(), "port"), snapshot.labels(&unread));
            self.notes.push(format!("the error counters of {count} could not be read: {list}"));
        }
    }
}
