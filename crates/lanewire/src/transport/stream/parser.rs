//! Parses a stream into frames, wherever the reads happen to split it.

use std::mem;

use super::Refusal;
use crate::{
    memory::View,
    os,
    wire::frame::{self, Cut, Frame},
};

#[derive(Default)]
pub struct Parser {
    /// The start of a frame that is split across inputs. It is valid while `has_partial` is set.
    partial: Vec<u8>,
    has_partial: bool,
    chunk: Option<Rest>,
}

/// What is still to come of a chunk.
#[derive(Clone, Copy)]
pub struct Rest {
    pub transfer: u64,
    pub offset: u64,
    pub len: usize,
}

/// What the parser yields: a frame, or more payload of a chunk whose head came earlier.
pub enum Piece<'a> {
    Frame(Frame<'a>),
    Chunk { transfer: u64, offset: u64, bytes: View<'a> },
}

impl Parser {
    /// The chunk that the stream's next bytes belong to.
    #[inline]
    pub fn chunk(&self) -> Option<Rest> {
        self.chunk
    }

    #[inline]
    pub fn advance_chunk(&mut self, count: usize) {
        let advanced = |rest: Rest| Rest {
            offset: rest.offset.wrapping_add(count as u64),
            len: rest.len - count,
            ..rest
        };
        self.chunk = self.chunk.map(advanced).filter(|rest| rest.len != 0);
    }

    /// Frees the room that earlier split frames took.
    pub fn trim(&mut self) {
        if !self.has_partial {
            self.partial.clear();
        }
        self.partial.shrink_to_fit();
    }

    /// Takes the next frame, or part of a chunk, off `input`. `None` once that is used up.
    #[inline(always)]
    pub fn next<'a, 'i: 'a>(&'a mut self, input: &mut &'i [u8]) -> Result<Option<Piece<'a>>, Refusal> {
        if input.is_empty() {
            return Ok(None);
        }
        if let Some(Rest { transfer, offset, len }) = self.chunk {
            let bytes = split(input, len);
            self.advance_chunk(bytes.len());
            return Ok(Some(Piece::Chunk { transfer, offset, bytes: bytes.into() }));
        }
        if self.has_partial {
            return self.complete(input);
        }
        Ok(match frame::cut(input)? {
            Cut::Frame(frame, rest) => {
                *input = rest;
                Some(Piece::Frame(frame))
            }
            Cut::PartOfChunk(frame) => {
                (self.chunk, *input) = (Some(rest_of(frame)), &[]);
                Some(Piece::Frame(frame))
            }
            Cut::Incomplete => {
                self.partial.clear();
                self.keep(mem::take(input))?;
                self.has_partial = true;
                None
            }
        })
    }

    #[inline(never)]
    fn keep(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        let len = self.partial.len() + bytes.len();
        if len > self.partial.capacity()
            && !(os::has_memory_for(2 * len) && self.partial.try_reserve(bytes.len()).is_ok())
        {
            return Err(Refusal::NoMemory);
        }
        self.partial.extend_from_slice(bytes);
        Ok(())
    }

    #[inline(never)]
    fn complete(&mut self, input: &mut &[u8]) -> Result<Option<Piece<'_>>, Refusal> {
        while let missing @ 1.. = frame::missing(&self.partial)? {
            if input.is_empty() {
                return Ok(None);
            }
            self.keep(split(input, missing))?;
        }
        self.has_partial = false;
        Ok(match frame::cut(&self.partial)? {
            Cut::Frame(frame, _) => Some(Piece::Frame(frame)),
            Cut::PartOfChunk(frame) => {
                self.chunk = Some(rest_of(frame));
                Some(Piece::Frame(frame))
            }
            Cut::Incomplete => None,
        })
    }
}

#[inline]
fn split<'a>(input: &mut &'a [u8], most: usize) -> &'a [u8] {
    let (taken, rest) = input.split_at(most.min(input.len()));
    *input = rest;
    taken
}

fn rest_of(frame: Frame<'_>) -> Rest {
    let ((transfer, offset), present) = (frame.chunk_place(), frame.payload.len());
    Rest { transfer, offset: offset.wrapping_add(present as u64), len: frame.head.payload_len() - present }
}
