//! The operations in flight, by token.

use std::collections::HashMap;

use lanewire::raw::Ticket;

use super::report::Operation;

/// A slab indexed by token. Slots are written in place, because every small receive passes through here.
#[derive(Default)]
pub struct Pending {
    slots: Vec<Slot>,
    /// The head of the free list. It equals `slots.len()` when no slot is free.
    next: usize,
    len: usize,
    /// The copied payloads of injected operations that are in flight, by token.
    copies: HashMap<u64, Vec<u8>>,
}

#[derive(Clone, Copy)]
struct Slot {
    operation: Operation,
    state: SlotState,
}

#[derive(Clone, Copy)]
enum SlotState {
    Free {
        next: usize,
    },
    Started(Ticket),
    /// A receive that was posted to the endpoint's `MultiReceive`.
    Buffered,
}

impl Pending {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The token that the next operation gets.
    #[inline(always)]
    pub fn token(&self) -> u64 {
        self.next as u64
    }

    /// `ticket` is `None` only for a receive that was posted to the endpoint's `MultiReceive`.
    #[inline(always)]
    pub fn insert(&mut self, operation: Operation, ticket: Option<Ticket>) {
        if self.next >= self.slots.len() {
            self.grow();
        }
        let slot = &mut self.slots[self.next];
        let SlotState::Free { next } = slot.state else { unreachable!("the list has only free slots") };
        *slot = Slot { operation, state: ticket.map_or(SlotState::Buffered, SlotState::Started) };
        (self.next, self.len) = (next, self.len + 1);
    }

    #[cold]
    fn grow(&mut self) {
        let state = SlotState::Free { next: self.slots.len() + 1 };
        self.slots.push(Slot { operation: Operation::unreported(0), state });
    }

    pub fn get(&self, token: u64) -> Operation {
        self.slots[token as usize].operation
    }

    #[inline(always)]
    pub fn remove(&mut self, token: u64) -> &Operation {
        if !self.copies.is_empty() {
            self.drop_copy(token);
        }
        let slot = &mut self.slots[token as usize];
        slot.state = SlotState::Free { next: self.next };
        (self.next, self.len) = (token as usize, self.len - 1);
        &slot.operation
    }

    /// Keeps the bytes alive until the operation that is inserted next is removed.
    pub fn keep_copy(&mut self, copy: Vec<u8>) {
        self.copies.insert(self.token(), copy);
    }

    #[inline(never)]
    fn drop_copy(&mut self, token: u64) {
        self.copies.remove(&token);
    }

    pub fn copies(&self) -> usize {
        self.copies.len()
    }

    /// Each token, with its operation and its ticket.
    pub fn iter(&self) -> impl Iterator<Item = (u64, Operation, Option<Ticket>)> {
        self.slots.iter().zip(0..).filter_map(|(slot, token)| match slot.state {
            SlotState::Free { .. } => None,
            SlotState::Started(ticket) => Some((token, slot.operation, Some(ticket))),
            SlotState::Buffered => Some((token, slot.operation, None)),
        })
    }
}
