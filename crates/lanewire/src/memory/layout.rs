//! Where the bytes of a transfer lie in a buffer.

use std::sync::Arc;

use crate::error::{Error, Result, ensure};

/// Where the bytes of a transfer lie in a buffer: contiguous, a list of blocks, or strided in N dimensions.
///
/// Offsets, lengths and strides count bytes. A transfer visits the bytes in the layout's order, so its two
/// sides may have different layouts of the same total length. Cloning is cheap.
///
/// ```
/// # use lanewire::Layout;
/// // Column 2 of a matrix of 4 rows and 8 columns of `f64`.
/// let column = Layout::strided(2 * 8, 8, &[(4, 8 * 8)])?;
/// assert_eq!((column.len(), column.extent()), (32, 216));
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub(crate) offset: usize,
    len: usize,
    extent: usize,
    pub(crate) shape: Option<Arc<Shape>>,
}

/// A layout that is not contiguous, with neighbouring pieces merged.
#[derive(Debug, PartialEq, Eq)]
pub enum Shape {
    Blocks(Vec<Block>),
    /// Dimensions are `(count, stride)`, the fastest first.
    Strided {
        block: usize,
        dimensions: Vec<(usize, usize)>,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub struct Block {
    pub offset: usize,
    pub len: usize,
    /// How many bytes of the transfer come before this block.
    pub before: usize,
}

fn overflow() -> Error {
    Error::invalid("the layout reaches past the end of the address space")
}

fn check_len(len: Option<usize>) -> Result<usize> {
    let too_long = || Error::invalid(format!("a layout has at most {} bytes", Layout::MAX_LEN));
    len.filter(|&len| len <= Layout::MAX_LEN).ok_or_else(too_long)
}

impl Layout {
    /// The most dimensions that a strided layout can have.
    pub const MAX_DIMENSIONS: usize = 16;
    /// The most blocks that a list can have, before neighbours are merged.
    pub const MAX_BLOCKS: usize = 1 << 24;
    /// The most bytes that a list or a strided layout can have. As blocks may overlap, no buffer bounds them.
    pub const MAX_LEN: usize = 1 << 48;

    /// `len` bytes from `offset` on.
    #[inline]
    pub const fn contiguous(offset: usize, len: usize) -> Self {
        Self { offset, len, extent: offset.saturating_add(len), shape: None }
    }

    /// A list of `(offset, length)` blocks, in the order given.
    pub fn blocks(blocks: impl IntoIterator<Item = (usize, usize)>) -> Result<Self> {
        let (mut list, mut total, mut extent) = (Vec::<Block>::new(), 0usize, 0);
        for block in Self::within_limit(blocks)? {
            let (offset, len @ 1..) = block? else { continue };
            extent = extent.max(offset.checked_add(len).ok_or_else(overflow)?);
            let before = total;
            total = check_len(total.checked_add(len))?;
            match list.last_mut() {
                Some(last) if last.offset + last.len == offset => last.len += len,
                _ => list.push(Block { offset, len, before }),
            }
        }
        Ok(match &list[..] {
            [] => Self::contiguous(0, 0),
            [only] => Self::contiguous(only.offset, only.len),
            _ => Self { offset: 0, len: total, extent, shape: Some(Arc::new(Shape::Blocks(list))) },
        })
    }

    /// Refuses a list that has too many blocks: at once if it tells its length, and otherwise when it gets there.
    pub(crate) fn within_limit<T>(
        blocks: impl IntoIterator<Item = T>,
    ) -> Result<impl Iterator<Item = Result<T>>> {
        let too_many = || Error::invalid(format!("a list has at most {} blocks or pages", Self::MAX_BLOCKS));
        let blocks = blocks.into_iter();
        if blocks.size_hint().0 > Self::MAX_BLOCKS {
            return Err(too_many());
        }
        Ok(blocks
            .enumerate()
            .map(move |(at, block)| (at < Self::MAX_BLOCKS).then_some(block).ok_or_else(too_many)))
    }

    /// Blocks of `block` bytes, the first at `offset`, repeated along each `(count, stride)` dimension. The
    /// first dimension is the one that varies fastest.
    pub fn strided(offset: usize, mut block: usize, dimensions: &[(usize, usize)]) -> Result<Self> {
        let most = Self::MAX_DIMENSIONS;
        ensure!(dimensions.len() <= most, "a layout has at most {most} dimensions");
        if block == 0 || dimensions.iter().any(|&(count, _)| count == 0) {
            return Ok(Self::contiguous(0, 0));
        }
        let (mut len, mut extent) =
            (check_len(Some(block))?, offset.checked_add(block).ok_or_else(overflow)?);
        let mut merged: Vec<(usize, usize)> = Vec::new();
        for &(count, stride) in dimensions.iter().filter(|&&(count, _)| count > 1) {
            len = check_len(len.checked_mul(count))?;
            extent = stride
                .checked_mul(count - 1)
                .and_then(|last| last.checked_add(extent))
                .ok_or_else(overflow)?;
            match merged.last_mut() {
                None if stride == block => block *= count,
                Some(inner) if inner.0.checked_mul(inner.1) == Some(stride) => inner.0 *= count,
                _ => merged.push((count, stride)),
            }
        }
        let shape = (!merged.is_empty()).then(|| Arc::new(Shape::Strided { block, dimensions: merged }));
        Ok(Self { offset, len, extent, shape })
    }

    /// How many bytes a transfer with this layout moves.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the layout has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How long a buffer must be to hold the layout.
    #[inline]
    pub fn extent(&self) -> usize {
        self.extent
    }

    /// Calls `visit(offset, len)` for each contiguous run, in the layout's order.
    pub(crate) fn for_each_run(&self, mut visit: impl FnMut(usize, usize)) {
        match &self.shape {
            _ if self.len == 0 => {}
            None => visit(self.offset, self.len),
            Some(shape) => shape.for_each_run(0, self.len, |offset, len| visit(self.offset + offset, len)),
        }
    }

    /// Only a contiguous layout can have been made with an end that overflows.
    pub(crate) fn check_end(&self) -> Result<()> {
        if self.shape.is_none() && self.offset.checked_add(self.len).is_none() {
            Err(overflow())
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(crate) fn check_fit(&self, buffer_len: usize) -> Result<()> {
        if self.extent > buffer_len {
            return Err(Error::invalid(format!(
                "the layout needs a buffer of {} bytes, and this one has {buffer_len}",
                self.extent
            )));
        }
        Ok(())
    }
}

impl Shape {
    /// The average length of a contiguous run, in a transfer of `total` bytes.
    pub fn typical_run(&self, total: usize) -> usize {
        match self {
            Self::Blocks(blocks) => total / blocks.len(),
            Self::Strided { block, .. } => *block,
        }
    }

    /// Whether each run's offset and length are multiples of `size`, a power of two.
    pub fn is_aligned(&self, size: usize) -> bool {
        let bits = match self {
            Self::Blocks(blocks) => blocks.iter().fold(0, |bits, block| bits | block.offset | block.len),
            Self::Strided { block, dimensions } => {
                dimensions.iter().fold(*block, |bits, (_, stride)| bits | stride)
            }
        };
        bits.is_multiple_of(size)
    }

    /// Calls `visit(offset, len)` for each run that holds the transfer's bytes `from..from + len`, which must
    /// lie within the layout.
    #[inline(always)]
    pub fn for_each_run(&self, from: usize, mut len: usize, mut visit: impl FnMut(usize, usize)) {
        match self {
            Self::Blocks(blocks) => {
                // Pages usually have equal lengths, so a division finds the block without a search.
                let holds = |&at: &usize| {
                    blocks.get(at).is_some_and(|block| from.wrapping_sub(block.before) < block.len)
                };
                let first = Some(from / blocks[0].len)
                    .filter(holds)
                    .unwrap_or_else(|| blocks.partition_point(|block| block.before <= from) - 1);
                let mut skip = from - blocks[first].before;
                for block in &blocks[first..] {
                    if len == 0 {
                        break;
                    }
                    let run = len.min(block.len - skip);
                    visit(block.offset + skip, run);
                    (len, skip) = (len - run, 0);
                }
            }
            // With the usual blocks as constants, a copy is a few instructions without a branch.
            &Self::Strided { block, ref dimensions } => match block {
                8 => for_each_block(8, dimensions, from, len, visit),
                16 => for_each_block(16, dimensions, from, len, visit),
                32 => for_each_block(32, dimensions, from, len, visit),
                64 => for_each_block(64, dimensions, from, len, visit),
                128 => for_each_block(128, dimensions, from, len, visit),
                _ => for_each_block(block, dimensions, from, len, visit),
            },
        }
    }
}

#[inline(always)]
fn for_each_block(
    block: usize,
    dimensions: &[(usize, usize)],
    from: usize,
    mut len: usize,
    mut visit: impl FnMut(usize, usize),
) {
    let ((row_count, row_stride), outer) = (dimensions[0], &dimensions[1..]);
    let row_len = row_count * block;
    let (mut rows_before, mut skip) = if from == 0 { (0, 0) } else { (from / row_len, from % row_len) };
    let (mut index, mut row) = ([0; Layout::MAX_DIMENSIONS], 0usize);
    for (place, &(count, stride)) in index.iter_mut().zip(outer) {
        if rows_before != 0 {
            (*place, rows_before) = (rows_before % count, rows_before / count);
            row += *place * stride;
        }
    }
    while len != 0 {
        if skip == 0 && len >= row_len {
            (0..row_count).for_each(|at| visit(row + at * row_stride, block));
            len -= row_len;
        } else {
            let (mut at, mut inside) = (skip / block, skip % block);
            while at < row_count && len != 0 {
                let run = len.min(block - inside);
                visit(row + at * row_stride + inside, run);
                (at, inside, len) = (at + 1, 0, len - run);
            }
            skip = 0;
        }
        for (place, &(count, stride)) in index.iter_mut().zip(outer) {
            if *place + 1 < count {
                (*place, row) = (*place + 1, row + stride);
                break;
            }
            (row, *place) = (row - *place * stride, 0);
        }
    }
}
