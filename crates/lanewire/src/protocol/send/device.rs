//! Sends a payload that lies in a GPU's memory.
//!
//! It starts once the program's earlier work on it has ended. A long one is offered to a peer on this host, which may ask for a
//! mapping and then copies it. Any other travels in chunks, through pinned memory.

use std::{collections::VecDeque, io, sync::Arc};

use super::{
    Outbound,
    outgoing::{Outgoing, Stage},
    pump::{PumpStep, QUANTUM},
};
use crate::{
    error::Error,
    link::{Link, Reactor},
    memory::{OnDevice, Reader, Source, Span},
    os::{
        self,
        cuda::{Block, Export, Exports, RawExport},
    },
    protocol::{
        core::Core,
        ops::{Notice, Ops},
        peer::Peer,
    },
    wire::{
        device::{DeviceOffer, MapAnswer},
        frame::{Kind, Mode, Reason},
    },
};

/// A mapping for one payload costs about as much as staging this many bytes.
const WORTH_MAPPING_ONCE: usize = 4 << 20;

/// The chunks that a link has borrowed, each with the position at which it lets go.
#[derive(Default)]
pub struct LentChunks(VecDeque<(u64, Block)>);

impl LentChunks {
    /// `is_idle` says that the link borrows for no transfer.
    #[inline]
    pub fn release(&mut self, link: &Link, is_idle: bool) {
        while self.0.front().is_some_and(|&(position, _)| is_idle || link.has_let_go_before(position)) {
            self.0.pop_front();
        }
    }
}

/// The state of a message that involves device memory.
pub struct DeviceSend {
    /// The memory whose earlier work must end first: the source, or the target of a get.
    awaited: Option<OnDevice>,
    reader: Reader,
    offer: Offer,
    /// A failure before the message has started. It starts all the same, as a transfer whose first chunk fails, so that its
    /// receiver learns of it and takes no later message in its place.
    failure: Option<io::Error>,
}

enum Offer {
    Undecided,
    /// The peer has been asked whether it can map, or has said so. A lasting mapping serves later payloads too.
    Asked {
        is_lasting: bool,
        is_wanted: bool,
    },
    Made(Loan),
    Staged,
}

/// An export that the peer may be copying a payload from.
struct Loan {
    export: Arc<Export>,
    /// Where its buffer lists it. A raw pointer has no buffer, and its operation has a [`RawExport`].
    exports: Option<Arc<Exports>>,
    /// Whether the export outlives the payload.
    is_kept: bool,
    is_lasting: bool,
}

impl Drop for Loan {
    fn drop(&mut self) {
        match &self.exports {
            _ if self.is_kept => {}
            Some(exports) => exports.end(&self.export),
            None => self.export.end(),
        }
    }
}

impl DeviceSend {
    #[inline]
    pub fn of(span: &Span) -> Option<Box<Self>> {
        span.on_device().map(|place| {
            let (reader, offer) = (Reader::default(), Offer::Undecided);
            Box::new(Self { awaited: Some(place), reader, offer, failure: None })
        })
    }

    /// Host memory with the source's bytes from `from` on, and that byte's offset in it. A link may borrow it only if the
    /// flag is set. [`advance`](Self::advance) must follow once any of it has been written.
    pub(super) fn chunk_at(
        &mut self,
        source: &Span,
        from: usize,
        end: usize,
    ) -> io::Result<(Span, usize, bool)> {
        self.failure.take().map_or(Ok(()), Err)?;
        // A transfer that gives way to others holds no chunks meanwhile.
        let (chunk, offset) =
            self.reader.chunk_at(source, from, end.min((from + 1).next_multiple_of(QUANTUM)))?;
        Ok((chunk, offset, self.reader.is_pinned()))
    }

