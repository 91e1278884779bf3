//! Starts puts, gets, atomics and waits for counters.

use lanewire::{NumberType, Remote};
use pyo3::prelude::*;

use crate::{
    arguments::{self, with_number},
    buffers::{Access, Lease},
    region::Counter,
    request::{Answer, Kind, Way, run},
    values::Endpoint,
    worker::Worker,
};

pub fn put(worker: &Bound<'_, Worker>, way: Way, remote: Remote, buffer: &Bound<'_, PyAny>) -> Answer {
    let source = Lease::scattered(buffer, Access::Read)?;
    run(worker, way, Kind::Plain, |worker| source.start_put(worker, &remote))
}

pub fn get(worker: &Bound<'_, Worker>, way: Way, remote: Remote, buffer: &Bound<'_, PyAny>) -> Answer {
    let target = Lease::scattered(buffer, Access::Write)?;
    run(worker, way, Kind::Plain, |worker| target.start_get(worker, &remote))
}

pub fn accumulate(
    worker: &Bound<'_, Worker>,
    way: Way,
    remote: &Remote,
    operation: &str,
    operands: &Bound<'_, PyAny>,
) -> Answer {
    let (operation, (lease, number)) =
        (arguments::operation(operation)?, Lease::numbers(operands, Access::Read)?);
    run(
        worker,
        way,
        Kind::Plain,
        |worker| with_number!(number, T => worker.start_accumulate::<T, _>(remote, operation, lease)),
    )
}

fn number_of(value: &Bound<'_, PyAny>, number: NumberType) -> PyResult<Lease> {
    with_number!(number, T => Ok(Lease::number(&value.extract::<T>()?.to_ne_bytes())))
}

pub fn fetch(
    worker: &Bound<'_, Worker>,
    way: Way,
    remote: &Remote,
    operation: &str,
    operand: &Bound<'_, PyAny>,
    dtype: Option<&Bound<'_, PyAny>>,
) -> Answer {
    let (operation, number) = (arguments::operation(operation)?, arguments::number_type(dtype)?);
    let lease = number_of(operand, number)?;
    run(
        worker,
        way,
        Kind::Number(number),
        |worker| with_number!(number, T => worker.start_fetch::<T, _>(remote, operation, lease)),
    )
}

pub fn compare_swap(
    worker: &Bound<'_, Worker>,
    way: Way,
    remote: &Remote,
    [expected, new]: [&Bound<'_, PyAny>; 2],
    dtype: Option<&Bound<'_, PyAny>>,
) -> Answer {
    let number = arguments::number_type(dtype)?;
    let (expected, new) = (number_of(expected, number)?, number_of(new, number)?);
    // Only bits are compared, so one type of each size will do.
    macro_rules! swap {
        ($T:ident) => {{
            let [expected, new] = [expected, new].map(|lease| AsRef::<[$T]>::as_ref(&lease)[0]);
            run(worker, way, Kind::Number(number), |worker| worker.start_compare_swap(remote, expected, new))
        }};
    }
    match number.size() {
        1 => swap!(u8),
        2 => swap!(u16),
        4 => swap!(u32),
        _ => swap!(u64),
    }
}

pub fn flush(worker: &Bound<'_, Worker>, way: Way, peer: &Endpoint, seconds: Option<f64>) -> Answer {
    let timeout = arguments::timeout(seconds)?;
    run(worker, way, Kind::Plain, |worker| worker.start_flush(peer.0, timeout))
}

pub fn wait_counter(
    worker: &Bound<'_, Worker>,
    way: Way,
    counter: &Counter,
    value: u64,
    source: Option<&Endpoint>,
    seconds: Option<f64>,
) -> Answer {
    let until = arguments::until(value, source, seconds)?;
    run(worker, way, Kind::Plain, |worker| worker.start_wait_counter(&counter.0, until))
}
