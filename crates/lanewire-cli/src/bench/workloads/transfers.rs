//! `put-bw`, `get-bw` and `scatter`: a window of non-blocking transfers between two regions.

use std::ops::Range;

use anyhow::Result;
use lanewire::{Level, Part, Region, Remote};
use serde::{Deserialize, Serialize};

use super::{
    Workload,
    bandwidth::{Slots, lockstep_ranges},
    one_sided::open_regions,
};
use crate::{
    arguments::buffer,
    bench::{
        Options,
        catalogue::{Buffers, Case, Window, in_region},
        pair::Pair,
        verify::{check, fill},
    },
};

const READY: u64 = 1;
const FLUSHED: u64 = 2;
const CHECKED: u64 = 3;
const BLOCKS: usize = 20_000;
/// Each side visits its blocks with one of these primes as the stride, so that consecutive blocks are never
/// adjacent.
const STRIDES: [usize; 2] = [7919, 4729];

/// The blocks of one transfer, each of the case's size.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct BlockList {
    pub blocks: usize,
    pub scattered: bool,
}

pub fn scatter_variants(case: Case, options: &Options) -> Result<Vec<Case>> {
    let window = Some(Window { slots: 1, buffers: Buffers::PerSlot, lockstep: case.verify });
    let variant = |scattered| Case {
        window,
        block_list: Some(BlockList { blocks: BLOCKS, scattered }),
        ..case.clone()
    };
    Ok([in_region(variant(true), options)?, in_region(variant(false), options)?].concat())
}

pub fn puts<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    Ok(Box::new(Transfers::<VERIFY>::new(pair, case, true)?))
}

pub fn gets<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    Ok(Box::new(Transfers::<VERIFY>::new(pair, case, false)?))
}

/// The `(offset, length)` pieces of a buffer, in the region of the leader or of the follower.
fn pieces(case: &Case, buffer: usize, is_leader: bool) -> Vec<(usize, usize)> {
    let (start, stride) = (buffer * case.bytes(), STRIDES[usize::from(is_leader)]);
    match case.block_list {
        Some(BlockList { blocks, scattered: true }) => {
            (0..blocks).map(|block| (start + block * stride % blocks * case.size, case.size)).collect()
        }
        _ => vec![(start, case.bytes())],
    }
}

struct Transfers<const VERIFY: bool> {
    is_put: bool,
    window: Window,
    region: Region,
    /// The remote and the local side of each buffer. Steps use the buffers round-robin.
    buffer_pairs: Vec<(Remote, Part)>,
    pieces: Vec<Vec<(usize, usize)>>,
    slots: Slots<Part>,
    /// A contiguous copy of one message, for `VERIFY`.
    message: Vec<u8>,
}

impl<const VERIFY: bool> Transfers<VERIFY> {
    fn new(pair: &mut Pair, case: &Case, is_put: bool) -> Result<Self> {
        let (window, is_leader) = (case.window()?, pair.is_leader);
        let buffers = 0..if window.buffers == Buffers::One { 1 } else { window.slots };
        let (region, key) = open_regions(pair, case, case.bytes().saturating_mul(buffers.len()))?;
        let own: Vec<_> = buffers.map(|buffer| pieces(case, buffer, is_leader)).collect();
        let buffer_pair = |(buffer, own): (usize, &Vec<(usize, usize)>)| {
            let remote = match &pieces(case, buffer, !is_leader)[..] {
                &[(offset, _)] => Remote::at(pair.peer, key, offset),
                pages => Remote::pages(pair.peer, pages.iter().map(|&(offset, len)| (key, offset, len)))?,
            };
            Ok((
                remote.level(Level::Local),
                Part::pages(own.iter().map(|&(offset, len)| (&region, offset, len)))?,
            ))
        };
        let buffer_pairs = own.iter().enumerate().map(buffer_pair).collect::<Result<Vec<_>>>()?;
        let slots = Slots::new(vec![buffer_pairs[0].1.clone(); window.slots]);
        let message = buffer(if VERIFY { case.bytes() } else { 0 }, region.len())?;
        Ok(Self { is_put, window, region, buffer_pairs, pieces: own, slots, message })
    }

    /// With `VERIFY`, fills the buffers of these steps on the source side.
    fn write(&mut self, pair: &Pair, steps: Range<u64>) -> Result<()> {
        for number in steps.take_while(|_| VERIFY && self.is_put == pair.is_leader) {
            fill::<VERIFY>(&mut self.message, number);
            let pieces = &self.pieces[number as usize % self.pieces.len()];
            for (&(offset, _), bytes) in pieces.iter().zip(self.message.chunks(pieces[0].1.max(1))) {
                self.region.write(offset, bytes)?;
            }
        }
        Ok(())
    }

    /// With `VERIFY`, checks the buffers of these steps on the destination side.
    fn inspect(&mut self, pair: &Pair, steps: Range<u64>) -> Result<()> {
        for number in steps.take_while(|_| VERIFY && self.is_put != pair.is_leader) {
            let pieces = &self.pieces[number as usize % self.pieces.len()];
            for (&(offset, _), bytes) in pieces.iter().zip(self.message.chunks_mut(pieces[0].1.max(1))) {
                self.region.read(offset, bytes)?;
            }
            check::<VERIFY>(&self.message, self.message.len(), self.message.len(), number)?;
        }
        Ok(())
    }
}

impl<const VERIFY: bool> Workload for Transfers<VERIFY> {
    fn lead(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        for range in lockstep_ranges(steps, self.window) {
            self.write(pair, range.clone())?;
            if VERIFY {
                pair.worker.recv::<u8>(pair.filter(READY), &mut [])?;
            }
            let start = |pair: &mut Pair, number: u64, part: Part| {
                let (remote, part) = match &self.buffer_pairs[..] {
                    [(remote, _)] => (remote, part),
                    buffer_pairs => {
                        let (remote, part) = &buffer_pairs[number as usize % buffer_pairs.len()];
                        (remote, part.clone())
                    }
                };
                let worker = &mut pair.worker;
                Ok(if self.is_put {
                    worker.start_put_from(remote, part)
                } else {
                    worker.start_get_into(remote, part)
                })
            };
            self.slots.run(pair, range.clone(), start, |_, _, _| Ok(()))?;
            pair.worker.flush(pair.peer)?;
            pair.worker.send::<u8>(pair.peer, FLUSHED, &[])?;
            self.inspect(pair, range)?;
            if self.window.lockstep {
                pair.worker.recv::<u8>(pair.filter(CHECKED), &mut [])?;
            }
        }
        Ok(())
    }

    fn follow(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        for range in lockstep_ranges(steps, self.window) {
            self.write(pair, range.clone())?;
            if VERIFY {
                pair.worker.send::<u8>(pair.peer, READY, &[])?;
            }
            pair.worker.recv::<u8>(pair.filter(FLUSHED), &mut [])?;
            self.inspect(pair, range)?;
            if self.window.lockstep {
                pair.worker.send::<u8>(pair.peer, CHECKED, &[])?;
            }
        }
        Ok(())
    }

    fn granularity(&self) -> u64 {
        self.window.granularity()
    }
}
