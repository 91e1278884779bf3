//! What all targets share: their entry point, their seeds, and a limit on allocations.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    env, fs,
    path::Path,
    ptr,
};

/// Defines a fuzz target from a function that checks an input, and one that returns the seed corpus.
#[macro_export]
macro_rules! target {
    ($check:path, $seeds:path) => {
        libfuzzer_sys::fuzz_target!(init: $crate::write_seeds($seeds), |bytes: &[u8]| $check(bytes));
    };
}

/// Writes the seeds to the folder that `FUZZ_SEEDS` names, before libFuzzer reads its corpus.
pub fn write_seeds(seeds: fn() -> Vec<Vec<u8>>) {
    let Some(folder) = env::var_os("FUZZ_SEEDS") else { return };
    for (index, seed) in seeds().iter().enumerate() {
        fs::write(Path::new(&folder).join(format!("seed-{index}")), seed).expect("FUZZ_SEEDS is writable");
    }
}

/// The longest value that torchrun's store may announce. No other parser comes near it.
const LARGEST_ALLOCATION: usize = 64 << 20;

/// Fails larger allocations, which aborts. libFuzzer's `-malloc_limit_mb` works only under a sanitizer.
struct Bounded;

#[global_allocator]
static ALLOCATOR: Bounded = Bounded;

// SAFETY: each call is passed on to the system's allocator as it is, or fails.
unsafe impl GlobalAlloc for Bounded {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        if layout.size() > LARGEST_ALLOCATION { ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        if layout.size() > LARGEST_ALLOCATION {
            ptr::null_mut()
        } else {
            unsafe { System.alloc_zeroed(layout) }
        }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}
