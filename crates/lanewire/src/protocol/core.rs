//! What every part of the protocol works on: the operations, the peers with their links, and the budget.

use std::{collections::VecDeque, mem, net::SocketAddr, sync::Arc, time::Duration};

use slab::Slab;

use super::{
    budget::Budget,
    history::History,
    ops::{BufferOwner, Notice, OnComplete, OpId, Ops, Phase},
    peer::{Peer, Wakeups},
};
use crate::{
    config::Config,
    error::{Error, ErrorKind, Result},
    link::{Explanation, LocalResources, Reactor, rdma::Rdma},
    message::{Endpoint, Status},
    region::Registry,
    wire::{
        Malformed,
        frame::{Kind, Location, Reason},
    },
};

/// An owner that never calls must not make the queue of notices grow for ever.
const MAX_NOTICES: usize = 1 << 20;
/// One peer can cause any number of refusals, which must leave room for the ends of sessions.
const MAX_REFUSALS: usize = MAX_NOTICES / 2;

pub struct Core {
    /// Declared before all that owns a buffer, so that its devices stop first.
    pub reactor: Reactor,
    pub(super) peers: Slab<Peer>,
    pub ops: Ops,
    pub notices: VecDeque<Notice>,
    pub(super) budget: Budget,
    pub(super) wakeups: Wakeups,
    pub(super) regions: Arc<Registry>,
    /// The slots of the peers whose payloads are being copied straight from their memory. Each counts in `tasks`, so that
    /// turns go on without a frame.
    pub(super) copying: Vec<usize>,
    /// The offer in the frame that is being dispatched.
    pub(super) offer: Option<Location>,
    /// A temporary buffer, used within one call.
    pub(super) scratch: Vec<u8>,
    /// Whether the worker has begun to close.
    pub(super) is_closing: bool,
    local: Arc<LocalResources>,
    /// How many things wait for the engine's turns, and not for a frame: tasks, long copies and waits for counters.
    tasks: usize,
    have_replies_changed: bool,
    pub history: Box<History>,
}

impl Core {
    pub(super) fn new(local: Arc<LocalResources>, regions: Arc<Registry>, reactor: Reactor) -> Self {
        let (peers, ops, notices, wakeups, scratch) = Default::default();
        let budget = Budget::new(local.config.unmatched_budget.0);
        Self {
            reactor,
            peers,
            ops,
            notices,
            budget,
            wakeups,
            regions,
            copying: Vec::new(),
            offer: None,
            scratch,
            is_closing: false,
            local,
            tasks: 0,
            have_replies_changed: false,
            history: Box::default(),
        }
    }

    #[inline(always)]
    pub(super) fn config(&self) -> &Config {
        &self.local.config
    }

    #[inline(always)]
    pub(super) fn slot_of(&self, endpoint: Endpoint) -> Result<usize> {
        self.peer(endpoint).map(|_| endpoint.slot()).ok_or_else(|| unknown(endpoint))
    }

    #[inline(always)]
    pub(super) fn peer(&self, endpoint: Endpoint) -> Option<&Peer> {
        self.peers.get(endpoint.slot()).filter(|peer| peer.endpoint == endpoint)
    }

    /// The slot of a peer that takes new operations.
    pub(super) fn open_slot(&self, endpoint: Endpoint) -> Result<usize> {
        let link = &self.peers[self.slot_of(endpoint)?].link;
        match link.cause_of_end() {
            Some(error) => Err(error.clone()),
            None if link.is_closing() => Err(link.error(ErrorKind::Closed, "is being closed")),
            None => Ok(endpoint.slot()),
        }
    }

    pub(super) fn slots(&self) -> Vec<usize> {
        self.peers.iter().map(|(slot, _)| slot).collect()
    }

    pub fn worker_id_of(&self, endpoint: Endpoint) -> Option<u64> {
        Some(self.peer(endpoint)?.link.worker()).filter(|&id| id != 0)
    }

    pub fn peer_addr(&self, endpoint: Endpoint) -> Result<Option<SocketAddr>> {
        Ok(self.peers[self.slot_of(endpoint)?].link.peer_addr())
    }

    pub fn rank_of(&self, endpoint: Endpoint) -> Option<u32> {
        self.peer(endpoint)?.link.rank()
    }

    pub fn explain(&self, endpoint: Endpoint) -> Result<Explanation> {
        Ok(self.peers[self.slot_of(endpoint)?].link.explain(&self.reactor))
    }

    /// The peers that a flush would have to wait for, or report on.
    pub fn unflushed_peers(&self) -> Vec<Endpoint> {
        self.peers
            .iter()
            .filter(|(_, peer)| peer.accesses.needs_flush())
            .map(|(_, peer)| peer.endpoint)
            .collect()
    }

    pub(super) fn send_control(&mut self, slot: usize, kind: Kind, words: [u64; 2]) {
        self.peers[slot].send_control(&mut self.reactor, kind, words);
    }

