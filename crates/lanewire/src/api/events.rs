//! Making progress without an operation to wait for, and joining an event loop.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use super::{
    Worker,
    guard::{EngineGuard, enter},
};
use crate::{
    error::{Error, Result},
    os::{
        fork::Generation,
        poller::{EventFd, Interest, Poller},
    },
};

/// Wakes a worker from another thread: it ends [`Worker::wait_for_activity`] or
/// [`CompletionQueue::wait`](super::CompletionQueue::wait), and makes the worker's descriptor readable. A
/// wake that comes before the wait is not lost.
#[derive(Clone, Debug)]
pub struct Waker(Arc<WakerState>);

#[derive(Debug)]
struct WakerState {
    is_woken: AtomicBool,
    wake_fd: Arc<EventFd>,
    generation: Generation,
}

impl Waker {
    pub(super) fn new(wake_fd: Arc<EventFd>, generation: Generation) -> Self {
        Self(Arc::new(WakerState { is_woken: AtomicBool::new(false), wake_fd, generation }))
    }

    /// Wakes the worker.
    pub fn wake(&self) {
        if !self.0.generation.is_inherited() {
            self.0.is_woken.store(true, Ordering::Release);
            self.0.wake_fd.notify();
        }
    }

    /// Whether there has been a wake since the last call.
    #[inline]
    pub(super) fn take(&self) -> bool {
        self.0.is_woken.load(Ordering::Relaxed) && self.0.is_woken.swap(false, Ordering::Acquire)
    }
}

#[inline(never)]
fn wait_in_turns(
    mut guard: EngineGuard<'_>,
    waker: &Waker,
    timeout: Option<Duration>,
    has_turned: bool,
) -> bool {
    let seen_activity = guard.owner_state.seen_activity;
    if !has_turned {
        guard.progress();
    }
    let has_happened = guard.take_turns_until(timeout, |engine, _| {
        (engine.core.reactor.activity() != seen_activity || waker.take()).then_some(())
    });
    guard.take_activity();
    has_happened.is_some()
}

impl Worker {
    /// Makes progress without blocking: sends batched messages, moves data and runs handlers. Returns true if
    /// there has been any activity since the last call.
    #[inline]
    pub fn progress(&mut self) -> Result<bool> {
        let mut guard = self.enter()?;
        guard.engine.set_armed(false);
        guard.poll();
        Ok(guard.take_activity())
    }

    /// Makes progress until there is activity or a [`Waker`] is used, and sleeps while idle. Returns false on
    /// timeout. A server that only runs handlers calls this in a loop.
    #[inline]
    pub fn wait_for_activity(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let (mut guard, wake) = (enter(&mut self.key, &mut self.owner_state)?, &self.waker);
        let is_quiet = guard.engine.core.reactor.activity() == guard.owner_state.seen_activity;
        let has_turned = guard.try_short_turn(is_quiet && timeout.is_none());
        Ok(has_turned && guard.take_activity() || wait_in_turns(guard, wake, timeout, has_turned))
    }

    /// A handle that wakes this worker from any thread.
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    /// A descriptor for `epoll` or `poll`. After [`arm`](Self::arm), it is readable when there is work.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let open = || -> io::Result<Poller> {
            let outer = Poller::new()?;
            outer.add(&*self.owner_state.shared.poller, 0, Interest::Read)?;
            outer.add(&*self.owner_state.shared.wake_fd, 1, Interest::Read)?;
            Ok(outer)
        };
        if self.waker.0.generation.is_inherited() {
            return Err(Error::forked());
        }
        if let Some(outer) = self.owner_state.descriptor.get() {
            return Ok(outer.as_fd());
        }
        let outer = open().map_err(|cause| Error::system("make the worker's descriptor", &cause))?;
        Ok(self.owner_state.descriptor.get_or_init(|| outer).as_fd())
    }

    /// Prepares to sleep on the [`descriptor`](Self::descriptor). Returns false if there has been activity
    /// since the last [`progress`](Self::progress): check your condition again instead of sleeping. Arm
    /// before every sleep, and make no other call on the worker between the two.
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
        self.enter()?.owner_state.shared.wake_fd.clear();
        // Enter again, to take any mail whose wake-up was just cleared.
        let mut guard = enter(&mut self.key, &mut self.owner_state)?;
        guard.engine.core.reactor.expect_events();
        guard.progress();
        let is_quiet = !(guard.take_activity()
            || guard.engine.core.ops.has_ended()
            || guard.engine.core.ops.has_finished());
        let is_armed = !self.waker.take() && is_quiet && guard.engine.arm(true);
        guard.engine.set_armed(is_armed);
        Ok(is_armed)
    }
}
