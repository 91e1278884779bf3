//! A queue for active messages that are handled after their handler has returned.

use std::{collections::VecDeque, fmt};

use crate::{message::Endpoint, protocol::Permit};

/// The room that a sender's empty queue keeps.
const KEPT: usize = 256;

/// Holds messages with their [`Permit`]s, for a runtime that handles them later.
///
/// Each sender's come out in order, and senders take turns. One that does not read its replies gets no more calls out
/// until it does, which counts as activity of its worker.
pub struct MessageQueue<T> {
    /// The first is for the items without a peer, and the others go by the peers' slots.
    queues: Vec<VecDeque<(Option<Permit>, T)>>,
    /// The indexes of those that are not empty, in the order of their turns.
    turns: VecDeque<usize>,
    len: usize,
}

impl<T> MessageQueue<T> {
    /// An empty queue.
    pub const fn new() -> Self {
        Self { queues: Vec::new(), turns: VecDeque::new(), len: 0 }
    }

    /// Adds a message.
    pub fn push(&mut self, permit: Permit, message: T) {
        self.push_behind(Some(permit.source()), (Some(permit), message));
    }

    /// Adds something that is no message. With a peer, it comes out after that peer's messages.
    pub fn push_event(&mut self, peer: Option<Endpoint>, event: T) {
        self.push_behind(peer, (None, event));
    }

    fn push_behind(&mut self, peer: Option<Endpoint>, item: (Option<Permit>, T)) {
        let index = peer.map_or(0, |peer| peer.slot() + 1);
        if self.queues.len() <= index {
            self.queues.resize_with(index + 1, VecDeque::new);
        }
        if self.queues[index].is_empty() {
            self.turns.push_back(index);
        }
        self.queues[index].push_back(item);
        self.len += 1;
    }

    fn next_turn(&self) -> Option<usize> {
        let must_wait =
            |index: usize| matches!(&self.queues[index][0], (Some(permit), _) if permit.must_wait());
        self.turns.iter().position(|&index| !must_wait(index))
    }

    /// Takes the next item that may be handled now. Keep its permit until it has been.
    pub fn pop(&mut self) -> Option<(Option<Permit>, T)> {
        self.turns.rotate_left(self.next_turn()?);
        let index = self.turns.pop_front()?;
        let queue = &mut self.queues[index];
        let item = queue.pop_front();
        if queue.is_empty() {
            queue.shrink_to(KEPT);
        } else {
            self.turns.push_back(index);
        }
        self.len -= 1;
        item
    }

    /// Whether [`pop`](Self::pop) would give an item.
    pub fn is_ready(&self) -> bool {
        self.next_turn().is_some()
    }

    /// The number of items, also of those that must wait.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no item at all.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl<T> Default for MessageQueue<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> fmt::Debug for MessageQueue<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("MessageQueue").field("len", &self.len).finish_non_exhaustive()
    }
}
