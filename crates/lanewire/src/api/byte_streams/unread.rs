//! The bytes of a stream that have arrived and wait for their reader.

use std::{collections::VecDeque, ops::Deref};

/// A queue of chunks that is read without their boundaries. An empty chunk is read alone, as 0 bytes.
pub struct Unread<C> {
    pub chunks: VecDeque<C>,
    /// How much of the first chunk has been read.
    offset: usize,
}

impl<C> Default for Unread<C> {
    fn default() -> Self {
        Self { chunks: VecDeque::new(), offset: 0 }
    }
}

impl<C: Deref<Target = [u8]>> Unread<C> {
    /// What is left of the first chunk.
    pub fn front(&self) -> Option<&[u8]> {
        self.chunks.front().map(|chunk| &chunk[self.offset..])
    }

    /// Passes up to `room` bytes to `put`, and the chunks that this empties to `recycle`. Returns the number of bytes.
    pub fn read(&mut self, room: usize, mut put: impl FnMut(&[u8]), mut recycle: impl FnMut(C)) -> usize {
        let mut filled = 0;
        while let Some(bytes) = self.front().filter(|it| filled < room && (filled == 0 || !it.is_empty())) {
            let (len, left) = (bytes.len().min(room - filled), bytes.len());
            put(&bytes[..len]);
            (filled, self.offset) = (filled + len, self.offset + len);
            if len == left {
                self.offset = 0;
                self.chunks.pop_front().map(&mut recycle);
            }
            if filled == 0 {
                break;
            }
        }
        filled
    }
}
