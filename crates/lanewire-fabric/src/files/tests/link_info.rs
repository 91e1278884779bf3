//! The output of `iblinkinfo`, `ibhosts` and `ibswitches`, and node-name maps.

use super::*;
use crate::{PortState, Speed, Width};

/// Prints as `iblinkinfo` does, for the nodes that `is_listed` picks.
pub fn link_info(fabric: &Snapshot, is_line: bool, is_listed: impl Fn(&crate::Node) -> bool) -> String {
    const SPEEDS: [&str; 9] =
        ["2.5", "5.0", "10.0", "10.0", "14.0625", "25.78125", "53.125", "106.25", "212.5"];
    let mut text = String::new();
    for (index, node) in fabric.nodes.iter().enumerate().filter(|(_, node)| is_listed(node)) {
        let name = node.description.as_str();
        match node.kind {
            _ if is_line => {}
            NodeKind::Switch => writeln!(text, "Switch: {} {name}:", node.guid.unwrap()).unwrap(),
            kind => writeln!(text, "{}: {name}:", ["CA", "", "Router"][kind as usize]).unwrap(),
        }
        for port in 1..=node.port_count {
            let end = End { node: index, port };
            let (link, peer) = match fabric.link_at(end) {
                Some(link) => {
                    let (peer, speed) = (link.other(end), link.speed.unwrap());
                    let (lid, guid) = address(fabric, peer);
                    let guid = if is_line { format!("{guid:#018x} ") } else { String::new() };
                    let unit = if speed == Speed::Fdr10 { "Gbps (FDR10)" } else { "Gbps" };
                    let width = link.width.unwrap().to_string().to_uppercase();
                    let name = fabric.nodes[peer.node].description.as_str();
                    (
                        format!("{width:>3} {:>13} {unit} Active/  LinkUp", SPEEDS[speed as usize]),
                        format!("{guid}{lid:6} {:4}[  ] \"{name}\" ( )", peer.port),
                    )
                }
                None if node.kind == NodeKind::Switch => {
                    ("                Down/ Polling".into(), "           [  ] \"\" ( )".into())
                }
                None => continue,
            };
            let (lid, guid) = address(fabric, end);
            let start = match node.kind {
                _ if is_line => format!("{guid:#018x} \"{name:>30}\" "),
                NodeKind::Switch => "      ".into(),
                _ => format!("      {guid:#018x} "),
            };
            writeln!(text, "{start}{lid:6} {port:4}[  ] ==({link})==>  {peer}").unwrap();
        }
    }
    text
}

/// Prints as `ibhosts`, `ibswitches` or `ibrouters` does.
pub fn node_list(fabric: &Snapshot, kind: NodeKind) -> String {
    let line = |node: &crate::Node| {
        let details = node.port(0).map(|own| format!(" base port 0 lid {} lmc 0", own.lid.unwrap()));
        let (word, guid) = (["Ca", "Switch", "Rt"][kind as usize], node.guid.unwrap());
        let name = node.description.as_str();
        format!("{word}\t: {guid} ports {} \"{name}\"{}\n", node.port_count, details.unwrap_or_default())
    };
    fabric.nodes.iter().filter(|node| node.kind == kind).map(line).collect()
}

fn trimmed(mut fabric: Snapshot) -> Snapshot {
    fabric.nodes.iter_mut().for_each(|node| node.description = node.description.as_str().trim().into());
    fabric
}

fn changes(old: &Snapshot, new: &Snapshot) -> Vec<String> {
    old.diff(new).changes.iter().map(|change| format!("{}: {}", change.kind, change.message)).collect()
}

