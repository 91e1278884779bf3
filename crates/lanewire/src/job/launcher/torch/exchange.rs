//! The exchange of addresses through a key-value store, whose readers learn none of them.
//!
//! A store outlives restarts of the job, and the restart count differs from host to host. So each exchange
//! has a random name, which is the start of the public key that rank 0 generates for it:
//!
//! | key | written by | value |
//! |---|---|---|
//! | `/lanewire/call` | rank 0 | its public key |
//! | `/lanewire/NAME/RANK` | each other rank | its public key, and its address sealed for rank 0 |
//! | `/lanewire/NAME/roll` | every rank | the ranks that have answered, each appended as a `u32` |
//! | `/lanewire/NAME/outcome` | rank 0 | all addresses, sealed, or why it gave up. A long one goes on in `outcome/1` and so on |
//! | `/lanewire/NAME/page/N` | rank 0 | in a large job under torchrun, [some of the addresses](pages), which the outcome then lacks |
//! | `/lanewire/NAME/RANK/left` | each other rank | nothing; the store may end with rank 0, which waits for this |
//! | `/lanewire/NAME/next` | the next exchange's rank 0 | nothing |
//!
//! Rank 0 opens an exchange by writing `/lanewire/call`. An exchange that already has an outcome, or this
//! rank's address, is left over from an earlier run.
//!
//! Ranks wait for keys and do not poll, but a store cannot wait for a value to change. So rank 0 wakes those that wait in the
//! previous exchange, by its `next` and, if it has no outcome, by an empty one.

use std::time::{Duration, Instant};

use super::{
    damaged, outcome,
    pages::{self, LARGEST_UNPAGED, Pages},
    seal::{KeyPair, PublicKey, Seal, Seals},
    store::{MAX_VALUE, Store},
};
use crate::{
    config::Secret,
    error::{Error, ErrorKind, Result},
    job::launcher::{ROLL_CALL, RankInfo, SMALL_JOB, not_joined, roll_call},
    os,
    wire::address::Address,
};

const CALL: &str = "/lanewire/call";
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// In a large job, pauses grow until all ranks together poll once in this time.
const POLL_SPACING: Duration = Duration::from_millis(1);
/// How long rank 0 stays after a failure, so that the others can read its cause.
const LINGER: Duration = Duration::from_secs(2);
/// More than a rank's address and its sealed key take.
const MAX_OUTCOME_PER_RANK: usize = 1024;

pub struct Exchange {
    pub rank_info: RankInfo,
    pub secret: Secret,
    pub timeout: Duration,
}

pub enum Addresses {
    All(Vec<Address>),
    Paged(Pages),
}

/// Paces a loop that polls: quickly at first, and not past a deadline.
pub struct PollBackoff {
    start: Instant,
    limit: Duration,
    /// The ranks that poll the same store.
    ranks: u32,
}

impl PollBackoff {
    pub fn new(limit: Duration) -> Self {
        Self::among(1, limit)
    }

    /// For a store that so many ranks poll.
    pub fn among(ranks: usize, limit: Duration) -> Self {
        Self { start: os::now(), limit, ranks: ranks as u32 }
    }

    fn pause_after(&self, waited: Duration) -> Duration {
        let (full, left) = (POLL_SPACING * self.ranks, self.limit - waited);
        if full <= LONGEST_PAUSE {
            return (waited / 8).clamp(Duration::from_millis(1), LONGEST_PAUSE);
        }
        // Pauses shrink again towards the deadline, so that a rank which comes just in time is seen in time.
        (waited.min(left) / 3).clamp(full / 50, full).min(left)
    }

    /// `None` on timeout.
    pub fn next_pause(&self) -> Option<Duration> {
        let waited = os::now() - self.start;
        (waited < self.limit).then(|| self.pause_after(waited))
    }

    /// `None` on timeout.
    pub fn time_left(&self) -> Option<Duration> {
        self.limit.checked_sub(os::now() - self.start).filter(|left| !left.is_zero())
    }
}

impl Exchange {
    /// Gives every rank's address, or the means to look it up if the store `is_lasting` as long as the job.
    pub fn run(
        &self,
        store: &mut dyn Store,
        is_lasting: bool,
        own: &Address,
        backoff: &PollBackoff,
    ) -> Result<Addresses> {
        if self.rank_info.rank == 0 {
            self.lead(store, is_lasting && self.rank_info.size > LARGEST_UNPAGED, own, backoff)
                .map(Addresses::All)
        } else {
            self.follow(store, own, backoff)
        }
    }

