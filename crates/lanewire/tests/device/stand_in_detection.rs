//! When raw pointers are asked about, in a program that loads the driver late or never.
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
fn the_driver_is_asked_only_once_the_program_has_loaded_it() {
    watched(|| {
        let program = Role::new("program", |_| {
            let is_loaded = || fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda");
            assert!(detect_device_memory());
            // Other libraries come and go. These are empty parts of glibc.
            for name in ["libanl.so.1", "libBrokenLocale.so.1", "libanl.so.1"] {
                // SAFETY: it has no constructors.
                let library = unsafe { Library::new(name) }.unwrap();
                assert!(!is_device_memory(&0));
                drop(library);
                assert!(!detects_device_memory() && !is_loaded());
            }
            driver::load();
            assert!(detects_device_memory() && is_loaded());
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
