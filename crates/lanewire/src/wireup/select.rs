//! Ranks the paths to a peer. A pure function of the two sides' resources and the routing table.
//!
//! shm comes first, then TCP paths within a subnet, then routed ones, and link-local ones last. Among equals, the estimated time for 64
//! KiB decides. Each path gets a rank or a reason for its refusal, and that one record feeds `explain()`,
//! `lanewire info` and the "unreachable" error.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use super::{Choice, Explanation, LocalResources, Role, resources::MAX_LINK_LOCAL};
use crate::{
    os::host,
    transport::{Resource, Transport, stream::MAX_RAILS},
    wire::{address::Address, handshake::DeviceOffer},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Local,
    Shm,
    /// `from` is the source address to bind, where the kernel would choose a device that is not wanted.
    Tcp {
        from: Option<IpAddr>,
        to: SocketAddr,
    },
}

/// A path that is worth dialling, with the reason for it.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub path: Path,
    pub resource: Resource,
    pub remote: String,
    pub reason: String,
    is_routed: bool,
}

/// The paths worth dialling, the best first, and those that are not.
#[derive(Clone, Debug, Default)]
pub struct DialPlan {
    pub candidates: Vec<Candidate>,
    pub refusals: Vec<Choice>,
    /// Whether a route could not be looked up for lack of descriptors.
    pub met_limit: bool,
}

/// Gives the local address from which the kernel would reach a remote one.
pub trait Routes: Fn(IpAddr) -> std::io::Result<IpAddr> {}
impl<F: Fn(IpAddr) -> std::io::Result<IpAddr>> Routes for F {}

impl Candidate {
    fn new(path: Path, resource: &Resource, remote: impl ToString, reason: impl Into<String>) -> Self {
        Self {
            path,
            resource: resource.clone(),
            remote: remote.to_string(),
            reason: reason.into(),
            is_routed: false,
        }
    }

    pub fn remote_ip(&self) -> Option<IpAddr> {
        if let Path::Tcp { to, .. } = self.path { Some(to.ip()) } else { None }
    }

    pub fn is_link_local(&self) -> bool {
        self.remote_ip().is_some_and(host::is_link_local)
    }

    pub fn refused(&self, reason: impl Into<String>) -> Choice {
        Choice::refusal(&self.resource.name, &self.remote, reason)
    }

    /// Whether this side's own setting requires encryption on the path.
    fn expects_encryption(&self, local: &LocalResources) -> bool {
        let stays_on_host = |ip| local.is_own(ip) && local.host != host::UNKNOWN;
        self.remote_ip().is_some_and(|ip| local.config.encrypt.applies(stays_on_host(ip)))
    }

    pub fn explanation(
        &self,
        local: &LocalResources,
        is_encrypted: bool,
        refusals: Vec<Choice>,
    ) -> Explanation {
        let lane = Choice { roles: Role::ALL.into(), is_encrypted, ..self.refused(&self.reason) };
        let eager_limit = local.eager_limit(&self.resource);
        let inline_limit = self.resource.inline_limit.min(eager_limit);
        Explanation { lanes: vec![lane], refusals, inline_limit, eager_limit, ..Explanation::default() }
    }

    /// Describes the path of an accepted connection.
    pub fn arrived(path: Path, resource: &Resource, remote: impl ToString) -> Self {
        Self::new(path, resource, remote, "the peer dialled, and this was its best path that answered")
    }
}

impl DialPlan {
    fn consider(&mut self, outcome: Result<Candidate, Choice>) {
        match outcome {
            Ok(candidate) => self.candidates.push(candidate),
            Err(refusal) => self.refusals.push(refusal),
        }
        self.candidates.sort_by_key(|candidate| {
            (candidate.is_link_local(), candidate.is_routed, candidate.resource.cost())
        });
    }

