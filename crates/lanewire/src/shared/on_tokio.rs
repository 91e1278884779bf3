//! The driver as a task that sleeps in tokio's event loop.
#![allow(unsafe_code)]

use std::{
    future::poll_fn,
    os::fd::{AsFd, AsRawFd, RawFd},
    task::{Context, Poll},
};

use tokio::io::{Interest, unix::AsyncFd};

use super::driver::{Driver, DriverStep};
use crate::error::{Error, Result};

impl Driver {
    /// The driver as a future for `tokio::spawn`, which needs no thread. It takes the feature `tokio`.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> lanewire::Result<()> {
    /// # let context = lanewire::Context::builder().transports("shm").build()?;
    /// let (shared, driver) = context.worker()?.share()?;
    /// tokio::spawn(driver.on_tokio());
    /// # shared.close().await
    /// # }
    /// ```
    ///
    /// # Panics
    /// If it is polled outside a tokio runtime, or in one that has no I/O enabled. That closes the worker.
    pub async fn on_tokio(mut self) -> Result<()> {
        if self.core.generation.is_inherited() {
            return Err(Error::forked());
        }
        let descriptor = self.signals.as_fd().as_raw_fd();
        // SAFETY: `self` keeps the descriptor open, and is dropped after this local.
        let signals = match unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) } {
            Ok(signals) => signals,
            Err(cause) => return self.fail(Error::system("join tokio's event loop", &cause.into())),
        };
        loop {
            match poll_fn(|task| self.step_on(&signals, task)).await {
                Some(outcome) => return outcome,
                // Unlike a plain wake, this lets the runtime look at its other sockets.
                None => tokio::task::yield_now().await,
            }
        }
    }

    fn step_on(&mut self, signals: &AsyncFd<RawFd>, task: &mut Context<'_>) -> Poll<Option<Result<()>>> {
        // Whatever has been signalled so far, the step sees. Anything later wakes the task.
        while let Poll::Ready(readiness) = signals.poll_read_ready(task) {
            match readiness {
                Ok(mut readiness) => readiness.clear_ready(),
                Err(cause) => return Poll::Ready(Some(self.fail(Error::system("wait in tokio", &cause)))),
            }
        }
        match self.step(task.waker()) {
            DriverStep::Yield => Poll::Ready(None),
            DriverStep::DriverState => Poll::Pending,
            DriverStep::End(outcome) => Poll::Ready(Some(outcome)),
        }
    }
}
