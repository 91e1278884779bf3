//! Reads the adapters' completions.

use crate::{
    os::verbs::{Completion, Failure},
    protocol::{Engine, Host, intake::ReadActivity},
    transport::verbs::{MAX_BACKLOG, Outcome, Purpose},
    wire::verbs::cut_send,
};

/// The most polls of one adapter in a turn.
const POLLS_PER_TURN: usize = 8;

impl Engine {
    pub(in crate::protocol) fn drain_adapters(&mut self, host: &mut impl Host) -> ReadActivity {
        let mut activity = ReadActivity::Nothing;
        for adapter in 0..self.adapters.len() {
            let Some(mut inbox) = self.adapters.take_inbox(adapter) else { continue };
            for _ in 0..POLLS_PER_TURN {
                if !inbox.poll() {
                    break;
                }
                for (completion, received) in inbox.polled() {
                    activity = activity.max(self.on_completion(adapter, completion, received, host));
                }
                if self.schedule.has_message {
                    break;
                }
            }
            self.adapters.return_inbox(adapter, inbox);
        }
        activity
    }

    /// Makes the adapters' descriptors quiet until the next completion. A busy worker leaves them readable, which costs
    /// it no interrupts, and keeps the service thread watching.
    pub(in crate::protocol) fn arm_adapters(&mut self, host: &mut impl Host) {
        self.adapters.rearm();
        // Completions that came before make no event.
        self.drain_adapters_whole(host);
    }

    /// Takes all completions that have come, and ends even while more keep coming.
    pub(in crate::protocol) fn drain_adapters_whole(&mut self, host: &mut impl Host) {
        for _ in 0..MAX_BACKLOG {
            if self.drain_adapters(host) == ReadActivity::Nothing {
                break;
            }
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn on_completion(
        &mut self,
        adapter: usize,
        completion: &Completion,
        received: Option<&[u8]>,
        host: &mut impl Host,
    ) -> ReadActivity {
        let (peers, mut has_landed) = (&mut self.peers, false);
        let booked =
            self.adapters.complete(adapter, completion, received, |(slot, lane), purpose, piece, staged| {
                if let Some(verbs) = &mut peers[slot].session.verbs {
                    verbs.land(purpose, lane, piece, staged);
                    has_landed = true;
                }
            });
        let Some(((slot, lane), outcome)) = booked else { return ReadActivity::Control };
        if let Outcome::Failed(failure, purpose) = outcome {
            self.on_failure(slot, lane, failure, purpose, self.adapters.describe(adapter, completion));
            return ReadActivity::Control;
        }
        self.confirm_lane(slot, lane);
        if has_landed {
            self.activity += 1;
            self.complete_rdma(slot);
            return ReadActivity::Data;
        }
        match received.map(cut_send) {
            Some(Ok((position, bytes))) if !bytes.is_empty() => {
                self.take_sent_part(slot, position, bytes, host)
            }
            Some(Err(violation)) => {
                self.report(slot, violation.into());
                ReadActivity::Control
            }
            _ => ReadActivity::Control,
        }
    }

    #[cold]
    fn on_failure(
        &mut self,
        slot: usize,
        lane: u8,
        failure: Failure,
        purpose: Option<Purpose>,
        status: String,
    ) {
        let reason = match failure {
            // A key was revoked or a send withdrawn, which costs both ends their connection.
            Failure::Refused if purpose.is_some() => None,
            Failure::Flushed => None,
            Failure::Unanswered => Some(format!(
                "the other port does not answer ({status}); check the cables, and that both sides have the right LANEWIRE_GID_INDEX and LANEWIRE_PARTITION"
            )),
            Failure::Refused | Failure::Other => Some(format!("a request failed ({status})")),
        };
        self.lose_lane(slot, lane, reason, purpose.filter(|_| failure == Failure::Refused));
    }
}
