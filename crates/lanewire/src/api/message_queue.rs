//! A queue for active messages that are handled after their handler has returned.

use std::{collections::VecDeque, mem};

use crate::{message::Endpoint, protocol::Permit, redaction::impl_debug};

/// The capacity that a sender's queue keeps when it becomes empty.
const KEPT_CAPACITY: usize = 256;

/// Holds messages with their [`Permit`]s, for a runtime that handles them later.
///
/// Each sender's messages come out in order, and senders are served round-robin. If a sender does not read
/// its replies, its next call is held back until it does. The worker reports that moment as activity.
pub struct MessageQueue<T> {
    /// Queue 0 holds the items without a peer. Queue `slot + 1` holds those of the peer in `slot`.
    queues: Vec<VecDeque<(Option<Permit>, T)>>,
    /// The indexes of the non-empty queues, in round-robin order.
    round_robin: VecDeque<usize>,
    /// The last queue that was emptied, kept for its memory. Senders that are idle or gone hold none.
    spare: VecDeque<(Option<Permit>, T)>,
    len: usize,
}

impl<T> MessageQueue<T> {
    /// An empty queue.
    pub const fn new() -> Self {
        Self { queues: Vec::new(), round_robin: VecDeque::new(), spare: VecDeque::new(), len: 0 }
    }

    /// Adds a message.
    pub fn push(&mut self, permit: Permit, message: T) {
        self.push_behind(Some(permit.source()), (Some(permit), message));
    }

    /// Adds an item that is not a message. If `peer` is given, the item comes out after that peer's earlier
    /// messages.
    pub fn push_event(&mut self, peer: Option<Endpoint>, event: T) {
        self.push_behind(peer, (None, event));
    }

    fn push_behind(&mut self, peer: Option<Endpoint>, item: (Option<Permit>, T)) {
        let index = peer.map_or(0, |peer| peer.slot() + 1);
        if self.queues.len() <= index {
            self.queues.resize_with(index + 1, VecDeque::new);
        }
        if self.queues[index].is_empty() {
            self.queues[index] = mem::take(&mut self.spare);
            self.round_robin.push_back(index);
        }
        self.queues[index].push_back(item);
        self.len += 1;
    }

    fn next_ready(&self) -> Option<usize> {
        let must_wait =
            |index: usize| matches!(&self.queues[index][0], (Some(permit), _) if permit.must_wait());
        self.round_robin.iter().position(|&index| !must_wait(index))
    }

    /// Takes the next item that may be handled now. Keep its permit until the item has been handled.
    pub fn pop(&mut self) -> Option<(Option<Permit>, T)> {
        self.round_robin.rotate_left(self.next_ready()?);
        let index = self.round_robin.pop_front()?;
        let queue = &mut self.queues[index];
        let item = queue.pop_front();
        if queue.is_empty() {
            queue.shrink_to(KEPT_CAPACITY);
            self.spare = mem::take(queue);
        } else {
            self.round_robin.push_back(index);
        }
        self.len -= 1;
        item
    }

    /// Whether [`pop`](Self::pop) would return an item.
    pub fn is_ready(&self) -> bool {
        self.next_ready().is_some()
    }

    /// The number of items, including those that are held back.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the queue has no items, counting those that are held back.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl<T> Default for MessageQueue<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl_debug!([T] MessageQueue<T>, |self| { len, .. });
