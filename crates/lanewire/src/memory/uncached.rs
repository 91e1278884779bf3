//! Copies that pass through main memory instead of from one core's cache to another's.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::asm;
use std::ptr;

const LINE: usize = 64;

/// Whether [`copy_to_memory`] is any different from a plain copy here.
#[inline]
pub fn can_bypass_caches() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Copies with non-temporal stores. They are ordered before any later store.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], and `to` must be aligned to 64 bytes.
pub unsafe fn copy_to_memory(from: *const u8, to: *mut u8, len: usize) {
    let lines = in_whole_lines(len);
    // SAFETY: the processor has AVX, the stores are aligned, and both copies lie within the `len` bytes.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if lines != 0 {
            asm!(
                "2:",
                "vmovdqu ymm0, [rsi + rdx]",
                "vmovdqu ymm1, [rsi + rdx + 32]",
                "vmovntdq [rdi + rdx], ymm0",
                "vmovntdq [rdi + rdx + 32], ymm1",
                "add rdx, 64",
                "jnz 2b",
                "sfence",
                "vzeroupper",
                in("rsi") from.add(lines), in("rdi") to.add(lines), inout("rdx") lines.wrapping_neg() => _,
                clobber_abi("C"), options(nostack),
            );
        }
        ptr::copy_nonoverlapping(from.add(lines), to.add(lines), len - lines);
    }
}

/// Copies bytes that are in no cache. `memcpy` would use `rep movsb`, which reads those at half the speed on AMD.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(never)]
pub unsafe fn copy_from_memory(from: *const u8, to: *mut u8, len: usize) {
    let lines = in_whole_lines(len);
    // SAFETY: the processor has AVX, and both copies lie within the `len` bytes.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if lines != 0 {
            asm!(
                "2:",
                "vmovdqu ymm0, [rsi + rdx]",
                "vmovdqu ymm1, [rsi + rdx + 32]",
                "vmovdqu [rdi + rdx], ymm0",
                "vmovdqu [rdi + rdx + 32], ymm1",
                "add rdx, 64",
                "jnz 2b",
                "vzeroupper",
                in("rsi") from.add(lines), in("rdi") to.add(lines), inout("rdx") lines.wrapping_neg() => _,
                clobber_abi("C"), options(nostack),
            );
        }
        ptr::copy_nonoverlapping(from.add(lines), to.add(lines), len - lines);
    }
}

/// How many of `len` bytes the assembly takes.
#[inline(always)]
fn in_whole_lines(len: usize) -> usize {
    if can_bypass_caches() { len / LINE * LINE } else { 0 }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[repr(align(64))]
    struct Lines([u8; 512]);

    #[test]
    fn both_copies_move_exactly_their_bytes() {
        let pattern: Vec<u8> = (0..512).map(|at| (at % 251 + 1) as u8).collect();
        for (shift, len) in [0, 1, 16].into_iter().flat_map(|shift| (0..400).map(move |len| (shift, len))) {
            let (mut block, mut back) = (Lines([0; 512]), [0; 512]);
            // SAFETY: all three buffers are longer than the shift and the length together.
            unsafe {
                copy_to_memory(pattern[shift..].as_ptr(), block.0.as_mut_ptr(), len);
                copy_from_memory(block.0.as_ptr(), back[shift..].as_mut_ptr(), len);
            }
            assert!(block.0[..len] == pattern[shift..][..len] && back[shift..][..len] == block.0[..len]);
            assert!(
                block.0[len..]
                    .iter()
                    .chain(&back[..shift])
                    .chain(&back[shift + len..])
                    .all(|&byte| byte == 0)
            );
        }
    }
}
