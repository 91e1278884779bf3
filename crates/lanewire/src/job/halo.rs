//! Halo exchanges: directly on the user's array, or through staging slices.
#![allow(unsafe_code)]

use std::{marker::PhantomData, sync::Arc, time::Duration};

use super::{
    ElementType, Group, Made, Side, Torus,
    faces::{Faces, face_number},
    fit::Outline,
    making::wait_until_made,
};
use crate::{
    api::{Request, Worker, target_of},
    error::{Error, ErrorKind, Result, ensure},
    memory::{Element, Layout, bytes_of_mut, copy_within},
    redaction::impl_debug,
};

/// Fills the ghost layers of an array from the neighbours' faces.
///
/// The array holds this rank's sites with `depth` ghost layers on every side, and the last dimension varies
/// fastest. Ghosts at edges and corners, and beyond a boundary that does not wrap around, are not written.
///
/// Each exchange is a collective of the torus. It is ordered among the other collectives by when it starts.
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
    /// Where each face, and each face's ghost layers, lie in the array. Both are indexed by face.
    picks: Vec<Layout>,
    ghosts: Arc<[Layout]>,
    shape: Vec<usize>,
    len: usize,
    element: PhantomData<T>,
}

/// A halo exchange whose faces the program packs and unpacks itself, in slices that the halo owns.
pub struct StagedHalo<T> {
    faces: Faces,
    /// Both are indexed by face.
    outgoing: Vec<Vec<T>>,
    incoming: Vec<Vec<T>>,
}

impl Torus {
    /// A collective that prepares a halo exchange. `sites` gives this rank's extent in each dimension,
    /// without ghosts. Ranks may differ in it, as long as the faces that meet have the same shape.
    pub fn halo<T: Element>(&self, worker: &mut Worker, sites: &[usize], depth: usize) -> Result<Halo<T>> {
        self.wide_halo(worker, sites, depth, 1)
    }

    /// As [`halo`](Self::halo), for an array that has `width` elements at each site. If the width is a
    /// constant, an element type such as `[f64; 3]` has the same effect.
    pub fn wide_halo<T: Element>(
        &self,
        worker: &mut Worker,
        sites: &[usize],
        depth: usize,
        width: usize,
    ) -> Result<Halo<T>> {
        wait_until_made(worker, |worker| self.start_wide_halo(worker, sites, depth, width))
    }

    /// Starts a [`halo`](Self::halo). On success, the request holds the new halo.
    pub fn start_halo<T: Element>(
        &self,
        worker: &mut Worker,
        sites: &[usize],
        depth: usize,
    ) -> Request<Made<Halo<T>>> {
        self.start_wide_halo(worker, sites, depth, 1)
    }

    /// Starts a [`wide_halo`](Self::wide_halo). On success, the request holds the new halo.
    pub fn start_wide_halo<T: Element>(
        &self,
        worker: &mut Worker,
        sites: &[usize],
        depth: usize,
        width: usize,
    ) -> Request<Made<Halo<T>>> {
        self.start_shaped_halo(worker, sites, depth, width, None)
    }

    /// For bindings whose arrays have a shape: as [`start_wide_halo`](Self::start_wide_halo), and neighbours
    /// that both give the shape of one site must give the same.
    #[doc(hidden)]
    pub fn start_shaped_halo<T: Element>(
        &self,
        worker: &mut Worker,
        sites: &[usize],
        depth: usize,
        width: usize,
        site_shape: Option<&[usize]>,
    ) -> Request<Made<Halo<T>>> {
        let site = size_of::<T>().saturating_mul(width);
        let (total, picks, ghosts) = match self.lay_out(sites, depth, site) {
            Ok(laid_out) => laid_out,
            Err(error) => return Request::failed(self.refused(worker, error), Made::empty()),
        };
        let lens = picks.iter().step_by(2).map(Layout::len).collect();
        let outline = Outline::of_array(lens, depth, site, sites, site_shape);
        let shape = sites.iter().map(|extent| extent.saturating_add(depth.saturating_mul(2))).collect();
        let (len, ghosts) = (total.checked_div(size_of::<T>()).unwrap_or(0), ghosts.into());
        Faces::start_making::<T, _>(self, worker, outline, picks.clone(), move |faces| {
            Ok(Halo { faces, picks, ghosts, shape, len, element: PhantomData })
        })
    }

