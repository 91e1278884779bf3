//! Starts a tagged send, which for a short message usually needs no request.

use lanewire::{Endpoint, Envelope, Flow, Level};
use pyo3::prelude::*;

use crate::{
    buffers::{Export, HeldBuffer, release_dropped},
    error::Result,
    outcome,
    request::{CallMode, CallResult, run},
    shared_worker::State,
    worker::Worker,
};

/// A blocking send of up to this many bytes is copied if it cannot leave at once, so it never waits for its receive.
const MAX_COPIED_SEND: usize = 16 << 10;

#[inline]
pub fn send(
    worker: &Bound<'_, Worker>,
    mode: CallMode,
    peer: Endpoint,
    (envelope, level): (Envelope, Level),
    buffer: &Bound<'_, PyAny>,
) -> CallResult {
    let export = Export::of(buffer)?;
    if mode == CallMode::Block
        && level == Level::Local
        && let Some(bytes) = export.contiguous_bytes()
        && send_or_copy(worker, peer, envelope, bytes)?
    {
        return Ok(worker.py().None());
    }
    let source = HeldBuffer::of_source(buffer, export)?;
    run(worker, mode, outcome::released, |worker| source.start_send(worker, peer, envelope))
}

#[inline]
fn send_or_copy(
    worker: &Bound<'_, Worker>,
    peer: Endpoint,
    envelope: Envelope,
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
