use proptest::prelude::*;

use crate::{
    Snapshot,
    snapshot::{Counter, Counter::*, Counters},
    testing::{seeded, tree},
};

/// The tree with all counters at 0, but for these of host1.
fn with(counts: &[(Counter, u64)], is_extended: bool) -> Snapshot {
    let mut fabric = tree().scanned().without_errors();
    fabric.edit("host1", 1).errors = Some(Counters::new(counts.iter().copied(), is_extended));
    fabric
}

#[test]
fn check_names_every_port_with_errors_and_faults_those_at_a_threshold() {
    let mut fabric = with(&[(Symbol, 10), (Integrity, 15)], false);
    fabric.edit("host2", 1).errors =
        Some(Counters::new([(Symbol, 9), (Discards, 99), (SwitchRelay, 0xffff)], false));
    fabric.edit("leaf3", 3).errors = None;
    let check = fabric.check(None);
    assert_eq!(
        check.to_string(),
        "port-errors: host1 port 1 has SymbolErrorCounter 10, LocalLinkIntegrityErrors 15 (saturated); its cable leads to leaf1 port 1
note: errors below the thresholds at 1 port: host2 port 1 (SymbolErrorCounter 9, PortRcvSwitchRelayErrors 65535 (saturated), PortXmitDiscards 99)
note: the error counters of 1 port could not be read: leaf3 port 3
1 fault"
    );
    assert_eq!(check.minor[0].places[0].description.as_str(), "host2");
}

#[test]
fn diff_handles_risen_reset_wrapped_and_saturated_counters() {
    let narrow = |count| with(&[(Symbol, count)], false);
    let wide = |count| with(&[(Symbol, count)], true);
    for (old, new, changes, said) in [
        (narrow(500), narrow(500), 0, "no changes"),
        (narrow(500), narrow(509), 0, "below the thresholds at 1 port: host1 port 1 (SymbolErrorCounter +9)"),
        (narrow(500), narrow(510), 1, "errors-rose: host1 port 1 counted SymbolErrorCounter +10; its cable"),
        (narrow(500), narrow(0), 0, "were reset or have wrapped, so errors may be missing: host1 port 1"),
        (narrow(500), narrow(40), 1, "+40 or more (reset or wrapped, from 500)"),
        (narrow(0xffff), narrow(40), 1, "+40 or more"),
        (narrow(0xfffe), narrow(0xffff), 1, "+1 or more (now saturated)"),
        (narrow(0xffff), narrow(0xffff), 0, "are saturated, so new errors do not show"),
        (wide(0xffff), wide(0x1_0010), 1, "+17;"),
        (wide(0), wide(u64::MAX), 1, "now saturated"),
        (narrow(0xffff), wide(90_000), 0, "are saturated"),
        (wide(90_000), narrow(0xffff), 0, "are saturated"),
        (
            Snapshot { taken: Some(2), ..narrow(90) },
            Snapshot { taken: Some(1), ..narrow(50) },
            0,
            "the older one",
        ),
        (tree(), narrow(90), 0, "no changes"),
    ] {
        let diff = old.diff(&new);
        assert!(diff.changes.len() == changes && diff.to_string().contains(said), "{said}: {diff}");
    }
    let mut silent = narrow(0);
    silent.edit("host1", 1).errors = None;
    for diff in [silent.diff(&narrow(90)), narrow(90).diff(&silent)] {
        assert_eq!(
            diff.to_string(),
            "note: error counters of 1 port were not read in both scans: host1 port 1\nno changes"
        );
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn diff_reports_no_more_errors_than_happened(start in 0..300_u64, errors in 0..40_u64, is_reset: bool) {
        let read = |count: u64| with(&[(Downed, count.min(255))], false);
        let end = if is_reset { errors } else { start + errors };
        let diff = read(start).diff(&read(end));
        let said = diff.changes.iter().chain(&diff.minor).find_map(|change| change.message.split_once('+'));
        let rise: u64 = said.map_or(0, |(_, rest)| rest.split([' ', ';']).next().unwrap().parse().unwrap());
        prop_assert!(rise <= errors && (is_reset || end >= 255 || rise == errors), "{diff}");
    }
}
