//! The table of operations, and who is told when one ends.

use std::{
    any::Any,
    collections::VecDeque,
    mem,
    ops::{Index, IndexMut},
    time::{Duration, Instant},
};

use crate::{
    error::{Error, Result},
    link::{LaneChange, Timer, Timers},
    memory::{Held, Span},
    message::{Endpoint, Envelope, Filter, Pattern, Status},
    os,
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
    Done,
}

/// Who is told when an operation completes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CompletionTarget {
    Caller,
    Token(u64),
    /// The caller, who finds this token in the queue of ended operations, and still collects the operation.
    Listener(u64),
    /// The task of the operation with this index, which is suspended until then.
    Task(usize),
    Nobody,
}

/// One operation in the table. Its public fields belong to the part of the protocol that its phase names.
pub struct Op {
    pub phase: Phase,
    /// Whether completion takes the slow path: it uses `extra`, or its target is a listener, a task or nobody.
    is_special: bool,
    /// A receive for which the library allocates.
    pub allocates: bool,
    stamp: u32,
    completion_target: CompletionTarget,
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

/// The rarely used fields of an operation. It stays allocated for the slot's next use.
#[derive(Default)]
pub struct Extra {
    pub error: Option<Error>,
    pub payload: Held,
    pub args: Args,
    pub on_complete: Option<OnComplete>,
    pub condition: Option<Condition>,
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
        (self.completion_target, self.is_special) = (CompletionTarget::Nobody, true);
    }

    /// As [`disown`](Self::disown), for an operation whose buffer must live until then.
    pub fn detach(&mut self, buffer_owner: Option<BufferOwner>) {
        self.extra().buffer_owner = buffer_owner;
        self.disown();
    }

    pub fn take_condition(&mut self) -> Option<Condition> {
        self.extra.as_mut()?.condition.take()
    }

    pub fn has_listener(&self) -> bool {
        matches!(self.completion_target, CompletionTarget::Listener(_))
    }

    pub fn timeout(&self) -> Option<Duration> {
        Some(self.extra.as_ref()?.deadline?.1)
    }

    pub fn wake_at_end(&mut self, task: usize) {
        (self.completion_target, self.is_special) = (CompletionTarget::Task(task), true);
    }

    pub fn is_disowned(&self) -> bool {
        self.completion_target == CompletionTarget::Nobody
    }

    /// Whether a raw call started it.
    pub fn is_raw(&self) -> bool {
        matches!(self.completion_target, CompletionTarget::Token(_))
            || self.extra.as_ref().is_some_and(|extra| extra.is_raw)
    }

    pub fn has_failed(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| extra.error.is_some())
    }
}

#[derive(Default)]
pub struct Ops {
    slots: Vec<Op>,
    free: Vec<u32>,
    /// Those with a token that are done. Each stays in the table until its token is taken.
    finished: VecDeque<u32>,
    /// Those with a listener that have ended, and their tokens. Some may have been freed since.
    ended: VecDeque<(OpId, u64)>,
    /// The tasks of which an operation has ended.
    woken: Vec<usize>,
}

impl Ops {
    #[inline(always)]
    pub fn open(&mut self, phase: Phase, status: Status) -> (OpId, &mut Op) {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        let op = &mut self.slots[index as usize];
        (op.phase, op.status, op.arrival, op.transfer) = (phase, status, 0, 0);
        (OpId(u64::from(op.stamp) << 32 | u64::from(index)), op)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.slots.push(Op {
            phase: Phase::Free,
            is_special: false,
            allocates: false,
            stamp: 1,
            completion_target: CompletionTarget::Caller,
            status: Status::of(Endpoint::ANY, 0),
            pattern: Filter::any().pattern,
            sink: Span::EMPTY,
            order: 0,
            arrival: 0,
            transfer: 0,
            extra: None,
        });
        self.slots.len() as u32 - 1
    }

    /// The operation, unless it has been freed.
    #[inline]
    pub fn get(&mut self, id: OpId) -> Option<&mut Op> {
        self.slots.get_mut(id.index()).filter(|op| op.stamp == (id.0 >> 32) as u32 && op.phase != Phase::Free)
    }

    /// The operation's phase, which is `Free` also if its slot has been used again.
    pub fn phase(&self, id: OpId) -> Phase {
        let op = self.slots.get(id.index()).filter(|op| op.stamp == (id.0 >> 32) as u32);
        op.map_or(Phase::Free, |op| op.phase)
    }

    #[inline(always)]
    pub fn is_done(&self, op: OpId) -> bool {
        self.slots[op.index()].phase == Phase::Done
    }

    /// Whether an operation is a receive without a message.
    pub fn is_posted(&self, id: OpId) -> bool {
        self.phase(id) == Phase::Posted
    }

    pub fn take_woken(&mut self) -> impl Iterator<Item = usize> {
        self.woken.drain(..)
    }

    pub fn id(&self, index: usize) -> OpId {
        OpId(u64::from(self.slots[index].stamp) << 32 | index as u64)
    }

    pub fn indexes(&self) -> std::ops::Range<usize> {
        0..self.slots.len()
    }

    /// How many bytes a receive that is done has written, or 0 if it failed.
    pub fn received_len(&self, op: OpId) -> usize {
        let op = &self.slots[op.index()];
        if op.has_failed() { 0 } else { op.status.len.min(op.sink.len()) }
    }

