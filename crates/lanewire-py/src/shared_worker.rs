//! Shares one worker among Python's threads and an event loop.
//!
//! Blocked threads use the leader/followers pattern. The leader holds the worker's lock, sleeps in the library, and
//! drains its completion queue. Followers are parked until the leader wakes them. A thread that needs the
//! lock only briefly counts itself in `lock_waiters` and wakes the leader, which then releases the lock.

use std::{
    io, mem,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError,
        atomic::{AtomicUsize, Ordering},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use lanewire::{EventFd, ForkGeneration, Job, Waker, Worker};
use pyo3::prelude::*;

use crate::{
    buffers::release_dropped,
    error::{CallError, Result, ensure},
    events::EventQueue,
    large_messages, lock, process,
    table::{Operation, OperationId, OperationTable},
};

/// How long the event loop follows long transfers at a time, and after how long a pause in them it gives up.
const FOLLOW_SLICE: Duration = Duration::from_millis(2);
const FOLLOW_PAUSE: Duration = Duration::from_micros(200);

pub struct SharedWorker {
    state: Mutex<State>,
    lock_waiters: AtomicUsize,
    no_lock_waiters: Condvar,
    waker: Waker,
    pub events: Arc<EventQueue>,
    pub generation: ForkGeneration,
}

pub enum WorkerOrJob {
    Worker(Worker),
    Job(Job),
}

#[derive(Default)]
pub struct State {
    /// `None` once the worker is closed.
    inner: Option<WorkerOrJob>,
    pub table: OperationTable,
    has_leader: bool,
    followers: Vec<(Thread, Vec<OperationId>)>,
    loop_wakeup: Option<LoopWakeup>,
}

/// An eventfd that the event loop watches beside the worker's descriptor. It is unreadable only while the worker is
/// armed. Any other call disarms the worker, and so must make the loop run again.
struct LoopWakeup {
    descriptor: EventFd,
    is_readable: bool,
}

impl WorkerOrJob {
    #[inline]
    pub fn worker(&mut self) -> &mut Worker {
        match self {
            Self::Worker(worker) => worker,
            Self::Job(job) => job,
        }
    }

    pub fn close(self) -> lanewire::Result<()> {
        match self {
            Self::Worker(worker) => worker.close(),
            Self::Job(job) => job.close(),
        }
    }
}

impl SharedWorker {
    pub fn new(mut inner: WorkerOrJob, events: Arc<EventQueue>) -> Arc<Self> {
        let waker = inner.worker().waker();
        let state = Mutex::new(State { inner: Some(inner), ..State::default() });
        let (lock_waiters, generation) = (AtomicUsize::new(0), ForkGeneration::current());
        Arc::new(Self { state, lock_waiters, no_lock_waiters: Condvar::new(), waker, events, generation })
    }

    /// Fails if this thread must not take the lock: in a forked child, or in a placement callback.
    #[inline]
    fn check(&self) -> Result<()> {
        process::check_not_inherited(self.generation).and_then(|()| large_messages::check_not_in_callback())
    }

    #[inline]
    fn try_lock(&self) -> Option<MutexGuard<'_, State>> {
        match self.state.try_lock() {
            Ok(state) => Some(state),
            // A panic must not keep the worker from being closed.
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    fn lock_waking_leader(&self) -> MutexGuard<'_, State> {
        self.try_lock().unwrap_or_else(|| {
            // The leader reads this count under the lock, so it either sees the increment or is woken.
            self.lock_waiters.fetch_add(1, Ordering::SeqCst);
            self.waker.wake();
            let state = lock(&self.state);
            if self.lock_waiters.fetch_sub(1, Ordering::SeqCst) == 1 {
                self.no_lock_waiters.notify_one();
            }
            state
        })
    }

    /// Runs `work`, which must be quick, under the lock. It keeps the GIL unless it has to wait for the lock.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn with_state<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut State) -> Result<T> + Send,
    ) -> Result<T> {
        let result = match self.try_state()? {
            Some(mut state) => work(&mut state),
            None => self.with_state_contended(py, work),
        };
        release_dropped(py);
        result
    }

    /// Takes the lock if it is free. The caller must call [`release_dropped`] once it has released the lock.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn try_state(&self) -> Result<Option<MutexGuard<'_, State>>> {
        self.check()?;
        let mut state = self.try_lock();
        state.as_deref_mut().map(State::wake_event_loop);
        Ok(state)
    }

    #[cold]
    #[inline(never)]
    fn with_state_contended<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut State) -> Result<T> + Send,
    ) -> Result<T> {
        py.detach(|| self.with_state_detached(work))
    }

    /// Runs `work` under the lock. The caller must have released the GIL.
    pub fn with_state_detached<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.check()?;
        work(self.lock_waking_leader().wake_event_loop())
    }

    /// Waits until one of the operations has ended, and returns its index. Returns `None` at `until`, and when
    /// handlers are due to run. The caller must have released the GIL.
    pub fn wait(&self, ids: &[OperationId], until: Instant) -> Result<Option<usize>> {
        self.check()?;
        let (mut state, mut leads) = (self.lock_waking_leader(), false);
        let result = loop {
            if leads || !state.has_leader {
                (leads, state.has_leader) = (true, true);
                if let Err(error) = state.take_completions() {
                    break Err(error);
                }
            }
            if let Some(index) = ids.iter().position(|&id| state.table.has_ended(id)) {
                break Ok(Some(index));
            }
            let left = until.saturating_duration_since(Instant::now());
            if self.events.needs_dispatch() || left.is_zero() {
                break Ok(None);
            } else if !leads {
                let this = thread::current();
                state.followers.push((this.clone(), ids.to_vec()));
                drop(state);
                thread::park_timeout(left);
                state = self.lock_waking_leader();
                state.followers.retain(|(follower, _)| follower.id() != this.id());
            } else if self.lock_waiters.load(Ordering::SeqCst) != 0 {
                state =
                    self.no_lock_waiters.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
            } else if let Err(error) =
                state.worker().and_then(|worker| Ok(worker.wait_for_activity(Some(left))?))
            {
                break Err(error);
            }
        };
        state.has_leader &= !leads;
        if let Some((next, _)) = state.followers.first().filter(|_| !state.has_leader) {
            next.unpark();
        }
        state.wake_event_loop();
        result
    }

    /// Makes one turn of progress, in which the worker handles dropped requests and expired deadlines. It also wakes
    /// the leader and the event loop.
    pub fn progress(&self, py: Python<'_>) -> Result<()> {
        self.with_state(py, |state| {
            let _ = state.worker().map(Worker::progress);
            Ok(())
        })
    }

    /// Ends all waits. The first caller gets the worker, and must close it.
    pub fn begin_close(&self, py: Python<'_>) -> Result<Option<WorkerOrJob>> {
        self.with_state(py, |state| Ok(state.take_inner().inspect(|_| self.events.clear())))
    }

    /// Delivers what was sent, and releases the worker.
    pub fn close(&self, py: Python<'_>) -> Result<()> {
        let Some(inner) = self.begin_close(py)? else { return Ok(()) };
        Ok(process::interruptibly(py, move || inner.close())??)
    }
}

