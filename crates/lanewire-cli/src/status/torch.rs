//! Reads the program's own tag out of the one that the PyTorch backend gives Lanewire.
//!
//! The backend puts a digest of a process group's name and id in the channel and the high half of the tag. Most names are small
//! numbers, so trying those proves that a message is the backend's, and tells its group.

use std::{cell::RefCell, collections::HashMap};

use blake2::{Blake2s, Digest, digest::consts::U6};

const MAX_NAMES: u64 = 1024;

/// For each id of a group, the names by their digests.
#[derive(Default)]
pub struct Names(RefCell<HashMap<u64, HashMap<u64, u64>>>);

fn digest(name: u64, group: u64) -> u64 {
    Blake2s::<U6>::digest(format!("{name} {group}"))
        .iter()
        .fold(0, |digest, &byte| digest << 8 | u64::from(byte))
}

impl Names {
    /// The program's tag and the number of its process group, if the message belongs to one of the groups with these ids.
    pub fn read(&self, mut groups: impl Iterator<Item = u64>, channel: u32, tag: u64) -> Option<(u64, u64)> {
        let (mut known, high) = (self.0.borrow_mut(), Some(tag >> 32).filter(|&high| high != 0)?);
        let name = groups.find_map(|group| {
            let names = known
                .entry(group)
                .or_insert_with(|| (0..MAX_NAMES).map(|name| (digest(name, group), name)).collect());
            names.get(&(u64::from(channel) << 32 | high)).copied()
        })?;
        Some((tag & 0xffff_ffff, name))
    }
}
