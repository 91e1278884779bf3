//! A Python object's memory, as a buffer that a request can own.
#![allow(unsafe_code)]

use std::{
    ptr::{self, NonNull},
    slice,
    sync::atomic::{AtomicPtr, Ordering},
};

use lanewire::{DeviceBuffer, Element, NumberType};
use pyo3::{
    exceptions::{PyBufferError, PyMemoryError, PyTypeError},
    prelude::*,
    types::PyBool,
};

use super::{
    device::not_on_device,
    export::{Export, ExportHandle},
    protocol::why_not_whole_records,
    strided::{StridedBuffer, Transferred},
    strides::Strides,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BufferAccess {
    Read,
    Write,
}

/// Keeps an object's memory in place. It may be dropped on any thread and under any lock, as the object is released
/// later, by [`release_dropped`].
pub struct HeldBuffer {
    /// The bytes that the library is given: the object's own, or a copy. `len` is 0 for a strided object without a
    /// copy, as the bytes between its elements are not its own, and for one on a device.
    start: NonNull<u8>,
    len: usize,
    access: BufferAccess,
    resources: Option<Box<Resources>>,
}

#[derive(Default)]
struct Resources {
    export: Option<Export>,
    /// Set only by [`HeldBuffer::keeping`].
    _kept: Option<ExportHandle>,
    /// A bounce buffer, for memory that an operation cannot use in place. `u64` aligns it for any number.
    copy: Vec<u64>,
    /// Set only by [`HeldBuffer::in_place`].
    object: Option<Py<PyAny>>,
    /// Keeps the owner of a view's memory from moving it. See [`super::owner`].
    move_guard: Option<Py<PyAny>>,
    /// Whether the copy is written back to the object even if the buffer is dropped without [`HeldBuffer::release`].
    always_writes_back: bool,
    next_dropped: *mut Resources,
}

// SAFETY: the memory may be used from any thread, and the object is touched only with the GIL.
unsafe impl Send for HeldBuffer {}
// SAFETY: as above.
unsafe impl Sync for HeldBuffer {}

/// The resources of dropped buffers, as a linked list. It is lock-free, as a fork could leave a lock locked.
static DROPPED: AtomicPtr<Resources> = AtomicPtr::new(ptr::null_mut());

/// Releases the objects of the buffers that were dropped. That may run any Python code.
#[inline]
pub fn release_dropped(_: Python<'_>) {
    if DROPPED.load(Ordering::Relaxed).is_null() {
        return;
    }
    let mut next = DROPPED.swap(ptr::null_mut(), Ordering::Acquire);
    while !next.is_null() {
        // SAFETY: each entry came from a box, and the swap gave this thread the whole list.
        let resources = unsafe { Box::from_raw(next) };
        if resources.always_writes_back {
            resources.write_back();
        }
        next = resources.next_dropped;
    }
}

impl Resources {
    /// Writes the copy back to the object, which must be writable.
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

impl Drop for HeldBuffer {
    #[inline]
    fn drop(&mut self) {
        let Some(resources) = self.resources.take().map(Box::into_raw) else { return };
        let _ = DROPPED.fetch_update(Ordering::Release, Ordering::Relaxed, |next| {
            // SAFETY: no other thread can reach the entry until the update succeeds.
            unsafe { (*resources).next_dropped = next };
            Some(resources)
        });
    }
}

impl HeldBuffer {
    pub const fn empty() -> Self {
        Self { start: NonNull::<u64>::dangling().cast(), len: 0, access: BufferAccess::Read, resources: None }
    }

    pub fn empty_output() -> Self {
        let mut empty = Self::empty();
        empty.access = BufferAccess::Write;
        empty
    }

    /// No bytes, but it lets a handle be dropped on any thread.
    pub(super) fn keeping(handle: ExportHandle) -> Self {
        let mut held = Self::empty();
        held.resources = Some(Box::new(Resources { _kept: Some(handle), ..Resources::default() }));
        held
    }

    /// For a strided object, the result has the length 0 until it is given a copy.
    #[inline]
    fn of(object: &Bound<'_, PyAny>, export: Export, access: BufferAccess) -> PyResult<Self> {
        // Blocking calls need the guard too, as handlers and other threads run while they wait.
        let move_guard = export.move_guard(object)?;
        let may_move = move_guard.as_ref().is_some_and(|guard| guard.is(PyBool::new(object.py(), false)));
        let mut held = Self::empty();
        if let Some(start) =
            NonNull::new(export.start).filter(|_| export.len != 0 && export.device().is_none())
        {
            (held.start, held.len) = (start, if export.strides.is_none() { export.len } else { 0 });
        }
        held.access = access;
        held.resources =
            Some(Box::new(Resources { export: Some(export), move_guard, ..Resources::default() }));
        match access {
            _ if !may_move => {}
            BufferAccess::Read => held.use_copy()?,
            BufferAccess::Write => return Err(resizable()),
        }
        Ok(held)
    }

    /// The object may lie on a device.
    fn anywhere(object: &Bound<'_, PyAny>, access: BufferAccess) -> PyResult<Self> {
        let export = Export::of(object)?;
        if access == BufferAccess::Write
            && (export.is_read_only || export.strides.as_ref().is_some_and(Strides::repeats))
        {
            return Err(unwritable(object, &export));
        }
        Self::of(object, export, access)
    }

    #[inline]
    fn new(object: &Bound<'_, PyAny>, access: BufferAccess) -> PyResult<Self> {
        Self::anywhere(object, access)?.on_host()
    }

    #[inline]
    pub fn on_host(self) -> PyResult<Self> {
        if self.device().is_some() { Err(not_on_device()) } else { Ok(self) }
    }

    #[inline]
    pub fn device(&self) -> Option<&DeviceBuffer> {
        self.export()?.device()
    }

    /// The object's host memory, which a transfer uses in place even if it is strided.
    pub fn strided(object: &Bound<'_, PyAny>, access: BufferAccess) -> PyResult<StridedBuffer> {
        Self::new(object, access)?.with_layout()
    }

    /// As [`strided`](Self::strided), for either kind of memory.
    #[inline]
    pub fn to_transfer(object: &Bound<'_, PyAny>, access: BufferAccess) -> PyResult<Transferred> {
        Self::anywhere(object, access)?.transferred()
    }

    /// As [`to_transfer`](Self::to_transfer), for reading an object that has been exported already.
    pub fn of_source(object: &Bound<'_, PyAny>, export: Export) -> PyResult<Transferred> {
        Self::of(object, export, BufferAccess::Read)?.transferred()
    }

    #[inline]
    fn transferred(self) -> PyResult<Transferred> {
        match self.device() {
            Some(buffer) => Ok(Transferred::Device(buffer.clone())),
            None => self.with_layout().map(Transferred::Host),
        }
    }

    #[inline]
    fn with_layout(mut self) -> PyResult<StridedBuffer> {
        let layout = self.strides().filter(|_| !self.is_copy()).map(Strides::layout);
        if let Some(None) = layout {
            self.use_copy()?;
        }
        Ok(StridedBuffer { held: self, layout: layout.flatten() })
    }

    pub(super) fn may_write(&self) -> bool {
        self.access == BufferAccess::Write
    }

    /// The object's host memory, or a copy if it is strided.
    pub fn contiguous(object: &Bound<'_, PyAny>, access: BufferAccess) -> PyResult<Self> {
        Self::contiguous_or_on_device(object, access)?.on_host()
    }

    pub fn contiguous_or_on_device(object: &Bound<'_, PyAny>, access: BufferAccess) -> PyResult<Self> {
        let mut held = Self::anywhere(object, access)?;
        if held.strides().is_some() && held.device().is_none() {
            held.use_copy()?;
        }
        Ok(held)
    }

    /// An active message's payload, which may be left out. A list of buffers is joined, by a copy.
    pub fn payload_or_on_device(object: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let Some(object) = object else { return Ok(Self::empty()) };
        if !crate::arguments::is_list(object) {
            return Self::contiguous_or_on_device(object, BufferAccess::Read);
        }
        let views = object.try_iter()?.map(|part| super::memory_of(&part?)).collect::<PyResult<Vec<_>>>()?;
        let joined = pyo3::types::PyBytes::new(object.py(), b"").call_method1("join", (views,))?;
        Self::contiguous(&joined, BufferAccess::Read)
    }

    pub fn payload(object: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        Self::payload_or_on_device(object)?.on_host()
    }

    /// The object's numbers, or a copy if they are strided or not aligned.
    pub fn numbers(object: &Bound<'_, PyAny>, access: BufferAccess) -> PyResult<(Self, NumberType)> {
        let mut held = Self::contiguous(object, access)?;
        let Some(number) = held.number() else {
            let dtype = object.getattr("dtype").map_or("these elements".into(), |dtype| dtype.to_string());
            return Err(PyTypeError::new_err(format!(
                "only integers, float32 and float64 in this host's byte order can be combined, not {dtype}"
            )));
        };
        held.align(number.size()).map(|()| (held, number))
    }

    pub fn number(&self) -> Option<NumberType> {
        self.export()?.number
    }

    /// Uses a copy if the memory is not aligned to this many bytes, of which there may be 8 at most.
    pub fn align(&mut self, alignment: usize) -> PyResult<()> {
        if self.start.addr().get().is_multiple_of(alignment) { Ok(()) } else { self.use_copy() }
    }

    /// The object's own memory, never a copy. `what` names the user of the buffer in errors.
    pub fn in_place(what: &str, object: &Bound<'_, PyAny>, access: BufferAccess) -> PyResult<Self> {
        Self::in_place_or_on_device(what, object, access)?.on_host()
    }

    pub fn in_place_or_on_device(
        what: &str,
        object: &Bound<'_, PyAny>,
        access: BufferAccess,
    ) -> PyResult<Self> {
        let mut held = Self::anywhere(object, access)?;
        if let Some(strides) = held.strides() {
            let need = match strides.has_fields() {
                true => format!("whole records, and {}", why_not_whole_records(object)?),
                false => "a buffer that is contiguous, in C order".into(),
            };
            return Err(PyBufferError::new_err(format!("{what} needs {need}")));
        }
        if held.is_copy() {
            return Err(resizable());
        }
        held.resources.iter_mut().for_each(|resources| resources.object = Some(object.clone().unbind()));
        Ok(held)
    }

    /// For an operation that continues when its request is dropped, so that nobody may call
    /// [`release`](Self::release).
    pub fn always_write_back(&mut self) {
        let may_write = self.access == BufferAccess::Write;
        self.resources.iter_mut().for_each(|resources| resources.always_writes_back = may_write);
    }

    #[inline]
    fn export(&self) -> Option<&Export> {
        self.resources.as_ref()?.export.as_ref()
    }

    pub fn object(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        Some(self.resources.as_ref()?.object.as_ref()?.clone_ref(py))
    }

    pub fn is_read_only(&self) -> bool {
        self.export().is_none_or(|export| export.is_read_only)
    }

    pub fn is_copy(&self) -> bool {
        self.resources.as_ref().is_some_and(|resources| !resources.copy.is_empty())
    }

    /// Whether the object is, or may be, a view of some fields of a record array.
    pub fn has_fields(&self) -> bool {
        self.strides().is_some_and(Strides::has_fields)
    }

    #[inline]
    fn strides(&self) -> Option<&Strides> {
        self.export()?.strides.as_ref()
    }

    /// Gives the library a contiguous copy in place of the object's memory. Fields that a view leaves out are zeros.
    pub fn use_copy(&mut self) -> PyResult<()> {
        let Some(Resources { export: Some(export), copy, .. }) = self.resources.as_deref_mut() else {
            return Ok(());
        };
        let (len, words) = (export.len, export.len.div_ceil(8));
        if !copy.is_empty() || len == 0 {
            return Ok(());
        } else if export.device().is_some() {
            return Err(not_on_device());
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

    /// Copies the bytes, and releases the object at once.
    pub fn into_copy(mut self, _: Python<'_>) -> PyResult<Self> {
        self.use_copy()?;
        if let Some(resources) = &mut self.resources {
            (resources.export, resources.move_guard) = (None, None);
        }
        Ok(self)
    }

    /// Releases the object now. If the operation wrote to a copy, that is written back first.
    #[inline]
    pub fn release(mut self, _: Python<'_>) {
        if let Some(resources) = self.resources.take().filter(|_| self.may_write()) {
            resources.write_back();
        }
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// As [`len`](Self::len), also for an object on a device.
    pub fn nbytes(&self) -> usize {
        self.device().map_or(self.len, DeviceBuffer::len)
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

/// Calls `visit(start, position, len)` for each contiguous run of the object, in order. `position` is the run's
/// offset in a contiguous copy.
fn for_each_run(export: &Export, mut visit: impl FnMut(*mut u8, usize, usize)) {
    let Some(strides) = &export.strides else { return visit(export.start, 0, export.len) };
    strides.for_each_run(|offset, before, len| visit(export.start.wrapping_offset(offset), before, len));
}

#[cold]
fn resizable() -> PyErr {
    PyBufferError::new_err(
        "Arrow may free a ResizableBuffer's memory at any time, so it can only be sent; pass a buffer from \
         pyarrow.allocate_buffer(size) without resizable=True",
    )
}

#[cold]
fn unwritable(object: &Bound<'_, PyAny>, export: &Export) -> PyErr {
    let name = object.get_type().name().map_or("buffer".into(), |name| name.to_string());
    let why =
        if export.is_read_only { "is read-only" } else { "was broadcast, so its elements share memory" };
    PyBufferError::new_err(format!("this {name} {why}, and the operation must write to it"))
}

// These slices cover only the object's own elements. As with any Python extension, the user must not touch those
// during the operation.
impl<T: Element> AsRef<[T]> for HeldBuffer {
    #[inline]
    fn as_ref(&self) -> &[T] {
        assert!(self.start.cast::<T>().is_aligned());
        // SAFETY: the resources keep the bytes in place, and any bit pattern is a valid element.
        unsafe { slice::from_raw_parts(self.start.as_ptr().cast(), self.len / size_of::<T>()) }
    }
}

impl<T: Element> AsMut<[T]> for HeldBuffer {
    #[inline]
    fn as_mut(&mut self) -> &mut [T] {
        assert!(self.start.cast::<T>().is_aligned() && self.may_write());
        // SAFETY: as above, and the object lets them be written.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr().cast(), self.len / size_of::<T>()) }
    }
}
