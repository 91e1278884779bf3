//! Gives each frame to the part of the engine that it concerns.

use std::mem;

use super::{Engine, Host, OpId};
use crate::{
    link::{Consumed, FrameOutcome, Sink},
    message::Endpoint,
    wire::{
        Malformed,
        frame::{DecodedFrame, Frame, FramePayload, Invocation, Kind, Reason},
        trace,
    },
};

impl<H: Host> Sink<H> for Engine {
    #[inline(always)]
    fn consume(&mut self, source: Endpoint, frame: Frame<'_>, host: &mut H) -> bool {
        let mut invocation;
        !trace::is_on()
            && match frame.whole_tagged(source) {
                Some(status) => self.fill_oldest_receive(status, frame.payload),
                None => {
                    invocation = Invocation::default();
                    frame.whole_active(&mut invocation)
                        && self.run_in_place(source, &invocation, frame.payload, host)
                }
            }
    }

    #[inline(always)]
    fn on_frame(
        &mut self,
        source: Endpoint,
        frame: Frame<'_>,
        host: &mut H,
        consumed: &mut Consumed,
        may_wait: bool,
    ) -> Result<FrameOutcome, Malformed> {
        if self.consume(source, frame, host) {
            consumed.add(frame.payload.len());
            return Ok(FrameOutcome::Taken);
        }
        let outcome = match frame.whole_tagged(source) {
            Some(status) if self.on_whole_tagged(source.slot(), status, frame.payload, may_wait)? => {
                FrameOutcome::Taken
            }
            Some(_) => FrameOutcome::Left,
            None => {
                // This frame may be a request for credit, so the accounts must be up to date.
                self.book_consumed(source.slot(), mem::take(consumed));
                self.on_other_frame(source, frame, host, may_wait)?
            }
        };
        if outcome != FrameOutcome::Left {
            trace::received(source, frame);
            self.reactor.activity += 1;
        }
        Ok(outcome)
    }
}

impl Engine {
    #[inline(never)]
    fn on_other_frame(
        &mut self,
        source: Endpoint,
        frame: Frame<'_>,
        host: &mut impl Host,
        may_wait: bool,
    ) -> Result<FrameOutcome, Malformed> {
        let slot = source.slot();
        match frame.decode(source)? {
            DecodedFrame::Chunk { id, offset, bytes } => self.take_chunk(slot, id, offset, bytes)?,
            DecodedFrame::Tagged(status, FramePayload::Transfer { mode, id, .. }) => {
                if !self.on_tagged_transfer(slot, status, mode, id, may_wait)? {
                    return Ok(FrameOutcome::Left);
                }
            }
            DecodedFrame::Active(invocation, FramePayload::Transfer { mode, id, len }) => {
                self.on_active_transfer(slot, invocation, mode, id, len)?
            }
            DecodedFrame::Active(invocation, FramePayload::Whole(payload)) => {
                self.on_whole_active(source, &invocation, payload, host)?
            }
            DecodedFrame::Tagged(..) => {
                return Err(Malformed("a message changed while it was read"));
            }
            DecodedFrame::Reply { call, outcome, frame_payload } => {
                self.on_reply(slot, OpId(call), outcome, frame_payload)?
            }
            DecodedFrame::Put(access, frame_payload) => self.on_put(slot, &access, frame_payload)?,
            DecodedFrame::Get(access, operands) => self.on_get(slot, &access, operands)?,
            DecodedFrame::Answer { get, refusal, frame_payload } => {
                self.on_answer(slot, OpId(get), refusal, frame_payload)?
            }
            DecodedFrame::Shape(frame_payload) => self.on_shape(slot, frame_payload)?,
            DecodedFrame::Accept { id, len } => self.on_accept(slot, id, len),
            DecodedFrame::Decline { id, reason } => self.on_decline(slot, id, reason),
            DecodedFrame::Cancel { id: 0 } => self.on_sender_exiting(slot),
            DecodedFrame::Cancel { id } => self.decline(slot, id, Reason::Cancelled),
            DecodedFrame::Abort { id } => self.give_up(slot, id),
            DecodedFrame::Confirm { id } => {
                self.send_control(slot, Kind::Done, [id, 0]);
                return Ok(FrameOutcome::Confirmed);
            }
            DecodedFrame::Done { id } => self.on_done(slot, id),
            DecodedFrame::Credit { bytes } => self.on_credit(slot, bytes),
            DecodedFrame::CreditRequest { bytes } => self.on_credit_request(slot, bytes),
            DecodedFrame::Ack { position } => self.peers[slot].link.on_ack(position, &mut self.reactor)?,
            DecodedFrame::Open { key } => self.on_window_request(slot, key)?,
            DecodedFrame::Window { key, window } => self.on_window(slot, key, window)?,
            DecodedFrame::ReadOffer { id, window } => self.on_read_offer(slot, id, window)?,
            DecodedFrame::Resend { id } => self.on_resend(slot, id),
            DecodedFrame::Quota { change, amount } => self.on_quota(slot, change, amount as usize),
            DecodedFrame::Goodbye { taken } => {
                self.peers[slot].taken = taken;
                self.peers[slot].link.on_goodbye_received(taken, &mut self.reactor);
                self.confirm_taken(slot, taken);
                return Ok(FrameOutcome::Last);
            }
        }
        Ok(FrameOutcome::Taken)
    }
}
