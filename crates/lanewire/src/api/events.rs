//! Making progress without an operation to wait for, and joining an event loop.

use std::{
    fmt, io,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use super::{Worker, turn::enter};
use crate::{
    error::{Error, Result},
    os::{
        fork::Generation,
        poller::{Bell, Interest, Poller},
    },
};

/// Wakes a worker from another thread: it ends [`Worker::wait_for_activity`], and makes the worker's
/// descriptor readable. A wake that comes early is kept.
#[derive(Clone)]
pub struct Waker(Arc<Wake>);

struct Wake {
    is_woken: AtomicBool,
    bell: Arc<Bell>,
    generation: Generation,
}

impl Waker {
    pub(super) fn new(bell: Arc<Bell>, generation: Generation) -> Self {
        Self(Arc::new(Wake { is_woken: AtomicBool::new(false), bell, generation }))
    }

    /// Wakes the worker.
    pub fn wake(&self) {
        if !self.0.generation.is_inherited() {
            self.0.is_woken.store(true, Ordering::Release);
            self.0.bell.ring();
        }
    }
}

impl Wake {
    #[inline]
    fn take(&self) -> bool {
        self.is_woken.load(Ordering::Relaxed) && self.is_woken.swap(false, Ordering::Acquire)
    }
}

impl fmt::Debug for Waker {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Waker").finish_non_exhaustive()
    }
}

impl Worker {
    /// Does what can be done without waiting: sends what is batched, moves data and runs handlers. True if
    /// anything has happened since the last such call.
    #[inline]
    pub fn progress(&mut self) -> Result<bool> {
        let mut turn = self.enter()?;
        turn.engine.set_armed(false);
        turn.poll();
        Ok(std::mem::replace(&mut turn.side.seen, turn.engine.activity) != turn.engine.activity)
    }

    /// Makes progress until anything happens or a [`Waker`] is used, and sleeps while nothing does. False if
    /// the time ran out first. This is the loop of a server that only runs handlers.
    #[inline]
    pub fn wait_for_activity(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let (mut turn, wake) = (enter(&mut self.key, &mut self.side)?, &self.waker.0);
        let seen = turn.side.seen;
        turn.progress();
        let has_happened = turn
            .take_turns_until(timeout, |engine, _| (engine.activity != seen || wake.take()).then_some(()));
        turn.side.seen = turn.engine.activity;
        Ok(has_happened.is_some())
    }

    /// A handle that wakes this worker from any thread.
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    /// A descriptor for `epoll` or `poll`. After [`arm`](Self::arm), it is readable when there is work.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let open = || -> io::Result<Poller> {
            let outer = Poller::new()?;
            outer.add(&*self.side.shared.poller, 0, Interest::Read)?;
            outer.add(&*self.side.shared.bell, 1, Interest::Read)?;
            Ok(outer)
        };
        if self.waker.0.generation.is_inherited() {
            return Err(Error::forked());
        }
        if let Some(outer) = self.side.descriptor.get() {
            return Ok(outer.as_fd());
        }
        let outer = open().map_err(|cause| Error::system("make the worker's descriptor", &cause))?;
        Ok(self.side.descriptor.get_or_init(|| outer).as_fd())
    }

    /// Prepares to sleep on the [`descriptor`](Self::descriptor). False means that something has happened
    /// since the last [`progress`](Self::progress): look again before sleeping. Arm before every sleep, and
    /// make no other call between the two.
    ///
    /// ```
    /// # let mut worker = lanewire::Context::builder().transports("shm").build()?.worker()?;
    /// # let own = worker.connect(&worker.address())?;
    /// # worker.send(own, 1, b"x")?;
    /// # fn epoll_wait(_: std::os::fd::BorrowedFd<'_>) {}
    /// let request = worker.start_recv(1, vec![0u8; 8]);
    /// while !worker.test(&request) {
    ///     if worker.arm()? {
    ///         epoll_wait(worker.descriptor()?);
    ///     }
    /// }
    /// # Ok::<(), lanewire::Error>(())
    /// ```
    pub fn arm(&mut self) -> Result<bool> {
        self.enter()?.side.shared.bell.silence();
        // Entering again takes the mail whose bell was just silenced.
        let mut turn = enter(&mut self.key, &mut self.side)?;
        turn.engine.expect_events();
        turn.progress();
        let is_quiet = std::mem::replace(&mut turn.side.seen, turn.engine.activity) == turn.engine.activity;
        let is_armed = !self.waker.0.take() && is_quiet && turn.engine.arm(true);
        turn.engine.set_armed(is_armed);
        Ok(is_armed)
    }
}