    pub(super) fn rdma(&mut self, slot: usize) -> Option<Rdma<'_>> {
        self.peers[slot].link.rdma(&mut self.reactor)
    }

    /// Ends a get or a flush that has succeeded.
    pub fn finish_fetch(&mut self, slot: usize, id: OpId) {
        let (op, Peer { accesses, link, .. }) = (&self.ops[id.index()], &mut self.peers[slot]);
        match op.on_complete() {
            Some(OnComplete::Count(local_counter)) => local_counter.add(op.status.len as u64),
            Some(&OnComplete::Flush { issued, reports }) => {
                accesses.note_flushed(issued);
                if link.rdma(&mut self.reactor).is_some_and(|mut rdma| !rdma.finish_flush()) {
                    let what = "may have lost puts that were not flushed, as its RDMA adapter has failed; put them again";
                    accesses.keep_failure(link.error(ErrorKind::Rejected, what));
                }
                if let Some(error) = reports.then(|| accesses.take_failure()).flatten() {
                    return self.fail(id.index(), error);
                }
            }
            _ => {}
        }
        self.complete(id.index());
    }

    /// Charges an eager message to its sender's credit.
    #[inline(always)]
    pub(super) fn charge(&mut self, slot: usize, len: usize) -> Result<(), Malformed> {
        self.budget.charge(&mut self.peers[slot], &mut self.reactor, len)
    }

    /// For when replies to a peer have been queued or have left.
    #[inline]
    pub(super) fn check_replies(&mut self, slot: usize) {
        if self.peers[slot].replies.check(self.local.config.send_queue.0) {
            self.have_replies_changed = true;
            self.reactor.note_activity();
        }
    }

    /// Whether any peer's unread replies have crossed their limit since this was last asked.
    pub(super) fn take_change_of_replies(&mut self) -> bool {
        mem::take(&mut self.have_replies_changed)
    }

    #[inline(always)]
    pub(super) fn has_tasks(&self) -> bool {
        self.tasks != 0
    }

    pub(super) fn add_task(&mut self) {
        self.tasks += 1;
        self.reactor.require_full_turn();
        self.reactor.service.note_work();
    }

    pub(super) fn add_copying(&mut self, slot: usize) {
        if !self.copying.contains(&slot) {
            self.copying.push(slot);
            self.add_task();
        }
    }

    pub(super) fn remove_task(&mut self) {
        self.tasks -= 1;
    }

    #[inline(always)]
    pub(super) fn complete(&mut self, index: usize) {
        self.reactor.note_activity();
        self.ops.complete(self.ops.table.at(index), (&mut self.reactor.timers, &mut self.notices));
    }

    #[cold]
    pub(super) fn fail(&mut self, index: usize, error: Error) {
        if error.kind() != ErrorKind::Cancelled {
            self.history.record(&error);
        }
        self.ops[index].extra().error = Some(self.ranked(error));
        self.complete(index);
    }

    /// Adds the rank of the error's peer.
    pub fn ranked(&self, error: Error) -> Error {
        let rank = error.peer().and_then(|peer| self.rank_of(peer)).or(error.rank().map(|rank| rank as u32));
        error.with_rank(rank)
    }

    /// An operation that has failed before it began.
    #[cold]
    pub fn failed_op(&mut self, error: Error) -> OpId {
        let (op, _) = self.ops.open(Phase::Sending, Status::of(Endpoint::ANY, 0));
        self.fail(op.index(), error);
        op
    }

    /// The operation of a task that ended in its first advance.
    pub fn task_ended(&mut self, result: Result<usize>) -> OpId {
        match result {
            Ok(len) => self.completed_op(Status::of(Endpoint::ANY, len)),
            Err(error) => self.failed_op(error),
        }
    }

    /// An operation that has succeeded at once.
    #[inline]
    pub fn completed_op(&mut self, status: Status) -> OpId {
        let (op, _) = self.ops.open(Phase::Running, status);
        self.complete(op.index());
        op
    }

    #[inline(always)]
    pub(super) fn with_timeout(&mut self, op: OpId, timeout: Option<Duration>) -> OpId {
        if let Some(timeout) = timeout {
            self.ops.set_deadline(op, timeout, &mut self.reactor.timers);
        }
        op
    }

    pub(super) fn notify(&mut self, notice: Notice) {
        self.reactor.note_activity();
        let limit = match &notice {
            Notice::DeferredDrop(_) => usize::MAX,
            Notice::Failed(error) if matches!(error.kind(), ErrorKind::Rejected | ErrorKind::Denied) => {
                MAX_REFUSALS
            }
            _ => MAX_NOTICES,
        };
        if self.notices.len() < limit {
            self.notices.push_back(notice);
        }
    }

    /// Leaves a user's value to the worker's owner, as dropping it runs user code.
    pub(super) fn drop_later(&mut self, value: Option<BufferOwner>) {
        value.into_iter().for_each(|value| self.notify(Notice::DeferredDrop(value)));
    }

    /// Stops all I/O and forgets every peer, without trusting any of them.
    pub(super) fn abort(&mut self) {
        self.reactor.abort();
        self.peers.clear();
        (self.wakeups, self.copying, self.tasks) = Default::default();
    }

    #[cold]
    pub fn timed_out(&self, endpoint: Endpoint, what: &str) -> Error {
        let Some(peer) = self.peer(endpoint) else { return Error::new(ErrorKind::TimedOut, what) };
        let state = match peer.link.describe_outage() {
            Some(outage) => outage,
            None if peer.announced_from.is_blocked() => {
                "is held back, as too many of its earlier messages wait here (LANEWIRE_UNMATCHED_BUDGET)"
            }
            None if peer.announced_to.is_blocked() => {
                "has not received too many earlier messages (LANEWIRE_UNMATCHED_BUDGET)"
            }
            None => "is still connected, but may be busy or stopped",
        };
        Error::new(ErrorKind::TimedOut, format!("{what}; {} {state}", peer.link.label())).with_peer(endpoint)
    }

    pub(super) fn close_timed_out(&self, slot: usize, is_held_by_device: bool) -> Error {
        let timeout = self.config().close_timeout;
        let mut what =
            format!("did not take all that was sent to it within {timeout:?} (LANEWIRE_CLOSE_TIMEOUT)");
        if is_held_by_device {
            what = format!("{what}, as {HELD_BY_DEVICE}");
        }
        self.peers[slot].link.error(ErrorKind::TimedOut, &what)
    }

    /// Why the rest of a peer's message will never come.
    pub(super) fn loss_of_message(&self, source: Endpoint) -> Error {
        let Some(Peer { link, .. }) = self.peer(source) else { return unknown(source) };
        let gave_up = || link.error(ErrorKind::Rejected, "gave the message up before it was received");
        link.cause_of_end().cloned().unwrap_or_else(gave_up)
    }

    pub(super) fn loss_on_device(&self, source: Endpoint) -> Error {
        self.peer(source)
            .map_or_else(|| unknown(source), |_| self.refusal(source.slot(), Reason::DeviceFailed, 0))
    }

    /// Why an endpoint that is being closed declines a message.
    pub(super) fn reason_for_closing(&self) -> Reason {
        if self.is_closing { Reason::Closing } else { Reason::Disconnecting }
    }

    pub(super) fn refusal(&self, slot: usize, reason: Reason, handler: u32) -> Error {
        let denied = |why: &str| (ErrorKind::Denied, format!("refused the access: {why}"));
        let (kind, what) = match reason {
            Reason::Cancelled => {
                (ErrorKind::Cancelled, "did not get the message, as the send was cancelled".into())
            }
            Reason::Closing | Reason::Disconnecting => {
                (ErrorKind::Closed, "closed the endpoint without receiving the message".into())
            }
            Reason::Exiting => {
                (ErrorKind::PeerLost, "is lost: its process exits without receiving the message".into())
            }
            Reason::Refused => (ErrorKind::Rejected, "refused the message".into()),
            Reason::StaleKey => denied("the key is not one of its own, or has been revoked"),
            Reason::NoRight => denied("the key lacks the right for it"),
            Reason::OutOfRange => denied("it reaches past the end of the key's range"),
            Reason::Misaligned => denied("an atomic or a counter is not aligned to its size"),
            Reason::AtomicOnDevice => denied("atomics and counters do not work on device memory"),
            Reason::AdapterFailed => (ErrorKind::Rejected, "could not have its adapter execute an atomic, which may or may not have taken effect; its log (LANEWIRE_LOG) says why".into()),
            Reason::MixedMemory => denied("its parts do not all lie in host memory, or all on one device"),
            Reason::DeviceFailed => (ErrorKind::Rejected, "could not copy its device memory; its own error or its log (LANEWIRE_LOG) says why".into()),
            Reason::NoHandler => (ErrorKind::Rejected, format!("has no handler {handler}")),
            Reason::TooLong => (ErrorKind::Rejected, "has no room for a payload of that length".into()),
            Reason::UnreadReplies => (
                ErrorKind::Limit,
                "dropped the reply, as too many earlier ones waited to be read here (its LANEWIRE_UNMATCHED_BUDGET)".into(),
            ),
            Reason::Unanswered => {
                (ErrorKind::Rejected, format!("ran handler {handler}, which gave no reply"))
            }
        };
        self.peers[slot].link.error(kind, &what)
    }
}

pub const HELD_BY_DEVICE: &str = "this process's earlier work on a device buffer has not ended";

#[cold]
fn unknown(endpoint: Endpoint) -> Error {
    let text =
        format!("{endpoint:?} is not open on this worker: it ended long ago, or belongs to another worker");
    Error::new(ErrorKind::Closed, text).with_peer(endpoint)
}
