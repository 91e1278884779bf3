//! A session's RDMA reads and writes, which are striped over its lanes.

use std::{
    collections::VecDeque,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{Rdma, WORTH_A_WINDOW, atomics::ATOMIC_PORT};
use crate::{
    memory::{Layout, Span},
    os,
    region::{Registry, Rights},
    transport::verbs::{Ending, Issue, Piece, Pin, Purpose, RdmaDirection, RdmaOp, Regions, Spare},
    wire::verbs::{MAX_PAIRS, RemoteKey, Scope, Window},
};

/// A lane gets work for so many microseconds, within these bounds, so that messages do not wait long behind it.
const QUEUED_MICROS: usize = 200;
const QUEUED_BYTES: (usize, usize) = (512 << 10, 4 << 20);
/// An operation gives way to the next after this many bytes.
const QUANTUM: usize = 4 << 20;
/// The packets of a stopped lane may still arrive for so long, unless the peer has stopped its end too.
pub const LATE_PACKET_TIME: Duration = Duration::from_millis(500);
const MAX_SPARES: usize = 32;

/// Whether the writes that no flush read has followed are in the peer's memory.
pub enum Flush {
    Done,
    Pending,
    /// Their connection has gone, so only the peer can tell.
    Unknown,
}

/// What has become of the writes that no flush read had covered when their connection ended.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum UnflushedWrites {
    #[default]
    None,
    /// A flush has gone to the peer's processor, which answers long after its adapter has written them.
    Asked,
    Unknown,
    /// The peer's adapter has failed, and may have dropped them.
    InDoubt,
}

impl UnflushedWrites {
    pub fn on_connection_lost(&mut self) {
        *self = Self::Unknown.max(*self);
    }

    pub fn on_peer_reset(&mut self) {
        if *self != Self::None {
            *self = Self::InDoubt;
        }
    }
}

#[derive(Default)]
pub struct RdmaOps {
    pub(super) running: HashMap<Purpose, RdmaOp>,
    /// The operations with pieces to post, in turn, and those that may have ended.
    waiting: VecDeque<Purpose>,
    touched: Vec<Purpose>,
    spares: Vec<Spare>,
    /// Writes that a lane had in flight as it was stopped, with that lane and the time at which they may end.
    held: Vec<(u8, Instant, Purpose)>,
    pub(super) unflushed: UnflushedWrites,
}

impl RdmaOps {
    pub fn complete_piece(&mut self, purpose: Purpose, lane: u8, piece: &Piece, staged: Option<&[u8]>) {
        if let Some(op) = self.running.get_mut(&purpose) {
            op.complete_piece(lane, piece, staged);
            self.touched.extend(op.has_ended().then_some(purpose));
        }
    }

    /// Lets the writes end that can no longer be overtaken by their own old packets.
    pub fn release_held(&mut self, is_safe: impl Fn(u8, Instant) -> bool) {
        for (.., purpose) in self.held.extract_if(.., |&mut (lane, until, _)| is_safe(lane, until)) {
            self.running.get_mut(&purpose).into_iter().for_each(RdmaOp::release);
            self.touched.push(purpose);
        }
    }

    /// Gives the pieces of a lane that has stopped to the others, except those of the operation that stopped it. True
    /// if any write is held.
    pub fn take_back(&mut self, lane: u8, pieces: Vec<(Purpose, Piece)>, culprit: Option<Purpose>) -> bool {
        let mut by_op = HashMap::<_, Vec<_>>::default();
        pieces.into_iter().for_each(|(purpose, piece)| by_op.entry(purpose).or_default().push(piece));
        for (purpose, pieces) in by_op {
            let Some(op) = self.running.get_mut(&purpose) else { continue };
            op.take_back(lane, &pieces, culprit == Some(purpose));
            if op.hold() {
                self.held.push((lane, os::now() + LATE_PACKET_TIME, purpose));
            }
            self.waiting.push_back(purpose);
            self.touched.push(purpose);
        }
        !self.held.is_empty()
    }
}

