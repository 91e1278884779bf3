//! Starting operations, waiting for them, and their results.

use std::{
    sync::{Arc, OnceLock},
    thread::{self, ThreadId},
    time::{Duration, Instant},
};

use lanewire::ErrorKind;
use pyo3::{
    IntoPyObjectExt, PyTraverseError, PyVisit,
    exceptions::PyStopIteration,
    prelude::*,
    types::{PyGenericAlias, PyType},
};

use crate::{
    arguments,
    buffers::release_dropped,
    calls::call_package,
    error::{CallError, Result},
    events::Event,
    handlers::run_handlers,
    large_messages,
    outcome::Finish,
    process::SIGNAL_INTERVAL,
    shared_worker::State,
    table::{self, OperationId},
    worker::Worker,
};

/// What a call returns: an operation's result, or its request.
pub type CallResult = Result<Py<PyAny>>;

/// Whether a call waits for its operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallMode {
    Block,
    Start,
}

/// Starts an operation. A blocking one that ends at once gets no table entry, and keeps the GIL.
#[inline]
pub fn run<B: Send + 'static>(
    worker: &Bound<'_, Worker>,
    mode: CallMode,
    finish: impl Finish<B>,
    start: impl FnOnce(&mut lanewire::Worker) -> lanewire::Request<B> + Send,
) -> CallResult {
    let (py, shared) = (worker.py(), &worker.get().shared);
    let begun = shared.with_state(py, |state| {
        let (spins, (worker, table)) = (state.may_spin(), state.parts()?);
        let request = start(worker);
        // Queued handlers must run before this call returns, so the fast path needs an empty queue.
        let has_ended = mode == CallMode::Block
            && shared.events.is_empty()
            && table::test(worker, &request, spins)
            && shared.events.is_empty();
        Ok(if has_ended {
            Ok((worker.wait(request), finish))
        } else {
            Err(table.add(worker, request, finish))
        })
    })?;
    match begun {
        Ok((ended, finish)) => finish(worker, ended).inspect(|_| release_dropped(py)),
        Err(id) => Request::new(worker, id).finish_call(py, mode),
    }
}

/// As [`run`], for a dial. It starts without the GIL, as resolving a name may block.
pub fn dial(worker: &Bound<'_, Worker>, mode: CallMode, host: &str, timeout: Option<Duration>) -> CallResult {
    let (py, shared) = (worker.py(), &worker.get().shared);
    let add = |state: &mut State| {
        let (worker, table) = state.parts()?;
        let request = worker.start_dial(host, timeout);
        let id = table.add(worker, request, crate::outcome::endpoint);
        Ok((id, table.has_ended(id)))
    };
    let (id, has_ended) = py.detach(|| shared.with_state_detached(add))?;
    let request = Request::new(worker, id);
    // A bad name or a missing secret is an error of the call itself, also in its `start_` form.
    if has_ended && matches!(request.resolve(py)?, Err(CallError::Library(error)) if error.peer().is_none()) {
        return request.result(py);
    }
    request.finish_call(py, mode)
}

/// Waits until one of the operations has ended, and returns its index. Message and signal handlers run meanwhile.
pub fn wait_any(
    worker: &Bound<'_, Worker>,
    ids: &[OperationId],
    timeout: Option<Duration>,
) -> Result<Option<usize>> {
    let (py, shared) = (worker.py(), &worker.get().shared);
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    loop {
        let next_signal_check = Instant::now() + SIGNAL_INTERVAL;
        let until = deadline.map_or(next_signal_check, |deadline| deadline.min(next_signal_check));
        let found = py.detach(|| shared.wait(ids, until));
        release_dropped(py);
        let found = found?;
        run_handlers(worker)?;
        // If a signal handler raises here, the receive can still be withdrawn. After this call its message would be
        // lost.
        py.check_signals()?;
        if found.is_some() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Ok(found);
        }
    }
}

