//! Copies from and to memory that other threads or processes may be using at that moment.
//!
//! They are written in assembly, so the compiler assumes nothing about the bytes: a race tears the data, and
//! does no other harm.
#![allow(unsafe_code)]

use std::arch::asm;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("Lanewire runs on x86-64 and aarch64 only");

/// # Safety
/// `from` must be readable and `to` writable for `len` bytes. Where they overlap, the result is unspecified.
#[inline(always)]
pub unsafe fn racy_copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each arm touches only the `len` bytes for which the caller vouches.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        if len == 8 {
            return asm!("mov {word}, [{from}]", "mov [{to}], {word}",
                from = in(reg) from, to = in(reg) to, word = out(reg) _, options(nostack, preserves_flags));
        }
        if (16..=SHORT).contains(&len) {
            let sixteen = |at: usize| {
                asm!("movups {part}, [{from} + {at}]", "movups [{to} + {at}], {part}",
                    from = in(reg) from, to = in(reg) to, at = in(reg) at, part = out(xmm_reg) _,
                    options(nostack, preserves_flags));
            };
            (0..(len - 1) / 16).for_each(|part| sixteen(16 * part));
            return sixteen(len - 16);
        }
    }
    // SAFETY: the caller vouches for the bytes.
    unsafe { racy_move(from, to, len) }
}

/// Up to this length, a call would cost more than the copy.
#[cfg(target_arch = "x86_64")]
const SHORT: usize = 128;

/// # Safety
/// As for [`racy_copy`].
#[inline(never)]
unsafe fn racy_move(from: *const u8, to: *mut u8, len: usize) {
    let memmove: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    // SAFETY: the caller vouches for the bytes, and the call follows the C ABI.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("call {}", in(reg) memmove, in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"));
        #[cfg(target_arch = "aarch64")]
        asm!("blr {}", in(reg) memmove, in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"));
    }
}

/// Starts to fetch a cache line. Any address is harmless.
#[inline(always)]
pub fn prefetch(at: *const u8) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) at, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) at, options(nostack, readonly, preserves_flags));
    }
}

/// As [`prefetch`], and takes the line from other cores.
#[inline(always)]
pub fn prefetch_to_write(at: *const u8) {
    // SAFETY: as above.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) at, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) at, options(nostack, readonly, preserves_flags));
    }
}
