//! Reads connections, and passes what any lane brings through their session's stream.

use std::io;

use super::{
    Absent, Engine, Host,
    close::Trouble,
    credit::{LONG_INBOX, Tab},
    dispatch::Fate,
    incoming::Owner,
    peer::Farewell,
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
pub enum Tap {
    Connection { slot: usize, rail: usize },
    Port(usize),
    Adapters,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Catch {
    Nothing,
    /// Only what lanes tell each other.
    Chatter,
    Data,
}

impl Engine {
    #[inline(never)]
    pub(super) fn drain_tap(&mut self, tap: Tap, host: &mut impl Host) -> Catch {
        self.schedule.has_message = false;
        match tap {
            Tap::Connection { slot, rail } => self.drain_connection(slot, rail, host),
            Tap::Port(key) => self.drain_port(key, host),
            Tap::Adapters => self.drain_adapters(host),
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
        read: impl FnOnce(&mut Self, &mut Reader, &mut Tab) -> Catch,
    ) -> Catch {
        let Some(mut inlet) = self.peers.get_mut(slot).and_then(|peer| peer.inlet.take()) else {
            return Catch::Nothing;
        };
        let (mut tab, mut catch) = (Tab::default(), Catch::Nothing);
        if let Inlet::Stream(reader) = &mut *inlet {
            catch = read(self, reader, &mut tab);
            if let Some(position) = reader.intake.acknowledgement() {
                self.send_control(slot, Kind::Ack, [position, 0]);
                // It frees the buffers that the frames queued before it speak of.
                let control = &mut self.peers[slot].outbound.control;
                control.rotate_right(control.len().min(1));
            }
        }
        self.peers[slot].inlet = Some(inlet);
        if !tab.is_empty() {
            self.settle_tab(slot, tab);
        }
        self.activity += u64::from(catch == Catch::Data);
        catch
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drain_connection(&mut self, slot: usize, rail: usize, host: &mut impl Host) -> Catch {
        let mut owes_report = false;
        let catch = self.with_reader(slot, |engine, Reader { receivers, intake }, tab| {
            let Some(Some(receiver)) = receivers.get_mut(rail) else { return Catch::Nothing };
            let catch = engine.read_connection(slot, rail, receiver, intake, host, tab);
            if let Some(asks) = receiver.take_asks()
                && let Some(sender) =
                    engine.writer(slot).and_then(|writer| writer.lanes[LaneId::tcp(rail).0].sender())
            {
                sender.owe_report(intake.assembly.position, asks);
                owes_report = true;
            }
            catch.map_err(|trouble| engine.report(slot, trouble)).unwrap_or(Catch::Nothing)
        });
        if owes_report && catch == Catch::Chatter {
            self.drain_ports_whole();
        }
        if catch != Catch::Nothing {
            self.after_news(slot, LaneId::tcp(rail), owes_report);
        }
        catch
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn read_connection(
        &mut self,
        slot: usize,
        rail: usize,
        receiver: &mut Receiver,
        intake: &mut Intake,
        host: &mut impl Host,
        tab: &mut Tab,
    ) -> Result<Catch, Trouble> {
        let (lane, mut read, mut data) = (LaneId::tcp(rail), 0, 0);
        while !intake.is_over {
            let (direct, count) =
                self.fill(slot, receiver, intake)?.map_err(|cause| Trouble::Broken(lane, cause))?;
            if count == 0 {
                break;
            }
            let before = data;
            (read, data) = (read + count, data + direct);
            data += self.take_records(slot, rail, receiver, intake, host, tab)?;
            if let Some(writer) = self.writer(slot) {
                writer.lanes[lane.0].tally.received += (data - before) as u64;
            }
            let has_more = (intake.parser.chunk().is_some() || receiver.is_within_record())
                && !self.schedule.has_message;
            // Behind a long inbox, each turn is long. One read in each would take seconds to reach the connection's end.
            if read >= BYTES_PER_TURN || !(has_more || self.peers[slot].inbox.len() > LONG_INBOX) {
                break;
            }
        }
        Ok(match (read, data) {
            (0, _) => Catch::Nothing,
            (_, 0) => Catch::Chatter,
            _ => Catch::Data,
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
        tab: &mut Tab,
    ) -> Result<usize, Trouble> {
        let (lane, mut data) = (LaneId::tcp(rail), 0);
        while let Some(item) = receiver.next()? {
            match item {
                Item::Data { position, bytes } => {
                    data += bytes.len();
                    self.take_part(slot, intake, position, bytes, host, tab);
                }
                Item::Report { position, asks } => {
                    self.writer(slot).map_or(Ok(()), |writer| writer.on_report(rail, position, asks))?
                }
                Item::End if self.peers[slot].session.farewell == Farewell::Said => {
                    return Err(Trouble::Goodbye);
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
        self.with_reader(slot, |engine, Reader { receivers, intake }, tab| {
            for (rail, receiver) in receivers.iter_mut().enumerate() {
                if let Some(Err(trouble)) =
                    receiver.as_mut().map(|it| engine.take_records(slot, rail, it, intake, &mut Absent, tab))
                {
                    engine.report(slot, trouble);
                }
            }
            Catch::Nothing
        });
    }

    #[cold]
    fn reject_forgery(&mut self, lane: LaneId, receiver: &mut Receiver) -> Trouble {
        self.drops.count(Dropped::Forged);
        receiver.go_deaf();
        Trouble::Broken(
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
        let (landing, wanted) = (&mut incoming.landing, incoming.wanted);
        let fits = landing.filled() + rest.len <= landing.span().len()
            && landing.span().has_long_runs()
            && table.as_ref().is_none_or(|table| peer.service.may_land(rest.transfer, table));
        let read = if fits {
            receiver.fill_into(landing, rest.len.min(bare))
        } else {
            receiver.fill().map(|count| (0, count))
        };
        drop(table);
        intake.skip(read.as_ref().map_or(0, |&(direct, _)| direct), wanted);
        if landing.filled() == wanted {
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
    ) -> Catch {
        self.with_reader(slot, |engine, Reader { intake, .. }, tab| {
            engine.take_part(slot, intake, position, bytes, host, tab);
            Catch::Data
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
        tab: &mut Tab,
    ) {
        self.parse(slot, intake, position, bytes, host, tab);
        while let Some((position, block)) = intake.assembly.take_due() {
            self.parse(slot, intake, position, &block, host, tab);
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
        tab: &mut Tab,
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
                    Piece::Frame(frame) => match self.on_frame(source, frame, host, tab, false)? {
                        Fate::Last => return Ok(true),
                        fate => {
                            intake.is_confirmed |= fate == Fate::Confirmed;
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
    pub(super) fn after_news(&mut self, slot: usize, lane: LaneId, has_chores: bool) {
        if self.writer(slot).is_some_and(|writer| writer.revive(lane)) {
            self.announce(slot, lane, None);
            self.schedule_pump(slot);
        } else if has_chores {
            self.flush_or_schedule(slot);
        } else if lane.is_udp() {
            self.time_flows(slot);
        }
    }
}
