//! The kinds of collective, and the error text for two calls that differ.

use super::element_type::{ElementType, name_of};
use crate::{
    memory::Operation,
    wire::collective::{Call, Signature},
};

/// In the order of their codes on the wire.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CollectiveKind {
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    Allgather,
    AllToAll,
    Split,
    Torus,
    Halo,
    Exchange,
}

const KINDS: [(CollectiveKind, &str); 10] = [
    (CollectiveKind::Barrier, "barrier"),
    (CollectiveKind::Broadcast, "broadcast"),
    (CollectiveKind::Reduce, "reduce"),
    (CollectiveKind::Allreduce, "allreduce"),
    (CollectiveKind::Allgather, "allgather"),
    (CollectiveKind::AllToAll, "all_to_all"),
    (CollectiveKind::Split, "split"),
    (CollectiveKind::Torus, "torus"),
    (CollectiveKind::Halo, "halo"),
    (CollectiveKind::Exchange, "halo exchange"),
];

/// The operation code of a user-defined reduction. It follows the codes of [`Operation`].
pub const FUNCTION: u8 = Operation::ALL.len() as u8;
const OPERATIONS: [&str; FUNCTION as usize + 1] = [
    "sum",
    "product",
    "min",
    "max",
    "and",
    "or",
    "xor",
    "logical_and",
    "logical_or",
    "logical_xor",
    "replace",
    "keep",
    "a function",
];

impl CollectiveKind {
    /// A call that has no operation and no root.
    #[inline(always)]
    pub fn call(self, element: &ElementType, len: usize, detail: u64) -> Call {
        Call { signature: Signature::new(self as u8, 0, 0, element.code()), len: len as u64, detail }
    }

    pub fn of(signature: Signature) -> Option<Self> {
        KINDS.get(usize::from(signature.kind())).map(|&(kind, _)| kind)
    }

    pub fn name(self) -> &'static str {
        KINDS[self as usize].1
    }
}

/// One step of a digest. It is a bijection of either argument, so calls that differ in one word get different
/// digests.
#[inline(always)]
pub fn mix(digest: u64, word: u64) -> u64 {
    let product = (digest ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

/// The name of the first argument on which two calls disagree, if any.
pub fn difference(ours: &Call, theirs: &Call) -> Option<&'static str> {
    let (own, other) = (ours.signature, theirs.signature);
    Some(match CollectiveKind::of(own) {
        _ if own.kind() != other.kind() => "kind",
        _ if own.operation() != other.operation() => "operation",
        _ if own.root() != other.root() => "root",
        _ if own.element() != other.element() && own.element() != 0 && other.element() != 0 => "element type",
        _ if ours.len != theirs.len => "length",
        _ if ours.detail == theirs.detail => return None,
        Some(CollectiveKind::Allgather) => "counts",
        Some(CollectiveKind::Exchange) => "halo",
        _ if ours.detail >> 32 != theirs.detail >> 32 => "root",
        _ => "size of an element",
    })
}

/// Describes a call for an error. Its length and its detail are shown only if they are `what` differs, as a
/// call that was rebuilt from a signature lacks them.
pub fn describe(call: &Call, what: &str, own_type: Option<&ElementType>) -> String {
    let Some(kind) = CollectiveKind::of(call.signature) else { return "an unknown collective".into() };
    let (signature, mut arguments) = (call.signature, Vec::new());
    if matches!(kind, CollectiveKind::Reduce | CollectiveKind::Allreduce) {
        arguments.extend(OPERATIONS.get(usize::from(signature.operation())).map(|&name| name.to_owned()));
    }
    if matches!(kind, CollectiveKind::Broadcast | CollectiveKind::Reduce) {
        let is_cut = signature.root() == Signature::LAST_ROOT;
        let root = signature.root().max(if is_cut { (call.detail >> 32) as usize } else { 0 });
        arguments.push(format!("root {root}"));
    }
    if !matches!(
        kind,
        CollectiveKind::Barrier | CollectiveKind::Split | CollectiveKind::Torus | CollectiveKind::Exchange
    ) {
        let before =
            if signature.is_type_passed_on() { "plain bytes that another rank gives as " } else { "" };
        arguments.push(format!("{before}{:.80}", name_of(signature.element(), u32::MAX, own_type)));
    }
    arguments.extend(match what {
        "length" => Some(format!("{} bytes", call.len)),
        "counts" => Some(format!("counts with the digest {:x}", call.detail)),
        "halo" => Some(format!("the halo that collective {} made", call.detail.wrapping_add(1))),
        "size of an element" => Some(format!("elements of {} bytes", call.detail as u32)),
        _ => None,
    });
    if arguments.is_empty() {
        kind.name().into()
    } else {
        format!("{}({})", kind.name(), arguments.join(", "))
    }
}