/// An operation that has been started. Call `wait`, or await it.
///
/// It is a coroutine, so it also goes into `asyncio.create_task`, `gather` and `wait_for`. Leave its buffer
/// alone until it has given its result.
///
/// If it is dropped, a send goes on and a receive is withdrawn. If the task that awaits it is cancelled, the
/// operation ends at once, and its buffer may be used again. Either way, a message that a receive had matched
/// waits in its old place for another.
#[pyclass(module = "lanewire", frozen)]
pub struct Request {
    pub worker: Py<Worker>,
    pub id: OperationId,
    /// Set by the thread that removes the operation from the table.
    result: OnceLock<CallResult>,
    /// The thread that took the outcome. Releasing the buffer may run finalisers on it before it has set `result`.
    resolving_thread: OnceLock<ThreadId>,
}

impl Request {
    fn new(worker: &Bound<'_, Worker>, id: OperationId) -> Self {
        Self {
            worker: worker.clone().unbind(),
            id,
            result: OnceLock::new(),
            resolving_thread: OnceLock::new(),
        }
    }

    /// A request that ends when the worker closes.
    pub fn serving(worker: &Bound<'_, Worker>) -> Result<Self> {
        let id = worker.get().shared.with_state(worker.py(), |state| Ok(state.parts()?.1.add_serving()))?;
        Ok(Self::new(worker, id))
    }

    fn shared(&self) -> &Arc<crate::shared_worker::SharedWorker> {
        &self.worker.get().shared
    }

    #[inline(never)]
    fn finish_call(self, py: Python<'_>, mode: CallMode) -> CallResult {
        Ok(match mode {
            CallMode::Start => self.into_py_any(py)?,
            CallMode::Block => self.block(py, None)?.expect("a wait without a timeout has a result"),
        })
    }

    /// Waits on behalf of a blocking call. The operation ends now if the wait is interrupted, or on timeout, which
    /// gives `None`.
    pub fn block(self, py: Python<'_>, timeout: Option<Duration>) -> Result<Option<Py<PyAny>>> {
        let found = wait_any(self.worker.bind(py), &[self.id], timeout);
        if let Ok(Some(_)) = found {
            return self.result(py).map(Some);
        }
        self.withdraw(py, true);
        found.map(|_| None)
    }

    /// The result of an operation that has ended. The first call releases the buffer and stores the result.
    pub fn resolve(&self, py: Python<'_>) -> Result<&CallResult> {
        loop {
            if let Some(result) = self.result.get() {
                return Ok(result);
            }
            if self.is_being_resolved_here() {
                return Err(CallError::invalid(
                    "a finaliser cannot wait for the request that is letting go of its object; it has ended",
                ));
            }
            let note_thread = || _ = self.resolving_thread.set(thread::current().id());
            match self.shared().with_state(py, |state| Ok(state.take(self.id).inspect(|_| note_thread())))? {
                Some(operation) => {
                    drop(self.result.set(operation.finish(self.worker.bind(py))));
                    release_dropped(py);
                }
                // Another thread has the outcome, and needs the GIL to set the result.
                None => py.detach(thread::yield_now),
            }
        }
    }

    fn is_being_resolved_here(&self) -> bool {
        self.resolving_thread
            .get()
            .is_some_and(|&resolving_thread| resolving_thread == thread::current().id())
    }

    fn result(&self, py: Python<'_>) -> CallResult {
        self.resolve(py)?.as_ref().map(|value| value.clone_ref(py)).map_err(CallError::clone)
    }

    /// Makes progress, with `spins` for a moment, and says whether the operation has ended.
    fn poll(&self, py: Python<'_>, spins: bool) -> Result<bool> {
        if self.result.get().is_some() {
            return Ok(true);
        }
        let has_ended = self.shared().with_state(py, |state| Ok(state.poll(self.id, spins)))?;
        run_handlers(self.worker.bind(py)).map(|()| has_ended)
    }

