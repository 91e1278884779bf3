//! What every part of the protocol needs of a peer: its link, its control frames and its flow control.

mod accesses;
mod counters;
mod credit;
mod quota;
mod replies;
mod wakeups;

use std::{collections::VecDeque, mem};

pub use accesses::Accesses;
pub use counters::Counters;
pub use credit::{CreditRequest, FIRST_WINDOW, Grant, SendCredits, cost, cost_of_all};
pub use quota::Announcements;
pub use replies::Replies;
pub use wakeups::Wakeups;

use crate::{
    link::{Link, Reactor, Route},
    memory::Source,
    message::Endpoint,
    wire::{
        Malformed,
        frame::{Head, Kind, Mode, Quota},
        trace,
    },
};

/// Past this many unfinished messages to one peer, later ones wait in order.
pub const MAX_TRANSFERS: usize = 1 << 20;

/// The fields that every small message touches come first.
#[repr(C)]
pub struct Peer {
    pub endpoint: Endpoint,
    /// A message shorter than this may be written at once. It is 0 while anything must go before it.
    clear_below: usize,
    pub credits: SendCredits,
    pub grant: Grant,
    pub counters: Counters,
    pub link: Link,
    pub accesses: Accesses,
    pub replies: Replies,
    /// The length of its inbox, which `active` keeps up to date.
    pub queued_messages: usize,
    /// Whether any payload from it is unfinished, which `receive` keeps up to date.
    pub has_incoming: bool,
    pub announced_to: Announcements,
    pub announced_from: Announcements,
    /// Frames that need no credit, and go before everything else.
    control: VecDeque<(Kind, [u64; 2])>,
    /// Whether the peer must be woken once those have been written.
    must_wake: bool,
    /// The link's positions before and after the last unbroken run of control frames.
    control_run: (u64, u64),
    /// Whether it is listed in [`Wakeups`].
    is_awaited: bool,
}

impl AsMut<Link> for Peer {
    #[inline(always)]
    fn as_mut(&mut self) -> &mut Link {
        &mut self.link
    }
}

impl Peer {
    pub fn new(endpoint: Endpoint, route: Route, worker: u64) -> Self {
        Self {
            endpoint,
            clear_below: 0,
            credits: SendCredits::default(),
            grant: Grant::default(),
            counters: Counters::default(),
            link: Link::new(endpoint, route, worker),
            accesses: Accesses::default(),
            replies: Replies::default(),
            queued_messages: 0,
            has_incoming: false,
            announced_to: Announcements::default(),
            announced_from: Announcements::default(),
            control: VecDeque::new(),
            must_wake: false,
            control_run: (0, 0),
            is_awaited: false,
        }
    }

    #[inline(always)]
    pub fn write(&mut self, kind: Kind, mode: Mode, aux: u32, words: &[u64], payload: Source<'_>) -> bool {
        let head = Head::new(kind, mode, aux);
        let is_written = self.link.write(head, words, payload);
        if is_written {
            trace::sent(self.endpoint, head, words, payload);
        }
        is_written
    }

    /// Whether a message of this length may skip the send queue.
    #[inline(always)]
    pub fn is_clear_for(&self, len: usize) -> bool {
        len < self.clear_below
    }

    /// It is 0 unless active messages from the peer, or replies to it, are queued.
    #[inline(always)]
    pub fn backlog(&self) -> usize {
        self.queued_messages | self.replies.count()
    }

    /// Says whether a new message would overtake nothing. Only then may it skip the send queue.
    #[inline]
    pub fn set_clear(&mut self, is_clear: bool) {
        let is_clear = is_clear && self.link.is_open() && !self.link.is_closing();
        self.clear_below =
            if is_clear { self.link.frame_limit().min(self.link.eager_limit()) + 1 } else { 0 };
    }

    pub fn send_control(&mut self, reactor: &mut Reactor, kind: Kind, words: [u64; 2]) {
        if self.link.has_said_goodbye() || self.link.has_ended() {
            return;
        }
        self.queue_control(kind, words);
        if self.control.len() == 4 * MAX_TRANSFERS {
            reactor.report(self.endpoint.slot(), Malformed("it asks for answers and never reads them"));
        }
        reactor.schedule_write(self.endpoint.slot());
    }

    /// For a caller that is writing to the link, and goes on.
    pub fn queue_control(&mut self, kind: Kind, words: [u64; 2]) {
        self.control.push_back((kind, words));
    }

    /// An acknowledgement goes first, as it releases the buffers that earlier queued frames refer to.
    pub fn acknowledge(&mut self, reactor: &mut Reactor, position: u64) {
        self.send_control(reactor, Kind::Ack, [position, 0]);
        self.control.rotate_right(self.control.len().min(1));
    }

    /// Has the peer woken once its control frames have been written, as its program may be computing.
    pub fn wake_after_control(&mut self, reactor: &mut Reactor) {
        self.must_wake = true;
        reactor.schedule_write(self.endpoint.slot());
    }

    pub fn send_quota(&mut self, reactor: &mut Reactor, change: Quota, amount: usize) {
        if !self.link.has_ended() {
            self.send_control(reactor, Kind::Quota, [change as u64, amount as u64]);
            self.wake_after_control(reactor);
        }
    }

    pub fn has_control(&self) -> bool {
        !self.control.is_empty()
    }

    /// Writes the next control frame, if there is one, and says whether the link had room.
    #[inline]
    pub fn write_control(&mut self) -> Option<bool> {
        let (&(kind, words), start) = (self.control.front()?, self.end_of_messages());
        let is_written = self.write(kind, Mode::Whole, 0, &words, Source::of(&[]));
        if is_written {
            self.control_run = (start, self.link.write_position());
            self.control.pop_front();
        }
        Some(is_written)
    }

    #[inline]
    pub fn wake_if_control_is_written(&mut self) {
        if self.control.is_empty() && mem::take(&mut self.must_wake) {
            self.link.wake_peer();
        }
    }

    /// The link's position after the last frame that was no control frame.
    pub fn end_of_messages(&self) -> u64 {
        let position = self.link.write_position();
        if position == self.control_run.1 { self.control_run.0 } else { position }
    }

    /// Forgets what was to be sent in a session that has ended.
    pub fn stop_sending(&mut self) {
        (self.control, self.must_wake, self.control_run) = Default::default();
        (self.clear_below, self.credits, self.announced_to) = Default::default();
        self.replies.clear();
    }
}

/// One part's state for each peer, by slot.
pub type PerPeer<T> = Vec<T>;

/// Slots are handed out in order, so a new peer's is either reused or the next.
pub fn set_slot<T>(states: &mut PerPeer<T>, slot: usize, state: T) {
    match states.get_mut(slot) {
        Some(old) => *old = state,
        None => {
            states.reserve_exact(more_slots(slot, states.capacity()));
            states.push(state);
        }
    }
}

/// How far a table of peers grows before it takes this slot. Its entries are large, so doubling would waste much.
pub fn more_slots(slot: usize, capacity: usize) -> usize {
    if slot < capacity { 0 } else { (slot / 8).max(2) }
}
