//! Reads connections, and passes what any lane brings through their session's stream.

use std::io;

use super::{
    Absent, Engine, Host,
    close::SessionEvent,
    credit::{CreditBatch, LONG_INBOX},
    dispatch::FrameOutcome,
    incoming::Owner,
    peer::CloseState,
};
use crate::{
    transport::{
        Inlet, Outlet,
        stream::{Intake, LaneId, Piece, Reader, Writer},
        tcp::{Item, Receiver},
        udp::Dropped,
    },
    wire::{Malformed, frame::Kind},
};

/// About the most that one turn takes from a socket.
pub const BYTES_PER_TURN: usize = 1 << 20;

/// What brings parts of streams: a socket, or all RDMA devices together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReceiveSource {
    Connection { slot: usize, rail: usize },
    Port(usize),
    Adapters,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReadActivity {
    Nothing,
    /// Only what lanes tell each other.
    Control,
    Data,
}

impl Engine {
    #[inline(never)]
    pub(super) fn drain_source(&mut self, source: ReceiveSource, host: &mut impl Host) -> ReadActivity {
        self.schedule.has_message = false;
        match source {
            ReceiveSource::Connection { slot, rail } => self.drain_connection(slot, rail, host),
            ReceiveSource::Port(key) => self.drain_port(key, host),
            ReceiveSource::Adapters => self.drain_adapters(host),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn writer(&mut self, slot: usize) -> Option<&mut Writer> {
        if let Outlet::Stream(writer) = &mut self.peers.get_mut(slot)?.outlet { Some(writer) } else { None }
    }

    /// Lends out a session's reader, so that frames can be answered while it is read.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn with_reader(
        &mut self,
        slot: usize,
        read: impl FnOnce(&mut Self, &mut Reader, &mut CreditBatch) -> ReadActivity,
    ) -> ReadActivity {
        let Some(mut inlet) = self.peers.get_mut(slot).and_then(|peer| peer.inlet.take()) else {
            return ReadActivity::Nothing;
        };
        let (mut credit_batch, mut activity) = (CreditBatch::default(), ReadActivity::Nothing);
        if let Inlet::Stream(reader) = &mut *inlet {
            activity = read(self, reader, &mut credit_batch);
            if let Some(position) = reader.intake.acknowledgement() {
                self.send_control(slot, Kind::Ack, [position, 0]);
                // It frees the buffers that the frames queued before it speak of.
                let control = &mut self.peers[slot].outbound.control;
                control.rotate_right(control.len().min(1));
            }
        }
        self.peers[slot].inlet = Some(inlet);
        if !credit_batch.is_empty() {
            self.book_credit_batch(slot, credit_batch);
        }
        self.activity += u64::from(activity == ReadActivity::Data);
        activity
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drain_connection(&mut self, slot: usize, rail: usize, host: &mut impl Host) -> ReadActivity {
        let mut owes_report = false;
        let activity = self.with_reader(slot, |engine, Reader { receivers, intake }, credit_batch| {
            let Some(Some(receiver)) = receivers.get_mut(rail) else { return ReadActivity::Nothing };
            let activity = engine.read_connection(slot, rail, receiver, intake, host, credit_batch);
            if let Some(asks) = receiver.take_asks()
                && let Some(sender) =
                    engine.writer(slot).and_then(|writer| writer.lanes[LaneId::tcp(rail).0].sender())
            {
                sender.owe_report(intake.assembly.position, asks);
                owes_report = true;
            }
            activity.map_err(|event| engine.report(slot, event)).unwrap_or(ReadActivity::Nothing)
        });
        if owes_report && activity == ReadActivity::Control {
            self.drain_ports_whole();
        }
        if activity != ReadActivity::Nothing {
            self.after_news(slot, LaneId::tcp(rail), owes_report);
        }
        activity
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn read_connection(
        &mut self,
        slot: usize,
        rail: usize,
        receiver: &mut Receiver,
        intake: &mut Intake,
        host: &mut impl Host,
        credit_batch: &mut CreditBatch,
    ) -> Result<ReadActivity, SessionEvent> {
        let (lane, mut read, mut data) = (LaneId::tcp(rail), 0, 0);
        while !intake.is_over {
            let (direct, count) =
                self.fill(slot, receiver, intake)?.map_err(|cause| SessionEvent::Broken(lane, cause))?;
            if count == 0 {
                break;
            }
            let before = data;
            (read, data) = (read + count, data + direct);
            data += self.take_records(slot, rail, receiver, intake, host, credit_batch)?;
            if let Some(writer) = self.writer(slot) {
                writer.lanes[lane.0].totals.received += (data - before) as u64;
            }
            let has_more = (intake.parser.chunk().is_some() || receiver.is_within_record())
                && !self.schedule.has_message;
            // Behind a long inbox, each turn is long. One read in each would take seconds to reach the connection's end.
            if read >= BYTES_PER_TURN || !(has_more || self.peers[slot].inbox.len() > LONG_INBOX) {
                break;
            }
        }
        Ok(match (read, data) {
            (0, _) => ReadActivity::Nothing,
            (_, 0) => ReadActivity::Control,
            _ => ReadActivity::Data,
        })
    }

    /// Takes the records that have been read, and gives the bytes of data in them.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn take_records(
        &mut self,
        slot: usize,
        rail: usize,
        receiver: &mut Receiver,
        intake: &mut Intake,
        host: &mut impl Host,
        credit_batch: &mut CreditBatch,
    ) -> Result<usize, SessionEvent> {
        let (lane, mut data) = (LaneId::tcp(rail), 0);
        while let Some(item) = receiver.next()? {
            match item {
                Item::Data { position, bytes } => {
                    data += bytes.len();
                    self.take_part(slot, intake, position, bytes, host, credit_batch);
                }
                Item::Report { position, asks } => {
                    self.writer(slot).map_or(Ok(()), |writer| writer.on_report(rail, position, asks))?
                }
                Item::End if self.peers[slot].session.close_state == CloseState::Sent => {
                    return Err(SessionEvent::Goodbye);
                }
                Item::End => {}
                Item::Note(note) => self.on_note(slot, note)?,
                Item::Forgery => return Err(self.reject_forgery(lane, receiver)),
            }
        }
        Ok(data)
    }

    /// Takes the records that a read brought whose call never went on.
    pub(super) fn parse_buffered(&mut self, slot: usize) {
        self.with_reader(slot, |engine, Reader { receivers, intake }, credit_batch| {
            for (rail, receiver) in receivers.iter_mut().enumerate() {
                if let Some(Err(event)) = receiver
                    .as_mut()
                    .map(|it| engine.take_records(slot, rail, it, intake, &mut Absent, credit_batch))
                {
                    engine.report(slot, event);
                }
            }
            ReadActivity::Nothing
        });
    }

    #[cold]
    fn reject_forgery(&mut self, lane: LaneId, receiver: &mut Receiver) -> SessionEvent {
        self.drops.count(Dropped::Forged);
        receiver.stop_reading();
        SessionEvent::Broken(
            lane,
            io::Error::new(io::ErrorKind::InvalidData, "data was altered or replayed on the way"),
        )
    }

    /// Reads once. The bytes of a chunk in progress go straight to their place, where they can.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn fill(
        &mut self,
        slot: usize,
        receiver: &mut Receiver,
        intake: &mut Intake,
    ) -> Result<io::Result<(usize, usize)>, Malformed> {
        let bare = receiver.bare_bytes_at(intake.assembly.position);
        let Some(rest) = intake.parser.chunk().filter(|_| bare != 0 && intake.assembly.is_in_order()) else {
            return Ok(receiver.fill().map(|count| (0, count)));
        };
        let peer = &mut self.peers[slot];
        let incoming =
            peer.incoming.get_mut(&rest.transfer).ok_or(Malformed("a chunk belongs to no transfer"))?;
        incoming.prepare(rest.offset, rest.len)?;
        let table = (incoming.owner == Owner::Put).then(|| self.regions.read());
        let (receive_buffer, wanted) = (&mut incoming.receive_buffer, incoming.wanted);
        let fits = receive_buffer.filled() + rest.len <= receive_buffer.span().len()
            && receive_buffer.span().has_long_runs()
            && table.as_ref().is_none_or(|table| peer.service.may_land(rest.transfer, table));
        let read = if fits {
            receiver.fill_into(receive_buffer, rest.len.min(bare))
        } else {
            receiver.fill().map(|count| (0, count))
        };
        drop(table);
        intake.skip(read.as_ref().map_or(0, |&(direct, _)| direct), wanted);
        if receive_buffer.filled() == wanted {
            self.on_landed(slot, rest.transfer);
        }
        Ok(read)
    }

    /// Takes a part of the stream that an adapter has received.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn take_sent_part(
        &mut self,
        slot: usize,
        position: u64,
        bytes: &[u8],
        host: &mut impl Host,
    ) -> ReadActivity {
        self.with_reader(slot, |engine, Reader { intake, .. }, credit_batch| {
            engine.take_part(slot, intake, position, bytes, host, credit_batch);
            ReadActivity::Data
        })
    }

