//! The process's resource usage, as the kernel reports it.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, env, fs, time::Duration};

/// Whether `scripts/valgrind` runs this test. A bound on time or memory would then measure valgrind.
pub fn is_under_valgrind() -> bool {
    env::var_os("TEST_UNDER_VALGRIND").is_some()
}

/// Scales a number of repetitions down under valgrind, which is much slower.
pub fn repeats(count: usize) -> usize {
    if is_under_valgrind() { count.div_ceil(20) } else { count }
}

/// The value of one line of a file such as `/proc/self/status`.
pub fn field_of(path: &str, name: &str) -> String {
    let text = fs::read_to_string(path).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap().trim().to_owned()
}

/// This process's resident memory in bytes.
pub fn resident_memory() -> usize {
    field_of("/proc/self/status", "VmRSS").trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

/// This process's open descriptors, and what each leads to.
pub fn descriptors() -> BTreeMap<i32, String> {
    let entries: Vec<_> = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()).collect();
    // The listing's own descriptor is closed by now, and so drops out.
    let open = entries.iter().filter_map(|path| {
        Some((path.file_name()?.to_str()?.parse().ok()?, fs::read_link(path).ok()?.display().to_string()))
    });
    open.collect()
}

/// The lines of this process's memory map that are shared and writable.
pub fn shared_mappings() -> Vec<String> {
    let is_shared = |line: &&str| line.split(' ').nth(1) == Some("rw-s");
    fs::read_to_string("/proc/self/maps").unwrap().lines().filter(is_shared).map(String::from).collect()
}

pub fn processor_time_of_thread() -> Duration {
    read_clock(libc::CLOCK_THREAD_CPUTIME_ID)
}

pub fn processor_time_of_process() -> Duration {
    read_clock(libc::CLOCK_PROCESS_CPUTIME_ID)
}

/// Uses libc, because rustix looks for the vDSO, which valgrind has unmapped.
fn read_clock(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    assert_eq!(unsafe { libc::clock_gettime(clock, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
