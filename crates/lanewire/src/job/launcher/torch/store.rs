//! A client of PyTorch's `TCPStore`. A request is a byte and its arguments, each a native `u64` length and
//! the bytes. A list of keys starts with their number.

use std::{
    io::{self, Read, Write},
    net::{TcpStream, ToSocketAddrs},
    thread,
    time::Duration,
};

use super::{damaged, exchange::PollBackoff};
use crate::{
    error::{Error, ErrorKind, Result},
    job::launcher::{ROLL_CALL, timed_out},
    redaction::{impl_format, redact},
};

pub const VALIDATE: u8 = 0;
pub const SET: u8 = 1;
pub const GET: u8 = 3;
pub const CHECK: u8 = 5;
/// Its answer comes once all its keys have values.
pub const WAIT: u8 = 6;
pub const APPEND: u8 = 9;
pub const MULTI_GET: u8 = 10;
pub const MULTI_SET: u8 = 11;
pub const CANCEL_WAIT: u8 = 12;
/// It follows `VALIDATE`, which must come first.
pub const MAGIC: [u8; 4] = 0x3c85_f7ce_u32.to_ne_bytes();
/// The answers to `CHECK`.
pub const READY: u8 = 0;
pub const NOT_READY: u8 = 1;
/// The answers to `WAIT` and `CANCEL_WAIT`. Both come if the two cross.
pub const STOP_WAITING: u8 = 0;
pub const WAIT_CANCELED: u8 = 1;

/// PyTorch's store disconnects a client that sets a longer value.
pub const MAX_VALUE: usize = 8 << 20;
/// The most keys in one request. PyTorch's store allows more, but parses a request anew for each 4 KiB of it that arrive.
const MAX_KEYS: usize = 4096;
/// The most values in one request, for the same reason.
const MAX_VALUES: usize = 64;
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

    /// The values of keys that all have one.
    fn get_all(&mut self, keys: &[String]) -> Result<Vec<Vec<u8>>> {
        keys.iter().map(|key| Ok(self.get(key)?.unwrap_or_default())).collect()
    }

    fn set_all(&mut self, entries: &[(String, Vec<u8>)]) -> Result<()> {
        entries.iter().try_for_each(|(key, value)| self.set(key, value))
    }

    /// Adds bytes to a value in one step. A store that cannot do so leaves the key without a value.
    fn append(&mut self, _key: &str, _bytes: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Waits until all keys have values. Returns false on timeout.
    fn wait(&mut self, keys: &[String], backoff: &PollBackoff) -> Result<bool> {
        poll(self, keys, backoff)
    }

    /// Waits at most this long for others to write.
    fn pause(&mut self, time: Duration) -> Result<()>;

    /// Stops listening, if this process serves the store.
    fn admit_no_more(&mut self) {}
}

/// [`Store::wait`] for a store that cannot wait itself.
pub fn poll(store: &mut (impl Store + ?Sized), keys: &[String], backoff: &PollBackoff) -> Result<bool> {
    for key in keys {
        while !store.has(key)? {
            let Some(pause) = backoff.next_pause() else { return Ok(false) };
            store.pause(pause)?;
        }
    }
    Ok(true)
}

pub fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

fn key_list(keys: &[String]) -> Vec<u8> {
    let each = keys.iter().flat_map(|key| with_length(key.as_bytes()));
    (keys.len() as u64).to_ne_bytes().into_iter().chain(each).collect()
}

pub trait Stream: Read + Write {
    /// Makes a read fail with `WouldBlock` after this time, which is not zero.
    fn limit_reads(&self, time: Duration) -> io::Result<()>;
}

impl Stream for TcpStream {
    fn limit_reads(&self, time: Duration) -> io::Result<()> {
        self.set_read_timeout(Some(time))
    }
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

impl<S: Stream> Connection<S> {
    pub fn over(stream: S, master: &Master, timeout: Duration) -> Self {
        Self { stream, name: master.to_string(), timeout }
    }

