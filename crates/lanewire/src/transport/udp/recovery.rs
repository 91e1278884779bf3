//! Loss detection, round-trip estimation and the probe timeout. It follows RFC 9002.

use std::{
    collections::VecDeque,
    ops::Range,
    time::{Duration, Instant},
};

use super::{congestion::Cubic, mtu::Mtu, pacer::Pacer, reordering::Reordering};
use crate::wire::packet::Ack;

/// The longest that a receiver delays an acknowledgement, in order to piggyback it on data.
pub const ACK_DELAY: Duration = Duration::from_millis(1);
/// The most packets in flight, which is as many as one acknowledgement's bitmap covers.
const MAX_IN_FLIGHT: usize = 2048;
/// The packet threshold: a packet is lost once one with a number this much higher is acknowledged. On a path that
/// is known to reorder, only time decides.
const REORDERING: u64 = 3;
const LEAST_VARIANCE: Duration = Duration::from_micros(50);
const LONGEST_TIMEOUT: Duration = Duration::from_millis(500);
/// With no data outstanding, a flow stops probing after this many consecutive timeouts.
const IDLE_TRIES: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PacketContent {
    Data {
        position: u64,
        len: u32,
    },
    Ping,
    /// A path MTU probe.
    Probe,
}

/// A packet in flight.
#[derive(Clone, Copy)]
pub struct Sent {
    pub number: u64,
    pub at: Instant,
    pub size: u32,
    pub content: PacketContent,
}

pub struct Recovery {
    in_flight: VecDeque<Sent>,
    /// The total size of the data packets in flight.
    load: usize,
    /// Parts of the stream to send again.
    pub lost: VecDeque<Range<u64>>,
    /// The stream's bytes that are in flight or lost.
    outstanding: usize,
    pub mtu: Mtu,
    congestion: Cubic,
    reordering: Reordering,
    /// Only a long path has one.
    pacer: Option<Box<Pacer>>,
    /// The first packet number after the last congestion event. Losses below it do not shrink the window
    /// again.
    recovered_from: u64,
    smoothed: Duration,
    variance: Duration,
    has_sample: bool,
    timeouts: u32,
    /// When the newest packet was sent, and whether its acknowledgement may be held back.
    last_sent: (Instant, bool),
    quiet_since: Instant,
    /// The oldest packet that was dropped from `in_flight` unacknowledged. A late acknowledgement of it still
    /// shows that the path works.
    given_up: Option<Sent>,
    /// The send time of the newest packet that was acknowledged.
    pub acked_sent_at: Option<Instant>,
    pub losses: u64,
}

impl Recovery {
    pub fn new(now: Instant, round_trip: Duration, largest_datagram: usize) -> Self {
        // The initial sample was measured by TCP, and the peer's process may answer more slowly than its
        // kernel.
        let smoothed = round_trip.max(ACK_DELAY);
        let congestion = Cubic::new();
        let pacer = Pacer::suits(round_trip).then(|| Box::new(Pacer::new(now, &congestion, round_trip)));
        Self {
            in_flight: VecDeque::new(),
            load: 0,
            lost: VecDeque::new(),
            outstanding: 0,
            mtu: Mtu::new(largest_datagram),
            congestion,
            reordering: Reordering::default(),
            pacer,
            recovered_from: 0,
            smoothed,
            variance: smoothed / 2,
            has_sample: false,
            timeouts: 0,
            last_sent: (now, false),
            quiet_since: now,
            given_up: None,
            acked_sent_at: None,
            losses: 0,
        }
    }

    #[inline]
    pub fn window(&self) -> usize {
        (self.congestion.window() * self.mtu.size() as f64) as usize
    }

    #[inline]
    pub fn load(&self) -> usize {
        self.load
    }

    #[inline]
    pub fn free_places(&self) -> usize {
        let places = MAX_IN_FLIGHT.saturating_sub(self.in_flight.len());
        self.pacer.as_ref().map_or(places, |pacer| places.min(pacer.allowance()))
    }

    /// When [`release_paced`](Self::release_paced) is due, if pacing holds packets back.
    #[inline]
    pub fn pacing_deadline(&self) -> Option<Instant> {
        self.pacer.as_ref()?.deadline()
    }

