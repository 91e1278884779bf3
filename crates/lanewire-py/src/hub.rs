//! Shares one worker among Python's threads and an event loop.
//!
//! Of the threads that wait, one leads: it holds the lock, sleeps in the library, and looks for the end of
//! every operation. The others follow, asleep until it wakes them. A thread that needs the lock for a moment
//! is a guest: it wakes the leader, which steps aside.

use std::{
    io, mem,
    os::fd::OwnedFd,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError,
        atomic::{AtomicUsize, Ordering},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use lanewire::{Job, Waker, Worker};
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::{
    buffers::sweep,
    fault::{Fault, Result},
    inbox::Inbox,
    outcome::Outcome,
    placing,
    process::{self, Generation},
    table::{Id, Table},
};

/// A wait keeps the GIL for so long: getting it back from another thread can take milliseconds.
const BRIEF: Duration = Duration::from_micros(30);

pub struct Hub {
    state: Mutex<State>,
    guests: AtomicUsize,
    guests_served: Condvar,
    waker: Waker,
    pub inbox: Arc<Inbox>,
    pub generation: Generation,
}

pub enum Owner {
    Worker(Worker),
    Job(Job),
}

pub struct State {
    /// `None` once it is closed.
    owner: Option<Owner>,
    table: Table,
    has_leader: bool,
    followers: Vec<(Thread, Vec<Id>)>,
    bell: Option<Bell>,
}

/// Calls the event loop. It is silent only while the worker is armed, and any call undoes that.
struct Bell {
    descriptor: OwnedFd,
    is_ringing: bool,
}

impl Owner {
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

impl Hub {
    pub fn new(mut owner: Owner, inbox: Arc<Inbox>) -> Arc<Self> {
        let waker = owner.worker().waker();
        let (table, followers) = (Table::default(), Vec::new());
        let state = Mutex::new(State { owner: Some(owner), table, has_leader: false, followers, bell: None });
        let (guests, generation) = (AtomicUsize::new(0), Generation::current());
        Arc::new(Self { state, guests, guests_served: Condvar::new(), waker, inbox, generation })
    }

    /// Fails where this thread must not take the lock.
    #[inline]
    fn check(&self) -> Result<()> {
        self.generation.check().and_then(|()| placing::check_not_choosing())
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

    fn lock_as_guest(&self) -> MutexGuard<'_, State> {
        self.try_lock().unwrap_or_else(|| {
            // A leader counts the guests under the lock, so it either sees this one or is woken.
            self.guests.fetch_add(1, Ordering::SeqCst);
            self.waker.wake();
            let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
            if self.guests.fetch_sub(1, Ordering::SeqCst) == 1 {
                self.guests_served.notify_one();
            }
            state
        })
    }

    /// Runs `work`, which must be quick, under the lock. It keeps the GIL unless it has to wait for the lock.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn enter<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut State) -> Result<T> + Send,
    ) -> Result<T> {
        self.check()?;
        let result = match self.try_lock() {
            Some(mut state) => work(state.disarmed()),
            None => self.enter_slowly(py, work),
        };
        sweep(py);
        result
    }

    #[cold]
    #[inline(never)]
    fn enter_slowly<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut State) -> Result<T> + Send,
    ) -> Result<T> {
        py.detach(|| self.enter_detached(work))
    }

    /// Runs `work` under the lock, for a thread without the GIL.
    pub fn enter_detached<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.check()?;
        work(self.lock_as_guest().disarmed())
    }

    /// Waits, for a thread without the GIL, until one of the entries has ended, and gives its index. It gives
    /// `None` at `until`, and when handlers are to run.
    pub fn wait(&self, ids: &[Id], until: Instant) -> Result<Option<usize>> {
        self.check()?;
        let (mut state, mut leads) = (self.lock_as_guest(), false);
        let result = loop {
            if leads || !state.has_leader {
                (leads, state.has_leader) = (true, true);
                state.scan();
            }
            if let Some(index) = ids.iter().position(|&id| state.table.has_ended(id)) {
                break Ok(Some(index));
            }
            let left = until.saturating_duration_since(Instant::now());
            if self.inbox.must_run() || left.is_zero() {
                break Ok(None);
            } else if !leads {
                let this = thread::current();
                state.followers.push((this.clone(), ids.to_vec()));
                drop(state);
                thread::park_timeout(left);
                state = self.lock_as_guest();
                state.followers.retain(|(follower, _)| follower.id() != this.id());
            } else if self.guests.load(Ordering::SeqCst) != 0 {
                state =
                    self.guests_served.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
            } else if let Err(fault) =
                state.worker().and_then(|worker| Ok(worker.wait_for_activity(Some(left))?))
            {
                break Err(fault);
            }
        };
        state.has_leader &= !leads;
        if let Some((next, _)) = state.followers.first().filter(|_| !state.has_leader) {
            next.unpark();
        }
        state.disarmed();
        result
    }

    /// Has the worker deal with the handles that were dropped and with its deadlines, and tells those who wait.
    pub fn catch_up(&self, py: Python<'_>) -> Result<()> {
        self.enter(py, |state| {
            let _ = state.worker().map(Worker::progress);
            Ok(())
        })
    }

    /// Ends all waits, and gives the worker to whoever came first to close it.
    pub fn begin_close(&self, py: Python<'_>) -> Result<Option<Owner>> {
        self.enter(py, |state| Ok(state.take_owner().inspect(|_| self.inbox.clear())))
    }

    /// Delivers what was sent, and releases the worker.
    pub fn close(&self, py: Python<'_>) -> Result<()> {
        let Some(owner) = self.begin_close(py)? else { return Ok(()) };
        Ok(process::interruptibly(py, move || owner.close())??)
    }
}

