//! The writing half of a stream: batches frames, and stripes their bytes across the lanes.

use std::{
    io, mem,
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::{
    Carrier, Lane, LaneId, Outbox, WINDOW,
    lane::LaneState,
    meter::Meter,
    watch::{ProbeRound, UdpOutage},
};
use crate::{
    memory::Source,
    os,
    transport::{
        udp::{Batch, Dropped},
        verbs::{Adapters, ConnectionId},
    },
    wire::{Malformed, frame::Head},
};

/// Frames are packed into one write up to this size.
const BATCH: usize = 64 << 10;
/// The batch size for frames of at least [`LONG_FRAME`] bytes. They fill the smaller batch so soon that the
/// kernel's cost per write would still limit their rate.
const LONG_BATCH: usize = 256 << 10;
pub const LONG_FRAME: usize = 4 << 10;
/// A send this long after the last write is not part of a burst, and is flushed at once.
const BURST_GAP: Duration = Duration::from_micros(20);
const UNSENT_LIMIT: usize = 512 << 10;
/// Control frames have their own limit, as acknowledgements must get through a full lane.
const CONTROL_UNSENT_LIMIT: usize = 4 << 20;
const UNACKNOWLEDGED_LIMIT: usize = 64 << 20;

#[derive(Default)]
pub struct Writer {
    pub outbox: Outbox,
    pub lanes: Vec<Lane>,
    /// The lanes that get new bytes: the best that is up on each rail.
    pub(super) active: Vec<usize>,
    /// The verbs connection that carries the whole stream in their place, if there is one.
    pub(super) verbs_carrier: Option<ConnectionId>,
    /// The last note sent about each verbs lane, and about devices, to be repeated on a new connection.
    notes: Vec<(u8, Vec<u8>)>,
    pub(super) probe_round: Option<ProbeRound>,
    pub(super) udp_outage: Option<UdpOutage>,
    /// The worker's count of polls at the last send.
    poll_of_last_send: u64,
    /// When a flush last wrote anything.
    last_write_at: Option<Instant>,
    /// How many messages had been received when the last long one was sent.
    answered: u64,
}

impl Writer {
    #[inline(always)]
    pub fn has_room(&self, head: Head) -> bool {
        if head.is_control() {
            self.outbox.unsent() < CONTROL_UNSENT_LIMIT
        } else {
            self.outbox.unsent() < UNSENT_LIMIT && self.outbox.unacknowledged() < UNACKNOWLEDGED_LIMIT
        }
    }

    #[inline(never)]
    pub fn write(&mut self, head: Head, words: &[u64], payload: Source<'_>) -> bool {
        self.has_room(head)
            && self.outbox.try_append(head.sized(words.len(), payload.len()).0, words, payload)
    }

    /// Whether a long message is likely to be a reply: the count of `received` messages has changed since the
    /// last long one was sent, and little more than its `own` bytes is unsent. It then counts as the first
    /// send after this poll.
    pub fn is_answering(&mut self, received: u64, own: usize, poll: u64) -> bool {
        let is_answer =
            mem::replace(&mut self.answered, received) != received && self.outbox.unsent() < own + LONG_FRAME;
        if is_answer {
            self.poll_of_last_send = poll;
        }
        is_answer
    }

    /// Whether the frame of `len` bytes that was just appended should be flushed now, and not batched with
    /// those that follow. The first send after a poll is flushed, as its sender may be waiting for a reply.
    /// Later ones are flushed when they fill a batch.
    #[inline]
    pub fn should_flush(&mut self, len: usize, poll: u64) -> bool {
        let unsent = self.outbox.unsent();
        if mem::replace(&mut self.poll_of_last_send, poll) != poll {
            return true;
        }
        let batch = if len < LONG_FRAME { BATCH } else { LONG_BATCH };
        if unsent > len {
            return unsent >> batch.ilog2() != (unsent - len) >> batch.ilog2();
        }
        len >= batch || self.last_write_at.is_some_and(|seen| os::now() - seen > BURST_GAP)
    }

    /// Hands the lanes as many bytes as they have room for, and returns whether they took any. An error
    /// without a lane comes from the verbs connection.
    #[inline(always)]
    pub fn flush(
        &mut self,
        batch: &mut Batch,
        adapters: &mut Adapters,
    ) -> Result<bool, (Option<LaneId>, io::Error)> {
        if self.outbox.is_starved() {
            return Err(self.flush_starved(batch, adapters));
        }
        self.flush_lanes(batch, adapters)
    }

    /// Gives completed sends a last chance to leave, and returns the error that ends the session.
    #[cold]
    fn flush_starved(&mut self, batch: &mut Batch, adapters: &mut Adapters) -> (Option<LaneId>, io::Error) {
        if !self.outbox.has_gap() {
            let _ = self.flush_lanes(batch, adapters);
        }
        (Some(LaneId::tcp(0)), io::ErrorKind::OutOfMemory.into())
    }

    fn flush_lanes(
        &mut self,
        batch: &mut Batch,
        adapters: &mut Adapters,
    ) -> Result<bool, (Option<LaneId>, io::Error)> {
        let mut has_written = false;
        if let Some(verbs_carrier) = self.verbs_carrier {
            has_written =
                adapters.builder(verbs_carrier).carry(&mut self.outbox).map_err(|cause| (None, cause))?;
        }
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            if let Some(sender) = lane.sender().filter(|sender| sender.has_control_to_send()) {
                has_written |=
                    sender.flush_pending(&self.outbox).map_err(|cause| (Some(LaneId(index)), cause))?;
            }
        }
        while let Some((index, len)) = self.pick() {
            let carried = self.lanes[index].carry(&mut self.outbox, len, self.active.len() > 1, batch);
            has_written |= carried.map_err(|cause| (Some(LaneId(index)), cause))?;
        }
        let written_at = has_written.then(os::now);
        if written_at.is_some() {
            self.last_write_at = written_at;
        }
        for lane in &mut self.lanes {
            if let Carrier::Udp(link) = &mut lane.carrier
                && !link.flow.is_idle()
            {
                let now = written_at.unwrap_or_else(os::now);
                has_written |= link.flush_pending(now, &self.outbox, batch);
            }
        }
        Ok(has_written)
    }

    /// The lane for the next bytes, and how many it may take.
    #[inline]
    fn pick(&self) -> Option<(usize, usize)> {
        let unsent = self.outbox.unsent();
        let within_window =
            || unsent.min((self.outbox.acknowledged() + WINDOW).saturating_sub(self.outbox.sent()) as usize);
        let (index, len) = match self.active[..] {
            _ if unsent == 0 || self.verbs_carrier.is_some() => return None,
            // A single TCP connection delivers in order, and so needs no reordering window.
            [only] if !LaneId(only).is_udp() => (only, unsent),
            [only] => (only, within_window()),
            _ => self.pick_stripe(within_window())?,
        };
        (len != 0 && self.lanes[index].has_room()).then_some((index, len))
    }

    /// Picks the lane on which the next stripe would arrive first. Picks none if a lane that is now full
    /// would deliver the whole backlog sooner.
    fn pick_stripe(&self, backlog: usize) -> Option<(usize, usize)> {
        let lanes = self.active.iter().map(|&index| (index, &self.lanes[index]));
        let soonest_end = lanes.clone().map(|(_, lane)| lane.meter.arrival(backlog)).fold(f64::MAX, f64::min);
        let offers =
            lanes.filter(|(_, lane)| lane.has_room() && !lane.meter.is_full()).map(|(index, lane)| {
                let len = backlog.min(lane.meter.stripe());
                (lane.meter.arrival(len), index, len)
            });
        let (arrival, index, len) = offers.min_by(|one, other| one.0.total_cmp(&other.0))?;
        (arrival <= soonest_end).then_some((index, len))
    }

    /// Whether bytes wait for room in a lane.
    #[inline]
    pub fn is_behind(&self) -> bool {
        let has_backlog = |lane: &Lane| matches!(&lane.carrier, Carrier::Tcp(sender) if sender.has_backlog());
        (self.outbox.unsent() != 0 && self.is_open()) || self.lanes.iter().any(has_backlog)
    }

    /// Whether every completed send has reached the peer's host, so that it survives the exit of this
    /// process. The peer's kernel or adapter acknowledges even while the peer is stopped.
    pub fn has_handed_over(&mut self, adapters: &mut Adapters) -> bool {
        if !self.outbox.is_in_doubt() {
            return true;
        }
        let mut undelivered = self.active.iter().map(|&index| self.lanes[index].sender()?.undelivered());
        let in_flight = match (self.verbs_carrier, undelivered.len()) {
            (Some(verbs_carrier), _) => adapters.builder(verbs_carrier).is_idle().then_some(0),
            (None, 0) => None,
            (None, 1) => undelivered.next().flatten(),
            // Stripes overtake each other, so any byte in flight may belong to a completed send.
            (None, _) => undelivered.all(|count| count == Some(0)).then_some(0),
        };
        in_flight.is_some_and(|count| self.outbox.has_completed_only_before(count))
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        !self.active.is_empty() || self.verbs_carrier.is_some()
    }

    /// Frees spare room, now or at a later health check.
    pub fn trim(&mut self) {
        self.outbox.trim_when_idle();
        self.lanes.iter_mut().for_each(Lane::trim);
    }

    /// Whether a TCP or UDP lane is allowed to carry data.
    pub fn has_carriers(&self) -> bool {
        self.lanes.iter().any(|lane| lane.may_carry)
    }

    pub fn set_verbs_carrier(&mut self, verbs_carrier: Option<ConnectionId>) {
        if mem::replace(&mut self.verbs_carrier, verbs_carrier) != verbs_carrier {
            self.outbox.rewind();
            self.update_active();
        }
    }

    /// Sends a note about a verbs lane or about devices on every TCP connection, as any of them may share the fault that it
    /// reports.
    pub fn send_note(&mut self, lane: u8, note: Vec<u8>) {
        self.lanes.iter_mut().filter_map(Lane::sender).for_each(|sender| sender.queue_note(lane, &note));
        self.notes.retain(|&(of, _)| of != lane);
        self.notes.push((lane, note));
    }

    /// Goes on after a handshake in which the peer has `received` so many bytes. False if they were never sent.
    pub fn resume(&mut self, received: u64) -> bool {
        // Notes on verbs lanes may have been lost with a connection.
        mem::take(&mut self.notes).into_iter().for_each(|(lane, note)| self.send_note(lane, note));
        self.outbox.acknowledge(received)
    }

    /// The lane that a small message takes while nothing is in flight.
    pub fn quickest(&self) -> Option<LaneId> {
        self.active
            .iter()
            .min_by_key(|&&index| self.lanes[index].meter.round_trip())
            .map(|&index| LaneId(index))
    }

    /// The earliest deadline of the UDP flows, by which a flush must run.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.lanes.iter().filter_map(|lane| lane.udp()?.flow.deadline()).min()
    }

    /// Lets the flows send what pacing has held back until now.
    pub fn release_paced(&mut self, now: Instant) {
        for lane in &mut self.lanes {
            if let Carrier::Udp(link) = &mut lane.carrier {
                link.flow.recovery.release_paced(now);
            }
        }
    }

    /// A packet with the token of a rail's flow has come with a mark of congestion.
    pub fn on_mark(&mut self, rail: usize, from: SocketAddr) {
        if let Carrier::Udp(link) = &mut self.lanes[LaneId::udp(rail).0].carrier
            && link.remote == Some(from)
        {
            link.flow.on_mark(os::now());
        }
    }

    /// Puts a new carrier in a lane, whose old one must have been taken.
    pub fn install(
        &mut self,
        id: LaneId,
        carrier: Carrier,
        may_carry: bool,
        nominal_rate: u64,
        round_trip: Duration,
    ) {
        self.lanes.reserve_exact((LaneId::udp(id.rail()).0 + 1).saturating_sub(self.lanes.len()));
        let meter = || Meter::new(os::now(), nominal_rate, round_trip);
        while self.lanes.len() <= LaneId::udp(id.rail()).0 {
            self.lanes.push(Lane::new(Carrier::None, false, meter(), Default::default()));
        }
        self.lanes[id.0] = Lane::new(carrier, may_carry, meter(), self.lanes[id.0].totals);
        self.update_active();
    }

    /// Removes a lane's carrier. The other lanes send the unacknowledged bytes again.
    pub fn take(&mut self, id: LaneId) -> Carrier {
        let Some(lane) = self.lanes.get_mut(id.0) else { return Carrier::None };
        lane.totals.losses += lane.udp().map_or(0, |link| link.flow.recovery.losses);
        lane.condition = LaneState::Down(os::now());
        let carrier = mem::replace(&mut lane.carrier, Carrier::None);
        self.update_active();
        carrier
    }

    /// Whether a lane would carry data if it were up. A UDP flow is on standby while its rail's TCP
    /// connection carries data, and all lanes are while a verbs connection does.
    pub fn is_wanted(&self, id: LaneId) -> bool {
        self.verbs_carrier.is_none() && self.is_next_best(id)
    }

    /// Like [`is_wanted`](Self::is_wanted), but ignoring any verbs connection.
    pub fn is_next_best(&self, id: LaneId) -> bool {
        let (lane, connection) = (&self.lanes[id.0], &self.lanes[LaneId::tcp(id.rail()).0]);
        lane.may_carry && lane.exists() && !(id.is_udp() && connection.may_carry && connection.is_up())
    }

    /// Recomputes the active lanes. If one drops out, all unacknowledged bytes are sent again.
    pub(super) fn update_active(&mut self) {
        let is_active = |&index: &usize| self.is_wanted(LaneId(index)) && self.lanes[index].is_up();
        let active: Vec<_> = (0..self.lanes.len()).filter(is_active).collect();
        for &index in self.active.iter().filter(|index| !active.contains(index)) {
            self.lanes[index].abandon();
            self.outbox.rewind();
        }
        // A single connection requests no reports, so the peer's position is stale. Striping needs it for the
        // reordering window.
        if active.len() > 1 && active != self.active {
            let now = os::now();
            active.iter().for_each(|&index| self.lanes[index].probe(now, now));
        }
        self.active = active;
    }

    pub fn on_report(&mut self, rail: usize, position: u64, asks: u32) -> Result<(), Malformed> {
        let lane = &mut self.lanes[LaneId::tcp(rail).0];
        if let Some((sent_at, len)) = lane.sender().and_then(|sender| sender.on_report(asks)) {
            lane.meter.on_delivered(os::now(), len, sent_at);
            lane.acked_sent_at = Some(sent_at);
        }
        self.outbox
            .acknowledge(position)
            .then_some(())
            .ok_or(Malformed("it reported bytes that were never sent"))
    }

    /// Validates a packet that has the token of a rail's flow, and returns its data. `received` is the
    /// position up to which the peer's stream has been received.
    #[inline]
    pub fn on_packet<'a>(
        &mut self,
        rail: usize,
        now: Instant,
        from: SocketAddr,
        datagram: &'a mut [u8],
        received: u64,
    ) -> Result<Option<(u64, &'a [u8])>, Dropped> {
        let lane = &mut self.lanes[LaneId::udp(rail).0];
        let Carrier::Udp(link) = &mut lane.carrier else { return Err(Dropped::Stray) };
        if link.remote.is_some_and(|remote| remote != from) {
            return Err(Dropped::Forged);
        }
        link.flow.received = received;
        let data = link.flow.receive(now, datagram, &mut self.outbox)?;
        link.remote = Some(from);
        lane.totals.received += data.map_or(0, |(_, bytes)| bytes.len() as u64);
        Ok(data)
    }

    /// Updates a flow and its meter after a batch of valid packets. `received` is as for
    /// [`on_packet`](Self::on_packet). True if the flow has something to send.
    #[inline]
    pub fn after_packets(&mut self, rail: usize, now: Instant, received: u64) -> bool {
        let lane = &mut self.lanes[LaneId::udp(rail).0];
        let Carrier::Udp(link) = &mut lane.carrier else { return false };
        link.flow.received = received;
        if let Some(sent_at) = link.flow.recovery.acked_sent_at {
            let delivered = lane.meter.in_flight().saturating_sub(link.flow.recovery.outstanding());
            if delivered != 0 {
                lane.meter.on_delivered(now, delivered, sent_at);
            }
            lane.acked_sent_at = Some(sent_at);
        }
        link.flow.has_control_to_send()
    }

    /// Acknowledges the peer's goodbye on every TCP connection.
    pub fn end(&mut self) {
        self.lanes.iter_mut().filter_map(Lane::sender).for_each(|sender| sender.end(&self.outbox));
    }
}
