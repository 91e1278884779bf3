//! Connects a session's verbs lanes. The dialler leads, through notes on the session's TCP connections.

use std::{io, mem, time::Instant};

use super::{Lane, Rdma, State, Verbs, trials::PATIENCE};
use crate::{
    config::Config,
    link::{Link, Protocol, Reactor},
    os::{
        self,
        verbs::{Device, Route},
    },
    transport::verbs::Proposal,
    wire::{
        Malformed,
        handshake::PeerInfo,
        verbs::{Gid, GidKind, LaneEvent, MAX_LANES, Note, PAIRS_PER_LANE, QueuePairInfo},
    },
    wireup::{Choice, Pairing, Token, pair, plan_lanes},
};

/// The reads of one queue pair reach about 300 Gb/s, and one link of a bond.
const GIGABITS_PER_PAIR: u32 = 200;
const UNEXPECTED: Malformed = Malformed("its note on a verbs lane is out of place");

/// Gives a new session its verbs lanes, or the reasons why it has none.
pub fn start(link: &mut Link, info: &PeerInfo, reactor: &mut Reactor) {
    let ports = &reactor.local.ports;
    let (planned, mut refusals) = plan_lanes(&reactor.manager.info().ports, &info.ports);
    if info.ports.is_empty() && !ports.usable.is_empty() {
        let reason = format!("the peer offers no RDMA port: {}", info.verbs_refusal);
        refusals.push(Choice::refusal("verbs", "verbs", reason));
    }
    let explanation = &mut link.session.explanation;
    explanation.refusals.retain(|refusal| !refusal.local.starts_with("verbs"));
    explanation.refusals.extend(ports.refusals.iter().cloned().chain(refusals));
    let Some(best) = planned.first() else { return };
    let resource = &ports.usable[usize::from(best[0].own.port)].resource;
    (link.frame_limit, link.eager_limit) = (resource.frame_limit, reactor.local.eager_limit(resource));
    (explanation.inline_limit, explanation.eager_limit) =
        (link.frame_limit.min(link.eager_limit), link.eager_limit);
    let lane = |(number, choices): (u8, Vec<Pairing>)| Lane {
        number,
        path: choices[0].clone(),
        choices,
        state: if number == 0 { State::Down(Some(os::now())) } else { State::Idle },
        ..Lane::default()
    };
    let (label, is_dialler, theirs) = (link.label(), link.session.is_dialler, info.ports.clone());
    let Some(stream) = link.stream_mut() else { return };
    let lanes = (0..).zip(planned).filter(|_| is_dialler).map(lane).collect();
    stream.verbs =
        Some(Box::new(Verbs { label, is_dialler, theirs, lanes, is_awaited: true, ..Verbs::default() }));
    if let Some(mut rdma) = stream.rdma(reactor) {
        rdma.dial_lanes(os::now());
    }
}

#[cold]
pub fn on_note(protocol: &mut impl Protocol, slot: usize, bytes: &[u8]) -> Result<(), Malformed> {
    let note = Note::decode(bytes)?;
    let mut rdma = protocol.find(slot).and_then(|(link, reactor)| link.rdma(reactor)).ok_or(UNEXPECTED)?;
    rdma.reactor.activity += 1;
    rdma.on_note(note)
}

/// The route between two queue pairs, given the index of this end's GID and the other end's GID.
pub(super) fn route(
    (config, device, traffic_class): (&Config, &Device, u8),
    (own, gid_slot): (&QueuePairInfo, u8),
    (theirs, gid): (&QueuePairInfo, Gid),
) -> Route {
    let is_global = gid.kind != GidKind::InfiniBand || own.needs_global_route || theirs.needs_global_route;
    Route {
        pair: theirs.pair,
        lid: theirs.lid,
        gids: is_global.then_some((gid_slot, gid.value)),
        service_level: config.service_level.0,
        traffic_class,
        mtu: own.mtu.min(theirs.mtu),
        first_sent: own.first_packet,
        first_received: theirs.first_packet,
        reads_issued: device.reads().0.min(theirs.reads_answered),
        reads_answered: own.reads_answered,
        silence_limit: config.peer_timeout / 5,
    }
}

