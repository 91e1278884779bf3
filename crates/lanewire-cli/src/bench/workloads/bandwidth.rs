//! `tag-bw` and `window-rate`: a window of non-blocking sends, and as many receives posted ahead.

use std::{collections::VecDeque, marker::PhantomData, ops::Range};

use anyhow::Result;
use lanewire::Request;

use super::{Workload, one_buffer};
use crate::{
    arguments::buffer,
    bench::{
        catalogue::{Buffers, Case, Window},
        pair::Pair,
        verify::{Contents, Pattern, Rewritten},
    },
};

pub const DATA: u64 = 0;
const WINDOW_DONE: u64 = 1;

pub fn prepare<const VERIFY: bool>(_: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    match case.window()?.buffers {
        Buffers::One => one_buffer::prepare(case),
        Buffers::PerSlot if case.rewrite => PerSlot::<Rewritten>::prepare(case),
        Buffers::PerSlot => PerSlot::<Pattern<VERIFY>>::prepare(case),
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
struct PerSlot<C>(Slots<Vec<u8>>, PhantomData<C>);

impl<C: Contents> PerSlot<C> {
    fn prepare(case: &Case) -> Result<Box<dyn Workload>> {
        let window = case.window()?;
        let buffers = (0..window.slots).map(|_| buffer(case.size, case.size.saturating_mul(window.slots)));
        Ok(Box::new(Windowed(window, Self(Slots::new(buffers.collect::<Result<_>>()?), PhantomData))))
    }
}

impl<C: Contents> Windows for PerSlot<C> {
    fn send(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        let start = |pair: &mut Pair, number, mut buffer: Vec<u8>| {
            C::fill(&mut buffer, number);
            Ok(pair.worker.start_send(pair.peer, DATA, buffer))
        };
        self.0.run(pair, steps, start, |_, _, _| Ok(()))
    }

    fn receive(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        let start = |pair: &mut Pair, _, buffer| Ok(pair.worker.start_recv(pair.filter(DATA), buffer));
        self.0.run(pair, steps, start, |number, buffer, len| C::check(buffer, len, number))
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
