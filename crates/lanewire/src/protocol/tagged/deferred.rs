//! Receives into device memory that the program's earlier work may still be using.
//!
//! Such a receive matches in its turn, and holds its message as a claim until that work has ended.

use std::{io, mem};

use super::{Arrival, Inbounds, Tagged, fail};
use crate::{
    error::Error,
    memory::OnDevice,
    protocol::{core::Core, ops::Phase, receive::Body},
};

impl<L: ?Sized> Tagged<L> {
    pub(super) fn defer(&mut self, core: &mut Core, inbound: &mut Inbounds, index: usize, arrival: Arrival) {
        core.ops[index].phase = Phase::Claimed;
        self.add_claim(inbound, index, arrival);
        self.deferred.push(core.ops.id(index));
        core.add_task();
    }

    #[inline]
    pub fn resume_deferred(&mut self, core: &mut Core, inbound: &mut Inbounds) {
        for id in mem::take(&mut self.deferred) {
            let is_waiting = core.ops.phase(id) == Phase::Claimed;
            let place = is_waiting.then(|| core.ops[id.index()].sink.on_device()).flatten();
            if let Some(Ok(Some(since))) = place.map(OnDevice::awaited_since) {
                core.reactor.poll_device_again(since);
                self.deferred.push(id);
                continue;
            }
            core.remove_task();
            match is_waiting.then(|| self.claims.remove(&id.index())).flatten() {
                Some(Arrival { body: Body::Gone, .. }) => self.repost(core, inbound, id.index()),
                Some(arrival) => self.deliver(core, inbound, id.index(), arrival),
                None => {}
            }
        }
    }

    /// The message waits for another receive.
    #[cold]
    pub(super) fn fail_on_device(
        &mut self,
        core: &mut Core,
        inbound: &mut Inbounds,
        index: usize,
        arrival: Arrival,
        cause: &io::Error,
    ) {
        fail(core, index, Error::device(cause).with_peer(arrival.status.source));
        self.readmit(core, inbound, arrival);
    }
}