    pub fn release_paced(&mut self, now: Instant) {
        self.pacer.iter_mut().for_each(|pacer| pacer.refill(now));
    }

    /// Whether routers may mark packets in place of dropping them. They may not at the least window, where a mark would
    /// change nothing. That also keeps a path usable that drops all such packets.
    pub fn heeds_marks(&self) -> bool {
        self.congestion.can_yield()
    }

    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub fn outstanding(&self) -> usize {
        self.outstanding
    }

    pub fn quiet_for(&self, now: Instant) -> Duration {
        if self.is_waiting() || self.timeouts != 0 { now - self.quiet_since } else { Duration::ZERO }
    }

    #[inline]
    pub fn on_sent(&mut self, sent: Sent, is_urgent: bool) {
        if self.in_flight.is_empty() && self.timeouts == 0 {
            self.quiet_since = sent.at;
        }
        match sent.content {
            PacketContent::Data { len, .. } => {
                self.load += sent.size as usize;
                self.outstanding += len as usize;
                if let Some(pacer) = &mut self.pacer {
                    pacer.on_sent(sent.at);
                }
            }
            // A stopped peer may be pinged for days, so a new ping replaces the last one to bound the queue.
            _ if self.timeouts > 2 * IDLE_TRIES
                && self.in_flight.back().is_some_and(|last| last.content == PacketContent::Ping) =>
            {
                self.given_up = self.given_up.or(self.in_flight.pop_back());
            }
            _ => {}
        }
        self.in_flight.push_back(sent);
        self.last_sent = (sent.at, !is_urgent);
    }

    /// Takes up to `len` bytes off the oldest lost part.
    #[inline]
    pub fn take_lost(&mut self, len: usize) {
        let Some(range) = self.lost.front_mut() else { return };
        let len = (len as u64).min(range.end - range.start);
        range.start += len;
        self.outstanding -= len as usize;
        if range.is_empty() {
            self.lost.pop_front();
        }
    }

    /// `next_number` is that of the next packet to be sent.
    pub fn on_ack(&mut self, now: Instant, ack: &Ack<'_>, next_number: u64) {
        if let Some(sent) = self.given_up.take_if(|sent| sent.number <= ack.largest) {
            self.on_acked(now, sent);
        }
        if self.reordering.has_suspects()
            && let Some(before) = self.reordering.review(now, ack, self.smoothed.max(LEAST_VARIANCE))
            && before.window() > self.congestion.window()
        {
            self.congestion = *before;
        }
        if ack.is_congested {
            self.on_mark(ack.largest, next_number);
        }
        let count = self.in_flight.partition_point(|sent| sent.number <= ack.largest);
        let Some(&newest) = count.checked_sub(1).map(|last| &self.in_flight[last]) else { return };
        if newest.number == ack.largest {
            self.sample(now - newest.at, Duration::from_micros(ack.delay_micros.into()));
        }
        let (was_limited, mut overdue_at) = (2 * self.load >= self.window(), None);
        let (mut grown, mut longest_arrived, mut longest_lost, mut is_congested) = (0, 0, 0, false);
        let mut undecided = 0;
        for index in 0..count {
            let sent = self.in_flight[index];
            let (size, is_current) = (sent.size as usize, sent.number >= self.recovered_from);
            let has_arrived = ack.covers(sent.number);
            if !has_arrived
                && (sent.number + REORDERING > ack.largest || self.reordering.window.is_some())
                && Some(sent.at) > *overdue_at.get_or_insert_with(|| now.checked_sub(self.loss_delay()))
            {
                self.in_flight[undecided] = sent;
                undecided += 1;
                continue;
            }
            if has_arrived {
                self.on_acked(now, sent);
            }
            match sent.content {
                PacketContent::Data { position, len }
                    if !has_arrived && position + u64::from(len) > ack.position =>
                {
                    (self.load, self.losses) = (self.load - size, self.losses + 1);
                    self.reordering.on_lost(sent.number, sent.at);
                    (longest_lost, is_congested) = (longest_lost.max(size), is_congested || is_current);
                    match self.lost.back_mut().filter(|range| range.end == position) {
                        Some(range) => range.end += u64::from(len),
                        None => self.lost.push_back(position..position + u64::from(len)),
                    }
                }
                PacketContent::Data { len, .. } => {
                    (self.load, self.outstanding) = (self.load - size, self.outstanding - len as usize);
                    longest_arrived = longest_arrived.max(if has_arrived { size } else { 0 });
                    grown += if is_current { size } else { 0 };
                }
                PacketContent::Probe => self.mtu.end_probe(now, size, has_arrived),
                PacketContent::Ping => {}
            }
        }
        self.in_flight.drain(undecided..count);
        self.mtu.observe(longest_arrived, longest_lost);
        if is_congested {
            self.reordering.on_cut(&self.congestion);
            self.congestion.on_loss();
            self.recovered_from = next_number;
        } else if was_limited {
            self.congestion.on_acknowledged(now, grown as f64 / self.mtu.size() as f64, self.smoothed);
        } else {
            self.congestion.on_underuse();
        }
        if self.pacer.is_some() {
            self.update_pacer(now);
        }
    }

