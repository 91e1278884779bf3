//! What the commands that start other processes have in common.
#![allow(unsafe_code)]

use std::{
    ffi::OsString,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::process::{CommandExt, ExitStatusExt},
    },
    process::{Child, Command, ExitStatus},
    sync::OnceLock,
};

use anyhow::{Context, Result, ensure};
use rustix::{
    io::{Errno, FdFlags, fcntl_setfd},
    process::{self, Resource, Rlimit, Signal},
    rand::{GetRandomFlags, getrandom},
};

static OWN_COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();

pub fn set_own_command(words: Vec<OsString>) {
    OWN_COMMAND.get_or_init(|| words);
}

/// A `Command` that runs `lanewire` again. The current executable is not enough, as it may be Python.
pub fn own_command() -> Result<Command> {
    let words = OWN_COMMAND.get().and_then(|words| words.split_first());
    let (program, arguments) = words.context("cannot tell how this command was started")?;
    let mut command = Command::new(program);
    command.args(arguments);
    Ok(command)
}

/// Starts a child that is killed when the calling thread ends, however it ends. It inherits `keep`.
pub fn spawn_with_death_signal(mut command: Command, keep: Option<BorrowedFd<'_>>) -> io::Result<Child> {
    let (parent, keep) = (process::getpid(), keep.map(|fd| fd.as_raw_fd()));
    let prepare = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // A parent that died before the call above sends no signal.
        if process::getppid() != Some(parent) {
            return Err(Errno::SRCH.into());
        }
        if let Some(fd) = keep {
            // SAFETY: the caller's borrow keeps the descriptor open until `spawn` has returned.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::empty())?;
        }
        Ok(())
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) }.spawn()
}

/// Describes how a process ended, such as "exited with status 1".
pub fn describe_end(status: ExitStatus) -> String {
    match status.signal() {
        Some(signal) => format!("was killed by {}", describe_signal(signal)),
        None => format!("exited with status {}", status.code().unwrap_or_default()),
    }
}

pub fn describe_signal(signal: i32) -> String {
    let name = signal_hook::low_level::signal_name(signal).map(|name| format!(" ({name})"));
    format!("signal {signal}{}", name.unwrap_or_default())
}

pub fn fresh_secret() -> Result<String> {
    let mut bytes = [0u8; 32];
    getrandom(&mut bytes, GetRandomFlags::empty()).context("cannot make a secret")?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Raises the soft limit on descriptors to the hard one, and fails if `purpose` needs more than that.
pub fn require_descriptors(needed: u64, purpose: &str) -> Result<()> {
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    let limit = maximum.unwrap_or(u64::MAX);
    ensure!(
        needed <= limit,
        "{purpose} need {needed} file descriptors, but the limit is {limit}; raise it with `ulimit -n`"
    );
    process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("cannot raise the limit on file descriptors")
}
