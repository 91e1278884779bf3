//! The packet numbers received: a sliding bitmap for acknowledgements and for detecting duplicates.

use super::Dropped;
use crate::wire::packet::MAX_WORDS;

const WORDS: u64 = 64;
/// A larger jump in packet numbers is a forgery, as a real sender would have had to go unanswered for days.
const MAX_JUMP: u64 = 1 << 24;
/// An acknowledgement repeats what so many before it said, as they may be lost.
const REPEATS: usize = 4;

/// Numbers start at 1.
pub struct Seen {
    words: [u64; WORDS as usize],
    largest: u64,
    /// `largest` at the last few acknowledgements, the oldest first.
    reported: [u64; REPEATS],
}

impl Seen {
    /// Starts with all numbers up to `largest` marked as received.
    pub fn after(largest: u64) -> Self {
        let mut words = [u64::MAX; WORDS as usize];
        words[index(largest / 64)] >>= 63 - largest % 64;
        Self { words, largest, reported: [largest; REPEATS] }
    }

    #[inline]
    pub fn largest(&self) -> u64 {
        self.largest
    }

    #[inline]
    pub fn check(&self, number: u64) -> Result<(), Dropped> {
        match number.checked_sub(self.largest + 1) {
            Some(jump) if jump < MAX_JUMP => Ok(()),
            Some(_) => Err(Dropped::Forged),
            None if self.largest / 64 - number / 64 >= WORDS => Err(Dropped::Stale),
            None if self.words[index(number / 64)] >> (number % 64) & 1 != 0 => Err(Dropped::Repeated),
            None => Ok(()),
        }
    }

    /// Records a number that has passed [`check`](Self::check).
    #[inline]
    pub fn insert(&mut self, number: u64) {
        for word in (self.largest / 64 + 1..number / 64 + 1).take(WORDS as usize) {
            self.words[index(word)] = 0;
        }
        self.words[index(number / 64)] |= 1 << (number % 64);
        self.largest = self.largest.max(number);
    }

    /// Makes the next acknowledgements reach back to a packet that later ones have overtaken.
    #[cold]
    pub fn report_late(&mut self, number: u64) {
        self.reported = self.reported.map(|reported| reported.min(number));
    }

    /// How many words the next acknowledgement has.
    #[inline]
    pub fn bitmap_len(&self) -> usize {
        // The bitmap reaches back a little further, to cover reordered packets.
        (self.largest / 64 - self.reported[0].saturating_sub(8) / 64 + 1).min(MAX_WORDS as u64) as usize
    }

    #[inline]
    pub fn write_bitmap<'a>(&mut self, room: &'a mut [[u8; 8]; MAX_WORDS]) -> &'a [[u8; 8]] {
        let bitmap = &mut room[..self.bitmap_len()];
        for (back, word) in bitmap.iter_mut().enumerate() {
            *word = self.words[index(self.largest / 64 - back as u64)].to_le_bytes();
        }
        if self.reported[REPEATS - 1] != self.largest {
            self.reported.copy_within(1.., 0);
            self.reported[REPEATS - 1] = self.largest;
        }
        bitmap
    }
}

#[inline]
fn index(word: u64) -> usize {
    (word % WORDS) as usize
}
