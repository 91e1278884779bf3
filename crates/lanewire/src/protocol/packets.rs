//! Reads UDP ports, each of which brings the packets of all flows in one queue.

use std::{mem, net::SocketAddr, time::Instant};

use super::{
    Absent, Engine, Host,
    intake::{BYTES_PER_TURN, ReadActivity},
};
use crate::{
    os::{self, datagram::MAX_ARRIVAL},
    transport::{
        stream::{LaneId, Reader},
        udp::Dropped,
    },
    wire::packet,
};

const ARRIVALS_PER_TURN: usize = 64;
/// Shorter data is not worth a second read that may find nothing, as somebody may be waiting for it.
const BULK_ARRIVAL: usize = 500;
/// The most that a port can hold, and the least that the kernel counts for an arrival beside its bytes.
const LONGEST_QUEUE: usize = 32 << 20;
const ARRIVAL_OVERHEAD: usize = 512;

impl Engine {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn drain_port(&mut self, key: usize, host: &mut impl Host) -> ReadActivity {
        let (mut activity, mut read) = (ReadActivity::Nothing, 0);
        for _ in 0..ARRIVALS_PER_TURN {
            let Some((len, brought)) = self.take_arrival(key, host) else { break };
            (activity, read) = (activity.max(brought), read + len);
            // Pings come by the clock, so one in each turn would leave a slow worker ever further behind.
            let is_short_data =
                len < BULK_ARRIVAL && brought == ReadActivity::Data && self.schedule.inboxes.is_empty();
            if is_short_data || self.schedule.has_message || read >= BYTES_PER_TURN {
                break;
            }
        }
        activity
    }

    /// Takes all that waits now. A connection may testify against a flow only after this, on both sides, as it would
    /// otherwise have passed the flow's packets in the queue.
    #[cold]
    pub(super) fn drain_ports_whole(&mut self) {
        for key in self.manager.ports.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            let mut read = 0;
            while read < LONGEST_QUEUE
                && let Some((len, _)) = self.take_arrival(key, &mut Absent)
            {
                read += len + ARRIVAL_OVERHEAD;
            }
        }
    }

    /// Reads once, and gives the number of bytes.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn take_arrival(&mut self, key: usize, host: &mut impl Host) -> Option<(usize, ReadActivity)> {
        if self.datagrams.is_empty() {
            self.datagrams = vec![0; MAX_ARRIVAL];
        }
        let (from, len) = self.manager.ports.get(key)?.receive(&mut self.datagrams)?;
        let mut buffer = mem::take(&mut self.datagrams);
        let activity = self.take_datagrams(from, &mut buffer[..len], host);
        self.datagrams = buffer;
        Some((len, activity))
    }

    fn take_datagrams(&mut self, from: SocketAddr, bytes: &mut [u8], host: &mut impl Host) -> ReadActivity {
        if bytes.is_empty() {
            self.drops.count(Dropped::Stray);
        }
        let (now, mut activity) = (os::now(), ReadActivity::Control);
        let mut datagrams = packet::each(bytes).peekable();
        while let Some(token) = datagrams.peek().map(|datagram| packet::token(datagram)) {
            let run = std::iter::from_fn(|| datagrams.next_if(|datagram| packet::token(datagram) == token));
            match token.and_then(|token| self.by_token.get(&token)) {
                Some(&(slot, rail)) => {
                    activity = activity.max(self.take_packets(slot, rail, now, from, run, host))
                }
                None => run.for_each(|_| self.drops.count(Dropped::Stray)),
            }
        }
        activity
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn take_packets<'a>(
        &mut self,
        slot: usize,
        rail: usize,
        now: Instant,
        from: SocketAddr,
        mut run: impl Iterator<Item = &'a mut [u8]>,
        host: &mut impl Host,
    ) -> ReadActivity {
        let mut has_control_to_send = false;
        let activity = self.with_reader(slot, |engine, Reader { intake, .. }, credit_batch| {
            let mut activity = ReadActivity::Nothing;
            for datagram in run.by_ref() {
                let received = intake.assembly.position;
                match engine.writer(slot).map_or(Err(Dropped::Stray), |writer| {
                    writer.on_packet(rail, now, from, datagram, received)
                }) {
                    Ok(Some((position, bytes))) => {
                        activity = ReadActivity::Data;
                        engine.take_part(slot, intake, position, bytes, host, credit_batch);
                    }
                    Ok(None) => activity = activity.max(ReadActivity::Control),
                    Err(why) => engine.drops.count(why),
                }
            }
            has_control_to_send = engine
                .writer(slot)
                .is_some_and(|writer| writer.after_packets(rail, now, intake.assembly.position));
            activity
        });
        run.for_each(|_| self.drops.count(Dropped::Stray));
        if activity != ReadActivity::Nothing {
            self.after_news(slot, LaneId::udp(rail), has_control_to_send);
        }
        activity
    }
}
