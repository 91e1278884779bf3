//! Reads, writes and atomics.

use std::ptr;

use super::harness::*;
use crate::abi::*;

pub struct Window(*mut fid_mr);

impl Window {
    fn new<T>(node: &Node, memory: &mut [T], access: u64) -> Self {
        Self::at(node, memory.as_mut_ptr().cast(), size_of_val(memory), access)
    }

    pub fn at(node: &Node, start: *mut u8, len: usize, access: u64) -> Self {
        let mut region = ptr::null_mut();
        let code = invoke!(node.domain, mr => reg(start, len, access, 0u64, 0u64, 0u64, &raw mut region, NULL) as i32);
        assert_eq!(code, 0);
        Self(region)
    }

    pub fn key(&self) -> u64 {
        unsafe { (*self.0).key }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        assert_eq!(close(self.0), 0);
    }
}

pub const BOTH: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;

#[test]
fn writes_land_before_they_complete_and_reads_bring_them_back() {
    on_each_transport(|| {
        let (origin, target) = Setup { counted: FI_READ | FI_WRITE, ..Setup::default() }.pair();
        let (bytes, mut memory, mut copy) = (pattern(1 << 20), vec![0u8; 2 << 20], vec![0u8; 1 << 20]);
        let window = Window::new(&target, &mut memory, BOTH);
        let (len, key) = (bytes.len(), window.key());
        assert_eq!(
            invoke!(origin.endpoint, rma => writedata(bytes.as_ptr(), len, NULL, 42u64, 0u64, 5u64, key, context(1))),
            0
        );
        let (entry, source) = target.next(&origin).unwrap();
        assert_eq!(
            (entry.flags, entry.data, entry.len, source),
            (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, 42, len, 0)
        );
        assert_eq!(memory[5..][..len], bytes);
        assert_eq!(origin.success(&target).flags, FI_RMA | FI_WRITE);

        // The target makes no call from here on.
        let mut byte = [200u8];
        assert_eq!(invoke!(origin.endpoint, rma => inject(byte.as_ptr(), 1usize, 0u64, 5u64, key)), 0);
        byte.fill(0);
        assert_eq!(invoke!(origin.counter, ops => wait(2u64, TIMEOUT.as_millis() as i32) as i32), 0);
        assert_eq!(
            invoke!(origin.endpoint, rma => read(copy.as_mut_ptr(), len, NULL, 0u64, 5u64, key, context(2))),
            0
        );
        assert_eq!(origin.success(&origin).op_context, context(2));
        assert_eq!((copy[0], &copy[1..], origin.counts()), (200, &bytes[1..], (3, 0)));
    });
}

#[test]
fn an_access_without_the_right_key_range_or_right_fails_and_changes_nothing() {
    on_each_transport(|| {
        let ((origin, target), mut memory) = (Setup::default().pair(), [0u8; 8]);
        let (open, read_only) =
            (Window::new(&target, &mut memory, BOTH), Window::new(&target, &mut memory, FI_REMOTE_READ));
        let (local, closed) =
            (Window::new(&target, &mut memory, FI_SEND), Window::new(&target, &mut memory, BOTH).key());
        for (key, offset) in
            [(open.key(), 7u64), (open.key(), u64::MAX), (read_only.key(), 0), (local.key(), 0), (closed, 0)]
        {
            let code = invoke!(origin.endpoint, rma => write(b"ab".as_ptr(), 2usize, NULL, 0u64, offset, key, context(1)));
            if code != error(FI_EINVAL) {
                let entry = origin.failure(&target);
                assert_eq!((code, entry.op_context, entry.err), (0, context(1), FI_EACCES));
            }
            assert!(code == 0 || offset == u64::MAX);
        }
        assert_eq!(memory, [0; 8]);
    });
}

#[test]
fn atomics_execute_in_order_and_fetch_the_old_values() {
    on_each_transport(|| {
        let ((origin, target), mut memory) = (Setup::default().pair(), [1i32, 10, 20]);
        let window = Window::new(&target, &mut memory, BOTH);
        let (endpoint, key, mut old) = (origin.endpoint, window.key(), [[0i32; 2]; 3]);
        let [before_max, before_swap, last] = old.each_mut().map(|values| values.as_mut_ptr());
        let codes = [
            invoke!(endpoint, atomic => inject(&[-15i32, 5], 2usize, 0u64, 4u64, key, FI_INT32, FI_SUM)),
            invoke!(endpoint, atomic => readwrite(&[0i32; 2], 2usize, NULL, before_max, NULL, 0u64, 4u64, key, FI_INT32, FI_MAX, NULL)),
            invoke!(endpoint, atomic => compwrite(
                &[7i32, 8], 2usize, NULL, &[0i32, 0], NULL, before_swap, NULL, 0u64, 4u64, key, FI_INT32, FI_CSWAP, NULL
            )),
            invoke!(endpoint, atomic => readwrite(NULL, 2usize, NULL, last, NULL, 0u64, 4u64, key, FI_INT32, FI_ATOMIC_READ, NULL)),
        ];
        assert_eq!(codes, [0; 4]);
        (0..3).for_each(|_| assert_eq!(origin.success(&target).flags, FI_ATOMIC | FI_READ));
        assert_eq!((old, memory), ([[-5, 25], [0, 25], [7, 25]], [1, 7, 25]));
    });
}

#[test]
fn only_atomics_that_work_are_valid() {
    const LONG_DOUBLE: u32 = 12;
    let (node, mut count) = (Setup::default().node(), 0usize);
    assert_eq!(
        (invoke!(node.endpoint, atomic => writevalid(FI_DOUBLE, FI_SUM, &raw mut count) as i32), count),
        (0, 1024)
    );
    let codes = [
        invoke!(node.endpoint, atomic => writevalid(FI_DOUBLE, FI_BOR, &raw mut count) as i32),
        invoke!(node.endpoint, atomic => writevalid(FI_INT8, FI_ATOMIC_READ, &raw mut count) as i32),
        invoke!(node.endpoint, atomic => readwritevalid(LONG_DOUBLE, FI_SUM, &raw mut count) as i32),
        invoke!(node.endpoint, atomic => compwritevalid(FI_INT8, FI_SUM, &raw mut count) as i32),
        invoke!(node.endpoint, atomic => write(&0u64, 1usize, NULL, 0u64, 0u64, 0u64, FI_INT8, FI_CSWAP, NULL)),
    ];
    assert_eq!(codes, [error(FI_EOPNOTSUPP); 5]);
    let too_long = invoke!(node.endpoint, atomic => write(&[0u64; 1025], 1025usize, NULL, 0u64, 0u64, 0u64, FI_UINT64, FI_SUM, NULL));
    assert_eq!(too_long, error(FI_EMSGSIZE));
}
