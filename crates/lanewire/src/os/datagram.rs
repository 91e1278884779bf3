//! A non-blocking UDP socket that sends and receives whole batches, where the kernel can.
#![allow(unsafe_code)]

use std::{
    io::{self, IoSlice},
    mem,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::atomic::{AtomicBool, Ordering},
};

use rustix::net::{
    self, AddressFamily, SendFlags, SocketAddrAny, SocketFlags, SocketType, addr::SocketAddrStorage, sockopt,
};
use socket2::{MsgHdr, SockRef};

use super::{
    fork::Descriptor,
    socket::{piece, set_option},
};

/// The most bytes, and the most packets, in one batch.
pub const MAX_BATCH: usize = 65_000;
pub const MAX_SEGMENTS: usize = 64;
/// A buffer of this size holds whatever one call receives.
pub const MAX_ARRIVAL: usize = 64 << 10;
/// The kernel grants at most `net.core.rmem_max` and `wmem_max`.
const BUFFER: usize = 16 << 20;

#[derive(Debug)]
pub struct Port {
    descriptor: Descriptor,
    address: SocketAddr,
    can_segment: AtomicBool,
}

/// Datagrams of `stride` bytes each, of which the last may be shorter.
pub struct Arrival {
    pub from: SocketAddr,
    pub len: usize,
    pub stride: usize,
}

/// A control message that holds one number.
#[repr(C)]
struct Control<T> {
    head: libc::cmsghdr,
    value: T,
}

impl Port {
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let (family, level, discovery) = match address {
            SocketAddr::V4(_) => (AddressFamily::INET, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER),
            SocketAddr::V6(_) => (AddressFamily::INET6, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER),
        };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let descriptor = Descriptor::open(|| Ok(net::socket_with(family, SocketType::DGRAM, flags, None)?))?;
        net::bind(&descriptor, &address)?;
        // Never fragment, and believe no ICMP: flows find their path's size themselves.
        set_option(&descriptor, level, discovery, libc::IP_PMTUDISC_PROBE)?;
        sockopt::set_socket_recv_buffer_size(&descriptor, BUFFER)?;
        sockopt::set_socket_send_buffer_size(&descriptor, BUFFER)?;
        let _ = set_option(&descriptor, libc::SOL_UDP, libc::UDP_GRO, 1);
        let can_segment = set_option(&descriptor, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok().into();
        Ok(Self { address: net::getsockname(&descriptor)?.try_into()?, descriptor, can_segment })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Sends `bytes` as datagrams of `stride` bytes each. What cannot be sent is lost.
    #[inline]
    pub fn send(&self, to: SocketAddr, bytes: &[u8], stride: usize) {
        if bytes.len() > stride && self.can_segment.load(Ordering::Relaxed) {
            match self.send_segmented(to, bytes, stride).map_err(|cause| cause.raw_os_error()) {
                // The device cannot compute checksums.
                Err(Some(libc::EIO)) => self.can_segment.store(false, Ordering::Relaxed),
                Err(Some(libc::EINVAL)) => {}
                _ => return,
            }
        }
        for datagram in bytes.chunks(stride) {
            let _ = net::sendto(self, datagram, SendFlags::empty(), &to);
        }
    }

    fn send_segmented(&self, to: SocketAddr, bytes: &[u8], stride: usize) -> io::Result<usize> {
        let len = size_of::<libc::cmsghdr>() + size_of::<u16>();
        let mut control = [0; size_of::<Control<u16>>()];
        let fields: [&[u8]; 4] = [
            &len.to_ne_bytes(),
            &libc::SOL_UDP.to_ne_bytes(),
            &libc::UDP_SEGMENT.to_ne_bytes(),
            &(stride as u16).to_ne_bytes(),
        ];
        control.iter_mut().zip(fields.into_iter().flatten()).for_each(|(place, &byte)| *place = byte);
        let (to, pieces) = (to.into(), [IoSlice::new(bytes)]);
        SockRef::from(self)
            .sendmsg(&MsgHdr::new().with_addr(&to).with_buffers(&pieces).with_control(&control), 0)
    }

    /// `None` if nothing has come.
    #[inline]
    pub fn receive(&self, buffer: &mut [u8]) -> Option<Arrival> {
        // SAFETY: all three are plain data, for which zeros are valid.
        let (mut header, mut from, mut control): (libc::msghdr, SocketAddrStorage, Control<libc::c_int>) =
            unsafe { mem::zeroed() };
        let mut piece = piece(buffer.as_mut_ptr(), buffer.len());
        (header.msg_name, header.msg_namelen) = ((&raw mut from).cast(), size_of_val(&from) as _);
        (header.msg_iov, header.msg_iovlen) = (&raw mut piece, 1);
        (header.msg_control, header.msg_controllen) = ((&raw mut control).cast(), size_of_val(&control) as _);
        // SAFETY: the header lists only the buffer and the variables above, each with its size.
        let len = usize::try_from(unsafe { libc::recvmsg(self.as_fd().as_raw_fd(), &mut header, 0) }).ok()?;
        // SAFETY: the kernel has written an address of this length.
        let from = unsafe { SocketAddrAny::read(&from, header.msg_namelen) }.try_into().ok()?;
        let is_batch = (control.head.cmsg_level, control.head.cmsg_type) == (libc::SOL_UDP, libc::UDP_GRO);
        Some(Arrival { from, len, stride: if is_batch { control.value as usize } else { len }.max(1) })
    }
}

impl AsFd for Port {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
