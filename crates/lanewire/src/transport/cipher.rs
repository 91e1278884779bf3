//! What a rail derives from its handshake's keys: the tokens of its packets, and AES-128-GCM for each lane.

use ring::{
    aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    hkdf::{HKDF_SHA256, Prk, Salt},
};

pub const TAG_LEN: usize = 16;
/// A key encrypts 65,536 messages, which is far below AES-GCM's limits. The key of the next phase is then
/// derived.
const PHASE_BITS: u32 = 16;
const SHORT_OUTPUT: &str = "HKDF gives far more than a key";

/// The secrets of one rail's two directions.
#[derive(Clone)]
pub struct Secrets {
    pub outbound: Secret,
    pub inbound: Secret,
}

#[derive(Clone)]
pub struct Secret(Prk);

impl Secret {
    pub fn new(key: &[u8]) -> Self {
        Self(Salt::new(HKDF_SHA256, b"lanewire rail").extract(key))
    }

    /// The token that identifies this direction's UDP flow in its packets. An off-path attacker cannot guess
    /// it.
    pub fn token(&self) -> u64 {
        let mut output = [0; 16];
        self.0.expand(&[b"token"], &AES_128_GCM).and_then(|keys| keys.fill(&mut output)).expect(SHORT_OUTPUT);
        u128::from_le_bytes(output) as u64
    }

    /// Derives the cipher for a purpose. Only one cipher per purpose may encrypt, or nonces would repeat, as
    /// they are its message numbers.
    pub fn cipher(&self, purpose: &'static [u8]) -> Box<Cipher> {
        Box::new(Cipher { key: self.key(purpose, 0), secret: self.clone(), purpose, phase: 0 })
    }

    fn key(&self, purpose: &[u8], phase: u64) -> LessSafeKey {
        let info = [purpose, &phase.to_le_bytes()];
        LessSafeKey::new(UnboundKey::from(self.0.expand(&info, &AES_128_GCM).expect(SHORT_OUTPUT)))
    }
}

/// AES-128-GCM for one direction of one lane, with periodic key updates.
pub struct Cipher {
    secret: Secret,
    purpose: &'static [u8],
    phase: u64,
    key: LessSafeKey,
}

fn nonce(number: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[..8].copy_from_slice(&number.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}

impl Cipher {
    fn key_for(&mut self, number: u64) -> &LessSafeKey {
        if number >> PHASE_BITS != self.phase {
            self.phase = number >> PHASE_BITS;
            self.key = self.secret.key(self.purpose, self.phase);
        }
        &self.key
    }

    /// Encrypts `bytes[from..]` in place and appends the tag. The `clear` bytes before `from` are
    /// authenticated as associated data.
    pub fn seal(&mut self, number: u64, bytes: &mut Vec<u8>, from: usize, clear: usize) {
        let (head, body) = bytes[from - clear..].split_at_mut(clear);
        let tag = self.key_for(number).seal_in_place_separate_tag(nonce(number), Aad::from(head), body);
        bytes.extend_from_slice(tag.expect("AES-GCM takes far more than a record").as_ref());
    }

    /// Decrypts in place. `None` if the bytes, the head or the number fail authentication.
    pub fn open<'a>(&mut self, number: u64, head: &[u8], sealed: &'a mut [u8]) -> Option<&'a [u8]> {
        self.key_for(number).open_in_place(nonce(number), Aad::from(head), sealed).ok().map(|clear| &*clear)
    }
}
