//! Puts, gets and atomics.
#![allow(unsafe_code)]

use std::{slice, time::Duration};

use super::{
    Request, Worker,
    guard::EngineGuard,
    nonblocking::{source_of, target_of},
};
use crate::{
    error::Result,
    memory::{Element, Layout, Number, Operation, Span, bytes_of, bytes_of_mut},
    message::{Endpoint, Flow},
    protocol,
    region::Remote,
    wire::access::Action,
};

impl EngineGuard<'_> {
    #[inline(never)]
    fn put_slowly(&mut self, remote: &Remote, action: Action, bytes: &[u8]) -> Result<()> {
        // SAFETY: the operation ends before the borrow does.
        let op = self.engine.start_put(remote, action, unsafe { source_of(&bytes) }, false);
        self.finish_borrowed(op).map(drop)
    }

    #[inline(never)]
    fn get_slowly(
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

    /// Calls `update` with the address of the target number, if its region is mapped in this process and the atomic is
    /// valid.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn update_mapped<T: Number>(
        &mut self,
        remote: &Remote,
        operation: Operation,
        update: impl FnOnce(*mut T) -> T,
    ) -> Option<T> {
        // A mapped region starts on a page boundary, so an aligned offset gives an aligned address.
        if !(remote.offset.is_multiple_of(size_of::<T>()) && operation.applies_to(T::TYPE)) {
            return None;
        }
        protocol::write_mapped(&mut self.engine.core, remote, size_of::<T>(), |at| update(at.cast()))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn fetch_slowly<T: Number>(&mut self, remote: &Remote, action: Action, operands: &[T]) -> Result<T> {
        let mut old = T::default();
        self.get_slowly(remote, action, bytes_of(operands), bytes_of_mut(slice::from_mut(&mut old)))
            .map(|()| old)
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

impl Worker {
    /// Atomically combines `operand` into a number in a peer's region, and returns the old value. The
    /// number's address must be a multiple of its size.
    ///
    /// ```
    /// # use lanewire::{Operation, Remote, Rights};
    /// # let context = lanewire::Context::builder().transports("shm").build()?;
    /// # let (target, mut worker) = (context.worker()?, context.worker()?);
    /// # let (peer, region) = (worker.connect(&target.address())?, context.allocate(8)?);
    /// let ticket = Remote::at(peer, region.key(.., Rights::ATOMIC)?, 0);
    /// assert_eq!(worker.fetch(&ticket, Operation::Sum, 5u64)?, 0);
    /// assert_eq!(worker.compare_swap(&ticket, 5u64, 9)?, 5);
    /// assert_eq!(worker.fetch(&ticket, Operation::Replace, 0u64)?, 9);
    /// # Ok::<(), lanewire::Error>(())
    /// ```
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn fetch<T: Number>(&mut self, remote: &Remote, operation: Operation, operand: T) -> Result<T> {
        let mut guard = self.enter()?;
        // SAFETY: the number is aligned, and lies in a mapped region.
        match guard.update_mapped(remote, operation, |at| unsafe { T::update(at, operation, operand) }) {
            Some(old) => Ok(old),
            None => guard.fetch_slowly(remote, Action::Combine(operation, T::TYPE), &[operand]),
        }
    }

    /// Atomically stores `new` if the number is bitwise equal to `expected`, and returns the old value.
    #[inline]
    pub fn compare_swap<T: Number>(&mut self, remote: &Remote, expected: T, new: T) -> Result<T> {
        let mut guard = self.enter()?;
        // SAFETY: the number is aligned, and lies in a mapped region.
        let swap = |at| unsafe { T::compare_swap(at, expected, new) };
        match guard.update_mapped(remote, Operation::Replace, swap) {
            Some(old) => Ok(old),
            None => guard.fetch_slowly(remote, Action::CompareSwap(T::TYPE), &[expected, new]),
        }
    }

    /// Combines each operand atomically into its element of a peer's array, and fetches nothing. In other
    /// respects it is a put: it can have a layout, a counter, a notice and a level.
    #[inline]
    pub fn accumulate<T: Number>(
        &mut self,
        remote: &Remote,
        operation: Operation,
        operands: &[T],
    ) -> Result<()> {
        let mut guard = self.enter()?;
        // SAFETY: the number is aligned, and lies in a mapped region.
        let update = |at| unsafe { T::update(at, operation, operands[0]) };
        if operands.len() == 1 && guard.update_mapped(remote, operation, update).is_some() {
            return Ok(());
        }
        guard.put_slowly(remote, Action::Combine(operation, T::TYPE), bytes_of(operands))
    }

    /// An [`accumulate`](Self::accumulate) that never blocks. It behaves as [`try_put`](Self::try_put) does.
    pub fn try_accumulate<T: Number>(
        &mut self,
        remote: &Remote,
        operation: Operation,
        operands: &[T],
    ) -> Result<Flow> {
        // SAFETY: the span is not kept.
        self.enter()?
            .engine
            .put_or_copy(remote, Action::Combine(operation, T::TYPE), unsafe { source_of(&operands) })
    }

    /// Starts an accumulate.
    pub fn start_accumulate<T: Number, B>(
        &mut self,
        remote: &Remote,
        operation: Operation,
        operands: B,
    ) -> Request<B>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        Request::start(self.enter(), operands, None, |guard, operands| {
            // SAFETY: the request keeps the buffer in place.
            guard.engine.start_put(
                remote,
                Action::Combine(operation, T::TYPE),
                unsafe { source_of(operands) },
                true,
            )
        })
    }

    /// Starts a fetching atomic on up to 8 KiB of numbers. The old values overwrite the operands.
    pub fn start_fetch<T: Number, B>(
        &mut self,
        remote: &Remote,
        operation: Operation,
        operands: B,
    ) -> Request<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        Request::try_start(self.enter(), operands, |guard, operands| {
            // SAFETY: the request keeps the buffer in place, and the operands are read before any result is
            // written.
            let buffer = unsafe { target_of(operands) };
            let operands = remote.select(buffer.clone())?;
            Ok(guard.engine.start_get(remote, Action::Combine(operation, T::TYPE), operands, buffer, true))
        })
    }

    /// Starts a compare-and-swap. The request returns `[old, new]`.
    pub fn start_compare_swap<T: Number>(&mut self, remote: &Remote, expected: T, new: T) -> Request<[T; 2]> {
        Request::try_start(self.enter(), [expected, new], |guard, pair| {
            // SAFETY: the request keeps the pair in place, and the operands are read before the result is
            // written.
            let operands = unsafe { target_of(pair) };
            let old = operands.clone().select(&Layout::contiguous(0, size_of::<T>()))?;
            Ok(guard.engine.start_get(remote, Action::CompareSwap(T::TYPE), operands, old, true))
        })
    }
}
