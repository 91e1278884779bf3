//! The class `Worker`: its signatures and docstrings. The operations are in the modules that it calls.
#![allow(clippy::too_many_arguments, reason = "most are keywords with defaults")]

use std::{
    mem,
    os::fd::{IntoRawFd, RawFd},
    sync::Arc,
};

use pyo3::{
    PyTraverseError, PyVisit,
    prelude::*,
    types::{PyDict, PyTuple},
};

use crate::{
    arguments::{self, Sending, active, filter},
    buffers::sweep,
    context::Context,
    fault::{Fault, Result},
    handlers::Callback,
    hub::{Hub, Owner},
    inbox::Inbox,
    messages, one_sided, process,
    region::{Counter, Remote},
    request::{self, Answer, Request, Way, look},
    stats,
    table::{Id, Look},
    values::{Address, Endpoint, LastStatus, Status},
};

/// Exchanges messages with other workers. `Context.worker` makes one, and any threads may use it at once.
///
/// A buffer is any object with the buffer protocol or DLPack. Each call that waits releases the GIL, runs
/// handlers, and has a `start_` form whose `Request` can be waited for or awaited. Timeouts are in seconds.
///
/// It is a context manager, and also closes when it is dropped and when the interpreter exits.
#[pyclass(module = "lanewire", frozen, subclass, weakref)]
pub struct Worker {
    pub hub: Arc<Hub>,
    /// The user's handlers and callbacks. They lie here, where the garbage collector sees them.
    pub callbacks: Py<PyDict>,
    pub last_status: LastStatus,
    address: lanewire::Address,
    pub context: Py<Context>,
}

impl Worker {
    pub fn new(py: Python<'_>, mut owner: Owner, context: Py<Context>, inbox: Arc<Inbox>) -> Self {
        let (address, hub) = (owner.worker().address(), Hub::new(owner, inbox));
        process::close_at_exit(py, &hub);
        Self {
            hub,
            callbacks: PyDict::new(py).unbind(),
            last_status: LastStatus::default(),
            address,
            context,
        }
    }

    /// Makes a quick call of the library.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut lanewire::Worker) -> lanewire::Result<T> + Send,
    ) -> Result<T> {
        self.hub.enter(py, |state| Ok(call(state.worker()?)?))
    }

    fn dial_in(slf: &Bound<'_, Self>, way: Way, host_and_port: &str, timeout: Option<f64>) -> Answer {
        let (hub, what) = (&slf.get().hub, format!("{host_and_port} did not answer"));
        let limit = arguments::timeout(timeout)?.map(|time| (time, what.as_str()));
        // It resolves the name.
        let peer = slf
            .py()
            .detach(|| hub.enter_detached(|state| Ok(state.worker()?.start_dial(host_and_port)?)))?;
        look(slf, way, Look::Server(peer), limit)
    }
}

#[pymethods]
impl Worker {
    /// What a peer needs to connect to this worker. It is a credential.
    #[getter]
    fn address(&self) -> Address {
        Address(self.address.clone())
    }

    /// The context that made this worker.
    #[getter]
    fn context(&self) -> &Py<Context> {
        &self.context
    }

    /// The endpoint for the worker at an address. It connects on first use, and sends queue until then.
    fn connect(&self, address: &Bound<'_, PyAny>) -> Result<Endpoint> {
        let read = Address::read(address)?;
        self.with(address.py(), |worker| worker.connect(&read)).map(Endpoint)
    }

    /// Opens a port for clients at "host:port", and gives the port. Port 0 takes any free one. It needs a secret.
    fn listen(&self, py: Python<'_>, host_and_port: &str) -> Result<u16> {
        py.detach(|| self.hub.enter_detached(|state| Ok(state.worker()?.listen(host_and_port)?.port())))
    }

    /// Connects to a listener at "host:port", and gives its endpoint. Both sides need the same secret.
    #[pyo3(signature = (host_and_port, *, timeout=None))]
    fn dial(slf: &Bound<'_, Self>, host_and_port: &str, timeout: Option<f64>) -> Answer {
        Self::dial_in(slf, Way::Block, host_and_port, timeout)
    }

