//! Makes links readable again after a handler has called `exit`.
//!
//! A handler may run while its message still lies in the link. The link's reading half is then held by a call further
//! up the stack, and delivering to that peer needs it back, for credit and acknowledgements.
#![allow(unsafe_code)]

use std::ptr;

use super::{Consumed, Inlet, NoHandlers, Protocol, stream};
use crate::transport::stream::Reader;

/// # Safety
/// The calls that are reading links must be in user code, and must never go on.
pub unsafe fn take_back_inlet(protocol: &mut impl Protocol, slot: usize) {
    let link = protocol.link(slot);
    if link.inlet.is_some() || !link.is_open() {
        return;
    }
    // SAFETY: the session is open, so the box lives, in a call that will neither use nor drop it.
    let mut inlet: Box<Inlet> =
        unsafe { Box::from_raw(ptr::with_exposed_provenance_mut(link.session.inlet_address)) };
    // A ring gives the handler's frame once more, which then only waits in the inbox.
    if let Inlet::Stream(Reader { intake, .. }) = &mut *inlet {
        // SAFETY: handlers run from a stream only while it is parsed.
        let (rest, mut consumed) = (unsafe { intake.unparsed.to_vec() }, Consumed::default());
        intake.assembly.position -= rest.len() as u64;
        stream::take_part(
            protocol,
            slot,
            intake,
            intake.assembly.position,
            &rest,
            &mut NoHandlers,
            &mut consumed,
        );
        protocol.book(slot, consumed);
    }
    protocol.link(slot).inlet = Some(inlet);
    stream::parse_buffered(protocol, slot);
}

/// A handler that runs from a verbs completion leaves its completion queue half read for good. The sessions then go on
/// over their other lanes.
pub fn leave_interrupted_lanes(protocol: &mut impl Protocol) {
    let (reactor, peers) = protocol.parts();
    let adapters = &mut reactor.network.adapters;
    let count = adapters.len();
    let is_readable = |adapter| {
        adapters.take_reader(adapter).map(|reader| adapters.return_reader(adapter, reader)).is_some()
    };
    if (0..count).all(is_readable) {
        return;
    }
    for (_, peer) in peers.iter_mut() {
        if let Some((verbs, mut context)) = peer.as_mut().verbs(reactor) {
            verbs.lose_all_lanes("the process exits", &mut context);
        }
    }
}
