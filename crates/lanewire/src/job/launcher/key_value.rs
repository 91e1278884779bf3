//! A key-value store that the program brings.

use std::{error, thread, time::Duration};

use super::{
    RankInfo, misconfigured,
    torch::{
        exchange::{Addresses, Exchange, PollBackoff},
        store::{Store, poll},
    },
};
use crate::{
    config::Config,
    error::{Error, ErrorKind, Result},
    wire::address::Address,
};

type Cause = Box<dyn error::Error + Send + Sync>;

/// A store that all ranks can read and write, for [`Job::from_store`](crate::Job::from_store).
pub trait KeyValueStore {
    /// Gives a key a value, in place of any that it has.
    fn set(&mut self, key: &str, value: &[u8]) -> Result<(), Cause>;

    /// A key's value, or `None` at once if it has none.
    fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>, Cause>;

    /// Waits until all these keys have values, and gives false if the time runs out first. A store that cannot wait gives `None`,
    /// and is polled instead.
    fn wait(&mut self, _keys: &[String], _timeout: Duration) -> Option<Result<bool, Cause>> {
        None
    }
}

struct Brought<'a>(&'a mut dyn KeyValueStore);

fn failed(cause: Cause) -> Error {
    Error::new(ErrorKind::System, format!("the job's store failed: {cause}"))
}

impl Store for Brought<'_> {
    fn set(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.0.set(key, value).map_err(failed)
    }

    fn has(&mut self, key: &str) -> Result<bool> {
        self.get(key).map(|value| value.is_some())
    }

    fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>> {
        self.0.get(key).map_err(failed)
    }

    fn wait(&mut self, keys: &[String], backoff: &PollBackoff) -> Result<bool> {
        match backoff.time_left().and_then(|left| self.0.wait(keys, left)) {
            Some(outcome) => outcome.map_err(failed),
            None => poll(self, keys, backoff),
        }
    }

    fn pause(&mut self, time: Duration) -> Result<()> {
        thread::sleep(time);
        Ok(())
    }
}

/// Gives every rank's address.
pub fn exchange(
    store: &mut dyn KeyValueStore,
    rank_info: RankInfo,
    own: &Address,
    config: &Config,
    timeout: Duration,
) -> Result<Vec<Address>> {
    let exchange = Exchange { rank_info, secret: config.secret.clone(), timeout };
    // Rank 0 alone polls its keys.
    let pollers = if rank_info.rank == 0 { 1 } else { rank_info.size };
    match exchange.run(&mut Brought(store), false, own, &PollBackoff::among(pollers, timeout))? {
        Addresses::All(all) => Ok(all),
        Addresses::Paged(_) => Err(misconfigured("rank 0 has joined with `from_env`, so every rank must")),
    }
}
