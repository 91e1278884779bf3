//! The table of operations, and who is told when one ends.

mod list;
mod table;
mod unmapping;

use std::{
    any::Any,
    collections::VecDeque,
    mem,
    ops::{Index, IndexMut},
    time::{Duration, Instant},
};

pub use list::{Links, List};
pub use table::{OpRef, Table};

use crate::{
    error::{Error, Result},
    link::{LaneChange, Timer, Timers},
    memory::{Held, Span},
    message::{Endpoint, Envelope, Filter, Pattern, Status},
    os::{self, cuda::RawExport},
    region::LocalCounter,
    wire::frame::Args,
};

/// A user's value that the engine keeps alive. Only the worker's owner drops one, as that runs user code.
pub type BufferOwner = Box<dyn Any + Send>;

/// An event that the engine queues for the worker's owner.
pub enum Notice {
    Failed(Error),
    Closed(Endpoint),
    Lane(Box<LaneChange>),
    DeferredDrop(#[expect(dead_code, reason = "it is here to be dropped")] BufferOwner),
}

/// A slot in the table, with a generation stamp that detects reuse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpId(pub u64);

impl OpId {
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as u32 as usize
    }

    /// The id of the slot's next operation.
    #[inline(always)]
    fn next(self) -> Self {
        Self(self.0.wrapping_add(1 << 32))
    }
}

/// The state of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Free,
    Sending,
    /// A receive without a message.
    Posted,
    /// A receive whose message is on its way.
    Receiving,
    /// A message that a probe took out of matching.
    Claimed,
    /// A call without its reply.
    Calling,
    /// A call whose reply waits behind earlier active messages.
    Answered,
    /// A get or a flush without its answer.
    Fetching,
    /// A long put or get that is made directly.
    Copying,
    /// A wait for a counter.
    Watching,
    /// A wait for a [`Condition`].
    Waiting,
    /// A plan or a collective.
    Running,
    /// A raw send or put that has its result, while a peer has yet to unmap its device memory. Or a flush behind one.
    Unmapping,
    Done,
}

/// Who collects an operation.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Collector {
    Caller,
    /// The task whose index is the operation's token. It is suspended until the operation ends.
    Task,
    Nobody,
}

/// The queues of operations that have ended, from which the caller takes their tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Queue {
    /// Those of raw calls. Taking the token frees the operation.
    Finished,
    /// Those with a listener, who still collects the operation.
    Ended,
}

/// Where the end of an operation with a deadline or a dropped buffer has its effects.
pub type Effects<'a> = (&'a mut Timers, &'a mut VecDeque<Notice>);

/// One operation in the table. Its public fields belong to the part of the protocol that its phase names.
pub struct Op {
    pub phase: Phase,
    /// Whether completion takes the slow path: it uses `extra`, or the caller does not collect it.
    is_special: bool,
    /// The queue that it is in if it is done, and otherwise will join.
    queue: Option<Queue>,
    collector: Collector,
    /// A receive for which the library allocates. Its sink is empty.
    pub allocates: bool,
    id: OpId,
    pub links: Links,
    token: u64,
    /// Until a receive has matched, only its source is set.
    pub status: Status,
    pub pattern: Pattern,
    pub sink: Span,
    /// When a receive was posted. For a call, 1 if its reply has a place in the inbox.
    pub order: u64,
    /// When its message arrived, or 0.
    pub arrival: u64,
    /// The transfer that carries its payload, or 0. For a wait, its counter's address.
    pub transfer: u64,
    extra: Option<Box<Extra>>,
}

// Deep matching is limited by the cache lines that each receive takes.
const _: () = assert!(size_of::<Op>() <= 184);

/// The rarely used fields of an operation. It stays allocated for the slot's next use.
#[derive(Default)]
pub struct Extra {
    pub error: Option<Error>,
    pub payload: Held,
    pub args: Args,
    pub on_complete: Option<OnComplete>,
    pub condition: Option<Condition>,
    /// The caller may free its memory once the operation is done, so this must be unmapped first.
    export: Option<RawExport>,
    /// Whether it has a raw call's buffer, though it has no token.
    is_raw: bool,
    buffer_owner: Option<BufferOwner>,
    deadline: Option<(Instant, Duration)>,
}

impl Op {
    pub fn extra(&mut self) -> &mut Extra {
        self.is_special = true;
        self.extra.get_or_insert_default()
    }

    #[inline]
    pub fn on_complete(&self) -> Option<&OnComplete> {
        self.extra.as_ref()?.on_complete.as_ref()
    }