    /// Resolves the name, starts a `dial`, and gives its request.
    fn start_dial(slf: &Bound<'_, Self>, host_and_port: &str) -> Answer {
        Self::dial_in(slf, Way::Start, host_and_port, None)
    }

    /// Waits for the next client, and gives its endpoint. Clients' messages also arrive without this.
    #[pyo3(signature = (*, timeout=None))]
    fn accept(slf: &Bound<'_, Self>, timeout: Option<f64>) -> Answer {
        look(slf, Way::Block, Look::Client, arguments::timeout(timeout)?.map(|time| (time, "no client came")))
    }

    /// Starts an `accept`, and gives its request.
    fn start_accept(slf: &Bound<'_, Self>) -> Answer {
        look(slf, Way::Start, Look::Client, None)
    }

    /// Delivers what was sent to a peer, says goodbye and releases the endpoint.
    fn disconnect(&self, py: Python<'_>, peer: &Endpoint) -> Result<()> {
        let (hub, peer) = (self.hub.clone(), peer.0);
        process::interruptibly(py, move || {
            hub.enter_detached(|state| Ok(state.worker()?.disconnect(peer)?))
        })?
    }

    /// Sends a tagged message, and returns when `buffer` may be changed again.
    ///
    /// `data` is 64 more bits for the receiver's status. At the level "delivered" it returns once the peer's
    /// worker has every byte, and at "matched" once a receive has. A message of more than 16 KiB may wait
    /// for its receive at any level.
    #[pyo3(signature = (peer, tag, buffer, *, channel=0, data=None, level="local", timeout=None))]
    fn send(
        slf: &Bound<'_, Self>,
        peer: &Endpoint,
        tag: u64,
        buffer: &Bound<'_, PyAny>,
        channel: u16,
        data: Option<u64>,
        level: &str,
        timeout: Option<f64>,
    ) -> Answer {
        messages::send(slf, Way::Block, &Sending::new(peer, tag, channel, data, level, timeout)?, buffer)
    }

    /// Starts a `send`, and gives its request.
    #[pyo3(signature = (peer, tag, buffer, *, channel=0, data=None, level="local", timeout=None))]
    fn start_send(
        slf: &Bound<'_, Self>,
        peer: &Endpoint,
        tag: u64,
        buffer: &Bound<'_, PyAny>,
        channel: u16,
        data: Option<u64>,
        level: &str,
        timeout: Option<f64>,
    ) -> Answer {
        messages::send(slf, Way::Start, &Sending::new(peer, tag, channel, data, level, timeout)?, buffer)
    }

    /// Waits for a message, puts it at the start of `buffer`, and gives its status.
    ///
    /// A `tag` of None matches any, and a `mask` picks the bits to compare. With a `source`, it fails if that
    /// peer does. A longer message fills the buffer, is used up, and raises `TruncatedError`.
    #[pyo3(signature = (tag, buffer, *, source=None, mask=None, channel=0, timeout=None))]
    fn recv(
        slf: &Bound<'_, Self>,
        tag: Option<u64>,
        buffer: &Bound<'_, PyAny>,
        source: Option<&Endpoint>,
        mask: Option<u64>,
        channel: u16,
        timeout: Option<f64>,
    ) -> Answer {
        messages::recv(slf, Way::Block, filter(tag, source, mask, channel, timeout)?, buffer)
    }

    /// Starts a `recv`, and gives its request.
    #[pyo3(signature = (tag, buffer, *, source=None, mask=None, channel=0, timeout=None))]
    fn start_recv(
        slf: &Bound<'_, Self>,
        tag: Option<u64>,
        buffer: &Bound<'_, PyAny>,
        source: Option<&Endpoint>,
        mask: Option<u64>,
        channel: u16,
        timeout: Option<f64>,
    ) -> Answer {
        messages::recv(slf, Way::Start, filter(tag, source, mask, channel, timeout)?, buffer)
    }

