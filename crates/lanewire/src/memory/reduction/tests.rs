use std::ptr;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;
use crate::memory::bytes_of;

fn reduced<T: Reducible>(
    operation: Operation,
    left: &[T],
    right: &[T],
    weights: [u32; 2],
    members: u32,
) -> Vec<T> {
    let (mut into, mut echo) = (left.to_vec(), right.to_vec());
    let (at, count) = (into.as_mut_ptr().cast::<u8>(), left.len());
    let operands = Operands {
        left: at,
        right: right.as_ptr().cast(),
        into: at,
        echo: ptr::null_mut(),
        count,
        weights,
        members,
    };
    // SAFETY: all arrays have that many elements.
    unsafe { T::reduce(operation, &Operands { echo: echo.as_mut_ptr().cast(), ..operands }) };
    assert_eq!(bytes_of(&into), bytes_of(&echo));
    into
}

/// Single elements take the scalar loop, and whole arrays the vector loop.
fn check_loops<T: Reducible>(pairs: impl Iterator<Item = (T, T)>) {
    let (left, right): (Vec<_>, Vec<_>) = pairs.unzip();
    for operation in Operation::ALL.into_iter().filter(|&operation| T::has_operation(operation)) {
        let on = |left, right| reduced(operation, left, right, [2, 1], 3);
        let singly: Vec<_> =
            left.chunks(1).zip(right.chunks(1)).flat_map(|(left, right)| on(left, right)).collect();
        assert_eq!(bytes_of(&on(&left, &right)), bytes_of(&singly), "{operation:?} of {}", T::type_name());
    }
}

/// The value of a float of 16 bits with so many in its fraction, by the standard's formula. Infinity counts as the next power of two.
fn value_of(bits: u16, fraction_bits: i32) -> f64 {
    let (exponent, fraction) = (i32::from(bits >> fraction_bits), f64::from(bits) % 2f64.powi(fraction_bits));
    let (bias, leading) = ((1 << (14 - fraction_bits)) - 1, if exponent == 0 { 0.0 } else { 1.0 });
    (leading + fraction / 2f64.powi(fraction_bits)) * 2f64.powi(exponent.max(1) - bias)
}

#[test]
fn every_half_float_converts_exactly_and_ties_round_to_even() {
    type Conversions = (i32, u16, fn(u16) -> f32, fn(f32) -> u16);
    let formats: [Conversions; 2] = [
        (10, 0x7c00, |bits| Float16(bits).to_f32(), |value| Float16::from_f32(value).0),
        (7, 0x7f80, |bits| BFloat16(bits).to_f32(), |value| BFloat16::from_f32(value).0),
    ];
    for (fraction_bits, infinity, widen, narrow) in formats {
        for bits in 0..infinity {
            let value = value_of(bits, fraction_bits);
            assert_eq!([widen(bits), -widen(bits | 0x8000)], [value as f32; 2]);
            let tie = value.midpoint(value_of(bits + 1, fraction_bits)) as f32;
            let rounded = [value as f32, tie.next_down(), tie, tie.next_up(), -tie.next_up()].map(narrow);
            assert_eq!(rounded, [bits, bits, bits + bits % 2, bits + 1, (bits + 1) | 0x8000]);
        }
        assert_eq!(
            (widen(infinity), narrow(f32::INFINITY), narrow(f32::MAX)),
            (f32::INFINITY, infinity, infinity)
        );
        assert!(
            (infinity + 1..0x8000).all(|bits| widen(bits).is_nan() && widen(narrow(widen(bits))).is_nan())
        );
    }
}

#[test]
fn an_average_is_the_sum_divided_and_does_not_overflow() {
    let average = |values: &[f32]| {
        let (members, values) = (values.len() as u32, values.iter().map(|&value| Float16::from_f32(value)));
        let step = |(sum, weight), (value, _)| {
            (reduced(Operation::Average, &[sum], &[value], [weight, 1], members)[0], weight + 1)
        };
        values.map(|value| (value, 1)).reduce(step).unwrap().0.to_f32()
    };
    assert_eq!(average(&[1.0, 1.0, 2.0, 4.0, 7.0, 5.0, 1.0]), 3.0);
    assert_eq!(average(&[60000.0; 2]), 60000.0);
    assert_eq!(average(&[32768.0; 11]), 32768.0);
}

#[test]
fn complex_numbers_and_truth_values_follow_numpy() {
    let [a, b] = [[Complex { re: 1.0f32, im: 2.0 }], [Complex { re: 3.0, im: -4.0 }]];
    assert_eq!(reduced(Operation::Product, &a, &b, [1, 1], 2), [Complex { re: 11.0, im: 2.0 }]);
    assert_eq!(reduced(Operation::Average, &a, &b, [1, 1], 2), [Complex { re: 2.0, im: -1.0 }]);
    let [a, b] = [[0, 0, 2, 1].map(Bool), [0, 1, 0, 2].map(Bool)];
    assert_eq!(reduced(Operation::Sum, &a, &b, [1, 1], 2), [0, 1, 1, 1].map(Bool));
    assert_eq!(reduced(Operation::And, &a, &b, [1, 1], 2), [0, 0, 0, 1].map(Bool));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 50, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// A third of the words have all bits of their exponents set, which makes NaNs.
    #[test]
    fn vector_and_scalar_loops_give_the_same_bits(words in vec((any::<[u64; 2]>(), 0..3u8), 0..100)) {
        let mask = |choice| if choice == 0 { 0x7ff0_0000_7f80_7f80 } else { 0 };
        let pairs = || words.iter().map(|&([a, b], choice)| (a | mask(choice), b | mask(choice)));
        macro_rules! check {
            ($($make:expr),*) => {$(check_loops(pairs().map(|(a, b)| ($make(a), $make(b))));)*};
        }
        let float = |word: u64| f32::from_bits(word as u32);
        check!(float, f64::from_bits, |word| Float16(word as u16), |word| BFloat16(word as u16), |word| Bool(word as u8 % 3));
        check!(|word| Complex { re: float(word), im: float(word >> 32) }, |word| word as i8, |word| word as u32, |word| word as i64);
    }
}
