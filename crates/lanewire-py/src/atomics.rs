//! Starts atomics on one number.

use lanewire::{NumberType, Remote};
use pyo3::prelude::*;

use crate::{
    arguments::{self, with_number},
    buffers::HeldBuffer,
    outcome::{self, Ended},
    request::{CallMode, CallResult, run},
    worker::Worker,
};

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
    let fetched = move |worker: &Bound<'_, Worker>, ended: Ended<HeldBuffer>| {
        outcome::number(worker.py(), number, ended?.1.bytes())
    };
    run(
        worker,
        mode,
        fetched,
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
            let fetched = move |worker: &Bound<'_, Worker>, ended: Ended<[$T; 2]>| {
                outcome::number(worker.py(), number, &ended?.1[0].to_ne_bytes())
            };
            run(worker, mode, fetched, |worker| worker.start_compare_swap(remote, expected, new))
        }};
    }
    match number.size() {
        1 => swap!(u8),
        2 => swap!(u16),
        4 => swap!(u32),
        _ => swap!(u64),
    }
}