impl Rdma<'_> {
    /// Has the lanes connected that were not needed so far.
    pub(super) fn wake_lanes(&mut self) {
        let now = os::now();
        let idle = self.verbs.lanes.iter_mut().filter(|lane| matches!(lane.state, State::Idle));
        if idle.map(|lane| lane.state = State::Down(Some(now))).count() != 0 {
            self.maintain_at(now);
        }
    }

    /// The dialler calls this for all bulk in either direction: it makes the transfer, or opens its window.
    #[inline]
    pub(super) fn note_bulk(&mut self) {
        if self.verbs.is_dialler && !mem::replace(&mut self.verbs.has_bulk, true) {
            self.add_pairs();
        }
    }

    /// Gives each path that is up all the queue pairs that its port needs to reach its rate.
    #[cold]
    pub(super) fn add_pairs(&mut self) {
        let lanes = &mut self.verbs.lanes;
        for at in 0..lanes.len() {
            let Lane { number, mtu_limit, .. } = lanes[at];
            let port = &self.reactor.local.ports.usable[usize::from(lanes[at].path.own.port)];
            let wanted =
                (port.gigabits / GIGABITS_PER_PAIR).max(port.links).min(PAIRS_PER_LANE as u32) as usize;
            for number in (1..wanted).map(|pair| number + (pair * MAX_LANES) as u8) {
                if lanes[at].is_first()
                    && lanes[at].if_up().is_some()
                    && lanes.iter().all(|it| it.number != number)
                {
                    let (path, choices) = (lanes[at].path.clone(), vec![lanes[at].path.clone()]);
                    lanes.push(Lane {
                        number,
                        path,
                        choices,
                        mtu_limit,
                        state: State::Idle,
                        ..Lane::default()
                    });
                }
            }
        }
        lanes.sort_by_key(|lane| lane.number);
        self.wake_lanes();
    }

    pub(super) fn send_note(&mut self, lane: u8, attempt: u32, event: LaneEvent) {
        self.writer.send_note(lane, Note { lane, attempt, event }.encode());
        self.reactor.schedule_write(self.peer.slot());
    }

    pub(super) fn dial_lanes(&mut self, now: Instant) {
        for at in 0..self.verbs.lanes.len() {
            let lane = &mut self.verbs.lanes[at];
            let (number, State::Down(Some(due))) = (lane.number, &lane.state) else { continue };
            if *due > now {
                continue;
            }
            let choice = &lane.choices[lane.failed_attempts as usize % lane.choices.len()];
            if !lane.has_worked && *choice != lane.path {
                (lane.path, lane.mtu_limit) = (choice.clone(), None);
            }
            lane.attempt += 1;
            let (attempt, from, to) = (lane.attempt, lane.path.own, lane.path.theirs);
            match self.propose(number) {
                Ok(qp_info) => self.send_note(number, attempt, LaneEvent::Connect { from, to, qp_info }),
                Err(reason) => self.lose_lane(number, Some(reason), None),
            }
        }
    }

    /// Gives a lane a new queue pair.
    fn propose(&mut self, number: u8) -> Result<QueuePairInfo, String> {
        let lane = self.verbs.lane(number).ok_or("it has ended")?;
        let Reactor { local, poller, network, .. } = self.reactor;
        let port = &local.ports.usable[usize::from(lane.path.own.port)];
        let (mut state, slots) = port.query(&local.config, lane.path.own.gid.into())?;
        state.mtu = state.mtu.min(lane.mtu_limit.unwrap_or(u8::MAX));
        let proposal = port.hardware.device().and_then(|device| {
            let tokens = [Token::Adapters, Token::AdapterEvents].map(Token::bits);
            let adapter = network.adapters.find_or_open(&device, poller, tokens)?;
            network.adapters.propose(adapter, (&state, slots), (self.peer.slot(), number))
        });
        let failed = |cause: io::Error| {
            format!("cannot make a connection on {}: {}", port.offer.name, os::describe(&cause))
        };
        let proposal = proposal.map_err(failed)?;
        let qp_info = proposal.qp_info;
        lane.state = State::Proposed(proposal, slots.gid);
        Ok(qp_info)
    }

    /// Connects a lane's new queue pair to the peer's.
    fn join(&mut self, number: u8, theirs: &QueuePairInfo) -> Result<(), String> {
        let lane = self.verbs.lanes.iter_mut().find(|lane| lane.number == number).ok_or("it has ended")?;
        let State::Proposed(proposal @ Proposal { qp_info: own, .. }, gid_slot) = &lane.state else {
            return Ok(());
        };
        let Reactor { local, network, .. } = self.reactor;
        let port = &local.ports.usable[usize::from(lane.path.own.port)];
        let offer = &self.verbs.theirs[usize::from(lane.path.theirs.port)];
        let (gid, device) =
            (offer.gids[usize::from(lane.path.theirs.gid)], network.adapters.builder(proposal.id).device);
        let class = port.traffic_class(&local.config, lane.path.own.gid.into());
        let route = route((&local.config, device, class), (own, *gid_slot), (theirs, gid));
        (lane.mtu, lane.has_atomics) = (route.mtu, device.has_atomics());
        network.adapters.connect(proposal, theirs, &route).map_err(|cause| {
            let (name, remote) = (&port.offer.name, &lane.path.remote);
            format!("{name} finds no way to {remote}: {cause}; check the routes, and LANEWIRE_GID_INDEX")
        })?;
        lane.speed = port.offer.megabytes_per_second.min(offer.megabytes_per_second).max(1) as usize;
        let since = os::now();
        lane.state = State::Untried { id: proposal.id, since, has_answered: false };
        if self.verbs.awaited_until.is_none() {
            self.verbs.awaited_until = Some(since + PATIENCE);
            self.maintain_at(since + PATIENCE);
        }
        Ok(())
    }

    fn on_note(&mut self, note: Note) -> Result<(), Malformed> {
        let (Note { lane: number, attempt, event }, is_dialler) = (note, self.verbs.is_dialler);
        let known = self.verbs.lane(number).map_or(0, |lane| lane.attempt);
        match event {
            LaneEvent::Connect { .. } if is_dialler => return Err(UNEXPECTED),
            LaneEvent::Connect { from, to, qp_info } if attempt > known => {
                let own = &self.reactor.manager.info().ports;
                let path = pair(own, to, &self.verbs.theirs, from).map_err(|_| UNEXPECTED)?;
                self.answer(number, attempt, path, &qp_info);
            }
            LaneEvent::Accept(qp_info) if attempt == known && is_dialler => {
                match self.join(number, &qp_info) {
                    Ok(()) => self.start_trial(number),
                    Err(reason) => self.lose_lane(number, Some(reason), None),
                }
            }
            LaneEvent::Reset(reason) => {
                self.on_note(Note { lane: number, attempt, event: LaneEvent::Down(Some(reason)) })?;
                self.verbs.ops.unflushed.on_peer_reset();
            }
            LaneEvent::Down(reason) if attempt >= known => {
                let reason = reason.map(|reason| format!("at the peer, {reason}"));
                if self.verbs.lane(number).is_some_and(|lane| lane.connection().is_some() || !is_dialler) {
                    self.drop_connection(number, reason, None);
                } else if !is_dialler {
                    self.verbs.awaited_until = Some(os::now());
                    self.stop_awaiting();
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn answer(&mut self, number: u8, attempt: u32, path: Pairing, theirs: &QueuePairInfo) {
        if self.verbs.lane(number).is_some_and(|lane| lane.connection().is_some()) {
            self.drop_connection(number, None, None);
        }
        if self.verbs.lane(number).is_none() {
            self.verbs.lanes.push(Lane { number, ..Lane::default() });
            self.verbs.lanes.sort_by_key(|lane| lane.number);
        }
        let Some(lane) = self.verbs.lane(number) else { return };
        (lane.attempt, lane.path) = (attempt, path);
        match self.propose(number).and_then(|qp_info| self.join(number, theirs).map(|()| qp_info)) {
            Ok(qp_info) => self.send_note(number, attempt, LaneEvent::Accept(qp_info)),
            Err(reason) => self.lose_lane(number, Some(reason), None),
        }
    }
}
