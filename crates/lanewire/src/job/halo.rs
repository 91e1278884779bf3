//! Halo exchanges: from the faces of the user's array, or through slices that are lent.

use std::{fmt, marker::PhantomData};

use super::{
    Side, Torus,
    faces::{Faces, face_number},
};
use crate::{
    api::Worker,
    error::{Error, Result},
    memory::{Element, Layout, bytes_of_mut, copy_within},
};

/// Fills the ghost layers of an array from the neighbours' faces.
///
/// The array holds this rank's sites with `depth` ghost layers around them on every side, the last dimension
/// varying fastest. Ghosts at edges and corners, and past a boundary that does not wrap, are left alone.
///
/// ```
/// # use lanewire::Grid;
/// let mut job = lanewire::Job::from_env()?;
/// let grid = Grid::balanced(job.size(), &[true])?;
/// let torus = job.world()?.torus(&mut job, &grid)?;
/// let mut halo = torus.halo(&mut job, &[3], 1)?;
///
/// let mut field = [0.0, 1.0, 2.0, 3.0, 0.0];
/// halo.start(&mut job, &field)?;
/// // Work on the interior here.
/// halo.wait(&mut job, &mut field)?;
/// assert_eq!(field, [3.0, 1.0, 2.0, 3.0, 1.0]);
/// # Ok::<(), lanewire::Error>(())
/// ```
pub struct Halo<T> {
    faces: Faces,
    /// Each by face.
    picks: Vec<Layout>,
    ghosts: Vec<Layout>,
    len: usize,
    element: PhantomData<T>,
}

/// A halo exchange whose faces the program packs and unpacks itself, in slices that this lends.
pub struct StagedHalo<T> {
    faces: Faces,
    /// Each by face.
    outgoing: Vec<Vec<T>>,
    incoming: Vec<Vec<T>>,
}

impl Torus {
    /// A collective that prepares a halo exchange. `sites` gives this rank's extent in each dimension, without
    /// ghosts. Ranks may differ in it, as long as the faces that meet have the same size.
    pub fn halo<T: Element>(&self, worker: &mut Worker, sites: &[usize], depth: usize) -> Result<Halo<T>> {
        self.check_dimensions(sites.len())?;
        if sites.iter().any(|&extent| extent < depth) {
            return Err(Error::invalid(format!(
                "a halo {depth} deep needs as many sites in each dimension, not {sites:?}"
            )));
        }
        let mut strides = vec![size_of::<T>(); sites.len() + 1];
        for (dimension, extent) in sites.iter().enumerate().rev() {
            strides[dimension] =
                strides[dimension + 1].saturating_mul(extent.saturating_add(depth.saturating_mul(2)));
        }
        check_bytes(strides[0])?;
        let (total, strides) = (strides[0], &strides[1..]);
        // The layers of a dimension from `first` on, without the other dimensions' ghosts.
        let layers = |dimension: usize, first: usize| {
            let start = |other: usize| if other == dimension { first } else { depth };
            let count = |other: usize| if other == dimension { depth } else { sites[other] };
            let dimensions: Vec<_> =
                (0..sites.len()).rev().map(|other| (count(other), strides[other])).collect();
            Layout::strided(
                (0..sites.len()).map(|other| start(other) * strides[other]).sum(),
                size_of::<T>(),
                &dimensions,
            )
        };
        let by_face = |firsts: fn(usize, usize) -> [usize; 2]| -> Result<Vec<Layout>> {
            let faces = (0..sites.len())
                .flat_map(|dimension| firsts(sites[dimension], depth).map(|first| (dimension, first)));
            faces.map(|(dimension, first)| layers(dimension, first)).collect()
        };
        let (picks, ghosts) =
            (by_face(|extent, depth| [depth, extent])?, by_face(|extent, depth| [0, extent + depth])?);
        let lens: Vec<_> = picks.iter().step_by(2).map(Layout::len).collect();
        let len = total.checked_div(size_of::<T>()).unwrap_or(0);
        Ok(Halo { faces: Faces::new(self, worker, &lens, &picks)?, picks, ghosts, len, element: PhantomData })
    }