    /// Detaches the operation, so that it is freed when it completes.
    pub fn disown(&mut self) {
        (self.collector, self.is_special) = (Collector::Nobody, true);
    }

    /// As [`disown`](Self::disown), for an operation whose buffer must live until then.
    pub fn detach(&mut self, buffer_owner: Option<BufferOwner>) {
        self.extra().buffer_owner = buffer_owner;
        self.disown();
    }

    pub fn condition(&self) -> Option<Condition> {
        self.extra.as_ref()?.condition
    }

    pub fn take_condition(&mut self) -> Option<Condition> {
        self.extra.as_mut()?.condition.take()
    }

    pub fn has_listener(&self) -> bool {
        self.queue == Some(Queue::Ended) && self.collector == Collector::Caller
    }

    pub fn timeout(&self) -> Option<Duration> {
        Some(self.extra.as_ref()?.deadline?.1)
    }

    pub fn time_left(&self) -> Option<Duration> {
        Some(self.extra.as_ref()?.deadline?.0.saturating_duration_since(os::now()))
    }

    pub fn wake_at_end(&mut self, task: usize) {
        (self.collector, self.token, self.is_special) = (Collector::Task, task as u64, true);
    }

    pub fn is_disowned(&self) -> bool {
        self.collector == Collector::Nobody
    }

    /// Whether a raw call started it.
    pub fn is_raw(&self) -> bool {
        self.queue == Some(Queue::Finished) || self.extra.as_ref().is_some_and(|extra| extra.is_raw)
    }

    pub fn has_failed(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| extra.error.is_some())
    }

    #[inline(always)]
    pub fn id(&self) -> OpId {
        self.id
    }

    /// Whether it takes the slow path when it completes.
    #[inline(always)]
    pub fn is_special(&self) -> bool {
        self.is_special
    }

    /// Makes [`Ops::take_finished`] return the token when it ends. False if it has ended already.
    #[inline(always)]
    pub fn complete_to_token(&mut self, token: u64) -> bool {
        self.queue_at_end(Queue::Finished, token)
    }

    /// Makes [`Ops::take_ended`] return the token when it ends. False if it has ended already.
    #[inline(always)]
    pub fn listen_for_end(&mut self, token: u64) -> bool {
        self.queue_at_end(Queue::Ended, token)
    }

    #[inline(always)]
    fn queue_at_end(&mut self, queue: Queue, token: u64) -> bool {
        let is_pending = self.phase != Phase::Done;
        if is_pending {
            (self.queue, self.token) = (Some(queue), token);
        }
        is_pending
    }

    /// Makes a special operation plain again, and gives its error.
    #[inline(never)]
    fn reset(&mut self) -> Option<Error> {
        (self.is_special, self.collector) = (false, Collector::Caller);
        let extra = self.extra.as_mut()?;
        (extra.payload, extra.args) = (Held::EMPTY, Args::default());
        (extra.on_complete, extra.condition, extra.is_raw) = (None, None, false);
        extra.error.take()
    }
}

#[derive(Default)]
pub struct Ops {
    pub(super) table: Table,
    /// The first of the free records, which are linked by `after`.
    free: Option<OpRef>,
    /// By [`Queue`].
    queues: [List; 2],
    /// The tasks of which an operation has ended.
    woken: Vec<usize>,
    /// Those in [`Phase::Unmapping`], oldest first.
    unmapping: Vec<OpId>,
    /// Whether any operation has had an export. Until then, a completion tests nothing else for them.
    has_exported: bool,
}

impl Ops {
    #[inline(always)]
    pub fn open(&mut self, phase: Phase, status: Status) -> (OpId, &mut Op) {
        let at = self.reserve();
        let op = self.open_at(at, phase);
        op.status = status;
        (op.id, op)
    }

    /// The record that the next operation gets, if there is a free one.
    #[inline(always)]
    pub fn next_free(&self) -> Option<OpRef> {
        self.free
    }

    /// As [`next_free`](Self::next_free), but it makes one if necessary.
    #[inline(always)]
    pub fn reserve(&mut self) -> OpRef {
        self.free.unwrap_or_else(|| self.grow())
    }

    /// Opens an operation in the [next free](Self::next_free) record. The caller must set its status.
    #[inline(always)]
    pub fn open_at(&mut self, at: OpRef, phase: Phase) -> &mut Op {
        debug_assert_eq!(self.free, Some(at));
        let op = &mut self.table[at];
        (self.free, op.phase, op.arrival, op.transfer) = (op.links.after, phase, 0, 0);
        op
    }

