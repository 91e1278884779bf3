//! Streams of bytes between two workers. Each write is one or more active messages, which wait here until they are read.

mod unread;

use std::{
    ops::Deref,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use foldhash::HashMap;
pub use unread::Unread;

use super::{Active, Worker};
use crate::{
    error::Result,
    memory::Held,
    message::Endpoint,
    protocol::Permit,
    redaction::impl_debug,
    wire::byte_stream::{StreamKind, StreamMessage},
};

/// The longest message of a write. Its receiver allocates it, and never makes one of this length wait.
const MAX_CHUNK: usize = 1 << 20;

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
/// `LANEWIRE_UNMATCHED_BUDGET` holds up all of that peer's streams and active messages. A shared worker's `ByteStream`
/// has a window of its own instead.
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
    /// No queue here is without a chunk.
    unread: Arc<Mutex<HashMap<StreamId, Unread<Chunk>>>>,
}

/// The payload of one message, which no window has allowed. An empty one is the stream's end.
struct Chunk {
    bytes: Held,
    _permit: Permit,
}

impl Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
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
        // A worker that cannot be entered runs no more handlers.
        if let Ok(mut guard) = worker.enter() {
            guard.engine.add_stream_handler(handler.into());
        }
        let own = streams.clone();
        worker.on_message(handler, move |message| {
            let number = match (StreamMessage::decode(message.args()), message.payload()) {
                (Some(StreamMessage { number, kind: StreamKind::Data, .. }), [_, ..])
                | (Some(StreamMessage { number, kind: StreamKind::End, .. }), []) => number,
                _ => return,
            };
            let stream = StreamId { peer: message.source(), number };
            let _permit = message.permit(4 * size_of::<Chunk>() + size_of::<(StreamId, Unread<Chunk>)>());
            own.lock()
                .entry(stream)
                .or_default()
                .chunks
                .push_back(Chunk { bytes: message.into_held(), _permit });
            on_arrival(stream);
        });
        streams
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<StreamId, Unread<Chunk>>> {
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
        let end = StreamMessage { number: stream.number, kind: StreamKind::End, value: 0 }.encode();
        worker.send_active(stream.peer, Active::handler(self.handler).args(&end), &[0u8; 0])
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
        let (mut all, room, mut at) = (self.lock(), buffer.len(), 0);
        let unread = all.get_mut(&stream)?;
        let put = |bytes: &[u8]| {
            buffer[at..][..bytes.len()].copy_from_slice(bytes);
            at += bytes.len();
        };
        let filled = unread.read(room, put, drop);
        if unread.chunks.is_empty() {
            all.remove(&stream);
        }
        Some(filled)
    }

    /// How many bytes of the oldest message are unread: 0 at the stream's end, and `None` if a read would wait.
    pub fn unread_len(&self, stream: StreamId) -> Option<usize> {
        self.lock().get(&stream)?.front().map(<[u8]>::len)
    }

    /// Drops what has arrived on a stream that will not be read.
    pub fn discard(&self, stream: StreamId) {
        self.lock().remove(&stream);
    }
}

impl_debug!(ByteStreams, |self| { handler, .. });
