//! Querying a live subnet.

mod administrator;
mod attributes;
mod counters;
pub(crate) mod exchange;
pub(crate) mod scan;
#[cfg(test)]
mod tests;
mod umad;

use std::{fmt, mem, time::Duration};

use self::{exchange::Exchange, umad::Umad};
use crate::{Result, Snapshot};
pub use administrator::{KeyTable, PathRecord};

/// The subnet behind one of this host's ports. It only ever reads.
///
/// ```no_run
/// use lanewire_fabric::{Destination, Subnet, SubnetOptions};
///
/// let snapshot = Subnet::open(SubnetOptions::default())?.scan(|progress| eprintln!("{progress}"))?;
/// snapshot.write(&Destination::new("fabric.json")?)?;
/// # Ok::<(), lanewire_fabric::Error>(())
/// ```
pub struct Subnet {
    exchange: Exchange<Umad>,
}

/// Options for querying a subnet. Start from the default and change fields.
#[derive(Clone)]
#[non_exhaustive]
pub struct SubnetOptions {
    /// The adapter to send queries through. By default, the first with an active port.
    pub device: Option<String>,
    /// Its port. By default, the first active one.
    pub port: Option<u8>,
    /// How long to wait for each response. The default is 500 ms.
    pub timeout: Duration,
    /// How many times a query is retried. The default is 3.
    pub retries: u8,
    /// The most queries in flight. The default is 8, as switches drop the management packets that they have
    /// no room for.
    pub outstanding: u8,
    /// Whether a scan reads the P_Key tables. By default it does.
    pub keys: bool,
    /// Whether a scan reads the error counters. By default it does.
    pub counters: bool,
    /// The M_Key, for a subnet that protects its nodes with one. The default is 0.
    pub management_key: u64,
    /// The SA_Key, which only queries for P_Key tables carry. The default is 1, as in OpenSM.
    pub administration_key: u64,
}

impl Default for SubnetOptions {
    fn default() -> Self {
        Self {
            device: None,
            port: None,
            timeout: Duration::from_millis(500),
            retries: 3,
            outstanding: 8,
            keys: true,
            counters: true,
            management_key: 0,
            administration_key: 1,
        }
    }
}

/// How far a scan has come.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Progress {
    /// The nodes found.
    pub nodes: usize,
    /// The cables found.
    pub links: usize,
    /// The queries that were answered or given up.
    pub queries: usize,
    /// What the scan is doing, such as "reading keys".
    pub stage: &'static str,
}

impl fmt::Display for Progress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {} nodes, {} links, {} queries", self.stage, self.nodes, self.links, self.queries)
    }
}

impl Subnet {
    /// Loads libibumad and picks a port.
    pub fn open(options: SubnetOptions) -> Result<Self> {
        let port = Umad::open(options.device.as_deref(), options.port.unwrap_or(0))?;
        Ok(Self { exchange: Exchange::new(port, options) })
    }

    /// Walks the subnet, which needs no subnet manager. `progress` is called after each query.
    ///
    /// Nodes that do not respond do not fail the scan: [`Snapshot::unanswered`] lists them.
    pub fn scan(&mut self, mut progress: impl FnMut(&Progress)) -> Result<Snapshot> {
        scan::scan(&mut self.exchange, &mut progress)
    }

    /// A scan without key tables and counters.
    fn scan_names(&mut self) -> Result<Snapshot> {
        let brief = SubnetOptions { keys: false, counters: false, ..self.exchange.options.clone() };
        let options = mem::replace(&mut self.exchange.options, brief);
        let snapshot = self.scan(|_| {});
        self.exchange.options = options;
        snapshot
    }
}