proptest! {
    #![proptest_config(Config { cases: 64, ..seeded() })]

    #[test]
    fn iblinkinfo_reads_back_what_was_printed(fabric in any_fabric(), is_line: bool) {
        let (text, mut fabric) = (link_info(&fabric, is_line, |_| true), trimmed(fabric));
        // Without headings, a router looks like an adapter.
        for node in fabric.nodes.iter_mut().filter(|node| is_line && node.kind == NodeKind::Router) {
            node.kind = NodeKind::Adapter;
        }
        let read = Snapshot::parse(&text).unwrap();
        prop_assert_eq!((facts(&read), read.partial), (facts(&fabric), false));
        prop_assert_eq!(changes(&read, &fabric), [""; 0]);
        prop_assert_eq!(&Snapshot::parse(&stored(&read)).unwrap(), &read);
        for log in logs(&text) {
            prop_assert_eq!(&Snapshot::parse(&log).unwrap(), &read);
        }
    }

    #[test]
    fn a_listing_of_some_nodes_differs_from_the_whole_in_nothing(mut fabric in any_fabric(), is_line: bool, chosen: u16) {
        for (index, node) in fabric.nodes.iter_mut().enumerate() {
            node.description = format!("node{index}").as_str().into();
        }
        let is_listed = |node: &crate::Node| (chosen | 1) >> (node.guid.unwrap().0 >> 8 & 15) & 1 != 0;
        let read = Snapshot::parse(&link_info(&fabric, is_line, is_listed)).unwrap();
        prop_assume!(read.partial || read.nodes.len() == fabric.nodes.len());
        prop_assert_eq!((changes(&read, &fabric), changes(&fabric, &read)), (vec![], vec![]));
        prop_assert_eq!(&Snapshot::parse(&stored(&read)).unwrap(), &read);
    }

    #[test]
    fn a_line_lost_from_iblinkinfo_is_noticed_or_does_not_matter(fabric in any_fabric(), is_line: bool, lost: Index) {
        let text = link_info(&fabric, is_line, |_| true);
        let mut lines: Vec<_> = text.lines().collect();
        lines.remove(lost.index(lines.len()));
        if let Ok(read) = Snapshot::parse(&lines.join("\n")) {
            prop_assert!(read.partial || facts(&read) == facts(&Snapshot::parse(&text).unwrap()));
        }
    }

    #[test]
    fn lists_of_nodes_read_back_and_are_compared_only_for_their_kind(fabric in any_fabric()) {
        for &kind in NodeKind::ALL.iter().filter(|&&kind| fabric.nodes.iter().any(|node| node.kind == kind)) {
            let text = node_list(&fabric, kind);
            let read = Snapshot::parse(&text).unwrap();
            let fields = |node: &crate::Node| (node.kind, node.guid, node.description.clone(), node.port_count, node.port(0).map(|own| own.lid));
            prop_assert!(read.nodes.iter().map(fields).eq(fabric.nodes.iter().filter(|node| node.kind == kind).map(fields)));
            let links = Snapshot::parse(&link_info(&fabric, false, |_| true)).unwrap();
            prop_assert_eq!((changes(&read, &links), changes(&fabric, &read)), (vec![], vec![]));
            for log in logs(&text) {
                prop_assert_eq!(&Snapshot::parse(&log).unwrap(), &read);
            }
        }
    }

    #[test]
    fn a_name_map_names_the_nodes_of_every_format(
        mut fabric in any_fabric(),
        (open, close) in prop::sample::select(&[("\t\"", "\""), (" ", ""), ("  \"", "\" # rack 4"), (" “", "”")][..]),
    ) {
        let texts = [topology(&fabric), listing(&fabric), link_info(&fabric, false, |_| true)];
        let mut map = "# names\n\n".to_owned();
        for (index, node) in fabric.nodes.iter_mut().enumerate() {
            node.description = format!("new {index}").as_str().into();
            writeln!(map, "{0}{open}new {index}{close}\n{0} \"second\"", node.guid.unwrap()).unwrap();
        }
        let names = NodeNames::parse(&map).unwrap();
        prop_assert_eq!(&NodeNames::parse(&as_terminal_log(&map)).unwrap(), &names);
        for text in texts {
            let mut read = Snapshot::parse(&text).unwrap();
            read.rename(&names);
            prop_assert_eq!(facts(&read), facts(&fabric));
        }
    }
}

#[test]
fn reads_old_spellings_port_settings_and_odd_states() {
    let fabric = Snapshot::parse(
        r#"Switch 0x0000000000000a00 old switch:
   8    1[  ] ==( 4X 2.5 Gbps   Down/ Polling)==>             [  ] "" ( )
   8    2[ 7] ==( 1X 5.0 Gbps Initialize/  LinkUp) (HOQ:16 VL_Stall:7)==>   0   1[  ] "a" (Could be 4X Could be FDR10 (Found link at QDR))
   8    3[  ] ==( 4X 10.0 Gbps Active/  LinkUp)==>      "Port not available"
   8    4[  ] ==(undefined (3) undefined (7)  ?(9)/   ?(12))==>   5   1[  ] "b" ( )
   8    5[  ] ==(                Down/PortConfigurationTraining)==>             [  ] "" ( )"#,
    )
    .unwrap();
    let port = |number| fabric.port(fabric.end("old switch", number));
    let states = [1, 2, 3, 4].map(|number| port(number).state);
    assert_eq!(states, [Some(PortState::Down), Some(PortState::Init), Some(PortState::Active), None]);
    assert_eq!(port(2).supported.unwrap().to_string(), "4x FDR10");
    let rates: Vec<_> = fabric.links.iter().map(|link| link.rate().to_string()).collect();
    assert_eq!(rates, ["1x DDR", "unknown rate"]);
    assert!(fabric.check(None).to_string().contains("old switch port 5 is down in the physical state"));
}

