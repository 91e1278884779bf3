//! Moves a span of device memory through pinned chunks, so that the device copies one while the processor handles another.
//!
//! Both ways wait for the device, but only for a chunk or two, which takes about as long as copying them here.
#![allow(unsafe_code)]

use std::{collections::VecDeque, io, ops::Range};

use super::{Span, View};
use crate::os::cuda::{Block, Device, Lines, Stream};

/// Long enough that a copy's fixed cost is small, and short enough to stay in a cache. It holds any frame's payload.
pub const CHUNK: usize = 512 << 10;
/// How many chunks are fetched ahead.
const DEPTH: usize = 3;

/// Queues the copies between some bytes of a span and contiguous host memory, one for each series of equal runs.
///
/// # Safety
/// As for [`Device::copy`].
pub unsafe fn queue_copies(
    span: &Span,
    bytes: Range<usize>,
    stream: Stream,
    mut host: usize,
) -> io::Result<()> {
    let (device, mut result, mut open) = (span.device()?, Ok(()), None::<Lines>);
    let mut queue = |lines: Lines| {
        if result.is_ok() {
            // SAFETY: the lines are runs of the span, and the caller vouches for both sides.
            result = unsafe { device.copy_lines(stream, lines, host) };
            host += lines.len * lines.count;
        }
    };
    span.for_each_run(bytes.start, bytes.len(), |start, len| {
        if let Some(lines) = open.as_mut().filter(|lines| lines.len == len) {
            let step = start.addr().wrapping_sub(lines.start + (lines.count - 1) * lines.pitch);
            if (len..=Lines::MAX_PITCH).contains(&step) && (lines.count == 1 || step == lines.pitch) {
                return (lines.pitch, lines.count) = (step, lines.count + 1);
            }
        }
        open.replace(Lines { start: start.addr(), len, pitch: 0, count: 1 }).into_iter().for_each(&mut queue);
    });
    open.into_iter().for_each(queue);
    result
}

/// Reads a span in order.
#[derive(Default)]
pub struct Reader {
    /// Each with the bytes that it holds, or will.
    chunks: VecDeque<(Range<usize>, Block)>,
}

impl Reader {
    /// The chunk that holds the byte at `from`, and that byte's offset in it. It is valid until [`take_used`](Self::take_used)
    /// gives its block, or the reader is dropped. The bytes up to `end` are fetched ahead.
    pub fn chunk_at(&mut self, source: &Span, from: usize, end: usize) -> io::Result<(Span, usize)> {
        let mut next = self.chunks.back().map_or(from, |(bytes, _)| bytes.end);
        // Heap memory gains nothing from fetching ahead, and would not be bounded.
        while next < end && self.chunks.len() < DEPTH && self.chunks.back().is_none_or(|it| it.1.is_pinned())
        {
            let bytes = next..end.min(next + CHUNK);
            let mut block = Block::new(source.device()?, bytes.len())?;
            // SAFETY: the block has room, and is not reused before the copy has ended. Nor is the source, as dropping waits.
            block.copy(Stream::ToHost, |host| unsafe {
                queue_copies(source, bytes.clone(), Stream::ToHost, host)
            })?;
            next = bytes.end;
            self.chunks.push_back((bytes, block));
        }
        let (bytes, block) = self.chunks.front_mut().expect("the byte lies before the end");
        assert!(bytes.contains(&from));
        // SAFETY: the copy has filled the block.
        block.wait().map(|()| (unsafe { Span::new(block.start(), bytes.len()) }, from - bytes.start))
    }

    /// Whether the current chunk comes from the bounded pool.
    pub fn is_pinned(&self) -> bool {
        self.chunks.front().is_some_and(|(_, block)| block.is_pinned())
    }

    /// The block of the current chunk, if that ends at `position`.
    pub fn take_used(&mut self, position: usize) -> Option<Block> {
        self.chunks.front().filter(|(bytes, _)| bytes.end == position)?;
        self.chunks.pop_front().map(|(_, block)| block)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.chunks.iter_mut().for_each(|(_, block)| _ = block.wait());
    }
}

