//! The exchange of addresses through the launcher that started this process.

mod detect;
pub mod key_value;
pub mod pmi;
mod pmix;
pub mod torch;

use std::{env, time::Duration};

use detect::LauncherKind;

use crate::{
    config::Config,
    error::{Error, ErrorKind, Result},
    os::fork::Generation,
    wire::address::Address,
};

/// After a timeout, how long a rank spends on finding out which ranks are missing.
const ROLL_CALL: Duration = Duration::from_secs(5);
/// In a larger job, one rank calls the roll for all.
const SMALL_JOB: usize = 32;
const MOST_NAMED: usize = 8;

/// This process's rank, and the size of its job.
#[derive(Clone, Copy)]
pub struct RankInfo {
    pub rank: usize,
    pub size: usize,
}

/// The connection to the launcher. Each worker's address is exchanged in a round of its own.
pub struct Launcher {
    client: Box<dyn Backend>,
    pub rank_info: RankInfo,
    /// How many workers this rank has published.
    rounds: usize,
    generation: Generation,
}

/// A client of one launcher's protocol.
pub trait Backend: Send {
    /// Publishes this rank's address for a round, and waits until all ranks have.
    fn publish(&mut self, round: usize, address: &Address) -> Result<()>;

    fn look_up(&mut self, round: usize, rank: usize) -> Result<Address>;

    /// Tells the launcher that this rank has finished.
    fn leave(&mut self) {}
}

impl Launcher {
    /// `None` if this process is a job of one.
    pub fn from_env(config: &Config) -> Result<Option<Self>> {
        let timeout = config.connect_timeout;
        let (rank_info, client): (_, Box<dyn Backend>) = match detect::innermost() {
            None => return Ok(None),
            Some(LauncherKind::Pmi) => {
                let rank_info = RankInfo::from_env("PMI_RANK", "PMI_SIZE")?;
                (rank_info, Box::new(pmi::Client::connect(rank_info, timeout)?))
            }
            Some(LauncherKind::Pmix) => {
                let client = pmix::Client::connect(timeout)?;
                (client.rank_info, Box::new(client))
            }
            Some(LauncherKind::Torchrun | LauncherKind::TorchVariables) => {
                match RankInfo::from_env("RANK", "WORLD_SIZE")? {
                    RankInfo { size: 1, .. } => return Ok(None),
                    rank_info => (rank_info, Box::new(torch::Client::from_env(rank_info, config)?)),
                }
            }
            Some(LauncherKind::PmiPort) => {
                return Err(misconfigured("this launcher serves PMI on a port; start it without -pmi-port"));
            }
            Some(LauncherKind::Srun) => {
                return alone_or(
                    "SLURM_STEP_NUM_TASKS",
                    "start them with `srun --mpi=pmix` or `srun --mpi=pmi2`",
                );
            }
            Some(LauncherKind::Other) => {
                return alone_or(
                    "PMI_SIZE",
                    "make it serve PMIx or set PMI_FD, or use `Job::from_allgather`",
                );
            }
        };
        Ok(Some(Self::new(client, rank_info)))
    }

    pub fn new(client: Box<dyn Backend>, rank_info: RankInfo) -> Self {
        Self { client, rank_info, rounds: 0, generation: Generation::current() }
    }

    /// Publishes the address of this rank's next worker, waits for all ranks, and returns the round's number.
    pub fn publish(&mut self, address: &Address) -> Result<usize> {
        let round = self.rounds;
        self.rounds += 1;
        self.client()?.publish(round, address)?;
        Ok(round)
    }

    pub fn look_up(&mut self, round: usize, rank: usize) -> Result<Address> {
        self.client()?.look_up(round, rank)
    }

    fn client(&mut self) -> Result<&mut dyn Backend> {
        if self.generation.is_inherited() { Err(Error::forked()) } else { Ok(&mut *self.client) }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        // A panicking rank does not finalise, because MPICH's `mpiexec` aborts the job only for a rank that
        // exits without doing so.
        if !std::thread::panicking() && !self.generation.is_inherited() {
            self.client.leave();
        }
    }
}

impl RankInfo {
    fn from_env(rank_name: &str, size_name: &str) -> Result<Self> {
        let (rank, size) = (number(rank_name)?, number(size_name)?);
        if rank >= size {
            return Err(misconfigured(format!(
                "the launcher's {rank_name}={rank} is not below its {size_name}={size}"
            )));
        }
        Ok(Self { rank, size })
    }
}

/// For a launcher that offers no exchange: a single task runs alone, but several must fail rather than each
/// run as a job of one.
fn alone_or(size_name: &str, remedy: &str) -> Result<Option<Launcher>> {
    match number(size_name)? {
        0 | 1 => Ok(None),
        size => Err(misconfigured(format!(
            "the launcher started {size} tasks ({size_name}), but offers them no exchange of addresses; {remedy}"
        ))),
    }
}

fn number(name: &str) -> Result<usize> {
    let text = env::var(name).unwrap_or_default();
    let number = text.trim().parse::<i32>().ok().and_then(|number| usize::try_from(number).ok());
    number.ok_or_else(|| misconfigured(format!("the launcher's {name}={text:?} is no number")))
}

fn misconfigured(text: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, text)
}

fn timed_out(what: &str, timeout: Duration) -> Error {
    Error::new(ErrorKind::TimedOut, format!("{what} within {timeout:?} (LANEWIRE_CONNECT_TIMEOUT)"))
}

/// The error for ranks that did not join in time. `missing` is empty if the launcher could not tell which.
fn not_joined(missing: &[usize], timeout: Duration) -> Error {
    let list = |ranks: &[usize]| ranks.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let who = match missing {
        [] => return timed_out("not all ranks joined the job", timeout),
        [rank] => format!("rank {rank}"),
        [first @ .., last] if missing.len() <= MOST_NAMED => format!("ranks {} and {last}", list(first)),
        _ => format!("ranks {} and others", list(&missing[..MOST_NAMED])),
    };
    timed_out(&format!("{who} did not join the job"), timeout)
}

/// Lists the absent ranks, up to one more than an error names. If `is_present` returns `None`, it stops
/// early.
fn roll_call(size: usize, mut is_present: impl FnMut(usize) -> Option<bool>) -> Vec<usize> {
    let answers = (0..size).map_while(|rank| Some((rank, is_present(rank)?)));
    answers.filter(|&(_, is_present)| !is_present).map(|(rank, _)| rank).take(MOST_NAMED + 1).collect()
}
