//! Idle endpoints. Their peers are workers in a third process, so that the peers' cost is not measured.

use std::io;

use anyhow::{Context as _, Result};
use lanewire::{Context, Filter, Worker};

use super::{
    pair::{LeaderCommand, Pair},
    placement::Cores,
    session::ChildProcess,
};
use crate::{
    output::print,
    process::{require_descriptors, spawn_with_death_signal},
};

const HELLO: u64 = 0;
/// The most descriptors that one idle worker holds: its poller, eventfd and listeners, and its connections to
/// both sides.
const DESCRIPTORS_EACH: u64 = 8;
const SPARE_DESCRIPTORS: u64 = 64;

/// The process of the idle workers, which ends when this is dropped.
pub struct Peers {
    _process: ChildProcess,
    addresses: Vec<String>,
}

fn reserve_descriptors(count: u64) -> Result<()> {
    require_descriptors(count * DESCRIPTORS_EACH + SPARE_DESCRIPTORS, &format!("{count} idle peers"))
}

impl Peers {
    fn start(transport: &str, count: u32, cores: Cores) -> Result<Self> {
        reserve_descriptors(count.into())?;
        let arguments = ["--role=idle-peers", "--idle", &count.to_string()];
        let mut process = ChildProcess::start(&arguments, transport, cores, |command| {
            spawn_with_death_signal(command, None)
        })?;
        let addresses = (0..count).map(|_| process.read_address()).collect::<Result<_>>()?;
        Ok(Self { _process: process, addresses })
    }

    /// Starts the peers, and connects both sides of the pair to every one.
    pub fn join(pair: &mut Pair, count: u32, cores: Cores) -> Result<Self> {
        let peers = Self::start(&pair.transport, count, cores)?;
        pair.command(&LeaderCommand::ConnectIdle(peers.addresses.clone()), |pair| {
            connect_all(&mut pair.worker, &peers.addresses)
        })?;
        Ok(peers)
    }
}

/// Connects to each peer and exchanges a message, so that every lane exists and has been used both ways.
pub fn connect_all(worker: &mut Worker, addresses: &[String]) -> Result<()> {
    reserve_descriptors(addresses.len() as u64)?;
    for address in addresses {
        let peer = worker.connect(&address.parse()?)?;
        worker.send(peer, HELLO, &[0u64])?;
        worker.recv(Filter::tag(HELLO).source(peer), &mut [0u64]).context("cannot reach an idle peer")?;
    }
    Ok(())
}

/// The third process. Each worker in turn answers one message from the leader and one from the follower. Then
/// the process sleeps until its standard input closes.
pub fn serve(count: u32) -> Result<()> {
    let context = Context::new()?;
    let mut workers = (0..count).map(|_| context.worker()).collect::<Result<Vec<_>, _>>()?;
    workers.iter().try_for_each(|worker| print(worker.address()))?;
    for worker in &mut workers {
        for _side in ["leader", "follower"] {
            let sender = worker.recv(HELLO, &mut [0u64])?.source();
            worker.send(sender, HELLO, &[0u64])?;
        }
    }
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}
