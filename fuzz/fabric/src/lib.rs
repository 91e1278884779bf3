//! The checks of the fabric tool's parsers. Those are private, so this crate compiles their source.
#![allow(dead_code, unused_imports, reason = "the tool's source is checked in its own crate")]

#[path = "../../../crates/lanewire-fabric/src"]
mod source {
    pub mod error;
    pub mod files;
    pub mod live;
    pub mod local;
    pub mod reports;
    pub mod snapshot;
    pub mod text;
    pub mod values;
}

use source::{error::*, files::*, live::*, reports::*, snapshot::*, text::*, values::*, *};

mod questions;
mod replies;

const SNAPSHOT: &str = include_str!("../../../crates/lanewire-fabric/tests/formats/samples/snapshot-1.json");
const COUNTERS: &str =
    include_str!("../../../crates/lanewire-fabric/tests/formats/samples/snapshot-1-counters.json");
const PARTITIONS: &str = include_str!("../../../crates/lanewire-fabric/tests/system/partitions.conf");

/// The input is parsed as a file of each format, unless it starts with the marker of a subnet's replies.
pub fn check(bytes: &[u8]) {
    if let Some(replies) = bytes.strip_prefix(replies::MARK) {
        return replies::check(replies);
    }
    let text = encoding_rs::UTF_8.decode(bytes).0;
    let is_in_file = |Damage { line, cause }| {
        questions::assert_harmless(&cause);
        assert!(line.is_none_or(|line| (1..=text.split(['\n', '\r']).count()).contains(&line)));
    };
    Snapshot::parse(&text).map_or_else(is_in_file, |snapshot| questions::ask_all(&snapshot));
    Partitions::parse(&text).map_or_else(is_in_file, |partitions| questions::ask_about(&partitions));
    NodeNames::parse(&text).map_or_else(is_in_file, |names| questions::ask_named(&names));
}

pub fn seeds() -> Vec<Vec<u8>> {
    let texts = [
        SNAPSHOT,
        COUNTERS,
        PARTITIONS,
        include_str!("../seeds/topology"),
        include_str!("../seeds/ports"),
        include_str!("../seeds/nodes"),
        include_str!("../seeds/link-info"),
        include_str!("../seeds/link-info-lines"),
        include_str!("../seeds/terminal-log"),
        include_str!("../seeds/node-name-map"),
        include_str!("../seeds/partitions.conf"),
    ];
    let (replies, scanned) = replies::seed();
    texts.map(Vec::from).into_iter().chain([replies, questions::stored(&scanned).into()]).collect()
}
