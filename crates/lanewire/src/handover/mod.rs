//! The service thread, and how it borrows a worker whose owner is busy elsewhere.

mod gate;
mod service;
mod watch;

pub use gate::{DUE, FORKED, Gate, Inside, Key, MAIL};
pub use service::{Service, Summons, Ward};
