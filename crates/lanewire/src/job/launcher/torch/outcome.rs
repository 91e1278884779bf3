//! How an exchange ended, as the bytes that rank 0 leaves in the store.

use super::{
    damaged,
    seal::{self, Seal},
};
use crate::{
    error::{Error, ErrorKind, Result},
    wire::address::Address,
};

/// The last byte is the index of a failure's kind, after its text; or this, after the sealed addresses.
const SUCCESS: u8 = u8::MAX;
const FAILURES: [ErrorKind; 3] = [ErrorKind::Rejected, ErrorKind::TimedOut, ErrorKind::Incompatible];
const MAX_TEXT: usize = 500;

pub fn pack(outcome: &Result<Vec<Address>>, seal: &Seal, key: &str) -> Result<Vec<u8>> {
    let (mut bytes, last) = match outcome {
        Ok(all) => {
            let lines: Vec<_> = all.iter().map(Address::to_string).collect();
            (seal.close(key, lines.join("\n").into_bytes())?, SUCCESS)
        }
        // It is not sealed, as the failure may be that the secrets differ.
        Err(error) => {
            let kind = FAILURES.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
            (error.to_string().into_bytes(), kind as u8)
        }
    };
    bytes.push(last);
    Ok(bytes)
}

pub fn unpack(mut bytes: Vec<u8>, seal: &Seal, key: &str) -> Result<Vec<Address>> {
    match bytes.pop() {
        Some(SUCCESS) => {
            let lines = seal.open(key, bytes).ok_or_else(|| seal::mismatch(0))?;
            let all: Result<_> = String::from_utf8_lossy(&lines).lines().map(str::parse).collect();
            all.map_err(|_| damaged("the list of addresses"))
        }
        last => {
            let kind = last
                .and_then(|last| FAILURES.get(usize::from(last)))
                .ok_or_else(|| damaged("the outcome"))?;
            let text = String::from_utf8_lossy(&bytes);
            Err(Error::new(
                *kind,
                text.chars().filter(|one| !one.is_control()).take(MAX_TEXT).collect::<String>(),
            ))
        }
    }
}
