//! A group whose members lie on a grid.

use std::ops::Deref;

use super::{Grid, Group, Side};
use crate::{
    api::Worker,
    error::{Error, Result},
};

/// A group whose ranks are those of a [`Grid`]. It dereferences to that [`Group`].
#[derive(Clone, Debug)]
pub struct Torus {
    group: Group,
    grid: Grid,
    coordinates: Vec<usize>,
}

impl Group {
    /// A collective that lays the members out on a grid of their number. They get new ranks, so that
    /// neighbours share a host where they can.
    pub fn torus(&self, worker: &mut Worker, grid: &Grid) -> Result<Torus> {
        // The host, and then each dimension's extent and whether it wraps.
        let mut own = [0; 1 + Grid::MAX_DIMENSIONS];
        own[0] = u64::from(worker.context().site.host);
        for (word, (&extent, &wraps)) in own[1..].iter_mut().zip(grid.extents().iter().zip(grid.periodic())) {
            *word = (extent as u64) << 1 | u64::from(wraps);
        }
        let mut cards = vec![own; self.size()];
        self.allgather(worker, &[own], &mut cards)?;
        if let Some(other) = cards.iter().position(|card| card[1..] != own[1..]) {
            return Err(Error::invalid(format!("ranks {} and {other} give different grids", self.rank())));
        }
        let hosts: Vec<_> = cards.iter().map(|card| card[0]).collect();
        let rank = grid.place(&hosts)?[self.rank()];
        let coordinates = grid.coordinates(rank).unwrap_or_default();
        Ok(Torus { group: self.split(worker, 0, rank as u64)?, grid: grid.clone(), coordinates })
    }
}

impl Torus {
    /// Its grid.
    pub fn grid(&self) -> &Grid {
        &self.grid
    }

    /// Where this rank lies.
    pub fn coordinates(&self) -> &[usize] {
        &self.coordinates
    }

    /// The rank next to this one. `None` past an edge that does not wrap around.
    pub fn neighbour(&self, dimension: usize, side: Side) -> Option<usize> {
        self.grid.neighbour(self.rank(), dimension, side)
    }
}

impl Deref for Torus {
    type Target = Group;

    #[inline]
    fn deref(&self) -> &Group {
        &self.group
    }
}
