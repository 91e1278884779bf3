//! Unmatched messages on the channels that users cannot name. An alarm among them wakes the tasks that rest, and
//! those that nobody will ever receive are dropped.

use super::{
    Engine,
    matching::{Arrival, Body},
};

/// The channels from here on are the library's.
pub const FIRST_RESERVED: u32 = 1 << 16;
/// On those, the bit in the tag of a message that tasks look for and do not post a receive for.
pub const ALARM: u64 = 1 << 63;

/// Each alarm is a topic of its own, and all other tags together are one.
fn topic(channel: u32, tag: u64) -> (u32, u64) {
    (channel, if tag & ALARM == 0 { 0 } else { tag })
}

impl Engine {
    #[inline(always)]
    pub(super) fn keep_unmatched(&mut self, arrival: Arrival) {
        if let Some(arrival) = self.screen(arrival) {
            self.unmatched.push(arrival);
        }
    }

    /// Gives the message back, unless it is to be dropped.
    #[inline(always)]
    pub(super) fn screen(&mut self, arrival: Arrival) -> Option<Arrival> {
        if arrival.status.channel < FIRST_RESERVED { Some(arrival) } else { self.screen_reserved(arrival) }
    }

    #[inline(never)]
    fn screen_reserved(&mut self, arrival: Arrival) -> Option<Arrival> {
        if self.is_refuse(&arrival) {
            self.throw_away(arrival);
            return None;
        }
        if arrival.status.tag & ALARM != 0 {
            self.rouse_tasks();
        }
        Some(arrival)
    }

    /// Drops the unmatched messages of these `(channel, tag)` topics, now and from now on.
    pub fn ignore(&mut self, topics: impl IntoIterator<Item = (u32, u64)>) {
        self.ignored.extend(topics.into_iter().map(|(channel, tag)| topic(channel, tag)));
        let refuse = self.unmatched.iter().filter(|arrival| self.is_refuse(arrival));
        for order in refuse.map(|arrival| arrival.order).collect::<Vec<_>>() {
            if let Some(position) = self.unmatched.position_of(order) {
                let arrival = self.unmatched.take(position);
                self.throw_away(arrival);
            }
        }
    }

    /// An announcement stays until its sender takes it back. Any answer would hide why the send is in vain.
    fn is_refuse(&self, Arrival { status, body, .. }: &Arrival) -> bool {
        let is_flowing =
            |id| self.peers[status.source.slot()].incoming.get(id).is_some_and(|it| it.is_flowing);
        self.ignored.contains(&topic(status.channel, status.tag))
            && if let Body::Transfer(id) = body { is_flowing(id) } else { true }
    }

    fn throw_away(&mut self, Arrival { status, body, is_charged, .. }: Arrival) {
        self.refund(status.len, is_charged);
        if let Body::Transfer(id) = body {
            self.stop_borrowing(status.source.slot(), id);
            self.peers[status.source.slot()]
                .incoming
                .get_mut(&id)
                .map(|incoming| incoming.leave_buffer(false));
        }
    }
}
