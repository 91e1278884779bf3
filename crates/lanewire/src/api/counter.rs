//! Counters, and waiting for them.

use std::{fmt, sync::Arc, time::Duration};

use super::{Context, Region, Request, Worker};
use crate::{
    error::Result,
    message::Endpoint,
    region::{Key, LocalCounter, Remote, Rights},
};

/// A 64-bit count of the bytes that puts or gets have delivered. It starts at 0, and clones share the count.
///
/// ```
/// # use lanewire::{Level, Remote, Rights};
/// # let context = lanewire::Context::builder().transports("shm").build()?;
/// # let (mut target, mut initiator) = (context.worker()?, context.worker()?);
/// # let peer = initiator.connect(&target.address())?;
/// let (region, landed) = (context.allocate(4096)?, context.counter()?);
/// let key = region.key(.., Rights::ALL)?;
///
/// initiator.put(&Remote::at(peer, key, 0).counter(landed.key()).level(Level::Local), &[7u8; 100])?;
///
/// target.wait_counter(&landed, 100)?;
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Clone)]
pub struct Counter {
    pub(super) local_counter: LocalCounter,
    key: Key,
    _region: Arc<Region>,
}

impl Context {
    /// A new counter. It uses one file descriptor.
    pub fn counter(&self) -> Result<Counter> {
        let region = self.allocate(LocalCounter::LEN)?;
        let (key, local_counter) =
            (region.key(.., Rights::ALL)?, LocalCounter::new(region.backing.clone(), 0)?);
        Ok(Counter { local_counter, key, _region: Arc::new(region) })
    }
}

impl Counter {
    /// The key that a peer passes to [`Remote::counter`], so that its puts advance this counter.
    pub fn key(&self) -> Key {
        self.key
    }

    /// The current value. This does not make progress; [`Worker::test_counter`] does.
    #[inline]
    pub fn value(&self) -> Result<u64> {
        self.local_counter.backing.check_process().map(|()| self.local_counter.value())
    }

    /// Adds to the counter and wakes its waiters. The addition wraps, so it can also lower the value.
    pub fn add(&self, amount: u64) -> Result<()> {
        self.local_counter.backing.check_process().map(|()| self.local_counter.add(amount))
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Counter").field(&self.value().ok()).finish()
    }
}

impl Remote {
    /// Makes a get advance a counter of this process by the number of bytes that have arrived.
    pub fn local_counter(mut self, counter: &Counter) -> Self {
        self.local_counter = Some(counter.local_counter.clone());
        self
    }
}

/// The condition of a wait for a counter. A plain `u64` converts into a wait for that value.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Until {
    pub(super) value: u64,
    pub(super) from: Endpoint,
    pub(super) timeout: Option<Duration>,
}

impl Until {
    /// Waits until the counter is at least `value`.
    #[inline]
    pub const fn value(value: u64) -> Self {
        Self { value, from: Endpoint::ANY, timeout: None }
    }

    /// Names the peer whose puts are awaited, so that the wait fails if that peer fails.
    #[inline]
    pub const fn source(self, peer: Endpoint) -> Self {
        Self { from: peer, ..self }
    }

    /// Fails the wait with `TimedOut` after this time.
    #[inline]
    pub const fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

impl From<u64> for Until {
    #[inline]
    fn from(value: u64) -> Self {
        Self::value(value)
    }
}

impl Worker {
    /// Returns whether a counter has reached `value`. If it has not yet, this first makes progress once.
    pub fn test_counter(&mut self, counter: &Counter, value: u64) -> Result<bool> {
        if counter.value()? < value {
            self.enter()?.poll();
        }
        Ok(counter.value()? >= value)
    }

    /// Waits until a counter of this context has reached a value. A long wait sleeps.
    pub fn wait_counter(&mut self, counter: &Counter, until: impl Into<Until>) -> Result<()> {
        let (Until { value, from, timeout }, mut guard) = (until.into(), self.enter()?);
        let op = guard.engine.start_watch(&counter.local_counter, value, from, timeout);
        guard.finish_borrowed(op).map(drop)
    }

    /// Starts to wait for a counter.
    pub fn start_wait_counter(&mut self, counter: &Counter, until: impl Into<Until>) -> Request<()> {
        let Until { value, from, timeout } = until.into();
        Request::start(self.enter(), (), None, |guard, ()| {
            guard.engine.start_watch(&counter.local_counter, value, from, timeout)
        })
    }
}
