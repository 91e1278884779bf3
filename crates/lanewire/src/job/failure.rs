//! How the failure of a collective at one member reaches all members, with its original cause.
//!
//! A refusal, a disagreement or a lost peer fails the collective in which it happens, and all later ones.
//! Earlier ones continue, so that a slow rank does not fail a collective that others have completed. A
//! timeout or a cancellation fails all collectives in progress, as they may be waiting for the same rank.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{agreement, group::Members};
use crate::{
    api::Worker,
    error::{Error, ErrorKind},
    message::{Endpoint, Status},
    os,
    protocol::{Engine, GroupListener},
    wire::{
        collective::{CONTROL, Call, Cause, ControlMessage, FailureReport, Position, split_failure_tag},
        decode, encode, status,
    },
};

/// The roll call ends once no answer has arrived for this long, and at the latest after `MAX_DURATION`.
const SILENCE_LIMIT: Duration = Duration::from_millis(250);
const MAX_DURATION: Duration = Duration::from_secs(1);

/// Why a group has failed, as this member knows it.
pub struct Failure {
    report: FailureReport,
    /// The error that collectives fail with at this rank. For a timeout, it does not yet name the missing
    /// ranks.
    error: Error,
    roll_call: RollCall,
}

impl Members {
    #[inline(always)]
    pub fn has_failed(&self, engine: &mut Engine, number: u64) -> bool {
        number >= self.ledger.get(engine).failed_from
    }

    /// The error of a failed group, or `None` while answers to a timeout's roll call are awaited.
    #[cold]
    pub fn final_error(&self, engine: &mut Engine) -> Option<Error> {
        let failure = self.failure(engine);
        if failure.report.cause == Cause::TimedOut && !failure.roll_call.is_over() {
            engine.request_review();
            return None;
        }
        Some(self.error_so_far(engine))
    }

    /// The error of a failed group, with what is known so far.
    pub fn error_so_far(&self, engine: &mut Engine) -> Error {
        let (error, cause) = (self.failure(engine).error.clone(), self.failure(engine).report.cause);
        if cause != Cause::TimedOut {
            return error;
        }
        let awaited = error.peer().and_then(|peer| self.rank_of(engine, peer));
        let failure = self.failure(engine);
        let (findings, culprit) = failure.roll_call.findings(self, failure.report.number, awaited);
        let error = Error::new(ErrorKind::TimedOut, format!("{error}: {findings}"));
        culprit.into_iter().fold(error, |error, rank| self.blame(engine, error, self.roster_rank(rank)))
    }

    fn failure<'a>(&'a self, engine: &'a mut Engine) -> &'a Failure {
        self.ledger.get(engine).failure.as_ref().expect("only a group that has failed is asked why")
    }

    /// Fails the group because an operation of this collective has failed.
    #[cold]
    pub fn fail(&self, engine: &mut Engine, number: u64, error: Error) {
        // The peer may have closed only because the group had already failed. Its report was sent first, and
        // has the real cause.
        engine.read_group_control();
        if self.has_failed(engine, number) {
            return;
        }
        use ErrorKind::*;
        let (cause, culprit, text) = match (error.kind(), error.peer()) {
            (TimedOut, peer) => (Cause::TimedOut, peer, error.to_string()),
            (PeerLost | Closed | Unreachable | Incompatible | Protocol, peer @ Some(_)) => {
                // The peer's own rank may be one in another job.
                let member = peer.filter(|_| !self.roster.is_job).and_then(|peer| self.rank_of(engine, peer));
                let member = member.map(|rank| format!("its {} is gone: ", self.name(&[rank])));
                (Cause::Lost, peer, format!("{}{error}", member.unwrap_or_default()))
            }
            // It names both ranks already.
            (InvalidInput, Some(_)) => (Cause::Rejected, None, error.to_string()),
            _ => (Cause::Rejected, None, format!("one failed at {}: {error}", self.name(&[self.rank]))),
        };
        if !self.check_unmatched_data(engine, number) {
            let report = self.report_of(engine, cause, number, culprit, text);
            self.raise(engine, report, error);
        }
    }

    /// Fails the group because the members' calls of this collective differ.
    pub fn disagree(&self, engine: &mut Engine, number: u64, error: Error) {
        let report = self.report_of(engine, Cause::Rejected, number, None, error.to_string());
        self.raise(engine, report, error);
    }

