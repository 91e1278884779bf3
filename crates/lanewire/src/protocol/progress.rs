//! One turn of the engine, and the lists that keep its cost independent of the number of idle peers.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Absent, Engine, Host,
    close::SessionEvent,
    intake::{ReadActivity, ReceiveSource},
    timers::Timer,
};
use crate::{
    handover::ServiceRequest,
    message::Endpoint,
    os::{self, barrier},
    transport::{Inlet, Outlet},
    wireup::Token,
};

/// Polling the sockets costs a system call, so it happens when this much has been counted down.
const INTERVAL: u32 = 1 << 14;
/// What a turn that found nothing counts, while rings are being polled.
const IDLE_TURN: u32 = INTERVAL / 1024;
/// A lane that carries nothing for this long is no longer polled, and wakes the worker through its socket.
const PARK_AFTER: Duration = Duration::from_millis(5);
/// So few rings are cheaper to poll than to be woken for.
const ALWAYS_HOT: usize = 2;
/// A worker looks at most this often for peers that have stopped answering.
const NUDGE_INTERVAL: Duration = Duration::from_micros(100);
/// How long a turn runs handlers, and how long waits may end without running any. The service thread passes the
/// timer's end on as a signal, so neither reads the clock.
const TIME_SLICE: Duration = Duration::from_millis(5);

/// Lists of peers, by slot.
pub struct Schedule {
    /// Rings that are polled in every turn.
    pub hot: Vec<usize>,
    /// Whether the socket being read has brought a whole tagged message or completed a receive. Reading then stops,
    /// as the caller may be about to post the receive for the next, which saves a copy.
    pub has_message: bool,
    /// The socket that last had data, which is read without asking the poller.
    pub hot_source: Option<ReceiveSource>,
    /// How many reads in a row have found data there, and whether any has since the last sweep.
    pub hot_reads: u32,
    pub has_flowed: bool,
    /// Whether it has been taken out of the poller.
    pub is_unwatched: bool,
    /// Those with something that waits for room or for a flush.
    pub pumping: Vec<usize>,
    /// Rings whose reader must act before something here can go on.
    pub nudging: Vec<usize>,
    /// Those whose active messages are ready for their handlers, and those whose must wait.
    pub inboxes: VecDeque<usize>,
    pub paused: Vec<usize>,
    /// Whether the next wait must take a turn, even if it could end without one.
    pub owes_turn: bool,
    has_handlers: bool,
    /// Whether the timer of a time slice is set, and otherwise the last turn that ran a handler.
    is_in_slice: bool,
    handled_in: u64,
    pub is_watching_transfers: bool,
    /// Streams with something in flight, or a lane that is down.
    pub watched: Vec<usize>,
    /// Whether the timer for them is set.
    pub is_watching: bool,
    /// Sessions end only between turns, when no lane is being read.
    pub session_events: VecDeque<(Endpoint, SessionEvent)>,
    pub streams: usize,
    pub polls: u64,
    countdown: u32,
    /// For this many polls, data is expected on sockets other than the hot one.
    mixed: u32,
    next_ring: usize,
    swept_at: Instant,
    nudged_at: Instant,
    pub service_request: Arc<ServiceRequest>,
    pub requests_service: bool,
    /// Whether the owner must check, as it leaves, if the service thread is needed.
    pub needs_review: bool,
    /// Whether the owner may be asleep outside the library, on the worker's descriptor.
    pub is_armed: bool,
}

impl Schedule {
    pub fn new(service_request: Arc<ServiceRequest>) -> Self {
        Self {
            hot: Vec::new(),
            hot_source: None,
            hot_reads: 0,
            has_flowed: false,
            has_message: false,
            is_watching: false,
            is_unwatched: false,
            pumping: Vec::new(),
            nudging: Vec::new(),
            inboxes: VecDeque::new(),
            paused: Vec::new(),
            owes_turn: false,
            has_handlers: false,
            is_in_slice: false,
            handled_in: 0,
            is_watching_transfers: false,
            watched: Vec::new(),
            session_events: VecDeque::new(),
            streams: 0,
            polls: 1,
            countdown: 0,
            mixed: 0,
            next_ring: 0,
            swept_at: os::now(),
            nudged_at: os::now(),
            service_request,
            requests_service: false,
            needs_review: false,
            is_armed: false,
        }
    }

