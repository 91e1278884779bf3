//! What the links of one worker share.

use std::{collections::VecDeque, io, mem, net::SocketAddr, sync::Arc};

use super::{
    Drops, LaneChange, close::LinkEvent, poll::Polled, ring_upkeep::RingUpkeep, stream::Network,
    timers::Timers,
};
use crate::{
    error::{Error, ErrorKind, Result},
    handover::ServiceRequest,
    message::Endpoint,
    os::poller::{EventFd, Interest, Poller},
    wire::address::Address,
    wireup::{ConnectionManager, LocalResources, Token},
};

pub struct Reactor {
    pub(super) activity: u64,
    pub(super) turns: u64,
    /// Whether the current read has brought a whole tagged message or completed a receive. Reading then stops, as the
    /// caller may be about to post the receive for the next message, which saves a copy.
    pub(super) has_message: bool,
    pub timers: Timers,
    pub service: ServiceNeed,
    /// The peers with something that waits for room or for a flush.
    writers: Vec<usize>,
    /// By slot, whether a peer is among those.
    is_writer: Vec<bool>,
    /// Sessions end only between turns, when no link is being read.
    pub(super) events: VecDeque<(usize, LinkEvent)>,
    pub(super) polled: Polled,
    pub(super) rings: RingUpkeep,
    pub(super) local: Arc<LocalResources>,
    pub(super) poller: Arc<Poller>,
    /// Notified when a counter moves on which the worker sleeps, when the rings run short of memory, and while a
    /// socket is out of the poller.
    pub(super) wake_fd: Arc<EventFd>,
    pub(super) manager: ConnectionManager,
    pub(super) network: Network,
}

impl Reactor {
    pub fn new(
        local: Arc<LocalResources>,
        poller: Arc<Poller>,
        request: Arc<ServiceRequest>,
        rank: Option<u32>,
    ) -> io::Result<Self> {
        let (timers, wake_fd) = (Timers::new(&poller)?, Arc::new(EventFd::new()?));
        poller.add(&*wake_fd, Token::Wake.bits(), Interest::Read)?;
        Ok(Self {
            activity: 0,
            turns: 1,
            has_message: false,
            timers,
            service: ServiceNeed { request, is_requested: false, needs_review: false },
            writers: Vec::new(),
            is_writer: Vec::new(),
            events: VecDeque::new(),
            polled: Polled::default(),
            rings: RingUpkeep::new(wake_fd.clone()),
            manager: ConnectionManager::new(local.clone(), poller.clone(), rank)?,
            local,
            poller,
            wake_fd,
            network: Network::default(),
        })
    }

    /// Peers learn this worker's rank in later handshakes.
    pub fn set_rank(&mut self, rank: u32) {
        self.manager.set_rank(rank);
    }

    pub fn rank(&self) -> Option<u32> {
        self.manager.rank()
    }

    pub fn address(&self) -> &Address {
        self.manager.address()
    }

    /// A number that grows whenever anything happens.
    #[inline(always)]
    pub fn activity(&self) -> u64 {
        self.activity
    }

    #[inline(always)]
    pub fn add_activity(&mut self, count: u64) {
        self.activity += count;
    }

    #[inline(always)]
    pub fn note_activity(&mut self) {
        self.add_activity(1);
    }

    /// Counts a turn of the engine, and gives the activity so far.
    #[inline(always)]
    pub fn begin_turn(&mut self) -> u64 {
        self.turns += 1;
        self.activity
    }

    #[inline(always)]
    pub fn turns(&self) -> u64 {
        self.turns
    }

    /// Ends the current read early, as it has completed a receive.
    pub fn stop_reading(&mut self) {
        self.has_message = true;
    }

    /// Notifying it wakes the worker.
    pub fn wake_fd(&self) -> &Arc<EventFd> {
        &self.wake_fd
    }

    pub fn require_secret(&self, doing: &str) -> Result<()> {
        let text = || format!("{doing} needs a secret: set LANEWIRE_SECRET to the same text on both sides");
        self.local.config.secret.0.as_ref().map(drop).ok_or_else(|| Error::new(ErrorKind::Config, text()))
    }

    pub fn listen(&mut self, address: SocketAddr) -> Result<SocketAddr> {
        self.require_secret("listening")?;
        self.manager.listen(address).map_err(|cause| Error::system(&format!("listen on {address}"), &cause))
    }

