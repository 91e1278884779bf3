//! `tag-bw`: a window of non-blocking sends that own their heap buffers.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use anyhow::{Context, Result};
use lanewire::Request;

use super::Workload;
use crate::{
    arguments::buffer,
    bench::{
        catalogue::{Buffers, Case, Window},
        pair::Pair,
        verify::{check, fill},
    },
};

const DATA: u64 = 0;
const WINDOW_DONE: u64 = 1;

pub fn prepare<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    let window = case.window()?;
    let count = if window.buffers == Buffers::One { 1 } else { window.slots };
    let buffers = (0..count).map(|_| buffer(case.size, case.size.saturating_mul(count)));
    let mut buffers = buffers.collect::<Result<Vec<_>>>()?;
    let (mut outgoing, mut incoming) = (Vec::new(), Vec::new());
    if pair.is_leader {
        outgoing.extend(buffers.into_iter().map(|buffer| Outgoing(Arc::new(buffer))));
        outgoing.resize(window.slots, outgoing[0].clone());
    } else {
        // Safe code cannot give one buffer to several receives, so with one buffer only one is posted at a
        // time.
        incoming.append(&mut buffers);
    }
    let (sends, receives) = (Slots::new(outgoing), Slots::new(incoming));
    Ok(Box::new(Bandwidth::<VERIFY> { window, sends, receives }))
}

/// A send buffer that several requests may hold at once.
#[derive(Clone)]
struct Outgoing(Arc<Vec<u8>>);

impl AsRef<[u8]> for Outgoing {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A pool of buffers, each either free or owned by a request in flight.
pub struct Slots<B: Send + 'static> {
    free: Vec<B>,
    busy: VecDeque<(u64, Request<B>)>,
}

impl<B: Send + 'static> Slots<B> {
    pub fn new(free: Vec<B>) -> Self {
        Self { busy: VecDeque::with_capacity(free.len()), free }
    }

    /// Keeps every buffer busy until the steps have all ended. `inspect` sees each step's buffer and length.
    #[inline(always)]
    pub fn run(
        &mut self,
        pair: &mut Pair,
        mut steps: Range<u64>,
        start: impl Fn(&mut Pair, u64, B) -> Result<Request<B>>,
        inspect: impl Fn(u64, &B, usize) -> Result<()>,
    ) -> Result<()> {
        loop {
            while let Some(buffer) = self.free.pop_if(|_| !steps.is_empty()) {
                self.busy.push_back((steps.start, start(pair, steps.start, buffer)?));
                steps.start += 1;
            }
            let Some((number, request)) = self.busy.pop_front() else { return Ok(()) };
            let (status, buffer) = pair.worker.wait(request).map_err(lanewire::Error::from)?;
            inspect(number, &buffer, status.len())?;
            self.free.push(buffer);
        }
    }
}

struct Bandwidth<const VERIFY: bool> {
    window: Window,
    sends: Slots<Outgoing>,
    receives: Slots<Vec<u8>>,
}

/// Splits the steps at each point where the sender waits for the receiver.
pub fn lockstep_ranges(steps: Range<u64>, window: Window) -> impl Iterator<Item = Range<u64>> {
    let (end, len) = (steps.end, if window.lockstep { window.slots } else { usize::MAX });
    steps.step_by(len).map(move |start| start..start.saturating_add(len as u64).min(end))
}

impl<const VERIFY: bool> Workload for Bandwidth<VERIFY> {
    fn lead(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        let start = |pair: &mut Pair, number, mut buffer: Outgoing| {
            if VERIFY {
                fill::<VERIFY>(
                    Arc::get_mut(&mut buffer.0).context("a shared buffer cannot be verified")?,
                    number,
                );
            }
            Ok(pair.worker.start_send(pair.peer, DATA, buffer))
        };
        for range in lockstep_ranges(steps, self.window) {
            self.sends.run(pair, range, start, |_, _, _| Ok(()))?;
            if self.window.lockstep {
                pair.worker.recv::<u8>(pair.filter(WINDOW_DONE), &mut [])?;
            }
        }
        Ok(())
    }

    fn follow(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        let start = |pair: &mut Pair, _, buffer| Ok(pair.worker.start_recv(pair.filter(DATA), buffer));
        let inspect = |number, buffer: &Vec<u8>, len| check::<VERIFY>(buffer, len, buffer.len(), number);
        for range in lockstep_ranges(steps, self.window) {
            self.receives.run(pair, range, start, inspect)?;
            if self.window.lockstep {
                pair.worker.send::<u8>(pair.peer, WINDOW_DONE, &[])?;
            }
        }
        Ok(())
    }

    fn granularity(&self) -> u64 {
        self.window.granularity()
    }
}
