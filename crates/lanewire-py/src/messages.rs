//! Starts tagged and active messages.

use lanewire::{Active, Filter, Flow, Level};
use pyo3::prelude::*;

use crate::{
    arguments::{self, SendOptions},
    buffers::{BufferAccess, Export, HeldBuffer},
    claim::Claim,
    error::Result,
    request::{CallMode, CallResult, ResultKind, run, start_condition_wait},
    table::Condition,
    values::Endpoint,
    worker::Worker,
};

/// A blocking send of up to this many bytes is copied if it cannot leave at once, so it never waits for its receive.
const MAX_COPIED_SEND: usize = 16 << 10;

#[inline]
pub fn send(
    worker: &Bound<'_, Worker>,
    mode: CallMode,
    options: &SendOptions,
    buffer: &Bound<'_, PyAny>,
) -> CallResult {
    let (&SendOptions { peer, envelope, level }, py) = (options, worker.py());
    let export = Export::of(buffer)?;
    if mode == CallMode::Block
        && level == Level::Local
        && let Some(bytes) = export.contiguous_bytes()
        && send_or_copy(worker, options, bytes, || export.move_guard(buffer))?
    {
        return Ok(py.None());
    }
    let source = HeldBuffer::of_source(buffer, export)?;
    run(worker, mode, ResultKind::Plain, |worker| source.start_send(worker, peer, envelope))
}

#[inline]
fn send_or_copy(
    worker: &Bound<'_, Worker>,
    &SendOptions { peer, envelope, .. }: &SendOptions,
    bytes: &[u8],
    move_guard: impl FnOnce() -> PyResult<Option<Py<PyAny>>>,
) -> Result<bool> {
    let shared = &worker.get().shared;
    shared.with_state_guarded(worker.py(), move_guard, |state| {
        let worker = state.worker()?;
        if worker.raw().send_now(peer, envelope, bytes) {
            return Ok(true);
        }
        // Until the peer has been reached, a copy would report a success that may never come.
        if bytes.len() > MAX_COPIED_SEND || !worker.is_connected(peer)? {
            return Ok(false);
        }
        // Credit may have arrived. A program that only sends makes no other progress, and would never see it.
        worker.progress()?;
        Ok(worker.try_send(peer, envelope, bytes)? == Flow::Accepted)
    })
}

#[inline]
pub fn recv(
    worker: &Bound<'_, Worker>,
    mode: CallMode,
    filter: Filter,
    buffer: &Bound<'_, PyAny>,
) -> CallResult {
    let target = HeldBuffer::strided(buffer, BufferAccess::Write)?;
    run(worker, mode, ResultKind::Receive, |worker| target.start_recv(worker, filter))
}

pub fn recv_payload(worker: &Bound<'_, Worker>, mode: CallMode, filter: Filter) -> CallResult {
    run(worker, mode, ResultKind::Receive, |worker| worker.start_recv_payload(filter))
}

pub fn recv_claimed(
    worker: &Bound<'_, Worker>,
    mode: CallMode,
    claim: &Claim,
    buffer: &Bound<'_, PyAny>,
) -> CallResult {
    let held = HeldBuffer::contiguous(buffer, BufferAccess::Write)?;
    let claim = claim.take()?;
    run(worker, mode, ResultKind::Receive, |worker| worker.start_recv_claimed::<u8, _>(claim, held))
}

/// Blocks in a probe or a claim.
pub fn wait_for(worker: &Bound<'_, Worker>, message: Condition, seconds: Option<f64>) -> CallResult {
    start_condition_wait(
        worker,
        CallMode::Block,
        message,
        arguments::timeout(seconds)?.map(|time| (time, "no matching message came")),
    )
}

pub fn send_active(
    worker: &Bound<'_, Worker>,
    mode: CallMode,
    peer: &Endpoint,
    active: Active<'_>,
    payload: Option<&Bound<'_, PyAny>>,
) -> CallResult {
    let held = HeldBuffer::payload(payload)?;
    run(worker, mode, ResultKind::Plain, |worker| worker.start_send_active::<u8, _>(peer.0, active, held))
}

pub fn call(
    worker: &Bound<'_, Worker>,
    mode: CallMode,
    peer: &Endpoint,
    active: Active<'_>,
    payload: Option<&Bound<'_, PyAny>>,
) -> CallResult {
    let held = HeldBuffer::payload(payload)?;
    run(worker, mode, ResultKind::Plain, |worker| worker.start_call::<u8, _>(peer.0, active, held))
}
