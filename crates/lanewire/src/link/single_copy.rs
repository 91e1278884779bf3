//! The capability to move a long payload straight from the sender's buffer into the receiver's, within one host.
//!
//! Like RDMA, it is only ever a shortcut: a transfer for which it fails goes on in chunks.

use foldhash::HashSet;

use super::{Link, Outlet, Protocol, Reactor};
pub use crate::transport::shm::single_copy::{
    Help, PIECE, Receiver, SHARES, ShareState, Source, Target, Way,
};
use crate::{os::cross_memory::is_same_user, region::BufferMemory, transport::shm::single_copy::Sender};

/// The keys that are remembered as passed. Past that, each buffer is passed again at its next use.
const MAX_PASSED: usize = 4096;

pub struct SingleCopy {
    pub sender: Sender,
    pub receiver: Receiver,
    /// The keys of the message buffers whose file the peer has been given.
    passed: HashSet<u64>,
    /// A file opens all of a buffer for good, so another user's process gets none.
    pub(super) may_pass: bool,
}

impl Link {
    /// Sets the capability up at its first use, if the link has it.
    #[inline]
    pub fn start_single_copy(&mut self, reactor: &Reactor) -> Option<&mut SingleCopy> {
        if let (Outlet::Ring(ring), true) =
            (&self.outlet, self.maps_regions() && self.session.single_copy.is_none())
        {
            let (sender, receiver) = ring.single_copy(reactor.local.config.single_copy);
            let (passed, may_pass) = (HashSet::default(), ring.socket().is_some_and(is_same_user));
            self.session.single_copy = Some(Box::new(SingleCopy { sender, receiver, passed, may_pass }));
        }
        self.single_copy()
    }

    #[inline]
    pub fn single_copy(&mut self) -> Option<&mut SingleCopy> {
        self.session.single_copy.as_deref_mut()
    }

    /// Lets the peer map a message buffer. False if that cannot be done now.
    pub fn pass_buffer(&mut self, buffer: &BufferMemory) -> bool {
        if self.single_copy().is_some_and(|it| it.passed.contains(&buffer.key())) {
            return true;
        }
        let is_passed = self.single_copy().is_some_and(|it| it.may_pass) && self.offer_region(buffer.file());
        if let Some(SingleCopy { passed, .. }) = self.single_copy().filter(|_| is_passed) {
            if passed.len() == MAX_PASSED {
                passed.clear();
            }
            passed.insert(buffer.key());
        }
        is_passed
    }

    /// For a peer that may have lost a file.
    pub(super) fn forget_passed_buffers(&mut self) {
        self.single_copy().into_iter().for_each(|it| it.passed.clear());
    }
}

/// Takes the files that wait on a link's socket. A frame that names a message buffer can overtake its file.
#[cold]
pub fn receive_files(protocol: &mut impl Protocol, slot: usize) {
    // Each read gives at most one file. The limit is for a peer that never stops writing.
    for _ in 0..MAX_PASSED {
        let Some((link, reactor)) = protocol.find(slot).filter(|(link, _)| link.maps_regions()) else {
            return;
        };
        let (_, events) = link.read_socket();
        // A wake-up may have been among the bytes.
        reactor.polled.poll_ring(link);
        let may_have_more = events.has_bytes;
        protocol.on_mapping_events(slot, events);
        if !may_have_more {
            return;
        }
    }
}
