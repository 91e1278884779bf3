//! The buffer in which all flows of a worker write their packets.

use crate::os::{self, datagram::MAX_BATCH};

/// Packets of `stride` bytes each, of which the last may be shorter.
///
/// Without memory to grow it, flows send shorter batches. A single packet of the first size is a small allocation, and room for a
/// longer one is made before any flow probes for that size.
#[derive(Default)]
pub struct Batch {
    pub bytes: Vec<u8>,
    pub stride: usize,
    /// Whether routers may mark the packets (ECN). It applies only to a batch of several.
    pub is_markable: bool,
    longest_packet: usize,
}

impl Batch {
    /// Whether `len` bytes in all fit, after growing if need be.
    #[inline]
    pub(super) fn make_room(&mut self, len: usize) -> bool {
        len <= self.bytes.capacity() || self.grow(len)
    }

    #[cold]
    fn grow(&mut self, len: usize) -> bool {
        let len = len.max(MAX_BATCH.min(2 * self.bytes.capacity()));
        os::has_memory_for(len) && self.bytes.try_reserve_exact(len - self.bytes.len()).is_ok()
    }

    /// Keeps room for one packet of this size from now on. False if there is no memory for it.
    #[cold]
    pub(super) fn allow_packets_of(&mut self, size: usize) -> bool {
        let has_room = self.make_room(size);
        if has_room {
            self.longest_packet = self.longest_packet.max(size);
        }
        has_room
    }

    /// Frees the room that long batches took.
    pub fn trim(&mut self) {
        self.bytes.clear();
        self.bytes.shrink_to(self.longest_packet);
    }
}
