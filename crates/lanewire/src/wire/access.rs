//! The fields of put and get frames, and the shapes that describe non-contiguous targets.

use super::{Malformed, codec::Reader};
use crate::{
    error::{Error, Result},
    memory::{Layout, NumberType, Operation, Shape, View},
};

/// What an access does at its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Copy,
    /// An empty get, which is answered once all earlier accesses have taken effect.
    Flush,
    /// The operands are the expected values, and then the new ones.
    CompareSwap(NumberType),
    Combine(Operation, NumberType),
}

/// A flag in a frame's `aux`: the last `Shape` frame gives the target, in place of the key and the offset.
pub const SHAPED: u32 = 1 << 16;

impl Action {
    #[inline(always)]
    pub fn aux(self, is_shaped: bool) -> u32 {
        let code = match self {
            Self::Copy => 0,
            Self::Flush => 1,
            Self::CompareSwap(number) => 2 | (number as u32) << 8,
            Self::Combine(operation, number) => (16 + operation as u32) | (number as u32) << 8,
        };
        code | if is_shaped { SHAPED } else { 0 }
    }

    #[inline]
    fn decode(aux: u32) -> Option<Self> {
        let number = *NumberType::ALL.get(aux as usize >> 8 & 255)?;
        match aux & 255 {
            0 => Some(Self::Copy),
            1 => Some(Self::Flush),
            2 => Some(Self::CompareSwap(number)),
            code => {
                let operation = *Operation::ALL.get(code.checked_sub(16)? as usize)?;
                operation.applies_to(number).then_some(Self::Combine(operation, number))
            }
        }
    }

    #[inline]
    pub fn number(self) -> Option<NumberType> {
        match self {
            Self::CompareSwap(number) | Self::Combine(_, number) => Some(number),
            Self::Copy | Self::Flush => None,
        }
    }

    /// The length of the operands of a get that fetches `len` bytes.
    #[inline]
    pub fn operand_len(self, len: usize) -> usize {
        match self {
            Self::Copy | Self::Flush => 0,
            Self::Combine(..) => len,
            Self::CompareSwap(_) => len.saturating_mul(2),
        }
    }
}

/// The fields of a put or a get.
#[derive(Clone, Copy)]
pub struct Access {
    /// The id that the answer or a refusal refers to. 0 for a put that nothing waits for.
    pub id: u64,
    pub action: Action,
    pub is_shaped: bool,
    pub key: u64,
    pub offset: usize,
    pub len: usize,
    /// The key and the offset of a put's counter.
    pub counter: Option<(u64, usize)>,
    /// Bytes that were written by RDMA before this frame, and that are added to the counter too.
    pub written: usize,
}

impl Access {
    #[inline]
    pub fn of_put(aux: u32, words: View<'_>, len: usize) -> Result<Self, Malformed> {
        let counter = (words.len() > 24).then(|| (words.word(3), words.word(4) as usize));
        let access = Self { counter, written: words.word(5) as usize, ..Self::read(aux, words, len)? };
        match access.action {
            Action::Copy | Action::Combine(..) => Ok(access),
            _ => Err(Malformed("a put has the action of a get")),
        }
    }

    #[inline]
    pub fn of_get(aux: u32, words: View<'_>, payload_len: usize) -> Result<Self, Malformed> {
        let access = Self::read(aux, words, words.word(3) as usize)?;
        if payload_len != access.action.operand_len(access.len) {
            return Err(Malformed("a get's operands do not fit its length"));
        }
        Ok(access)
    }

    #[inline]
    fn read(aux: u32, words: View<'_>, len: usize) -> Result<Self, Malformed> {
        let action = Action::decode(aux).ok_or(Malformed("an access has an unknown action"))?;
        let (id, key, offset) = (words.word(0), words.word(1), words.word(2) as usize);
        Ok(Self { id, action, is_shaped: aux & SHAPED != 0, key, offset, len, counter: None, written: 0 })
    }
}

/// The target memory of a non-contiguous access: a layout for each key, in order. A strided layout must be
/// the only part.
pub struct TargetLayout {
    pub parts: Vec<(u64, Layout)>,
    pub len: usize,
    pub encoded: Vec<u8>,
}

