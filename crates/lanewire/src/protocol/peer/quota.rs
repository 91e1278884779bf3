//! Bounds the announcements that a receiver keeps. They need no credit, but each takes memory until it is accepted.
//!
//! A sender may always have a few open. For more it asks the receiver, which grants them from a pool that all senders
//! share, and it returns them as its messages are accepted. Without them, its later messages wait in order.

use std::mem;

/// How many announcements a sender may have open without asking.
const FREE: usize = 128;

/// The announcements to one peer, or from it.
#[derive(Default)]
pub struct Announcements {
    /// Neither accepted nor ended.
    open: usize,
    /// How many more than the free ones may be open.
    granted: usize,
    request: QuotaRequest,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum QuotaRequest {
    #[default]
    None,
    Sent,
    /// The receiver had no room, and will grant it once it has.
    Refused,
}

impl Announcements {
    pub fn is_full(&self) -> bool {
        self.open >= FREE + self.granted
    }

    pub fn awaits_grant(&self) -> bool {
        self.request == QuotaRequest::Refused
    }

    pub fn is_blocked(&self) -> bool {
        self.awaits_grant() && self.is_full()
    }

    pub fn open(&mut self) {
        self.open += 1;
    }

    pub fn close(&mut self) {
        self.open -= 1;
    }

    /// False if the sender has asked for more already.
    pub fn note_request(&mut self) -> bool {
        let is_new = self.request == QuotaRequest::None;
        if is_new {
            self.request = QuotaRequest::Sent;
        }
        is_new
    }

    /// What a receiver with `free` in its pool adds: enough for four times as many, and at most three quarters of what
    /// the other senders have left.
    pub fn next_grant(&self, free: usize) -> usize {
        ((self.granted + free) / 4 * 3).saturating_sub(self.granted).min(3 * (FREE + self.granted))
    }

    /// An amount of 0 refuses the request.
    pub fn grant(&mut self, amount: usize) {
        self.granted = self.granted.saturating_add(amount).min(isize::MAX as usize);
        self.request = if amount == 0 { QuotaRequest::Refused } else { QuotaRequest::None };
    }

    /// Takes up to `amount` out of the grant, and says how much that was.
    pub fn take(&mut self, amount: usize) -> usize {
        let amount = amount.min(self.granted);
        self.granted -= amount;
        amount
    }

    /// Takes the part of the grant that the sender should return, if it uses little of it.
    #[inline]
    pub fn take_unused(&mut self) -> Option<usize> {
        (self.granted != 0 && self.open <= (FREE + self.granted) / 16).then(|| {
            let kept = (4 * self.open).saturating_sub(FREE);
            mem::replace(&mut self.granted, kept) - kept
        })
    }
}
