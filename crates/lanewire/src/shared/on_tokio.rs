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
    /// The driver as a future for `tokio::spawn`, which needs no extra thread. It requires the `tokio`
    /// feature.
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
        self.core.run_or_defer(|state| state.streams.has_tokio_driver = true);
        let descriptor = self.driver_fd.as_fd().as_raw_fd();
        // SAFETY: `self` keeps the descriptor open, and is dropped after this local.
        let driver_fd = match unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) } {
            Ok(driver_fd) => driver_fd,
            Err(cause) => return self.fail(Error::system("join tokio's event loop", &cause.into())),
        };
        loop {
            match poll_fn(|task| self.step_on(&driver_fd, task)).await {
                Some(outcome) => return outcome,
                // Unlike a plain wake, this lets the runtime poll its other sockets.
                None => tokio::task::yield_now().await,
            }
        }
    }

    fn step_on(&mut self, driver_fd: &AsyncFd<RawFd>, task: &mut Context<'_>) -> Poll<Option<Result<()>>> {
        // Clear the readiness first. The step sees everything that was signalled so far, and anything later
        // wakes the task.
        while let Poll::Ready(readiness) = driver_fd.poll_read_ready(task) {
            match readiness {
                Ok(mut readiness) => readiness.clear_ready(),
                Err(cause) => return Poll::Ready(Some(self.fail(Error::system("wait in tokio", &cause)))),
            }
        }
        match self.step(task.waker()) {
            DriverStep::Yield => Poll::Ready(None),
            DriverStep::Sleep => Poll::Pending,
            DriverStep::End(outcome) => Poll::Ready(Some(outcome)),
        }
    }
}
