//! The engine's handle on a buffer that somebody else keeps alive.
#![allow(unsafe_code)]

use std::{
    io,
    mem::{self, MaybeUninit},
    ptr,
    sync::Arc,
};

use super::{
    Layout, OnDevice, View, copy, copy_to_memory, layout::Shape, prefetch, prefetch_to_write, racy_copy,
};
use crate::{
    error::{Error, Result},
    os::cuda::Device,
};

/// Runs this long are worth a system call's attention, or a look-up in another layout, one by one.
const LONG_RUN: usize = 2048;
/// So much of the next run is fetched while one is copied.
const FETCHED_AHEAD: usize = 1024;
/// A transfer this long fits no cache, so its runs are written past them.
pub(super) const BEYOND_CACHES: usize = 16 << 20;

/// What kind of memory a span lies in, which decides how it may be copied and lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum MemoryKind {
    /// Host memory that nothing else uses meanwhile. It is copied plainly.
    Private,
    /// Host memory in a region, which peers and other threads may use at any time. It is copied only in ways that allow
    /// a race, and may be registered with an RDMA device already. The number names a region whose registration
    /// must not be found by its address, and is 0 for any other.
    Region(u32),
    /// A GPU's memory, which only its driver copies.
    Device(OnDevice),
}

/// The bytes of one transfer, in order. Making a span is the unsafe step; every access is then kept within it. The
/// [module](super) states who keeps those bytes alive, and for how long.
#[derive(Clone)]
pub struct Span {
    base: *mut u8,
    len: usize,
    shape: Option<Arc<Shape>>,
    kind: MemoryKind,
}

const _: () = assert!(size_of::<Span>() <= 32);

// SAFETY: whoever makes a span vouches for its memory on any thread.
unsafe impl Send for Span {}

impl Default for Span {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl Span {
    pub const EMPTY: Self =
        Self { base: ptr::dangling_mut(), len: 0, shape: None, kind: MemoryKind::Private };

    /// # Safety
    /// While the span or a clone is in use, on whichever thread, the bytes must stay allocated. If it is used
    /// as a source they must be initialised; if as a target, writable. Unless it is marked
    /// [`in_region`](Self::in_region), nothing may change a source or use a target.
    #[inline(always)]
    pub unsafe fn new(base: *const u8, len: usize) -> Self {
        Self { base: base.cast_mut(), len, shape: None, kind: MemoryKind::Private }
    }

    /// # Safety
    /// As for [`Span::new`], for each byte of the layout, counted from `base`.
    #[inline]
    pub unsafe fn laid_out(base: *const u8, layout: &Layout) -> Self {
        let base = base.cast_mut().wrapping_add(layout.offset);
        Self { base, len: layout.len(), shape: layout.shape.clone(), kind: MemoryKind::Private }
    }

    /// # Safety
    /// As for [`Span::new`], for each piece.
    #[inline]
    pub unsafe fn of_pieces(mut pieces: impl ExactSizeIterator<Item = (*const u8, usize)>) -> Result<Self> {
        if let Some((start, len)) = (pieces.len() == 1).then(|| pieces.next()).flatten() {
            // SAFETY: the caller promises the same.
            return Ok(unsafe { Self::new(start, len) });
        }
        let layout = Layout::blocks(pieces.map(|(start, len)| (start.expose_provenance(), len)))?;
        // The offsets are the pieces' addresses. A pointer derived from null could reach none of them.
        let base = ptr::with_exposed_provenance_mut(layout.offset);
        Ok(Self { base, len: layout.len(), shape: layout.shape, kind: MemoryKind::Private })
    }

    /// Marks it as lying in a region.
    #[inline(always)]
    pub fn in_region(self) -> Self {
        Self { kind: MemoryKind::Region(0), ..self }
    }

    /// # Safety
    /// It must lie in memory of that kind.
    #[inline(always)]
    pub unsafe fn of_kind(self, kind: MemoryKind) -> Self {
        Self { kind, ..self }
    }

