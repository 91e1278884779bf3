//! A stream's bytes from the last acknowledged one on: its send buffer and its replay log in one.

use std::{collections::VecDeque, mem};

use crate::memory::{Source, Span};

/// Copied bytes are kept in blocks of about this size, so that acknowledged ones can be let go.
const BLOCK: usize = 64 << 10;
/// How many emptied blocks are kept, so that steady traffic allocates none: short ones, and long ones.
const SPARES: [usize; 2] = [32, 8];
/// Room for the few frames that usually lie between two lent chunks.
const LEAST_BLOCK: usize = 512;

enum Segment {
    Copied(Vec<u8>),
    Lent { span: Span, from: usize, len: usize, transfer: u64 },
}

impl Segment {
    fn len(&self) -> usize {
        match self {
            Self::Copied(bytes) => bytes.len(),
            Self::Lent { len, .. } => *len,
        }
    }
}

fn is_long(block: &[u8]) -> bool {
    block.len() >= BLOCK / 2
}

/// Positions count bytes from the start of the session.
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
    /// The furthest that any connection has sent.
    furthest: u64,
}

impl Outbox {
    #[inline]
    pub fn end(&self) -> u64 {
        self.tail_at + self.tail.len() as u64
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
        self.tail.extend_from_slice(&head.to_le_bytes());
        words.iter().for_each(|word| self.tail.extend_from_slice(&word.to_le_bytes()));
        payload.append_to(&mut self.tail);
    }

    /// Appends bytes without copying them. They are read until they are acknowledged or given back.
    pub fn lend(&mut self, span: &Span, from: usize, len: usize, transfer: u64) {
        self.seal();
        self.segments.push_back((self.tail_at, Segment::Lent { span: span.clone(), from, len, transfer }));
        self.tail_at += len as u64;
    }

    fn seal(&mut self) {
        let at = self.tail_at;
        self.tail_at = self.end();
        let is_long = is_long(&self.tail);
        let mut bytes =
            self.spares[usize::from(is_long)].pop().unwrap_or_else(|| Vec::with_capacity(LEAST_BLOCK));
        if is_long {
            mem::swap(&mut self.tail, &mut bytes);
        } else {
            bytes.append(&mut self.tail);
        }
        self.segments.push_back((at, Segment::Copied(bytes)));
    }

    pub fn give_back(&mut self, wanted: u64) {
        for (_, segment) in &mut self.segments {
            if let &mut Segment::Lent { ref span, from, len, transfer } = segment
                && transfer == wanted
            {
                *segment = Segment::Copied(Source::Part { span, from, len }.to_vec());
            }
        }
    }

    /// Whether the peer can have taken exactly this many bytes.
    pub fn is_plausible(&self, position: u64) -> bool {
        (self.acknowledged..=self.furthest).contains(&position)
    }

    /// Lets go of the bytes before `position`. False if they were never sent.
    pub fn acknowledge(&mut self, position: u64) -> bool {
        if position > self.furthest {
            return false;
        }
        self.acknowledged = self.acknowledged.max(position);
        self.sent = self.sent.max(position);
        while self.segments.front().is_some_and(|(at, segment)| at + segment.len() as u64 <= position) {
            if let Some((_, Segment::Copied(mut bytes))) = self.segments.pop_front() {
                let class = usize::from(is_long(&bytes));
                if self.spares[class].len() < SPARES[class] {
                    bytes.clear();
                    self.spares[class].push(bytes);
                }
            }
        }
        true
    }

    /// Goes on from where a new connection's peer stands, which must be plausible.
    pub fn rewind(&mut self, position: u64) {
        self.sent = position;
        self.acknowledge(position);
    }

    /// The unsent bytes, if they are all in one block.
    #[inline]
    pub fn unsent_block(&self) -> Option<&[u8]> {
        self.tail.get(self.sent.checked_sub(self.tail_at)? as usize..)
    }

    /// Calls `visit(start, len)` for the unsent runs, in order.
    pub fn for_each_unsent(&self, mut visit: impl FnMut(*const u8, usize)) {
        let first = self.segments.partition_point(|(at, segment)| at + segment.len() as u64 <= self.sent);
        for (at, segment) in self.segments.range(first..) {
            let skip = self.sent.saturating_sub(*at) as usize;
            match segment {
                Segment::Copied(bytes) => visit(bytes[skip..].as_ptr(), bytes.len() - skip),
                Segment::Lent { span, from, len, .. } => {
                    span.for_each_run(from + skip, len - skip, |start, len| visit(start, len));
                }
            }
        }
        let rest = self.unsent_block().unwrap_or(&self.tail);
        visit(rest.as_ptr(), rest.len());
    }

    #[inline]
    pub fn mark_sent(&mut self, count: usize) {
        self.sent += count as u64;
        self.furthest = self.furthest.max(self.sent);
    }
}
