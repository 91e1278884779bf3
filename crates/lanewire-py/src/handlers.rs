//! Runs the user's handlers and callbacks.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use lanewire::{Active, ActiveMessage, CallId, Permit, ReplyToken};
use pyo3::{
    PyTraverseError, PyVisit,
    exceptions::{PyException, PyTypeError, asyncio::CancelledError},
    intern,
    prelude::*,
    types::{PyBytes, PyTuple, PyWeakrefReference},
};

use crate::{
    buffers::{HeldBuffer, Memory},
    calls::{call, call_package},
    endpoint::Endpoint,
    error::{CallError, Result, ensure, exception_of},
    events::{Event, EventQueue, PayloadLocation},
    large_messages::{PlacementCallback, place},
    lock, outcome,
    request::{CallMode, CallResult, run},
    values::LaneChange,
    worker::Worker,
};

/// The approximate bytes of a message's Python objects and its task, without the payload.
const MESSAGE_OVERHEAD: usize = 2048;
/// How long a wait runs handlers before it checks its own operation and deadline again.
const TIME_SLICE: Duration = Duration::from_millis(5);

// The keys of callbacks in `Worker::callbacks`. A handler's key is its id.
pub const ON_ERROR: i32 = -1;
pub const ON_CLOSE: i32 = -2;
pub const ON_LANE_CHANGE: i32 = -3;

/// The key of a handler's placement callback in `Worker::callbacks`.
fn placement_key(handler: u16) -> i32 {
    1 << 16 | i32::from(handler)
}

fn check_callable(function: &Bound<'_, PyAny>) -> PyResult<()> {
    if function.is_callable() {
        return Ok(());
    }
    Err(PyTypeError::new_err(format!("{} cannot be called", function.get_type().name()?)))
}

impl Worker {
    pub fn set_placement_callback(&self, handler: u16, function: &Bound<'_, PyAny>) -> Result<()> {
        check_callable(function)?;
        let (py, events) = (function.py(), self.shared.events.clone());
        let callback = Bound::new(py, PlacementCallback::new(function))?;
        let weak = PyWeakrefReference::new(&callback)?.unbind();
        self.shared.with_state(py, |state| {
            state.worker()?.on_large_message(handler, move |message| place(&weak, &events, handler, message));
            Ok(())
        })?;
        Ok(self.callbacks.bind(py).set_item(placement_key(handler), callback)?)
    }

    /// Stores the user's function. `install` gives the library the callback that queues that function's events.
    pub fn set_callback(
        &self,
        key: i32,
        function: &Bound<'_, PyAny>,
        install: impl FnOnce(&mut lanewire::Worker, Arc<EventQueue>) + Send,
    ) -> Result<()> {
        check_callable(function)?;
        self.callbacks.bind(function.py()).set_item(key, function)?;
        let events = self.shared.events.clone();
        self.shared.with_state(function.py(), |state| state.worker().map(|worker| install(worker, events)))
    }
}

/// Dispatches the events that are queued now, for at most one time slice. Does nothing while a handler is
/// running, and stops at the first exception that [propagates](contain).
#[pyfunction]
pub fn run_handlers(worker: &Bound<'_, Worker>) -> Result<()> {
    let shared = &worker.get().shared;
    if shared.events.is_empty() || shared.generation.is_inherited() {
        return Ok(());
    }
    let Some((dispatcher, count)) = shared.events.try_dispatch() else { return Ok(()) };
    let end = (count > 1).then(|| Instant::now() + TIME_SLICE);
    let in_time = (0..count).take_while(|&done| done == 0 || Some(Instant::now()) < end);
    let result = in_time
        .map_while(|_| dispatcher.next())
        .try_for_each(|(permit, event)| run_event(worker, permit, event));
    drop(dispatcher);
    // This rejects the calls that got no reply, and wakes other waiters for the events that are left.
    shared.progress(worker.py())?;
    result
}

pub fn queue_message(events: &EventQueue, handler: u16, message: ActiveMessage<'_>) {
    let (source, args) = (message.source(), message.args().to_vec());
    let permit = message.permit(MESSAGE_OVERHEAD);
    let token = message.expects_reply().then(|| message.defer().ok()).flatten();
    let location = match (message.is_placed(), message.payload().len()) {
        (true, len) => PayloadLocation::Placed(
            message.into_buffer().expect("a placement callback gives a HeldBuffer"),
            len,
        ),
        (false, _) => PayloadLocation::Allocated(message.into_payload()),
    };
    events.push_message(permit, Event::Message { handler, source, args, location, token });
}

