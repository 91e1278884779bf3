//! The libfabric provider `lanewire`: reliable unconnected endpoints on Lanewire's raw calls.
//!
//! It has no Rust API: programs reach it through libfabric, which loads `liblanewire_fi.so`.
//!
//! | libfabric | Lanewire |
//! |---|---|
//! | domain | a context |
//! | endpoint | a worker |
//! | name | a worker's short address |
//! | tagged messages, plain messages, remote CQ data of writes | three channels |
//! | memory region | a region and one key |
//!
//! The whole crate is a boundary with C. Its `extern "C"` functions, and the `unsafe` ones that they pass
//! their arguments to, rely on one contract: the caller keeps the rules of libfabric's manual. Handles are
//! open objects, pointers are valid for the lengths given, buffers stay valid until their operation
//! completes, and calls are serialised as the domain's threading model demands.
#![allow(unsafe_code)]

mod abi;
mod address_vector;
mod boundary;
mod completion_queue;
mod counter;
mod domain;
mod endpoint;
mod event_queue;
mod fabric;
mod info;
mod memory;
mod object;
mod poller;
#[cfg(test)]
mod tests;

use abi::fi_provider;

/// Mutable because libfabric writes into it.
static mut PROVIDER: fi_provider = fi_provider {
    version: version(number(env!("CARGO_PKG_VERSION_MAJOR")), number(env!("CARGO_PKG_VERSION_MINOR"))),
    // A provider is skipped if it states less than the caller asks for, and MPICH asks for the newest there
    // is.
    fi_version: version(2, 99),
    context: [0; 4],
    name: info::NAME.as_ptr(),
    getinfo: info::getinfo as _,
    fabric: fabric::open as _,
    cleanup: cleanup as _,
};

const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

const fn number(text: &str) -> u32 {
    match u32::from_str_radix(text, 10) {
        Ok(number) => number,
        Err(_) => panic!("a part of the version is no number"),
    }
}

/// The provider keeps nothing outside the objects that the program closes.
extern "C" fn cleanup() {}

/// What libfabric calls when it has loaded this library.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    &raw mut PROVIDER
}