    /// Removes the operation from the table. With `abandons`, it ends now; without, a send continues.
    fn withdraw(&self, py: Python<'_>, abandons: bool) {
        if self.result.get().is_some() {
            return;
        }
        let _ = self.shared().with_state(py, |state| {
            // The result is set under the lock, as the buffer's finalisers run right after it and may ask for the
            // result.
            if state.discard(self.id, abandons) {
                let text = "the request was withdrawn, as its task was cancelled";
                let _ = self.result.set(Err(CallError::new(ErrorKind::Cancelled, text.into())));
            }
            // The worker releases the buffer in its next call, which must come before control returns to the user.
            let _ = state.worker().map(lanewire::Worker::progress);
            Ok(())
        });
    }
}

#[pymethods]
impl Request {
    /// Waits for the operation to end, and gives its result or raises its error. It may be asked again.
    ///
    /// If `timeout` seconds pass first, it raises `TimedOutError` and the operation goes on.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> CallResult {
        let timeout = arguments::timeout(timeout)?;
        if !(self.shared().events.is_empty() && self.poll(py, true)?)
            && wait_any(self.worker.bind(py), &[self.id], timeout)?.is_none()
        {
            let text =
                format!("the request did not end within {:?}, and goes on", timeout.unwrap_or_default());
            return Err(CallError::new(ErrorKind::TimedOut, text));
        }
        self.result(py)
    }

    /// Makes progress, and says whether the operation has ended. `wait` then returns at once.
    fn test(&self, py: Python<'_>) -> Result<bool> {
        Ok(self.is_being_resolved_here() || self.poll(py, false)? && self.resolve(py).map(|_| true)?)
    }

    /// Asks for the operation to end without effect, which works until a message has matched.
    ///
    /// `wait` then either raises `CancelledError` or gives the result that the operation would have had.
    fn cancel(&self, py: Python<'_>) -> Result<()> {
        self.shared().with_state(py, |state| {
            if let Ok((worker, table)) = state.parts() {
                table.cancel(worker, self.id);
            }
            Ok(())
        })
    }

    /// Has `callback(request)` called once the operation has ended, with nobody waiting for it.
    ///
    /// It runs on a thread of the library's, or at once if the operation has ended already. Its exceptions are logged.
    fn add_done_callback(slf: &Bound<'_, Self>, callback: &Bound<'_, PyAny>) -> PyResult<()> {
        call_package!(slf.py(), _callbacks.add(&slf.get().worker, slf, callback)).map(drop)
    }

    fn __await__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __iter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    /// The task sleeps on a future that only tells it when to poll again. The result stays with the worker until the
    /// task runs, so a task that is cancelled in between has consumed no message.
    fn __next__(&self, py: Python<'_>) -> CallResult {
        if self.result.get().is_none()
            && !self.shared().with_state(py, |state| Ok(state.poll(self.id, false)))?
        {
            let future = call_package!(py, _asyncio.future_for(&self.worker, self.id));
            return Ok(future.inspect_err(|_| self.withdraw(py, true))?.unbind());
        }
        Err(PyStopIteration::new_err((self.result(py)?,)).into())
    }

    /// Part of the coroutine protocol.
    #[pyo3(signature = (value, /))]
    fn send(&self, value: &Bound<'_, PyAny>) -> CallResult {
        self.__next__(value.py())
    }

    /// Part of the coroutine protocol: it cancels and withdraws the operation, and raises the exception.
    #[pyo3(signature = (exception, value=None, traceback=None, /))]
    fn throw(
        &self,
        exception: Bound<'_, PyAny>,
        value: Option<Bound<'_, PyAny>>,
        traceback: Option<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        self.withdraw(exception.py(), true);
        let error = PyErr::from_value(value.unwrap_or_else(|| exception.clone()));
        if let Some(traceback) = traceback {
            error.set_traceback(exception.py(), Some(traceback.cast_into()?));
        }
        Err(error)
    }

    /// Part of the coroutine protocol: it cancels and withdraws the operation.
    fn close(&self, py: Python<'_>) {
        self.withdraw(py, true);
    }

    #[classmethod]
    #[pyo3(signature = (item, /))]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        item: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class.as_any(), item)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
        visit.call(&self.worker)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if large_messages::is_in_callback() && !self.shared().generation.is_inherited() {
            return self.shared().events.push(Event::Dropped(self.id));
        }
        Python::try_attach(|py| self.withdraw(py, false));
    }
}
