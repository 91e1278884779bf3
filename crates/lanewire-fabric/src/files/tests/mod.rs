mod link_info;

use std::{
    fmt::Write as _,
    fs,
    io::Write as _,
    os::unix::fs::{PermissionsExt, symlink},
};

use proptest::{collection::vec, prelude::*, sample::Index, test_runner::Config};
use tempfile::TempDir;

use self::link_info::{link_info, node_list};
use super::*;
use crate::{
    End, Guid, NodeKind, Pkey,
    testing::{any_fabric, facts, seeded, tree},
};

fn address(fabric: &Snapshot, end: End) -> (u16, u64) {
    let own = fabric.port(End { port: if fabric.is_switch(end) { 0 } else { end.port }, ..end });
    (own.lid.unwrap(), own.guid.unwrap().0)
}

/// Prints as `ibnetdiscover` does.
fn topology(fabric: &Snapshot) -> String {
    let name = |node: usize| {
        format!(
            "\"{}-{:016x}\"",
            ["H", "S", "R"][fabric.nodes[node].kind as usize],
            fabric.nodes[node].guid.unwrap().0
        )
    };
    let port = |end: End| match fabric.is_switch(end) {
        true => format!("[{}]", end.port),
        false => format!("[{}]({:x}) ", end.port, address(fabric, end).1),
    };
    let mut text = "#\n# Topology file: generated on Mon Jan  5 10:00:00 2026\n#\n".to_owned();
    for (index, node) in fabric.nodes.iter().enumerate() {
        let word = ["Ca", "Switch", "Rt"][node.kind as usize];
        write!(text, "\nvendid=0x2c9\ndevid=0x7\n{}guid={}\n", word.to_lowercase(), node.guid.unwrap())
            .unwrap();
        write!(text, "{word}\t{} {}\t\t# \"{}\"", node.port_count, name(index), node.description.as_str())
            .unwrap();
        for (end, own) in fabric.ports_of(index) {
            let Some(link) = fabric.link_at(end) else {
                write!(text, " base port 0 lid {} lmc 0", own.lid.unwrap()).unwrap();
                continue;
            };
            let (peer, lid) =
                (link.other(end), own.lid.map_or(String::new(), |lid| format!("lid {lid} lmc 0 ")));
            write!(text, "\n{}\t{}{}\t\t# {lid}", port(end), name(peer.node), port(peer)).unwrap();
            let (description, rate) =
                (fabric.nodes[peer.node].description.as_str(), link.rate().to_string().replace(' ', ""));
            write!(text, "\"{description}\" lid {} {rate}", address(fabric, peer).0).unwrap();
        }
        text.push('\n');
    }
    text
}

/// Prints as `ibnetdiscover --ports` does.
fn listing(fabric: &Snapshot) -> String {
    let side = |end: End| {
        let (lid, guid) = address(fabric, end);
        format!(
            "{} {lid:5} {:2} {guid:#018x}",
            ["CA", "SW", "RT"][fabric.nodes[end.node].kind as usize],
            end.port
        )
    };
    let name = |end: End| fabric.nodes[end.node].description.as_str();
    let line = |(end, _)| {
        let (link, peer) = (fabric.link_at(end)?, fabric.peer(end)?);
        Some(format!(
            "{} {} - {} ( '{}' - '{}' )\n",
            side(end),
            link.rate(),
            side(peer),
            name(end),
            name(peer)
        ))
    };
    fabric.ports().filter_map(line).collect()
}

