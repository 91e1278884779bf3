//! The reading half of a TCP lane.
#![allow(unsafe_code)]

use std::{io, sync::Arc};

use crate::{
    memory::{Landing, View},
    os::socket::{MAX_PIECES, Socket, piece, would_block},
    wire::{
        Malformed,
        frame::{self, Cut, Frame},
    },
};

const FIRST_BUFFER: usize = 2048;
/// The buffer grows to this size for speed, and past it only for one long frame.
const GROWN_BUFFER: usize = 128 << 10;
/// Behind a chunk, only this much is read, so that the next chunk also lands without a copy.
const LOOK_AHEAD: usize = 512;
/// The sender keeps its copies until it hears of them, which it does after this many bytes.
const ACKNOWLEDGE_AFTER: u64 = 256 << 10;
/// Lent bytes cost the sender nothing to keep, so they count for less.
const LENT_DISCOUNT: u64 = 32;

pub struct Reader {
    /// `None` between two connections.
    pub socket: Option<Arc<Socket>>,
    /// How many bytes of the session's stream have been read.
    pub position: u64,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    was_filled: bool,
    unacknowledged: u64,
    chunk: Option<Rest>,
    pieces: Vec<libc::iovec>,
}

/// What is still to come of a chunk.
#[derive(Clone, Copy)]
pub struct Rest {
    pub transfer: u64,
    pub offset: u64,
    pub len: usize,
}

pub enum Piece<'a> {
    Frame(Frame<'a>),
    Chunk { transfer: u64, offset: u64, bytes: View<'a> },
}

impl Reader {
    pub fn new() -> Self {
        Self {
            socket: None,
            position: 0,
            buffer: Vec::new(),
            start: 0,
            end: 0,
            was_filled: false,
            unacknowledged: 0,
            chunk: None,
            pieces: Vec::new(),
        }
    }

    /// The chunk that the next bytes on the socket belong to.
    pub fn chunk_in_progress(&self) -> Option<Rest> {
        self.chunk.filter(|_| self.start == self.end)
    }

    /// Reads once. With a `target`, the bytes of the chunk in progress go straight to their place. Gives the
    /// number of bytes that did, or `None` if the socket had nothing.
    #[inline]
    pub fn fill(&mut self, target: Option<&mut Landing>) -> io::Result<Option<usize>> {
        self.make_room();
        let Some(socket) = &self.socket else { return Ok(None) };
        let (mut direct, free) = (0, &mut self.buffer[self.end..]);
        let read = if let (Some(target), Some(rest)) = (target, self.chunk) {
            target.span().for_each_run(target.filled(), rest.len, |start, len| {
                if self.pieces.len() < MAX_PIECES - 1 {
                    self.pieces.push(piece(start, len));
                    direct += len;
                }
            });
            self.pieces.push(piece(free.as_mut_ptr(), free.len().min(LOOK_AHEAD)));
            // SAFETY: the pieces are runs of a span, and the free end of the buffer.
            let read = unsafe { socket.read_pieces(&self.pieces) };
            self.pieces.clear();
            // SAFETY: the kernel fills the pieces in order, and they start where the landing stood.
            unsafe { target.advance(read.as_ref().map_or(0, |&count| count.min(direct))) };
            read
        } else {
            socket.read(free)
        };
        let count = match read {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => count,
            Err(error) if would_block(&error) => return Ok(None),
            Err(error) => return Err(error),
        };
        let direct = direct.min(count);
        self.position += count as u64;
        self.unacknowledged += (count - direct) as u64 + direct as u64 / LENT_DISCOUNT;
        self.end += count - direct;
        self.was_filled = self.end == self.buffer.len();
        self.advance_chunk(direct);
        Ok(Some(direct))
    }

    #[inline]
    fn make_room(&mut self) {
        if self.start != 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == self.buffer.len() || (self.was_filled && self.buffer.len() < GROWN_BUFFER) {
            self.buffer.resize((self.buffer.len() * 2).max(FIRST_BUFFER), 0);
            self.was_filled = false;
        }
    }

    fn advance_chunk(&mut self, count: usize) {
        let advanced = |rest: Rest| Rest {
            offset: rest.offset.wrapping_add(count as u64),
            len: rest.len - count,
            ..rest
        };
        self.chunk = self.chunk.map(advanced).filter(|rest| rest.len != 0);
    }

    /// Takes the next frame, or part of a chunk, from what has been read.
    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<Piece<'_>>, Malformed> {
        if self.start == self.end {
            return Ok(None);
        }
        if let Some(Rest { transfer, offset, len }) = self.chunk {
            let (from, len) = (self.start, len.min(self.end - self.start));
            self.start += len;
            self.advance_chunk(len);
            return Ok(Some(Piece::Chunk { transfer, offset, bytes: self.buffer[from..from + len].into() }));
        }
        Ok(match frame::cut(&self.buffer[self.start..self.end])? {
            Cut::Frame(frame, rest) => {
                self.start = self.end - rest.len();
                Some(Piece::Frame(frame))
            }
            Cut::PartOfChunk(frame) => {
                let ((transfer, offset), present) = (frame.chunk_place(), frame.payload.len());
                let (offset, len) = (offset.wrapping_add(present as u64), frame.head.payload_len() - present);
                (self.start, self.chunk) = (self.end, Some(Rest { transfer, offset, len }));
                Some(Piece::Frame(frame))
            }
            Cut::Incomplete => None,
        })
    }

    /// The position to acknowledge, if the sender should hear of it now.
    #[inline]
    pub fn acknowledgement(&mut self, is_wanted: bool) -> Option<u64> {
        (is_wanted || self.unacknowledged >= ACKNOWLEDGE_AFTER).then(|| {
            self.unacknowledged = 0;
            self.position
        })
    }
}

// SAFETY: the only raw pointers are in `pieces`, which is empty between calls.
unsafe impl Send for Reader {}