impl State {
    #[inline]
    fn wake_event_loop(&mut self) -> &mut Self {
        if let Some(loop_wakeup) = &mut self.loop_wakeup
            && !mem::replace(&mut loop_wakeup.is_readable, true)
        {
            loop_wakeup.descriptor.notify();
        }
        self
    }

    #[inline]
    pub fn worker(&mut self) -> Result<&mut Worker> {
        self.parts().map(|(worker, _)| worker)
    }

    #[inline]
    pub fn parts(&mut self) -> Result<(&mut Worker, &mut OperationTable)> {
        match &mut self.inner {
            Some(inner) => Ok((inner.worker(), &mut self.table)),
            None => Err(CallError::Closed),
        }
    }

    pub fn job(&mut self) -> Result<&mut Job> {
        if let Some(WorkerOrJob::Job(job)) = &mut self.inner { Ok(job) } else { Err(CallError::Closed) }
    }

    fn take_inner(&mut self) -> Option<WorkerOrJob> {
        let mut inner = self.inner.take()?;
        self.table.close(inner.worker());
        self.wake_waiters();
        Some(inner)
    }

    /// Takes the worker out, so that a job can be made of it.
    pub fn take_worker_for_job(&mut self) -> Result<Worker> {
        ensure!(self.job().is_err(), "this worker is a job already");
        ensure!(self.is_closed() || self.table.is_empty(), "this worker still has requests");
        if let Some(WorkerOrJob::Worker(worker)) = self.take_inner() {
            Ok(worker)
        } else {
            Err(CallError::Closed)
        }
    }

