//! Operations that move no data, and wait for a condition: a connection, a disconnect, a client, a message, a call's
//! cancellation or a peer's event.

use std::{mem, time::Duration};

use super::Engine;
use crate::{
    error::Result,
    message::{Endpoint, Status},
    protocol::ops::{Condition, OpId, Phase},
};

/// The lists of waiting operations differ in when they are checked.
#[derive(Clone, Copy, PartialEq, Eq)]
enum List {
    /// Checked in every turn.
    Sessions,
    /// Checked in a turn that follows any activity.
    Probes,
    /// Checked when a client arrives.
    Accepts,
    /// Checked when a call is cancelled, or a session ends.
    Cancellations,
    /// Checked when an event is published.
    PeerEvents,
}

impl List {
    /// Whether its operations count as tasks. A server always has some of the others, and a task disables the fast
    /// receive path.
    fn has_tasks(self) -> bool {
        matches!(self, Self::Sessions | Self::Probes)
    }
}

/// The indexes of the waiting operations, the oldest first.
#[derive(Default)]
pub struct Conditions {
    lists: [Vec<usize>; 5],
    /// The engine's activity count when the probes were last checked.
    probed_at: u64,
}

impl Condition {
    fn list_and_peer(self) -> (List, Endpoint) {
        match self {
            Self::Connected(peer) | Self::Dialled(peer) | Self::Closed(peer) => (List::Sessions, peer),
            Self::Message(pattern) | Self::Claim(pattern) => (List::Probes, pattern.source),
            Self::Client => (List::Accepts, Endpoint::ANY),
            Self::Cancelled(caller, ..) => (List::Cancellations, caller),
            Self::PeerEvent(_) => (List::PeerEvents, Endpoint::ANY),
        }
    }
}

impl Engine {
    /// Starts an operation that is done when the condition holds. Call [`keep_outcome`](Self::keep_outcome) before it
    /// is collected.
    pub fn start_condition(&mut self, condition: Condition, timeout: Option<Duration>) -> OpId {
        // Earlier claims come first.
        check_probes(self);
        let (list, peer) = condition.list_and_peer();
        let (id, op) = self.core.ops.open(Phase::Waiting, Status::of(peer, 0));
        op.extra().condition = Some(condition);
        if !self.guarded(|engine| end_if_met(engine, id.index())) {
            self.conditions.lists[list as usize].push(id.index());
            if list.has_tasks() {
                self.core.add_task();
            }
            self.core.with_timeout(id, timeout);
        }
        id
    }

    /// Starts to close an endpoint. Closing continues if the operation is withdrawn.
    pub fn start_disconnect(&mut self, endpoint: Endpoint) -> OpId {
        self.begin_close(endpoint);
        self.start_condition(Condition::Closed(endpoint), Some(self.core.config().close_timeout))
    }

    /// Passes a finished operation's outcome to the caller: what it has obtained is no longer given back, and a loss
    /// counts as reported. Returns the claim, if the operation made one.
    pub fn keep_outcome(&mut self, id: OpId) -> Option<(OpId, Status)> {
        let op = &mut self.core.ops[id.index()];
        match op.take_condition()? {
            Condition::Claim(_) => return Some((OpId(op.transfer), op.status)),
            Condition::Closed(peer) => self.release_endpoint(peer),
            _ => {}
        }
        None
    }

    /// Call this when a client has arrived, or a listener has closed.
    pub fn check_accepts(&mut self) {
        check_list(self, List::Accepts);
    }
}

pub fn check_cancellations(engine: &mut Engine) {
    check_list(engine, List::Cancellations);
}

pub fn check_peer_events(engine: &mut Engine) {
    check_list(engine, List::PeerEvents);
}

#[inline]
pub fn check(engine: &mut Engine) {
    let [sessions, probes, ..] = &engine.conditions.lists;
    if sessions.len() | probes.len() != 0 {
        check_list(engine, List::Sessions);
        check_probes(engine);
    }
}

fn check_probes(engine: &mut Engine) {
    if mem::replace(&mut engine.conditions.probed_at, engine.core.reactor.activity())
        != engine.core.reactor.activity()
    {
        check_list(engine, List::Probes);
    }
}

#[cold]
fn check_list(engine: &mut Engine, list: List) {
    let mut waiting = mem::take(&mut engine.conditions.lists[list as usize]);
    let before = waiting.len();
    engine.guarded(|engine| waiting.retain(|&index| !end_if_met(engine, index)));
    (waiting.len()..before).filter(|_| list.has_tasks()).for_each(|_| engine.core.remove_task());
    // A dial that failed has added its disconnect meanwhile.
    waiting.append(&mut engine.conditions.lists[list as usize]);
    engine.conditions.lists[list as usize] = waiting;
}

