//! Operations that move no data, and wait for a condition: a connection, a disconnect, a client or a message.

use std::{mem, time::Duration};

use super::{Engine, OpId, ops::Phase};
use crate::{
    error::Result,
    message::{Endpoint, Pattern, Status},
};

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

/// The lists of waiting operations differ in when they are checked.
#[derive(Clone, Copy, PartialEq, Eq)]
enum List {
    /// Checked in every turn.
    Sessions,
    /// Checked in a turn that follows any activity.
    Probes,
    /// Checked when a client arrives. These do not count as tasks: a server always has one, and a task disables the
    /// fast receive path.
    Accepts,
}

/// The indexes of the waiting operations, the oldest first.
#[derive(Default)]
pub struct Conditions {
    lists: [Vec<usize>; 3],
    /// The engine's activity count when the probes were last checked.
    probed_at: u64,
}

impl Condition {
    fn list_and_peer(self) -> (List, Endpoint) {
        match self {
            Self::Connected(peer) | Self::Dialled(peer) | Self::Closed(peer) => (List::Sessions, peer),
            Self::Message(pattern) | Self::Claim(pattern) => (List::Probes, pattern.source),
            Self::Client => (List::Accepts, Endpoint::ANY),
        }
    }
}

impl Engine {
    /// Starts an operation that is done when the condition holds. Call [`keep_outcome`](Self::keep_outcome) before it
    /// is collected.
    pub fn start_condition(&mut self, condition: Condition, timeout: Option<Duration>) -> OpId {
        // Earlier claims come first.
        self.check_probes();
        let (list, peer) = condition.list_and_peer();
        let (id, op) = self.ops.open(Phase::Waiting, Status::of(peer, 0));
        op.extra().condition = Some(condition);
        if !self.guarded(|engine| engine.end_if_met(id.index())) {
            self.tasks.conditions.lists[list as usize].push(id.index());
            if list != List::Accepts {
                self.count_task();
            }
            self.set_timeout(id, timeout);
        }
        id
    }

    /// Starts to close an endpoint. Closing continues if the operation is withdrawn.
    pub fn start_disconnect(&mut self, endpoint: Endpoint) -> OpId {
        self.begin_close(endpoint);
        self.start_condition(Condition::Closed(endpoint), Some(self.local.config.close_timeout))
    }

    /// Passes what a finished operation has obtained to the caller, so that it is no longer given back. Returns the
    /// claim, if the operation made one.
    pub fn keep_outcome(&mut self, id: OpId) -> Option<(OpId, Status)> {
        let op = &mut self.ops[id.index()];
        matches!(op.extra().condition.take(), Some(Condition::Claim(_)))
            .then_some((OpId(op.transfer), op.status))
    }

    #[inline]
    pub(super) fn check_conditions(&mut self) {
        let [sessions, probes, _] = &self.tasks.conditions.lists;
        if sessions.len() | probes.len() != 0 {
            self.check_list(List::Sessions);
            self.check_probes();
        }
    }

    fn check_probes(&mut self) {
        if mem::replace(&mut self.tasks.conditions.probed_at, self.reactor.activity) != self.reactor.activity
        {
            self.check_list(List::Probes);
        }
    }

    /// Call this when a client has arrived, or a listener has closed.
    pub fn check_accepts(&mut self) {
        self.check_list(List::Accepts);
    }

    #[cold]
    fn check_list(&mut self, list: List) {
        let mut waiting = mem::take(&mut self.tasks.conditions.lists[list as usize]);
        let before = waiting.len();
        self.guarded(|engine| waiting.retain(|&index| !engine.end_if_met(index)));
        self.tasks.len -= if list == List::Accepts { 0 } else { before - waiting.len() };
        // A dial that failed has added its disconnect meanwhile.
        waiting.append(&mut self.tasks.conditions.lists[list as usize]);
        self.tasks.conditions.lists[list as usize] = waiting;
    }

    /// True if the operation has ended.
    fn end_if_met(&mut self, index: usize) -> bool {
        let Some(condition) = self.ops[index].extra().condition else { return true };
        let status = self.ops[index].status;
        let outcome = match condition {
            Condition::Connected(peer) | Condition::Dialled(peer) => {
                self.is_connected(peer).map(|is_connected| is_connected.then_some(status))
            }
            Condition::Closed(peer) if self.has_ended(peer) => self.finish_close(peer).map(|()| Some(status)),
            Condition::Closed(_) => Ok(None),
            Condition::Client => self.next_client().map(|client| Some(Status::of(client?, 0))),
            Condition::Message(pattern) => self.probe(&pattern),
            Condition::Claim(pattern) => self.claim(&pattern).map(|claim| {
                let (claim, status) = claim?;
                self.ops[index].transfer = claim.0;
                Some(status)
            }),
        };
        outcome.transpose().map(|result| self.end_condition(index, condition, result)).is_some()
    }

    fn end_condition(&mut self, index: usize, condition: Condition, result: Result<Status>) {
        // The condition stays with the operation only if there is something to give back, should it be withdrawn.
        let holds_something =
            matches!(condition, Condition::Dialled(_) | Condition::Client | Condition::Claim(_));
        self.ops[index].extra().condition.take_if(|_| !holds_something || result.is_err());
        match result {
            Ok(status) => {
                self.ops[index].status = status;
                self.complete(index);
            }
            Err(error) => {
                self.fail(index, error);
                if let Condition::Dialled(peer) = condition {
                    self.disconnect_in_background(peer);
                }
            }
        }
    }

    fn disconnect_in_background(&mut self, endpoint: Endpoint) {
        if !self.is_closing {
            let op = self.start_disconnect(endpoint);
            if self.is_done(op) { drop(self.collect(op)) } else { self.ops[op.index()].disown() }
        }
    }

    fn unlist(&mut self, index: usize, condition: Condition) {
        let (list, _) = condition.list_and_peer();
        self.tasks.conditions.lists[list as usize].retain(|&other| other != index);
        self.tasks.len -= usize::from(list != List::Accepts);
    }

    pub(super) fn expire_condition(&mut self, index: usize, condition: Condition, timeout: Duration) {
        self.unlist(index, condition);
        let status = self.ops[index].status;
        let timed_out = |what| Err(self.timed_out(status.source, &format!("{what} within {timeout:?}")));
        let result = match condition {
            Condition::Connected(_) | Condition::Dialled(_) => timed_out("the connection was not made"),
            Condition::Client => timed_out("no client came"),
            Condition::Message(_) | Condition::Claim(_) => timed_out("no matching message came"),
            Condition::Closed(peer) => self.finish_close(peer).map(|()| status),
        };
        self.end_condition(index, condition, result);
    }

    /// Stops a wait, or gives back what a finished one has obtained.
    pub(super) fn withdraw_condition(&mut self, index: usize, condition: Condition) {
        let op = &self.ops[index];
        let (is_met, client, claim) = (op.phase == Phase::Done, op.status.source, OpId(op.transfer));
        if !is_met {
            self.unlist(index, condition);
        }
        match condition {
            Condition::Dialled(peer) | Condition::Closed(peer) => self.disconnect_in_background(peer),
            Condition::Client if is_met && self.slot_of(client).is_ok() => {
                self.clients.push_front(client);
                self.reactor.activity += 1;
                self.check_accepts();
            }
            Condition::Claim(_) if is_met => self.abandon(claim),
            _ => {}
        }
    }
}
