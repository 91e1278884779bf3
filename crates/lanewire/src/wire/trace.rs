//! Hex dumps of frames, at the finest level of tracing.

use tracing::level_filters::LevelFilter;

use super::frame::{Frame, Head, Kind};
use crate::{memory::Source, message::Endpoint, os};

/// How many bytes of a payload a dump shows.
const SHOWN: usize = 64;

#[inline(always)]
pub fn is_on() -> bool {
    LevelFilter::current() == LevelFilter::TRACE
}

#[inline(always)]
pub fn sent(peer: Endpoint, head: Head, words: &[u64], payload: Source<'_>) {
    if is_on() {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        dump("frame sent", peer, head.sized(words.len(), payload.len()), Source::of(&bytes), payload);
    }
}

#[inline(always)]
pub fn received(peer: Endpoint, frame: Frame<'_>) {
    if is_on() {
        dump("frame received", peer, frame.head, Source::View(frame.words), Source::View(frame.payload));
    }
}

#[cold]
#[inline(never)]
fn dump(event: &str, peer: Endpoint, head: Head, words: Source<'_>, payload: Source<'_>) {
    let hex = |bytes: Source<'_>| bytes.to_vec().iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let head_bytes = (head.0 & !Head::LANE_BIT).to_le_bytes();
    let mut hex = [Source::of(&head_bytes), words, payload.prefix(SHOWN)].map(hex);
    // Keys are credentials. They lie in accesses and shapes, also chunked ones, and in the library's own messages.
    match head.kind() {
        Some(Kind::Put | Kind::Get) => hex[1] = "..".into(),
        Some(Kind::Shape | Kind::Chunk) => hex[2] = "..".into(),
        Some(Kind::Tagged) if head.aux() > u16::MAX.into() => hex[2] = "..".into(),
        _ => {}
    }
    let hex = hex.join(" ");
    let kind = head.kind().map_or("unknown".into(), |kind| format!("{kind:?}"));
    os::log!(trace, ?peer, kind, mode = ?head.mode(), len = head.payload_len(), hex, "{event}");
}
