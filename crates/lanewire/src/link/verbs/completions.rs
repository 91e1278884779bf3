//! Reads the adapters' completion queues, and their devices' events.

use super::trials::ADVICE;
use crate::{
    link::{
        Protocol, Sink,
        stream::{ReadActivity, with_reader},
    },
    os::verbs::{Completion, Failure},
    transport::verbs::{MAX_BACKLOG, Outcome, Purpose},
};

/// The most polls of one adapter in a turn.
const POLLS_PER_TURN: usize = 8;

pub fn drain<H, P: Protocol + Sink<H>>(protocol: &mut P, handlers: &mut H) -> ReadActivity {
    let mut activity = ReadActivity::Nothing;
    for adapter in protocol.reactor().network.adapters.indices() {
        let Some(mut reader) = protocol.reactor().network.adapters.take_reader(adapter) else { continue };
        for _ in 0..POLLS_PER_TURN {
            if !protocol.reactor().network.adapters.poll(adapter, &mut reader) {
                break;
            }
            for (completion, received) in reader.polled() {
                activity = activity.max(on_completion(protocol, adapter, completion, received, handlers));
            }
            protocol.reactor().network.adapters.return_credit(adapter);
            if protocol.reactor().has_message {
                break;
            }
        }
        protocol.reactor().network.adapters.return_reader(adapter, reader);
    }
    activity
}

/// Makes the completion channels quiet until the next completion. A busy worker leaves them readable, which costs it
/// no interrupts, and keeps the service thread watching.
pub fn arm<H, P: Protocol + Sink<H>>(protocol: &mut P, handlers: &mut H) {
    protocol.reactor().network.adapters.rearm();
    // Completions that came before make no event.
    drain_whole(protocol, handlers);
}

/// Takes all completions that have come, and ends even while more keep coming.
pub fn drain_whole<H, P: Protocol + Sink<H>>(protocol: &mut P, handlers: &mut H) {
    for _ in 0..MAX_BACKLOG {
        if drain(protocol, handlers) == ReadActivity::Nothing {
            break;
        }
    }
}

/// Reads the devices' events, and gives up all that the worker has on a device that has failed.
#[cold]
pub fn on_device_events(protocol: &mut impl Protocol) {
    while let Some((adapter, reason, owners)) = protocol.reactor().network.adapters.find_failed() {
        for (slot, lane) in owners {
            if let Some(mut rdma) = protocol.find(slot).and_then(|(link, reactor)| link.rdma(reactor)) {
                rdma.lose_lane(lane, Some(reason.clone()), None);
            }
        }
        let reactor = protocol.reactor();
        reactor.network.adapters.remove(adapter, &reactor.poller);
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn on_completion<H, P: Protocol + Sink<H>>(
    protocol: &mut P,
    adapter: usize,
    completion: &Completion,
    received: Option<&[u8]>,
    handlers: &mut H,
) -> ReadActivity {
    let ((reactor, peers), mut succeeded) = (protocol.parts(), false);
    let adapters = &mut reactor.network.adapters;
    let booked = adapters.complete(adapter, completion, received, |(slot, lane), purpose, piece, staged| {
        if let Some(verbs) = peers[slot].as_mut().stream_mut().and_then(|stream| stream.verbs.as_mut()) {
            match purpose {
                Purpose::OwnOffer(id) => verbs.offers.on_completion(id, lane),
                _ => verbs.ops.complete_piece(purpose, lane, piece, staged),
            }
            succeeded = true;
        }
    });
    let Some(((slot, lane), outcome)) = booked else { return ReadActivity::Control };
    let Some(mut rdma) = peers.get_mut(slot).and_then(|peer| peer.as_mut().rdma(reactor)) else {
        return ReadActivity::Control;
    };
    if let Outcome::Failed((failure, purpose)) = outcome {
        let status = rdma.reactor.network.adapters.describe(adapter, completion);
        let of_device = rdma.reactor.network.adapters.failure(adapter);
        // Adapters differ in the status that they give a window's request.
        let is_of_window = failure == Failure::Other && matches!(purpose, Some(Purpose::OwnOffer(_)));
        let failure = if is_of_window { Failure::Refused } else { failure };
        let reason = of_device.or_else(|| explain_failure(failure, purpose.is_some(), &status));
        if failure != Failure::Unanswered || !rdma.lower_mtu(lane) {
            rdma.lose_lane(lane, reason, purpose.filter(|_| failure == Failure::Refused));
        }
        return ReadActivity::Control;
    }
    rdma.reactor.activity +=
        u64::from(succeeded || rdma.verbs.awaits_adapter || rdma.writer.outbox.unsent() != 0);
    if rdma.confirm_lane(lane, received.is_some()) | succeeded {
        protocol.on_rdma_progress(slot);
    }
    match outcome {
        _ if succeeded => ReadActivity::Data,
        Outcome::Received(Ok((position, bytes))) if !bytes.is_empty() => {
            with_reader(protocol, slot, handlers, |reading, _| {
                reading.take_part(position, bytes);
                ReadActivity::Data
            })
        }
        Outcome::Received(Err(violation)) => {
            protocol.reactor().report(slot, violation);
            ReadActivity::Control
        }
        _ => ReadActivity::Control,
    }
}

/// `None` if the path is sound.
#[cold]
fn explain_failure(failure: Failure, is_rdma_op: bool, status: &str) -> Option<String> {
    match failure {
        // A key was revoked or a send withdrawn, which costs both ends their connection.
        Failure::Refused if is_rdma_op => None,
        Failure::Flushed => None,
        Failure::Unanswered => Some(format!("the other port does not answer ({status}); {ADVICE}")),
        Failure::Refused | Failure::Other => Some(format!("a request failed ({status})")),
    }
}