    /// For an array with `site` bytes per site: its length in bytes, and the layouts of its faces and of its
    /// ghost layers.
    fn lay_out(
        &self,
        sites: &[usize],
        depth: usize,
        site: usize,
    ) -> Result<(usize, Vec<Layout>, Vec<Layout>)> {
        self.check_dimensions(sites.len())?;
        let is_deep_enough = sites.iter().all(|&extent| extent >= depth);
        ensure!(is_deep_enough, "a halo {depth} deep needs as many sites in each dimension, not {sites:?}");
        let mut strides = vec![site; sites.len() + 1];
        for (dimension, extent) in sites.iter().enumerate().rev() {
            strides[dimension] =
                strides[dimension + 1].saturating_mul(extent.saturating_add(depth.saturating_mul(2)));
        }
        check_bytes(strides[0])?;
        let (total, strides) = (strides[0], &strides[1..]);
        // The layers of a dimension from `first` on, without the other dimensions' ghosts.
        let layers = |dimension: usize, first: usize| {
            let start = |other: usize| strides[other] * if other == dimension { first } else { depth };
            let count = |other: usize| if other == dimension { depth } else { sites[other] };
            let dimensions: Vec<_> =
                (0..sites.len()).rev().map(|other| (count(other), strides[other])).collect();
            Layout::strided((0..sites.len()).map(start).sum(), site, &dimensions)
        };
        let by_face = |firsts: fn(usize, usize) -> [usize; 2]| -> Result<Vec<Layout>> {
            let faces = (0..sites.len())
                .flat_map(|dimension| firsts(sites[dimension], depth).map(|first| (dimension, first)));
            faces.map(|(dimension, first)| layers(dimension, first)).collect()
        };
        Ok((total, by_face(|extent, depth| [depth, extent])?, by_face(|extent, depth| [0, extent + depth])?))
    }

    /// A collective that prepares a halo exchange in which both faces of dimension `d` have `counts[d]`
    /// elements.
    pub fn staged_halo<T: Element + Default>(
        &self,
        worker: &mut Worker,
        counts: &[usize],
    ) -> Result<StagedHalo<T>> {
        wait_until_made(worker, |worker| self.start_staged_halo(worker, counts))
    }

    /// Starts a [`staged_halo`](Self::staged_halo). On success, the request holds the new halo.
    pub fn start_staged_halo<T: Element + Default>(
        &self,
        worker: &mut Worker,
        counts: &[usize],
    ) -> Request<Made<StagedHalo<T>>> {
        let lens: Vec<_> = counts.iter().map(|count| count.saturating_mul(size_of::<T>())).collect();
        let checked = self.check_dimensions(counts.len());
        if let Err(error) = checked.and_then(|()| lens.iter().copied().try_for_each(check_bytes)) {
            return Request::failed(self.refused(worker, error), Made::empty());
        }
        // Allocate the slices after the region, so that the limit on the region's size bounds them too.
        let (counts, blank) = (counts.iter().flat_map(|&count| [count; 2]).collect::<Vec<_>>(), T::default());
        Faces::start_making::<T, _>(self, worker, Outline::staged(lens), Vec::new(), move |faces| {
            let slices = || counts.iter().map(|&count| filled(blank, count)).collect::<Result<_>>();
            Ok(StagedHalo { faces, outgoing: slices()?, incoming: slices()? })
        })
    }

    fn check_dimensions(&self, count: usize) -> Result<()> {
        let due = self.grid().extents().len();
        ensure!(count == due, "the torus has {due} dimensions, not {count}");
        Ok(())
    }
}

fn filled<T: Element>(blank: T, count: usize) -> Result<Vec<T>> {
    let (mut face, len) = (Vec::new(), count * size_of::<T>());
    let no_memory =
        |_| Error::new(ErrorKind::Limit, format!("cannot allocate {len} bytes for a halo's face"));
    face.try_reserve_exact(count).map_err(no_memory)?;
    face.resize(count, blank);
    Ok(face)
}

/// Keeps the sums of lengths from overflowing.
fn check_bytes(len: usize) -> Result<()> {
    const MOST: usize = 1 << 56;
    ensure!(len <= MOST, "the halo's array is larger than any memory; it has at most {MOST} bytes");
    Ok(())
}

impl<T: Element> Halo<T> {
    /// How many elements the array has, ghosts included.
    pub fn array_len(&self) -> usize {
        self.len
    }

    /// The array's number of sites along each dimension, ghosts included. It does not include a
    /// [wide](Torus::wide_halo) halo's width.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Makes each later exchange fail with `TimedOut` if it takes longer than this. `None` removes the limit.
    /// A new halo has the timeout of its torus.
    pub fn set_timeout(&mut self, timeout: impl Into<Option<Duration>>) {
        self.faces.set_timeout(timeout.into());
    }

    /// The group of its torus, of which each exchange is a collective.
    pub fn group(&self) -> &Group {
        self.faces.group()
    }

    /// The type of its elements: that of `T`, unless its torus [specified another](Torus::with_element_type).
    pub fn element_type(&self) -> ElementType {
        self.group().element_type::<T>()
    }

    fn check(&self, array: &[T]) -> Result<()> {
        let text = || format!("this halo is for an array of {} elements, not {}", self.len, array.len());
        if array.len() == self.len { Ok(()) } else { Err(Error::invalid(text())) }
    }

