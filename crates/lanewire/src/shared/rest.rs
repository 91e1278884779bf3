//! The driver's two ways to rest, behind one descriptor.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    task::{Wake, Waker},
    time::Duration,
};

use crate::os::poller::{Alarm, Bell, Interest, Poller, sleep_on};

/// Each rest has the waker that ends it.
pub enum Rest {
    Awake,
    /// Futures are turning the engine themselves. The driver looks again soon, or when one of them gives up.
    Napping(Waker),
    /// The worker is armed. That holds only until somebody else uses it.
    Asleep(Waker),
}

/// Readable when a rest should end. As a waker, it makes itself so.
pub struct Signals {
    all: Poller,
    /// The worker's. It reports once, so that traffic costs nothing here unless the driver sleeps.
    events: Arc<Poller>,
    bell: Arc<Bell>,
    alarm: Alarm,
}

impl Signals {
    pub fn new(events: Arc<Poller>, bell: Arc<Bell>) -> io::Result<Self> {
        let (all, alarm) = (Poller::new()?, Alarm::new()?);
        all.add(&*events, 0, Interest::ReadOnce)?;
        all.add(&*bell, 1, Interest::Read)?;
        all.add(&alarm, 2, Interest::Read)?;
        Ok(Self { all, events, bell, alarm })
    }

    /// Forgets what has been signalled, and sets the longest that the next rest takes. The worker must be looked
    /// at once more after this.
    pub fn reset(&self, longest: Option<Duration>) {
        self.bell.silence();
        self.alarm.set(longest);
        self.all.ready();
    }

    /// Makes the worker's next event end the rest.
    pub fn watch_events(&self) -> io::Result<()> {
        self.all.change(&*self.events, 0, Interest::ReadOnce)
    }

    pub fn wait(&self) {
        sleep_on([self.as_fd()], None);
    }

    pub fn ring(&self) {
        self.bell.ring();
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.all.as_fd()
    }
}

impl Wake for Signals {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
