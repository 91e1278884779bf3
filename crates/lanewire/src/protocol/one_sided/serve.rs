//! How the target executes accesses that come as frames. Each is checked whole before a byte is touched. The key table
//! stays locked while memory is touched, so no access touches it once a revocation has returned.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{MAX_OPEN, MAX_OPEN_BULKY, RmaTarget};
use crate::{
    link::CloseState,
    memory::{Layout, NumberType, Operation, ReceiveBuffer, Source, Span, View},
    message::Level,
    protocol::{
        Engine,
        incoming::Owner,
        outgoing::{Outgoing, SourceGuard},
        peer::Peer,
        receive::OUT_OF_MEMORY,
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

/// The keys on which an access that takes several turns depends.
pub struct Lease {
    key: Key,
    spread: Option<Arc<TargetLayout>>,
    epoch: u64,
    _token: Arc<()>,
}

impl Lease {
    /// Whether its memory may be touched, for as long as the table stays locked.
    pub fn is_valid(&mut self, table: &KeyTable) -> bool {
        let is_valid = self.epoch == table.epoch
            || match &self.spread {
                Some(spread) => spread.parts.iter().all(|&(key, _)| table.is_valid(Key::from_bits(key))),
                None => table.is_valid(self.key),
            };
        if is_valid {
            self.epoch = table.epoch;
        }
        is_valid
    }
}

/// A put whose chunks are still coming.
pub struct IncomingPut {
    lease: Lease,
    counter: Option<(u64, usize)>,
    /// For an accumulate: its operation, its type and its target. It does not use the receive buffer.
    combining: Option<(Operation, NumberType, Span)>,
    /// The start of an element that a read cut in two.
    carry: Vec<u8>,
}

impl RmaTarget {
    fn lease(
        &mut self,
        key: u64,
        spread: Option<Arc<TargetLayout>>,
        table: &KeyTable,
    ) -> Result<Lease, Malformed> {
        let is_bulky = spread.as_ref().is_some_and(|spread| spread.is_bulky());
        let token = self.tokens[usize::from(is_bulky)].get_or_insert_default();
        if Arc::strong_count(token) > 2 * if is_bulky { MAX_OPEN_BULKY } else { MAX_OPEN } {
            return Err(TOO_MANY);
        }
        Ok(Lease { key: Key::from_bits(key), spread, epoch: table.epoch, _token: token.clone() })
    }

    /// Whether a put's chunks may land, for as long as the table stays locked.
    pub fn may_write_put(&mut self, id: u64, table: &KeyTable) -> bool {
        self.incoming_puts.get_mut(&id).is_some_and(|incoming_put| incoming_put.lease.is_valid(table))
    }

    fn take_shape(&mut self, access: &Access) -> Result<Option<Arc<TargetLayout>>, Malformed> {
        if !access.is_shaped {
            return Ok(None);
        }
        let spread = self.shape.take().filter(|spread| spread.len == access.len);
        spread.map(Some).ok_or(Malformed("an access does not fit its shape"))
    }

    /// The bytes that an access reaches. The span may be used only while their keys are valid.
    fn resolve(
        &mut self,
        table: &KeyTable,
        access: &Access,
        spread: Option<&Arc<TargetLayout>>,
        is_put: bool,
    ) -> Result<Span, Reason> {
        let right = access.action.right(is_put);
        let span = match spread {
            None => {
                let start = table.locate(Key::from_bits(access.key), access.offset, access.len, right)?;
                // SAFETY: the bytes were located in a region.
                unsafe { Span::new(start, access.len) }
            }
            Some(spread) if spread.parts.len() == 1 => locate_part(table, &spread.parts[0], right)?,
            Some(spread) => self.join(table, spread, right)?,
        };
        if access.action.number().is_some_and(|number| !span.is_aligned(number.size())) {
            return Err(Reason::Misaligned);
        }
        access.counter.map(|counter| locate_counter(table, counter)).transpose()?;
        Ok(span.in_region())
    }

    fn join(&mut self, table: &KeyTable, spread: &Arc<TargetLayout>, right: Rights) -> Result<Span, Reason> {
        let mut parts = spread.parts.iter().map(|part| locate_part(table, part, right));
        if let Some((_, span)) = self.joined.iter().find(|(known, _)| Arc::ptr_eq(known, spread)) {
            return parts.try_for_each(|part| part.map(drop)).map(|()| span.clone());
        }
        let mut pieces = Vec::with_capacity(parts.len());
        for part in parts {
            let part = part?;
            part.for_each_run(0, part.len(), |start, len| pieces.push((start.cast_const(), len)));
        }
        // SAFETY: the pieces were located in regions.
        let span = unsafe { Span::of_pieces(pieces) }.map_err(|_| Reason::OutOfRange)?;
        if !spread.is_bulky() {
            remember(&mut self.joined, (spread.clone(), span.clone()));
        }
        Ok(span)
    }
}

fn remember<T>(recent: &mut Vec<T>, item: T) {
    recent.truncate(KNOWN_SHAPES - 1);
    recent.insert(0, item);
}

fn locate_part(table: &KeyTable, (key, layout): &(u64, Layout), right: Rights) -> Result<Span, Reason> {
    let base = table.locate(Key::from_bits(*key), 0, layout.extent(), right)?;
    // SAFETY: the layout was located in a region.
    Ok(unsafe { Span::laid_out(base, layout) })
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

impl Peer {
    /// Gives a peer on this host the regions of an access that it may map, so that its next access needs no frames.
    fn offer_regions(&mut self, table: &KeyTable, access: &Access, spread: Option<&TargetLayout>) {
        if !self.link.maps_regions() {
            return;
        }
        let of_parts = spread.iter().flat_map(|spread| &spread.parts).map(|part| part.0);
        let offered = &mut self.rma_target.offered;
        for key in [access.key]
            .into_iter()
            .chain(access.counter.map(|counter| counter.0))
            .chain(of_parts)
            .map(Key::from_bits)
        {
            if let Some(file) = table.file(key).filter(|_| !offered.contains(&key))
                && self.link.offer_region(file)
            {
                if offered.len() == offered.capacity() {
                    offered.retain(|&key| table.is_valid(key));
                }
                offered.insert(key);
            }
        }
    }
}

impl Engine {
    pub(in crate::protocol) fn on_shape(
        &mut self,
        slot: usize,
        frame_payload: FramePayload<'_>,
    ) -> Result<(), Malformed> {
        match frame_payload {
            FramePayload::Whole(bytes) => {
                self.scratch.clear();
                Source::View(bytes).append_to(&mut self.scratch);
                let service = &mut self.peers[slot].rma_target;
                service.shape =
                    service.known_shapes.iter().find(|known| known.encoded == self.scratch).cloned();
                if service.shape.is_none() {
                    let spread = Arc::new(TargetLayout::decode(self.scratch.clone())?);
                    if !spread.is_bulky() {
                        remember(&mut service.known_shapes, spread.clone());
                    }
                    service.shape = Some(spread);
                }
                Ok(())
            }
            FramePayload::Transfer { id, len, .. } => {
                let peer = &mut self.peers[slot];
                let is_second = peer
                    .incoming
                    .get(&peer.rma_target.shape_transfer)
                    .is_some_and(|other| other.owner == Owner::Shape);
                if len > TargetLayout::MAX_ENCODED || is_second {
                    return Err(Malformed("its shapes are too long"));
                }
                (peer.rma_target.shape, peer.rma_target.shape_transfer) = (None, id);
                self.expect(slot, id, len, Mode::Pushed, Owner::Shape, false).map(drop)
            }
        }
    }

    /// Stores a shape that came in chunks. If it is malformed, the access that follows is a protocol violation.
    pub(in crate::protocol) fn on_long_shape(&mut self, slot: usize, encoded: &[u8]) {
        self.peers[slot].rma_target.shape = TargetLayout::decode(encoded.to_vec()).ok().map(Arc::new);
    }

    pub(in crate::protocol) fn on_put(
        &mut self,
        slot: usize,
        access: &Access,
        frame_payload: FramePayload<'_>,
    ) -> Result<(), Malformed> {
        let id = match frame_payload {
            FramePayload::Transfer { id, len, .. } => {
                self.expect(slot, id, len, Mode::Pushed, Owner::Nobody, false).map(|_| id)?
            }
            FramePayload::Whole(_) => access.id,
        };
        let (peer, table) = (&mut self.peers[slot], self.regions.read());
        let spread = peer.rma_target.take_shape(access)?;
        let outcome = match peer.rma_target.resolve(&table, access, spread.as_ref(), true) {
            Ok(span) => {
                peer.offer_regions(&table, access, spread.as_deref());
                let combining = match access.action {
                    Action::Combine(operation, number) => Some((operation, number)),
                    _ => None,
                };
                match (frame_payload, combining) {
                    (FramePayload::Whole(bytes), None) => span.write(0, bytes),
                    (FramePayload::Whole(bytes), Some((operation, number))) => {
                        self.scratch.clear();
                        Source::View(bytes).append_to(&mut self.scratch);
                        // SAFETY: the span is shared and aligned.
                        unsafe { region::combine(&span, 0, operation, number, &self.scratch) };
                    }
                    (FramePayload::Transfer { .. }, _) => {
                        let lease = peer.rma_target.lease(access.key, spread, &table)?;
                        if let Some(incoming) = peer.incoming.get_mut(&id) {
                            let target = if combining.is_some() { Span::EMPTY } else { span.clone() };
                            (incoming.owner, incoming.buffer) = (Owner::Put, ReceiveBuffer::in_span(target));
                        }
                        let combining = combining.map(|(operation, number)| (operation, number, span));
                        peer.rma_target.incoming_puts.insert(
                            id,
                            IncomingPut { lease, counter: access.counter, combining, carry: Vec::new() },
                        );
                        return Ok(());
                    }
                }
                peer.counters.count_received(access.len);
                move_counter(&self.regions, &table, access.counter, access.len.wrapping_add(access.written))
            }
            Err(reason) => Err(reason),
        };
        drop(table);
        self.report_put(slot, id, outcome);
        Ok(())
    }

    fn report_put(&mut self, slot: usize, id: u64, outcome: Result<(), Reason>) {
        if let Err(reason) = outcome {
            self.send_control(slot, Kind::Decline, [id, reason as u64]);
        }
    }

    /// Writes the next bytes of a put, unless its key has been revoked meanwhile.
    pub(in crate::protocol) fn on_put_chunk(&mut self, slot: usize, id: u64, bytes: View<'_>) {
        let (peer, table) = (&mut self.peers[slot], self.regions.read());
        let (Some(incoming), Some(incoming_put)) =
            (peer.incoming.get_mut(&id), peer.rma_target.incoming_puts.get_mut(&id))
        else {
            return;
        };
        if !incoming_put.lease.is_valid(&table) {
            incoming.buffer.discard();
            incoming.buffer.append(bytes);
            incoming.owner = Owner::Nobody;
            peer.rma_target.incoming_puts.remove(&id);
            drop(table);
            return self.report_put(slot, id, Err(Reason::StaleKey));
        }
        if let Some((operation, number, target)) = &incoming_put.combining {
            let (at, carry) = (incoming.buffer.filled() - incoming_put.carry.len(), &mut incoming_put.carry);
            Source::View(bytes).append_to(carry);
            let whole = carry.len() - carry.len() % number.size();
            // SAFETY: the span is shared and aligned, and only whole elements came before.
            unsafe { region::combine(target, at, *operation, *number, &carry[..whole]) };
            carry.drain(..whole);
        }
        incoming.buffer.append(bytes);
    }

    /// `landed` is the put's length, or `None` if its sender gave up.
    pub(in crate::protocol) fn on_put_end(&mut self, slot: usize, id: u64, landed: Option<usize>) {
        if let (Some(incoming_put), Some(len)) =
            (self.peers[slot].rma_target.incoming_puts.remove(&id), landed)
        {
            let outcome = move_counter(&self.regions, &self.regions.read(), incoming_put.counter, len);
            self.report_put(slot, id, outcome);
        }
    }

    pub(in crate::protocol) fn on_get(
        &mut self,
        slot: usize,
        access: &Access,
        operands: View<'_>,
    ) -> Result<(), Malformed> {
        let (peer, table) = (&mut self.peers[slot], self.regions.read());
        let spread = peer.rma_target.take_shape(access)?;
        if peer.link.session.close_state == CloseState::GoodbyeSent {
            return Ok(());
        }
        let outcome = match access.action {
            Action::Flush => Ok(Span::EMPTY),
            action if action != Action::Copy && access.len > region::MAX_FETCH => {
                return Err(Malformed("a fetching atomic is too long"));
            }
            _ => peer.rma_target.resolve(&table, access, spread.as_ref(), false),
        };
        let (code, span) = outcome.map_or_else(|reason| (reason as u32, Span::EMPTY), |span| (0, span));
        let is_fetch = code == 0 && access.action.number().is_some();
        if code == 0 {
            peer.offer_regions(&table, access, spread.as_deref());
        }
        let payload = if is_fetch {
            // SAFETY: the span is shared and aligned, and the operands' length was checked as they were read.
            unsafe { region::fetch(&span, access.action, Source::View(operands), &mut self.scratch) };
            Source::of(&self.scratch)
        } else {
            Source::whole(&span)
        };
        peer.counters.count_received(operands.len());
        // A flush must not end before the refusals of the puts that it covers have reached the initiator.
        let may_overtake = access.action != Action::Flush || peer.outbound.control.is_empty();
        if may_overtake
            && payload.len() <= peer.link.frame_limit()
            && peer.write(Kind::Answer, Mode::Whole, code, &[access.id], payload)
        {
            peer.counters.count_sent(payload.len());
        } else {
            let (header, lease) = (
                Header::new(Kind::Answer, code, Some(access.id), &[]),
                peer.rma_target.lease(access.key, spread, &table)?,
            );
            let mut answer = if is_fetch || span.len() == 0 {
                let answer = Outgoing::copied(header, payload).map_err(|_| OUT_OF_MEMORY)?;
                peer.outbound.count_copy(payload.len());
                answer
            } else {
                Outgoing::new(header, span, Level::Local, None)
            };
            answer.hold = Some(SourceGuard::Lease(lease));
            peer.outbound.enqueue_answer(answer);
        }
        drop(table);
        self.reactor.schedule_write(slot);
        Ok(())
    }
}
