//! The control messages that a group's members send each other, and those of a status query.

use crate::wire::{
    collective::{
        Call, Cause, CollectiveKind, ControlMessage, FailureReport, Invitation, Position, Record, Signature,
        Vote,
    },
    decode, encode,
    status::{Bytes, Event, Piece, Report, StatusMessage, take_message},
};

pub fn check(bytes: &[u8]) {
    if let Ok(control) = decode::<ControlMessage>(bytes) {
        assert_eq!(decode(&encode(&control)), Ok(control));
    }
    if let Ok(report) = decode::<Report>(bytes) {
        assert_eq!(decode(&encode(&report)), Ok(report));
    }
    if let Some(Ok(message)) = take_message(&mut &*bytes) {
        assert_eq!(decode(&encode(&message)), Ok(message));
    }
    if let Ok(vote) = decode::<Vote>(bytes) {
        assert_eq!(decode(&encode(&vote)), Ok(vote));
    }
    if let Ok(invitation) = decode::<Invitation>(bytes) {
        assert_eq!(decode(&encode(&invitation)), Ok(invitation));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let call = Call { signature: Signature::new(CollectiveKind::Allreduce, 0, 0, 77), len: 8, detail: 8 };
    let report =
        FailureReport { cause: Cause::Lost, number: 4, from: 4, culprit: 2, text: "rank 2 is lost".into() };
    let failure = ControlMessage::Failure(report, Position { started: 5, is_waiting: true });
    let piece = Piece { worker: 2, offset: 0, total: 3, bytes: Bytes(vec![7; 3]) };
    vec![
        encode(&ControlMessage::Inquiry(vec![Record { number: 4, digest: 9, call }; 2])),
        encode(&failure),
        encode(&Report {
            events: [Event { millis_ago: 5, text: "lost".into() }].into(),
            ..Report::default()
        }),
        encode(&Bytes(encode(&StatusMessage::Piece { query: 1, piece }))),
        encode(&Vote { channel: 70_000, is_final: true, lost: vec![1, 4] }),
    ]
}
