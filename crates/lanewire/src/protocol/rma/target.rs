//! How the target executes accesses that come as frames. Each is checked whole before a byte is touched. The key table
//! stays locked while memory is touched, so no access touches it once a revocation has returned.
#![allow(unsafe_code)]

use std::{io, os::fd::OwnedFd, sync::Arc};

use foldhash::{HashMap, HashSet};

use super::adapter_atomic;
use crate::{
    error::Error,
    link::{Link, MappingEvents},
    memory::{Layout, MemoryKind, ReceiveBuffer, Source, Span, View},
    message::Level,
    os,
    protocol::{
        core::Core,
        receive::{Ended, Inbound, OUT_OF_MEMORY, Owner, Transfer},
        send::{Lease, MAX_OPEN, MAX_OPEN_BULKY, Outbound, Outgoing, SourceGuard},
    },
    region::{self, Key, KeyTable, LocalCounter, Registry, Rights, add_to_counter},
    wire::{
        Malformed,
        access::{Access, Action, TargetLayout},
        frame::{FramePayload, Header, Kind, Mode, Reason},
    },
};

const KNOWN_SHAPES: usize = 32;
const TOO_MANY: Malformed = Malformed("it has too many accesses under way");

/// One peer, as an initiator that this worker serves.
#[derive(Default)]
pub struct Target {
    slot: usize,
    /// The keys whose regions it has been given to map.
    offered: HashSet<Key>,
    /// The target layout (shape) of its next access that has one.
    shape: Option<Arc<TargetLayout>>,
    /// The transfer of its last long shape.
    shape_transfer: u64,
    /// Plans send the same few shapes again and again.
    known_shapes: Vec<Arc<TargetLayout>>,
    /// The addresses of the last few shapes with several keys. A key leads to one place until it is revoked.
    joined: Vec<(Arc<TargetLayout>, Span)>,
    incoming_puts: HashMap<u64, IncomingPut>,
    /// Each lease holds a clone of one, so they count the ordinary leases and the bulky ones.
    tokens: [Option<Arc<()>>; 2],
}

/// A put whose chunks are still coming.
struct IncomingPut {
    lease: Lease,
    counter: Option<(u64, usize)>,
    action: Action,
    /// Its target. Only an accumulate needs this, as it does not use the receive buffer.
    span: Span,
    /// The start of an element that a read cut in two.
    carry: Vec<u8>,
}

impl Target {
    pub fn new(slot: usize) -> Self {
        Self { slot, ..Self::default() }
    }

    fn lease(
        &mut self,
        key: u64,
        shape: Option<Arc<TargetLayout>>,
        table: &KeyTable,
    ) -> Result<Lease, Malformed> {
        let is_bulky = shape.as_ref().is_some_and(|shape| shape.is_bulky());
        let token = self.tokens[usize::from(is_bulky)].get_or_insert_default();
        if Arc::strong_count(token) > 2 * if is_bulky { MAX_OPEN_BULKY } else { MAX_OPEN } {
            return Err(TOO_MANY);
        }
        Ok(Lease::new(Key::from_bits(key), shape, table, token.clone()))
    }

    /// Whether a put's chunks may land, for as long as the table stays locked.
    pub fn may_write_put(&mut self, id: u64, table: &KeyTable) -> bool {
        self.incoming_puts.get_mut(&id).is_some_and(|incoming_put| incoming_put.lease.is_valid(table))
    }

    fn take_shape(&mut self, access: &Access) -> Result<Option<Arc<TargetLayout>>, Malformed> {
        if !access.is_shaped {
            return Ok(None);
        }
        let shape = self.shape.take().filter(|shape| shape.len == access.len);
        shape.map(Some).ok_or(Malformed("an access does not fit its shape"))
    }

    /// The bytes that an access reaches. The span may be used only while their keys are valid.
    fn resolve(
        &mut self,
        table: &KeyTable,
        access: &Access,
        shape: Option<&Arc<TargetLayout>>,
        is_put: bool,
    ) -> Result<Span, Reason> {
        let right = access.action.right(is_put);
        let span = match shape {
            None => {
                let start = table.locate(Key::from_bits(access.key), access.offset, access.len, right)?;
                // SAFETY: the bytes were located in a region.
                unsafe { Span::new(start, access.len).of_kind(table.kind(Key::from_bits(access.key))) }
            }
            Some(shape) if shape.parts.len() == 1 => locate_part(table, &shape.parts[0], right)?,
            Some(shape) => self.join(table, shape, right)?,
        };
        if access.action.number().is_some_and(|number| !span.is_aligned(number.size())) {
            return Err(Reason::Misaligned);
        }
        access.counter.map(|counter| locate_counter(table, counter)).transpose()?;
        Ok(span)
    }

