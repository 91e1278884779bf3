//! Reads UDP ports, each of which brings the packets of all flows in one queue.

use std::{mem, net::SocketAddr, time::Instant};

use super::read::{BYTES_PER_TURN, ReadActivity, stream_at, with_reader};
use crate::{
    link::{NoHandlers, Protocol, Reactor, Sink},
    os,
    transport::{stream::LaneId, udp::Dropped},
    wire::packet,
};

const ARRIVALS_PER_TURN: usize = 64;
/// Shorter data is not worth a second read that may find nothing, as somebody may be waiting for it.
const BULK_ARRIVAL: usize = 500;
/// The most that a port can hold, and the least that the kernel counts for an arrival beside its bytes.
const LONGEST_QUEUE: usize = 32 << 20;
const ARRIVAL_OVERHEAD: usize = 512;

#[cfg_attr(not(debug_assertions), inline(always))]
pub fn drain_port<H, P: Protocol + Sink<H>>(protocol: &mut P, key: usize, handlers: &mut H) -> ReadActivity {
    let (mut activity, mut read) = (ReadActivity::Nothing, 0);
    for _ in 0..ARRIVALS_PER_TURN {
        let Some((len, brought)) = take_arrival(protocol, key, handlers) else { break };
        (activity, read) = (activity.max(brought), read + len);
        // Pings come by the clock, so reading one in each turn would leave a slow worker ever further behind.
        let is_short_data =
            len < BULK_ARRIVAL && brought == ReadActivity::Data && !protocol.has_handlers_due();
        if is_short_data || protocol.reactor().has_message || read >= BYTES_PER_TURN {
            break;
        }
    }
    activity
}

/// Takes all that waits now. Both sides do this before an answer on a TCP connection may count as evidence that a flow
/// is down, as the answer could otherwise have overtaken the flow's packets in this queue.
#[cold]
pub fn drain_ports_whole(protocol: &mut impl Protocol) {
    for key in protocol.reactor().manager.ports.iter().map(|(key, _)| key).collect::<Vec<_>>() {
        let mut read = 0;
        while read < LONGEST_QUEUE
            && let Some((len, _)) = take_arrival(protocol, key, &mut NoHandlers)
        {
            read += len + ARRIVAL_OVERHEAD;
        }
    }
}

/// Reads once, and gives the number of bytes.
#[cfg_attr(not(debug_assertions), inline(always))]
fn take_arrival<H, P: Protocol + Sink<H>>(
    protocol: &mut P,
    key: usize,
    handlers: &mut H,
) -> Option<(usize, ReadActivity)> {
    let Reactor { network, manager, .. } = protocol.reactor();
    if network.datagrams.is_empty() {
        // Without memory the packet is dropped, and its flow sends it again.
        network.make_room_for_arrivals();
    }
    let (from, len) = match network.expects_bulk {
        true => receive_bulk(protocol, key)?,
        false => manager.ports.get(key)?.receive(&mut network.datagrams)?,
    };
    let network = &mut protocol.reactor().network;
    network.expects_bulk = len >= BULK_ARRIVAL;
    let mut buffer = mem::take(&mut network.datagrams);
    let activity = take_datagrams(protocol, from, &mut buffer[..len], handlers);
    protocol.reactor().network.datagrams = buffer;
    Some((len, activity))
}

/// Reads once, and tells a flow if a router has marked its packets. Only bulk is sent as markable, so short messages
/// keep the cheaper system call, and the mark on the first arrival after one is missed.
#[inline(never)]
fn receive_bulk(protocol: &mut impl Protocol, key: usize) -> Option<(SocketAddr, usize)> {
    let Reactor { network, manager, .. } = protocol.reactor();
    let (from, len, is_marked) = manager.ports.get(key)?.receive_with_mark(&mut network.datagrams)?;
    if is_marked
        && let Some(token) = packet::token(&network.datagrams[..len])
        && let Some(&(slot, rail)) = network.by_token.get(&token)
        && let Some((stream, _)) = stream_at(protocol, slot)
    {
        stream.writer.on_mark(rail, from);
    }
    Some((from, len))
}

fn take_datagrams<H, P: Protocol + Sink<H>>(
    protocol: &mut P,
    from: SocketAddr,
    bytes: &mut [u8],
    handlers: &mut H,
) -> ReadActivity {
    if bytes.is_empty() {
        protocol.reactor().network.drops.count(Dropped::Stray);
    }
    let (now, mut activity) = (os::now(), ReadActivity::Control);
    let mut datagrams = packet::each(bytes).peekable();
    while let Some(token) = datagrams.peek().map(|datagram| packet::token(datagram)) {
        let run = std::iter::from_fn(|| datagrams.next_if(|datagram| packet::token(datagram) == token));
        let network = &mut protocol.reactor().network;
        match token.and_then(|token| network.by_token.get(&token)) {
            Some(&flow) => activity = activity.max(take_packets(protocol, flow, now, from, run, handlers)),
            None => run.for_each(|_| network.drops.count(Dropped::Stray)),
        }
    }
    activity
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn take_packets<'a, H, P: Protocol + Sink<H>>(
    protocol: &mut P,
    (slot, rail): (usize, usize),
    now: Instant,
    from: SocketAddr,
    mut run: impl Iterator<Item = &'a mut [u8]>,
    handlers: &mut H,
) -> ReadActivity {
    let mut has_control_to_send = false;
    let activity = with_reader(protocol, slot, handlers, |reading, _| {
        let mut activity = ReadActivity::Nothing;
        for datagram in run.by_ref() {
            let received = reading.intake.assembly.position;
            match stream_at(reading.protocol, slot).map_or(Err(Dropped::Stray), |(stream, _)| {
                stream.writer.on_packet(rail, now, from, datagram, received)
            }) {
                Ok(Some((position, bytes))) => {
                    activity = ReadActivity::Data;
                    reading.take_part(position, bytes);
                }
                Ok(None) => activity = activity.max(ReadActivity::Control),
                Err(why) => reading.protocol.reactor().network.drops.count(why),
            }
        }
        has_control_to_send = stream_at(reading.protocol, slot).is_some_and(|(stream, _)| {
            stream.writer.after_packets(rail, now, reading.intake.assembly.position)
        });
        activity
    });
    run.for_each(|_| protocol.reactor().network.drops.count(Dropped::Stray));
    if activity != ReadActivity::Nothing
        && let Some((stream, reactor)) = stream_at(protocol, slot)
    {
        stream.after_input(LaneId::udp(rail), has_control_to_send, reactor);
    }
    activity
}
