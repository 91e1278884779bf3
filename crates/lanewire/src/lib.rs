//! Fast, safe messaging between the processes of HPC and AI clusters.
//!
//! A [`Context`] finds this host's resources. Its [`Worker`]s exchange tagged and active messages with
//! other workers, over the best lanes that reach each of them. A [`Job`] connects ranks that were started
//! together.
//!
//! ```
//! use lanewire::Context;
//!
//! let context = Context::builder().transports("shm").build()?;
//! let (mut alice, mut bob) = (context.worker()?, context.worker()?);
//!
//! let to_bob = alice.connect(&bob.address())?;
//! alice.send(to_bob, 7, &[1.5f64, 2.5])?;
//!
//! let mut values = [0.0f64; 2];
//! let status = bob.recv(7, &mut values)?;
//! assert_eq!((values, status.len()), ([1.5, 2.5], 16));
//! # Ok::<(), lanewire::Error>(())
//! ```
//!
//! | way to call | buffers | start at |
//! |---|---|---|
//! | blocking | borrowed slices | [`Worker::send`], [`Worker::recv`], [`Worker::call`] |
//! | non-blocking | owned by the [`Request`], and handed back | [`Worker::start_send`], [`Worker::wait`], [`CompletionQueue`] |
//! | shared between threads and tasks | owned by the future, and handed back | [`Worker::share`], [`SharedWorker`] |
//! | [`raw`] | pointers, tokens and a completion queue | [`Worker::raw`] |
//!
//! Buffers are slices of any [`Element`]. Lengths, offsets and counters count bytes; only the counts of
//! collectives and halos are in elements.
//!
//! # Errors
//!
//! Each call documents its own errors. These can come from any call:
//!
//! | [`ErrorKind`] | when |
//! |---|---|
//! | `PeerLost`, `Closed`, `Unreachable`, `Incompatible`, `Protocol` | the call names an endpoint that has ended, or ends meanwhile |
//! | `TimedOut` | its [`Envelope`], [`Filter`], [`Active`], [`Remote`], [`Until`] or [`Group`] has a timeout |
//! | `InvalidInput` | an argument cannot work, such as an endpoint of another worker |
//! | `Limit`, `System` | memory, descriptors or a system call fail |
//! | `Forked` | the handle was made before a fork, and is used in the child |
//!
//! A `start_` call never fails itself: [`Worker::wait`] returns its error, with the buffer.
//!
//! # Compatibility
//!
//! Later releases keep every item that is documented here. They may add items, and variants or fields to
//! types that are `non_exhaustive`. The texts of errors, of `Debug` and of `Display` are for people, and may
//! change; the text of an [`Address`] stays readable. [`Number`], [`Combine`] and [`Memory`] are sealed.

mod api;
mod config;
mod error;
mod handover;
mod job;
mod link;
mod memory;
mod message;
mod os;
mod protocol;
mod redaction;
mod region;
#[cfg(feature = "serde")]
mod serde_impls;
mod shared;
mod transport;
mod wire;
mod wireup;

include!("exports.rs");
pub use os::{fork::Generation as ForkGeneration, poller::EventFd};
pub use shared::PeerEventStream;
#[cfg(feature = "hyper")]
pub use shared::streams::StreamConnector;
#[cfg(feature = "tokio")]
pub use shared::streams::{ByteStream, StreamListener};
pub use shared::{Driver, Inbox, Incoming, Pending, SharedWorker};