    /// As `recv`, for a message of any length. It gives the status, and the bytes as a memoryview.
    #[pyo3(signature = (tag, *, source=None, mask=None, channel=0, timeout=None))]
    fn recv_payload(
        slf: &Bound<'_, Self>,
        tag: Option<u64>,
        source: Option<&Endpoint>,
        mask: Option<u64>,
        channel: u16,
        timeout: Option<f64>,
    ) -> Answer {
        messages::recv_payload(slf, Way::Block, filter(tag, source, mask, channel, timeout)?)
    }

    /// Starts a `recv_payload`, and gives its request.
    #[pyo3(signature = (tag, *, source=None, mask=None, channel=0, timeout=None))]
    fn start_recv_payload(
        slf: &Bound<'_, Self>,
        tag: Option<u64>,
        source: Option<&Endpoint>,
        mask: Option<u64>,
        channel: u16,
        timeout: Option<f64>,
    ) -> Answer {
        messages::recv_payload(slf, Way::Start, filter(tag, source, mask, channel, timeout)?)
    }

    /// Waits until a matching message has come, and gives its status without receiving it.
    #[pyo3(signature = (tag, *, source=None, mask=None, channel=0, timeout=None))]
    fn probe(
        slf: &Bound<'_, Self>,
        tag: Option<u64>,
        source: Option<&Endpoint>,
        mask: Option<u64>,
        channel: u16,
        timeout: Option<f64>,
    ) -> Answer {
        let limit = arguments::timeout(timeout)?.map(|time| (time, "no matching message came"));
        look(slf, Way::Block, Look::Message(filter(tag, source, mask, channel, None)?), limit)
    }

    /// Starts a `probe`, and gives its request.
    #[pyo3(signature = (tag, *, source=None, mask=None, channel=0))]
    fn start_probe(
        slf: &Bound<'_, Self>,
        tag: Option<u64>,
        source: Option<&Endpoint>,
        mask: Option<u64>,
        channel: u16,
    ) -> Answer {
        look(slf, Way::Start, Look::Message(filter(tag, source, mask, channel, None)?), None)
    }

    /// As `probe`, but gives None instead of waiting.
    #[pyo3(signature = (tag, *, source=None, mask=None, channel=0))]
    fn try_probe(
        slf: &Bound<'_, Self>,
        tag: Option<u64>,
        source: Option<&Endpoint>,
        mask: Option<u64>,
        channel: u16,
    ) -> Result<Option<Status>> {
        let filter = filter(tag, source, mask, channel, None)?;
        let status = slf.get().with(slf.py(), |worker| worker.try_probe(filter))?;
        Self::run_handlers(slf).map(|()| status.map(Status))
    }

    /// Sends a one-way active message, with up to eight arguments of 64 bits, and returns when `payload` may be
    /// changed again.
    #[pyo3(signature = (peer, handler, payload=None, *, args=Vec::new(), level="local", timeout=None))]
    #[pyo3(text_signature = "($self, peer, handler, payload=None, *, args=(), level='local', timeout=None)")]
    fn send_active(
        slf: &Bound<'_, Self>,
        peer: &Endpoint,
        handler: u16,
        payload: Option<&Bound<'_, PyAny>>,
        args: Vec<u64>,
        level: &str,
        timeout: Option<f64>,
    ) -> Answer {
        messages::send_active(slf, Way::Block, peer, active(handler, &args, level, timeout)?, payload)
    }

    /// Starts a `send_active`, and gives its request.
    #[pyo3(signature = (peer, handler, payload=None, *, args=Vec::new(), level="local", timeout=None))]
    #[pyo3(text_signature = "($self, peer, handler, payload=None, *, args=(), level='local', timeout=None)")]
    fn start_send_active(
        slf: &Bound<'_, Self>,
        peer: &Endpoint,
        handler: u16,
        payload: Option<&Bound<'_, PyAny>>,
        args: Vec<u64>,
        level: &str,
        timeout: Option<f64>,
    ) -> Answer {
        messages::send_active(slf, Way::Start, peer, active(handler, &args, level, timeout)?, payload)
    }

