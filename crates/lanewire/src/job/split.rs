//! Making groups of a group's members, each with a channel of its own.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    ElementType, Group, Made,
    call::CollectiveKind,
    group::{Roster, WORLD_CHANNEL},
    making::{Make, wait_until_made},
};
use crate::{
    api::{Request, Worker},
    error::{Error, ErrorKind, Result},
    wire::collective::birth_tag,
};

/// Each rank has a share of the job's channels. One member gives a split a channel from its own share, so no two
/// splits get the same, in whatever order they end. Sibling groups have it in common, but no member.
impl Roster {
    /// It may lie past the last channel, which every member then finds.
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

    /// Starts a [`split`](Self::split). If the request ends well, it holds the new group. Several can be under way.
    pub fn start_split(&self, worker: &mut Worker, colour: u64, order: u64) -> Request<Made<Self>> {
        let pick = move |contributions: &[&[u64]]| {
            let mut ranks: Vec<_> =
                (0..contributions.len()).filter(|&rank| contributions[rank][0] == colour).collect();
            ranks.sort_by_key(|&rank| contributions[rank][1]);
            Ok(ranks)
        };
        self.start_picking(worker, CollectiveKind::Split, &[colour, order], pick, |group| group)
    }

    /// Starts to make a group of the ranks that `pick` lists, once it has every member's `contribution`.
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
            // The members take turns, so that no rank's share runs out long before the others'.
            let giver = ((number + u64::from(parent)) % old.size() as u64) as usize;
            let own = [&[if giver == old.rank() { old.members.job.take_channel() } else { 0 }], contribution]
                .concat();
            let make: Make<M> = Box::new(move |engine, contributions| {
                let channel = old.members.job.check_channel(contributions[giver][0])?;
                let ranks =
                    pick(&contributions.iter().map(|contribution| &contribution[1..]).collect::<Vec<_>>())?;
                Ok(wrap(old.child(engine, &ranks, channel, (parent, birth_tag(number)))))
            });
            Ok((own, make))
        })
    }
}
