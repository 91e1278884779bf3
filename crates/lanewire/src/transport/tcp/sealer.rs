//! Encrypts the records of a TCP connection.
#![allow(unsafe_code)]

use std::{ops::Range, slice};

use super::staged::Staged;
use crate::{
    transport::{
        cipher::{Cipher, TAG_LEN},
        stream::{CHUNK, Outbox},
    },
    wire::record::{HEAD_LEN, INLINE, MAX_SEALED, Record},
};

/// The most data that is encrypted for one write: a chunk, and the few frames around it. Shorter writes cost the
/// kernel more for each byte, and longer ones have left the core's cache by the time that it copies them.
const LONGEST_WRITE: usize = CHUNK + 4096;
/// A record's head, and the tags of its head and its body.
const RECORD_OVERHEAD: usize = HEAD_LEN + INLINE + 2 * TAG_LEN;

pub struct Sealer {
    cipher: Box<Cipher>,
    /// How many messages have been encrypted, which is the nonce of the last.
    count: u64,
}

impl Sealer {
    pub fn new(cipher: Box<Cipher>) -> Self {
        Self { cipher, count: 0 }
    }

    /// Stages a message of `len` bytes, which `fill` writes in the clear.
    #[inline]
    pub fn message(&mut self, len: usize, staged: &mut Staged, fill: impl FnOnce(&mut [u8])) {
        let (body, tag) = staged.append(len + TAG_LEN).split_at_mut(len);
        fill(body);
        self.count += 1;
        tag.copy_from_slice(&self.cipher.seal_in_place(self.count, &[], body));
    }

    /// Stages a record's head, with the data that `fill` writes into the room behind it. The head has its own
    /// authentication tag, so that an altered length is detected before the receiver waits for that many bytes.
    #[inline]
    pub fn head(&mut self, record: Record, staged: &mut Staged, fill: impl FnOnce(&mut [u8])) {
        self.message(HEAD_LEN + INLINE, staged, |bytes| {
            let (head, room) = bytes.split_at_mut(HEAD_LEN);
            head.copy_from_slice(&record.encode());
            room.fill(0);
            fill(room);
        });
    }

    /// Stages the records for up to `len` bytes of the stream from `position` on, and returns their number. With
    /// `asks`, the last record requests a report. Without memory for them all, it stages none.
    #[inline]
    pub fn data(
        &mut self,
        outbox: &Outbox,
        position: u64,
        len: usize,
        asks: bool,
        staged: &mut Staged,
    ) -> Option<usize> {
        if len <= INLINE {
            let record = Record::Data { position, len: len as u32, asks };
            self.head(record, staged, |room| outbox.copy_into(position, &mut room[..len]));
            return Some(len);
        }
        let taken = equal_part(len, LONGEST_WRITE);
        staged.make_room(taken + taken.div_ceil(MAX_SEALED) * RECORD_OVERHEAD).then_some(())?;
        let (mut position, end) = (position, position + taken as u64);
        while position < end {
            let len = equal_part((end - position) as usize, MAX_SEALED);
            let range = position..position + len as u64;
            self.head(
                Record::Data { position, len: len as u32, asks: asks && range.end == end },
                staged,
                |_| (),
            );
            position = range.end;
            self.body(outbox, range, staged);
        }
        Some(taken)
    }

    fn body(&mut self, outbox: &Outbox, range: Range<u64>, staged: &mut Staged) {
        let len = (range.end - range.start) as usize;
        let Some(mut encryptor) = self.cipher.seal_in_parts(self.count + 1, len) else {
            return self.message(len, staged, |body| outbox.copy_into(range.start, body));
        };
        self.count += 1;
        let (sealed, mut at) = (staged.append(len + TAG_LEN), 0);
        outbox.for_each_source(range, |source| {
            let part = &mut sealed[at..][..source.len()];
            at += part.len();
            if let Some(start) = source.run() {
                // SAFETY: the outbox's own bytes, and a private run that is lent to it, do not change meanwhile.
                encryptor.update(unsafe { slice::from_raw_parts(start, part.len()) }, part);
            } else {
                // SAFETY: the part has the source's length, and lies in another allocation.
                unsafe { source.copy_to(part.as_mut_ptr()) };
                encryptor.update_in_place(part);
            }
        });
        sealed[len..].copy_from_slice(&encryptor.finalize());
    }
}

/// The length of the first part, when `len` bytes are cut into the fewest equal parts of at most `most`. No part is
/// then a short remainder, which would cost a whole write, or be short enough to belong in its record's head.
#[inline]
pub fn equal_part(len: usize, most: usize) -> usize {
    if len <= most { len } else { len.div_ceil(len.div_ceil(most)) }
}