/// True if the operation has ended.
fn end_if_met(engine: &mut Engine, index: usize) -> bool {
    let Some(condition) = engine.core.ops[index].extra().condition else { return true };
    let status = engine.core.ops[index].status;
    let outcome = match condition {
        Condition::Connected(peer) | Condition::Dialled(peer) => {
            engine.is_connected(peer).map(|is_connected| is_connected.then_some(status))
        }
        Condition::Closed(peer) if engine.has_ended(peer) => engine.finish_close(peer).map(|()| Some(status)),
        Condition::Closed(_) => Ok(None),
        Condition::Client => engine.next_client().map(|client| Some(Status::of(client?, 0))),
        Condition::Cancelled(caller, call, epoch) => {
            Ok(engine.is_call_cancelled(caller, call, epoch).then_some(status))
        }
        Condition::PeerEvent(id) => Ok(engine.subscribers.has_event(id).then_some(status)),
        Condition::Message(pattern) => engine.probe(&pattern),
        Condition::Claim(pattern) => engine.claim(&pattern).map(|claim| {
            let (claim, status) = claim?;
            engine.core.ops[index].transfer = claim.0;
            Some(status)
        }),
    };
    outcome.transpose().map(|result| end_condition(engine, index, condition, result)).is_some()
}

fn end_condition(engine: &mut Engine, index: usize, condition: Condition, result: Result<Status>) {
    // The condition stays with the operation if there is something to give back should it be withdrawn, or a loss that
    // only its caller can take.
    let stays = match condition {
        Condition::Dialled(_) | Condition::Client | Condition::Claim(_) => result.is_ok(),
        Condition::Closed(_) => result.is_err(),
        _ => false,
    };
    engine.core.ops[index].extra().condition.take_if(|_| !stays);
    match result {
        Ok(status) => {
            engine.core.ops[index].status = status;
            engine.core.complete(index);
        }
        Err(error) => {
            engine.core.fail(index, error);
            if let Condition::Dialled(peer) = condition {
                close_unknown_endpoint(engine, peer);
            }
        }
    }
}

/// The user never got the endpoint, so it has no loss to report.
fn close_unknown_endpoint(engine: &mut Engine, endpoint: Endpoint) {
    engine.sessions.unpin(&engine.core, endpoint);
    disconnect_in_background(engine, endpoint);
}

fn disconnect_in_background(engine: &mut Engine, endpoint: Endpoint) {
    if !engine.core.is_closing {
        let op = engine.start_disconnect(endpoint);
        if engine.is_done(op) { drop(engine.collect(op)) } else { engine.core.ops[op.index()].disown() }
    }
}

fn unlist(engine: &mut Engine, index: usize, condition: Condition) {
    let (list, _) = condition.list_and_peer();
    engine.conditions.lists[list as usize].retain(|&other| other != index);
    if list.has_tasks() {
        engine.core.remove_task();
    }
}

pub fn expire(engine: &mut Engine, index: usize, condition: Condition, timeout: Duration) {
    unlist(engine, index, condition);
    let status = engine.core.ops[index].status;
    let timed_out = |what| Err(engine.core.timed_out(status.source, &format!("{what} within {timeout:?}")));
    let result = match condition {
        Condition::Connected(_) | Condition::Dialled(_) => timed_out("the connection was not made"),
        Condition::Client => timed_out("no client came"),
        Condition::PeerEvent(_) => timed_out("no event came"),
        // Its timeout is the deadline of the call.
        Condition::Cancelled(..) => Ok(status),
        Condition::Message(_) | Condition::Claim(_) => timed_out("no matching message came"),
        Condition::Closed(peer) => engine.finish_close(peer).map(|()| status),
    };
    end_condition(engine, index, condition, result);
}

/// Stops a wait, or gives back what a finished one has obtained.
pub fn withdraw(engine: &mut Engine, index: usize, condition: Condition) {
    let op = &engine.core.ops[index];
    let (is_met, client, claim) = (op.phase == Phase::Done, op.status.source, OpId(op.transfer));
    if !is_met {
        unlist(engine, index, condition);
    }
    match condition {
        Condition::Dialled(peer) => close_unknown_endpoint(engine, peer),
        Condition::Closed(peer) if !is_met => disconnect_in_background(engine, peer),
        Condition::Client if is_met && engine.core.slot_of(client).is_ok() => {
            engine.sessions.return_client(client);
            engine.core.reactor.note_activity();
            engine.check_accepts();
        }
        Condition::Claim(_) if is_met => engine.abandon(claim),
        _ => {}
    }
}
