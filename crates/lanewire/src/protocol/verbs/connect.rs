//! Connects a session's verbs lanes. The dialler leads, through notes on the session's TCP connections.

use std::{io, os::fd::BorrowedFd, time::Instant};

use super::{Lane, State, Verbs};
use crate::{
    os::{self, poller::Interest, verbs::Route},
    protocol::Engine,
    transport::verbs::Proposal,
    wire::{
        Malformed,
        handshake::PeerInfo,
        verbs::{GidKind, Hello, LaneEvent, Note},
    },
    wireup::{Choice, Pairing, Token, pair, plan_lanes},
};

impl Lane {
    fn new(number: u8, path: Pairing, choices: Vec<Pairing>, state: State) -> Self {
        Self {
            number,
            path,
            choices,
            attempt: 0,
            state,
            fault: None,
            is_announced: false,
            has_worked: false,
            failed_attempts: 0,
            speed: 1,
            work: Default::default(),
            failures: 0,
            reconnects: 0,
        }
    }
}

impl Engine {
    /// Gives a new session its verbs lanes, or the reasons why it has none.
    pub(in crate::protocol) fn start_verbs(&mut self, slot: usize, info: &PeerInfo) {
        let (ports, peer) = (&self.local.ports, &mut self.peers[slot]);
        let (planned, mut refusals) = plan_lanes(&self.manager.info().ports, &info.ports);
        if info.ports.is_empty() && !ports.usable.is_empty() {
            let reason = format!("the peer offers no RDMA port: {}", info.verbs_refusal);
            refusals.push(Choice::refusal("verbs", "verbs", reason));
        }
        let explanation = &mut peer.session.explanation;
        explanation.refusals.retain(|refusal| !refusal.local.starts_with("verbs"));
        explanation.refusals.extend(ports.refusals.iter().cloned().chain(refusals));
        let Some(best) = planned.first() else { return };
        let resource = &ports.usable[usize::from(best[0].own.port)].resource;
        (peer.frame_limit, peer.eager_limit) = (resource.frame_limit, self.local.eager_limit(resource));
        (explanation.inline_limit, explanation.eager_limit) =
            (peer.frame_limit.min(peer.eager_limit), peer.eager_limit);
        let lane = |(number, choices): (u8, Vec<Pairing>)| {
            Lane::new(number, choices[0].clone(), choices, State::Down(Some(os::now())))
        };
        let lanes = (0..).zip(planned).filter(|_| peer.session.is_dialler).map(lane).collect();
        let verbs = Verbs { theirs: info.ports.clone(), lanes, is_awaited: true, ..Verbs::default() };
        peer.session.verbs = Some(Box::new(verbs));
        peer.update_fast_path();
        self.dial_lanes(slot, os::now());
    }

    /// Notes may have been lost with a TCP connection, so a new one repeats where each lane stands.
    pub(in crate::protocol) fn repeat_notes(&mut self, slot: usize) {
        if let Some(writer) = self.writer(slot) {
            writer.repeat_notes();
        }
        self.schedule_pump(slot);
    }

    pub(super) fn tell(&mut self, slot: usize, lane: u8, attempt: u32, news: LaneEvent) {
        if let Some(writer) = self.writer(slot) {
            writer.tell(lane, Note { lane, attempt, news }.encode());
            self.schedule_pump(slot);
        }
    }

    pub(super) fn dial_lanes(&mut self, slot: usize, now: Instant) {
        for number in 0..self.verbs(slot).map_or(0, |verbs| verbs.lanes.len() as u8) {
            let is_due = |lane: &&mut Lane| matches!(lane.state, State::Down(Some(at)) if at <= now);
            let Some(lane) = self.lane(slot, number).filter(is_due) else { continue };
            if !lane.has_worked {
                lane.path = lane.choices[lane.failed_attempts as usize % lane.choices.len()].clone();
            }
            lane.attempt += 1;
            let (attempt, from, to) = (lane.attempt, lane.path.own, lane.path.theirs);
            match self.propose(slot, number) {
                Ok(hello) => self.tell(slot, number, attempt, LaneEvent::Connect { from, to, hello }),
                Err(reason) => self.lose_lane(slot, number, Some(reason), None),
            }
        }
    }