    #[cold]
    fn grow(&mut self) -> OpRef {
        *self.free.insert(self.table.push(Op {
            phase: Phase::Free,
            is_special: false,
            queue: None,
            collector: Collector::Caller,
            allocates: false,
            id: OpId(self.table.len() as u64).next(),
            links: Links::default(),
            token: 0,
            status: Status::of(Endpoint::ANY, 0),
            pattern: Filter::any().pattern,
            sink: Span::EMPTY,
            order: 0,
            arrival: 0,
            transfer: 0,
            extra: None,
        }))
    }

    /// The address of an operation's record.
    #[inline(always)]
    pub fn locate(&self, id: OpId) -> OpRef {
        self.table.at(id.index())
    }

    /// The operation, unless it has been freed.
    #[inline]
    pub fn get(&mut self, id: OpId) -> Option<&mut Op> {
        let at = self.table.get(id.index())?;
        Some(&mut self.table[at]).filter(|op| op.id == id && op.phase != Phase::Free)
    }

    /// The operation's phase, which is `Free` also if its slot has been used again.
    pub fn phase(&self, id: OpId) -> Phase {
        let op = self.table.get(id.index()).map(|at| &self.table[at]).filter(|op| op.id == id);
        op.map_or(Phase::Free, |op| op.phase)
    }

    #[inline(always)]
    pub fn is_done(&self, op: OpId) -> bool {
        self[op.index()].phase == Phase::Done
    }

    pub fn is_pending(&self, id: OpId) -> bool {
        !matches!(self.phase(id), Phase::Free | Phase::Done)
    }

    /// Whether an operation is a receive without a message.
    pub fn is_posted(&self, id: OpId) -> bool {
        self.phase(id) == Phase::Posted
    }

    pub fn take_woken(&mut self) -> impl Iterator<Item = usize> {
        self.woken.drain(..)
    }

    pub fn id(&self, index: usize) -> OpId {
        self[index].id
    }

    pub fn indexes(&self) -> std::ops::Range<usize> {
        0..self.table.len()
    }

    /// How many bytes a receive that is done has written, or 0 if it failed.
    pub fn received_len(&self, op: OpId) -> usize {
        let op = &self[op.index()];
        if op.has_failed() { 0 } else { op.status.len.min(op.sink.len()) }
    }

    /// What a call or an allocating receive brought. Take it before the operation is collected.
    pub fn take_output(&mut self, op: OpId) -> (Args, Held) {
        let extra = self[op.index()].extra();
        (extra.args, mem::take(&mut extra.payload))
    }

    #[inline(always)]
    pub fn complete(&mut self, at: OpRef, effects: Effects<'_>) {
        if self.table[at].is_special {
            self.complete_special(at, effects);
        } else if !self.is_done_at(at) {
            self.complete_plain(at);
        }
    }

    /// For an operation that has not ended, and is not [special](Op::is_special).
    #[inline(always)]
    pub fn complete_plain(&mut self, at: OpRef) {
        let op = &mut self.table[at];
        debug_assert!(!op.is_special && op.phase != Phase::Done);
        op.phase = Phase::Done;
        if let Some(queue) = op.queue {
            self.queues[queue as usize].push(&mut self.table, at);
        }
    }

    #[inline(never)]
    fn complete_special(&mut self, at: OpRef, (timers, notices): Effects<'_>) {
        if self.has_exported && self.hold_if_mapped(at, timers) {
            return;
        }
        let op = &mut self.table[at];
        let was_done = mem::replace(&mut op.phase, Phase::Done) == Phase::Done;
        if let Some(extra) = &mut op.extra {
            extra.deadline.take().inspect(|&(at, _)| timers.remove(at, Timer::Op(op.id.index())));
            notices.extend(extra.buffer_owner.take().map(Notice::DeferredDrop));
        }
        let (collector, token) = (op.collector, op.token);
        if let Some(queue) = op.queue.filter(|_| !was_done) {
            self.queues[queue as usize].push(&mut self.table, at);
        }
        match collector {
            Collector::Caller => {}
            Collector::Task => self.woken.push(token as usize),
            Collector::Nobody => drop(self.collect(at)),
        }
    }

    #[inline(never)]
    pub fn set_deadline(&mut self, op: OpId, timeout: Duration, timers: &mut Timers) {
        if let Some(at) = os::now().checked_add(timeout).filter(|_| !self.is_done(op)) {
            self[op.index()].extra().deadline = Some((at, timeout));
            timers.add(at, Timer::Op(op.index()));
        }
    }

    /// For a raw call that collects its operation itself.
    pub fn mark_raw(&mut self, op: OpId) {
        if !self.is_done(op) {
            self[op.index()].extra().is_raw = true;
        }
    }

