//! Delivering completed sends as the process exits.
//!
//! Unlike closing, this says no goodbye, so peers find the process lost, and it waits for no operation that has not
//! completed. An engine with no undelivered sends only keeps its peers from reaching its buffers.

use std::{
    collections::BTreeSet,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use super::Engine;
use crate::{
    error::{Error, ErrorKind},
    link::{self, NoHandlers},
    message::Endpoint,
    os,
    protocol::{
        ops::{Op, Phase},
        receive::Owner,
    },
    wire::frame::Reason,
};

/// How often peers are asked whether unfinished messages still hold completed ones back.
const ASKING_INTERVAL: Duration = Duration::from_millis(100);

/// What one engine keeps between the turns of an exit.
#[derive(Default)]
pub struct Exit {
    /// The workers of this process, which need no delivery, as they end with it.
    local: Arc<BTreeSet<u64>>,
    /// The peers that have had undelivered sends during this exit.
    awaited_peers: foldhash::HashSet<Endpoint>,
    asked_at: Option<Instant>,
    losses: Vec<Error>,
}

impl Exit {
    pub fn new(local: Arc<BTreeSet<u64>>) -> Self {
        Self { local, ..Self::default() }
    }

    fn remote_slots(&self, engine: &Engine) -> Vec<usize> {
        let remote = engine.core.peers.iter().filter(|(_, peer)| !self.local.contains(&peer.link.worker()));
        remote.map(|(slot, _)| slot).collect()
    }

    /// Whether a completed send would be lost if the process ended now.
    pub fn has_undelivered_sends(&mut self, engine: &mut Engine) -> bool {
        for slot in engine.core.slots() {
            engine.outbound[slot].recall_offers(&mut engine.core);
            engine.inbound[slot].stop_all_sharing(&mut engine.core);
        }
        let mut slots = self.remote_slots(engine);
        slots.retain(|&slot| engine.outbound[slot].has_undelivered(&mut engine.core));
        self.awaited_peers.extend(slots.iter().map(|&slot| engine.core.peers[slot].endpoint));
        !slots.is_empty()
    }

    /// Makes the links readable again after a handler has called `exit`.
    ///
    /// # Safety
    /// The calls of this engine that are under way must be in user code, and must never go on.
    #[allow(unsafe_code)]
    pub unsafe fn take_back_inlets(engine: &mut Engine) {
        // SAFETY: the caller promises the same.
        engine.core.slots().into_iter().for_each(|slot| unsafe { link::take_back_inlet(engine, slot) });
    }

    /// A turn that runs no user code. True if anything happened.
    pub fn take_turn(&mut self, engine: &mut Engine) -> bool {
        if self.asked_at.is_none() {
            self.release_raw_buffers(engine);
        }
        link::leave_interrupted_lanes(engine);
        if self.asked_at.is_none_or(|at| os::now() - at >= ASKING_INTERVAL) {
            self.asked_at = Some(os::now());
            for slot in engine.core.slots() {
                engine.outbound[slot].ask_about_gaps(&mut engine.core);
                // No receive will match these announcements, and their sender may be blocked on them before it receives.
                engine.inbound[slot]
                    .ids()
                    .into_iter()
                    .for_each(|id| engine.decline(slot, id, Reason::Exiting));
            }
        }
        engine.progress(&mut NoHandlers) | engine.progress_without_handlers()
    }

    /// The buffers of raw calls may have lain on the stack of `main`, or have been freed by a destructor, so they are
    /// neither read nor written. The same holds for raw regions. A span does not say which region it lies in, so with any
    /// raw one all count as raw. All other buffers are owned by their requests, or borrowed by a call that has not
    /// returned.
    fn release_raw_buffers(&mut self, engine: &mut Engine) {
        let (has_raw_regions, cause) =
            (engine.core.regions.revoke_raw(), Error::new(ErrorKind::Closed, "the process exits"));
        for slot in engine.core.slots() {
            if !engine.outbound[slot].release_raw_buffers(
                &mut engine.core,
                has_raw_regions,
                &cause,
                &mut self.losses,
            ) {
                engine.end(slot, cause.clone(), false);
            }
        }
        let is_raw = |op: &Op| {
            let has_sink =
                matches!(op.phase, Phase::Posted | Phase::Receiving | Phase::Fetching | Phase::Done);
            op.is_raw() || has_raw_regions && has_sink && op.sink.kind().is_region()
        };
        for index in engine.core.ops.indexes() {
            let op = &mut engine.core.ops[index];
            let (slot, id) = (op.status.source.slot(), op.transfer);
            match op.phase {
                // Giving its message back would copy that.
                Phase::Done if is_raw(op) => op.arrival = 0,
                // Withdrawing it would copy what has landed.
                Phase::Receiving if is_raw(op) => {
                    engine.inbound[slot]
                        .redirect(&mut engine.core, id)
                        .into_iter()
                        .for_each(|it| it.discard(Owner::Nobody));
                    engine.core.fail(index, cause.clone());
                }
                _ => {}
            }
        }
        engine.fail_all(&cause, |op| is_raw(op) && !matches!(op.phase, Phase::Free | Phase::Done));
        // These come last, as a plan that is withdrawn gives its messages back, and a raw receive must not get one.
        engine.fail_all(&cause, |op| has_raw_regions && matches!(op.phase, Phase::Running | Phase::Copying));
    }

    /// Why completed sends have not arrived, once the exit waits no longer.
    pub fn losses(&mut self, engine: &mut Engine) -> Vec<Error> {
        for slot in self.remote_slots(engine) {
            let core = &mut engine.core;
            if engine.outbound[slot].has_undelivered(core) {
                self.losses.push(core.close_timed_out(slot, engine.outbound[slot].is_held_by_device()));
            } else if engine.sessions.is_pinned(slot)
                || self.awaited_peers.contains(&core.peers[slot].endpoint)
            {
                self.losses.extend(engine.sessions.loss(core, slot));
                engine.sessions.forget_loss(slot);
            }
        }
        mem::take(&mut self.losses)
    }
}