    /// Runs a handler at the peer, and gives its reply. It raises `RejectedError` if there is none.
    #[pyo3(signature = (peer, handler, payload=None, *, args=Vec::new(), timeout=None))]
    #[pyo3(text_signature = "($self, peer, handler, payload=None, *, args=(), timeout=None)")]
    fn call(
        slf: &Bound<'_, Self>,
        peer: &Endpoint,
        handler: u16,
        payload: Option<&Bound<'_, PyAny>>,
        args: Vec<u64>,
        timeout: Option<f64>,
    ) -> Answer {
        messages::call(slf, Way::Block, peer, active(handler, &args, "local", timeout)?, payload)
    }

    /// Starts a `call`, and gives its request.
    #[pyo3(signature = (peer, handler, payload=None, *, args=Vec::new(), timeout=None))]
    #[pyo3(text_signature = "($self, peer, handler, payload=None, *, args=(), timeout=None)")]
    fn start_call(
        slf: &Bound<'_, Self>,
        peer: &Endpoint,
        handler: u16,
        payload: Option<&Bound<'_, PyAny>>,
        args: Vec<u64>,
        timeout: Option<f64>,
    ) -> Answer {
        messages::call(slf, Way::Start, peer, active(handler, &args, "local", timeout)?, payload)
    }

