//! Reads TCP connections, and cuts what any lane brings into frames for the protocol.

use std::io;

use super::{StreamLink, devices, packets};
use crate::{
    link::{Consumed, FrameOutcome, Inlet, NoHandlers, Protocol, Reactor, Sink, close::LinkEvent, verbs},
    transport::{
        stream::{Intake, LaneId, Piece, Reader},
        tcp::{Item, Receiver},
        udp::Dropped,
    },
    wire::{Malformed, frame::Kind},
    wireup::Token,
};

/// About the most that one turn takes from a socket.
pub const BYTES_PER_TURN: usize = 1 << 20;

/// What a read has brought.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReadActivity {
    Nothing,
    /// Only the lanes' own reports and acknowledgements.
    Control,
    Data,
}

/// Reads what brings parts of streams: a connection, a port, or else all RDMA devices together.
#[inline(never)]
pub fn drain_source<H, P: Protocol + Sink<H>>(
    protocol: &mut P,
    source: Token,
    handlers: &mut H,
) -> ReadActivity {
    protocol.reactor().has_message = false;
    match source {
        Token::Connection(slot, rail) => drain_connection(protocol, slot, rail, handlers),
        Token::Port(key) => packets::drain_port(protocol, key, handlers),
        _ => verbs::drain(protocol, handlers),
    }
}

/// Reads a connection that has broken up to its end.
pub fn drain_connection_whole(protocol: &mut impl Protocol, slot: usize, rail: usize) {
    let source = Token::Connection(slot, rail);
    while drain_source(protocol, source, &mut NoHandlers) != ReadActivity::Nothing {}
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub fn stream_at(protocol: &mut impl Protocol, slot: usize) -> Option<(&mut StreamLink, &mut Reactor)> {
    let (link, reactor) = protocol.find(slot)?;
    Some((link.stream_mut()?, reactor))
}

/// A stream that is being read, and where its frames go.
pub struct Reading<'a, H, P> {
    pub protocol: &'a mut P,
    pub intake: &'a mut Intake,
    slot: usize,
    handlers: &'a mut H,
    consumed: &'a mut Consumed,
}