fn run_event(worker: &Bound<'_, Worker>, permit: Option<Permit>, event: Event) -> Result<()> {
    let py = worker.py();
    let (key, argument) = match event {
        Event::Message { handler, source, args, location, token } => {
            let (buffer, payload) = match location {
                PayloadLocation::Allocated(payload) => (None, Memory::of_payload(py, payload)?),
                PayloadLocation::Placed(held, len) => (held.object(py), Memory::of_buffer(py, held, len)?),
            };
            let deadline = token.as_ref().and_then(ReplyToken::deadline);
            let message = Message {
                worker: worker.clone().unbind(),
                source: Endpoint::of(source),
                args: PyTuple::new(py, args)?.unbind(),
                payload,
                buffer,
                deadline: deadline.map(|deadline| monotonic_time(py, deadline)).transpose()?,
                token: Mutex::new(token),
                is_deferred: AtomicBool::new(false),
                permit: Mutex::new(permit),
            };
            (handler.into(), Bound::new(py, message)?.into_any())
        }
        Event::Failed(error) => (ON_ERROR, exception_of(py, &error)?),
        Event::Closed(peer) => (ON_CLOSE, Bound::new(py, Endpoint::of(peer))?.into_any()),
        Event::Lane(change) => (ON_LANE_CHANGE, Bound::new(py, LaneChange(change))?.into_any()),
        Event::Raised(handler) => {
            let callback = worker.get().callbacks.bind(py).get_item(placement_key(handler))?;
            let raised = callback
                .and_then(|callback| lock(&callback.cast::<PlacementCallback>().ok()?.get().raised).take());
            return raised.map_or(Ok(()), |error| contain(py, error));
        }
        Event::Dropped(id) => {
            return worker.get().shared.with_state(py, |state| Ok(state.discard(id, false))).map(drop);
        }
    };
    let Some(function) = worker.get().callbacks.bind(py).get_item(key)? else { return Ok(()) };
    let (returned, message) = (call(&function, (&argument,)), argument.cast::<Message>().ok());
    let is_contained = returned.is_err() && message.is_some();
    let is_running = returned.and_then(|returned| {
        // The coroutine of an `async def` becomes a task. A returned `Request` has no frame, and needs no task.
        let is_coroutine = !returned.is_none() && returned.hasattr(intern!(py, "cr_frame"))?;
        if is_coroutine {
            call_package!(py, _asyncio.spawn(worker, returned, &argument))?;
        }
        Ok(is_coroutine)
    });
    if let Some(message) = message.filter(|_| !matches!(is_running, Ok(true))) {
        finish(message.get(), is_running.is_err());
    }
    match is_running {
        Err(error) if is_contained => contain(py, error),
        other => Ok(other.map(drop)?),
    }
}

/// Reports a handler's exception, which must not fail the unrelated call that happened to run the handler. Those that
/// are meant to stop the program, such as `KeyboardInterrupt` and `SystemExit`, propagate. A `CancelledError` is no `Exception`
/// either, but it comes from a future that the handler has looked at, and must not cancel the task that ran the handler.
fn contain(py: Python<'_>, error: PyErr) -> Result<()> {
    if !error.is_instance_of::<PyException>(py) && !error.is_instance_of::<CancelledError>(py) {
        return Err(error.into());
    }
    Ok(call_package!(py, _asyncio.report(error.into_value(py))).map(drop)?)
}

/// An instant as a value of `time.monotonic()`.
fn monotonic_time(py: Python<'_>, instant: Instant) -> PyResult<f64> {
    let now = Instant::now();
    let offset = (instant - now).as_secs_f64() - (now - instant).as_secs_f64();
    Ok(py.import("time")?.call_method0("monotonic")?.extract::<f64>()? + offset)
}

/// An active message, as its handler sees it. It may be kept.
#[pyclass(module = "lanewire", frozen)]
pub struct Message {
    worker: Py<Worker>,
    /// The sender.
    #[pyo3(get)]
    source: Endpoint,
    /// The arguments.
    #[pyo3(get)]
    args: Py<PyTuple>,
    /// The payload, as a memoryview.
    #[pyo3(get)]
    payload: Py<PyAny>,
    /// The buffer that `on_large_message` chose, at whose start the payload lies. Otherwise None.
    #[pyo3(get)]
    buffer: Option<Py<PyAny>>,
    /// When the caller stops waiting, as a value of this host's `time.monotonic()`. None if the call has no timeout.
    #[pyo3(get)]
    deadline: Option<f64>,
    /// Locked only with the GIL. Dropping the token fails the call.
    token: Mutex<Option<ReplyToken>>,
    is_deferred: AtomicBool,
    /// Held until the handler, or the handler's task, has ended.
    permit: Mutex<Option<Permit>>,
}

