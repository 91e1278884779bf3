//! Links: the one contract between the protocol and the transports.
//!
//! A [`Link`] carries frames to and from one peer, in order and without loss. The protocol writes to it through its
//! methods. The [`Reactor`] polls all links of a worker, and passes what arrives to the protocol through the traits in
//! `upcalls`. A link is a shared-memory `ring`, or a `stream` over network lanes. Either may offer direct access to the
//! peer's memory as a capability: by `mapping`, by `single_copy` or by `rdma`.
//!
//! This file has every choice between the kinds of link: opening one, writing to it, and reading it when it is ready.
//!
//! A handler may send while the frame that started it is being read. So the functions that read take the whole
//! protocol, and take the link's reading half out of the link for as long as they run.

mod accept;
mod close;
mod connect;
mod device;
#[cfg(any(test, feature = "fake-link"))]
pub mod fake;
mod mapping;
mod pace;
mod poll;
pub mod rdma;
mod reactor;
mod ring;
mod ring_upkeep;
mod session;
pub mod single_copy;
mod stats;
mod stream;
mod takeover;
mod timers;
mod upcalls;
mod verbs;

use std::{mem, ops::Range};

pub use accept::Incoming;
pub use close::{Loss, handle_events};
pub use connect::{attach, settle_wireup, start_session};
pub use mapping::MappingEvents;
pub use poll::{drain, drain_before_timers, on_timer, poll, poll_all, prepare_to_sleep, wake_on_input};
pub use reactor::Reactor;
pub use ring::{FRAMES_PER_TURN, Next, SHORT_PAYLOAD, drain as drain_polled, read as read_polled};
pub use session::Route;
use session::{CloseState, Session, State};
pub use stats::{Drops, LaneChange, LaneStats};
pub use takeover::{leave_interrupted_lanes, take_back_inlet};
pub use timers::{Review, Timer, Timers};
pub use upcalls::{Consumed, FrameOutcome, NoHandlers, Protocol, Sink};

use self::stream::StreamLink;
use crate::{
    error::{Error, ErrorKind},
    memory::{LINE, Source, Span},
    message::Endpoint,
    os::poller::Interest,
    transport::{
        self, shm,
        stream::{CHUNK, WORTH_LENDING},
    },
    wire::{
        Malformed,
        frame::{Head, Kind},
    },
    wireup::{Connection, Medium, Token},
};
pub use crate::{
    transport::stream::{LONG_FRAME, WORTH_COPYING_BACK},
    wireup::{Explanation, LocalResources},
};

/// The way to one peer. The fields that every small message touches come first.
#[repr(C)]
pub struct Link {
    outlet: Outlet,
    /// Absent also while its frames are being dispatched.
    inlet: Option<Box<Inlet>>,
    endpoint: Endpoint,
    frame_limit: usize,
    eager_limit: usize,
    /// Set while the link is polled in every turn, to its count of frames at the last sweep for idle links.
    polled: Option<u64>,
    pace: pace::Pace,
    session: Box<Session>,
}

/// The writing half of a link.
enum Outlet {
    /// Wireup has not ended, or the session has.
    Absent,
    Ring(shm::Writer),
    Stream(Box<StreamLink>),
    #[cfg(any(test, feature = "fake-link"))]
    Fake(Box<fake::Outlet>),
}

/// The reading half of a link.
enum Inlet {
    Ring(shm::Reader),
    Stream(transport::stream::Reader),
}

/// Reads whatever a ready descriptor belongs to: a link, or a handshake.
#[inline]
fn on_ready<H, P: Protocol + Sink<H>>(protocol: &mut P, token: Token, handlers: &mut H) {
    match token {
        Token::Link(slot) => ring::on_ready(protocol, slot, handlers),
        Token::Connection(..) | Token::Port(_) | Token::Adapters => {
            poll::on_source_ready(protocol, token, handlers)
        }
        Token::AdapterEvents => verbs::on_device_events(protocol),
        _ => protocol.reactor().manager.on_ready(token),
    }
}

