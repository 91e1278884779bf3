//! The small value classes that calls take and return.

use std::sync::Mutex;

use pyo3::{
    exceptions::PyTypeError,
    prelude::*,
    types::{PyBytes, PyString, PyTuple, PyType},
};

use crate::{buffers::Memory, endpoint::Endpoint, error::Result, lock, methods::methods};

/// A worker's identity and how to reach it. It is a credential.
///
/// It travels as `str(address)`, as `bytes(address)` or by pickle, and `Address(...)` reads the first two.
#[pyclass(module = "lanewire", frozen, eq)]
#[derive(PartialEq)]
pub struct Address(pub lanewire::Address);

impl Address {
    /// Takes an address in any of its forms.
    pub fn read(form: &Bound<'_, PyAny>) -> Result<lanewire::Address> {
        if let Ok(address) = form.cast::<Self>() {
            Ok(address.get().0.clone())
        } else if let Ok(text) = form.cast::<PyString>() {
            Ok(text.to_str()?.parse()?)
        } else if let Ok(view) = pyo3::types::PyMemoryView::from(form) {
            Ok(lanewire::Address::from_bytes(&view.call_method0("tobytes")?.extract::<Vec<u8>>()?)?)
        } else {
            let text = format!("an address is an Address, a str or bytes, not {}", form.get_type().name()?);
            Err(PyTypeError::new_err(text).into())
        }
    }
}

#[pymethods]
impl Address {
    #[new]
    #[pyo3(signature = (form, /))]
    fn new(form: &Bound<'_, PyAny>) -> Result<Self> {
        Self::read(form).map(Self)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<Address of worker {:016x}>", self.0.worker_id())
    }

    fn __hash__(&self) -> u64 {
        self.0.worker_id()
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.to_bytes())
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (String,)) {
        (py.get_type::<Self>(), (self.0.to_string(),))
    }
}

/// Lets whoever holds it reach part of a region, or move a counter. It is a credential.
///
/// It travels as `int(key)`, which has 64 bits, or by pickle. `Key(number)` reads the former.
#[pyclass(module = "lanewire", frozen, eq, hash)]
#[derive(PartialEq, Hash)]
pub struct Key(pub lanewire::Key);

#[pymethods]
impl Key {
    #[new]
    #[pyo3(signature = (number, /))]
    fn new(number: u64) -> Self {
        Self(lanewire::Key::from_bits(number))
    }

    fn __index__(&self) -> u64 {
        self.0.to_bits()
    }

    fn __repr__(&self) -> &'static str {
        "<Key>"
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (u64,)) {
        (py.get_type::<Self>(), (self.0.to_bits(),))
    }
}

/// Describes a message that was received or probed.
#[pyclass(module = "lanewire", frozen)]
pub struct Status(pub lanewire::Status);

methods! {
    impl Status {
        fn __repr__(&self) -> String {
            let data = self.0.data().map_or("None".into(), |data| lanewire::redact(&data.to_string()));
            let (source, tag, channel, nbytes) = (self.0.source(), self.0.tag(), self.0.channel(), self.0.len());
            format!("Status(source={source:?}, tag={tag}, channel={channel}, data={data}, nbytes={nbytes})")
        }
    }

    getters {
        /// The sender.
        fn source(&self) -> Endpoint = Endpoint::of(self.0.source());
        /// The message's whole tag.
        fn tag(&self) -> u64 = self.0.tag();
        /// The message's channel.
        fn channel(&self) -> u16 = self.0.channel();
        /// The 64 bits of user data, if the sender gave any.
        fn data(&self) -> Option<u64> = self.0.data();
        /// The message's length in bytes.
        fn nbytes(&self) -> usize = self.0.len();
    }
}

/// Caches the last `Status`, so that receives of like messages share one object. Allocating and freeing one costs a
/// sixth of a receive. Locked only with the GIL.
#[derive(Default)]
pub struct LastStatus(Mutex<Option<Py<Status>>>);

impl LastStatus {
    #[inline]
    pub fn for_message(&self, py: Python<'_>, status: lanewire::Status) -> PyResult<Py<Status>> {
        if let Some(last) = lock(&self.0).as_ref().filter(|last| last.get().0 == status) {
            return Ok(last.clone_ref(py));
        }
        let new = Py::new(py, Status(status))?;
        *lock(&self.0) = Some(new.clone_ref(py));
        Ok(new)
    }
}

/// What a handler answered.
#[pyclass(module = "lanewire", frozen, get_all)]
pub struct Reply {
    /// The reply's arguments.
    args: Py<PyTuple>,
    /// The reply's payload, as a memoryview.
    payload: Py<PyAny>,
}

impl Reply {
    pub fn new(py: Python<'_>, reply: lanewire::Reply) -> PyResult<Self> {
        let args = PyTuple::new(py, reply.args())?.unbind();
        Ok(Self { args, payload: Memory::of_payload(py, reply.into_payload())? })
    }
}

/// A network lane has gone down, or has come back. No message is lost by either.
#[pyclass(module = "lanewire", frozen)]
pub struct LaneChange(pub lanewire::LaneChange);

methods! {
    impl LaneChange {
        fn __str__(&self) -> String {
            self.0.to_string()
        }
    }

    getters {
        /// The peer that the lane leads to.
        fn peer(&self) -> Endpoint = Endpoint::of(self.0.peer);
        /// The local resource, such as `tcp/eth0`.
        fn lane(&self) -> &str = &self.0.lane;
        /// Whether the lane is in use again.
        fn is_up(&self) -> bool = self.0.is_up;
    }
}
