//! Copies that decide where their cache lines end up.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::{asm, x86_64::__cpuid};
use std::{ptr, sync::LazyLock};

use super::racy_copy;

pub const LINE: usize = 64;
const ZEN_3_AND_4: u32 = 0x19;
const ZEN_5: u32 = 0x1a;

/// Whether the copies here are any different from a plain one.
#[inline]
pub fn can_bypass_caches() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// The longest payload that a reader should copy with [`copy_and_take`], or 0 for none. AMD's cores fetch many missing
/// cache lines at once, but few shared ones. Zen 5 streams long runs of either equally fast.
pub fn longest_worth_taking() -> usize {
    // Cached, as `cpuid` takes microseconds under a hypervisor.
    static LONGEST: LazyLock<usize> = LazyLock::new(|| match amd_family().filter(|_| can_bypass_caches()) {
        Some(ZEN_3_AND_4) => usize::MAX,
        Some(ZEN_5) => 4096,
        _ => 0,
    });
    *LONGEST
}

fn amd_family() -> Option<u32> {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "older compilers need it")]
    // SAFETY: every x86-64 processor has these two leaves.
    return unsafe {
        (&__cpuid(0).ebx.to_le_bytes() == b"Auth").then(|| 0xf + (__cpuid(1).eax >> 20 & 0xff))
    };
    #[cfg(not(target_arch = "x86_64"))]
    None
}

/// Loads each whole line into `ymm0` and `ymm1`, runs `each` on it, and at last runs `end`.
macro_rules! copy_lines {
    ($from:ident, $to:ident, $len:ident, each: $($each:literal),+ $(; end: $end:literal)?) => {{
        let lines = in_whole_lines($len);
        #[cfg(target_arch = "x86_64")]
        if lines != 0 {
            asm!(
                "2:",
                "vmovdqu ymm0, [rsi + rdx]",
                "vmovdqu ymm1, [rsi + rdx + 32]",
                $($each,)+
                "add rdx, 64",
                "jnz 2b",
                $($end,)?
                "vzeroupper",
                in("rsi") $from.add(lines), in("rdi") $to.add(lines), inout("rdx") lines.wrapping_neg() => _,
                clobber_abi("C"), options(nostack),
            );
        }
        ptr::copy_nonoverlapping($from.add(lines), $to.add(lines), $len - lines);
    }};
}

/// As [`racy_copy`], and with non-temporal stores for the whole lines of the target. They are ordered before any later
/// store.
///
/// # Safety
/// As for [`racy_copy`].
pub unsafe fn copy_to_memory(from: *const u8, to: *mut u8, len: usize) {
    let start = to.addr().wrapping_neg() % LINE;
    let lines = in_whole_lines(len.saturating_sub(start));
    // SAFETY: the processor has AVX and the stores are aligned. All three parts lie within the `len` bytes, and are
    // copied by assembly alone, which any race or overlap only tears.
    unsafe {
        if lines == 0 {
            return racy_copy(from, to, len);
        }
        let (source, target, end) = (from.add(start), to.add(start), start + lines);
        if start != 0 {
            racy_copy(from, to, start);
        }
        copy_lines!(source, target, lines, each: "vmovntdq [rdi + rdx], ymm0", "vmovntdq [rdi + rdx + 32], ymm1"; end: "sfence");
        if end != len {
            racy_copy(from.add(end), to.add(end), len - end);
        }
    }
}

/// A plain loop. `memcpy` would use `rep movsb`, which on AMD reads uncached bytes at half the speed, and crawls at some
/// distances between source and target.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(never)]
pub unsafe fn copy_by_lines(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the processor has AVX, and both copies lie within the `len` bytes.
    unsafe { copy_lines!(from, to, len, each: "vmovdqu [rdi + rdx], ymm0", "vmovdqu [rdi + rdx + 32], ymm1") }
}

/// Copies bytes, and takes their lines away from all other cores, by storing back a word of each.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], and `from` must be writable too.
#[inline(never)]
pub unsafe fn copy_and_take(from: *mut u8, to: *mut u8, len: usize) {
    // SAFETY: the processor has AVX, and all loads and stores lie within the `len` bytes.
    unsafe {
        copy_lines!(from, to, len,
            each: "vmovdqu [rdi + rdx], ymm0", "vmovdqu [rdi + rdx + 32], ymm1", "vmovd [rsi + rdx], xmm0")
    }
}

/// Takes exclusive ownership of the cache lines of unused bytes, by storing to each. A prefetch would leave shared
/// lines shared.
///
/// # Safety
/// The bytes must be writable.
#[inline(always)]
pub unsafe fn take_lines(start: *mut u8, len: usize) {
    // SAFETY: each store lies within the `len` bytes.
    (0..len).step_by(LINE).for_each(|at| unsafe { start.add(at).write_volatile(0) });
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
    fn all_copies_move_exactly_their_bytes() {
        let pattern: Vec<u8> = (0..512).map(|at| (at % 251 + 1) as u8).collect();
        for (shift, len) in [0, 1, 16].into_iter().flat_map(|shift| (0..400).map(move |len| (shift, len))) {
            let (mut block, mut back, mut taken) = (Lines([0; 512]), [0; 512], [0; 512]);
            let mut shifted = Lines([0; 512]);
            // SAFETY: all buffers are longer than the shift and the length together.
            unsafe {
                copy_to_memory(pattern[shift..].as_ptr(), shifted.0[shift..].as_mut_ptr(), len);
                copy_to_memory(shifted.0[shift..].as_ptr(), block.0.as_mut_ptr(), len);
                copy_and_take(block.0.as_mut_ptr(), taken[shift..].as_mut_ptr(), len);
                copy_by_lines(block.0.as_ptr(), back[shift..].as_mut_ptr(), len);
            }
            assert!(taken == back && shifted.0 == back);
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
