//! A fixed address for a request's buffer, usually without an allocation.
#![allow(unsafe_code)]

use std::{
    mem::{ManuallyDrop, MaybeUninit},
    ptr::NonNull,
};

/// Storage that fits a request's state and the usual buffer types: a `Vec`, an `Arc`, a `Bytes`, a short array.
#[repr(C, align(16))]
union Slot {
    value: MaybeUninit<[u8; 128]>,
    /// In a free slot, the rest of the pool.
    next: Option<NonNull<Slot>>,
}

/// A worker's free slots, which are reused to avoid allocations. It never has more than the worker once had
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
/// value stay valid. So they do while the `H` beside the value is used.
pub struct StableBox<B, H = ()>(NonNull<Contents<B, H>>);

#[repr(C)]
struct Contents<B, H> {
    head: H,
    value: B,
}

// SAFETY: the box owns its contents.
unsafe impl<B: Send, H: Send> Send for StableBox<B, H> {}
// SAFETY: a shared reference to the box gives access only to its head.
unsafe impl<B, H: Sync> Sync for StableBox<B, H> {}

impl<B> StableBox<B> {
    pub fn new(value: B) -> Self {
        Self::with_head((), value, &mut StableBoxPool::default())
    }
}

impl<B, H> StableBox<B, H> {
    const FITS: bool = size_of::<Contents<B, H>>() <= size_of::<Slot>()
        && align_of::<Contents<B, H>>() <= align_of::<Slot>();

    #[inline(always)]
    pub fn with_head(head: H, value: B, pool: &mut StableBoxPool) -> Self {
        if !Self::FITS {
            return Self(NonNull::from(Box::leak(Box::new(Contents { head, value }))));
        }
        let place = pool.pop().unwrap_or_else(allocate).cast::<Contents<B, H>>();
        // SAFETY: the slot is large and aligned enough, and nothing else refers to it.
        unsafe {
            (&raw mut (*place.as_ptr()).head).write(head);
            (&raw mut (*place.as_ptr()).value).write(value);
        }
        Self(place)
    }

    #[inline(always)]
    pub fn head(&self) -> &H {
        // SAFETY: the box owns the head, and the reference covers nothing else.
        unsafe { &(*self.0.as_ptr()).head }
    }

    #[inline(always)]
    pub fn head_mut(&mut self) -> &mut H {
        // SAFETY: as above.
        unsafe { &mut (*self.0.as_ptr()).head }
    }

    /// The engine must hold no pointer into the value.
    #[inline(always)]
    pub fn get(&mut self) -> &mut B {
        // SAFETY: the box owns the value.
        unsafe { &mut (*self.0.as_ptr()).value }
    }

    #[inline(always)]
    pub fn take(self, pool: &mut StableBoxPool) -> (H, B) {
        // SAFETY: the box is not dropped, so this is its last use.
        unsafe { ManuallyDrop::new(self).empty(pool) }
    }

    /// As [`take`](Self::take), and frees the box's memory.
    pub fn into_inner(self) -> B {
        self.take(&mut StableBoxPool::default()).1
    }

    /// # Safety
    /// The box must not be used again.
    #[inline(always)]
    unsafe fn empty(&mut self, pool: &mut StableBoxPool) -> (H, B) {
        // SAFETY: `with_head` made the pointer in the way that is chosen here, and put the contents there.
        unsafe {
            if !Self::FITS {
                let Contents { head, value } = *Box::from_raw(self.0.as_ptr());
                return (head, value);
            }
            let Contents { head, value } = self.0.read();
            pool.push(self.0.cast());
            (head, value)
        }
    }
}

impl<B, H> Drop for StableBox<B, H> {
    fn drop(&mut self) {
        // SAFETY: this is the box's last use.
        drop(unsafe { self.empty(&mut StableBoxPool::default()) });
    }
}
