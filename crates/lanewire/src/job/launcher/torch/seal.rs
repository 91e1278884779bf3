//! Hides and authenticates addresses in a store that anyone may read and write, if the job has a secret.

use ring::{
    aead::{AES_128_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hkdf::{HKDF_SHA256, Salt},
};

use crate::{
    error::{Error, ErrorKind, Result},
    os,
};

/// The last byte of a value.
const CLEAR: u8 = 0;
const SEALED: u8 = 1;

pub struct Seal(Option<Box<LessSafeKey>>);

impl Seal {
    pub fn new(secret: Option<&str>) -> Self {
        Self(secret.map(|secret| {
            let root = Salt::new(HKDF_SHA256, b"lanewire store").extract(secret.as_bytes());
            let key = root.expand(&[b"addresses"], &AES_128_GCM).expect("HKDF gives far more than a key");
            Box::new(LessSafeKey::new(UnboundKey::from(key)))
        }))
    }

    /// The result opens only under the same `name`, so it cannot stand for another rank or exchange.
    pub fn close(&self, name: &str, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        if let Some(key) = &self.0 {
            let nonce: [u8; NONCE_LEN] =
                os::random().map_err(|cause| Error::system("make a nonce", &cause))?;
            key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(name), &mut bytes)
                .expect("addresses are far shorter than AES-GCM allows");
            bytes.extend(nonce);
        }
        bytes.push(if self.0.is_some() { SEALED } else { CLEAR });
        Ok(bytes)
    }

    pub fn open(&self, name: &str, mut bytes: Vec<u8>) -> Option<Vec<u8>> {
        match (bytes.pop()?, &self.0) {
            (CLEAR, None) => Some(bytes),
            (SEALED, Some(key)) => {
                let (sealed, nonce) = bytes.split_last_chunk_mut::<NONCE_LEN>()?;
                let clear = key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), sealed);
                Some(clear.ok()?.to_vec())
            }
            _ => None,
        }
    }
}

pub fn mismatch(rank: usize) -> Error {
    let other = if rank == 0 { "this rank" } else { "rank 0" };
    Error::new(
        ErrorKind::Incompatible,
        format!("rank {rank} and {other} do not have the same LANEWIRE_SECRET"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_value_opens_only_whole_with_its_secret_and_name() {
        let (seal, clear) = (Seal::new(Some("sesame")), b"an address".to_vec());
        let sealed = seal.close("a", clear.clone()).unwrap();
        assert!(!sealed.windows(clear.len()).any(|part| part == clear));
        assert_eq!(seal.open("a", sealed.clone()), Some(clear.clone()));
        assert_eq!(seal.open("b", sealed.clone()), None);
        assert_eq!(Seal::new(Some("barley")).open("a", sealed.clone()), None);
        assert_eq!(Seal::new(None).open("a", sealed.clone()), None);
        assert_eq!(seal.open("a", Seal::new(None).close("a", clear).unwrap()), None);
        for at in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[at] ^= 1;
            assert_eq!((seal.open("a", changed), seal.open("a", sealed[at + 1..].to_vec())), (None, None));
        }
    }
}
