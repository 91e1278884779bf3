//! The functions of `fi_atomic`.

use std::ffi::c_int;

use lanewire::{NumberType, Operation, raw::is_device_memory};

use super::{
    Endpoint, State,
    calls::{Context, Descriptor},
    rma::Target,
    send::{Pieces, total_len},
};
use crate::{
    abi::*,
    boundary::{Out, Outcome, list, require, status, table},
    domain::Domain,
    info::{MAX_ATOMIC_SIZE, MAX_PIECES},
};

pub const TABLE: &fi_ops_atomic = table!(fi_ops_atomic {
    write: accumulate,
    writev: accumulate_list,
    writemsg: accumulate_message,
    inject: inject,
    readwrite: fetch,
    readwritev: fetch_list,
    readwritemsg: fetch_message,
    compwrite: compare,
    compwritev: compare_list,
    compwritemsg: compare_message,
    writevalid: is_valid::<0>,
    readwritevalid: is_valid::<FI_FETCH_ATOMIC>,
    compwritevalid: is_valid::<FI_COMPARE_ATOMIC>
});

/// The library's names for a type and an operation. `family` is 0, `FI_FETCH_ATOMIC` or `FI_COMPARE_ATOMIC`.
fn translate(datatype: u32, op: u32, family: u64) -> Outcome<(Operation, NumberType)> {
    let number = match datatype {
        FI_INT8 => NumberType::I8,
        FI_UINT8 => NumberType::U8,
        FI_INT16 => NumberType::I16,
        FI_UINT16 => NumberType::U16,
        FI_INT32 => NumberType::I32,
        FI_UINT32 => NumberType::U32,
        FI_INT64 => NumberType::I64,
        FI_UINT64 => NumberType::U64,
        FI_FLOAT => NumberType::F32,
        FI_DOUBLE => NumberType::F64,
        _ => return Err(FI_EOPNOTSUPP),
    };
    let operation = match (op, family) {
        // The library compares bits, which is not C's equality of floats.
        (FI_CSWAP, FI_COMPARE_ATOMIC) if !matches!(datatype, FI_FLOAT | FI_DOUBLE) => Operation::Replace,
        (_, FI_COMPARE_ATOMIC) => return Err(FI_EOPNOTSUPP),
        (FI_ATOMIC_READ, FI_FETCH_ATOMIC) => Operation::Keep,
        (FI_ATOMIC_WRITE, _) => Operation::Replace,
        (FI_MIN, _) => Operation::Min,
        (FI_MAX, _) => Operation::Max,
        (FI_SUM, _) => Operation::Sum,
        (FI_PROD, _) => Operation::Product,
        (FI_LOR, _) => Operation::LogicalOr,
        (FI_LAND, _) => Operation::LogicalAnd,
        (FI_LXOR, _) => Operation::LogicalXor,
        (FI_BOR, _) => Operation::Or,
        (FI_BAND, _) => Operation::And,
        (FI_BXOR, _) => Operation::Xor,
        _ => return Err(FI_EOPNOTSUPP),
    };
    require(operation.applies_to(number), FI_EOPNOTSUPP).map(|()| (operation, number))
}

fn limits(datatype: u32, op: u32, family: u64) -> Outcome<fi_atomic_attr> {
    let size = translate(datatype, op, family)?.1.size();
    Ok(fi_atomic_attr { count: MAX_ATOMIC_SIZE / size, size })
}

pub extern "C" fn query(
    _: &Domain,
    datatype: u32,
    op: u32,
    out: Out<'_, fi_atomic_attr>,
    flags: u64,
) -> c_int {
    status(|| {
        require(flags & FI_TAGGED == 0, FI_EOPNOTSUPP)?;
        require(matches!(flags, 0 | FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC), FI_EBADFLAGS)?;
        let limits = limits(datatype, op, flags)?;
        out.ok_or(FI_EINVAL)?.write(limits);
        Ok(())
    })
}

extern "C" fn is_valid<const FAMILY: u64>(
    _: &Endpoint,
    datatype: u32,
    op: u32,
    out: Out<'_, usize>,
) -> c_int {
    status(|| {
        let limits = limits(datatype, op, FAMILY)?;
        out.ok_or(FI_EINVAL)?.write(limits.count);
        Ok(())
    })
}

