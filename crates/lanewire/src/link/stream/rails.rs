//! A stream's rails: each is a TCP connection and a UDP flow between one pair of devices. The dialler keeps a
//! connection on each path that may be a rail.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use crate::{
    link::{LaneChange, LaneStats, Reactor, Route, Session, timers::LinkTimer},
    message::Endpoint,
    os::{self, host::route_to},
    transport::{
        stream::{LaneId, MAX_RAILS, Writer},
        udp,
    },
    wire::{
        address::Address,
        handshake::{PeerInfo, SessionPosition},
    },
    wireup::{Candidate, Choice, DialId, Explanation, Goal, LocalResources, Plan, Role, Terms, select_rails},
};

/// A path that has worked is dialled this often. One that never has is dialled less and less, up to the longest pause.
const PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Rails {
    /// In the order of the stream's lanes.
    known: Vec<Rail>,
    /// The paths that the dialler keeps connected, and the peer's address. None if there is only one path.
    paths: Vec<KeptPath>,
    address: Option<Box<Address>>,
}

struct Rail {
    ends: (IpAddr, IpAddr),
    device: String,
    remote: String,
    reason: String,
    is_encrypted: bool,
    /// Why its connection and its flow are down, as the user was last told.
    faults: [Option<String>; 2],
}

struct KeptPath {
    candidate: Candidate,
    /// `None` while it is being dialled.
    dial_at: Option<Instant>,
    pause: Duration,
}

impl Rail {
    fn lane_name(&self, lane: LaneId) -> String {
        format!("{}/{}", if lane.is_udp() { "udp" } else { "tcp" }, self.device)
    }
}

fn is_connected(writer: &Writer, rail: usize) -> bool {
    writer.lanes[LaneId::tcp(rail).0].exists()
}

/// Whether a lane is a flow that is used only if its rail's connection fails.
fn stands_by(writer: &Writer, id: LaneId) -> bool {
    id.is_udp() && writer.lanes[LaneId::tcp(id.rail()).0].may_carry
}

impl Rails {
    pub fn len(&self) -> usize {
        self.known.len()
    }

    pub fn candidates(&self) -> impl Iterator<Item = &Candidate> {
        self.paths.iter().map(|path| &path.candidate)
    }

    /// Picks the further paths of a session that this side has just dialled.
    pub fn plan(&mut self, first: &Candidate, info: &PeerInfo, local: &LocalResources) {
        let candidates = select_rails(local, first, info, route_to);
        if candidates.len() > 1 {
            let path = |candidate| KeptPath { candidate, dial_at: Some(os::now()), pause: PAUSE };
            self.paths = candidates.into_iter().map(path).collect();
            self.address = Some(Box::new(info.address.clone()));
            self.paths[0].pause = Duration::ZERO;
        }
    }

    /// Gives the rail of a new connection, and whether that is new too.
    pub fn place(&mut self, terms: &Terms, candidate: &Candidate, writer: &Writer) -> (usize, bool) {
        let (ends, is_encrypted) = ((terms.local, terms.remote.ip()), terms.is_encrypted);
        let Choice { remote, reason, .. } = candidate.refused(&candidate.reason);
        for path in self.paths.iter_mut().filter(|path| path.candidate.remote_ip() == Some(ends.1)) {
            path.pause = Duration::ZERO;
        }
        let known = &mut self.known;
        if let Some(rail) = known.iter().position(|rail| rail.ends == ends) {
            (known[rail].remote, known[rail].reason, known[rail].is_encrypted) =
                (remote, reason, is_encrypted);
            return (rail, false);
        }
        let device = candidate.resource.device.clone();
        let new = Rail { ends, device, remote, reason, is_encrypted, faults: Default::default() };
        if known.len() < MAX_RAILS {
            known.reserve_exact(1);
            known.push(new);
            return (known.len() - 1, true);
        }
        // A client that roams leaves dead rails behind.
        let rail = (1..MAX_RAILS).find(|&rail| !is_connected(writer, rail)).unwrap_or(MAX_RAILS - 1);
        known[rail] = new;
        (rail, true)
    }

