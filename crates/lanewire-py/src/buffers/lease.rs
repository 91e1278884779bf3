//! A Python object's memory, as a buffer that a request can own.
#![allow(unsafe_code)]

use std::{
    ptr::{self, NonNull},
    slice,
    sync::atomic::{AtomicPtr, Ordering},
};

use lanewire::{Element, NumberType};
use pyo3::{
    exceptions::{PyBufferError, PyMemoryError, PyTypeError},
    prelude::*,
};

use super::{export::Export, owner, protocol::why_not_whole_records, scattered::Scattered, strides::Strides};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// For a call that takes a mutable buffer, but is known only to read it.
    ReadAsMutable,
}

/// Keeps an object's memory in place. It may be dropped on any thread and under any lock: the object is then
/// let go by the next [`sweep`].
pub struct Lease {
    /// The bytes that the library is given: the object's own, or a copy of them. A strided object has none,
    /// as the bytes between its elements are not its own.
    start: NonNull<u8>,
    len: usize,
    access: Access,
    keeper: Option<Box<Keeper>>,
}

struct Keeper {
    export: Option<Export>,
    /// Stands in for memory that an operation cannot use where it lies. Words make it aligned for any number.
    copy: Vec<u64>,
    /// Only of a lease that was made [in place](Lease::in_place).
    object: Option<Py<PyAny>>,
    /// Keeps the owner of a view's memory from moving it. See [`owner`].
    pin: Option<Py<PyAny>>,
    /// Whether the object gets the copy's bytes also if the lease is dropped.
    always_writes_back: bool,
    next_dropped: *mut Keeper,
}

// SAFETY: the memory may be used from any thread, and the object is touched only with the GIL.
unsafe impl Send for Lease {}
// SAFETY: as above.
unsafe impl Sync for Lease {}

/// The leases that were dropped, as a list. It has no lock, which a fork could leave taken.
static DROPPED: AtomicPtr<Keeper> = AtomicPtr::new(ptr::null_mut());

/// Lets go of the objects whose leases were dropped. That may run any Python code.
#[inline]
pub fn sweep(_: Python<'_>) {
    if DROPPED.load(Ordering::Relaxed).is_null() {
        return;
    }
    let mut next = DROPPED.swap(ptr::null_mut(), Ordering::Acquire);
    while !next.is_null() {
        // SAFETY: each entry came from a box, and the swap gave this thread the whole list.
        let keeper = unsafe { Box::from_raw(next) };
        if keeper.always_writes_back {
            keeper.write_back();
        }
        next = keeper.next_dropped;
    }
}

impl Keeper {
    #[inline]
    fn new(export: Option<Export>, copy: Vec<u64>) -> Box<Self> {
        Box::new(Self {
            export,
            copy,
            object: None,
            pin: None,
            always_writes_back: false,
            next_dropped: ptr::null_mut(),
        })
    }

    /// Only for a lease that may write.
    #[inline]
    fn write_back(&self) {
        if let Some(export) = self.export.as_ref().filter(|_| !self.copy.is_empty()) {
            let copy = self.copy.as_ptr().cast::<u8>();
            // SAFETY: the runs are the export's, which is writable, and the copy holds all of them.
            for_each_run(export, |run, before, len| unsafe {
                ptr::copy_nonoverlapping(copy.add(before), run, len)
            });
        }
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        let Some(keeper) = self.keeper.take().map(Box::into_raw) else { return };
        let _ = DROPPED.fetch_update(Ordering::Release, Ordering::Relaxed, |next| {
            // SAFETY: no other thread has the keeper until the update succeeds.
            unsafe { (*keeper).next_dropped = next };
            Some(keeper)
        });
    }
}

impl Lease {
    pub const fn empty() -> Self {
        Self { start: NonNull::<u64>::dangling().cast(), len: 0, access: Access::Read, keeper: None }
    }

