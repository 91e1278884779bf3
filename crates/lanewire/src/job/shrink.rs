//! How the members of a group agree on who is left.
//!
//! They vote in rounds. In each, every member sends each other the ranks that it knows to be lost, and adds those of the votes that
//! it gets and of the members whose votes do not come. A member decides once a round's votes all equal its own, and then sends the
//! decision as its last vote. Whoever gets a decision adopts it and passes it on. So those who are left get the same one, whenever
//! others die: one who decides has every remaining member's vote for that very list.
//!
//! Two members stop exchanging votes after a round in which either has sent its last, or has listed the other.

use std::{collections::BTreeSet, mem, sync::Arc};

use super::{
    Group, Made,
    ledger::mix,
    making::{Maker, start_maker, wait_until_made},
};
use crate::{
    api::{Request, Worker},
    error::{Error, ErrorKind, Result, ensure},
    message::{Filter, Pattern},
    protocol::{Destination, Engine, MEETING_CHANNEL, OpId},
    wire::{
        collective::{Vote, vote_tag},
        decode, encode,
    },
};

impl Group {
    /// Gives the group of the members that are left, in their old order. Every member that is alive calls it, usually after a
    /// collective has failed, and all get the same group, also if more of them die meanwhile. This group's collectives fail from now on.
    ///
    /// A member that has died is left out. With a [timeout](Self::with_timeout), so is one that does not call this in time. That one
    /// gets `Rejected` when it does. A member that dies late may be in the new group, which then fails and can be shrunk in turn.
    ///
    /// ```
    /// # use lanewire::Operation;
    /// let mut job = lanewire::Job::from_env()?;
    /// let mut group = job.world()?;
    /// let mut count = [1u64];
    /// while group.allreduce(&mut job, &mut count, Operation::Sum).is_err() {
    ///     (group, count) = (group.shrink(&mut job)?, [1]);
    /// }
    /// # Ok::<(), lanewire::Error>(())
    /// ```
    pub fn shrink(&self, worker: &mut Worker) -> Result<Self> {
        wait_until_made(worker, |worker| self.start_shrink(worker))
    }

    /// Starts a [`shrink`](Self::shrink). On success, the request holds the new group.
    pub fn start_shrink(&self, worker: &mut Worker) -> Request<Made<Self>> {
        start_maker(worker, None, |guard| {
            self.members.check_worker(guard.owner_state.id)?;
            let engine = &mut *guard.engine;
            let was_shrunk = mem::replace(&mut self.members.ledger.get(engine).is_shrunk, true);
            ensure!(!was_shrunk, "this group has been shrunk already; go on with the group that that gave");
            let mut shrinking = Shrinking {
                old: self.clone(),
                round: 0,
                vote: Vote { channel: engine.new_channel()?, is_final: false, lost: Vec::new() },
                partners: (0..self.size()).filter(|&rank| rank != self.rank()).collect(),
                receives: Vec::new(),
                channels: vec![0; self.size()],
                lost: BTreeSet::new(),
                is_unanimous: false,
                decision: None,
            };
            // Members that wait in a collective must come out of it.
            if self.members.ledger.get(engine).failure.is_none() {
                self.members.refuse(engine, "it shrinks the group");
            }
            engine.begin_split();
            engine.guarded(|engine| shrinking.begin_round(engine));
            Ok(Box::new(shrinking))
        })
    }
}

struct Shrinking {
    old: Group,
    round: u64,
    /// This member's, in this round.
    vote: Vote,
    /// Those who get the next round's vote.
    partners: Vec<usize>,
    /// The votes of this round that have yet to come, with their ranks.
    receives: Vec<(OpId, usize)>,
    /// By rank. Each member has heard from all that it does not list.
    channels: Vec<u32>,
    lost: BTreeSet<u32>,
    /// Whether all votes of this round so far equal this member's.
    is_unanimous: bool,
    decision: Option<Vec<u32>>,
}

impl Shrinking {
    fn tag(&self) -> u64 {
        vote_tag(mix(mix(self.old.members.id, 0), self.round))
    }

    fn send_vote(&mut self, engine: &mut Engine) {
        self.round += 1;
        let bytes: Arc<[u8]> = encode(&self.vote).into();
        for &rank in &self.partners {
            if let Ok((peer, _)) = self.old.members.route(engine, rank) {
                engine.send_group_control(peer, (MEETING_CHANNEL, self.tag()), &bytes);
            }
        }
        engine.pump_all();
    }

