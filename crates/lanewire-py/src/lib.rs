//! The native module of the Python package `lanewire`.
//!
//! One rule keeps it free of deadlocks: no thread waits for a worker's lock while it has the GIL, and none
//! waits for the GIL, or touches a Python object, while it has a worker's lock.
#![cfg(feature = "extension")]

mod arguments;
mod buffers;
mod collectives;
mod context;
mod fault;
mod handlers;
mod hub;
mod inbox;
mod job;
mod messages;
mod one_sided;
mod process;
mod region;
mod request;
mod stats;
mod table;
mod values;
mod worker;

use pyo3::prelude::*;

/// The native part of the package. Import `lanewire`, which has all of it.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        context::Context,
        handlers::Message,
        job::{Group, Job},
        process::{close_all, command, note_fork},
        region::{Counter, Region, Remote},
        request::Request,
        values::{Address, Endpoint, Key, LaneChange, Reply, Status},
        worker::Worker,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
