//! Device pointers from a program that has not asked for `FI_HMEM`, on the stand-in for NVIDIA's driver.

use std::{
    env, fs,
    process::{self, Command},
    ptr,
};

use lanewire::DeviceBuffer;

use super::{
    harness::*,
    one_sided::{BOTH, Window},
};
use crate::abi::*;

/// With this set, the test runs in a process whose loader finds the stand-in.
const HAS_DRIVER: &str = "LANEWIRE_TEST_HAS_DRIVER";
const LEN: usize = 5 << 20;

fn on_device(bytes: &[u8]) -> (DeviceBuffer, *mut u8) {
    let buffer = DeviceBuffer::allocate(0, bytes.len()).unwrap();
    buffer.write(0, bytes).unwrap();
    let start = ptr::with_exposed_provenance_mut(buffer.address().unwrap());
    (buffer, start)
}

#[track_caller]
fn expect_and_clear(buffer: &DeviceBuffer, len: usize) {
    let mut bytes = vec![0; len];
    buffer.read(0, &mut bytes).unwrap();
    assert!(bytes == pattern(len));
    buffer.write(0, &vec![0u8; len]).unwrap();
}

fn use_device_pointers() {
    // On the first transport, the driver is loaded only after these have opened.
    let (origin, target) = Setup::default().pair();
    let ((_source, from), (sink, to)) = (on_device(&pattern(LEN)), on_device(&vec![0; LEN]));
    for (len, flags) in [(8, 0), (8, FI_INJECT), (LEN, 0)] {
        assert_eq!(invoke!(target.endpoint, tagged => recv(to, len, NULL, 0u64, 1u64, 0u64, NULL)), 0);
        assert_eq!(origin.send_with(&[iovec::new(from, len)], 1, flags, 1), 0);
        assert_eq!(target.success(&origin).len, len);
        origin.success(&target);
        expect_and_clear(&sink, len);
    }

    let (_memory, start) = on_device(&vec![0; LEN]);
    let window = Window::at(&target, start, LEN, BOTH);
    let key = window.key();
    assert_eq!(invoke!(origin.endpoint, rma => write(from, LEN, NULL, 0u64, 0u64, key, NULL)), 0);
    origin.success(&target);
    assert_eq!(invoke!(origin.endpoint, rma => read(to, LEN, NULL, 0u64, 0u64, key, NULL)), 0);
    origin.success(&target);
    expect_and_clear(&sink, LEN);

    let atomic = invoke!(origin.endpoint, atomic => write(from, 1usize, NULL, 0u64, 0u64, key, FI_UINT64, FI_SUM, NULL));
    let iov = iovec::new(to, LEN);
    let packed = fi_msg { msg_iov: &raw const iov, iov_count: 1, ..Default::default() };
    let packed = invoke!(target.endpoint, msg => recvmsg(&raw const packed, FI_MULTI_RECV));
    assert_eq!([atomic, packed], [error(FI_EINVAL), error(FI_ENOSYS)]);
}

#[test]
fn device_pointers_work_or_are_refused_by_name() {
    if env::var_os(HAS_DRIVER).is_some() {
        return on_each_transport(use_device_pointers);
    }
    let program = env::current_exe().unwrap();
    let folder = program.with_file_name(format!("driver-{}", process::id()));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../lanewire/tests/device/stand_in.c");
    fs::create_dir(&folder).unwrap();
    let built =
        Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(folder.join("libcuda.so.1")).status();
    assert!(built.unwrap().success());
    let mut command = Command::new("timeout");
    command.arg("120").arg(program).args(["--nocapture", "device_pointers_work"]);
    let ended = command.env(HAS_DRIVER, "1").env("LD_LIBRARY_PATH", &folder).output().unwrap();
    fs::remove_dir_all(folder).unwrap();
    let errors = String::from_utf8_lossy(&ended.stderr);
    assert!(ended.status.success(), "{}: {errors}", ended.status);
    assert!(
        errors.contains("atomic") && errors.contains("FI_MULTI_RECV must lie in host memory"),
        "{errors}"
    );
}
