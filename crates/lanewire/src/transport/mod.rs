//! The mechanisms that move bytes: shared-memory rings, and the TCP, UDP and verbs lanes that carry a stream. Each
//! states its limits and costs, and knows nothing of peers or tags. `link` joins them into the way to a peer.

pub mod cipher;
mod resource;
pub mod shm;
pub mod stream;
pub mod tcp;
pub mod udp;
pub mod verbs;

pub use resource::{Resource, Transport, TransportSet};
