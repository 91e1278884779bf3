//! A drop-in `libucp.so.0`: UCX's UCP interface on Lanewire's raw calls.
//!
//! It has no Rust API: programs reach it through `LD_PRELOAD`.
//!
//! | UCP | Lanewire |
//! |---|---|
//! | context, worker | the same |
//! | endpoint | a peer, and a number that tells several endpoints to it apart |
//! | tagged messages | channel 0 |
//! | active messages and connection requests | active messages, which `inbox` queues |
//! | stream | a byte stream with the endpoint's number |
//! | the payload of a long active message | a tagged message on channel 1, and its handler's verdict on channel 2 |
//! | memory handle, remote key | a region, and its key with the region's address |
//!
//! The whole crate is a boundary with C. Its `extern "C"` functions, and the `unsafe` ones that they pass their arguments
//! to, rely on one contract: the caller keeps the rules of UCX's manual. Handles are open objects, pointers are valid for
//! the fields and lengths given, buffers stay valid until their operation completes, and calls are serialised as the
//! worker's thread mode demands.
#![allow(unsafe_code)]

mod abi;
mod active;
mod address;
mod boundary;
mod bytes;
mod config;
mod context;
mod datatype;
mod deprecated;
mod endpoint;
mod inbox;
mod listener;
mod memory;
mod progress;
mod request;
mod rma;
mod start;
mod stream;
mod tagged;
mod ucs;
mod unsupported;
mod waking;
mod worker;
