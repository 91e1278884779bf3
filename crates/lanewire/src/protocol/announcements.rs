//! Bounds the announcements that a receiver keeps. They need no credit, but each takes memory until it is accepted.
//!
//! A sender may always have a few open. For more it asks the receiver, which grants them from a pool that all senders
//! share, and it returns them as its messages are accepted. Without them, its later messages wait in order.

use std::{collections::VecDeque, mem};

use super::Engine;
use crate::{
    os,
    wire::{
        Malformed,
        frame::{Kind, Quota},
    },
};

/// How many announcements a sender may have open without asking.
const FREE: usize = 128;
/// About the memory that one announcement takes at its receiver, with the spare room of its tables.
const COST: usize = 400;
/// The pool is as large as the unmatched budget, and at least this large. A small budget causes more announcements.
const LEAST_POOL: usize = 16 << 20;

/// The announcements to one peer, or from it.
#[derive(Default)]
pub struct Announcements {
    /// Neither accepted nor ended.
    open: usize,
    /// How many more than the free ones may be open.
    granted: usize,
    request: Request,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Request {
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

    pub fn is_refused(&self) -> bool {
        self.request == Request::Refused && self.is_full()
    }

    pub fn open(&mut self) {
        self.open += 1;
    }

    pub fn close(&mut self) {
        self.open -= 1;
    }

    /// The sender's frame that asks for more, unless it has asked already.
    pub fn request(&mut self) -> Option<(Kind, [u64; 2])> {
        (self.request == Request::None).then_some(())?;
        self.request = Request::Sent;
        Some((Kind::Quota, [Quota::RequestAnnouncements as u64, 0]))
    }
}

/// The receiver's quota of announcements that is not granted to any sender.
pub struct AnnouncementPool {
    free: usize,
    /// The slots of the senders that were refused.
    waiting: VecDeque<usize>,
}

impl AnnouncementPool {
    pub fn new(budget: usize) -> Self {
        Self { free: budget.max(LEAST_POOL) / COST, waiting: VecDeque::new() }
    }
}

impl Engine {
    pub(super) fn on_quota(&mut self, slot: usize, change: Quota, amount: usize) {
        match change {
            Quota::RecallCredit => self.on_recall(slot, amount),
            Quota::ReturnCredit => self.on_returned_credit(slot, amount),
            Quota::RequestAnnouncements => self.on_request_for_announcements(slot),
            Quota::GrantAnnouncements => self.on_granted_announcements(slot, amount),
            Quota::ReturnAnnouncements => self.take_back_announcements(slot, amount),
        }
    }

    /// Counts an incoming announcement against its sender's quota.
    pub(super) fn admit_announcement(&mut self, slot: usize) -> Result<(), Malformed> {
        let announced = &mut self.peers[slot].announced;
        if announced.is_full() {
            return Err(Malformed("it announced more messages than it may"));
        }
        announced.open();
        Ok(())
    }

    fn on_request_for_announcements(&mut self, slot: usize) {
        if self.peers[slot].announced.request == Request::None && !self.grant_announcements(slot) {
            let peer = &mut self.peers[slot];
            peer.announced.request = Request::Refused;
            os::log!(info, "{} must wait, as too many of its messages have not been received", peer.label());
            self.announcements.waiting.push_back(slot);
            self.send_quota(slot, Quota::GrantAnnouncements, 0);
        }
    }

    /// Lets a sender have four times as many open, and at most three quarters of what the others have left.
    fn grant_announcements(&mut self, slot: usize) -> bool {
        let (announced, free) = (&mut self.peers[slot].announced, &mut self.announcements.free);
        let most = (announced.granted + *free) / 4 * 3;
        let amount = most.saturating_sub(announced.granted).min(3 * (FREE + announced.granted));
        if amount != 0 {
            (announced.granted, announced.request) = (announced.granted + amount, Request::None);
            *free -= amount;
            self.send_quota(slot, Quota::GrantAnnouncements, amount);
        }
        amount != 0
    }

    pub(super) fn take_back_announcements(&mut self, slot: usize, amount: usize) {
        let announced = &mut self.peers[slot].announced;
        let amount = amount.min(announced.granted);
        announced.granted -= amount;
        self.announcements.free += amount;
        if amount == 0 {
            return;
        }
        for slot in mem::take(&mut self.announcements.waiting) {
            let waits = self.peers.get(slot).is_some_and(|peer| peer.announced.request == Request::Refused);
            if waits && !self.grant_announcements(slot) {
                self.announcements.waiting.push_back(slot);
            }
        }
    }

    /// For a session that has ended, once its transfers have been given up.
    pub(super) fn forget_announcements(&mut self, slot: usize) {
        self.announcements.waiting.retain(|&other| other != slot);
        self.take_back_announcements(slot, usize::MAX);
        self.peers[slot].announced = Announcements::default();
    }

    fn on_granted_announcements(&mut self, slot: usize, amount: usize) {
        let announced = &mut self.peers[slot].outbound.announced;
        announced.granted = announced.granted.saturating_add(amount).min(isize::MAX as usize);
        announced.request = if amount == 0 { Request::Refused } else { Request::None };
        self.return_unused_announcements(slot);
        self.reactor.schedule_write(slot);
    }

    /// For the sender, when one of its announcements has been accepted or has ended.
    pub(super) fn close_announcement(&mut self, slot: usize) {
        self.peers[slot].outbound.announced.close();
        self.return_unused_announcements(slot);
    }

    /// True if there were any to return.
    #[inline]
    pub(super) fn return_unused_announcements(&mut self, slot: usize) -> bool {
        let outbound = &mut self.peers[slot].outbound;
        let announced = &mut outbound.announced;
        let has_unused = announced.granted != 0
            && announced.open <= (FREE + announced.granted) / 16
            && outbound.queue.is_empty();
        if has_unused {
            let kept = (4 * announced.open).saturating_sub(FREE);
            let amount = mem::replace(&mut announced.granted, kept) - kept;
            self.send_quota(slot, Quota::ReturnAnnouncements, amount);
        }
        has_unused
    }
}
