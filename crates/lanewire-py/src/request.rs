//! Starting operations, waiting for them, and their results.

use std::{
    sync::{Arc, OnceLock},
    thread::{self, ThreadId},
    time::{Duration, Instant},
};

use lanewire::{ErrorKind, NumberType};
use pyo3::{
    IntoPyObjectExt, PyTraverseError, PyVisit,
    exceptions::PyStopIteration,
    prelude::*,
    sync::PyOnceLock,
    types::{PyGenericAlias, PyType},
};

use crate::{
    arguments::{self, with_number},
    buffers::{Memory, sweep},
    claim::Claim,
    fault::{Fault, Result},
    group::Group,
    hub::State,
    inbox::Event,
    outcome::{Cargo, Load, Outcome},
    placing,
    process::SIGNAL_INTERVAL,
    table::{self, Id, Look},
    torus::{Halo, Torus},
    values::{Endpoint, Reply, Status},
    worker::Worker,
};

/// What a call gives: an operation's result, or its request.
pub type Answer = Result<Py<PyAny>>;

/// Whether a call waits for its operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Block,
    Start,
}

/// What an operation's result is made of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Its reply or its endpoint, if it has one.
    Plain,
    /// Its status, and its payload if it has one.
    Receive,
    /// The number in its buffer.
    Number(NumberType),
    /// Nothing, and the closing of the worker is no error.
    Serve,
}

impl Outcome {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn into_python(self, worker: &Bound<'_, Worker>, kind: Kind) -> Answer {
        match (self, kind) {
            (Self { result: Ok(Some(status)), cargo: Cargo::Lease(lease) }, Kind::Receive) => {
                lease.release(worker.py());
                Ok(worker.get().last_status.for_message(worker.py(), status)?.into_any())
            }
            (other, _) => other.into_python_slowly(worker, kind),
        }
    }

    #[inline(never)]
    fn into_python_slowly(self, worker: &Bound<'_, Worker>, kind: Kind) -> Answer {
        let py = worker.py();
        let status = match self.result {
            Ok(status) => status.map(Status),
            Err(Fault::Closed) if kind == Kind::Serve => None,
            Err(fault) => {
                // A truncated message has filled its buffer.
                if let Cargo::Lease(lease) = self.cargo {
                    lease.release(py);
                }
                return Err(fault);
            }
        };
        let status = status.filter(|_| kind == Kind::Receive);
        Ok(match self.cargo {
            Cargo::Nothing => status.into_py_any(py),
            Cargo::Lease(lease) => {
                let value = match kind {
                    Kind::Number(number) => {
                        with_number!(number, T => AsRef::<[T]>::as_ref(&lease)[0].into_py_any(py))
                    }
                    _ => status.into_py_any(py),
                };
                lease.release(py);
                value
            }
            Cargo::Payload(payload) => (status, Memory::of_payload(py, payload)?).into_py_any(py),
            Cargo::Reply(reply) => Reply::new(py, *reply)?.into_py_any(py),
            Cargo::Client(peer) | Cargo::Server(peer) => Endpoint(peer).into_py_any(py),
            Cargo::Claim(claim) => Claim::new(worker, *claim).into_py_any(py),
            Cargo::Group(group) => Group::new(worker, &group).into_py_any(py),
            Cargo::Torus(torus) => Torus::create(worker, *torus).map(Py::into_any),
            Cargo::Halo(halo) => Halo::new(worker, *halo).into_py_any(py),
        }?)
    }
}

/// Starts an operation. If it is to block and ends at once, no entry is made for it and the GIL is kept.
#[inline]
pub fn run<B: Load>(
    worker: &Bound<'_, Worker>,
    way: Way,
    kind: Kind,
    start: impl FnOnce(&mut lanewire::Worker) -> lanewire::Request<B> + Send,
) -> Answer {
    let (py, hub) = (worker.py(), &worker.get().hub);
    let begun = hub.enter(py, |state| {
        let (patience, (worker, table)) = (state.patience(), state.parts()?);
        let request = start(worker);
        // What came for the handlers goes first.
        let has_ended = way == Way::Block
            && hub.inbox.is_empty()
            && table::wait(worker, &request, patience)
            && hub.inbox.is_empty();
        Ok(if has_ended { Ok(Outcome::of(worker, request)) } else { Err(table.add(request)) })
    })?;
    match begun {
        Ok(outcome) => outcome.into_python(worker, kind),
        Err(id) => Request::new(worker, id, kind).answer(py, way, None),
    }
}

/// Starts a wait for which the library has no request. `limit` has the words for a blocking one that times out.
pub fn look(worker: &Bound<'_, Worker>, way: Way, look: Look, limit: Option<(Duration, &str)>) -> Answer {
    let kind = match look {
        Look::Message(_) | Look::Claim(_) => Kind::Receive,
        Look::Forever => Kind::Serve,
        _ => Kind::Plain,
    };
    let id = worker.get().hub.enter(worker.py(), |state| Ok(state.parts()?.1.add_look(look)))?;
    Request::new(worker, id, kind).answer(worker.py(), way, limit)
}

