//! One side of a reliable flow, as a state machine with no socket and no clock: it takes packets and the
//! time, writes packets, and names its next deadline.
//!
//! It keeps no copy of what it sends. A lost packet is a range of the stream, which is read from the outbox again.

use std::{
    mem,
    ops::Range,
    time::{Duration, Instant},
};

use super::{
    Batch,
    recovery::{ACK_DELAY, PacketContent, Recovery, Sent},
    seen::Seen,
};
use crate::{
    os::datagram::{MAX_BATCH, MAX_SEGMENTS},
    transport::{
        cipher::{Cipher, Secrets, TAG_LEN},
        stream::{Outbox, WINDOW},
    },
    wire::packet::{self, Ack, Body, HEAD_LEN, MAX_WORDS},
};

const PURPOSE: &[u8] = b"udp";
/// An acknowledgement is sent after this many packets, even if none of them is marked urgent.
const ACK_AFTER: u32 = 256;
/// A batch of this many bytes counts as bulk data. If nothing follows it, its last packet requests an
/// immediate acknowledgement.
const BULK: usize = 8 << 10;

/// Why a packet was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dropped {
    /// It belongs to no flow.
    Stray,
    /// It is too old to tell whether it is a duplicate.
    Stale,
    Repeated,
    Forged,
}

/// The parameters that a flow gets from the handshake.
pub struct Start<'a> {
    pub secrets: &'a Secrets,
    pub is_encrypted: bool,
    pub round_trip: Duration,
    pub largest_datagram: usize,
}

pub struct Flow {
    /// The token that the peer's packets start with.
    pub inbound_token: u64,
    outbound_token: u64,
    ciphers: Option<(Box<Cipher>, Box<Cipher>)>,
    next_number: u64,
    pub recovery: Recovery,
    has_pending_ping: bool,
    seen: Seen,
    largest_received_at: Instant,
    /// The position up to which the peer's stream has been received.
    pub received: u64,
    unacknowledged: u32,
    ack_at: Option<Instant>,
    is_ack_due: bool,
    /// Whether a marked packet has come since the last acknowledgement.
    has_seen_mark: bool,
}

impl Flow {
    pub fn new(now: Instant, start: &Start<'_>) -> Self {
        Self::numbered_after(0, now, start)
    }

    pub(super) fn numbered_after(number: u64, now: Instant, start: &Start<'_>) -> Self {
        let Secrets { outbound, inbound } = start.secrets;
        Self {
            inbound_token: inbound.token(),
            outbound_token: outbound.token(),
            ciphers: start.is_encrypted.then(|| (outbound.cipher(PURPOSE), inbound.cipher(PURPOSE))),
            next_number: number + 1,
            recovery: Recovery::new(now, start.round_trip, start.largest_datagram),
            has_pending_ping: false,
            seen: Seen::after(number),
            largest_received_at: now,
            received: 0,
            unacknowledged: 0,
            ack_at: None,
            is_ack_due: false,
            has_seen_mark: false,
        }
    }

