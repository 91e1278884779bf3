//! What the user is told about rails: their changes, and how they stand.

use std::fmt;

use crate::{
    message::Endpoint,
    os,
    protocol::{Engine, Notice, peer::Peer},
    transport::{Outlet, stream::LaneId},
    wireup::{Choice, Explanation, Role},
};

/// A lane has gone down, or has come back. No message is lost, repeated or reordered by either.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaneChange {
    /// The peer that the lane leads to.
    pub peer: Endpoint,
    /// The local resource, such as `tcp/eth0`.
    pub lane: String,
    /// The other end's address.
    pub remote: String,
    /// Whether the lane is in use again.
    pub is_up: bool,
    /// What happened, in words.
    pub reason: String,
}

impl fmt::Display for LaneChange {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.is_up { "up" } else { "down" };
        write!(out, "{} -> {} is {state}: {}", self.lane, self.remote, self.reason)
    }
}

impl Engine {
    /// Tells the user that a lane has gone down, and why, or that it is back.
    #[cold]
    pub(in crate::protocol) fn announce(&mut self, slot: usize, id: LaneId, fault: Option<String>) {
        let peer = &mut self.peers[slot];
        let Outlet::Stream(writer) = &mut peer.outlet else { return };
        let stands_by = id.is_udp() && writer.lanes[LaneId::tcp(id.rail()).0].may_carry;
        let (lane, rail) = (&mut writer.lanes[id.0], &mut peer.session.rails.known[id.rail()]);
        let (told, is_up) = (&mut rail.faults[usize::from(id.is_udp())], fault.is_none());
        // Nobody misses a lane that has never carried anything.
        if !lane.may_carry || told.is_none() == is_up || (stands_by && lane.totals.sent == 0 && !is_up) {
            return;
        }
        told.clone_from(&fault);
        lane.totals.failures += u64::from(!is_up);
        let reason = fault.unwrap_or_else(|| "it answers again".into());
        let change = LaneChange {
            peer: peer.endpoint,
            lane: rail.lane_name(id),
            remote: rail.remote.clone(),
            is_up,
            reason,
        };
        os::log!(info, peer = peer.label(), "{change}");
        self.notify(Notice::Lane(Box::new(change)));
    }
}

impl Peer {
    /// Wireup's record, with the lanes as they are now.
    pub(in crate::protocol) fn explain(&self) -> Explanation {
        let mut explanation = self.session.explanation.clone();
        let (Outlet::Stream(writer), known) = (&self.outlet, &self.session.rails.known) else {
            return explanation;
        };
        explanation.refusals.retain(|refusal| known.iter().all(|rail| rail.remote != refusal.remote));
        let (mut lanes, mut lifelines, quickest) = (Vec::new(), Vec::new(), writer.quickest());
        for (index, lane) in writer.lanes.iter().enumerate() {
            let (id, rail) = (LaneId(index), &known[LaneId(index).rail()]);
            let choice = |roles: &[Role], reason: &str| Choice {
                roles: roles.into(),
                is_encrypted: rail.is_encrypted,
                ..Choice::refusal(&rail.lane_name(id), &rail.remote, reason)
            };
            match &rail.faults[usize::from(id.is_udp())] {
                Some(fault) => explanation
                    .refusals
                    .push(choice(&[], &format!("it is down, and is being probed: {fault}"))),
                None if !lane.exists() => {}
                None if !lane.may_carry => {
                    lifelines.push(choice(&[Role::Wireup], "it stays open to tell whether the peer lives"))
                }
                None if writer.is_next_best(id) => {
                    let is_quickest = quickest.is_none_or(|quickest| quickest == id);
                    let has = |role: &Role| match role {
                        Role::Message | Role::Atomic => is_quickest,
                        Role::Wireup => !id.is_udp(),
                        Role::Bulk | Role::Rma => true,
                    };
                    lanes.push(choice(&Role::ALL.into_iter().filter(has).collect::<Vec<_>>(), &rail.reason));
                }
                None => {
                    explanation.refusals.push(choice(&[], "it stands by, in case tcp fails on this path"))
                }
            }
        }
        lanes.append(&mut lifelines);
        Explanation { lanes, ..explanation }
    }
}
