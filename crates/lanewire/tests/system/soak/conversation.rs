//! Two members, or one with itself, going through the same seeded rounds. Each knows what the other must send.

use std::{
    thread,
    time::{Duration, Instant},
};

use lanewire::{Endpoint, Envelope, Filter, Result, Status};
use tokio::time::{sleep, timeout};

use super::{
    STEP_TIMEOUT,
    data::{MIB, Random, SIZES},
    handle::{Handle, Started},
    member::{Member, say},
};

/// One for each direction, as a member that talks to itself is both ends, and one for sends that may be cancelled.
pub const CHANNELS: [u16; 3] = [1, 2, 3];

pub struct Conversation {
    pub member: &'static Member,
    pub handle: &'static Handle,
    pub peer: Endpoint,
    peer_name: u64,
    /// Also the tag of its messages.
    pub seed: u64,
    pub is_initiator: bool,
    /// Both sides draw the same from this.
    pub script: Random,
    /// The choices that the other side need not know.
    pub whim: Random,
    /// The numbers of the next tagged message each way, and of the next active one.
    pub sent: u64,
    pub received: u64,
    pub actives: u64,
    operations: u64,
    bytes: usize,
}

impl Conversation {
    pub fn new(
        member: &'static Member,
        peer: Endpoint,
        peer_name: u64,
        seed: u64,
        is_initiator: bool,
    ) -> Self {
        Self {
            member,
            handle: &member.handle,
            peer,
            peer_name,
            seed,
            is_initiator,
            script: Random(seed),
            whim: Random(!seed ^ u64::from(is_initiator)),
            sent: 0,
            received: 0,
            actives: 0,
            operations: 0,
            bytes: 0,
        }
    }

    pub async fn hold(&mut self, rounds: u64) -> Result<()> {
        for _ in 0..rounds {
            if self.is_initiator {
                self.member.keep_pace(&mut self.whim).await;
            }
            self.round().await?;
        }
        // The initiator ends last, so nothing is on its way once all initiators have.
        if self.is_initiator {
            self.hear().await?;
        }
        let lanes = self.handle.with(|worker| worker.explain(self.peer))?.lanes;
        let transport = lanes.first().and_then(|lane| lane.local.split('/').next()).unwrap_or_default();
        let rails = lanes.iter().filter(|lane| lane.local.starts_with(transport)).count();
        // A peer that has just been lost has no lanes.
        if rails != 0 {
            say(format_args!(
                "did {} {transport} {rails} {} {}",
                self.peer_name, self.operations, self.bytes
            ));
        }
        if !self.is_initiator {
            self.tell([0, 0]).await?;
        }
        Ok(())
    }

    /// Waits for an operation, under a watchdog.
    pub async fn end<T>(&mut self, what: &str, operation: impl IntoFuture<Output = Result<T>>) -> Result<T> {
        let start = Instant::now();
        // The timeout's last poll would hide a wake-up that was lost.
        let outcome = timeout(STEP_TIMEOUT, operation).await.ok().filter(|_| start.elapsed() < STEP_TIMEOUT);
        outcome.unwrap_or_else(|| {
            let state = self.handle.with(|worker| Ok((worker.explain(self.peer)?, worker.stats()?)));
            panic!("{what} hangs, in conversation {} with member {}: {state:?}", self.seed, self.peer_name)
        })
    }

    /// Counts an operation that this side starts, and that one of the two verifies.
    pub fn count(&mut self, bytes: usize) {
        self.operations += 1;
        self.bytes += bytes;
    }

    /// Mostly short, at times beside a threshold, and now and then several MiB.
    pub fn length(&mut self) -> usize {
        match self.script.below(200) {
            0 => self.script.below(6 * MIB),
            1..=20 => SIZES[self.script.below(SIZES.len() - 3)],
            _ => self.script.length(16),
        }
    }

    /// Lets the other side get ahead, or not. Seldom it computes, which leaves the work to the service thread.
    pub async fn dawdle(&mut self) -> Result<()> {
        let time = Duration::from_micros(self.whim.length(15) as u64);
        match self.whim.below(30) {
            0 => self.handle.with(|_| {
                thread::sleep(time);
                Ok(())
            })?,
            1..15 => sleep(time).await,
            _ => {}
        }
        Ok(())
    }

    pub fn envelope(&self) -> Envelope {
        Envelope::tag(self.seed).channel(CHANNELS[usize::from(self.is_initiator)]).data(self.sent)
    }

    pub fn filter(&self) -> Filter {
        Filter::tag(self.seed).channel(CHANNELS[usize::from(!self.is_initiator)]).source(self.peer)
    }

    pub fn start_send(&mut self, envelope: Envelope, bytes: Vec<u8>) -> Started<Vec<u8>> {
        let peer = self.peer;
        self.sent += 1;
        self.count(bytes.len());
        self.handle.start(bytes, move |worker, bytes| worker.start_send(peer, envelope, bytes))
    }

    pub fn start_recv(&self, filter: Filter, len: usize) -> Started<Vec<u8>> {
        self.handle.start(vec![0; len], move |worker, buffer| worker.start_recv(filter, buffer))
    }

    /// Checks that a message is the next one.
    pub fn take_turn(&mut self, status: Status) {
        let expected = (self.peer, self.seed, Some(self.received));
        assert_eq!(
            (status.source(), status.tag(), status.data()),
            expected,
            "a message was lost or repeated"
        );
        self.received += 1;
    }

    pub async fn tell(&mut self, words: [u64; 2]) -> Result<()> {
        let send = self.start_send(self.envelope(), words.map(u64::to_le_bytes).concat());
        self.end("the send of a word", send).await.map(drop)
    }

    pub async fn hear(&mut self) -> Result<[u64; 2]> {
        let (status, bytes) = self.end("the receive of a word", self.start_recv(self.filter(), 16)).await?;
        self.take_turn(status);
        Ok([0, 8].map(|at| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap())))
    }
}