impl State {
    #[inline]
    fn disarmed(&mut self) -> &mut Self {
        if let Some(bell) = &mut self.bell
            && !mem::replace(&mut bell.is_ringing, true)
        {
            // It fails only when it is ringing already.
            let _ = rustix::io::write(&bell.descriptor, &1u64.to_ne_bytes());
        }
        self
    }

    #[inline]
    pub fn worker(&mut self) -> Result<&mut Worker> {
        self.parts().map(|(worker, _)| worker)
    }

    #[inline]
    pub fn parts(&mut self) -> Result<(&mut Worker, &mut Table)> {
        match &mut self.owner {
            Some(owner) => Ok((owner.worker(), &mut self.table)),
            None => Err(Fault::Closed),
        }
    }

    pub fn job(&mut self) -> Result<&mut Job> {
        if let Some(Owner::Job(job)) = &mut self.owner { Ok(job) } else { Err(Fault::Closed) }
    }

    fn take_owner(&mut self) -> Option<Owner> {
        let mut owner = self.owner.take()?;
        self.table.close(owner.worker());
        self.spread_news();
        Some(owner)
    }

    /// Takes the worker out, for a job.
    pub fn give_up_worker(&mut self) -> Result<Worker> {
        match &self.owner {
            Some(Owner::Job(_)) => return Err(Fault::invalid("this worker is a job already")),
            Some(_) if !self.table.is_empty() => {
                return Err(Fault::invalid("this worker still has requests"));
            }
            _ => {}
        }
        if let Some(Owner::Worker(worker)) = self.take_owner() { Ok(worker) } else { Err(Fault::Closed) }
    }

    pub fn is_closed(&self) -> bool {
        self.owner.is_none()
    }

    /// How long a thread may wait with the GIL. Beside a leader, it would only hold that one up.
    #[inline]
    pub fn patience(&self) -> Option<Duration> {
        (!self.has_leader).then_some(BRIEF)
    }

    pub fn scan(&mut self) {
        if let Ok((worker, table)) = self.parts() {
            table.scan(worker);
        }
        self.spread_news();
    }

    fn spread_news(&mut self) {
        for (follower, _) in
            self.followers.iter().filter(|(_, ids)| ids.iter().any(|&id| self.table.has_ended(id)))
        {
            follower.unpark();
        }
        if !self.table.news.is_empty() {
            self.disarmed();
        }
    }

    /// Makes progress for an entry, for about so long or just once, and says whether it has ended.
    pub fn attend(&mut self, id: Id, time: Option<Duration>) -> bool {
        if let Ok((worker, table)) = self.parts() {
            table.attend(worker, id, time);
        }
        self.table.has_ended(id)
    }

    pub fn take(&mut self, id: Id) -> Option<Outcome> {
        self.table.take(self.owner.as_mut().map(Owner::worker), id)
    }

    pub fn discard(&mut self, id: Id) -> bool {
        self.table.discard(self.owner.as_mut().map(Owner::worker), id)
    }

    pub fn watch(&mut self, id: Id) -> bool {
        self.table.watch(id)
    }

    /// Copies of the descriptors that an event loop must watch. The originals may close on any thread, which
    /// would leave the loop with numbers that are reused.
    pub fn descriptors(&mut self) -> Result<[OwnedFd; 2]> {
        let failed = |cause: io::Error| {
            Fault::own(
                lanewire::ErrorKind::System,
                format!("cannot make a descriptor for the event loop: {cause}"),
            )
        };
        let own = self.worker()?.descriptor()?.try_clone_to_owned().map_err(failed)?;
        let bell = match &mut self.bell {
            Some(bell) => bell,
            absent => {
                let descriptor = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
                absent.insert(Bell {
                    descriptor: descriptor.map_err(|cause| failed(cause.into()))?,
                    is_ringing: true,
                })
            }
        };
        Ok([own, bell.descriptor.try_clone().map_err(failed)?])
    }

    /// An event loop's turn, which gives the awaited entries that have ended. If there are none, the loop is
    /// about to sleep, so the worker is armed.
    pub fn turn(&mut self, inbox: &Inbox) -> Result<Vec<Id>> {
        if !self.is_closed() {
            self.worker()?.progress()?;
            self.scan();
            let may_sleep = |state: &Self| state.table.news.is_empty() && !inbox.must_run();
            if may_sleep(self)
                && self.worker()?.arm()?
                && may_sleep(self)
                && let Some(bell) = &mut self.bell
            {
                let _ = rustix::io::read(&bell.descriptor, &mut [0; 8]);
                bell.is_ringing = false;
            }
        }
        Ok(mem::take(&mut self.table.news))
    }
}
