//! A thread that sleeps on the driver's descriptor, for executors that have no way to.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    task::Waker,
    thread::{self, Thread},
};

use super::{lock::lock, rest::DriverFd};
use crate::os;

pub struct WakerThread {
    commands: Arc<Commands>,
    thread: Thread,
}

struct Commands {
    signals: Arc<DriverFd>,
    sleeper: Mutex<Option<Waker>>,
    is_stopped: AtomicBool,
}

impl WakerThread {
    pub fn start(signals: &Arc<DriverFd>) -> io::Result<Self> {
        let commands = Arc::new(Commands {
            signals: signals.clone(),
            sleeper: Mutex::default(),
            is_stopped: AtomicBool::new(false),
        });
        let followed = commands.clone();
        let thread = os::thread::spawn_quiet("lanewire-waker", move || followed.follow())?.thread().clone();
        Ok(Self { commands, thread })
    }

    /// Uses the waker once, when the signals are readable.
    pub fn watch_for(&self, waker: &Waker) {
        let earlier = lock(&self.commands.sleeper).replace(waker.clone());
        drop(earlier);
        self.thread.unpark();
    }
}

impl Commands {
    fn follow(&self) {
        while !self.is_stopped.load(Ordering::Acquire) {
            if lock(&self.sleeper).is_none() {
                thread::park();
                continue;
            }
            self.signals.wait();
            let sleeper = lock(&self.sleeper).take();
            sleeper.into_iter().for_each(Waker::wake);
        }
    }
}

impl Drop for WakerThread {
    /// The thread is not joined, as its own wake may be what drops this.
    fn drop(&mut self) {
        self.commands.is_stopped.store(true, Ordering::Release);
        self.commands.signals.notify();
        self.thread.unpark();
    }
}
