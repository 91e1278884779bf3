//! The lock around a shared worker, and the rules that keep user code from deadlocking on it.
//!
//! Wakers run, and buffers are dropped, only after the lock is released. Code that must run under the lock,
//! such as a handler, never takes a second one, not even another worker's. It queues a deferred call for that
//! lock's next holder instead.

use std::{
    cell::{Cell, RefCell},
    hint, mem,
    ops::{Deref, DerefMut},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, TryLockError,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    task::Waker,
    thread,
};

use super::{lifecycle::Lifecycle, state::LockedState};
use crate::{
    api::Context,
    error::{Error, Result},
    os::{fork::Generation, poller::EventFd},
    wire::address::Address,
};

/// How long a thread that keeps retaking the lock spins to let waiting threads take it, before it yields its
/// core.
const YIELD_SPINS: u32 = 100;

thread_local! {
    static HOLDS_A_LOCK: Cell<bool> = const { Cell::new(false) };
    /// Workers that have deferred calls but no driver. This thread locks each of them after it has released
    /// its current lock, which runs those calls.
    static DRIVERLESS: RefCell<Vec<Arc<WorkerLock>>> = const { RefCell::new(Vec::new()) };
}

type DeferredCall = Box<dyn FnOnce(&mut LockedState) + Send>;

/// What a shared worker's handles and its driver have in common: the locked state, and what needs no lock.
pub struct WorkerLock {
    state: Mutex<LockedState>,
    /// How many threads wait for the lock. The mutex is not fair, so threads that spin check this and give
    /// way.
    contenders: AtomicUsize,
    deferred_calls: Mutex<Vec<DeferredCall>>,
    has_deferred_calls: AtomicBool,
    /// The worker's eventfd, which wakes the driver from polling or sleeping.
    wake_fd: Arc<EventFd>,
    pub generation: Generation,
    pub address: Address,
    pub context: Context,
}

/// Locks a mutex and ignores poisoning, for data that a panic cannot leave inconsistent.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl WorkerLock {
    pub fn new(lifecycle: Lifecycle, wake_fd: Arc<EventFd>) -> Self {
        let (address, context) = (lifecycle.worker.address(), lifecycle.worker.context().clone());
        Self {
            state: Mutex::new(LockedState::new(lifecycle, address.worker)),
            contenders: AtomicUsize::new(0),
            deferred_calls: Mutex::default(),
            has_deferred_calls: AtomicBool::new(false),
            wake_fd,
            generation: Generation::current(),
            address,
            context,
        }
    }

    /// Whether this thread already holds a shared worker's lock, and so must [`defer`](Self::defer) its work.
    #[inline]
    pub fn must_defer(&self) -> bool {
        HOLDS_A_LOCK.get() && !self.generation.is_inherited()
    }

    fn check(&self) -> Result<()> {
        if self.generation.is_inherited() {
            return Err(Error::forked());
        }
        if HOLDS_A_LOCK.get() {
            return Err(Error::invalid(
                "a handler, a callback or a function given to `with` or `start` can only start operations on a \
                 shared worker; make this call from a task, or use the message's own methods",
            ));
        }
        Ok(())
    }

    /// Locks for a user. It wakes a sleeping driver, as any use of the worker may invalidate its arming.
    pub fn lock(&self) -> Result<Guard<'_>> {
        self.check()?;
        let mut guard = self.acquire();
        guard.wake_sleeping_driver();
        Ok(guard)
    }

    /// Locks for the driver, which does so all the time, and therefore lets waiting threads go first.
    pub fn lock_after_others(&self) -> Result<Guard<'_>> {
        self.check()?;
        Ok(self.acquire_after_others())
    }

    fn acquire_after_others(&self) -> Guard<'_> {
        let is_contended = || self.contenders.load(Ordering::Relaxed) != 0;
        if (0..YIELD_SPINS).take_while(|_| is_contended()).inspect(|_| hint::spin_loop()).count() != 0
            && is_contended()
        {
            thread::yield_now();
        }
        self.acquire()
    }

    fn acquire(&self) -> Guard<'_> {
        let state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(state)) => state.into_inner(),
            Err(TryLockError::WouldBlock) => {
                self.contenders.fetch_add(1, Ordering::Relaxed);
                let state = lock(&self.state);
                self.contenders.fetch_sub(1, Ordering::Relaxed);
                state
            }
        };
        HOLDS_A_LOCK.set(true);
        let mut guard = Guard { core: self, state: Some(state) };
        guard.run_deferred_calls();
        guard
    }

    /// Queues a call for the current or next holder of the lock, and wakes the driver so that there is one.
    #[cold]
    pub fn defer(&self, deferred_call: DeferredCall) {
        let mut deferred_calls = lock(&self.deferred_calls);
        deferred_calls.push(deferred_call);
        self.has_deferred_calls.store(true, Ordering::SeqCst);
        drop(deferred_calls);
        self.wake_fd.notify();
    }

    /// Runs a call under the lock now, or defers it if this thread holds a lock. In a forked child it does
    /// nothing.
    pub fn run_or_defer(&self, deferred_call: impl FnOnce(&mut LockedState) + Send + 'static) {
        if self.must_defer() {
            self.defer(Box::new(deferred_call));
        } else if let Ok(mut state) = self.lock() {
            deferred_call(&mut state);
        }
    }

    /// Closes the worker, because its last handle or its driver is being dropped.
    pub fn release(self: &Arc<Self>, cause: impl FnOnce() -> Error + Send + 'static) {
        if self.generation.is_inherited() {
            // The fork may have copied the state in the middle of an update, so a child never drops it.
            return mem::forget(self.clone());
        }
        self.run_or_defer(|state| state.close_now(cause()));
    }

    /// Has this thread run the deferred calls once it releases its current lock. It is for when no driver is
    /// left to run them.
    pub fn run_deferred_later(self: &Arc<Self>) {
        if self.must_defer() {
            let _ = DRIVERLESS.try_with(|cores| cores.borrow_mut().push(self.clone()));
        }
    }
}

