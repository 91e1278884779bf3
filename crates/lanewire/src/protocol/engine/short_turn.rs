//! The turn of a worker that has nothing to do but read one polled link.
//!
//! A full turn that leaves no other work allows short ones, until anything [requires](link::Reactor::require_full_turn)
//! a full one again. A short turn gives the link's messages straight to the posted receives or to the handlers, each
//! kind in a loop of its own that is small enough to run in registers. At the first frame that no loop takes, it goes
//! on as a full turn does.

use super::{Delivery, Engine, Host, handlers};
use crate::{
    link::{self, Consumed, Next},
    message::Status,
    protocol::{active::ActivePayload, core::Core},
    wire::{
        frame::{Invocation, Kind},
        trace,
    },
};

impl Engine {
    /// For the end of a full turn.
    #[inline(always)]
    pub(super) fn allow_short_turns(&mut self) {
        let sole = self.idle_but_for_link();
        self.core.reactor.allow_short_turns(sole);
    }

    /// The slot of the only polled link, if reading it is all that a turn would do.
    #[inline(always)]
    fn idle_but_for_link(&self) -> Option<usize> {
        self.core.reactor.sole_link().filter(|_| !self.active.has_work() && !self.core.has_tasks())
    }

    /// The slot for [`take_short_turn`](Self::take_short_turn), if a short turn is enough.
    #[inline(always)]
    pub fn plan_short_turn(&mut self) -> Option<usize> {
        let slot = self.core.reactor.plan_short_turn()?;
        debug_assert_eq!(self.idle_but_for_link(), Some(slot));
        Some(slot)
    }

    /// Names the newest receive, if any is posted and no completion waits to be taken.
    #[inline(always)]
    pub fn awaited_receive(&self) -> Option<u64> {
        (!self.tagged.posted().is_empty() && !self.core.ops.has_finished())
            .then(|| self.tagged.last_receive())
    }

    /// Says whether anything happened. If the link has no frame, it is checked up to `spins` more times.
    #[inline(always)]
    pub fn take_short_turn(&mut self, slot: usize, host: &mut impl Host, spins: u32) -> bool {
        if self.tagged.posted().is_empty() {
            self.run_short_messages(slot, host, spins)
        } else {
            self.fill_in_order(slot, host, spins)
        }
    }

    /// For short messages that come in the order of their receives.
    #[inline(never)]
    fn fill_in_order(&mut self, slot: usize, host: &mut impl Host, spins: u32) -> bool {
        if self.tagged.posted().is_indexed() || trace::is_on() {
            return self.fill_any(slot, host, spins, false);
        }
        self.guarded(
            #[inline(always)]
            |engine| match engine.fill_receives::<true>(slot, spins) {
                (has_moved, false) => has_moved,
                (has_moved, true) => engine.go_on(slot, host, has_moved),
            },
        )
    }

    /// Chooses the loop for a frame that [`fill_in_order`](Self::fill_in_order) has left.
    #[inline(never)]
    fn go_on(&mut self, slot: usize, host: &mut impl Host, has_moved: bool) -> bool {
        match self.core.peers[slot].link.next_head() {
            Some(head) if head.is_whole(Kind::Tagged) => self.fill_any(slot, host, 0, has_moved),
            Some(head) if head.is_whole(Kind::Active) => has_moved | self.run_short_messages(slot, host, 0),
            _ => self.read_rest(slot, host, has_moved),
        }
    }

    /// For messages of any length that fits a frame, and for receives of any kind.
    #[inline(never)]
    fn fill_any(&mut self, slot: usize, host: &mut impl Host, spins: u32, has_moved: bool) -> bool {
        self.guarded(
            #[inline(always)]
            |engine| match engine.fill_receives::<false>(slot, spins) {
                (has_filled, false) => has_moved | has_filled,
                (has_filled, true) => engine.read_rest(slot, host, has_moved | has_filled),
            },
        )
    }

