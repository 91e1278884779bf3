//! The table of operations, and how each of them ends.

use std::{
    collections::VecDeque,
    mem,
    ops::{Index, IndexMut},
    time::{Duration, Instant},
};

use super::{BufferOwner, Condition, Engine, Notice, matching::Arrival, one_sided::OnComplete};
use crate::{
    error::{Error, ErrorKind, Result},
    link::Timer,
    memory::{Held, Span},
    message::{Endpoint, Filter, Pattern, Status},
    os,
    wire::frame::Args,
};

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
pub enum CompletionTarget {
    Caller,
    Token(u64),
    /// The caller, who finds this token in the queue of ended operations, and still collects the operation.
    Listener(u64),
    /// The task of the operation with this index, which is suspended until then.
    Task(usize),
    Nobody,
}

/// An operation that is done and has a token. It stays in the table until that is taken.
pub struct Finished(u32);

/// One operation in the table.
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
    pub claim: Option<Arrival>,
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
    /// The operations with a listener that have ended, and their tokens. Some may have been freed since.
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

    pub fn is_watching(&self, id: OpId) -> bool {
        self.id(id.index()) == id && self.slots[id.index()].phase == Phase::Watching
    }

    /// Bounds the queue of a caller who collects operations without ever taking their tokens.
    #[cold]
    fn prune_ended(&mut self) {
        self.ended.retain(|&(id, _)| self.slots[id.index()].stamp == (id.0 >> 32) as u32);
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

    #[inline(always)]
    fn free(&mut self, index: usize) -> Result<Status> {
        let op = &mut self.slots[index];
        (op.phase, op.stamp) = (Phase::Free, op.stamp.wrapping_add(1));
        self.free.push(index as u32);
        if op.is_special {
            (op.is_special, op.completion_target) = (false, CompletionTarget::Caller);
            if let Some(extra) = &mut op.extra {
                (extra.payload, extra.args) = (Held::EMPTY, Args::default());
                (extra.claim, extra.on_complete, extra.is_raw) = (None, None, false);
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

impl Engine {
    #[inline(always)]
    pub fn is_done(&self, op: OpId) -> bool {
        self.ops[op.index()].phase == Phase::Done
    }

    /// Whether an operation is a receive without a message.
    pub fn is_posted(&mut self, op: OpId) -> bool {
        self.ops.get(op).is_some_and(|op| op.phase == Phase::Posted)
    }

    /// Frees an operation that is done, and gives its result.
    #[inline(always)]
    pub fn collect(&mut self, op: OpId) -> Result<Status> {
        self.ops.free(op.index())
    }

    /// How many bytes a receive that is done has written, or 0 if it failed.
    pub fn received_len(&self, op: OpId) -> usize {
        let op = &self.ops[op.index()];
        if op.has_failed() { 0 } else { op.status.len.min(op.sink.len()) }
    }

    /// What a call or an allocating receive brought. Take it before the operation is collected.
    pub fn take_output(&mut self, op: OpId) -> (Args, Held) {
        let extra = self.ops[op.index()].extra();
        (extra.args, mem::take(&mut extra.payload))
    }

    #[inline(always)]
    pub(super) fn complete(&mut self, index: usize) {
        self.reactor.activity += 1;
        let op = &mut self.ops[index];
        op.phase = Phase::Done;
        if op.is_special {
            self.announce_end(index);
        } else if let CompletionTarget::Token(_) = op.completion_target {
            self.finished.push_back(Finished(index as u32));
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, index: usize, error: Error) {
        self.ops[index].extra().error = Some(error);
        self.complete(index);
    }

    /// An operation that has failed before it began.
    #[cold]
    pub fn failed_op(&mut self, error: Error) -> OpId {
        let (op, _) = self.ops.open(Phase::Sending, Status::of(Endpoint::ANY, 0));
        self.fail(op.index(), error);
        op
    }

    fn announce_end(&mut self, index: usize) {
        let op = &mut self.ops[index];
        let completion_target = op.completion_target;
        if let Some((deadline, buffer_owner)) =
            op.extra.as_mut().map(|extra| (extra.deadline.take(), extra.buffer_owner.take()))
        {
            deadline.inspect(|&(at, _)| self.reactor.timers.remove(at, Timer::Op(index)));
            buffer_owner.into_iter().for_each(|buffer_owner| self.notify(Notice::DeferredDrop(buffer_owner)));
        }
        match completion_target {
            CompletionTarget::Caller => {}
            CompletionTarget::Token(_) => self.finished.push_back(Finished(index as u32)),
            CompletionTarget::Listener(token) => self.ops.ended.push_back((self.ops.id(index), token)),
            CompletionTarget::Task(task) => self.ops.woken.push(task),
            CompletionTarget::Nobody => drop(self.ops.free(index)),
        }
    }

    #[inline(always)]
    pub(super) fn set_timeout(&mut self, op: OpId, timeout: Option<Duration>) {
        if let Some(timeout) = timeout {
            self.guarded(|engine| engine.set_deadline(op.index(), timeout));
        }
    }

    fn set_deadline(&mut self, index: usize, timeout: Duration) {
        if let Some(at) = os::now().checked_add(timeout).filter(|_| self.ops[index].phase != Phase::Done) {
            self.ops[index].extra().deadline = Some((at, timeout));
            self.reactor.timers.add(at, Timer::Op(index));
        }
    }

    /// For a raw call that collects its operation itself.
    pub fn mark_raw(&mut self, op: OpId) {
        if !self.is_done(op) {
            self.ops[op.index()].extra().is_raw = true;
        }
    }

    /// Sends the operation's end to the queue of finished tokens.
    #[inline]
    pub fn complete_to_token(&mut self, op: OpId, token: u64) {
        self.ops[op.index()].completion_target = CompletionTarget::Token(token);
    }

    /// Frees the operation with a token that ended first, and gives its token and its result.
    #[inline(always)]
    pub fn take_finished(&mut self) -> Option<(u64, Result<Status>)> {
        let index = self.finished.pop_front()?.0 as usize;
        let CompletionTarget::Token(token) =
            mem::replace(&mut self.ops[index].completion_target, CompletionTarget::Caller)
        else {
            unreachable!("only the holder of a handle changes the completion target, and a token leaves none")
        };
        Some((token, self.ops.free(index)))
    }

    /// Makes [`take_ended`](Self::take_ended) return the token when the operation ends. False if it has ended already.
    #[inline]
    pub fn listen_for_end(&mut self, id: OpId, token: u64) -> bool {
        if self.ops.ended.len() > 2 * self.ops.slots.len() {
            self.ops.prune_ended();
        }
        let op = &mut self.ops[id.index()];
        let is_pending = op.phase != Phase::Done;
        if is_pending {
            (op.completion_target, op.is_special) = (CompletionTarget::Listener(token), true);
        }
        is_pending
    }

    /// The token of the operation with a listener that ended first, among those that have not been freed.
    #[inline]
    pub fn take_ended(&mut self) -> Option<u64> {
        loop {
            let (id, token) = self.ops.ended.pop_front()?;
            if self.ops.id(id.index()) == id {
                return Some(token);
            }
        }
    }

    /// Calls [`copy_if_short`](Self::copy_if_short) for every operation with a listener.
    pub fn copy_listened_sends(&mut self) {
        for index in self.ops.indexes() {
            if let CompletionTarget::Listener(_) = self.ops[index].completion_target {
                self.copy_if_short(self.ops.id(index));
            }
        }
    }

    pub(super) fn expire(&mut self, index: usize) {
        let op = &mut self.ops[index];
        let Some((_, timeout)) = op.extra().deadline else { return };
        let (phase, peer) = (op.phase, op.status.source);
        if let Some(condition) = op.extra().condition {
            return self.expire_condition(index, condition, timeout);
        } else if phase == Phase::Running && self.expire_task(index, timeout) {
            return;
        }
        self.before_timeout(index);
        self.withdraw(index);
        let what = match phase {
            Phase::Sending => "the send did not complete",
            Phase::Posted => "no matching message came",
            Phase::Receiving => "the message matched, but its payload did not all come",
            Phase::Fetching | Phase::Copying => "the access did not complete",
            Phase::Watching => "the counter did not reach its value",
            Phase::Running => "the collective did not complete",
            _ => "no reply came",
        };
        self.fail(index, self.timed_out(peer, &format!("{what} within {timeout:?}")));
    }

    /// Makes the engine let go of an operation's buffer at once. No message that it matched is lost.
    pub(super) fn withdraw(&mut self, index: usize) {
        if let Some(condition) = self.ops[index].extra.as_mut().and_then(|extra| extra.condition.take()) {
            return self.withdraw_condition(index, condition);
        }
        match self.ops[index].phase {
            Phase::Sending | Phase::Calling | Phase::Answered => self.withdraw_send(index),
            Phase::Posted | Phase::Receiving | Phase::Claimed | Phase::Done => self.withdraw_receive(index),
            Phase::Fetching => self.withdraw_fetch(index),
            Phase::Copying | Phase::Running => self.withdraw_task(index),
            Phase::Watching => self.withdraw_watch(index),
            Phase::Waiting | Phase::Free => {}
        }
    }

    /// Ends an operation whose result nobody wants, at once.
    pub fn abandon(&mut self, op: OpId) {
        if self.ops.get(op).is_some() {
            self.guarded(|engine| engine.withdraw(op.index()));
            self.ops[op.index()].disown();
            self.complete(op.index());
        }
    }

    /// Takes over an operation whose handle was dropped. A receive or a wait does not go on; all else does.
    pub fn adopt(&mut self, id: OpId, buffer_owner: Option<BufferOwner>) {
        let Some(op) = self.ops.get(id) else {
            return buffer_owner
                .into_iter()
                .for_each(|buffer_owner| self.notify(Notice::DeferredDrop(buffer_owner)));
        };
        (op.extra().buffer_owner, op.completion_target) = (buffer_owner, CompletionTarget::Nobody);
        if matches!(
            op.phase,
            Phase::Posted
                | Phase::Receiving
                | Phase::Claimed
                | Phase::Answered
                | Phase::Watching
                | Phase::Waiting
                | Phase::Done
        ) {
            self.abandon(id);
        }
    }

    /// Asks for an operation to end without effect. It ends either so, or as it would have.
    pub fn cancel(&mut self, id: OpId) {
        match self.ops.get(id).map(|op| op.phase) {
            Some(phase @ (Phase::Posted | Phase::Watching | Phase::Waiting | Phase::Running)) => {
                self.guarded(|engine| engine.withdraw(id.index()));
                let text = match phase {
                    Phase::Posted => "the receive was cancelled",
                    Phase::Watching | Phase::Waiting => "the wait was cancelled",
                    _ => "the plan or collective was cancelled; the steps that it had taken stand",
                };
                self.fail(id.index(), Error::new(ErrorKind::Cancelled, text));
            }
            Some(Phase::Sending | Phase::Calling)
                if !matches!(self.ops[id.index()].on_complete(), Some(OnComplete::Noticed)) =>
            {
                self.guarded(|engine| engine.cancel_send(id.index()))
            }
            _ => {}
        }
    }
}
