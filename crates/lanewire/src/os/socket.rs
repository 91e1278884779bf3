//! Non-blocking stream sockets, TCP and Unix, that never raise `SIGPIPE`.
#![allow(unsafe_code)]

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::{self, MaybeUninit},
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::{FdFlags, fcntl_setfd},
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
        sockopt,
    },
};
use socket2::SockRef;

use super::fork::Descriptor;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 4096;
const NO_FREE_PORT: &str = "the local ports are used up (net.ipv4.ip_local_port_range)";
/// The path MTU that is assumed where the kernel does not tell it.
const USUAL_MTU: usize = 1500;

#[derive(Debug)]
pub struct Socket(Descriptor);

/// What the kernel knows of a TCP connection's health.
#[derive(Default)]
pub struct Health {
    /// Whether any written byte is still unacknowledged by the peer's kernel.
    pub outstanding: bool,
    /// Whether retransmissions or probes have gone unanswered.
    pub is_unanswered: bool,
    /// The time since the peer's kernel last acknowledged anything.
    pub unheard_for: Duration,
    pub round_trip: Duration,
    /// The path MTU, as far as the kernel knows it.
    pub mtu: usize,
}

impl Socket {
    fn new(family: AddressFamily) -> io::Result<Self> {
        Descriptor::open(|| Ok(net::socket_with(family, SocketType::STREAM, FLAGS, None)?)).map(Self)
    }