    fn ask<const N: usize>(&mut self, request: &[&[u8]]) -> Result<[u8; N]> {
        let mut answer = [0; N];
        let asked =
            self.stream.write_all(&request.concat()).and_then(|()| self.stream.read_exact(&mut answer));
        asked.map(|()| answer).map_err(|cause| self.failure(&cause))
    }

    fn read_value(&mut self) -> Result<Vec<u8>> {
        let len = u64::from_ne_bytes(self.ask(&[])?);
        if len > MAX_VALUE as u64 {
            return Err(damaged("a length"));
        }
        let mut value = vec![0; len as usize];
        self.stream.read_exact(&mut value).map_err(|cause| self.failure(&cause))?;
        Ok(value)
    }

    /// Reads the answer to a `WAIT`, or cancels that on timeout.
    fn end_wait(&mut self, backoff: &PollBackoff) -> Result<bool> {
        let mut answer = [0];
        while let Some(left) = backoff.time_left() {
            match self.stream.limit_reads(left).and_then(|()| self.stream.read(&mut answer)) {
                Ok(0) => return Err(self.failure(&io::ErrorKind::UnexpectedEof.into())),
                Ok(_) => return if answer == [STOP_WAITING] { Ok(true) } else { Err(self.impostor()) },
                Err(cause)
                    if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                Err(cause) => return Err(self.failure(&cause)),
            }
        }
        self.stream.limit_reads(self.timeout.min(ROLL_CALL)).map_err(|cause| self.failure(&cause))?;
        match self.ask(&[&[CANCEL_WAIT]])? {
            [WAIT_CANCELED] => Ok(false),
            [STOP_WAITING] if self.ask(&[])? == [WAIT_CANCELED] => Ok(true),
            _ => Err(self.impostor()),
        }
    }

    fn impostor(&self) -> Error {
        Error::new(ErrorKind::Protocol, format!("another program answers in place of {}", self.name))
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

impl<S: Stream> Store for Connection<S> {
    fn set(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.ask(&[&[SET], &with_length(key.as_bytes()), &with_length(value)]).map(|[]| ())
    }

    fn has(&mut self, key: &str) -> Result<bool> {
        match self.ask(&[&[CHECK], &1u64.to_ne_bytes(), &with_length(key.as_bytes())])? {
            [READY] => Ok(true),
            [NOT_READY] => Ok(false),
            _ => Err(self.impostor()),
        }
    }

    fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>> {
        // The store disconnects a client that gets a missing key.
        if !self.has(key)? {
            return Ok(None);
        }
        let [] = self.ask(&[&[GET], &with_length(key.as_bytes())])?;
        self.read_value().map(Some)
    }

    fn get_all(&mut self, keys: &[String]) -> Result<Vec<Vec<u8>>> {
        let mut values = Vec::new();
        for batch in keys.chunks(MAX_KEYS) {
            let [] = self.ask(&[&[MULTI_GET], &key_list(batch)])?;
            for _ in batch {
                values.push(self.read_value()?);
            }
        }
        Ok(values)
    }

    fn set_all(&mut self, entries: &[(String, Vec<u8>)]) -> Result<()> {
        entries.chunks(MAX_VALUES).try_for_each(|batch| {
            let each: Vec<_> =
                batch.iter().flat_map(|(key, value)| [key.as_bytes(), value].map(with_length)).collect();
            self.ask(&[&[MULTI_SET], &(batch.len() as u64).to_ne_bytes(), &each.concat()]).map(|[]| ())
        })
    }

    fn append(&mut self, key: &str, bytes: &[u8]) -> Result<()> {
        self.ask(&[&[APPEND], &with_length(key.as_bytes()), &with_length(bytes)]).map(|[]| ())
    }

    fn wait(&mut self, keys: &[String], backoff: &PollBackoff) -> Result<bool> {
        for batch in keys.chunks(MAX_KEYS) {
            let [] = self.ask(&[&[WAIT], &key_list(batch)])?;
            let is_ready = self.end_wait(backoff)?;
            self.stream.limit_reads(self.timeout).map_err(|cause| self.failure(&cause))?;
            if !is_ready {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn pause(&mut self, time: Duration) -> Result<()> {
        thread::sleep(time);
        Ok(())
    }
}
