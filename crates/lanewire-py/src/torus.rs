//! The classes `Grid`, `Torus` and `Halo`.

use std::{sync::Mutex, time::Duration};

use lanewire::{ElementType, Made};
use pyo3::{PyTraverseError, PyVisit, exceptions::PyTypeError, intern, prelude::*, types::PyTuple};

use crate::{
    arguments::{self, Args, Keywords, bind},
    buffers::{BufferAccess, HeldBuffer},
    element_types::element_type,
    error::{CallError, Result, ensure},
    group::{CollectiveCall, Group},
    lock,
    methods::methods,
    outcome::{self, Ended},
    request::CallResult,
    worker::Worker,
};

type Tuple<'py> = PyResult<Bound<'py, PyTuple>>;

/// A grid of ranks in 1 to 8 dimensions, numbered in C order. `periodic` says whether each one wraps around.
#[pyclass(module = "lanewire", frozen, eq)]
#[derive(PartialEq)]
pub struct Grid(pub lanewire::Grid);

methods! {
    impl Grid {
        #[new]
        fn new(extents: Vec<usize>, periodic: Vec<bool>) -> Result<Self> {
            Ok(Self(lanewire::Grid::new(&extents, &periodic)?))
        }

        /// The most even grid of `size` ranks, with a dimension for each entry of `periodic`, and the largest first.
        #[staticmethod]
        fn balanced(size: usize, periodic: Vec<bool>) -> Result<Self> {
            Ok(Self(lanewire::Grid::balanced(size, &periodic)?))
        }

        /// Where a rank lies.
        fn coordinates<'py>(&self, py: Python<'py>, rank: usize) -> Tuple<'py> {
            let absent = || CallError::invalid(format!("there is no rank {rank} in a grid of {}", self.0.size()));
            PyTuple::new(py, self.0.coordinates(rank).ok_or_else(absent)?)
        }

        /// The rank at these coordinates. None if they lie outside.
        fn rank_at(&self, coordinates: Vec<isize>) -> Option<usize> {
            self.0.rank_at(&coordinates.into_iter().map(isize::cast_unsigned).collect::<Vec<_>>())
        }

        /// The rank on the side "low" or "high" of this one. None past an edge that does not wrap around.
        fn neighbour(&self, py: Python<'_>, rank: usize, dimension: usize, side: &str) -> Result<Option<usize>> {
            let dimensions = self.coordinates(py, rank)?.len();
            ensure!(dimension < dimensions, "there is no dimension {dimension} in a grid of {dimensions}");
            Ok(self.0.neighbour(rank, dimension, arguments::side(side)?))
        }

        fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
            Ok(format!("Grid({}, periodic={})", self.extents(py)?, self.periodic(py)?))
        }
    }

    getters {
        /// The ranks along each dimension.
        fn extents<'py>(&self, py: Python<'py>) -> Tuple<'py> = PyTuple::new(py, self.0.extents());
        /// Whether each dimension wraps around.
        fn periodic<'py>(&self, py: Python<'py>) -> Tuple<'py> = PyTuple::new(py, self.0.periodic());
        /// The number of ranks.
        fn size(&self) -> usize = self.0.size();
    }
}

/// A group whose ranks are those of a `Grid`. `Group.torus` makes one.
#[pyclass(module = "lanewire", frozen, extends = Group)]
pub struct Torus(lanewire::Torus);

impl Torus {
    pub fn create(worker: &Bound<'_, Worker>, torus: lanewire::Torus) -> PyResult<Py<Self>> {
        Py::new(worker.py(), PyClassInitializer::from(Group::new(worker, &torus)).add_subclass(Self(torus)))
    }
}

fn shape_of(array: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    match array.getattr_opt(intern!(array.py(), "shape"))? {
        Some(shape) => shape.extract(),
        None => Err(PyTypeError::new_err(format!(
            "a halo needs an array with a shape, and {} has none",
            array.get_type().name()?
        ))),
    }
}

methods! {
    impl Torus {
        /// The rank on the side "low" or "high" of this one. None past an edge that does not wrap around.
        fn neighbour(&self, py: Python<'_>, dimension: usize, side: &str) -> Result<Option<usize>> {
            self.grid().neighbour(py, self.0.rank(), dimension, side)
        }
    }

    getters {
        /// Its grid.
        fn grid(&self) -> Grid = Grid(self.0.grid().clone());
        /// Where this rank lies.
        fn coordinates<'py>(&self, py: Python<'py>) -> Tuple<'py> = PyTuple::new(py, self.0.coordinates());
    }

    /// A collective that gives a `Halo` for arrays of the shape and dtype of `like`.
    ///
    /// Their first axes are the grid's, each with `depth` ghost layers at both ends. Further axes have none.
    /// Ranks may differ in shape, as long as the faces that meet are alike.
    #[pyo3(signature = (*args, **keywords), text_signature = "($self, like, depth=1, *, timeout=None)")]
    fn halo, start_halo(
        slf: &Bound<'_, Self>, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>,
    ) = |mode| {
        slf.as_super().get().call(slf.py(), mode, |call| {
            let [like, depth, timeout] = bind(args, keywords, 2, ["like", "depth", "timeout"])?;
            slf.get().make_halo(call, like.object()?, depth.or(1)?, timeout.limit()?)
        })
    }
}

