//! Runs the user's handlers, and keeps them from holding up everything else.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::{Engine, conditions};
use crate::{
    error::ErrorKind,
    link::{NoHandlers, Reactor, Review},
    memory::View,
    message::Endpoint,
    os,
    protocol::{
        active::{ActivePayload, BufferChoice, InboxStep, PeerInboxes, Permit},
        ops::{Epoch, Notice},
    },
    wire::{
        Malformed,
        frame::{CallNotice, FramePayload, Invocation, Reason},
    },
};

/// How long a turn runs handlers, and how long waits may end without running any. The service thread signals the
/// timer's expiry, so the check costs each handler one load, and neither path reads the clock.
const TIME_SLICE: Duration = Duration::from_millis(5);

/// The user's handlers.
pub trait Host {
    /// False for a caller that may not run them.
    const RUNS: bool = true;

    /// Whether something else is due, such as a deadline, so that the turn should run no more of them.
    fn is_interrupted(&self) -> bool;

    /// False if there is no such handler.
    fn run(&mut self, engine: &mut Engine, delivery: Delivery<'_>) -> bool;

    /// Chooses where an announced payload goes.
    fn place(&mut self, source: Endpoint, invocation: &Invocation, len: usize) -> BufferChoice;
}

impl Host for NoHandlers {
    const RUNS: bool = false;

    fn is_interrupted(&self) -> bool {
        true
    }

    fn run(&mut self, _: &mut Engine, _: Delivery<'_>) -> bool {
        false
    }

    fn place(&mut self, _: Endpoint, _: &Invocation, _: usize) -> BufferChoice {
        Err(Reason::NoHandler)
    }
}

/// An active message, as it is passed to its handler.
pub struct Delivery<'a> {
    pub source: Endpoint,
    pub invocation: &'a Invocation,
    pub payload: ActivePayload<'a>,
}

/// Keeps handlers from starving, and from starving the rest.
#[derive(Default)]
pub struct TimeSlice {
    /// Whether the next wait must take a turn, even if it could end without one.
    is_turn_due: bool,
    has_handlers: bool,
    /// The last turn that ran a handler outside a slice.
    handled_in: u64,
}

impl TimeSlice {
    pub fn require_turn(&mut self) {
        self.is_turn_due = true;
    }

    /// Called after each handler. A turn that runs more than one gets a time slice.
    #[inline(always)]
    fn count_handler(&mut self, reactor: &mut Reactor) {
        let turn = reactor.turns();
        if !reactor.timers.is_set(Review::Slice) && mem::replace(&mut self.handled_in, turn) == turn {
            begin_slice(reactor);
        }
    }
}

#[cold]
fn begin_slice(reactor: &mut Reactor) {
    reactor.timers.review_after(Review::Slice, || TIME_SLICE);
}

impl Engine {
    /// From now on, waits take a turn once in each time slice, so that no handler starves.
    pub fn expect_handlers(&mut self) {
        (self.slice.has_handlers, self.slice.is_turn_due) = (true, true);
    }

    #[inline(always)]
    pub fn is_turn_due(&self) -> bool {
        self.slice.is_turn_due
    }

    /// For a wait that is about to take its mandatory turn.
    pub fn begin_due_turn(&mut self) {
        self.slice.is_turn_due = false;
        if self.slice.has_handlers {
            begin_slice(&mut self.core.reactor);
        }
    }

    /// A permit for the message whose handler is running.
    pub fn permit(&mut self, source: Endpoint, bytes: usize, is_call: bool) -> Permit {
        self.active.permit(&mut self.core, source, bytes, is_call)
    }

    /// The deadline of the call whose handler is running.
    #[inline]
    pub fn call_deadline(&self) -> Option<Instant> {
        self.active.deadline
    }

    /// The epoch of the call whose handler is running.
    #[inline]
    pub fn call_epoch(&self) -> Epoch {
        self.active.call_epoch()
    }

    /// Whether a peer has cancelled a call that is open here, or has gone.
    pub fn is_call_cancelled(&self, caller: Endpoint, call: u64, epoch: Epoch) -> bool {
        self.core.peer(caller).is_none_or(|peer| !peer.link.is_established())
            || self.active.cancellations.contains(caller.slot(), call, epoch)
    }