    /// Dials the kept paths that have no connection.
    pub fn dial(&mut self, slot: usize, session: &Session, writer: &Writer, reactor: &mut Reactor) {
        let Some(address) = &self.address else { return };
        for (index, KeptPath { candidate, dial_at, .. }) in self.paths.iter_mut().enumerate() {
            let leads_there = |rail: usize| candidate.remote_ip() == Some(self.known[rail].ends.1);
            let has_connection =
                (0..self.known.len()).any(|rail| leads_there(rail) && is_connected(writer, rail));
            let Some(at) = dial_at.filter(|_| !has_connection) else { continue };
            if at > os::now() {
                reactor.timers.add(at, LinkTimer::Rails(slot));
                continue;
            }
            let secret = reactor.local.config.secret.0.as_deref();
            let goal =
                Goal::Rail { address, secret: secret.filter(|_| matches!(session.route, Route::Host(..))) };
            let position = SessionPosition {
                session: session.id,
                epoch: session.epoch,
                adds_rail: true,
                ..Default::default()
            };
            let name = DialId { slot, rail: index + 1 };
            reactor.manager.dial(name, goal, Plan::of_rail(candidate, address.port), position);
            *dial_at = None;
        }
    }

    /// A dial has ended. False if it was for no kept path.
    pub fn on_dialled(&mut self, DialId { slot, rail }: DialId, reactor: &mut Reactor) -> bool {
        let Some(path) = rail.checked_sub(1).and_then(|index| self.paths.get_mut(index)) else {
            return false;
        };
        let at = os::now() + PAUSE.max(path.pause);
        (path.dial_at, path.pause) = (Some(at), LONGEST_PAUSE.min(path.pause * 2));
        reactor.timers.add(at, LinkTimer::Rails(slot));
        true
    }

    /// For when the dials that were under way have been stopped.
    pub fn forget_dials(&mut self) {
        for path in &mut self.paths {
            path.dial_at.get_or_insert_with(os::now);
        }
    }

    /// Notes that a lane has gone down, and why, or that it is back. Gives the change if the user should hear of it.
    pub fn note_change(
        &mut self,
        peer: Endpoint,
        writer: &mut Writer,
        id: LaneId,
        fault: Option<String>,
    ) -> Option<LaneChange> {
        let stands_by = stands_by(writer, id);
        let (lane, rail) = (&mut writer.lanes[id.0], &mut self.known[id.rail()]);
        let (told, is_up) = (&mut rail.faults[usize::from(id.is_udp())], fault.is_none());
        // The loss of a standby lane that has never carried anything is not worth telling.
        if !lane.may_carry || told.is_none() == is_up || (stands_by && lane.totals.sent == 0 && !is_up) {
            return None;
        }
        told.clone_from(&fault);
        lane.totals.failures += u64::from(!is_up);
        let reason = fault.unwrap_or_else(|| "it answers again".into());
        Some(LaneChange { peer, lane: rail.lane_name(id), remote: rail.remote.clone(), is_up, reason })
    }

    pub fn explain(&self, writer: &Writer, explanation: &mut Explanation) {
        let Explanation { lanes, refusals, .. } = explanation;
        refusals.retain(|refusal| self.known.iter().all(|rail| rail.remote != refusal.remote));
        lanes.clear();
        let (mut keepalives, quickest) = (Vec::new(), writer.quickest());
        for (index, lane) in writer.lanes.iter().enumerate() {
            let (id, rail) = (LaneId(index), &self.known[LaneId(index).rail()]);
            let choice = |roles: &[Role], reason: &str| Choice {
                roles: roles.into(),
                is_encrypted: rail.is_encrypted,
                ..Choice::refusal(&rail.lane_name(id), &rail.remote, reason)
            };
            match &rail.faults[usize::from(id.is_udp())] {
                Some(fault) => {
                    refusals.push(choice(&[], &format!("it is down, and is being probed: {fault}")))
                }
                None if !lane.exists() => {}
                None if !lane.may_carry => {
                    keepalives.push(choice(&[Role::Wireup], "it stays open to tell whether the peer lives"))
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
                None => refusals.push(choice(&[], "it stands by, in case tcp fails on this path")),
            }
        }
        lanes.append(&mut keepalives);
    }

    /// A flow that has only ever stood by is left out.
    pub fn lane_stats(&self, writer: &Writer, blank: &LaneStats) -> impl Iterator<Item = LaneStats> {
        let lanes = writer.lanes.iter().enumerate().map(|(index, lane)| (LaneId(index), lane));
        let used = lanes.filter(|&(id, lane)| {
            lane.may_carry && (!stands_by(writer, id) || lane.totals.sent + lane.totals.received != 0)
        });
        used.map(|(id, lane)| LaneStats {
            name: self.known[id.rail()].lane_name(id),
            is_up: !lane.is_down(),
            reconnects: lane.totals.reconnects,
            wire_sent: lane.totals.sent,
            wire_received: lane.totals.received,
            lost_packets: lane.totals.losses + lane.link().map_or(0, |link| link.flow.recovery.losses),
            failures: lane.totals.failures,
            mtu: lane.link().map(udp::Link::mtu),
            ..blank.clone()
        })
    }
}
