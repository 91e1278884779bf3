//! The driver's idle states, and the one descriptor that it sleeps on in both.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    task::{Wake, Waker},
    time::Duration,
};

use crate::os::poller::{EventFd, Interest, Poller, TimerFd, sleep_on};

/// Whether the driver is running or idle. Each idle state holds the waker that ends it.
pub enum DriverState {
    Awake,
    /// Futures are making progress themselves. The driver runs again after a short time, or when one of them
    /// stops spinning.
    Polling(Waker),
    /// The worker is armed. Any other use of the worker invalidates that.
    Asleep(Waker),
}

/// What the driver sleeps on. It becomes readable when the worker has events, when the timer expires, or when
/// its `Waker` is called.
pub struct DriverFd {
    all: Poller,
    /// The worker's poller. It is registered one-shot, so that traffic costs nothing here unless the driver
    /// sleeps.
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

    /// Clears all readiness, and sets the timeout of the next sleep. The caller must check the worker for
    /// work again after this.
    pub fn reset(&self, longest: Option<Duration>) {
        self.wake_fd.clear();
        self.timer_fd.set(longest);
        self.all.ready();
    }

    /// Makes the worker's next event wake the driver.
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
