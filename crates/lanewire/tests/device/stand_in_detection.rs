//! Raw pointers in a program that starts CUDA late, and loads and unloads other libraries.
#![allow(unsafe_code)]

use std::{fs, os::unix::fs::symlink, path::Path, process, ptr};

use lanewire::raw::{detect_device_memory, detects_device_memory, is_device_memory};
use libloading::Library;

use crate::{
    driver,
    support::{Role, watched},
    zeroed,
};

#[test]
fn detection_starts_nothing_keeps_no_library_and_sees_a_late_start() {
    watched(|| {
        let program = Role::new("program", |_| {
            let is_loaded = |name| fs::read_to_string("/proc/self/maps").unwrap().contains(name);
            assert!(!detects_device_memory());
            assert!(detect_device_memory() && detects_device_memory());
            // A library that stayed would run in the place of its next build. These are empty parts of glibc.
            for name in ["libanl", "libBrokenLocale", "libanl"] {
                // SAFETY: it has no constructors.
                let library = unsafe { Library::new(format!("{name}.so.1")) }.unwrap();
                assert!(!is_device_memory(&0) && is_loaded(name));
                drop(library);
                assert!(!is_loaded(name));
            }
            driver::load();
            assert!(!is_device_memory(&0));
            assert_eq!(driver::count("starts"), 0);
            let buffer = zeroed(8);
            assert!(is_device_memory(ptr::without_provenance(buffer.address().unwrap())));
        });
        driver::load();
        let built = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let folder = built.join(format!("driver-{}", process::id()));
        fs::create_dir(&folder).unwrap();
        symlink(built.join("stand-in-libcuda.so.1"), folder.join("libcuda.so.1")).unwrap();
        program.spawn_with(|command| _ = command.env("LD_LIBRARY_PATH", &folder)).finish();
        fs::remove_dir_all(folder).unwrap();
    });
}
