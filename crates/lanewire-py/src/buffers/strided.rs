//! Starts transfers on memory that may be strided.
//!
//! Another transfer may be using the bytes between the elements, so no slice is ever made across them.
#![allow(unsafe_code)]

use lanewire::{DeviceBuffer, Endpoint, Envelope, Filter, Layout, Remote, Request, Worker};

use super::HeldBuffer;

/// The local side of a send, a receive, a put or a get.
pub enum Transferred {
    Host(StridedBuffer),
    Device(DeviceBuffer),
}

pub struct StridedBuffer {
    pub(super) held: HeldBuffer,
    /// The object's elements, as offsets from the buffer's start. `None` if the buffer is contiguous.
    pub(super) layout: Option<Layout>,
}

impl StridedBuffer {
    pub fn into_parts(self) -> (HeldBuffer, Option<Layout>) {
        (self.held, self.layout)
    }

    #[inline]
    pub fn start_send(self, worker: &mut Worker, to: Endpoint, envelope: Envelope) -> Request<HeldBuffer> {
        let Self { held, layout } = self;
        match &layout {
            None => worker.start_send::<u8, _>(to, envelope, held),
            // SAFETY: the layout covers only the elements that the buffer keeps in place, and that the user leaves
            // alone.
            Some(layout) => unsafe { worker.start_send_from_raw(to, envelope, held.start(), layout, held) },
        }
    }

    #[inline]
    pub fn start_recv(self, worker: &mut Worker, filter: Filter) -> Request<HeldBuffer> {
        let Self { held, layout } = self;
        let Some(layout) = &layout else { return worker.start_recv::<u8, _>(filter, held) };
        assert!(held.may_write());
        // SAFETY: as above, and they are writable.
        unsafe { worker.start_recv_into_raw(filter, held.start(), layout, held) }
    }

    pub fn start_put(self, worker: &mut Worker, remote: &Remote) -> Request<HeldBuffer> {
        let Self { held, layout } = self;
        match &layout {
            None => worker.start_put::<u8, _>(remote, held),
            // SAFETY: as for a send.
            Some(layout) => unsafe { worker.start_put_from_raw(remote, held.start(), layout, held) },
        }
    }

    pub fn start_get(self, worker: &mut Worker, remote: &Remote) -> Request<HeldBuffer> {
        let Self { mut held, layout } = self;
        held.always_write_back();
        let Some(layout) = &layout else { return worker.start_get::<u8, _>(remote, held) };
        assert!(held.may_write());
        // SAFETY: as for a receive.
        unsafe { worker.start_get_into_raw(remote, held.start(), layout, held) }
    }
}