    pub(super) fn fail_later(&mut self, cause: io::Error) {
        (self.awaited, self.offer, self.failure) = (None, Offer::Staged, Some(cause));
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// `is_lent` says that the link may have borrowed any of the bytes before `sent`.
    pub(super) fn advance(&mut self, sent: usize, is_lent: bool, link: &Link, lent: &mut LentChunks) {
        lent.release(link, false);
        let used = self.reader.take_used(sent).filter(|block| is_lent && block.is_pinned());
        lent.0.extend(used.map(|block| (link.write_position(), block)));
    }

    /// The peer has the payload.
    pub(super) fn on_done(&mut self, link: &mut Link) {
        if let Offer::Made(loan) = &mut self.offer {
            loan.is_kept = loan.is_lasting;
            link.note_device_way(match loan.is_lasting {
                true => "the peer copied the last long payload through its mapping of the buffer",
                false => "the peer mapped the last long payload for one copy; a buffer stays mapped from its second send on, in Python only if it is registered",
            });
        }
    }
}

impl Outgoing {
    /// Makes a get wait for the earlier work on its target.
    pub fn filling(mut self, sink: &Span) -> Self {
        self.device = DeviceSend::of(sink);
        self
    }

    /// Whether the message may start. If not, a turn soon follows.
    pub(super) fn is_device_ready(&mut self, reactor: &mut Reactor) -> io::Result<bool> {
        let Some(device) = &mut self.device else { return Ok(true) };
        match device.awaited.map(OnDevice::awaited_since).transpose().map(Option::flatten) {
            Ok(Some(since)) => reactor.poll_device_again(since),
            Ok(None) => device.awaited = None,
            Err(cause) if self.header.kind == Kind::Get => return Err(cause),
            Err(_) if self.source.len() == 0 => device.awaited = None,
            Err(cause) => device.fail_later(cause),
        }
        Ok(device.awaited.is_none())
    }

    /// The frame that offers the payload, or why it is to be staged.
    fn next_offer(&mut self, peer: &mut Peer, ops: &mut Ops) -> Result<DeviceOffer, String> {
        let (Some(device), Some(place)) = (&mut self.device, self.source.on_device()) else { unreachable!() };
        let start = self.source.device_run().ok_or("it is not contiguous")?;
        let (record, worker, bytes) = (place.record(), peer.link.worker(), start..start + self.wanted);
        let raw_op = self.op.filter(|&op| record.is_none() && ops[op].is_raw());
        if record.is_none() && raw_op.is_none() {
            // Neither dropping a buffer nor revoking a key could end the mapping.
            return Err("it lies in several buffers or regions".into());
        }
        let known = record.as_ref().and_then(|record| record.exports.find(worker));
        let (export, is_lasting) = match (known, &device.offer) {
            (Some(export), _) => (export, true),
            (None, &Offer::Asked { is_lasting, is_wanted: true }) => {
                let export = |bytes| Export::new(place.device()?, bytes);
                let whole =
                    record.as_ref().filter(|_| is_lasting).and_then(|it| export(it.bytes.clone()).ok());
                let is_lasting = whole.is_some();
                let made = whole.map_or_else(|| export(bytes), Ok);
                let (export, socket) =
                    made.map_err(|cause| format!("it cannot be exported: {}", os::describe(&cause)))?;
                if !peer.link.offer_region(socket) {
                    return Err("the peer's socket was full".into());
                }
                record
                    .as_ref()
                    .inspect(|it| it.exports.add(if is_lasting { worker } else { 0 }, export.clone()));
                (export, is_lasting)
            }
            (None, _) => {
                let is_lasting = record.is_some_and(|record| record.exports.note_payload());
                if !is_lasting && self.wanted < WORTH_MAPPING_ONCE {
                    return Err("it is too short to be worth a mapping for one copy; a buffer stays mapped from its second send on, in Python only if it is registered".into());
                }
                device.offer = Offer::Asked { is_lasting, is_wanted: false };
                return Ok(DeviceOffer { id: self.id, export: 0, offset: 0, is_lasting });
            }
        };
        let offer = DeviceOffer {
            id: self.id,
            export: export.id,
            offset: (start - export.bytes.start) as u64,
            is_lasting,
        };
        if let Some(op) = raw_op {
            ops.set_export(op, RawExport(export.clone()));
        }
        let exports = record.map(|it| it.exports.clone());
        device.offer = Offer::Made(Loan { export, exports, is_kept: false, is_lasting });
        Ok(offer)
    }
}

impl Outbound {
    /// Whether the next message, and so every later one, waits for the program's own work on a device.
    pub fn is_held_by_device(&self) -> bool {
        self.queue.front().and_then(|it| it.device.as_ref()).is_some_and(|it| it.awaited.is_some())
    }