    /// Notes that there is work which must be done even if the owner never calls again.
    #[inline]
    pub fn owe(&mut self) {
        self.needs_review |= !self.requests_service;
    }

    /// What a turn counts towards the next poll of the sockets.
    #[inline(always)]
    fn weight(&self, is_idle: bool) -> u32 {
        match self.hot_source {
            Some(ReceiveSource::Adapters) if self.mixed == 0 => IDLE_TURN,
            Some(_) if self.mixed != 0 => INTERVAL,
            Some(_) => INTERVAL / if self.streams > 1 && is_idle { 64 } else { 128 },
            None if self.hot.is_empty() => INTERVAL,
            None if is_idle => IDLE_TURN + self.hot.len() as u32,
            None => self.hot.len() as u32,
        }
    }
}

impl Engine {
    /// Does what can be done without waiting, and says whether there was anything.
    #[inline]
    pub fn progress<H: Host>(&mut self, host: &mut H) -> bool {
        self.guarded(
            #[inline(always)]
            |engine| engine.take_turn(host),
        )
    }

    #[inline(always)]
    fn take_turn<H: Host>(&mut self, host: &mut H) -> bool {
        let before = self.activity;
        self.schedule.polls += 1;
        if !self.schedule.pumping.is_empty() {
            self.pump_all();
        }
        let mut at = 0;
        while let Some(&slot) = self.schedule.hot.get(at) {
            self.drain_ring(slot, host, Some(self.activity));
            at += 1;
        }
        if let Some(source) = self.schedule.hot_source
            && self.drain_source(source, host) != ReadActivity::Nothing
        {
            self.count_hot_read(source);
        }
        let is_idle = self.activity == before;
        self.schedule.countdown = self.schedule.countdown.saturating_sub(self.schedule.weight(is_idle));
        if self.schedule.countdown == 0 {
            self.poll_sockets(host);
        }
        if H::RUNS && self.schedule.inboxes.len() | self.schedule.paused.len() != 0 {
            self.run_inboxes(host);
        }
        if !self.tasks.is_empty() {
            self.run_tasks(H::RUNS);
        }
        if !self.schedule.pumping.is_empty() && self.activity != before {
            self.pump_all();
        }
        if !self.schedule.session_events.is_empty() {
            self.handle_session_events();
        }
        self.activity != before
    }

    /// A thorough turn that runs no handler: for the service thread, and for an owner that it has warned.
    pub fn attend(&mut self) -> bool {
        self.guarded(Self::take_thorough_turn)
    }

    fn take_thorough_turn(&mut self) -> bool {
        let before = self.activity;
        self.schedule.polls += 1;
        if let Some(source) = self
            .schedule
            .hot_source
            .filter(|&source| self.schedule.is_unwatched || source == ReceiveSource::Adapters)
        {
            self.drain_source(source, &mut Absent);
        }
        self.poll_sockets(&mut Absent);
        self.run_tasks(false);
        self.pump_all();
        self.nudge_stalled(false);
        self.handle_session_events();
        self.schedule.owes_turn |= !self.notices.is_empty() || !self.schedule.inboxes.is_empty();
        self.schedule.needs_review = true;
        self.activity != before
    }

    /// From now on, waits take a turn once in each time slice, so that no handler starves.
    pub fn expect_handlers(&mut self) {
        (self.schedule.has_handlers, self.schedule.owes_turn) = (true, true);
    }

    #[inline(always)]
    pub fn owes_turn(&self) -> bool {
        self.schedule.owes_turn
    }

    /// For a wait that is about to take the turn that it owes.
    pub fn begin_owed_turn(&mut self) {
        self.schedule.owes_turn = false;
        if self.schedule.has_handlers {
            self.begin_slice();
        }
    }

    /// After each handler. A turn that runs more than one gets a time slice.
    #[inline(always)]
    pub(super) fn limit_turn(&mut self) {
        let schedule = &mut self.schedule;
        if !schedule.is_in_slice
            && std::mem::replace(&mut schedule.handled_in, schedule.polls) == schedule.polls
        {
            self.begin_slice();
        }
    }

