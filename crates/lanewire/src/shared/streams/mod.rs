//! Byte streams for tokio. They use the messages and the queue of [`ByteStreams`](crate::ByteStreams), and add ports and
//! windows.
//!
//! Their handler keeps all that a window allows, so a slow reader never holds up the link. `table` has the streams'
//! state and its rules, and the other files let tasks wait for it.

#[cfg(feature = "hyper")]
mod connector;
mod opening;
mod receiving;
mod sending;
mod stream;
mod table;
#[cfg(test)]
mod tests;

use std::{
    mem,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

#[cfg(feature = "hyper")]
pub use connector::StreamConnector;
pub use opening::StreamListener;
pub use stream::ByteStream;
use table::Table;

use super::{
    SharedWorker,
    lock::lock,
    state::LockedState,
    waiting::{WaitKey, spend_budget},
};
use crate::{error::Result, protocol::Engine};

/// A shared worker's streams, once it has any. Their handler cannot reach the worker's state, so they have their own lock.
#[derive(Default)]
pub struct Streams {
    table: Option<Arc<Mutex<Table>>>,
    /// Whether the driver is a tokio task. It then wakes a reader on its own thread, so readers need not spin.
    pub has_tokio_driver: bool,
}

impl Streams {
    /// Passes `wake` the key of each task that may be able to go on.
    #[inline]
    pub fn take_changes(&self, engine: &Engine, wake: impl FnMut(WaitKey)) {
        if let Some(table) = &self.table {
            lock(table).take_changes(engine, wake);
        }
    }
}

impl LockedState {
    /// Sets the streams' handler, unless that has happened. It fails if the worker has closed.
    fn enable_streams(&mut self) -> Result<()> {
        let worker = self.lifecycle.open_worker()?;
        if self.streams.table.is_none() {
            let mut guard = worker.enter()?;
            guard.engine.add_stream_handler(crate::wire::byte_stream::HANDLER);
            guard.engine.watch_session_ends();
            let table = Arc::new(Mutex::new(Table::new(guard.engine.unmatched_budget())));
            drop(guard);
            self.streams.table = Some(table.clone());
            worker.on_stream_message(Box::new(
                move |engine, source, invocation, payload, value| match value {
                    Some(end) => {
                        end.downcast_ref().map(|end| lock(&table).end_session(source, end)).is_some()
                    }
                    None => lock(&table).receive(engine, source, invocation, payload),
                },
            ));
        }
        Ok(())
    }

    /// `call` gets the engine, or the reason why the worker has closed.
    fn with_streams<R>(&mut self, call: impl FnOnce(&mut Table, Result<&mut Engine>) -> R) -> R {
        let table = self.streams.table.as_ref().expect("a stream or a listener has enabled them");
        match self.lifecycle.open_worker().and_then(|worker| worker.enter()) {
            Ok(mut guard) => call(&mut lock(table), Ok(&mut guard.engine)),
            Err(error) => call(&mut lock(table), Err(error)),
        }
    }
}

/// The place of the one task that may wait to read a stream, to write it, or to accept on a port.
struct Waiter {
    key: WaitKey,
    is_waiting: bool,
}

impl Waiter {
    fn new(key: WaitKey) -> Self {
        Self { key, is_waiting: false }
    }

    /// Polls until `find` gives a result. It is told whether this is its last try before the task waits.
    fn poll<T>(
        &mut self,
        shared: &SharedWorker,
        task: &Context<'_>,
        may_spin: impl FnOnce(&Streams) -> bool,
        mut find: impl FnMut(&mut LockedState, bool) -> Option<Result<T>>,
    ) -> Poll<Result<T>> {
        ready!(spend_budget(task));
        let mut state = shared.core().lock_to_poll()?;
        let may_spin = !self.leave(&mut state) && may_spin(&state.streams);
        let (mut state, found) = state.find_or_spin(may_spin, &mut |state| find(state, false));
        if let Some(found) = found.or_else(|| find(&mut state, true)) {
            return Poll::Ready(found);
        }
        state.wait_queues.set_only(self.key, task.waker().clone());
        self.is_waiting = true;
        Poll::Pending
    }

    /// Returns whether the task was waiting.
    fn leave(&mut self, state: &mut LockedState) -> bool {
        if self.is_waiting {
            match state.wait_queues.take_latest(self.key) {
                // Dropping a waker may drop its task, with a stream in it. That defers its calls.
                Some(waker) => drop(waker),
                None => state.note_result_taken(),
            }
        }
        mem::take(&mut self.is_waiting)
    }

    /// For an owner that is being dropped.
    fn take(&mut self) -> Self {
        mem::replace(self, Self::new(self.key))
    }
}
