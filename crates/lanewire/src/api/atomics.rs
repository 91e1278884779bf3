//! Atomics and accumulates.
#![allow(unsafe_code)]

use std::slice;

use super::{
    Request, Worker,
    guard::EngineGuard,
    nonblocking::{source_of, target_of},
};
use crate::{
    error::Result,
    memory::{Number, Operation, bytes_of, bytes_of_mut},
    message::Flow,
    protocol,
    region::Remote,
    wire::access::Action,
};

impl EngineGuard<'_> {
    /// The local address of the target number, if its region is mapped in this process and the atomic is
    /// valid.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn locate_number<T: Number>(&mut self, remote: &Remote, operation: Operation) -> Option<*mut T> {
        // A mapped region starts on a page boundary, so an aligned offset gives an aligned address.
        let is_valid = remote.offset.is_multiple_of(size_of::<T>()) && operation.applies_to(T::TYPE);
        if is_valid {
            protocol::locate_mapped(&mut self.engine.core, remote, size_of::<T>(), true).map(<*mut u8>::cast)
        } else {
            None
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn fetch_slowly<T: Number>(&mut self, remote: &Remote, action: Action, operands: &[T]) -> Result<T> {
        let mut old = T::default();
        self.get_slowly(remote, action, bytes_of(operands), bytes_of_mut(slice::from_mut(&mut old)))
            .map(|()| old)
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
        match guard.locate_number(remote, operation) {
            // SAFETY: the number is aligned, and lies in a mapped region.
            Some(at) => Ok(unsafe { T::update(at, operation, operand) }),
            None => guard.fetch_slowly(remote, Action::Combine(operation, T::TYPE), &[operand]),
        }
    }

    /// Atomically stores `new` if the number is bitwise equal to `expected`, and returns the old value.
    #[inline]
    pub fn compare_swap<T: Number>(&mut self, remote: &Remote, expected: T, new: T) -> Result<T> {
        let mut guard = self.enter()?;
        match guard.locate_number(remote, Operation::Replace) {
            // SAFETY: the number is aligned, and lies in a mapped region.
            Some(at) => Ok(unsafe { T::compare_swap(at, expected, new) }),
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
        if let &[operand] = operands
            && let Some(at) = guard.locate_number(remote, operation)
        {
            // SAFETY: the number is aligned, and lies in a mapped region.
            unsafe { T::update(at, operation, operand) };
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
            let old = operands.clone().select(&crate::memory::Layout::contiguous(0, size_of::<T>()))?;
            Ok(guard.engine.start_get(remote, Action::CompareSwap(T::TYPE), operands, old, true))
        })
    }
}
