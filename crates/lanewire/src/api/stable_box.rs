//! A fixed address for a request's buffer, usually without an allocation.
#![allow(unsafe_code)]

use std::{
    mem::{ManuallyDrop, MaybeUninit},
    ptr::NonNull,
};

/// Storage that fits the usual buffer types: a `Vec`, an `Arc`, a `Bytes`, a short array.
#[repr(align(16))]
struct Slot(#[expect(dead_code, reason = "it is reached through pointers")] MaybeUninit<[u8; 64]>);

/// A worker's free slots, which are reused to avoid allocations.
#[derive(Default)]
#[expect(clippy::vec_box, reason = "each slot is handed out with its address")]
pub struct StableBoxPool(Vec<Box<Slot>>);

/// Like a `Box`, but moving it does not assert unique access to the value, so the engine's pointers into the
/// value stay valid.
pub struct StableBox<B>(NonNull<B>);

// SAFETY: the box owns its value.
unsafe impl<B: Send> Send for StableBox<B> {}
// SAFETY: a shared reference to the box gives no access to its value.
unsafe impl<B> Sync for StableBox<B> {}

impl<B> StableBox<B> {
    const FITS: bool = size_of::<B>() <= size_of::<Slot>() && align_of::<B>() <= align_of::<Slot>();

    #[inline(always)]
    pub fn new(value: B, pool: &mut StableBoxPool) -> Self {
        if !Self::FITS {
            return Self(NonNull::from(Box::leak(Box::new(value))));
        }
        let slot = pool.0.pop().unwrap_or_else(|| Box::new(Slot(MaybeUninit::uninit())));
        let place = NonNull::from(Box::leak(slot)).cast::<B>();
        // SAFETY: the slot is large and aligned enough, and nothing else refers to it.
        unsafe { place.write(value) };
        Self(place)
    }

    /// The engine must hold no pointer into the value.
    #[inline(always)]
    pub fn get(&mut self) -> &mut B {
        // SAFETY: the box owns the value.
        unsafe { self.0.as_mut() }
    }

    #[inline(always)]
    pub fn take(self, pool: &mut StableBoxPool) -> B {
        /// Limits the pool, as slots beyond a program's number of pending requests only waste memory.
        const MAX_POOLED: usize = 1 << 16;
        // SAFETY: the box is not dropped, so this is its last use.
        let (value, slot) = unsafe { ManuallyDrop::new(self).empty() };
        pool.0.extend(slot.filter(|_| pool.0.len() < MAX_POOLED));
        value
    }

    /// # Safety
    /// The box must not be used again.
    #[inline(always)]
    unsafe fn empty(&mut self) -> (B, Option<Box<Slot>>) {
        // SAFETY: `new` made the pointer from a box of the type that is chosen here, and put a value in it.
        unsafe {
            if Self::FITS {
                (self.0.read(), Some(Box::from_raw(self.0.cast().as_ptr())))
            } else {
                (*Box::from_raw(self.0.as_ptr()), None)
            }
        }
    }
}

impl<B> Drop for StableBox<B> {
    fn drop(&mut self) {
        // SAFETY: this is the box's last use.
        drop(unsafe { self.empty() });
    }
}
