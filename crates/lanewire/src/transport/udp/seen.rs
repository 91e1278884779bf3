//! Which packets have come: for acknowledgements, and to know a packet that comes again.

use super::Dropped;
use crate::wire::packet::MAX_WORDS;

const WORDS: u64 = 64;
/// No honest sender gets so far ahead, as it would have had to go unanswered for days.
const LONGEST_LEAP: u64 = 1 << 24;
/// An acknowledgement repeats what so many before it said, as they may be lost.
const REPEATS: usize = 4;

/// Numbers start at 1.
pub struct Seen {
    words: [u64; WORDS as usize],
    largest: u64,
    /// `largest` at the last few acknowledgements, the oldest first.
    told: [u64; REPEATS],
}

impl Seen {
    /// Nothing up to `largest` will be taken.
    pub fn after(largest: u64) -> Self {
        let mut words = [u64::MAX; WORDS as usize];
        words[index(largest / 64)] >>= 63 - largest % 64;
        Self { words, largest, told: [largest; REPEATS] }
    }

    #[inline]
    pub fn largest(&self) -> u64 {
        self.largest
    }

    #[inline]
    pub fn check(&self, number: u64) -> Result<(), Dropped> {
        match number.checked_sub(self.largest + 1) {
            Some(leap) if leap < LONGEST_LEAP => Ok(()),
            Some(_) => Err(Dropped::Forged),
            None if self.largest / 64 - number / 64 >= WORDS => Err(Dropped::Stale),
            None if self.words[index(number / 64)] >> (number % 64) & 1 != 0 => Err(Dropped::Repeated),
            None => Ok(()),
        }
    }

    /// Takes a number that has passed the check.
    #[inline]
    pub fn insert(&mut self, number: u64) {
        for word in (self.largest / 64 + 1..number / 64 + 1).take(WORDS as usize) {
            self.words[index(word)] = 0;
        }
        self.words[index(number / 64)] |= 1 << (number % 64);
        self.largest = self.largest.max(number);
    }

    /// How many words the next acknowledgement has.
    #[inline]
    pub fn bitmap_len(&self) -> usize {
        // A packet that was overtaken may lie just before the oldest that was told.
        (self.largest / 64 - self.told[0].saturating_sub(8) / 64 + 1).min(MAX_WORDS as u64) as usize
    }

    #[inline]
    pub fn tell<'a>(&mut self, room: &'a mut [[u8; 8]; MAX_WORDS]) -> &'a [[u8; 8]] {
        let bitmap = &mut room[..self.bitmap_len()];
        for (back, word) in bitmap.iter_mut().enumerate() {
            *word = self.words[index(self.largest / 64 - back as u64)].to_le_bytes();
        }
        if self.told[REPEATS - 1] != self.largest {
            self.told.copy_within(1.., 0);
            self.told[REPEATS - 1] = self.largest;
        }
        bitmap
    }
}

#[inline]
fn index(word: u64) -> usize {
    (word % WORDS) as usize
}
