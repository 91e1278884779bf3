//! A group whose members lie on a grid.

use std::{ops::Deref, time::Duration};

use super::{ElementType, Grid, Group, Made, Side, making::wait_until_made};
use crate::{
    api::{Request, Worker},
    error::{Error, Result},
    wire::collective::CollectiveKind,
};

/// A group whose ranks are those of a [`Grid`]. It dereferences to that [`Group`].
#[derive(Clone, Debug)]
pub struct Torus {
    group: Group,
    grid: Grid,
    coordinates: Vec<usize>,
}

impl Group {
    /// A collective that arranges the members on a grid, whose size must equal their number. The members get
    /// new ranks, so that neighbours share a host where possible.
    pub fn torus(&self, worker: &mut Worker, grid: &Grid) -> Result<Torus> {
        wait_until_made(worker, |worker| self.start_torus(worker, grid))
    }

    /// Starts a [`torus`](Self::torus), as [`start_split`](Self::start_split) does a split.
    pub fn start_torus(&self, worker: &mut Worker, grid: &Grid) -> Request<Made<Torus>> {
        // Every member gathers this from all others, so it is kept short.
        let own = grid.pack() << u32::BITS | u128::from(worker.context().local.host);
        let own = [own as u64, (own >> u64::BITS) as u64];
        let (members, to_place, grid) = (self.members.clone(), grid.clone(), grid.clone());
        let pick = move |contributions: &[&[u64]]| {
            let grid_of =
                |words: &[u64]| (u128::from(words[1]) << u64::BITS | u128::from(words[0])) >> u32::BITS;
            let first = grid_of(contributions[0]);
            if let Some(other) = contributions.iter().position(|words| grid_of(words) != first) {
                let gives = |rank| {
                    format!("{} gives {}", members.name(&[rank]), describe(grid_of(contributions[rank])))
                };
                let grids = format!("{}, but {}", gives(0), gives(other));
                return Err(Error::invalid(format!("the ranks give different grids for a torus: {grids}")));
            }
            let hosts: Vec<_> = contributions.iter().map(|words| u64::from(words[0] as u32)).collect();
            let places = to_place.place(&hosts)?;
            let mut ranks: Vec<_> = (0..places.len()).collect();
            ranks.sort_by_key(|&rank| places[rank]);
            Ok(ranks)
        };
        let wrap = |group: Self| {
            let coordinates = grid.coordinates(group.rank()).unwrap_or_default();
            Torus { group, grid, coordinates }
        };
        self.start_making(worker, |engine| {
            self.begin_picking(engine, CollectiveKind::Torus, &own, pick, wrap)
        })
    }
}

/// Describes the grid in a member's contribution, for an error.
fn describe(packed: u128) -> String {
    let (extents, periodic) = Grid::unpack(packed);
    format!("the extents {extents:?}, periodic {periodic:?}")
}

impl Torus {
    /// The same torus, whose collectives and new halos fail with `TimedOut` if they take longer than this.
    #[must_use = "the timeout applies only to the torus that this gives"]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { group: self.group.with_timeout(timeout), ..self.clone() }
    }

    /// The same torus, whose collectives and new halos treat their slices as elements of this type. See
    /// [`Group::with_element_type`].
    #[must_use = "the type applies only to the torus that this gives"]
    pub fn with_element_type(&self, element: ElementType) -> Self {
        Self { group: self.group.with_element_type(element), ..self.clone() }
    }

    /// Its grid.
    pub fn grid(&self) -> &Grid {
        &self.grid
    }

    /// This rank's coordinates.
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
