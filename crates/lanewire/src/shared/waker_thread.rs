//! A thread that sleeps on the driver's descriptor, for executors that cannot wait on descriptors.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    task::Waker,
    thread::{self, Thread},
};

use super::{driver_fd::DriverFd, lock::lock};
use crate::os;

pub struct WakerThread {
    state: Arc<ThreadState>,
    thread: Thread,
}

/// What the waker thread shares with its handle.
struct ThreadState {
    driver_fd: Arc<DriverFd>,
    sleeper: Mutex<Option<Waker>>,
    is_stopped: AtomicBool,
}

impl WakerThread {
    pub fn start(driver_fd: &Arc<DriverFd>) -> io::Result<Self> {
        let state = Arc::new(ThreadState {
            driver_fd: driver_fd.clone(),
            sleeper: Mutex::default(),
            is_stopped: AtomicBool::new(false),
        });
        let shared = state.clone();
        let thread = os::thread::spawn_quiet("lanewire-waker", move || shared.run())?.thread().clone();
        Ok(Self { state, thread })
    }

    /// Calls the waker once, when the driver's descriptor is readable.
    pub fn watch_for(&self, waker: &Waker) {
        let earlier = lock(&self.state.sleeper).replace(waker.clone());
        drop(earlier);
        self.thread.unpark();
    }
}

impl ThreadState {
    fn run(&self) {
        while !self.is_stopped.load(Ordering::Acquire) {
            if lock(&self.sleeper).is_none() {
                thread::park();
                continue;
            }
            self.driver_fd.wait();
            let sleeper = lock(&self.sleeper).take();
            sleeper.into_iter().for_each(Waker::wake);
        }
    }
}

impl Drop for WakerThread {
    /// The thread is not joined, because this drop may be running on it, inside a waker.
    fn drop(&mut self) {
        self.state.is_stopped.store(true, Ordering::Release);
        self.state.driver_fd.notify();
        self.thread.unpark();
    }
}
