//! Makes links readable again after a handler has called `exit`.
//!
//! A handler may run while its message still lies in the link. The link's reading half is then held by a call further
//! up the stack, and delivering to that peer needs it back, for credit and acknowledgements.
#![allow(unsafe_code)]

use std::ptr;

use super::{
    NoHandlers, Protocol,
    stream::{ReadActivity, with_reader},
};

/// # Safety
/// The calls that are reading links must be in user code, and must never go on.
pub unsafe fn take_back_inlet(protocol: &mut impl Protocol, slot: usize) {
    let link = protocol.link(slot);
    if link.inlet.is_some() || !link.is_open() {
        return;
    }
    // SAFETY: the session is open, so the box lives, in a call that will neither use nor drop it.
    link.inlet = Some(unsafe { Box::from_raw(ptr::with_exposed_provenance_mut(link.session.inlet_address)) });
    // A ring gives the handler's frame once more, which then only waits in the inbox. A stream goes on with the rest of
    // the interrupted part, and then with the records that were read behind it.
    with_reader(protocol, slot, &mut NoHandlers, |reading, receivers| {
        // SAFETY: handlers run from a stream only while it is parsed.
        let rest = unsafe { reading.intake.unparsed.to_vec() };
        reading.intake.assembly.position -= rest.len() as u64;
        reading.take_part(reading.intake.assembly.position, &rest);
        for (rail, receiver) in receivers.iter_mut().enumerate() {
            if let Some(Err(event)) = receiver.as_mut().map(|receiver| reading.take_records(rail, receiver)) {
                reading.protocol.reactor().report(slot, event);
            }
        }
        ReadActivity::Nothing
    });
}

/// A handler that runs from a verbs completion leaves its completion queue half read for good. The sessions then go on
/// over their other lanes.
pub fn leave_interrupted_lanes(protocol: &mut impl Protocol) {
    let (reactor, peers) = protocol.parts();
    if reactor.network.adapters.is_being_read() {
        for (_, peer) in peers.iter_mut() {
            if let Some(mut rdma) = peer.as_mut().rdma(reactor) {
                rdma.lose_all_lanes("the process exits");
            }
        }
    }
}