    /// Fills receives until none is posted. Says whether it filled any, and whether it met a frame that it cannot take.
    #[inline(always)]
    fn fill_receives<const IN_ORDER: bool>(&mut self, slot: usize, spins: u32) -> (bool, bool) {
        let (Core { peers, ops, reactor, notices, budget, .. }, tagged) = (&mut self.core, &mut self.tagged);
        reactor.begin_turn();
        let (peer, mut consumed) = (&mut peers[slot], Consumed::default());
        let source = peer.endpoint;
        let is_left = peer.link.take_frames::<IN_ORDER>(
            spins,
            &mut consumed,
            #[inline(always)]
            |frame| {
                let Some(status) = frame.whole_tagged(source) else { return Next::Leave };
                let is_filled = if IN_ORDER && frame.words.len() == 8 {
                    // Stating that there is no user data lets the compiler drop the code for it.
                    tagged.fill_oldest(ops, Status { data: 0, has_data: 0, ..status }, frame.payload)
                } else if IN_ORDER {
                    tagged.fill_oldest(ops, status, frame.payload)
                } else {
                    !trace::is_on() && tagged.fill(ops, (&mut reactor.timers, notices), status, frame.payload)
                };
                match is_filled {
                    false => Next::Leave,
                    true if tagged.posted().is_empty() => Next::Stop,
                    true => Next::Continue,
                }
            },
        );
        if consumed.is_empty() {
            if !is_left {
                reactor.count_idle_spins(spins + 1);
            }
            return (false, is_left);
        }
        budget.count(peer, reactor, consumed);
        if peer.grant.is_low() {
            self.renew_grant(slot);
        }
        (true, is_left)
    }

    /// Runs the handlers of short active messages. Each message is copied out and released first, so the link stays
    /// whole while its handler runs.
    #[inline(never)]
    fn run_short_messages<H: Host>(&mut self, slot: usize, host: &mut H, mut spins: u32) -> bool {
        self.guarded(
            #[inline(always)]
            |engine| {
                engine.core.reactor.begin_turn();
                let (mut invocation, mut bytes) = (Invocation::EMPTY, [0; link::SHORT_PAYLOAD]);
                let mut consumed = Consumed::default();
                let (peer, is_left) = loop {
                    let peer = &mut engine.core.peers[slot];
                    let (source, backlog) = (peer.endpoint, peer.backlog());
                    if consumed.messages == link::FRAMES_PER_TURN {
                        break (peer, false);
                    }
                    let Some(oldest) = peer.link.await_oldest(spins) else { break (peer, false) };
                    let len = oldest.take::<true, _>(
                        #[inline(always)]
                        |frame| {
                            if !(frame.whole_active(&mut invocation)
                                && handlers::may_run(&engine.active, slot, backlog, host)
                                && !trace::is_on())
                            {
                                return None;
                            }
                            frame.payload.copy_into(&mut bytes);
                            Some(frame.payload.len())
                        },
                    );
                    let Some(len) = len else { break (peer, true) };
                    consumed.add(len);
                    let payload = ActivePayload::Copied(&bytes[..len]);
                    handlers::run(engine, Delivery { source, invocation: &invocation, payload }, host);
                    spins = 0;
                };
                let has_moved = !consumed.is_empty();
                if has_moved {
                    engine.core.budget.book(peer, &mut engine.core.reactor, consumed);
                } else if !is_left {
                    engine.core.reactor.count_idle_spins(spins + 1);
                    return false;
                }
                if is_left {
                    engine.read_rest(slot, host, has_moved)
                } else {
                    engine.core.reactor.allows_short_turns() || engine.end_busy_turn(host)
                }
            },
        )
    }

    /// The rest of a turn, from a frame that no loop here takes.
    #[inline(never)]
    fn read_rest(&mut self, slot: usize, host: &mut impl Host, has_moved: bool) -> bool {
        let before = self.activity_before(has_moved);
        link::read_polled(self, slot, host, Some(before));
        self.end_turn(host, before)
    }

    #[inline(never)]
    fn end_busy_turn(&mut self, host: &mut impl Host) -> bool {
        self.end_turn(host, self.activity_before(true))
    }

    /// Stands for the activity at the turn's start, of which only a change matters.
    #[inline(always)]
    fn activity_before(&self, has_moved: bool) -> u64 {
        self.core.reactor.activity().wrapping_sub(has_moved.into())
    }
}
