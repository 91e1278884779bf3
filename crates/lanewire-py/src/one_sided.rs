//! Starts puts, gets, atomics and waits for counters.

use lanewire::{NumberType, Remote};
use pyo3::prelude::*;

use crate::{
    arguments::{self, with_number},
    buffers::{BufferAccess, HeldBuffer},
    region::Counter,
    request::{CallMode, CallResult, ResultKind, run},
    values::Endpoint,
    worker::Worker,
};

pub fn put(
    worker: &Bound<'_, Worker>,
    mode: CallMode,
    remote: Remote,
    buffer: &Bound<'_, PyAny>,
) -> CallResult {
    let source = HeldBuffer::strided(buffer, BufferAccess::Read)?;
    run(worker, mode, ResultKind::Plain, |worker| source.start_put(worker, &remote))
}

pub fn get(
    worker: &Bound<'_, Worker>,
    mode: CallMode,
    remote: Remote,
    buffer: &Bound<'_, PyAny>,
) -> CallResult {
    let target = HeldBuffer::strided(buffer, BufferAccess::Write)?;
    run(worker, mode, ResultKind::Plain, |worker| target.start_get(worker, &remote))
}

pub fn accumulate(
    worker: &Bound<'_, Worker>,
    mode: CallMode,
    remote: &Remote,
    operation: &str,
    operands: &Bound<'_, PyAny>,
) -> CallResult {
    let (operation, (held, number)) =
        (arguments::operation(operation)?, HeldBuffer::numbers(operands, BufferAccess::Read)?);
    run(
        worker,
        mode,
        ResultKind::Plain,
        |worker| with_number!(number, T => worker.start_accumulate::<T, _>(remote, operation, held)),
    )
}

fn number_of(value: &Bound<'_, PyAny>, number: NumberType) -> PyResult<HeldBuffer> {
    with_number!(number, T => Ok(HeldBuffer::number(&value.extract::<T>()?.to_ne_bytes())))
}

pub fn fetch(
    worker: &Bound<'_, Worker>,
    mode: CallMode,
    remote: &Remote,
    operation: &str,
    operand: &Bound<'_, PyAny>,
    dtype: Option<&Bound<'_, PyAny>>,
) -> CallResult {
    let (operation, number) = (arguments::operation(operation)?, arguments::number_type(dtype)?);
    let held = number_of(operand, number)?;
    run(
        worker,
        mode,
        ResultKind::Number(number),
        |worker| with_number!(number, T => worker.start_fetch::<T, _>(remote, operation, held)),
    )
}

pub fn compare_swap(
    worker: &Bound<'_, Worker>,
    mode: CallMode,
    remote: &Remote,
    [expected, new]: [&Bound<'_, PyAny>; 2],
    dtype: Option<&Bound<'_, PyAny>>,
) -> CallResult {
    let number = arguments::number_type(dtype)?;
    let (expected, new) = (number_of(expected, number)?, number_of(new, number)?);
    // Only bits are compared, so one type of each size will do.
    macro_rules! swap {
        ($T:ident) => {{
            let [expected, new] = [expected, new].map(|held| AsRef::<[$T]>::as_ref(&held)[0]);
            run(worker, mode, ResultKind::Number(number), |worker| {
                worker.start_compare_swap(remote, expected, new)
            })
        }};
    }
    match number.size() {
        1 => swap!(u8),
        2 => swap!(u16),
        4 => swap!(u32),
        _ => swap!(u64),
    }
}

pub fn flush(
    worker: &Bound<'_, Worker>,
    mode: CallMode,
    peer: &Endpoint,
    seconds: Option<f64>,
) -> CallResult {
    let timeout = arguments::timeout(seconds)?;
    run(worker, mode, ResultKind::Plain, |worker| worker.start_flush(peer.0, timeout))
}

pub fn wait_counter(
    worker: &Bound<'_, Worker>,
    mode: CallMode,
    counter: &Counter,
    value: u64,
    source: Option<&Endpoint>,
    seconds: Option<f64>,
) -> CallResult {
    let until = arguments::until(value, source, seconds)?;
    run(worker, mode, ResultKind::Plain, |worker| worker.start_wait_counter(&counter.0, until))
}