    /// The bytes that a layout picks from a contiguous span.
    #[inline]
    pub fn select(self, layout: &Layout) -> Result<Self> {
        if self.shape.is_some() {
            return Err(Error::invalid("a layout applies to a contiguous buffer only"));
        }
        layout.check_fit(self.len)?;
        // SAFETY: the layout lies within this span.
        Ok(Self { kind: self.kind, ..unsafe { Self::laid_out(self.base, layout) } })
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    #[inline(always)]
    pub fn is_on_device(&self) -> bool {
        self.on_device().is_some()
    }

    /// An empty span counts as host memory, as nothing is ever copied for it.
    #[inline(always)]
    pub fn on_device(&self) -> Option<OnDevice> {
        if let MemoryKind::Device(place) = self.kind { (self.len != 0).then_some(place) } else { None }
    }

    pub fn device(&self) -> io::Result<&'static Device> {
        self.on_device().expect("the span lies on a device").device()
    }

    #[inline(always)]
    pub fn is_contiguous(&self) -> bool {
        self.shape.is_none()
    }

    /// Its start, if it is contiguous host memory.
    pub fn as_run(&self) -> Option<*mut u8> {
        (self.is_contiguous() && !self.is_on_device()).then_some(self.base)
    }

    /// Its address, if it is contiguous device memory.
    pub fn device_run(&self) -> Option<usize> {
        (self.is_contiguous() && self.is_on_device()).then_some(self.base.addr())
    }

    pub fn prefix(self, len: usize) -> Self {
        Self { len: len.min(self.len), ..self }
    }

    /// About how many contiguous pieces it has.
    pub fn runs(&self) -> usize {
        self.shape.as_ref().map_or(1, |shape| self.len / shape.typical_run(self.len).max(1))
    }

    pub fn has_long_runs(&self) -> bool {
        self.shape.as_ref().is_none_or(|shape| shape.typical_run(self.len) >= LONG_RUN)
    }

    /// Whether each run starts at, and lasts, a multiple of `size`.
    pub fn is_aligned(&self, size: usize) -> bool {
        (self.base.addr() | self.len).is_multiple_of(size)
            && self.shape.as_ref().is_none_or(|shape| shape.is_aligned(size))
    }

    /// Calls `visit(start, len)` for each run of the bytes `from..from + len` that lies within the span.
    #[inline(always)]
    pub fn for_each_run(&self, from: usize, len: usize, mut visit: impl FnMut(*mut u8, usize)) {
        let len = len.min(self.len.saturating_sub(from));
        // A list of pieces has no common allocation, so addresses are formed anew.
        let base = self.base.expose_provenance();
        let at = |offset| ptr::with_exposed_provenance_mut(base + offset);
        match &self.shape {
            _ if len == 0 => {}
            None => visit(at(from), len),
            Some(shape) => shape.for_each_run(
                from,
                len,
                #[inline(always)]
                |offset, len| visit(at(offset), len),
            ),
        }
    }

    #[inline(always)]
    fn is_private_run(&self, from: usize, len: usize) -> bool {
        self.shape.is_none()
            && matches!(self.kind, MemoryKind::Private)
            && from <= self.len
            && len <= self.len - from
    }

    /// Where the bytes from `from` on lie, if they are one run that nobody else uses.
    #[inline(always)]
    pub fn private_run(&self, from: usize, len: usize) -> Option<*const u8> {
        self.is_private_run(from, len).then(|| self.base.wrapping_add(from).cast_const())
    }

    /// Writes `bytes` from position `at` on. What does not fit is left out.
    #[inline(always)]
    pub fn write(&self, at: usize, bytes: View<'_>) {
        // SAFETY: the view is readable, and the span's maker vouched that nothing else uses a private target.
        unsafe {
            if self.is_private_run(at, bytes.len()) {
                bytes.copy_to(self.base.add(at))
            } else {
                self.scatter(at, bytes.start(), bytes.len());
                bytes.take_lines();
            }
        }
    }

    /// As [`write`](Self::write), for a chunk of a transfer of `whole` bytes.
    #[inline]
    pub fn write_chunk(&self, at: usize, bytes: View<'_>, whole: usize) {
        if whole < BEYOND_CACHES || !self.is_private_run(at, bytes.len()) {
            return self.write(at, bytes);
        }
        // SAFETY: as for `write`.
        unsafe { copy_to_memory(bytes.start(), self.base.add(at), bytes.len()) };
        bytes.take_lines();
    }

    /// # Safety
    /// `from` must be readable for `len` bytes.
    unsafe fn scatter(&self, at: usize, mut from: *const u8, len: usize) {
        assert!(!self.is_on_device());
        self.for_each_run(
            at,
            len,
            #[inline(always)]
            |start, len| {
                // SAFETY: the runs lie within the span, and add up to at most the length for which the caller vouches.
                unsafe {
                    racy_copy(from, start, len);
                    from = from.add(len);
                }
            },
        );
    }

