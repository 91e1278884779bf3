//! Hex dumps of frames' heads and words, at the finest level of tracing.
//!
//! Payloads and arguments are left out. Programs send addresses, keys and secrets in them, in forms that cannot be
//! recognised.

use tracing::level_filters::LevelFilter;

use super::frame::{Frame, Head, Kind};
use crate::{memory::Source, message::Endpoint, os, redaction::may_be_key};

#[inline(always)]
pub fn is_on() -> bool {
    LevelFilter::current() == LevelFilter::TRACE
}

#[inline(always)]
pub fn sent(peer: Endpoint, head: Head, words: &[u64], payload: Source<'_>) {
    if is_on() {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        dump("frame sent", peer, head.sized(words.len(), payload.len()), Source::of(&bytes));
    }
}

#[inline(always)]
pub fn received(peer: Endpoint, frame: Frame<'_>) {
    if is_on() {
        dump("frame received", peer, frame.head, Source::View(frame.words));
    }
}

#[cold]
#[inline(never)]
fn dump(event: &str, peer: Endpoint, head: Head, words: Source<'_>) {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let has_arguments = matches!(head.kind(), Some(Kind::Active | Kind::Call | Kind::Reply));
    let has_keys =
        matches!(head.kind(), Some(Kind::Put | Kind::Get | Kind::Open | Kind::Window | Kind::DeviceOffer));
    // A tag or the user data may be a key too.
    let word =
        |bytes: &[u8; 8]| if may_be_key(u64::from_le_bytes(*bytes)) { "..".into() } else { hex(bytes) };
    let words = if has_arguments || has_keys {
        "..".into()
    } else {
        words.to_vec().as_chunks().0.iter().map(word).collect::<String>()
    };
    let hex = format!("{} {words}", hex(&(head.0 & !Head::LANE_BIT).to_le_bytes()));
    let kind = head.kind().map_or("unknown".into(), |kind| format!("{kind:?}"));
    os::log!(trace, ?peer, kind, mode = ?head.mode(), len = head.payload_len(), hex, "{event}");
}
