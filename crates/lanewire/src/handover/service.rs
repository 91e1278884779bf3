//! A context's service thread. It sleeps unless a worker has work that its owner leaves undone.

use std::{
    collections::BTreeMap,
    io, mem,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use super::watch::Watch;
use crate::os::{
    self,
    fork::Generation,
    poller::{EventFd, Interest, Poller, sleep_on},
    thread::JoinHandle,
};

/// A worker, as the service thread sees it.
pub trait ProgressTarget: Send + Sync {
    /// Readable while the worker has events.
    fn descriptor(&self) -> BorrowedFd<'_>;
    fn requests_service(&self) -> bool;
    /// Signals the owner that work is due. The signal stays raised until the owner's next call.
    fn warn(&self);
    fn is_warned(&self) -> bool;
    /// Does the work, and returns true. Returns false if the owner is inside the gate.
    fn visit(&self) -> bool;
}

/// A flag by which a worker reports work that makes no descriptor readable, such as unsent data.
pub struct ServiceRequest {
    is_raised: AtomicBool,
    wake_fd: Arc<EventFd>,
}

impl ServiceRequest {
    pub fn raise(&self) {
        self.is_raised.store(true, Ordering::Release);
        self.wake_fd.notify();
    }

    pub fn withdraw(&self) {
        self.is_raised.store(false, Ordering::Relaxed);
    }

    pub fn is_raised(&self) -> bool {
        self.is_raised.load(Ordering::Acquire)
    }
}

type Targets = BTreeMap<u64, (Arc<dyn ProgressTarget>, Watch)>;

/// A listening socket that the service thread watches too.
pub trait Acceptor: Send + Sync {
    fn descriptor(&self) -> BorrowedFd<'_>;
    /// Takes a connection, without blocking. It gets the ids of the workers.
    fn accept(&self, workers: Vec<u64>);
}

/// No worker has this id.
const ACCEPTOR: u64 = 0;
/// The wait after each connection, so that a flood of them, or one that cannot be taken, does not keep the thread busy.
const ACCEPT_INTERVAL: Duration = Duration::from_millis(10);

/// What the service thread shares with its handle.
struct ServiceState {
    poller: Poller,
    wake_fd: Arc<EventFd>,
    targets: Mutex<Targets>,
    is_stopped: AtomicBool,
    acceptor: Option<Box<dyn Acceptor>>,
}

/// The handle of a service thread. Dropping it stops the thread.
pub struct Service {
    state: Arc<ServiceState>,
    thread: Option<JoinHandle<()>>,
    generation: Generation,
}

impl Service {
    pub fn start(acceptor: Option<Box<dyn Acceptor>>) -> io::Result<Self> {
        let (poller, wake_fd) = (Poller::new()?, Arc::new(EventFd::new()?));
        acceptor.iter().try_for_each(|it| poller.add(it.descriptor(), ACCEPTOR, Interest::ReadOnce))?;
        let state = Arc::new(ServiceState {
            acceptor,
            poller,
            wake_fd,
            targets: Mutex::default(),
            is_stopped: AtomicBool::new(false),
        });
        let served = state.clone();
        let thread = os::thread::spawn_quiet("lanewire", move || served.serve())?;
        Ok(Self { state, thread: Some(thread), generation: Generation::current() })
    }

    pub fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    pub fn service_request(&self) -> Arc<ServiceRequest> {
        Arc::new(ServiceRequest { is_raised: AtomicBool::new(false), wake_fd: self.state.wake_fd.clone() })
    }

    pub fn register(&self, id: u64, target: Arc<dyn ProgressTarget>) -> io::Result<()> {
        let mut targets = self.state.targets();
        self.state.poller.add(target.descriptor(), id, Interest::ReadOnce)?;
        targets.insert(id, (target, Watch::new()));
        Ok(())
    }

    /// Once this returns, the worker gets no more visits.
    pub fn release(&self, id: u64) {
        let released = self.state.targets().remove(&id);
        if let Some((target, _)) = released {
            let _ = self.state.poller.remove(target.descriptor());
        }
    }
}

impl ServiceState {
    fn targets(&self) -> MutexGuard<'_, Targets> {
        self.targets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        let mut listen_at = None;
        while !self.is_stopped.load(Ordering::Acquire) {
            let ready = self.poller.ready();
            let mut targets = self.targets();
            let now = os::now();
            for (&id, (target, watch)) in targets.iter_mut() {
                if watch.step(&**target, ready.tokens().contains(&id), now) {
                    let _ = self.poller.change(target.descriptor(), id, Interest::ReadOnce);
                }
            }
            if let Some(acceptor) = &self.acceptor {
                if ready.tokens().contains(&ACCEPTOR) {
                    acceptor.accept(targets.keys().copied().collect());
                    listen_at = Some(now + ACCEPT_INTERVAL);
                } else if listen_at.take_if(|at| *at <= now).is_some() {
                    let _ = self.poller.change(acceptor.descriptor(), ACCEPTOR, Interest::ReadOnce);
                }
            }
            let deadline = targets.values().filter_map(|(_, watch)| watch.deadline()).chain(listen_at).min();
            drop(targets);
            let timeout = deadline.map(|at| at.saturating_duration_since(os::now()));
            if sleep_on([self.wake_fd.as_fd(), self.poller.as_fd()], timeout)[0] {
                self.wake_fd.clear();
            }
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if self.is_inherited() {
            // The thread does not exist in a forked child, and the eventfd is shared with the parent.
            return mem::forget(self.thread.take());
        }
        self.state.is_stopped.store(true, Ordering::Release);
        self.state.wake_fd.notify();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
