//! The exchange of addresses through a key-value store, whose readers learn none of them.
//!
//! A store outlives restarts of the job, and the restart count differs from host to host. So each exchange
//! has a random name, which is the start of the public key that rank 0 generates for it:
//!
//! | key | written by | value |
//! |---|---|---|
//! | `/lanewire/call` | rank 0 | its public key |
//! | `/lanewire/NAME/RANK` | each other rank | its public key, and its address sealed for rank 0 |
//! | `/lanewire/NAME/outcome` | rank 0 | all addresses, sealed, or why it gave up |
//! | `/lanewire/NAME/RANK/left` | each other rank | nothing; the store may end with rank 0, which waits for this |
//!
//! Rank 0 opens an exchange by writing `/lanewire/call`. An exchange that already has an outcome, or this
//! rank's address, is left over from an earlier run.

use std::time::{Duration, Instant};

use super::{
    damaged, outcome,
    seal::{KeyPair, PublicKey, Seal, Seals},
    store::Store,
};
use crate::{
    config::Secret,
    error::{Error, ErrorKind, Result},
    job::launcher::{RankInfo, not_joined, roll_call},
    os,
    wire::address::Address,
};

const CALL: &str = "/lanewire/call";
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// How long rank 0 stays after a failure, so that the others can read its cause.
const LINGER: Duration = Duration::from_secs(2);

pub struct Exchange {
    pub rank_info: RankInfo,
    pub secret: Secret,
    pub timeout: Duration,
}

/// Paces a loop that polls: quickly at first, and not past a deadline.
pub struct PollBackoff {
    start: Instant,
    limit: Duration,
}

impl PollBackoff {
    pub fn new(limit: Duration) -> Self {
        Self { start: os::now(), limit }
    }

    /// `None` on timeout.
    pub fn next_pause(&self) -> Option<Duration> {
        let waited = os::now() - self.start;
        (waited < self.limit).then(|| (waited / 8).clamp(Duration::from_millis(1), LONGEST_PAUSE))
    }

    /// Polls for a key. Returns false on timeout.
    fn wait_for(&self, store: &mut dyn Store, key: &str) -> Result<bool> {
        while !store.has(key)? {
            let Some(pause) = self.next_pause() else { return Ok(false) };
            store.pause(pause)?;
        }
        Ok(true)
    }
}

impl Exchange {
    /// Gives every rank's address.
    pub fn run(&self, store: &mut dyn Store, own: &Address, backoff: &PollBackoff) -> Result<Vec<Address>> {
        if self.rank_info.rank == 0 {
            self.lead(store, own, backoff)
        } else {
            self.follow(store, own, backoff)
        }
    }

    fn lead(&self, store: &mut dyn Store, own: &Address, backoff: &PollBackoff) -> Result<Vec<Address>> {
        let keys = KeyPair::fresh()?;
        let call = name_of(&keys.public());
        store.set(CALL, &keys.public())?;
        let gathered = self.gather(store, &keys, own, backoff);
        // Close the listener first, as a rank that has read the outcome may at once look for the next store
        // on this port.
        store.admit_no_more();
        let gathered = gathered.and_then(|(all, seals)| Ok((outcome::pack(&all, seals)?, all)));
        let key = format!("{call}/outcome");
        let told = match &gathered {
            Ok((packed, _)) => store.set(&key, packed),
            Err(error) => store.set(&key, &outcome::pack_failure(error)),
        };
        let backoff = PollBackoff::new(if gathered.is_ok() { self.timeout } else { LINGER });
        let parted = (1..self.rank_info.size).try_for_each(|rank| {
            if store.has(&format!("{call}/{rank}"))? {
                backoff.wait_for(store, &format!("{call}/{rank}/left"))?;
            }
            Ok(())
        });
        gathered.and_then(|(_, all)| told.and(parted).map(|()| all))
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
        for rank in 1..self.rank_info.size {
            if !backoff.wait_for(store, &format!("{call}/{rank}"))? {
                return Err(not_joined(&self.missing(store, call), self.timeout));
            }
        }
        let (mut all, mut seals) = (vec![own.clone()], Vec::new());
        for rank in 1..self.rank_info.size {
            let mut value = store.get(&format!("{call}/{rank}"))?.unwrap_or_default();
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

    fn follow(&self, store: &mut dyn Store, own: &Address, backoff: &PollBackoff) -> Result<Vec<Address>> {
        let (mut last_seen, mut answered) = (None, None::<(String, Seal)>);
        let (call, result) = loop {
            // Read the call before the outcome. Rank 0 ends one exchange before it opens the next, so this
            // order misses no outcome.
            let current = store.get(CALL)?.and_then(|value| PublicKey::try_from(value).ok());
            if let Some((call, seal)) = &answered
                && let Some(packed) = store.get(&format!("{call}/outcome"))?
            {
                break (call, outcome::unpack(packed, self.rank_info, seal));
            }
            if let Some(theirs) = current.filter(|_| current != last_seen) {
                answered = self.answer(store, &theirs, own)?;
            }
            last_seen = current;
            match (backoff.next_pause(), &answered) {
                (Some(pause), _) => store.pause(pause)?,
                (None, None) => return Err(not_joined(&[0], self.timeout)),
                (None, Some((call, _))) => {
                    break (call, Err(not_joined(&self.missing(store, call), self.timeout)));
                }
            }
        };
        // Rank 0 may have gone by now.
        let _ = store.set(&format!("{call}/{}/left", self.rank_info.rank), &[]);
        result
    }

    /// Writes this rank's address for the exchange with rank 0's key `theirs`, unless that exchange is stale.
    /// Returns the exchange's name, and the key that opens its outcome.
    fn answer(
        &self,
        store: &mut dyn Store,
        theirs: &PublicKey,
        own: &Address,
    ) -> Result<Option<(String, Seal)>> {
        let (rank, call) = (self.rank_info.rank, name_of(theirs));
        let key = format!("{call}/{rank}");
        if store.has(&format!("{call}/outcome"))? || store.has(&key)? {
            return Ok(None);
        }
        let keys = KeyPair::fresh()?;
        let Seals { to_rank_0, from_rank_0 } = keys.agree(theirs, rank, self.secret.0.as_deref());
        store.set(&key, &[&keys.public()[..], &to_rank_0.close(own.to_bytes())].concat())?;
        Ok(Some((call, from_rank_0)))
    }

    /// The ranks that have not answered. If all have, rank 0 is the missing one: it has exited or is stopped.
    fn missing(&self, store: &mut dyn Store, call: &str) -> Vec<usize> {
        let mut is_complete = true;
        let missing = roll_call(self.rank_info.size, |rank| {
            let is_present = if rank == 0 { Some(true) } else { store.has(&format!("{call}/{rank}")).ok() };
            is_complete = is_present.is_some();
            is_present
        });
        if missing.is_empty() && is_complete && self.rank_info.rank != 0 { vec![0] } else { missing }
    }
}

fn name_of(key: &PublicKey) -> String {
    format!("/lanewire/{:032x}", u128::from_be_bytes(std::array::from_fn(|at| key[at])))
}
