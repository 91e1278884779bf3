//! The receiving half, with messages that no correct peer sends.

use tokio::io::ReadBuf;

use super::receiving::{Pool, Receiving};
use crate::wire::byte_stream::{FIRST_WINDOW, StreamKind, StreamMessage};

fn data_at(value: u64) -> StreamMessage {
    StreamMessage { number: 0, kind: StreamKind::Data, value }
}

#[test]
fn data_past_a_gap_the_window_or_the_end_is_refused() {
    let (mut receiving, mut pool, bytes) = (Receiving::new(), Pool::new(0), vec![1; FIRST_WINDOW + 1]);
    let mut buffer = [0; 8];
    for (position, len) in [(1, 1), (u64::MAX, 1), (0, FIRST_WINDOW + 1)] {
        assert!(!receiving.keep(data_at(position), bytes[..len].into(), &mut pool));
        assert!(!receiving.take(data_at(position), bytes[..len].into(), &mut ReadBuf::new(&mut buffer)));
    }
    assert!(receiving.is_waiting() && buffer == [0; 8]);
    assert!(receiving.keep(data_at(0), bytes[..3].into(), &mut pool));
    receiving.end_with(Ok(()));
    assert!(!receiving.keep(data_at(3), bytes[..1].into(), &mut pool));
}

#[test]
fn a_frame_that_was_partly_taken_gives_only_its_rest() {
    let (mut receiving, mut pool, frame) = (Receiving::new(), Pool::new(0), &b"abcdefg"[..]);
    let mut bytes = [0; 8];
    for part in bytes[..4].chunks_mut(2) {
        assert!(!receiving.take(data_at(0), frame.into(), &mut ReadBuf::new(part)));
    }
    assert!(receiving.keep(data_at(0), frame.into(), &mut pool));
    receiving.read(&mut ReadBuf::new(&mut bytes[4..]), &mut pool);
    assert_eq!((&bytes, receiving.position()), (b"abcdefg\0", 7));
}
