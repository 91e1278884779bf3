//! Starts tagged and active messages.

use lanewire::{Active, Filter, Flow, Level};
use pyo3::prelude::*;

use crate::{
    arguments::{self, Sending},
    buffers::{Access, Export, Lease},
    claim::Claim,
    fault::Result,
    request::{Answer, Kind, Way, look, run},
    table::Look,
    values::Endpoint,
    worker::Worker,
};

/// A blocking send of so few bytes is copied if it cannot leave at once, so it never waits for its receive.
const COPIED: usize = 16 << 10;

#[inline]
pub fn send(worker: &Bound<'_, Worker>, way: Way, sending: &Sending, buffer: &Bound<'_, PyAny>) -> Answer {
    let (&Sending { peer, envelope, level }, py) = (sending, worker.py());
    let export = Export::of(buffer)?;
    if way == Way::Block
        && level == Level::Local
        && let Some(bytes) = export.contiguous_bytes()
        && send_or_copy(worker, sending, bytes)?
    {
        return Ok(py.None());
    }
    let source = Lease::of_source(buffer, export)?;
    run(worker, way, Kind::Plain, |worker| source.start_send(worker, peer, envelope))
}

#[inline]
fn send_or_copy(
    worker: &Bound<'_, Worker>,
    &Sending { peer, envelope, .. }: &Sending,
    bytes: &[u8],
) -> Result<bool> {
    let hub = &worker.get().hub;
    hub.enter(worker.py(), |state| {
        let worker = state.worker()?;
        if worker.raw().send_now(peer, envelope, bytes) {
            return Ok(true);
        }
        // Until the peer has been reached, a copy would report a success that may never come.
        if bytes.len() > COPIED || !worker.is_connected(peer)? {
            return Ok(false);
        }
        // Credit may have come, which a program that only sends would not learn otherwise.
        worker.progress()?;
        Ok(worker.try_send(peer, envelope, bytes)? == Flow::Accepted)
    })
}

#[inline]
pub fn recv(worker: &Bound<'_, Worker>, way: Way, filter: Filter, buffer: &Bound<'_, PyAny>) -> Answer {
    let target = Lease::scattered(buffer, Access::Write)?;
    run(worker, way, Kind::Receive, |worker| target.start_recv(worker, filter))
}

pub fn recv_payload(worker: &Bound<'_, Worker>, way: Way, filter: Filter) -> Answer {
    run(worker, way, Kind::Receive, |worker| worker.start_recv_payload(filter))
}

pub fn recv_claimed(
    worker: &Bound<'_, Worker>,
    way: Way,
    claim: &Claim,
    buffer: &Bound<'_, PyAny>,
) -> Answer {
    let lease = Lease::contiguous(buffer, Access::Write)?;
    let claim = claim.take()?;
    run(worker, way, Kind::Receive, |worker| worker.start_recv_claimed::<u8, _>(claim, lease))
}

/// Blocks in a probe or a claim.
pub fn wait_for(worker: &Bound<'_, Worker>, message: Look, seconds: Option<f64>) -> Answer {
    look(
        worker,
        Way::Block,
        message,
        arguments::timeout(seconds)?.map(|time| (time, "no matching message came")),
    )
}

pub fn send_active(
    worker: &Bound<'_, Worker>,
    way: Way,
    peer: &Endpoint,
    active: Active<'_>,
    payload: Option<&Bound<'_, PyAny>>,
) -> Answer {
    let lease = Lease::payload(payload)?;
    run(worker, way, Kind::Plain, |worker| worker.start_send_active::<u8, _>(peer.0, active, lease))
}

pub fn call(
    worker: &Bound<'_, Worker>,
    way: Way,
    peer: &Endpoint,
    active: Active<'_>,
    payload: Option<&Bound<'_, PyAny>>,
) -> Answer {
    let lease = Lease::payload(payload)?;
    run(worker, way, Kind::Plain, |worker| worker.start_call::<u8, _>(peer.0, active, lease))
}
