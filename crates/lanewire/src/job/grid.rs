//! The arithmetic of a grid of ranks: coordinates, neighbours, a balanced split and a placement on hosts.

#[cfg(test)]
mod tests;

use foldhash::HashMap;

use crate::error::{Result, ensure};

/// One of the two directions along a dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// Towards lower coordinates.
    Low,
    /// Towards higher coordinates.
    High,
}

/// A grid of ranks, numbered with the last dimension varying fastest.
///
/// ```
/// # use lanewire::{Grid, Side};
/// let grid = Grid::balanced(12, &[true, true, false])?;
/// assert_eq!(grid.extents(), [3, 2, 2]);
/// assert_eq!(grid.coordinates(7), Some(vec![1, 1, 1]));
/// assert_eq!((grid.neighbour(0, 0, Side::Low), grid.neighbour(0, 2, Side::Low)), (Some(8), None));
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grid {
    extents: Vec<usize>,
    periodic: Vec<bool>,
}

fn divisors(number: usize) -> Vec<usize> {
    let small: Vec<_> = (1..=number.isqrt()).filter(|&divisor| number.is_multiple_of(divisor)).collect();
    let large =
        small.iter().rev().map(|divisor| number / divisor).filter(|&divisor| divisor > number.isqrt());
    small.iter().copied().chain(large).collect()
}

/// Splits `number` into `count` factors, in descending order and none above `most`. It minimises the largest
/// factor, then the second largest, and so on.
fn balance(number: usize, count: usize, most: usize) -> Option<Vec<usize>> {
    if count == 0 {
        return (number == 1).then(Vec::new);
    }
    let can_reach =
        |first: &usize| *first <= most && first.checked_pow(count as u32).is_none_or(|power| power >= number);
    divisors(number)
        .into_iter()
        .filter(can_reach)
        .find_map(|first| Some([vec![first], balance(number / first, count - 1, first)?].concat()))
}

impl Grid {
    /// The most dimensions that a grid can have.
    pub const MAX_DIMENSIONS: usize = 8;

    /// A grid with this many ranks along each dimension, and whether each wraps around.
    pub fn new(extents: &[usize], periodic: &[bool]) -> Result<Self> {
        Self::check_dimensions(extents.len())?;
        let (dimensions, flags) = (extents.len(), periodic.len());
        ensure!(flags == dimensions, "{dimensions} extents need as many periodic flags, not {flags}");
        Self::check_size(extents.iter().fold(1, |size, &extent| size.saturating_mul(extent)))?;
        Ok(Self { extents: extents.into(), periodic: periodic.into() })
    }

    /// A grid of `size` ranks whose extents are as equal as can be, the largest first.
    pub fn balanced(size: usize, periodic: &[bool]) -> Result<Self> {
        Self::check_dimensions(periodic.len()).and(Self::check_size(size))?;
        Self::new(&balance(size, periodic.len(), size).unwrap_or_default(), periodic)
    }

    fn check_dimensions(count: usize) -> Result<()> {
        let most = Self::MAX_DIMENSIONS;
        ensure!((1..=most).contains(&count), "a grid has 1 to {most} dimensions, not {count}");
        Ok(())
    }

    fn check_size(size: usize) -> Result<()> {
        ensure!((1..=i32::MAX as usize).contains(&size), "a grid has 1 to {} ranks, not {size}", i32::MAX);
        Ok(())
    }

    /// The number of ranks along each dimension.
    pub fn extents(&self) -> &[usize] {
        &self.extents
    }

    /// Whether each dimension wraps around.
    pub fn periodic(&self) -> &[bool] {
        &self.periodic
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.extents.iter().product()
    }

    /// The grid in at most 79 bits. From the lowest bit up, each dimension has one that says whether it wraps, five for its extent's
    /// logarithm, and the extent without its leading 1. The logarithms add up to at most 30. A 1 marks the end.
    pub(super) fn pack(&self) -> u128 {
        self.extents.iter().zip(&self.periodic).rev().fold(1, |rest, (&extent, &wraps)| {
            let log = extent.ilog2();
            (rest << log | (extent as u128 - (1 << log))) << 6 | u128::from(log) << 1 | u128::from(wraps)
        })
    }

    /// The extents of a [packed](Self::pack) grid, and whether each wraps.
    pub(super) fn unpack(mut packed: u128) -> (Vec<usize>, Vec<bool>) {
        let (mut extents, mut periodic) = (Vec::new(), Vec::new());
        while packed > 1 {
            let log = packed >> 1 & 31;
            extents.push(1 << log | (packed >> 6) as usize & ((1 << log) - 1));
            periodic.push(packed & 1 == 1);
            packed >>= 6 + log;
        }
        (extents, periodic)
    }

    fn stride(&self, dimension: usize) -> usize {
        self.extents[dimension + 1..].iter().product()
    }

