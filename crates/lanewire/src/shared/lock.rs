//! The lock around the worker, and what keeps users' code from deadlocking on it.
//!
//! Wakers run, and buffers are dropped, after the lock is released. Code that must run under it, such as a handler,
//! takes no second lock of this kind, be it another worker's: it leaves errands for the next holder instead.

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

use super::{lifecycle::Owner, state::State};
use crate::{
    api::Context,
    error::{Error, Result},
    os::{fork::Generation, poller::EventFd},
    wire::address::Address,
};

/// How long a thread that keeps taking the lock leaves it to others, before it gives them its core.
const YIELD_SPINS: u32 = 100;

thread_local! {
    static HOLDS_A_LOCK: Cell<bool> = const { Cell::new(false) };
    /// Workers with errands and no driver, which this thread locks once it has let go of the lock that it holds.
    static UNATTENDED: RefCell<Vec<Arc<Core>>> = const { RefCell::new(Vec::new()) };
}

type DeferredCall = Box<dyn FnOnce(&mut State) + Send>;

pub struct Core {
    state: Mutex<State>,
    /// How many threads wait for the lock, which is not fair by itself.
    contenders: AtomicUsize,
    deferred_calls: Mutex<Vec<DeferredCall>>,
    has_deferred_calls: AtomicBool,
    /// The worker's own, which ends any rest of the driver.
    wake_fd: Arc<EventFd>,
    pub generation: Generation,
    pub address: Address,
    pub context: Context,
}

/// For the locks whose data no panic leaves half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Core {
    pub fn new(owner: Owner, wake_fd: Arc<EventFd>) -> Self {
        let (address, context) = (owner.worker.address(), owner.worker.context().clone());
        Self {
            state: Mutex::new(State::new(owner, address.worker, &context)),
            contenders: AtomicUsize::new(0),
            deferred_calls: Mutex::default(),
            has_deferred_calls: AtomicBool::new(false),
            wake_fd,
            generation: Generation::current(),
            address,
            context,
        }
    }

    /// Whether this thread runs under a lock, and so must [`defer`](Self::defer) what it wants done.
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

    /// For a user. Whatever it does may undo the driver's arrangements for sleep, so that is woken.
    pub fn lock(&self) -> Result<Guard<'_>> {
        self.check()?;
        let mut guard = self.acquire();
        guard.wake_sleeping_driver();
        Ok(guard)
    }

    /// For the driver, which comes again and again.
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

    /// Leaves work for whoever holds the lock or takes it next, and sees to it that somebody does.
    #[cold]
    pub fn defer(&self, deferred_call: DeferredCall) {
        let mut deferred_calls = lock(&self.deferred_calls);
        deferred_calls.push(deferred_call);
        self.has_deferred_calls.store(true, Ordering::SeqCst);
        drop(deferred_calls);
        self.wake_fd.notify();
    }

    /// Does work now or defers it. In a forked child it does nothing.
    pub fn see_to(&self, deferred_call: impl FnOnce(&mut State) + Send + 'static) {
        if self.must_defer() {
            self.defer(Box::new(deferred_call));
        } else if let Ok(mut state) = self.lock() {
            deferred_call(&mut state);
        }
    }

    /// Closes the worker, for an owner that goes away.
    pub fn release(self: &Arc<Self>, cause: impl FnOnce() -> Error + Send + 'static) {
        if self.generation.is_inherited() {
            // A forked child's copy may have been made in the middle of a change, so it is never dropped.
            return mem::forget(self.clone());
        }
        self.see_to(|state| state.close_now(cause()));
    }

    /// Has this thread run the errands that it has deferred, for when no driver is left to hear the bell.
    pub fn run_deferred_later(self: &Arc<Self>) {
        if self.must_defer() {
            let _ = UNATTENDED.try_with(|cores| cores.borrow_mut().push(self.clone()));
        }
    }
}

pub struct Guard<'a> {
    core: &'a Core,
    /// It is taken as the guard is dropped.
    state: Option<MutexGuard<'a, State>>,
}

impl Guard<'_> {
    /// Whether a holder that spins should let go for a moment.
    pub fn is_wanted(&self) -> bool {
        self.core.contenders.load(Ordering::Relaxed) != 0
            || self.core.has_deferred_calls.load(Ordering::Relaxed)
    }

    /// Lets others have the lock, and takes it again.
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
        // The driver may have silenced the bell that was rung for them.
        self.run_deferred_calls();
        let (wakes, to_drop) = (mem::take(&mut self.wakes), mem::take(&mut self.to_drop));
        self.state = None;
        HOLDS_A_LOCK.set(false);
        wakes.into_iter().for_each(Waker::wake);
        drop(to_drop);
        while let Ok(Some(core)) = UNATTENDED.try_with(|cores| cores.borrow_mut().pop()) {
            drop(core.lock());
        }
    }
}

impl Deref for Guard<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.state.as_ref().expect("a guard holds its lock until it is dropped")
    }
}

impl DerefMut for Guard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("a guard holds its lock until it is dropped")
    }
}
