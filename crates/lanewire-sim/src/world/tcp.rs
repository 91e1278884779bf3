//! TCP as a program sees it: bytes in order, late when packets are lost, with windows, keepalive and resets.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    os::fd::RawFd,
    time::Duration,
};

use super::{Cut, Event, Object, World, place_of};

const SEND_BUFFER: usize = 96 << 10;
const RECEIVE_BUFFER: usize = 128 << 10;
const FLIGHT: usize = 32 << 10;
const TIMEOUT: Duration = Duration::from_millis(200);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(1);
/// A closed socket discards its unsent bytes after this many timeouts.
const ORPHAN_RETRIES: u32 = 8;

pub struct Stream {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// `None` until it has connected.
    peer: Option<RawFd>,
    unsent: Vec<u8>,
    unread: Vec<u8>,
    is_transmitting: bool,
    /// Whether its program has closed it.
    is_closed: bool,
    /// Whether the peer has closed its end, and all its bytes have arrived.
    is_at_end: bool,
    error: Option<ErrorKind>,
    pub retries: u32,
    pub heard_at: Duration,
    keepalive: Duration,
}

impl Stream {
    fn object(local: SocketAddr, remote: SocketAddr, peer: Option<RawFd>, now: Duration) -> Object {
        Object::Stream(Box::new(Self {
            local,
            remote,
            peer,
            unsent: Vec::new(),
            unread: Vec::new(),
            is_transmitting: false,
            is_closed: false,
            is_at_end: false,
            error: None,
            retries: 0,
            heard_at: now,
            keepalive: Duration::ZERO,
        }))
    }

    pub fn is_readable(&self) -> bool {
        !self.unread.is_empty() || self.has_hung_up()
    }

    pub fn has_hung_up(&self) -> bool {
        self.unread.is_empty() && (self.is_at_end || self.is_closed || self.error.is_some())
    }

    pub fn is_writable(&self) -> bool {
        self.peer.is_some() && self.unsent.len() < SEND_BUFFER
    }

    pub fn is_outstanding(&self) -> bool {
        !self.unsent.is_empty()
    }
}

impl World {
    pub fn stream(&mut self, fd: RawFd) -> Option<&mut Stream> {
        if let Object::Stream(stream) = self.object(fd)? { Some(stream) } else { None }
    }

    pub fn dial(&mut self, host: usize, from: SocketAddr, to: SocketAddr) -> RawFd {
        let stream = Stream::object(self.assign_port(host, from), to, None, self.now);
        let fd = self.open(host, stream);
        self.start_transmitting(fd);
        fd
    }

    pub fn write(&mut self, fd: RawFd, bytes: &[u8]) -> io::Result<usize> {
        let stream = self.stream(fd).filter(|stream| !stream.is_closed).ok_or(ErrorKind::BrokenPipe)?;
        stream.error.map_or(Ok(()), Err)?;
        if !stream.is_writable() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let (bytes, to) = (&bytes[..bytes.len().min(SEND_BUFFER - stream.unsent.len())], stream.remote);
        stream.unsent.extend_from_slice(bytes);
        self.record(to, bytes);
        self.report.writes += 1;
        self.start_transmitting(fd);
        Ok(bytes.len())
    }

    pub fn read(&mut self, fd: RawFd, bytes: &mut [u8]) -> io::Result<usize> {
        let stream = self.stream(fd).filter(|stream| !stream.is_closed).ok_or(ErrorKind::ConnectionReset)?;
        let count = bytes.len().min(stream.unread.len());
        bytes[..count].copy_from_slice(&stream.unread[..count]);
        stream.unread.drain(..count);
        match stream.error {
            _ if count != 0 || stream.is_at_end => Ok(count),
            error => Err(error.unwrap_or(ErrorKind::WouldBlock).into()),
        }
    }

    pub fn set_keepalive(&mut self, fd: RawFd, limit: Duration) {
        self.stream(fd).into_iter().for_each(|stream| stream.keepalive = limit);
        self.schedule(limit / 8, Event::Keepalive(fd));
    }

    pub(super) fn keep_alive(&mut self, fd: RawFd) {
        let Some(stream) = self.stream(fd).filter(|stream| stream.error.is_none() && !stream.is_closed)
        else {
            return;
        };
        let Stream { local, remote, peer, heard_at, keepalive, is_transmitting, .. } = *stream;
        let (now, is_cut) = (self.now, self.is_cut(local, remote, Cut::Tcp));
        match is_cut {
            _ if is_transmitting || now - heard_at < keepalive / 2 => {}
            true if now - heard_at >= keepalive => return self.fail(fd, ErrorKind::TimedOut),
            true => {}
            false if !self.is_open(peer) => return self.reset(fd),
            false => self.stream(fd).into_iter().for_each(|stream| stream.heard_at = now),
        }
        self.schedule(keepalive / 8, Event::Keepalive(fd));
    }

    fn is_open(&mut self, fd: Option<RawFd>) -> bool {
        fd.and_then(|fd| self.stream(fd)).is_some_and(|stream| !stream.is_closed && stream.error.is_none())
    }