    /// Gives a lane a new queue pair.
    fn propose(&mut self, slot: usize, number: u8) -> Result<Hello, String> {
        let lane = self.peers[slot]
            .session
            .verbs
            .as_mut()
            .and_then(|verbs| verbs.lane(number))
            .ok_or("it has ended")?;
        let port = &self.local.ports.usable[usize::from(lane.path.own.port)];
        let (link, slots) = port.look(&self.local.config, lane.path.own.gid.into())?;
        let proposal = port.hardware.device().and_then(|device| {
            let watch = |descriptor: BorrowedFd<'_>| {
                self.poller.add(descriptor, Token::Adapters.bits(), Interest::Read)
            };
            self.adapters.propose(&device, (&link, slots), (slot, number), watch)
        });
        let failed = |cause: io::Error| {
            format!("cannot make a connection on {}: {}", port.offer.name, os::describe(&cause))
        };
        let proposal = proposal.map_err(failed)?;
        let hello = proposal.hello;
        lane.state = State::Proposed(proposal, slots.gid);
        Ok(hello)
    }

    /// Leads a lane's new queue pair to the peer's.
    fn join(&mut self, slot: usize, number: u8, theirs: &Hello) -> Result<(), String> {
        let Verbs { lanes, theirs: offers, .. } =
            self.peers[slot].session.verbs.as_deref_mut().ok_or("it has ended")?;
        let lane = lanes.iter_mut().find(|lane| lane.number == number).ok_or("it has ended")?;
        let State::Proposed(proposal @ Proposal { hello: own, .. }, gid_slot) = &lane.state else {
            return Ok(());
        };
        let (port, offer) = (
            &self.local.ports.usable[usize::from(lane.path.own.port)],
            &offers[usize::from(lane.path.theirs.port)],
        );
        let (config, gid) = (&self.local.config, offer.gids[usize::from(lane.path.theirs.gid)]);
        let is_global =
            gid.kind != GidKind::InfiniBand || own.needs_global_route || theirs.needs_global_route;
        let route = Route {
            pair: theirs.pair,
            lid: theirs.lid,
            gids: is_global.then_some((*gid_slot, gid.value)),
            service_level: config.service_level.0,
            traffic_class: config.traffic_class.0,
            mtu: own.mtu.min(theirs.mtu),
            first_sent: own.first_packet,
            first_received: theirs.first_packet,
            reads_issued: self.adapters.builder(proposal.id).device.reads().0.min(theirs.reads_answered),
            reads_answered: own.reads_answered,
            silence_limit: config.peer_timeout / 5,
        };
        self.adapters.connect(proposal, theirs, &route).map_err(|cause| {
            let (name, remote) = (&port.offer.name, &lane.path.remote);
            format!("{name} finds no way to {remote}: {cause}; check the routes, and LANEWIRE_GID_INDEX")
        })?;
        lane.speed = port.offer.megabytes_per_second.min(offer.megabytes_per_second).max(1) as usize;
        lane.state = State::Untried(proposal.id);
        Ok(())
    }

    #[cold]
    pub(in crate::protocol) fn on_note(&mut self, slot: usize, bytes: &[u8]) -> Result<(), Malformed> {
        const UNEXPECTED: Malformed = Malformed("its note on a verbs lane is out of place");
        let (Note { lane: number, attempt, news }, session) =
            (Note::decode(bytes)?, &mut *self.peers[slot].session);
        let (is_dialler, verbs) = (session.is_dialler, session.verbs.as_deref_mut().ok_or(UNEXPECTED)?);
        let known = verbs.lane(number).map_or(0, |lane| lane.attempt);
        self.activity += 1;
        match news {
            LaneEvent::Connect { .. } if is_dialler => return Err(UNEXPECTED),
            LaneEvent::Connect { from, to, hello } if attempt > known => {
                let path =
                    pair(&self.manager.info().ports, to, &verbs.theirs, from).map_err(|_| UNEXPECTED)?;
                self.answer(slot, number, attempt, path, &hello);
            }
            LaneEvent::Accept(hello) if attempt == known && is_dialler => {
                if let Err(reason) = self.join(slot, number, &hello) {
                    self.lose_lane(slot, number, Some(reason), None);
                } else {
                    self.probe_lane(slot, number);
                }
            }
            LaneEvent::Down(reason) if attempt >= known => {
                let reason = reason.map(|reason| format!("at the peer, {reason}"));
                if verbs.lane(number).is_some_and(|lane| lane.connection().is_some() || !is_dialler) {
                    self.drop_connection(slot, number, reason, None);
                } else if !is_dialler {
                    self.stop_awaiting(slot);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn answer(&mut self, slot: usize, number: u8, attempt: u32, path: Pairing, theirs: &Hello) {
        if self.lane(slot, number).is_some_and(|lane| lane.connection().is_some()) {
            self.drop_connection(slot, number, None, None);
        }
        let Some(verbs) = self.verbs(slot) else { return };
        if verbs.lane(number).is_none() {
            verbs.lanes.push(Lane::new(number, path.clone(), Vec::new(), State::Down(None)));
            verbs.lanes.sort_by_key(|lane| lane.number);
        }
        verbs.lane(number).into_iter().for_each(|lane| (lane.attempt, lane.path) = (attempt, path.clone()));
        match self.propose(slot, number).and_then(|hello| self.join(slot, number, theirs).map(|()| hello)) {
            Ok(hello) => self.tell(slot, number, attempt, LaneEvent::Accept(hello)),
            Err(reason) => self.lose_lane(slot, number, Some(reason), None),
        }
    }
}