/// An atomic operation and its local lists.
#[derive(Clone, Copy)]
struct Atomic<'a> {
    datatype: u32,
    op: u32,
    operands: &'a [fi_ioc],
    results: Option<&'a [fi_ioc]>,
    expected: Option<&'a [fi_ioc]>,
}

impl<'a> Atomic<'a> {
    fn new(datatype: u32, op: u32, operands: &'a [fi_ioc]) -> Self {
        Self { datatype, op, operands, results: None, expected: None }
    }

    fn fetching(self, results: &'a [fi_ioc]) -> Self {
        Self { results: Some(results), ..self }
    }

    fn comparing(self, expected: &'a [fi_ioc]) -> Self {
        Self { expected: Some(expected), ..self }
    }
}

/// Converts a list's element counts to bytes. The unused entries are empty.
fn in_bytes(list: &[fi_ioc], number: NumberType) -> [iovec; MAX_PIECES] {
    let iov = |elements: &fi_ioc| iovec::new(elements.addr, elements.count.saturating_mul(number.size()));
    std::array::from_fn(|at| list.get(at).map(iov).unwrap_or_default())
}

impl State {
    /// # Safety
    /// The lists' elements must stay valid until the operation completes. Injected operands need not.
    unsafe fn atomic(&mut self, target: Target, atomic: Atomic<'_>) -> Outcome {
        let family =
            atomic.expected.map_or(atomic.results.map_or(0, |_| FI_FETCH_ATOMIC), |_| FI_COMPARE_ATOMIC);
        let (operation, number) = translate(atomic.datatype, atomic.op, family)?;
        let (results, expected) = (atomic.results.unwrap_or(&[]), atomic.expected.unwrap_or(&[]));
        // `FI_ATOMIC_READ` has no operands, so the result buffers are passed to the library in their place.
        let operands = if operation == Operation::Keep { results } else { atomic.operands };
        let [operand_iovs, result_iovs, expected_iovs] =
            [operands, results, expected].map(|list| in_bytes(list, number));
        let len = total_len(&operand_iovs);
        require(len <= MAX_ATOMIC_SIZE, FI_EMSGSIZE)?;
        let is_whole = |list: Option<_>, iovs: &[iovec]| list.is_none() || total_len(iovs) == len;
        require(
            is_whole(atomic.results, &result_iovs) && is_whole(atomic.expected, &expected_iovs),
            FI_EINVAL,
        )?;

        let (remote, report, flags) =
            self.resolve_target(target, FI_ATOMIC | if family == 0 { FI_WRITE } else { FI_READ }, len)?;
        let mut inputs = [iovec::default(); 2 * MAX_PIECES];
        inputs[..MAX_PIECES].copy_from_slice(&expected_iovs);
        inputs[expected.len()..][..MAX_PIECES].copy_from_slice(&operand_iovs);
        let results = Pieces::new(&result_iovs[..results.len()], |start| start);
        // SAFETY: the caller guarantees that the elements are valid, and a copy is kept until the operation
        // completes.
        unsafe {
            let (inputs, copy) = self.outgoing(&inputs[..expected.len() + operands.len()], flags, len)?;
            let (token, mut raw, inputs) = (self.pending.token(), self.worker.raw(), inputs.as_slice());
            let started = match family {
                0 => raw.accumulate(&remote, (operation, number), inputs, token),
                FI_FETCH_ATOMIC => raw.fetch(&remote, (operation, number), inputs, results.as_slice(), token),
                _ => raw.compare_swap(&remote, number, inputs, results.as_slice(), token),
            };
            let mut all = [&operand_iovs, &result_iovs, &expected_iovs].into_iter().flatten();
            // An invalid call gets only a code, which would not name this cause.
            if let Err(error) = &started
                && all.any(|iov| is_device_memory(iov.iov_base))
            {
                lanewire_ffi::print(error);
            }
            self.track(report, started, copy)
        }
    }
}

/// # Safety
/// The lists must be as long as the call says.
unsafe fn unpack(call: &fi_msg_atomic, flags: u64) -> Outcome<(Target, Atomic<'_>)> {
    // SAFETY: the caller guarantees that the lists are valid.
    let (operands, places) = unsafe {
        (list(call.msg_iov, call.iov_count, MAX_PIECES)?, list(call.rma_iov, call.rma_iov_count, 1)?)
    };
    let count = operands.iter().fold(0, |count: usize, elements| count.saturating_add(elements.count));
    let place = places.first().filter(|place| place.count >= count).ok_or(FI_EINVAL)?;
    let target = Target::new(call.addr, place.addr, place.key, call.context).flagged(call.data, flags)?;
    Ok((target, Atomic::new(call.datatype, call.op, operands)))
}

