//! A group whose members lie on a grid.

use std::ops::Deref;

use super::{Grid, Group, Side};
use crate::{api::Worker, error::Result};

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
        let mut hosts = vec![0; self.size()];
        self.allgather(worker, &[u64::from(worker.context().site.host)], &mut hosts)?;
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
