//! Makes groups of some of a group's members: by a split, in which all take part, or by those members alone.

use std::{sync::Arc, time::Duration};

use super::{
    ElementType, Group, Made,
    group::Member,
    ledger::mix,
    making::{Make, Maker, wait_until_made},
    roster::Roster,
};
use crate::{
    api::{Request, Worker},
    error::{Result, ensure},
    protocol::{Engine, FIRST_DERIVED},
    wire::collective::{CollectiveKind, split_failure_tag},
};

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
        self.start_making(worker, |engine| {
            self.begin_picking(engine, CollectiveKind::Split, &[colour, order], pick, |group| group)
        })
    }

    /// Makes a group of the members with these ranks, in this order. Only they call it, each with the same list, and it returns
    /// once all have. It is no collective of this group, and works even if this group has failed.
    ///
    /// A member whose list differs waits for a call that nobody makes, until the group's [timeout](Self::with_timeout).
    ///
    /// ```
    /// let mut job = lanewire::Job::from_env()?;
    /// let world = job.world()?;
    /// if job.rank() % 2 == 0 {
    ///     let even: Vec<_> = (0..job.size()).step_by(2).collect();
    ///     world.subgroup(&mut job, &even)?.barrier(&mut job)?;
    /// }
    /// # Ok::<(), lanewire::Error>(())
    /// ```
    pub fn subgroup(&self, worker: &mut Worker, ranks: &[usize]) -> Result<Self> {
        wait_until_made(worker, |worker| self.start_subgroup(worker, ranks))
    }

    /// Starts a [`subgroup`](Self::subgroup). Members may start those with different lists in any order.
    pub fn start_subgroup(&self, worker: &mut Worker, ranks: &[usize]) -> Request<Made<Self>> {
        self.start_making(worker, |engine| {
            let mut sorted = ranks.to_vec();
            sorted.sort_unstable();
            let (size, last) = (self.size(), sorted.last().copied().unwrap_or(0));
            ensure!(last < size, "there is no rank {last} in a group of {size}");
            ensure!(sorted.is_sorted_by(|a, b| a != b), "the ranks of a subgroup hold one twice");
            ensure!(
                ranks.contains(&self.rank()),
                "only its members make a subgroup, and rank {} is none",
                self.rank()
            );
            let digest = ranks.iter().fold(!self.members.id, |digest, &rank| mix(digest, rank as u64));
            let count = self.members.ledger.get(engine).subgroups.entry(digest).or_default();
            *count += 1;
            let (id, ranks) = (mix(digest, *count), ranks.iter().map(|&rank| self.members.roster_rank(rank)));
            Self::begin_meeting(engine, id, self.members.roster.clone(), ranks, self.timeout)
        })
    }

    /// Begins to make a group of workers that know nothing of each other's channels. They exchange those in a group that is
    /// only for that, and whose channel they derive from its id.
    pub(super) fn begin_meeting(
        engine: &mut Engine,
        id: u64,
        roster: Arc<Roster>,
        roster_ranks: impl Iterator<Item = usize>,
        timeout: Option<Duration>,
    ) -> Result<Box<dyn Maker<Self>>> {
        let list =
            roster_ranks.map(|rank| Member { roster_rank: rank as u32, channel: id as u32 | FIRST_DERIVED });
        let mut meeting = Self::new(engine, id, roster, Some(list.collect()), None);
        meeting.timeout = timeout;
        meeting.begin_picking(
            engine,
            CollectiveKind::Subgroup,
            &[],
            |all| Ok((0..all.len()).collect()),
            |group| group,
        )
    }

    /// Begins to create a group of the ranks that `pick` chooses from all members' contributions.
    pub(super) fn begin_picking<M: 'static>(
        &self,
        engine: &mut Engine,
        kind: CollectiveKind,
        contribution: &[u64],
        pick: impl FnOnce(&[&[u64]]) -> Result<Vec<usize>> + Send + 'static,
        wrap: impl FnOnce(Self) -> M + Send + 'static,
    ) -> Result<Box<dyn Maker<M>>> {
        self.begin_making(engine, kind, ElementType::BYTES, |engine, number| {
            let (old, own) = (self.clone(), [&[engine.new_channel()?.into()], contribution].concat());
            let make: Make<M> = Box::new(move |engine, contributions| {
                let ranks =
                    pick(&contributions.iter().map(|contribution| &contribution[1..]).collect::<Vec<_>>())?;
                let id = mix(mix(old.members.id, number + 1), ranks[0] as u64);
                let ranks = ranks.into_iter().map(|rank| (rank, contributions[rank][0] as u32));
                Ok(wrap(old.child(engine, id, ranks, Some((old.members.channel, split_failure_tag(number))))))
            });
            Ok((own, make))
        })
    }
}
