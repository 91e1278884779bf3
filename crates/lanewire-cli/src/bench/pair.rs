//! One side's connection to the other, and the orders that pass between them apart from the measured traffic.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result, anyhow, bail};
use lanewire::{Endpoint, Envelope, Filter, Worker};
use serde::{Deserialize, Serialize};

use super::catalogue::Case;

/// Exercises use channel 0.
const CONTROL_CHANNEL: u16 = 1;
const ORDER: u64 = 0;
const DONE: u64 = 1;
const FAILURE: u64 = 2;

/// What the leader tells the follower, which confirms each order once it has carried it out.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Prepare(Case),
    Run(Range<u64>),
    Finish,
    /// Connect to the idle peers at these addresses.
    Visit(Vec<String>),
    Quit,
}

pub struct Pair {
    pub worker: Worker,
    pub peer: Endpoint,
    pub is_leader: bool,
    /// The transport that wireup chose.
    pub transport: String,
    /// Set when the connection ends, with its error if it failed. A wait for handlers has no
    /// operation that would fail.
    end: Arc<OnceLock<Option<lanewire::Error>>>,
}

pub fn transport_of(lane: &str) -> &str {
    lane.split('/').next().unwrap_or(lane)
}

impl Pair {
    pub fn new(mut worker: Worker, peer: Endpoint, is_leader: bool) -> Result<Self> {
        let end = Arc::new(OnceLock::new());
        let (failed, closed) = (end.clone(), end.clone());
        worker.on_error(move |error| {
            if error.peer() == Some(peer) {
                failed.get_or_init(|| Some(error.clone()));
            }
        });
        worker.on_close(move |endpoint| {
            if endpoint == peer {
                closed.get_or_init(|| None);
            }
        });
        worker.wait_connected(peer)?;
        let lanes = worker.explain(peer)?.lanes;
        let transport = transport_of(&lanes.first().context("no lane leads to the other side")?.local).into();
        Ok(Self { worker, peer, is_leader, transport, end })
    }

    /// A filter for the other side's messages. Unlike one for any source, it fails if that side dies.
    #[inline(always)]
    pub fn filter(&self, tag: u64) -> Filter {
        Filter::tag(tag).source(self.peer)
    }

    /// Runs handlers until `is_done` says so.
    #[inline(always)]
    pub fn wait_until(&mut self, is_done: impl Fn() -> bool) -> Result<()> {
        while !is_done() {
            self.check_connection()?;
            self.worker.wait_for_activity(None)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn check_connection(&self) -> Result<()> {
        match self.end.get() {
            None => Ok(()),
            Some(Some(error)) => Err(error.clone().into()),
            Some(None) => bail!("the other side closed the connection"),
        }
    }

    /// Gives an order, does the leader's part of it, and waits until the follower has done its own.
    pub fn order<T>(&mut self, order: &Order, own_part: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.tell(ORDER, &serde_json::to_vec(order)?)?;
        let outcome = own_part(self)?;
        self.worker.recv::<u8>(self.filter(DONE).channel(CONTROL_CHANNEL), &mut [])?;
        Ok(outcome)
    }

    pub fn next_order(&mut self) -> Result<Order> {
        let (_, order) = self.worker.recv_payload(self.filter(ORDER).channel(CONTROL_CHANNEL))?;
        serde_json::from_slice(&order).context("the other side runs another version of lanewire")
    }

    pub fn confirm(&mut self) -> Result<()> {
        self.tell(DONE, &[])
    }

    fn tell(&mut self, tag: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.worker.send(self.peer, Envelope::tag(tag).channel(CONTROL_CHANNEL), bytes)?)
    }

    /// The other side's reason if it failed first, and else this side's, which the other is then told.
    pub fn share_failure(&mut self, error: anyhow::Error) -> anyhow::Error {
        let filter = Filter::tag(FAILURE).channel(CONTROL_CHANNEL);
        if let Ok(Some(claim)) = self.worker.try_claim(filter)
            && let Ok((_, reason)) = self.worker.recv_claimed_payload(claim)
        {
            let reason = String::from_utf8_lossy(&reason).replace(char::is_control, " ");
            return anyhow!("the other side failed: {reason}");
        }
        // If this cannot be sent, the other side still sees the connection end.
        let envelope = Envelope::tag(FAILURE).channel(CONTROL_CHANNEL);
        let _ = self.worker.try_send(self.peer, envelope, format!("{error:#}").as_bytes());
        error
    }
}
