//! The networks, what they do to packets, and the faults that a test can inject.

use std::{
    net::{IpAddr, SocketAddr},
    os::fd::RawFd,
    time::Duration,
};

use super::{Event, Object, World};

/// A device drops packets that would wait in its queue for longer than this.
const LONGEST_QUEUE: Duration = Duration::from_millis(3);
/// It marks those that allow it (ECN) from this wait on.
const MARKING_QUEUE: Duration = Duration::from_millis(1);
/// A UDP socket drops packets once it holds this many.
const PORT_QUEUE: usize = 256;

/// One network, which joins all hosts.
#[derive(Clone, Copy, Debug)]
pub struct Network {
    /// The time that a packet takes.
    pub delay: Duration,
    /// Each packet takes up to this much longer, which reorders them.
    pub jitter: Duration,
    /// The share of packets that is lost.
    pub loss: f64,
    /// The share of packets that is duplicated. The copy may arrive much later.
    pub duplication: f64,
    /// Bytes per second that each host can send.
    pub rate: f64,
    /// The MTU that the devices report.
    pub device_mtu: usize,
    /// The real MTU. Longer UDP packets are silently dropped.
    pub path_mtu: usize,
}

impl Default for Network {
    fn default() -> Self {
        let (delay, jitter) = (Duration::from_micros(10), Duration::ZERO);
        Self { delay, jitter, loss: 0.0, duplication: 0.0, rate: 1e9, device_mtu: 1500, path_mtu: 1500 }
    }
}

/// What a network silently drops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// It works.
    Nothing,
    /// As by a firewall.
    Tcp,
    /// As by a firewall.
    Udp,
    /// As by a pulled cable.
    All,
}

/// A fault of a network or a host, which is given by its index.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The network drops this from now on.
    Cut(usize, Cut),
    /// Every TCP connection on the network is reset.
    Reset(usize),
    /// The host's process gets `SIGSTOP`, and `SIGCONT` after this time.
    Stop(usize, Duration),
    /// The host's process is killed, and its kernel closes its sockets.
    Kill(usize),
    /// The host disappears, without closing its connections.
    Unplug(usize),
}

#[derive(Clone)]
pub struct Packet {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub bytes: Vec<u8>,
    pub is_marked: bool,
}

pub fn ip_of(network: usize, host: usize) -> IpAddr {
    let [high, low] = (host as u16 + 1).to_be_bytes();
    [10, network as u8, high, low].into()
}

/// The network and the host of an address.
pub fn place_of(ip: IpAddr) -> (usize, usize) {
    let IpAddr::V4(ip) = ip else { unreachable!("the hosts have only IPv4") };
    let [_, network, high, low] = ip.octets();
    (network.into(), usize::from(u16::from_be_bytes([high, low])) - 1)
}

impl World {
    pub(super) fn is_cut(&self, from: SocketAddr, to: SocketAddr, protocol: Cut) -> bool {
        let ((network, sender), (_, receiver)) = (place_of(from.ip()), place_of(to.ip()));
        [Cut::All, protocol].contains(&self.cuts[network])
            || self.hosts[sender].is_unplugged
            || self.hosts[receiver].is_unplugged
    }

    /// Queues bytes at a device, and gives the time until they have left it.
    pub(super) fn occupy(&mut self, from: SocketAddr, len: usize) -> Duration {
        let (network, host) = place_of(from.ip());
        let busy_until = &mut self.hosts[host].busy_until[network];
        *busy_until =
            self.now.max(*busy_until) + Duration::from_secs_f64(len as f64 / self.networks[network].rate);
        *busy_until - self.now
    }

    pub fn send_packet(&mut self, mut packet: Packet, is_markable: bool) {
        self.record(packet.to, &packet.bytes);
        self.report.packets += 1;
        let ((index, host), len) = (place_of(packet.from.ip()), packet.bytes.len() + 28);
        let network = self.networks[index];
        if self.hosts[host].is_dead || self.hosts[host].busy_until[index] > self.now + LONGEST_QUEUE {
            return;
        }
        packet.is_marked = is_markable && self.hosts[host].busy_until[index] > self.now + MARKING_QUEUE;
        let delay = self.occupy(packet.from, len) + network.delay + self.rng.within(network.jitter);
        if len > network.path_mtu || self.rng.chance(network.loss) {
            return;
        }
        if self.rng.chance(network.duplication) {
            let later = delay + self.rng.within(100 * network.delay);
            self.schedule(later, Event::Packet(packet.clone()));
        }
        self.schedule(delay, Event::Packet(packet));
    }

    pub(super) fn deliver(&mut self, packet: Packet) {
        let (port, host) = (self.bound_at(packet.to, false), place_of(packet.to.ip()).1);
        if !self.is_cut(packet.from, packet.to, Cut::Udp)
            && let Some(Object::Port { queue, peer, .. }) = port.and_then(|port| self.object(port))
            && peer.is_none_or(|peer| peer == packet.from)
            && queue.len() < PORT_QUEUE
        {
            queue.push_back(packet);
            self.wake(host);
        }
    }

    pub(super) fn apply_fault(&mut self, fault: Fault) {
        match fault {
            Fault::Cut(network, cut) => self.cuts[network] = cut,
            Fault::Reset(network) => {
                let is_on = |_, object: &Object| matches!(object, Object::Stream(stream) if place_of(stream.local.ip()).0 == network);
                self.descriptors(is_on).into_iter().for_each(|fd| self.reset(fd));
            }
            Fault::Stop(host, time) => {
                self.hosts[host].stopped_until = self.now + time;
                self.schedule(time, Event::Wake(host));
            }
            Fault::Kill(host) => self.kill(host),
            Fault::Unplug(host) => {
                self.hosts[host].is_unplugged = true;
                self.kill(host);
            }
        }
    }

    fn kill(&mut self, host: usize) {
        let is_socket = |object: &Object| {
            matches!(object, Object::Stream(_) | Object::Listener { .. } | Object::Port { .. })
        };
        self.descriptors(|owner, object| owner == host && is_socket(object))
            .into_iter()
            .for_each(|fd| self.close(fd));
        self.hosts[host].is_dead = true;
        self.wake(host);
    }

    fn descriptors(&self, is_wanted: impl Fn(usize, &Object) -> bool) -> Vec<RawFd> {
        self.objects
            .iter()
            .filter(|(_, (host, object))| is_wanted(*host, object))
            .map(|(&fd, _)| fd)
            .collect()
    }
}
