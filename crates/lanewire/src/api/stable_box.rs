//! A fixed address for a request's buffer, usually without an allocation.
#![allow(unsafe_code)]

use std::{
    mem::{ManuallyDrop, MaybeUninit},
    ptr::NonNull,
};

/// Room for the usual owners: a `Vec`, an `Arc`, a `Bytes`, a short array.
#[repr(align(16))]
struct Cell(#[expect(dead_code, reason = "it is reached through pointers")] MaybeUninit<[u8; 64]>);

/// A worker's empty cells.
#[derive(Default)]
#[expect(clippy::vec_box, reason = "each cell leaves with its address")]
pub struct StableBoxPool(Vec<Box<Cell>>);

/// Like a `Box`, but moving it makes no claim on the value, into which the engine may hold pointers.
pub struct StableBox<B>(NonNull<B>);

// SAFETY: a pocket owns its value.
unsafe impl<B: Send> Send for StableBox<B> {}
// SAFETY: a shared reference to a pocket gives no access to its value.
unsafe impl<B> Sync for StableBox<B> {}

impl<B> StableBox<B> {
    const FITS: bool = size_of::<B>() <= size_of::<Cell>() && align_of::<B>() <= align_of::<Cell>();

    #[inline(always)]
    pub fn new(value: B, box_pool: &mut StableBoxPool) -> Self {
        if !Self::FITS {
            return Self(NonNull::from(Box::leak(Box::new(value))));
        }
        let cell = box_pool.0.pop().unwrap_or_else(|| Box::new(Cell(MaybeUninit::uninit())));
        let place = NonNull::from(Box::leak(cell)).cast::<B>();
        // SAFETY: the cell is large and aligned enough, and nothing else has it.
        unsafe { place.write(value) };
        Self(place)
    }

    /// The engine must hold no pointer into the value.
    #[inline(always)]
    pub fn get(&mut self) -> &mut B {
        // SAFETY: the pocket owns the value.
        unsafe { self.0.as_mut() }
    }

    #[inline(always)]
    pub fn take(self, box_pool: &mut StableBoxPool) -> B {
        /// More cells than requests that a program keeps pending would only hold memory.
        const KEPT: usize = 1 << 16;
        // SAFETY: the pocket is not dropped, so this is its last use.
        let (value, cell) = unsafe { ManuallyDrop::new(self).empty() };
        box_pool.0.extend(cell.filter(|_| box_pool.0.len() < KEPT));
        value
    }

    /// # Safety
    /// The pocket must not be used again.
    #[inline(always)]
    unsafe fn empty(&mut self) -> (B, Option<Box<Cell>>) {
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
        // SAFETY: this is the pocket's last use.
        drop(unsafe { self.empty() });
    }
}
