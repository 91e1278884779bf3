//! A client of PMI-1, the line protocol through which a launcher lets ranks exchange their addresses.

use std::{env, os::fd::AsFd, time::Duration};

use crate::{
    error::{Error, ErrorKind, Result},
    os::{
        self,
        fork::Generation,
        poller::sleep_on,
        socket::{Socket, would_block},
    },
    wire::address::Address,
};

const MAX_LINE: usize = 4096;

pub struct Launcher {
    socket: Socket,
    timeout: Duration,
    space: String,
    workers: usize,
    generation: Generation,
    /// An answer may still be on its way, so no later one can be trusted.
    is_broken: bool,
}

fn number(name: &str) -> Result<usize> {
    let text = env::var(name).unwrap_or_default();
    let number = text.trim().parse::<u32>().ok().filter(|&number| i32::try_from(number).is_ok());
    number
        .map(|number| number as usize)
        .ok_or_else(|| Error::new(ErrorKind::Config, format!("the launcher's {name}={text:?} is no number")))
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

impl Launcher {
    /// The launcher, the rank and the size. `None` if no launcher started this process.
    pub fn from_env(timeout: Duration) -> Result<Option<(Self, usize, usize)>> {
        if env::var_os("PMI_FD").is_none() {
            return Ok(None);
        }
        let (fd, rank, size) = (number("PMI_FD")?, number("PMI_RANK")?, number("PMI_SIZE")?);
        if rank >= size {
            return Err(Error::new(
                ErrorKind::Config,
                format!("the launcher's PMI_RANK={rank} is not below its PMI_SIZE={size}"),
            ));
        }
        let socket = Socket::inherited(fd as i32)
            .map_err(|cause| Error::system(&format!("use the launcher's PMI_FD={fd}"), &cause))?;
        let mut launcher = Self {
            socket,
            timeout,
            space: String::new(),
            workers: 0,
            generation: Generation::current(),
            is_broken: false,
        };
        launcher.ask("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        launcher.space =
            field(&launcher.ask("cmd=get_my_kvsname", "my_kvsname")?, "kvsname").unwrap_or_default().into();
        Ok(Some((launcher, rank, size)))
    }

    /// Publishes the address of this rank's next worker, waits for all ranks, and gives the worker's number.
    pub fn publish(&mut self, rank: usize, address: &Address) -> Result<usize> {
        let number = self.workers;
        self.workers += 1;
        self.ask(
            &format!("cmd=put kvsname={} key=lanewire-{number}-{rank} value={address}", self.space),
            "put_result",
        )?;
        self.ask("cmd=barrier_in", "barrier_out").map(|_| number)
    }

    pub fn look_up(&mut self, number: usize, rank: usize) -> Result<Address> {
        let answer =
            self.ask(&format!("cmd=get kvsname={} key=lanewire-{number}-{rank}", self.space), "get_result")?;
        field(&answer, "value").unwrap_or_default().parse()
    }

    fn ask(&mut self, request: &str, expected: &str) -> Result<String> {
        if self.generation.is_inherited() {
            return Err(Error::forked());
        }
        if std::mem::replace(&mut self.is_broken, true) {
            return Err(Error::new(ErrorKind::PeerLost, "the connection to the launcher has failed"));
        }
        self.socket
            .write(format!("{request}\n").as_bytes())
            .map_err(|cause| Error::system("write to the launcher", &cause))?;
        let answer = self.read_line(expected)?;
        self.is_broken = false;
        if field(&answer, "cmd") == Some(expected) && field(&answer, "rc").is_none_or(|code| code == "0") {
            return Ok(answer);
        }
        // The request may hold an address, so only its command is shown.
        let (command, why) =
            (field(request, "cmd").unwrap_or_default(), field(&answer, "msg").unwrap_or("no reason given"));
        Err(Error::new(
            ErrorKind::Rejected,
            format!("the launcher refused `{command}`: {}", why.replace('_', " ")),
        ))
    }

    fn read_line(&self, expected: &str) -> Result<String> {
        let (deadline, mut line, mut bytes) = (os::now() + self.timeout, Vec::new(), [0; 512]);
        while !line.ends_with(b"\n") && line.len() < MAX_LINE {
            let Some(left) = deadline.checked_duration_since(os::now()) else {
                let what = if expected == "barrier_out" {
                    "not all ranks joined the job"
                } else {
                    "the launcher did not answer"
                };
                return Err(Error::new(
                    ErrorKind::TimedOut,
                    format!("{what} within {:?} (LANEWIRE_CONNECT_TIMEOUT)", self.timeout),
                ));
            };
            if sleep_on([self.socket.as_fd()], Some(left))[0] {
                match self.socket.read(&mut bytes) {
                    Ok(0) => return Err(Error::new(ErrorKind::PeerLost, "the launcher has gone")),
                    Ok(count) => line.extend_from_slice(&bytes[..count]),
                    Err(cause) if would_block(&cause) => {}
                    Err(cause) => return Err(Error::system("read from the launcher", &cause)),
                }
            }
        }
        Ok(String::from_utf8_lossy(&line).into_owned())
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        // A launcher that has gone needs no farewell.
        let _ = self.ask("cmd=finalize", "finalize_ack");
    }
}
