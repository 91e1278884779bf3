//! Lets a region's owner wait for the writes that peers have begun through their mappings.
//!
//! A writer stores the key in its mark, passes a light barrier and checks that the key is listed. The owner unlists the
//! key, passes a heavy barrier and reads the marks. So either the writer sees the revocation, or the owner sees the mark.
//!
//! Each mapping has a slot of marks, and holds a lock on that slot's byte of the region's file. The kernel releases the
//! lock when the mapping ends, also in a process that is killed. The slot is then free, and its marks do not count.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::Duration,
};

use super::Key;
use crate::os::barrier;

const SLOTS: usize = 1023;
/// The owner waits for this many pauses in all. It counts them, so that time in which it was stopped itself is left out.
const PAUSES: usize = 1000;
const PAUSE: Duration = Duration::from_millis(1);
/// Most writes end in far less than a pause, so the owner first yields this often.
const YIELDS: usize = 100;

/// What an access writes to. A put holds one mark for each.
#[derive(Clone, Copy)]
pub enum Written {
    Data,
    Counter,
}

/// The marks of one mapping, on a cache line that no other peer writes to. Each holds a key, or 0.
#[repr(C, align(64))]
pub struct Slot([AtomicU64; 2]);

/// The slot of a mapping that could get none. Its writes travel as frames.
pub static NO_SLOT: Slot = Slot([const { AtomicU64::new(0) }; 2]);

/// The marks of all peers, in the region's file.
#[repr(C)]
pub struct Marks {
    /// How many slots peers have tried to take. They try them in order.
    tries: AtomicU64,
    /// Not 0 if the owner has no heavy barrier, so that writers need a full one.
    is_fenced: AtomicU64,
    slots: [Slot; SLOTS],
}

/// Marks a write as under way, until it is dropped.
pub struct Mark<'a>(&'a AtomicU64);

impl Slot {
    /// The caller must then check that the key is listed.
    #[inline(always)]
    pub fn mark(&self, written: Written, key: Key) -> Mark<'_> {
        let mark = &self.0[written as usize];
        mark.store(key.to_bits(), Ordering::Release);
        barrier::light();
        Mark(mark)
    }
}

impl Drop for Mark<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Ordering::Release);
    }
}

impl Marks {
    /// Called by the owner, before any peer has the file.
    pub fn initialise(&self) {
        if !barrier::register() {
            self.is_fenced.store(1, Ordering::Relaxed);
        }
    }

    /// Whether this process must pass a full barrier after it has set a mark.
    pub fn needs_full_barrier(&self) -> bool {
        self.is_fenced.load(Ordering::Relaxed) != 0 || !barrier::register()
    }

    /// Takes a free slot. `file` must be an open file description that only this mapping uses.
    pub fn take_slot(&self, file: impl AsFd) -> Option<&Slot> {
        for _ in 0..SLOTS {
            let index = self.tries.fetch_add(1, Ordering::SeqCst) as usize % SLOTS;
            if lock_byte(file.as_fd(), libc::F_OFD_SETLK, index).is_ok() {
                self.slots[index].0.iter().for_each(|mark| mark.store(0, Ordering::Relaxed));
                // The owner skips its heavy barrier if it sees no try.
                barrier::full();
                return Some(&self.slots[index]);
            }
        }
        None
    }

    /// Waits until no living peer is writing through a key that has been unlisted, and for which `is_awaited` holds.
    /// Returns false if one still is after a second.
    pub fn await_writers(&self, file: impl AsFd, is_awaited: impl Fn(Key) -> bool) -> bool {
        barrier::full();
        let used = (self.tries.load(Ordering::SeqCst) as usize).min(SLOTS);
        if used != 0 && self.is_fenced.load(Ordering::Relaxed) == 0 && !barrier::heavy_on_host() {
            // A filter has denied `membarrier` since the region was made. No store stays in a core's buffer this long.
            thread::sleep(10 * PAUSE);
        }
        let is_writing = |index: usize| {
            let mut keys = self.slots[index].0.iter().map(|mark| mark.load(Ordering::Acquire));
            keys.any(|key| key != 0 && is_awaited(Key::from_bits(key)))
                && lock_byte(file.as_fd(), libc::F_OFD_GETLK, index).ok() != Some(libc::F_UNLCK)
        };
        let mut waits = (0..YIELDS + PAUSES)
            .map(|at| if at < YIELDS { thread::yield_now() } else { thread::sleep(PAUSE) });
        (0..used).all(|index| !is_writing(index) || waits.any(|()| !is_writing(index)))
    }
}

/// Sets or queries a write lock on one byte, as `command` says, and returns the type of lock that the kernel reports.
fn lock_byte(file: BorrowedFd<'_>, command: libc::c_int, byte: usize) -> io::Result<libc::c_int> {
    // SAFETY: `flock` is plain data, for which zeros are valid.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_start, lock.l_len) = (libc::F_WRLCK as _, byte as _, 1);
    // SAFETY: the descriptor is open, and both commands take a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}
