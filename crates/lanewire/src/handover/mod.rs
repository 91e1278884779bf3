//! The service thread, and the gate through which it drives a worker whose owner is busy elsewhere.

mod gate;
#[cfg(all(test, loom))]
mod models;
mod service;
#[cfg(all(test, not(loom)))]
mod tests;
mod watch;

pub use gate::{DUE, FORKED, Gate, HALT, Inside, Key, MAIL};
pub use service::{Acceptor, ProgressTarget, Service, ServiceRequest};
