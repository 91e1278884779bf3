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
        // The host, and then each dimension's extent and whether it wraps.
        let mut own = [0; 1 + Grid::MAX_DIMENSIONS];
        own[0] = u64::from(worker.context().local.host);
        for (word, (&extent, &wraps)) in own[1..].iter_mut().zip(grid.extents().iter().zip(grid.periodic())) {
            *word = (extent as u64) << 1 | u64::from(wraps);
        }
        let (members, to_place, grid) = (self.members.clone(), grid.clone(), grid.clone());
        let pick = move |contributions: &[&[u64]]| {
            if let Some(other) = contributions.iter().position(|words| words[1..] != contributions[0][1..]) {
                let gives =
                    |rank| format!("{} gives {}", members.name(&[rank]), describe(&contributions[rank][1..]));
                let grids = format!("{}, but {}", gives(0), gives(other));
                return Err(Error::invalid(format!("the ranks give different grids for a torus: {grids}")));
            }
            let places = to_place.place(&contributions.iter().map(|words| words[0]).collect::<Vec<_>>())?;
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
fn describe(words: &[u64]) -> String {
    let (extents, periodic): (Vec<_>, Vec<_>) =
        words.iter().take_while(|&&word| word != 0).map(|word| (word >> 1, word & 1 == 1)).unzip();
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
