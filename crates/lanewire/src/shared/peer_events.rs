//! Connections, losses and lane changes, as an async stream.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
};

use super::{Pending, SharedWorker};
use crate::{
    api::{PeerEvents, Worker},
    error::{ErrorKind, Result},
    protocol::PeerEvent,
};

impl SharedWorker {
    /// Subscribes to this worker's connections, losses and lane changes from now on. Every stream gets every event.
    ///
    /// ```
    /// # async fn log(shared: lanewire::SharedWorker) -> lanewire::Result<()> {
    /// use lanewire::PeerEvent;
    ///
    /// let mut events = shared.peer_events()?;
    /// while let Some(event) = events.recv().await {
    ///     match event? {
    ///         PeerEvent::Connected(peer) => println!("{:?} has come", shared.peer_addr(peer)),
    ///         PeerEvent::Lost(_, error) => println!("{error}"),
    ///         _ => {}
    ///     }
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn peer_events(&self) -> Result<PeerEventStream> {
        Ok(PeerEventStream { events: self.with(Worker::peer_events)?, shared: self.clone(), wait: None })
    }
}

/// A shared worker's [`PeerEvent`]s, in order. With the feature `stream`, it is a `futures::Stream`.
#[derive(Debug)]
#[must_use = "dropping the stream ends the subscription"]
pub struct PeerEventStream {
    events: PeerEvents,
    wait: Option<Pending<()>>,
    shared: SharedWorker,
}

impl PeerEventStream {
    /// Waits for the next event, and gives `None` once the worker has closed. If the future is dropped, no event is lost.
    ///
    /// # Errors
    /// `Limit` in the place of events that were dropped, as 65,536 were unread. Later events follow it.
    pub async fn recv(&mut self) -> Option<Result<PeerEvent>> {
        poll_fn(|task| self.poll_recv(task)).await
    }

    /// As [`recv`](Self::recv), for a future or a stream of your own.
    pub fn poll_recv(&mut self, task: &mut Context<'_>) -> Poll<Option<Result<PeerEvent>>> {
        loop {
            if let Some(event) = self.events.try_next().transpose() {
                return Poll::Ready(Some(event));
            }
            let wait = self.wait.get_or_insert_with(|| {
                let events = self.events.clone();
                self.shared.start((), move |worker, ()| worker.start_wait_event(&events, None))
            });
            let outcome = ready!(Pin::new(wait).poll(task));
            self.wait = None;
            match outcome {
                Ok(_) => {}
                Err(failed) if failed.error.kind() == ErrorKind::Closed => {
                    return Poll::Ready(self.events.try_next().transpose());
                }
                Err(failed) => return Poll::Ready(Some(Err(failed.error))),
            }
        }
    }
}

#[cfg(feature = "stream")]
impl futures_core::Stream for PeerEventStream {
    type Item = Result<PeerEvent>;

    fn poll_next(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().poll_recv(task)
    }
}
