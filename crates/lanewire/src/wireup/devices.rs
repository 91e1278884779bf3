//! Notices the network devices that come up while a worker runs, and listens on them.

use std::{
    net::IpAddr,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use super::{
    ConnectionManager, Event, LocalResources, Token,
    listeners::{Listener, ListenerKind},
};
use crate::{
    os::{self, poller::Interest, socket::Socket},
    transport::Resource,
    wire::handshake::DeviceOffer,
};

/// The devices are listed at most this often, as that takes many system calls.
const RELIST_AFTER: Duration = Duration::from_secs(1);
const MESSAGES_PER_EVENT: usize = 64;

pub struct DeviceWatch {
    /// The streams to other hosts own it, so a worker without one spends no descriptor.
    socket: Weak<Socket>,
    listed_at: Instant,
    /// Whether they may have changed since then.
    may_have_changed: bool,
    gained_at: Option<Instant>,
}

impl DeviceWatch {
    pub fn new() -> Self {
        Self { socket: Weak::new(), listed_at: os::now(), may_have_changed: false, gained_at: None }
    }
}

impl ConnectionManager {
    /// New devices cause [`Event::NewDevices`] for as long as the result lives. `None` where a sandbox refuses netlink.
    pub fn watch_devices(&mut self) -> Option<Arc<Socket>> {
        self.devices.socket.upgrade().or_else(|| {
            let socket = Arc::new(Socket::watch_devices().ok()?);
            self.own.poller.add(&*socket, Token::Devices.bits(), Interest::Read).ok()?;
            self.devices.socket = Arc::downgrade(&socket);
            self.on_device_change();
            Some(socket)
        })
    }

    /// Whether a handshake that ends now may have begun with fewer devices.
    pub fn has_gained_devices_lately(&self) -> bool {
        self.devices.gained_at.is_some_and(|at| os::now() - at <= self.own.local.config.connect_timeout)
    }

    pub(super) fn on_device_change(&mut self) {
        if let Some(socket) = self.devices.socket.upgrade() {
            // What the kernel says does not matter, as all devices are listed anew.
            let _ = (0..MESSAGES_PER_EVENT).try_for_each(|_| socket.read(&mut [0]).map(drop));
        }
        self.devices.may_have_changed = true;
        self.wake_at(self.devices.listed_at + RELIST_AFTER);
    }

    pub(super) fn list_devices_if_changed(&mut self) {
        if self.devices.may_have_changed {
            self.refresh_devices();
        }
        if self.devices.may_have_changed {
            self.wake_at(self.devices.listed_at + RELIST_AFTER);
        }
    }

    /// Adds the devices that have come up, and returns the resources as they are now.
    pub fn refresh_devices(&mut self) -> &Arc<LocalResources> {
        let now = os::now();
        if now - self.devices.listed_at >= RELIST_AFTER {
            (self.devices.listed_at, self.devices.may_have_changed) = (now, false);
            if let Some(local) = self.own.local.with_new_devices() {
                let ips =
                    local.advertised_ips().into_iter().filter(|&ip| self.listen_at(&local, ip)).collect();
                (self.own.info.address.ips, self.own.info.devices) = (ips, device_offers(&local));
                (self.own.local, self.devices.gained_at) = (local, Some(now));
                self.events.push_back(Event::NewDevices);
            }
        }
        &self.own.local
    }

    /// Opens the worker's port at an address, unless it is open there. False if that fails.
    fn listen_at(&mut self, local: &LocalResources, ip: IpAddr) -> bool {
        let covers =
            |bound: IpAddr| bound == ip || (bound.is_unspecified() && (bound.is_ipv6() || ip.is_ipv4()));
        let own = self.listeners.iter().filter(|(_, listener)| listener.kind == ListenerKind::Tcp);
        let bound: Vec<_> = own.filter_map(|(_, listener)| listener.socket.local_address()).collect();
        let Some(port) = bound.first().map(|address| address.port()) else { return false };
        bound.iter().any(|address| covers(address.ip()))
            || Socket::listen_tcp(local.own_address(ip, port))
                .and_then(|socket| self.add_listener(Listener { socket, kind: ListenerKind::Tcp }))
                .inspect_err(|cause| os::log!(warn, "cannot listen on a new device: {}", os::describe(cause)))
                .is_ok()
    }
}

pub fn device_offers(local: &LocalResources) -> Vec<DeviceOffer> {
    let offer = |found: &Resource| Some(DeviceOffer { name: found.device.clone(), ip: found.ip? });
    let link_local = local
        .link_local
        .iter()
        .map(|found| DeviceOffer { name: found.name.clone(), ip: found.network.addr() });
    local.resources.iter().filter_map(offer).chain(link_local).collect()
}