    /// Validates a packet of this flow, and returns its data. An invalid packet changes no state.
    #[inline]
    pub fn receive<'a>(
        &mut self,
        now: Instant,
        datagram: &'a mut [u8],
        outbox: &mut Outbox,
    ) -> Result<Option<(u64, &'a [u8])>, Dropped> {
        let (number, head, body) = packet::split(datagram).ok_or(Dropped::Forged)?;
        self.seen.check(number)?;
        let body = match &mut self.ciphers {
            Some((_, cipher)) => cipher.open(number, head, body).ok_or(Dropped::Forged)?,
            None => body,
        };
        let Body { is_urgent, ack, data } = Body::decode(body).map_err(|_| Dropped::Forged)?;
        if data.is_some_and(|(at, bytes)| at.saturating_add(bytes.len() as u64) > self.received + WINDOW) {
            return Err(Dropped::Forged);
        }
        if let Some(ack) = &ack {
            if ack.largest >= self.next_number || !outbox.acknowledge(ack.position) {
                return Err(Dropped::Forged);
            }
            self.recovery.on_ack(now, ack, self.next_number);
        }
        let is_next = number == self.seen.largest() + 1;
        if number > self.seen.largest() {
            self.largest_received_at = now;
        } else {
            self.seen.report_late(number);
        }
        self.seen.insert(number);
        if is_urgent || data.is_some() {
            self.unacknowledged += 1;
            self.is_ack_due |= is_urgent || !is_next || self.unacknowledged >= ACK_AFTER;
            self.ack_at.get_or_insert_with(|| now + ACK_DELAY);
        }
        Ok(data)
    }

    /// A router has marked a packet of this flow as having met congestion. The sender is told at once.
    pub fn on_mark(&mut self, now: Instant) {
        (self.has_seen_mark, self.is_ack_due) = (true, true);
        self.ack_at.get_or_insert(now);
    }

    /// Whether no packet is in flight and none is to be sent.
    #[inline]
    pub fn is_idle(&self) -> bool {
        !self.recovery.is_waiting() && self.ack_at.is_none() && !self.has_control_to_send()
    }

    #[inline]
    pub fn has_control_to_send(&self) -> bool {
        self.is_ack_due || self.has_pending_ping || !self.recovery.lost.is_empty()
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.recovery.load() < self.recovery.window() && self.recovery.free_places() != 0
    }

    /// Queues a ping unless a packet is in flight, so that an acknowledgement will show that the path works.
    pub fn probe(&mut self) {
        self.has_pending_ping |= !self.recovery.is_waiting();
    }

    /// Queues a ping, whatever else is in flight.
    pub fn ping(&mut self) {
        self.has_pending_ping = true;
    }

    /// When [`write_control`](Self::write_control) will next have something to write, or pacing lets more data leave.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        let due = self.recovery.deadline().into_iter().chain(self.ack_at).min();
        self.recovery.pacing_deadline().map_or(due, |paced| Some(due.map_or(paced, |due| due.min(paced))))
    }

    /// Writes a path MTU probe, if one is due and the `wanted` bytes need more than one packet.
    #[inline]
    pub fn write_probe(&mut self, now: Instant, wanted: usize, batch: &mut Batch) -> bool {
        let is_worth_it = wanted > self.recovery.mtu.size() && self.has_room();
        let Some(size) = is_worth_it.then(|| self.recovery.mtu.start_probe(now)).flatten() else {
            return false;
        };
        if !batch.allow_packets_of(size) {
            self.recovery.mtu.forget_probe();
            return false;
        }
        batch.bytes.clear();
        let body = Body { is_urgent: true, ack: None, data: None };
        body.encode(self.outbound_token, self.next_number, &mut batch.bytes);
        batch.bytes.resize(size - self.tag_len(), 0);
        batch.stride = size;
        self.finish(now, 0, batch, Some(PacketContent::Probe), true);
        true
    }

    /// Writes retransmissions, and then packets of `fresh`. Returns the number of fresh bytes, or `None` if
    /// it wrote no packet.
    pub fn write_data(
        &mut self,
        now: Instant,
        outbox: &Outbox,
        fresh: Range<u64>,
        batch: &mut Batch,
    ) -> Option<usize> {
        while let Some(had) =
            self.recovery.lost.front().and_then(|lost| outbox.acknowledged().checked_sub(lost.start + 1))
        {
            self.recovery.take_lost(had as usize + 1);
        }
        let (size, window) = (self.recovery.mtu.size(), self.recovery.window());
        let (mut rest, mut has_lost) = (fresh.clone(), false);
        let mut packets_left = self.recovery.free_places().min(MAX_SEGMENTS).min(MAX_BATCH / size);
        if packets_left == 0
            || self.recovery.load() >= window
            || (rest.is_empty() && self.recovery.lost.is_empty())
        {
            return None;
        }
        batch.bytes.clear();
        batch.stride = size;
        loop {
            let words = if self.ack_at.is_some() { self.seen.bitmap_len() } else { 0 };
            let room = size - Body::overhead(words) - self.tag_len();
            let lost = self.recovery.lost.front().cloned();
            let Range { start: position, end } = lost.clone().unwrap_or(rest.clone());
            let len = room.min((end - position) as usize);
            match lost {
                Some(_) => self.recovery.take_lost(len),
                None => rest.start += len as u64,
            }
            (packets_left, has_lost) = (packets_left - 1, has_lost || lost.is_some());
            let (from, load) = (batch.bytes.len(), self.recovery.load() + size - (room - len));
            let next_is_held = self
                .recovery
                .lost
                .front()
                .map_or(!rest.is_empty(), |next| next.start >= outbox.acknowledged());
            let is_last = len < room
                || packets_left == 0
                || load >= window
                || !next_is_held
                || !batch.make_room(from + 2 * size);
            let is_urgent =
                is_last && (has_lost || 2 * load >= window || (from + len >= BULK && !next_is_held));
            self.write_fields(now, is_urgent, Some(position), batch);
            outbox.copy(position..position + len as u64, &mut batch.bytes);
            self.finish(now, from, batch, Some(PacketContent::Data { position, len: len as u32 }), is_urgent);
            if is_last {
                if from != 0 {
                    batch.is_markable = !has_lost && self.recovery.heeds_marks();
                }
                return Some((rest.start - fresh.start) as usize);
            }
        }
    }

    /// Writes an acknowledgement or a ping, if one is due, and says whether it is a ping.
    pub fn write_control(&mut self, now: Instant, batch: &mut Batch) -> Option<bool> {
        let has_timed_out =
            self.recovery.deadline().is_some_and(|at| at <= now) && self.recovery.on_timeout();
        let is_ping = mem::take(&mut self.has_pending_ping) || has_timed_out;
        if !is_ping && !self.is_ack_due && self.ack_at.is_none_or(|at| at > now) {
            return None;
        }
        batch.bytes.clear();
        self.write_fields(now, is_ping, None, batch);
        self.finish(now, 0, batch, is_ping.then_some(PacketContent::Ping), true);
        batch.stride = batch.bytes.len();
        Some(is_ping)
    }

    #[inline]
    fn write_fields(&mut self, now: Instant, is_urgent: bool, position: Option<u64>, batch: &mut Batch) {
        let mut body = Body { is_urgent, ack: None, data: position.map(|position| (position, &[][..])) };
        if self.ack_at.take().is_none() {
            return body.encode(self.outbound_token, self.next_number, &mut batch.bytes);
        }
        (self.is_ack_due, self.unacknowledged) = (false, 0);
        let mut room = [[0; 8]; MAX_WORDS];
        let delay_micros = (now - self.largest_received_at).as_micros().try_into().unwrap_or(u32::MAX);
        let (largest, position) = (self.seen.largest(), self.received);
        let is_congested = mem::take(&mut self.has_seen_mark);
        body.ack = Some(Ack {
            largest,
            delay_micros,
            position,
            is_congested,
            bitmap: self.seen.write_bitmap(&mut room),
        });
        body.encode(self.outbound_token, self.next_number, &mut batch.bytes);
    }

    /// Ends the packet that starts at `from`, and records it as in flight unless it is a bare acknowledgement.
    #[inline(always)]
    fn finish(
        &mut self,
        at: Instant,
        from: usize,
        batch: &mut Batch,
        content: Option<PacketContent>,
        is_urgent: bool,
    ) {
        let len = batch.bytes.len() - from + self.tag_len();
        packet::set_len(&mut batch.bytes[from..], len);
        if let Some((cipher, _)) = &mut self.ciphers {
            cipher.seal(self.next_number, &mut batch.bytes, from + HEAD_LEN, HEAD_LEN);
        }
        if let Some(content) = content {
            self.recovery
                .on_sent(Sent { number: self.next_number, at, size: len as u32, content }, is_urgent);
        }
        self.next_number += 1;
    }

    #[inline]
    fn tag_len(&self) -> usize {
        if self.ciphers.is_some() { TAG_LEN } else { 0 }
    }
}
