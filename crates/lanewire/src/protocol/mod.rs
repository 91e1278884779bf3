//! Matching, eager and rendezvous transfers, credit, active messages and emulated accesses, written once for every
//! transport.
//!
//! Each part owns its state, and imports only parts further down this list:
//!
//! - `engine` composes the others: it takes the user's calls, passes each frame to its part, and runs the turn.
//! - `sessions` names peers. `tagged`, `active` and `rma` are the three kinds of communication.
//! - `send` and `receive` move payloads of any kind.
//! - `core` is what all of those work on: the `budget`, the `history`, the table of `ops`, and each `peer` with its link.

mod active;
mod budget;
mod core;
mod engine;
mod history;
mod ops;
mod peer;
mod receive;
mod rma;
mod send;
mod sessions;
mod tagged;

pub use self::core::HELD_BY_DEVICE;
pub use active::{ActivePayload, BufferChoice, Permit};
#[cfg(feature = "tokio")]
pub use engine::byte_streams::SessionEnd;
#[cfg(feature = "fake-link")]
pub use engine::fuzzing;
pub use engine::{Delivery, Engine, Exit, GroupListener, Host, Program, Stats, Task, TaskBody};
pub use engine::{PeerEvent, PeerEventQueue};
pub use ops::{BufferOwner, Condition, Epoch, Notice, Op, OpId, OpRef, Ops};
pub use rma::{get_mapped, put_mapped, write_mapped};
pub use send::LARGE;
pub use tagged::{Destination, FIRST_DERIVED, FIRST_RESERVED, MEETING_CHANNEL, STATUS_CHANNEL, Topic};
