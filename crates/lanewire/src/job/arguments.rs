//! Checks a collective's arguments, and chooses its algorithm.

use super::{
    ledger::mix,
    script::{Area, Kept, Script, Writer},
};
use crate::{
    error::{Error, Result, ensure},
    wire::collective::CollectiveKind::{self, *},
};

/// From this length on, a collective is moved in segments, through shared memory within a host.
const LONG_ARRAY: usize = 32 << 10;
/// An allgather or a reduce-scatter then takes a round for each member, so its blocks must be this long too, on average.
const LONG_BLOCK: usize = 4 << 10;

/// A collective as it was called, but for its buffers. Counts are in elements, and indexed by rank.
#[derive(Clone, Copy)]
pub struct Collective<'a> {
    pub kind: CollectiveKind,
    pub root: usize,
    /// Whether it reads the output too, and has no input.
    pub is_in_place: bool,
    pub counts: Option<&'a [usize]>,
    /// For an all-to-all, whose `counts` are those of its input.
    pub output_counts: Option<&'a [usize]>,
}

/// Where each rank's block of a buffer starts, in bytes.
pub enum Blocks {
    Equal(usize),
    Listed(Vec<usize>),
}

impl Blocks {
    /// The blocks of a buffer of `len` elements.
    fn of(what: &str, len: usize, element: usize, size: usize, counts: Option<&[usize]>) -> Result<Self> {
        let Some(counts) = counts else {
            ensure!(
                len.is_multiple_of(size),
                "the {what} has {len} elements, which is no multiple of {size} ranks"
            );
            return Ok(Self::Equal(len / size * element));
        };
        let total = counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
        ensure!(
            counts.len() == size && total == len,
            "the {what} needs {size} counts that add up to {len}, and has {} counts that add up to {total}",
            counts.len()
        );
        Self::without_buffer(0, element, size, Some(counts))
    }

    /// For a rank that has only its own block, of `own` elements.
    fn without_buffer(own: usize, element: usize, size: usize, counts: Option<&[usize]>) -> Result<Self> {
        let too_long = || Error::invalid("the blocks have more bytes together than memory can hold");
        let Some(counts) = counts else {
            return (own * element)
                .checked_mul(size)
                .map(|_| Self::Equal(own * element))
                .ok_or_else(too_long);
        };
        ensure!(counts.len() == size, "this needs {size} counts, and has {}", counts.len());
        let mut starts = vec![0; size + 1];
        for (rank, count) in counts.iter().enumerate() {
            let end = count.checked_mul(element).and_then(|len| len.checked_add(starts[rank]));
            starts[rank + 1] = end.ok_or_else(too_long)?;
        }
        Ok(Self::Listed(starts))
    }

    #[inline]
    pub fn start(&self, rank: usize) -> usize {
        match self {
            Self::Equal(len) => rank * len,
            Self::Listed(starts) => starts[rank],
        }
    }

    pub fn len(&self, rank: usize) -> usize {
        self.start(rank + 1) - self.start(rank)
    }

    /// A digest of the lengths. It is 0 if they are all equal, whether or not they were given as a list.
    #[inline]
    fn digest(&self) -> u32 {
        match self {
            Self::Listed(starts) if starts.windows(2).any(|pair| pair[1] - pair[0] != starts[1]) => {
                starts.iter().fold(1, |digest, &start| mix(digest, start as u64)) as u32
            }
            _ => 0,
        }
    }
}

/// A collective whose arguments fit its buffers.
pub struct Arguments {
    pub kind: CollectiveKind,
    pub root: usize,
    /// The bytes of the whole array, or of all blocks together. It is 0 for an all-to-all, where each pair of ranks has its own.
    pub len: usize,
    /// The bytes of one element.
    pub element: usize,
    /// Where this rank's values lie.
    pub source: Area,
    pub blocks: Blocks,
    output_blocks: Blocks,
    /// Whether messages are added, so that every rank depends on every other.
    pub must_check: bool,
}

