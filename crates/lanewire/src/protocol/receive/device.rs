//! Copies a payload straight from a mapping of its sender's device memory.
#![allow(unsafe_code)]

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Ended, Inbound, Owner, Transfer};
use crate::{
    memory::Span,
    os::{
        self,
        cuda::{Device, Event, Import, Stream},
    },
    protocol::core::Core,
    wire::{
        Malformed,
        device::{DeviceOffer, MapAnswer},
        frame::Kind,
    },
};

/// A copy to pageable memory returns only when it is done, so one turn queues no more than this for the host.
const HOST_SLICE: usize = 8 << 20;
/// After a mapping has failed, none is tried for this long.
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// The copies from one peer's device.
#[derive(Default)]
pub(super) struct DeviceCopies {
    /// In the order in which they were queued.
    ids: Vec<u64>,
    failed_at: Option<Instant>,
}

impl DeviceCopies {
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }
}

/// Dropping it waits for the device, so the buffer is free after that.
pub(super) struct DeviceCopy {
    import: Arc<Import>,
    device: &'static Device,
    offer: DeviceOffer,
    queued: usize,
    /// It follows all that has been queued.
    event: Option<Event>,
    since: Instant,
}

impl Drop for DeviceCopy {
    fn drop(&mut self) {
        let _ = self.event.as_ref().map(Event::wait);
        if !self.offer.is_lasting {
            self.import.release();
        }
    }
}

impl DeviceCopy {
    /// Queues the next slice, or says whether all `len` bytes have landed.
    fn advance(&mut self, target: &Span, len: usize) -> io::Result<bool> {
        if self.queued == len {
            return self.event.as_ref().map_or(Ok(true), Event::is_done);
        }
        let count = (len - self.queued).min(if target.is_on_device() { len } else { HOST_SLICE });
        let start = (self.offer.offset as usize).saturating_add(self.queued);
        let event =
            self.import.copy(self.device, start..start.saturating_add(count), |device, mut from| {
                let mut result = Ok(());
                target.for_each_run(self.queued, count, |to, len| {
                    if result.is_ok() {
                        // SAFETY: the import waits for its stream before it unmaps, and this copy before the buffer is given up.
                        result = unsafe { device.copy(Stream::FromPeer, from, to.expose_provenance(), len) };
                        from += len;
                    }
                });
                let event = result.and_then(|()| device.record(Stream::FromPeer));
                event.inspect_err(|_| _ = device.synchronize(Stream::FromPeer))
            })?;
        (self.queued, self.event, self.since) = (self.queued + count, Some(event), os::now());
        Ok(false)
    }
}

impl Transfer {
    /// The device that is to copy the payload.
    fn copier(&self) -> Result<&'static Device, MapAnswer> {
        let span = self.buffer.span();
        // A revocation waits for the copies into a region only if that lies on a device.
        if span.len() < self.wanted
            || !span.has_long_runs()
            || (self.owner == Owner::Put && !span.is_on_device())
        {
            return Err(MapAnswer::Unsuited);
        }
        let device = if span.is_on_device() { span.device().ok() } else { Device::active() };
        device.ok_or(MapAnswer::NotStarted)
    }
}

impl Inbound {
    /// The sender offers its device memory in place of chunks. The export's socket must have been taken from the link.
    pub fn on_device_offer(
        &mut self,
        core: &mut Core,
        offer: DeviceOffer,
        may_write: bool,
    ) -> Result<(), Malformed> {
        let transfer =
            self.transfers.get_mut(&offer.id).ok_or(Malformed("an offer belongs to no transfer"))?;
        transfer.prepare(0, transfer.wanted)?;
        let is_allowed = core.peers[self.slot].link.why_no_device_mapping(&core.reactor).is_none();
        let has_failed = self.device.failed_at.is_some_and(|at| os::now() - at < RETRY_AFTER);
        let copier = if is_allowed && may_write { transfer.copier() } else { Err(MapAnswer::Unsuited) };
        let answer = match (copier, Import::find(offer.export)) {
            (Err(answer), _) => {
                let why = "this side could not use a mapping, and the peer's `explain` says why";
                core.peers[self.slot].link.note_staging(why);
                answer
            }
            (Ok(device), Some(import)) => {
                let mut copy = DeviceCopy { import, device, offer, queued: 0, event: None, since: os::now() };
                match copy.advance(transfer.buffer.span(), transfer.wanted) {
                    Ok(_) => {
                        transfer.device_copy = Some(Box::new(copy));
                        self.device.ids.push(offer.id);
                        core.add_copying(self.slot);
                        return Ok(());
                    }
                    Err(cause) => self.on_mapping_failure(core, &copy.import, &cause),
                }
            }
            (Ok(_), None) if offer.export == 0 && !has_failed => MapAnswer::Wanted,
            (Ok(_), None) => {
                if !has_failed {
                    let why = "no descriptor was free here for its mapping, or the peer had ended that";
                    core.peers[self.slot].link.note_staging(why);
                }
                MapAnswer::Failed
            }
        };
        core.send_control(self.slot, Kind::Map, [offer.id, answer as u64]);
        Ok(())
    }

    #[cold]
    fn on_mapping_failure(&mut self, core: &mut Core, import: &Import, cause: &io::Error) -> MapAnswer {
        if import.is_current() {
            self.device.failed_at = Some(os::now());
            let link = &mut core.peers[self.slot].link;
            os::log!(info, peer = link.label(), "cannot map device memory: {}", os::describe(cause));
            link.note_staging(&format!("it could not be mapped here: {}", os::describe(cause)));
        }
        MapAnswer::Failed
    }

    /// Ends a transfer's copy, if it has one, and asks for chunks in its place.
    pub(super) fn stop_device_copy(&mut self, core: &mut Core, id: u64, answer: MapAnswer) {
        if self.transfers.get_mut(&id).and_then(|it| it.device_copy.take()).is_some() {
            self.device.ids.retain(|&other| other != id);
            core.send_control(self.slot, Kind::Map, [id, answer as u64]);
        }
    }

    /// Looks at the oldest copy, as they end in order.
    pub(super) fn advance_device_copies(&mut self, core: &mut Core) -> Option<Ended> {
        let id = *self.device.ids.first()?;
        let transfer = self.transfers.get_mut(&id).expect("a copy ends before its transfer");
        let copy = transfer.device_copy.as_mut()?;
        match copy.advance(transfer.buffer.span(), transfer.wanted) {
            Ok(false) => core.reactor.poll_device_again(copy.since),
            // What was read after the sender gave its buffer up may be anything.
            Ok(true) if copy.import.is_current() => {
                copy.event = None;
                transfer.device_copy = None;
                // SAFETY: the device has written them.
                unsafe { transfer.buffer.advance(transfer.wanted) };
                self.device.ids.remove(0);
                core.peers[self.slot].link.note_device_way(
                    "the last payload that the peer offered was copied through a mapping of its memory",
                );
                return self.finish_single_copy(core, id);
            }
            result => {
                let import = copy.import.clone();
                let _ = result.map_err(|cause| self.on_mapping_failure(core, &import, &cause));
                self.stop_device_copy(core, id, MapAnswer::Failed);
            }
        }
        None
    }
}
