//! The driver's two ways to rest, behind one descriptor.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    task::{Wake, Waker},
    time::Duration,
};

use crate::os::poller::{EventFd, Interest, Poller, TimerFd, sleep_on};

/// Each rest has the waker that ends it.
pub enum DriverState {
    Awake,
    /// Futures are turning the engine themselves. The driver looks again soon, or when one of them gives up.
    Polling(Waker),
    /// The worker is armed. That holds only until somebody else uses it.
    Asleep(Waker),
}

/// Readable when a rest should end. As a waker, it makes itself so.
pub struct DriverFd {
    all: Poller,
    /// The worker's. It reports once, so that traffic costs nothing here unless the driver sleeps.
    events: Arc<Poller>,
    wake_fd: Arc<EventFd>,
    timer_fd: TimerFd,
}

impl DriverFd {
    pub fn new(events: Arc<Poller>, wake_fd: Arc<EventFd>) -> io::Result<Self> {
        let (all, timer_fd) = (Poller::new()?, TimerFd::new()?);
        all.add(&*events, 0, Interest::ReadOnce)?;
        all.add(&*wake_fd, 1, Interest::Read)?;
        all.add(&timer_fd, 2, Interest::Read)?;
        Ok(Self { all, events, wake_fd, timer_fd })
    }

    /// Forgets what has been signalled, and sets the longest that the next rest takes. The worker must be looked
    /// at once more after this.
    pub fn reset(&self, longest: Option<Duration>) {
        self.wake_fd.clear();
        self.timer_fd.set(longest);
        self.all.ready();
    }

    /// Makes the worker's next event end the rest.
    pub fn watch_events(&self) -> io::Result<()> {
        self.all.change(&*self.events, 0, Interest::ReadOnce)
    }

    pub fn wait(&self) {
        sleep_on([self.as_fd()], None);
    }

    pub fn notify(&self) {
        self.wake_fd.notify();
    }
}

impl AsFd for DriverFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.all.as_fd()
    }
}

impl Wake for DriverFd {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}
