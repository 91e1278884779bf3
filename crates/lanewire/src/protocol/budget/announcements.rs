//! The receiver's quota of announcements that is not granted to any sender.

use std::mem;

use slab::Slab;

use crate::{
    link::Reactor,
    os,
    protocol::peer::{Announcements, Peer},
    wire::frame::Quota,
};

/// About the memory that one announcement takes at its receiver, with the spare room of its tables.
const COST: usize = 400;
/// The pool is as large as the unmatched budget, and at least this large. A small budget causes more announcements.
const LEAST_POOL: usize = 16 << 20;

pub struct AnnouncementPool {
    free: usize,
    /// The slots of the senders that were refused.
    waiting: Vec<usize>,
}

impl AnnouncementPool {
    pub(super) fn new(budget: usize) -> Self {
        Self { free: budget.max(LEAST_POOL) / COST, waiting: Vec::new() }
    }

    pub fn on_request(&mut self, peer: &mut Peer, reactor: &mut Reactor) {
        if !peer.announced_from.awaits_grant() && !self.grant(peer, reactor) {
            os::log!(
                info,
                "{} must wait, as too many of its messages have not been received",
                peer.link.label()
            );
            peer.send_quota(reactor, Quota::GrantAnnouncements, 0);
        }
    }

    /// False if there is none for it, so that it waits.
    fn grant(&mut self, peer: &mut Peer, reactor: &mut Reactor) -> bool {
        let amount = peer.announced_from.next_grant(self.free);
        peer.announced_from.grant(amount);
        self.free -= amount;
        match amount {
            0 => self.waiting.push(peer.endpoint.slot()),
            _ => peer.send_quota(reactor, Quota::GrantAnnouncements, amount),
        }
        amount != 0
    }

    pub fn on_returned(&mut self, peers: &mut Slab<Peer>, reactor: &mut Reactor, slot: usize, amount: usize) {
        let amount = peers[slot].announced_from.take(amount);
        self.free += amount;
        for slot in if amount == 0 { Vec::new() } else { mem::take(&mut self.waiting) } {
            self.grant(&mut peers[slot], reactor);
        }
    }

    /// For a session that has ended, once its transfers have been given up.
    pub fn end(&mut self, peers: &mut Slab<Peer>, reactor: &mut Reactor, slot: usize) {
        self.waiting.retain(|&other| other != slot);
        self.on_returned(peers, reactor, slot, usize::MAX);
        peers[slot].announced_from = Announcements::default();
    }
}
