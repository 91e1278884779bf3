//! Keys in each form: as bits and bytes, in shapes, in RDMA windows, and in the table that validates
//! accesses.

use std::{ops::Range, sync::Arc};

use crate::{
    input::{Input, seed, words},
    memory::{Layout, bytes_of, bytes_of_mut},
    region::{Backing, Key, Registry, Rights},
    wire::{
        access::TargetLayout,
        frame::Reason,
        verbs::{RemoteKey, Scope, Window},
    },
};

const REGION_LEN: usize = 200;

pub fn check(bytes: &[u8]) {
    let mut input = Input(bytes);
    match input.u8() % 4 {
        0 => check_bits(input.array()),
        1 => check_shape(input.0),
        2 => assert!(Window::decode(input.0).ok().is_none_or(|it| Window::decode(&it.encode()) == Ok(it))),
        _ => check_table(input),
    }
}

fn check_bits(bytes: [u8; 8]) {
    let mut key = [Key::default()];
    bytes_of_mut(&mut key).copy_from_slice(&bytes);
    assert_eq!(key[0].to_bits(), u64::from_ne_bytes(bytes));
    assert_eq!(bytes_of(&[Key::from_bits(key[0].to_bits())]), bytes);
    assert_eq!(format!("{key:?}"), format!("{:?}", [Key::default()]));
}

/// A target checks only a part's extent against its key, so no run may lie beyond that.
pub(crate) fn check_shape(bytes: &[u8]) {
    let Ok(shape) = TargetLayout::decode(bytes.into()) else { return };
    let again = TargetLayout::decode(TargetLayout::new(shape.parts.clone()).unwrap().encoded).unwrap();
    assert_eq!((&again.parts, again.len), (&shape.parts, shape.len));
    assert!(shape.runs() <= shape.len + shape.parts.len().min(usize::MAX - shape.len));
    for (_, layout) in &shape.parts {
        let (Some(shape), len) = (&layout.shape, layout.len().min(64)) else { continue };
        for from in [0, (layout.len() - len) / 2, layout.len() - len] {
            let mut visited = 0;
            shape.for_each_run(from, len, |offset, run| {
                assert!(layout.offset + offset + run <= layout.extent());
                visited += run;
            });
            assert_eq!(visited, len);
        }
    }
}

/// Opens and revokes keys, and looks up both them and corrupted ones. A plain list is the model of what must
/// be granted.
fn check_table(mut input: Input<'_>) {
    let (registry, mut memory) = (Arc::new(Registry::new()), [0u8; REGION_LEN]);
    let base = memory.as_mut_ptr();
    // SAFETY: nothing else uses the memory, which stays until the keys are revoked at the end.
    let backing = Arc::new(unsafe { Backing::register(registry.clone(), base, REGION_LEN, None, None) });
    let (mut made, mut open_keys) = (vec![Key::default()], Vec::<(Key, Range<usize>, Rights)>::new());
    while !input.is_empty() {
        let (step, key) = (input.u8(), made[usize::from(input.u8()) % made.len()]);
        let rights = Rights::from_bits(step >> 2);
        match step & 3 {
            0 => {
                let [start, len] = input.array().map(usize::from);
                let opened = registry.open(&backing, start..start + len, rights);
                assert_eq!(opened.is_ok(), start + len <= REGION_LEN);
                made.extend(opened.iter());
                open_keys.extend(opened.map(|key| (key, start..start + len, rights)));
            }
            1 => {
                registry.revoke([key]);
                open_keys.retain(|other| other.0 != key);
            }
            _ => {
                let key = Key::from_bits(key.to_bits() ^ input.u64());
                let (offset, len) = (input.u64() as usize, input.u64() as usize);
                let expected = match open_keys.iter().find(|other| other.0 == key) {
                    None => Err(Reason::StaleKey),
                    Some((_, _, granted)) if !granted.contains(rights) => Err(Reason::NoRight),
                    Some((_, range, _)) if offset.saturating_add(len) > range.len() => {
                        Err(Reason::OutOfRange)
                    }
                    Some((_, range, _)) => Ok(base.wrapping_add(range.start + offset)),
                };
                assert_eq!(registry.read().locate(key, offset, len, rights), expected);
            }
        }
    }
    registry.revoke(made);
}

pub(crate) fn shapes() -> [Vec<u8>; 2] {
    let pages = vec![(1, Layout::blocks([(64, 8), (0, 16)]).unwrap()), (2, Layout::contiguous(8, 8))];
    let strided = vec![(1, Layout::strided(16, 8, &[(4, 64), (3, 1024)]).unwrap())];
    [pages, strided].map(|parts| TargetLayout::new(parts).unwrap().encoded)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let scopes = [Scope::Port(0), Scope::Pair { number: 5, attempt: 2 }];
    let remote_keys = scopes.map(|scope| RemoteKey { scope, address: 1 << 40, key: 77 }).into();
    let window = Window { len: 4096, rights: 7, address_low_byte: 8, atomic_port: Some(0), remote_keys };
    let (open, revoke, ask) =
        ([3 << 2, 0, 8, 64], [1, 1], [&[1 << 2 | 2, 1], &words(&[0, 8, 56])[..]].concat());
    let mut seeds = vec![
        seed(0, include_bytes!("../../../crates/lanewire/tests/formats/samples/key-1.bin")),
        seed(2, window.encode()),
        seed(3, [&open[..], &ask, &revoke, &ask].concat()),
    ];
    seeds.extend(shapes().map(|shape| seed(1, shape)));
    seeds
}
