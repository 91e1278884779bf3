//! The sending half of a stream. It keeps no bytes: a write copies into the link what the window and the link take.

use std::io::IoSlice;

use crate::{
    api::StreamId,
    error::{Error, ErrorKind, Result},
    memory::Source,
    protocol::Engine,
    wire::{
        byte_stream::{FIRST_WINDOW, HANDLER, StreamKind, StreamMessage},
        frame::Kind,
    },
};

/// Slices are joined into messages of up to this length. That costs a copy, and saves a frame or a system call.
const LOCAL_JOIN_LIMIT: usize = 2 << 10;
const NETWORK_JOIN_LIMIT: usize = 32 << 10;

/// The arguments of a message to a stream's other side. The side that opened a stream has an even number for it, and the
/// other side the next.
pub fn arguments(id: StreamId, kind: StreamKind, value: u64) -> [u64; 3] {
    StreamMessage { number: id.number ^ 1, kind, value }.encode()
}

pub struct Sending {
    sent: u64,
    /// The position up to which the reader has granted room.
    limit: u64,
    /// The id of its last message that the link did not take at once. One at a time may wait in the peer's queue, which
    /// bounds the copies and makes streams take turns.
    queued: Option<u64>,
    is_finished: bool,
    /// Why nothing reaches the reader any more, and how much that had read, if it has said so.
    failure: Option<(Error, Option<u64>)>,
}

impl Sending {
    pub fn new() -> Self {
        Self { sent: 0, limit: FIRST_WINDOW as u64, queued: None, is_finished: false, failure: None }
    }

    pub fn raise_limit(&mut self, limit: u64) {
        self.limit = self.limit.max(limit);
    }

    pub fn fail(&mut self, error: Error, read: Option<u64>) {
        self.failure.get_or_insert((error, read));
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// The id of its message that waits in the peer's queue.
    pub fn queued(&self, engine: &Engine, id: StreamId) -> Option<u64> {
        self.queued.filter(|&message| engine.is_queued(id.peer, message))
    }

    /// Returns how many bytes it took. With `may_queue`, it takes one chunk although the link has no room.
    pub fn write(
        &mut self,
        engine: &mut Engine,
        id: StreamId,
        slices: &[IoSlice<'_>],
        may_queue: bool,
        joined: &mut Vec<u8>,
    ) -> Result<usize> {
        if self.is_finished {
            return Err(Error::new(ErrorKind::Closed, "the stream has been shut down for writing"));
        } else if let Some((error, _)) = &self.failure {
            return Err(error.clone());
        }
        let (carriage, start) = (engine.carriage(id.peer)?, self.sent);
        let join_limit = if carriage.is_shared_memory { LOCAL_JOIN_LIMIT } else { NETWORK_JOIN_LIMIT };
        let mut slices = slices.iter().map(|slice| &**slice).filter(|slice| !slice.is_empty()).peekable();
        let mut rest: &[u8] = &[];
        while self.sent < self.limit
            && let Some(slice) = Some(rest).filter(|rest| !rest.is_empty()).or_else(|| slices.next())
        {
            let room = (self.limit - self.sent).min(carriage.chunk_len as u64) as usize;
            let (mut chunk, after) = slice.split_at(room.min(slice.len()));
            rest = after;
            let fits = |len: usize, next: &[u8]| len + next.len() <= room.min(join_limit);
            if slices.peek().is_some_and(|next| fits(slice.len(), next)) {
                joined.clear();
                joined.extend_from_slice(slice);
                while let Some(next) = slices.next_if(|next| fits(joined.len(), next)) {
                    joined.extend_from_slice(next);
                }
                chunk = joined;
            }
            let end = self.sent + chunk.len() as u64;
            let args = arguments(
                id,
                if end == self.limit { StreamKind::LastData } else { StreamKind::Data },
                self.sent,
            );
            if !engine.send_now(id.peer, Kind::Active, HANDLER, &args, Source::of(chunk)) {
                if may_queue && self.sent == start && self.queued(engine, id).is_none() {
                    (self.queued, self.sent) = (engine.send_or_queue(id.peer, &args, chunk)?, end);
                }
                break;
            }
            self.sent = end;
        }
        Ok((self.sent - start) as usize)
    }

    /// Ends this direction. It fails if the reader is known to have missed any bytes.
    pub fn finish(&mut self, engine: Result<&mut Engine>, id: StreamId) -> Result<()> {
        match &self.failure {
            _ if self.is_finished => {}
            Some((_, read)) if *read == Some(self.sent) => {}
            Some((error, _)) => return Err(error.clone()),
            None => _ = engine?.send_or_queue(id.peer, &arguments(id, StreamKind::End, self.sent), &[])?,
        }
        self.is_finished = true;
        Ok(())
    }
}