    fn for_ip(ip: IpAddr) -> io::Result<Self> {
        Self::new(if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })
    }

    /// A reserve descriptor, to be closed when the process runs out of them.
    pub fn spare() -> io::Result<Self> {
        Self::new(AddressFamily::UNIX)
    }

    /// A netlink socket that gets a message whenever a network device or an address changes.
    pub fn watch_devices() -> io::Result<Self> {
        let open = || Ok(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, FLAGS, None)?);
        let (socket, groups) = (
            Self(Descriptor::open(open)?),
            libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR,
        );
        net::bind(&socket, &net::netlink::SocketAddrNetlink::new(0, groups as u32))?;
        Ok(socket)
    }

    /// Two Unix sockets that are connected to each other.
    pub fn pair() -> io::Result<(Self, Self)> {
        let mut other = None;
        let one = Descriptor::open(|| {
            let (one, second) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
            other = Some(second);
            Ok(one)
        })?;
        Ok((Self(one), Self::adopt(other.expect("the pair was made"))?))
    }

    /// Takes over a socket that a peer has passed.
    pub fn adopt(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Descriptor::open(|| Ok(socket)).map(Self)
    }

    /// Takes over a socket that a launcher left open for this process. Only the first call in a process can
    /// succeed.
    pub fn inherited(fd: RawFd) -> io::Result<Self> {
        static TAKEN: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if TAKEN.swap(true, std::sync::atomic::Ordering::Relaxed) {
            return Err(io::Error::other("this process has joined its job already"));
        }
        Descriptor::open(|| {
            // SAFETY: duplicating a descriptor touches no memory, and fails cleanly for a closed one.
            let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) };
            if copy < 0 {
                return Err(io::Error::last_os_error());
            }
            // SAFETY: the copy was just made, so nothing else owns it; the original is open, as it was copied.
            let (copy, original) = unsafe { (OwnedFd::from_raw_fd(copy), BorrowedFd::borrow_raw(fd)) };
            sockopt::socket_type(&copy)?;
            fcntl_setfd(original, FdFlags::CLOEXEC)?;
            Ok(copy)
        })
        .map(Self)
    }

    /// Listens on an address. The unspecified IPv6 address takes IPv4 too.
    pub fn listen_tcp(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::for_ip(address.ip())?;
        let _ = sockopt::set_socket_reuseaddr(&socket, true);
        if address.is_ipv6() {
            let _ = sockopt::set_ipv6_v6only(&socket, !address.ip().is_unspecified());
            // A new IPv6 address cannot be bound during its first second or two otherwise.
            let _ = sockopt::set_ipv6_freebind(&socket, true);
        }
        net::bind(&socket, &address)
            .and_then(|()| net::listen(&socket, BACKLOG))
            .map_err(|cause| bind_error(address, cause.into()))?;
        Ok(socket)
    }

    /// Listens on an abstract name, which vanishes with its process.
    pub fn listen_unix(name: &str) -> io::Result<Self> {
        let socket = Self::new(AddressFamily::UNIX)?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        net::listen(&socket, BACKLOG)?;
        Ok(socket)
    }

    /// Starts to connect. Until that ends, writes would block; if it fails, they give its error.
    pub fn dial_tcp(from: Option<IpAddr>, to: SocketAddr) -> io::Result<Self> {
        let socket = Self::for_ip(to.ip())?;
        if let Some(from) = from {
            // Choosing the port at `connect` lets connections to different peers share it.
            let _ = set_option(&socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
            let from = SocketAddr::new(from, 0);
            net::bind(&socket, &from).map_err(|cause| bind_error(from, cause.into()))?;
        }
        match net::connect(&socket, &to) {
            Ok(()) | Err(rustix::io::Errno::INPROGRESS) => Ok(socket),
            Err(rustix::io::Errno::ADDRNOTAVAIL) => Err(io::Error::new(
                io::ErrorKind::AddrNotAvailable,
                format!("{NO_FREE_PORT}, or the local address is not ready yet"),
            )),
            Err(error) => Err(error.into()),
        }
    }

    pub fn dial_unix(name: &str) -> io::Result<Self> {
        let socket = Self::new(AddressFamily::UNIX)?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(socket)
    }

    pub fn accept(&self) -> io::Result<Self> {
        Descriptor::open(|| Ok(net::accept_with(self, FLAGS)?)).map(Self)
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        SockRef::from(self).local_addr().ok()?.as_socket().map(canonical)
    }

    pub fn peer_address(&self) -> Option<SocketAddr> {
        SockRef::from(self).peer_addr().ok()?.as_socket().map(canonical)
    }

    pub fn has_hung_up(&self) -> bool {
        match net::recv(self, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((count, _)) => count == 0,
            Err(error) => error != rustix::io::Errno::AGAIN,
        }
    }

    pub fn shut_down_writing(&self) {
        let _ = net::shutdown(self, net::Shutdown::Write);
    }

    /// Whether the other end will write no more, even if there is still something to read.
    pub fn is_shut_down(&self) -> bool {
        let mut asked = [PollFd::new(self, PollFlags::RDHUP)];
        rustix::io::retry_on_intr(|| poll(&mut asked, Some(&Timespec::default()))) != Ok(0)
    }

    #[inline]
    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(self, bytes, SendFlags::NOSIGNAL)?)
    }

    #[inline]
    pub fn read(&self, bytes: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(self, bytes, RecvFlags::empty())?.0)
    }

    /// # Safety
    /// Each piece must be readable.
    pub unsafe fn write_pieces(&self, pieces: &[libc::iovec]) -> io::Result<usize> {
        let header = message_header(pieces);
        // SAFETY: the header lists only the caller's readable pieces.
        counted(unsafe { libc::sendmsg(self.as_fd().as_raw_fd(), &header, libc::MSG_NOSIGNAL) })
    }

    /// # Safety
    /// Each piece must be writable.
    pub unsafe fn read_pieces(&self, pieces: &[libc::iovec]) -> io::Result<usize> {
        let mut header = message_header(pieces);
        // SAFETY: the header lists only the caller's writable pieces.
        counted(unsafe { libc::recvmsg(self.as_fd().as_raw_fd(), &mut header, 0) })
    }

    pub fn write_with_file(&self, bytes: &[u8], file: BorrowedFd<'_>) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, files) = (SendAncillaryBuffer::new(&mut space), [file]);
        control.push(SendAncillaryMessage::ScmRights(&files));
        Ok(net::sendmsg(self, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
    }

    /// Also returns any descriptor that came with the bytes (`SCM_RIGHTS`), or why it could not be received.
    pub fn read_with_file(&self, bytes: &mut [u8]) -> io::Result<(usize, Option<io::Result<OwnedFd>>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let got = net::recvmsg(self, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let lost = got.flags.contains(ReturnFlags::CTRUNC).then(|| Err(rustix::io::Errno::MFILE.into()));
        Ok((got.bytes, file.map(Ok).or(lost)))
    }

    /// Makes an idle TCP connection fail within `timeout` if it is cut off. Returns the seconds of silence
    /// that end the connection, and the seconds between probes.
    fn keep_alive(&self, timeout: Duration) -> (u64, u64) {
        // The kernel counts whole seconds, and its timers may run an eighth late.
        let seconds = (timeout.as_secs() * 4 / 5).clamp(2, 32_767);
        let interval = (seconds / 8).max(1);
        let probes = seconds / 2 / interval;
        let _ = sockopt::set_tcp_keepidle(self, Duration::from_secs(seconds - probes * interval));
        let _ = sockopt::set_tcp_keepintvl(self, Duration::from_secs(interval));
        let _ = sockopt::set_tcp_keepcnt(self, probes as u32);
        if let Err(cause) = sockopt::set_socket_keepalive(self, true) {
            super::log!(
                warn,
                "an idle peer that is cut off will go unnoticed, as keepalive is refused: {cause}"
            );
        }
        (seconds, interval)
    }

    /// Makes a TCP connection fail within `timeout` if it is cut off, idle or not. This uses
    /// `TCP_USER_TIMEOUT`, which also fires on the closed window of a stopped peer. It is safe only for a
    /// handshake, which sends too little to close the window.
    pub fn watch_handshake(&self, timeout: Duration) {
        let (seconds, _) = self.keep_alive(timeout);
        let _ = sockopt::set_tcp_user_timeout(self, seconds as u32 * 1000);
    }

    /// Prepares a TCP connection for small messages, and to fail within `timeout` if it is idle and cut off.
    /// It does without each option that a sandbox or an old kernel refuses.
    pub fn tune(&self, timeout: Duration, unsent_limit: usize) {
        const TCP_RTO_MAX_MS: i32 = 44;
        let (_, interval) = self.keep_alive(timeout);
        // Clear the handshake's `TCP_USER_TIMEOUT`, which would also fire on the closed window of a stopped
        // peer.
        let _ = sockopt::set_tcp_user_timeout(self, 0);
        let _ = sockopt::set_tcp_nodelay(self, true);
        // Use Reno on loopback: nothing is congested there, and an algorithm that paces only costs timers.
        if self.peer_address().is_some_and(|peer| peer.ip().is_loopback()) {
            let _ = sockopt::set_tcp_congestion(self, "reno");
        }
        let _ = set_option(self, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, unsent_limit as i32);
        let _ = set_option(self, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, (interval.min(120) * 1000) as i32);
    }

    /// Whether its congestion control paces packets with a timer, as BBR does.
    pub fn is_paced(&self) -> bool {
        sockopt::tcp_congestion(self).is_ok_and(|name| name.starts_with("bbr"))
    }

    /// What the kernel does not tell, as gVisor does not, reads as healthy.
    pub fn health(&self) -> Health {
        // SAFETY: `tcp_info` is plain data, for which zeros are valid.
        let mut info: libc::tcp_info = unsafe { mem::zeroed() };
        let (fd, mut size) = (self.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
        // SAFETY: the call writes at most `size` bytes.
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut size) };
        Health {
            outstanding: super::exit::unacknowledged_bytes(self.as_fd())
                .map_or(info.tcpi_unacked != 0 || info.tcpi_probes != 0, |count| count != 0),
            is_unanswered: info.tcpi_retransmits > 0 || info.tcpi_probes > 1,
            unheard_for: Duration::from_millis(info.tcpi_last_ack_recv.into()),
            round_trip: Duration::from_micros(info.tcpi_rtt.into()),
            mtu: if info.tcpi_pmtu == 0 { USUAL_MTU } else { info.tcpi_pmtu as usize },
        }
    }
}

/// Names the cause if the kernel was to pick a port, and had none left.
pub(super) fn bind_error(address: SocketAddr, cause: io::Error) -> io::Error {
    match cause.kind() {
        kind @ io::ErrorKind::AddrInUse if address.port() == 0 => io::Error::new(kind, NO_FREE_PORT),
        _ => cause,
    }
}

pub(super) fn set_option(socket: impl AsFd, level: i32, name: i32, value: i32) -> io::Result<()> {
    let (fd, size) = (socket.as_fd().as_raw_fd(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the call reads `size` bytes of `value`.
    counted(unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), size) } as isize).map(drop)
}

super::as_fd!(Socket: 0);

/// The most pieces that one vectored call takes.
pub const MAX_PIECES: usize = 1024;

pub fn piece(start: *const u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len }
}

#[inline]
pub fn would_block(error: &io::Error) -> bool {
    // Every idle poll comes here, and finding an error's kind takes a call and a jump table.
    error.raw_os_error() == Some(libc::EAGAIN)
        || matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

/// Whether the error is a shortage that ends as other sockets are read: of a listener's backlog, of socket
/// buffers, or of the descriptors that one user's processes may have in flight.
pub fn is_congested(error: &io::Error) -> bool {
    would_block(error) || matches!(error.raw_os_error(), Some(libc::ETOOMANYREFS | libc::ENOBUFS))
}

fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

pub(super) fn message_header(pieces: &[libc::iovec]) -> libc::msghdr {
    // SAFETY: `msghdr` is plain data, for which zeros are valid.
    let mut header: libc::msghdr = unsafe { mem::zeroed() };
    header.msg_iov = pieces.as_ptr().cast_mut();
    header.msg_iovlen = pieces.len() as _;
    header
}

fn counted(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
