//! Splits a group into subgroups, which get a new channel.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    ElementType, Group, Made,
    group::{JobMembers, WORLD_CHANNEL},
    making::{Make, wait_until_made},
};
use crate::{
    api::{Request, Worker},
    error::{Error, ErrorKind, Result},
    wire::collective::{CollectiveKind, split_failure_tag},
};

/// Each rank has a share of the job's channels. One member allocates a split's channel from its own share, so
/// no two splits get the same channel, in whatever order they complete. The groups from one split share the
/// channel, which is safe as they have no member in common.
impl JobMembers {
    /// The result may be past the last channel. Every member then detects that in `check_channel`.
    fn take_channel(&self) -> u64 {
        self.next_channel.fetch_add(self.endpoints.len() as u64, Relaxed)
    }

    fn check_channel(&self, given: u64) -> Result<u32> {
        u32::try_from(given).map_err(|_| {
            let share = u64::from(u32::MAX - WORLD_CHANNEL) / self.endpoints.len() as u64;
            Error::new(
                ErrorKind::Limit,
                format!("a rank has used up its share of {share} channels for splits"),
            )
        })
    }
}

impl Group {
    /// A collective that splits the group: members with the same `colour` form a new one, ranked by `order`
    /// and then by their old ranks.
    pub fn split(&self, worker: &mut Worker, colour: u64, order: u64) -> Result<Self> {
        wait_until_made(worker, |worker| self.start_split(worker, colour, order))
    }

    /// Starts a [`split`](Self::split). On success, the request holds the new group. Several splits can be in
    /// progress at once.
    pub fn start_split(&self, worker: &mut Worker, colour: u64, order: u64) -> Request<Made<Self>> {
        let pick = move |contributions: &[&[u64]]| {
            let mut ranks: Vec<_> =
                (0..contributions.len()).filter(|&rank| contributions[rank][0] == colour).collect();
            ranks.sort_by_key(|&rank| contributions[rank][1]);
            Ok(ranks)
        };
        self.start_picking(worker, CollectiveKind::Split, &[colour, order], pick, |group| group)
    }

    /// Starts to create a group of the ranks that `pick` chooses from all members' contributions.
    pub(super) fn start_picking<M: Send + 'static>(
        &self,
        worker: &mut Worker,
        kind: CollectiveKind,
        contribution: &[u64],
        pick: impl FnOnce(&[&[u64]]) -> Result<Vec<usize>> + Send + 'static,
        wrap: impl FnOnce(Self) -> M + Send + 'static,
    ) -> Request<Made<M>> {
        self.start_making(worker, kind, ElementType::BYTES, |number| {
            let (old, parent) = (self.clone(), self.members.channel);
            // The allocating member rotates, so that no rank's share runs out long before the others'.
            let allocator = ((number + u64::from(parent)) % old.size() as u64) as usize;
            let own =
                [&[if allocator == old.rank() { old.members.job.take_channel() } else { 0 }], contribution]
                    .concat();
            let make: Make<M> = Box::new(move |engine, contributions| {
                let channel = old.members.job.check_channel(contributions[allocator][0])?;
                let ranks =
                    pick(&contributions.iter().map(|contribution| &contribution[1..]).collect::<Vec<_>>())?;
                Ok(wrap(old.child(engine, &ranks, channel, (parent, split_failure_tag(number)))))
            });
            Ok((own, make))
        })
    }
}
