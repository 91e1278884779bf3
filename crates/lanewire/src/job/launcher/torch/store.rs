//! A client of PyTorch's `TCPStore`. A request is a byte and its arguments, each a native `u64` length and
//! the bytes.

use std::{
    io::{self, Read, Write},
    net::{TcpStream, ToSocketAddrs},
    thread,
    time::Duration,
};

use super::damaged;
use crate::{
    error::{Error, ErrorKind, Result},
    job::launcher::timed_out,
    redaction::{impl_format, redact},
};

pub const VALIDATE: u8 = 0;
pub const SET: u8 = 1;
pub const GET: u8 = 3;
pub const CHECK: u8 = 5;
/// It follows `VALIDATE`, which must come first.
pub const MAGIC: [u8; 4] = 0x3c85_f7ce_u32.to_ne_bytes();
/// The answers to `CHECK`.
pub const READY: u8 = 0;
pub const NOT_READY: u8 = 1;

const MAX_VALUE: u64 = 64 << 20;
/// Limits each connection attempt, so that an address that drops packets leaves time for the host's other
/// addresses.
const LONGEST_DIAL: Duration = Duration::from_secs(5);

/// The store's address, from `MASTER_ADDR` and `MASTER_PORT`.
pub struct Master {
    pub host: String,
    pub port: u16,
}

impl_format!(
    Display for Master, |self| "the store at MASTER_ADDR={} MASTER_PORT={}", redact(&self.host), self.port
);

pub trait Store {
    fn set(&mut self, key: &str, value: &[u8]) -> Result<()>;

    fn has(&mut self, key: &str) -> Result<bool>;

    fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>>;

    /// Waits at most this long for others to write.
    fn pause(&mut self, time: Duration) -> Result<()>;

    /// Stops listening, if this process serves the store.
    fn admit_no_more(&mut self) {}
}

pub fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

pub struct Connection<S = TcpStream> {
    stream: S,
    name: String,
    timeout: Duration,
}

impl Connection {
    pub fn open(master: &Master, timeout: Duration) -> io::Result<Self> {
        let dial = |address| {
            let mut stream = TcpStream::connect_timeout(&address, timeout.min(LONGEST_DIAL))?;
            // Repeatedly connecting to a closed local port eventually gives a socket that is connected to
            // itself.
            if stream.local_addr()? == stream.peer_addr()? {
                socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            stream.set_nodelay(true)?;
            stream.set_read_timeout(Some(timeout))?;
            stream.set_write_timeout(Some(timeout))?;
            stream.write_all(&[&[VALIDATE][..], &MAGIC].concat())?;
            Ok(Self::over(stream, master, timeout))
        };
        let mut outcome = Err(io::Error::other("the name has no address"));
        for address in (master.host.as_str(), master.port).to_socket_addrs()? {
            outcome = outcome.or_else(|_| dial(address));
        }
        outcome
    }
}

impl<S: Read + Write> Connection<S> {
    pub fn over(stream: S, master: &Master, timeout: Duration) -> Self {
        Self { stream, name: master.to_string(), timeout }
    }

    fn ask<const N: usize>(&mut self, request: &[&[u8]]) -> Result<[u8; N]> {
        let mut answer = [0; N];
        let asked =
            self.stream.write_all(&request.concat()).and_then(|()| self.stream.read_exact(&mut answer));
        asked.map(|()| answer).map_err(|cause| self.failure(&cause))
    }

    fn failure(&self, cause: &io::Error) -> Error {
        match cause.kind() {
            io::ErrorKind::WouldBlock => timed_out(&format!("{} did not answer", self.name), self.timeout),
            _ => Error::new(
                ErrorKind::PeerLost,
                format!("{} has gone, or is not one of PyTorch 2.2 or later: {cause}", self.name),
            ),
        }
    }
}

impl<S: Read + Write> Store for Connection<S> {
    fn set(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.ask(&[&[SET], &with_length(key.as_bytes()), &with_length(value)]).map(|[]| ())
    }

    fn has(&mut self, key: &str) -> Result<bool> {
        match self.ask(&[&[CHECK], &1u64.to_ne_bytes(), &with_length(key.as_bytes())])? {
            [READY] => Ok(true),
            [NOT_READY] => Ok(false),
            _ => Err(Error::new(
                ErrorKind::Protocol,
                format!("another program answers in place of {}", self.name),
            )),
        }
    }

    fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>> {
        // The store disconnects a client that gets a missing key.
        if !self.has(key)? {
            return Ok(None);
        }
        let len = u64::from_ne_bytes(self.ask(&[&[GET], &with_length(key.as_bytes())])?);
        if len > MAX_VALUE {
            return Err(damaged("a length"));
        }
        let mut value = vec![0; len as usize];
        self.stream.read_exact(&mut value).map_err(|cause| self.failure(&cause))?;
        Ok(Some(value))
    }

    fn pause(&mut self, time: Duration) -> Result<()> {
        thread::sleep(time);
        Ok(())
    }
}
