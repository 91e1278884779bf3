//! Taking over an engine whose handler has called `exit`.
//!
//! A handler may run while its message still lies in the lane. The lane's reading half is then held by a call further
//! up the stack, and delivering to that peer needs it back, for credit and acknowledgements.
#![allow(unsafe_code)]

use std::ptr;

use crate::{
    protocol::{Absent, Engine, credit::CreditBatch},
    transport::{Inlet, Outlet, stream::Reader},
};

impl Engine {
    /// # Safety
    /// The calls of this engine that are under way must be in user code, and must never go on.
    pub unsafe fn take_back_inlets(&mut self) {
        for slot in self.slots() {
            let peer = &mut self.peers[slot];
            if peer.inlet.is_some() || matches!(peer.outlet, Outlet::Absent) {
                continue;
            }
            // SAFETY: the session is open, so the box lives, in a call that will neither use nor drop it.
            let mut inlet: Box<Inlet> =
                unsafe { Box::from_raw(ptr::with_exposed_provenance_mut(peer.session.inlet_address)) };
            // A ring gives the handler's frame once more, which then only waits in the inbox.
            if let Inlet::Stream(Reader { intake, .. }) = &mut *inlet {
                // SAFETY: handlers run from a stream only while it is parsed.
                let (rest, mut credit_batch) = (unsafe { intake.unparsed.to_vec() }, CreditBatch::default());
                intake.assembly.position -= rest.len() as u64;
                self.take_part(slot, intake, intake.assembly.position, &rest, &mut Absent, &mut credit_batch);
                self.book_credit_batch(slot, credit_batch);
            }
            self.peers[slot].inlet = Some(inlet);
            self.parse_buffered(slot);
        }
    }
}