    /// Dispatches the frames that a part of the stream completes.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn take_part(
        &mut self,
        slot: usize,
        intake: &mut Intake,
        position: u64,
        bytes: &[u8],
        host: &mut impl Host,
        credit_batch: &mut CreditBatch,
    ) {
        self.parse(slot, intake, position, bytes, host, credit_batch);
        while let Some((position, block)) = intake.assembly.take_due() {
            self.parse(slot, intake, position, &block, host, credit_batch);
        }
    }

    #[inline(never)]
    fn parse(
        &mut self,
        slot: usize,
        intake: &mut Intake,
        position: u64,
        bytes: &[u8],
        host: &mut impl Host,
        credit_batch: &mut CreditBatch,
    ) {
        if intake.is_over {
            return;
        }
        let source = self.peers[slot].endpoint;
        // An exit from a handler goes on with this state, so no store to it may be left until after the handler.
        std::hint::black_box(&raw mut *intake);
        let outcome = intake.assembly.admit(position, bytes).and_then(|input| {
            let input = intake.unparsed.start(input);
            while let Some(piece) = intake.parser.next(input)? {
                match piece {
                    Piece::Chunk { transfer, offset, bytes } => {
                        self.on_chunk(slot, transfer, offset, bytes)?
                    }
                    Piece::Frame(frame) => match self.on_frame(source, frame, host, credit_batch, false)? {
                        FrameOutcome::Last => return Ok(true),
                        frame_outcome => {
                            intake.is_confirmed |= frame_outcome == FrameOutcome::Confirmed;
                            self.schedule.has_message |= frame.head.is_whole(Kind::Tagged);
                        }
                    },
                }
            }
            Ok(false)
        });
        intake.is_over = outcome.map_err(|violation| self.report(slot, violation.into())).unwrap_or(true);
    }

    /// Something good has come on a lane.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn after_news(&mut self, slot: usize, lane: LaneId, has_control_to_send: bool) {
        if self.writer(slot).is_some_and(|writer| writer.revive(lane)) {
            self.announce(slot, lane, None);
            self.schedule_pump(slot);
        } else if has_control_to_send {
            self.flush_or_schedule(slot);
        } else if lane.is_udp() {
            self.time_flows(slot);
        }
    }
}
