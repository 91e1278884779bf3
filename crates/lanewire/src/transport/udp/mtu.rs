//! Path MTU discovery by probing, as in RFC 8899 (DPLPMTUD). It does not rely on ICMP.

use std::time::{Duration, Instant};

/// Sizes to fall back on: what nearly every path carries, and what every one does.
const SAFE: [usize; 2] = [1200, 512];
/// Larger datagrams gain nothing over segmentation offload.
const LARGEST: usize = 16 << 10;
const TRIES: u32 = 3;
/// Black-hole detection: the path MTU has dropped if packets of a size are lost this often, and none of that
/// size arrives in between.
const BLACK_HOLE: u32 = 4;
const SEARCH_AGAIN: Duration = Duration::from_secs(60);

pub struct Mtu {
    size: usize,
    /// The largest datagram that the local device allows.
    ceiling: usize,
    /// The smallest size whose probes were all lost, and when that was.
    too_large: Option<(usize, Instant)>,
    is_probing: bool,
    failures: u32,
    /// For black-hole detection: the size of the lost packets, and how often one was lost.
    suspect: (usize, u32),
}

impl Mtu {
    pub fn new(ceiling: usize) -> Self {
        let ceiling = ceiling.clamp(SAFE[1], LARGEST);
        let size = ceiling.min(SAFE[0]);
        Self { size, ceiling, too_large: None, is_probing: false, failures: 0, suspect: (0, 0) }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The size to try next, if any.
    #[inline]
    pub fn start_probe(&mut self, now: Instant) -> Option<usize> {
        if self.is_probing || self.size == self.ceiling {
            return None;
        }
        self.too_large.take_if(|(_, since)| now - *since >= SEARCH_AGAIN);
        let next = self.too_large.map_or(self.ceiling, |(size, _)| self.size.midpoint(size));
        self.is_probing = next > self.size;
        self.is_probing.then_some(next)
    }

    pub fn end_probe(&mut self, now: Instant, size: usize, has_arrived: bool) {
        self.is_probing = false;
        self.failures = if has_arrived { 0 } else { (self.failures + 1) % TRIES };
        if has_arrived {
            self.size = self.size.max(size);
        } else if self.failures == 0 {
            self.too_large = Some((size, now));
        }
    }

    pub fn forget_probe(&mut self) {
        self.is_probing = false;
    }

    /// Takes the sizes of the longest acknowledged and the longest lost packet of one acknowledgement.
    #[inline]
    pub fn observe(&mut self, arrived: usize, lost: usize) {
        if arrived >= self.suspect.0.max(lost) {
            self.suspect = (0, 0);
        } else if lost >= self.suspect.0 && lost <= self.size {
            self.suspect = (lost, self.suspect.1 + 1);
            if let Some(&safe) = SAFE.iter().find(|&&safe| safe < lost && self.suspect.1 >= BLACK_HOLE) {
                (self.size, self.too_large, self.suspect) = (safe, None, (0, 0));
            }
        }
    }
}
