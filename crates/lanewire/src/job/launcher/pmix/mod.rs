//! A client of PMIx, which Open MPI's `mpirun` and `srun --mpi=pmix` serve.

mod abi;
mod calls;

use std::{
    ffi::{CStr, CString},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use calls::{Datum, Pmix};

use super::{Backend, ROLL_CALL, RankInfo, not_joined, roll_call, timed_out};
use crate::{
    error::{Error, ErrorKind, Result},
    os,
    wire::address::Address,
};

/// Up to this size, each rank asks about all others after a timeout. That takes a request for each pair of ranks.
const FULL_ROLL_CALL: usize = 256;
/// In a larger job, each asks only about so many that follow it.
const FOLLOWERS: usize = 32;

pub struct Client {
    pmix: Pmix,
    pub rank_info: RankInfo,
    timeout: Duration,
    /// The key of each round. The keys are leaked, as the library keeps a pointer to the key of a request,
    /// even if that is never answered.
    keys: Vec<&'static CStr>,
    /// A fence is still under way, or has failed.
    is_broken: bool,
}

impl Client {
    pub fn connect(timeout: Duration) -> Result<Self> {
        // The library cannot be relied on to start again once it has been finalised.
        static HAS_JOINED: AtomicBool = AtomicBool::new(false);
        if HAS_JOINED.swap(true, Ordering::Relaxed) {
            return Err(Error::invalid("this process has joined its job already"));
        }
        let pmix = Pmix::start()?;
        let rank_info = RankInfo { rank: pmix.rank(), size: 0 };
        let mut client = Self { pmix, rank_info, timeout, keys: Vec::new(), is_broken: false };
        match client.get(abi::RANK_WILDCARD, abi::JOB_SIZE)? {
            Datum::Number(size) if size as usize > rank_info.rank => client.rank_info.size = size as usize,
            _ => return Err(Error::new(ErrorKind::Protocol, "the launcher gave no size that fits the job")),
        }
        Ok(client)
    }

    fn get(&self, rank: u32, key: &'static CStr) -> Result<Datum> {
        let answer = self.pmix.start_get(rank, key).recv_timeout(self.timeout);
        let answer = answer.map_err(|_| timed_out("the launcher did not answer", self.timeout))?;
        answer.map_err(|status| self.pmix.failure(&format!("get {key:?} from the launcher"), status))
    }

    /// Finds the ranks that have not published. A value can be fetched without a fence once its rank has
    /// committed it, and until then the request waits.
    fn missing(&self, round: usize) -> Vec<usize> {
        let (ranks, patience) = (asked_about(self.rank_info), ROLL_CALL.min(self.timeout));
        let answers: Vec<_> =
            ranks.iter().map(|&rank| self.pmix.start_get(rank as u32, self.keys[round])).collect();
        let end = os::now() + patience;
        let missing = roll_call(ranks.len(), |at| {
            Some(matches!(answers[at].recv_timeout(end.saturating_duration_since(os::now())), Ok(Ok(_))))
        });
        // The first rank to fail may end the job, so it should be one that can name the cause.
        if missing.is_empty() && ranks.len() < self.rank_info.size {
            std::thread::sleep((end + patience).saturating_duration_since(os::now()));
        }
        missing.into_iter().map(|at| ranks[at]).collect()
    }
}

/// The ranks that one rank's roll call covers, in order.
fn asked_about(RankInfo { rank, size }: RankInfo) -> Vec<usize> {
    let count = if size <= FULL_ROLL_CALL { size } else { FOLLOWERS };
    let mut ranks: Vec<_> = (1..=count).map(|ahead| (rank + ahead) % size).collect();
    ranks.sort_unstable();
    ranks
}

impl Backend for Client {
    fn publish(&mut self, round: usize, address: &Address) -> Result<()> {
        if std::mem::replace(&mut self.is_broken, true) {
            return Err(Error::new(
                ErrorKind::PeerLost,
                "an earlier exchange through the launcher has failed",
            ));
        }
        let text = |text: String| CString::new(text).expect("it holds no NUL");
        self.keys.push(Box::leak(text(format!("lanewire-{round}")).into_boxed_c_str()));
        self.pmix.put(self.keys[round], &text(address.to_string()))?;
        match self.pmix.start_fence().recv_timeout(self.timeout) {
            Ok(Ok(_)) => self.is_broken = false,
            Err(_) => return Err(not_joined(&self.missing(round), self.timeout)),
            // The launcher has a time limit of its own, and fails the fence when a rank exits.
            Ok(Err(status)) => {
                let whom =
                    self.missing(round).first().map_or("all ranks".into(), |rank| format!("rank {rank}"));
                return Err(self.pmix.failure(&format!("wait for {whom} to join the job"), status));
            }
        }
        Ok(())
    }

    fn look_up(&mut self, round: usize, rank: usize) -> Result<Address> {
        match self.get(rank as u32, self.keys[round])? {
            Datum::Text(text) => text.parse(),
            _ => Err(Error::new(ErrorKind::Protocol, format!("rank {rank} published no address"))),
        }
    }

    fn leave(&mut self) {
        if !self.is_broken {
            self.pmix.finalize();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_roll_call_covers_a_small_job_and_the_next_ranks_of_a_large_one() {
        assert_eq!(asked_about(RankInfo { rank: 2, size: 4 }), [0, 1, 2, 3]);
        assert_eq!(
            asked_about(RankInfo { rank: 9997, size: 10_000 }),
            Vec::from_iter((0..30).chain([9998, 9999]))
        );
    }
}
