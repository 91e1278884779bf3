//! Polls a worker's links, at a cost that does not grow with the number of idle peers, and prepares them for sleep.
//!
//! A turn reads only the rings that were busy lately, and the one socket that last had data. The poller, which reports
//! all others, costs a system call and is asked only now and then.

use std::{
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use slab::Slab;

use super::{
    Link, NoHandlers, Outlet, Protocol, Reactor, Sink, Timer,
    close::LinkEvent,
    on_ready, ring, settle_wireup,
    stream::{self, ReadActivity},
    timers::LinkTimer,
    verbs,
};
use crate::{
    os::{self, poller::Interest, socket::Socket},
    transport::{shm::WakeRequest, stream::LaneId},
    wireup::Token,
};

/// The poller is asked when this much has been counted down.
const INTERVAL: u32 = 1 << 14;
/// What a turn that found nothing counts, while rings are being polled.
const IDLE_TURN: u32 = INTERVAL / 1024;
/// A link that carries nothing for this long is no longer polled, and wakes the worker through its socket.
const PARK_AFTER: Duration = Duration::from_millis(5);
/// So few rings are cheaper to poll than to be woken for.
const ALWAYS_POLLED: usize = 2;
/// After so many reads that find data, with no sleep between, a socket counts as busy.
const BUSY_READS: u32 = 64;

/// What is read in every turn, without asking the poller.
#[derive(Default)]
pub struct Polled {
    /// The slots of the rings.
    rings: Vec<usize>,
    next_ring: usize,
    /// The only ring, while reading it is all that a turn need do.
    sole: Option<u32>,
    /// The socket that last had data.
    source: Option<Token>,
    /// How many reads in a row have found data there, and whether any has since the last sweep.
    reads: u32,
    has_flowed: bool,
    /// Whether it has been taken out of the poller, and its socket if it is a connection.
    is_unwatched: bool,
    unwatched_socket: Option<Arc<Socket>>,
    /// How many links are streams.
    streams: usize,
    countdown: u32,
    /// For this many polls, data is expected on other sockets too.
    mixed: u32,
    swept_at: Option<Instant>,
}

impl Polled {
    /// For a link that has opened.
    pub(super) fn add(&mut self, link: &mut Link) {
        self.streams += usize::from(link.stream().is_some());
        if link.is_unbuffered() {
            self.poll_ring(link);
        }
    }

    /// For a link that closes.
    pub(super) fn remove(&mut self, link: &mut Link) {
        self.streams -= usize::from(link.stream().is_some());
        if link.polled.take().is_some() {
            self.rings.retain(|&other| other != link.slot());
            self.sole = None;
        }
    }

    pub(super) fn poll_ring(&mut self, link: &mut Link) {
        if link.polled.is_none() {
            link.polled = Some(u64::MAX);
            self.rings.push(link.slot());
            self.sole = None;
        }
    }

    /// Whether a busy socket is out of the poller. The reactor then reads the clock itself.
    #[inline]
    pub(super) fn is_unwatched(&self) -> bool {
        self.is_unwatched
    }

    pub(super) fn forget_source_if(&mut self, has_gone: impl FnOnce(Token) -> bool) {
        self.source.take_if(|source| has_gone(*source));
    }

    /// What a turn counts towards the next call to the poller.
    #[inline(always)]
    fn weight(&self, is_idle: bool) -> u32 {
        match self.source {
            Some(Token::Adapters) if self.mixed == 0 => IDLE_TURN,
            Some(_) if self.mixed != 0 => INTERVAL,
            Some(_) => INTERVAL / if self.streams > 1 && is_idle { 64 } else { 128 },
            None if self.rings.is_empty() => INTERVAL,
            None if is_idle => IDLE_TURN + self.rings.len() as u32,
            None => self.rings.len() as u32,
        }
    }

    /// Parks the rings that have been idle since the last sweep: their peers wake this side from now on.
    fn sweep<P: AsMut<Link>>(reactor: &mut Reactor, peers: &mut Slab<P>) {
        let polled = &mut reactor.polled;
        let mut is_idle = |slot: usize| {
            let link = peers[slot].as_mut();
            let moved = link.frames_moved().filter(|_| !link.is_loopback());
            moved.is_some() && mem::replace(&mut link.polled, moved) == moved
        };
        let rings = if polled.rings.len() > ALWAYS_POLLED { &polled.rings[..] } else { &[] };
        let idle: Vec<_> = rings.iter().copied().filter(|&slot| is_idle(slot)).collect();
        if polled.source.is_some() && !mem::take(&mut polled.has_flowed) {
            reactor.watch_source();
            reactor.polled.source = None;
        }
        for slot in idle {
            let link = peers[slot].as_mut();
            let Some(ring) = link.ring() else { continue };
            reactor.secure(ring.wake_on_frames());
            if ring.may_park() {
                link.polled = None;
            }
        }
        reactor.polled.rings.retain(|&slot| peers[slot].as_mut().polled.is_some());
    }
}

impl Reactor {
    /// The slots of the links that are polled in every turn, and whose frames can be [read in place](Link::await_oldest).
    #[inline(always)]
    pub fn polled_links(&self) -> &[usize] {
        &self.polled.rings
    }

    /// The slot of a polled link, and among several one that has a frame, if one turns up.
    #[inline(always)]
    pub fn next_polled<P: AsMut<Link>>(&mut self, peers: &mut Slab<P>, spins: u32) -> Option<usize> {
        if let [slot] = self.polled.rings[..] { Some(slot) } else { self.search_rings(peers, spins * 4) }
    }

    fn search_rings<P: AsMut<Link>>(&mut self, peers: &mut Slab<P>, checks: u32) -> Option<usize> {
        let polled = &mut self.polled;
        for _ in 0..=checks {
            polled.next_ring =
                if polled.next_ring + 1 < polled.rings.len() { polled.next_ring + 1 } else { 0 };
            let slot = *polled.rings.get(polled.next_ring)?;
            if peers[slot].as_mut().ring()?.has_frame() {
                return Some(slot);
            }
        }
        None
    }

    /// Lets another polled link be read first, as the first gets most of a time slice.
    pub fn rotate_polled(&mut self) {
        let first = self.polled.rings.len().min(1);
        self.polled.rings.rotate_left(first);
    }

    /// Whether only the polled links need reading, given that the protocol has `other_work` things to do. Each call
    /// counts towards the next call to the poller.
    #[inline(always)]
    pub fn may_skip_turn(&mut self, other_work: usize) -> bool {
        let work = self.writers().len() | other_work | usize::from(self.polled.source.is_some());
        work == 0 && self.polled.countdown.checked_sub(1).map(|left| self.polled.countdown = left).is_some()
    }

    /// The slot of the only polled link, if the links have no other work.
    #[inline(always)]
    pub fn sole_link(&self) -> Option<usize> {
        let [slot] = self.polled.rings[..] else { return None };
        (self.writers().is_empty() && self.polled.source.is_none() && !self.has_events()).then_some(slot)
    }

    /// Lets turns read only the [sole link](Self::sole_link), if there is one, until a full turn is required.
    #[inline(always)]
    pub fn allow_short_turns(&mut self, sole: Option<usize>) {
        self.polled.sole = sole.map(|slot| slot as u32);
    }

    #[inline(always)]
    pub fn allows_short_turns(&self) -> bool {
        self.polled.sole.is_some()
    }

    /// For whatever gives a turn more to do than reading the sole link.
    #[inline(always)]
    pub fn require_full_turn(&mut self) {
        self.polled.sole = None;
    }

    /// The link to read, if the next turn may be short. That turn counts towards the next call to the poller.
    #[inline(always)]
    pub fn plan_short_turn(&mut self) -> Option<usize> {
        let slot = self.polled.sole?;
        self.polled.countdown = self.polled.countdown.checked_sub(1)?;
        Some(slot as usize)
    }

    /// Counts spins that found nothing towards the next call to the poller.
    #[inline(always)]
    pub fn count_idle_spins(&mut self, spins: u32) {
        self.polled.countdown = self.polled.countdown.saturating_sub(spins * IDLE_TURN);
    }

    /// Whether each turn makes a system call, so that a spin needs no pause of its own.
    #[inline(always)]
    pub fn has_slow_turns(&self) -> bool {
        self.polled.source.is_some()
    }

    /// Makes the next turn ask the poller.
    pub fn expect_events(&mut self) {
        self.polled.countdown = 0;
    }

    /// Puts the busy socket back into the poller.
    pub(super) fn watch_source(&mut self) {
        self.polled.reads = 0;
        let Some(source) = self.polled.source.filter(|_| self.polled.is_unwatched) else { return };
        let bits = source.bits();
        let added = match source {
            Token::Port(key) => self.manager.ports.get(key).map(|port| {
                port.disconnect();
                self.poller.add(&**port, bits, Interest::Read)
            }),
            _ => self.polled.unwatched_socket.take().map(|it| self.poller.add(&*it, bits, Interest::Read)),
        };
        self.polled.is_unwatched = false;
        self.wake_fd.clear();
        self.review_rings_if_short();
        self.timers.arm_for_first(|_| true);
        match (added, source) {
            (Some(Err(cause)), Token::Connection(slot, rail)) => {
                self.report(slot, LinkEvent::Broken(LaneId::tcp(rail), cause))
            }
            // Its peers then find their flows down, and move on or fail.
            (Some(Err(cause)), Token::Port(_)) => os::log!(warn, "cannot watch a UDP port: {cause}"),
            _ => {}
        }
    }
}

/// Reads what has arrived on the busy links, and now and then on all. `since` is the activity at the turn's start.
#[inline(always)]
pub fn poll<H, P: Protocol + Sink<H>>(protocol: &mut P, handlers: &mut H, since: u64) {
    let mut at = 0;
    while let Some(&slot) = protocol.reactor().polled.rings.get(at) {
        let activity = protocol.reactor().activity;
        ring::drain(protocol, slot, handlers, Some(activity));
        at += 1;
    }
    if let Some(source) = protocol.reactor().polled.source
        && stream::drain_source(protocol, source, handlers) != ReadActivity::Nothing
    {
        count_busy_read(protocol, source);
    }
    let Reactor { polled, activity, .. } = protocol.reactor();
    polled.countdown = polled.countdown.saturating_sub(polled.weight(*activity == since));
    if polled.countdown == 0 {
        ask_poller(protocol, handlers);
    }
}

/// Reads all that a descriptor announces, and runs no handler.
pub fn poll_all(protocol: &mut impl Protocol) {
    let polled = &protocol.reactor().polled;
    if let Some(source) = polled.source.filter(|&source| polled.is_unwatched || source == Token::Adapters) {
        stream::drain_source(protocol, source, &mut NoHandlers);
    }
    ask_poller(protocol, &mut NoHandlers);
}

/// Reads what has arrived on one link, and runs no handler.
pub fn drain(protocol: &mut impl Protocol, slot: usize) {
    on_ready(protocol, Token::Link(slot), &mut NoHandlers);
    for rail in 0..protocol.link(slot).rails() {
        on_source_ready(protocol, Token::Connection(slot, rail), &mut NoHandlers);
    }
}

/// Reads what the poller does not announce, so that a deadline does not fail an operation whose message lies ready.
/// The rings are read only `with_polled`.
pub fn drain_before_timers(protocol: &mut impl Protocol, with_polled: bool) {
    for slot in if with_polled { protocol.reactor().polled.rings.clone() } else { Vec::new() } {
        ring::drain(protocol, slot, &mut NoHandlers, None);
    }
    verbs::drain_whole(protocol, &mut NoHandlers);
}

pub fn on_timer(protocol: &mut impl Protocol, timer: LinkTimer, now: Instant) {
    match timer {
        LinkTimer::Outage(slot) => {
            match protocol.find(slot).and_then(|(link, reactor)| stream::review_outage(link, now, reactor)) {
                Some(loss) => protocol.on_loss(slot, loss),
                None => settle_wireup(protocol),
            }
        }
        LinkTimer::Flows(slot) => {
            if let Some((stream, reactor)) = stream::stream_at(protocol, slot) {
                stream.on_flow_timer(reactor);
            }
        }
        LinkTimer::Rails(slot) => {
            if let Some((link, reactor)) = protocol.find(slot) {
                link.maintain_rails(reactor);
            }
        }
        LinkTimer::RecheckRings => {}
        LinkTimer::ReviewRings => {
            let (reactor, peers) = protocol.parts();
            reactor.review_rings(peers);
        }
        LinkTimer::Health => stream::check_health(protocol, now),
        LinkTimer::Verbs(slot) => verbs::maintain(protocol, slot, now),
        LinkTimer::Adapters => {
            let Reactor { network, timers, .. } = protocol.reactor();
            network.adapters.destroy_stopped(now).into_iter().for_each(|at| timers.add(at, timer));
        }
    }
}

#[inline(never)]
fn ask_poller<H, P: Protocol + Sink<H>>(protocol: &mut P, handlers: &mut H) {
    let Reactor { polled, poller, .. } = protocol.reactor();
    (polled.countdown, polled.mixed) = (INTERVAL, polled.mixed.saturating_sub(1));
    let ready = poller.ready();
    for token in ready.tokens().iter().map(|&bits| Token::from_bits(bits)) {
        match token {
            Token::Timer => on_timer_fd(protocol),
            Token::Wake => {
                let reactor = protocol.reactor();
                if !reactor.polled.is_unwatched {
                    reactor.wake_fd.clear();
                }
                reactor.review_rings_if_short();
            }
            _ => on_ready(protocol, token, handlers),
        }
        settle_wireup(protocol);
    }
    if protocol.reactor().polled.is_unwatched {
        protocol.run_timers();
        settle_wireup(protocol);
    }
    let (reactor, peers) = protocol.parts();
    if ready.is_full() {
        reactor.expect_events();
    }
    let polled = &mut reactor.polled;
    if polled.rings.len() > ALWAYS_POLLED || (polled.source.is_some() && !polled.rings.is_empty()) {
        let now = os::now();
        if now - *polled.swept_at.get_or_insert(now) >= PARK_AFTER {
            Polled::sweep(reactor, peers);
            // The next sweep relies on this much time having passed since this one's requests.
            reactor.polled.swept_at = Some(os::now());
        }
    }
    protocol.after_poll();
}

fn on_timer_fd(protocol: &mut impl Protocol) {
    protocol.reactor().timers.disarm();
    protocol.run_timers();
    let Reactor { manager, timers, polled, .. } = protocol.reactor();
    manager.on_time(os::now());
    timers.arm_for_first(|timer| !(polled.is_unwatched && matches!(timer, Timer::Link(LinkTimer::Flows(_)))));
}

/// Reads a socket or the RDMA devices, which are then polled in every turn if they had data.
pub(super) fn on_source_ready<H, P: Protocol + Sink<H>>(protocol: &mut P, source: Token, handlers: &mut H) {
    let activity = stream::drain_source(protocol, source, handlers);
    let reactor = protocol.reactor();
    if activity == ReadActivity::Data && reactor.polled.source != Some(source) {
        reactor.watch_source();
        reactor.require_full_turn();
        reactor.polled.has_flowed = true;
        if reactor.polled.source.replace(source).is_some() {
            reactor.polled.mixed = 256;
        }
    }
    if let Token::Connection(slot, rail) = source
        && let Some((link, reactor)) = protocol.find(slot)
        && let Some(stream) = link.stream_mut()
    {
        stream.stop_awaiting_room(rail, reactor);
    } else if source == Token::Adapters && protocol.reactor().polled.source != Some(source) {
        verbs::arm(protocol, handlers);
    }
}

/// Takes a socket that stays busy out of the poller, which would otherwise cost each packet 0.3 µs. The eventfd is kept
/// readable in its place, so that the service thread still comes if the owner leaves.
#[inline]
fn count_busy_read(protocol: &mut impl Protocol, source: Token) {
    let (Reactor { polled, poller, manager, network, wake_fd, .. }, peers) = protocol.parts();
    (polled.reads, polled.has_flowed) = (polled.reads.saturating_add(1), true);
    if polled.is_unwatched || polled.reads < BUSY_READS {
        return;
    }
    let removed = match source {
        Token::Connection(slot, rail) => {
            peers.get_mut(slot).and_then(|peer| peer.as_mut().stream_mut()?.sender(rail)).map(|sender| {
                sender.awaits_room = false;
                poller.remove(&*sender.socket).map(|()| polled.unwatched_socket = Some(sender.socket.clone()))
            })
        }
        Token::Port(key) => manager
            .ports
            .get(key)
            .map(|port| poller.remove(&**port).map(|()| network.connect_if_unshared(port, peers))),
        _ => None,
    };
    if let Some(Ok(())) = removed {
        polled.is_unwatched = true;
        wake_fd.notify();
    }
}

/// The first step towards sleep: all that arrives by socket or device makes the poller readable from now on.
pub fn wake_on_input(protocol: &mut impl Protocol) {
    protocol.reactor().watch_source();
    verbs::arm(protocol, &mut NoHandlers);
}

/// The second step: asks peers for a wake-up when they make room in a full ring, and `for_frames` when they write to a
/// polled one. False if there is something to read already. The writers must be tried once more afterwards, and then
/// [`Reactor::wake_on_room`] follows.
pub fn prepare_to_sleep(protocol: &mut impl Protocol, for_frames: bool) -> bool {
    let (reactor, peers) = protocol.parts();
    let (mut request, is_wanted) =
        (WakeRequest::Standing, |link: &&mut Link| for_frames || link.is_loopback());
    for &slot in reactor.writers() {
        if let Outlet::Ring(ring) = &peers[slot].as_mut().outlet {
            request = request.max(ring.wake_on_space());
        }
    }
    for &slot in &reactor.polled.rings {
        if let Some(ring) = Some(peers[slot].as_mut()).filter(is_wanted).and_then(|link| link.ring()) {
            request = request.max(ring.wake_on_frames());
        }
    }
    reactor.secure(request);
    let has_frame =
        |&slot: &usize| Some(peers[slot].as_mut()).filter(is_wanted).is_some_and(|link| link.has_frame());
    !reactor.polled.rings.iter().any(has_frame)
}

impl Reactor {
    /// After a sleep, takes back the requests to the polled links. Each of many peers would otherwise make a system
    /// call to wake a worker that the first has woken already.
    pub fn stay_awake<P: AsMut<Link>>(&mut self, peers: &mut Slab<P>) {
        if self.polled.rings.len() > ALWAYS_POLLED {
            for &slot in &self.polled.rings {
                peers[slot].as_mut().ring().inspect(|ring| ring.stay_awake());
            }
        }
    }

    /// The last step towards sleep: room in a full connection makes the poller readable. A flow that is blocked is
    /// woken by its next acknowledgement.
    pub fn wake_on_room<P: AsMut<Link>>(&mut self, peers: &mut Slab<P>) {
        for &slot in self.writers() {
            if let Some(stream) = peers[slot].as_mut().stream_mut() {
                stream.await_room(&self.poller);
            }
        }
        self.expect_events();
    }
}
