//! The addresses of a large job, in pages that a rank fetches when it first needs one. That needs a store which lasts as long as
//! the job. One list for all would cost the store the square of the job's size.
//!
//! A page has the layout of a [successful outcome](super::outcome), for its own ranks: the job's key sealed for each of them, and
//! their addresses sealed with a key that is derived from that one and the page's number.

use foldhash::HashMap;

use super::{
    damaged,
    outcome::{SEALED_KEY_LEN, open_key},
    seal::{self, KEY_LEN, Seal},
    store::Store,
};
use crate::{
    error::Result,
    job::launcher::RankInfo,
    wire::{address::Address, decode_all, encode},
};

const RANKS_PER_PAGE: usize = 64;
/// The whole list of a job up to this size is no burden, and makes its ranks independent of the store.
pub const LARGEST_UNPAGED: usize = 512;

/// What a rank needs to read the pages, and those that it has read.
pub struct Pages {
    call: String,
    size: usize,
    key: Vec<u8>,
    read: HashMap<usize, Vec<Address>>,
}

fn store_key(call: &str, page: usize) -> String {
    format!("{call}/page/{page}")
}

fn seal_of(key: &[u8], page: usize) -> Seal {
    Seal::new(&[key, &(page as u64).to_le_bytes()].concat())
}

/// `seals` has the key for each rank from 1 on.
pub fn write(store: &mut dyn Store, call: &str, all: &[Address], seals: Vec<Seal>) -> Result<()> {
    let key = seal::random_key::<KEY_LEN>()?;
    let mut keys =
        [vec![0; SEALED_KEY_LEN]].into_iter().chain(seals.into_iter().map(|seal| seal.close(key.into())));
    let entry = |(page, addresses): (usize, &[Address])| {
        let list = seal_of(&key, page).close(addresses.iter().flat_map(encode).collect());
        (store_key(call, page), keys.by_ref().take(addresses.len()).flatten().chain(list).collect())
    };
    store.set_all(&all.chunks(RANKS_PER_PAGE).enumerate().map(entry).collect::<Vec<_>>())
}

impl Pages {
    /// Reads this rank's page. `seal` is the key that rank 0 used for this rank.
    pub fn open(
        store: &mut dyn Store,
        call: &str,
        RankInfo { rank, size }: RankInfo,
        seal: &Seal,
    ) -> Result<Self> {
        let (mut pages, page) = (
            Self { call: call.into(), size, key: Vec::new(), read: HashMap::default() },
            rank / RANKS_PER_PAGE,
        );
        let mut bytes = pages.fetch(store, page)?;
        pages.key = open_key(&mut bytes[rank % RANKS_PER_PAGE * SEALED_KEY_LEN..], rank, seal)?.into();
        pages.keep(page, bytes).map(|()| pages)
    }

    /// A rank's address, if its page has been read.
    pub fn known(&self, rank: usize) -> Option<Address> {
        self.read.get(&(rank / RANKS_PER_PAGE)).map(|page| page[rank % RANKS_PER_PAGE].clone())
    }

    pub fn look_up(&mut self, store: &mut dyn Store, rank: usize) -> Result<Address> {
        let page = rank / RANKS_PER_PAGE;
        self.keep(page, self.fetch(store, page)?)?;
        Ok(self.read[&page][rank % RANKS_PER_PAGE].clone())
    }

    fn ranks_in(&self, page: usize) -> usize {
        RANKS_PER_PAGE.min(self.size - page * RANKS_PER_PAGE)
    }

    fn fetch(&self, store: &mut dyn Store, page: usize) -> Result<Vec<u8>> {
        let bytes = store.get(&store_key(&self.call, page))?;
        bytes
            .filter(|bytes| bytes.len() > self.ranks_in(page) * SEALED_KEY_LEN)
            .ok_or_else(|| damaged("a page of addresses"))
    }

    fn keep(&mut self, page: usize, mut bytes: Vec<u8>) -> Result<()> {
        let (count, seal) = (self.ranks_in(page), seal_of(&self.key, page));
        let list = seal.open(&mut bytes[count * SEALED_KEY_LEN..]).and_then(|list| decode_all(list).ok());
        self.read.insert(
            page,
            list.filter(|list| list.len() == count).ok_or_else(|| damaged("a page of addresses"))?,
        );
        Ok(())
    }
}
