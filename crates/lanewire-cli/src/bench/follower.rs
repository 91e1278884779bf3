//! The follower's side of every measurement.

use anyhow::{Context, Result};

use super::{
    catalogue, idle,
    pair::{Order, Pair},
};

/// Carries out the leader's orders until it has no more.
pub fn follow(mut pair: Pair) -> Result<()> {
    obey(&mut pair).map_err(|error| pair.share_failure(error))?;
    Ok(pair.worker.close()?)
}

fn obey(pair: &mut Pair) -> Result<()> {
    let mut exercise = None;
    loop {
        match pair.next_order()? {
            Order::Prepare(case) => exercise = Some((catalogue::find(&case.test)?.prepare)(pair, &case)?),
            Order::Run(steps) => exercise.as_mut().context("no test was prepared")?.follow(pair, steps)?,
            Order::Finish => exercise.take().context("no test was prepared")?.finish(pair)?,
            Order::Visit(addresses) => idle::visit(&mut pair.worker, &addresses)?,
            Order::Quit => return pair.confirm(),
        }
        pair.confirm()?;
    }
}
