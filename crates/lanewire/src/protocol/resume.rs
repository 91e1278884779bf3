//! A stream outlives its connection: a broken one is dialled again, and a silent one is given up.

use std::{
    io,
    time::{Duration, Instant},
};

use super::{
    Engine,
    close::Trouble,
    peer::{Route, State},
    timers::Timer,
};
use crate::{
    error::ErrorKind,
    os::{self, socket::Socket},
    transport::{Inlet, Outlet},
    wire::Malformed,
    wireup::Path,
};

/// How long the side that was dialled waits to be dialled again. It cannot tell a reset from a death, and
/// a death is to be noticed within a second.
const GRACE: Duration = Duration::from_millis(700);

impl Engine {
    pub(super) fn on_broken(&mut self, slot: usize, cause: &io::Error) {
        if !matches!(self.peers[slot].session.state, State::Connected) {
            return;
        }
        if matches!(
            cause.kind(),
            io::ErrorKind::TimedOut | io::ErrorKind::HostUnreachable | io::ErrorKind::NetworkUnreachable
        ) {
            return self.end_in_silence(slot);
        }
        self.set_socket(slot, None);
        let session = &mut self.peers[slot].session;
        let cause = match cause.kind() {
            io::ErrorKind::UnexpectedEof => "its connection closed without a goodbye".into(),
            _ => format!("its connection broke ({cause})"),
        };
        let (epoch, is_dialling) = (session.epoch.saturating_add(1), !matches!(session.route, Route::Client));
        let grace = os::now() + if session.is_dialler { Duration::ZERO } else { GRACE };
        tracing::info!(peer = ?session.name, "{cause}; resuming");
        session.state = State::Resuming { grace, is_dialling, cause };
        self.timers.add(grace, Timer::Grace(slot));
        if is_dialling {
            let mut plan = self.plan(slot);
            plan.candidates.retain(|candidate| matches!(candidate.path, Path::Tcp { .. }));
            plan.refusals.retain(|refusal| refusal.local.starts_with("tcp"));
            self.start_dial(slot, plan, epoch);
        }
    }

    pub(super) fn end_grace(&mut self, slot: usize, now: Instant) {
        if let Some(peer) = self.peers.get(slot)
            && let State::Resuming { grace, is_dialling: false, cause } = &peer.session.state
            && *grace <= now
        {
            self.end(slot, peer.error(ErrorKind::PeerLost, &format!("is lost: {cause}")));
        }
    }

    pub(super) fn resume(&mut self, slot: usize, socket: Socket, received: u64) {
        self.set_socket(slot, Some(socket));
        let peer = &mut self.peers[slot];
        (peer.session.state, peer.counters.reconnects) = (State::Connected, peer.counters.reconnects + 1);
        match &mut peer.outlet {
            Outlet::Stream(stream) if stream.outbox.is_plausible(received) => stream.outbox.rewind(received),
            _ => self.report(slot, Trouble::Violation(Malformed("it resumed at an impossible position"))),
        }
        self.schedule_pump(slot);
    }

    fn set_socket(&mut self, slot: usize, socket: Option<Socket>) {
        self.watch_hot_stream();
        let socket = socket.map(|socket| self.tuned(slot, socket));
        let peer = &mut self.peers[slot];
        if let (Outlet::Stream(writer), Some(Inlet::Stream(reader))) =
            (&mut peer.outlet, peer.inlet.as_deref_mut())
        {
            let _ = writer.socket.as_ref().map(|old| self.poller.remove(old));
            (writer.socket, reader.socket, writer.awaits_room) = (socket.clone(), socket, false);
        }
    }

    /// Keepalive watches only a connection that has nothing to send, so the others are looked at from here.
    #[cold]
    pub(super) fn watch_health(&mut self, slot: usize) {
        self.peers[slot].listed.watched = true;
        self.schedule.watched.push(slot);
        if self.schedule.watched.len() == 1 {
            self.timers.add(os::now() + self.site.config.peer_timeout / 16, Timer::Health);
        }
    }

    pub(super) fn check_health(&mut self) {
        let patience = self.site.config.peer_timeout.mul_f32(0.85);
        for slot in std::mem::take(&mut self.schedule.watched) {
            let peer = &mut self.peers[slot];
            peer.listed.watched = false;
            let Outlet::Stream(stream) = &peer.outlet else { continue };
            match stream.socket.as_ref().and_then(|socket| socket.health().ok()) {
                Some(health) if health.silent_for >= patience => {
                    self.report(slot, Trouble::Broken(io::ErrorKind::TimedOut.into()))
                }
                Some(health) if health.outstanding => self.watch_health(slot),
                _ => {}
            }
        }
    }

    fn end_in_silence(&mut self, slot: usize) {
        let timeout = self.site.config.peer_timeout;
        let what =
            format!("is lost: the network to it has gone silent (LANEWIRE_PEER_TIMEOUT is {timeout:?})");
        self.end(slot, self.peers[slot].error(ErrorKind::PeerLost, &what));
    }
}
