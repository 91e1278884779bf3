//! The follower's side of every measurement.

use anyhow::{Context, Result};

use super::{
    catalogue, idle,
    pair::{LeaderCommand, Pair},
};

/// Executes the leader's commands until it sends `Quit`.
pub fn follow(mut pair: Pair) -> Result<()> {
    run_commands(&mut pair).map_err(|error| pair.share_failure(error))?;
    Ok(pair.worker.close()?)
}

fn run_commands(pair: &mut Pair) -> Result<()> {
    let mut workload = None;
    loop {
        match pair.next_command()? {
            LeaderCommand::Prepare(case) => {
                workload = Some((catalogue::find(&case.test)?.prepare)(pair, &case)?)
            }
            LeaderCommand::Run(steps) => {
                workload.as_mut().context("no test was prepared")?.follow(pair, steps)?
            }
            LeaderCommand::Finish => workload.take().context("no test was prepared")?.finish(pair)?,
            LeaderCommand::ConnectIdle(addresses) => idle::connect_all(&mut pair.worker, &addresses)?,
            LeaderCommand::Quit => return pair.confirm(),
        }
        pair.confirm()?;
    }
}