impl Torus {
    fn make_halo(
        &self,
        call: &CollectiveCall<'_, '_>,
        like: &Bound<'_, PyAny>,
        depth: usize,
        limit: Duration,
    ) -> CallResult {
        let torus = self.0.with_timeout(limit);
        let (shape, dimensions) = (shape_of(like)?, torus.grid().extents().len());
        let inside =
            |extent: &usize| extent.checked_sub(depth.saturating_mul(2)).filter(|&sites| sites >= depth);
        let sites =
            shape.get(..dimensions).and_then(|axes| axes.iter().map(inside).collect::<Option<Vec<_>>>());
        let sites = sites.ok_or_else(|| {
            CallError::invalid(format!(
                "this halo needs {dimensions} axes of at least {} with their ghosts, and the shape is {shape:?}",
                depth.saturating_mul(3)
            ))
        })?;
        let all_sites =
            shape[..dimensions].iter().fold(1usize, |count, &extent| count.saturating_mul(extent));
        let width = HeldBuffer::in_place("a halo", like, BufferAccess::Read)?.len() / all_sites.max(1);
        let element = element_type(like)?;
        // Plain bytes agree with every type, and so their last axis says nothing about a site's shape.
        let site_shape = (!element.is_bytes()).then(|| &shape[dimensions..]);
        let torus = torus.with_element_type(element);
        let shape = [&shape[..dimensions], site_shape.unwrap_or_default()].concat();
        let finish = |worker: &Bound<'_, Worker>, ended: Ended<Made<_>>| {
            Ok(Py::new(worker.py(), Halo::new(worker, ended?.1.into_inner(), shape))?.into_any())
        };
        call.start(finish, |worker| torus.start_shaped_halo::<u8>(worker, &sites, depth, width, site_shape))
    }
}

/// Fills the ghost layers of arrays of one shape from the neighbours' faces. `Torus.halo` makes one.
#[pyclass(module = "lanewire", frozen)]
pub struct Halo {
    group: Group,
    /// The grid's axes, and then those of a site unless the halo is for plain bytes.
    shape: Vec<usize>,
    dimensions: usize,
    nbytes: usize,
    element: ElementType,
    /// Locked only under the worker's lock.
    halo: Mutex<lanewire::Halo<u8>>,
}

impl Halo {
    fn new(worker: &Bound<'_, Worker>, halo: lanewire::Halo<u8>, shape: Vec<usize>) -> Self {
        let (dimensions, nbytes) = (halo.shape().len(), halo.array_len());
        let (element, group) = (halo.element_type(), Group::new(worker, halo.group()));
        Self { group, shape, dimensions, nbytes, element, halo: Mutex::new(halo) }
    }

    fn held(&self, array: &Bound<'_, PyAny>) -> Result<HeldBuffer> {
        let (shape, element) = (shape_of(array)?, element_type(array)?);
        let fits = match element.is_bytes() || self.element.is_bytes() {
            true => shape.starts_with(&self.shape[..self.dimensions]),
            false => shape == self.shape,
        };
        ensure!(fits, "this halo is for the shape {:?}, not {shape:?}", self.shape);
        let held = HeldBuffer::in_place("a halo", array, BufferAccess::Write)?;
        ensure!(element.agrees_with(&self.element), "this halo is for {}, not {element}", self.element);
        ensure!(
            held.len() == self.nbytes,
            "this halo is for an array of {} bytes, not {}",
            self.nbytes,
            held.len()
        );
        Ok(held)
    }
}

methods! {
    impl Halo {
        fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
            visit.call(&self.group.worker)
        }
    }

    /// Sends the array's faces, and fills its ghost layers. It is a collective of the torus.
    ///
    /// Ghosts at edges and corners, and past a boundary that does not wrap, are left alone. A halo has one
    /// exchange under way at a time. Meanwhile, write no face and touch no ghost.
    #[pyo3(signature = (*args, **keywords), text_signature = "($self, array, *, timeout=None)")]
    fn exchange, start_exchange(&self, args: Args<'_, '_>, keywords: Option<Keywords<'_, '_>>) = |mode| {
        self.group.call(args.py(), mode, |call| {
            let [array, timeout] = bind(args, keywords, 1, ["array", "timeout"])?;
            let (held, limit) = (self.held(array.object()?)?, timeout.limit()?);
            call.start(outcome::released, |worker| {
                let mut halo = lock(&self.halo);
                halo.set_timeout(limit);
                halo.start_exchange(worker, held)
            })
        })
    }
}
