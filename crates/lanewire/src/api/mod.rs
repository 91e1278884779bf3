//! The public objects. They turn users' buffers into the engine's spans, and keep them alive for it.

mod active;
mod blocking;
mod connections;
mod context;
mod events;
mod handlers;
mod nonblocking;
mod pocket;
pub mod raw;
mod request;
mod shared;
mod turn;
mod worker;

pub use active::{Active, Call, Reply};
pub use context::Context;
pub use events::Waker;
pub use handlers::{ActiveMessage, LargeMessage, Placement, ReplyToken};
pub use request::{Claim, Failed, Request};
pub use worker::Worker;