    #[cold]
    fn begin_slice(&mut self) {
        if !std::mem::replace(&mut self.schedule.is_in_slice, true) {
            self.timers.add(os::now() + TIME_SLICE, Timer::Slice);
        }
    }

    pub(super) fn end_slice(&mut self) {
        let schedule = &mut self.schedule;
        (schedule.is_in_slice, schedule.owes_turn) = (false, true);
        // The first busy ring gets most of a slice.
        let first = schedule.hot.len().min(1);
        schedule.hot.rotate_left(first);
    }

    /// Makes the next turn poll the sockets.
    pub fn expect_events(&mut self) {
        self.schedule.countdown = 0;
    }

    /// Whether only the rings need looking at. Each call counts towards the next poll of the sockets.
    #[inline(always)]
    pub(super) fn has_only_rings_to_poll(&mut self) -> bool {
        let schedule = &mut self.schedule;
        let other_work =
            schedule.pumping.len() | schedule.inboxes.len() | usize::from(schedule.hot_source.is_some());
        other_work == 0 && schedule.countdown.checked_sub(1).map(|left| schedule.countdown = left).is_some()
    }

    /// The slot of a busy ring, and among several one that has a frame, if one turns up.
    #[inline(always)]
    pub(super) fn next_busy_ring(&mut self, spins: u32) -> Option<usize> {
        if let [slot] = self.schedule.hot[..] { Some(slot) } else { self.search_rings(spins * 4) }
    }

    fn search_rings(&mut self, looks: u32) -> Option<usize> {
        let schedule = &mut self.schedule;
        for _ in 0..=looks {
            schedule.next_ring =
                if schedule.next_ring + 1 < schedule.hot.len() { schedule.next_ring + 1 } else { 0 };
            let slot = *schedule.hot.get(schedule.next_ring)?;
            if self.peers[slot].ring()?.has_frame() {
                return Some(slot);
            }
        }
        None
    }

    /// Watches the rings for a moment, more closely than whole turns could, if nothing else needs doing.
    #[inline(always)]
    pub fn linger(&mut self, spins: u32) {
        if self.tasks.is_empty()
            && self.has_only_rings_to_poll()
            && let Some(slot) = self.next_busy_ring(spins)
        {
            let peer = &self.peers[slot];
            match (peer.ring().and_then(|ring| ring.await_frame(spins)), &peer.outlet) {
                (Some(_), Outlet::Ring(writer)) => writer.prepare(),
                _ => self.schedule.countdown = self.schedule.countdown.saturating_sub(spins * IDLE_TURN),
            }
        } else if self.schedule.hot_source.is_none() {
            std::hint::spin_loop();
        }
    }

    #[inline(never)]
    fn poll_sockets(&mut self, host: &mut impl Host) {
        self.schedule.countdown = INTERVAL;
        self.schedule.mixed = self.schedule.mixed.saturating_sub(1);
        let ready = self.poller.ready();
        for token in ready.tokens().iter().map(|&bits| Token::from_bits(bits)) {
            match token {
                Token::Ring(slot) => self.on_ring_ready(slot, host),
                Token::Connection(slot, rail) => {
                    self.on_source_ready(ReceiveSource::Connection { slot, rail }, host)
                }
                Token::Port(key) => self.on_source_ready(ReceiveSource::Port(key), host),
                Token::Adapters => self.on_adapters_ready(host),
                Token::Timer => self.on_timer_fd(),
                Token::Wake if self.schedule.is_unwatched => {}
                Token::Wake => self.timers.wake_fd().clear(),
                _ => self.manager.on_ready(token),
            }
            self.settle_wireup();
        }
        if self.schedule.is_unwatched {
            self.run_timers();
            self.settle_wireup();
        }
        if ready.is_full() {
            self.expect_events();
        }
        let schedule = &self.schedule;
        let may_park =
            schedule.hot.len() > ALWAYS_HOT || (schedule.hot_source.is_some() && !schedule.hot.is_empty());
        if may_park || !schedule.nudging.is_empty() {
            let now = os::now();
            if may_park && now - self.schedule.swept_at >= PARK_AFTER {
                self.schedule.swept_at = now;
                self.park_idle_lanes();
            }
            if now - self.schedule.nudged_at >= NUDGE_INTERVAL {
                self.schedule.nudged_at = now;
                self.nudge_stalled(false);
            }
        }
    }

