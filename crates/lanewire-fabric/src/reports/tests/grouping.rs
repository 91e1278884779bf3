use crate::{
    End, FaultKind, Guid, NodeKind, Partitions, PortState, Snapshot, Speed, Unanswered, Width,
    snapshot::{Counter, Counters},
    testing::EDR,
};

/// Does something to the node with this description.
type Spoil = fn(&mut Snapshot, &str);

/// A switch with the adapters compute0 to compute7 and storage0 to storage19.
fn rack() -> Snapshot {
    let mut rack = Snapshot::default();
    let switch = rack.add(NodeKind::Switch, "leaf", 40);
    let names = (0..8).map(|number| format!("compute{number}")).chain(storage());
    for (port, name) in (1..).zip(names) {
        let node = rack.add(NodeKind::Adapter, &name, 1);
        rack.plug([End { node: switch, port }, End { node, port: 1 }], EDR);
    }
    rack
}

fn storage() -> impl Iterator<Item = String> {
    (0..20).map(|number| format!("storage{number}"))
}

/// The rack with something done to all of its storage, and to compute5.
fn spoiled(mut fabric: Snapshot, spoil: Spoil) -> Snapshot {
    storage().chain(["compute5".into()]).for_each(|name| spoil(&mut fabric, &name));
    fabric
}

#[test]
fn a_slow_host_stands_out_from_a_majority_that_is_slow_by_design() {
    let fabric = spoiled(rack(), |fabric, name| fabric.set_rate(name, 1, Width::X4, Speed::Fdr));
    let check = fabric.check(None);
    assert!(check.faults.len() == 1 && check.faults[0].message.contains("compute5"), "{check}");
}

#[test]
fn every_kind_of_fault_at_a_port_is_grouped_behind_the_odd_one() {
    let cases: [(_, Spoil); 6] = [
        (FaultKind::SlowLink, |fabric, name| fabric.set_rate(name, 1, Width::X4, Speed::Fdr)),
        (FaultKind::NarrowLink, |fabric, name| fabric.set_rate(name, 1, Width::X1, Speed::Edr)),
        (FaultKind::StuckPort, |fabric, name| fabric.edit(name, 1).state = Some(PortState::Init)),
        (FaultKind::StuckPort, |fabric, name| fabric.edit(name, 1).lid = Some(0)),
        (FaultKind::PortErrors, |fabric, name| {
            fabric.edit(name, 1).errors = Some(Counters::new([(Counter::Downed, 20)], false))
        }),
        (FaultKind::Unanswered, |fabric, name| {
            let at = fabric.end(name, 1);
            fabric.unanswered.push(Unanswered { at, attribute: "PortInfo".into(), route: "0".into() })
        }),
    ];
    for (kind, spoil) in cases {
        let check = spoiled(rack().scanned(), spoil).check(None);
        let [odd, group] = &check.faults[..] else { panic!("{check}") };
        assert!(odd.kind == kind && odd.message.contains("compute5") && odd.parts.is_empty(), "{check}");
        assert!(
            group.kind == kind && group.message.starts_with("20 ") && group.message.contains("like storage*")
        );
        assert!(storage().all(|name| group.places.iter().any(|place| place.description.as_str() == name)));
        assert_eq!(group.places.len(), 20 * odd.places.len());
        assert!(check.to_string().ends_with("21 faults in 2 lines; --all lists each"));
        assert_eq!(check.ungrouped().faults.len(), 21);
    }
}

#[test]
fn a_far_higher_error_count_is_not_grouped() {
    let mut fabric = rack();
    for name in storage() {
        let count = if name == "storage17" { 5000 } else { 20 };
        fabric.edit(&name, 1).errors = Some(Counters::new([(Counter::Symbol, count)], false));
    }
    let check = fabric.check(None);
    assert!(check.faults.len() == 2 && check.faults[0].message.starts_with("storage17 "), "{check}");
}

#[test]
fn names_without_a_pattern_are_grouped_when_they_are_many() {
    let mut fabric =
        spoiled(rack().scanned(), |fabric, name| fabric.set_rate(name, 1, Width::X1, Speed::Edr));
    for (node, letter) in fabric.nodes.iter_mut().zip('A'..) {
        node.description = letter.to_string().as_str().into();
    }
    assert_eq!(fabric.check(None).faults.iter().map(|fault| fault.parts.len()).collect::<Vec<_>>(), [21]);
}

