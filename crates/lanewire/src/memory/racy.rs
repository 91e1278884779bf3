//! Copies from and to memory that other threads or processes may be using at that moment.
//!
//! They are written in assembly, so the compiler assumes nothing about the bytes: a race tears the data, and
//! does no other harm.
#![allow(unsafe_code)]

use std::arch::asm;

/// # Safety
/// `from` must be readable and `to` writable for `len` bytes. They may overlap.
#[inline(always)]
pub unsafe fn racy_copy(from: *const u8, to: *mut u8, len: usize) {
    let memmove: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    // SAFETY: each arm touches only the `len` bytes for which the caller vouches, and the call follows the C ABI.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        if len == 8 {
            asm!("mov {word}, [{from}]", "mov [{to}], {word}",
                from = in(reg) from, to = in(reg) to, word = out(reg) _, options(nostack, preserves_flags));
        } else if len.wrapping_sub(16) <= 16 {
            asm!("movups {a}, [{from}]", "movups {b}, [{from} + {len} - 16]",
                "movups [{to}], {a}", "movups [{to} + {len} - 16], {b}",
                from = in(reg) from, to = in(reg) to, len = in(reg) len, a = out(xmm_reg) _, b = out(xmm_reg) _,
                options(nostack, preserves_flags));
        } else {
            asm!("call {}", in(reg) memmove, in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"));
        }
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        asm!("blr {}", in(reg) memmove, in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"));
    }
}
