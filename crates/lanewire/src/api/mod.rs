//! The public objects. They turn users' buffers into spans, and keep the buffers alive while the engine uses
//! them.

mod active;
mod active_message;
mod blocking;
mod byte_streams;
mod completions;
mod connections;
mod context;
mod counter;
mod device_buffer;
mod events;
mod exit;
mod guard;
mod handlers;
mod laid_out;
mod memory;
mod message_buffer;
mod message_queue;
mod nonblocking;
mod one_sided;
mod peer_events;
mod plan;
mod polling;
pub mod raw;
mod region;
mod request;
mod shared;
mod stable_box;
#[doc(hidden)]
pub mod status;
mod wait_policy;
mod worker;

pub use active::{Active, Call, Reply};
pub use active_message::{ActiveMessage, CallId, LargeMessage, Placement, ReplyToken};
#[cfg(feature = "tokio")]
pub(crate) use byte_streams::Unread;
pub use byte_streams::{ByteStreams, StreamId};
pub use completions::CompletionQueue;
pub use context::Context;
pub use counter::{Counter, Until};
pub use device_buffer::{DeviceBuffer, MemorySupport, PinnedBuffer};
pub use events::Waker;
pub use memory::Memory;
pub use message_buffer::MessageBuffer;
pub use message_queue::MessageQueue;
pub use peer_events::PeerEvents;
pub use plan::{Plan, Queue};
pub use region::{Part, Region};
pub use request::{Claim, Failed, Request};
pub use wait_policy::{WaitPolicy, WaitStep};
pub use worker::Worker;
pub(crate) use {
    active::check_args, connections::route_to_listener, guard::EngineGuard, nonblocking::target_of,
};
