//! Message buffers: memory from the library, which a peer on this host can map.
#![allow(unsafe_code)]

use std::{ops::RangeBounds, sync::Arc};

use super::{Context, region::bounds_within};
use crate::{
    error::Result,
    memory::{Element, Span, bytes_of, bytes_of_mut, racy_copy},
    redaction::impl_debug,
    region::BufferMemory,
};

/// Memory for long messages. Between two processes on one host, a message from or into it takes one copy and no system
/// call. If both sides use one, each copies half.
///
/// A peer maps the whole buffer with the first such message between the two, and can read and write it from then on. So
/// it cannot be borrowed as a slice: copy with [`read`](Self::read) and [`write`](Self::write), or work through
/// [`as_ptr`](Self::as_ptr). A clone or a [`slice`](Self::slice) names the same bytes, and keeps all of them alive.
///
/// ```
/// # let context = lanewire::Context::builder().transports("shm").build()?;
/// # let (mut sender, mut receiver) = (context.worker()?, context.worker()?);
/// # let peer = sender.connect(&receiver.address())?;
/// let (from, to) = (context.message_buffer(1 << 20)?, context.message_buffer(1 << 20)?);
/// from.write(8, &[1.5f64])?;
///
/// let send = sender.start_send_from(peer, 7, from);
/// receiver.recv_into(7, &to)?;
/// sender.wait(send)?;
///
/// let mut values = [0.0f64; 2];
/// to.read(0, &mut values)?;
/// assert_eq!(values, [0.0, 1.5]);
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Clone)]
pub struct MessageBuffer {
    memory: Arc<BufferMemory>,
    offset: usize,
    len: usize,
}

impl Context {
    /// A zeroed message buffer of `len` bytes, aligned to 4096 bytes, for the workers of this context.
    ///
    /// It uses one file descriptor, and its first message to each peer is slow. So make a few large buffers, and reuse
    /// their slices.
    pub fn message_buffer(&self, len: usize) -> Result<MessageBuffer> {
        let memory =
            self.allocate_shared("a message buffer", len, || BufferMemory::allocate(&self.regions, len))?;
        Ok(MessageBuffer { memory, offset: 0, len })
    }
}

impl MessageBuffer {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A range of its bytes. A receive is fastest into one that starts and ends at multiples of the page size.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (offset, len) = bounds_within(range, self.len)?;
        self.locate(offset, len).map(|_| Self {
            memory: self.memory.clone(),
            offset: self.offset + offset,
            len,
        })
    }

    #[inline]
    fn locate(&self, offset: usize, len: usize) -> Result<*mut u8> {
        crate::error::ensure!(
            offset <= self.len && len <= self.len - offset,
            "{len} bytes at offset {offset} do not lie in a message buffer of {} bytes",
            self.len
        );
        self.memory.backing.locate(self.offset + offset, len)
    }

    /// Copies the bytes from `offset` on into `values`.
    #[inline]
    pub fn read<T: Element>(&self, offset: usize, values: &mut [T]) -> Result<()> {
        let bytes = bytes_of_mut(values);
        // SAFETY: the bytes were located in the buffer.
        self.locate(offset, bytes.len())
            .map(|from| unsafe { racy_copy(from, bytes.as_mut_ptr(), bytes.len()) })
    }

    /// Copies `values` to the bytes from `offset` on.
    #[inline]
    pub fn write<T: Element>(&self, offset: usize, values: &[T]) -> Result<()> {
        let bytes = bytes_of(values);
        // SAFETY: the bytes were located in the buffer.
        self.locate(offset, bytes.len()).map(|to| unsafe { racy_copy(bytes.as_ptr(), to, bytes.len()) })
    }

    /// The address of the first byte. A [raw](crate::raw) call on these bytes takes one copy too. A pointer that was
    /// taken before a fork stays valid in the child, which shares the bytes with its parent.
    pub fn as_ptr(&self) -> *mut u8 {
        // This fails only in a forked child, where a pointer taken after the fork is not promised to be valid.
        let _ = self.memory.backing.expose();
        self.memory.backing.base().wrapping_add(self.offset)
    }

    /// # Safety
    /// The buffer must outlive the span's use.
    #[inline]
    pub(super) unsafe fn span(&self) -> Result<Span> {
        // SAFETY: the caller keeps the bytes alive, and they are copied only in ways that allow a race.
        self.locate(0, self.len).map(|start| unsafe { Span::new(start, self.len) }.in_region())
    }
}

impl_debug!(MessageBuffer, |self| { len: self.len, .. });
