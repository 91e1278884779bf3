//! `lanewire run`: starts the ranks of a job, serves their bootstrap, and ends them all if one fails, unless told to keep going.

mod pmi;
mod termination;

use std::{
    collections::HashMap,
    ffi::OsString,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, AsRawFd},
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    process::{Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::retry_on_intr,
    process::{Pid, Signal, WaitOptions, getpid, set_child_subreaper, wait},
};
use signal_hook::{
    consts::{SIGCHLD, SIGINT, SIGTERM},
    iterator::{backend::SignalDelivery, exfiltrator::SignalOnly},
};
use termination::{SWEEP_INTERVAL, Termination};

use crate::{output::note, process};

/// The launcher's own descriptors, beside one for each rank.
const SPARE_DESCRIPTORS: u64 = 16;
/// More than any host has cores for. The descriptor limit is no bound, as a container may allow a billion.
const MAX_RANKS: u32 = 65_536;
const MAX_LINE: usize = 4096;

#[derive(clap::Args)]
pub struct Options {
    /// The number of ranks
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks)]
    ranks: u32,
    /// Let the other ranks go on when one fails. The exit status is then 0 if any rank succeeds
    #[arg(short, long)]
    keep_going: bool,
    /// The program that every rank runs, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn parse_ranks(text: &str) -> Result<u32> {
    let ranks = text.trim().parse().context("expected a whole number of ranks")?;
    anyhow::ensure!(ranks > 0, "a job needs at least 1 rank");
    anyhow::ensure!(ranks <= MAX_RANKS, "one host takes at most {MAX_RANKS} ranks");
    Ok(ranks)
}

pub fn run(options: &Options) -> Result<u8> {
    let needed = u64::from(options.ranks) + SPARE_DESCRIPTORS;
    process::require_descriptors(needed, &format!("{} ranks", options.ranks))?;
    let (size, secret) = (options.ranks as usize, process::fresh_secret()?);
    let mut launcher = Launcher::new(size, options.keep_going).context("cannot prepare the launcher")?;
    for rank in 0..size {
        if let Err(cause) = launcher.start(rank, size, &options.command, &secret) {
            let program = options.command[0].display();
            // These are a shell's codes.
            let exit_code = if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
            launcher.end(
                &format!("cannot start `{program}` as rank {rank}: {cause}"),
                exit_code,
                Signal::TERM,
            );
        }
        launcher.take_signals();
        if launcher.termination.is_some() {
            break;
        }
    }
    while launcher.has_processes() {
        launcher.serve().context("cannot wait for the ranks")?;
        launcher.take_signals();
    }
    Ok(launcher.termination.map_or(launcher.outcome.unwrap_or(0), |termination| termination.exit_code))
}

struct Launcher {
    server: pmi::Server,
    /// The PMI connections, by rank. `None` once closed.
    connections: Vec<Option<PmiConnection>>,
    running: HashMap<Pid, usize>,
    signals: SignalDelivery<UnixStream, SignalOnly>,
    termination: Option<Termination>,
    keeps_going: bool,
    /// 0 once any rank has succeeded, and until then the code of the first that failed.
    outcome: Option<u8>,
}

struct PmiConnection {
    socket: UnixStream,
    unfinished_line: Vec<u8>,
}

impl Launcher {
    fn new(size: usize, keeps_going: bool) -> io::Result<Self> {
        // A rank's orphans become the launcher's children, so that it can terminate them too.
        set_child_subreaper(Some(getpid()))?;
        let (reader, writer) = UnixStream::pair()?;
        let signals = SignalDelivery::with_pipe(reader, writer, SignalOnly, [SIGCHLD, SIGINT, SIGTERM])?;
        let server = pmi::Server::new(size);
        Ok(Self {
            server,
            connections: Vec::new(),
            running: HashMap::new(),
            signals,
            termination: None,
            keeps_going,
            outcome: None,
        })
    }