    fn lead(
        &self,
        store: &mut dyn Store,
        is_paged: bool,
        own: &Address,
        backoff: &PollBackoff,
    ) -> Result<Vec<Address>> {
        let keys = KeyPair::fresh()?;
        let call = name_of(&keys.public());
        let previous = store.get(CALL)?;
        store.append(&format!("{call}/roll"), &0u32.to_le_bytes())?;
        store.set(CALL, &keys.public())?;
        if let Some(previous) = previous.as_deref().map(name_of) {
            if !store.has(&format!("{previous}/outcome"))? {
                store.set(&format!("{previous}/outcome"), &[])?;
            }
            store.set(&format!("{previous}/next"), &[])?;
        }
        let gathered = self.gather(store, &keys, own, backoff);
        // Close the listener first, as a rank that has read the outcome may at once look for the next store
        // on this port.
        store.admit_no_more();
        let gathered = gathered.and_then(|(all, seals)| {
            let packed = match is_paged {
                true => pages::write(store, &call, &all, seals).map(|()| outcome::pack_paged(all.len())),
                false => outcome::pack(&all, seals),
            };
            packed.map(|packed| (all, packed))
        });
        let (all, packed) = match gathered {
            Ok(gathered) => gathered,
            Err(error) => {
                // The cause matters more than whether the others could be told.
                let _ = self.tell_failure(store, &call, &error);
                return Err(error);
            }
        };
        write_outcome(store, &call, &packed)?;
        let left: Vec<_> = (1..self.rank_info.size).map(|rank| format!("{call}/{rank}/left")).collect();
        store.wait(&left, &PollBackoff::new(self.timeout))?;
        Ok(all)
    }

    fn tell_failure(&self, store: &mut dyn Store, call: &str, error: &Error) -> Result<()> {
        write_outcome(store, call, &outcome::pack_failure(error))?;
        let (roll, mut left) = (self.roll(store, call)?, Vec::new());
        for rank in 1..self.rank_info.size {
            if has_answered(store, call, roll.as_deref(), rank)? {
                left.push(format!("{call}/{rank}/left"));
            }
        }
        store.wait(&left, &PollBackoff::new(LINGER)).map(drop)
    }

    /// Returns all addresses, and the keys for sealing a value to each rank from 1 on.
    fn gather(
        &self,
        store: &mut dyn Store,
        keys: &KeyPair,
        own: &Address,
        backoff: &PollBackoff,
    ) -> Result<(Vec<Address>, Vec<Seal>)> {
        let call = &name_of(&keys.public());
        let answers: Vec<_> = (1..self.rank_info.size).map(|rank| format!("{call}/{rank}")).collect();
        if !store.wait(&answers, backoff)? {
            return Err(not_joined(&self.missing(store, call), self.timeout));
        }
        let (mut all, mut seals) = (vec![own.clone()], Vec::new());
        for (rank, mut value) in (1..).zip(store.get_all(&answers)?) {
            let (theirs, sealed) =
                value.split_first_chunk_mut().ok_or_else(|| damaged("a rank's public key"))?;
            let Seals { to_rank_0, from_rank_0 } = keys.agree(theirs, rank, self.secret.0.as_deref());
            let mismatch = format!("rank {rank} and rank 0 do not have the same LANEWIRE_SECRET");
            let address =
                to_rank_0.open(sealed).ok_or_else(|| Error::new(ErrorKind::Incompatible, mismatch))?;
            all.push(Address::from_bytes(address)?);
            seals.push(from_rank_0);
        }
        Ok((all, seals))
    }

    fn follow(&self, store: &mut dyn Store, own: &Address, backoff: &PollBackoff) -> Result<Addresses> {
        let (mut awaited, mut last_seen) = (CALL.to_owned(), None);
        while store.wait(&[awaited], backoff)? {
            let current = store.get(CALL)?.unwrap_or_default();
            let call = name_of(&current);
            awaited = format!("{call}/next");
            let is_new = last_seen.as_ref() != Some(&current);
            if is_new
                && let Ok(theirs) = PublicKey::try_from(&current[..])
                && let Some(seal) = self.answer(store, &theirs, own)?
                && let Some(result) = self.await_outcome(store, &call, &seal, backoff).transpose()
            {
                // Rank 0 may have gone by now.
                let _ = store.set(&format!("{call}/{}/left", self.rank_info.rank), &[]);
                return result;
            }
            let Some(pause) = backoff.next_pause() else { break };
            // Only a damaged store says that an exchange has a successor, and still names that exchange.
            if !is_new {
                store.pause(pause)?;
            }
            last_seen = Some(current);
        }
        Err(not_joined(&[0], self.timeout))
    }

