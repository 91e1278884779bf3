//! The channels that users cannot name, one for each group. Control messages on them go to the group's listener, also
//! while the program computes, and messages that nobody will ever receive are dropped.

use std::{mem, sync::Arc};

use foldhash::HashMap;

use super::{
    Engine, OpId, Sink,
    matching::{Arrival, Body},
};
use crate::{
    memory::{Source, Span},
    message::{Endpoint, Envelope, Level, Pattern, Status},
    wire::{
        collective::{CONTROL, MAX_CONTROL_LEN, distance},
        frame::Reason,
    },
};

/// The channels from here on are the library's. The first is that of the whole job's group.
pub const FIRST_RESERVED: u32 = 1 << 16;
/// This many groups that the program has dropped are kept, to answer slower members.
const LINGERING: usize = 64;

/// A group, as the engine sees it.
pub trait GroupListener: Send + Sync {
    /// Takes a control message. It runs no user's code.
    fn on_control(&self, engine: &mut Engine, status: Status, bytes: &[u8]);
}

/// A channel and a tag.
pub type Topic = (u32, u64);

struct Group {
    listener: Arc<dyn GroupListener>,
    /// Where another member reports that the split which made this group has failed.
    split_topic: Option<Topic>,
    /// The first of its collectives whose data is dropped.
    failed_from: Option<u64>,
    order: u64,
}

impl Group {
    /// Whether the program holds no handle of it, and no collective is under way.
    fn is_dropped(&self) -> bool {
        Arc::strong_count(&self.listener) == 1
    }
}

/// The groups that own the reserved channels, and their pending control messages.
#[derive(Default)]
pub struct Reserved {
    /// By channel.
    groups: HashMap<u32, Group>,
    /// The channels of the groups, by their `split_topic`.
    split_topics: HashMap<Topic, u32>,
    /// Dropped groups are forgotten when there are this many in all.
    sweep_at: usize,
    /// How many splits are under way. The groups that they make may get messages before they are known here.
    splits: usize,
    /// Whether a message may wait for a group that is not known.
    has_orphans: bool,
    /// Control messages among the unmatched messages, and the receives that take them.
    unread: Vec<Status>,
    reading: Vec<(OpId, Arc<dyn GroupListener>)>,
    /// Whether `unread` or `reading` has entries. Together they count as one task.
    is_busy: bool,
}

impl Reserved {
    fn group_of(&self, &Status { channel, tag, .. }: &Status) -> Option<&Group> {
        let is_split_failure = tag > CONTROL;
        self.groups.get(if is_split_failure { self.split_topics.get(&(channel, tag))? } else { &channel })
    }

    fn is_wanted(&self, status: &Status) -> bool {
        let is_whole = |channel| self.groups.get(channel).is_some_and(|group| group.failed_from.is_none());
        match self.group_of(status) {
            _ if status.tag >= CONTROL && status.len > MAX_CONTROL_LEN => false,
            Some(_) if status.tag >= CONTROL => true,
            Some(group) if group.is_dropped() => false,
            Some(group) => group.failed_from.is_none_or(|from| from != 0 && distance(status.tag, from) < 0),
            None if self.splits != 0 => true,
            // Until the parent's own failure report has been read, its split may yet be started here.
            None if status.tag > CONTROL => is_whole(&status.channel),
            None => status.channel == FIRST_RESERVED,
        }
    }

