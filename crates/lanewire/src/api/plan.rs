//! Transfers that are described once and started many times.
#![allow(unsafe_code)]

use std::borrow::BorrowMut;

use super::{Counter, Part, Request, Until, Worker};
use crate::{
    error::Result,
    memory::{Number, Operation, Span},
    message::{Endpoint, Envelope, Filter},
    protocol::{Destination, Engine, OpId, Program, Task, TaskBody},
    redaction::impl_debug,
    region::Remote,
    wire::access::Action,
};

/// Puts, gets, atomics and messages, described once and started many times without allocating.
///
/// Steps are added to queues. Within a queue, each step starts when the one before it has completed. Queues
/// run independently of each other. A plan makes progress while the program computes. If a step fails, the
/// other steps are cancelled.
///
/// ```
/// # use lanewire::{Plan, Remote, Rights};
/// # let context = lanewire::Context::builder().transports("shm").build()?;
/// # let mut worker = context.worker()?;
/// # let peer = worker.connect(&worker.address())?;
/// let (field, landed) = (context.allocate(2048)?, context.counter()?);
/// # let (key, counter_key) = (field.key(.., Rights::ALL)?, landed.key());
/// let mut plan = Plan::new();
/// plan.queue().put(Remote::at(peer, key, 1024).counter(counter_key), field.part(..1024)?);
/// plan.queue().wait_counter_each(&landed, 1024);
///
/// for _ in 0..10 {
///     worker.run_plan(&mut plan)?;
/// }
/// assert_eq!(landed.value()?, 10 * 1024);
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Default)]
pub struct Plan(Box<Contents>);

#[derive(Default)]
struct Contents {
    program: Program,
    /// Keeps alive the memory that the program's spans point into.
    parts: Vec<Part>,
}

/// One queue of a [`Plan`], to which steps are added.
pub struct Queue<'a>(&'a mut Contents);

impl Plan {
    /// A plan without steps.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a queue.
    pub fn queue(&mut self) -> Queue<'_> {
        self.0.program.add_queue();
        Queue(&mut self.0)
    }

    fn rewind(&mut self) -> Result<&mut Program> {
        self.0.parts.iter().try_for_each(Part::check_process)?;
        self.0.program.rewind()?;
        Ok(&mut self.0.program)
    }
}

impl Queue<'_> {
    fn keep(&mut self, part: Part) -> Span {
        // SAFETY: the plan keeps the part. One that was inherited across a fork has no span, and fails `rewind`.
        let span = unsafe { part.span() }.unwrap_or(Span::EMPTY);
        self.0.parts.push(part);
        span
    }

    fn add(&mut self, step: impl Fn(&mut Engine, u64) -> OpId + Send + 'static) -> &mut Self {
        self.0.program.add_step(step);
        self
    }

    fn add_put(&mut self, remote: Remote, action: Action, from: Part) -> &mut Self {
        let source = self.keep(from);
        self.add(move |engine, _| engine.start_put(&remote, action, source.clone(), true))
    }

    fn add_get(&mut self, remote: Remote, action: Action, operands: Option<Part>, into: Part) -> &mut Self {
        let (operands, sink) = (operands.map_or(Span::EMPTY, |part| self.keep(part)), self.keep(into));
        self.add(move |engine, _| engine.start_get(&remote, action, operands.clone(), sink.clone(), true))
    }

    /// Adds a put.
    pub fn put(&mut self, remote: Remote, from: Part) -> &mut Self {
        self.add_put(remote, Action::Copy, from)
    }

    /// Adds a get.
    pub fn get(&mut self, remote: Remote, into: Part) -> &mut Self {
        self.add_get(remote, Action::Copy, None, into)
    }

    /// Adds an accumulate of numbers of type `T`.
    pub fn accumulate<T: Number>(
        &mut self,
        remote: Remote,
        operation: Operation,
        operands: Part,
    ) -> &mut Self {
        self.add_put(remote, Action::Combine(operation, T::TYPE), operands)
    }

    /// Adds a fetching atomic on up to 8 KiB of numbers of type `T`.
    pub fn fetch<T: Number>(
        &mut self,
        remote: Remote,
        operation: Operation,
        operands: Part,
        results: Part,
    ) -> &mut Self {
        self.add_get(remote, Action::Combine(operation, T::TYPE), Some(operands), results)
    }

    /// Adds a compare-and-swap. The operands are all the expected values, and then all the new ones.
    pub fn compare_swap<T: Number>(&mut self, remote: Remote, operands: Part, results: Part) -> &mut Self {
        self.add_get(remote, Action::CompareSwap(T::TYPE), Some(operands), results)
    }

    /// Adds a tagged send.
    pub fn send(&mut self, to: Endpoint, envelope: impl Into<Envelope>, from: Part) -> &mut Self {
        let (envelope, source) = (envelope.into(), self.keep(from));
        self.add(move |engine, _| engine.start_tagged(to, &envelope, source.clone()))
    }

    /// Adds a tagged receive.
    pub fn recv(&mut self, filter: impl Into<Filter>, into: Part) -> &mut Self {
        let (filter, sink) = (filter.into(), self.keep(into));
        self.add(move |engine, _| engine.start_receive(&filter, Destination::Span(sink.clone())))
    }

    /// Adds a wait until a counter has reached a value.
    pub fn wait_counter(&mut self, counter: &Counter, until: impl Into<Until>) -> &mut Self {
        self.add_wait(counter, until.into(), false)
    }

    /// Adds a wait for a counter that grows by the same amount in each run: the plan's n-th run waits for n
    /// times the value. Once a run has failed or been cancelled, the count is lost, and further runs fail with
    /// `InvalidInput`.
    pub fn wait_counter_each(&mut self, counter: &Counter, until: impl Into<Until>) -> &mut Self {
        self.0.program.count_runs();
        self.add_wait(counter, until.into(), true)
    }

    /// With `grows`, the n-th run waits for n times the value.
    fn add_wait(&mut self, counter: &Counter, until: Until, grows: bool) -> &mut Self {
        let (view, Until { value, from, timeout }) = (counter.local_counter.view(), until);
        self.add(move |engine, run| {
            engine.start_watch(&view, value.saturating_mul(if grows { run } else { 1 }), from, timeout)
        })
    }
}

impl_debug!(Plan, |self| { .. });

impl_debug!(Queue<'_>, |self| { .. });

impl Worker {
    /// Runs a plan to completion.
    pub fn run_plan(&mut self, plan: &mut Plan) -> Result<()> {
        self.enter()?.run_task(plan.rewind()?, None)
    }

    /// Starts a plan, or any owner of one. The request's status has the number of bytes that the steps
    /// transferred.
    pub fn start_plan<P: BorrowMut<Plan> + Send + 'static>(&mut self, plan: P) -> Request<P> {
        Request::try_start(self.enter(), plan, |guard, plan| {
            let program = P::borrow_mut(plan).rewind()?;
            Ok(match guard.engine.guarded(|engine| program.advance(engine, true)) {
                Some(result) => guard.engine.core.task_ended(result),
                // SAFETY: the request keeps the plan in place.
                None => guard.engine.start_task(unsafe { TaskBody::lent(program) }, None),
            })
        })
    }
}
