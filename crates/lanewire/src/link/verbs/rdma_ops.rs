//! A session's RDMA reads and writes, which are striped over its lanes.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{Context, Verbs};
use crate::{
    os,
    transport::verbs::{Issue, Piece, Pin, Purpose, RdmaOp, Spare},
    wire::verbs::{MAX_LANES, Window},
    wireup::Port,
};

/// A lane gets work for so many microseconds, within these bounds, so that messages do not wait long behind it.
const QUEUED_MICROS: usize = 200;
const QUEUED_BYTES: (usize, usize) = (512 << 10, 4 << 20);
/// An operation gives way to the next after this many bytes.
const QUANTUM: usize = 4 << 20;
/// The packets of a stopped lane may still arrive for so long, unless the peer has stopped its end too.
pub const LATE_PACKET_TIME: Duration = Duration::from_millis(500);
const MAX_SPARES: usize = 32;

#[derive(Default)]
pub struct RdmaOps {
    running: HashMap<Purpose, RdmaOp>,
    /// The operations with pieces to post, in turn, and those that may have ended.
    waiting: VecDeque<Purpose>,
    touched: Vec<Purpose>,
    spares: Vec<Spare>,
    /// Writes that a lane had in flight as it was stopped, with that lane and the time at which they may end.
    held: Vec<(u8, Instant, Purpose)>,
}

impl RdmaOps {
    pub fn take_spare(&mut self) -> Spare {
        self.spares.pop().unwrap_or_default()
    }

    pub fn start(&mut self, purpose: Purpose, op: RdmaOp) {
        self.running.insert(purpose, op);
        self.waiting.push_back(purpose);
    }

    pub fn contains(&self, purpose: Purpose) -> bool {
        self.running.contains_key(&purpose)
    }

    /// Takes an operation that has ended, with whether it has succeeded.
    pub fn take_ended(&mut self) -> Option<(Purpose, bool)> {
        while let Some(purpose) = self.touched.pop() {
            if self.running.get(&purpose).is_some_and(RdmaOp::has_ended) {
                let op = self.running.remove(&purpose)?;
                let (has_landed, spare) = (!op.has_failed, op.end());
                self.spares.extend((self.spares.len() < MAX_SPARES).then_some(spare));
                return Some((purpose, has_landed));
            }
        }
        None
    }

    pub(super) fn complete_piece(
        &mut self,
        purpose: Purpose,
        lane: u8,
        piece: &Piece,
        staged: Option<&[u8]>,
    ) {
        if let Some(op) = self.running.get_mut(&purpose) {
            op.complete_piece(lane, piece, staged);
            self.touched.extend(op.has_ended().then_some(purpose));
        }
    }

    /// Lets the writes end that can no longer be overtaken by their own old packets.
    pub(super) fn release_held(&mut self, is_safe: impl Fn(u8, Instant) -> bool) {
        for (.., purpose) in self.held.extract_if(.., |&mut (lane, until, _)| is_safe(lane, until)) {
            self.running.get_mut(&purpose).into_iter().for_each(RdmaOp::release);
            self.touched.push(purpose);
        }
    }

    /// Gives the pieces of a lane that has stopped to the others, except those of the operation that stopped it. True
    /// if any write is held.
    pub(super) fn take_back(
        &mut self,
        lane: u8,
        pieces: Vec<(Purpose, Piece)>,
        culprit: Option<Purpose>,
    ) -> bool {
        let mut by_op = HashMap::<_, Vec<_>>::default();
        pieces.into_iter().for_each(|(purpose, piece)| by_op.entry(purpose).or_default().push(piece));
        for (purpose, pieces) in by_op {
            let Some(op) = self.running.get_mut(&purpose) else { continue };
            op.take_back(lane, &pieces);
            if culprit == Some(purpose) {
                op.fail();
            }
            if op.hold() {
                self.held.push((lane, os::now() + LATE_PACKET_TIME, purpose));
            }
            self.waiting.push_back(purpose);
            self.touched.push(purpose);
        }
        !self.held.is_empty()
    }

    pub(super) fn revoke_all(&self) {
        self.running.values().for_each(RdmaOp::revoke);
    }
}

impl Verbs {
    /// Posts what the lanes have room for. True if more waits.
    pub fn issue(&mut self, context: &mut Context<'_>) -> bool {
        while let Some(&purpose) = self.ops.waiting.front() {
            let RdmaOps { running, waiting, touched, .. } = &mut self.ops;
            let Some(op) = running.get_mut(&purpose).filter(|op| op.is_waiting()) else {
                waiting.pop_front();
                continue;
            };
            let usable = self.lanes.iter().filter(|lane| op.is_open_to(lane.path.theirs.port));
            let loads = usable
                .filter_map(|lane| lane.if_up().map(|id| (lane, id, context.adapters().builder(id).load())));
            let (least, most) = QUEUED_BYTES;
            // The lane on which a stripe would arrive first. Waiting for it beats taking a slower one.
            let issued = match loads.min_by_key(|&(lane, _, load)| (load + least) * 1024 / lane.speed) {
                Some((lane, _, load)) if load >= (lane.speed * QUEUED_MICROS).clamp(least, most) => {
                    return true;
                }
                Some((lane, id, _)) => {
                    let before = op.issued / QUANTUM;
                    let issued =
                        op.issue(purpose, lane.number, lane.path.theirs.port, context.adapters().builder(id));
                    waiting.rotate_left(usize::from(op.issued / QUANTUM != before));
                    issued.map_err(|cause| (lane.number, cause))
                }
                None => {
                    op.fail();
                    Ok(Issue::LaneIsFull)
                }
            };
            match issued {
                Ok(Issue::Posted) => context.reactor.activity += 1,
                Ok(Issue::LaneIsFull) if !op.has_failed => return true,
                Ok(Issue::LaneIsFull) => {
                    touched.push(purpose);
                    context.maintain_at(os::now());
                }
                Err((number, cause)) => self.on_post_failed(number, &cause, context),
            }
        }
        false
    }

    /// Makes the adapters let go of an operation's buffer at once. That takes stopping the connections that use it.
    pub fn abandon(&mut self, purpose: Purpose, context: &mut Context<'_>) {
        self.ops.running.get(&purpose).inspect(|op| op.revoke());
        for lane in 0..MAX_LANES as u8 {
            if self.ops.running.get(&purpose).is_some_and(|op| op.touches_buffer(lane)) {
                self.lose_lane(lane, None, None, context);
            }
        }
        if let Some(op) = self.ops.running.get_mut(&purpose) {
            op.abandon();
            self.ops.touched.push(purpose);
            context.maintain_at(os::now());
        }
    }

    /// Registers memory with the device of each lane, and adds the remote keys by which the peer reaches it there.
    pub fn open_window(&mut self, window: &mut Window, pin: &Pin, ports: &[Port]) {
        for lane in self.lanes.iter_mut().filter(|lane| lane.has_worked || lane.connection().is_some()) {
            let port = lane.path.own.port;
            if window.remote_key(port).is_none()
                && let Ok(device) = ports[usize::from(port)].hardware.device()
                && let Some(keys) = pin.keys(&device, &mut lane.work)
            {
                window.remote_keys.push((port, keys.address, keys.remote));
            }
        }
    }
}
