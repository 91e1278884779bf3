//! A snapshot that an earlier release has stored must open, whole. Samples are never changed, only added.
#![cfg(feature = "subnet")]

use std::fs;

use lanewire_fabric::{Guid, NodeKind, PhysicalState, Pkey, PortState, Result, Snapshot, Speed, Width};
use serde_json::json;

const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/samples/snapshot-1.json");

fn read_changed(old: &str, new: &str) -> Result<Snapshot> {
    let (file, text) = (tempfile::NamedTempFile::new().unwrap(), fs::read_to_string(VERSION_1).unwrap());
    assert!(text.contains(old));
    fs::write(&file, text.replace(old, new)).unwrap();
    Snapshot::read(&file)
}

#[test]
fn version_1_has_its_nodes() {
    let snapshot = Snapshot::read(VERSION_1).unwrap();
    let nodes = snapshot.nodes().iter().map(|node| {
        let ids = (node.guid, node.vendor_id, node.device_id);
        (node.kind, node.description.as_str(), ids, node.port_count, node.ports.len())
    });
    assert_eq!(
        nodes.collect::<Vec<_>>(),
        [
            (NodeKind::Adapter, "node1 mlx5_0", (Some(Guid(0xb00)), Some(0x2c9), Some(0x1021)), 2, 1),
            (NodeKind::Switch, "leaf1", (Some(Guid(0xa00)), Some(0x2c9), Some(0xd2f2)), 16, 17),
            (NodeKind::Router, "\"gateway\" é\u{1b}", (None, None, None), 9, 9),
        ]
    );
}

#[test]
fn version_1_has_its_ports() {
    use {PhysicalState::*, PortState::*};
    let snapshot = Snapshot::read(VERSION_1).unwrap();
    let port = |node: usize, number| snapshot.nodes()[node].port(number).unwrap();
    let (host, switch) = (port(0, 1), [0, 1, 2, 3].map(|number| port(1, number)));

    let addresses = [host, switch[0], switch[1]].map(|port| (port.guid, port.lid, port.lmc));
    assert_eq!(
        addresses,
        [(Some(Guid(0xb01)), Some(4), 2), (Some(Guid(0xa00)), Some(1), 0), (None, None, 0)]
    );

    let keys = |keys: &[u16]| Some(keys.iter().copied().map(Pkey).collect());
    assert_eq!(host.pkeys, keys(&[0x7fff, 0, 0x8010]));
    assert_eq!(
        switch.map(|port| port.pkeys.clone()),
        [keys(&[0xffff]), keys(&[0xffff, 0x8010]), keys(&[]), None]
    );
    let enforced = switch.map(|port| (port.enforces_inbound, port.enforces_outbound));
    assert_eq!(enforced, [(false, false), (true, false), (false, true), (false, false)]);

    let states = [1, 2, 3, 4, 11].map(|number| port(1, number).state);
    assert_eq!(states, [Some(Active), Some(Armed), Some(Init), None, Some(Down)]);
    let physical = [1, 11, 12, 13, 14, 15, 16].map(|number| port(1, number).physical_state);
    assert_eq!(physical, [LinkUp, Sleep, Polling, Disabled, Training, ErrorRecovery, Test].map(Some));
}

#[test]
fn version_1_has_its_links_and_its_silences() {
    use {Speed::*, Width::*};
    let snapshot = Snapshot::read(VERSION_1).unwrap();
    let links = snapshot.links().iter();
    let ends = links.clone().map(|link| link.ends.map(|end| (end.node, end.port)));
    assert!(ends.eq([[(0, 1), (1, 1)]].into_iter().chain((1..=9).map(|port| [(1, port + 1), (2, port)]))));
    let widths = [X4, X1, X2, X4, X8, X12, X1, X2, X4].map(Some).into_iter().chain([None]);
    let speeds = [Edr, Sdr, Ddr, Qdr, Fdr10, Fdr, Hdr, Ndr, Xdr].map(Some).into_iter().chain([None]);
    assert!(links.map(|link| (link.width, link.speed)).eq(widths.zip(speeds)));

    let [silence] = snapshot.unanswered() else { panic!("{:?}", snapshot.unanswered()) };
    let fields = (silence.at.node, silence.at.port, silence.attribute.as_str(), silence.route.as_str());
    assert_eq!(fields, (1, 4, "PortInfo", "0,1"));
}

#[test]
fn version_1_has_what_only_reports_show() {
    let shown = serde_json::to_value(Snapshot::read(VERSION_1).unwrap().show()).unwrap();
    let host = &shown["nodes"][0]["ports"][0];
    assert_eq!(
        json!([shown["taken"], shown["manager_lid"], host["supported"], host["enabled"]]),
        json!([1_767_607_200, 1, "1x 2x 4x 8x 12x SDR DDR QDR FDR10 FDR EDR HDR NDR XDR", "1x 4x SDR EDR"])
    );
}

#[test]
fn every_object_can_grow_by_fields() {
    assert_eq!(read_changed("{", r#"{"newer":[{"a":1}],"#).unwrap(), Snapshot::read(VERSION_1).unwrap());
}

#[test]
fn a_newer_version_is_refused_even_if_its_fields_have_changed() {
    for newer in [r#""version":2"#, r#""version":2,"nodes":{}"#] {
        let error = read_changed(r#""version":1"#, newer).unwrap_err().to_string();
        assert!(error.contains("has version 2") && error.contains("a newer release"), "{error}");
    }
}

#[test]
fn version_1_has_its_counters_and_remarks() {
    let text = fs::read_to_string(VERSION_1.replace("-1.json", "-1-counters.json")).unwrap();
    let (file, stored) =
        (tempfile::NamedTempFile::new().unwrap(), text.parse::<serde_json::Value>().unwrap());
    for text in [text.replace("{", r#"{"newer":[{"a":1}],"#).replace(",}", "}"), text] {
        fs::write(&file, text).unwrap();
        let shown = serde_json::to_value(Snapshot::read(&file).unwrap().show()).unwrap();
        for field in ["nodes", "partial", "remarks"] {
            assert_eq!(shown[field], stored[field]);
        }
    }
}
