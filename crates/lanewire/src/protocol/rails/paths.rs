//! The dialler keeps a connection on each path that may be a rail.

use std::time::Duration;

use super::{KeptPath, Rails};
use crate::{
    os::{self, host::route_to},
    protocol::{
        Engine,
        peer::{Peer, Route, State},
        timers::Timer,
    },
    wire::handshake::{PeerInfo, SessionPosition},
    wireup::{Candidate, Choice, DialName, Goal, Plan, select_rails},
};

/// A path that has worked is dialled this often. One that never has is dialled less and less, up to the longest.
const PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

impl Engine {
    /// Picks the further paths of a session that this side has just dialled.
    pub(in crate::protocol) fn plan_rails(&mut self, slot: usize, first: &Candidate, info: &PeerInfo) {
        let candidates = select_rails(&self.local, first, info, route_to);
        if candidates.len() > 1 {
            let path = |candidate| KeptPath { candidate, dial_at: Some(os::now()), pause: PAUSE };
            let rails = &mut self.peers[slot].session.rails;
            (rails.paths, rails.address) =
                (candidates.into_iter().map(path).collect(), Some(Box::new(info.address.clone())));
            rails.paths[0].pause = Duration::ZERO;
        }
    }

    /// Dials the kept paths that have no connection.
    pub(in crate::protocol) fn maintain_rails(&mut self, slot: usize) {
        let is_connected = |peer: &&Peer| matches!(peer.session.state, State::Connected);
        let count =
            self.peers.get(slot).filter(is_connected).map_or(0, |peer| peer.session.rails.paths.len());
        for index in 0..count {
            let (peer, now) = (&self.peers[slot], os::now());
            let Rails { known, paths, address: Some(address) } = &peer.session.rails else { return };
            let KeptPath { candidate, dial_at: Some(at), .. } = &paths[index] else { continue };
            let leads_there = |rail: usize| candidate.remote_ip() == Some(known[rail].ends.1);
            if (0..known.len()).any(|rail| leads_there(rail) && peer.is_connected_on(rail)) {
                continue;
            }
            if *at > now {
                self.timers.add(*at, Timer::Rails(slot));
                continue;
            }
            let secret = self
                .local
                .config
                .secret
                .0
                .as_deref()
                .filter(|_| matches!(peer.session.route, Route::Host(..)));
            let (session, plan) = (&peer.session, Plan::of_rail(candidate, address.port));
            let session_position = SessionPosition {
                session: session.id,
                epoch: session.epoch,
                adds_rail: true,
                ..SessionPosition::default()
            };
            self.manager.dial(
                DialName { slot, rail: index + 1 },
                Goal::Rail { address, secret },
                plan,
                session_position,
            );
            self.peers[slot].session.rails.paths[index].dial_at = None;
        }
    }

    /// A dial for a kept path has ended, with these refusals if it has failed.
    pub(in crate::protocol) fn on_rail_dialled(
        &mut self,
        DialName { slot, rail }: DialName,
        refusals: Vec<Choice>,
    ) {
        let session = &mut self.peers[slot].session;
        let Some(path) = session.rails.paths.get_mut(rail - 1) else { return };
        let at = os::now() + PAUSE.max(path.pause);
        (path.dial_at, path.pause) = (Some(at), LONGEST_PAUSE.min(path.pause * 2));
        self.timers.add(at, Timer::Rails(slot));
        if let Some(refusal) = refusals.into_iter().next() {
            session.explanation.refusals.retain(|old| old.remote != refusal.remote);
            session.explanation.refusals.push(refusal);
        }
    }

    pub(in crate::protocol) fn stop_dialling(&mut self, slot: usize) {
        self.manager.stop_dialling(slot);
        for path in &mut self.peers[slot].session.rails.paths {
            path.dial_at.get_or_insert_with(os::now);
        }
    }
}