unsafe extern "C" fn inject(
    endpoint: &Endpoint,
    addr: *mut u8,
    count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state
            .atomic(Target::injected(peer, offset, key), Atomic::new(datatype, op, &[fi_ioc { addr, count }]))
    })
}

unsafe extern "C" fn accumulate(
    endpoint: &Endpoint,
    addr: *mut u8,
    count: usize,
    _: Descriptor,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: Context,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.atomic(
            Target::new(peer, offset, key, context),
            Atomic::new(datatype, op, &[fi_ioc { addr, count }]),
        )
    })
}

unsafe extern "C" fn accumulate_list(
    endpoint: &Endpoint,
    operands: *const fi_ioc,
    _: Descriptor,
    count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: Context,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.atomic(
            Target::new(peer, offset, key, context),
            Atomic::new(datatype, op, list(operands, count, MAX_PIECES)?),
        )
    })
}

unsafe extern "C" fn accumulate_message(endpoint: &Endpoint, call: &fi_msg_atomic, flags: u64) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        unpack(call, flags).and_then(|(target, atomic)| state.atomic(target, atomic))
    })
}

unsafe extern "C" fn fetch(
    endpoint: &Endpoint,
    addr: *mut u8,
    count: usize,
    _: Descriptor,
    result: *mut u8,
    _: Descriptor,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: Context,
) -> isize {
    let [operands, results] = [addr, result].map(|addr| [fi_ioc { addr, count }]);
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.atomic(
            Target::new(peer, offset, key, context),
            Atomic::new(datatype, op, &operands).fetching(&results),
        )
    })
}

unsafe extern "C" fn fetch_list(
    endpoint: &Endpoint,
    operands: *const fi_ioc,
    _: Descriptor,
    count: usize,
    results: *const fi_ioc,
    _: Descriptor,
    result_count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: Context,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.atomic(
            Target::new(peer, offset, key, context),
            Atomic::new(datatype, op, list(operands, count, MAX_PIECES)?).fetching(list(
                results,
                result_count,
                MAX_PIECES,
            )?),
        )
    })
}

unsafe extern "C" fn fetch_message(
    endpoint: &Endpoint,
    call: &fi_msg_atomic,
    results: *const fi_ioc,
    _: Descriptor,
    result_count: usize,
    flags: u64,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        let (target, atomic) = unpack(call, flags)?;
        state.atomic(target, atomic.fetching(list(results, result_count, MAX_PIECES)?))
    })
}

unsafe extern "C" fn compare(
    endpoint: &Endpoint,
    addr: *mut u8,
    count: usize,
    _: Descriptor,
    expected: *mut u8,
    _: Descriptor,
    result: *mut u8,
    _: Descriptor,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: Context,
) -> isize {
    let [operands, expected, results] = [addr, expected, result].map(|addr| [fi_ioc { addr, count }]);
    let atomic = Atomic::new(datatype, op, &operands).comparing(&expected).fetching(&results);
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe { state.atomic(Target::new(peer, offset, key, context), atomic) })
}

unsafe extern "C" fn compare_list(
    endpoint: &Endpoint,
    operands: *const fi_ioc,
    _: Descriptor,
    count: usize,
    expected: *const fi_ioc,
    _: Descriptor,
    expected_count: usize,
    results: *const fi_ioc,
    _: Descriptor,
    result_count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: Context,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        let atomic = Atomic::new(datatype, op, list(operands, count, MAX_PIECES)?).comparing(list(
            expected,
            expected_count,
            MAX_PIECES,
        )?);
        state.atomic(
            Target::new(peer, offset, key, context),
            atomic.fetching(list(results, result_count, MAX_PIECES)?),
        )
    })
}

unsafe extern "C" fn compare_message(
    endpoint: &Endpoint,
    call: &fi_msg_atomic,
    expected: *const fi_ioc,
    _: Descriptor,
    expected_count: usize,
    results: *const fi_ioc,
    _: Descriptor,
    result_count: usize,
    flags: u64,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        let (target, atomic) = unpack(call, flags)?;
        let atomic = atomic.comparing(list(expected, expected_count, MAX_PIECES)?);
        state.atomic(target, atomic.fetching(list(results, result_count, MAX_PIECES)?))
    })
}
