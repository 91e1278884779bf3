//! Messages that have not started, in the order of their ids.
//!
//! One that is taken from the middle leaves a gap, as closing up would move half of the others. No gap is at either end.

use std::{collections::VecDeque, mem};

use super::outgoing::{Outgoing, Stage};
use crate::{memory::Span, message::Level, wire::frame::Kind};

#[derive(Default)]
pub struct SendQueue {
    messages: VecDeque<Outgoing>,
    gaps: usize,
}

fn is_gap(message: &Outgoing) -> bool {
    message.stage == Stage::Gap
}

impl SendQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn trim(&mut self) {
        self.messages.shrink_to_fit();
    }

    pub fn iter(&self) -> impl Iterator<Item = &Outgoing> {
        self.messages.iter().filter(|message| !is_gap(message))
    }

    /// The messages that came after the one with this id, the newest first.
    pub fn newer_than(&self, id: u64) -> impl Iterator<Item = &Outgoing> {
        self.messages
            .iter()
            .rev()
            .take_while(move |message| message.id > id)
            .filter(|message| !is_gap(message))
    }

    #[inline]
    pub fn front(&self) -> Option<&Outgoing> {
        self.messages.front()
    }

    #[inline]
    pub fn front_mut(&mut self) -> Option<&mut Outgoing> {
        self.messages.front_mut()
    }

    #[inline]
    pub fn push_back(&mut self, message: Outgoing) {
        self.messages.push_back(message);
    }

    /// For a message that is older than others.
    pub fn insert(&mut self, message: Outgoing) {
        self.messages.insert(self.messages.partition_point(|other| other.id < message.id), message);
    }

    #[inline]
    pub fn pop_front(&mut self) -> Option<Outgoing> {
        let message = self.messages.pop_front();
        if self.gaps != 0 {
            self.tidy();
        }
        message
    }

    pub fn find(&mut self, id: u64) -> Option<&mut Outgoing> {
        let at = if self.messages.back()?.id == id {
            self.messages.len() - 1
        } else {
            self.messages.binary_search_by_key(&id, |message| message.id).ok()?
        };
        Some(&mut self.messages[at]).filter(|message| !is_gap(message))
    }

    pub fn find_reply(&mut self, id: u64) -> Option<&mut Outgoing> {
        self.find(id).filter(|message| message.header.kind == Kind::Reply)
    }

    pub fn remove(&mut self, id: u64) -> Option<Outgoing> {
        let place = self.find(id)?;
        let mut gap = Outgoing::new(place.header, Span::EMPTY, Level::Local, None);
        (gap.id, gap.stage) = (id, Stage::Gap);
        let message = mem::replace(place, gap);
        self.gaps += 1;
        self.tidy();
        Some(message)
    }

    #[cold]
    fn tidy(&mut self) {
        while self.messages.front().is_some_and(is_gap) {
            self.messages.pop_front();
            self.gaps -= 1;
        }
        while self.messages.back().is_some_and(is_gap) {
            self.messages.pop_back();
            self.gaps -= 1;
        }
        if 2 * self.gaps > self.messages.len() {
            self.messages.retain(|message| !is_gap(message));
            self.gaps = 0;
        }
    }
}
