//! Wakes the peers whose answer is awaited and whose unbuffered link has stopped moving. Their program may be computing,
//! and then only a wake-up calls their service thread.

use std::{
    mem,
    time::{Duration, Instant},
};

use slab::Slab;

use super::Peer;
use crate::{link::Reactor, os};

/// A worker checks at most this often for peers that have stopped answering.
const INTERVAL: Duration = Duration::from_micros(100);

#[derive(Default)]
pub struct Wakeups {
    /// Slots, each with its link's count of frames at the last check.
    awaited: Vec<(usize, u64)>,
    next_check: Option<Instant>,
}

impl Wakeups {
    pub fn is_empty(&self) -> bool {
        self.awaited.is_empty()
    }

    /// The slot of the awaited peer at an index.
    pub fn slot_at(&self, index: usize) -> Option<usize> {
        self.awaited.get(index).map(|&(slot, _)| slot)
    }

    #[inline]
    pub fn add(&mut self, peer: &mut Peer, reactor: &mut Reactor) {
        if !mem::replace(&mut peer.is_awaited, true) {
            self.awaited.push((peer.endpoint.slot(), u64::MAX));
            reactor.service.note_work();
        }
    }

    /// Forgets the peers that are no longer awaited.
    pub fn retain(&mut self, peers: &mut Slab<Peer>, is_awaited: impl Fn(&Peer) -> bool) {
        self.awaited.retain(|&(slot, _)| {
            peers[slot].is_awaited = is_awaited(&peers[slot]);
            peers[slot].is_awaited
        });
    }

    /// Whether it is time for a check. The interval then starts again.
    #[inline]
    pub fn is_due(&mut self) -> bool {
        let now = (!self.is_empty()).then(os::now).filter(|&now| Some(now) >= self.next_check);
        now.map(|now| self.next_check = Some(now + INTERVAL)).is_some()
    }

    /// The last check before a sleep wakes all that are awaited.
    pub fn check(&mut self, peers: &mut Slab<Peer>, is_last: bool, is_awaited: impl Fn(&Peer) -> bool) {
        self.awaited.retain_mut(|(slot, checked_at)| {
            let peer = &mut peers[*slot];
            let frames = peer.link.frames_moved().filter(|_| is_awaited(peer));
            peer.is_awaited =
                frames.is_some_and(|frames| mem::replace(checked_at, frames) != frames) && !is_last;
            if !peer.is_awaited {
                frames.inspect(|_| peer.link.wake_peer());
                peer.accesses.note_wakeup();
            }
            peer.is_awaited
        });
    }
}
