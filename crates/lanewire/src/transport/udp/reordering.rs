//! Learns how far a path reorders from the losses that prove spurious, as RACK does (RFC 8985).

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::congestion::Cubic;
use crate::wire::packet::Ack;

/// The most round trips that a packet is awaited for, beyond its own.
const WIDEST: u32 = 4;
/// The path counts as keeping order again after this many congestion events with no spurious loss between them.
const PERSISTENCE: u32 = 16;
const MAX_SUSPECTS: usize = 2048;

#[derive(Default)]
pub struct Reordering {
    /// How much longer than a round trip a packet is awaited. `None` while the path seems to keep order.
    pub window: Option<Duration>,
    events: u32,
    /// The numbers and send times of the packets that were lately declared lost.
    suspects: VecDeque<(u64, Instant)>,
    /// The congestion state before the window was cut, for as long as all the losses since may be spurious.
    before_cut: Option<Box<Cubic>>,
}

impl Reordering {
    #[inline]
    pub fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    pub fn on_lost(&mut self, number: u64, sent_at: Instant) {
        if self.suspects.len() == MAX_SUSPECTS {
            self.suspects.pop_front();
            self.confirm_congestion();
        }
        self.suspects.push_back((number, sent_at));
    }

    /// Called before losses cut the window.
    pub fn on_cut(&mut self, congestion: &Cubic) {
        self.before_cut.get_or_insert_with(|| Box::new(congestion.clone()));
        self.events = self.events.saturating_add(1);
        if self.events > PERSISTENCE {
            self.window = None;
        }
    }

    /// The cuts so far will not be undone.
    pub fn confirm_congestion(&mut self) {
        self.before_cut = None;
    }

    /// Looks for lost packets that have arrived after all. Returns the state to go back to, once all have.
    #[cold]
    pub fn review(&mut self, now: Instant, ack: &Ack<'_>, round_trip: Duration) -> Option<Box<Cubic>> {
        self.suspects.retain(|&(number, sent_at)| {
            let (age, has_arrived) = (now - sent_at, ack.covers(number));
            let is_given_up = !has_arrived && age > 2 * WIDEST * round_trip;
            if has_arrived {
                let needed = (age * 5 / 4).saturating_sub(round_trip).max(round_trip / 4);
                (self.window, self.events) = (self.window.max(Some(needed.min(WIDEST * round_trip))), 0);
            } else if is_given_up {
                self.before_cut = None;
            }
            !has_arrived && !is_given_up
        });
        self.before_cut.take_if(|_| self.suspects.is_empty())
    }
}