    pub fn stop_listening(&mut self, address: SocketAddr) -> bool {
        self.manager.stop_listening(address)
    }

    pub fn is_listening(&self) -> bool {
        self.manager.is_listening()
    }

    /// The connections that were dropped before they had proved the secret.
    pub fn strangers(&self) -> u64 {
        self.manager.strangers
    }

    pub fn drops(&self) -> Drops {
        self.network.drops
    }

    /// The slots of the peers that must be written to or flushed.
    #[inline(always)]
    pub fn writers(&self) -> &[usize] {
        &self.writers
    }

    pub fn schedule_write(&mut self, slot: usize) {
        if self.is_writer.len() <= slot {
            self.is_writer.resize(slot + 1, false);
        }
        if !mem::replace(&mut self.is_writer[slot], true) {
            self.writers.push(slot);
            self.require_full_turn();
            self.service.note_work();
        }
    }

    /// Takes the entry at this index out of [`writers`](Self::writers). The last entry takes its place.
    pub fn finish_write(&mut self, index: usize) {
        self.is_writer[self.writers.swap_remove(index)] = false;
    }

    pub(super) fn cancel_write(&mut self, slot: usize) {
        if self.is_writer.get_mut(slot).is_some_and(mem::take) {
            self.writers.retain(|&other| other != slot);
        }
    }

    /// Whether [`handle_events`](super::handle_events) has anything to do.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    #[cold]
    pub fn report(&mut self, slot: usize, event: impl Into<LinkEvent>) {
        self.events.push_back((slot, event.into()));
        self.require_full_turn();
        self.service.note_work();
    }

    /// Tells the user that a lane has gone down, and why, or that it is back.
    pub(super) fn report_lane(&mut self, peer: Endpoint, lane: String, remote: &str, fault: Option<String>) {
        let (is_up, reason) = (fault.is_none(), fault.unwrap_or_else(|| "it answers again".into()));
        let change = LaneChange { peer, lane, remote: remote.into(), is_up, reason };
        self.report(peer.slot(), LinkEvent::Lane(Box::new(change)));
    }

    /// Forgets the events of a session that ends, and gives the changes of its lanes that were yet to be told.
    pub fn take_events(&mut self, slot: usize) -> Vec<LaneChange> {
        let mut changes = Vec::new();
        for (of, event) in mem::take(&mut self.events) {
            match event {
                LinkEvent::Lane(change) if of == slot => changes.push(*change),
                _ if of == slot => {}
                _ => self.events.push_back((of, event)),
            }
        }
        changes
    }

    /// Closes the listeners and the unfinished handshakes.
    pub fn stop_connecting(&mut self) {
        self.manager.shut();
    }

    /// Releases the devices. None touches a buffer after this.
    pub fn stop_devices(&mut self) {
        self.network.adapters = Default::default();
    }

    /// Stops all I/O and forgets every link, without trusting any of them.
    pub fn abort(&mut self) {
        self.stop_connecting();
        self.network = Network::default();
        (self.writers, self.is_writer, self.events) = Default::default();
        self.polled = Polled::default();
        self.service.withdraw();
        self.timers.clear();
        self.wake_fd.clear();
    }
}

/// Whether the service thread has been asked to come if the worker's owner stays away.
pub struct ServiceNeed {
    request: Arc<ServiceRequest>,
    is_requested: bool,
    needs_review: bool,
}

impl ServiceNeed {
    /// Whether the owner must check, as it leaves the engine, if the service thread is needed.
    #[inline(always)]
    pub fn needs_review(&self) -> bool {
        self.needs_review
    }

    pub fn set_review(&mut self, is_needed: bool) {
        self.needs_review = is_needed;
    }

    /// Notes that there is work which must be done even if the owner never calls again.
    #[inline]
    pub fn note_work(&mut self) {
        self.needs_review |= !self.is_requested;
    }

    pub fn set_needed(&mut self, is_needed: bool) {
        match (is_needed, mem::replace(&mut self.is_requested, is_needed)) {
            (true, false) => self.request.raise(),
            (false, true) => self.request.withdraw(),
            _ => {}
        }
    }

    pub fn raise(&mut self) {
        self.request.raise();
        self.is_requested = true;
    }

    pub fn withdraw(&mut self) {
        self.request.withdraw();
        (self.is_requested, self.needs_review) = (false, true);
    }
}
