//! Reassembles a stream from ranges that arrive in any order, and drops duplicates.

use std::collections::BTreeMap;

use super::{Refusal, WINDOW};
use crate::{os, wire::Malformed};

/// Adjacent ranges are merged up to this size.
const BLOCK: usize = 256 << 10;
/// Bounds the number of gaps, as each costs memory however few bytes lie around it.
const MAX_BLOCKS: usize = 1 << 17;
/// About what a block costs beside its bytes.
const BLOCK_OVERHEAD: usize = 128;

#[derive(Default)]
pub struct Assembly {
    /// All bytes before this have been delivered.
    pub position: u64,
    /// Out-of-order data, by position. The blocks never overlap.
    early: BTreeMap<u64, Vec<u8>>,
    /// How much more may be buffered before the address space is checked again, which takes a system call.
    allowance: usize,
}

impl Assembly {
    /// Returns the part of `bytes` that comes next in the stream. Bytes that are out of order are buffered.
    #[inline]
    pub fn admit<'a>(&mut self, position: u64, bytes: &'a [u8]) -> Result<&'a [u8], Refusal> {
        let Some(had) = self.position.checked_sub(position) else {
            return self.keep(position, bytes).map(|()| &[][..]);
        };
        let fresh = bytes.get(had as usize..).unwrap_or_default();
        self.position += fresh.len() as u64;
        Ok(fresh)
    }

    fn keep(&mut self, mut position: u64, mut bytes: &[u8]) -> Result<(), Refusal> {
        if position - self.position > WINDOW.saturating_sub(bytes.len() as u64) {
            return Err(Malformed("it sent past the window").into());
        }
        let cost = bytes.len() + BLOCK_OVERHEAD;
        if self.allowance < cost {
            os::has_memory_for(cost + BLOCK).then_some(()).ok_or(Refusal::NoMemory)?;
            self.allowance = cost + BLOCK;
        }
        self.allowance -= cost;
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
                    block.try_reserve(len).map_err(|_| Refusal::NoMemory)?;
                    block.extend_from_slice(&bytes[..len]);
                }
                _ if is_crowded => return Err(Malformed("its stream has too many gaps").into()),
                _ => {
                    let mut block = Vec::new();
                    block.try_reserve_exact(len).map_err(|_| Refusal::NoMemory)?;
                    block.extend_from_slice(&bytes[..len]);
                    self.early.insert(position, block);
                }
            }
            (position, bytes) = (position + len as u64, &bytes[len..]);
        }
        Ok(())
    }

    pub fn trim(&mut self) {
        // An empty tree keeps its last node.
        if self.early.is_empty() {
            self.early = BTreeMap::new();
        }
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
