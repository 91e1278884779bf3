//! How the failure of a collective at one member reaches all, with its first cause.
//!
//! A refusal, a disagreement or a loss fails the collective that it happens in and all later ones. Earlier ones go
//! on, so the news does not fail a slow rank in a collective that others have ended. A timeout or a cancellation
//! fails all that are under way, as those may wait for the same rank.

use std::{sync::Arc, time::Duration};

use super::{agreement::Disagreement, call::CollectiveKind, group::Members, roll_call::RollCall};
use crate::{
    api::Worker,
    error::{Error, ErrorKind},
    message::{Endpoint, Status},
    os,
    protocol::{Engine, Listener},
    wire::collective::{CONTROL, Cause, ControlMessage, FailureReport, Position, birth_tag},
};

pub struct Failure {
    news: FailureReport,
    /// What collectives fail with here. That of a timeout still lacks the ranks that did not come.
    error: Error,
    roll_call: RollCall,
}

impl Members {
    #[inline(always)]
    pub fn has_failed(&self, engine: &mut Engine, number: u64) -> bool {
        number >= self.ledger.get(engine).failed_from
    }

    /// The error of a group that has failed, as far as it is known by now.
    fn error(&self, engine: &mut Engine) -> Error {
        let Failure { news, error, roll_call } = self.failure(engine);
        if news.cause != Cause::TimedOut {
            return error.clone();
        }
        let (error, absentees) = (error.clone(), roll_call.absentees(news.number));
        self.blame(&error, &absentees)
    }

    /// As [`error`](Self::error), but `None` while answers to a timeout's roll call are awaited.
    #[cold]
    pub fn final_error(&self, engine: &mut Engine) -> Option<Error> {
        let failure = self.failure(engine);
        if failure.news.cause == Cause::TimedOut && !failure.roll_call.is_over() {
            engine.request_review();
            return None;
        }
        Some(self.error(engine))
    }

    fn failure<'a>(&'a self, engine: &'a mut Engine) -> &'a Failure {
        self.ledger.get(engine).failure.as_ref().expect("only a group that has failed is asked why")
    }

    /// Fails the group, as an operation of this collective has failed.
    #[cold]
    pub fn fail(&self, engine: &mut Engine, number: u64, error: Error) {
        // A member that has given up may have closed since. Its news came first, and has the real cause.
        engine.read_group_control();
        if self.has_failed(engine, number) {
            return;
        }
        let (cause, culprit, text) = match (error.kind(), error.peer()) {
            (ErrorKind::TimedOut, peer) => (Cause::TimedOut, peer, error.to_string()),
            (
                ErrorKind::PeerLost
                | ErrorKind::Closed
                | ErrorKind::Unreachable
                | ErrorKind::Incompatible
                | ErrorKind::Protocol,
                peer @ Some(_),
            ) => (Cause::Lost, peer, error.to_string()),
            // It names both ranks already.
            (ErrorKind::InvalidInput, Some(_)) => (Cause::Rejected, None, error.to_string()),
            _ => (Cause::Rejected, None, format!("one failed at {}: {error}", self.name(&[self.rank]))),
        };
        match self.find_stray_data(engine).filter(|found| found.number <= number) {
            Some(found) => self.disagree(engine, found),
            None => self.raise(engine, self.news(cause, number, culprit, text), error),
        }
    }

    pub fn disagree(&self, engine: &mut Engine, Disagreement { number, error }: Disagreement) {
        self.raise(engine, self.news(Cause::Rejected, number, None, error.to_string()), error);
    }

    /// Fails the group, as this collective has waited too long for a peer.
    pub fn time_out(
        &self,
        engine: &mut Engine,
        number: u64,
        kind: CollectiveKind,
        timeout: Duration,
        peer: Option<Endpoint>,
    ) {
        let error = Error::new(
            ErrorKind::TimedOut,
            format!("the {} did not complete within {timeout:?}", kind.name()),
        );
        self.fail(engine, number, peer.into_iter().fold(error, Error::with_peer));
    }

    /// Fails the group, as this collective is withdrawn.
    pub fn cancel(&self, engine: &mut Engine, number: u64) {
        let text = format!("one was cancelled at {}", self.name(&[self.rank]));
        let news = self.news(Cause::Cancelled, number, None, text);
        if !self.has_failed(engine, number) {
            self.raise(engine, news.clone(), self.error_of(&news));
        }
    }

    /// Fails the group from the next collective on, as this rank will not take part in that.
    pub fn refuse(&self, engine: &mut Engine, reason: &str) {
        let text = format!("{} refused one: {reason}", self.name(&[self.rank]));
        let news = self.news(Cause::Rejected, self.ledger.get(engine).started, None, text);
        self.raise(engine, news.clone(), self.error_of(&news));
    }

