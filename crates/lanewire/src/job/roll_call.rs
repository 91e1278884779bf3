//! Finds the ranks that did not join a collective that has timed out.
//!
//! Every member forwards a failure report to all others, together with its own position in the sequence of
//! collectives. If its program is computing, its service thread does so. Each member thus hears from all
//! others, except those that are stopped or unreachable.

use std::time::{Duration, Instant};

use super::group::Members;
use crate::{
    error::{Error, ErrorKind},
    os,
    wire::collective::Position,
};

/// The roll call ends once no answer has arrived for this long, and at the latest after `MAX_DURATION`.
const SILENCE_LIMIT: Duration = Duration::from_millis(250);
const MAX_DURATION: Duration = Duration::from_secs(1);

pub struct RollCall {
    /// By rank.
    positions: Vec<Option<Position>>,
    missing: usize,
    began: Instant,
    last_answer: Instant,
}

impl RollCall {
    pub fn new(size: usize) -> Self {
        let now = os::now();
        Self { positions: vec![None; size], missing: size, began: now, last_answer: now }
    }

    pub fn note(&mut self, rank: usize, position: Position) {
        if self.positions[rank].is_none() {
            (self.positions[rank], self.missing) = (Some(position), self.missing - 1);
            // An answer that comes after the end must not make the next collective wait.
            if !self.is_over() {
                self.last_answer = os::now();
            }
        }
    }

    pub fn is_over(&self) -> bool {
        self.missing == 0 || os::now() >= (self.last_answer + SILENCE_LIMIT).min(self.began + MAX_DURATION)
    }

    /// Adds the ranks that did not start a collective to its timeout's error. The error's own peer is the one
    /// that the collective waited for.
    pub fn name_absentees(&self, members: &Members, number: u64, error: &Error) -> Error {
        let ranks = |is_absent: &dyn Fn(Option<Position>) -> bool| -> Vec<usize> {
            (0..self.positions.len()).filter(|&rank| is_absent(self.positions[rank])).collect()
        };
        let silent = ranks(&|position| position.is_none());
        // A rank that waits in an earlier collective is itself held up, so it is named only if no other rank
        // is missing.
        let mut late = ranks(&|position| position.is_some_and(|at| at.started <= number && !at.is_waiting));
        if late.is_empty() && silent.is_empty() {
            late = ranks(&|position| position.is_some_and(|at| at.started <= number));
        }
        let findings = [(&late, "did not come"), (&silent, "did not answer, and may be stopped or cut off")];
        let findings = findings.iter().filter(|(ranks, _)| !ranks.is_empty());
        let mut findings: Vec<_> =
            findings.map(|(ranks, what)| format!("{} {what}", members.name(ranks))).collect();
        let culprit = late.iter().chain(&silent).next().map(|&rank| members.endpoints[rank]).or(error.peer());
        if findings.is_empty() {
            findings.push("every rank had come".into());
            let awaited = culprit.and_then(|peer| members.rank_of(peer));
            findings.extend(awaited.map(|rank| format!("the wait was for {}", members.name(&[rank]))));
        }
        let error = Error::new(ErrorKind::TimedOut, format!("{error}: {}", findings.join("; ")));
        culprit.into_iter().fold(error, Error::with_peer)
    }
}
