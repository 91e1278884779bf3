//! Messages whose lengths pass 31 and 32 bits. They take address space, but little memory.
#![allow(unsafe_code)]

use std::{fs::File, os::unix::fs::FileExt, ptr, slice};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    mm::{MapFlags, ProtFlags, mmap, mmap_anonymous},
};

use crate::support::{MIB, Transport, assert_pattern, cap_memory, isolated, pattern, ranks};

between_workers!(messages_just_over_2_and_4_gib_arrive_whole);

const GIB: usize = 1 << 30;
const BLOCK: usize = 4 * MIB;
const EXCESS: usize = 4097;

/// The blocks on both sides of each whole GiB hold a pattern, and the others zeros.
fn is_stamped(index: usize) -> bool {
    (index + 1) % (GIB / BLOCK) < 2
}

/// A contiguous buffer whose blocks without a stamp all share the memory of one file.
fn folded_buffer(len: usize, file: &File) -> &'static mut [u8] {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new and never unmapped, and the fixed ones lie within it.
    unsafe {
        let start =
            mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE | MapFlags::NORESERVE).unwrap();
        for index in (0..len / BLOCK).filter(|&index| !is_stamped(index)) {
            let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
            mmap(start.byte_add(index * BLOCK), BLOCK, access, flags, file, 0).unwrap();
        }
        slice::from_raw_parts_mut(start.cast(), len)
    }
}

fn messages_just_over_2_and_4_gib_arrive_whole(transport: Transport) {
    isolated(|| {
        cap_memory(12 << 30);
        ranks(transport, 2, |rank| {
            let file = File::from(memfd_create("folded", MemfdFlags::CLOEXEC).unwrap());
            file.set_len(BLOCK as u64).unwrap();
            let (peer, whole) = (rank.next(), folded_buffer(4 * GIB + EXCESS, &file));
            for (tag, len) in [(1 << 32, 2 * GIB + EXCESS), (2 << 32, 4 * GIB + EXCESS)] {
                let buffer = &mut whole[..len];
                if rank.index == 0 {
                    for (index, block) in
                        buffer.chunks_mut(BLOCK).enumerate().filter(|block| is_stamped(block.0))
                    {
                        block.copy_from_slice(&pattern(tag + index as u64, block.len()));
                    }
                    rank.worker.send(peer, tag, buffer).unwrap();
                    continue;
                }
                file.write_all_at(&vec![0xff; BLOCK], 0).unwrap();
                assert_eq!(rank.worker.recv(tag, buffer).unwrap().len(), len);
                for (index, block) in buffer.chunks(BLOCK).enumerate().filter(|block| is_stamped(block.0)) {
                    assert_pattern(block, tag + index as u64, block.len());
                }
                assert!(buffer[BLOCK..2 * BLOCK] == vec![0; BLOCK]);
            }
        });
    });
}
