//! Bytes that are ready for a socket, and that it has yet to take.

use crate::os;

/// The most memory that an idle connection keeps.
const IDLE_LEN: usize = 16 << 10;

/// Its memory stays initialised once it has grown, so that a cipher can write to it without clearing it first.
#[derive(Default)]
pub struct Staged {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Staged {
    #[inline]
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.end == 0
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// Whether `len` more bytes fit, after growing if need be.
    #[inline]
    pub fn make_room(&mut self, len: usize) -> bool {
        self.end + len <= self.bytes.len() || self.grow(self.end + len)
    }

    #[cold]
    fn grow(&mut self, len: usize) -> bool {
        let (capacity, more) = (self.bytes.capacity(), len - self.bytes.len());
        let may_grow = len <= capacity || os::has_memory_for(len.max(2 * capacity));
        let has_room = may_grow && self.bytes.try_reserve(more).is_ok();
        if has_room {
            self.bytes.resize(len, 0);
        }
        has_room
    }

    /// Adds `len` bytes, all of which the caller must overwrite. For more than a record's head or a note,
    /// [`make_room`](Self::make_room) comes first, as this aborts without memory.
    #[inline]
    pub fn append(&mut self, len: usize) -> &mut [u8] {
        let from = self.end;
        self.end += len;
        if self.bytes.len() < self.end {
            self.bytes.resize(self.end, 0);
        }
        &mut self.bytes[from..self.end]
    }

    /// Removes up to `count` bytes from the front, and returns how many.
    #[inline]
    pub fn consume(&mut self, count: usize) -> usize {
        let count = count.min(self.len());
        self.start += count;
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
        count
    }

    /// Frees the memory that bulk data took, unless it is in use.
    pub fn shed(&mut self) {
        self.free_above(IDLE_LEN);
    }

    /// Frees the memory if it is not in use, and longer than this.
    pub fn free_above(&mut self, len: usize) {
        if self.is_empty() && self.bytes.len() > len {
            self.bytes = Vec::new();
        }
    }
}