    /// Adds a path to a link-local address on each device that may lead there, unless its scope names one.
    fn consider_link_local(&mut self, local: &LocalResources, to: SocketAddr) {
        let SocketAddr::V6(given) = to else { return };
        let before = self.candidates.len();
        for found in local.link_local.iter().filter(|found| [0, found.index].contains(&given.scope_id())) {
            let to = SocketAddrV6::new(*given.ip(), given.port(), 0, found.index).into();
            let (path, resource) = (Path::Tcp { from: None, to }, local.carrier(&Resource::tcp(found)));
            self.consider(Ok(Candidate::new(path, &resource, to, "both ends have a link-local address")));
        }
        if self.candidates.len() == before {
            self.consider(Err(Choice::refusal(
                "tcp",
                to,
                "no allowed device here has a link-local address that leads there",
            )));
        }
    }

    fn route(&mut self, to: SocketAddr, routes: &impl Routes) -> std::io::Result<IpAddr> {
        routes(to.ip()).inspect_err(|cause| self.met_limit |= crate::os::is_descriptor_limit(cause))
    }

    /// The paths to dial for one rail: the candidate's port, and then the worker's own port at the same IP
    /// address.
    pub fn of_rail(candidate: &Candidate, own_port: u16) -> Self {
        let mut candidates = vec![candidate.clone()];
        if let Path::Tcp { from, mut to } = candidate.path
            && to.port() != own_port
        {
            to.set_port(own_port);
            candidates.push(Candidate { path: Path::Tcp { from, to }, ..candidate.clone() });
        }
        Self { candidates, ..Self::default() }
    }

    /// Drops the shm path, for a session that already runs on the network. Adds `others`, the paths that the
    /// session has used.
    pub fn keep_to_the_network<'a>(&mut self, others: impl Iterator<Item = &'a Candidate>) {
        self.candidates.retain(|candidate| candidate.remote_ip().is_some());
        self.refusals.retain(|refusal| !refusal.local.starts_with("shm"));
        for other in others {
            if self.candidates.iter().all(|candidate| candidate.remote != other.remote) {
                self.candidates.push(other.clone());
            }
        }
    }

    /// What wireup will do if the best path answers.
    pub fn forecast(&self, local: &LocalResources) -> Explanation {
        let Some((best, others)) = self.candidates.split_first() else {
            return Explanation { refusals: self.refusals.clone(), ..Explanation::default() };
        };
        let rails = pair_devices(local, std::slice::from_ref(best), others, |_| None);
        let others = others.iter().filter(|other| rails.iter().all(|rail| rail.remote != other.remote));
        let outranked = others.map(|other| other.refused(format!("{} ranks higher", best.resource.name)));
        let refusals = outranked.chain(self.refusals.iter().cloned()).collect();
        let mut explanation = best.explanation(local, best.expects_encryption(local), refusals);
        let further = |rail: &Candidate| Choice {
            roles: vec![Role::Bulk, Role::Rma],
            is_encrypted: rail.expects_encryption(local),
            ..rail.refused(&rail.reason)
        };
        explanation.lanes.extend(rails[1..].iter().map(further));
        explanation
    }
}

fn switched_off(local: &LocalResources, transport: Transport) -> String {
    format!("LANEWIRE_TRANSPORTS={} leaves {} out here", local.config.transports.0, transport.name())
}

