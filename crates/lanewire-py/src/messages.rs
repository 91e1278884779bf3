//! Starts tagged and active messages.

use lanewire::{Active, Filter, Flow, Level};
use pyo3::prelude::*;

use crate::{
    arguments::{self, SendOptions},
    buffers::{BufferAccess, Export, HeldBuffer, release_dropped},
    claim::Claim,
    error::Result,
    request::{CallMode, CallResult, ResultKind, run, start_condition_wait},
    shared_worker::State,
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
        && send_or_copy(worker, options, bytes)?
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
) -> Result<bool> {
    let shared = &worker.get().shared;
    let send = |state: &mut State, bytes: &[u8]| {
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
    };
    let is_sent = match shared.try_state()? {
        Some(mut state) => send(&mut state, bytes),
        None if bytes.len() > MAX_COPIED_SEND => Ok(false),
        None => {
            // Waiting for the lock releases the GIL, and another thread could then free the bytes.
            let copy = bytes.to_vec();
            shared.with_state(worker.py(), |state| send(state, &copy))
        }
    };
    release_dropped(worker.py());
    is_sent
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
