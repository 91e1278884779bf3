//! `tag-lat` and `tag-rate`: blocking sends and receives.

use anyhow::Result;

use super::{Messenger, PingPong, Stream, Workload};
use crate::{
    arguments::buffer,
    bench::{
        catalogue::Case,
        pair::Pair,
        verify::{check, fill},
    },
};

const TAG: u64 = 0;

pub fn ping_pong<const VERIFY: bool>(_: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    Ok(Box::new(PingPong(TaggedMessenger::<VERIFY>::new(case.size, case.size)?)))
}

pub fn stream<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    let (outgoing, incoming) = if pair.is_leader { (case.size, 0) } else { (0, case.size) };
    Ok(Box::new(Stream(TaggedMessenger::<VERIFY>::new(outgoing, incoming)?)))
}

/// Sending and receiving have a buffer each, as in `ucx_perftest`.
struct TaggedMessenger<const VERIFY: bool> {
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
}

impl<const VERIFY: bool> TaggedMessenger<VERIFY> {
    fn new(outgoing: usize, incoming: usize) -> Result<Self> {
        let total_size = outgoing.saturating_add(incoming);
        Ok(Self { outgoing: buffer(outgoing, total_size)?, incoming: buffer(incoming, total_size)? })
    }
}

impl<const VERIFY: bool> Messenger for TaggedMessenger<VERIFY> {
    #[inline(always)]
    fn send(&mut self, pair: &mut Pair, number: u64) -> Result<()> {
        fill::<VERIFY>(&mut self.outgoing, number);
        Ok(pair.worker.send(pair.peer, TAG, &self.outgoing)?)
    }

    #[inline(always)]
    fn receive(&mut self, pair: &mut Pair, number: u64) -> Result<()> {
        let status = pair.worker.recv(pair.filter(TAG), &mut self.incoming)?;
        check::<VERIFY>(&self.incoming, status.len(), self.incoming.len(), number)
    }
}
