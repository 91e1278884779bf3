//! The capability to map a peer's regions. Their descriptors travel on the socket beside a ring.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use super::{Link, Outlet};
use crate::os::socket::{Socket, would_block};

/// The bytes on a ring's socket. Any other byte only wakes the reader.
const WAKE: u8 = 1;
const COUNTER_MOVED: u8 = 2;
const REGION_LOST: u8 = 3;

/// What a peer has said about mapped regions.
#[derive(Default)]
pub struct MappingEvents {
    /// A region of the peer, to be mapped here.
    pub region: Option<io::Result<OwnedFd>>,
    /// Whether the peer may have lost a region's descriptor, so that the regions are to be offered again.
    pub has_lost_region: bool,
    /// Whether the peer may have moved a counter on which somebody here sleeps.
    pub has_moved_counter: bool,
    /// Whether the socket had anything, so that more may wait.
    pub(super) has_bytes: bool,
}

impl Link {
    fn socket(&self) -> Option<&Socket> {
        if let Outlet::Ring(ring) = &self.outlet { ring.socket() } else { None }
    }

    /// Whether the link leads to another worker that can map this one's regions, and offer its own.
    #[inline]
    pub fn maps_regions(&self) -> bool {
        self.socket().is_some()
    }

    /// Whether the link leads back to its own worker.
    pub fn is_loopback(&self) -> bool {
        self.is_unbuffered() && !self.maps_regions()
    }

    /// Passes a region's file to the peer. False if that cannot be done now.
    pub fn offer_region(&self, file: impl AsFd) -> bool {
        self.socket().is_some_and(|socket| socket.write_with_file(&[WAKE], file.as_fd()).is_ok())
    }

    /// Asks the peer to offer its regions again.
    pub fn report_lost_region(&self) {
        self.signal(REGION_LOST);
    }

    /// Wakes those who sleep on the peer's counters.
    pub fn report_moved_counter(&self) {
        self.signal(COUNTER_MOVED);
    }

    fn signal(&self, byte: u8) {
        // A full socket is read soon, and its reader then assumes that every signal was sent.
        let _ = self.socket().map(|socket| socket.write(&[byte]));
    }

    /// Takes the wake-ups and the regions off a ring's socket. False if the peer has closed it.
    pub(super) fn read_socket(&mut self) -> (bool, MappingEvents) {
        let mut bytes = [0; 256];
        match self.socket().map(|socket| socket.read_with_file(&mut bytes)) {
            Some(Ok((count, region))) => {
                let has = |byte| count == bytes.len() || bytes[..count].contains(&byte);
                let (has_lost_region, has_moved_counter) = (has(REGION_LOST), has(COUNTER_MOVED));
                if has_lost_region {
                    self.forget_passed_buffers();
                }
                (
                    count != 0,
                    MappingEvents { region, has_lost_region, has_moved_counter, has_bytes: count != 0 },
                )
            }
            Some(Err(error)) => (would_block(&error), MappingEvents::default()),
            None => (true, MappingEvents::default()),
        }
    }
}
