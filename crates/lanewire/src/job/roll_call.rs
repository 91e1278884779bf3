//! Finding the ranks that did not come to a collective that has timed out.
//!
//! Every member passes the news of a failure on to all, with how far it had come. Its service thread does so while
//! its program computes. Each member thus hears from all the others, except those that are stopped or cut off.

use std::time::{Duration, Instant};

use super::group::Members;
use crate::{
    error::{Error, ErrorKind},
    os,
    wire::collective::Position,
};

/// The roll call ends once no answer has come for so long, and at the latest after `LONGEST`.
const PATIENCE: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(1);

pub struct RollCall {
    /// By rank.
    positions: Vec<Option<Position>>,
    missing: usize,
    began: Instant,
    last_answer: Instant,
}

pub struct Absentees {
    /// They have answered that they had not started the collective.
    late: Vec<usize>,
    silent: Vec<usize>,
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
        self.missing == 0 || os::now() >= (self.last_answer + PATIENCE).min(self.began + LONGEST)
    }

    pub fn absentees(&self, number: u64) -> Absentees {
        let ranks = |is_absent: &dyn Fn(Option<Position>) -> bool| -> Vec<usize> {
            (0..self.positions.len()).filter(|&rank| is_absent(self.positions[rank])).collect()
        };
        let silent = ranks(&|position| position.is_none());
        // A rank that waits in an earlier collective is held up by another, unless there is no other to blame.
        let mut late = ranks(&|position| position.is_some_and(|at| at.started <= number && !at.is_waiting));
        if late.is_empty() && silent.is_empty() {
            late = ranks(&|position| position.is_some_and(|at| at.started <= number));
        }
        Absentees { late, silent }
    }
}

impl Members {
    /// Completes the error of a timeout, whose peer is the one that the collective waited for.
    pub fn blame(&self, error: &Error, Absentees { late, silent }: &Absentees) -> Error {
        let findings = [(late, "did not come"), (silent, "did not answer, and may be stopped or cut off")];
        let findings = findings.iter().filter(|(ranks, _)| !ranks.is_empty());
        let mut findings: Vec<_> =
            findings.map(|(ranks, what)| format!("{} {what}", self.name(ranks))).collect();
        let culprit = late.iter().chain(silent).next().map(|&rank| self.endpoints[rank]).or(error.peer());
        if findings.is_empty() {
            findings.push("every rank had come".into());
            let awaited = culprit.and_then(|peer| self.rank_of(peer));
            findings.extend(awaited.map(|rank| format!("the wait was for {}", self.name(&[rank]))));
        }
        let error = Error::new(ErrorKind::TimedOut, format!("{error}: {}", findings.join("; ")));
        culprit.into_iter().fold(error, Error::with_peer)
    }
}