impl Link {
    pub fn new(endpoint: Endpoint, route: Route, worker: u64) -> Self {
        let session = Box::new(Session { route, worker, ..Session::default() });
        Self {
            outlet: Outlet::Absent,
            inlet: None,
            endpoint,
            frame_limit: 0,
            eager_limit: 0,
            polled: None,
            pace: pace::Pace::default(),
            session,
        }
    }

    /// Opens the kind of link that a new session's handshake has agreed on, or gives a stream another connection.
    fn take_connection(
        &mut self,
        connection: Connection,
        is_new: bool,
        adds_rail: bool,
        reactor: &mut Reactor,
    ) {
        let Connection { socket, medium, is_dialler, candidate, info, session_position, explanation } =
            connection;
        let (slot, resource) = (self.slot(), &candidate.resource);
        match medium {
            Medium::Memory(_) if !is_new => reactor.report(slot, Malformed("it resumed on shared memory")),
            Medium::Memory(mapping) => {
                let _ = reactor.poller.change(&socket, Token::Link(slot).bits(), Interest::Read);
                let (writer, reader) = shm::open(mapping, Some(socket), is_dialler, reactor.rings.budget());
                self.open(Outlet::Ring(writer), Inlet::Ring(reader), resource, explanation, reactor);
            }
            Medium::Network(terms) => {
                if is_new {
                    let mut stream = Box::new(StreamLink::new(self.endpoint));
                    if is_dialler {
                        stream.rails.plan(&candidate, &info, &reactor.local);
                    }
                    let inlet = Inlet::Stream(Default::default());
                    self.open(Outlet::Stream(stream), inlet, resource, explanation, reactor);
                } else if !adds_rail {
                    self.session.state = State::Connected;
                    self.drop_connections(reactor);
                }
                self.add_rail(socket, *terms, &candidate, reactor);
                if !self.stream_mut().is_some_and(|stream| stream.writer.resume(session_position.received)) {
                    reactor.report(slot, Malformed("it resumed at an impossible position"));
                }
                if is_new {
                    verbs::start(self, &info, reactor);
                }
                self.maintain_rails(reactor);
            }
        }
    }

    /// Drops both halves, and takes a link's own descriptor out of the poller.
    fn drop_halves(&mut self, reactor: &Reactor) {
        if let Outlet::Ring(ring) = mem::replace(&mut self.outlet, Outlet::Absent) {
            let _ = ring.socket().map(|socket| reactor.poller.remove(socket));
        }
        self.inlet = None;
    }

    #[inline(always)]
    fn slot(&self) -> usize {
        self.endpoint.slot()
    }

    #[inline(always)]
    fn ring(&self) -> Option<&shm::Reader> {
        if let Inlet::Ring(ring) = self.inlet.as_deref()? { Some(ring) } else { None }
    }

    #[inline(always)]
    fn stream(&self) -> Option<&StreamLink> {
        if let Outlet::Stream(stream) = &self.outlet { Some(stream) } else { None }
    }

    #[inline(always)]
    fn stream_mut(&mut self) -> Option<&mut StreamLink> {
        if let Outlet::Stream(stream) = &mut self.outlet { Some(stream) } else { None }
    }

    /// A stream's reading half, unless it is being read.
    #[inline(always)]
    fn reader(&mut self) -> Option<&mut transport::stream::Reader> {
        if let Inlet::Stream(reader) = self.inlet.as_deref_mut()? { Some(reader) } else { None }
    }

    /// An error whose text is the peer's label and then `what`.
    #[cold]
    pub fn error(&self, kind: ErrorKind, what: &str) -> Error {
        Error::new(kind, format!("{} {what}", self.label())).with_peer(self.endpoint).with_rank(self.rank())
    }

