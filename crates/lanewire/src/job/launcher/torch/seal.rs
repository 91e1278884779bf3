//! Encrypts addresses, so that a reader of the store cannot learn them.
//!
//! Rank 0 and each other rank agree on keys by X25519, with key pairs that are used for one exchange only. If
//! the job has a secret, it is mixed into the keys too, so a writer to the store who lacks it cannot pose as
//! a rank.

use snow::{
    params::DHChoice,
    resolvers::{CryptoResolver, DefaultResolver},
    types::Dh,
};

use crate::{
    error::{Error, Result},
    os,
    transport::cipher::Secret,
};

pub type PublicKey = [u8; 32];
pub const KEY_LEN: usize = 16;
const PURPOSE: &[u8] = b"store";

pub struct KeyPair(Box<dyn Dh>);

/// The keys between rank 0 and one other rank.
pub struct Seals {
    pub to_rank_0: Seal,
    pub from_rank_0: Seal,
}

/// A key for one value. Sealing consumes the key, so its nonce can be fixed.
pub struct Seal(Secret);

impl KeyPair {
    pub fn fresh() -> Result<Self> {
        random_key().map(Self::from_private)
    }

    pub fn from_private(private: [u8; 32]) -> Self {
        let mut pair =
            DefaultResolver.resolve_dh(&DHChoice::Curve25519).expect("the handshake uses X25519 too");
        pair.set(&private);
        Self(pair)
    }

    pub fn public(&self) -> PublicKey {
        self.0.pubkey().try_into().expect("an X25519 key has 32 bytes")
    }

    /// Derives the keys between rank 0 and `rank`. The rank is mixed into them, so that one rank's value
    /// cannot be replayed as another's.
    pub fn agree(&self, theirs: &PublicKey, rank: usize, secret: Option<&str>) -> Seals {
        let mut shared = [0; 32];
        self.0.dh(theirs, &mut shared).expect("X25519 takes any 32 bytes");
        let (rank, secret) = ((rank as u64).to_le_bytes(), secret.unwrap_or_default().as_bytes());
        let seal = |direction| Seal::new(&[&shared[..], &rank, &[direction], secret].concat());
        Seals { to_rank_0: seal(0), from_rank_0: seal(1) }
    }
}

impl Seal {
    pub fn new(key: &[u8]) -> Self {
        Self(Secret::new(key))
    }

    pub fn close(self, mut bytes: Vec<u8>) -> Vec<u8> {
        self.0.cipher(PURPOSE).seal(0, &mut bytes, 0, 0);
        bytes
    }

    pub fn open<'a>(&self, sealed: &'a mut [u8]) -> Option<&'a [u8]> {
        self.0.cipher(PURPOSE).open(0, &[], sealed)
    }
}

pub fn random_key<const N: usize>() -> Result<[u8; N]> {
    os::random().map_err(|cause| Error::system("make a key", &cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_value_opens_only_whole_and_for_its_pair_rank_direction_and_secret() {
        let ([first, second, reader], clear) = ([(); 3].map(|()| KeyPair::fresh().unwrap()), b"an address");
        for (secret, other) in
            [(None, Some("sesame")), (Some("sesame"), None), (Some("sesame"), Some("barley"))]
        {
            let sealed = second.agree(&first.public(), 1, secret).to_rank_0.close(clear.into());
            assert!(!sealed.windows(clear.len()).any(|part| part == clear));
            let right = first.agree(&second.public(), 1, secret);
            assert_eq!(right.to_rank_0.open(&mut sealed.clone()).unwrap(), clear);
            for wrong in [
                right.from_rank_0,
                first.agree(&second.public(), 2, secret).to_rank_0,
                first.agree(&second.public(), 1, other).to_rank_0,
                reader.agree(&second.public(), 1, secret).to_rank_0,
                reader.agree(&first.public(), 1, secret).to_rank_0,
            ] {
                assert_eq!(wrong.open(&mut sealed.clone()), None);
            }
            for at in 0..sealed.len() {
                let mut changed = sealed.clone();
                changed[at] ^= 1;
                assert_eq!(right.to_rank_0.open(&mut changed), None);
                assert_eq!(right.to_rank_0.open(&mut sealed.clone()[at + 1..]), None);
            }
        }
    }
}
