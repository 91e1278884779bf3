use crate::{Partitions, PortState, Snapshot, Speed, Width, testing::tree};

#[track_caller]
fn expect(fabric: &Snapshot, partitions: Option<&str>, faults: &[&str]) {
    let check = fabric.check(partitions.map(|text| Partitions::parse(text).unwrap()).as_ref());
    let found: Vec<_> =
        check.faults.iter().map(|fault| format!("{}: {}", fault.kind, fault.message)).collect();
    assert_eq!(found, faults);
}

#[test]
fn a_link_is_held_against_what_both_ends_allow() {
    let mut fabric = tree().scanned();
    expect(&fabric, None, &[]);
    fabric.set_rate("leaf1", 3, Width::X1, Speed::Edr);
    fabric.set_rate("host2", 1, Width::X4, Speed::Fdr);
    // An older adapter at its best is no fault, but one that is held back is.
    for host in ["host5", "host6"] {
        fabric.set_rate(host, 1, Width::X4, Speed::Qdr);
        fabric.edit(host, 1).enabled = "1x 4x SDR DDR QDR".parse().ok();
    }
    fabric.edit("host5", 1).supported = "1x 4x SDR DDR QDR".parse().ok();
    let faults = [
        "narrow-link: leaf1 port 3 - spine1 port 1 runs at 1x EDR, but both ends allow 4x EDR",
        "slow-link: leaf1 port 2 - host2 port 1 runs at 4x FDR, but both ends allow 4x EDR",
        "slow-link: leaf3 port 2 - host6 port 1 runs at 4x QDR, but both ends support 4x EDR; a port is set to allow less",
    ];
    expect(&fabric, None, &faults);

    fabric.edit("leaf3", 1).supported = "1x 4x SDR DDR QDR".parse().ok();
    let fault = "slow-link: leaf3 port 1 - host5 port 1 runs at 4x QDR, but other links show that both ends can do 4x EDR";
    expect(&fabric, None, &[faults[0], faults[1], fault, faults[2]]);
}

#[test]
fn without_limits_a_link_is_held_against_its_like() {
    let mut fabric = tree();
    fabric.set_rate("host2", 1, Width::X4, Speed::Sdr);
    let fault = "slow-link: leaf1 port 2 - host2 port 1 runs at 4x SDR, but other links show that both ends can do 4x EDR";
    expect(&fabric, None, &[fault]);
    fabric.nodes[1].device_id = Some(1);
    expect(&fabric, None, &[]);
}

#[test]
fn stuck_ports_and_repeated_addresses() {
    let mut fabric = tree().scanned();
    fabric.edit("host1", 1).state = Some(PortState::Init);
    fabric.edit("leaf1", 1).state = Some(PortState::Armed);
    fabric.edit("host2", 1).lid = Some(0);
    fabric.edit("host3", 1).lmc = 3;
    fabric.nodes[5].guid = fabric.nodes[4].guid;
    fabric.edit("host6", 1).guid = fabric.edit("host5", 1).guid;
    fabric.edit("host2", 1).guid = fabric.edit("host1", 1).guid;
    let faults = [
        "stuck-port: host1 port 1 is stuck in the state init; leaf1 port 1 at the other end is stuck in the state armed",
        "stuck-port: host2 port 1 has no LID, so it is not active; leaf1 port 2 is its peer",
        "repeated-lid: LID 13 is used by host3 port 1, host4 port 1",
        "repeated-guid: node GUID 0x0000000000100400 is used by host5 (at leaf3 port 1), host6 (at leaf3 port 2)",
        "repeated-guid: port GUID 0x0000000000100001 is used by host1 port 1, host2 port 1",
    ];
    expect(&fabric, None, &faults);
}

#[test]
fn partitions_that_cannot_work() {
    let mut fabric = tree().scanned();
    fabric.set_keys("host1", 1, &[0xffff, 0x10]);
    fabric.set_keys("host2", 1, &[0xffff, 0x10]);
    fabric.edit("leaf1", 2).enforces_inbound = true;
    let faults = [
        "no-full-member: 0x0010 has no full member, so nobody can talk in it (2 ports): host1 port 1, host2 port 1",
        "switch-drops-key: 0x0010 is held by hosts whose switch port enforces a table without it (1 port): leaf1 port 2",
    ];
    expect(&fabric, None, &faults);
    expect(
        &tree(),
        Some("A=5 : ALL;"),
        &["no-full-member: the partitions file gives A (0x0005) no full member"],
    );
}

#[test]
fn differences_from_the_partitions_file() {
    let mut fabric = tree().scanned();
    for (host, key) in [("host1", 0x8010), ("host2", 0x10), ("host4", 0x8010), ("host5", 0x8099)] {
        fabric.set_keys(host, 1, &[0xffff, key]);
    }
    let file = "Default=0x7fff : ALL=full; Store=0x10, defmember=full : 0x100001, 0x100101, 0x100201, 0x100500, 0x42;";
    let faults = [
        "missing-key: Store (0x0010) is missing from ports that the file puts in it (1 port): host3 port 1",
        "unexpected-key: 0x0099 is not in the partitions file, but is held (1 port): host5 port 1",
        "unexpected-key: Store (0x0010) is held by ports that the file leaves out (1 port): host4 port 1",
        "wrong-membership: Store (0x0010) has limited members that the file makes full (1 port): host2 port 1",
        "unknown-member: Store (0x0010) lists 0x0000000000000042, which no port in the fabric has",
        "unknown-member: Store (0x0010) lists 0x0000000000100500, which is the node GUID of host6; OpenSM wants a port's GUID",
    ];
    expect(&fabric, Some(file), &faults);
}
