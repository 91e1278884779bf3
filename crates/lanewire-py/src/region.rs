//! Memory that peers can reach, and how a peer names it.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use lanewire::{ErrorKind, ForkGeneration, Layout, Rights};
use pyo3::{
    exceptions::{PyBufferError, PyValueError},
    prelude::*,
    types::PyTuple,
};

use crate::{
    arguments::{self, Keywords, bind},
    buffers::{BufferAccess, HeldBuffer, Memory, keep_mapped, release_dropped},
    endpoint::Peer,
    error::{CallError, Result, ensure},
    lock,
    methods::methods,
    process::check_not_inherited,
    values::Key,
    worker::Worker,
};

/// Memory that is opened to peers through keys. Any worker of its context serves them.
///
/// Closing or dropping it revokes its keys. It is a context manager.
#[pyclass(module = "lanewire", frozen)]
pub struct Region {
    /// `None` once the region is closed. Locked only with the GIL, so never at a fork.
    open: Mutex<Option<OpenRegion>>,
    /// Its length in bytes.
    #[pyo3(get)]
    nbytes: usize,
    is_writable: bool,
    generation: ForkGeneration,
}

/// The buffer is declared last, so that it is dropped after the region.
struct OpenRegion {
    region: lanewire::Region,
    held: Option<Arc<HeldBuffer>>,
    device: Option<Arc<lanewire::DeviceBuffer>>,
}

impl Region {
    fn new(open: OpenRegion, is_writable: bool) -> Self {
        let (nbytes, generation) = (open.region.len(), ForkGeneration::current());
        Self { open: Mutex::new(Some(open)), nbytes, is_writable, generation }
    }

    pub fn allocated(region: lanewire::Region) -> Self {
        Self::new(OpenRegion { region, held: None, device: None }, true)
    }

    pub fn registered(context: &lanewire::Context, buffer: &Bound<'_, PyAny>) -> Result<Self> {
        let held = HeldBuffer::in_place_or_on_device("a region", buffer, BufferAccess::Read)?;
        let is_writable = !held.is_read_only();
        if let Some(on_device) = held.device() {
            // It waits for the array's stream.
            let region = buffer.py().detach(|| context.register_device(on_device.clone()))?;
            return Ok(Self::new(
                OpenRegion { region, held: None, device: Some(keep_mapped(on_device.clone())) },
                is_writable,
            ));
        }
        // SAFETY: the region and each of its parts are dropped before their reference to the buffer, and `key` lets
        // no peer write to read-only memory.
        let region = unsafe { context.register_raw(held.start(), held.len()) }?;
        Ok(Self::new(OpenRegion { region, held: Some(Arc::new(held)), device: None }, is_writable))
    }

    fn with<T>(&self, work: impl FnOnce(&OpenRegion) -> lanewire::Result<T>) -> Result<T> {
        check_not_inherited(self.generation)?;
        let open = lock(&self.open);
        Ok(work(
            open.as_ref().ok_or_else(|| CallError::new(ErrorKind::Closed, "the region was closed".into()))?,
        )?)
    }
}

#[pymethods]
impl Region {
    /// A new key for `nbytes` from `offset` on, or for all the rest. Its holders count offsets from there.
    ///
    /// It allows gets (`read`), puts (`write`) and atomics. If any of the three is given, it allows only those that
    /// are true. An atomic can both read and overwrite.
    #[pyo3(signature = (offset=0, nbytes=None, *, read=None, write=None, atomic = None, adapter_atomic = None))]
    fn key(
        &self,
        offset: usize,
        nbytes: Option<usize>,
        read: Option<bool>,
        write: Option<bool>,
        atomic: Option<bool>,
        adapter_atomic: Option<bool>,
    ) -> Result<Key> {
        let allows_all = read.or(write).or(atomic).or(adapter_atomic).is_none();
        let adapter_atomic = adapter_atomic == Some(true);
        let [read, write, atomic] = [read, write, atomic].map(|right| right.unwrap_or(allows_all));
        if !(read || write || atomic || adapter_atomic) {
            return Err(PyValueError::new_err(
                "this key would allow nothing; name its rights, as in read=True",
            )
            .into());
        }
        if (write || atomic || adapter_atomic) && !self.is_writable {
            let text = "this region's buffer is read-only, so its keys can have only read=True";
            return Err(PyBufferError::new_err(text).into());
        }
        let wanted = [
            (read, Rights::READ),
            (write, Rights::WRITE),
            (atomic, Rights::ATOMIC),
            (adapter_atomic, Rights::ADAPTER_ATOMIC),
        ];
        let rights = wanted.iter().filter(|right| right.0).fold(Rights::NONE, |all, right| all | right.1);
        self.with(|OpenRegion { region, .. }| match nbytes {
            Some(nbytes) => region.key(offset..offset.saturating_add(nbytes), rights),
            None => region.key(offset.., rights),
        })
        .map(Key)
    }

    /// Makes a key useless. Once this has returned, nothing is written through it.
    ///
    /// It raises `TimedOutError` if a peer that maps the region stays stopped in the middle of a write for a second.
    /// The key is revoked all the same. Call this again before you reuse the memory.
    fn revoke(&self, key: &Key) -> Result<()> {
        self.with(|open| open.region.revoke(key.0))
    }

