//! One of the lanes that carry a stream.

use std::{io, time::Instant};

use super::{
    Outbox,
    meter::{BULK, Meter},
};
use crate::{
    os,
    transport::{tcp, udp},
};

/// Each rail has two lanes: its TCP connection, and its UDP flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneId(pub usize);

impl LaneId {
    pub fn tcp(rail: usize) -> Self {
        Self(2 * rail)
    }

    pub fn udp(rail: usize) -> Self {
        Self(2 * rail + 1)
    }

    pub fn rail(self) -> usize {
        self.0 / 2
    }

    pub fn is_udp(self) -> bool {
        self.0 % 2 == 1
    }
}

/// The connection or flow that a lane currently sends on.
pub enum Carrier {
    None,
    Tcp(Box<tcp::Sender>),
    Udp(Box<udp::Connection>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneState {
    /// Nothing has been received on it yet.
    Untried,
    Up,
    /// It stays down until something sent after this time is acknowledged.
    Down(Instant),
}

/// A lane's totals over all its connections.
#[derive(Clone, Copy, Default)]
pub struct LaneCounters {
    pub sent: u64,
    pub received: u64,
    pub losses: u64,
    pub failures: u64,
    pub reconnects: u64,
}

pub struct Lane {
    pub carrier: Carrier,
    /// False for a TCP connection that carries no data, and is kept only to detect the peer's death.
    pub may_carry: bool,
    pub(super) condition: LaneState,
    pub(super) meter: Meter,
    /// The send time of the newest record or packet that was acknowledged.
    pub(super) acked_sent_at: Option<Instant>,
    /// The bytes sent over TCP since the last record that requested a report.
    unmetered: usize,
    pub totals: LaneCounters,
}

impl Lane {
    pub(super) fn new(carrier: Carrier, may_carry: bool, meter: Meter, totals: LaneCounters) -> Self {
        let condition = if let Carrier::Tcp(_) = carrier { LaneState::Up } else { LaneState::Untried };
        Self { carrier, may_carry, condition, meter, acked_sent_at: None, unmetered: 0, totals }
    }

    pub fn is_up(&self) -> bool {
        self.condition == LaneState::Up
    }

    pub fn is_down(&self) -> bool {
        matches!(self.condition, LaneState::Down(_))
    }

    pub fn exists(&self) -> bool {
        !matches!(self.carrier, Carrier::None)
    }

    pub fn sender(&mut self) -> Option<&mut tcp::Sender> {
        if let Carrier::Tcp(sender) = &mut self.carrier { Some(sender) } else { None }
    }

    pub fn udp(&self) -> Option<&udp::Connection> {
        if let Carrier::Udp(link) = &self.carrier { Some(link) } else { None }
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        match &self.carrier {
            Carrier::Tcp(sender) => !sender.has_backlog(),
            Carrier::Udp(link) => link.flow.has_room(),
            Carrier::None => false,
        }
    }

    /// Sends up to `len` of the unsent bytes, and returns whether the kernel took any. The lane must have
    /// room. With `is_metered`, TCP records request the reports that feed the meter.
    #[inline]
    pub(super) fn carry(
        &mut self,
        outbox: &mut Outbox,
        len: usize,
        is_metered: bool,
        batch: &mut udp::Batch,
    ) -> io::Result<bool> {
        let position = outbox.sent();
        let (taken, outcome) = match &mut self.carrier {
            Carrier::Tcp(sender) => {
                self.unmetered = if is_metered { self.unmetered + len } else { 0 };
                let asks = self.unmetered >= BULK;
                let taken = sender.start(outbox, position, len, asks).ok_or(io::ErrorKind::OutOfMemory)?;
                if asks {
                    self.meter.on_sent(os::now(), taken);
                    self.unmetered = 0;
                }
                (taken, sender.push(outbox))
            }
            Carrier::Udp(link) => {
                let now = os::now();
                let taken = link.send(now, outbox, position..position + len as u64, batch);
                self.meter.on_sent(now, taken.unwrap_or(0));
                (taken.unwrap_or(0), Ok(taken.is_some()))
            }
            Carrier::None => (0, Ok(false)),
        };
        outbox.mark_sent(taken);
        self.totals.sent += taken as u64;
        outcome
    }

    /// Requests an acknowledgement of something sent at `since` or later, unless there has been one.
    pub(super) fn probe(&mut self, since: Instant, now: Instant) {
        match &mut self.carrier {
            _ if self.acked_sent_at >= Some(since) => {}
            Carrier::Tcp(sender) => sender.probe(since, now),
            Carrier::Udp(link) => link.flow.probe(),
            Carrier::None => {}
        }
    }

    /// Frees the spare room of its carrier.
    pub(super) fn trim(&mut self) {
        match &mut self.carrier {
            Carrier::Tcp(sender) => sender.trim(),
            Carrier::Udp(link) => link.flow.recovery.trim(),
            Carrier::None => {}
        }
    }

    /// Forgets the bytes in flight on this lane, which other lanes then send again.
    pub(super) fn abandon(&mut self) {
        if let Carrier::Udp(link) = &mut self.carrier {
            link.flow.recovery.abandon();
        }
        self.meter.restart();
    }
}