    #[cold]
    pub(super) fn on_call_notice(&mut self, slot: usize, call: u64, notice: CallNotice) {
        match notice {
            CallNotice::Ended => self.active.cancellations.remove(slot, call),
            CallNotice::Cancelled => {
                self.active.cancellations.insert(slot, call);
                conditions::check_cancellations(self);
            }
        }
    }
}

/// Whether the handler of a message that arrives now may run at once, given its sender's backlog.
#[inline(always)]
pub fn may_run<H: Host>(inboxes: &PeerInboxes, slot: usize, backlog: usize, host: &H) -> bool {
    H::RUNS && inboxes.is_next(slot, backlog) && !host.is_interrupted()
}

/// Runs a message's handler now, unless others must run first or handlers may not run.
#[inline(always)]
pub fn run_in_place<H: Host>(
    engine: &mut Engine,
    source: Endpoint,
    invocation: &Invocation,
    payload: View<'_>,
    host: &mut H,
) -> bool {
    let is_next = may_run(&engine.active, source.slot(), engine.core.peers[source.slot()].backlog(), host);
    if is_next {
        run(engine, Delivery { source, invocation, payload: ActivePayload::InLink(payload) }, host);
    }
    is_next
}

pub fn on_message(
    engine: &mut Engine,
    source: Endpoint,
    invocation: Invocation,
    payload: FramePayload<'_>,
    host: &mut impl Host,
) -> Result<(), Malformed> {
    let slot = source.slot();
    match payload {
        FramePayload::Whole(bytes) if run_in_place(engine, source, &invocation, bytes, host) => {
            engine.core.budget.refund(bytes.len(), true)
        }
        _ => engine.active.queue(&mut engine.core, &mut engine.inbound[slot], invocation, payload)?,
    }
    if let FramePayload::Whole(bytes) = payload { engine.core.charge(slot, bytes.len()) } else { Ok(()) }
}

/// As [`on_message`], for a call with a deadline.
#[inline(never)]
pub fn on_timed_call(
    engine: &mut Engine,
    source: Endpoint,
    (invocation, time_left): (Invocation, Duration),
    payload: FramePayload<'_>,
    host: &mut impl Host,
) -> Result<(), Malformed> {
    engine.active.deadline = os::now().checked_add(time_left);
    let result = on_message(engine, source, invocation, payload, host);
    engine.active.deadline = None;
    result
}

#[inline(always)]
pub fn run(engine: &mut Engine, delivery: Delivery<'_>, host: &mut impl Host) {
    let Delivery { source, invocation, .. } = delivery;
    if !host.run(engine, delivery) {
        report_missing_handler(engine, source.slot(), invocation);
    }
    engine.slice.count_handler(&mut engine.core.reactor);
}

#[cold]
fn report_missing_handler(engine: &mut Engine, slot: usize, &Invocation { call, handler, .. }: &Invocation) {
    let peer = &engine.core.peers[slot];
    let Some(call) = call else {
        let what = format!("sent a message for handler {handler}, which is not set here; it was dropped");
        return engine.core.notify(Notice::Failed(peer.link.error(ErrorKind::Rejected, &what)));
    };
    engine.refuse_call(peer.endpoint, call, Reason::NoHandler);
}

/// Runs handlers round robin, one message per peer, until the inboxes are empty or the host interrupts.
#[inline(never)]
pub fn run_inboxes(engine: &mut Engine, host: &mut impl Host) {
    engine.active.review_paused(&mut engine.core);
    while let Some(slot) = engine.active.next_ready() {
        let source = engine.core.peers[slot].endpoint;
        let step = engine.active.step(&mut engine.core, &engine.inbound[slot]);
        let has_moved = !matches!(step, InboxStep::Wait);
        match step {
            InboxStep::Wait | InboxStep::Skip => {}
            InboxStep::Run(invocation, payload) => {
                run(engine, Delivery { source, invocation: &invocation, payload }, host);
                engine.active.end_delivery();
            }
            InboxStep::Place(invocation, len) => {
                // If the user's function calls `exit`, the exit hook uses the engine. So the compiler must not delay any
                // store to the engine past that call.
                std::hint::black_box(&raw mut *engine);
                let choice = host.place(source, &invocation, len);
                engine.active.place(&mut engine.core, &mut engine.inbound[slot], choice);
            }
        }
        engine.active.end_turn(slot, has_moved);
        if has_moved && host.is_interrupted() {
            break;
        }
    }
}
