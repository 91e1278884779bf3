//! What this process offers: its resources after the settings have filtered them.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;

use super::ports::{Ports, find_ports, name_order, names_port, port_name};
use crate::{
    config::Config,
    error::{Error, ErrorKind, Result},
    os::{
        barrier,
        host::{self, Interface},
        verbs::{FoundPort, place_on_host},
    },
    redaction::HIDDEN,
    transport::{Resource, Transport, TransportSet},
};

/// A dial tries each of the peer's link-local addresses on each device that has one, so their number is limited.
pub(super) const MAX_LINK_LOCAL: usize = 4;

/// The settings, devices and identity of this process, as wireup uses them.
#[derive(Clone)]
pub struct LocalResources {
    pub config: Config,
    /// `host:pid`, for messages.
    pub name: String,
    pub host: u32,
    pub has_heavy_barrier: bool,
    /// The allowed resources, the cheapest first.
    pub resources: Vec<Resource>,
    /// The allowed devices as TCP resources, which carry handshakes even where TCP is off.
    pub devices: Vec<Resource>,
    /// The allowed link-local IPv6 addresses, which are not among the `devices`, as they are only a last resort.
    pub link_local: Vec<Interface>,
    /// Every address of this host, allowed or not.
    pub interfaces: Vec<Interface>,
    pub ports: Ports,
    /// Whether `LANEWIRE_DEVICES` lists nothing but RDMA ports. Handshakes may then use any network device.
    names_only_ports: bool,
}

impl LocalResources {
    pub fn discover(config: Config) -> Result<Self> {
        let interfaces =
            host::interfaces().map_err(|cause| Error::system("list the network devices", &cause))?;
        let needs_ports = config.transports.allows(Transport::Verbs) || !config.devices.is_all();
        let (found, ports) = match if needs_ports { find_ports(&config) } else { Ok(Vec::new()) } {
            Ok(found) => {
                let ports = Ports::choose(&config, &found, &interfaces);
                (found, ports)
            }
            Err(cause) => (Vec::new(), Ports::refused(format!("the RDMA ports cannot be listed: {cause}"))),
        };
        check_device_names(&config, &interfaces, &host::device_names(), &found)?;
        // Register for `membarrier` first: that is slow once there are other threads, and libibverbs may
        // start some.
        let has_heavy_barrier = barrier::register();
        let (name, ports) = (host::process_name(), ports.check_drivers().rotate_ties(place_on_host()));
        let local = Self::new(config, name, host::identity(), interfaces, &found, ports);
        local.check_reach().map(|()| Self { has_heavy_barrier, ..local })
    }

    /// Fails if the settings ask for network transports, but leave no usable path to another worker.
    fn check_reach(&self) -> Result<()> {
        let allows = |transport| self.config.transports.allows(transport);
        let text = match (
            allows(Transport::Verbs),
            Transport::ALL.into_iter().any(|it| it.needs_only_a_handshake() && allows(it)),
        ) {
            _ if allows(Transport::Shm) || self.ips().chain(self.link_local_ips()).next().is_some() => {
                return Ok(());
            }
            (false, false) => return Ok(()),
            // Verbs is allowed only because it was not excluded.
            (true, false) if self.config.transports.0.excludes => return Ok(()),
            (true, _) if !self.has_network() => {
                format!("verbs cannot be used, and {}: {}", self.why_no_sockets(), self.ports.why_unusable())
            }
            _ => format!(
                "LANEWIRE_DEVICES={} leaves tcp and udp no device that is up and has an address",
                self.config.devices
            ),
        };
        Err(Error::new(ErrorKind::Config, text))
    }

    pub fn new(
        config: Config,
        name: String,
        host: u32,
        interfaces: Vec<Interface>,
        found: &[FoundPort],
        ports: Ports,
    ) -> Self {
        let is_port = |name: &String| found.iter().any(|port| names_port(name, port));
        let names_only_ports = !config.devices.excludes && config.devices.names.iter().all(is_port);
        let (has_heavy_barrier, resources, devices, link_local) = Default::default();
        let mut local = Self {
            config,
            name,
            host,
            has_heavy_barrier,
            resources,
            devices,
            link_local,
            interfaces,
            ports,
            names_only_ports,
        };
        local.choose_devices();
        local
    }

