use crate::{
    Guid, PortState, Snapshot, Speed, Width,
    testing::{EDR, tree},
};

fn lines(old: &Snapshot, new: &Snapshot) -> Vec<String> {
    old.diff(new).changes.iter().map(|change| format!("{}: {}", change.kind, change.message)).collect()
}

#[test]
fn cables_vanish_move_and_slow_down() {
    let (old, mut new) = (tree(), tree());
    new.unplug("leaf1", 3);
    new.unplug("host1", 1);
    new.unplug("host6", 1);
    new.plug([new.end("host1", 1), new.end("leaf3", 2)], EDR);
    new.plug([new.end("host6", 1), new.end("leaf1", 1)], EDR);
    new.set_rate("host3", 1, Width::X2, Speed::Edr);
    new.set_rate("host4", 1, Width::X2, Speed::Ndr);
    let changes = [
        "link-vanished: leaf1 port 3 - spine1 port 1, 4x EDR",
        "moved: host1 port 1 went from leaf1 port 1 to leaf3 port 2",
        "moved: host6 port 1 went from leaf3 port 2 to leaf1 port 1",
        "slowed: leaf2 port 1 - host3 port 1 went from 4x EDR to 2x EDR",
        "sped-up: leaf2 port 2 - host4 port 1 went from 4x EDR to 2x NDR",
    ];
    assert_eq!(lines(&old, &new), changes);
    assert_eq!(lines(&new, &old)[0], "link-appeared: leaf1 port 3 - spine1 port 1, 4x EDR");
}

#[test]
fn a_replaced_adapter_vanishes_and_appears() {
    let (old, mut new) = (tree(), tree());
    new.nodes[1].guid = Some(Guid(0x70));
    new.edit("host2", 1).guid = Some(Guid(0x71));
    let changes = [
        "node-vanished: adapter host2 (0x0000000000100100)",
        "node-appeared: adapter host2 (0x0000000000000070)",
        "link-vanished: leaf1 port 2 - host2 port 1, 4x EDR",
        "link-appeared: leaf1 port 2 - host2 port 1, 4x EDR",
    ];
    assert_eq!(lines(&old, &new), changes);
}

#[test]
fn ports_change_and_what_one_side_lacks_is_not_compared() {
    let (old, mut new) = (tree().scanned(), tree().scanned());
    assert_eq!(lines(&tree(), &new), [""; 0]);
    let mut list = tree();
    list.links.clear();
    list.nodes.iter_mut().for_each(|node| node.ports.retain(|port| port.number == 0));
    assert_eq!(lines(&old, &list), [""; 0]);

    new.edit("host1", 1).state = Some(PortState::Init);
    new.edit("host2", 1).lid = Some(99);
    new.set_keys("host3", 1, &[0x7fff]);
    new.nodes[3].description = "gpu4".into();
    let changes = [
        "renamed: adapter host4 (0x0000000000100300) is now called gpu4",
        "state-changed: host1 port 1 was active and is init",
        "lid-changed: host2 port 1 had LID 5 and has LID 99",
        "keys-changed: host3 port 1 lost 0xffff and gained 0x7fff",
    ];
    assert_eq!(lines(&old, &new), changes);
}

#[test]
fn what_only_one_file_records_is_named() {
    let read = |text: &str| Snapshot::parse(text).unwrap();
    let hosts = read("Ca\t: 0x0000000000000100 ports 1 \"node1\"\n");
    let switches = read("Switch\t: 0x0000000000000200 ports 36 \"leaf1\" enhanced port 0 lid 1 lmc 0\n");
    let notes = |lacks: &[&str]| -> Vec<_> {
        lacks.iter().map(|lack| format!("the {lack}, so what it lacks was not compared")).collect()
    };
    assert_eq!(hosts.diff(&switches).notes, notes(&["old file has no switches", "new file has no adapters"]));
    let (scanned, counted) = (tree().scanned(), tree().scanned().without_errors());
    assert_eq!(scanned.diff(&counted).notes, notes(&["old file has no error counters"]));
    assert_eq!(
        counted.diff(&hosts).notes,
        notes(&["new file has no switches, no cables, no key tables, no error counters"])
    );
    assert_eq!(counted.diff(&counted).notes, notes(&[]));
}
