//! Sizes, payloads that can be checked byte for byte, and seeded choices.

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// A few sizes that together take every protocol path, from an empty message to a rendezvous.
pub const SPREAD: [usize; 7] = [0, 8, 1000, 20 * KIB, 60 * KIB, 200 * KIB, MIB + 3];

/// The sizes at and beside every threshold of every transport.
pub const SIZES: [usize; 3 * THRESHOLDS.len()] = {
    let (mut sizes, mut at) = ([0; 3 * THRESHOLDS.len()], 0);
    while at < sizes.len() {
        sizes[at] = THRESHOLDS[at / 3] + at % 3 - 1;
        at += 1;
    }
    sizes
};

const THRESHOLDS: [usize; 15] = [
    1,
    8,
    22,
    40,
    48,
    56,
    2 * KIB,
    8 * KIB,
    16 * KIB,
    32 * KIB,
    64 * KIB,
    128 * KIB,
    256 * KIB,
    512 * KIB,
    4 * MIB,
];

/// Bytes that differ with the seed and with their offset. A shorter pattern is a prefix of a longer one.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    const BLOCK: usize = 509;
    let mut random = Random(seed);
    let block: Vec<u8> = (0..len.min(BLOCK)).map(|_| random.next() as u8).collect();
    let mut bytes = block.repeat(len.div_ceil(BLOCK));
    for at in (BLOCK..bytes.len()).step_by(BLOCK) {
        bytes[at..at + 8].copy_from_slice(&random.next().to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub fn assert_pattern(bytes: &[u8], seed: u64, len: usize) {
    assert_eq!(bytes.len(), len, "the length of message {seed}");
    let expected = pattern(seed, len);
    if bytes != expected {
        let at = bytes.iter().zip(&expected).position(|(got, wanted)| got != wanted);
        panic!("message {seed} of {len} bytes first differs at {at:?}");
    }
}

/// A seeded random number generator (SplitMix64).
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    /// A length below `2^bits`, with each order of magnitude as likely as the next.
    pub fn length(&mut self, bits: usize) -> usize {
        let bound = 2 << self.below(bits);
        self.below(bound)
    }
}