    pub fn is_closed(&self) -> bool {
        self.inner.is_none()
    }

    /// Whether a thread may spin before it releases the GIL, which can take milliseconds to get back from a busy
    /// thread. While there is a leader, spinning would only keep the lock from it.
    #[inline]
    pub fn may_spin(&self) -> bool {
        !self.has_leader
    }

    fn take_completions(&mut self) -> Result<()> {
        let result = self.parts().map_or(Ok(()), |(worker, table)| table.take_completions(worker));
        self.wake_waiters();
        Ok(result?)
    }

    fn wake_waiters(&mut self) {
        for (follower, _) in
            self.followers.iter().filter(|(_, ids)| ids.iter().any(|&id| self.table.has_ended(id)))
        {
            follower.unpark();
        }
        if !self.table.to_wake.is_empty() {
            self.wake_event_loop();
        }
    }

    /// Makes progress, with `spins` for a moment. Returns whether the operation has ended.
    pub fn poll(&mut self, id: OperationId, spins: bool) -> bool {
        let spins = spins && self.may_spin();
        if let Ok((worker, table)) = self.parts() {
            table.test(worker, id, spins);
        }
        self.table.has_ended(id)
    }

    /// Removes an operation that has ended, and collects its result. `None` if it has been removed already.
    pub fn take(&mut self, id: OperationId) -> Option<Box<dyn Operation>> {
        let mut operation = self.table.remove(id)?;
        if let Ok(worker) = self.worker() {
            operation.collect(worker);
        }
        Some(operation)
    }

    /// Removes an operation whose result nobody wants, and with `abandons` ends it now. Returns false if it had been
    /// removed already.
    pub fn discard(&mut self, id: OperationId, abandons: bool) -> bool {
        let Some(mut operation) = self.table.remove(id) else { return false };
        if abandons && let Ok(worker) = self.worker() {
            operation.abandon(worker);
        }
        true
    }

    /// Duplicates of the descriptors that an event loop must watch. Any thread may close the originals, and the loop
    /// would then watch numbers that have been reused.
    pub fn descriptors(&mut self) -> Result<[OwnedFd; 2]> {
        let failed = |cause: io::Error| {
            CallError::new(
                lanewire::ErrorKind::System,
                format!("cannot make a descriptor for the event loop: {cause}"),
            )
        };
        let own = self.worker()?.descriptor()?.try_clone_to_owned().map_err(failed)?;
        let loop_wakeup = match &mut self.loop_wakeup {
            Some(loop_wakeup) => loop_wakeup,
            absent => {
                absent.insert(LoopWakeup { descriptor: EventFd::new().map_err(failed)?, is_readable: false })
            }
        };
        let wakeup = loop_wakeup.descriptor.as_fd().try_clone_to_owned().map_err(failed)?;
        self.wake_event_loop();
        Ok([own, wakeup])
    }

    /// Makes progress for as long as data moves and the event loop has nothing to hear of, within one time slice. A turn of
    /// the loop for each piece of a long message would cost as much as its copy, and would have to wait for the GIL.
    pub fn follow_transfers(&mut self, events: &EventQueue) -> Result<()> {
        let end = Instant::now() + FOLLOW_SLICE;
        let mut is_moving = !self.is_closed() && self.worker()?.progress()?;
        while is_moving && Instant::now() < end {
            self.take_completions()?;
            is_moving = self.may_sleep(events) && self.worker()?.wait_for_activity(Some(FOLLOW_PAUSE))?;
        }
        Ok(())
    }

    /// Whether the event loop has no task to wake and no handler to run.
    fn may_sleep(&self, events: &EventQueue) -> bool {
        self.table.to_wake.is_empty() && !events.needs_dispatch()
    }

    /// Makes progress for the event loop, and returns the awaited operations that have ended. If there are none, the
    /// loop is about to sleep, so this arms the worker.
    pub fn turn(&mut self, events: &EventQueue) -> Result<Vec<OperationId>> {
        if !self.is_closed() {
            self.worker()?.progress()?;
            self.take_completions()?;
            if self.may_sleep(events)
                && self.worker()?.arm()?
                && self.may_sleep(events)
                && let Some(loop_wakeup) = &mut self.loop_wakeup
            {
                loop_wakeup.descriptor.clear();
                loop_wakeup.is_readable = false;
            }
        }
        Ok(mem::take(&mut self.table.to_wake))
    }
}