/// A flag in a part's count: its pairs are the first block and then the dimensions, and not a list of blocks.
const STRIDED: u64 = 1 << 63;

impl TargetLayout {
    pub const MAX_BLOCKS: usize = 1 << 20;
    pub const MAX_ENCODED: usize = 32 * Self::MAX_BLOCKS;

    pub fn too_many_blocks() -> Error {
        Error::invalid(format!("one transfer has at most {} pages or blocks at its target", Self::MAX_BLOCKS))
    }

    pub fn new(parts: Vec<(u64, Layout)>) -> Result<Self> {
        let (mut encoded, mut blocks) = (Vec::new(), 0);
        let mut put = |pair: (usize, usize)| {
            encoded.extend([pair.0, pair.1].map(|word| (word as u64).to_le_bytes()).as_flattened())
        };
        for (key, layout) in &parts {
            layout.check_end()?;
            blocks += blocks_of(layout);
            if blocks > Self::MAX_BLOCKS {
                return Err(Self::too_many_blocks());
            }
            match layout.shape.as_deref() {
                None => [(*key as usize, 1), (layout.offset, layout.len())].into_iter().for_each(&mut put),
                Some(Shape::Blocks(list)) => {
                    put((*key as usize, list.len()));
                    list.iter().for_each(|block| put((block.offset, block.len)));
                }
                Some(Shape::Strided { block, dimensions }) => {
                    put((*key as usize, (1 + dimensions.len()) | STRIDED as usize));
                    put((layout.offset, *block));
                    dimensions.iter().copied().for_each(&mut put);
                }
            }
        }
        let len = total(&parts).ok_or_else(|| Error::invalid("the pages add up to more than any memory"))?;
        Ok(Self { parts, len, encoded })
    }

    pub fn decode(encoded: Vec<u8>) -> Result<Self, Malformed> {
        const IMPOSSIBLE: Malformed = Malformed("a shape is impossible");
        let (mut reader, mut parts, mut blocks) = (Reader(&encoded), Vec::new(), 0);
        while !reader.0.is_empty() {
            let (key, count) = (reader.get()?, reader.get::<u64>()?);
            let (words, _) = reader.take(((count & !STRIDED) as usize).saturating_mul(16))?.as_chunks::<8>();
            let word = |bytes| u64::from_le_bytes(bytes) as usize;
            let mut pairs = words.chunks_exact(2).map(|pair| (word(pair[0]), word(pair[1])));
            let layout = if count & STRIDED == 0 {
                Layout::blocks(pairs)
            } else {
                let is_sole = parts.is_empty() && reader.0.is_empty();
                let (offset, block) = pairs.next().filter(|_| is_sole).ok_or(IMPOSSIBLE)?;
                Layout::strided(offset, block, &pairs.collect::<Vec<_>>())
            };
            let layout = layout.map_err(|_| IMPOSSIBLE)?;
            blocks += blocks_of(&layout);
            if blocks > Self::MAX_BLOCKS {
                return Err(IMPOSSIBLE);
            }
            parts.push((key, layout));
        }
        Ok(Self { len: total(&parts).ok_or(IMPOSSIBLE)?, parts, encoded })
    }

    /// How many contiguous pieces it has.
    pub fn runs(&self) -> usize {
        let runs = |layout: &Layout| {
            layout.shape.as_ref().map_or(1, |shape| layout.len() / shape.typical_run(layout.len()).max(1))
        };
        self.parts.iter().map(|(_, layout)| runs(layout)).sum()
    }

    /// Whether the shape is so large that a lower limit applies to how many such accesses may be open at a
    /// target.
    pub fn is_bulky(&self) -> bool {
        self.encoded.len() > 16 << 10
    }
}

fn blocks_of(layout: &Layout) -> usize {
    if let Some(Shape::Blocks(list)) = layout.shape.as_deref() { list.len() } else { 1 }
}

fn total(parts: &[(u64, Layout)]) -> Option<usize> {
    parts.iter().try_fold(0usize, |sum, (_, layout)| sum.checked_add(layout.len()))
}

#[cfg(all(test, not(loom)))]
mod tests;
