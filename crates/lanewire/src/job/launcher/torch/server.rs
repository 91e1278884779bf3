//! The store that rank 0 serves for one exchange, if nothing else listens on `MASTER_PORT`. It supports only
//! the requests that the other ranks make, and runs on rank 0's thread while that waits.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    rc::Rc,
    time::Duration,
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{
    requests::{self, Served, Values},
    store::{Master, Store, with_length},
};
use crate::{
    error::{Error, Result},
    os::{
        is_descriptor_limit,
        socket::{Socket, would_block},
    },
};

/// Anyone may connect, so the memory that a client can make this process hold is bounded.
const MAX_REQUEST: usize = 2048;
/// How many connections and values are allowed beyond those that the ranks need.
const SPARE: usize = 256;

#[derive(Default)]
pub struct Server {
    listener: Option<Socket>,
    clients: Vec<AcceptedClient>,
    values: Values,
    ranks: usize,
    /// The one key that clients may append to.
    roll: String,
}

struct AcceptedClient {
    socket: Socket,
    unread: Vec<u8>,
    /// The answer being written, and how many of its bytes have been written.
    answer: Option<(Rc<[u8]>, usize)>,
    has_sent_request: bool,
}

impl Server {
    /// `None` if the port is taken.
    pub fn listen(master: &Master, ranks: usize) -> Result<Option<Self>> {
        // A host name may resolve to loopback here and to another address on other hosts, so for a name,
        // listen on all addresses.
        let given = if master.host == "localhost" { "127.0.0.1" } else { &master.host };
        let all = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
        let mut failure = io::ErrorKind::AddrNotAvailable.into();
        for ip in given.parse().into_iter().chain(all) {
            match Socket::listen_tcp(SocketAddr::new(ip, master.port)) {
                Ok(socket) => return Ok(Some(Self { listener: Some(socket), ranks, ..Self::default() })),
                Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => return Ok(None),
                Err(cause) => failure = cause,
            }
        }
        Err(Error::system(&format!("open {master}"), &failure))
    }

    fn accept(&mut self) -> Result<()> {
        let Some(listener) = &self.listener else { return Ok(()) };
        for _ in 0..SPARE {
            match listener.accept() {
                Ok(socket) => self.clients.push(AcceptedClient {
                    socket,
                    unread: Vec::new(),
                    answer: None,
                    has_sent_request: false,
                }),
                Err(cause) if is_descriptor_limit(&cause) => {
                    return Err(Error::system("accept a rank", &cause));
                }
                Err(_) => break,
            }
            if self.clients.len() > self.ranks + SPARE {
                let silent = self.clients.iter().position(|client| !client.has_sent_request);
                self.clients.remove(silent.unwrap_or_default());
            }
        }
        Ok(())
    }
}

impl Store for Server {
    fn set(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.values.insert(key.into(), with_length(value).into());
        Ok(())
    }

    fn has(&mut self, key: &str) -> Result<bool> {
        Ok(self.values.contains_key(key.as_bytes()))
    }

    fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.values.get(key.as_bytes()).map(|value| value[size_of::<u64>()..].to_vec()))
    }

    fn append(&mut self, key: &str, bytes: &[u8]) -> Result<()> {
        self.roll = key.into();
        let old = self.get(key)?.unwrap_or_default();
        self.set(key, &[&old, bytes].concat())
    }

    fn pause(&mut self, time: Duration) -> Result<()> {
        let (values, most_values, roll) = (&mut self.values, 2 * self.ranks + SPARE, &self.roll);
        // Clients may be waiting for keys that have been set since the last pause.
        self.clients.retain_mut(|client| {
            client.unread.is_empty() || client.execute(values, most_values, roll).is_some()
        });
        let wanted =
            |client: &AcceptedClient| if client.answer.is_some() { PollFlags::OUT } else { PollFlags::IN };
        let clients = self.clients.iter().map(|client| PollFd::new(&client.socket, wanted(client)));
        let listener = self.listener.iter().map(|listener| PollFd::new(listener, PollFlags::IN));
        let mut polled: Vec<_> = clients.chain(listener).collect();
        // A signal only makes the pause shorter.
        let _ = poll(&mut polled, Timespec::try_from(time).ok().as_ref());
        let ready: Vec<_> = polled.iter().map(|polled| !polled.revents().is_empty()).collect();
        let mut ready = ready.into_iter();
        self.clients.retain_mut(|client| {
            ready.next() == Some(false) || client.serve(values, most_values, roll).is_some()
        });
        self.accept()
    }

    fn admit_no_more(&mut self) {
        self.listener = None;
    }
}

impl AcceptedClient {
    /// `None` if the client has disconnected, or does not behave as a rank.
    fn serve(&mut self, values: &mut Values, most_values: usize, roll: &str) -> Option<()> {
        if self.answer.is_none() {
            let mut bytes = [0; MAX_REQUEST];
            match self.socket.read(&mut bytes[self.unread.len()..]) {
                // A request that is too long also ends here, as it leaves no room to read into.
                Ok(0) => return None,
                Ok(count) => self.unread.extend_from_slice(&bytes[..count]),
                Err(cause) => return would_block(&cause).then_some(()),
            }
        }
        self.execute(values, most_values, roll)
    }

    /// Executes the requests that have been read, as far as their answers can be written.
    fn execute(&mut self, values: &mut Values, most_values: usize, roll: &str) -> Option<()> {
        while self.write_answer()? {
            let answer = match requests::serve(&mut self.unread, values, most_values, roll) {
                Served::Done(answer) => answer,
                Served::Incomplete => break,
                Served::Refused => return None,
            };
            (self.answer, self.has_sent_request) = (answer.map(|answer| (answer, 0)), true);
        }
        Some(())
    }

    /// Returns whether the whole answer has been written, or `None` on an error.
    fn write_answer(&mut self) -> Option<bool> {
        if let Some((answer, written)) = &mut self.answer {
            match self.socket.write(&answer[*written..]) {
                Ok(count) => *written += count,
                Err(cause) => would_block(&cause).then_some(())?,
            }
        }
        self.answer.take_if(|(answer, written)| *written == answer.len());
        Some(self.answer.is_none())
    }
}
