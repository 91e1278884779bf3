//! A process's configuration and resources.

use std::{io, net::IpAddr, sync::Arc};

use super::{Worker, status};
use crate::{
    config::{ContextBuilder, Setting},
    error::{Error, Result},
    handover::Service,
    redaction::impl_debug,
    region::Registry,
    transport::{Resource, Transport},
    wire::address::Address,
    wireup::{Explanation, LocalResources, forecast_verbs, select},
};

/// The settings, the resources that were found, and the service thread. Cloning is cheap.
///
/// ```
/// let context = lanewire::Context::new()?;
/// assert!(context.resources().iter().any(|resource| resource.name == "self/memory"));
/// # Ok::<(), lanewire::Error>(())
/// ```
#[derive(Clone)]
pub struct Context {
    pub(crate) local: Arc<LocalResources>,
    pub(super) service: Arc<Service>,
    pub(super) regions: Arc<Registry>,
}

impl ContextBuilder {
    /// Checks the settings, finds the resources and starts the service thread.
    pub fn build(&self) -> Result<Context> {
        let config = self.config()?;
        let sources = config.sources.clone();
        // Discovery registers the process for `membarrier`. That is quick only while the process has one
        // thread, so it comes before the service thread starts.
        let local = Arc::new(LocalResources::discover(config).map_err(|error| sources.locate(error))?);
        let service = Service::start(status::listen())
            .map_err(|cause| Error::system("start the service thread", &cause))?;
        Ok(Context { local, service: Arc::new(service), regions: Arc::new(Registry::new()) })
    }
}

impl Context {
    /// A context with the settings of the environment and of the [files](ContextBuilder::files).
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// A builder that starts from the environment's settings and can override them.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    /// A new worker, which peers can reach at once.
    pub fn worker(&self) -> Result<Worker> {
        Worker::new(self, None)
    }

    /// The resources that the settings allow, the cheapest first.
    pub fn resources(&self) -> &[Resource] {
        &self.local.resources
    }

    /// Every setting, with its value.
    pub fn settings(&self) -> Vec<Setting> {
        self.local.config.settings()
    }

    /// The value of `LANEWIRE_CLOSE_TIMEOUT`, for runtimes that wait for their own sends as they close.
    pub fn close_timeout(&self) -> std::time::Duration {
        self.local.config.close_timeout
    }

    /// The lanes that a peer on this host would get, if it had the same settings.
    pub fn explain_local_peer(&self) -> Explanation {
        self.forecast("a peer on this host", self.local.host, |ip, _| ip)
    }

    /// The lanes that a peer on another host would get, if it had the same settings and subnets.
    pub fn explain_remote_peer(&self) -> Explanation {
        self.forecast("a peer on another host", !self.local.host, |ip, resource| {
            let neighbour =
                resource.network.and_then(|network| network.hosts().skip(1).find(|&other| other != ip));
            neighbour.filter(|_| !ip.is_loopback()).unwrap_or(ip)
        })
    }

    fn forecast(
        &self,
        peer: &str,
        host: u32,
        ip_of_peer: impl Fn(IpAddr, &Resource) -> IpAddr,
    ) -> Explanation {
        let local = &self.local;
        let pairs: Vec<_> = local
            .devices
            .iter()
            .filter(|_| local.has_network())
            .filter_map(|found| found.ip.map(|ip| (ip, ip_of_peer(ip, found))))
            .collect();
        let (offers_shm, ips) =
            (local.resource(Transport::Shm).is_some(), pairs.iter().map(|pair| pair.1).collect());
        let address = Address { worker: 1, secret: [0; 16], host, offers_shm, port: 0, ips };
        let routes = |to| {
            pairs
                .iter()
                .find(|pair| pair.1 == to)
                .map(|pair| pair.0)
                .ok_or(io::ErrorKind::NetworkUnreachable.into())
        };
        let mut explanation =
            Explanation { peer: peer.into(), ..select(local, 0, &address, routes).forecast(local) };
        for choice in explanation.lanes.iter_mut().chain(&mut explanation.refusals) {
            // The hypothetical peer has no port.
            choice.remote = choice.remote.strip_suffix(":0").unwrap_or(&choice.remote).into();
        }
        if local.has_network() && explanation.lanes.iter().all(|lane| !lane.local.starts_with("shm")) {
            forecast_verbs(local, &mut explanation);
        }
        explanation
    }
}

impl_debug!(Context, |self| { config: self.local.config, .. });