    /// Sends the current contents of the array's faces. The array may be changed on return.
    pub fn start(&mut self, worker: &mut Worker, array: &[T]) -> Result<()> {
        self.check(array).map_err(|error| self.group().refused(worker, error))?;
        self.faces.start(worker, true, |_| array)
    }

    /// Waits for the neighbours' faces, and writes them into the array's ghost layers.
    pub fn wait(&mut self, worker: &mut Worker, array: &mut [T]) -> Result<()> {
        self.check(array)?;
        self.faces
            .wait(worker, |face, region, offset| region.read_laid_out(offset, array, &self.ghosts[face]))
    }

    /// Does [`start`](Self::start) and [`wait`](Self::wait) in one call.
    pub fn exchange(&mut self, worker: &mut Worker, array: &mut [T]) -> Result<()> {
        self.check(array).map_err(|error| self.group().refused(worker, error))?;
        self.faces.start(worker, false, |_| array)?;
        // The array is writable here, so faces that wrap onto this rank are copied directly and need no slot.
        for face in self.faces.own() {
            copy_within(bytes_of_mut(array), &self.picks[face], &self.ghosts[face ^ 1])?;
        }
        self.wait(worker, array)
    }

    /// Starts an [`exchange`](Self::exchange) whose request owns the array. It never blocks, and makes
    /// progress while the program computes, even if the request is dropped. Until it has completed, another
    /// exchange is refused.
    pub fn start_exchange<B>(&mut self, worker: &mut Worker, mut array: B) -> Request<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        let id = worker.enter().map(|guard| guard.owner_state.id);
        match id.and_then(|id| self.next_exchange(id, &mut array)) {
            Ok(start) => start(worker, array),
            Err(error) => Request::failed(self.group().refused(worker, error), array),
        }
    }

    /// Counts the next exchange as started, and returns the function that starts it on that worker and array.
    /// If this fails, the caller must refuse the collective.
    pub(crate) fn next_exchange<B>(
        &mut self,
        worker: u64,
        array: &mut B,
    ) -> Result<impl FnOnce(&mut Worker, B) -> Request<B> + Send + use<T, B>>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        self.check(array.as_mut())?;
        let (exchange, ghosts) = (self.faces.next_exchange(worker)?, self.ghosts.clone());
        // SAFETY: the spans lie in the array, which the request keeps in place.
        Ok(move |worker: &mut Worker, array: B| unsafe {
            exchange.start(worker, array, |array| {
                let all = target_of(array);
                ghosts.iter().map(|ghost| Ok((all.clone(), all.clone().select(ghost)?))).collect()
            })
        })
    }
}

impl<T: Element> StagedHalo<T> {
    /// What the next [`start`](Self::start) sends to the neighbour on this side.
    ///
    /// # Panics
    /// If the torus has no such dimension. So does [`incoming`](Self::incoming).
    pub fn outgoing(&mut self, dimension: usize, side: Side) -> &mut [T] {
        &mut self.outgoing[face_number(dimension, side)]
    }

    /// What the last [`wait`](Self::wait) got from the neighbour on this side.
    pub fn incoming(&self, dimension: usize, side: Side) -> &[T] {
        &self.incoming[face_number(dimension, side)]
    }

    /// Sends the current contents of the outgoing slices.
    pub fn start(&mut self, worker: &mut Worker) -> Result<()> {
        self.faces.start(worker, true, |face| &self.outgoing[face])
    }

    /// Waits until the incoming slices hold the neighbours' faces.
    pub fn wait(&mut self, worker: &mut Worker) -> Result<()> {
        self.faces.wait(worker, |face, region, offset| region.read(offset, &mut self.incoming[face]))
    }

    /// As [`Halo::set_timeout`].
    pub fn set_timeout(&mut self, timeout: impl Into<Option<Duration>>) {
        self.faces.set_timeout(timeout.into());
    }

    /// Does [`start`](Self::start) and [`wait`](Self::wait), as a request that owns the halo and its slices.
    pub fn start_exchange(mut self, worker: &mut Worker) -> Request<Self> {
        match worker.enter().map(|guard| guard.owner_state.id).and_then(|id| self.faces.next_exchange(id)) {
            // SAFETY: the spans lie in the halo, which the request keeps in place.
            Ok(exchange) => unsafe {
                exchange.start(worker, self, |halo| {
                    let faces = halo.outgoing.iter_mut().zip(&mut halo.incoming);
                    Ok(faces.map(|(from, to)| (target_of(from), target_of(to))).collect())
                })
            },
            Err(error) => Request::failed(self.faces.group().refused(worker, error), self),
        }
    }
}

impl_debug!([T] Halo<T>, |self| { array_len: self.len, .. });

impl_debug!([T] StagedHalo<T>, |self| { .. });
