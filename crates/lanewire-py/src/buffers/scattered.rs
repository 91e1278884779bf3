//! Starts transfers on memory that may be strided.
//!
//! Another transfer may be using the bytes between the elements, so no slice is ever made across them.
#![allow(unsafe_code)]

use lanewire::{Endpoint, Envelope, Filter, Layout, Remote, Request, Worker};

use super::Lease;

pub struct Scattered {
    pub(super) lease: Lease,
    /// Picks the object's elements, counting from the lease's start. Without it, the lease's bytes are contiguous.
    pub(super) layout: Option<Layout>,
}

impl Scattered {
    pub fn into_parts(self) -> (Lease, Option<Layout>) {
        (self.lease, self.layout)
    }

    #[inline]
    pub fn start_send(self, worker: &mut Worker, to: Endpoint, envelope: Envelope) -> Request<Lease> {
        let Self { lease, layout } = self;
        match &layout {
            None => worker.start_send::<u8, _>(to, envelope, lease),
            // SAFETY: the layout picks the elements that the lease keeps in place, and that the user leaves alone.
            Some(layout) => unsafe { worker.start_send_from_raw(to, envelope, lease.start(), layout, lease) },
        }
    }

    #[inline]
    pub fn start_recv(self, worker: &mut Worker, filter: Filter) -> Request<Lease> {
        let Self { lease, layout } = self;
        let Some(layout) = &layout else { return worker.start_recv::<u8, _>(filter, lease) };
        assert!(lease.may_write());
        // SAFETY: as above, and they are writable.
        unsafe { worker.start_recv_into_raw(filter, lease.start(), layout, lease) }
    }

    pub fn start_put(self, worker: &mut Worker, remote: &Remote) -> Request<Lease> {
        let Self { lease, layout } = self;
        match &layout {
            None => worker.start_put::<u8, _>(remote, lease),
            // SAFETY: as for a send.
            Some(layout) => unsafe { worker.start_put_from_raw(remote, lease.start(), layout, lease) },
        }
    }

    pub fn start_get(self, worker: &mut Worker, remote: &Remote) -> Request<Lease> {
        let Self { mut lease, layout } = self;
        lease.always_write_back();
        let Some(layout) = &layout else { return worker.start_get::<u8, _>(remote, lease) };
        assert!(lease.may_write());
        // SAFETY: as for a receive.
        unsafe { worker.start_get_into_raw(remote, lease.start(), layout, lease) }
    }
}
