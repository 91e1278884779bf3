//! What this host is called, how to tell it from others, and which network devices it has.
#![allow(unsafe_code)]

use std::{
    ffi::CStr,
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    os::unix::fs::MetadataExt,
};

use blake2::{Blake2s256, Digest};
use if_addrs::IfAddr;
use ipnet::IpNet;

pub use super::verbs::ports as rdma_ports;

/// The identity of a process whose sandbox hides `/proc`. It may be on any host.
pub const UNKNOWN: u32 = 0;

/// One address of a network device that is up.
#[derive(Clone, Debug, Default)]
pub struct Interface {
    pub name: String,
    /// The address's label, such as `eth0:1`, if it has one.
    pub label: Option<String>,
    /// The device's index, which is the scope of its link-local addresses.
    pub index: u32,
    pub network: IpNet,
    pub megabits: Option<u32>,
}

/// Whether an address means something only together with a device, its scope.
pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// `host:pid`.
pub fn process_name() -> String {
    format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), std::process::id())
}

/// A hash of the boot id and the network namespace, which is as far as loopback and abstract Unix sockets
/// reach. Host names play no part. It is only a hint for choosing paths: the handshake decides.
pub fn identity() -> u32 {
    let boot = fs::read("/proc/sys/kernel/random/boot_id");
    let (Ok(boot), Ok(namespace)) = (boot, fs::metadata("/proc/thread-self/ns/net")) else { return UNKNOWN };
    let hash = Blake2s256::new().chain_update(boot).chain_update(namespace.ino().to_le_bytes()).finalize();
    u32::from_le_bytes([hash[0], hash[1], hash[2], hash[3]])
}

pub fn interfaces() -> io::Result<Vec<Interface>> {
    let usable = if_addrs::get_if_addrs()?.into_iter().filter(|found| found.is_loopback() || !is_down(found));
    let interfaces = usable.filter_map(|found| {
        let prefix = match &found.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        // The C library gives an address's label in place of its device's name, which never holds a colon.
        let (name, label) = match found.name.split_once(':') {
            Some((device, _)) => (device.to_owned(), Some(found.name.clone())),
            None => (found.name.clone(), None),
        };
        let network = IpNet::new(found.ip(), prefix).ok()?;
        // A port of a bridge or a bond has a link-local address too, but its master takes the packets.
        if is_link_local(found.ip()) && fs::exists(format!("/sys/class/net/{name}/master")).unwrap_or(false) {
            return None;
        }
        let speed = fs::read_to_string(format!("/sys/class/net/{name}/speed")).unwrap_or_default();
        let megabits = speed.trim().parse().ok().filter(|&speed| speed > 0);
        Some(Interface { name, label, index: found.index.unwrap_or(0), network, megabits })
    });
    Ok(interfaces.collect())
}

// Only `IFF_UP` counts, as a device that was just set up reports no carrier for up to a second.
fn is_down(interface: &if_addrs::Interface) -> bool {
    let Ok(probe) = std::os::unix::net::UnixDatagram::unbound() else { return false };
    // SAFETY: `ifreq` is plain data, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(interface.name.bytes().take(libc::IFNAMSIZ - 1)) {
        *to = from as _;
    }
    // SAFETY: this request fills the `ifru_flags` member of the `ifreq` that it is given.
    unsafe {
        libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(&probe), libc::SIOCGIFFLAGS as _, &raw mut request) == 0
            && i32::from(request.ifr_ifru.ifru_flags) & libc::IFF_UP == 0
    }
}

/// Every network device, also those that are down or have no address.
pub fn device_names() -> Vec<String> {
    let mut names = Vec::new();
    // SAFETY: the list ends with a null name, its names are C strings, and it is freed once, after its use.
    unsafe {
        let list = libc::if_nameindex();
        if !list.is_null() {
            let mut entry = list;
            while !(*entry).if_name.is_null() {
                names.push(CStr::from_ptr((*entry).if_name).to_string_lossy().into_owned());
                entry = entry.add(1);
            }
            libc::if_freenameindex(list);
        }
    }
    names
}

/// The local address from which the kernel would reach `remote`. Nothing is sent.
pub fn route_to(remote: IpAddr) -> io::Result<IpAddr> {
    let any: IpAddr =
        if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let probe =
        UdpSocket::bind((any, 0)).map_err(|cause| super::socket::bind_error((any, 0).into(), cause))?;
    probe.connect((remote, 9))?;
    Ok(probe.local_addr()?.ip())
}
