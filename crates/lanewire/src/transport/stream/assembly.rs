//! Reassembles a stream from ranges that arrive in any order, and drops duplicates.

use std::collections::BTreeMap;

use super::WINDOW;
use crate::wire::Malformed;

/// Adjacent ranges are merged up to this size.
const BLOCK: usize = 256 << 10;
/// Bounds the number of gaps, as each costs memory however few bytes lie around it.
const MAX_BLOCKS: usize = 1 << 17;

#[derive(Default)]
pub struct Assembly {
    /// All bytes before this have been delivered.
    pub position: u64,
    /// Out-of-order data, by position. The blocks never overlap.
    early: BTreeMap<u64, Vec<u8>>,
}

impl Assembly {
    /// Returns the part of `bytes` that comes next in the stream. Bytes that are out of order are buffered.
    #[inline]
    pub fn admit<'a>(&mut self, position: u64, bytes: &'a [u8]) -> Result<&'a [u8], Malformed> {
        let Some(had) = self.position.checked_sub(position) else {
            return self.keep(position, bytes).map(|()| &[][..]);
        };
        let fresh = bytes.get(had as usize..).unwrap_or_default();
        self.position += fresh.len() as u64;
        Ok(fresh)
    }

    fn keep(&mut self, mut position: u64, mut bytes: &[u8]) -> Result<(), Malformed> {
        if position - self.position > WINDOW.saturating_sub(bytes.len() as u64) {
            return Err(Malformed("it sent past the window"));
        }
        while !bytes.is_empty() {
            let next = self.early.range(position + 1..).next().map_or(u64::MAX, |(&at, _)| at);
            let mut len = (bytes.len() as u64).min(next - position) as usize;
            let is_crowded = self.early.len() >= MAX_BLOCKS;
            match self
                .early
                .range_mut(..=position)
                .next_back()
                .map(|(&at, block)| (at + block.len() as u64, block))
            {
                Some((end, _)) if end > position => len = len.min((end - position) as usize),
                Some((end, block)) if end == position && block.len() + len <= BLOCK => {
                    block.extend_from_slice(&bytes[..len]);
                }
                _ if is_crowded => return Err(Malformed("its stream has too many gaps")),
                _ => drop(self.early.insert(position, bytes[..len].to_vec())),
            }
            (position, bytes) = (position + len as u64, &bytes[len..]);
        }
        Ok(())
    }

    /// Whether no out-of-order data is buffered.
    #[inline]
    pub fn is_in_order(&self) -> bool {
        self.early.is_empty()
    }

    /// Removes a buffered block whose gap has been filled. The caller passes it to [`admit`](Self::admit).
    #[inline(always)]
    pub fn take_due(&mut self) -> Option<(u64, Vec<u8>)> {
        let first = (!self.is_in_order()).then(|| self.early.first_entry())??;
        (*first.key() <= self.position).then(|| first.remove_entry())
    }
}
