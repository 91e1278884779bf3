//! Compares two calls of a collective, and describes them for an error.

use super::element_type::{ElementType, name_of};
use crate::{
    memory::Operation,
    wire::collective::{Call, CollectiveKind::*, Signature},
};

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
    Some(match own.kind() {
        _ if own.kind() != other.kind() => "kind",
        _ if own.operation() != other.operation() => "operation",
        _ if own.root() != other.root() => "root",
        _ if own.element() != other.element() && own.element() != 0 && other.element() != 0 => "element type",
        _ if ours.len != theirs.len => "length",
        _ if ours.detail == theirs.detail => return None,
        Some(Allgather) => "counts",
        Some(Exchange) => "halo",
        _ if ours.detail >> 32 != theirs.detail >> 32 => "root",
        _ => "size of an element",
    })
}

/// Describes a call for an error. Its length and its detail are shown only if they are `what` differs, as a
/// call that was rebuilt from a signature lacks them.
pub fn describe(call: &Call, what: &str, own_type: Option<&ElementType>) -> String {
    let Some(kind) = call.signature.kind() else { return "an unknown collective".into() };
    let (signature, mut arguments) = (call.signature, Vec::new());
    if matches!(kind, Reduce | Allreduce) {
        let operation = Operation::ALL.get(usize::from(signature.operation()));
        arguments.push(operation.map_or("a function".into(), |it| {
            format!("{it:?}").to_lowercase().replace("logical", "logical_")
        }));
    }
    if matches!(kind, Broadcast | Reduce) {
        let is_cut = signature.root() == Signature::LAST_ROOT;
        let root = signature.root().max(if is_cut { (call.detail >> 32) as usize } else { 0 });
        arguments.push(format!("root {root}"));
    }
    if !matches!(kind, Barrier | Split | Torus | Exchange) {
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
    if arguments.is_empty() { kind.name() } else { format!("{}({})", kind.name(), arguments.join(", ")) }
}