    /// Until it is given a copy, it covers nothing of a strided object.
    #[inline]
    fn of(object: &Bound<'_, PyAny>, export: Export, access: Access) -> PyResult<Self> {
        // Blocking calls need the pin too, as handlers and other threads run while they wait.
        let pin = if export.is_tensor() { None } else { owner::pin(object, export.start.addr())? };
        let mut lease = Self::empty();
        if let Some(start) = NonNull::new(export.start).filter(|_| export.len != 0) {
            (lease.start, lease.len) = (start, if export.strides.is_none() { export.len } else { 0 });
        }
        lease.access = access;
        lease.keeper.insert(Keeper::new(Some(export), Vec::new())).pin = pin;
        Ok(lease)
    }

    fn new(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Self> {
        let export = Export::of(object)?;
        if access == Access::Write
            && (export.is_read_only || export.strides.as_ref().is_some_and(Strides::repeats))
        {
            return Err(unwritable(object, &export));
        }
        Self::of(object, export, access)
    }

    /// The object's memory, which a transfer uses in place even if it is strided.
    #[inline]
    pub fn scattered(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Scattered> {
        Self::new(object, access)?.with_layout()
    }

    /// As [`scattered`](Self::scattered), to read what has been exported already.
    pub fn of_source(object: &Bound<'_, PyAny>, export: Export) -> PyResult<Scattered> {
        Self::of(object, export, Access::Read)?.with_layout()
    }

    #[inline]
    fn with_layout(mut self) -> PyResult<Scattered> {
        let layout = self.export().and_then(|export| export.strides.as_ref()).map(Strides::layout);
        if let Some(None) = layout {
            self.use_copy()?;
        }
        Ok(Scattered { lease: self, layout: layout.flatten() })
    }

    pub(super) fn may_write(&self) -> bool {
        self.access == Access::Write
    }

    /// The object's memory, or a copy if it is strided.
    pub fn contiguous(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Self> {
        let mut lease = Self::new(object, access)?;
        if lease.is_strided() {
            lease.use_copy()?;
        }
        Ok(lease)
    }

    /// An active message's payload, which may be left out.
    pub fn payload(object: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        object.map_or(Ok(Self::empty()), |object| Self::contiguous(object, Access::Read))
    }

    /// The object's numbers, or a copy if they are strided or not aligned.
    pub fn numbers(object: &Bound<'_, PyAny>, access: Access) -> PyResult<(Self, NumberType)> {
        let mut lease = Self::contiguous(object, access)?;
        let Some(number) = lease.export().and_then(|export| export.number) else {
            let dtype = object.getattr("dtype").map_or("these elements".into(), |dtype| dtype.to_string());
            return Err(PyTypeError::new_err(format!(
                "only integers, float32 and float64 in this host's byte order can be combined, not {dtype}"
            )));
        };
        if !lease.start.addr().get().is_multiple_of(number.size()) {
            lease.use_copy()?;
        }
        Ok((lease, number))
    }

    /// The object's memory and never a copy, for `what`.
    pub fn in_place(what: &str, object: &Bound<'_, PyAny>, access: Access) -> PyResult<Self> {
        let mut lease = Self::new(object, access)?;
        if let Some(strides) = lease.export().and_then(|export| export.strides.as_ref()) {
            let need = match strides.has_fields() {
                true => format!("whole records, and {}", why_not_whole_records(object)?),
                false => "a buffer that is contiguous, in C order".into(),
            };
            return Err(PyBufferError::new_err(format!("{what} needs {need}")));
        }
        lease.keeper.iter_mut().for_each(|keeper| keeper.object = Some(object.clone().unbind()));
        Ok(lease)
    }

    /// One number, of at most 8 bytes, that belongs to no object.
    pub fn number(bytes: &[u8]) -> Self {
        let mut word = [0; 8];
        word[..bytes.len()].copy_from_slice(bytes);
        let mut copy = vec![u64::from_ne_bytes(word)];
        let start = NonNull::new(copy.as_mut_ptr().cast()).expect("a vector's pointer is never null");
        let keeper = Some(Keeper::new(None, copy));
        Self { start, len: bytes.len(), access: Access::Write, keeper }
    }

    /// For an operation that goes on when its request is dropped, and so may end with nobody to release the lease.
    pub fn always_write_back(&mut self) {
        let may_write = self.access == Access::Write;
        self.keeper.iter_mut().for_each(|keeper| keeper.always_writes_back = may_write);
    }

    #[inline]
    fn export(&self) -> Option<&Export> {
        self.keeper.as_ref()?.export.as_ref()
    }

    pub fn object(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        Some(self.keeper.as_ref()?.object.as_ref()?.clone_ref(py))
    }

    pub fn is_read_only(&self) -> bool {
        self.export().is_none_or(|export| export.is_read_only)
    }

    pub fn is_copy(&self) -> bool {
        self.keeper.as_ref().is_some_and(|keeper| !keeper.copy.is_empty())
    }

    /// Whether the object is, or may be, a view of some fields of a record array.
    pub fn has_fields(&self) -> bool {
        self.export().and_then(|export| export.strides.as_ref()).is_some_and(Strides::has_fields)
    }

    fn is_strided(&self) -> bool {
        self.export().is_some_and(|export| export.strides.is_some())
    }

    /// Gives the library a contiguous copy in place of the object's memory. Fields that a view leaves out are zeros.
    pub fn use_copy(&mut self) -> PyResult<()> {
        let Some(Keeper { export: Some(export), copy, .. }) = self.keeper.as_deref_mut() else {
            return Ok(());
        };
        let (len, words) = (export.len, export.len.div_ceil(8));
        if !copy.is_empty() || len == 0 {
            return Ok(());
        }
        if copy.try_reserve_exact(words).is_err() {
            return Err(PyMemoryError::new_err(format!("cannot allocate {len} bytes for a contiguous copy")));
        }
        copy.resize(words, 0);
        let start = copy.as_mut_ptr().cast::<u8>();
        // SAFETY: the runs are the export's, and the copy has room for all of them.
        for_each_run(export, |run, before, len| unsafe {
            ptr::copy_nonoverlapping(run, start.add(before), len)
        });
        (self.start, self.len) = (NonNull::new(start).expect("a vector's pointer is never null"), len);
        Ok(())
    }

    /// A copy to send, for which the object is let go at once.
    pub fn into_copy(mut self, _: Python<'_>) -> PyResult<Self> {
        self.use_copy()?;
        if let Some(keeper) = &mut self.keeper {
            (keeper.export, keeper.pin) = (None, None);
        }
        Ok(self)
    }

    /// Lets go of the object now. If a copy was written in its place, the object gets those bytes first.
    #[inline]
    pub fn release(mut self, _: Python<'_>) {
        if let Some(keeper) = self.keeper.take().filter(|_| self.may_write()) {
            keeper.write_back();
        }
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn item_size(&self) -> usize {
        self.export().map_or(1, |export| export.item_size.max(1))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.start() < other.start().wrapping_add(other.len)
            && other.start() < self.start().wrapping_add(self.len)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.as_ref()
    }
}

/// Calls `visit(run, bytes before it, length)` for each of the object's runs, in order.
fn for_each_run(export: &Export, mut visit: impl FnMut(*mut u8, usize, usize)) {
    let Some(strides) = &export.strides else { return visit(export.start, 0, export.len) };
    strides.for_each_run(|offset, before, len| visit(export.start.wrapping_offset(offset), before, len));
}

#[cold]
fn unwritable(object: &Bound<'_, PyAny>, export: &Export) -> PyErr {
    let name = object.get_type().name().map_or("buffer".into(), |name| name.to_string());
    let why =
        if export.is_read_only { "is read-only" } else { "was broadcast, so its elements share memory" };
    PyBufferError::new_err(format!("this {name} {why}, and the operation must write to it"))
}

// These slices hold only the object's own elements. As with any Python extension, it is the user's part not to touch
// those meanwhile.
impl<T: Element> AsRef<[T]> for Lease {
    #[inline]
    fn as_ref(&self) -> &[T] {
        assert!(self.start.cast::<T>().is_aligned());
        // SAFETY: the keeper holds the bytes in place, and any bytes are elements.
        unsafe { slice::from_raw_parts(self.start.as_ptr().cast(), self.len / size_of::<T>()) }
    }
}

impl<T: Element> AsMut<[T]> for Lease {
    #[inline]
    fn as_mut(&mut self) -> &mut [T] {
        assert!(self.start.cast::<T>().is_aligned() && self.access != Access::Read);
        // SAFETY: as above, and either the object lets them be written or nothing will write them.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr().cast(), self.len / size_of::<T>()) }
    }
}
