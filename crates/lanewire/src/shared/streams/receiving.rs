//! The receiving half of a stream: its unread bytes, and the window that bounds them.
#![allow(unsafe_code)]

use tokio::io::ReadBuf;

use crate::{
    api::Unread,
    error::Result,
    memory::{Source, View},
    wire::byte_stream::{FIRST_WINDOW, StreamKind, StreamMessage},
};

/// Unread bytes lie in blocks of this size, which are used again.
const BLOCK: usize = 32 << 10;
const MAX_SPARE_BLOCKS: usize = 64;
/// On shared memory, a larger window would only push unread bytes out of the cache.
const MAX_LOCAL_WINDOW: usize = 1 << 20;
/// As much as a link keeps in flight.
const MAX_NETWORK_WINDOW: usize = 16 << 20;
/// No window grows past this part of the budget that is left, so that later streams can grow too.
const BUDGET_SHARE: usize = 8;

/// The memory that the receiving halves of a worker's streams share.
pub struct Pool {
    spares: Vec<Vec<u8>>,
    /// By how much their windows may still grow, together.
    budget: usize,
}

impl Pool {
    pub fn new(budget: usize) -> Self {
        Self { spares: Vec::new(), budget }
    }

    fn recycle(&mut self, mut block: Vec<u8>) {
        if self.spares.len() < MAX_SPARE_BLOCKS {
            block.clear();
            self.spares.push(block);
        }
    }
}

pub struct Receiving {
    unread: Unread<Vec<u8>>,
    /// Three positions in the stream, in rising order.
    read: u64,
    received: u64,
    limit: u64,
    /// How far a grant puts the limit ahead of the reader.
    window: usize,
    /// Whether the writer has used up the window, and whether the reader has emptied it, since it last grew. If both have,
    /// the window is what slows the stream down.
    was_full: bool,
    was_empty: bool,
    /// What the reader gets after the last byte.
    end: Option<Result<()>>,
}

impl Receiving {
    pub fn new() -> Self {
        let (unread, read, received, was_full, was_empty, end) = Default::default();
        Self {
            unread,
            read,
            received,
            limit: FIRST_WINDOW as u64,
            window: FIRST_WINDOW,
            was_full,
            was_empty,
            end,
        }
    }

    pub fn position(&self) -> u64 {
        self.read
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    /// Whether a read would have to wait.
    pub fn is_waiting(&self) -> bool {
        self.read == self.received && self.end.is_none()
    }

    /// The part of a payload that has not been [taken](Self::take). `None` if it leaves a gap or exceeds the window.
    fn news_in<'a>(&mut self, message: StreamMessage, payload: View<'a>) -> Option<View<'a>> {
        let taken = usize::try_from(self.received.checked_sub(message.value)?).ok()?;
        let (_, news) = payload.split(taken);
        self.was_full |= message.kind == StreamKind::LastData;
        (self.end.is_none() && news.len() as u64 <= self.limit - self.received).then_some(news)
    }

    /// Keeps a payload for the reader. False if it does not belong here.
    pub fn keep(&mut self, message: StreamMessage, payload: View<'_>, pool: &mut Pool) -> bool {
        let Some(mut rest) = self.news_in(message, payload) else { return false };
        self.received += rest.len() as u64;
        while rest.len() != 0 {
            match self.unread.chunks.back_mut().filter(|block| block.len() < BLOCK) {
                Some(block) => {
                    let part;
                    (part, rest) = rest.split(BLOCK - block.len());
                    Source::View(part).append_to(block);
                }
                None => self
                    .unread
                    .chunks
                    .push_back(pool.spares.pop().unwrap_or_else(|| Vec::with_capacity(BLOCK))),
            }
        }
        true
    }

    /// Copies as much of a payload as fits straight to a reader that [is waiting](Self::is_waiting). True if that was all.
    pub fn take(&mut self, message: StreamMessage, payload: View<'_>, buffer: &mut ReadBuf<'_>) -> bool {
        let Some(news) = self.news_in(message, payload) else { return false };
        let (part, rest) = news.split(buffer.remaining());
        // SAFETY: the part fits the unfilled end of the buffer, which no link can overlap, and initialises that many bytes.
        unsafe {
            part.copy_to(buffer.unfilled_mut().as_mut_ptr().cast());
            buffer.assume_init(part.len());
        }
        buffer.advance(part.len());
        self.received += part.len() as u64;
        self.read = self.received;
        rest.len() == 0
    }

    pub fn read(&mut self, buffer: &mut ReadBuf<'_>, pool: &mut Pool) {
        let len =
            self.unread.read(buffer.remaining(), |bytes| buffer.put_slice(bytes), |it| pool.recycle(it));
        self.read += len as u64;
    }

    /// Only the first end counts.
    pub fn end_with(&mut self, end: Result<()>) {
        self.end.get_or_insert(end);
    }

    pub fn end(&self) -> Option<Result<()>> {
        self.end.clone()
    }

    /// For after a read: the new limit to tell the writer, once half of the window has been read.
    pub fn grant(&mut self, is_local: impl FnOnce() -> bool, pool: &mut Pool) -> Option<u64> {
        self.was_empty |= self.read == self.received;
        if self.limit - self.read > self.window as u64 / 2 || self.end.is_some() {
            return None;
        }
        if self.was_full && self.was_empty {
            let most = if is_local() { MAX_LOCAL_WINDOW } else { MAX_NETWORK_WINDOW };
            if 2 * self.window <= most.min(pool.budget / BUDGET_SHARE) {
                pool.budget -= self.window;
                self.window *= 2;
            }
            (self.was_full, self.was_empty) = (false, false);
        }
        self.limit = self.read + self.window as u64;
        Some(self.limit)
    }

    pub fn release(self, pool: &mut Pool) {
        pool.budget += self.window - FIRST_WINDOW;
        self.unread.chunks.into_iter().for_each(|block| pool.recycle(block));
    }
}