    fn choose_devices(&mut self) {
        let is_allowed = |found: &&Interface| {
            self.names_only_ports || self.config.devices.allows(|name| names_interface(name, found))
        };
        let mut allowed: Vec<_> = self.interfaces.iter().filter(is_allowed).collect();
        allowed.sort_by_cached_key(|found| (Resource::tcp(found).cost(), found.network.addr().is_ipv6()));
        let (link_local, others): (Vec<_>, Vec<_>) =
            allowed.into_iter().partition(|found| host::is_link_local(found.network.addr()));
        // Excluding a range must not leave its device open by another address that the user never gave it.
        let is_whole = |found: &&Interface| {
            !self.config.devices.excludes
                || self
                    .interfaces
                    .iter()
                    .filter(|other| other.name == found.name)
                    .all(|other| is_allowed(&other))
        };
        self.link_local = link_local.into_iter().filter(is_whole).take(MAX_LINK_LOCAL).cloned().collect();
        self.devices = others.into_iter().map(Resource::tcp).collect();
        let mut ports: Vec<_> = self.ports.usable.iter().map(|port| &port.resource).collect();
        ports.sort_by_key(|port| (port.cost(), name_order(&port.device)));
        let ports = ports.into_iter().cloned();
        self.resources = Resource::all(ports, &self.devices).filter(|it| self.allows(it.kind)).collect();
    }

    /// These resources and the addresses that have come up since they were listed. `None` if there are none. Addresses
    /// that have gone are kept, as they may be back by the time that a lane is dialled again.
    pub fn with_new_devices(&self) -> Option<Arc<Self>> {
        let mut new = host::interfaces().ok()?;
        new.retain(|found| {
            !self.interfaces.iter().any(|old| (old.index, old.network) == (found.index, found.network))
        });
        // A thread that has moved to another network namespace sees devices that are not this context's.
        if new.is_empty() || host::identity() != self.host {
            return None;
        }
        let mut local = self.clone();
        local.interfaces.append(&mut new);
        local.choose_devices();
        Some(Arc::new(local))
    }