    fn start_transmitting(&mut self, fd: RawFd) {
        let Some(stream) = self.stream(fd).filter(|stream| !stream.is_transmitting) else { return };
        stream.is_transmitting = true;
        let (local, len) = (stream.local, stream.unsent.len().min(FLIGHT));
        let delay = self.occupy(local, len) + self.networks[place_of(local.ip()).0].delay;
        self.schedule(delay, Event::Transmit(fd));
    }

    /// Delivers or loses a stream's next flight, the bytes that are sent in one go.
    pub(super) fn transmit(&mut self, fd: RawFd) {
        let Some(stream) = self.stream(fd).filter(|stream| stream.error.is_none()) else { return };
        let Stream { local, remote, peer, retries, is_closed, .. } = *stream;
        let (now, network) = (self.now, self.networks[place_of(local.ip()).0]);
        // Fast retransmit repairs most losses within a round trip, so only an eighth of them cost a timeout.
        if self.is_cut(local, remote, Cut::Tcp) || self.rng.chance(network.loss / 8.0) {
            if is_closed && retries >= ORPHAN_RETRIES {
                return drop(self.objects.remove(&fd));
            }
            self.stream(fd).into_iter().for_each(|stream| stream.retries += 1);
            return self.schedule(LONGEST_TIMEOUT.min(TIMEOUT * (1 << retries.min(8))), Event::Transmit(fd));
        }
        let Some(peer) = peer else { return self.connect(fd, local, remote) };
        let Some(other) = self.stream(peer).filter(|other| !other.is_closed && other.error.is_none()) else {
            return self.reset(fd);
        };
        let room = (RECEIVE_BUFFER - other.unread.len()).min(FLIGHT);
        // A flight sometimes ends at a random byte, as segments do.
        let most = if self.rng.chance(0.1) { self.rng.below(room + 1) } else { room };
        let Some(stream) = self.stream(fd) else { return };
        let flight: Vec<_> = stream.unsent.drain(..most.min(stream.unsent.len())).collect();
        let is_drained = stream.unsent.is_empty();
        (stream.retries, stream.heard_at, stream.is_transmitting) = (0, now, room == 0);
        if let Some(other) = self.stream(peer) {
            other.unread.extend_from_slice(&flight);
            (other.heard_at, other.is_at_end) = (now, is_closed && is_drained);
        }
        match is_drained {
            true if is_closed => drop(self.objects.remove(&fd)),
            _ if room == 0 => self.schedule(TIMEOUT / 20, Event::Transmit(fd)),
            true => {}
            false => self.start_transmitting(fd),
        }
        [local, remote].into_iter().for_each(|address| self.wake(place_of(address.ip()).1));
    }

    fn connect(&mut self, fd: RawFd, local: SocketAddr, remote: SocketAddr) {
        let Some(listener) = self.bound_at(remote, true) else {
            return self.fail(fd, ErrorKind::ConnectionRefused);
        };
        let (now, host) = (self.now, place_of(remote.ip()).1);
        let accepted = self.open(host, Stream::object(remote, local, Some(fd), now));
        if let Some(Object::Listener { backlog, .. }) = self.object(listener) {
            backlog.push_back(accepted);
        }
        if let Some(stream) = self.stream(fd) {
            (stream.peer, stream.retries, stream.heard_at, stream.is_transmitting) =
                (Some(accepted), 0, now, false);
        }
        self.report.connections += 1;
        [host, place_of(local.ip()).1].into_iter().for_each(|host| self.wake(host));
    }

    pub(super) fn close_stream(&mut self, fd: RawFd) {
        let Some(stream) = self.stream(fd).filter(|stream| !stream.is_closed) else { return };
        let Stream { local, remote, peer, error, .. } = *stream;
        stream.is_closed = true;
        if error.is_none() && peer.is_some() && stream.unread.is_empty() {
            return self.start_transmitting(fd);
        }
        // With a byte unread, the kernel resets the connection and drops what it had accepted.
        self.objects.remove(&fd);
        peer.filter(|_| !self.is_cut(local, remote, Cut::Tcp)).into_iter().for_each(|peer| self.reset(peer));
    }

    /// Resets this end, and the other too unless the network is cut.
    pub(super) fn reset(&mut self, fd: RawFd) {
        let Some(&mut Stream { local, remote, peer, .. }) = self.stream(fd) else { return };
        let peer = peer.filter(|_| !self.is_cut(local, remote, Cut::Tcp));
        peer.into_iter().chain([fd]).for_each(|fd| self.fail(fd, ErrorKind::ConnectionReset));
    }

    fn fail(&mut self, fd: RawFd, error: ErrorKind) {
        let Some(stream) = self.stream(fd) else { return };
        let host = place_of(stream.local.ip()).1;
        (stream.error, stream.unsent) = (stream.error.or(Some(error)), Vec::new());
        if stream.is_closed {
            self.objects.remove(&fd);
        }
        self.wake(host);
    }
}
