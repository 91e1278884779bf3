//! The exchange under `torchrun`'s variables, through the key-value store at `MASTER_ADDR:MASTER_PORT`.

pub mod exchange;
pub mod outcome;
mod pages;
pub mod requests;
pub mod seal;
mod server;
pub mod store;

use std::env;

use exchange::{Addresses, Exchange, PollBackoff};
use server::Server;
use store::{Connection, Master};

use super::{Backend, RankInfo, misconfigured, not_joined, number};
use crate::{
    config::Config,
    error::{Error, ErrorKind, Result},
    os,
    wire::address::Address,
};

pub struct Client {
    exchange: Exchange,
    master: Master,
    /// Whether torchrun itself holds the store. Otherwise rank 0 does.
    has_agent: bool,
    /// By round.
    addresses: Vec<Addresses>,
    /// It is kept while there are pages to fetch.
    connection: Option<Connection>,
}

enum OpenStore {
    Served(Server),
    Reached(Connection),
}

impl Client {
    pub fn from_env(rank_info: RankInfo, config: &Config) -> Result<Self> {
        let required = |name| {
            let value = env::var(name).ok().filter(|value| !value.trim().is_empty());
            value.ok_or_else(|| misconfigured(format!("RANK and WORLD_SIZE are set, so {name} must be too")))
        };
        let host = required("MASTER_ADDR")?.trim().trim_matches(['[', ']']).to_owned();
        let port = required("MASTER_PORT").and_then(|_| number("MASTER_PORT"))?;
        let port = u16::try_from(port).ok().filter(|&port| port != 0);
        let port = port.ok_or_else(|| misconfigured("MASTER_PORT must be from 1 to 65535"))?;
        let (master, secret) = (Master { host, port }, config.secret.clone());
        if secret.0.is_none() {
            os::log!(
                warn,
                "without LANEWIRE_SECRET, whoever can write to {master} can pose as a rank of this job"
            );
        }
        let has_agent = env::var("TORCHELASTIC_USE_AGENT_STORE").is_ok_and(|value| value == "True");
        let exchange = Exchange { rank_info, secret, timeout: config.connect_timeout };
        Ok(Self::new(exchange, master, has_agent))
    }

    pub fn new(exchange: Exchange, master: Master, has_agent: bool) -> Self {
        Self { exchange, master, has_agent, addresses: Vec::new(), connection: None }
    }

    fn open_store(&self, backoff: &PollBackoff) -> Result<OpenStore> {
        let is_host = self.exchange.rank_info.rank == 0 && !self.has_agent;
        loop {
            // If the port is taken, it belongs to `torch.distributed`, whose store works just as well.
            if is_host && let Some(server) = Server::listen(&self.master, self.exchange.rank_info.size)? {
                return Ok(OpenStore::Served(server));
            }
            let cause = match Connection::open(&self.master, self.exchange.timeout) {
                Ok(connection) => return Ok(OpenStore::Reached(connection)),
                Err(cause) => cause,
            };
            let Some(pause) = backoff.next_pause() else {
                let missing: &[usize] = if self.has_agent || is_host { &[] } else { &[0] };
                let late = not_joined(missing, self.exchange.timeout);
                return Err(Error::new(
                    late.kind(),
                    format!("{late}: cannot reach {}: {cause}", self.master),
                ));
            };
            std::thread::sleep(pause);
        }
    }
}

impl Backend for Client {
    fn publish(&mut self, round: usize, own: &Address) -> Result<()> {
        let backoff = PollBackoff::new(self.exchange.timeout);
        let addresses = match self.open_store(&backoff)? {
            OpenStore::Served(mut server) => self.exchange.run(&mut server, false, own, &backoff)?,
            OpenStore::Reached(mut connection) => {
                let addresses = self.exchange.run(&mut connection, self.has_agent, own, &backoff)?;
                if let Addresses::Paged(_) = addresses {
                    self.connection = Some(connection);
                }
                addresses
            }
        };
        self.addresses.resize_with(round, || Addresses::All(Vec::new()));
        self.addresses.push(addresses);
        Ok(())
    }

    fn look_up(&mut self, round: usize, rank: usize) -> Result<Address> {
        let pages = match &mut self.addresses[round] {
            Addresses::All(all) => return Ok(all[rank].clone()),
            Addresses::Paged(pages) => pages,
        };
        if let Some(address) =
            pages.known(rank).or_else(|| pages.look_up(self.connection.as_mut()?, rank).ok())
        {
            return Ok(address);
        }
        // A firewall may have dropped a connection that was idle for hours.
        self.connection = None;
        let mut connection = Connection::open(&self.master, self.exchange.timeout).map_err(|cause| {
            Error::new(ErrorKind::PeerLost, format!("cannot look up rank {rank} in {}: {cause}", self.master))
        })?;
        pages.look_up(&mut connection, rank).inspect(|_| self.connection = Some(connection))
    }
}

fn damaged(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("{what} in the job's store is damaged"))
}
