//! Puts and gets.
#![allow(unsafe_code)]

use std::time::Duration;

use super::{
    Part, Request, Worker,
    guard::EngineGuard,
    nonblocking::{source_of, target_of},
};
use crate::{
    error::Result,
    memory::{Element, Span, bytes_of, bytes_of_mut},
    message::{Endpoint, Flow},
    protocol,
    region::Remote,
    wire::access::Action,
};

impl EngineGuard<'_> {
    #[inline(never)]
    pub(super) fn put_slowly(&mut self, remote: &Remote, action: Action, bytes: &[u8]) -> Result<()> {
        // SAFETY: the operation ends before the borrow does.
        let op = self.engine.start_put(remote, action, unsafe { source_of(&bytes) }, false);
        self.finish_borrowed(op).map(drop)
    }

    #[inline(never)]
    pub(super) fn get_slowly(
        &mut self,
        remote: &Remote,
        action: Action,
        operands: &[u8],
        mut bytes: &mut [u8],
    ) -> Result<()> {
        // SAFETY: the operation ends before the borrows do.
        let (operands, sink) = unsafe { (source_of(&operands), target_of(&mut bytes)) };
        let op = self.engine.start_get(remote, action, operands, sink, false);
        self.finish_borrowed(op).map(drop)
    }
}

impl Worker {
    /// Writes `data` into a peer's region, and returns when the put has reached the [completion
    /// level](Remote::level) of `remote`. The peer's program takes no part.
    ///
    /// # Errors
    /// A stale key, a missing right or a range that overflows gives `Denied`, and leaves the target
    /// untouched.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn put<T: Element>(&mut self, remote: &Remote, data: &[T]) -> Result<()> {
        let (bytes, mut guard) = (bytes_of(data), self.enter()?);
        if protocol::put_mapped(&mut guard.engine.core, remote, bytes) {
            Ok(())
        } else {
            guard.put_slowly(remote, Action::Copy, bytes)
        }
    }

    /// A put that never blocks. If it cannot be done or sent at once, it is copied and queued. If it fails
    /// later, the next [`flush`](Self::flush) reports the error.
    pub fn try_put<T: Element>(&mut self, remote: &Remote, data: &[T]) -> Result<Flow> {
        // SAFETY: the span is not kept.
        self.enter()?.engine.put_or_copy(remote, Action::Copy, unsafe { source_of(&data) })
    }

    /// Fills `buffer` from a peer's region.
    ///
    /// # Errors
    /// As for [`put`](Self::put).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn get<T: Element>(&mut self, remote: &Remote, buffer: &mut [T]) -> Result<()> {
        let (bytes, mut guard) = (bytes_of_mut(buffer), self.enter()?);
        if protocol::get_mapped(&mut guard.engine.core, remote, bytes) {
            Ok(())
        } else {
            guard.get_slowly(remote, Action::Copy, &[], bytes)
        }
    }

    /// Starts a put from any owner of a slice.
    pub fn start_put<T: Element, B>(&mut self, remote: &Remote, buffer: B) -> Request<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        Request::start(self.enter(), buffer, None, |guard, buffer| {
            // SAFETY: the request keeps the buffer in place.
            guard.engine.start_put(remote, Action::Copy, unsafe { source_of(buffer) }, true)
        })
    }

    /// Starts a get into any owner of a mutable slice.
    pub fn start_get<T: Element, B>(&mut self, remote: &Remote, buffer: B) -> Request<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        Request::start(self.enter(), buffer, None, |guard, buffer| {
            // SAFETY: the request keeps the buffer in place.
            guard.engine.start_get(remote, Action::Copy, Span::EMPTY, unsafe { target_of(buffer) }, true)
        })
    }

    /// Starts a put from this process's regions.
    pub fn start_put_from(&mut self, remote: &Remote, part: Part) -> Request<Part> {
        Request::try_start(self.enter(), part, |guard, part| {
            // SAFETY: the request keeps the part.
            Ok(guard.engine.start_put(remote, Action::Copy, unsafe { part.span() }?, true))
        })
    }

    /// Starts a get into this process's regions.
    pub fn start_get_into(&mut self, remote: &Remote, part: Part) -> Request<Part> {
        Request::try_start(self.enter(), part, |guard, part| {
            // SAFETY: the request keeps the part.
            Ok(guard.engine.start_get(remote, Action::Copy, Span::EMPTY, unsafe { part.span() }?, true))
        })
    }

    /// Orders operations to a peer: everything started after the fence, including messages, takes effect
    /// after the puts, gets and atomics started before it. It does not wait.
    pub fn fence(&mut self, peer: Endpoint) -> Result<()> {
        self.enter()?.engine.fence(peer)
    }

    /// Waits until all puts, gets and atomics started to a peer have taken effect. It fails if, since the
    /// last flush, the peer has refused one that had already completed locally.
    pub fn flush(&mut self, peer: Endpoint) -> Result<()> {
        let mut guard = self.enter()?;
        let op = guard.engine.start_flush(peer, None);
        guard.finish_borrowed(op).map(drop)
    }

    /// Starts a flush, which may have a time limit.
    pub fn start_flush(&mut self, peer: Endpoint, timeout: Option<Duration>) -> Request<()> {
        Request::start(self.enter(), (), None, |guard, ()| guard.engine.start_flush(peer, timeout))
    }

    /// Flushes every peer, and returns the first error.
    pub fn flush_all(&mut self) -> Result<()> {
        let peers = self.enter()?.engine.core.unflushed_peers();
        let flushes: Vec<_> = peers.into_iter().map(|peer| self.start_flush(peer, None)).collect();
        let results: Vec<_> = flushes.into_iter().map(|flush| self.wait(flush)).collect();
        results.into_iter().try_for_each(|result| result.map(drop).map_err(Into::into))
    }
}
