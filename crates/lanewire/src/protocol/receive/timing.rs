//! Times the long messages from one peer, for the link's choice between chunks and a single copy.
//!
//! Transfers overlap, so each time is measured from one completion to the next, for all the bytes that came in between.

use std::{mem, time::Instant};

use super::Transfer;
use crate::{link::single_copy::Way, os, protocol::core::Core};

#[derive(Default)]
pub(super) struct Timing {
    /// How many transfers have begun and not ended.
    open: usize,
    /// When the last transfer ended, or the first of the open ones began, if that was timed.
    since: Option<Instant>,
    /// For how long no transfer was open before that.
    gap_nanos: u32,
    /// The bytes that have come in chunks since then.
    chunk_bytes: usize,
}

impl Timing {
    #[inline]
    pub fn count_chunk(&mut self, len: usize) {
        self.chunk_bytes = self.chunk_bytes.wrapping_add(len);
    }

    /// For a transfer whose payload begins to move.
    pub fn begin(&mut self, core: &mut Core, slot: usize, transfer: &mut Transfer) {
        let link = &mut core.peers[slot].link;
        if transfer.is_timed || transfer.wanted <= link.frame_limit() {
            return;
        }
        let Some(single_copy) = link.start_single_copy(&core.reactor) else { return };
        if self.open == 0 {
            let now = single_copy.receiver.chooser.is_timing(transfer.wanted).then(os::now);
            let gap =
                mem::replace(&mut self.since, now).zip(now).map_or(0, |(end, now)| (now - end).as_nanos());
            (self.gap_nanos, self.chunk_bytes) = (gap.try_into().unwrap_or(u32::MAX), 0);
        }
        (self.open, transfer.is_timed) = (self.open + 1, true);
    }

    /// For a transfer that has ended. `has_copies` says whether others are being copied.
    pub fn end(&mut self, core: &mut Core, slot: usize, transfer: &Transfer, has_copies: bool) {
        if !transfer.is_timed {
            return;
        }
        self.open -= 1;
        let (since, chunk_bytes, len) =
            (self.since.take(), mem::take(&mut self.chunk_bytes), transfer.wanted);
        let Some(receiver) = core.peers[slot].link.single_copy().map(|it| &mut it.receiver) else { return };
        let Some(start) = transfer.buffer.span().as_run().filter(|_| transfer.buffer.filled() == len) else {
            return;
        };
        if receiver.is_choosing() && !transfer.is_mapped {
            self.since = receiver.chooser.is_timing(len).then(os::now);
            let (way, bytes) = match transfer.is_copied {
                true => (Way::SingleCopy, if chunk_bytes == 0 { len } else { 0 }),
                false => (Way::Ring, if has_copies { 0 } else { chunk_bytes }),
            };
            let nanos = since.zip(self.since).map(|(start, end)| (end - start).as_nanos());
            // A way that makes the sender wait lengthens the gaps. A long gap is the program's own.
            let nanos = nanos.map(|nanos| nanos + (4 * nanos).min(mem::take(&mut self.gap_nanos).into()));
            let time = nanos.and_then(|nanos| (nanos << 20).checked_div(bytes as u128));
            receiver.chooser.record(len, way, time.map(|time| time.try_into().unwrap_or(u32::MAX)));
        }
        // The next receive of this length will probably use the same kind of memory.
        let is_wanted = receiver.way(len) == Way::SingleCopy || core.regions.buffer_at(start, len).is_some();
        receiver.want_offers(len, is_wanted);
    }
}
