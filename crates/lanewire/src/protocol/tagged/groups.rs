//! The channels that users cannot name, one for each group. Control messages on them go to the group's listener, also
//! while the program computes, and messages that nobody will ever receive are dropped.

use std::{mem, sync::Arc};

use foldhash::HashMap;

use super::{Inbounds, Tagged, matching::Arrival};
use crate::{
    message::Status,
    protocol::{
        core::Core,
        receive::{Body, Owner},
    },
    wire::{
        collective::{CONTROL, MAX_CONTROL_LEN, distance},
        frame::Reason,
    },
};

/// The channels from here on are the library's. The first is that of the whole job's group.
pub const FIRST_RESERVED: u32 = 1 << 16;
/// For the messages by which members agree on a new group. No group owns it.
pub const MEETING_CHANNEL: u32 = FIRST_RESERVED + 1;
/// For the queries of `lanewire status --job`.
pub const STATUS_CHANNEL: u32 = MEETING_CHANNEL + 1;
/// The channels from here on are derived from a group's members. Their messages wait for this worker to make that group.
pub const FIRST_DERIVED: u32 = 1 << 31;
/// This many groups that the program has dropped are kept, to answer slower members.
const LINGERING: usize = 64;

/// A channel and a tag.
pub type Topic = (u32, u64);

struct GroupChannel<L: ?Sized> {
    listener: Arc<L>,
    /// Where another member reports that the split which made this group has failed.
    split_topic: Option<Topic>,
    /// The first of its collectives whose data is dropped.
    failed_from: Option<u64>,
    order: u64,
}

impl<L: ?Sized> GroupChannel<L> {
    /// Whether the program holds no handle of it, and no collective is under way.
    fn is_dropped(&self) -> bool {
        Arc::strong_count(&self.listener) == 1
    }
}

/// The groups that own the reserved channels, and their pending control messages.
pub struct Groups<L: ?Sized> {
    /// By channel.
    groups: HashMap<u32, GroupChannel<L>>,
    /// The channels of the groups, by their `split_topic`.
    split_topics: HashMap<Topic, u32>,
    /// Dropped groups are forgotten when there are this many in all.
    sweep_at: usize,
    /// How many splits are under way. The groups that they make may get messages before they are known here.
    splits: usize,
    last_channel: u32,
    /// Whether a message may wait for a group that is not known.
    has_orphans: bool,
    /// The control messages among the unmatched messages. Together they count as one task.
    pub(super) unread: Vec<Status>,
}

impl<L: ?Sized> Groups<L> {
    pub fn new() -> Self {
        let (groups, split_topics, unread) = Default::default();
        Self {
            groups,
            split_topics,
            sweep_at: 0,
            splits: 0,
            last_channel: STATUS_CHANNEL,
            has_orphans: false,
            unread,
        }
    }

    #[inline(never)]
    fn admits(&mut self, core: &mut Core, inbound: &mut Inbounds, arrival: &Arrival) -> bool {
        let (status, is_wanted) = (arrival.status, self.is_wanted(&arrival.status));
        let id = if let Body::Transfer(id) = arrival.body { Some(id) } else { None };
        // An unwanted announcement stays until its sender withdraws it, as declining it would hide the real cause of the
        // send's failure. No sender withdraws a control message, though.
        let is_flowing = |id| inbound[status.source.slot()].get(id).is_some_and(|it| it.is_flowing());
        if !is_wanted && (status.tag >= CONTROL || id.is_none_or(is_flowing)) {
            core.budget.refund(status.len, arrival.is_charged);
            if let Some(id) = id {
                let inbound = &mut inbound[status.source.slot()];
                inbound.redirect(core, id).into_iter().for_each(|transfer| transfer.discard(Owner::Nobody));
                inbound.decline(core, id, Reason::Refused);
            }
            return false;
        }
        if self.group_of(&status).is_none() {
            self.has_orphans = true;
        } else if status.tag >= CONTROL {
            if self.unread.is_empty() {
                core.add_task();
            }
            self.unread.push(status);
        }
        true
    }