#[test]
fn what_iblinkinfo_says_a_link_could_be_is_a_fault_if_a_neighbouring_link_reaches_it() {
    let mut fabric = tree();
    (1..=6).for_each(|host| fabric.set_rate(&format!("host{host}"), 1, Width::X1, Speed::Edr));
    let text = link_info(&fabric, false, |_| true);
    assert!(Snapshot::parse(&text).unwrap().check(None).faults.is_empty());
    let check = Snapshot::parse(&text.replace("( )", "(Could be 12X )")).unwrap().check(None).to_string();
    assert!(check.starts_with("narrow-link: 6 links run at 1x EDR, but both ends support 4x EDR"), "{check}");
    assert!(
        check.contains("note: both ends of 6 links support a rate that no link of theirs reaches"),
        "{check}"
    );
}

#[test]
fn a_partial_listing_shows_the_changes_at_its_ports_and_gives_no_false_no() {
    let (whole, mut later) = (tree(), tree());
    later.unplug("leaf1", 3);
    later.unplug("leaf2", 3);
    let leaf =
        Snapshot::parse(&link_info(&later, false, |node| node.description.as_str() == "leaf1")).unwrap();
    assert_eq!(changes(&whole, &leaf), ["link-vanished: leaf1 port 3 - spine1 port 1, 4x EDR"]);
    assert_eq!(changes(&leaf, &whole), ["link-appeared: leaf1 port 3 - spine1 port 1, 4x EDR"]);
    let hosts = Snapshot::parse(&link_info(&whole, false, |node| node.kind == NodeKind::Adapter)).unwrap();
    assert!(hosts.reach("host1", "host2", None).unwrap().reachable);
    assert!(hosts.reach("host1", "host3", None).unwrap_err().to_string().contains("only a part"));
    assert!(hosts.show().to_string().starts_with("6 adapters, 3 switches"));
}

#[test]
fn a_map_does_not_give_a_port_the_name_of_its_neighbour_on_the_card() {
    let mut fabric = tree();
    (fabric.edit("host1", 1).guid, fabric.edit("host2", 1).guid) = (Some(Guid(0xb0)), Some(Guid(0xb1)));
    let mut read = Snapshot::parse(&listing(&fabric)).unwrap();
    read.rename(&NodeNames::parse("0xb0 first").unwrap());
    assert_eq!([0, 1].map(|node| read.nodes[node].description.as_str()), ["first", "host2"]);
}

#[test]
fn damage_is_named_with_its_line() {
    let text = link_info(&tree(), false, |_| true);
    let with = |old, new| Snapshot::parse(&text.replacen(old, new, 1));
    assert_damaged(with("25.78125", "25.7"), Some(2), "not a lane's speed");
    assert_damaged(with("Active", "Activ"), Some(2), "not a port state");
    assert_damaged(with("CA: host1:\n", ""), Some(1), "no Switch, CA or Router line");
    assert_damaged(with("CA: host2:\n", ""), Some(3), "listed twice");
    assert_damaged(with("CA: host1", "< CA: host1"), Some(1), "--diff");
    assert_damaged(Snapshot::parse(&text[..text.len() - 4]), Some(text.lines().count()), "cut short");
    assert_damaged(Snapshot::parse("CA: host1:"), Some(1), "no ports");
    for (text, line) in [(text.clone(), 2), (listing(&tree()), 1)] {
        let twice = format!("{text}$ again\n{text}");
        assert_damaged(Snapshot::parse(&twice), Some(text.lines().count() + 1 + line), "keep one listing");
    }
    assert_damaged(Snapshot::parse("Ca : 0x10 ports 1 \"a"), Some(1), "closing");
    assert_damaged(NodeNames::parse("\n"), None, "empty");
    assert_damaged(NodeNames::parse("0x10 a\nleaf1 0x20"), Some(2), "a node's GUID");
    assert_damaged(NodeNames::parse("0000000000200001 a"), Some(1), "a node's GUID");
}

#[test]
fn cables_that_headings_cannot_tell_apart_are_refused() {
    let mut fabric = tree();
    for node in &mut fabric.nodes {
        node.description = "factory".into();
        node.ports.iter_mut().for_each(|port| port.lid = port.lid.and(Some(0)));
    }
    assert_damaged(Snapshot::parse(&link_info(&fabric, false, |_| true)), Some(6), "--line");
    assert_eq!(facts(&Snapshot::parse(&link_info(&fabric, true, |_| true)).unwrap()), facts(&fabric));
}