    fn forget_dropped_groups(&mut self) {
        let mut dropped: Vec<_> = self
            .groups
            .iter()
            .filter(|(_, group)| group.is_dropped())
            .map(|(&id, group)| (group.order, id))
            .collect();
        dropped.sort_unstable();
        for (_, channel) in dropped.iter().rev().skip(LINGERING) {
            if let Some(split_topic) = self.groups.remove(channel).and_then(|group| group.split_topic) {
                self.split_topics.remove(&split_topic);
            }
        }
        (self.sweep_at, self.has_orphans) = (2 * self.groups.len().max(LINGERING), true);
    }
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
        if self.is_unwanted(&arrival) {
            self.throw_away(arrival);
            return None;
        }
        self.note_reserved(arrival.status);
        Some(arrival)
    }

    fn note_reserved(&mut self, status: Status) {
        if self.reserved.group_of(&status).is_none() {
            self.reserved.has_orphans = true;
        } else if status.tag >= CONTROL && self.reserved.is_wanted(&status) {
            self.reserved.unread.push(status);
            if !mem::replace(&mut self.reserved.is_busy, true) {
                self.count_task();
            }
        }
    }

    /// Gives a group the control messages on its channel and its `split_topic`, those that wait included.
    pub fn add_group(&mut self, channel: u32, split_topic: Option<Topic>, listener: Arc<dyn GroupListener>) {
        if self.reserved.groups.len() >= self.reserved.sweep_at {
            self.reserved.forget_dropped_groups();
        }
        let group = Group { listener, split_topic, failed_from: None, order: self.tick() };
        self.reserved.groups.insert(channel, group);
        self.reserved.split_topics.extend(split_topic.map(|split_topic| (split_topic, channel)));
        if self.reserved.has_orphans {
            self.screen_again();
        }
    }

    /// Keeps the messages of unknown groups until [`end_split`](Self::end_split).
    pub fn begin_split(&mut self) {
        self.reserved.splits += 1;
    }

    pub fn end_split(&mut self) {
        self.reserved.splits -= 1;
        if self.reserved.splits == 0 && self.reserved.has_orphans {
            self.screen_again();
        }
    }

    /// Drops the data of a group's collectives from this number on, now and whenever more comes.
    pub fn discard_collectives(&mut self, channel: u32, from: u64) {
        if let Some(group) = self.reserved.groups.get_mut(&channel) {
            group.failed_from = Some(from);
        }
        self.screen_again();
    }

    fn screen_again(&mut self) {
        self.reserved.has_orphans = false;
        self.reserved.unread.clear();
        let reserved = self.unmatched.iter().filter(|arrival| arrival.status.channel >= FIRST_RESERVED);
        let found: Vec<_> =
            reserved.map(|arrival| (arrival.order, arrival.status, self.is_unwanted(arrival))).collect();
        for (order, status, is_unwanted) in found {
            if !is_unwanted {
                self.note_reserved(status);
            } else if let Some(position) = self.unmatched.position_of(order) {
                let arrival = self.unmatched.take(position);
                self.throw_away(arrival);
            }
        }
    }

    /// The data that waits on a group's channel.
    pub fn unmatched_data(&self, channel: u32) -> impl Iterator<Item = Status> {
        let all = self.unmatched.iter().map(|arrival| arrival.status);
        all.filter(move |status| status.channel == channel && status.tag < CONTROL)
    }

    /// Gives the listeners the control messages that have come.
    #[inline]
    pub fn read_group_control(&mut self) {
        if self.reserved.is_busy {
            self.read_waiting_control();
        }
    }

    #[cold]
    fn read_waiting_control(&mut self) {
        for status in mem::take(&mut self.reserved.unread) {
            let pattern =
                Pattern { tag: status.tag, mask: u64::MAX, source: status.source, channel: status.channel };
            if let Some(listener) = self.reserved.group_of(&status).map(|group| group.listener.clone())
                && self.unmatched.find(&pattern).is_some()
            {
                let op = self.start_receive(&pattern, Sink::Allocate, None);
                self.reserved.reading.push((op, listener));
            }
        }
        let (done, waiting): (Vec<_>, _) =
            mem::take(&mut self.reserved.reading).into_iter().partition(|&(op, _)| self.is_done(op));
        self.reserved.reading = waiting;
        if self.reserved.reading.is_empty() {
            self.reserved.is_busy = false;
            self.tasks.len -= 1;
        }
        for (op, listener) in done {
            let (_, bytes) = self.take_output(op);
            if let Ok(status) = self.collect(op) {
                listener.on_control(self, status, &bytes);
            }
        }
    }

    /// Sends a control message, so that the peer's service thread sees it if its program computes. A peer that has gone
    /// needs none, so errors are ignored.
    #[allow(unsafe_code)]
    pub fn send_group_control(&mut self, to: Endpoint, (channel, tag): Topic, bytes: &Arc<[u8]>) {
        let envelope = Envelope { channel, ..Envelope::tag(tag) };
        if envelope.send_now(self, to, Source::of(bytes)) {
            self.peers[to.slot()].link.wake_peer();
        } else if !self.is_closing {
            // SAFETY: the operation keeps the bytes until it has ended, and a send only reads them.
            let source = unsafe { Span::new(bytes.as_ptr().cast_mut(), bytes.len()) };
            // A peer whose confirmation is awaited gets woken.
            let op = envelope.level(Level::Delivered).start_send(self, to, source);
            self.adopt(op, Some(Box::new(bytes.clone())));
        }
    }

    /// Whether to drop a message. An unwanted announcement stays until its sender withdraws it, as declining it would
    /// hide the real cause of the send's failure.
    fn is_unwanted(&self, Arrival { status, body, .. }: &Arrival) -> bool {
        let is_flowing =
            |id| self.peers[status.source.slot()].incoming.get(id).is_some_and(|it| it.is_flowing);
        // No sender withdraws a control message, so one that is announced is declined.
        let may_go = |id| is_flowing(id) || status.tag >= CONTROL;
        !self.reserved.is_wanted(status) && if let Body::Transfer(id) = body { may_go(id) } else { true }
    }

    fn throw_away(&mut self, Arrival { status, body, is_charged, .. }: Arrival) {
        self.refund(status.len, is_charged);
        if let Body::Transfer(id) = body {
            self.stop_rdma_read(status.source.slot(), id);
            self.peers[status.source.slot()]
                .incoming
                .get_mut(&id)
                .map(|incoming| incoming.leave_buffer(false));
            self.decline(status.source.slot(), id, Reason::Refused);
        }
    }
}
