//! A stream's rails: each is a TCP connection and a UDP flow between one pair of devices. The dialler keeps a
//! connection on each path that may be a rail.

use std::{net::IpAddr, sync::Arc};

use super::{StreamLink, paths::Paths};
use crate::{
    link::{LaneStats, Link, Outlet, Reactor, Route, State, timers::LinkTimer},
    os::{self, socket::Socket},
    transport::{
        stream::{LaneId, MAX_RAILS, Writer},
        udp,
    },
    wire::handshake::{DeviceOffer, PeerInfo, SessionPosition},
    wireup::{Candidate, Choice, DialId, DialPlan, Explanation, Goal, LocalResources, Role, Terms},
};

#[derive(Default)]
pub struct Rails {
    /// In the order of the stream's lanes.
    known: Vec<Rail>,
    /// Only the dialler has them, and only for a peer on another host.
    paths: Option<Box<Paths>>,
    /// For a peer on another host, it keeps the worker watching for new devices.
    pub(super) device_watch: Option<Arc<Socket>>,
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
        self.paths.iter().flat_map(|paths| paths.candidates())
    }

    /// Whether a rail has led to this address.
    pub fn has_reached(&self, ip: Option<IpAddr>) -> bool {
        self.known.iter().any(|rail| Some(rail.ends.1) == ip)
    }

    /// Picks the further paths of a session that this side has just dialled.
    pub fn plan(&mut self, first: &Candidate, info: &PeerInfo, local: &LocalResources) {
        self.paths = Paths::new(first, info, local).map(Box::new);
    }

    /// Adds the paths that the two sides' devices now allow.
    pub(super) fn replan(&mut self, offers: &[DeviceOffer], local: &LocalResources) {
        self.paths.iter_mut().for_each(|paths| paths.extend(offers, local));
    }

    /// Gives the rail of a new connection, and whether that is new too.
    pub fn place(&mut self, terms: &Terms, candidate: &Candidate, writer: &Writer) -> (usize, bool) {
        let (ends, is_encrypted) = ((terms.local, terms.remote.ip()), terms.is_encrypted);
        let Choice { remote, reason, .. } = candidate.refused(&candidate.reason);
        self.paths.iter_mut().for_each(|paths| paths.on_connected(candidate));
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

    /// For when the dials that were under way have been stopped.
    pub fn forget_dials(&mut self) {
        self.paths.iter_mut().for_each(|paths| paths.forget_dials());
    }
}

impl Link {
    /// Dials the kept paths that have no connection.
    pub(in crate::link) fn maintain_rails(&mut self, reactor: &mut Reactor) {
        let (slot, session) = (self.slot(), &self.session);
        let (Outlet::Stream(stream), State::Connected) = (&mut self.outlet, &session.state) else { return };
        let Rails { known, paths: Some(paths), .. } = &mut stream.rails else { return };
        let connected = || known.iter().enumerate().filter(|it| is_connected(&stream.writer, it.0));
        let (due, next) =
            paths.take_due(os::now(), connected().map(|(_, rail)| (&*rail.device, rail.ends.1)));
        next.into_iter().for_each(|at| reactor.timers.add(at, LinkTimer::Rails(slot)));
        for (index, candidate) in due {
            let address = &paths.address;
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
            reactor.manager.dial(name, goal, DialPlan::of_rail(&candidate, address.port), position);
        }
    }

    /// A dial has ended, with these refusals if it has failed. Only those for kept paths matter here.
    pub(in crate::link) fn on_rail_dialled(
        &mut self,
        rail: usize,
        refusals: Vec<Choice>,
        reactor: &mut Reactor,
    ) {
        let (Some(stream), Some(index)) = (self.stream_mut(), rail.checked_sub(1)) else { return };
        stream.rails.paths.iter_mut().for_each(|paths| paths.on_dialled(index));
        reactor.timers.add(os::now(), LinkTimer::Rails(self.slot()));
        if let Some(refusal) = refusals.into_iter().next() {
            self.session.explanation.refusals.retain(|old| old.remote != refusal.remote);
            self.session.explanation.refusals.push(refusal);
        }
    }
}

impl StreamLink {
    /// Tells the user that a lane has gone down, and why, or that it is back.
    #[cold]
    pub(super) fn announce(&mut self, id: LaneId, fault: Option<String>, reactor: &mut Reactor) {
        let stands_by = stands_by(&self.writer, id);
        let (lane, rail) = (&mut self.writer.lanes[id.0], &mut self.rails.known[id.rail()]);
        let (told, is_up) = (&mut rail.faults[usize::from(id.is_udp())], fault.is_none());
        // The loss of a standby lane that has never carried anything is not worth telling.
        if !lane.may_carry || told.is_none() == is_up || (stands_by && lane.totals.sent == 0 && !is_up) {
            return;
        }
        told.clone_from(&fault);
        lane.totals.failures += u64::from(!is_up);
        reactor.report_lane(self.endpoint, rail.lane_name(id), &rail.remote, fault);
    }

    /// Brings wireup's record up to date with the lanes as they are now.
    pub(in crate::link) fn explain(&self, explanation: &mut Explanation, reactor: &Reactor) {
        let (writer, Explanation { lanes, refusals, .. }) = (&self.writer, &mut *explanation);
        refusals.retain(|refusal| self.rails.known.iter().all(|rail| rail.remote != refusal.remote));
        lanes.clear();
        let (mut keepalives, quickest) = (Vec::new(), writer.quickest());
        for (index, lane) in writer.lanes.iter().enumerate() {
            let (id, rail) = (LaneId(index), &self.rails.known[LaneId(index).rail()]);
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
        let (lanes, faults) =
            self.verbs.as_ref().map(|verbs| verbs.explain(&reactor.local)).unwrap_or_default();
        refusals.extend(faults);
        if !lanes.is_empty() {
            explanation.put_verbs_first(lanes, writer.lanes[0].may_carry);
        }
    }

    /// A flow that has only ever stood by is left out.
    pub(in crate::link) fn lane_stats(&self, blank: &LaneStats, reactor: &Reactor) -> Vec<LaneStats> {
        let lanes = self.writer.lanes.iter().enumerate().map(|(index, lane)| (LaneId(index), lane));
        let used = lanes.filter(|&(id, lane)| {
            lane.may_carry && (!stands_by(&self.writer, id) || lane.totals.sent + lane.totals.received != 0)
        });
        let sockets = used.map(|(id, lane)| LaneStats {
            name: self.rails.known[id.rail()].lane_name(id),
            is_up: !lane.is_down(),
            reconnects: lane.totals.reconnects,
            wire_sent: lane.totals.sent,
            wire_received: lane.totals.received,
            lost_packets: lane.totals.losses + lane.udp().map_or(0, |link| link.flow.recovery.losses),
            failures: lane.totals.failures,
            mtu: lane.udp().map(udp::Connection::mtu),
            ..blank.clone()
        });
        self.verbs.iter().flat_map(|verbs| verbs.lane_stats(blank, reactor)).chain(sockets).collect()
    }
}
