//! A worker's counters, as plain dictionaries.

use lanewire::{LaneStats, RdmaWork, Stats};
use pyo3::{prelude::*, types::PyDict};

use crate::endpoint::Endpoint;

/// A dictionary of the named fields.
macro_rules! fields {
    ($py:expr, $value:expr, $($field:ident)*) => {{
        let dictionary = PyDict::new($py);
        $(dictionary.set_item(stringify!($field), &$value.$field)?;)*
        dictionary
    }};
}

pub fn describe<'py>(py: Python<'py>, stats: &Stats) -> PyResult<Bound<'py, PyDict>> {
    let all = fields!(py, stats, posted_receives unmatched_messages unmatched_bytes strangers);
    all.set_item("drops", fields!(py, stats.drops, stray stale repeated forged))?;
    let lanes: PyResult<Vec<_>> = stats.lanes.iter().map(|lane| describe_lane(py, lane)).collect();
    all.set_item("lanes", lanes?)?;
    Ok(all)
}

fn describe_lane<'py>(py: Python<'py>, lane: &LaneStats) -> PyResult<Bound<'py, PyDict>> {
    let all = fields!(py, lane, name messages_sent bytes_sent messages_received bytes_received rendezvous
        single_copies reconnects wire_sent wire_received lost_packets failures is_up mtu);
    all.set_item("peer", lane.peer.map(Endpoint::of))?;
    all.set_item("rdma", lane.rdma.map(|work| describe_rdma(py, &work)).transpose()?)?;
    Ok(all)
}

fn describe_rdma<'py>(py: Python<'py>, work: &RdmaWork) -> PyResult<Bound<'py, PyDict>> {
    Ok(fields!(py, work, posts inline_posts doorbells completions copied written read registrations
        refused_registrations windows atomics queue_pairs))
}
