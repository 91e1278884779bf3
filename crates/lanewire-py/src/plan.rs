//! The classes `Plan` and `Queue`.
#![allow(unsafe_code)]

use std::{
    borrow::{Borrow, BorrowMut},
    mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use lanewire::{Layout, NumberType, Part};
use pyo3::{PyTraverseError, PyVisit, exceptions::PyBufferError, prelude::*};

use crate::{
    arguments::{self, Sending, filter, with_number},
    buffers::{Access, Lease, sweep, why_not_whole_records},
    fault::{Fault, Result},
    methods::methods,
    outcome::{Cargo, Load},
    region::{Counter, Remote},
    request::{Kind, run},
    values::Endpoint,
    worker::Worker,
};

/// The library adds only to a plan's last queue, so steps wait here until the first run.
type Step = Box<dyn FnOnce(&mut lanewire::Queue<'_>) + Send>;

/// The leases come last, so that they outlive the parts that are made of them.
#[derive(Default)]
struct Contents {
    /// Until the first run.
    queues: Vec<Vec<Step>>,
    plan: lanewire::Plan,
    leases: Vec<Lease>,
    has_run: bool,
}

/// Empty while a run has the contents.
#[derive(Clone)]
struct Slot(Arc<Mutex<Option<Contents>>>);

impl Slot {
    fn lock(&self) -> MutexGuard<'_, Option<Contents>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The contents, as a request owns them. They return to their slot however that ends.
struct Loan(Contents, Slot);

impl Borrow<lanewire::Plan> for Loan {
    fn borrow(&self) -> &lanewire::Plan {
        &self.0.plan
    }
}

impl BorrowMut<lanewire::Plan> for Loan {
    fn borrow_mut(&mut self) -> &mut lanewire::Plan {
        &mut self.0.plan
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        *self.1.lock() = Some(mem::take(&mut self.0));
    }
}

impl Load for Loan {
    fn into_cargo(self) -> Cargo {
        Cargo::Nothing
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
        Self { worker, slot: Slot(Arc::new(Mutex::new(Some(Contents::default())))) }
    }

    fn describe<T>(&self, change: impl FnOnce(&mut Contents) -> T) -> Result<T> {
        self.worker.get().hub.generation.check()?;
        let mut slot = self.slot.lock();
        let contents = slot.as_mut().filter(|contents| !contents.has_run);
        contents.map(change).ok_or_else(|| Fault::invalid("a plan cannot be changed once it has run"))
    }

    fn lend(&self, py: Python<'_>) -> Result<Loan> {
        let hub = &self.worker.get().hub;
        hub.generation.check()?;
        if self.slot.lock().is_none() {
            // A run whose request was dropped may have ended by now.
            hub.catch_up(py)?;
        }
        let busy = || Fault::invalid("this plan has been started; wait for it before starting it again");
        let mut contents = self.slot.lock().take().ok_or_else(busy)?;
        for steps in mem::take(&mut contents.queues) {
            let mut queue = contents.plan.queue();
            steps.into_iter().for_each(|step| step(&mut queue));
        }
        contents.has_run = true;
        Ok(Loan(contents, self.slot.clone()))
    }
}

methods! {
    impl Plan {
        /// Adds a queue. Each of its steps starts when the one before has completed; queues do not wait for
        /// each other.
        fn queue(slf: Py<Self>) -> Result<Queue> {
            let index = slf.get().describe(|contents| {
                contents.queues.push(Vec::new());
                contents.queues.len() - 1
            })?;
            Ok(Queue { plan: slf, index })
        }

        fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
            visit.call(&self.worker)
        }
    }

    /// Runs every queue to its end. Time limits are the steps' own.
    #[pyo3(signature = ())]
    fn run, start_run(&self, py: Python<'_>) = |way| {
        let loan = self.lend(py)?;
        run(self.worker.bind(py), way, Kind::Plain, |worker| worker.start_plan(loan))
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        if let Some(slot) = Arc::get_mut(&mut self.slot.0) {
            *slot = Mutex::default();
        }
        Python::try_attach(sweep);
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
        self.plan.get().describe(|contents| contents.queues[self.index].push(Box::new(step)))
    }

    fn keep(&self, buffer: &Bound<'_, PyAny>, lease: Lease, layout: Option<Layout>) -> Result<Part> {
        if lease.has_fields() {
            let text = format!("a plan needs whole records, and {}", why_not_whole_records(buffer)?);
            return Err(PyBufferError::new_err(text).into());
        }
        if lease.is_copy() {
            let text = "a plan cannot use this buffer where it lies: an axis runs backwards, or its \
                        numbers are strided or not aligned";
            return Err(PyBufferError::new_err(text).into());
        }
        let layout = layout.unwrap_or(Layout::contiguous(0, lease.len()));
        let (plan, start, len) = (self.plan.get(), lease.start(), layout.extent());
        plan.describe(|contents| contents.leases.push(lease))?;
        // SAFETY: the plan keeps the lease for longer than its steps, and the region has no key.
        let region = unsafe { plan.worker.get().context.get().0.register_raw(start, len) }?;
        Ok(region.part_laid_out(&layout)?)
    }

    fn part(&self, buffer: &Bound<'_, PyAny>, access: Access) -> Result<Part> {
        let (lease, layout) = Lease::scattered(buffer, access)?.into_parts();
        self.keep(buffer, lease, layout)
    }

    fn numbers(&self, buffer: &Bound<'_, PyAny>, access: Access) -> Result<(Part, NumberType)> {
        let (lease, number) = Lease::numbers(buffer, access)?;
        Ok((self.keep(buffer, lease, None)?, number))
    }

    fn operands_and_results(
        &self,
        [operands, results]: [&Bound<'_, PyAny>; 2],
    ) -> Result<(Part, Part, NumberType)> {
        let (operands, number) = self.numbers(operands, Access::Read)?;
        match self.numbers(results, Access::Write)? {
            (results, same) if same == number => Ok((operands, results, number)),
            _ => Err(Fault::invalid("the operands and the results need the same dtype")),
        }
    }
}

#[pymethods]
impl Queue {
    /// Adds a put.
    #[pyo3(signature = (remote, buffer, *, timeout=None))]
    fn put(&self, remote: &Remote, buffer: &Bound<'_, PyAny>, timeout: Option<f64>) -> Result<()> {
        let (remote, part) = (remote.within(timeout)?, self.part(buffer, Access::Read)?);
        self.add(|queue| _ = queue.put(remote, part))
    }

    /// Adds a get.
    #[pyo3(signature = (remote, buffer, *, timeout=None))]
    fn get(&self, remote: &Remote, buffer: &Bound<'_, PyAny>, timeout: Option<f64>) -> Result<()> {
        let (remote, part) = (remote.within(timeout)?, self.part(buffer, Access::Write)?);
        self.add(|queue| _ = queue.get(remote, part))
    }

    /// Adds an accumulate.
    #[pyo3(signature = (remote, operation, operands, *, timeout=None))]
    fn accumulate(
        &self,
        remote: &Remote,
        operation: &str,
        operands: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (remote, operation) = (remote.within(timeout)?, arguments::operation(operation)?);
        let (part, number) = self.numbers(operands, Access::Read)?;
        self.add(move |queue| with_number!(number, T => _ = queue.accumulate::<T>(remote, operation, part)))
    }

    /// Adds a fetching atomic on an array of up to 8 KiB. `results` gets the numbers that were there.
    #[pyo3(signature = (remote, operation, operands, results, *, timeout=None))]
    fn fetch(
        &self,
        remote: &Remote,
        operation: &str,
        operands: &Bound<'_, PyAny>,
        results: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (remote, operation) = (remote.within(timeout)?, arguments::operation(operation)?);
        let (from, into, number) = self.operands_and_results([operands, results])?;
        self.add(move |queue| with_number!(number, T => _ = queue.fetch::<T>(remote, operation, from, into)))
    }

    /// Adds a compare-and-swap on an array. The operands are all the expected numbers, and then all the new ones.
    #[pyo3(signature = (remote, operands, results, *, timeout=None))]
    fn compare_swap(
        &self,
        remote: &Remote,
        operands: &Bound<'_, PyAny>,
        results: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (remote, (from, into, number)) =
            (remote.within(timeout)?, self.operands_and_results([operands, results])?);
        self.add(move |queue| with_number!(number, T => _ = queue.compare_swap::<T>(remote, from, into)))
    }

    /// Adds a tagged send.
    #[pyo3(signature = (peer, tag, buffer, *, channel=0, data=None, level="local", timeout=None))]
    fn send(
        &self,
        peer: &Endpoint,
        tag: u64,
        buffer: &Bound<'_, PyAny>,
        channel: u16,
        data: Option<u64>,
        level: &str,
        timeout: Option<f64>,
    ) -> Result<()> {
        let Sending { peer, envelope, .. } = Sending::new(peer, tag, channel, data, level, timeout)?;
        let part = self.part(buffer, Access::Read)?;
        self.add(move |queue| _ = queue.send(peer, envelope, part))
    }

    /// Adds a tagged receive.
    #[pyo3(signature = (tag, buffer, *, source=None, mask=None, channel=0, timeout=None))]
    fn recv(
        &self,
        tag: Option<u64>,
        buffer: &Bound<'_, PyAny>,
        source: Option<&Endpoint>,
        mask: Option<u64>,
        channel: u16,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (filter, part) =
            (filter(tag, source, mask, channel, timeout)?, self.part(buffer, Access::Write)?);
        self.add(move |queue| _ = queue.recv(filter, part))
    }

    /// Adds a wait until a counter is at least `value`. With `each_run`, the n-th run waits for n times that.
    #[pyo3(signature = (counter, value, *, each_run=false, source=None, timeout=None))]
    fn wait_counter(
        &self,
        counter: &Counter,
        value: u64,
        each_run: bool,
        source: Option<&Endpoint>,
        timeout: Option<f64>,
    ) -> Result<()> {
        let (counter, until) = (counter.0.clone(), arguments::until(value, source, timeout)?);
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
