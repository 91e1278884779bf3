//! The order of a worker's accesses to one peer: which are known to have taken effect, and which a fence holds back.

use crate::{
    error::{Error, ErrorKind},
    region::Mappings,
};

#[derive(Default)]
pub struct Accesses {
    /// The peer's regions that are mapped here.
    pub mappings: Mappings,
    /// Counts the accesses that did not end within their call.
    issued: u64,
    /// How many of them are known to have taken effect.
    flushed: u64,
    /// How many came before the last fence. Nothing goes directly until they have taken effect.
    fenced: u64,
    /// The value of `issued` at the last put that the target answers only if it refuses it.
    unanswered: u64,
    /// Whether such a put may lie unread in an unbuffered link, whose peer has not been woken since.
    needs_wakeup: bool,
    /// The first refusal that no operation was left to report.
    failure: Option<Error>,
}

impl Accesses {
    pub fn issue(&mut self) {
        self.issued += 1;
    }

    /// Notes that a put was sent that the target answers only if it refuses it.
    #[inline]
    pub fn expect_no_answer(&mut self) {
        (self.unanswered, self.needs_wakeup) = (self.issued, true);
    }

    /// Whether such a put is not known to have taken effect.
    pub fn has_unanswered(&self) -> bool {
        self.unanswered > self.flushed
    }

    pub fn needs_wakeup(&self) -> bool {
        self.needs_wakeup
    }

    pub fn note_wakeup(&mut self) {
        self.needs_wakeup = false;
    }

    pub fn issued(&self) -> u64 {
        self.issued
    }

    pub fn fenced(&self) -> u64 {
        self.fenced
    }

    /// Whether the first `count` accesses are known to have taken effect.
    #[inline(always)]
    pub fn has_flushed(&self, count: u64) -> bool {
        self.flushed >= count
    }

    #[inline(always)]
    pub fn is_fenced(&self) -> bool {
        !self.has_flushed(self.fenced)
    }

    /// Sets a fence. False if there is nothing for it to wait for.
    pub fn fence(&mut self) -> bool {
        let is_needed = self.issued > self.flushed.max(self.fenced);
        if is_needed {
            self.fenced = self.issued;
        }
        is_needed
    }

    pub fn note_flushed(&mut self, count: u64) {
        self.flushed = self.flushed.max(count);
    }

    /// Whether a flush would have anything to wait for, or to report.
    pub fn needs_flush(&self) -> bool {
        self.issued != self.flushed || self.failure.is_some()
    }

    pub fn keep_failure(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    /// That failure, if the peer has refused a put.
    pub fn refusal(&self) -> Option<&Error> {
        self.failure.as_ref().filter(|error| error.kind() == ErrorKind::Denied)
    }

    pub fn take_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }

    /// Starts afresh as the session ends. If an access may have been lost, the next flush reports `cause`.
    pub fn end(&mut self, cause: &Error, has_unfinished: bool) {
        let is_in_doubt = has_unfinished || self.has_unanswered();
        let failure = self.failure.take().or_else(|| is_in_doubt.then(|| cause.clone()));
        *self = Self { failure, ..Self::default() };
    }
}