    /// `None` if a later exchange has replaced this one.
    fn await_outcome(
        &self,
        store: &mut dyn Store,
        call: &str,
        seal: &Seal,
        backoff: &PollBackoff,
    ) -> Result<Option<Addresses>> {
        let (awaited, size) = ([outcome_key(call, 0)], self.rank_info.size);
        if !store.wait(&awaited, backoff)? {
            // Without a roll, a roll call takes a request for each rank. In a large job only rank 0 makes one.
            if size <= SMALL_JOB || !matches!(store.has(&format!("{call}/roll")), Ok(false)) {
                return Err(not_joined(&self.missing(store, call), self.timeout));
            }
            if !store.wait(&awaited, &PollBackoff::among(size, ROLL_CALL))? {
                return Err(not_joined(&[], self.timeout));
            }
        }
        let packed = read_outcome(store, call, size)?;
        if outcome::is_paged(&packed, size)? {
            return Pages::open(store, call, self.rank_info, seal).map(|pages| Some(Addresses::Paged(pages)));
        }
        (!packed.is_empty())
            .then(|| outcome::unpack(packed, self.rank_info, seal).map(Addresses::All))
            .transpose()
    }

    /// Writes this rank's address for the exchange with rank 0's key `theirs`, unless that exchange is stale.
    /// Returns the key that opens its outcome.
    fn answer(&self, store: &mut dyn Store, theirs: &PublicKey, own: &Address) -> Result<Option<Seal>> {
        let (rank, call) = (self.rank_info.rank, name_of(theirs));
        let key = format!("{call}/{rank}");
        if store.has(&format!("{call}/outcome"))? || store.has(&key)? {
            return Ok(None);
        }
        let keys = KeyPair::fresh()?;
        let Seals { to_rank_0, from_rank_0 } = keys.agree(theirs, rank, self.secret.0.as_deref());
        store.append(&format!("{call}/roll"), &(rank as u32).to_le_bytes())?;
        store.set(&key, &[&keys.public()[..], &to_rank_0.close(own.to_bytes())].concat())?;
        Ok(Some(from_rank_0))
    }

    /// Whether each rank has answered. `None` if the store keeps no roll.
    fn roll(&self, store: &mut dyn Store, call: &str) -> Result<Option<Vec<bool>>> {
        let Some(bytes) = store.get(&format!("{call}/roll"))? else { return Ok(None) };
        let mut roll = vec![false; self.rank_info.size];
        for &rank in bytes.as_chunks().0 {
            roll.get_mut(u32::from_le_bytes(rank) as usize).into_iter().for_each(|entry| *entry = true);
        }
        Ok(Some(roll))
    }

    /// The ranks that have not answered. If all have, rank 0 is the missing one: it has exited or is stopped.
    fn missing(&self, store: &mut dyn Store, call: &str) -> Vec<usize> {
        let Ok(roll) = self.roll(store, call) else { return Vec::new() };
        let mut is_complete = true;
        let missing = roll_call(self.rank_info.size, |rank| {
            let is_present =
                if rank == 0 { Some(true) } else { has_answered(store, call, roll.as_deref(), rank).ok() };
            is_complete = is_present.is_some();
            is_present
        });
        if missing.is_empty() && is_complete && self.rank_info.rank != 0 { vec![0] } else { missing }
    }
}

fn has_answered(store: &mut dyn Store, call: &str, roll: Option<&[bool]>, rank: usize) -> Result<bool> {
    roll.map_or_else(|| store.has(&format!("{call}/{rank}")), |roll| Ok(roll[rank]))
}

fn outcome_key(call: &str, part: usize) -> String {
    if part == 0 { format!("{call}/outcome") } else { format!("{call}/outcome/{part}") }
}

/// Every part but the last is as long as a value can be. The first is written last, as the ranks wait for that one.
pub fn write_outcome(store: &mut dyn Store, call: &str, packed: &[u8]) -> Result<()> {
    (0..=packed.len() / MAX_VALUE).rev().try_for_each(|part| {
        let rest = &packed[part * MAX_VALUE..];
        store.set(&outcome_key(call, part), &rest[..rest.len().min(MAX_VALUE)])
    })
}

pub fn read_outcome(store: &mut dyn Store, call: &str, size: usize) -> Result<Vec<u8>> {
    let mut packed = Vec::new();
    for part in 0..=size * MAX_OUTCOME_PER_RANK / MAX_VALUE {
        let bytes = store.get(&outcome_key(call, part))?.ok_or_else(|| damaged("the outcome"))?;
        packed.extend_from_slice(&bytes);
        if bytes.len() < MAX_VALUE {
            return Ok(packed);
        }
    }
    Err(damaged("the outcome"))
}

/// The name of the exchange that has this value in `/lanewire/call`.
pub fn name_of(key: &[u8]) -> String {
    let start = std::array::from_fn(|at| key.get(at).copied().unwrap_or(0));
    format!("/lanewire/{:032x}", u128::from_be_bytes(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_of_ten_thousand_polls_few_times_in_a_minute() {
        let (backoff, mut waited, mut polls) =
            (PollBackoff::among(10_000, Duration::from_secs(60)), Duration::ZERO, 0);
        while waited < backoff.limit && polls < 1000 {
            (waited, polls) = (waited + backoff.pause_after(waited), polls + 1);
        }
        assert!(polls <= 35 && waited == backoff.limit, "{polls} polls in {waited:?}");
    }
}
