//! Making groups of a group's members, each with a channel of its own.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
};

use super::{
    Group,
    group::WORLD_CHANNEL,
    making::{Make, wait_until_made},
};
use crate::{
    api::{Request, Worker},
    error::{Error, ErrorKind, Result},
};

/// All groups of a worker share it, and use it only while they have the engine.
#[derive(Default)]
pub struct Channels {
    /// The highest that a split has taken.
    last: AtomicU32,
    is_choosing: AtomicBool,
}

/// The right to choose a channel. Two splits at once could choose the same.
struct Choosing(Arc<Channels>);

impl Choosing {
    fn begin(channels: &Arc<Channels>) -> Result<Self> {
        if channels.is_choosing.swap(true, Relaxed) {
            return Err(Error::invalid(
                "a worker makes one group at a time; wait for its last split or torus",
            ));
        }
        Ok(Self(channels.clone()))
    }

    /// One that is new to every member. Sibling groups share it, but no member.
    fn choose(self, lasts: impl Iterator<Item = u64>) -> Result<u32> {
        let channel = lasts.max().and_then(|last| u32::try_from(last.saturating_add(1)).ok());
        let text = || format!("the ranks have reached the limit of {} splits", u32::MAX - WORLD_CHANNEL);
        let channel = channel.ok_or_else(|| Error::new(ErrorKind::Limit, text()))?;
        self.0.last.store(channel, Relaxed);
        Ok(channel)
    }
}

impl Drop for Choosing {
    fn drop(&mut self) {
        self.0.is_choosing.store(false, Relaxed);
    }
}

impl Group {
    /// A collective that splits the group: members with the same `colour` form a new one, ranked by `order`
    /// and then by their old ranks.
    pub fn split(&self, worker: &mut Worker, colour: u64, order: u64) -> Result<Self> {
        wait_until_made(worker, |worker| self.start_split(worker, colour, order))
    }

    /// Starts a [`split`](Self::split). If the request ends well, it holds the new group.
    ///
    /// A worker makes one group at a time: until this has ended, another split or torus is `InvalidInput`.
    pub fn start_split(&self, worker: &mut Worker, colour: u64, order: u64) -> Request<Option<Self>> {
        let pick = move |cards: &[&[u64]]| {
            let mut ranks: Vec<_> = (0..cards.len()).filter(|&rank| cards[rank][0] == colour).collect();
            ranks.sort_by_key(|&rank| cards[rank][1]);
            Ok(ranks)
        };
        self.start_picking(worker, &[colour, order], pick, |group| group)
    }

    /// Starts to make a group of the ranks that `pick` lists, once it has every member's `card`.
    pub(super) fn start_picking<M: Send + 'static>(
        &self,
        worker: &mut Worker,
        card: &[u64],
        pick: impl FnOnce(&[&[u64]]) -> Result<Vec<usize>> + Send + 'static,
        wrap: impl FnOnce(Self) -> M + Send + 'static,
    ) -> Request<Option<M>> {
        self.start_making(worker, |_| {
            let (old, choosing) = (self.clone(), Choosing::begin(&self.members.channels)?);
            let (birth, was_whole) = (old.members.next_birth(), old.members.is_whole());
            let own = [&[choosing.0.last.load(Relaxed).max(WORLD_CHANNEL).into()], card].concat();
            let make: Make<M> = Box::new(move |engine, cards| {
                let cards = cards.inspect_err(|error| {
                    if was_whole {
                        old.members.tell(engine, birth.tag, error);
                        engine.ignore([(birth.channel, birth.tag)]);
                    }
                })?;
                let channel = choosing.choose(cards.iter().map(|card| card[0]))?;
                let ranks = pick(&cards.iter().map(|card| &card[1..]).collect::<Vec<_>>())?;
                Ok(wrap(old.child(&ranks, channel, birth)))
            });
            Ok((own, make))
        })
    }
}