/// Ranks the paths from worker `own_id` to the worker at an address.
pub fn select(local: &LocalResources, own_id: u64, remote: &Address, routes: impl Routes) -> DialPlan {
    let mut plan = DialPlan::default();
    if remote.worker == own_id {
        plan.consider(match local.resource(Transport::Local) {
            Some(resource) => {
                Ok(Candidate::new(Path::Local, resource, "self/memory", "the peer is this worker"))
            }
            None => Err(Choice::refusal("self", "self", switched_off(local, Transport::Local))),
        });
        return plan;
    }
    plan.consider(shared_memory(local, remote));
    if !local.has_network() {
        plan.refusals.push(Choice::refusal("tcp", "tcp", local.why_no_sockets()));
        plan.refusals.extend(local.ports.refusals.iter().cloned());
    } else if remote.ips.is_empty() {
        let reason =
            "the peer offers no tcp, udp or verbs; see LANEWIRE_TRANSPORTS and LANEWIRE_DEVICES there";
        plan.refusals.push(Choice::refusal("tcp", "tcp", reason));
    } else {
        let (link_local, others): (Vec<IpAddr>, Vec<IpAddr>) =
            remote.ips.iter().partition(|&&ip| host::is_link_local(ip));
        for ip in others {
            let to = SocketAddr::new(ip, remote.port);
            let refused = |reason| Err(Choice::refusal("tcp", to, reason));
            let outcome = match local.may_share_host(remote.host) {
                false if ip.is_loopback() => refused("loopback does not lead to another host"),
                false if local.is_own(ip) => refused("this host has the same address, so it leads back here"),
                _ => tcp(local, to, plan.route(to, &routes)),
            };
            plan.consider(outcome);
        }
        // Most guesses at a link-local address's device are wrong, and take seconds to fail.
        if plan.candidates.iter().all(|candidate| candidate.is_routed || candidate.remote_ip().is_none()) {
            for ip in link_local.into_iter().take(MAX_LINK_LOCAL) {
                plan.consider_link_local(local, SocketAddr::new(ip, remote.port));
            }
        }
    }
    plan
}

/// Ranks the paths to a listener with these addresses.
pub fn select_host(local: &LocalResources, addresses: &[SocketAddr], routes: impl Routes) -> DialPlan {
    let mut plan = DialPlan::default();
    for &to in addresses {
        if host::is_link_local(to.ip()) {
            plan.consider_link_local(local, to);
            continue;
        }
        let route = plan.route(to, &routes);
        plan.consider(tcp(local, to, route));
    }
    plan
}

/// Chooses the rails to a worker with these devices. It gives the `known` ones, which start with the path that answered first, then
/// the new ones, and then guesses at link-local paths.
pub fn select_rails(
    local: &LocalResources,
    known: &[Candidate],
    offers: &[DeviceOffer],
    routes: impl Routes,
) -> Vec<Candidate> {
    let Some(&Candidate { path: Path::Tcp { to, .. }, .. }) = known.first() else { return Vec::new() };
    let is_other = |&ip: &IpAddr| {
        known.iter().all(|rail| rail.remote_ip() != Some(ip)) && !local.is_own(ip) && !local.is_own(to.ip())
    };
    let others: Vec<_> = offers
        .iter()
        .map(|offer| offer.ip)
        .filter(is_other)
        .map(|ip| SocketAddr::new(ip, to.port()))
        .collect();
    let device_at = |ip| {
        offers.iter().find(|offer| offer.ip == ip && !offer.name.is_empty()).map(|offer| offer.name.as_str())
    };
    let others = select_host(local, &others, routes).candidates;
    let mut rails = pair_devices(local, known, &others, device_at);
    // Nearly every device has a link-local address. One that was given another address too is meant to be used by that, unless even
    // the first rail found no better way.
    let is_worth_a_guess = |other: &&Candidate| {
        let (own, theirs) = (&other.resource.device, other.remote_ip().and_then(device_at));
        let is_free =
            |rail: &Candidate| rail.resource.device != *own && rail.remote_ip().and_then(device_at) != theirs;
        let has_other_address = local.devices.iter().any(|device| device.device == *own)
            || offers.iter().any(|offer| Some(&*offer.name) == theirs && !host::is_link_local(offer.ip));
        other.is_link_local() && rails.iter().all(is_free) && (known[0].is_link_local() || !has_other_address)
    };
    let guesses: Vec<_> = others.iter().filter(is_worth_a_guess).cloned().collect();
    rails.extend(guesses.into_iter().take(MAX_RAILS - rails.len()));
    rails
}