impl Message {
    fn call_id(&self) -> Option<CallId> {
        lock(&self.token).as_ref().map(ReplyToken::id)
    }

    fn await_cancellation(&self, py: Python<'_>, mode: CallMode) -> CallResult {
        let call = self.call_id().ok_or_else(no_reply_expected)?;
        run(self.worker.bind(py), mode, outcome::nothing, |worker| worker.start_wait_cancelled(call))
    }

    fn take_token(&self, args: &[u64]) -> Result<ReplyToken> {
        // `reply` does not wait for its request, so it could not report this error later.
        ensure!(
            args.len() <= Active::MAX_ARGS,
            "a reply takes at most {} arguments, not {}",
            Active::MAX_ARGS,
            args.len()
        );
        lock(&self.token).take().ok_or_else(no_reply_expected)
    }
}

fn no_reply_expected() -> CallError {
    CallError::invalid(
        "this message is one-way, has been answered, or was not deferred before its handler returned",
    )
}

#[pymethods]
impl Message {
    /// Whether the sender waits for a reply that has not been given.
    #[getter]
    fn expects_reply(&self) -> bool {
        lock(&self.token).is_some()
    }

    /// Whether this is an unanswered call that nobody waits for any more.
    ///
    /// That is so once its deadline has passed, its caller has cancelled or dropped it or has gone, or this worker has
    /// closed. It looks for news each time, so a handler that computes can poll it.
    #[getter]
    fn is_cancelled(&self, py: Python<'_>) -> Result<bool> {
        let Some(call) = self.call_id() else { return Ok(false) };
        match self.worker.get().with(py, |worker| worker.is_cancelled(call)) {
            Err(CallError::Closed) => Ok(true),
            answer => answer,
        }
    }

    /// Waits until `is_cancelled` is true. A reply does not end the wait.
    fn wait_cancelled(&self, py: Python<'_>) -> CallResult {
        self.await_cancellation(py, CallMode::Block)
    }

    /// Starts `wait_cancelled`, and gives its request.
    fn start_wait_cancelled(&self, py: Python<'_>) -> CallResult {
        self.await_cancellation(py, CallMode::Start)
    }

    /// Answers the call, and never waits. The payload is copied, unless it is `bytes`.
    #[pyo3(signature = (payload=None, *, args=Vec::new()), text_signature = "($self, payload=None, *, args=())")]
    fn reply(&self, py: Python<'_>, payload: Option<&Bound<'_, PyAny>>, args: Vec<u64>) -> Result<()> {
        let mut held = HeldBuffer::payload(payload)?;
        if payload.is_some_and(|payload| !payload.is_exact_instance_of::<PyBytes>()) {
            held = held.into_copy(py)?;
        }
        let token = self.take_token(&args)?;
        self.worker.get().shared.with_state(py, |state| {
            let worker = state.worker()?;
            let request = worker.start_reply::<u8, _>(token, &args, held);
            // Dropping the request would also work, but costs more. Its error is ignored, as a caller that has gone
            // is not the handler's fault.
            if worker.test(&request) {
                drop(worker.wait(request));
            }
            Ok(())
        })
    }

    /// Starts to answer the call from the payload's own memory.
    #[pyo3(signature = (payload=None, *, args=Vec::new()), text_signature = "($self, payload=None, *, args=())")]
    fn start_reply(&self, py: Python<'_>, payload: Option<&Bound<'_, PyAny>>, args: Vec<u64>) -> CallResult {
        let (held, token) = (HeldBuffer::payload(payload)?, self.take_token(&args)?);
        run(self.worker.bind(py), CallMode::Start, outcome::released, |worker| {
            worker.start_reply::<u8, _>(token, &args, held)
        })
    }

    /// Lets the reply come after the handler has returned. The call fails if the message is dropped without one.
    fn defer(&self) -> Result<()> {
        self.is_deferred.store(true, Ordering::Relaxed);
        if self.expects_reply() { Ok(()) } else { Err(no_reply_expected()) }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
        visit.call(&self.worker)
    }
}

/// Runs when a handler has ended. It releases the permit, and fails the call unless the handler has replied, or has
/// deferred the reply and raised nothing.
#[pyfunction]
pub fn finish(message: &Message, has_raised: bool) {
    drop(lock(&message.permit).take());
    if has_raised || !message.is_deferred.load(Ordering::Relaxed) {
        drop(lock(&message.token).take());
    }
}