    /// A collective that prepares a halo exchange in which both faces of dimension `d` have `counts[d]` elements.
    pub fn staged_halo<T: Element + Default>(
        &self,
        worker: &mut Worker,
        counts: &[usize],
    ) -> Result<StagedHalo<T>> {
        self.check_dimensions(counts.len())?;
        let lens: Vec<_> = counts.iter().map(|count| count.saturating_mul(size_of::<T>())).collect();
        lens.iter().copied().try_for_each(check_bytes)?;
        let faces = Faces::new(self, worker, &lens, &[])?;
        let slices = || {
            counts.iter().flat_map(|&count| [vec![T::default(); count], vec![T::default(); count]]).collect()
        };
        Ok(StagedHalo { faces, outgoing: slices(), incoming: slices() })
    }

    fn check_dimensions(&self, count: usize) -> Result<()> {
        let due = self.grid().extents().len();
        if count == due {
            Ok(())
        } else {
            Err(Error::invalid(format!("the torus has {due} dimensions, not {count}")))
        }
    }
}

/// Keeps the sums of lengths from overflowing.
fn check_bytes(len: usize) -> Result<()> {
    if len <= usize::MAX >> 8 {
        Ok(())
    } else {
        Err(Error::invalid("the halo's array is larger than any memory"))
    }
}

impl<T: Element> Halo<T> {
    /// How many elements the array has, ghosts included.
    pub fn array_len(&self) -> usize {
        self.len
    }

    fn check(&self, array: &[T]) -> Result<()> {
        let text = || format!("this halo is for an array of {} elements, not {}", self.len, array.len());
        if array.len() == self.len { Ok(()) } else { Err(Error::invalid(text())) }
    }

    /// Sends the array's faces as they are now. The array is free on return.
    pub fn start(&mut self, worker: &mut Worker, array: &[T]) -> Result<()> {
        self.check(array)?;
        self.faces.start(worker, true, |_| array)
    }

    /// Waits for the neighbours' faces, and writes them into the array's ghost layers.
    pub fn wait(&mut self, worker: &mut Worker, array: &mut [T]) -> Result<()> {
        self.check(array)?;
        self.faces
            .wait(worker, |face, region, offset| region.read_laid_out(offset, array, &self.ghosts[face]))
    }

    /// Starts and waits.
    pub fn exchange(&mut self, worker: &mut Worker, array: &mut [T]) -> Result<()> {
        self.check(array)?;
        self.faces.start(worker, false, |_| array)?;
        // With the array at hand for writing too, these need no slot.
        for face in self.faces.own() {
            copy_within(bytes_of_mut(array), &self.picks[face], &self.ghosts[face ^ 1])?;
        }
        self.wait(worker, array)
    }
}

impl<T: Element> StagedHalo<T> {
    /// What the next [`start`](Self::start) sends to the neighbour on this side.
    ///
    /// # Panics
    /// If the torus has no such dimension, as does [`incoming`](Self::incoming).
    pub fn outgoing(&mut self, dimension: usize, side: Side) -> &mut [T] {
        &mut self.outgoing[face_number(dimension, side)]
    }

    /// What the last [`wait`](Self::wait) got from the neighbour on this side.
    pub fn incoming(&self, dimension: usize, side: Side) -> &[T] {
        &self.incoming[face_number(dimension, side)]
    }

    /// Sends the outgoing slices as they are now.
    pub fn start(&mut self, worker: &mut Worker) -> Result<()> {
        self.faces.start(worker, true, |face| &self.outgoing[face])
    }

    /// Waits until the incoming slices hold the neighbours' faces.
    pub fn wait(&mut self, worker: &mut Worker) -> Result<()> {
        self.faces.wait(worker, |face, region, offset| region.read(offset, &mut self.incoming[face]))
    }
}

impl<T> fmt::Debug for Halo<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Halo").field("array_len", &self.len).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for StagedHalo<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("StagedHalo").finish_non_exhaustive()
    }
}