/// Returns the `known` rails, and each other path that uses a device that no earlier rail does. A routed path must do
/// so at both ends, as routes that share a device usually share their bottleneck too.
fn pair_devices<'a>(
    local: &LocalResources,
    known: &[Candidate],
    others: &[Candidate],
    remote_device_at: impl Fn(IpAddr) -> Option<&'a str>,
) -> Vec<Candidate> {
    let (first, mut rails) = (&known[0], known.to_vec());
    // Within one host all paths go through loopback, so more rails gain nothing.
    let leaves_host = |candidate: &Candidate| candidate.remote_ip().is_some_and(|ip| !local.is_own(ip));
    for other in
        others.iter().filter(|other| leaves_host(first) && leaves_host(other) && !other.is_link_local())
    {
        let Path::Tcp { to, .. } = other.path else { continue };
        let is_free = |device: &Resource| rails.iter().all(|rail| rail.resource.device != device.device);
        let remote_device = |rail: &Candidate| rail.remote_ip().and_then(&remote_device_at);
        let is_remote_free = remote_device(other).is_some()
            && rails.iter().all(|rail| remote_device(rail) != remote_device(other));
        let same_subnet = local.devices.iter().find(|device| {
            is_free(device) && device.network.is_some_and(|network| network.contains(&to.ip()))
        });
        let rail = match (is_free(&other.resource), is_remote_free, same_subnet) {
            (true, false, _) | (false, true, _) if other.is_routed => continue,
            (false, false, _) => continue,
            // Two devices in one subnet: the routing table alone would send both rails through the first.
            (false, true, Some(same_subnet)) => Candidate {
                path: Path::Tcp { from: same_subnet.ip, to },
                resource: local.carrier(same_subnet),
                ..other.clone()
            },
            _ => other.clone(),
        };
        rails.push(rail);
    }
    rails.truncate(MAX_RAILS);
    rails
}

pub fn shared_memory(local: &LocalResources, remote: &Address) -> Result<Candidate, Choice> {
    let refused = |reason: &str| Err(Choice::refusal("shm", "shm", reason));
    match local.resource(Transport::Shm) {
        None => refused(&switched_off(local, Transport::Shm)),
        Some(_) if !local.may_share_host(remote.host) => {
            refused("the peer is on another host, or in another network namespace")
        }
        Some(_) if !remote.offers_shm => refused("the peer offers no shm; see LANEWIRE_TRANSPORTS there"),
        Some(resource) => Ok(Candidate::new(Path::Shm, resource, "shm/memory", "the peer is on this host")),
    }
}

fn tcp(local: &LocalResources, to: SocketAddr, route: std::io::Result<IpAddr>) -> Result<Candidate, Choice> {
    let refused = |reason: String| Choice::refusal("tcp", to, reason);
    let source =
        route.map_err(|cause| refused(format!("there is no route: {}", crate::os::describe(&cause))))?;
    let shares_subnet =
        |resource: &&Resource| resource.network.is_some_and(|network| network.contains(&to.ip()));
    let routed = local.devices.iter().find(|resource| resource.ip == Some(source));
    let (resource, from) = match (routed, local.devices.iter().find(shares_subnet)) {
        (Some(resource), _) => (resource.clone(), None),
        (None, Some(resource)) => (resource.clone(), resource.ip),
        // The address was added after the devices were listed.
        (None, None) if local.config.devices.is_all() => (local.resource_at(source), None),
        (None, None) => {
            let (device, allowed) = (local.resource_at(source).device, &local.config.devices);
            return Err(refused(format!(
                "the route is through {device}, which LANEWIRE_DEVICES={allowed} leaves out"
            )));
        }
    };
    let is_routed = !shares_subnet(&&resource);
    let reason = match resource.network {
        _ if to.ip().is_loopback() => "loopback reaches the peer".into(),
        Some(network) if !is_routed => format!("both ends are in the subnet {}", network.trunc()),
        _ => "the routing table leads to the peer through this device".into(),
    };
    Ok(Candidate {
        is_routed,
        ..Candidate::new(Path::Tcp { from, to }, &local.carrier(&resource), to, reason)
    })
}
