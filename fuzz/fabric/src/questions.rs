//! Runs every report on a parsed fabric.

use std::{fmt::Display, sync::LazyLock};

use serde::Serialize;

use crate::{
    COUNTERS, NodeNames, PARTITIONS, Partitions, Pkey, Result, SNAPSHOT, Snapshot, Text, files::json,
};

static KNOWN: LazyLock<Snapshot> = LazyLock::new(|| Snapshot::parse(SNAPSHOT).unwrap());
static COUNTED: LazyLock<Snapshot> = LazyLock::new(|| Snapshot::parse(COUNTERS).unwrap());
static INTENDED: LazyLock<Partitions> = LazyLock::new(|| Partitions::parse(PARTITIONS).unwrap());

/// Asserts that output has no characters with which a file or a node could control a terminal.
pub fn assert_harmless(text: &str) {
    assert!(!text.contains(|character| character != '\n' && Text::is_unsafe(character)), "{text:?}");
}

fn check_output(answer: Result<impl Display + Serialize>) {
    match answer {
        Ok(answer) => {
            assert_harmless(&answer.to_string());
            serde_json::to_writer(std::io::sink(), &answer).unwrap();
        }
        Err(error) => assert_harmless(&error.to_string()),
    }
}

pub fn stored(snapshot: &Snapshot) -> String {
    let mut bytes = vec![];
    json::write(snapshot, &mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

pub fn ask_all(snapshot: &Snapshot) {
    for text in [stored(snapshot), serde_json::to_string(&snapshot.show()).unwrap()] {
        assert_eq!(&Snapshot::parse(&text).unwrap(), snapshot);
    }
    let same = snapshot.diff(snapshot);
    assert!(same.changes.is_empty() && same.minor.is_empty(), "{same}");
    check_output(Ok(snapshot.show()));
    check_output(Ok(snapshot.check(Some(&INTENDED))));
    for other in [&*KNOWN, &*COUNTED] {
        check_output(Ok(snapshot.diff(other)));
        check_output(Ok(other.diff(snapshot)));
    }
    for fault in snapshot.check(None).faults {
        let mut places = fault.parts.iter().flat_map(|part| &part.places);
        assert!(places.all(|place| fault.places.contains(place)), "a group names every port that it covers");
    }

    let key = snapshot.partitions().into_keys().next();
    check_output(snapshot.show_partition(key.unwrap_or(Pkey(0x7fff))));
    let name =
        |node: Option<&crate::Node>| node.map_or(String::new(), |node| node.description.as_str().into());
    let (first, last) = (name(snapshot.nodes.first()), name(snapshot.nodes.last()));
    check_output(snapshot.show_node(&first));
    check_output(snapshot.reach(&first, &last, None));
    check_output(snapshot.reach("1", &last, key));

    let mut page = vec![];
    snapshot.draw(None, &mut page).unwrap();
    assert_eq!(tags(&page), *KNOWN_TAGS, "no description may add a tag to the map");
}

static KNOWN_TAGS: LazyLock<usize> = LazyLock::new(|| {
    let mut page = vec![];
    Snapshot::default().draw(None, &mut page).unwrap();
    tags(&page)
});

fn tags(page: &[u8]) -> usize {
    str::from_utf8(page).unwrap().matches('<').count()
}

pub fn ask_about(partitions: &Partitions) {
    assert!(partitions.by_key.keys().all(|key| !key.is_empty() && !key.is_full()));
    check_output(Ok(KNOWN.check(Some(partitions))));
}

pub fn ask_named(names: &NodeNames) {
    let mut snapshot = KNOWN.clone();
    snapshot.rename(names);
    check_output(Ok(snapshot.check(None)));
    check_output(Ok(KNOWN.diff(&snapshot)));
}
