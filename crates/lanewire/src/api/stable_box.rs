//! A fixed address for a request's buffer, usually without an allocation.
#![allow(unsafe_code)]

use std::{
    mem::{ManuallyDrop, MaybeUninit},
    ptr::NonNull,
};

/// Storage that fits the usual buffer types: a `Vec`, an `Arc`, a `Bytes`, a short array.
#[repr(C, align(16))]
union Slot {
    value: MaybeUninit<[u8; 64]>,
    /// In a free slot, the rest of the pool.
    next: Option<NonNull<Slot>>,
}

/// A worker's free slots, which are reused to avoid allocations. It never has more than the worker once had pending
/// requests.
#[derive(Default)]
pub struct StableBoxPool(Option<NonNull<Slot>>);

// SAFETY: the pool owns its slots, which hold no values.
unsafe impl Send for StableBoxPool {}
// SAFETY: a shared reference to the pool gives no access to them.
unsafe impl Sync for StableBoxPool {}

impl StableBoxPool {
    #[inline(always)]
    fn pop(&mut self) -> Option<NonNull<Slot>> {
        // SAFETY: the pool owns the slot, and `push` has set this field.
        self.0.inspect(|slot| self.0 = unsafe { slot.as_ref().next })
    }

    /// # Safety
    /// The slot must come from [`allocate`], and nothing else may refer to it.
    #[inline(always)]
    unsafe fn push(&mut self, mut slot: NonNull<Slot>) {
        // SAFETY: the caller gives the slot up.
        unsafe { slot.as_mut().next = self.0.replace(slot) };
    }
}

impl Drop for StableBoxPool {
    fn drop(&mut self) {
        while let Some(slot) = self.pop() {
            // SAFETY: the slot was made from a box, and has left the pool.
            drop(unsafe { Box::from_raw(slot.as_ptr()) });
        }
    }
}

#[cold]
fn allocate() -> NonNull<Slot> {
    NonNull::from(Box::leak(Box::new(Slot { value: MaybeUninit::uninit() })))
}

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
        let place = pool.pop().unwrap_or_else(allocate).cast::<B>();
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
        // SAFETY: the box is not dropped, so this is its last use.
        unsafe { ManuallyDrop::new(self).empty(pool) }
    }

    /// # Safety
    /// The box must not be used again.
    #[inline(always)]
    unsafe fn empty(&mut self, pool: &mut StableBoxPool) -> B {
        // SAFETY: `new` made the pointer in the way that is chosen here, and put a value there.
        unsafe {
            if !Self::FITS {
                return *Box::from_raw(self.0.as_ptr());
            }
            let value = self.0.read();
            pool.push(self.0.cast());
            value
        }
    }
}

impl<B> Drop for StableBox<B> {
    fn drop(&mut self) {
        // SAFETY: this is the box's last use.
        drop(unsafe { self.empty(&mut StableBoxPool::default()) });
    }
}
