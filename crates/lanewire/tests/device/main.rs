//! The conformance suite for device memory.
//!
//! It runs on a stand-in for the driver. With `GPU_TEST_REAL=1` it runs on NVIDIA's, and `--skip stand_in` must then be given.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod collectives;
mod driver;
mod mappings;
mod messages;
mod one_sided;
mod stand_in;
mod stand_in_detection;
mod stand_in_unmapping;
mod streams;

use lanewire::DeviceBuffer;
use support::{assert_pattern, pattern};

fn zeroed(len: usize) -> DeviceBuffer {
    driver::load();
    DeviceBuffer::allocate(0, len).unwrap()
}

fn filled(seed: u64, len: usize) -> DeviceBuffer {
    let buffer = zeroed(len);
    buffer.write(0, &pattern(seed, len)).unwrap();
    buffer
}

fn bytes_of(buffer: &DeviceBuffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    buffer.read(0, &mut bytes).unwrap();
    bytes
}

#[track_caller]
fn assert_filled(buffer: &DeviceBuffer, seed: u64) {
    assert_pattern(&bytes_of(buffer), seed, buffer.len());
}
