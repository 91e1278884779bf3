//! `match`: a stream into a queue that stays at one depth.
//!
//! The queue has an entry for each of `depth` tags. Each step matches one and replaces it, so a step is the
//! same work at every depth and nobody waits for a round trip. Each pass over the tags runs against the one
//! before it, newest entry first, so that no search finds its match at the front.

use std::{fmt, ops::Range};

use anyhow::{Context, Result};
use lanewire::{Filter, Request};
use serde::{Deserialize, Serialize};

use super::Exercise;
use crate::bench::{
    Options,
    catalogue::Case,
    contents::{check, fill},
    pair::Pair,
};

pub const SIZE: usize = 8;
const DEEP: u64 = 16_384;
const MOST_MASKS: u64 = 8;

/// What waits in the receiver's queue. Both numbers are powers of two.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Backlog {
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

impl fmt::Display for Backlog {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.depth, if self.queue == Queue::Posted { "posted" } else { "unmatched" })?;
        if self.masks > 1 { write!(out, ", {} masks", self.masks) } else { Ok(()) }
    }
}

impl Backlog {
    /// The tag of a step. The queue is filled in rising order, so the first pass falls.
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
    let shapes =
        |queue| [(1, 1), (DEEP, 1), (DEEP, MOST_MASKS)].map(|(depth, masks)| Backlog { queue, depth, masks });
    let backlogs = [Queue::Posted, Queue::Unmatched].into_iter().flat_map(shapes);
    Ok(backlogs.map(|backlog| Case { backlog: Some(backlog), ..case.clone() }).collect())
}

pub fn prepare<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Exercise>> {
    let fits = |number: u64, most| number.is_power_of_two() && number <= most;
    let backlog = case.backlog.filter(|backlog| fits(backlog.depth, DEEP) && fits(backlog.masks, MOST_MASKS));
    let backlog = backlog.context("the case has no valid depth and masks")?;
    let mut matching = Matching::<VERIFY> { backlog, buffer: vec![0; SIZE], posted: Vec::new() };
    for tag in 0..backlog.depth {
        match (backlog.queue, pair.is_leader) {
            (Queue::Posted, true) => {}
            (Queue::Posted, false) => {
                matching.posted.push(Some(pair.worker.start_recv(backlog.filter(pair, tag), vec![0; SIZE])));
            }
            (Queue::Unmatched, true) => matching.send(pair, tag, tag)?,
            (Queue::Unmatched, false) => drop(pair.worker.probe(backlog.filter(pair, tag))?),
        }
    }
    Ok(Box::new(matching))
}

struct Matching<const VERIFY: bool> {
    backlog: Backlog,
    buffer: Vec<u8>,
    /// By tag.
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
            let tag = self.backlog.tag(step);
            let slot = &mut self.posted[tag as usize];
            let request = slot.take().context("a receive was not posted")?;
            let (status, buffer) = pair.worker.wait(request).map_err(lanewire::Error::from)?;
            check::<VERIFY>(&buffer, status.len(), SIZE, self.backlog.number(step))?;
            *slot = Some(pair.worker.start_recv(self.backlog.filter(pair, tag), buffer));
        }
        Ok(())
    }

    fn match_unmatched(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        for step in steps {
            let filter = self.backlog.filter(pair, self.backlog.tag(step));
            let status = pair.worker.recv(filter, &mut self.buffer)?;
            check::<VERIFY>(&self.buffer, status.len(), SIZE, self.backlog.number(step))?;
            // The probe makes the replacement join the queue before any receive asks for it.
            pair.worker.probe(filter)?;
        }
        Ok(())
    }
}

impl<const VERIFY: bool> Exercise for Matching<VERIFY> {
    fn lead(&mut self, pair: &mut Pair, mut steps: Range<u64>) -> Result<()> {
        let backlog = self.backlog;
        let ahead = if backlog.queue == Queue::Unmatched { backlog.depth } else { 0 };
        steps.try_for_each(|step| self.send(pair, backlog.tag(step), backlog.number(step) + ahead))
    }

    fn follow(&mut self, pair: &mut Pair, steps: Range<u64>) -> Result<()> {
        match self.backlog.queue {
            Queue::Posted => self.match_posted(pair, steps),
            Queue::Unmatched => self.match_unmatched(pair, steps),
        }
    }

    fn round(&self) -> u64 {
        self.backlog.depth
    }

    fn finish(mut self: Box<Self>, pair: &mut Pair) -> Result<()> {
        if !pair.is_leader && self.backlog.queue == Queue::Unmatched {
            for tag in 0..self.backlog.depth {
                pair.worker.recv(pair.filter(tag), &mut self.buffer)?;
            }
        }
        // Dropping the posted receives withdraws them.
        Ok(())
    }
}
