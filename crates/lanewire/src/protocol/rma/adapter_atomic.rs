//! How the target executes an atomic that has come as a frame, on a key whose atomics are the adapter's.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::{
    link::{Reactor, rdma::Atomic},
    memory::{Source, View},
    os,
    region::{Key, KeyTable, Rights, adapter_atomic},
    wire::{access::Access, frame::Reason},
};

/// The old value. `None` for any other access, which then needs the usual rights.
#[inline]
pub fn execute(
    reactor: &mut Reactor,
    table: &KeyTable,
    access: &Access,
    operands: View<'_>,
) -> Option<Result<u64, Reason>> {
    let is_plain =
        Key::from_bits(access.key).is_for_adapter() && !access.is_shaped && access.counter.is_none();
    let atomic = is_plain.then(|| adapter_atomic(access.action, access.len, Source::View(operands)))??;
    Some(run(reactor, table, access, atomic))
}

#[cold]
fn run(reactor: &mut Reactor, table: &KeyTable, access: &Access, atomic: Atomic) -> Result<u64, Reason> {
    let key = Key::from_bits(access.key);
    let at = table.locate(key, access.offset, access.len, Rights::ADAPTER_ATOMIC)?.cast::<u64>();
    let (pin, _) = table.pin(key).ok_or(Reason::AtomicOnDevice)?;
    at.is_aligned().then_some(()).ok_or(Reason::Misaligned)?;
    let executed = reactor.execute_atomic(pin, access.offset, atomic).map_err(|cause| {
        os::log!(warn, "{cause}");
        Reason::AdapterFailed
    })?;
    // SAFETY: the word is aligned, and lies in host memory of a region for as long as the table stays locked.
    let word = unsafe { AtomicU64::from_ptr(at) };
    Ok(executed.unwrap_or_else(|| match atomic {
        Atomic::Add(amount) => word.fetch_add(amount, SeqCst),
        Atomic::CompareSwap { expected, new } => {
            word.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|old| old)
        }
    }))
}
