//! Shapes and accesses: encoded values round-trip, and no input makes a decoder panic or accept an invalid
//! value.

use proptest::{collection::vec, prelude::*, sample::select};

use super::{Access, Action, STRIDED, TargetLayout};
use crate::{
    memory::{Layout, NumberType, Operation},
    os::seeded,
};

fn target_layouts() -> impl Strategy<Value = Vec<(u64, Layout)>> {
    let pairs = || vec((0..100usize, 0..9usize), 0..6);
    let blocks = pairs().prop_map(|list| Layout::blocks(list).unwrap());
    let strided = (0..99usize, 0..9usize, pairs())
        .prop_map(|(offset, block, dimensions)| Layout::strided(offset, block, &dimensions).unwrap());
    prop_oneof![vec((any::<u64>(), blocks), 0..5), vec((any::<u64>(), strided), 1)]
}

fn actions() -> impl Strategy<Value = Action> {
    let number = || select(&NumberType::ALL[..]);
    let combine = (select(&Operation::ALL[..]), number())
        .prop_filter("it must apply", |(operation, number)| operation.applies_to(*number))
        .prop_map(|(operation, number)| Action::Combine(operation, number));
    prop_oneof![Just(Action::Copy), Just(Action::Flush), number().prop_map(Action::CompareSwap), combine]
}

fn words() -> impl Strategy<Value = u64> {
    prop_oneof![4 => 0..4u64, 1 => (0..4u64).prop_map(|count| count | STRIDED), 1 => Just(u64::MAX), 1 => any::<u64>()]
}

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

proptest! {
    #![proptest_config(seeded(4000))]

    #[test]
    fn a_shape_comes_back(parts in target_layouts()) {
        let sent = TargetLayout::new(parts).unwrap();
        let got = TargetLayout::decode(sent.encoded.clone()).unwrap();
        prop_assert_eq!((got.parts, got.len), (sent.parts, sent.len));
    }

    #[test]
    fn a_shape_that_is_accepted_stays_within_its_extents(words in vec(words(), 0..12), cut in 0..12usize) {
        let mut bytes = bytes_of(&words);
        bytes.truncate(bytes.len().saturating_sub(cut.saturating_sub(9)));
        for (_, layout) in TargetLayout::decode(bytes).map_or(Vec::new(), |target| target.parts) {
            let Some(shape) = &layout.shape else { continue };
            let len = layout.len().min(64);
            for from in [0, (layout.len() - len) / 2, layout.len() - len] {
                let mut visited = 0;
                shape.for_each_run(from, len, |offset, run| {
                    assert!(layout.offset + offset + run <= layout.extent());
                    visited += run;
                });
                prop_assert_eq!(visited, len);
            }
        }
    }

    #[test]
    fn an_access_comes_back(action in actions(), is_shaped: bool, fields: [u64; 5], len in 0..9000usize) {
        let (aux, bytes) = (action.aux(is_shaped), bytes_of(&fields));
        let put = Access::of_put(aux, bytes[..].into(), len).ok().map(|put| (put.action, put.len, put.counter));
        let is_put = matches!(action, Action::Copy | Action::Combine(..));
        prop_assert_eq!(put, is_put.then_some((action, len, Some((fields[3], fields[4] as usize)))));

        let (bytes, operands) = (bytes_of(&[fields[0], fields[1], fields[2], len as u64]), action.operand_len(len));
        let get = Access::of_get(aux, bytes[..].into(), operands).unwrap();
        prop_assert_eq!([get.id, get.key, get.offset as u64], [fields[0], fields[1], fields[2]]);
        prop_assert_eq!((get.action, get.is_shaped, get.len), (action, is_shaped, len));
        prop_assert!(Access::of_get(aux, bytes[..].into(), operands + 1).is_err());
    }
}

#[test]
fn only_operations_that_apply_are_decoded() {
    let decoded = (0..1 << 16).filter_map(Action::decode);
    // All but the three bitwise operations on the two floats.
    assert_eq!(decoded.filter(|action| matches!(action, Action::Combine(..))).count(), 12 * 10 - 3 * 2);
}

#[test]
fn a_shape_with_too_many_parts_is_refused() {
    assert!(TargetLayout::decode(vec![0; 16 * TargetLayout::MAX_BLOCKS]).is_ok());
    assert!(TargetLayout::decode(vec![0; 16 * (TargetLayout::MAX_BLOCKS + 1)]).is_err());
}
