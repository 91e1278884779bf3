//! A link with no transport, through which a test plays the peer.

use std::mem;

use super::{Consumed, FrameOutcome, Link, Protocol, Sink, State};
use crate::wire::frame::Frame;

#[derive(Default)]
pub struct Outlet {
    /// The first word of each frame that the peer has not read.
    unread: Vec<u64>,
    position: u64,
    /// How many frames the peer has sent.
    pub(super) delivered: u64,
}

impl Outlet {
    /// The link is full while so many frames are unread.
    const CAPACITY: usize = 16;

    pub(super) fn position(&self) -> u64 {
        self.position
    }

    pub(super) fn write(&mut self, words: &[u64]) -> bool {
        let has_room = self.unread.len() < Self::CAPACITY;
        if has_room {
            self.unread.push(words.first().copied().unwrap_or(0));
            self.position += 1;
        }
        has_room
    }
}

/// Opens an idle link as a fake one, on which the peer grants `credit`.
pub fn open(protocol: &mut impl Protocol, slot: usize, credit: u64) {
    let link = protocol.link(slot);
    (link.outlet, link.frame_limit, link.eager_limit) = (super::Outlet::Fake(Box::default()), 256, 4096);
    (link.session.state, link.session.epoch) = (State::Connected, 1);
    protocol.on_open(slot, credit);
}

/// Passes a frame from the peer to the protocol. False if nothing may follow it.
pub fn deliver<H, P: Protocol + Sink<H>>(
    protocol: &mut P,
    slot: usize,
    frame: Frame<'_>,
    handlers: &mut H,
) -> bool {
    if let super::Outlet::Fake(fake) = &mut protocol.link(slot).outlet {
        fake.delivered += 1;
    }
    let (source, mut consumed) = (protocol.link(slot).endpoint, Consumed::default());
    let outcome = protocol.on_frame(source, frame, handlers, &mut consumed, false);
    protocol.book(slot, consumed);
    outcome
        .map_err(|violation| protocol.reactor().report(slot, violation))
        .is_ok_and(|it| it != FrameOutcome::Last)
}

impl Link {
    /// Reads a fake link as its peer would, and gives the first word of each frame.
    pub fn take_written(&mut self) -> Vec<u64> {
        if let super::Outlet::Fake(fake) = &mut self.outlet {
            mem::take(&mut fake.unread)
        } else {
            Vec::new()
        }
    }
}
