//! A non-blocking UDP socket that sends and receives whole batches (GSO and GRO), where the kernel can.
//!
//! It makes its own system calls, as those of `quinn-udp` attach control messages to every packet.
#![allow(unsafe_code)]

use std::{
    io::{self, IoSlice},
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd},
    sync::atomic::{AtomicBool, Ordering},
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt},
};
use socket2::{MsgHdr, SockAddr, SockRef};

use super::{
    fork::Descriptor,
    socket::{bind_error, message_header, piece, set_option},
};

/// The most bytes, and the most packets, in one batch.
pub const MAX_BATCH: usize = 65_000;
pub const MAX_SEGMENTS: usize = 64;
/// A buffer of this size holds whatever one call receives.
pub const MAX_ARRIVAL: usize = 64 << 10;
/// The kernel grants at most `net.core.rmem_max` and `wmem_max`.
const BUFFER: usize = 16 << 20;
/// The values of an IP header's ECN field (RFC 3168): ECT(0), and CE.
const MARKABLE: i32 = 0b10;
const MARKED: i32 = 0b11;
/// The room for a control message with a value of at most an `int`.
const CONTROL_LEN: usize = size_of::<libc::cmsghdr>() + size_of::<usize>();

/// A bound UDP socket, which all flows through its address share.
#[derive(Debug)]
pub struct Port {
    descriptor: Descriptor,
    address: SocketAddr,
    can_segment: AtomicBool,
    has_ecn: bool,
    /// Whether the socket keeps its port number when it is disconnected.
    can_connect: bool,
    is_connected: AtomicBool,
}

impl Port {
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let (family, level, discovery) = match address {
            SocketAddr::V4(_) => (AddressFamily::INET, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER),
            SocketAddr::V6(_) => (AddressFamily::INET6, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER),
        };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let bound_to = |address: SocketAddr| -> io::Result<(Descriptor, SocketAddr)> {
            let socket = Descriptor::open(|| Ok(net::socket_with(family, SocketType::DGRAM, flags, None)?))?;
            net::bind(&socket, &address).map_err(|cause| bind_error(address, cause.into()))?;
            let address = net::getsockname(&socket)?.try_into()?;
            Ok((socket, address))
        };
        // Disconnecting releases a port number that the kernel has picked, but not one that was asked for.
        let free = if address.port() == 0 { bound_to(address)?.1 } else { address };
        let ((descriptor, bound), can_connect) = match bound_to(free) {
            Ok(bound) => (bound, true),
            Err(_) => (bound_to(address)?, false),
        };
        // Never fragment, and ignore ICMP: each flow probes its path MTU itself.
        let _ = set_option(&descriptor, level, discovery, libc::IP_PMTUDISC_PROBE);
        let _ = sockopt::set_socket_recv_buffer_size(&descriptor, BUFFER);
        let _ = sockopt::set_socket_send_buffer_size(&descriptor, BUFFER);
        let _ = set_option(&descriptor, libc::SOL_UDP, libc::UDP_GRO, 1);
        let can_segment = set_option(&descriptor, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok().into();
        let reports_marks = if address.is_ipv4() { libc::IP_RECVTOS } else { libc::IPV6_RECVTCLASS };
        let has_ecn = set_option(&descriptor, level, reports_marks, 1).is_ok();
        Ok(Self { address: bound, descriptor, can_segment, has_ecn, can_connect, is_connected: false.into() })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Connects the socket to the only peer that uses it, which spares each packet a route lookup. Packets from others
    /// are refused until [`disconnect`](Self::disconnect) is called.
    pub fn connect(&self, peer: SocketAddr) {
        if self.can_connect && net::connect(self, &peer).is_ok() {
            self.is_connected.store(true, Ordering::Relaxed);
        }
    }

    pub fn disconnect(&self) {
        if self.is_connected.swap(false, Ordering::Relaxed) {
            // Linux cannot refuse this for a UDP socket.
            let _ = net::connect_unspec(self);
        }
    }

    /// Sends `bytes` as datagrams of `stride` bytes each. What cannot be sent is lost. With `is_markable`, routers may mark
    /// the packets of a segmented batch in place of dropping them.
    #[inline]
    pub fn send(&self, to: SocketAddr, bytes: &[u8], stride: usize, is_markable: bool) {
        // A connected socket fails one call for each ICMP error that has come. The packet then goes the other way.
        if bytes.len() <= stride
            && self.is_connected.load(Ordering::Relaxed)
            && net::send(self, bytes, SendFlags::empty()).is_ok()
        {
            return;
        }
        if bytes.len() > stride && self.can_segment.load(Ordering::Relaxed) {
            match self.send_segmented(to, bytes, stride, is_markable).map_err(|cause| cause.raw_os_error()) {
                // The device has no checksum offload, which GSO needs.
                Err(Some(libc::EIO)) => self.can_segment.store(false, Ordering::Relaxed),
                Err(Some(libc::EINVAL)) => {}
                // These report an ICMP error for an earlier packet of a connected socket.
                Err(Some(libc::EMSGSIZE | libc::ECONNREFUSED | libc::EHOSTUNREACH))
                    if self.is_connected.load(Ordering::Relaxed) => {}
                _ => return,
            }
        }
        for datagram in bytes.chunks(stride) {
            let _ = net::sendto(self, datagram, SendFlags::empty(), &to);
        }
    }

    fn send_segmented(
        &self,
        to: SocketAddr,
        bytes: &[u8],
        stride: usize,
        is_markable: bool,
    ) -> io::Result<usize> {
        let (level, name) = self.traffic_class();
        let control = [
            control_message(libc::SOL_UDP, libc::UDP_SEGMENT, &(stride as u16).to_ne_bytes()),
            control_message(level, name, &MARKABLE.to_ne_bytes()),
        ];
        let control = control[..1 + usize::from(is_markable && self.has_ecn)].as_flattened();
        let (to, pieces) = (to.into(), [IoSlice::new(bytes)]);
        SockRef::from(self)
            .sendmsg(&MsgHdr::new().with_addr(&to).with_buffers(&pieces).with_control(control), 0)
    }

    /// The level and the type of the control message that holds the ECN field.
    fn traffic_class(&self) -> (i32, i32) {
        match self.address {
            SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_TOS),
            SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
        }
    }

