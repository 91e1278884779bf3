//! The class `Endpoint`, and the arguments that name a peer.

use std::{
    hash::{BuildHasher, RandomState},
    process,
    sync::LazyLock,
};

use pyo3::{exceptions::PyTypeError, prelude::*, types::PyBool};

use crate::{
    error::{CallError, Result},
    worker::Worker,
};

/// A worker's name for one peer. Use it with the worker that gave it out.
///
/// It can be pickled. In another process it can only be compared.
#[pyclass(module = "lanewire", frozen, eq, hash)]
#[derive(Clone, PartialEq, Hash)]
pub struct Endpoint {
    inner: lanewire::Endpoint,
    /// The token of the process that it belongs to, if that is another.
    foreign: Option<u64>,
}

/// Differs between processes, also after a fork.
fn process_token() -> u64 {
    static RANDOM: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    RANDOM.hash_one(process::id())
}

impl Endpoint {
    pub fn of(inner: lanewire::Endpoint) -> Self {
        Self { inner, foreign: None }
    }

    pub fn inner(&self) -> Result<lanewire::Endpoint> {
        let text = "this endpoint belongs to another process; name the peer by its rank or its address";
        if self.foreign.is_none() { Ok(self.inner) } else { Err(CallError::invalid(text)) }
    }
}

#[pymethods]
impl Endpoint {
    fn __repr__(&self) -> String {
        format!("{:?}{}", self.inner, if self.foreign.is_some() { " of another process" } else { "" })
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, (u64, u64))> {
        let unpickle = py.import("lanewire._native")?.getattr("unpickle_endpoint")?;
        Ok((unpickle, (self.foreign.unwrap_or_else(process_token), self.inner.to_bits())))
    }
}

/// Rebuilds a pickled endpoint.
#[pyfunction]
pub fn unpickle_endpoint(token: u64, bits: u64) -> Endpoint {
    Endpoint {
        inner: lanewire::Endpoint::from_bits(bits),
        foreign: (token != process_token()).then_some(token),
    }
}

/// An argument that is an endpoint, or a rank of the job that gets it.
#[derive(Clone, Copy)]
pub enum Peer {
    Endpoint(lanewire::Endpoint),
    Rank(usize),
}

impl<'py> FromPyObject<'_, 'py> for Peer {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if let Ok(endpoint) = object.cast::<Endpoint>() {
            return Ok(Self::Endpoint(endpoint.get().inner()?));
        }
        match object.extract::<i128>() {
            Ok(rank) if !object.is_instance_of::<PyBool>() => {
                let negative =
                    |_| CallError::invalid(format!("there is no rank {rank}; None stands for any source"));
                Ok(Self::Rank(rank.try_into().map_err(negative)?))
            }
            _ => Err(PyTypeError::new_err(format!(
                "a peer is an Endpoint or a rank, not {}",
                object.get_type().name()?
            ))),
        }
    }
}

impl Peer {
    #[inline]
    pub fn at(self, worker: &Bound<'_, Worker>) -> Result<lanewire::Endpoint> {
        match self {
            Self::Endpoint(endpoint) => Ok(endpoint),
            Self::Rank(rank) => worker.get().shared.with_state(worker.py(), |state| {
                state.worker()?;
                let no_job = |_| {
                    CallError::invalid(format!(
                        "only a job has ranks; give this worker an Endpoint in place of {rank}"
                    ))
                };
                Ok(state.job().map_err(no_job)?.peer(rank)?)
            }),
        }
    }
}

/// As [`Peer::at`], for a source that may be any.
#[inline]
pub fn source_at(source: Option<Peer>, worker: &Bound<'_, Worker>) -> Result<Option<lanewire::Endpoint>> {
    source.map(|source| source.at(worker)).transpose()
}