    fn join(&mut self, table: &KeyTable, shape: &Arc<TargetLayout>, right: Rights) -> Result<Span, Reason> {
        let mut parts = shape.parts.iter().map(|part| locate_part(table, part, right));
        if let Some((_, span)) = self.joined.iter().find(|(known, _)| Arc::ptr_eq(known, shape)) {
            return parts.try_for_each(|part| part.map(drop)).map(|()| span.clone());
        }
        let (mut pieces, mut kind) = (Vec::with_capacity(parts.len()), None);
        for part in parts {
            let part = part?;
            kind = Some(kind.unwrap_or(part.kind()).and(part.kind()).ok_or(Reason::MixedMemory)?);
            part.for_each_run(0, part.len(), |start, len| pieces.push((start.cast_const(), len)));
        }
        // SAFETY: the pieces were located in regions.
        let span = unsafe {
            Span::of_pieces(pieces.into_iter()).map(|it| it.of_kind(kind.unwrap_or(MemoryKind::Region(0))))
        };
        let span = span.map_err(|_| Reason::OutOfRange)?;
        if !shape.is_bulky() {
            remember(&mut self.joined, (shape.clone(), span.clone()));
        }
        Ok(span)
    }

    /// Gives a peer on this host the regions of an access that it may map, so that its next access needs no frames.
    fn offer_regions(
        &mut self,
        link: &Link,
        table: &KeyTable,
        access: &Access,
        shape: Option<&TargetLayout>,
    ) {
        if !link.maps_regions() {
            return;
        }
        let of_parts = shape.iter().flat_map(|shape| &shape.parts).map(|part| part.0);
        let keys = [access.key].into_iter().chain(access.counter.map(|counter| counter.0)).chain(of_parts);
        for key in keys.map(Key::from_bits) {
            if table.file(key).is_some_and(|file| !self.offered.contains(&key) && link.offer_region(file)) {
                if self.offered.len() == self.offered.capacity() {
                    self.offered.retain(|&key| table.is_valid(key));
                }
                self.offered.insert(key);
            }
        }
    }

    pub fn on_mapping_events(&mut self, core: &mut Core, events: MappingEvents) {
        let peer = &mut core.peers[self.slot];
        let add = |file: io::Result<OwnedFd>| match file? {
            file if !os::is_socket(&file) => peer.accesses.mappings.add(file),
            _ if peer.link.why_no_device_mapping(&core.reactor).is_some() => Ok(()),
            socket => os::cuda::Import::add(socket),
        };
        if let Some(Err(cause)) = events.region.map(add) {
            if os::is_descriptor_limit(&cause) {
                peer.link.report_lost_region();
            }
            os::log!(debug, peer = peer.link.label(), "cannot map a region: {}", os::describe(&cause));
        }
        if events.has_lost_region {
            self.offered.clear();
        }
        if events.has_moved_counter {
            core.regions.wake_sleepers();
        }
    }

    /// The peer asks for a key's window. The RDMA hardware then checks its range and its rights, until it is revoked.
    pub fn on_window_request(&self, core: &mut Core, key: u64) -> Result<(), Malformed> {
        let peer = &mut core.peers[self.slot];
        let mut rdma =
            peer.link.rdma(&mut core.reactor).ok_or(Malformed("it asked for a window without RDMA"))?;
        let table = core.regions.read();
        let window =
            table.pin(Key::from_bits(key)).map(|(pin, rights)| rdma.open_window(pin, rights).encode());
        drop(table);
        let window = window.filter(|_| !peer.link.has_said_goodbye());
        if !window.is_some_and(|window| peer.write(Kind::Window, Mode::Whole, 0, &[key], Source::of(&window)))
        {
            core.send_control(self.slot, Kind::Window, [key, 0]);
        }
        core.reactor.schedule_write(self.slot);
        Ok(())
    }

    pub fn on_shape(
        &mut self,
        core: &mut Core,
        inbound: &mut Inbound,
        payload: FramePayload<'_>,
    ) -> Result<(), Malformed> {
        match payload {
            FramePayload::Whole(bytes) => {
                core.scratch.clear();
                Source::View(bytes).append_to(&mut core.scratch);
                self.shape = self.known_shapes.iter().find(|known| known.encoded == core.scratch).cloned();
                if self.shape.is_none() {
                    let shape = self.shape.insert(Arc::new(TargetLayout::decode(core.scratch.clone())?));
                    if !shape.is_bulky() {
                        remember(&mut self.known_shapes, shape.clone());
                    }
                }
                Ok(())
            }
            FramePayload::Transfer { id, len, .. } => {
                let is_second =
                    inbound.get(self.shape_transfer).is_some_and(|other| other.owner == Owner::Shape);
                if len > TargetLayout::MAX_ENCODED || is_second {
                    return Err(Malformed("its shapes are too long"));
                }
                (self.shape, self.shape_transfer) = (None, id);
                inbound.expect(core, id, len, Mode::Pushed, Owner::Shape).map(drop)
            }
        }
    }

