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

use super::{lock::lock, rest::Signals};
use crate::os;

pub struct Lookout {
    orders: Arc<Orders>,
    thread: Thread,
}

struct Orders {
    signals: Arc<Signals>,
    sleeper: Mutex<Option<Waker>>,
    is_dismissed: AtomicBool,
}

impl Lookout {
    pub fn start(signals: &Arc<Signals>) -> io::Result<Self> {
        let orders = Arc::new(Orders {
            signals: signals.clone(),
            sleeper: Mutex::default(),
            is_dismissed: AtomicBool::new(false),
        });
        let followed = orders.clone();
        let thread = os::thread::spawn_quiet("lanewire-waker", move || followed.follow())?.thread().clone();
        Ok(Self { orders, thread })
    }

    /// Uses the waker once, when the signals are readable.
    pub fn watch_for(&self, waker: &Waker) {
        let earlier = lock(&self.orders.sleeper).replace(waker.clone());
        drop(earlier);
        self.thread.unpark();
    }
}

impl Orders {
    fn follow(&self) {
        while !self.is_dismissed.load(Ordering::Acquire) {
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

impl Drop for Lookout {
    /// The thread is not joined, as its own wake may be what drops this.
    fn drop(&mut self) {
        self.orders.is_dismissed.store(true, Ordering::Release);
        self.orders.signals.ring();
        self.thread.unpark();
    }
}
