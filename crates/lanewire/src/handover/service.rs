//! The one thread of a context. It sleeps unless a worker has work that its owner leaves undone.

use std::{
    collections::BTreeMap,
    io, mem,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use super::watch::Watch;
use crate::os::{
    self,
    fork::Generation,
    poller::{Bell, Interest, Poller, sleep_on},
    thread::JoinHandle,
};

/// A worker, as the service thread sees it.
pub trait Ward: Send + Sync {
    /// Readable while the worker has events.
    fn descriptor(&self) -> BorrowedFd<'_>;
    fn is_summoning(&self) -> bool;
    /// Tells the owner that work is due. The warning stands until the owner's next call.
    fn warn(&self);
    fn is_warned(&self) -> bool;
    /// Does the work, unless the owner is inside.
    fn visit(&self) -> bool;
}

/// A worker's way to say that it holds work which no descriptor will announce, such as unsent data.
pub struct Summons {
    is_raised: AtomicBool,
    bell: Arc<Bell>,
}

impl Summons {
    pub fn raise(&self) {
        self.is_raised.store(true, Ordering::Release);
        self.bell.ring();
    }

    pub fn withdraw(&self) {
        self.is_raised.store(false, Ordering::Relaxed);
    }

    pub fn is_raised(&self) -> bool {
        self.is_raised.load(Ordering::Acquire)
    }
}

type Wards = BTreeMap<u64, (Arc<dyn Ward>, Watch)>;

struct Post {
    poller: Poller,
    bell: Arc<Bell>,
    wards: Mutex<Wards>,
    is_dismissed: AtomicBool,
}

pub struct Service {
    post: Arc<Post>,
    thread: Option<JoinHandle<()>>,
    generation: Generation,
}

impl Service {
    pub fn start() -> io::Result<Self> {
        let (poller, bell) = (Poller::new()?, Arc::new(Bell::new()?));
        let post =
            Arc::new(Post { poller, bell, wards: Mutex::default(), is_dismissed: AtomicBool::new(false) });
        let served = post.clone();
        let thread = os::thread::spawn_quiet("lanewire", move || served.serve())?;
        Ok(Self { post, thread: Some(thread), generation: Generation::current() })
    }

    pub fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    pub fn summons(&self) -> Arc<Summons> {
        Arc::new(Summons { is_raised: AtomicBool::new(false), bell: self.post.bell.clone() })
    }

    pub fn adopt(&self, id: u64, ward: Arc<dyn Ward>) -> io::Result<()> {
        let mut wards = self.post.wards();
        self.post.poller.add(ward.descriptor(), id, Interest::ReadOnce)?;
        wards.insert(id, (ward, Watch::new()));
        Ok(())
    }

    /// Once this returns, the worker gets no more visits.
    pub fn release(&self, id: u64) {
        let released = self.post.wards().remove(&id);
        if let Some((ward, _)) = released {
            let _ = self.post.poller.remove(ward.descriptor());
        }
    }
}

impl Post {
    fn wards(&self) -> MutexGuard<'_, Wards> {
        self.wards.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        while !self.is_dismissed.load(Ordering::Acquire) {
            let ready = self.poller.ready();
            let mut wards = self.wards();
            let now = os::now();
            for (&id, (ward, watch)) in wards.iter_mut() {
                if watch.step(&**ward, ready.tokens().contains(&id), now) {
                    let _ = self.poller.change(ward.descriptor(), id, Interest::ReadOnce);
                }
            }
            let deadline = wards.values().filter_map(|(_, watch)| watch.deadline()).min();
            drop(wards);
            let timeout = deadline.map(|at| at.saturating_duration_since(os::now()));
            if sleep_on([self.bell.as_fd(), self.poller.as_fd()], timeout)[0] {
                self.bell.silence();
            }
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if self.is_inherited() {
            // The thread does not exist in a forked child, and the bell is the parent's.
            return mem::forget(self.thread.take());
        }
        self.post.is_dismissed.store(true, Ordering::Release);
        self.post.bell.ring();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
