//! Copies between this process's memory and another's, where the kernel already allows them.
#![allow(unsafe_code)]

use std::{
    fs, io,
    os::fd::{AsFd, AsRawFd},
    ptr,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use rustix::{
    mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap},
    param::page_size,
    process::{geteuid, getpid},
};

use super::{
    fork::Generation,
    socket::{Socket, piece},
};

/// Bytes that one call copies: their start here, their address in the other process, and their length.
pub type Run = (*mut u8, u64, usize);

/// Another process of this user. It may have ended, and its id may then belong to a new one.
#[derive(Clone, Copy)]
pub struct Process(libc::pid_t);

impl Process {
    /// The process at the other end of a Unix socket. The kernel names it, so a peer cannot aim a copy at a third
    /// process. `None` if it has another user, or lies outside this PID namespace.
    pub fn behind(socket: impl AsFd) -> Option<Self> {
        let peer = credentials_behind(socket);
        (peer.pid > 0 && peer.uid == geteuid().as_raw()).then_some(Self(peer.pid))
    }

    /// Copies the runs from the process, in order, and stops at the first that fails.
    ///
    /// # Safety
    /// The runs must be writable here.
    pub unsafe fn read<const N: usize>(self, runs: [Run; N]) -> io::Result<()> {
        // SAFETY: the caller vouches for the local side, and the kernel checks the other.
        self.copy(runs, |here, there| unsafe {
            libc::process_vm_readv(self.0, here, N as _, there, N as _, 0)
        })
    }

    /// Copies the runs to the process, in order, and stops at the first that fails.
    ///
    /// # Safety
    /// The runs must be readable here, and the process, which may be this one, must have asked for them to be written.
    pub unsafe fn write<const N: usize>(self, runs: [Run; N]) -> io::Result<()> {
        // SAFETY: the caller vouches for both sides.
        self.copy(runs, |here, there| unsafe {
            libc::process_vm_writev(self.0, here, N as _, there, N as _, 0)
        })
    }

    fn copy<const N: usize>(
        self,
        runs: [Run; N],
        call: impl FnOnce(*const libc::iovec, *const libc::iovec) -> isize,
    ) -> io::Result<()> {
        let here = runs.map(|(start, _, len)| piece(start, len));
        let there = runs.map(|(_, address, len)| piece(ptr::without_provenance(address as usize), len));
        match usize::try_from(call(here.as_ptr(), there.as_ptr())) {
            Ok(count) if count == runs.iter().map(|run| run.2).sum::<usize>() => Ok(()),
            Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }
}

/// Whether the process at the other end of a Unix socket has this user.
pub fn is_same_user(socket: impl AsFd) -> bool {
    credentials_behind(socket).uid == geteuid().as_raw()
}

pub fn credentials_behind(socket: impl AsFd) -> libc::ucred {
    let mut peer = libc::ucred { pid: 0, uid: !0, gid: !0 };
    let (fd, mut size) = (socket.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the call writes at most `size` bytes. If it fails, they name no process and no user.
    unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut size) };
    peer
}

/// Tells, through `/proc`, whether a thread of another process is inside a [`Process::write`].
pub struct Observer {
    process: Process,
    /// Closed for each look, which therefore works at the limit on descriptors too. All observers share it.
    spare: Arc<Spare>,
}

type Spare = Mutex<Option<Socket>>;

impl Observer {
    /// `None` unless `/proc` shows this PID namespace, and the process's system calls.
    pub fn of(process: Process) -> Option<Self> {
        static SPARE: Mutex<Option<(Weak<Spare>, Generation)>> = Mutex::new(None);
        fs::read_link("/proc/self").ok().filter(|own| own.as_os_str() == getpid().to_string().as_str())?;
        fs::read(format!("/proc/{}/syscall", process.0)).ok()?;
        // A forked child may find this locked for good, and then has a spare for each observer.
        let mut shared = SPARE.try_lock().ok();
        let known = shared.as_ref().and_then(|it| it.as_ref().filter(|it| !it.1.is_inherited())?.0.upgrade());
        let spare = known.or_else(|| Some(Arc::new(Mutex::new(Some(Socket::spare().ok()?)))))?;
        shared.iter_mut().for_each(|shared| **shared = Some((Arc::downgrade(&spare), Generation::current())));
        Some(Self { process, spare })
    }

    /// False only if the thread was, at some moment of this call, outside that system call. A signal, a debugger and the
    /// cgroup freezer all stop a thread only outside it.
    pub fn may_be_writing(&self, thread: u64) -> bool {
        let mut spare = self.spare.lock().unwrap_or_else(PoisonError::into_inner);
        *spare = None;
        let read = |name| fs::read(format!("/proc/{}/task/{thread}/{name}", self.process.0));
        let is_writing = |call: Vec<u8>| {
            // A thread that was frozen on its way out of the call still shows its number.
            let is_frozen = || read("wchan").is_ok_and(|place| place.starts_with(b"do_freezer_trap"));
            call.starts_with(b"running")
                || call.starts_with(format!("{} ", libc::SYS_process_vm_writev).as_bytes()) && !is_frozen()
        };
        // The state follows the thread's name, which ends with the last parenthesis.
        let may_be = match read("stat").map(|stat| stat.rsplit(|&byte| byte == b')').next()?.get(1).copied())
        {
            Ok(Some(b'T' | b't' | b'Z' | b'X')) => false,
            Ok(_) => read("syscall").ok().is_none_or(is_writing),
            Err(error) => !matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)),
        };
        *spare = Socket::spare().ok();
        may_be
    }
}

/// Whether a copy failed because the kernel or a sandbox denies all of them.
pub fn is_denial(error: &io::Error) -> bool {
    !matches!(error.raw_os_error(), Some(libc::EFAULT | libc::ENOMEM))
}

pub fn thread_id() -> u64 {
    rustix::thread::gettid().as_raw_nonzero().get() as u64
}

/// A page at a random address, which another process writes first in each [`Process::write`] to this one. Once it is
/// unmapped, each later such call fails before it reaches a buffer. So does a call that reaches another program under
/// this process's id: the address is one of 2^33, in a range that the kernel hands out last.
pub struct GuardPage(usize, Generation);

impl GuardPage {
    pub fn new() -> io::Result<Self> {
        let wanted = (1 << 45 | u64::from_le_bytes(super::random()?) as usize >> 19) & !(page_size() - 1);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the address is only a hint, so no existing memory changes.
        let start =
            unsafe { mmap_anonymous(ptr::without_provenance_mut(wanted), 1, access, MapFlags::PRIVATE)? };
        let page = Self(start.expose_provenance(), Generation::current());
        // SAFETY: the advice concerns this page alone, and only what a forked child sees.
        unsafe { madvise(start, 1, Advice::LinuxDontFork)? };
        if page.0 == wanted { Ok(page) } else { Err(io::ErrorKind::AddrInUse.into()) }
    }

    pub fn address(&self) -> u64 {
        self.0 as u64
    }
}

impl Drop for GuardPage {
    fn drop(&mut self) {
        if !self.1.is_inherited() {
            // SAFETY: the page is this value's own, and nothing here points into it.
            let _ = unsafe { munmap(ptr::with_exposed_provenance_mut(self.0), 1) };
        }
    }
}
