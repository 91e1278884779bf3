//! Checks the lanes that have something in flight. The kernel's keepalive watches only a connection that has nothing to
//! send.

use std::{
    io, mem,
    time::{Duration, Instant},
};

use super::{StreamLink, packets::drain_ports_whole};
use crate::{
    link::{Protocol, Reactor, close::LinkEvent, timers::LinkTimer},
    os,
};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

impl Reactor {
    /// The part of the peer timeout that is spent waiting. The rest is for timers that fire late.
    pub(in crate::link) fn silence_limit(&self) -> Duration {
        self.local.config.peer_timeout.mul_f32(0.85)
    }
}

impl StreamLink {
    #[cold]
    pub(in crate::link) fn watch_health(&mut self, reactor: &mut Reactor) {
        if !mem::replace(&mut self.is_watched, true) {
            reactor.network.watched.push(self.slot());
        }
        if !mem::replace(&mut reactor.network.is_watching, true) {
            let interval = CHECK_INTERVAL.min(reactor.local.config.peer_timeout / 16);
            reactor.timers.add(os::now() + interval, LinkTimer::Health);
        }
    }

    fn check_health(&mut self, now: Instant, reactor: &mut Reactor) {
        self.is_watched = false;
        let report = self.writer.check_health(now, reactor.silence_limit());
        if report.has_trimmed {
            reactor.network.batch.trim();
        }
        if let Some(mut rdma) = self.rdma(reactor) {
            rdma.probe_unsignalled();
        }
        for lane in report.timed_out {
            reactor.report(self.slot(), LinkEvent::Broken(lane, io::ErrorKind::TimedOut.into()));
        }
        for lane in report.gone_down {
            let fault = "it has gone silent, while the peer answers on another";
            self.announce(lane, Some(fault.into()), reactor);
        }
        if report.has_no_usable_lane {
            reactor.report(self.slot(), LinkEvent::NoUsableLane);
        }
        if report.needs_recheck {
            self.watch_health(reactor);
            self.flush_or_schedule(reactor);
        }
    }
}

pub fn check_health(protocol: &mut impl Protocol, now: Instant) {
    let (reactor, peers) = protocol.parts();
    let is_probing = |&slot: &usize| peers[slot].as_mut().stream().is_some_and(|it| it.writer.is_probing());
    if reactor.network.watched.iter().any(is_probing) {
        drain_ports_whole(protocol);
    }
    let (reactor, peers) = protocol.parts();
    reactor.network.is_watching = false;
    // From the end, as those that stay are added there again.
    for at in (0..reactor.network.watched.len()).rev() {
        if let Some(stream) = peers[reactor.network.watched.swap_remove(at)].as_mut().stream_mut() {
            stream.check_health(now, reactor);
        }
    }
}