    /// Like [`receive`](Self::receive), and also says whether a router has marked the packets as having met congestion.
    pub fn receive_with_mark(&self, buffer: &mut [u8]) -> Option<(SocketAddr, usize, bool)> {
        // The kernel reports the stride of coalesced packets too.
        let (pieces, mut control) =
            ([piece(buffer.as_mut_ptr(), buffer.len())], [0usize; 2 * CONTROL_LEN / size_of::<usize>()]);
        let mut header = message_header(&pieces);
        (header.msg_control, header.msg_controllen) =
            (control.as_mut_ptr().cast(), size_of_val(&control) as _);
        // SAFETY: the header names only the buffer, `control` and the address's storage, each with its length. The call
        // gives the length of the address that it has written.
        let mut read = || unsafe {
            SockAddr::try_init(|address, address_len| {
                (header.msg_name, header.msg_namelen) = (address.cast(), *address_len);
                let len = libc::recvmsg(self.as_fd().as_raw_fd(), &mut header, 0);
                *address_len = header.msg_namelen;
                usize::try_from(len).map_err(|_| io::Error::last_os_error())
            })
        };
        let (len, from) = match read() {
            Err(cause) if cause.raw_os_error() != Some(libc::EAGAIN) => read(),
            outcome => outcome,
        }
        .ok()?;
        let mut class = 0;
        // The value of a truncated control message may lie past the end of `control`.
        if header.msg_flags & libc::MSG_CTRUNC != 0 {
            header.msg_controllen = 0;
        }
        // SAFETY: the header covers only whole control messages, which the kernel has written aligned into `control`.
        // IPv4's class is a byte, and IPv6's an `int`.
        unsafe {
            let mut next = libc::CMSG_FIRSTHDR(&header);
            while !next.is_null() {
                if ((*next).cmsg_level, (*next).cmsg_type) == self.traffic_class() {
                    let value = libc::CMSG_DATA(next);
                    class =
                        if self.address.is_ipv4() { value.read().into() } else { value.cast::<i32>().read() };
                }
                next = libc::CMSG_NXTHDR(&header, next);
            }
        }
        Some((from.as_socket()?, len, class & MARKED == MARKED))
    }

    /// Reads one datagram, or several from one sender that GRO has coalesced. `None` if there is none.
    #[inline(always)]
    pub fn receive(&self, buffer: &mut [u8]) -> Option<(SocketAddr, usize)> {
        let (len, _, from) = match net::recvfrom(self, &mut *buffer, RecvFlags::empty()) {
            Err(Errno::AGAIN) => return None,
            // An ICMP error is reported once, ahead of the packets that wait.
            Err(_) => net::recvfrom(self, buffer, RecvFlags::empty()).ok()?,
            Ok(received) => received,
        };
        Some((from?.try_into().ok()?, len))
    }
}

#[inline(always)]
fn control_message(level: i32, name: i32, value: &[u8]) -> [u8; CONTROL_LEN] {
    let (mut message, mut at) = ([0; CONTROL_LEN], 0);
    let len = size_of::<libc::cmsghdr>() + value.len();
    for field in [&len.to_ne_bytes()[..], &level.to_ne_bytes(), &name.to_ne_bytes(), value] {
        message[at..][..field.len()].copy_from_slice(field);
        at += field.len();
    }
    message
}

super::as_fd!(Port: descriptor);

#[cfg(all(test, not(loom)))]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    fn next(port: &Port) -> (SocketAddr, u8) {
        let (mut bytes, watchdog) = ([0; 8], Timespec { tv_sec: 60, tv_nsec: 0 });
        assert_eq!(poll(&mut [PollFd::new(port, PollFlags::IN)], Some(&watchdog)), Ok(1));
        (port.receive(&mut bytes).unwrap().0, bytes[0])
    }

    #[test]
    fn a_port_hears_everybody_again_at_its_address_once_it_is_disconnected() {
        let [port, peer, other] = [(); 3].map(|()| Port::open(([127, 0, 0, 1], 0).into()).unwrap());
        port.connect(peer.address());
        port.send(peer.address(), &[1], 1, false);
        assert_eq!(next(&peer), (port.address(), 1));
        peer.send(port.address(), &[2], 1, false);
        assert_eq!(next(&port), (peer.address(), 2));
        port.disconnect();
        other.send(port.address(), &[3], 1, false);
        assert_eq!(next(&port), (other.address(), 3));
        port.send(other.address(), &[4], 1, false);
        assert_eq!(next(&other), (port.address(), 4));
    }
}
