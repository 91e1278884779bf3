//! One side's connection to the other, and the control messages that pass on a separate channel.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result, anyhow, bail};
use lanewire::{Endpoint, Envelope, Filter, Worker};
use serde::{Deserialize, Serialize};

use super::catalogue::Case;

/// Workloads use channel 0.
const CONTROL_CHANNEL: u16 = 1;
const COMMAND: u64 = 0;
const DONE: u64 = 1;
const FAILURE: u64 = 2;

/// A command from the leader. The follower confirms each one after executing it.
#[derive(Serialize, Deserialize)]
pub enum LeaderCommand {
    Prepare(Case),
    Run(Range<u64>),
    Finish,
    /// Connect to the idle peers at these addresses.
    ConnectIdle(Vec<String>),
    Quit,
}

/// One side's worker and its endpoint to the other side.
pub struct Pair {
    pub worker: Worker,
    pub peer: Endpoint,
    pub is_leader: bool,
    /// The transport that wireup chose.
    pub transport: String,
    pub is_encrypted: bool,
    /// Set when the connection ends, with the error if it failed. A wait for active messages needs this,
    /// because it has no operation that would fail.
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
        let lane = lanes.first().context("no lane leads to the other side")?;
        let (transport, is_encrypted) = (transport_of(&lane.local).into(), lane.is_encrypted);
        Ok(Self { worker, peer, is_leader, transport, is_encrypted, end })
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

    /// Sends a command, runs the leader's part of it, and waits for the follower's confirmation.
    pub fn command<T>(
        &mut self,
        command: &LeaderCommand,
        own_part: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.send_control(COMMAND, &serde_json::to_vec(command)?)?;
        let outcome = own_part(self)?;
        self.worker.recv::<u8>(self.filter(DONE).channel(CONTROL_CHANNEL), &mut [])?;
        Ok(outcome)
    }

    pub fn next_command(&mut self) -> Result<LeaderCommand> {
        let (_, command) = self.worker.recv_payload(self.filter(COMMAND).channel(CONTROL_CHANNEL))?;
        serde_json::from_slice(&command).context("the other side runs another version of lanewire")
    }

    pub fn confirm(&mut self) -> Result<()> {
        self.send_control(DONE, &[])
    }

    fn send_control(&mut self, tag: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.worker.send(self.peer, Envelope::tag(tag).channel(CONTROL_CHANNEL), bytes)?)
    }

    /// Returns the other side's error if that side failed first. Otherwise sends it `error`, and returns
    /// that.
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