    /// Writes `buffer` into a peer's region. The peer's program takes no part.
    #[pyo3(signature = (remote, buffer, *, timeout=None))]
    fn put(
        slf: &Bound<'_, Self>,
        remote: &Remote,
        buffer: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Answer {
        one_sided::put(slf, Way::Block, remote.within(timeout)?, buffer)
    }

    /// Starts a `put`, and gives its request.
    #[pyo3(signature = (remote, buffer, *, timeout=None))]
    fn start_put(
        slf: &Bound<'_, Self>,
        remote: &Remote,
        buffer: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Answer {
        one_sided::put(slf, Way::Start, remote.within(timeout)?, buffer)
    }

    /// Fills `buffer` from a peer's region.
    #[pyo3(signature = (remote, buffer, *, timeout=None))]
    fn get(
        slf: &Bound<'_, Self>,
        remote: &Remote,
        buffer: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Answer {
        one_sided::get(slf, Way::Block, remote.within(timeout)?, buffer)
    }

    /// Starts a `get`, and gives its request.
    #[pyo3(signature = (remote, buffer, *, timeout=None))]
    fn start_get(
        slf: &Bound<'_, Self>,
        remote: &Remote,
        buffer: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Answer {
        one_sided::get(slf, Way::Start, remote.within(timeout)?, buffer)
    }

    /// Atomically combines `operand` into a number of a peer's region, and gives the number that was there.
    ///
    /// `dtype` is an integer type, float32 or float64, and int64 if it is left out.
    #[pyo3(signature = (remote, operation, operand, *, dtype=None, timeout=None))]
    fn fetch(
        slf: &Bound<'_, Self>,
        remote: &Remote,
        operation: &str,
        operand: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> Answer {
        one_sided::fetch(slf, Way::Block, &remote.within(timeout)?, operation, operand, dtype)
    }

    /// Starts a `fetch`, and gives its request.
    #[pyo3(signature = (remote, operation, operand, *, dtype=None, timeout=None))]
    fn start_fetch(
        slf: &Bound<'_, Self>,
        remote: &Remote,
        operation: &str,
        operand: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> Answer {
        one_sided::fetch(slf, Way::Start, &remote.within(timeout)?, operation, operand, dtype)
    }

    /// Atomically stores `new` if the number has the bits of `expected`, and gives the number that was there.
    #[pyo3(signature = (remote, expected, new, *, dtype=None, timeout=None))]
    fn compare_swap(
        slf: &Bound<'_, Self>,
        remote: &Remote,
        expected: &Bound<'_, PyAny>,
        new: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> Answer {
        one_sided::compare_swap(slf, Way::Block, &remote.within(timeout)?, [expected, new], dtype)
    }

    /// Starts a `compare_swap`, and gives its request.
    #[pyo3(signature = (remote, expected, new, *, dtype=None, timeout=None))]
    fn start_compare_swap(
        slf: &Bound<'_, Self>,
        remote: &Remote,
        expected: &Bound<'_, PyAny>,
        new: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> Answer {
        one_sided::compare_swap(slf, Way::Start, &remote.within(timeout)?, [expected, new], dtype)
    }

    /// Combines an array into a peer's array of the same dtype, each element atomically.
    #[pyo3(signature = (remote, operation, operands, *, timeout=None))]
    fn accumulate(
        slf: &Bound<'_, Self>,
        remote: &Remote,
        operation: &str,
        operands: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Answer {
        one_sided::accumulate(slf, Way::Block, &remote.within(timeout)?, operation, operands)
    }

    /// Starts an `accumulate`, and gives its request.
    #[pyo3(signature = (remote, operation, operands, *, timeout=None))]
    fn start_accumulate(
        slf: &Bound<'_, Self>,
        remote: &Remote,
        operation: &str,
        operands: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Answer {
        one_sided::accumulate(slf, Way::Start, &remote.within(timeout)?, operation, operands)
    }

    /// Waits until the puts, gets and atomics that were started to a peer have taken effect.
    #[pyo3(signature = (peer, *, timeout=None))]
    fn flush(slf: &Bound<'_, Self>, peer: &Endpoint, timeout: Option<f64>) -> Answer {
        one_sided::flush(slf, Way::Block, peer, timeout)
    }

    /// Starts a `flush`, and gives its request.
    #[pyo3(signature = (peer, *, timeout=None))]
    fn start_flush(slf: &Bound<'_, Self>, peer: &Endpoint, timeout: Option<f64>) -> Answer {
        one_sided::flush(slf, Way::Start, peer, timeout)
    }

    /// Waits until a counter is at least `value`. With a `source`, it fails if that peer does.
    #[pyo3(signature = (counter, value, *, source=None, timeout=None))]
    fn wait_counter(
        slf: &Bound<'_, Self>,
        counter: &Counter,
        value: u64,
        source: Option<&Endpoint>,
        timeout: Option<f64>,
    ) -> Answer {
        one_sided::wait_counter(slf, Way::Block, counter, value, source, timeout)
    }

    /// Starts a `wait_counter`, and gives its request.
    #[pyo3(signature = (counter, value, *, source=None, timeout=None))]
    fn start_wait_counter(
        slf: &Bound<'_, Self>,
        counter: &Counter,
        value: u64,
        source: Option<&Endpoint>,
        timeout: Option<f64>,
    ) -> Answer {
        one_sided::wait_counter(slf, Way::Start, counter, value, source, timeout)
    }

    /// Makes whatever is started to a peer from now on take effect after the puts, gets and atomics so far.
    fn fence(&self, py: Python<'_>, peer: &Endpoint) -> Result<()> {
        self.with(py, |worker| worker.fence(peer.0))
    }

    /// Waits until one of this worker's requests has ended, and gives the first such index.
    ///
    /// It gives None if the time runs out, which ends no request, or if there are none.
    #[pyo3(signature = (requests, timeout=None))]
    fn wait_any(
        slf: &Bound<'_, Self>,
        requests: Vec<Bound<'_, Request>>,
        timeout: Option<f64>,
    ) -> Result<Option<usize>> {
        if requests.iter().any(|request| !request.get().worker.is(slf)) {
            return Err(Fault::invalid("one of these requests was started on another worker"));
        }
        let (ids, timeout): (Vec<_>, _) =
            (requests.iter().map(|request| request.get().id).collect(), arguments::timeout(timeout)?);
        let found = if ids.is_empty() { None } else { request::wait_any(slf, &ids, timeout)? };
        found.map(|index| requests[index].get().settle(slf.py()).map(|_| index)).transpose()
    }

    /// Sets the function that gets each `Message` for this handler, from 0 to 65535.
    ///
    /// Handlers run one at a time and in order, inside calls that wait or in the event loop. One that raises
    /// fails its call, and the exception goes on from there. An `async def` becomes a task for each message.
    fn on_message(&self, handler: u16, function: &Bound<'_, PyAny>) -> Result<()> {
        self.set_callback(Callback::Message(handler), function)
    }

    /// Sets the function that gets an `Error` for each peer that is lost or cannot be reached.
    fn on_error(&self, function: &Bound<'_, PyAny>) -> Result<()> {
        self.set_callback(Callback::Error, function)
    }

    /// Sets the function that gets the endpoint of each peer that closes in good order.
    fn on_close(&self, function: &Bound<'_, PyAny>) -> Result<()> {
        self.set_callback(Callback::Close, function)
    }

    /// Sets the function that gets a `LaneChange` for each network lane that goes down or comes back.
    fn on_lane_change(&self, function: &Bound<'_, PyAny>) -> Result<()> {
        self.set_callback(Callback::LaneChange, function)
    }

    /// Does what can be done without waiting: sends what is batched, moves data and runs handlers.
    fn progress(slf: &Bound<'_, Self>) -> Result<()> {
        slf.get().with(slf.py(), lanewire::Worker::progress)?;
        Self::run_handlers(slf)
    }

    /// Runs handlers until the worker is closed, or for `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn serve(slf: &Bound<'_, Self>, timeout: Option<f64>) -> Answer {
        look(slf, Way::Block, Look::Forever, arguments::timeout(timeout)?.map(|time| (time, "")))
    }

    /// Gives a request that ends when the worker is closed. Await it, so that the event loop runs the handlers.
    fn start_serve(slf: &Bound<'_, Self>) -> Answer {
        look(slf, Way::Start, Look::Forever, None)
    }

    /// The lanes to a peer, the paths that were refused, and the reasons for both, as text.
    fn explain(&self, py: Python<'_>, peer: &Endpoint) -> Result<String> {
        Ok(self.with(py, |worker| worker.explain(peer.0))?.to_string())
    }

    /// The depths of the queues, and under "lanes" the counters of each lane.
    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        Ok(stats::describe(py, &self.with(py, lanewire::Worker::stats)?)?)
    }

    /// Delivers what was sent, says goodbye to every peer and releases everything.
    ///
    /// It waits for at most `LANEWIRE_CLOSE_TIMEOUT`, and raises if a completed send could not be handed over.
    /// What has not ended raises `ClosedError`. Closing again, or in a forked child, does nothing.
    fn close(&self, py: Python<'_>) -> Result<()> {
        if self.hub.generation.is_inherited() { Ok(()) } else { self.hub.close(py) }
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> Result<()> {
        self.close(_exception.py())
    }

    /// The descriptors that an event loop must watch. The caller must close them.
    fn _descriptors(&self, py: Python<'_>) -> Result<[RawFd; 2]> {
        Ok(self.hub.enter(py, |state| state.descriptors())?.map(IntoRawFd::into_raw_fd))
    }

    /// Asks for `_turn` to tell of a request's end. False if it has ended already.
    fn _watch(&self, py: Python<'_>, request: Id) -> Result<bool> {
        self.hub.enter(py, |state| Ok(state.watch(request)))
    }

    /// An event loop's turn. It gives the awaited requests that have ended, and whether the worker is closed.
    fn _turn(&self, py: Python<'_>) -> Result<(Vec<Id>, bool)> {
        self.hub.enter(py, |state| Ok((state.turn(&self.hub.inbox)?, state.is_closed())))
    }

    /// Runs the handlers whose messages have come.
    fn _run_handlers(slf: &Bound<'_, Self>) -> Result<()> {
        Self::run_handlers(slf)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
        visit.call(&self.callbacks)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.hub.generation.is_inherited() {
            // The fork may have come in the middle of a change.
            return mem::forget(self.hub.clone());
        }
        Python::try_attach(|py| {
            if let Ok(Some(owner)) = self.hub.begin_close(py) {
                py.detach(|| drop(owner));
                sweep(py);
            }
        });
    }
}