fn stored(fabric: &Snapshot) -> String {
    let mut bytes = vec![];
    json::write(fabric, &mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

fn as_terminal_log(text: &str) -> String {
    format!("[root@head ~]# cat saved\n# before the move\n{text}\n\x1b[01;32mroot@head\x1b[00m:\x1b[01;34m~\x1b[00m$ ").replace('\n', " \r\n")
}

/// A command's output as terminals and loggers save it.
fn logs(text: &str) -> [String; 5] {
    let each_line = |format: fn(usize, &str) -> String| -> String {
        text.lines().enumerate().map(|(index, line)| format(index, line)).collect()
    };
    [
        as_terminal_log(text),
        format!(
            "sw1 [standalone: master] > run\n{}\rsw1 [ mgmt-ha-active ] (config) # ",
            text.replace('\t', "")
        ),
        format!(
            "head:/tmp # ibstat\nCA 'mlx5_0'\nhead:/tmp # run\n{text}head:/tmp # uptime\n up 3 days\nhead:/tmp # exit\nlogout\n"
        ),
        format!(
            "\x1b]0;head\x07\x1b[H\x1b[2J{}\nScript done on Monday\n",
            each_line(|index, line| match index % 4 {
                0 => format!("\x1b[7m--More--(3%)\x1b[m\r\x1b[K{line}\r\n"),
                1 => format!(" --More-- {0}{1}{0}{line}\r\n", "\x08".repeat(10), " ".repeat(10)),
                2 => format!("lines 1-24 \r{line}\r\r\n"),
                _ => format!("{}\r\n", line.replacen('0', "\x1b[01;31m\x1b[K0\x1b[m\x1b[K", 1)),
            })
        ),
        each_line(|index, line| {
            format!(
                "{} {line}\n",
                ["[2026-01-05 10:00:00.123]", "2026-01-05 10:00:00", "10:00:00"][index % 3]
            )
        }),
    ]
}

#[track_caller]
fn assert_damaged<T: std::fmt::Debug>(outcome: Parsed<T>, line: Option<usize>, cause: &str) {
    let damage = outcome.unwrap_err();
    assert!(damage.line == line && damage.cause.contains(cause), "{damage:?}");
}

const CONF: &str =
    "Default=0x7fff, ipoib : ALL=full;\nA=0x10, defmember=full :\n 0x100001, ALL_CAS=limited, SELF ;\n";

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn each_format_reads_back_what_was_printed(fabric in any_fabric()) {
        for text in [topology(&fabric), listing(&fabric), stored(&fabric)] {
            let read = Snapshot::parse(&text).unwrap();
            prop_assert_eq!(facts(&read), facts(&fabric));
            prop_assert_eq!(read.diff(&fabric).to_string(), "no changes");
            prop_assert_eq!(&Snapshot::parse(&text.replace('\n', "\r")).unwrap(), &read);
            prop_assert_eq!(Snapshot::parse(&as_terminal_log(&text)).unwrap(), read);
        }
        let fabric = fabric.scanned();
        prop_assert_eq!(&Snapshot::parse(&stored(&fabric)).unwrap(), &fabric);
        prop_assert_eq!(&Snapshot::parse(&serde_json::to_string_pretty(&fabric.show()).unwrap()).unwrap(), &fabric);
    }

    #[test]
    fn a_terminals_log_reads_as_the_plain_output(fabric in any_fabric(), format in 0..2_usize, form in 0..5_usize) {
        let text = [topology, listing][format](&fabric);
        let log = node_list(&fabric, NodeKind::Switch) + "$ next\n" + &logs(&text)[form];
        prop_assert_eq!(Snapshot::parse(&log).unwrap(), Snapshot::parse(&text).unwrap());
    }

    #[test]
    fn a_lost_line_is_noticed_or_does_not_matter(fabric in any_fabric(), lost: Index) {
        for text in [topology(&fabric), listing(&fabric)] {
            let mut lines: Vec<_> = text.lines().collect();
            lines.remove(lost.index(lines.len()));
            match Snapshot::parse(&lines.join("\n")) {
                Ok(read) => prop_assert_eq!(facts(&read), facts(&fabric)),
                Err(damage) => prop_assert!(damage.line.is_some_and(|line| line <= lines.len()), "{damage:?}"),
            }
        }
    }

    #[test]
    fn damage_gives_an_error_or_a_fabric_that_every_report_can_use(
        fabric in any_fabric(),
        edits in vec((any::<Index>(), prop::sample::select(&b"019[]()\"'#=:;,x \n\x1b\xff"[..])), 1..3),
    ) {
        let damaged = |text: &str| {
            let mut bytes = text.as_bytes().to_vec();
            edits.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
            String::from_utf8_lossy(&bytes).into_owned()
        };
        let partitions = Partitions::parse(&damaged(CONF)).ok();
        let other = [link_info(&fabric, false, |_| true), link_info(&fabric, true, |_| true), node_list(&fabric, NodeKind::Switch)];
        for text in [topology(&fabric), listing(&fabric), stored(&fabric.clone().scanned()), edits[0].0.get(&other).clone()] {
            let said = match Snapshot::parse(&damaged(&text)) {
                Err(damage) => damage.cause,
                Ok(read) => {
                    let reach = read.reach("first", "5", None).map(|reach| reach.to_string());
                    let reach = reach.unwrap_or_else(|error| error.to_string());
                    format!("{} {} {} {reach}", read.show(), read.check(partitions.as_ref()), fabric.diff(&read))
                }
            };
            prop_assert!(!said.contains('\u{1b}'), "{said:?}");
        }
    }

    #[test]
    fn partitions_read_the_same_in_any_layout(
        partitions in prop::collection::btree_map(1..0x7fff_u16, (any::<bool>(), vec((1..u64::MAX, any::<Option<bool>>()), 0..4)), 1..4),
        gap in prop::sample::select(&["", " ", "\n\t", " # note; a=b\n"][..]),
    ) {
        let word = |is_full| if is_full { "full" } else { "limited" };
        let mut text = String::new();
        for (key, (default, members)) in &partitions {
            let member = |(guid, is_full): &(u64, Option<bool>)| format!("{guid:#x}{}", is_full.map_or(String::new(), |is_full| format!("={}", word(is_full))));
            let members = crate::text::joined(members.iter().map(member), &format!(",{gap}"));
            write!(text, "p{key} = {:#x}, mtu=5, defmember={}:{gap}{members};{gap}", key | 0x8000, word(*default)).unwrap();
        }
        let read = Partitions::parse(&text).unwrap();
        prop_assert_eq!(&Partitions::parse(&as_terminal_log(&text)).unwrap(), &read);
        prop_assert_eq!(read.by_key.len(), partitions.len() + 1);
        for (key, (default, members)) in partitions {
            let expected: Vec<_> = members.iter().map(|&(guid, is_full)| (Member::Port(Guid(guid)), is_full.unwrap_or(default))).collect();
            prop_assert_eq!(&read.by_key[&Pkey(key)].members, &expected);
        }
    }
}

#[test]
fn reads_grouped_output_old_spellings_and_the_tools_own_remarks() {
    let fabric = Snapshot::parse(
        r#"Last login: Mon Jan  5 10:00:00 2026
DR path slid 0; dlid 0; 0,1 -> new Switch {0000000000000a00} portnum 0 lid 0-0 ""
Chassis 1 (guid 0xa00)
switchguids=0xa00	# ISR9288 Line 1 Chip 1
Switch 24 "S-0000000000000a00"  # Old Switch base port 0 lid 6 lmc 0
[1][ext 7] "H-0000000000000b00"[2]  # "node1 HCA-1" lid 4 4xDDR s=2 w=2 v=4
src/query_smp.c:195; umad (DR path slid 0; dlid 0; 0,1,3 Attr 0x11:0) bad status 110; Connection timed out
ibwarn: [71] mad_rpc: _do_madrpc failed
Non-Chassis Nodes
hcaguids=0xb00
Hca 2 "H-0000000000000b00"  # node1 HCA-1
[2] "S-0000000000000a00"[1][ext 7] w=2  # lid 4 lmc 1 "Old Switch" lid 6 1x???"#,
    )
    .unwrap();
    let (switch, host) = (fabric.end("Old Switch", 0), fabric.end("node1 HCA-1", 2));
    assert_eq!((fabric.port(switch).lids(), fabric.port(host).lids()), (6..7, 4..6));
    assert_eq!(fabric.nodes[host.node].guid, Some(Guid(0xb00)));
    assert_eq!(fabric.link_at(host).unwrap().rate().to_string(), "1x DDR");
}

#[test]
fn reads_ports_without_cables_and_lists_of_nodes() {
    let fabric =
        Snapshot::parse("\x1b[1;32mSW 2 7 0x0000000000000a00 4x ???          'leaf'\x1b[0m").unwrap();
    assert_eq!((fabric.nodes[0].port_count, fabric.links.len()), (7, 0));
    let list = Snapshot::parse("Router\t : 0x0000000000000b00 ports 2 devid 0x1003 vendid 0x2c9 \"a \"b\"\"")
        .unwrap();
    assert_eq!((list.nodes[0].kind, list.nodes[0].description.as_str()), (NodeKind::Router, "a \"b\""));
    assert!(list.reach("a", "a", None).unwrap_err().to_string().contains("no cables"));
}

#[test]
fn two_sections_with_one_guid_stay_two_nodes() {
    let mut fabric = tree();
    fabric.nodes[3].guid = fabric.nodes[0].guid;
    assert_eq!(facts(&Snapshot::parse(&topology(&fabric)).unwrap()), facts(&fabric));
}

#[test]
fn damage_is_named_with_its_line() {
    let (text, ports, json) = (topology(&tree()), listing(&tree()), stored(&tree()));
    let with = |text: &str, old, new| Snapshot::parse(&text.replacen(old, new, 1));
    assert_damaged(with(&text, "4xEDR", "4xED"), Some(9), "`ED` is not a link speed");
    assert_damaged(with(&text, "[1](", "[2]("), Some(9), "port 2 is beyond the node's 1 ports");
    assert_damaged(with(&text, "lid 1 ", "lid 70000 "), Some(9), "expected a LID, found `70000`");
    assert_damaged(with(&text, "Ca\t", "Cq\t"), Some(8), "is not a line of a topology file");
    assert_damaged(with(&text, "Ca\t", "< Ca\t"), Some(8), "--diff");
    assert_damaged(
        Snapshot::parse(&text[..text.find("\nvendid=0x2c9\ndevid=0x7\nswitch").unwrap()]),
        Some(9),
        "cut short",
    );
    assert_damaged(Snapshot::parse(&text.repeat(2)), Some(text.lines().count() + 2), "a second topology");
    assert_damaged(with(&ports, "- SW", "- XX"), Some(1), "expected CA, SW or RT");
    assert_damaged(with(&json, "\"adapter\"", "\"toaster\""), Some(3), "`toaster` is not a kind of node");
    assert_damaged(with(&json, "\"version\":1", "\"version\":2"), Some(1), "version 2");
    assert_damaged(with(&json, "{\"node\":8,", "{\"node\":99,"), Some(16), "no port 1 of node 99");
    assert_damaged(Snapshot::parse(&json[..json.find("host3").unwrap()]), Some(5), "cut short");
    assert_damaged(Snapshot::parse("{\"name\":\"x\"}"), Some(1), "not a snapshot");
    assert_damaged(Snapshot::parse("\nhello"), Some(2), "neither a snapshot nor");
    assert_damaged(Snapshot::parse("# nothing\n"), None, "no nodes");
    assert_damaged(Partitions::parse("A=1 : ALL\nB=2 : ALL;"), Some(2), "no closing `;`");
    assert_damaged(Partitions::parse("\nA=0x10000 : ALL;"), Some(2), "a 16-bit key");
    assert_damaged(Partitions::parse("A=1 : ALL=Full;"), Some(1), "full, limited or both");
    assert_damaged(Partitions::parse("A=1 : node1;"), Some(1), "a port's GUID");
    assert_damaged(Partitions::parse("A=1 ALL;"), Some(1), "no `:`");
}

#[test]
fn a_file_from_windows_reads_the_same_and_a_huge_one_is_refused() {
    let folder = TempDir::new().unwrap();
    let (path, text) = (folder.path().join("saved"), format!("\u{feff}{}", listing(&tree())));
    for bytes in [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        fs::write(&path, bytes).unwrap();
        assert_eq!(facts(&Snapshot::read(&path).unwrap()), facts(&tree()));
    }
    File::create(&path).unwrap().set_len(SIZE_LIMIT + 1).unwrap();
    assert!(Snapshot::read(&path).unwrap_err().to_string().ends_with("limit of 256 MiB"));
}

#[test]
fn a_file_is_replaced_whole_or_not_at_all() {
    let folder = TempDir::new().unwrap();
    let (path, link) = (folder.path().join("fabric"), folder.path().join("latest"));
    fs::write(&path, "old").unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    symlink("fabric", &link).unwrap();
    let destination = Destination::new(&link).unwrap();
    let failure = destination
        .write(|out| out.write_all(&[0; 100_000]).and(Err(std::io::ErrorKind::StorageFull.into())));
    assert!(failure.is_err());
    assert_eq!(fs::read_to_string(&path).unwrap(), "old");

    tree().write(&destination).unwrap();
    assert_eq!(Snapshot::read(&path).unwrap(), tree());
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);
    assert!(link.is_symlink() && fs::read_dir(folder.path()).unwrap().count() == 2);
    assert!(
        Destination::new(folder.path().join("missing/fabric")).is_err()
            && Destination::new(folder.path()).is_err()
    );
}

#[test]
fn a_line_is_too_long_for_opensm_from_4095_bytes_on() {
    let line = |start: &str, length: usize| format!("{start}{}1;", " ".repeat(length - start.len() - 2));
    let text = [line("A=1 :", 4094), line("B=2 :", 4095), line("# é", 5000)].join("\n");
    for text in [text.replace('\n', "\r\n"), text] {
        assert_eq!(Partitions::parse(&text).unwrap().long_lines, [(2, 4095), (3, 5000)]);
    }
}

#[test]
fn output_that_a_word_processor_has_changed_reads_the_same() {
    for text in [topology(&tree()), listing(&tree()), link_info(&tree(), true, |_| true)] {
        let pasted = text.replace(" - ", " – ").replace(' ', "\u{a0}").replace('\'', "’").replace('"', "”");
        assert_eq!(Snapshot::parse(&pasted).unwrap(), Snapshot::parse(&text).unwrap());
    }
    let mut fabric = tree();
    fabric.nodes[0].description = "“a”\u{a0}–".into();
    assert_eq!(Snapshot::parse(&stored(&fabric)).unwrap(), fabric);
}
