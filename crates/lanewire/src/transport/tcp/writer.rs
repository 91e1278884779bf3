//! The writing half of a TCP lane.
#![allow(unsafe_code)]

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use super::outbox::Outbox;
use crate::{
    memory::{Source, Span},
    os::{
        self,
        socket::{MAX_PIECES, Socket, piece, would_block},
    },
    wire::frame::Head,
};

/// Frames are packed into one write up to this size.
const BATCH: usize = 64 << 10;
/// A send this long after the last write is no part of a burst, and goes at once.
const BURST_GAP: Duration = Duration::from_micros(20);
const UNSENT_LIMIT: usize = 512 << 10;
/// Control frames have their own limit, as acknowledgements must get through a full lane.
const CONTROL_UNSENT_LIMIT: usize = 4 << 20;
const UNACKNOWLEDGED_LIMIT: usize = 64 << 20;

pub struct Writer {
    pub outbox: Outbox,
    /// `None` between two connections.
    pub socket: Option<Arc<Socket>>,
    pub writes: u64,
    /// Whether the poller also reports room to write.
    pub awaits_room: bool,
    pieces: Vec<libc::iovec>,
    poll_of_last_send: u64,
    burst_seen: Option<Instant>,
}

impl Writer {
    pub fn new() -> Self {
        let (outbox, pieces) = (Outbox::default(), Vec::new());
        Self {
            outbox,
            socket: None,
            writes: 0,
            awaits_room: false,
            pieces,
            poll_of_last_send: 0,
            burst_seen: None,
        }
    }

    #[inline(always)]
    fn has_room(&self, head: Head) -> bool {
        if head.is_control() {
            self.outbox.unsent() < CONTROL_UNSENT_LIMIT
        } else {
            self.outbox.unsent() < UNSENT_LIMIT && self.outbox.unacknowledged() < UNACKNOWLEDGED_LIMIT
        }
    }

    #[inline(never)]
    pub fn write(&mut self, head: Head, words: &[u64], payload: Source<'_>) -> bool {
        let has_room = self.has_room(head);
        if has_room {
            self.outbox.append(head.sized(words.len(), payload.len()).0, words, payload);
        }
        has_room
    }

    /// Writes a chunk of a transfer whose payload stays where it lies.
    pub fn lend(&mut self, head: Head, transfer: u64, span: &Span, from: usize, len: usize) -> bool {
        let has_room = self.has_room(head);
        if has_room {
            self.outbox.append(head.sized(2, len).0, &[transfer, from as u64], Source::of(&[]));
            self.outbox.lend(span, from, len, transfer);
        }
        has_room
    }

    /// Whether the frame of `len` bytes that was just appended should go now, not with those that follow.
    /// The first send after a poll does, as its sender may be waiting for an answer.
    #[inline]
    pub fn is_urgent(&mut self, len: usize, poll: u64) -> bool {
        let unsent = self.outbox.unsent();
        if std::mem::replace(&mut self.poll_of_last_send, poll) != poll {
            return true;
        }
        if unsent > len {
            return unsent / BATCH != (unsent - len) / BATCH;
        }
        len >= BATCH || self.burst_seen.is_some_and(|seen| os::now() - seen > BURST_GAP)
    }

    /// Hands unsent bytes to the kernel, and says whether it took any.
    pub fn flush(&mut self) -> io::Result<bool> {
        let Some(socket) = self.socket.as_ref().filter(|_| self.outbox.unsent() != 0) else {
            return Ok(false);
        };
        let written = if let Some(block) = self.outbox.unsent_block() {
            socket.write(block)
        } else {
            self.outbox.for_each_unsent(|start, len| {
                if self.pieces.len() < MAX_PIECES && len != 0 {
                    self.pieces.push(piece(start, len));
                }
            });
            // SAFETY: the pieces are the outbox's own bytes, and spans that are lent to it.
            let written = unsafe { socket.write_pieces(&self.pieces) };
            self.pieces.clear();
            written
        };
        match written {
            Ok(count) => {
                self.outbox.mark_sent(count);
                self.writes += 1;
                self.burst_seen = Some(os::now());
                Ok(true)
            }
            Err(error) if would_block(&error) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

// SAFETY: the only raw pointers are in `pieces`, which is empty between calls.
unsafe impl Send for Writer {}
