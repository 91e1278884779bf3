//! What a rail derives from its handshake's keys: the tokens of its packets, and a cipher for each lane.
//!
//! The cipher is AEGIS (RFC 10032), which costs about as much as a copy. AES-GCM would halve TCP's bandwidth.

use aegis::{
    aegis128l::Aegis128L,
    aegis128x4::{Aegis128X4, Encryptor},
};
use blake2::{
    Blake2s256, Blake2sMac256, Digest,
    digest::{KeyInit, Mac},
};

pub const TAG_LEN: usize = 16;
/// Messages from this length on use AEGIS-128X4, which fills the widest vectors. Shorter ones use AEGIS-128L,
/// which has a quarter of the state to set up.
const WIDE_FROM: usize = 512;
/// A phase's keys encrypt 65,536 messages. Those of the next phase are then derived.
const PHASE_BITS: u32 = 16;

pub type Tag = [u8; TAG_LEN];

/// The secrets of one rail's two directions.
#[derive(Clone)]
pub struct Secrets {
    pub outbound: Secret,
    pub inbound: Secret,
}

#[derive(Clone)]
pub struct Secret([u8; 32]);

impl Secret {
    pub fn new(key: &[u8]) -> Self {
        Self(Blake2s256::new_with_prefix("lanewire rail").chain_update(key).finalize().into())
    }

    /// The token that identifies this direction's UDP flow in its packets. An off-path attacker cannot guess
    /// it.
    pub fn token(&self) -> u64 {
        u128::from_le_bytes(self.derive(b"token", 0)[0]) as u64
    }

    /// Derives the cipher for a purpose. Only one cipher per purpose may encrypt, or nonces would repeat, as
    /// they are its message numbers.
    pub fn cipher(&self, purpose: &'static [u8]) -> Box<Cipher> {
        Box::new(Cipher { keys: self.derive(purpose, 0), secret: self.clone(), purpose, phase: 0 })
    }

    #[cold]
    fn derive(&self, purpose: &[u8], phase: u64) -> [[u8; 16]; 2] {
        let mac = Blake2sMac256::new(&self.0.into()).chain_update(purpose).chain_update(phase.to_le_bytes());
        let bytes = mac.finalize().into_bytes();
        [0, 16].map(|from| std::array::from_fn(|at| bytes[from + at]))
    }
}

/// The cipher of one direction of one lane, with periodic key updates.
pub struct Cipher {
    secret: Secret,
    purpose: &'static [u8],
    phase: u64,
    /// The key for short messages, and that for long ones.
    keys: [[u8; 16]; 2],
}

/// The variant of AEGIS for one message, with its key and nonce.
enum Variant {
    Narrow(Aegis128L<TAG_LEN>),
    Wide(Aegis128X4<TAG_LEN>),
}

impl Cipher {
    #[inline]
    fn variant(&mut self, number: u64, len: usize) -> Variant {
        if number >> PHASE_BITS != self.phase {
            self.phase = number >> PHASE_BITS;
            self.keys = self.secret.derive(self.purpose, self.phase);
        }
        let nonce = &u128::from(number).to_le_bytes();
        if len < WIDE_FROM {
            Variant::Narrow(Aegis128L::new(&self.keys[0], nonce))
        } else {
            Variant::Wide(Aegis128X4::new(&self.keys[1], nonce))
        }
    }

    /// Encrypts `body` in place, and authenticates `head` with it.
    #[inline]
    pub fn seal_in_place(&mut self, number: u64, head: &[u8], body: &mut [u8]) -> Tag {
        match self.variant(number, body.len()) {
            Variant::Narrow(aegis) => aegis.encrypt_in_place(body, head),
            Variant::Wide(aegis) => aegis.encrypt_in_place(body, head),
        }
    }

    /// Encrypts `bytes[from..]` in place and appends the tag. The `clear` bytes before `from` are
    /// authenticated as associated data.
    pub fn seal(&mut self, number: u64, bytes: &mut Vec<u8>, from: usize, clear: usize) {
        let (head, body) = bytes[from - clear..].split_at_mut(clear);
        let tag = self.seal_in_place(number, head, body);
        bytes.extend_from_slice(&tag);
    }

    /// Starts to encrypt a message of `len` bytes in parts, each from where it lies. `None` if the message is
    /// so short that it costs less to copy it together and [seal it in place](Self::seal_in_place).
    #[inline]
    pub fn seal_in_parts(&mut self, number: u64, len: usize) -> Option<Encryptor<TAG_LEN>> {
        const WORTH_PARTS: usize = 16 << 10;
        match self.variant(number, len) {
            Variant::Wide(aegis) if len >= WORTH_PARTS => Some(aegis.encryptor(&[])),
            _ => None,
        }
    }

    /// Decrypts in place. `None` if the bytes, the head or the number fail authentication. The bytes are then
    /// erased, as AEGIS must never show what a forgery decrypts to.
    #[inline]
    pub fn open<'a>(&mut self, number: u64, head: &[u8], sealed: &'a mut [u8]) -> Option<&'a [u8]> {
        let (body, tag) = sealed.split_last_chunk_mut()?;
        let opened = match self.variant(number, body.len()) {
            Variant::Narrow(aegis) => aegis.decrypt_in_place(body, tag, head),
            Variant::Wide(aegis) => aegis.decrypt_in_place(body, tag, head),
        };
        opened.ok().map(|()| &*body)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn cipher() -> Box<Cipher> {
        Secret::new(b"a key").cipher(b"test")
    }

    /// The expected values are from Python's `hashlib`, by the rules in `docs/wire-format.md`.
    #[test]
    fn keys_are_derived_as_documented() {
        let (secret, mut cipher) = (Secret::new(b"a key"), cipher());
        assert_eq!(secret.token(), 0xc3537d6de7b44b7f);
        cipher.variant(3 << PHASE_BITS, 0);
        let expected = [0x989f68fa8d2f3aa4d753da8e3ade407a, 0x486caa6cc3afd84729868391cbec66bb];
        assert_eq!(cipher.keys.map(u128::from_be_bytes), expected);
    }

    #[test]
    fn a_message_opens_only_unchanged_and_a_forgery_leaves_nothing() {
        for (len, number) in [(1, 1), (WIDE_FROM - 1, 1 << PHASE_BITS), (WIDE_FROM, 2), (3000, u64::MAX)] {
            let mut sealed = [&b"head"[..], &vec![7; len]].concat();
            cipher().seal(number, &mut sealed, 4, 4);
            let sealed = &sealed[4..];
            assert_eq!(cipher().open(number, b"head", &mut sealed.to_vec()).unwrap(), vec![7; len]);
            assert_eq!(cipher().open(number, b"heat", &mut sealed.to_vec()), None);
            for other in [number ^ 1, number ^ 1 << PHASE_BITS] {
                assert_eq!(cipher().open(other, b"head", &mut sealed.to_vec()), None);
            }
            for at in [0, len - 1, len, len + TAG_LEN - 1] {
                let mut changed = sealed.to_vec();
                changed[at] ^= 1;
                assert_eq!(cipher().open(number, b"head", &mut changed), None);
                assert_eq!(changed[..len], vec![0; len]);
            }
        }
    }
}