    /// The time threshold: how long a packet is awaited once a later one is acknowledged.
    #[cold]
    fn loss_delay(&self) -> Duration {
        self.smoothed + (self.smoothed / 8).max(self.reordering.window.unwrap_or_default()) + LEAST_VARIANCE
    }

    /// A router has marked a packet (ECN). That cuts the window as a loss does, once in a round trip.
    #[cold]
    fn on_mark(&mut self, largest: u64, next_number: u64) {
        self.reordering.confirm_congestion();
        if largest >= self.recovered_from {
            self.congestion.on_loss();
            self.recovered_from = next_number;
        }
    }

    #[inline(never)]
    fn update_pacer(&mut self, now: Instant) {
        // A slow handshake may have made a short path look long.
        self.pacer.take_if(|_| !Pacer::suits(2 * self.smoothed));
        if let Some(pacer) = &mut self.pacer {
            pacer.set_rate(now, &self.congestion, self.smoothed);
        }
    }

    /// Records that this packet or a later one was acknowledged, which shows that the path works.
    #[inline]
    fn on_acked(&mut self, now: Instant, sent: Sent) {
        (self.acked_sent_at, self.quiet_since, self.timeouts) =
            (self.acked_sent_at.max(Some(sent.at)), now, 0);
    }

    fn sample(&mut self, elapsed: Duration, delay: Duration) {
        // The cap keeps a pause of either process from inflating the estimate.
        let sample = elapsed.checked_sub(delay).unwrap_or(elapsed).min(LONGEST_TIMEOUT);
        (self.smoothed, self.variance) = if std::mem::replace(&mut self.has_sample, true) {
            ((self.smoothed * 7 + sample) / 8, (self.variance * 3 + self.smoothed.abs_diff(sample)) / 4)
        } else {
            (sample, sample / 2)
        };
    }

    /// When the probe timeout (PTO) expires.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.is_waiting().then(|| {
            let (at, may_be_delayed) = self.last_sent;
            let ack_delay = if may_be_delayed { 2 * ACK_DELAY } else { Duration::ZERO };
            let timeout = self.smoothed + LEAST_VARIANCE.max(4 * self.variance) + ack_delay;
            at + (timeout * (1 << self.timeouts.min(16))).min(LONGEST_TIMEOUT)
        })
    }

    /// Handles the probe timeout. True if a ping is to be sent.
    pub fn on_timeout(&mut self) -> bool {
        self.timeouts = self.timeouts.saturating_add(1);
        if self.outstanding == 0 && self.timeouts > IDLE_TRIES {
            self.given_up = self.given_up.or(self.in_flight.back().copied());
            self.in_flight.clear();
            self.mtu.forget_probe();
        }
        self.is_waiting()
    }

    pub fn trim(&mut self) {
        self.in_flight.shrink_to_fit();
        self.lost.shrink_to_fit();
    }

    /// Forgets all that is in flight or lost, as other lanes take it over.
    pub fn abandon(&mut self) {
        (self.in_flight, self.lost, self.load, self.outstanding) = Default::default();
        self.mtu.forget_probe();
        (self.congestion, self.reordering) = (Cubic::new(), Reordering::default());
    }
}
