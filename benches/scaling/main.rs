//! Whether ten times the work costs ten times as much. `scaling [N] [WORD]` runs each case whose name holds
//! the word, with N items and with 10 N, and prints the processor time of both.
//!
//! One thread drives both workers, so nothing spins for a peer. Where order matters, a case uses an
//! unfavourable one.

mod messages;
mod objects;

use std::{env, error::Error, time::Duration};

use lanewire::{Context, Endpoint, Request, Result, Worker};
use rustix::time::{ClockId, clock_gettime};

const REPEATS: usize = 3;

type Case = (&'static str, fn(Pair, usize) -> Result<()>);

/// Two workers on shared memory.
struct Pair {
    near: Worker,
    far: Worker,
    /// The endpoint from `near` to `far`.
    to: Endpoint,
}

impl Pair {
    fn new(context: &Context) -> Result<Self> {
        let (mut near, far) = (context.worker()?, context.worker()?);
        let to = near.connect(&far.address())?;
        near.wait_connected(to)?;
        Ok(Self { near, far, to })
    }

    fn progress_until_idle(&mut self) -> Result<()> {
        while self.near.progress()? | self.far.progress()? {}
        Ok(())
    }

    /// Waits for requests of the near worker, and counts those that succeed.
    fn finish<B: Send + 'static>(&mut self, requests: impl IntoIterator<Item = Request<B>>) -> Result<usize> {
        let mut successes = 0;
        for request in requests {
            while !self.near.test(&request) {
                self.far.progress()?;
            }
            successes += usize::from(self.near.wait(request).is_ok());
        }
        Ok(successes)
    }
}

/// A scrambled permutation of `0..count`.
fn scattered(count: usize) -> impl Iterator<Item = usize> {
    const PRIME: usize = 2_654_435_761;
    (0..count).map(move |at| at * PRIME % count)
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

fn milliseconds(context: &Context, (_, run): Case, count: usize) -> Result<f64> {
    let once = |least: Duration, _| {
        let (pair, start) = (Pair::new(context)?, processor_time());
        run(pair, count).map(|()| least.min(processor_time() - start))
    };
    Ok((0..REPEATS).try_fold(Duration::MAX, once)?.as_secs_f64() * 1e3)
}

fn main() -> Result<(), Box<dyn Error>> {
    let count: u32 = env::args()
        .nth(1)
        .map_or(Ok(10_000), |text| text.parse())
        .map_err(|_| "usage: scaling [N] [WORD]")?;
    let (count, word) = (count as usize, env::args().nth(2).unwrap_or_default());
    let context = Context::builder().ignore_environment().transports("shm").build()?;
    println!("{:44} {:>10} {:>10} {:>6}", "milliseconds", count, 10 * count, "ratio");
    for &case in messages::CASES.iter().chain(objects::CASES).filter(|case| case.0.contains(&word)) {
        let (few, many) = (milliseconds(&context, case, count)?, milliseconds(&context, case, 10 * count)?);
        println!("{:44} {few:10.1} {many:10.1} {:6.1}", case.0, many / few);
    }
    Ok(())
}