/// The held lock. Dropping it runs the deferred calls, unlocks, and then wakes tasks and drops buffers.
pub struct Guard<'a> {
    core: &'a WorkerLock,
    /// `None` only while the guard is being dropped.
    state: Option<MutexGuard<'a, LockedState>>,
}

impl Guard<'_> {
    /// Whether a holder that spins should release the lock for a moment.
    pub fn is_contended(&self) -> bool {
        self.core.contenders.load(Ordering::Relaxed) != 0
            || self.core.has_deferred_calls.load(Ordering::Relaxed)
    }

    /// Releases the lock to waiting threads, and takes it again.
    pub fn give_way(self) -> Self {
        let core = self.core;
        drop(self);
        let mut guard = core.acquire_after_others();
        guard.wake_sleeping_driver();
        guard
    }

    #[inline]
    fn run_deferred_calls(&mut self) {
        if self.core.has_deferred_calls.load(Ordering::SeqCst) {
            self.run_pending_calls();
        }
    }

    #[cold]
    fn run_pending_calls(&mut self) {
        let mut waiting = lock(&self.core.deferred_calls);
        self.core.has_deferred_calls.store(false, Ordering::SeqCst);
        let deferred_calls = mem::take(&mut *waiting);
        drop(waiting);
        self.wake_sleeping_driver();
        for deferred_call in deferred_calls {
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| deferred_call(self))) {
                self.close_for_panic(&*panic);
            }
        }
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        // Run them now, as the driver may have cleared the eventfd notification that announced them.
        self.run_deferred_calls();
        let (wakes, to_drop) = (mem::take(&mut self.wakes), mem::take(&mut self.to_drop));
        self.state = None;
        HOLDS_A_LOCK.set(false);
        wakes.into_iter().for_each(Waker::wake);
        drop(to_drop);
        while let Ok(Some(core)) = DRIVERLESS.try_with(|cores| cores.borrow_mut().pop()) {
            drop(core.lock());
        }
    }
}

impl Deref for Guard<'_> {
    type Target = LockedState;

    #[inline]
    fn deref(&self) -> &LockedState {
        self.state.as_ref().expect("a guard holds its lock until it is dropped")
    }
}

impl DerefMut for Guard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut LockedState {
        self.state.as_mut().expect("a guard holds its lock until it is dropped")
    }
}
