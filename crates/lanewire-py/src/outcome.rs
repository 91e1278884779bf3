//! Converts the results of the library's requests to Python objects.

use lanewire::{Call, Failed, Made, Payload};
use pyo3::{IntoPyObjectExt, prelude::*};

use crate::{
    buffers::{HeldBuffer, Memory, Operand},
    calls::call_package,
    claim::Claim,
    endpoint::Endpoint,
    group::Group,
    request::CallResult,
    torus::Torus,
    values::{Reply, Status},
    worker::Worker,
};

/// How a request ended, with its buffer.
pub type Ended<B> = Result<(lanewire::Status, B), Failed<B>>;

/// Makes a call's result. It runs with the GIL, and without the worker's lock.
pub trait Finish<B>: FnOnce(&Bound<'_, Worker>, Ended<B>) -> CallResult + Send + 'static {}

impl<B, F: FnOnce(&Bound<'_, Worker>, Ended<B>) -> CallResult + Send + 'static> Finish<B> for F {}

pub fn nothing<B>(worker: &Bound<'_, Worker>, ended: Ended<B>) -> CallResult {
    Ok(ended.map(|_| worker.py().None())?)
}

/// Releases the buffer also after a failure, as a truncated message has filled it.
#[cfg_attr(not(debug_assertions), inline(always))]
fn release(py: Python<'_>, ended: Ended<impl Into<HeldBuffer>>) -> lanewire::Result<lanewire::Status> {
    let (result, held) = match ended {
        Ok((status, held)) => (Ok(status), held),
        Err(failed) => (Err(failed.error), failed.buffer),
    };
    held.into().release(py);
    result
}

/// Gives `None`, once the buffer has been written back and released.
#[inline]
pub fn released<B: Into<HeldBuffer>>(worker: &Bound<'_, Worker>, ended: Ended<B>) -> CallResult {
    Ok(release(worker.py(), ended).map(|_| worker.py().None())?)
}

/// As [`released`], for a collective's input and output.
pub fn gathered(worker: &Bound<'_, Worker>, ended: Ended<(Operand, Operand)>) -> CallResult {
    let (status, (_, output)) = ended?;
    released(worker, Ok((status, output)))
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub fn received(worker: &Bound<'_, Worker>, ended: Ended<HeldBuffer>) -> CallResult {
    let status = release(worker.py(), ended)?;
    Ok(worker.get().last_status.for_message(worker.py(), status)?.into_any())
}

pub fn status<B>(worker: &Bound<'_, Worker>, ended: Ended<B>) -> CallResult {
    Ok(Status(ended?.0).into_py_any(worker.py())?)
}

pub fn endpoint(worker: &Bound<'_, Worker>, ended: Ended<()>) -> CallResult {
    Ok(Endpoint::of(ended?.0.source()).into_py_any(worker.py())?)
}

pub fn claim(worker: &Bound<'_, Worker>, ended: Ended<Option<lanewire::Claim>>) -> CallResult {
    Ok(ended?.1.map(|claim| Claim::new(worker, claim)).into_py_any(worker.py())?)
}

pub fn payload(worker: &Bound<'_, Worker>, ended: Ended<Payload>) -> CallResult {
    let (status, payload) = ended?;
    Ok((Status(status), Memory::of_payload(worker.py(), payload)?).into_py_any(worker.py())?)
}

pub fn object<const WITH_STATUS: bool>(worker: &Bound<'_, Worker>, ended: Ended<Payload>) -> CallResult {
    let (py, (status, payload)) = (worker.py(), ended?);
    let value = call_package!(py, _objects.unpack(Memory::of_payload(py, payload)?))?;
    Ok(if WITH_STATUS { (Status(status), value).into_py_any(py)? } else { value.unbind() })
}

pub fn reply(worker: &Bound<'_, Worker>, ended: Ended<Call<HeldBuffer>>) -> CallResult {
    Ok(Reply::new(worker.py(), ended?.1.reply)?.into_py_any(worker.py())?)
}

pub fn group(worker: &Bound<'_, Worker>, ended: Ended<Made<lanewire::Group>>) -> CallResult {
    Ok(Group::new(worker, &ended?.1.into_inner()).into_py_any(worker.py())?)
}

pub fn torus(worker: &Bound<'_, Worker>, ended: Ended<Made<lanewire::Torus>>) -> CallResult {
    Ok(Torus::create(worker, ended?.1.into_inner())?.into_any())
}

/// The number that an atomic has fetched.
pub fn fetched<T, const N: usize>(worker: &Bound<'_, Worker>, ended: Ended<[T; N]>) -> CallResult
where
    T: Copy + for<'py> IntoPyObject<'py>,
{
    Ok(ended?.1[0].into_py_any(worker.py())?)
}
