//! The parts of UCX's headers that this library uses, under their names there. A system test compares them with the headers.
#![allow(non_camel_case_types)]

mod constants;
mod structures;

pub use constants::*;
pub use structures::*;