    pub fn on_put(
        &mut self,
        core: &mut Core,
        inbound: &mut Inbound,
        access: &Access,
        payload: FramePayload<'_>,
    ) -> Result<(), Malformed> {
        let (id, transfer) = match payload {
            FramePayload::Transfer { id, len, .. } => {
                (id, inbound.expect(core, id, len, Mode::Pushed, Owner::Nobody)?)
            }
            FramePayload::Whole(_) => (access.id, None),
        };
        let (peer, table, shape) =
            (&mut core.peers[self.slot], core.regions.read(), self.take_shape(access)?);
        if let FramePayload::Whole(operands) = payload
            && let Some(outcome) = adapter_atomic::execute(&mut core.reactor, &table, access, operands)
        {
            peer.counters.count_received(1, access.len);
            drop(table);
            self.report_put(core, id, outcome.map(drop));
            return Ok(());
        }
        let outcome = match self.resolve(&table, access, shape.as_ref(), true) {
            Ok(span) => {
                self.offer_regions(&peer.link, &table, access, shape.as_deref());
                let mut written = Ok(());
                match (payload, access.action) {
                    (FramePayload::Whole(bytes), Action::Combine(operation, number)) => {
                        core.scratch.clear();
                        Source::View(bytes).append_to(&mut core.scratch);
                        // SAFETY: the span is shared and aligned.
                        unsafe { region::combine(&span, 0, operation, number, &core.scratch) };
                    }
                    (FramePayload::Whole(bytes), _) => {
                        written = span.fill(bytes).map_err(|cause| on_device_failure(&Error::device(&cause)))
                    }
                    (FramePayload::Transfer { .. }, action) => {
                        let lease = self.lease(access.key, shape, &table)?;
                        if let Some(transfer) = transfer {
                            let target = if action == Action::Copy { span.clone() } else { Span::EMPTY };
                            (transfer.owner, transfer.buffer) = (Owner::Put, ReceiveBuffer::in_span(target));
                        }
                        let put =
                            IncomingPut { lease, counter: access.counter, action, span, carry: Vec::new() };
                        self.incoming_puts.insert(id, put);
                        return Ok(());
                    }
                }
                peer.counters.count_received(1, access.len);
                let len = access.len.wrapping_add(access.written);
                written.and_then(|()| move_counter(&core.regions, &table, access.counter, len))
            }
            Err(reason) => Err(reason),
        };
        drop(table);
        self.report_put(core, id, outcome);
        Ok(())
    }

    fn report_put(&self, core: &mut Core, id: u64, outcome: Result<(), Reason>) {
        if let Err(reason) = outcome {
            core.send_control(self.slot, Kind::Decline, [id, reason as u64]);
        }
    }

    /// Writes the next bytes of a put, unless its key has been revoked meanwhile.
    pub fn on_put_chunk(&mut self, core: &mut Core, id: u64, transfer: &mut Transfer, bytes: View<'_>) {
        let table = core.regions.read();
        let is_valid = self.may_write_put(id, &table);
        if !is_valid {
            transfer.discard(Owner::Nobody);
            self.incoming_puts.remove(&id);
        } else if let Some(IncomingPut { action: Action::Combine(operation, number), span, carry, .. }) =
            self.incoming_puts.get_mut(&id)
        {
            let at = transfer.buffer.filled() - carry.len();
            Source::View(bytes).append_to(carry);
            let whole = carry.len() - carry.len() % number.size();
            // SAFETY: the span is shared and aligned, and only whole elements came before.
            unsafe { region::combine(span, at, *operation, *number, &carry[..whole]) };
            carry.drain(..whole);
        }
        transfer.buffer.append(bytes, transfer.wanted());
        drop(table);
        self.report_put(core, id, if is_valid { Ok(()) } else { Err(Reason::StaleKey) });
    }