    fn take_unread(&mut self, core: &mut Core) -> Vec<Status> {
        if !self.unread.is_empty() {
            core.remove_task();
        }
        mem::take(&mut self.unread)
    }

    fn group_of(&self, &Status { channel, tag, .. }: &Status) -> Option<&GroupChannel<L>> {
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
            None if self.splits != 0 || status.channel >= FIRST_DERIVED => true,
            // Until the parent's own failure report has been read, its split may yet be started here.
            None if status.tag > CONTROL => is_whole(&status.channel),
            None => matches!(status.channel, FIRST_RESERVED | MEETING_CHANNEL),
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

impl<L: ?Sized> Tagged<L> {
    /// False if the message is unwanted, and must be dropped. Its credit and its transfer are then released.
    #[inline(always)]
    pub(super) fn admits(&mut self, core: &mut Core, inbound: &mut Inbounds, arrival: &Arrival) -> bool {
        arrival.status.channel < FIRST_RESERVED || self.groups.admits(core, inbound, arrival)
    }

    /// Gives a group the control messages on its channel and its `split_topic`, those that wait included.
    pub fn add_group(
        &mut self,
        core: &mut Core,
        inbound: &mut Inbounds,
        channel: u32,
        split_topic: Option<Topic>,
        listener: Arc<L>,
    ) {
        let (order, groups) = (self.tick(), &mut self.groups);
        if groups.groups.len() >= groups.sweep_at {
            groups.forget_dropped_groups();
        }
        groups.groups.insert(channel, GroupChannel { listener, split_topic, failed_from: None, order });
        groups.split_topics.extend(split_topic.map(|split_topic| (split_topic, channel)));
        if groups.has_orphans {
            self.screen_again(core, inbound);
        }
    }

    pub fn live_groups(&self) -> impl Iterator<Item = &Arc<L>> {
        self.groups.groups.values().filter(|group| !group.is_dropped()).map(|group| &group.listener)
    }

    /// A channel on which this worker has never received. `None` once all are used up.
    pub fn new_channel(&mut self) -> Option<u32> {
        self.groups.last_channel = Some(self.groups.last_channel + 1).filter(|&it| it < FIRST_DERIVED)?;
        Some(self.groups.last_channel)
    }

    /// Keeps the messages of unknown groups until [`end_split`](Self::end_split).
    pub fn begin_split(&mut self) {
        self.groups.splits += 1;
    }

    pub fn end_split(&mut self, core: &mut Core, inbound: &mut Inbounds) {
        self.groups.splits -= 1;
        if self.groups.splits == 0 && self.groups.has_orphans {
            self.screen_again(core, inbound);
        }
    }

    /// Drops the data of a group's collectives from this number on, now and whenever more comes.
    pub fn discard_collectives(&mut self, core: &mut Core, inbound: &mut Inbounds, channel: u32, from: u64) {
        if let Some(group) = self.groups.groups.get_mut(&channel) {
            group.failed_from = Some(from);
        }
        self.screen_again(core, inbound);
    }

    fn screen_again(&mut self, core: &mut Core, inbound: &mut Inbounds) {
        self.groups.has_orphans = false;
        self.groups.take_unread(core);
        let reserved = self.unmatched.iter().filter(|arrival| arrival.status.channel >= FIRST_RESERVED);
        let unwanted = reserved.filter(|arrival| !self.groups.admits(core, inbound, arrival));
        for order in unwanted.map(|arrival| arrival.order).collect::<Vec<_>>() {
            self.unmatched.position_of(order).map(|position| self.unmatched.take(position));
        }
    }

    #[inline]
    pub fn has_control(&self) -> bool {
        !self.groups.unread.is_empty()
    }

    /// The control messages that have come since this was last asked, with their listeners.
    pub fn take_control(&mut self, core: &mut Core) -> Vec<(Status, Arc<L>)> {
        let unread = self.groups.take_unread(core).into_iter();
        unread.filter_map(|status| Some((status, self.groups.group_of(&status)?.listener.clone()))).collect()
    }
}
