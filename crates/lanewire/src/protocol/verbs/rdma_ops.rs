//! Deals a session's moves out to its lanes, and hands those that have ended back to their transfers.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::{Lane, Verbs};
use crate::{
    os,
    protocol::{Engine, timers::Timer},
    transport::verbs::{Issue, Piece, Pin, Purpose, RdmaOp},
    wire::verbs::{MAX_LANES, Window},
    wireup::Port,
};

/// A lane gets work for so many microseconds, within these bounds, so that messages do not wait long behind it.
const HORIZON: usize = 200;
const LOAD: (usize, usize) = (512 << 10, 4 << 20);
/// A move gives way to the next after this many bytes.
const QUANTUM: usize = 4 << 20;
/// The packets of a stopped lane may still arrive for so long, unless the peer has stopped its end too.
pub const LATE_PACKET_TIME: Duration = Duration::from_millis(500);
const MAX_SPARES: usize = 32;

impl Verbs {
    pub(super) fn start(&mut self, purpose: Purpose, moving: RdmaOp) {
        self.rdma_ops.insert(purpose, moving);
        self.waiting.push_back(purpose);
    }

    pub(super) fn land(&mut self, purpose: Purpose, lane: u8, piece: &Piece, staged: Option<&[u8]>) {
        if let Some(moving) = self.rdma_ops.get_mut(&purpose) {
            moving.land(lane, piece, staged);
            self.touched.extend(moving.has_ended().then_some(purpose));
        }
    }

    /// Lets the writes end that can no longer be overtaken by their own old packets.
    pub(super) fn release_held(&mut self, is_safe: impl Fn(u8, Instant) -> bool) {
        for (.., purpose) in self.held.extract_if(.., |&mut (lane, until, _)| is_safe(lane, until)) {
            self.rdma_ops.get_mut(&purpose).into_iter().for_each(RdmaOp::release);
            self.touched.push(purpose);
        }
    }

    /// Gives the pieces of a lane that has stopped to the others, except those of the move that stopped it.
    pub(super) fn take_back(&mut self, lane: u8, pieces: Vec<(Purpose, Piece)>, culprit: Option<Purpose>) {
        let mut by_rdma = HashMap::<_, Vec<_>>::default();
        pieces.into_iter().for_each(|(purpose, piece)| by_rdma.entry(purpose).or_default().push(piece));
        for (purpose, pieces) in by_rdma {
            let Some(moving) = self.rdma_ops.get_mut(&purpose) else { continue };
            moving.take_back(lane, &pieces);
            if culprit == Some(purpose) {
                moving.fail();
            }
            if moving.hold() {
                self.held.push((lane, os::now() + LATE_PACKET_TIME, purpose));
            }
            self.waiting.push_back(purpose);
            self.touched.push(purpose);
        }
        if culprit.is_some() {
            self.forget_windows();
        }
    }
}

impl Engine {
    /// Posts what the lanes have room for. True if more waits.
    #[inline]
    pub(in crate::protocol) fn issue_rdma(&mut self, slot: usize) -> bool {
        self.verbs(slot).is_some_and(|verbs| !verbs.waiting.is_empty()) && self.issue_waiting(slot)
    }

    fn issue_waiting(&mut self, slot: usize) -> bool {
        while let Some(Verbs { lanes, rdma_ops, waiting, touched, .. }) =
            self.peers[slot].session.verbs.as_deref_mut()
            && let Some(&purpose) = waiting.front()
        {
            let Some(moving) = rdma_ops.get_mut(&purpose).filter(|moving| moving.is_waiting()) else {
                waiting.pop_front();
                continue;
            };
            let usable = lanes.iter().filter(|lane| moving.is_open_to(lane.path.theirs.port));
            let loads =
                usable.filter_map(|lane| lane.if_up().map(|id| (lane, id, self.adapters.builder(id).load())));
            // The lane on which a stripe would arrive first. Waiting for it beats taking a slower one.
            let issued = match loads.min_by_key(|&(lane, _, load)| (load + LOAD.0) * 1024 / lane.speed) {
                Some((lane, _, load)) if load >= (lane.speed * HORIZON).clamp(LOAD.0, LOAD.1) => return true,
                Some((lane, id, _)) => {
                    let before = moving.issued / QUANTUM;
                    let issued =
                        moving.issue(purpose, lane.number, lane.path.theirs.port, self.adapters.builder(id));
                    waiting.rotate_left(usize::from(moving.issued / QUANTUM != before));
                    issued.map_err(|cause| (lane.number, cause))
                }
                None => {
                    moving.fail();
                    Ok(Issue::LaneIsFull)
                }
            };
            match issued {
                Ok(Issue::Posted) => self.activity += 1,
                Ok(Issue::LaneIsFull) if !moving.has_failed => return true,
                Ok(Issue::LaneIsFull) => {
                    touched.push(purpose);
                    self.timers.add(os::now(), Timer::Verbs(slot));
                }
                Err((number, cause)) => self.on_post_failed(slot, number, &cause),
            }
        }
        false
    }

    /// Ends the transfers whose moves have ended, or lets them go on as frames.
    pub(super) fn complete_rdma(&mut self, slot: usize) {
        while let Some(verbs) = self.verbs(slot)
            && let Some(purpose) = verbs.touched.pop()
        {
            if !verbs.rdma_ops.get(&purpose).is_some_and(RdmaOp::has_ended) {
                continue;
            }
            let Some(moving) = verbs.rdma_ops.remove(&purpose) else { continue };
            let (has_landed, spare) = (!moving.has_failed, moving.end());
            verbs.spares.extend((verbs.spares.len() < MAX_SPARES).then_some(spare));
            self.activity += 1;
            self.schedule_pump(slot);
            match purpose {
                Purpose::Access(id) => self.on_access_rdma_done(slot, id, has_landed),
                Purpose::ReadOffer(id) => self.on_rendezvous_read(slot, id, has_landed),
            }
        }
    }

    /// Makes the adapters let go of a move's buffer at once. That takes stopping the connections which are using it.
    pub(super) fn abandon_rdma(&mut self, slot: usize, purpose: Purpose) {
        self.verbs(slot).and_then(|verbs| verbs.rdma_ops.get(&purpose)).inspect(|moving| moving.revoke());
        for lane in 0..MAX_LANES as u8 {
            if self
                .verbs(slot)
                .and_then(|verbs| verbs.rdma_ops.get(&purpose))
                .is_some_and(|moving| moving.touches_buffer(lane))
            {
                self.lose_lane(slot, lane, None, None);
            }
        }
        if let Some(verbs) = self.verbs(slot)
            && let Some(moving) = verbs.rdma_ops.get_mut(&purpose)
        {
            moving.abandon();
            verbs.touched.push(purpose);
            self.timers.add(os::now(), Timer::Verbs(slot));
        }
    }
}

/// Registers memory with the device of each of a session's lanes, and says how the peer reaches it there.
pub(super) fn open_window(lanes: &mut [Lane], ports: &[Port], pin: &Pin, rights: u8) -> Window {
    let mut window =
        Window { len: pin.len as u64, rights, address_low_byte: pin.start as u8, remote_keys: Vec::new() };
    for lane in lanes.iter_mut().filter(|lane| lane.has_worked || lane.connection().is_some()) {
        let port = lane.path.own.port;
        if window.remote_key(port).is_none()
            && let Ok(device) = ports[usize::from(port)].hardware.device()
            && let Some(keys) = pin.keys(&device, &mut lane.work)
        {
            window.remote_keys.push((port, keys.address, keys.remote));
        }
    }
    window
}
