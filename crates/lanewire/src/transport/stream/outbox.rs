//! A stream's bytes from the last acknowledged one on: its send buffer and its replay log in one.
#![allow(unsafe_code)]

use std::{collections::VecDeque, mem, ops::Range};

use super::WORTH_TRIMMING;
use crate::{
    memory::{Source, Span},
    os,
};

/// Copied bytes are kept in blocks of about this size, so that acknowledged ones can be freed.
const BLOCK: usize = 64 << 10;
/// How many short and how many long blocks are kept for reuse, so that steady traffic allocates none.
const SPARES: [usize; 2] = [32, 80];
/// How many long blocks are kept while the stream is idle.
const IDLE_SPARES: usize = 8;
/// Room for the few frames that usually lie between two lent chunks.
const LEAST_BLOCK: usize = 512;

/// A range of the stream: bytes that the outbox owns, or part of a user's buffer (zero-copy).
enum Segment {
    Copied(Vec<u8>),
    Lent {
        span: Span,
        from: usize,
        len: usize,
        transfer: u64,
    },
    /// So many lent bytes, which had to be given back when there was no memory to copy them.
    Gap(usize),
}

/// A borrowed part of a segment.
enum Extent<'a> {
    Copied(&'a [u8]),
    Lent { span: &'a Span, from: usize, len: usize },
}

impl Segment {
    fn len(&self) -> usize {
        match self {
            Self::Copied(bytes) => bytes.len(),
            Self::Lent { len, .. } | Self::Gap(len) => *len,
        }
    }
}

fn is_long(len: usize) -> bool {
    len >= BLOCK / 2
}

/// The unacknowledged bytes of a stream. Positions count bytes from the start of the session.
#[derive(Default)]
pub struct Outbox {
    /// Each with the position of its first byte.
    segments: VecDeque<(u64, Segment)>,
    /// The newest bytes, which start at `tail_at`.
    tail: Vec<u8>,
    tail_at: u64,
    spares: [Vec<Vec<u8>>; 2],
    acknowledged: u64,
    sent: u64,
    /// The furthest that any lane has sent.
    furthest: u64,
    /// The end of the last send that completed locally, without an acknowledgement.
    completed_until: u64,
    /// Whether it has run out of memory, which ends its session.
    is_starved: bool,
    /// Whether all spare room is to be freed once the stream is idle.
    wants_trim: bool,
    has_gap: bool,
}

impl Outbox {
    #[inline]
    pub fn end(&self) -> u64 {
        self.tail_at + self.tail.len() as u64
    }

    #[inline]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    #[inline]
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    #[inline]
    pub fn unsent(&self) -> usize {
        (self.end() - self.sent) as usize
    }

    #[inline]
    pub fn unacknowledged(&self) -> usize {
        (self.end() - self.acknowledged) as usize
    }

    #[inline(always)]
    pub fn append(&mut self, head: u64, words: &[u64], payload: Source<'_>) {
        if self.tail.len() >= BLOCK {
            self.seal();
        }
        if self.tail.capacity() - self.tail.len() < 8 + size_of_val(words) {
            self.seal_if_short_of_memory();
        }
        self.tail.extend_from_slice(&head.to_le_bytes());
        words.iter().for_each(|word| self.tail.extend_from_slice(&word.to_le_bytes()));
        payload.append_to(&mut self.tail);
    }

    /// Like [`append`](Self::append), but returns false if there is no memory for the payload.
    #[inline(always)]
    pub fn try_append(&mut self, head: u64, words: &[u64], payload: Source<'_>) -> bool {
        if self.tail.len() >= BLOCK {
            self.seal();
        }
        let (mut start, len) = (self.tail.len(), 8 + size_of_val(words) + payload.len());
        if self.tail.capacity() - start < len {
            if !self.grow(len, payload.len() != 0) {
                return false;
            }
            start = self.tail.len();
        }
        // SAFETY: the tail has room for `len` more bytes, all of which are written before they count.
        unsafe {
            let to = self.tail.as_mut_ptr().add(start).cast::<u64>();
            to.write_unaligned(head.to_le());
            words.iter().enumerate().for_each(|(at, word)| to.add(1 + at).write_unaligned(word.to_le()));
            payload.copy_to(to.add(1 + words.len()).cast());
            self.tail.set_len(start + len);
        }
        true
    }

    /// Makes room for `len` more bytes in the tail. A frame without a payload always gets it, as the protocol counts on that.
    #[cold]
    fn grow(&mut self, len: usize, has_payload: bool) -> bool {
        self.is_starved |= !os::has_memory_for(2 * (self.tail.len() + len));
        let may_grow = !(self.is_starved && has_payload);
        if may_grow {
            if self.is_starved {
                self.seal_if_short_of_memory();
            }
            self.tail.reserve(len);
        }
        may_grow
    }

    /// For a frame's head that must fit. A new tail is a small allocation, which doubling a long one is not.
    #[cold]
    fn seal_if_short_of_memory(&mut self) {
        if self.tail.len() >= LEAST_BLOCK && !os::has_memory_for(2 * self.tail.capacity()) {
            self.seal();
        }
    }

    #[inline]
    pub fn is_starved(&self) -> bool {
        self.is_starved
    }

    /// Whether it has lost bytes for lack of memory. No lane may read from it then.
    pub fn has_gap(&self) -> bool {
        self.has_gap
    }

    /// Appends bytes without copying them. They must stay valid until they are acknowledged, or until
    /// [`stop_borrowing`](Self::stop_borrowing) is called for their transfer.
    pub fn lend(&mut self, span: &Span, from: usize, len: usize, transfer: u64) {
        self.seal();
        self.segments.push_back((self.tail_at, Segment::Lent { span: span.clone(), from, len, transfer }));
        self.tail_at += len as u64;
    }

    /// Turns the tail into a segment.
    fn seal(&mut self) {
        let at = self.tail_at;
        self.tail_at = self.end();
        let is_long = is_long(self.tail.len());
        let mut bytes =
            self.spares[usize::from(is_long)].pop().unwrap_or_else(|| Vec::with_capacity(LEAST_BLOCK));
        if is_long || bytes.try_reserve(self.tail.len()).is_err() {
            mem::swap(&mut self.tail, &mut bytes);
        } else {
            bytes.append(&mut self.tail);
        }
        self.segments.push_back((at, Segment::Copied(bytes)));
    }

    /// Replaces a transfer's lent segments with copies, so that its buffer can be reused. Without memory it leaves
    /// a [gap](Self::has_gap) in their place.
    pub fn stop_borrowing(&mut self, wanted: u64) {
        for (_, segment) in &mut self.segments {
            if let &mut Segment::Lent { ref span, from, len, transfer } = segment
                && transfer == wanted
            {
                let mut bytes = self.spares[usize::from(is_long(len))].pop().unwrap_or_default();
                if bytes.capacity() < len && !(os::has_memory_for(len) && bytes.try_reserve(len).is_ok()) {
                    (*segment, self.is_starved, self.has_gap) = (Segment::Gap(len), true, true);
                    continue;
                }
                Source::Part { span, from, len }.append_to(&mut bytes);
                *segment = Segment::Copied(bytes);
            }
        }
    }

    /// Frees the bytes before `position`. False if they were never sent.
    pub fn acknowledge(&mut self, position: u64) -> bool {
        if position > self.furthest {
            return false;
        }
        self.acknowledged = self.acknowledged.max(position);
        self.sent = self.sent.max(position);
        while self.segments.front().is_some_and(|(at, segment)| at + segment.len() as u64 <= position) {
            if let Some((_, Segment::Copied(mut bytes))) = self.segments.pop_front() {
                let class = usize::from(is_long(bytes.len()));
                if self.spares[class].len() < SPARES[class] {
                    bytes.clear();
                    self.spares[class].push(bytes);
                }
            }
        }
        true
    }

    /// Records that the send which was just appended has completed locally.
    #[inline]
    pub fn mark_completed(&mut self) {
        self.completed_until = self.end();
    }

    /// Whether part of a completed send has never been handed to a lane.
    pub fn has_unsent_completed(&self) -> bool {
        self.furthest < self.completed_until
    }

    /// Whether part of a completed send is unacknowledged.
    pub fn is_in_doubt(&self) -> bool {
        self.acknowledged < self.completed_until
    }

    /// Whether all completed sends lie before the last `count` bytes that were sent.
    pub fn has_completed_only_before(&self, count: usize) -> bool {
        self.completed_until + count as u64 <= self.sent
    }

    /// Makes [`shed_spares`](Self::shed_spares) free all spare room once, when the peer has acknowledged nearly everything.
    pub fn trim_when_idle(&mut self) {
        self.wants_trim = true;
    }

    pub fn is_trim_due(&self) -> bool {
        self.wants_trim && self.unacknowledged() < WORTH_TRIMMING
    }

    pub fn has_spares_to_shed(&self) -> bool {
        self.spares[1].len() > IDLE_SPARES || self.is_trim_due()
    }

    pub fn shed_spares(&mut self) {
        self.spares[1].truncate(IDLE_SPARES);
        if self.is_trim_due() {
            let done = self.acknowledged.saturating_sub(self.tail_at);
            self.tail.drain(..done as usize);
            self.tail.shrink_to_fit();
            self.segments.shrink_to_fit();
            (self.tail_at, self.spares, self.wants_trim) = (self.tail_at + done, Default::default(), false);
        }
    }

    /// Counts all that is not acknowledged as unsent again.
    pub fn rewind(&mut self) {
        self.sent = self.acknowledged;
    }

    /// Calls `visit` for each part of a range, none of which may be acknowledged.
    #[inline]
    fn for_each_part(&self, range: Range<u64>, mut visit: impl FnMut(Extent<'_>)) {
        debug_assert!(range.is_empty() || range.start >= self.acknowledged);
        let within = |at: u64, len: usize| {
            range.start.saturating_sub(at).min(len as u64) as usize
                ..range.end.saturating_sub(at).min(len as u64) as usize
        };
        if range.start < self.tail_at {
            let first =
                self.segments.partition_point(|(at, segment)| at + segment.len() as u64 <= range.start);
            for (at, segment) in self.segments.range(first..).take_while(|(at, _)| *at < range.end) {
                let part = within(*at, segment.len());
                visit(match segment {
                    Segment::Copied(bytes) => Extent::Copied(&bytes[part]),
                    Segment::Lent { span, from, .. } => {
                        Extent::Lent { span, from: from + part.start, len: part.len() }
                    }
                    Segment::Gap(_) => unreachable!("an outbox with a gap is not flushed"),
                });
            }
        }
        if range.end > self.tail_at {
            visit(Extent::Copied(&self.tail[within(self.tail_at, self.tail.len())]));
        }
    }

    /// Calls `visit(start, len)` for each contiguous run of a range, in order.
    pub fn for_each_run(&self, range: Range<u64>, mut visit: impl FnMut(*const u8, usize)) {
        self.for_each_part(range, |part| match part {
            Extent::Copied(bytes) => visit(bytes.as_ptr(), bytes.len()),
            Extent::Lent { span, from, len } => span.for_each_run(from, len, |start, len| visit(start, len)),
        });
    }

    /// Calls `visit` for each part of a range, in order.
    #[inline]
    pub fn for_each_source(&self, range: Range<u64>, mut visit: impl FnMut(Source<'_>)) {
        self.for_each_part(range, |part| {
            visit(match part {
                Extent::Copied(bytes) => Source::of(bytes),
                Extent::Lent { span, from, len } => Source::Part { span, from, len },
            })
        });
    }

    #[inline]
    pub fn copy(&self, range: Range<u64>, to: &mut Vec<u8>) {
        self.for_each_source(range, |source| source.append_to(to));
    }

    /// Fills `to` with the bytes from `position` on.
    #[inline]
    pub fn copy_into(&self, position: u64, to: &mut [u8]) {
        // SAFETY: the range has the slice's length, and an exclusive slice overlaps nothing.
        unsafe { self.copy_to(position..position + to.len() as u64, to.as_mut_ptr()) }
    }

    /// # Safety
    /// `to` must be writable for the range's length, and lie outside the outbox and what it was lent.
    #[inline]
    pub unsafe fn copy_to(&self, range: Range<u64>, mut to: *mut u8) {
        // SAFETY: the parts add up to the range.
        self.for_each_source(range, |source| unsafe {
            source.copy_to(to);
            to = to.add(source.len());
        });
    }

    #[inline]
    pub fn mark_sent(&mut self, count: usize) {
        self.sent += count as u64;
        self.furthest = self.furthest.max(self.sent);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// Appends so many blocks, has them acknowledged, and gives the number of long ones that are then spare.
    fn spares_after(outbox: &mut Outbox, blocks: usize) -> usize {
        (0..blocks).for_each(|_| outbox.append(0, &[], Source::of(&[0; BLOCK])));
        outbox.mark_sent(outbox.unsent());
        assert!(outbox.acknowledge(outbox.sent()));
        outbox.spares[1].len()
    }

    #[test]
    fn spare_blocks_are_used_again_bounded_and_shed() {
        let outbox = &mut Outbox::default();
        assert_eq!(spares_after(outbox, 21), 20);
        assert_eq!(spares_after(outbox, 20), 20);
        assert_eq!(spares_after(outbox, 200), SPARES[1]);
        outbox.shed_spares();
        assert_eq!(spares_after(outbox, 0), IDLE_SPARES);
    }

    #[test]
    fn a_trim_waits_for_the_acknowledgement_and_keeps_the_bytes_after_it() {
        let (outbox, mut last) = (&mut Outbox::default(), [0; 8]);
        spares_after(outbox, 3);
        outbox.append(0, &[], Source::of(&[0; 10_000]));
        outbox.append(7, &[], Source::of(&[]));
        outbox.mark_sent(outbox.unsent());
        let end = outbox.end();
        outbox.trim_when_idle();
        outbox.shed_spares();
        assert!(!outbox.has_spares_to_shed() && outbox.tail.len() > 10_000);
        assert!(outbox.acknowledge(end - 8) && outbox.has_spares_to_shed());
        outbox.shed_spares();
        outbox.copy_into(end - 8, &mut last);
        assert_eq!((outbox.end(), last, outbox.tail.capacity()), (end, 7u64.to_le_bytes(), 8));
        assert!(!outbox.has_spares_to_shed() && outbox.spares[1].is_empty());
    }
}
