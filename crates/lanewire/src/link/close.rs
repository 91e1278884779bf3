//! How links close, in good order or not.

use std::io;

use super::{
    CloseState, LaneChange, Link, NoHandlers, Protocol, Reactor, State, ring, settle_wireup, stream, verbs,
};
use crate::{
    error::{Error, ErrorKind},
    memory::Source,
    transport::stream::{LaneId, Refusal},
    wire::{
        Malformed,
        frame::{Head, Kind, Mode},
        trace,
    },
};

/// Something that has happened to a link, and is handled once no link is being read.
pub enum LinkEvent {
    Goodbye,
    /// The peer's end of a link that is no stream has closed.
    HungUp,
    Broken(LaneId, io::Error),
    /// No flow gets through to a peer that lives, and nothing else may carry.
    NoUsableLane,
    Violation(Malformed),
    /// Bytes of a stream, in either direction, were dropped for lack of memory.
    NoMemory,
    Lane(Box<LaneChange>),
}

impl From<Malformed> for LinkEvent {
    fn from(violation: Malformed) -> Self {
        Self::Violation(violation)
    }
}

impl From<Refusal> for LinkEvent {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Malformed(violation) => Self::Violation(violation),
            Refusal::NoMemory => Self::NoMemory,
        }
    }
}

/// Why a session ends without a goodbye.
pub struct Loss {
    pub error: Error,
    /// Whether the peer may well live on, and so would miss what it has not acknowledged.
    pub peer_may_live: bool,
}

impl Loss {
    pub(super) fn certain(error: Error) -> Self {
        Self { error, peer_may_live: false }
    }

    pub(super) fn cut_off(error: Error) -> Self {
        Self { error, peer_may_live: true }
    }
}

#[cold]
pub fn handle_events(protocol: &mut impl Protocol) {
    while let Some((slot, event)) = protocol.reactor().events.pop_front() {
        if protocol.find(slot).is_some_and(|(link, _)| link.is_established()) {
            protocol.reactor().activity += 1;
            handle(protocol, slot, event);
        }
    }
}

fn handle(protocol: &mut impl Protocol, slot: usize, event: LinkEvent) {
    if let LinkEvent::HungUp | LinkEvent::Broken(..) = event {
        // What the peer sent before it went is still delivered, and may end with a goodbye.
        ring::drain(protocol, slot, &mut NoHandlers, None);
        if let LinkEvent::Broken(lane, _) = event {
            verbs::drain_whole(protocol, &mut NoHandlers);
            stream::drain_connection_whole(protocol, slot, lane.rail());
        }
        let events = &mut protocol.reactor().events;
        let is_final = |(of, event): &(usize, LinkEvent)| {
            *of == slot && matches!(event, LinkEvent::Goodbye | LinkEvent::Violation(_) | LinkEvent::NoMemory)
        };
        if let Some((_, last)) = events.iter().position(is_final).and_then(|at| events.remove(at)) {
            return handle(protocol, slot, last);
        }
    }
    let Some((link, reactor)) = protocol.find(slot) else { return };
    let loss = match event {
        LinkEvent::Goodbye => return protocol.on_goodbye(slot),
        LinkEvent::Lane(change) => return protocol.on_lane_change(*change),
        LinkEvent::Violation(Malformed(why)) => {
            Loss::certain(link.error(ErrorKind::Protocol, &format!("was cut off: {why}")))
        }
        LinkEvent::NoMemory => stream::loss_without_memory(link),
        LinkEvent::HungUp => Loss::certain(
            link.error(ErrorKind::PeerLost, "is lost: its process ended without closing its worker"),
        ),
        LinkEvent::NoUsableLane => {
            let what = "it answers over TCP, but no UDP packet gets through; open the firewall for UDP, or allow tcp in LANEWIRE_TRANSPORTS";
            stream::loss_in_silence(link, what, reactor)
        }
        LinkEvent::Broken(lane, cause) => match stream::on_broken(link, lane, &cause, reactor) {
            Some(loss) => loss,
            None => return settle_wireup(protocol),
        },
    };
    protocol.on_loss(slot, loss);
}

impl Link {
    /// This side's goodbye has been written.
    pub fn on_goodbye_sent(&mut self, reactor: &mut Reactor) {
        self.session.close_state = CloseState::GoodbyeSent;
        // Only a stream needs an answer. The peer reads any other link even after its writer has gone.
        if self.stream().is_none() {
            reactor.report(self.slot(), LinkEvent::Goodbye);
        }
    }

    /// The peer's goodbye has been read. It had read all before the position `taken`.
    pub fn on_goodbye_received(&mut self, taken: u64, reactor: &mut Reactor) {
        self.stream_mut().map(|stream| stream.writer.outbox.acknowledge(taken));
        reactor.report(self.slot(), LinkEvent::Goodbye);
    }

    /// Tells the peer that its goodbye was taken, where it waits for that.
    pub fn answer_goodbye(&mut self, reactor: &mut Reactor) {
        let (endpoint, is_answer) = (self.endpoint, self.session.close_state == CloseState::GoodbyeSent);
        let Some(stream) = self.stream_mut() else { return };
        // The answer goes both ways, as the connections may be gone and packets may be lost.
        if !is_answer {
            let head = Head::new(Kind::Goodbye, Mode::Whole, 0);
            if stream.writer.write(head, &[], Source::of(&[])) {
                trace::sent(endpoint, head, &[], Source::of(&[]));
            }
            stream.flush(reactor);
        }
        stream.writer.end();
    }

    /// Whether the link holds a completed send that the peer has not acknowledged.
    pub fn has_unacknowledged_sends(&self) -> bool {
        self.stream().is_some_and(|stream| stream.writer.outbox.is_in_doubt())
    }

    /// Whether it holds a completed send of which some has never left.
    pub fn has_unsent_sends(&self) -> bool {
        self.stream().is_some_and(|stream| stream.writer.outbox.has_unsent_completed())
    }

    /// Whether every completed send that was written would outlive this process. What lies in a ring does. The bytes of
    /// a stream must have reached the peer's host.
    pub fn has_handed_over(&mut self, reactor: &mut Reactor) -> bool {
        self.stream_mut().is_none_or(|stream| stream.writer.has_handed_over(&mut reactor.network.adapters))
    }

    /// Ends the session. Nothing of the link touches a buffer after this.
    pub fn close(&mut self, error: Error, reactor: &mut Reactor) {
        reactor.manager.stop_dialling(self.slot());
        reactor.polled.remove(self);
        self.close_lanes(reactor);
        self.session.single_copy = None;
        self.drop_halves(reactor);
        reactor.cancel_write(self.slot());
        let session = &mut self.session;
        (session.state, session.close_state) = (State::Ended(error), CloseState::Open);
        (session.epoch, session.first_grant) = (0, None);
    }
}