    fn start(&mut self, rank: usize, size: usize, words: &[OsString], secret: &str) -> io::Result<()> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .env("PMI_FD", theirs.as_raw_fd().to_string())
            .env("PMI_RANK", rank.to_string())
            .env("PMI_SIZE", size.to_string())
            .env("LANEWIRE_SECRET", secret)
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        let child = process::spawn_with_death_signal(command, Some(theirs.as_fd()))?;
        self.running.insert(Pid::from_child(&child), rank);
        self.connections.push(Some(PmiConnection { socket, unfinished_line: Vec::new() }));
        Ok(())
    }

    /// Starts terminating the job. Only the first reason is reported, as later failures follow from it.
    fn end(&mut self, reason: &str, exit_code: i32, signal: Signal) {
        if self.termination.is_none() {
            note(format_args!("{reason}{}", if self.running.is_empty() { "" } else { "; ending the job" }));
            self.termination = Some(Termination::new(exit_code as u8, signal));
        }
    }

    fn has_processes(&mut self) -> bool {
        match &mut self.termination {
            Some(termination) => termination.sweep(self.running.keys().copied()),
            None => !self.running.is_empty(),
        }
    }

    fn take_signals(&mut self) {
        // Read all signals before reaping any rank, so that a rank is not blamed for a Ctrl-C.
        for signal in self.signals.pending().filter(|&signal| signal != SIGCHLD) {
            self.termination.iter_mut().for_each(Termination::end_grace_period);
            let passed_on = if signal == SIGINT { Signal::INT } else { Signal::TERM };
            self.end(&format!("got {}", process::describe_signal(signal)), 128 + signal, passed_on);
        }
        let mut failures = Vec::new();
        while let Ok(Some((child, status))) = wait(WaitOptions::NOHANG) {
            let Some(rank) = self.running.remove(&child) else { continue };
            self.server.rank_exited(rank);
            let status = ExitStatus::from_raw(status.as_raw());
            match status.success() {
                true => self.outcome = Some(0),
                false => failures.push((rank, status)),
            }
        }
        // Among ranks that ended at once, one that was killed is the likelier cause.
        failures.sort_by_key(|(_, status)| status.signal().is_none());
        for (rank, status) in failures {
            let exit_code = status.signal().map_or(status.code().unwrap_or(1), |signal| 128 + signal);
            let reason = format!("rank {rank} {}", process::describe_end(status));
            if self.keeps_going && self.termination.is_none() {
                note(format_args!(
                    "{reason}{}",
                    if self.running.is_empty() { "" } else { "; the others go on" }
                ));
                self.outcome.get_or_insert(exit_code as u8);
            } else {
                self.end(&reason, exit_code, Signal::TERM);
            }
        }
    }

    /// Sends the answers that are due, and waits for requests or a signal.
    fn serve(&mut self) -> io::Result<()> {
        for (rank, answer) in self.server.answers.drain(..) {
            // A rank reads each answer before it asks again, so a full socket means a broken client.
            self.connections[rank]
                .take_if(|connection| connection.socket.write_all(format!("{answer}\n").as_bytes()).is_err());
        }
        let open = || {
            self.connections
                .iter()
                .enumerate()
                .filter_map(|(rank, connection)| Some((rank, connection.as_ref()?)))
        };
        let sockets = open().map(|(_, connection)| &connection.socket).chain([self.signals.get_read()]);
        let mut polled: Vec<_> = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
        let timeout = self.termination.as_ref().and_then(|_| Timespec::try_from(SWEEP_INTERVAL).ok());
        retry_on_intr(|| poll(&mut polled, timeout.as_ref()))?;
        let ready = open().zip(&polled).filter(|(_, polled)| !polled.revents().is_empty());
        for rank in ready.map(|((rank, _), _)| rank).collect::<Vec<_>>() {
            self.connections[rank]
                .take_if(|connection| !connection.read_lines(|line| self.server.handle(rank, line)));
        }
        Ok(())
    }
}

impl PmiConnection {
    /// False if the rank has closed the socket, or writes something other than lines to it.
    fn read_lines(&mut self, mut handle: impl FnMut(&str)) -> bool {
        let mut bytes = [0; MAX_LINE];
        let count = match self.socket.read(&mut bytes) {
            Ok(count) => count,
            Err(cause) => return cause.kind() == io::ErrorKind::WouldBlock,
        };
        self.unfinished_line.extend_from_slice(&bytes[..count]);
        while let Some(end) = self.unfinished_line.iter().position(|&byte| byte == b'\n') {
            handle(&String::from_utf8_lossy(self.unfinished_line.drain(..=end).as_slice()));
        }
        count != 0 && self.unfinished_line.len() <= MAX_LINE
    }
}
