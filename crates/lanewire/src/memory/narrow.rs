//! Atomics of fewer than 64 bits on the memory of regions.
//!
//! Peers choose the width of their atomics, and the owner has the same bytes as 64-bit words. Rust leaves racing
//! atomics of different widths undefined, though both processors define them. These are therefore written in assembly.
//! To the compiler, each is one atomic update of the word around it.
#![allow(unsafe_code)]

use std::{arch::asm, sync::atomic::Ordering};

/// Each has the methods of the standard type of its name that numbers use, and is always sequentially consistent.
macro_rules! narrow {
    ($name:ident, $bits:ident, $class:ident, $part:literal, $accumulator:tt, $suffix:literal) => {
        pub struct $name(*mut $bits);

        impl $name {
            /// # Safety
            /// While this is used, `at` must be aligned and writable, and be reached only by atomics and racy copies.
            #[inline(always)]
            pub unsafe fn from_ptr(at: *mut $bits) -> Self {
                Self(at)
            }

            #[inline(always)]
            pub fn fetch_update(
                &self,
                _: Ordering,
                _: Ordering,
                mut next: impl FnMut($bits) -> Option<$bits>,
            ) -> Result<$bits, $bits> {
                let mut old = self.load(Ordering::SeqCst);
                loop {
                    match self.compare_swap(old, next(old).ok_or(old)?) {
                        found if found == old => return Ok(old),
                        found => old = found,
                    }
                }
            }

            #[inline(always)]
            pub fn compare_exchange(&self, expected: $bits, new: $bits, _: Ordering, _: Ordering) -> Result<$bits, $bits> {
                let found = self.compare_swap(expected, new);
                if found == expected { Ok(found) } else { Err(found) }
            }
        }

        #[cfg(target_arch = "x86_64")]
        impl $name {
            #[inline(always)]
            pub fn load(&self, _: Ordering) -> $bits {
                let value;
                // SAFETY: `from_ptr` was given a valid place.
                unsafe {
                    asm!(concat!("mov {value", $part, "}, [{at}]"),
                        at = in(reg) self.0, value = out($class) value, options(nostack, preserves_flags));
                }
                value
            }

            #[inline(always)]
            pub fn fetch_add(&self, mut value: $bits, _: Ordering) -> $bits {
                // SAFETY: as above.
                unsafe {
                    asm!(concat!("lock xadd [{at}], {value", $part, "}"),
                        at = in(reg) self.0, value = inout($class) value, options(nostack));
                }
                value
            }

            #[inline(always)]
            pub fn swap(&self, mut value: $bits, _: Ordering) -> $bits {
                // SAFETY: as above.
                unsafe {
                    asm!(concat!("xchg [{at}], {value", $part, "}"),
                        at = in(reg) self.0, value = inout($class) value, options(nostack, preserves_flags));
                }
                value
            }

            #[inline(always)]
            fn compare_swap(&self, mut expected: $bits, new: $bits) -> $bits {
                // SAFETY: as above.
                unsafe {
                    asm!(concat!("lock cmpxchg [{at}], {new", $part, "}"),
                        at = in(reg) self.0, new = in($class) new, inout($accumulator) expected, options(nostack));
                }
                expected
            }
        }

        #[cfg(target_arch = "aarch64")]
        impl $name {
            #[inline(always)]
            pub fn load(&self, _: Ordering) -> $bits {
                let value: u32;
                // SAFETY: `from_ptr` was given a valid place.
                unsafe {
                    asm!(concat!("ldar", $suffix, " {value:w}, [{at}]"),
                        at = in(reg) self.0, value = out(reg) value, options(nostack, preserves_flags));
                }
                value as $bits
            }

            #[inline(always)]
            pub fn fetch_add(&self, value: $bits, order: Ordering) -> $bits {
                self.fetch_update(order, order, |old| Some(old.wrapping_add(value))).unwrap_or_else(|old| old)
            }

            #[inline(always)]
            pub fn swap(&self, value: $bits, order: Ordering) -> $bits {
                self.fetch_update(order, order, |_| Some(value)).unwrap_or_else(|old| old)
            }

            #[inline(always)]
            fn compare_swap(&self, expected: $bits, new: $bits) -> $bits {
                let found: u32;
                // SAFETY: as above.
                unsafe {
                    asm!(
                        concat!("2: ldaxr", $suffix, " {found:w}, [{at}]"),
                        "cmp {found:w}, {expected:w}",
                        "b.ne 3f",
                        concat!("stlxr", $suffix, " {failed:w}, {new:w}, [{at}]"),
                        "cbnz {failed:w}, 2b",
                        "3: clrex",
                        at = in(reg) self.0, expected = in(reg) u32::from(expected), new = in(reg) u32::from(new),
                        found = out(reg) found, failed = out(reg) _, options(nostack));
                }
                found as $bits
            }
        }
    };
}

narrow!(AtomicU8, u8, reg_byte, "", "al", "b");
narrow!(AtomicU16, u16, reg, ":x", "ax", "h");
narrow!(AtomicU32, u32, reg, ":e", "eax", "");

#[cfg(all(test, not(loom)))]
mod tests {
    use std::{
        sync::atomic::{AtomicU64, Ordering::SeqCst},
        thread,
    };

    use super::*;

    macro_rules! check {
        ($name:ident, $bits:ident) => {{
            let mut three: [$bits; 3] = [7, $bits::MAX - 1, 9];
            // SAFETY: nothing else uses the array meanwhile.
            let atomic = unsafe { $name::from_ptr(&raw mut three[1]) };
            assert_eq!(atomic.fetch_add(3, SeqCst), $bits::MAX - 1);
            assert_eq!(atomic.swap($bits::MAX, SeqCst), 1);
            assert_eq!(atomic.compare_exchange(1, 2, SeqCst, SeqCst), Err($bits::MAX));
            assert_eq!(atomic.compare_exchange($bits::MAX, 5, SeqCst, SeqCst), Ok($bits::MAX));
            assert_eq!(atomic.fetch_update(SeqCst, SeqCst, |old| Some(old * 3)), Ok(5));
            assert_eq!((atomic.load(SeqCst), three), (15, [7, 15, 9]));
        }};
    }

    #[test]
    fn each_changes_its_own_bytes_only() {
        check!(AtomicU8, u8);
        check!(AtomicU16, u16);
        check!(AtomicU32, u32);
    }

    #[test]
    fn none_loses_an_update_of_another_width() {
        const ROUNDS: u32 = 200_001;
        let word = AtomicU64::new(0);
        let at = |offset| word.as_ptr().cast::<u8>().wrapping_add(offset);
        thread::scope(|scope| {
            // SAFETY: all three lie aligned in the word, which is reached only by atomics.
            scope.spawn(|| unsafe {
                let (byte, half, whole) = (
                    AtomicU8::from_ptr(at(0)),
                    AtomicU16::from_ptr(at(2).cast()),
                    AtomicU32::from_ptr(at(4).cast()),
                );
                for _ in 0..ROUNDS {
                    byte.fetch_add(1, SeqCst);
                    half.fetch_update(SeqCst, SeqCst, |old| Some(old.wrapping_add(1))).unwrap();
                    whole.fetch_add(1, SeqCst);
                }
            });
            (0..ROUNDS).for_each(|_| _ = word.fetch_add(1 << 32, SeqCst));
        });
        let expected = u64::from(ROUNDS as u8) | u64::from(ROUNDS as u16) << 16 | u64::from(2 * ROUNDS) << 32;
        assert_eq!(word.into_inner(), expected);
    }
}
