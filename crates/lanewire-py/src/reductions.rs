//! The element types of reductions, and the collectives that combine.

use lanewire::{BFloat16, Bool, Complex, ElementType, Float16, NumberType, Operation, Reducible, Request};
use pyo3::{exceptions::PyTypeError, prelude::*};

use crate::{
    arguments::{self, with_number},
    buffers::{BufferAccess, HeldBuffer, Operand},
    element_types::element_type,
    error::{Result, ensure},
    group::{CollectiveCall, blocks, disjoint_buffers},
    outcome,
    request::CallResult,
};

#[derive(Clone, Copy)]
pub enum Reduction<'a> {
    Reduce {
        root: usize,
    },
    Allreduce,
    Scan {
        is_exclusive: bool,
    },
    /// With the elements of each rank's block.
    ReduceScatter(Option<&'a [usize]>),
}

/// A reduction whose buffers are held. Without an output, it works in place.
struct Held {
    values: HeldBuffer,
    output: Option<HeldBuffer>,
    counts: Vec<usize>,
}

type Start = fn(
    &mut lanewire::Worker,
    &lanewire::Group,
    Reduction<'_>,
    Operation,
    Held,
) -> Request<(Operand, Operand)>;
type StartInPlace =
    fn(&mut lanewire::Worker, &lanewire::Group, Reduction<'_>, Operation, Operand) -> Request<Operand>;

/// The calls for one element type.
struct Typed {
    size: usize,
    alignment: usize,
    in_place: StartInPlace,
    apart: Start,
}

impl Typed {
    fn of<T: Reducible>() -> Self {
        Self {
            size: size_of::<T>(),
            alignment: align_of::<T>(),
            in_place: |worker, group, reduction, operation, values| match reduction {
                Reduction::Reduce { root } => group.start_reduce::<T, _>(worker, root, values, operation),
                Reduction::Scan { is_exclusive: true } => {
                    group.start_exclusive_scan::<T, _>(worker, values, operation)
                }
                Reduction::Scan { .. } => group.start_scan::<T, _>(worker, values, operation),
                _ => group.start_allreduce::<T, _>(worker, values, operation),
            },
            apart: |worker, group, reduction, operation, Held { values, output, counts }| {
                let (values, output) =
                    (Operand(values), Operand(output.unwrap_or(HeldBuffer::empty_output())));
                match reduction {
                    Reduction::Reduce { root } => {
                        group.start_reduce_into::<T, _, _>(worker, root, values, output, operation)
                    }
                    Reduction::Allreduce => {
                        group.start_allreduce_into::<T, _, _>(worker, values, output, operation)
                    }
                    Reduction::Scan { is_exclusive: true } => {
                        group.start_exclusive_scan_into::<T, _, _>(worker, values, output, operation)
                    }
                    Reduction::Scan { .. } => {
                        group.start_scan_into::<T, _, _>(worker, values, output, operation)
                    }
                    Reduction::ReduceScatter(_) => group
                        .start_reduce_scatter_varying::<T, _, _>(worker, values, &counts, output, operation),
                }
            },
        }
    }

    /// The buffer protocol and DLPack name most types. The others are known by their dtypes.
    fn of_buffer(object: &Bound<'_, PyAny>, number: Option<NumberType>, item_size: usize) -> Result<Self> {
        if let Some(number) = number {
            return Ok(with_number!(number, T => Self::of::<T>()));
        }
        let element = element_type(object)?;
        macro_rules! find {
            ($($T:ty),*) => {$(
                if !element.is_bytes() && element.agrees_with(&ElementType::of::<$T>()) && item_size == size_of::<$T>() {
                    return Ok(Self::of::<$T>());
                }
            )*};
        }
        find!(
            f32,
            BFloat16,
            Float16,
            f64,
            i64,
            i32,
            Bool,
            Complex<f32>,
            Complex<f64>,
            u8,
            i8,
            i16,
            u16,
            u32,
            u64
        );
        let text = format!(
            "only integers, floats, complex numbers and bools in this host's byte order can be combined, not {element}"
        );
        Err(PyTypeError::new_err(text).into())
    }
}

pub fn start(
    call: &CollectiveCall<'_, '_>,
    group: &lanewire::Group,
    reduction: Reduction<'_>,
    operation: &str,
    object: &Bound<'_, PyAny>,
    output: Option<&Bound<'_, PyAny>>,
) -> CallResult {
    let operation = arguments::operation(operation)?;
    let is_only_read = matches!(reduction, Reduction::Reduce { root } if root != group.rank());
    let (mut values, mut output) = match output.filter(|_| !is_only_read) {
        Some(output) => disjoint_buffers(object, output).map(|(values, output, _)| (values, Some(output)))?,
        None => (
            HeldBuffer::contiguous_or_on_device(
                object,
                if is_only_read { BufferAccess::Read } else { BufferAccess::Write },
            )?,
            None,
        ),
    };
    let typed = Typed::of_buffer(object, values.number(), values.item_size())?;
    values.align(typed.alignment)?;
    if output.is_none() && !is_only_read {
        return call.start(outcome::released, |worker| {
            (typed.in_place)(worker, group, reduction, operation, Operand(values))
        });
    }
    if let Some(output) = &mut output {
        ensure!(
            output.nbytes().is_multiple_of(typed.size),
            "the output has {} bytes, which are no whole elements",
            output.nbytes()
        );
        output.align(typed.alignment)?;
    }
    let counts = match reduction {
        Reduction::ReduceScatter(counts) => {
            blocks("input", values.nbytes() / typed.size, counts, group.size())?
        }
        _ => Vec::new(),
    };
    let held = Held { values, output, counts };
    call.start(outcome::gathered, |worker| (typed.apart)(worker, group, reduction, operation, held))
}
