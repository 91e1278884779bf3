//! A stream's handle, and how its reads and writes wait.

use std::{
    io::{self, IoSlice},
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Waiter;
use crate::{
    api::StreamId,
    error::Result,
    message::Endpoint,
    protocol::Engine,
    redaction::impl_debug,
    shared::{SharedWorker, state::LockedState, waiting::WaitKey},
};

/// After so many bytes in a row, a stream counts as bulk. Its reader then waits at the ring for the next chunk, which saves
/// the copy that the driver would make.
const BULK_RUN: usize = 256 << 10;
/// A shorter read that leaves room in its buffer ends such a run.
const LONG_READ: usize = 4 << 10;
/// How many times that reader polls the ring: about as long as it takes to write a chunk.
const BULK_SPINS: u32 = 256;

/// A stream of bytes in both directions, for tokio's `AsyncRead` and `AsyncWrite`. It requires the `tokio` feature.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
/// # let (shared, driver) = lanewire::Context::builder().transports("shm").build()?.worker()?.share()?;
/// # tokio::spawn(driver.on_tokio());
/// # let peer = shared.connect(&shared.address())?;
/// let mut listener = shared.listen_for_streams(80)?;
///
/// let mut client = shared.connect_stream(peer, 80).await?;
/// client.write_all(b"hello").await?;
/// client.shutdown().await?;
///
/// let mut text = String::new();
/// listener.accept().await?.read_to_string(&mut text).await?;
/// assert_eq!(text, "hello");
/// # Ok(())
/// # }
/// ```
///
/// Each direction has its own window, so a slow reader holds up only its own writer. `shutdown` ends this side's
/// direction, and nothing else gives the peer an end of file. What was written before it arrives even if the stream is then
/// dropped. Use `tokio::io::split` to read and write in different tasks.
///
/// # Errors
/// A read fails with `ConnectionReset`, after the last byte that arrived, if the stream is dropped, closed or lost without
/// a shutdown. A write fails with `BrokenPipe` once the stream is shut down here or known to be dropped there, and with
/// `ConnectionReset` if the peer is lost. Each error holds the library's [`Error`](crate::Error).
pub struct ByteStream {
    shared: SharedWorker,
    id: StreamId,
    /// Whether the endpoint was dialled for this stream alone, and is closed with it.
    owns_endpoint: bool,
    reader: Waiter,
    writer: Waiter,
    /// The bytes of the long reads since the last short one, or since the reader last waited at the ring in vain.
    run: usize,
    /// Whether it was written since it was last read, so that a reply may be about to come.
    has_written: bool,
}

impl ByteStream {
    pub(super) fn new(shared: &SharedWorker, (id, serial): (StreamId, u64), owns_endpoint: bool) -> Self {
        let [reader, writer] = [WaitKey::Reader(serial), WaitKey::Writer(serial)].map(Waiter::new);
        Self { shared: shared.clone(), id, owns_endpoint, reader, writer, run: 0, has_written: false }
    }

    /// The other side.
    pub fn peer(&self) -> Endpoint {
        self.id.peer
    }

    /// Runs a call under the lock, and then sends what the links have batched.
    fn flush_after(&self, call: impl FnOnce(&mut LockedState) -> Result<()>) -> Poll<io::Result<()>> {
        let mut state = self.shared.core().lock_to_poll()?;
        call(&mut state)?;
        state.with_streams(|_, engine| engine.into_iter().for_each(Engine::flush_links));
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (Self { shared, id, reader, run, has_written, .. }, room) = (self.get_mut(), buffer.remaining());
        if room == 0 {
            return Poll::Ready(Ok(()));
        }
        // HTTP/2 reads before it writes, so a reader that always spun would delay its own request.
        let may_spin = |streams: &super::Streams| mem::take(has_written) && !streams.has_tokio_driver;
        let find = |state: &mut LockedState, _| {
            let is_bulk = *run >= BULK_RUN && state.backlog == 0 && !state.wait_policy.brief_spin().is_zero();
            let spins = if is_bulk { BULK_SPINS } else { 0 };
            let found = state.with_streams(|table, engine| table.read(engine, *id, buffer, spins));
            match found {
                // A driver that kept polling would take the next chunks out of the ring.
                Some(_) if is_bulk => state.streak = state.streak.saturating_add(1),
                None if is_bulk => *run = 0,
                _ => {}
            }
            found
        };
        ready!(reader.poll(shared, task, may_spin, find))
            .map_err(|error| io::Error::new(io::ErrorKind::ConnectionReset, error))?;
        let len = room - buffer.remaining();
        *run = if len >= LONG_READ.min(room) { run.saturating_add(len) } else { 0 };
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(task, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { shared, id, writer, has_written, .. } = self.get_mut();
        *has_written = true;
        let find = |state: &mut LockedState, is_last_try| {
            state.with_streams(|table, engine| match engine {
                Ok(engine) => table.write(engine, *id, slices, is_last_try),
                Err(closed) => Some(Err(closed)),
            })
        };
        writer.poll(shared, task, |_| true, find).map_err(io::Error::from)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.flush_after(|_| Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.flush_after(|state| state.with_streams(|table, engine| table.finish(engine, self.id)))
    }
}

impl Drop for ByteStream {
    fn drop(&mut self) {
        let (id, waiters) = (self.id, [self.reader.take(), self.writer.take()]);
        self.shared.core().run_or_defer(move |state| {
            waiters.into_iter().for_each(|mut waiter| _ = waiter.leave(state));
            state.with_streams(|table, engine| table.close(engine.ok(), id));
        });
        if self.owns_endpoint {
            drop(self.shared.disconnect(id.peer));
        }
    }
}

impl_debug!(ByteStream, |self| { id, .. });

/// A service finds its client's endpoint among the extensions of each request.
#[cfg(feature = "tonic")]
impl tonic::transport::server::Connected for ByteStream {
    type ConnectInfo = Endpoint;

    fn connect_info(&self) -> Endpoint {
        self.peer()
    }
}
