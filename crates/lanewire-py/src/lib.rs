//! The native module of the Python package `lanewire`.
//!
//! One rule keeps it free of deadlocks: no thread waits for a worker's lock while it has the GIL, and none waits for
//! the GIL, or touches a Python object, while it has a worker's lock. The one exception is in `large_messages`.
#![cfg(feature = "extension")]
#![allow(clippy::too_many_arguments, reason = "most are keywords with defaults")]

mod arguments;
mod buffers;
mod calls;
mod claim;
mod context;
mod element_types;
mod endpoint;
mod error;
mod event_loop;
mod events;
mod group;
mod handlers;
mod job;
mod large_messages;
mod methods;
mod outcome;
mod peer_events;
mod plan;
mod process;
mod reductions;
mod region;
mod request;
mod shared_worker;
mod stats;
mod store;
mod table;
mod torus;
mod values;
mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

/// Ignores poisoning: a panic reaches Python as an exception, after which the program may still close its objects.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The native part of the package. Import `lanewire`, which has all of it.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        buffers::{Borrowed, BufferPool, idle_stream, memory_of},
        claim::Claim,
        context::Context,
        endpoint::{Endpoint, unpickle_endpoint},
        event_loop::{descriptors, turn, watch},
        group::Group,
        handlers::{Message, finish, run_handlers},
        job::Job,
        large_messages::LargeMessage,
        peer_events::{PeerEvent, PeerEvents},
        plan::{Plan, Queue},
        process::{close_all, command, leave_open_at_exit},
        region::{Counter, Region, Remote},
        request::Request,
        torus::{Grid, Halo, Torus},
        values::{Address, Key, LaneChange, Reply, Status},
        worker::Worker,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        lanewire_ffi::start_logging().unwrap_or_else(|why| eprintln!("lanewire: {why}"));
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