    fn begin_round(&mut self, engine: &mut Engine) {
        self.send_vote(engine);
        // Only the first votes give every channel, so no decision rests on them.
        self.is_unanimous = self.round > 1;
        // A member that came late may still be waiting out the whole timeout in the round before.
        let timeout =
            self.old.timeout.map(|timeout| timeout.saturating_mul(if self.round == 1 { 1 } else { 3 }));
        for rank in mem::take(&mut self.partners) {
            if self.vote.lost.binary_search(&(rank as u32)).is_ok() {
                continue;
            }
            let Ok((source, _)) = self.old.members.route(engine, rank) else {
                self.count(rank, None);
                continue;
            };
            let pattern = Pattern { tag: self.tag(), mask: u64::MAX, source, channel: MEETING_CHANNEL };
            self.receives
                .push((engine.start_receive(&Filter { pattern, timeout }, Destination::Allocate), rank));
        }
    }

    /// Takes a member's vote, or its absence.
    fn count(&mut self, rank: usize, vote: Option<Vote>) {
        let size = self.old.size() as u32;
        let Some(vote) = vote.filter(|vote| vote.lost.is_sorted() && vote.lost.last() < Some(&size)) else {
            self.is_unanimous = false;
            self.lost.insert(rank as u32);
            // It may only be late, and must then learn that it is left out.
            return self.partners.push(rank);
        };
        self.channels[rank] = vote.channel;
        self.is_unanimous &= vote.lost == self.vote.lost;
        self.lost.extend(&vote.lost);
        if !vote.is_final && !vote.lost.contains(&(self.old.rank() as u32)) {
            self.partners.push(rank);
        } else if vote.is_final && !vote.lost.contains(&(rank as u32)) {
            self.decision = Some(vote.lost);
        }
    }

    fn is_left_out(&self) -> bool {
        self.vote.lost.contains(&(self.old.rank() as u32))
    }

    fn next_vote(&mut self) {
        let is_decided = self.decision.is_some() || self.is_unanimous;
        self.vote.lost = self.decision.take().unwrap_or_else(|| self.lost.iter().copied().collect());
        self.vote.is_final = is_decided || self.is_left_out();
    }

    fn new_group(&mut self, engine: &mut Engine) -> Result<Group> {
        if self.is_left_out() {
            let text = "the other members have shrunk the group without this one, which came too late or could not be reached";
            return Err(Error::new(ErrorKind::Rejected, text));
        }
        let (old, lost) = (&self.old, &self.vote.lost);
        self.channels[old.rank()] = self.vote.channel;
        let id = lost.iter().fold(mix(old.members.id, 0), |id, &rank| mix(id, !u64::from(rank)));
        let ranks = self
            .channels
            .iter()
            .copied()
            .enumerate()
            .filter(|&(rank, _)| lost.binary_search(&(rank as u32)).is_err());
        Ok(old.child(engine, id, ranks, None))
    }
}

impl Maker<Group> for Shrinking {
    fn advance(&mut self, engine: &mut Engine) -> Option<Result<Group>> {
        loop {
            // The order does not matter, as the round ends only with its last vote.
            while let Some(&(op, rank)) = self.receives.last() {
                engine.is_done(op).then(|| self.receives.pop())?;
                let (_, bytes) = engine.core.ops.take_output(op);
                self.count(rank, engine.collect(op).ok().and_then(|_| decode(&bytes).ok()));
            }
            if self.vote.is_final {
                let group = self.new_group(engine);
                engine.end_split();
                return Some(group);
            }
            self.next_vote();
            self.begin_round(engine);
        }
    }

    fn awaited(&self, visit: &mut dyn FnMut(OpId)) {
        self.receives.last().inspect(|&&(op, _)| visit(op));
    }

    /// A member that gives up lists itself, so that the others go on without it.
    fn withdraw(&mut self, engine: &mut Engine) {
        for (op, rank) in self.receives.drain(..) {
            engine.abandon(op);
            self.partners.push(rank);
        }
        if !self.vote.is_final {
            (self.vote.lost, self.vote.is_final) = (vec![self.old.rank() as u32], true);
            self.send_vote(engine);
        }
        engine.end_split();
    }
}