    /// For a put or a shape that came in chunks. If a shape is malformed, the access that follows is a protocol violation.
    pub fn on_transfer_end(&mut self, core: &mut Core, Ended { id, owner, len, payload, failure }: Ended) {
        if owner == Owner::Shape {
            self.shape =
                payload.and_then(|encoded| TargetLayout::decode(encoded.to_vec()).ok()).map(Arc::new);
        } else if let Some(error) = failure {
            self.incoming_puts.remove(&id);
            self.report_put(core, id, Err(on_device_failure(&error)));
        } else if let (Some(put), Some(_)) = (self.incoming_puts.remove(&id), payload) {
            let outcome = move_counter(&core.regions, &core.regions.read(), put.counter, len);
            self.report_put(core, id, outcome);
        }
    }

    pub fn on_get(
        &mut self,
        core: &mut Core,
        outbound: &mut Outbound,
        access: &Access,
        operands: View<'_>,
    ) -> Result<(), Malformed> {
        let (peer, table, shape) =
            (&mut core.peers[self.slot], core.regions.read(), self.take_shape(access)?);
        if peer.link.has_said_goodbye() {
            return Ok(());
        }
        let fetched = adapter_atomic::execute(&mut core.reactor, &table, access, operands);
        let outcome = match access.action {
            _ if fetched.is_some() => fetched.transpose().map(|_| Span::EMPTY),
            Action::Flush => Ok(Span::EMPTY),
            action if action != Action::Copy && access.len > region::MAX_FETCH => {
                return Err(Malformed("a fetching atomic is too long"));
            }
            _ => self.resolve(&table, access, shape.as_ref(), false),
        };
        let (code, span) = outcome.map_or_else(|reason| (reason as u32, Span::EMPTY), |span| (0, span));
        let is_fetch = code == 0 && access.action.number().is_some();
        if code == 0 {
            self.offer_regions(&peer.link, &table, access, shape.as_deref());
        }
        let old = fetched.and_then(Result::ok).map(u64::to_ne_bytes);
        let payload = if let Some(old) = &old {
            Source::of(old)
        } else if is_fetch {
            // SAFETY: the span is shared and aligned, and the operands' length was checked as they were read.
            unsafe { region::fetch(&span, access.action, Source::View(operands), &mut core.scratch) };
            Source::of(&core.scratch)
        } else {
            Source::whole(&span)
        };
        peer.counters.count_received(1, operands.len());
        core.reactor.schedule_write(self.slot);
        // A flush must not end before the refusals of the puts that it covers have reached the initiator.
        if (access.action != Action::Flush || !peer.has_control())
            && payload.len() <= peer.link.frame_limit()
            && !payload.is_on_device()
            && peer.write(Kind::Answer, Mode::Whole, code, &[access.id], payload)
        {
            peer.counters.count_sent(1, payload.len());
            return Ok(());
        }
        let (header, lease) =
            (Header::new(Kind::Answer, code, Some(access.id), &[]), self.lease(access.key, shape, &table)?);
        let answer = if is_fetch || span.len() == 0 {
            Outgoing::copied(header, payload).map_err(|_| OUT_OF_MEMORY)?
        } else {
            Outgoing::new(header, span, Level::Local, None)
        };
        drop(table);
        outbound.enqueue(core, answer.guarded_by(Some(SourceGuard::Lease(lease))));
        Ok(())
    }
}

#[cold]
fn on_device_failure(error: &Error) -> Reason {
    os::log!(warn, "a put has failed: {error}");
    Reason::DeviceFailed
}

fn remember<T>(recent: &mut Vec<T>, item: T) {
    recent.truncate(KNOWN_SHAPES - 1);
    recent.insert(0, item);
}

fn locate_part(table: &KeyTable, (key, layout): &(u64, Layout), right: Rights) -> Result<Span, Reason> {
    let base = table.locate(Key::from_bits(*key), 0, layout.extent(), right)?;
    // SAFETY: the layout was located in a region.
    Ok(unsafe { Span::laid_out(base, layout).of_kind(table.kind(Key::from_bits(*key))) })
}

fn locate_counter(table: &KeyTable, (key, offset): (u64, usize)) -> Result<*mut u8, Reason> {
    let at = table.locate(Key::from_bits(key), offset, LocalCounter::LEN, Rights::ATOMIC)?;
    if at.addr().is_multiple_of(8) { Ok(at) } else { Err(Reason::Misaligned) }
}

fn move_counter(
    regions: &Registry,
    table: &KeyTable,
    counter: Option<(u64, usize)>,
    len: usize,
) -> Result<(), Reason> {
    let at = counter.map(|counter| locate_counter(table, counter)).transpose()?;
    // SAFETY: the counter was located under the lock, and is aligned.
    if at.is_some_and(|at| unsafe { add_to_counter(at, len as u64) }) {
        regions.wake_sleepers();
    }
    Ok(())
}
