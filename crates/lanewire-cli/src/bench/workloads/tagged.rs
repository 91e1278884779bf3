//! `tag-lat` and `tag-rate`: blocking sends and receives.

use anyhow::Result;
use lanewire::MessageBuffer;

use super::{Messenger, PingPong, Stream, Workload, tagged_buffer::TaggedBuffer};
use crate::{
    arguments::check_total_size,
    bench::{catalogue::Case, pair::Pair, verify::Pattern},
};

pub fn ping_pong<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    let sizes = [case.size; 2];
    Ok(if case.allocated {
        Box::new(PingPong(TaggedMessenger::<MessageBuffer, VERIFY>::new(pair, sizes)?))
    } else {
        Box::new(PingPong(TaggedMessenger::<Vec<u8>, VERIFY>::new(pair, sizes)?))
    })
}

pub fn stream<const VERIFY: bool>(pair: &mut Pair, case: &Case) -> Result<Box<dyn Workload>> {
    let sizes = if pair.is_leader { [case.size, 0] } else { [0, case.size] };
    Ok(if case.allocated {
        Box::new(Stream(TaggedMessenger::<MessageBuffer, VERIFY>::new(pair, sizes)?))
    } else {
        Box::new(Stream(TaggedMessenger::<Vec<u8>, VERIFY>::new(pair, sizes)?))
    })
}

/// Sending and receiving have a buffer each, as in `ucx_perftest`.
struct TaggedMessenger<B, const VERIFY: bool> {
    outgoing: B,
    incoming: B,
    scratch: Vec<u8>,
}

impl<B: TaggedBuffer, const VERIFY: bool> TaggedMessenger<B, VERIFY> {
    fn new(pair: &Pair, [outgoing, incoming]: [usize; 2]) -> Result<Self> {
        check_total_size(outgoing.saturating_add(incoming))?;
        let one = |size| B::several(pair, size, 1).map(|mut buffers| buffers.remove(0));
        Ok(Self { outgoing: one(outgoing)?, incoming: one(incoming)?, scratch: Vec::new() })
    }
}

impl<B: TaggedBuffer, const VERIFY: bool> Messenger for TaggedMessenger<B, VERIFY> {
    #[inline(always)]
    fn send(&mut self, pair: &mut Pair, number: u64) -> Result<()> {
        self.outgoing.fill::<Pattern<VERIFY>>(number, &mut self.scratch)?;
        Ok(self.outgoing.send(pair)?)
    }

    #[inline(always)]
    fn receive(&mut self, pair: &mut Pair, number: u64) -> Result<()> {
        let status = self.incoming.recv(pair)?;
        self.incoming.check::<Pattern<VERIFY>>(status.len(), number, &mut self.scratch)
    }
}