    /// What a call or an allocating receive brought. Take it before the operation is collected.
    pub fn take_output(&mut self, op: OpId) -> (Args, Held) {
        let extra = self.slots[op.index()].extra();
        (extra.args, mem::take(&mut extra.payload))
    }

    #[inline(always)]
    pub fn complete(&mut self, index: usize, timers: &mut Timers, notices: &mut VecDeque<Notice>) {
        let op = &mut self.slots[index];
        op.phase = Phase::Done;
        if op.is_special {
            self.report_end(index, timers, notices);
        } else if let CompletionTarget::Token(_) = op.completion_target {
            self.finished.push_back(index as u32);
        }
    }

    fn report_end(&mut self, index: usize, timers: &mut Timers, notices: &mut VecDeque<Notice>) {
        let op = &mut self.slots[index];
        if let Some(extra) = &mut op.extra {
            extra.deadline.take().inspect(|&(at, _)| timers.remove(at, Timer::Op(index)));
            notices.extend(extra.buffer_owner.take().map(Notice::DeferredDrop));
        }
        match op.completion_target {
            CompletionTarget::Caller => {}
            CompletionTarget::Token(_) => self.finished.push_back(index as u32),
            CompletionTarget::Listener(token) => self.ended.push_back((self.id(index), token)),
            CompletionTarget::Task(task) => self.woken.push(task),
            CompletionTarget::Nobody => drop(self.free(index)),
        }
    }

    #[inline(never)]
    pub fn set_deadline(&mut self, op: OpId, timeout: Duration, timers: &mut Timers) {
        if let Some(at) = os::now().checked_add(timeout).filter(|_| !self.is_done(op)) {
            self.slots[op.index()].extra().deadline = Some((at, timeout));
            timers.add(at, Timer::Op(op.index()));
        }
    }

    #[inline(always)]
    pub fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    /// For a raw call that collects its operation itself.
    pub fn mark_raw(&mut self, op: OpId) {
        if !self.is_done(op) {
            self.slots[op.index()].extra().is_raw = true;
        }
    }

    /// Sends the operation's end to the queue of finished tokens.
    #[inline]
    pub fn complete_to_token(&mut self, op: OpId, token: u64) {
        self.slots[op.index()].completion_target = CompletionTarget::Token(token);
    }

    /// Frees the operation with a token that ended first, and gives its token and its result.
    #[inline(always)]
    pub fn take_finished(&mut self) -> Option<(u64, Result<Status>)> {
        let index = self.finished.pop_front()? as usize;
        let CompletionTarget::Token(token) =
            mem::replace(&mut self.slots[index].completion_target, CompletionTarget::Caller)
        else {
            unreachable!("only the holder of a handle changes the completion target, and a token leaves none")
        };
        Some((token, self.free(index)))
    }

    /// Makes [`take_ended`](Self::take_ended) return the token when the operation ends. False if it has ended already.
    #[inline]
    pub fn listen_for_end(&mut self, id: OpId, token: u64) -> bool {
        if self.ended.len() > 2 * self.slots.len() {
            // This bounds the queue of a caller who collects operations without ever taking their tokens.
            self.ended.retain(|&(id, _)| self.slots[id.index()].stamp == (id.0 >> 32) as u32);
        }
        let op = &mut self.slots[id.index()];
        let is_pending = op.phase != Phase::Done;
        if is_pending {
            (op.completion_target, op.is_special) = (CompletionTarget::Listener(token), true);
        }
        is_pending
    }

    /// Whether [`take_ended`](Self::take_ended) has a token. Those of operations that have been freed are dropped.
    #[inline]
    pub fn has_ended(&mut self) -> bool {
        while self.ended.front().is_some_and(|&(id, _)| self.id(id.index()) != id) {
            self.ended.pop_front();
        }
        !self.ended.is_empty()
    }

    /// The token of the operation with a listener that ended first.
    #[inline]
    pub fn take_ended(&mut self) -> Option<u64> {
        self.has_ended().then(|| self.ended.pop_front())?.map(|(_, token)| token)
    }

    /// The peer that an operation still waits for.
    pub fn awaited_peer(&self, op: OpId) -> Option<Endpoint> {
        Some(self.slots[op.index()].status.source).filter(|&peer| peer != Endpoint::ANY && !self.is_done(op))
    }

    #[inline(always)]
    pub(super) fn free(&mut self, index: usize) -> Result<Status> {
        let op = &mut self.slots[index];
        (op.phase, op.stamp) = (Phase::Free, op.stamp.wrapping_add(1));
        self.free.push(index as u32);
        if op.is_special {
            (op.is_special, op.completion_target) = (false, CompletionTarget::Caller);
            if let Some(extra) = &mut op.extra {
                (extra.payload, extra.args) = (Held::EMPTY, Args::default());
                (extra.on_complete, extra.condition, extra.is_raw) = (None, None, false);
                return extra.error.take().map_or(Ok(op.status), Err);
            }
        }
        Ok(op.status)
    }
}

impl Index<usize> for Ops {
    type Output = Op;

    #[inline(always)]
    fn index(&self, index: usize) -> &Op {
        &self.slots[index]
    }
}

impl IndexMut<usize> for Ops {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Op {
        &mut self.slots[index]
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
}
