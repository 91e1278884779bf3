//! How a call gets its reply. It ends only after the handlers of the peer's earlier messages, unless those are paused.

use super::{Entry, PeerInboxes, cancellations::on_reply_to_cancelled};
use crate::{
    error::{Error, ErrorKind, Result},
    memory::Held,
    protocol::{
        core::Core,
        ops::{OpId, Phase},
        receive::{Inbound, Owner},
        send::Outbound,
    },
    wire::{
        Malformed,
        frame::{Args, FramePayload, Mode, Reason},
    },
};

impl PeerInboxes {
    pub fn on_reply(
        &mut self,
        core: &mut Core,
        (inbound, outbound): (&mut Inbound, &mut Outbound),
        call: OpId,
        outcome: Result<Args, Reason>,
        payload: FramePayload<'_>,
    ) -> Result<(), Malformed> {
        let slot = inbound.slot();
        let (source, len, limit) = (core.peers[slot].endpoint, payload.len(), core.config().max_allocation.0);
        // A call that timed out or was abandoned may still be answered.
        let op = match core.ops.get(call) {
            Some(op) if op.phase == Phase::Calling && op.status.source == source && op.arrival == 0 => {
                Some(op)
            }
            _ => on_reply_to_cancelled(core, slot, call),
        };
        let (is_awaited, handler, request) = op.map_or((false, 0, 0), |op| {
            (op.extra().args, op.status.len, op.arrival, op.order) = (outcome.unwrap_or_default(), len, 1, 0);
            (true, op.status.channel, std::mem::take(&mut op.transfer))
        });
        if request != 0 {
            outbound.retire(core, request);
        }
        let too_long = || {
            let text =
                format!("cannot allocate {len} bytes for a reply (LANEWIRE_MAX_ALLOCATION is {limit})");
            Error::new(ErrorKind::Limit, text).with_peer(source)
        };
        let result = match (payload, outcome) {
            (FramePayload::Transfer { mode: Mode::Pushed, id, .. }, _) => {
                if let Some(transfer) = inbound.expect(core, id, len, Mode::Pushed, Owner::Nobody)?
                    && is_awaited
                    && len <= limit
                    && transfer.allocate()
                {
                    transfer.owner = Owner::Reply(call);
                    self.queue_reply(core, slot, call);
                    return Ok(());
                }
                Err(too_long())
            }
            (FramePayload::Transfer { .. }, _) => return Err(Malformed("a reply was announced")),
            (FramePayload::Whole(_), Err(reason)) => Err(core.refusal(slot, reason, handler)),
            (FramePayload::Whole(bytes), Ok(_)) => {
                core.peers[slot].counters.count_received(1, len);
                Held::copy_of(bytes).ok_or_else(too_long)
            }
        };
        if is_awaited {
            if core.peers[slot].queued_messages != 0 {
                self.queue_reply(core, slot, call);
            }
            self.settle_reply(core, slot, call, result);
        }
        Ok(())
    }

    fn queue_reply(&mut self, core: &mut Core, slot: usize, call: OpId) {
        let inbox = &mut self.inboxes[slot];
        if !inbox.is_paused {
            inbox.push(&mut core.peers[slot], Entry::Reply(call));
            (inbox.has_new_replies, core.ops[call.index()].order) = (true, 1);
        }
    }

    pub(super) fn settle_reply(&mut self, core: &mut Core, slot: usize, call: OpId, result: Result<Held>) {
        if core.peers[slot].queued_messages != 0 {
            self.make_ready(core, slot);
        }
        let Some(op) = core.ops.get(call).filter(|op| op.phase == Phase::Calling) else { return };
        (op.phase, op.arrival) = (Phase::Answered, 0);
        match result {
            Ok(bytes) => op.extra().payload = bytes,
            Err(error) => op.extra().error = Some(error),
        }
        if op.order == 0 || self.inboxes[slot].is_paused {
            core.complete(call.index());
        }
    }
}
