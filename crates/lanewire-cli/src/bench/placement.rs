//! Which core each side runs on.

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Clone, Copy)]
pub struct Cores {
    pub leader: usize,
    pub follower: usize,
}

impl Cores {
    /// The first two that this process may use, or the only one twice.
    pub fn choose() -> Result<Self> {
        let allowed = sched_getaffinity(None).context("cannot read the allowed cores")?;
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let leader = cores.next().context("no core is allowed")?;
        Ok(Self { leader, follower: cores.next().unwrap_or(leader) })
    }
}

/// Pins this thread, and with it the threads and processes that it starts from now on.
pub fn pin(core: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).with_context(|| format!("cannot pin this process to core {core}"))
}
