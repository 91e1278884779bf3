//! `put-lat`, `get-lat` and `fadd-lat`: one blocking access at a time.

use std::{ops::Range, sync::atomic::Ordering, thread, time::Duration};

use anyhow::{Result, ensure};
use lanewire::{Key, Level, Operation, Region, Remote, Rights};

use super::{Messenger, PingPong, Workload};
use crate::{
    arguments::{buffer, check_total_size},
    bench::{
        catalogue::{Case, Memory},
        pair::Pair,
        verify::{check, fill},
    },
};

const KEY: u64 = 0;
const STEPS_DONE: u64 = 1;
/// After this many polls the receiver checks that the peer is alive, and sleeps to let other threads run. The
/// polls take far longer than the sleep, so that one side's sleep does not make the other sleep too.
const POLLS_PER_SLEEP: usize = 16_384;
const SLEEP: Duration = Duration::from_micros(1);

/// Creates a region on each side. Returns the local region and the key of the remote one.
pub fn open_regions(pair: &mut Pair, case: &Case, len: usize) -> Result<(Region, Key)> {
    check_total_size(len)?;
    let context = pair.worker.context();
    let region = match case.region {
        Some(Memory::Registered) => context.register(vec![0u64; len.div_ceil(8)])?,
        _ => context.allocate(len.next_multiple_of(8))?,
    };
    // Touch every page, so that no page fault is measured.
    region.words()?.iter().step_by(512).for_each(|word| word.store(0, Ordering::Relaxed));
    let mut key = [region.key(.., Rights::ALL)?];
    pair.worker.send(pair.peer, KEY, &key)?;
    pair.worker.recv(pair.filter(KEY), &mut key)?;
    Ok((region, key[0]))
}

pub fn put_latency<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    let len = case.size.saturating_add(VERIFY.into()).max(1);
    let (region, key) = open_regions(pair, case, len)?;
    let offset = region.len() - len;
    Ok(Box::new(PingPong(PutMessenger::<VERIFY> {
        remote: Remote::at(pair.peer, key, offset).level(Level::Local),
        last_byte: Remote::at(pair.peer, key, region.len() - 1).level(Level::Local),
        bytes: buffer(len - usize::from(VERIFY), 2 * len)?,

        region,
        offset,
    })))
}

/// Exchanges messages by put. As in `ucx_perftest`, a message's last byte carries its number, and the
/// receiver polls that byte. The other bytes may arrive later, so with `VERIFY` the number is a separate put,
/// after a fence.
struct PutMessenger<const VERIFY: bool> {
    region: Region,
    /// Where a message starts, so that it ends with the region.
    offset: usize,
    remote: Remote,
    last_byte: Remote,
    bytes: Vec<u8>,
}

fn stamp(number: u64) -> u8 {
    (number + 1) as u8
}

impl<const VERIFY: bool> Messenger for PutMessenger<VERIFY> {
    #[inline(always)]
    fn send(&mut self, pair: &mut Pair, number: u64) -> Result<()> {
        if VERIFY {
            fill::<VERIFY>(&mut self.bytes, number);
            pair.worker.put(&self.remote, &self.bytes)?;
            pair.worker.fence(pair.peer)?;
            return Ok(pair.worker.put(&self.last_byte, &[stamp(number)])?);
        }
        let last = self.bytes.len() - 1;
        self.bytes[last] = stamp(number);
        Ok(pair.worker.put(&self.remote, &self.bytes)?)
    }

    #[inline(always)]
    fn receive(&mut self, pair: &mut Pair, number: u64) -> Result<()> {
        let word = &self.region.words()?[self.region.len() / 8 - 1];
        let mut polls = 0usize;
        while word.load(Ordering::Acquire).to_ne_bytes()[7] != stamp(number) {
            pair.worker.progress()?;
            polls += 1;
            if polls.is_multiple_of(POLLS_PER_SLEEP) {
                pair.check_connection()?;
                thread::sleep(SLEEP);
            }
        }
        if VERIFY {
            self.region.read(self.offset, &mut self.bytes)?;
        }
        check::<VERIFY>(&self.bytes, self.bytes.len(), self.bytes.len(), number)
    }
}

pub fn get_latency<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    let (region, key) = open_regions(pair, case, case.size)?;
    let mut bytes = buffer(case.size, 2 * case.size)?;
    fill::<VERIFY>(&mut bytes, 0);
    region.write(0, &bytes)?;
    let remote = Remote::at(pair.peer, key, 0);
    let get = move |pair: &mut Pair, number: u64| {
        // The region holds message 0. Start from another pattern, so that a get which copies nothing is
        // detected.
        fill::<VERIFY>(&mut bytes, number + 1);
        pair.worker.get(&remote, &mut bytes)?;
        check::<VERIFY>(&bytes, bytes.len(), bytes.len(), 0)
    };
    Ok(Box::new(RoundTrips { round_trip: get, _region: region }))
}

pub fn fetch_add_latency<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    let (region, key) = open_regions(pair, case, size_of::<u64>())?;
    let remote = Remote::at(pair.peer, key, 0);
    let fetch_add = move |pair: &mut Pair, number: u64| {
        let old = pair.worker.fetch(&remote, Operation::Sum, 1u64)?;
        ensure!(!VERIFY || old == number, "verification failed: fetch-add {number} gave {old}");
        Ok(())
    };
    Ok(Box::new(RoundTrips { round_trip: fetch_add, _region: region }))
}

/// Round trips in which the follower only waits inside the library.
struct RoundTrips<F> {
    round_trip: F,
    _region: Region,
}

impl<F: FnMut(&mut Pair, u64) -> Result<()>> Workload for RoundTrips<F> {
    fn lead(&mut self, pair: &mut Pair, mut steps: Range<u64>) -> Result<()> {
        steps.try_for_each(|number| (self.round_trip)(pair, number))?;
        Ok(pair.worker.send::<u8>(pair.peer, STEPS_DONE, &[])?)
    }

    fn follow(&mut self, pair: &mut Pair, _: Range<u64>) -> Result<()> {
        Ok(pair.worker.recv::<u8>(pair.filter(STEPS_DONE), &mut []).map(drop)?)
    }
}
