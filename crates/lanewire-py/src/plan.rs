//! The classes `Plan` and `Queue`.
#![allow(unsafe_code)]

use std::{
    borrow::{Borrow, BorrowMut},
    mem,
    sync::{Arc, Mutex},
};

use lanewire::{Layout, NumberType, Part};
use pyo3::{PyTraverseError, PyVisit, exceptions::PyBufferError, prelude::*};

use crate::{
    arguments::{self, envelope, filter, with_number},
    buffers::{BufferAccess, HeldBuffer, release_dropped, why_not_whole_records},
    endpoint::{Peer, source_at},
    error::{CallError, Result},
    lock,
    methods::methods,
    outcome,
    process::check_not_inherited,
    region::{Counter, Remote},
    request::run,
    worker::Worker,
};

/// The library can add steps only to a plan's last queue, so they are collected here until the first run.
type Step = Box<dyn FnOnce(&mut lanewire::Queue<'_>) + Send>;

/// The buffers are declared last, so that they are dropped after the parts that point into them.
#[derive(Default)]
struct PlanState {
    /// Empty after the first run.
    queues: Vec<Vec<Step>>,
    plan: lanewire::Plan,
    buffers: Vec<HeldBuffer>,
    has_run: bool,
}

/// Holds the plan's state, except while a run owns it.
type Slot = Arc<Mutex<Option<PlanState>>>;

/// A plan's state while a request owns it. Dropping this returns the state to its slot, however the run ended.
struct RunningPlan(PlanState, Slot);

impl Borrow<lanewire::Plan> for RunningPlan {
    fn borrow(&self) -> &lanewire::Plan {
        &self.0.plan
    }
}

impl BorrowMut<lanewire::Plan> for RunningPlan {
    fn borrow_mut(&mut self) -> &mut lanewire::Plan {
        &mut self.0.plan
    }
}

impl Drop for RunningPlan {
    fn drop(&mut self) {
        *lock(&self.1) = Some(mem::take(&mut self.0));
    }
}

/// Puts, gets, atomics and messages, described once and run many times. `Worker.plan` makes one.
///
/// It keeps its buffers, and each run uses what they hold then. A run goes on while the program computes. If a
/// step fails, the others are withdrawn.
#[pyclass(module = "lanewire", frozen)]
pub struct Plan {
    worker: Py<Worker>,
    slot: Slot,
}

impl Plan {
    pub fn new(worker: Py<Worker>) -> Self {
        Self { worker, slot: Arc::new(Mutex::new(Some(PlanState::default()))) }
    }

    fn modify<T>(&self, change: impl FnOnce(&mut PlanState) -> T) -> Result<T> {
        check_not_inherited(self.worker.get().shared.generation)?;
        let mut slot = lock(&self.slot);
        let state = slot.as_mut().filter(|state| !state.has_run);
        state.map(change).ok_or_else(|| CallError::invalid("a plan cannot be changed once it has run"))
    }

    fn take_for_run(&self, py: Python<'_>) -> Result<RunningPlan> {
        let shared = &self.worker.get().shared;
        check_not_inherited(shared.generation)?;
        if lock(&self.slot).is_none() {
            // A run whose request was dropped may have ended by now.
            shared.progress(py)?;
        }
        let busy = || CallError::invalid("this plan has been started; wait for it before starting it again");
        let mut state = lock(&self.slot).take().ok_or_else(busy)?;
        for steps in mem::take(&mut state.queues) {
            let mut queue = state.plan.queue();
            steps.into_iter().for_each(|step| step(&mut queue));
        }
        state.has_run = true;
        Ok(RunningPlan(state, self.slot.clone()))
    }
}

methods! {
    impl Plan {
        /// Adds a queue. Each of its steps starts when the one before has completed; queues do not wait for
        /// each other.
        fn queue(slf: Py<Self>) -> Result<Queue> {
            let index = slf.get().modify(|state| {
                state.queues.push(Vec::new());
                state.queues.len() - 1
            })?;
            Ok(Queue { plan: slf, index })
        }

        fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
            visit.call(&self.worker)
        }
    }

    /// Runs every queue to its end. Time limits are the steps' own.
    #[pyo3(signature = ())]
    fn run, start_run(&self, py: Python<'_>) = |mode| {
        let running = self.take_for_run(py)?;
        run(self.worker.bind(py), mode, outcome::nothing, |worker| worker.start_plan(running))
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        if let Some(slot) = Arc::get_mut(&mut self.slot) {
            *slot = Mutex::default();
        }
        Python::try_attach(release_dropped);
    }
}