    /// As [`refuse`](Self::refuse), for a caller that does not hold the engine. It takes effect before the worker's
    /// next call, and also without one.
    #[cold]
    pub fn post_refusal(self: &Arc<Self>, reason: String) {
        let members = self.clone();
        Worker::post_call(self.worker, Box::new(move |engine| members.refuse(engine, &reason)));
    }

    /// Tells the groups that a split has made at other members that this one will never join.
    pub fn disown_split(&self, engine: &mut Engine, number: u64) {
        let error = self.error(engine);
        let news = &self.failure(engine).news;
        let text = |why: &str| format!("the split that made it failed at another member: {why}");
        let news = match news.cause {
            // Its roll call was that of this group.
            Cause::TimedOut => self.news(Cause::Cancelled, 0, error.peer(), text(&error.to_string())),
            _ => FailureReport { number: 0, from: 0, text: text(&news.text), ..*news },
        };
        self.tell(engine, birth_tag(number), news, Position { started: 0, is_waiting: false });
    }

    fn news(&self, cause: Cause, number: u64, culprit: Option<Endpoint>, text: String) -> FailureReport {
        let culprit = culprit.and_then(|peer| self.job.rank_of(peer)).unwrap_or(self.job.rank) as u32;
        let from = if matches!(cause, Cause::TimedOut | Cause::Cancelled) { 0 } else { number };
        FailureReport { cause, number, from, culprit, text }
    }

    fn error_of(&self, news: &FailureReport) -> Error {
        let kind = match news.cause {
            Cause::Rejected => ErrorKind::Rejected,
            Cause::Lost => ErrorKind::PeerLost,
            Cause::Cancelled | Cause::TimedOut => ErrorKind::TimedOut,
        };
        let text = super::element_type::with_local_names(&news.text);
        let error = Error::new(kind, format!("the group has given up its collectives, as {text}"));
        self.job.endpoints.get(news.culprit as usize).copied().into_iter().fold(error, Error::with_peer)
    }

    /// Takes a failure that this rank has found.
    fn raise(&self, engine: &mut Engine, mut news: FailureReport, error: Error) {
        let ledger = self.ledger.get(engine);
        // A second one fails everything, so that many collectives that fail one by one cause no flood of news.
        if ledger.failure.is_some() && news.from < ledger.failed_from {
            news.from = 0;
        }
        self.spread(engine, news, error);
    }

    /// Marks the group as failed, and tells the other members. Even news from one of them is passed on, as that one
    /// may die before it has told all.
    fn spread(&self, engine: &mut Engine, news: FailureReport, error: Error) {
        let (ledger, from) = (self.ledger.get(engine), news.from);
        if from >= ledger.failed_from {
            return;
        }
        ledger.failed_from = from;
        let position = Position { started: ledger.started, is_waiting: ledger.waiting != 0 };
        let mut failure = match ledger.failure.take().map(|earlier| *earlier) {
            // Members leave because of the first loss.
            Some(earlier) if earlier.news.cause == Cause::Lost && news.cause == Cause::Lost => {
                Failure { news: FailureReport { from, ..earlier.news }, ..earlier }
            }
            Some(earlier) if news.cause != Cause::TimedOut => Failure { news, error, ..earlier },
            _ => Failure { news, error, roll_call: RollCall::new(self.endpoints.len()) },
        };
        failure.roll_call.note(self.rank, position);
        let news = failure.news.clone();
        ledger.failure = Some(Box::new(failure));
        engine.discard_collectives(self.channel, from);
        engine.resume_tasks();
        self.tell(engine, CONTROL, news, position);
    }

    fn tell(&self, engine: &mut Engine, tag: u64, news: FailureReport, position: Position) {
        let bytes = ControlMessage::Failure(news, position).to_bytes().into();
        for (_, &peer) in self.endpoints.iter().enumerate().filter(|&(rank, _)| rank != self.rank) {
            engine.send_group_control(peer, (self.channel, tag), &bytes);
        }
        engine.pump_all();
    }
}

impl Listener for Members {
    fn hear(&self, engine: &mut Engine, status: Status, bytes: &[u8]) {
        match (ControlMessage::from_bytes(bytes), self.rank_of(status.source)) {
            (Ok(ControlMessage::Inquiry(records)), Some(rank)) => self.answer_inquiry(engine, rank, records),
            (Ok(ControlMessage::Failure(news, position)), Some(rank)) => {
                let (error, fails_all) = (self.error_of(&news), news.from == 0);
                self.spread(engine, news, error);
                if let Some(failure) = self.ledger.get(engine).failure.as_mut().filter(|_| fails_all) {
                    failure.roll_call.note(rank, position);
                }
            }
            // A split that has failed tells all its members, and those of another colour lose nothing by it.
            (Ok(_), None) => {}
            (Err(fault), _) => os::log!(warn, "an alarm of a group was ignored: {}", fault.0),
        }
    }
}
