//! The measured loops. None reads a clock, allocates or reports progress between messages.

pub mod active;
pub mod bandwidth;
pub mod collective;
pub mod matching;
mod one_buffer;
pub mod one_sided;
pub mod tagged;
mod tagged_buffer;
pub mod transfers;

use std::ops::Range;

use anyhow::Result;

use super::pair::Pair;

/// One side of a running test. Both sides get the same ranges of steps, which are consecutive and start at 0.
pub trait Workload {
    fn lead(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()>;

    /// Returns only once everything that the leader sent in these steps has arrived.
    fn follow(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()>;

    /// Every batch is a multiple of this many steps.
    fn granularity(&self) -> u64 {
        1
    }

    /// Cleans up, so that the next test can use the same worker.
    fn finish(self: Box<Self>, _: &mut Pair) -> Result<()> {
        Ok(())
    }
}

/// Sends and receives numbered messages one at a time. [`PingPong`] and [`Stream`] are built on it.
trait Messenger {
    fn send(&mut self, pair: &mut Pair, number: u64) -> Result<()>;

    /// Waits for the message with this number. Each side numbers its own from 0.
    fn receive(&mut self, pair: &mut Pair, number: u64) -> Result<()>;
}

struct PingPong<C>(C);

impl<C: Messenger> Workload for PingPong<C> {
    fn lead(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        for number in steps {
            self.0.send(pair, number)?;
            self.0.receive(pair, number)?;
        }
        Ok(())
    }

    fn follow(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        for number in steps {
            self.0.receive(pair, number)?;
            self.0.send(pair, number)?;
        }
        Ok(())
    }
}

struct Stream<C>(C);

impl<C: Messenger> Workload for Stream<C> {
    fn lead(&mut self, pair: &mut Pair, mut steps: Range<u64>) -> Result<()> {
        steps.try_for_each(|number| self.0.send(pair, number))
    }

    fn follow(&mut self, pair: &mut Pair, mut steps: Range<u64>) -> Result<()> {
        steps.try_for_each(|number| self.0.receive(pair, number))
    }
}