/// One queue of a `Plan`. Its calls add steps, which are like the `Worker`'s calls of the same names.
///
/// A buffer must be usable where it lies: no axis may run backwards, records must be whole, and numbers must be
/// contiguous and aligned.
#[pyclass(module = "lanewire", frozen)]
pub struct Queue {
    plan: Py<Plan>,
    index: usize,
}

impl Queue {
    fn add(&self, step: impl FnOnce(&mut lanewire::Queue<'_>) + Send + 'static) -> Result<()> {
        self.plan.get().modify(|state| state.queues[self.index].push(Box::new(step)))
    }

    fn worker<'py>(&self, py: Python<'py>) -> &Bound<'py, Worker> {
        self.plan.get().worker.bind(py)
    }

    fn register(&self, buffer: &Bound<'_, PyAny>, held: HeldBuffer, layout: Option<Layout>) -> Result<Part> {
        if held.has_fields() {
            let text = format!("a plan needs whole records, and {}", why_not_whole_records(buffer)?);
            return Err(PyBufferError::new_err(text).into());
        }
        if held.is_copy() {
            let text = "a plan cannot use this buffer where it lies: an axis runs backwards, or its \
                        numbers are strided or not aligned, or it is Arrow's ResizableBuffer";
            return Err(PyBufferError::new_err(text).into());
        }
        let layout = layout.unwrap_or(Layout::contiguous(0, held.len()));
        let (plan, start, len) = (self.plan.get(), held.start(), layout.extent());
        plan.modify(|state| state.buffers.push(held))?;
        // SAFETY: the plan keeps the `HeldBuffer` for longer than its steps, and the region has no key.
        let region = unsafe { plan.worker.get().context.get().0.register_raw(start, len) }?;
        Ok(region.part_laid_out(&layout)?)
    }

    fn part(&self, buffer: &Bound<'_, PyAny>, access: BufferAccess) -> Result<Part> {
        let (held, layout) = HeldBuffer::strided(buffer, access)?.into_parts();
        self.register(buffer, held, layout)
    }

    fn numbers(&self, buffer: &Bound<'_, PyAny>, access: BufferAccess) -> Result<(Part, NumberType)> {
        let (held, number) = HeldBuffer::numbers(buffer, access)?;
        Ok((self.register(buffer, held, None)?, number))
    }

    fn operands_and_results(
        &self,
        [operands, results]: [&Bound<'_, PyAny>; 2],
    ) -> Result<(Part, Part, NumberType)> {
        let (operands, number) = self.numbers(operands, BufferAccess::Read)?;
        match self.numbers(results, BufferAccess::Write)? {
            (results, same) if same == number => Ok((operands, results, number)),
            _ => Err(CallError::invalid("the operands and the results need the same dtype")),
        }
    }
}

#[pymethods]
impl Queue {
    /// Adds a put.
    #[pyo3(signature = (remote, buffer, *, timeout=None))]
    fn put(
        &self,
        py: Python<'_>,
        remote: &Remote,
        buffer: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (remote, part) = (remote.at(self.worker(py), timeout)?, self.part(buffer, BufferAccess::Read)?);
        self.add(|queue| _ = queue.put(remote, part))
    }

