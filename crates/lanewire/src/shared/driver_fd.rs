//! The driver's idle states, and the one descriptor that it sleeps on in both.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Mutex,
        mpsc::{self, SyncSender},
    },
    task::{Wake, Waker},
    time::Duration,
};

use super::lock::lock;
use crate::os::{
    self,
    poller::{EventFd, Interest, Poller, TimerFd, sleep_on},
};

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
}

impl AsFd for DriverFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.all.as_fd()
    }
}

impl Wake for DriverFd {
    fn wake(self: Arc<Self>) {
        self.wake_fd.notify();
    }
}

/// A thread that sleeps on the [`DriverFd`], for executors that cannot wait on descriptors.
pub struct WakerThread {
    driver_fd: Arc<DriverFd>,
    sleeper: Arc<Mutex<Option<Waker>>>,
    /// Tells the thread that there is a sleeper. The thread ends when this is dropped.
    requests: SyncSender<()>,
}

impl WakerThread {
    pub fn start(driver_fd: &Arc<DriverFd>) -> io::Result<Self> {
        let (requests, received) = mpsc::sync_channel(1);
        let handle = Self { driver_fd: driver_fd.clone(), sleeper: Arc::default(), requests };
        let (driver_fd, sleeper) = (driver_fd.clone(), handle.sleeper.clone());
        os::thread::spawn_quiet("lanewire-waker", move || {
            for () in received.iter().filter(|()| lock(&sleeper).is_some()) {
                driver_fd.wait();
                let waker = lock(&sleeper).take();
                waker.into_iter().for_each(Waker::wake);
            }
        })?;
        Ok(handle)
    }

    /// Calls the waker once, when the driver's descriptor is readable.
    pub fn watch_for(&self, waker: &Waker) {
        let earlier = lock(&self.sleeper).replace(waker.clone());
        drop(earlier);
        // If the channel is full, the thread has yet to look at the sleeper.
        let _ = self.requests.try_send(());
    }
}

impl Drop for WakerThread {
    /// The thread is not joined, because this drop may be running on it, inside a waker.
    fn drop(&mut self) {
        self.driver_fd.wake_fd.notify();
    }
}