    /// Whether frames can be written: wireup has ended, and the session has not.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        !matches!(self.outlet, Outlet::Absent)
    }

    /// Whether a frame lies in the peer's memory once it is written. Such a link needs no flush and no
    /// acknowledgement, but a peer whose program computes sees the frame only if it is [woken](Self::wake_peer).
    #[inline(always)]
    pub fn is_unbuffered(&self) -> bool {
        matches!(self.outlet, Outlet::Ring(_))
    }

    /// The longest payload that travels in one frame.
    pub fn frame_limit(&self) -> usize {
        self.frame_limit
    }

    /// The longest payload that is worth sending before the receiver has asked for it.
    pub fn eager_limit(&self) -> usize {
        self.eager_limit
    }

    /// The longest payload of the chunk that starts at this position of a span.
    #[inline]
    pub fn chunk_len(&self, span: &Span, from: usize) -> usize {
        let Outlet::Ring(ring) = &self.outlet else { return CHUNK };
        // A ring's blocks start at a cache line, and `rep movsb` is a tenth faster if its source does too. So does
        // the receiver's buffer then, if it comes from the same allocator.
        match span.private_run(from, 0).map(|start| start.addr().wrapping_neg() % LINE) {
            Some(before_line @ 1..) => before_line,
            _ => ring.chunk_len(),
        }
    }

    /// The longest payload that a ring should be given now.
    #[cfg(feature = "tokio")]
    pub fn ring_chunk_len(&self) -> Option<usize> {
        if let Outlet::Ring(ring) = &self.outlet { Some(ring.chunk_len()) } else { None }
    }

    /// How much has been written, in the link's own unit.
    pub fn write_position(&self) -> u64 {
        match &self.outlet {
            Outlet::Ring(ring) => ring.frames(),
            Outlet::Stream(stream) => stream.writer.outbox.end(),
            Outlet::Absent => 0,
            #[cfg(any(test, feature = "fake-link"))]
            Outlet::Fake(fake) => fake.position(),
        }
    }

    /// How much has been read, in the unit of the peer's [`write_position`](Self::write_position).
    pub fn read_position(&self) -> Option<u64> {
        #[cfg(any(test, feature = "fake-link"))]
        if let Outlet::Fake(fake) = &self.outlet {
            return Some(fake.delivered);
        }
        self.inlet.as_deref().map(|inlet| match inlet {
            Inlet::Ring(ring) => ring.frames(),
            Inlet::Stream(stream) => stream.intake.assembly.position,
        })
    }

    /// Copies a frame into the link. False if the link has no room for it now.
    #[inline(always)]
    pub fn write(&mut self, head: Head, words: &[u64], payload: Source<'_>) -> bool {
        match &mut self.outlet {
            Outlet::Ring(ring) => ring.write(head, words, payload),
            Outlet::Stream(stream) => stream.writer.write(head, words, payload),
            Outlet::Absent => false,
            #[cfg(any(test, feature = "fake-link"))]
            Outlet::Fake(fake) => fake.write(words),
        }
    }

    /// Writes a frame whose payload is part of a span, and says whether there was room. The link may read the span until
    /// the peer has confirmed the transfer, or until [`stop_borrowing`](Self::stop_borrowing). `None` if it would rather
    /// copy the payload.
    pub fn lend(
        &mut self,
        head: Head,
        words: &[u64],
        span: &Span,
        part: Range<usize>,
        id: u64,
    ) -> Option<bool> {
        let writer =
            &mut self.stream_mut().filter(|_| span.len() >= WORTH_LENDING && span.has_long_runs())?.writer;
        let has_room = writer.has_room(head);
        if has_room {
            writer.outbox.append(head.sized(words.len(), part.len()).0, words, Source::of(&[]));
            writer.outbox.lend(span, part.start, part.len(), id);
        }
        Some(has_room)
    }

    /// Makes the link let go of a transfer's buffer. It copies what it may still need. False if there was no memory
    /// for that, which ends the session.
    pub fn stop_borrowing(&mut self, transfer: u64, reactor: &mut Reactor) -> bool {
        let Some(stream) = self.stream_mut() else { return true };
        stream.writer.outbox.stop_borrowing(transfer);
        let has_gap = stream.writer.outbox.has_gap();
        if has_gap {
            reactor.report(self.slot(), close::LinkEvent::NoMemory);
        }
        !has_gap
    }

    /// Whether the link has let go of all that it borrowed before a [position](Self::write_position).
    pub fn has_let_go_before(&self, position: u64) -> bool {
        self.stream().is_none_or(|stream| stream.writer.outbox.acknowledged() >= position)
    }

    /// Notes that the frame just written ends a message whose send completes without a confirmation.
    #[inline(always)]
    pub fn mark_completed(&mut self, kind: Kind) {
        if let (Some(stream), true) = (self.stream_mut(), kind.completes_locally()) {
            stream.writer.outbox.mark_completed();
        }
    }

    /// Sends what has been written. `is_blocked` says that a frame found no room, and `has_more` that frames still
    /// wait to be written. True if the link must be written to or flushed again.
    #[inline]
    pub fn push(&mut self, is_blocked: bool, has_more: bool, reactor: &mut Reactor) -> bool {
        let Some(stream) = self.stream_mut() else { return has_more };
        let can_carry = stream.writer.is_open();
        stream.is_blocked = is_blocked;
        let is_behind = stream.flush(reactor);
        let has_rdma_ops = stream.rdma(reactor).is_some_and(|mut rdma| rdma.issue());
        is_behind || has_rdma_ops || (can_carry && has_more)
    }

    /// Sends what has been written, and schedules the link for whatever cannot go now.
    pub fn flush(&mut self, reactor: &mut Reactor) {
        if let Some(stream) = self.stream_mut() {
            stream.flush_or_schedule(reactor);
        }
    }

    /// Sends the frame of `len` bytes that was just written, unless it is better batched with those that follow.
    #[inline]
    pub fn flush_if_urgent(&mut self, len: usize, reactor: &mut Reactor) {
        if let Some(stream) = self.stream_mut()
            && (!stream.writer.should_flush(len, reactor.turns) || stream.flush(reactor))
        {
            reactor.schedule_write(stream.endpoint.slot());
        }
    }

    /// Whether a long message answers one: `received` has grown since the last long message, and little but the
    /// message's `own` bytes waits to be sent.
    pub fn is_answering(&mut self, received: u64, own: usize, reactor: &Reactor) -> bool {
        self.stream_mut().is_some_and(|stream| stream.writer.is_answering(received, own, reactor.turns))
    }

    /// The position to acknowledge with a write that goes anyway, if an acknowledgement would soon be due.
    pub fn early_acknowledgement(&mut self) -> Option<u64> {
        self.reader()?.intake.early_acknowledgement()
    }

    /// The peer has acknowledged all that was written before `position`.
    pub fn on_ack(&mut self, position: u64, reactor: &mut Reactor) -> Result<(), Malformed> {
        let Some(stream) = self.stream_mut() else { return Ok(()) };
        if !stream.writer.outbox.acknowledge(position) {
            return Err(Malformed("it acknowledged bytes that were never sent"));
        }
        // Only a health check frees the outbox's spare blocks, and the last one may have been long ago.
        if stream.writer.outbox.has_spares_to_shed() {
            stream.watch_health(reactor);
        }
        Ok(())
    }

    /// Frees the buffers that a burst of traffic has grown, now or once the link is idle. Gives the position to acknowledge, if
    /// that lets the peer do the same.
    #[cold]
    pub fn trim(&mut self, reactor: &mut Reactor) -> Option<u64> {
        let stream = self.stream_mut()?;
        stream.writer.trim();
        stream.watch_health(reactor);
        self.reader()?.trim()
    }

    /// Makes the peer look at an [unbuffered](Self::is_unbuffered) link, though it did not ask to be woken.
    pub fn wake_peer(&mut self) {
        if let Outlet::Ring(ring) = &mut self.outlet {
            ring.force_wake();
        }
    }

    /// A number that grows with each frame in either direction, if the link is [unbuffered](Self::is_unbuffered).
    pub fn frames_moved(&self) -> Option<u64> {
        let Outlet::Ring(writer) = &self.outlet else { return None };
        Some(writer.frames() + self.ring()?.frames())
    }
}