    pub(super) fn on_ring_ready(&mut self, slot: usize, host: &mut impl Host) {
        if self.peers.get(slot).is_some_and(|peer| peer.ring().is_some()) {
            let is_open = self.answer_doorbell(slot);
            self.mark_hot(slot);
            self.drain_ring(slot, host, None);
            if !is_open {
                self.report(slot, SessionEvent::HungUp);
            }
        }
    }

    pub(super) fn on_source_ready(&mut self, source: ReceiveSource, host: &mut impl Host) {
        if self.drain_source(source, host) == ReadActivity::Data && self.schedule.hot_source != Some(source) {
            self.watch_hot_source();
            self.schedule.has_flowed = true;
            if self.schedule.hot_source.replace(source).is_some() {
                self.schedule.mixed = 256;
            }
        }
        if let ReceiveSource::Connection { slot, rail } = source {
            self.stop_awaiting_room(slot, rail);
        }
    }

    fn on_adapters_ready(&mut self, host: &mut impl Host) {
        self.on_source_ready(ReceiveSource::Adapters, host);
        if self.schedule.hot_source != Some(ReceiveSource::Adapters) {
            self.arm_adapters(host);
        }
    }

    pub(super) fn mark_hot(&mut self, slot: usize) {
        let listed = &mut self.peers[slot].listed;
        if !std::mem::replace(&mut listed.hot, true) {
            listed.swept_at = u64::MAX;
            self.schedule.hot.push(slot);
        }
    }

    fn park_idle_lanes(&mut self) {
        let mut is_idle = |slot: usize| {
            let peer = &mut self.peers[slot];
            let mark = match (peer.inlet.as_deref(), &peer.outlet) {
                (Some(Inlet::Ring(ring)), Outlet::Ring(writer)) if !ring.is_local() => {
                    ring.frames() + writer.frames()
                }
                _ => return false,
            };
            std::mem::replace(&mut peer.listed.swept_at, mark) == mark
        };
        let has_parked = self.schedule.hot_source.is_some() && !std::mem::take(&mut self.schedule.has_flowed);
        let rings = if self.schedule.hot.len() > ALWAYS_HOT { &self.schedule.hot[..] } else { &[] };
        let idle: Vec<_> = rings.iter().copied().filter(|&slot| is_idle(slot)).collect();
        if has_parked {
            self.watch_hot_source();
            self.schedule.hot_source = None;
        }
        let ring_of = |slot: usize| self.peers[slot].ring();
        for ring in idle.iter().filter_map(|&slot| ring_of(slot)) {
            ring.wake_on_frames();
        }
        if idle.is_empty() || !self.pass_barrier() {
            return;
        }
        let parked: Vec<_> =
            idle.into_iter().filter(|&slot| ring_of(slot).is_some_and(|ring| !ring.has_frame())).collect();
        parked.into_iter().for_each(|slot| self.peers[slot].listed.hot = false);
        self.schedule.hot.retain(|&slot| self.peers[slot].listed.hot);
    }

    /// Orders wishes to be woken before the last look at the rings. False if that could not be done.
    pub(super) fn pass_barrier(&self) -> bool {
        barrier::full();
        !self.local.has_heavy_barrier || barrier::heavy_on_host()
    }

    pub(super) fn schedule_pump(&mut self, slot: usize) {
        if !std::mem::replace(&mut self.peers[slot].listed.pumping, true) {
            self.schedule.pumping.push(slot);
            self.schedule.owe();
        }
    }

    pub(super) fn schedule_inbox(&mut self, slot: usize) {
        self.activity += 1;
        if !std::mem::replace(&mut self.peers[slot].listed.inbox, true) {
            self.schedule.inboxes.push_back(slot);
        }
    }
}