/// Waits until one of the entries has ended, and gives its index. Handlers run meanwhile, also those of signals.
pub fn wait_any(worker: &Bound<'_, Worker>, ids: &[Id], timeout: Option<Duration>) -> Result<Option<usize>> {
    let (py, hub) = (worker.py(), &worker.get().hub);
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    loop {
        let next_look = Instant::now() + SIGNAL_INTERVAL;
        let until = deadline.map_or(next_look, |deadline| deadline.min(next_look));
        let found = py.detach(|| hub.wait(ids, until));
        sweep(py);
        let found = found?;
        Worker::run_handlers(worker)?;
        // Raising now, and not once this call has returned, lets a receive give its message back.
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
    pub id: Id,
    kind: Kind,
    /// Whoever removes the table's entry sets it.
    result: OnceLock<Answer>,
    /// The thread that took the outcome. Finalisers may run on it before it has set the result.
    settler: OnceLock<ThreadId>,
}

impl Request {
    fn new(worker: &Bound<'_, Worker>, id: Id, kind: Kind) -> Self {
        Self { worker: worker.clone().unbind(), id, kind, result: OnceLock::new(), settler: OnceLock::new() }
    }

    fn hub(&self) -> &Arc<crate::hub::Hub> {
        &self.worker.get().hub
    }

    #[inline(never)]
    fn answer(self, py: Python<'_>, way: Way, limit: Option<(Duration, &str)>) -> Answer {
        if way == Way::Start {
            return Ok(self.into_py_any(py)?);
        }
        let fault = match (wait_any(self.worker.bind(py), &[self.id], limit.map(|limit| limit.0)), limit) {
            (Err(fault), _) => fault,
            (Ok(None), Some(_)) if self.kind == Kind::Serve => return Ok(py.None()),
            (Ok(None), Some((time, what))) => {
                Fault::own(ErrorKind::TimedOut, format!("{what} within {time:?}"))
            }
            (Ok(_), _) => return self.result(py),
        };
        self.withdraw(py, true);
        Err(fault)
    }

    /// The result of an operation that has ended. It is kept, and the buffer let go.
    pub fn settle(&self, py: Python<'_>) -> Result<&Answer> {
        loop {
            if let Some(result) = self.result.get() {
                return Ok(result);
            }
            if self.is_being_settled_here() {
                return Err(Fault::invalid(
                    "a finaliser cannot wait for the request that is letting go of its object; it has ended",
                ));
            }
            let note_thread = |_: &Outcome| _ = self.settler.set(thread::current().id());
            match self.hub().enter(py, |state| Ok(state.take(self.id).inspect(note_thread)))? {
                Some(outcome) => drop(self.result.set(outcome.into_python(self.worker.bind(py), self.kind))),
                // Another thread has the outcome, and needs the GIL to set the result.
                None => py.detach(thread::yield_now),
            }
        }
    }

    fn is_being_settled_here(&self) -> bool {
        self.settler.get().is_some_and(|&settler| settler == thread::current().id())
    }

    fn result(&self, py: Python<'_>) -> Answer {
        self.settle(py)?.as_ref().map(|value| value.clone_ref(py)).map_err(|fault| fault.clone_ref(py))
    }

    /// Whether it has ended, after one attempt that is as long as `time` says.
    fn attend(&self, py: Python<'_>, time: fn(&State) -> Option<Duration>) -> Result<bool> {
        if self.result.get().is_some() {
            return Ok(true);
        }
        let has_ended = self.hub().enter(py, |state| Ok(state.attend(self.id, time(state))))?;
        Worker::run_handlers(self.worker.bind(py)).map(|()| has_ended)
    }

    /// If it `abandons` the operation, that ends now. If not, a send goes on.
    fn withdraw(&self, py: Python<'_>, abandons: bool) {
        if self.result.get().is_some() {
            return;
        }
        let _ = self.hub().enter(py, |state| {
            if let Some((worker, table)) = state.parts().ok().filter(|_| abandons) {
                table.abandon(worker, self.id);
            }
            // Under the lock, as the buffer's finalisers run after it and may ask.
            if state.discard(self.id) {
                let _ = self.result.set(Err(Fault::withdrawn()));
            }
            // The worker lets go of the buffer in its next call, which must come before the user's next line.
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
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Answer {
        let timeout = arguments::timeout(timeout)?;
        if !(self.hub().inbox.is_empty() && self.attend(py, State::patience)?)
            && wait_any(self.worker.bind(py), &[self.id], timeout)?.is_none()
        {
            let text =
                format!("the request did not end within {:?}, and goes on", timeout.unwrap_or_default());
            return Err(Fault::own(ErrorKind::TimedOut, text));
        }
        self.result(py)
    }

    /// Makes progress, and says whether the operation has ended. `wait` then returns at once.
    fn test(&self, py: Python<'_>) -> Result<bool> {
        Ok(self.is_being_settled_here() || self.attend(py, |_| None)? && self.settle(py).map(|_| true)?)
    }

    /// Asks for the operation to end without effect, which works until a message has matched.
    ///
    /// `wait` then either raises `CancelledError` or gives the result that the operation would have had.
    fn cancel(&self, py: Python<'_>) -> Result<()> {
        self.hub().enter(py, |state| {
            if let Ok((worker, table)) = state.parts() {
                table.cancel(worker, self.id);
            }
            Ok(())
        })
    }

    fn __await__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __iter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    /// The task sleeps on a future that only says when to look again. The result stays with the worker until
    /// the task runs, so one that is cancelled in between has taken nothing.
    fn __next__(&self, py: Python<'_>) -> Answer {
        static FUTURE_FOR: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if self.result.get().is_none() && !self.hub().enter(py, |state| Ok(state.attend(self.id, None)))? {
            let future = (FUTURE_FOR.import(py, "lanewire._asyncio", "future_for"))
                .and_then(|future_for| future_for.call1((&self.worker, self.id)));
            return Ok(future.inspect_err(|_| self.withdraw(py, true))?.unbind());
        }
        Err(PyStopIteration::new_err((self.result(py)?,)).into())
    }

    /// Part of the coroutine protocol.
    #[pyo3(signature = (value, /))]
    fn send(&self, value: &Bound<'_, PyAny>) -> Answer {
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
        if placing::is_choosing() && !self.hub().generation.is_inherited() {
            return self.hub().inbox.push(Event::Dropped(self.id));
        }
        Python::try_attach(|py| self.withdraw(py, false));
    }
}