    /// Fails the group because this collective is cancelled.
    pub fn cancel(&self, engine: &mut Engine, number: u64) {
        let text = format!("one was cancelled at {}", self.name(&[self.rank]));
        let report = self.report_of(engine, Cause::Cancelled, number, None, text);
        if !self.has_failed(engine, number) {
            let error = self.error_from_report(engine, &report);
            self.raise(engine, report, error);
        }
    }

    /// Fails the group from the next collective on, because this rank will not take part in it.
    pub fn refuse(&self, engine: &mut Engine, reason: &str) {
        let text = format!("{} refused one: {reason}", self.name(&[self.rank]));
        let number = self.ledger.get(engine).started;
        let report = self.report_of(engine, Cause::Rejected, number, None, text);
        let error = self.error_from_report(engine, &report);
        self.raise(engine, report, error);
    }

    /// As [`refuse`](Self::refuse), for a caller that does not hold the engine. It takes effect at the start
    /// of the worker's next call, or on the service thread.
    #[cold]
    pub fn post_refusal(self: &Arc<Self>, reason: String) {
        let members = self.clone();
        Worker::post_call(self.worker, Box::new(move |engine| members.refuse(engine, &reason)));
    }

    /// Reports that a split has failed at this rank to the new groups that it may have created at other
    /// members, so that they do not wait for this rank.
    pub fn report_failed_split(&self, engine: &mut Engine, number: u64) {
        let (error, report) = (self.error_so_far(engine), self.failure(engine).report.clone());
        let text = |why: &str| format!("the split that made it failed at another member: {why}");
        let report = match report.cause {
            // The roll call was held in this group, so the new group gets its result as text and holds none
            // itself.
            Cause::TimedOut => {
                self.report_of(engine, Cause::Cancelled, 0, error.peer(), text(&error.to_string()))
            }
            _ => FailureReport { number: 0, from: 0, text: text(&report.text), ..report },
        };
        self.send_report(engine, split_failure_tag(number), report, Position::default());
    }

    fn report_of(
        &self,
        engine: &mut Engine,
        cause: Cause,
        number: u64,
        peer: Option<Endpoint>,
        text: String,
    ) -> FailureReport {
        let culprit =
            peer.and_then(|peer| self.roster.rank_of(engine, peer)).unwrap_or(self.roster.rank) as u32;
        let from = if matches!(cause, Cause::TimedOut | Cause::Cancelled) { 0 } else { number };
        FailureReport { cause, number, from, culprit, text }
    }

    fn error_from_report(&self, engine: &mut Engine, report: &FailureReport) -> Error {
        let kind = match report.cause {
            Cause::Rejected => ErrorKind::Rejected,
            Cause::Lost => ErrorKind::PeerLost,
            Cause::Cancelled | Cause::TimedOut => ErrorKind::TimedOut,
        };
        let text = super::element_type::with_local_names(&report.text);
        let error = Error::new(kind, format!("the group has given up its collectives, as {text}"));
        self.blame(engine, error, report.culprit as usize)
    }

    /// Handles a failure that this rank has detected.
    fn raise(&self, engine: &mut Engine, mut report: FailureReport, error: Error) {
        let ledger = self.ledger.get(engine);
        // A second failure fails every collective. Otherwise many collectives that fail one by one would
        // cause a flood of reports.
        if ledger.failure.is_some() && report.from < ledger.failed_from {
            report.from = 0;
        }
        self.propagate(engine, report, error);
    }

    /// Marks the group as failed, and reports that to the other members. Even a report from another member is
    /// forwarded, as that member may die before it has told everyone.
    fn propagate(&self, engine: &mut Engine, report: FailureReport, error: Error) {
        let (ledger, from) = (self.ledger.get(engine), report.from);
        if from >= ledger.failed_from {
            return;
        }
        ledger.failed_from = from;
        let position = Position { started: ledger.started, is_waiting: ledger.waiting != 0 };
        let mut failure = match ledger.failure.take().map(|earlier| *earlier) {
            // Keep the first loss as the cause. Later ones are members that exit because of it.
            Some(earlier) if earlier.report.cause == Cause::Lost && report.cause == Cause::Lost => {
                Failure { report: FailureReport { from, ..earlier.report }, ..earlier }
            }
            Some(earlier) if report.cause != Cause::TimedOut => Failure { report, error, ..earlier },
            _ => Failure { report, error, roll_call: RollCall::new(self.size) },
        };
        failure.roll_call.note(self.rank, position);
        let report = failure.report.clone();
        ledger.failure = Some(Box::new(failure));
        engine.discard_collectives(self.channel, from);
        engine.resume_tasks();
        self.send_report(engine, CONTROL, report, position);
    }

