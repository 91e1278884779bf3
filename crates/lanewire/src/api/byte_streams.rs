//! Streams of bytes between two workers. Each write is one or more active messages, which wait here until they are read.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use foldhash::HashMap;

use super::{Active, Worker};
use crate::{error::Result, memory::Held, message::Endpoint, protocol::Permit, redaction::impl_debug};

/// The longest message of a write. Its receiver allocates it, and never makes one of this length wait.
const MAX_CHUNK: usize = 1 << 20;
/// The second argument of the empty message that ends a stream.
const END: u64 = 1;

/// Names a stream among a worker's. Both sides use the same number, and need no call to open it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId {
    /// The other side.
    pub peer: Endpoint,
    /// Any number, which tells the streams to one peer apart.
    pub number: u64,
}

/// A worker's byte streams. Bytes arrive in order, and without the boundaries of their writes.
///
/// Unread bytes count against their sender as [`Permit`](crate::Permit)s do. So a reader that falls behind by
/// `LANEWIRE_UNMATCHED_BUDGET` holds up all of that peer's streams and active messages.
///
/// ```
/// use lanewire::{ByteStreams, StreamId};
/// # let mut worker = lanewire::Context::builder().transports("shm").build()?.worker()?;
/// # let peer = worker.connect(&worker.address())?;
/// let streams = ByteStreams::new(&mut worker, 7, |_| {});
/// let stream = StreamId { peer, number: 0 };
/// streams.write(&mut worker, stream, b"hello")?;
/// streams.finish(&mut worker, stream)?;
///
/// let mut bytes = [0; 3];
/// assert_eq!(streams.read(&mut worker, stream, &mut bytes)?, 3);
/// assert_eq!(streams.read(&mut worker, stream, &mut bytes)?, 2);
/// assert_eq!(streams.read(&mut worker, stream, &mut bytes)?, 0);
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Clone)]
pub struct ByteStreams {
    handler: u16,
    unread: Arc<Mutex<HashMap<StreamId, Unread>>>,
}

/// What has arrived on one stream. It is never without a chunk.
#[derive(Default)]
struct Unread {
    /// An empty chunk is the stream's end.
    chunks: VecDeque<(Held, Permit)>,
    /// How much of the first chunk has been read.
    offset: usize,
}

impl ByteStreams {
    /// Takes over a handler's id, which must be the same on both sides. `on_arrival` runs as a handler does, whenever a
    /// stream has got bytes or its end.
    pub fn new(
        worker: &mut Worker,
        handler: u16,
        mut on_arrival: impl FnMut(StreamId) + Send + 'static,
    ) -> Self {
        let streams = Self { handler, unread: Arc::default() };
        let own = streams.clone();
        worker.on_message(handler, move |message| {
            let number = match (message.args(), message.payload()) {
                (&[number], [_, ..]) | (&[number, END], []) => number,
                _ => return,
            };
            let stream = StreamId { peer: message.source(), number };
            let permit = message.permit(4 * size_of::<(Held, Permit)>() + size_of::<(StreamId, Unread)>());
            own.lock().entry(stream).or_default().chunks.push_back((message.into_held(), permit));
            on_arrival(stream);
        });
        streams
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<StreamId, Unread>> {
        self.unread.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The message that appends its payload to the stream with this number, for the calls that send without blocking.
    pub fn message<'a>(&self, number: &'a u64) -> Active<'a> {
        Active::handler(self.handler).args(std::slice::from_ref(number))
    }

    /// Writes all the bytes, and returns when they may be changed again.
    pub fn write(&self, worker: &mut Worker, stream: StreamId, bytes: &[u8]) -> Result<()> {
        bytes
            .chunks(MAX_CHUNK)
            .try_for_each(|chunk| worker.send_active(stream.peer, self.message(&stream.number), chunk))
    }

    /// Ends this side's direction. The other stays open.
    pub fn finish(&self, worker: &mut Worker, stream: StreamId) -> Result<()> {
        worker.send_active(stream.peer, Active::handler(self.handler).args(&[stream.number, END]), &[0u8; 0])
    }

    /// Waits for bytes, and gives how many it has read. That is 0 for an empty buffer, and once for the stream's end, after
    /// which the number is free for another stream.
    ///
    /// # Errors
    /// The peer's, if it is lost or closes before the end. All that has arrived is read first.
    pub fn read(&self, worker: &mut Worker, stream: StreamId, buffer: &mut [u8]) -> Result<usize> {
        loop {
            if let Some(len) = self.try_read(stream, buffer) {
                return Ok(len);
            } else if let Err(error) = worker.is_connected(stream.peer) {
                // The peer's last messages may still wait for their handler.
                let mut guard = worker.enter()?;
                guard.engine.core.reactor.expect_events();
                while {
                    guard.progress();
                    self.unread_len(stream).is_none() && guard.engine.has_ready_inbox(stream.peer)
                } {}
                return self.try_read(stream, buffer).ok_or(error);
            }
            worker.wait_for_activity(None)?;
        }
    }

    /// As [`read`](Self::read), but gives `None` instead of waiting. It makes no progress.
    pub fn try_read(&self, stream: StreamId, buffer: &mut [u8]) -> Option<usize> {
        if buffer.is_empty() {
            return Some(0);
        }
        let (mut all, mut filled) = (self.lock(), 0);
        let Unread { chunks, offset } = all.get_mut(&stream)?;
        while let Some((chunk, _)) = chunks.front().filter(|(chunk, _)| filled == 0 || !chunk.is_empty()) {
            let len = (chunk.len() - *offset).min(buffer.len() - filled);
            buffer[filled..][..len].copy_from_slice(&chunk[*offset..][..len]);
            (filled, *offset) = (filled + len, *offset + len);
            if *offset == chunk.len() {
                *offset = 0;
                chunks.pop_front();
            }
            if filled == 0 || filled == buffer.len() {
                break;
            }
        }
        if chunks.is_empty() {
            all.remove(&stream);
        }
        Some(filled)
    }

    /// How many bytes of the oldest message are unread: 0 at the stream's end, and `None` if a read would wait.
    pub fn unread_len(&self, stream: StreamId) -> Option<usize> {
        self.lock().get(&stream).map(|unread| unread.chunks[0].0.len() - unread.offset)
    }

    /// Drops what has arrived on a stream that will not be read.
    pub fn discard(&self, stream: StreamId) {
        self.lock().remove(&stream);
    }
}

impl_debug!(ByteStreams, |self| { handler, .. });