    /// Offers the next transfer's payload for a mapping. `None` if it is to go in chunks.
    pub(super) fn offer_mapping(&mut self, core: &mut Core, id: u64) -> Option<PumpStep> {
        let message = self.transfers.get_mut(&id).filter(|it| it.source.is_on_device() && it.sent == 0)?;
        let (peer, table) = (&mut core.peers[self.slot], core.regions.read());
        // A send within the eager limit may be copied and completed at any time.
        if matches!(message.device.as_ref()?.offer, Offer::Staged)
            || message.wanted <= peer.link.eager_limit()
            || !message.is_leased(&table)
        {
            return None;
        }
        let offer = match (&message.device.as_ref()?.offer, peer.link.why_no_device_mapping(&core.reactor)) {
            (Offer::Made(Loan { export, is_lasting, .. }), _) => {
                let offset = (message.source.device_run()? - export.bytes.start) as u64;
                Ok(DeviceOffer { id, export: export.id, offset, is_lasting: *is_lasting })
            }
            (&Offer::Asked { is_lasting, is_wanted: false }, _) => {
                Ok(DeviceOffer { id, export: 0, offset: 0, is_lasting })
            }
            (_, Some(why)) => Err(why.into()),
            (_, None) => message.next_offer(peer, &mut core.ops),
        };
        match offer {
            Ok(offer) if peer.write(Kind::DeviceOffer, Mode::Whole, 0, &offer.words(), Source::of(&[])) => {
                message.stage = Stage::OfferedForRead;
                self.streaming.pop_front();
                Some(PumpStep::Wrote)
            }
            Ok(_) => Some(PumpStep::LinkIsFull),
            Err(why) => {
                message.device.as_mut()?.offer = Offer::Staged;
                peer.link.note_staging(&why);
                None
            }
        }
    }

    /// The receiver asks for a mapping, or for chunks.
    pub fn on_map_answer(&mut self, core: &mut Core, id: u64, answer: MapAnswer) {
        let message = self.transfers.get_mut(&id).filter(|it| it.stage == Stage::OfferedForRead);
        let Some(Outgoing { device: Some(device), stage, .. }) = message else { return };
        device.offer = match (&device.offer, answer) {
            (&Offer::Asked { is_lasting, .. }, MapAnswer::Wanted) => {
                Offer::Asked { is_lasting, is_wanted: true }
            }
            _ => {
                core.peers[self.slot].link.note_staging(answer.reason());
                Offer::Staged
            }
        };
        *stage = Stage::Flowing;
        self.streaming.push_back(id);
        core.reactor.schedule_write(self.slot);
    }

    /// Ends a message whose device has failed. The peer is told, if it knows of the message.
    #[cold]
    pub(super) fn fail_on_device(&mut self, core: &mut Core, id: u64, cause: &io::Error) -> PumpStep {
        let (error, Some(message)) = (Error::device(cause), self.retire(core, id)) else {
            return PumpStep::Idle;
        };
        if message.stage != Stage::Queued {
            core.send_control(self.slot, Kind::Abort, [id, Reason::DeviceFailed as u64]);
        }
        match message.op {
            Some(op) if core.ops[op].is_disowned() => {
                os::log!(warn, "an operation whose request was dropped has failed: {error}");
                match message.header.kind {
                    Kind::Put => self.defer_failure(core, error.clone()),
                    _ => core.notify(Notice::Failed(error.clone())),
                }
                core.fail(op, error);
            }
            Some(op) => core.fail(op, error),
            None => os::log!(warn, "a get was not answered: {error}"),
        }
        PumpStep::Wrote
    }
}
