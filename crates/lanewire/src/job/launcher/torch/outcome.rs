//! The encoding of an exchange's outcome, which rank 0 writes to the store.
//!
//! A success consists of the number of ranks as a `u32`, a fresh key sealed once for each rank from 1 on, and
//! all addresses sealed with that key, each preceded by its `u16` length. So one value serves every rank, and
//! its size is linear in the size of the job.

use super::{
    damaged,
    seal::{self, KEY_LEN, Seal},
};
use crate::{
    error::{Error, ErrorKind, Result},
    job::launcher::{RankInfo, misconfigured},
    transport::cipher::TAG_LEN,
    wire::{address::Address, decode_all, encode},
};

/// The last byte of a success. A failure instead ends with the index of its kind in `FAILURES`, after its
/// text.
const SUCCESS: u8 = u8::MAX;
/// The last byte of a success whose addresses are in [pages](super::pages). Only the number of ranks comes before it.
const PAGED: u8 = SUCCESS - 1;
const FAILURES: [ErrorKind; 3] = [ErrorKind::Rejected, ErrorKind::TimedOut, ErrorKind::Incompatible];
const MAX_TEXT: usize = 500;
pub const SEALED_KEY_LEN: usize = KEY_LEN + TAG_LEN;

/// `seals` has the key for each rank from 1 on.
pub fn pack(all: &[Address], seals: Vec<Seal>) -> Result<Vec<u8>> {
    let (key, list) = (seal::random_key::<KEY_LEN>()?, all.iter().flat_map(encode).collect());
    let mut bytes = Vec::from((all.len() as u32).to_le_bytes());
    bytes.extend(seals.into_iter().flat_map(|seal| seal.close(Vec::from(key))));
    bytes.extend(Seal::new(&key).close(list));
    bytes.push(SUCCESS);
    Ok(bytes)
}

pub fn pack_paged(size: usize) -> Vec<u8> {
    [&(size as u32).to_le_bytes()[..], &[PAGED]].concat()
}

/// Whether the outcome says that the addresses are in pages.
pub fn is_paged(bytes: &[u8], size: usize) -> Result<bool> {
    match bytes.split_first_chunk() {
        Some((&count, [PAGED])) => check_size(count, size).map(|()| true),
        _ => Ok(false),
    }
}

fn check_size(count: [u8; 4], size: usize) -> Result<()> {
    match u32::from_le_bytes(count) as usize {
        count if count == size => Ok(()),
        count => Err(misconfigured(format!("WORLD_SIZE is {size} here, but {count} on rank 0"))),
    }
}

/// Opens the sealed key at the start of `keys`. Rank 0 has opened a value for this rank, so the secrets agree. If the key does not
/// open, that value came from another process.
pub fn open_key<'a>(keys: &'a mut [u8], rank: usize, seal: &Seal) -> Result<&'a [u8]> {
    seal.open(&mut keys[..SEALED_KEY_LEN])
        .ok_or_else(|| misconfigured(format!("another process has joined with RANK={rank}")))
}

/// A failure is not sealed, as its cause may be that rank 0 shares no key with the reader. No error contains
/// an address.
pub fn pack_failure(error: &Error) -> Vec<u8> {
    let kind = FAILURES.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
    [error.to_string().as_bytes(), &[kind as u8]].concat()
}

/// Decodes the outcome at a rank other than 0. `seal` is the key that rank 0 used for this rank.
pub fn unpack(mut bytes: Vec<u8>, rank_info: RankInfo, seal: &Seal) -> Result<Vec<Address>> {
    let last = bytes.pop();
    if last == Some(SUCCESS) {
        return unpack_success(&mut bytes, rank_info, seal);
    }
    let kind = last.and_then(|last| FAILURES.get(usize::from(last))).ok_or_else(|| damaged("the outcome"))?;
    let text = String::from_utf8_lossy(&bytes);
    Err(Error::new(*kind, text.chars().filter(|one| !one.is_control()).take(MAX_TEXT).collect::<String>()))
}

fn unpack_success(bytes: &mut [u8], RankInfo { rank, size }: RankInfo, seal: &Seal) -> Result<Vec<Address>> {
    let (count, rest) = bytes.split_first_chunk_mut().ok_or_else(|| damaged("the outcome"))?;
    check_size(*count, size)?;
    let (keys, list) =
        rest.split_at_mut_checked((size - 1) * SEALED_KEY_LEN).ok_or_else(|| damaged("the outcome"))?;
    let key = open_key(&mut keys[(rank - 1) * SEALED_KEY_LEN..], rank, seal)?;
    let all = Seal::new(key).open(list).and_then(|list| decode_all(list).ok());
    all.filter(|all| all.len() == size).ok_or_else(|| damaged("the list of addresses"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seal(rank: usize) -> Seal {
        Seal::new(&[rank as u8; KEY_LEN])
    }

    fn addresses(size: usize) -> Vec<Address> {
        let address = |worker| Address {
            worker,
            secret: [7; 16],
            host: 1,
            offers_shm: true,
            port: 9,
            ips: vec![[10, 0, 0, 1].into()],
        };
        (1..=size as u64).map(address).collect()
    }

    fn packed(size: usize) -> Vec<u8> {
        pack(&addresses(size), (1..size).map(seal).collect()).unwrap()
    }

    #[test]
    fn ten_thousand_ranks_share_one_value_of_under_100_bytes_each() {
        let (size, bytes) = (10_000, packed(10_000));
        assert!(bytes.len() < 100 * size && !bytes.windows(16).any(|part| part == [7; 16]));
        for rank in [1, size - 1] {
            assert!(unpack(bytes.clone(), RankInfo { rank, size }, &seal(rank)).unwrap() == addresses(size));
        }
    }

    #[test]
    fn a_second_process_of_one_rank_is_told_so_and_a_cut_outcome_is_refused() {
        let (rank_info, bytes) = (RankInfo { rank: 2, size: 3 }, packed(3));
        let error = unpack(bytes.clone(), rank_info, &seal(9)).unwrap_err();
        assert_eq!(error.to_string(), "another process has joined with RANK=2");
        for len in 0..bytes.len() - 1 {
            let cut = [&bytes[..len], &[SUCCESS]].concat();
            assert_eq!(unpack(cut, rank_info, &seal(2)).unwrap_err().kind(), ErrorKind::Protocol);
        }
    }
}
