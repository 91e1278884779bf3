//! The memory of tagged messages: the heap or, with `--allocated`, the library's message buffers.

use anyhow::Result;
use lanewire::{MessageBuffer, Request, Status};

use crate::{
    arguments::{buffer, check_total_size},
    bench::{pair::Pair, verify::Contents},
};

/// The tag of the measured messages.
pub const DATA: u64 = 0;
const CACHE_LINE: usize = 64;

/// The buffer of one message, and the calls that send it to the other side or receive into it.
///
/// `scratch` is for memory that cannot be borrowed as a slice.
pub trait TaggedBuffer: Send + Sized + 'static {
    fn several(pair: &Pair, size: usize, count: usize) -> Result<Vec<Self>>;

    fn fill<C: Contents>(&mut self, number: u64, scratch: &mut Vec<u8>) -> Result<()>;

    fn check<C: Contents>(&self, len: usize, number: u64, scratch: &mut Vec<u8>) -> Result<()>;

    fn send(&self, pair: &mut Pair) -> lanewire::Result<()>;

    fn recv(&mut self, pair: &mut Pair) -> lanewire::Result<Status>;

    fn start_send(self, pair: &mut Pair) -> Request<Self>;

    fn start_recv(self, pair: &mut Pair) -> Request<Self>;
}

impl TaggedBuffer for Vec<u8> {
    fn several(_: &Pair, size: usize, count: usize) -> Result<Vec<Self>> {
        (0..count).map(|_| buffer(size, size.saturating_mul(count))).collect()
    }

    #[inline(always)]
    fn fill<C: Contents>(&mut self, number: u64, _: &mut Vec<u8>) -> Result<()> {
        C::fill(self, number);
        Ok(())
    }

    #[inline(always)]
    fn check<C: Contents>(&self, len: usize, number: u64, _: &mut Vec<u8>) -> Result<()> {
        C::check(self, len, number)
    }

    #[inline(always)]
    fn send(&self, pair: &mut Pair) -> lanewire::Result<()> {
        pair.worker.send(pair.peer, DATA, self)
    }

    #[inline(always)]
    fn recv(&mut self, pair: &mut Pair) -> lanewire::Result<Status> {
        pair.worker.recv(pair.filter(DATA), self)
    }

    #[inline(always)]
    fn start_send(self, pair: &mut Pair) -> Request<Self> {
        pair.worker.start_send(pair.peer, DATA, self)
    }

    #[inline(always)]
    fn start_recv(self, pair: &mut Pair) -> Request<Self> {
        pair.worker.start_recv(pair.filter(DATA), self)
    }
}

impl TaggedBuffer for MessageBuffer {
    /// Slices of one buffer, as each buffer takes a descriptor.
    fn several(pair: &Pair, size: usize, count: usize) -> Result<Vec<Self>> {
        check_total_size(size.saturating_mul(count))?;
        let stride = size.max(1).next_multiple_of(CACHE_LINE);
        let whole = pair.worker.context().message_buffer(stride * count)?;
        (0..count).map(|index| Ok(whole.slice(index * stride..index * stride + size)?)).collect()
    }

    #[inline(always)]
    fn fill<C: Contents>(&mut self, number: u64, scratch: &mut Vec<u8>) -> Result<()> {
        if C::TOUCHES_BYTES {
            scratch.resize(self.len(), 0);
            C::fill(scratch, number);
            self.write(0, scratch)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn check<C: Contents>(&self, len: usize, number: u64, scratch: &mut Vec<u8>) -> Result<()> {
        if C::TOUCHES_BYTES {
            scratch.resize(self.len(), 0);
            self.read(0, scratch)?;
            C::check(scratch, len, number)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn send(&self, pair: &mut Pair) -> lanewire::Result<()> {
        pair.worker.send_from(pair.peer, DATA, self)
    }

    #[inline(always)]
    fn recv(&mut self, pair: &mut Pair) -> lanewire::Result<Status> {
        pair.worker.recv_into(pair.filter(DATA), self)
    }

    #[inline(always)]
    fn start_send(self, pair: &mut Pair) -> Request<Self> {
        pair.worker.start_send_from(pair.peer, DATA, self)
    }

    #[inline(always)]
    fn start_recv(self, pair: &mut Pair) -> Request<Self> {
        pair.worker.start_recv_into(pair.filter(DATA), self)
    }
}
