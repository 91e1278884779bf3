//! Reads the adapters' completion queues.

use crate::{
    link::{
        Protocol, Sink,
        stream::{ReadActivity, with_reader},
    },
    os::verbs::{Completion, Failure},
    transport::verbs::MAX_BACKLOG,
    wire::verbs::cut_send,
};

/// The most polls of one adapter in a turn.
const POLLS_PER_TURN: usize = 8;

pub fn drain<H, P: Protocol + Sink<H>>(protocol: &mut P, handlers: &mut H) -> ReadActivity {
    let mut activity = ReadActivity::Nothing;
    for adapter in 0..protocol.reactor().network.adapters.len() {
        let Some(mut reader) = protocol.reactor().network.adapters.take_reader(adapter) else { continue };
        for _ in 0..POLLS_PER_TURN {
            if !reader.poll() {
                break;
            }
            for (completion, received) in reader.polled() {
                activity = activity.max(on_completion(protocol, adapter, completion, received, handlers));
            }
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
            verbs.ops.complete_piece(purpose, lane, piece, staged);
            succeeded = true;
        }
    });
    let Some(((slot, lane), fault)) = booked else { return ReadActivity::Control };
    let Some(mut rdma) = peers.get_mut(slot).and_then(|peer| peer.as_mut().rdma(reactor)) else {
        return ReadActivity::Control;
    };
    if let Some((failure, purpose)) = fault {
        let status = rdma.reactor.network.adapters.describe(adapter, completion);
        let reason = explain_failure(failure, purpose.is_some(), &status);
        rdma.lose_lane(lane, reason, purpose.filter(|_| failure == Failure::Refused));
        return ReadActivity::Control;
    }
    rdma.reactor.activity += u64::from(succeeded);
    if rdma.confirm_lane(lane) | succeeded {
        protocol.on_rdma_progress(slot);
    }
    match received.map(cut_send) {
        _ if succeeded => ReadActivity::Data,
        Some(Ok((position, bytes))) if !bytes.is_empty() => {
            with_reader(protocol, slot, handlers, |reading, _| {
                reading.take_part(position, bytes);
                ReadActivity::Data
            })
        }
        Some(Err(violation)) => {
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
        Failure::Unanswered => Some(format!(
            "the other port does not answer ({status}); check the cables, and that both sides have the right LANEWIRE_GID_INDEX and LANEWIRE_PARTITION"
        )),
        Failure::Refused | Failure::Other => Some(format!("a request failed ({status})")),
    }
}