    /// Copies the bytes `from..from + len`, which must lie within the span, to `to`.
    ///
    /// # Safety
    /// `to` must be writable for `len` bytes, and not overlap the span.
    #[inline(always)]
    pub unsafe fn read(&self, from: usize, len: usize, to: *mut u8) {
        assert!(from <= self.len && len <= self.len - from);
        // SAFETY: the bytes lie within the span, and the caller vouches for `to`.
        unsafe {
            if self.shape.is_none() && matches!(self.kind, MemoryKind::Private) {
                copy(self.base.add(from), to, len);
            } else {
                self.gather(from, len, to);
            }
        }
    }

    /// # Safety
    /// `to` must be writable for `len` bytes.
    unsafe fn gather(&self, from: usize, len: usize, mut to: *mut u8) {
        assert!(!self.is_on_device());
        self.for_each_run(
            from,
            len,
            #[inline(always)]
            |start, len| {
                // SAFETY: as for `scatter`.
                unsafe {
                    racy_copy(start, to, len);
                    to = to.add(len);
                }
            },
        );
    }

    /// Copies the bytes `from..from + len`, which must have been written, to `target` from position `at` on.
    /// What lies outside either span is left out.
    pub fn copy_into(&self, from: usize, len: usize, target: &Self, mut at: usize) {
        assert!(!self.is_on_device() && !target.is_on_device());
        let len = len.min(self.len.saturating_sub(from)).min(target.len.saturating_sub(at));
        if target.shape.is_none() {
            // SAFETY: the length was cut to what the target holds.
            unsafe { self.gather(from, len, target.base.wrapping_add(at)) };
        } else if from == at
            && matches!(self.shape.as_deref(), Some(Shape::Strided { .. }))
            && self.shape == target.shape
        {
            let shift = target.base.expose_provenance().wrapping_sub(self.base.addr());
            self.for_each_run(
                from,
                len,
                #[inline(always)]
                |start, len| {
                    // SAFETY: the target has the same run, at the same distance from its base.
                    unsafe {
                        racy_copy(
                            start,
                            ptr::with_exposed_provenance_mut(start.addr().wrapping_add(shift)),
                            len,
                        )
                    }
                },
            );
        } else if self.has_long_runs() {
            // Each copy waits until the next has been asked for, as the processor cannot guess where that lies.
            let mut waiting = (ptr::null::<u8>(), ptr::null_mut::<u8>(), 0);
            let bypasses = self.len.max(target.len) >= BEYOND_CACHES && target.has_long_runs();
            let copy = |(from, to, len)| {
                if len != 0 {
                    // SAFETY: each pair of runs lies within the two spans.
                    unsafe { if bypasses { copy_to_memory(from, to, len) } else { racy_copy(from, to, len) } }
                }
            };
            self.for_each_run(from, len, |mut start, len| {
                target.for_each_run(at, len, |to, len| {
                    for line in (0..len.min(FETCHED_AHEAD)).step_by(64) {
                        prefetch(start.wrapping_add(line));
                        if !bypasses {
                            prefetch_to_write(to.wrapping_add(line));
                        }
                    }
                    copy(mem::replace(&mut waiting, (start, to, len)));
                    start = start.wrapping_add(len);
                });
                at += len;
            });
            copy(waiting);
        } else {
            // Finding its place in the target would cost more than each run's copy.
            let mut packed = [MaybeUninit::<u8>::uninit(); 2 * LONG_RUN];
            for done in (0..len).step_by(packed.len()) {
                let (count, packed) = (packed.len().min(len - done), packed.as_mut_ptr().cast());
                // SAFETY: the array holds `count` bytes, which the first call writes.
                unsafe {
                    self.gather(from + done, count, packed);
                    target.scatter(at + done, packed, count);
                }
            }
        }
    }
}

/// Copies the bytes of one layout to those of another in the same buffer.
pub fn copy_within(bytes: &mut [u8], from: &Layout, to: &Layout) -> Result<()> {
    // SAFETY: the span is not kept, and the copies of a region may overlap.
    let all = unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) }.in_region();
    all.clone().select(from)?.copy_into(0, from.len(), &all.select(to)?, 0);
    Ok(())
}

#[cfg(all(test, not(loom)))]
mod tests;
