//! Frames, records, packets, addresses and handshake messages as bytes. No other code indexes bytes that came from a peer.
//!
//! `docs/wire-format.md` describes the same formats.

pub mod access;
pub mod address;
pub mod byte_stream;
mod codec;
pub mod collective;
pub mod device;
pub mod frame;
pub mod handshake;
pub mod packet;
mod partition;
pub mod record;
pub mod status;
#[cfg(all(test, not(loom)))]
mod tests;
pub mod trace;
pub mod verbs;

pub use codec::{Field, decode, decode_all, encode};
pub use partition::Partition;

/// Peers must agree on this number. It covers the handshake, the frames and the layout of shared memory.
pub const VERSION: u16 = 2;

/// What was wrong with a peer's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);