    /// Its bytes as a memoryview, for `numpy.frombuffer` and the like. Peers may write them at any time.
    ///
    /// A view stays valid in a forked child, which shares an allocated region's bytes with its parent.
    #[getter]
    fn memory(&self, py: Python<'_>) -> Result<Py<PyAny>> {
        if self.with(|open| Ok(open.device.is_some()))? {
            return Err(
                PyBufferError::new_err("this region is on a GPU; use the array that was registered").into()
            );
        }
        let (start, owner) =
            self.with(|open| Ok((open.region.as_ptr(), (open.region.part(..)?, open.held.clone()))))?;
        // SAFETY: the part keeps an allocated region's bytes in place, and the `HeldBuffer` a registered one's.
        Ok(unsafe { Memory::view(py, (start, self.nbytes), self.is_writable, owner) }?)
    }

    /// Revokes every key, and releases a registered buffer. A view of its memory stays valid.
    fn close(&self, py: Python<'_>) {
        let open = lock(&self.open).take();
        drop(open);
        release_dropped(py);
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close(_exception.py());
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}

/// A 64-bit number that moves when bytes have landed. `Worker.wait_counter` waits for it.
#[pyclass(module = "lanewire", frozen)]
pub struct Counter(pub lanewire::Counter);

methods! {
    impl Counter {
        /// Moves it, and wakes whoever waits for that. A negative amount sets it back.
        fn add(&self, amount: i64) -> Result<()> {
            Ok(self.0.add(amount.cast_unsigned())?)
        }
    }

    getters {
        /// What a peer gives to `Remote` as its `counter`.
        fn key(&self) -> Key = Key(self.0.key());
        /// Its value now.
        fn value(&self) -> Result<u64> = Ok(self.0.value()?);
    }
}

/// Where in a peer's memory a put, a get or an atomic goes. `offset` counts bytes from the start of the key's range.
///
/// A put moves the peer's counter whose key is `counter`, and sends an empty message with the tag `notice` once
/// its bytes have landed. At the level "local", it ends as soon as its buffer is free, and its error comes from
/// the next `flush`. A get moves `local_counter`.
#[pyclass(module = "lanewire", frozen)]
pub struct Remote {
    /// Its own peer is a placeholder, as only the job that uses it can look up a rank.
    target: lanewire::Remote,
    peer: Peer,
}

fn nobody() -> lanewire::Endpoint {
    lanewire::Endpoint::from_bits(u64::MAX)
}

impl Remote {
    /// Applies the keywords that all of the constructors take.
    fn with_options(
        peer: Peer,
        remote: lanewire::Remote,
        py: Python<'_>,
        options: Option<Keywords<'_, '_>>,
    ) -> Result<Self> {
        let names = ["counter", "local_counter", "notice", "level"];
        let [counter, local_counter, notice, level] = bind(&PyTuple::empty(py), options, 0, names)?;
        let mut remote = remote.level(arguments::level(level.text_or("delivered")?)?);
        if let Some(key) = counter.or::<Option<Py<Key>>>(None)? {
            remote = remote.counter(key.get().0);
        }
        if let Some(counter) = local_counter.or::<Option<Py<Counter>>>(None)? {
            remote = remote.local_counter(&counter.get().0);
        }
        if let Some(tag) = notice.or::<Option<u64>>(None)? {
            remote = remote.notice(tag);
        }
        Ok(Self { target: remote, peer })
    }

    pub fn at(&self, worker: &Bound<'_, Worker>, seconds: Option<f64>) -> Result<lanewire::Remote> {
        let target = self.target.clone().peer(self.peer.at(worker)?);
        Ok(arguments::timeout(seconds)?.into_iter().fold(target, lanewire::Remote::timeout))
    }
}

#[pymethods]
impl Remote {
    #[new]
    #[pyo3(signature = (peer, key, offset=0, **options))]
    #[pyo3(
        text_signature = "(peer, key, offset=0, *, counter=None, local_counter=None, notice=None, level='delivered')"
    )]
    fn new(
        py: Python<'_>,
        peer: Peer,
        key: &Key,
        offset: usize,
        options: Option<Keywords<'_, '_>>,
    ) -> Result<Self> {
        Self::with_options(peer, lanewire::Remote::at(nobody(), key.0, offset), py, options)
    }

    /// Items of `itemsize` bytes from `offset` on, with a `shape` and `strides` in bytes as NumPy has them.
    #[staticmethod]
    #[pyo3(signature = (peer, key, offset, shape, strides, itemsize, **options))]
    #[pyo3(
        text_signature = "(peer, key, offset, shape, strides, itemsize, *, counter=None, local_counter=None, notice=None, level='delivered')"
    )]
    fn strided(
        py: Python<'_>,
        peer: Peer,
        key: &Key,
        offset: usize,
        shape: Vec<usize>,
        strides: Vec<usize>,
        itemsize: usize,
        options: Option<Keywords<'_, '_>>,
    ) -> Result<Self> {
        ensure!(
            shape.len() == strides.len(),
            "{} axes need as many strides, not {}",
            shape.len(),
            strides.len()
        );
        let layout =
            Layout::strided(offset, itemsize, &shape.into_iter().zip(strides).rev().collect::<Vec<_>>())?;
        Self::with_options(peer, lanewire::Remote::laid_out(nobody(), key.0, layout)?, py, options)
    }

    /// A table of `(key, offset, nbytes)` pages, in one or several of the peer's regions, as one transfer.
    #[staticmethod]
    #[pyo3(signature = (peer, pages, **options))]
    #[pyo3(
        text_signature = "(peer, pages, *, counter=None, local_counter=None, notice=None, level='delivered')"
    )]
    fn pages(
        py: Python<'_>,
        peer: Peer,
        pages: Vec<(Bound<'_, Key>, usize, usize)>,
        options: Option<Keywords<'_, '_>>,
    ) -> Result<Self> {
        let pages = pages.iter().map(|(key, offset, len)| (key.get().0, *offset, *len));
        Self::with_options(peer, lanewire::Remote::pages(nobody(), pages)?, py, options)
    }
}