    fn coordinate(&self, rank: usize, dimension: usize) -> usize {
        rank / self.stride(dimension) % self.extents[dimension]
    }

    /// A rank's coordinates. `None` if the grid has no such rank.
    pub fn coordinates(&self, rank: usize) -> Option<Vec<usize>> {
        (rank < self.size())
            .then(|| (0..self.extents.len()).map(|dimension| self.coordinate(rank, dimension)).collect())
    }

    /// The rank at these coordinates. `None` if they lie outside.
    pub fn rank_at(&self, coordinates: &[usize]) -> Option<usize> {
        let mut pairs = coordinates.iter().zip(&self.extents);
        let rank = pairs.try_fold(0, |rank, (&at, &extent)| (at < extent).then(|| rank * extent + at));
        rank.filter(|_| coordinates.len() == self.extents.len())
    }

    /// The rank next to this one, which may be itself. `None` past an edge that does not wrap around.
    pub fn neighbour(&self, rank: usize, dimension: usize, side: Side) -> Option<usize> {
        let extent = *self.extents.get(dimension).filter(|_| rank < self.size())?;
        let at = self.coordinate(rank, dimension);
        let (next, wraps) = match side {
            Side::Low => ((at + extent - 1) % extent, at == 0),
            Side::High => ((at + 1) % extent, at + 1 == extent),
        };
        (!wraps || self.periodic[dimension])
            .then(|| rank - at * self.stride(dimension) + next * self.stride(dimension))
    }

    /// Assigns each process a rank of the grid, so that few neighbours are on different hosts. `hosts` has
    /// each process's host, and must have the grid's size.
    pub(crate) fn place(&self, hosts: &[u64]) -> Result<Vec<usize>> {
        let (size, given) = (self.size(), hosts.len());
        ensure!(given == size, "a grid of {:?} needs {size} ranks, not {given}", self.extents);
        // By host: its first process, and how many it has.
        let mut by_host = HashMap::<u64, (usize, usize)>::default();
        for (process, &host) in hosts.iter().enumerate() {
            by_host.entry(host).or_insert((process, 0)).1 += 1;
        }
        let mut processes: Vec<_> = (0..hosts.len()).collect();
        if by_host.len() == hosts.len() {
            return Ok(processes);
        }
        processes.sort_by_key(|&process| by_host[&hosts[process]].0);
        // The hosts get consecutive blocks of the grid. If they have different numbers of processes, no block
        // size fits all, so several are tried.
        let largest = by_host.values().map(|&(_, count)| count).max().unwrap_or(1);
        let volumes = divisors(self.size()).into_iter().filter(|&volume| volume <= largest);
        let placements = volumes.filter_map(|volume| self.best_block(0, volume)).map(|(_, block)| {
            let mut cells: Vec<_> = (0..self.size()).collect();
            cells.sort_by_cached_key(|&cell| {
                (0..block.len()).map(|at| self.coordinate(cell, at) / block[at]).collect::<Vec<_>>()
            });
            let mut ranks = vec![0; hosts.len()];
            processes.iter().zip(cells).for_each(|(&process, cell)| ranks[process] = cell);
            ranks
        });
        Ok(placements.min_by_key(|ranks| self.links_between_hosts(ranks, hosts)).unwrap_or_default())
    }

    /// The edges, from `dimension` on, of the block of this volume that tiles the grid and cuts the fewest
    /// links. It also returns the number of cut links.
    fn best_block(&self, dimension: usize, volume: usize) -> Option<(usize, Vec<usize>)> {
        let Some(&extent) = self.extents.get(dimension) else {
            return (volume == 1).then(|| (0, Vec::new()));
        };
        let edges = divisors(extent).into_iter().filter(|&edge| volume.is_multiple_of(edge));
        let blocks = edges.filter_map(|edge| {
            let (cut, rest) = self.best_block(dimension + 1, volume / edge)?;
            let planes =
                if edge == extent { 0 } else { extent / edge - usize::from(!self.periodic[dimension]) };
            Some((cut + planes * (self.size() / extent), [vec![edge], rest].concat()))
        });
        blocks.min()
    }

    fn links_between_hosts(&self, ranks: &[usize], hosts: &[u64]) -> usize {
        let mut host_at = vec![0; ranks.len()];
        ranks.iter().zip(hosts).for_each(|(&rank, &host)| host_at[rank] = host);
        self.links().filter(|&(rank, _, next)| host_at[next] != host_at[rank]).count()
    }

    /// Each pair of neighbours: a rank, the dimension, and the rank on its high side.
    pub(super) fn links(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        let link = |rank, dimension| Some((rank, dimension, self.neighbour(rank, dimension, Side::High)?));
        (0..self.size()).flat_map(move |rank| (0..self.extents.len()).filter_map(move |at| link(rank, at)))
    }
}
