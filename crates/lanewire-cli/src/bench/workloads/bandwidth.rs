//! `tag-bw` and `window-rate`: a window of non-blocking sends, and as many receives posted ahead.

use std::{collections::VecDeque, marker::PhantomData, ops::Range};

use anyhow::Result;
use lanewire::{MessageBuffer, Request};

use super::{Workload, one_buffer, tagged_buffer::TaggedBuffer};
use crate::bench::{
    catalogue::{Buffers, Case, Window},
    pair::Pair,
    verify::{Contents, Pattern, Rewritten},
};

const WINDOW_DONE: u64 = 1;

pub fn prepare<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    match case.window()?.buffers {
        Buffers::One => one_buffer::prepare(pair, case),
        Buffers::PerSlot if case.rewrite => per_slot::<Rewritten>(pair, case),
        Buffers::PerSlot => per_slot::<Pattern<VERIFY>>(pair, case),
    }
}

fn per_slot<C: Contents>(pair: &Pair, case: &Case) -> Result<Box<dyn Workload>> {
    if case.allocated {
        PerSlot::<MessageBuffer, C>::prepare(pair, case)
    } else {
        PerSlot::<Vec<u8>, C>::prepare(pair, case)
    }
}

/// Sends or receives the messages of some steps, with the window kept full, and returns when all have ended.
pub trait Windows {
    fn send(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()>;

    fn receive(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()>;
}

/// The leader sends and the follower receives. In lockstep, the follower answers each window.
pub struct Windowed<W>(pub Window, pub W);

impl<W: Windows> Workload for Windowed<W> {
    fn lead(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        for range in lockstep_ranges(steps, self.0) {
            self.1.send(pair, range)?;
            if self.0.lockstep {
                pair.worker.recv::<u8>(pair.filter(WINDOW_DONE), &mut [])?;
            }
        }
        Ok(())
    }

    fn follow(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        for range in lockstep_ranges(steps, self.0) {
            self.1.receive(pair, range)?;
            if self.0.lockstep {
                pair.worker.send::<u8>(pair.peer, WINDOW_DONE, &[])?;
            }
        }
        Ok(())
    }

    fn granularity(&self) -> u64 {
        self.0.granularity()
    }
}

/// Splits the steps at each point where the sender waits for the receiver.
pub fn lockstep_ranges(steps: Range<u64>, window: Window) -> impl Iterator<Item = Range<u64>> {
    let (end, len) = (steps.end, if window.lockstep { window.slots } else { usize::MAX });
    steps.step_by(len).map(move |start| start..start.saturating_add(len as u64).min(end))
}

/// Requests that each own a buffer.
struct PerSlot<B: TaggedBuffer, C> {
    slots: Slots<B>,
    scratch: Vec<u8>,
    contents: PhantomData<C>,
}

impl<B: TaggedBuffer, C: Contents> PerSlot<B, C> {
    fn prepare(pair: &Pair, case: &Case) -> Result<Box<dyn Workload>> {
        let window = case.window()?;
        let slots = Slots::new(B::several(pair, case.size, window.slots)?);
        Ok(Box::new(Windowed(window, Self { slots, scratch: Vec::new(), contents: PhantomData })))
    }
}

impl<B: TaggedBuffer, C: Contents> Windows for PerSlot<B, C> {
    fn send(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        let start = |pair: &mut Pair, number, mut buffer: B| {
            buffer.fill::<C>(number, &mut self.scratch)?;
            Ok(buffer.start_send(pair))
        };
        self.slots.run(pair, steps, start, |_, _, _| Ok(()))
    }

    fn receive(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        let start = |pair: &mut Pair, _, buffer: B| Ok(buffer.start_recv(pair));
        let inspect = |number, buffer: &B, len| buffer.check::<C>(len, number, &mut self.scratch);
        self.slots.run(pair, steps, start, inspect)
    }
}

/// A pool of buffers, each either free or owned by a request in flight.
pub struct Slots<B: Send + 'static> {
    free: Vec<B>,
    busy: VecDeque<Request<B>>,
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
        mut start: impl FnMut(&mut Pair, u64, B) -> Result<Request<B>>,
        mut inspect: impl FnMut(u64, &B, usize) -> Result<()>,
    ) -> Result<()> {
        loop {
            let buffer = match self.free.pop_if(|_| !steps.is_empty()) {
                Some(buffer) => buffer,
                None => {
                    let Some(request) = self.busy.pop_front() else { return Ok(()) };
                    let (status, buffer) = pair.worker.wait(request).map_err(lanewire::Error::from)?;
                    inspect(steps.start - 1 - self.busy.len() as u64, &buffer, status.len())?;
                    buffer
                }
            };
            match steps.next() {
                Some(number) => self.busy.push_back(start(pair, number, buffer)?),
                None => self.free.push(buffer),
            }
        }
    }
}