    /// As [`Op::listen_for_end`].
    #[inline]
    pub fn listen_for_end(&mut self, op: OpId, token: u64) -> bool {
        self[op.index()].listen_for_end(token)
    }

    /// Whether [`take_finished`](Self::take_finished) has a token.
    #[inline(always)]
    pub fn has_finished(&self) -> bool {
        self.queues[Queue::Finished as usize].first().is_some()
    }

    /// Frees the operation with a token that ended first, and gives its token and its result.
    #[inline(always)]
    pub fn take_finished(&mut self) -> Option<(u64, Result<Status>)> {
        let (at, token) = self.pop(Queue::Finished)?;
        Some((token, self.collect_unqueued(at)))
    }

    /// Whether [`take_ended`](Self::take_ended) has a token.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.queues[Queue::Ended as usize].first().is_some()
    }

    /// The token of the operation with a listener that ended first, among those that have not been freed.
    #[inline(always)]
    pub fn take_ended(&mut self) -> Option<u64> {
        self.pop(Queue::Ended).map(|(_, token)| token)
    }

    #[inline(always)]
    fn pop(&mut self, queue: Queue) -> Option<(OpRef, u64)> {
        let at = self.queues[queue as usize].pop(&self.table)?;
        self.table[at].queue = None;
        Some((at, self.table[at].token))
    }

    /// The peer that an operation still waits for.
    pub fn awaited_peer(&self, op: OpId) -> Option<Endpoint> {
        Some(self[op.index()].status.source).filter(|&peer| peer != Endpoint::ANY && !self.is_done(op))
    }

    #[inline(always)]
    pub fn is_done_at(&self, at: OpRef) -> bool {
        self.table[at].phase == Phase::Done
    }

    /// Frees an operation that is done, and gives its result.
    #[inline(always)]
    pub fn collect(&mut self, at: OpRef) -> Result<Status> {
        debug_assert_eq!(self.table[at].phase, Phase::Done);
        if let Some(queue) = self.table[at].queue {
            self.queues[queue as usize].remove(&mut self.table, at);
            self.table[at].queue = None;
        }
        self.collect_unqueued(at)
    }

    /// As [`collect`](Self::collect), but only if the operation has succeeded and needs nothing undone.
    #[inline(always)]
    pub fn collect_plain(&mut self, at: OpRef) -> Option<Status> {
        let op = &self.table[at];
        if op.phase != Phase::Done || op.is_special || op.queue.is_some() {
            return None;
        }
        Some(self.release(at).status)
    }

    #[inline(always)]
    fn collect_unqueued(&mut self, at: OpRef) -> Result<Status> {
        let op = self.release(at);
        if op.is_special
            && let Some(error) = op.reset()
        {
            return Err(error);
        }
        Ok(op.status)
    }

    #[inline(always)]
    fn release(&mut self, at: OpRef) -> &mut Op {
        let op = &mut self.table[at];
        (op.phase, op.id, op.links.after) = (Phase::Free, op.id.next(), self.free.replace(at));
        op
    }
}

impl Index<OpRef> for Ops {
    type Output = Op;

    #[inline(always)]
    fn index(&self, at: OpRef) -> &Op {
        &self.table[at]
    }
}

impl IndexMut<OpRef> for Ops {
    #[inline(always)]
    fn index_mut(&mut self, at: OpRef) -> &mut Op {
        &mut self.table[at]
    }
}

impl Index<usize> for Ops {
    type Output = Op;

    #[inline(always)]
    fn index(&self, index: usize) -> &Op {
        &self.table[self.table.at(index)]
    }
}

impl IndexMut<usize> for Ops {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Op {
        let at = self.table.at(index);
        &mut self.table[at]
    }
}

/// The action to take when an access succeeds.
pub enum OnComplete {
    Notice(Envelope),
    /// The notice is on its way, so the put can no longer be cancelled.
    Noticed,
    Count(LocalCounter),
    Flush {
        issued: u64,
        reports: bool,
    },
}

/// How many of a worker's sessions had ended at some time. The default is before every end.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Epoch(pub u64);

/// What an operation in [`Phase::Waiting`] waits for.
#[derive(Clone, Copy)]
pub enum Condition {
    Connected(Endpoint),
    /// As `Connected`, for an endpoint that the user does not know yet. It is closed unless the user gets it.
    Dialled(Endpoint),
    Closed(Endpoint),
    Client,
    Message(Pattern),
    /// As `Message`, and the message is claimed.
    Claim(Pattern),
    /// A peer has cancelled its call with this id, or has gone.
    Cancelled(Endpoint, u64, Epoch),
    /// The subscription with this id has an event.
    PeerEvent(u64),
}