/// Takes a stream's reader out of its link for a while, so that frames can be answered as they are read. `read` also
/// gets the receiver of each rail's connection.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn with_reader<H, P: Protocol>(
    protocol: &mut P,
    slot: usize,
    handlers: &mut H,
    read: impl FnOnce(&mut Reading<'_, H, P>, &mut [Option<Receiver>]) -> ReadActivity,
) -> ReadActivity {
    let Some(mut inlet) = protocol.find(slot).and_then(|(link, _)| link.inlet.take()) else {
        return ReadActivity::Nothing;
    };
    let (mut consumed, mut activity) = (Consumed::default(), ReadActivity::Nothing);
    if let Inlet::Stream(Reader { receivers, intake }) = &mut *inlet {
        activity =
            read(&mut Reading { protocol, intake, slot, handlers, consumed: &mut consumed }, receivers);
        if let Some(position) = intake.acknowledgement() {
            protocol.acknowledge(slot, position);
        }
    }
    // The inlet was taken out, so there is nothing to drop.
    std::mem::forget(protocol.link(slot).inlet.replace(inlet));
    if !consumed.is_empty() {
        protocol.book(slot, consumed);
    }
    protocol.reactor().activity += u64::from(activity == ReadActivity::Data);
    activity
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn drain_connection<H, P: Protocol + Sink<H>>(
    protocol: &mut P,
    slot: usize,
    rail: usize,
    handlers: &mut H,
) -> ReadActivity {
    let mut must_report = false;
    let activity = with_reader(protocol, slot, handlers, |reading, receivers| {
        let Some(Some(receiver)) = receivers.get_mut(rail) else { return ReadActivity::Nothing };
        let activity = reading.read_connection(rail, receiver);
        let Reading { protocol, intake, .. } = reading;
        if let Some(asks) = receiver.take_asks()
            && let Some(sender) = stream_at(*protocol, slot).and_then(|(stream, _)| stream.sender(rail))
        {
            sender.queue_report(intake.assembly.position, asks);
            must_report = true;
        }
        activity.map_err(|event| protocol.reactor().report(slot, event)).unwrap_or(ReadActivity::Nothing)
    });
    if must_report && activity == ReadActivity::Control {
        packets::drain_ports_whole(protocol);
    }
    if activity != ReadActivity::Nothing
        && let Some((stream, reactor)) = stream_at(protocol, slot)
    {
        stream.after_input(LaneId::tcp(rail), must_report, reactor);
    }
    activity
}

impl<H, P: Protocol + Sink<H>> Reading<'_, H, P> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn read_connection(&mut self, rail: usize, receiver: &mut Receiver) -> Result<ReadActivity, LinkEvent> {
        let (lane, mut read, mut data) = (LaneId::tcp(rail), 0, 0);
        while !self.intake.is_over {
            let (direct, count) = self.fill(receiver)?.map_err(|cause| LinkEvent::Broken(lane, cause))?;
            if count == 0 {
                break;
            }
            let before = data;
            (read, data) = (read + count, data + direct);
            data += self.take_records(rail, receiver)?;
            if let Some((stream, _)) = stream_at(self.protocol, self.slot) {
                stream.writer.lanes[lane.0].totals.received += (data - before) as u64;
            }
            let has_more = (self.intake.parser.chunk().is_some() || receiver.is_within_record())
                && !self.protocol.reactor().has_message;
            // Behind a long backlog, each turn is long. One read in each would take seconds to reach the connection's end.
            if read >= BYTES_PER_TURN || !(has_more || self.protocol.is_inbox_long(self.slot)) {
                break;
            }
        }
        Ok(match (read, data) {
            (0, _) => ReadActivity::Nothing,
            (_, 0) => ReadActivity::Control,
            _ => ReadActivity::Data,
        })
    }

    /// Reads once. The bytes of a chunk in progress go straight to their place, where they can. Gives how many did, and
    /// how many were read in all.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn fill(&mut self, receiver: &mut Receiver) -> Result<io::Result<(usize, usize)>, Malformed> {
        let (slot, intake) = (self.slot, &mut *self.intake);
        let bare = receiver.bare_bytes_at(intake.assembly.position);
        let Some(rest) = intake.parser.chunk().filter(|_| bare != 0 && intake.assembly.is_in_order()) else {
            return Ok(receiver.fill().map(|count| (0, count)));
        };
        self.protocol.receive_in_place(
            slot,
            (rest.transfer, rest.offset, rest.len),
            |buffer, transfer_len| {
                let read = match buffer {
                    Some(buffer) => receiver.fill_into(buffer, rest.len.min(bare)),
                    None => receiver.fill().map(|count| (0, count)),
                };
                intake.skip(read.as_ref().map_or(0, |&(direct, _)| direct), transfer_len);
                read
            },
        )
    }

    /// Takes the records that have been read, and gives the bytes of data in them.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn take_records(&mut self, rail: usize, receiver: &mut Receiver) -> Result<usize, LinkEvent> {
        let (slot, mut data) = (self.slot, 0);
        while let Some(item) = receiver.next()? {
            match item {
                Item::Data { position, bytes } => {
                    data += bytes.len();
                    self.take_part(position, bytes);
                }
                Item::Report { position, asks } => stream_at(self.protocol, slot)
                    .map_or(Ok(()), |(it, _)| it.writer.on_report(rail, position, asks))?,
                Item::End if self.protocol.link(slot).has_said_goodbye() => return Err(LinkEvent::Goodbye),
                Item::End => {}
                Item::Note(note) => devices::on_note(self.protocol, slot, note)?,
                Item::Forgery => return Err(reject_forgery(rail, receiver, self.protocol.reactor())),
            }
        }
        Ok(data)
    }

    /// Dispatches the frames that a part of the stream completes.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn take_part(&mut self, position: u64, bytes: &[u8]) {
        parse(self.protocol, self.slot, self.intake, position, bytes, self.handlers, self.consumed);
        while let Some((position, block)) = self.intake.assembly.take_due() {
            parse(self.protocol, self.slot, self.intake, position, &block, self.handlers, self.consumed);
        }
    }
}

#[cold]
fn reject_forgery(rail: usize, receiver: &mut Receiver, reactor: &mut Reactor) -> LinkEvent {
    reactor.network.drops.count(Dropped::Forged);
    receiver.stop_reading();
    let cause = io::Error::new(io::ErrorKind::InvalidData, "data was altered or replayed on the way");
    LinkEvent::Broken(LaneId::tcp(rail), cause)
}

/// It takes the parts of a [`Reading`] one by one, so that the compiler knows that they do not alias.
#[inline(never)]
fn parse<H, P: Protocol + Sink<H>>(
    protocol: &mut P,
    slot: usize,
    intake: &mut Intake,
    position: u64,
    bytes: &[u8],
    handlers: &mut H,
    consumed: &mut Consumed,
) {
    if intake.is_over {
        return;
    }
    let source = protocol.link(slot).endpoint;
    // An exit from a handler goes on with this state, so no store to it may be left until after the handler.
    std::hint::black_box(&raw mut *intake);
    let outcome = intake.assembly.admit(position, bytes).and_then(|input| {
        let input = intake.unparsed.start(input);
        while let Some(piece) = intake.parser.next(input)? {
            match piece {
                Piece::Chunk { transfer, offset, bytes } => {
                    protocol.on_chunk(slot, transfer, offset, bytes)?
                }
                Piece::Frame(frame) => match protocol.on_frame(source, frame, handlers, consumed, false)? {
                    FrameOutcome::Last => return Ok(true),
                    outcome => {
                        intake.is_ack_requested |= outcome == FrameOutcome::Confirmed;
                        protocol.reactor().has_message |= frame.head.is_whole(Kind::Tagged);
                    }
                },
            }
        }
        Ok(false)
    });
    intake.is_over = outcome.map_err(|violation| protocol.reactor().report(slot, violation)).unwrap_or(true);
}