    /// Adds a get.
    #[pyo3(signature = (remote, buffer, *, timeout=None))]
    fn get(
        &self,
        py: Python<'_>,
        remote: &Remote,
        buffer: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (remote, part) = (remote.at(self.worker(py), timeout)?, self.part(buffer, BufferAccess::Write)?);
        self.add(|queue| _ = queue.get(remote, part))
    }

    /// Adds an accumulate.
    #[pyo3(signature = (remote, operation, operands, *, timeout=None))]
    fn accumulate(
        &self,
        py: Python<'_>,
        remote: &Remote,
        operation: &str,
        operands: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (remote, operation) = (remote.at(self.worker(py), timeout)?, arguments::operation(operation)?);
        let (part, number) = self.numbers(operands, BufferAccess::Read)?;
        self.add(move |queue| with_number!(number, T => _ = queue.accumulate::<T>(remote, operation, part)))
    }

    /// Adds a fetching atomic on an array of up to 8 KiB. `results` gets the numbers that were there.
    #[pyo3(signature = (remote, operation, operands, results, *, timeout=None))]
    fn fetch(
        &self,
        py: Python<'_>,
        remote: &Remote,
        operation: &str,
        operands: &Bound<'_, PyAny>,
        results: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (remote, operation) = (remote.at(self.worker(py), timeout)?, arguments::operation(operation)?);
        let (from, into, number) = self.operands_and_results([operands, results])?;
        self.add(move |queue| with_number!(number, T => _ = queue.fetch::<T>(remote, operation, from, into)))
    }

    /// Adds a compare-and-swap on an array. The operands are all the expected numbers, and then all the new ones.
    #[pyo3(signature = (remote, operands, results, *, timeout=None))]
    fn compare_swap(
        &self,
        py: Python<'_>,
        remote: &Remote,
        operands: &Bound<'_, PyAny>,
        results: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (remote, (from, into, number)) =
            (remote.at(self.worker(py), timeout)?, self.operands_and_results([operands, results])?);
        self.add(move |queue| with_number!(number, T => _ = queue.compare_swap::<T>(remote, from, into)))
    }

    /// Adds a tagged send.
    #[pyo3(signature = (peer, tag, buffer, *, channel=0, data=None, level="local", timeout=None))]
    fn send(
        &self,
        py: Python<'_>,
        peer: Peer,
        tag: u64,
        buffer: &Bound<'_, PyAny>,
        channel: u16,
        data: Option<u64>,
        level: &str,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (peer, envelope) =
            (peer.at(self.worker(py))?, envelope(tag, channel, data, arguments::level(level)?, timeout)?);
        let part = self.part(buffer, BufferAccess::Read)?;
        self.add(move |queue| _ = queue.send(peer, envelope, part))
    }

    /// Adds a tagged receive.
    #[pyo3(signature = (tag, buffer, *, source=None, mask=None, channel=0, timeout=None))]
    fn recv(
        &self,
        py: Python<'_>,
        tag: Option<u64>,
        buffer: &Bound<'_, PyAny>,
        source: Option<Peer>,
        mask: Option<u64>,
        channel: u16,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (filter, part) = (
            filter(tag, source_at(source, self.worker(py))?, mask, channel, timeout)?,
            self.part(buffer, BufferAccess::Write)?,
        );
        self.add(move |queue| _ = queue.recv(filter, part))
    }

    /// Adds a wait until a counter is at least `value`. With `each_run`, the n-th run waits for n times that.
    #[pyo3(signature = (counter, value, *, each_run=false, source=None, timeout=None))]
    fn wait_counter(
        &self,
        py: Python<'_>,
        counter: &Counter,
        value: u64,
        each_run: bool,
        source: Option<Peer>,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (counter, until) =
            (counter.0.clone(), arguments::until(value, source_at(source, self.worker(py))?, timeout)?);
        self.add(move |queue| {
            _ = if each_run {
                queue.wait_counter_each(&counter, until)
            } else {
                queue.wait_counter(&counter, until)
            }
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
        visit.call(&self.plan)
    }
}
