//! Connects a session's verbs lanes, and replaces those that fail. The dialler leads, through notes on the session's
//! TCP connections.

use std::{io, mem, os::fd::BorrowedFd, time::Instant};

use super::{Lane, State, Verbs, moves::STRAGGLING};
use crate::{
    error::ErrorKind,
    os::{self, poller::Interest, verbs::Route},
    protocol::{Engine, timers::Timer},
    transport::verbs::{Proposal, Purpose},
    wire::{
        Malformed,
        handshake::Card,
        verbs::{GidKind, Hello, News, Note},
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
    #[inline]
    pub(in crate::protocol) fn verbs(&mut self, slot: usize) -> Option<&mut Verbs> {
        self.peers.get_mut(slot)?.session.verbs.as_deref_mut()
    }

    fn lane(&mut self, slot: usize, number: u8) -> Option<&mut Lane> {
        self.verbs(slot)?.lane(number)
    }

    /// Gives a new session its verbs lanes, or the reasons why it has none.
    pub(in crate::protocol) fn start_verbs(&mut self, slot: usize, card: &Card) {
        let (ports, peer) = (&self.site.ports, &mut self.peers[slot]);
        let (planned, mut refusals) = plan_lanes(&self.switchboard.card().ports, &card.ports);
        if card.ports.is_empty() && !ports.usable.is_empty() {
            let reason = format!("the peer offers no RDMA port: {}", card.verbs_excuse);
            refusals.push(Choice::refusal("verbs", "verbs", reason));
        }
        let explanation = &mut peer.session.explanation;
        explanation.refusals.retain(|refusal| !refusal.local.starts_with("verbs"));
        explanation.refusals.extend(ports.refusals.iter().cloned().chain(refusals));
        let Some(best) = planned.first() else { return };
        let resource = &ports.usable[usize::from(best[0].own.port)].resource;
        (peer.frame_limit, peer.eager_limit) = (resource.frame_limit, self.site.eager_limit(resource));
        (explanation.inline_limit, explanation.eager_limit) =
            (peer.frame_limit.min(peer.eager_limit), peer.eager_limit);
        let lane = |(number, choices): (u8, Vec<Pairing>)| {
            Lane::new(number, choices[0].clone(), choices, State::Down(Some(os::now())))
        };
        let lanes = (0..).zip(planned).filter(|_| peer.session.is_dialler).map(lane).collect();
        let verbs = Verbs { theirs: card.ports.clone(), lanes, is_awaited: true, ..Verbs::default() };
        peer.session.verbs = Some(Box::new(verbs));
        peer.update_clearance();
        self.dial_lanes(slot, os::now());
    }

    /// Notes may have been lost with a TCP connection, so a new one repeats where each lane stands.
    pub(in crate::protocol) fn repeat_notes(&mut self, slot: usize) {
        if let Some(writer) = self.writer(slot) {
            writer.repeat_notes();
        }
        self.schedule_pump(slot);
    }

    fn tell(&mut self, slot: usize, lane: u8, attempt: u32, news: News) {
        if let Some(writer) = self.writer(slot) {
            writer.tell(lane, Note { lane, attempt, news }.encode());
            self.schedule_pump(slot);
        }
    }

    /// Does what a session's lanes were waiting for a time to do.
    pub(in crate::protocol) fn tend_verbs(&mut self, slot: usize, now: Instant) {
        self.verbs(slot).into_iter().for_each(|verbs| verbs.release_held(|_, until| until <= now));
        self.settle_moves(slot);
        self.dial_lanes(slot, now);
        let (patience, has_other) =
            (self.patience(), self.writer(slot).is_some_and(|writer| writer.has_carriers()));
        // Only the dialler gives up. To the other side, it may just be stopped.
        let may_give_up = !has_other && self.peers.get(slot).is_some_and(|peer| peer.session.is_dialler);
        let Some(verbs) = self.verbs(slot).filter(|verbs| may_give_up && !verbs.is_up()) else { return };
        let has_worked = verbs.lanes.iter().any(|lane| lane.has_worked);
        let is_overdue = verbs.down_since.is_some_and(|since| now - since >= patience);
        let is_hopeless = |lane: &Lane| match has_worked {
            true => is_overdue && lane.fault.is_some() && !matches!(lane.state, State::Proposed(..)),
            false => lane.failed_attempts as usize >= lane.choices.len(),
        };
        if verbs.lanes.iter().all(is_hopeless) {
            self.give_up_verbs(slot, has_worked);
        }
    }

    fn give_up_verbs(&mut self, slot: usize, has_worked: bool) {
        self.flush(slot);
        let faults = self.explain_verbs(slot).1;
        let reasons: String = faults.iter().map(|fault| format!("\n  {fault}")).collect();
        let (kind, what) = match has_worked {
            true => (ErrorKind::PeerLost, "is lost: no verbs lane came back within LANEWIRE_PEER_TIMEOUT"),
            false => (ErrorKind::Unreachable, "cannot be reached by verbs"),
        };
        self.peers[slot].session.explanation.refusals.extend(faults);
        let error =
            self.peers[slot].error(kind, &format!("{what}, and the settings allow no tcp or udp:{reasons}"));
        self.end_cut_off(slot, error);
    }

    fn dial_lanes(&mut self, slot: usize, now: Instant) {
        for number in 0..self.verbs(slot).map_or(0, |verbs| verbs.lanes.len() as u8) {
            let is_due = |lane: &&mut Lane| matches!(lane.state, State::Down(Some(at)) if at <= now);
            let Some(lane) = self.lane(slot, number).filter(is_due) else { continue };
            if !lane.has_worked {
                lane.path = lane.choices[lane.failed_attempts as usize % lane.choices.len()].clone();
            }
            lane.attempt += 1;
            let (attempt, from, to) = (lane.attempt, lane.path.own, lane.path.theirs);
            match self.propose(slot, number) {
                Ok(hello) => self.tell(slot, number, attempt, News::Connect { from, to, hello }),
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
        let port = &self.site.ports.usable[usize::from(lane.path.own.port)];
        let (link, slots) = port.look(&self.site.config, lane.path.own.gid.into())?;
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
            &self.site.ports.usable[usize::from(lane.path.own.port)],
            &offers[usize::from(lane.path.theirs.port)],
        );
        let (config, gid) = (&self.site.config, offer.gids[usize::from(lane.path.theirs.gid)]);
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
            reads_issued: self.adapters.poster(proposal.id).device.reads().0.min(theirs.reads_answered),
            reads_answered: own.reads_answered,
            patience: config.peer_timeout / 5,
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
            News::Connect { .. } if is_dialler => return Err(UNEXPECTED),
            News::Connect { from, to, hello } if attempt > known => {
                let path =
                    pair(&self.switchboard.card().ports, to, &verbs.theirs, from).map_err(|_| UNEXPECTED)?;
                self.answer(slot, number, attempt, path, &hello);
            }
            News::Accept(hello) if attempt == known && is_dialler => {
                if let Err(reason) = self.join(slot, number, &hello) {
                    self.lose_lane(slot, number, Some(reason), None);
                } else {
                    self.probe_lane(slot, number);
                }
            }
            News::Down(reason) if attempt >= known => {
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
            Ok(hello) => self.tell(slot, number, attempt, News::Accept(hello)),
            Err(reason) => self.lose_lane(slot, number, Some(reason), None),
        }
    }

    fn probe_lane(&mut self, slot: usize, number: u8) {
        if let Some(&mut Lane { state: State::Untried(id) | State::Up(id), .. }) = self.lane(slot, number)
            && let Err(cause) = self.adapters.poster(id).probe()
        {
            self.on_post_failed(slot, number, &cause);
        }
    }

    /// Asks the peer's adapter for an answer. False if no lane is up.
    pub(in crate::protocol) fn probe_verbs(&mut self, slot: usize, now: Instant) -> bool {
        let Some(verbs) = self.verbs(slot) else { return false };
        verbs.probed_at = Some(now);
        let number = verbs.lanes.iter().find(|lane| lane.if_up().is_some()).map(|lane| lane.number);
        number.map(|number| self.probe_lane(slot, number)).is_some()
    }

    /// Sends that asked for no completion would hold their buffers, and hide a failure, for as long as the lane is idle.
    pub(in crate::protocol) fn check_verbs(&mut self, slot: usize) {
        for at in 0..self.verbs(slot).map_or(0, |verbs| verbs.lanes.len()) {
            let lane = self.verbs(slot).map(|verbs| (verbs.lanes[at].number, verbs.lanes[at].if_up()));
            if let Some((number, Some(id))) = lane
                && self.adapters.poster(id).has_unsignalled()
            {
                self.probe_lane(slot, number);
            }
        }
    }

    /// Something has passed on a lane.
    #[inline]
    pub(super) fn confirm_lane(&mut self, slot: usize, number: u8) {
        let Some(verbs) = self.verbs(slot) else { return };
        if let Some(at) = verbs.probed_at.take() {
            verbs.proven_at = Some(at);
        }
        if let Some(lane) = verbs.lane(number)
            && let State::Untried(id) = lane.state
        {
            lane.state = State::Up(id);
            self.on_lane_up(slot, number);
        }
    }

    #[cold]
    fn on_lane_up(&mut self, slot: usize, number: u8) {
        let Some(verbs) = self.verbs(slot) else { return };
        verbs.down_since = None;
        verbs.release_held(|lane, _| lane == number);
        let Some(lane) = verbs.lane(number) else { return };
        let had_worked = mem::replace(&mut lane.has_worked, true);
        (lane.failed_attempts, lane.fault, lane.reconnects) =
            (0, None, lane.reconnects + u64::from(had_worked));
        if !had_worked {
            // They were opened only to the ports that had lanes then.
            verbs.forget_windows();
            self.trace_connected(slot, number);
        }
        self.announce_verbs(slot, number);
        self.elect_lane(slot);
        self.stop_awaiting(slot);
        self.settle_moves(slot);
    }

    /// The best lane carries the stream. Where there is none, the session's other lanes do.
    fn elect_lane(&mut self, slot: usize) {
        let best = self.verbs(slot).and_then(|verbs| verbs.lanes.iter().find_map(Lane::if_up));
        if let Some(writer) = self.writer(slot) {
            writer.set_express(best);
        }
        self.activity += 1;
        self.schedule_pump(slot);
    }

    /// Wireup has ended once no lane is on its first try. Without other lanes, one of them must also be up.
    fn stop_awaiting(&mut self, slot: usize) {
        let has_other = self.writer(slot).is_some_and(|writer| writer.has_carriers());
        let is_trying = |lane: &Lane| !lane.has_worked && lane.failed_attempts == 0;
        if let Some(verbs) = self.verbs(slot).filter(|verbs| has_other || verbs.is_up()) {
            verbs.is_awaited &= verbs.lanes.iter().any(is_trying);
            self.schedule_pump(slot);
        }
    }

    #[cold]
    pub(in crate::protocol) fn on_express_failed(&mut self, slot: usize, cause: &io::Error) {
        let lane = self.verbs(slot).and_then(|verbs| verbs.lanes.iter().find(|lane| lane.if_up().is_some()));
        if let Some(number) = lane.map(|lane| lane.number) {
            self.on_post_failed(slot, number, cause);
        }
    }

    #[cold]
    pub(super) fn on_post_failed(&mut self, slot: usize, number: u8, cause: &io::Error) {
        self.lose_lane(slot, number, Some(format!("the adapter refused a request: {cause}")), None);
    }

    /// Gives up a lane's connection, and tells the peer. Without a reason, the path is sound.
    #[cold]
    pub(super) fn lose_lane(
        &mut self,
        slot: usize,
        number: u8,
        reason: Option<String>,
        culprit: Option<Purpose>,
    ) {
        if let Some(attempt) = self.lane(slot, number).map(|lane| lane.attempt) {
            self.tell(slot, number, attempt, News::Down(reason.clone()));
            self.drop_connection(slot, number, reason, culprit);
        }
    }

    fn drop_connection(&mut self, slot: usize, number: u8, reason: Option<String>, culprit: Option<Purpose>) {
        let (now, patience, session) = (os::now(), self.patience(), &mut *self.peers[slot].session);
        let Some(verbs) = session.verbs.as_deref_mut() else { return };
        let Some(lane) = verbs.lane(number) else { return };
        let connection = lane.connection();
        lane.failed_attempts += u32::from(lane.if_up().is_none());
        lane.fault = reason.or(lane.fault.take());
        let retry_at = session.is_dialler.then(|| now + lane.pause());
        lane.state = State::Down(retry_at);
        if let Some(id) = connection {
            lane.work = lane.work.plus(self.adapters.work(id));
            verbs.take_back(number, self.adapters.stop(id), culprit);
            self.timers.add(now, Timer::Adapters);
            if !verbs.held.is_empty() {
                self.timers.add(os::now() + STRAGGLING, Timer::Verbs(slot));
            }
        }
        if !verbs.is_up() && verbs.down_since.is_none() {
            verbs.down_since = Some(now);
            self.timers.add(now + patience, Timer::Verbs(slot));
        }
        // What this leaves to do must wait for the end of the turn.
        self.timers.add(now, Timer::Verbs(slot));
        retry_at.inspect(|&at| self.timers.add(at, Timer::Verbs(slot)));
        self.announce_verbs(slot, number);
        self.elect_lane(slot);
        self.stop_awaiting(slot);
    }

    /// For a session that ends. No adapter touches a buffer of its transfers after this.
    pub(in crate::protocol) fn drop_verbs(&mut self, slot: usize) {
        if let Some(verbs) = self.peers[slot].session.verbs.take() {
            verbs.lanes.iter().filter_map(Lane::connection).for_each(|id| drop(self.adapters.stop(id)));
            verbs.moves.values().for_each(|moving| moving.revoke());
            self.timers.add(os::now(), Timer::Adapters);
        }
    }
}
