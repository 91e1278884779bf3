//! The part of libfabric's binary interface that the provider uses, under its C names.
//!
//! Structures are as libfabric 1.17 has them; later releases only append fields. `tests/suites/abi.py` compares
//! every constant, offset and size here with the headers of 1.17 and of 2.x.
#![allow(non_camel_case_types)]

mod constants;
mod structures;
mod tables;

pub use constants::*;
pub use structures::*;
pub use tables::*;