#[test]
fn repeated_addresses_and_faults_of_partitions_are_grouped() {
    let mut fabric = rack().scanned();
    for (number, name) in (0..).zip(storage()) {
        let port = fabric.edit(&name, 1);
        (port.lid, port.guid) = (Some(1000 + number / 2), Some(Guid(u64::from(7 + number / 2))));
    }
    let file = "Default=0x7fff : ALL=full; Gone=9 : 0x51, 0x52, 0x53;\n".to_owned()
        + &(1..=4).map(|key| format!("P{key}={key} : 0x100101=full;\n")).collect::<String>();
    let check = fabric.check(Some(&Partitions::parse(&file).unwrap()));
    let groups: Vec<_> =
        check.faults.iter().map(|fault| (fault.kind, fault.parts.len(), fault.places.len())).collect();
    use FaultKind::*;
    assert_eq!(
        groups,
        [(RepeatedLid, 10, 20), (RepeatedGuid, 10, 20), (MissingKey, 4, 1), (UnknownMember, 3, 0)]
    );
}

#[test]
fn a_long_list_of_ports_starts_with_the_odd_one() {
    let fabric = spoiled(rack().scanned(), |fabric, name| fabric.set_keys(name, 1, &[0xffff, 0x10]));
    let message = &fabric.check(None).faults[0].message;
    assert!(message.ends_with("(21 ports): compute5 port 1, 20 ports like storage*"), "{message}");
}

#[test]
fn changes_are_grouped_in_text() {
    let cases: [Spoil; 6] = [
        |fabric, name| fabric.set_rate(name, 1, Width::X4, Speed::Fdr),
        |fabric, name| fabric.unplug(name, 1),
        |fabric, name| fabric.set_keys(name, 1, &[0x7fff]),
        |fabric, name| fabric.edit(name, 1).state = Some(PortState::Init),
        |fabric, name| fabric.edit(name, 1).lid = fabric.edit(name, 1).lid.map(|lid| lid + 1),
        |fabric, name| {
            let node = fabric.end(name, 1).node;
            fabric.nodes[node].description = format!("{name}b").as_str().into()
        },
    ];
    for spoil in cases {
        let diff = rack().scanned().diff(&spoiled(rack().scanned(), spoil));
        let text = diff.to_string();
        let [odd, group, total] = text.lines().collect::<Vec<_>>()[..] else { panic!("{text}") };
        assert!(
            odd.contains("compute5") && group.contains(": 20 ") && total.starts_with("21 changes"),
            "{text}"
        );
        assert_eq!((diff.changes.len(), diff.ungrouped().to_string().lines().count()), (21, 22));
    }
}

#[test]
fn nodes_with_one_description_are_told_apart_by_their_guids() {
    let spoil: Spoil = |fabric, name| {
        fabric.set_keys(name, 1, &[0x7fff]);
        fabric.edit(name, 1).errors = Some(Counters::new([(Counter::Downed, 20)], false));
    };
    let (mut old, mut new) = (rack().scanned(), spoiled(rack().scanned(), spoil));
    let first = old.end("storage0", 1).node;
    for fabric in [&mut old, &mut new] {
        fabric.nodes[first..].iter_mut().for_each(|node| node.description = "ConnectX".into());
    }
    let [a, b] = [first, first + 1].map(|node| new.nodes[node].guid.unwrap());
    for text in [new.check(None).to_string(), old.diff(&new).to_string()] {
        assert!(text.contains(&format!(": ConnectX ({a}) port 1, ConnectX ({b}) port 1, ")), "{text}");
        assert!(text.contains(": compute5 port 1 "), "{text}");
    }
    new.rename(&crate::NodeNames::parse(&format!("{a} \"named\"\n{b} \"named\"")).unwrap());
    assert_eq!(new.label(End { node: first, port: 1 }), format!("named ({a}) port 1"));
}

#[test]
fn a_long_list_of_ports_counts_the_ports_that_it_leaves_out() {
    let mut fabric = spoiled(rack().scanned(), |fabric, name| fabric.set_keys(name, 1, &[0xffff, 0x10]));
    for (number, letter) in (0..6).zip('A'..) {
        let node = fabric.end(&format!("storage{number}"), 1).node;
        fabric.nodes[node].description = letter.to_string().as_str().into();
    }
    let message = &fabric.check(None).faults[0].message;
    assert!(message.ends_with("E port 1 and 15 more"), "{message}");
}