impl Rdma<'_> {
    /// Starts a write from `local`, or a read into it. The far side is each layout in the window of its key, in order,
    /// and all those windows must be known.
    ///
    /// The span must stay valid until the operation has [ended](Self::take_ended) or been [abandoned](Self::abandon).
    pub fn start_access(
        &mut self,
        purpose: Purpose,
        (direction, local): (RdmaDirection, Span),
        parts: &[(u64, Layout)],
        regions: &Registry,
    ) {
        let pin_at = |kind, address| regions.pin_at(kind, address);
        let mut op = self.new_op(direction, local, &pin_at);
        for (key, layout) in parts {
            let window = self.verbs.windows.known(*key).expect("the caller has checked the windows");
            layout.for_each_run(|offset, len| op.place(window, offset, len, &pin_at));
        }
        self.start(purpose, op);
    }

    /// Starts to read the start of a window into `local`, which must stay valid as for an access.
    pub fn start_read(&mut self, purpose: Purpose, local: Span, window: Window, regions: &Registry) {
        let (pin_at, len) = (|kind, address| regions.pin_at(kind, address), local.len());
        let mut op = self.new_op(RdmaDirection::Read, local, &pin_at);
        op.place(&Arc::new(window), 0, len, &pin_at);
        self.start(purpose, op);
    }

    fn new_op(&mut self, direction: RdmaDirection, local: Span, pin_at: &impl Regions) -> RdmaOp {
        if local.len() >= WORTH_A_WINDOW {
            self.note_bulk();
        }
        let spare = self.verbs.ops.spares.pop().unwrap_or_default();
        RdmaOp::new(direction, local, self.reactor.local.config.register_from.0, pin_at, spare)
    }

    fn start(&mut self, purpose: Purpose, op: RdmaOp) {
        self.verbs.ops.running.insert(purpose, op);
        self.verbs.ops.waiting.push_back(purpose);
    }

    pub fn is_running(&self, purpose: Purpose) -> bool {
        self.verbs.ops.running.contains_key(&purpose)
    }

    /// Takes an operation that has ended, or an [offer](Self::close_offer) that has closed or expired.
    pub fn take_ended(&mut self) -> Option<(Purpose, Ending)> {
        let RdmaOps { running, touched, spares, .. } = &mut self.verbs.ops;
        while let Some(purpose) = touched.pop() {
            if running.get(&purpose).is_some_and(RdmaOp::has_ended) {
                let op = running.remove(&purpose)?;
                let (ending, spare) = (op.ending, op.end());
                spares.extend((spares.len() < MAX_SPARES).then_some(spare));
                return Some((purpose, ending));
            }
        }
        self.verbs.offers.take_ended()
    }

    /// Posts the reads that flush the writes so far. The caller asks again while they are pending.
    pub fn flush_writes(&mut self) -> Flush {
        let mut is_done = true;
        for at in 0..self.verbs.lanes.len() {
            let (number, Some(id)) = (self.verbs.lanes[at].number, self.verbs.lanes[at].if_up()) else {
                continue;
            };
            match self.reactor.network.adapters.builder(id).flush_writes() {
                Ok(is_flushed) => is_done &= is_flushed,
                Err(cause) => self.on_post_failed(number, &cause),
            }
        }
        if !is_done {
            self.await_adapter();
            return Flush::Pending;
        }
        if self.verbs.ops.unflushed == UnflushedWrites::Unknown { Flush::Unknown } else { Flush::Done }
    }

    pub fn note_flush_sent(&mut self) {
        self.verbs.ops.unflushed = UnflushedWrites::Asked;
    }

    /// For a flush that ends. False if the peer's adapter may have dropped writes.
    pub fn finish_flush(&mut self) -> bool {
        let unflushed = &mut self.verbs.ops.unflushed;
        *unflushed == UnflushedWrites::Unknown || mem::take(unflushed) != UnflushedWrites::InDoubt
    }

    /// Has the link written again after the next completion.
    pub(super) fn await_adapter(&mut self) {
        self.verbs.awaits_adapter = true;
        self.watch();
    }

    /// Posts what the lanes have room for. True if more waits.
    pub(in crate::link) fn issue(&mut self) -> bool {
        while let Some(&purpose) = self.verbs.ops.waiting.front() {
            let RdmaOps { running, waiting, touched, .. } = &mut self.verbs.ops;
            let Some(op) = running.get_mut(&purpose).filter(|op| op.is_waiting()) else {
                waiting.pop_front();
                continue;
            };
            let usable =
                self.verbs.lanes.iter().filter(|lane| op.is_open_to(&lane.scopes(), lane.has_atomics));
            let loads = usable.filter_map(|lane| {
                lane.if_up().map(|id| (lane, id, self.reactor.network.adapters.builder(id).load()))
            });
            let (least, most) = QUEUED_BYTES;
            // The lane on which a stripe would arrive first. Waiting for it beats taking a slower one.
            let issued = match loads.min_by_key(|&(lane, _, load)| (load + least) * 1024 / lane.speed) {
                Some((lane, _, load)) if load >= (lane.speed * QUEUED_MICROS).clamp(least, most) => {
                    return true;
                }
                Some((lane, id, _)) => {
                    let before = op.issued / QUANTUM;
                    let builder = self.reactor.network.adapters.builder(id);
                    let issued = op.issue(purpose, lane.number, &lane.scopes(), builder);
                    waiting.rotate_left(usize::from(op.issued / QUANTUM != before));
                    issued.map_err(|cause| (lane.number, cause))
                }
                None => {
                    op.fail();
                    Ok(Issue::LaneIsFull)
                }
            };
            match issued {
                Ok(Issue::Posted) => {
                    self.reactor.activity += 1;
                    self.watch();
                }
                Ok(Issue::LaneIsFull) if op.ending == Ending::Succeeded => return true,
                Ok(Issue::LaneIsFull) => {
                    touched.push(purpose);
                    self.maintain_at(os::now());
                }
                Err((number, cause)) => self.on_post_failed(number, &cause),
            }
        }
        mem::take(&mut self.verbs.awaits_adapter)
    }

    /// Makes the adapters let go of an operation's buffer at once, by stopping the connections that use it. The operation
    /// ends later, as a failure.
    pub fn abandon(&mut self, purpose: Purpose) {
        self.verbs.ops.running.get(&purpose).inspect(|op| op.revoke());
        for lane in 0..MAX_PAIRS as u8 {
            if self.verbs.ops.running.get(&purpose).is_some_and(|op| op.touches_buffer(lane)) {
                self.lose_lane(lane, None, None);
            }
        }
        if let Some(op) = self.verbs.ops.running.get_mut(&purpose) {
            op.abandon();
            self.verbs.ops.touched.push(purpose);
            self.maintain_at(os::now());
        }
    }

    /// Opens pinned memory to the peer, by registering it with the device of each lane. If the rights need no adapter, the
    /// window only tells them and the length.
    pub fn open_window(&mut self, pin: &Pin, rights: Rights) -> Window {
        let (len, address_low_byte) = (pin.len as u64, pin.start as u8);
        let mut window = Window { len, rights: rights.to_bits(), address_low_byte, ..Window::default() };
        let needs_adapter =
            [Rights::READ, Rights::WRITE, Rights::ADAPTER_ATOMIC].iter().any(|&it| rights.contains(it));
        for lane in self.verbs.lanes.iter_mut().filter(|lane| lane.has_worked || lane.connection().is_some())
        {
            let port = lane.path.own.port;
            if needs_adapter
                && window.remote_key(&[Scope::Port(port)]).is_none()
                && let Ok(device) = self.reactor.local.ports.usable[usize::from(port)].hardware.device()
                && device.honours_addresses()
                && let Some(keys) = pin.keys(&device, &mut lane.work)
            {
                window.remote_keys.push(RemoteKey {
                    scope: Scope::Port(port),
                    address: keys.address,
                    key: keys.remote,
                });
                if port == ATOMIC_PORT && device.has_atomics() && rights.contains(Rights::ADAPTER_ATOMIC) {
                    window.atomic_port = Some(port);
                }
            }
        }
        if needs_adapter && pin.len >= WORTH_A_WINDOW {
            self.note_bulk();
        }
        window
    }
}