    fn link_local_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.link_local.iter().filter(|_| self.has_network()).map(|found| found.network.addr())
    }

    /// What a socket binds in order to listen at one of this host's addresses.
    pub fn own_address(&self, ip: IpAddr, port: u16) -> SocketAddr {
        let mut address = SocketAddr::new(ip, port);
        if let SocketAddr::V6(address) = &mut address
            && let Some(found) = self.link_local.iter().find(|found| found.network.addr() == ip)
        {
            address.set_scope_id(found.index);
        }
        address
    }

    pub fn allows(&self, transport: Transport) -> bool {
        self.config.transports.allows(transport)
            && !(self.names_only_ports && transport.needs_only_a_handshake())
    }

    /// The allowed transports that need only a handshake.
    pub fn offered_transports(&self) -> TransportSet {
        TransportSet::of(
            Transport::ALL.into_iter().filter(|&it| it.needs_only_a_handshake() && self.allows(it)),
        )
    }

    /// Whether a peer on another host could be reached. Verbs too needs TCP, for its handshake.
    pub fn has_network(&self) -> bool {
        self.offered_transports().0 != 0 || !self.ports.usable.is_empty()
    }

    pub fn why_no_sockets(&self) -> String {
        match self.names_only_ports {
            true => format!("LANEWIRE_DEVICES={} leaves tcp and udp out here", self.config.devices),
            false => format!("LANEWIRE_TRANSPORTS={} leaves tcp and udp out here", self.config.transports.0),
        }
    }

    pub fn resource(&self, kind: Transport) -> Option<&Resource> {
        self.resources.iter().find(|resource| resource.kind == kind)
    }

    /// Whether the paths that stay on this host are worth dialling for a peer with this identity.
    pub fn may_share_host(&self, other: u32) -> bool {
        self.host == other || [self.host, other].contains(&host::UNKNOWN)
    }

    /// Whether an address leads back to this host.
    pub fn is_own(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.interfaces.iter().any(|own| own.network.addr() == ip)
    }

    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.devices.iter().filter(|_| self.has_network()).filter_map(|device| device.ip)
    }

    /// The addresses in the order in which a short [`Address`](crate::Address) keeps them: loopback, which takes a single
    /// byte, that of the default route, which most peers can reach, and then one of each device before any second.
    /// Link-local addresses come last.
    pub fn advertised_ips(&self) -> Vec<IpAddr> {
        // These are reserved for documentation, so only a default route leads to them.
        let elsewhere = [IpAddr::from([192, 0, 2, 1]), IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, 1])];
        let default = elsewhere.into_iter().find_map(|ip| host::route_to(ip).ok());
        let is_second = |ip| {
            let own = self.devices.iter().find(|device| device.ip == Some(ip)).map(|own| &own.device);
            self.devices
                .iter()
                .find(|first| Some(&first.device) == own)
                .is_some_and(|first| first.ip != Some(ip))
        };
        let mut ips: Vec<_> = self.ips().collect();
        ips.sort_by_cached_key(|&ip| (!ip.is_loopback(), Some(ip) != default, is_second(ip)));
        ips.extend(self.link_local_ips());
        ips
    }

    /// The resource for a device under the first such transport, or else under TCP.
    pub fn carrier(&self, device: &Resource) -> Resource {
        device.under(self.offered_transports().iter().next().unwrap_or(Transport::Tcp))
    }

    pub fn eager_limit(&self, resource: &Resource) -> usize {
        self.config.eager_limit.map_or_else(|| resource.eager_limit(), |limit| limit.0)
    }

    /// The resource that a connection with this local address runs on.
    pub fn resource_at(&self, ip: IpAddr) -> Resource {
        let exact = self.interfaces.iter().find(|found| found.network.addr() == ip);
        let nearest = exact.or_else(|| self.interfaces.iter().find(|found| found.network.contains(&ip)));
        Resource::tcp(nearest.unwrap_or(&Interface {
            name: ip.to_string(),
            network: ip.into(),
            ..Interface::default()
        }))
    }
}

fn range(name: &str) -> Option<IpNet> {
    name.parse().ok().or_else(|| name.parse::<IpAddr>().ok().map(IpNet::from))
}

/// Whether a name in `LANEWIRE_DEVICES` selects an address of a network device: by the device, or by a range.
pub(super) fn names_device(name: &str, device: &str, ip: IpAddr) -> bool {
    device.eq_ignore_ascii_case(name) || range(name).is_some_and(|range| range.contains(&ip))
}

fn names_interface(name: &str, found: &Interface) -> bool {
    names_device(name, &found.name, found.network.addr())
        || found.label.as_ref().is_some_and(|label| label.eq_ignore_ascii_case(name))
}

fn check_device_names(
    config: &Config,
    interfaces: &[Interface],
    devices: &[String],
    ports: &[FoundPort],
) -> Result<()> {
    let is_valid = |name: &&String| {
        // A site excludes a device for all its hosts, also those that lack it. No device's name holds a slash.
        (config.devices.excludes && !name.contains('/') && !config.secret.is_shown_by(name))
            || range(name).is_some()
            || devices.iter().any(|device| device.eq_ignore_ascii_case(name))
            || interfaces.iter().any(|found| names_interface(name, found))
            || ports.iter().any(|port| names_port(name, port))
    };
    let Some(name) = config.devices.names.iter().find(|name| !is_valid(name)) else { return Ok(()) };
    let name = if config.secret.is_shown_by(name) { HIDDEN } else { name };
    let described = devices.iter().map(|device| {
        let networks =
            interfaces.iter().filter(|found| found.name == *device).map(|found| found.network.to_string());
        let networks = networks.collect::<Vec<_>>().join(" ");
        if networks.is_empty() { device.clone() } else { format!("{device} ({networks})") }
    });
    let known = described.chain(ports.iter().map(port_name)).collect::<Vec<_>>().join(", ");
    let text =
        format!("LANEWIRE_DEVICES: {name:?} is neither a device nor a CIDR range; the devices are {known}");
    Err(Error::new(ErrorKind::Config, text))
}