impl Arguments {
    /// The buffers' lengths are in elements.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn new(
        Collective { kind, root, is_in_place, counts, output_counts }: Collective<'_>,
        (rank, size): (usize, usize),
        [input, output]: [usize; 2],
        element: usize,
        must_check: bool,
    ) -> Result<Self> {
        ensure!(root < size, "there is no rank {root} in a group of {size}");
        let (mut blocks, mut output_blocks) = (Blocks::Equal(0), Blocks::Equal(0));
        let check_own = |given: usize, due: usize| {
            ensure!(given == due, "this rank gives {given} bytes for its own block, which has {due}");
            Ok(())
        };
        let len = match kind {
            Allgather | Gather | ReduceScatter | Scatter => {
                let (what, all, own) = if matches!(kind, Allgather | Gather) {
                    ("output", output, input)
                } else {
                    ("input", input, output)
                };
                blocks = match kind.has_root() && rank != root {
                    true => Blocks::without_buffer(own, element, size, counts)?,
                    false => Blocks::of(what, all, element, size, counts)?,
                };
                check_own(own * element, blocks.len(rank))?;
                blocks.start(size)
            }
            AllToAll => {
                blocks = Blocks::of("input", input, element, size, counts)?;
                output_blocks = Blocks::of("output", output, element, size, output_counts)?;
                check_own(blocks.len(rank), output_blocks.len(rank))?;
                0
            }
            _ if is_in_place => output * element,
            _ => {
                let has_output = kind != Reduce || rank == root;
                ensure!(
                    input == output || !has_output,
                    "the input has {input} elements, but the output has {output}"
                );
                input * element
            }
        };
        let source = if is_in_place { Area::Output } else { Area::Input };
        Ok(Self { kind, root, len, element, source, blocks, output_blocks, must_check })
    }

    /// The [detail](crate::wire::collective::Call::detail) of the call.
    #[inline(always)]
    pub fn detail(&self) -> u64 {
        let element = if self.kind.is_reduction() { self.element } else { 0 };
        (self.root as u64) << 32
            ^ element as u64
            ^ u64::from(self.blocks.digest() * u32::from(self.kind != AllToAll))
    }

    /// Whether it is moved in [segments](super::script::Segments), if its operation allows that. Two ranks move data best
    /// in one message.
    #[inline(always)]
    pub fn is_long(&self, size: usize) -> bool {
        self.len >= LONG_ARRAY
            && match self.kind {
                Allreduce | Reduce => size > 1,
                ReduceScatter => size > 1 && self.len / size >= LONG_BLOCK,
                Broadcast => size > 2,
                Allgather => size > 2 && self.len / size >= LONG_BLOCK,
                _ => false,
            }
    }

    /// Writes the script of a collective that is not moved in segments. `is_anonymous` is that of its operator.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn write(&self, script: &mut Script, (rank, size): (usize, usize), is_anonymous: bool) {
        let flags =
            usize::from(self.must_check) | usize::from(is_anonymous) << 1 | (self.source as usize) << 2;
        let key = [self.kind as usize | flags << 8 | self.root << 16, self.len, self.element];
        let is_repeatable = matches!(self.blocks, Blocks::Equal(_)) && self.kind != AllToAll;
        script.write_once(rank, size, is_repeatable.then_some(key), |mut writer| match is_anonymous {
            true => writer.reduce_everywhere(self.source.slice(0..self.len), self.kept(rank, size)),
            false => self.write_steps(&mut writer, rank),
        });
    }

    fn kept(&self, rank: usize, size: usize) -> Kept {
        match self.kind {
            Reduce if rank != self.root => Kept { ranks: 0, bytes: 0..0 },
            ReduceScatter => {
                Kept { ranks: size, bytes: self.blocks.start(rank)..self.blocks.start(rank + 1) }
            }
            Scan => Kept { ranks: rank + 1, bytes: 0..self.len },
            ExclusiveScan => Kept { ranks: rank, bytes: 0..self.len },
            _ => Kept { ranks: size, bytes: 0..self.len },
        }
    }

    #[inline(never)]
    fn write_steps(&self, writer: &mut Writer<'_>, rank: usize) {
        let &Self { kind, root, len, element, must_check, .. } = self;
        let (own, output, start) =
            (self.source.slice(0..len), Area::Output.slice(0..len), |at| self.blocks.start(at));
        if must_check && kind == Broadcast {
            writer.fan_in(root);
        }
        match kind {
            Broadcast => writer.broadcast(root, output),
            Reduce => writer.reduce(root, own),
            Allreduce => {
                writer.copy(own, output);
                writer.allreduce(output, element, 0);
            }
            ReduceScatter => writer.reduce_scatter(len, element, start(rank)..start(rank + 1)),
            Scan | ExclusiveScan => writer.scan(own, kind == ExclusiveScan),
            Allgather => writer.allgather(start),
            Gather => writer.gather(root, start),
            Scatter => writer.scatter(root, start),
            AllToAll => writer.all_to_all(start, |at| self.output_blocks.start(at)),
            _ => writer.barrier(),
        }
        match kind {
            Reduce if must_check => writer.fan_out(root),
            Gather | Scatter | Scan | ExclusiveScan if must_check => writer.barrier(),
            _ => {}
        }
    }
}