/// Writes a span in order. After a failure it writes nothing more.
pub struct Writer {
    target: Span,
    /// The chunk that is being filled: its block, the bytes that it holds, and its capacity.
    chunk: Option<(Block, Range<usize>, usize)>,
    /// The device, while it may still be copying.
    busy: Option<&'static Device>,
    failure: Option<io::Error>,
}

impl Writer {
    pub fn new(target: Span) -> Self {
        Self { target, chunk: None, busy: None, failure: None }
    }

    /// Room for up to `len` bytes from `at` on, of `end` in all. [`advance`](Self::advance) must follow, and ends its use.
    pub fn room(&mut self, at: usize, len: usize, end: usize) -> Option<Span> {
        let end = end.min(self.target.len());
        if self.chunk.is_none() && at < end && self.failure.is_none() {
            let capacity = CHUNK.min(end - at);
            match self.target.device().and_then(|device| Block::new(device, capacity)) {
                Ok(block) => self.chunk = Some((block, at..at, capacity)),
                Err(error) => self.failure = Some(error),
            }
        }
        let (block, bytes, capacity) = self.chunk.as_mut()?;
        // SAFETY: the bytes lie in the block, which nothing else uses.
        Some(unsafe { Span::new(block.start().add(bytes.len()), len.min(*capacity - bytes.len())) })
    }

    /// # Safety
    /// The first `count` bytes of the last [room](Self::room) must have been written.
    pub unsafe fn advance(&mut self, count: usize) {
        if let Some((_, bytes, capacity)) = &mut self.chunk {
            bytes.end += count;
            if bytes.len() == *capacity {
                self.flush();
            }
        }
    }

    /// What lies past `end`, or past the target's end, is left out.
    pub fn write(&mut self, mut at: usize, mut bytes: View<'_>, end: usize) {
        while let Some(room) = (bytes.len() != 0).then(|| self.room(at, bytes.len(), end)).flatten() {
            let (part, rest) = bytes.split(room.len());
            room.write(0, part);
            // SAFETY: the part has filled the room.
            unsafe { self.advance(part.len()) };
            (at, bytes) = (at + part.len(), rest);
        }
    }

    fn flush(&mut self) {
        let Some((mut block, bytes, _)) = self.chunk.take() else { return };
        self.busy = self.target.device().ok();
        // SAFETY: the block is not reused before the copy has ended. Nor is the target, as dropping waits.
        let queue = |host| unsafe { queue_copies(&self.target, bytes, Stream::ToDevice, host) };
        self.failure = block.copy(Stream::ToDevice, queue).err();
    }

    /// Waits until all that was written is on the device.
    pub fn finish(mut self) -> io::Result<()> {
        self.flush();
        let waited = self.busy.take().map_or(Ok(()), |device| device.synchronize(Stream::ToDevice));
        self.failure.take().map_or(waited, Err)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.busy.map(|device| device.synchronize(Stream::ToDevice));
    }
}

impl Span {
    /// As [`write`](Self::write) from the first byte on, for any kind of memory.
    #[inline]
    pub fn fill(&self, bytes: View<'_>) -> io::Result<()> {
        if self.is_on_device() {
            let mut writer = Writer::new(self.clone());
            writer.write(0, bytes, bytes.len());
            return writer.finish();
        }
        self.write(0, bytes);
        Ok(())
    }

    /// Copies the first `len` bytes to the start of `target`. Either may be of any kind of memory.
    pub fn copy_start_into(&self, len: usize, target: &Self) -> io::Result<()> {
        let len = len.min(self.len()).min(target.len());
        let (mut reader, mut done) = (Reader::default(), 0);
        let mut writer = target.is_on_device().then(|| Writer::new(target.clone()));
        while done < len {
            let (source, from) =
                if self.is_on_device() { reader.chunk_at(self, done, len)? } else { (self.clone(), done) };
            let mut count = (source.len() - from).min(len - done);
            if let Some(writer) = &mut writer {
                let Some(room) = writer.room(done, count, len) else { break };
                count = room.len();
                source.copy_into(from, count, &room, 0);
                // SAFETY: the copy has filled the room.
                unsafe { writer.advance(count) };
            } else {
                source.copy_into(from, count, target, done);
            }
            done += count;
            reader.take_used(done);
        }
        writer.map_or(Ok(()), Writer::finish)
    }
}
