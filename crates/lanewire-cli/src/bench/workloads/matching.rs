//! `match`: a stream into a queue that stays at one depth.
//!
//! The queue has an entry for each of `depth` tags. Each step matches one and replaces it, so a step is the
//! same work at every depth and neither side waits for a round trip. Each pass visits the tags in the
//! opposite order to the pass before, newest entry first, so that no search finds its match at the front.

use std::{fmt, ops::Range};

use anyhow::{Context, Result};
use lanewire::{Filter, Request};
use serde::{Deserialize, Serialize};

use super::Workload;
use crate::bench::{
    Options,
    catalogue::Case,
    pair::Pair,
    verify::{check, fill},
};

pub const SIZE: usize = 8;
const DEEP: u64 = 16_384;
const MAX_MASKS: u64 = 8;

/// The contents of the receiver's queue. `depth` and `masks` are powers of two.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct QueueShape {
    queue: Queue,
    depth: u64,
    masks: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Queue {
    Posted,
    Unmatched,
}

impl fmt::Display for QueueShape {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.depth, if self.queue == Queue::Posted { "posted" } else { "unmatched" })?;
        if self.masks > 1 { write!(out, ", {} masks", self.masks) } else { Ok(()) }
    }
}

impl QueueShape {
    /// The tag of a step. The queue is filled in ascending order, so the first pass descends.
    #[inline(always)]
    fn tag(self, step: u64) -> u64 {
        (if step & self.depth == 0 { !step } else { step }) & (self.depth - 1)
    }

    /// The number of the message that a step matches: the tag, plus the depth for each earlier pass.
    #[inline(always)]
    fn number(self, step: u64) -> u64 {
        step & !(self.depth - 1) | self.tag(step)
    }

    /// The masks differ in high bits that no tag uses.
    #[inline(always)]
    fn filter(self, pair: &Pair, tag: u64) -> Filter {
        pair.filter(tag).mask(!((tag & (self.masks - 1)) << 56))
    }
}

pub fn variants(case: Case, _: &Options) -> Result<Vec<Case>> {
    let shapes = |queue| {
        [(1, 1), (DEEP, 1), (DEEP, MAX_MASKS)].map(|(depth, masks)| QueueShape { queue, depth, masks })
    };
    let backlogs = [Queue::Posted, Queue::Unmatched].into_iter().flat_map(shapes);
    Ok(backlogs.map(|shape| Case { shape: Some(shape), ..case.clone() }).collect())
}

pub fn prepare<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    let fits = |number: u64, most| number.is_power_of_two() && number <= most;
    let shape = case.shape.filter(|shape| fits(shape.depth, DEEP) && fits(shape.masks, MAX_MASKS));
    let shape = shape.context("the case has no valid depth and masks")?;
    let mut matching = Matching::<VERIFY> { shape, buffer: vec![0; SIZE], posted: Vec::new() };
    for tag in 0..shape.depth {
        match (shape.queue, pair.is_leader) {
            (Queue::Posted, true) => {}
            (Queue::Posted, false) => {
                matching.posted.push(Some(pair.worker.start_recv(shape.filter(pair, tag), vec![0; SIZE])));
            }
            (Queue::Unmatched, true) => matching.send(pair, tag, tag)?,
            (Queue::Unmatched, false) => drop(pair.worker.probe(shape.filter(pair, tag))?),
        }
    }
    Ok(Box::new(matching))
}

struct Matching<const VERIFY: bool> {
    shape: QueueShape,
    buffer: Vec<u8>,
    /// The posted receives, by tag.
    posted: Vec<Option<Request<Vec<u8>>>>,
}

impl<const VERIFY: bool> Matching<VERIFY> {
    #[inline(always)]
    fn send(&mut self, pair: &mut Pair, tag: u64, number: u64) -> Result<()> {
        fill::<VERIFY>(&mut self.buffer, number);
        Ok(pair.worker.send(pair.peer, tag, &self.buffer)?)
    }

    fn match_posted(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        for step in steps {
            let tag = self.shape.tag(step);
            let slot = &mut self.posted[tag as usize];
            let request = slot.take().context("a receive was not posted")?;
            let (status, buffer) = pair.worker.wait(request).map_err(lanewire::Error::from)?;
            check::<VERIFY>(&buffer, status.len(), SIZE, self.shape.number(step))?;
            *slot = Some(pair.worker.start_recv(self.shape.filter(pair, tag), buffer));
        }
        Ok(())
    }

    fn match_unmatched(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        for step in steps {
            let filter = self.shape.filter(pair, self.shape.tag(step));
            let status = pair.worker.recv(filter, &mut self.buffer)?;
            check::<VERIFY>(&self.buffer, status.len(), SIZE, self.shape.number(step))?;
            // The probe makes the replacement join the queue before any receive asks for it.
            pair.worker.probe(filter)?;
        }
        Ok(())
    }
}

impl<const VERIFY: bool> Workload for Matching<VERIFY> {
    fn lead(&mut self, pair: &mut Pair, mut steps: Range<u64>) -> Result<()> {
        let shape = self.shape;
        let ahead = if shape.queue == Queue::Unmatched { shape.depth } else { 0 };
        steps.try_for_each(|step| self.send(pair, shape.tag(step), shape.number(step) + ahead))
    }

    fn follow(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        match self.shape.queue {
            Queue::Posted => self.match_posted(pair, steps),
            Queue::Unmatched => self.match_unmatched(pair, steps),
        }
    }

    fn granularity(&self) -> u64 {
        self.shape.depth
    }

    fn finish(mut self: Box<Self>, pair: &mut Pair) -> Result<()> {
        if !pair.is_leader && self.shape.queue == Queue::Unmatched {
            for tag in 0..self.shape.depth {
                pair.worker.recv(pair.filter(tag), &mut self.buffer)?;
            }
        }
        // Dropping the posted receives withdraws them.
        Ok(())
    }
}
