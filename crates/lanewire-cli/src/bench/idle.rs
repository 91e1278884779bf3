//! Idle endpoints. Their far ends are workers in a third process, so neither side pays for those.

use std::io;

use anyhow::{Context as _, Result};
use lanewire::{Context, Filter, Worker};

use super::{
    pair::{Order, Pair},
    placement::Cores,
    session::Helper,
};
use crate::{
    output::print,
    process::{require_descriptors, spawn_tied},
};

const GREETING: u64 = 0;
/// What one idle worker holds at most: its poller, bell and listeners, and its connections to both sides.
const DESCRIPTORS_EACH: u64 = 8;
const SPARE_DESCRIPTORS: u64 = 64;

/// The process of the idle workers, which ends when this is dropped.
pub struct Peers {
    _process: Helper,
    addresses: Vec<String>,
}

fn make_room(count: u64) -> Result<()> {
    require_descriptors(count * DESCRIPTORS_EACH + SPARE_DESCRIPTORS, &format!("{count} idle peers"))
}

impl Peers {
    fn start(transport: &str, count: u32, cores: Cores) -> Result<Self> {
        make_room(count.into())?;
        let arguments = ["--role=idle-peers", "--idle", &count.to_string()];
        let mut process = Helper::start(&arguments, transport, cores, |command| spawn_tied(command, None))?;
        let addresses = (0..count).map(|_| process.read_address()).collect::<Result<_>>()?;
        Ok(Self { _process: process, addresses })
    }

    /// Starts the peers, and connects both sides of the pair to every one.
    pub fn join(pair: &mut Pair, count: u32, cores: Cores) -> Result<Self> {
        let peers = Self::start(&pair.transport, count, cores)?;
        pair.order(&Order::Visit(peers.addresses.clone()), |pair| visit(&mut pair.worker, &peers.addresses))?;
        Ok(peers)
    }
}

/// Connects to each peer and exchanges a message, so that every lane exists and has been used both ways.
pub fn visit(worker: &mut Worker, addresses: &[String]) -> Result<()> {
    make_room(addresses.len() as u64)?;
    for address in addresses {
        let peer = worker.connect(&address.parse()?)?;
        worker.send(peer, GREETING, &[0u64])?;
        worker.recv(Filter::tag(GREETING).source(peer), &mut [0u64]).context("cannot reach an idle peer")?;
    }
    Ok(())
}

/// The third process. It greets the leader and the follower from each worker in turn, and then sleeps.
pub fn host(count: u32) -> Result<()> {
    let context = Context::new()?;
    let mut workers = (0..count).map(|_| context.worker()).collect::<Result<Vec<_>, _>>()?;
    workers.iter().try_for_each(|worker| print(worker.address()))?;
    for worker in &mut workers {
        for _side in ["leader", "follower"] {
            let visitor = worker.recv(GREETING, &mut [0u64])?.source();
            worker.send(visitor, GREETING, &[0u64])?;
        }
    }
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}