    fn send_report(&self, engine: &mut Engine, tag: u64, report: FailureReport, position: Position) {
        let bytes = encode(&ControlMessage::Failure(report, position)).into();
        (0..self.size)
            .filter(|&rank| rank != self.rank)
            .for_each(|rank| self.send_control(engine, rank, tag, &bytes));
        engine.pump_all();
    }

    /// A member whose address cannot be looked up gets nothing.
    pub fn send_control(&self, engine: &mut Engine, rank: usize, tag: u64, bytes: &Arc<[u8]>) {
        if let Ok((peer, channel)) = self.route(engine, rank) {
            engine.send_group_control(peer, (channel, tag), bytes);
        }
    }
}

impl GroupListener for Members {
    fn report(&self, engine: &mut Engine) -> Option<status::Group> {
        let ledger = self.ledger.get(engine);
        let describe =
            |call: &Call| agreement::describe(call, if call.len == 0 { "" } else { "length" }, None);
        Some(status::Group {
            id: self.id,
            rank: self.rank as u32,
            size: self.size as u32,
            started: ledger.started,
            has_failed: ledger.failure.is_some(),
            recent: ledger.recent().map(describe).collect(),
        })
    }

    fn on_control(&self, engine: &mut Engine, status: Status, bytes: &[u8]) {
        match (decode(bytes), self.rank_of(engine, status.source)) {
            (Ok(ControlMessage::Inquiry(records)), Some(rank)) => self.answer_inquiry(engine, rank, records),
            (Ok(ControlMessage::Failure(report, position)), Some(rank)) => {
                let (error, fails_all) = (self.error_from_report(engine, &report), report.from == 0);
                self.propagate(engine, report, error);
                if let Some(failure) = self.ledger.get(engine).failure.as_mut().filter(|_| fails_all) {
                    failure.roll_call.note(rank, position);
                }
            }
            // A failed split is reported to all members of the parent group. A report from a rank of another
            // colour does not concern this group.
            (Ok(_), None) => {}
            (Err(fault), _) => os::log!(warn, "a group's control message was ignored: {}", fault.0),
        }
    }
}

/// Finds the ranks that did not join a collective that has timed out.
///
/// Every member forwards a failure report to all others, together with its own position in the sequence of
/// collectives. If its program is computing, its service thread does so. Each member thus hears from all
/// others, except those that are stopped or unreachable.
struct RollCall {
    /// By rank.
    positions: Vec<Option<Position>>,
    missing: usize,
    began: Instant,
    last_answer: Instant,
}

impl RollCall {
    fn new(size: usize) -> Self {
        let now = os::now();
        Self { positions: vec![None; size], missing: size, began: now, last_answer: now }
    }

    fn note(&mut self, rank: usize, position: Position) {
        if self.positions[rank].is_none() {
            (self.positions[rank], self.missing) = (Some(position), self.missing - 1);
            // An answer that comes after the end must not make the next collective wait.
            if !self.is_over() {
                self.last_answer = os::now();
            }
        }
    }

    fn is_over(&self) -> bool {
        self.missing == 0 || os::now() >= (self.last_answer + SILENCE_LIMIT).min(self.began + MAX_DURATION)
    }

    /// Names the ranks that did not start a collective, and gives the one to blame. `awaited` is the one that the collective
    /// waited for.
    fn findings(&self, members: &Members, number: u64, awaited: Option<usize>) -> (String, Option<usize>) {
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
        if findings.is_empty() {
            findings.push("every rank had come".into());
            findings.extend(awaited.map(|rank| format!("the wait was for {}", members.name(&[rank]))));
        }
        (findings.join("; "), late.iter().chain(&silent).next().copied().or(awaited))
    }
}
