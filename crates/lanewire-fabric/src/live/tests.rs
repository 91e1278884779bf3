//! Scans of made-up fabrics, for what a simulator lacks: XDR, enforcement, and losses that repeat from run to
//! run.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::{
    exchange::{Arrival, Packet, Recipient, Wire, field, put, u16_at},
    *,
};
use crate::{
    End, NodeKind, Pkey, Speed,
    snapshot::{Counter, Counters},
    testing::{any_fabric, facts, seeded, tree},
};

/// A subnet that answers queries from a snapshot, whose first node runs the scan. It never blocks.
struct Model<F> {
    fabric: Snapshot,
    /// Whether the request with this number, to this node, gets lost.
    is_lost: F,
    sent: usize,
    arrivals: VecDeque<Arrival>,
}

impl<F> Model<F> {
    fn follow(&self, packet: &Packet) -> Option<End> {
        let start = self.fabric.ports_of(0).next()?.0;
        packet[129..][..packet[7].into()].iter().enumerate().try_fold(start, |at, (hop, &port)| {
            self.fabric.peer(End { port, ..at }).filter(|_| hop == 0 || self.fabric.is_switch(at))
        })
    }

    /// Only nodes that have been given counters answer for them.
    fn agent_with_counters(&self, lid: u16) -> Option<End> {
        let (end, _) = self.fabric.endpoints().find(|(_, port)| port.lid == Some(lid))?;
        self.fabric.ports_of(end.node).any(|(_, port)| port.errors.is_some()).then_some(end)
    }

    fn counters(&self, node: usize, packet: &mut Packet) {
        /// The first bit and the width of each counter in PortCounters.
        const FIELDS: [(usize, usize); 12] = [
            (32, 16),
            (48, 8),
            (56, 8),
            (64, 16),
            (80, 16),
            (96, 16),
            (112, 16),
            (128, 8),
            (136, 8),
            (152, 4),
            (156, 4),
            (176, 16),
        ];
        let mut all = self.fabric.ports_of(node).filter_map(|(_, port)| port.errors.as_ref());
        let is_extended = all.any(|counters| counters.is_extended);
        let counters =
            self.fabric.nodes[node].port(packet[65]).and_then(|port| port.errors.clone()).unwrap_or_default();
        let (attribute, data) = (u16_at(packet, 16), &mut packet[64..]);
        for (index, &counter) in Counter::ALL.iter().enumerate() {
            let (start, width) = match attribute {
                0x01 => return put(data, 2, [2, 0, 0, 0, 0, u8::from(is_extended) << 6]),
                0x12 => FIELDS[index],
                _ => (576 + 64 * index, 64),
            };
            for bit in (0..width).filter(|bit| counters.get(counter) >> (width - 1 - bit) & 1 != 0) {
                data[(start + bit) / 8] |= 0x80 >> ((start + bit) % 8);
            }
        }
    }

    fn attribute(&self, at: End, attribute: u16, modifier: u32) -> [u8; 64] {
        let (node, is_switch, mut data) = (&self.fabric.nodes[at.node], self.fabric.is_switch(at), [0; 64]);
        let asked = |number: u32| End { port: if is_switch { number as u8 } else { at.port }, ..at };
        let speed = self.fabric.link_at(asked(modifier)).and_then(|link| link.speed);
        match attribute {
            0x10 => {
                data[..node.description.as_str().len()].copy_from_slice(node.description.as_str().as_bytes())
            }
            0x11 => {
                put(&mut data, 2, [node.kind as u8 + 1, node.port_count]);
                put(&mut data, 12, node.guid.unwrap().0.to_be_bytes());
                put(&mut data, 20, self.fabric.port(asked(0)).guid.unwrap().0.to_be_bytes());
                put(&mut data, 28, [0, 40, 0x10, 0x03]);
                data[36] = at.port;
            }
            0x12 if node.description.as_str() == "vast" => put(&mut data, 14, [0xff, 0xff]),
            0x12 => data[15] = 32,
            0x15 => {
                let port = node.port(asked(modifier).port).cloned().unwrap_or_default();
                put(&mut data, 16, port.lid.unwrap_or(0).to_be_bytes());
                if self.fabric.is_endpoint(asked(modifier)) {
                    (data[22], data[60]) = (0xc0, 0x08);
                }
                put(&mut data, 32, if speed.is_some() { [4, 0x50] } else { [1, 0x20] });
                data[43] = u8::from(port.enforces_inbound) << 3 | u8::from(port.enforces_outbound) << 2;
                if let Some(link) = self.fabric.link_at(asked(modifier)) {
                    data[31] = [1, 16, 2, 4, 8][link.width.unwrap() as usize];
                    data[35] = [1, 2, 4, 4, 4, 4, 4, 4, 4][link.speed.unwrap() as usize] << 4;
                    data[62] = [0, 0, 0, 0, 1, 2, 4, 8, 0][link.speed.unwrap() as usize] << 4;
                    data[56] = u8::from(speed == Some(Speed::Xdr)) << 5;
                }
            }
            0x16 => {
                let table = node
                    .port(asked(modifier >> 16).port)
                    .and_then(|port| port.pkeys.clone())
                    .unwrap_or_default();
                for (slot, key) in table.iter().skip(32 * (modifier & 0xffff) as usize).take(32).enumerate() {
                    put(&mut data, 2 * slot, key.0.to_be_bytes());
                }
            }
            0xff90 => data[15] = u8::from(speed == Some(Speed::Fdr10)),
            _ => panic!("attribute {attribute:#x}"),
        }
        data
    }
}

impl<F: FnMut(usize, usize) -> bool> Wire for Model<F> {
    fn send(&mut self, to: Recipient, request: &Packet, _: Duration) -> Result<()> {
        assert_eq!(request[3], 1, "only Get may be sent");
        assert!(self.arrivals.len() < 8 && self.sent < 100_000, "too many in flight, or no end");
        self.sent += 1;
        let target = match to {
            Recipient::Port { lid, .. } => self.agent_with_counters(lid),
            _ => self.follow(request),
        };
        let (mut packet, target) = (*request, target.filter(|at| !(self.is_lost)(self.sent, at.node)));
        if let (Some(at), Recipient::Port { .. }) = (target, to) {
            self.counters(at.node, &mut packet);
        } else if let Some(at) = target {
            put(&mut packet, 3, [0x81, 0x80, 0]);
            put(
                &mut packet,
                64,
                self.attribute(at, u16_at(request, 16), u32::from_be_bytes(field(request, 20))),
            );
        }
        // Deliver the responses out of order.
        self.arrivals
            .insert(self.sent % (self.arrivals.len() + 1), Arrival { packet, is_returned: target.is_none() });
        Ok(())
    }

    fn receive(&mut self, _: Duration) -> Result<Option<Arrival>> {
        Ok(Some(self.arrivals.pop_front().expect("waiting for nothing")))
    }
}

fn scan_losing(
    fabric: &Snapshot,
    retries: u8,
    is_lost: impl FnMut(usize, usize) -> bool,
) -> Result<Snapshot> {
    let model = Model { fabric: fabric.clone(), is_lost, sent: 0, arrivals: VecDeque::new() };
    let counters = fabric.has_counters();
    scan::scan(
        &mut Exchange::new(model, SubnetOptions { retries, counters, ..SubnetOptions::default() }),
        &mut |_| {},
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_scan_finds_any_fabric_through_losses(fabric in any_fabric(), period in 5..40_usize) {
        let scanned = scan_losing(&fabric, 20, |number, _| number % period == 0).unwrap();
        prop_assert_eq!(facts(&scanned), facts(&fabric));
        prop_assert_eq!(scanned.unanswered, []);
    }

    #[test]
    fn a_scan_reads_every_counter_through_losses(mut fabric in any_fabric(), seed: u64, period in 5..40_usize) {
        for (index, node) in fabric.nodes.iter_mut().enumerate() {
            let is_extended = index % 2 == 0;
            for port in node.ports.iter_mut().filter(|port| port.number != 0) {
                let count = |counter: Counter| {
                    let bits = seed.rotate_left(5 * counter as u32 + u32::from(port.number));
                    (counter, if is_extended { bits } else { bits & [0xffff, 0xff, 0xff, 0xffff, 0xffff, 0xffff, 0xffff, 0xff, 0xff, 0xf, 0xf, 0xffff][counter as usize] })
                };
                port.errors = Some(Counters::new(Counter::ALL.iter().copied().map(count), is_extended));
            }
        }
        let scanned = scan_losing(&fabric, 20, |number, _| number % period == 0).unwrap();
        for (end, port) in fabric.ports() {
            let node = scanned.nodes.iter().find(|node| node.guid == fabric.nodes[end.node].guid).unwrap();
            prop_assert_eq!(&node.port(end.port).unwrap().errors, &port.errors);
        }
    }

    #[test]
    fn a_scan_without_retries_invents_nothing_and_admits_its_gaps(fabric in any_fabric(), lost in 2..120_usize) {
        let scanned = scan_losing(&fabric, 0, |number, _| number == lost).unwrap();
        let guids = |snapshot: &Snapshot| snapshot.nodes.iter().map(|node| node.guid).collect::<std::collections::BTreeSet<_>>();
        prop_assert_eq!(guids(&scanned).len(), scanned.nodes.len());
        prop_assert!(scanned.links.len() == fabric.links.len() || !scanned.unanswered.is_empty());
    }
}

#[test]
fn nodes_with_one_guid_are_told_apart() {
    for [original, copy] in
        [["host2", "host5"], ["host1", "host3"], ["leaf1", "leaf2"], ["leaf2", "leaf3"], ["spine1", "spine2"]]
    {
        let mut fabric = tree();
        let (original, copy) = (fabric.end(original, 0).node, fabric.end(copy, 0).node);
        fabric.nodes[copy].guid = fabric.nodes[original].guid;
        assert_eq!(facts(&scan_losing(&fabric, 0, |_, _| false).unwrap()), facts(&fabric));
    }
}

#[test]
fn keys_keep_their_slots_and_enforcement_is_read() {
    let mut fabric = tree().scanned();
    let table = [vec![0x7fff], vec![0; 34], vec![0x8010]].concat();
    fabric.set_keys("host4", 1, &table);
    fabric.set_keys("leaf2", 2, &[0x8020]);
    fabric.edit("leaf2", 2).enforces_outbound = true;
    let mut scanned = scan_losing(&fabric, 0, |_, _| false).unwrap();
    assert_eq!(scanned.edit("host4", 1).pkeys, fabric.edit("host4", 1).pkeys);
    let port = scanned.edit("leaf2", 2);
    assert_eq!(
        (&port.pkeys, port.enforces_inbound, port.enforces_outbound),
        (&Some(vec![Pkey(0x8020)]), false, true)
    );
}

#[test]
fn vast_key_tables_are_read_whole_across_batches() {
    let mut fabric = Snapshot::default();
    let node = fabric.add(NodeKind::Switch, "vast", 9);
    (0..=9).for_each(|port| fabric.set_keys("vast", port, &[0x8010 + u16::from(port)]));
    let scanned = scan_losing(&fabric, 0, |_, _| false).unwrap();
    let tables =
        |snapshot: &Snapshot| snapshot.ports_of(node).map(|(_, port)| port.pkeys.clone()).collect::<Vec<_>>();
    assert_eq!(tables(&scanned), tables(&fabric));
}

#[test]
fn a_silent_node_is_listed_and_the_rest_is_found() {
    let (fabric, mut asked) = (tree(), 0);
    let scanned = scan_losing(&fabric, 2, |_, node| {
        asked += usize::from(node == 3);
        node == 3
    })
    .unwrap();
    assert_eq!((scanned.nodes.len(), asked), (fabric.nodes.len() - 1, 3));
    assert!(
        scanned.show().to_string().ends_with("the node behind leaf2 port 2 did not answer (route 0,1,3,2,2)")
    );
}

#[test]
fn a_dead_port_or_a_missing_cable_at_home_is_an_error() {
    assert!(
        scan_losing(&tree(), 1, |_, _| true).unwrap_err().to_string().contains("own port does not answer")
    );
    let mut fabric = tree();
    fabric.unplug("host1", 1);
    assert!(scan_losing(&fabric, 1, |_, _| false).unwrap_err().to_string().contains("Polling"));
}

#[test]
fn a_chain_longer_than_a_route_ends_with_a_remark() {
    let mut chain = Snapshot::default();
    for node in 0..70 {
        chain.add(NodeKind::Switch, &format!("s{node}"), 2);
        if node > 0 {
            chain.plug([End { node: node - 1, port: 2 }, End { node, port: 1 }], crate::testing::EDR);
        }
    }
    let scanned = scan_losing(&chain, 0, |_, _| false).unwrap();
    assert_eq!((scanned.nodes.len(), scanned.unanswered[0].at), (64, scanned.end("s63", 2)));
}

#[test]
fn counters_are_not_asked_where_the_answer_cannot_come_or_may_be_anothers() {
    let mut fabric = tree().scanned().without_errors();
    fabric.edit("host2", 1).errors = None;
    fabric.edit("host4", 1).lid = fabric.edit("host3", 1).lid;
    ["host1", "host5"].iter().for_each(|host| fabric.set_keys(host, 1, &[0x7fff]));
    let scanned = scan_losing(&fabric, 1, |_, _| false).unwrap();
    let check = scanned.check(None).to_string();
    assert!(
        check.contains("4 ports could not be read: host2 port 1, host3 port 1, host4 port 1, host5 port 1"),
        "{check}"
    );
    assert!(check.contains("is a limited member") && scanned.unanswered.is_empty(), "{check}");

    fabric.edit("host1", 1).lid = Some(0);
    let scanned = scan_losing(&fabric, 1, |_, _| false).unwrap();
    assert!(!scanned.has_counters() && scanned.show().to_string().contains("was not active"));
}

#[test]
fn a_scan_gives_up_on_counters_after_a_silent_sample() {
    let mut fabric = Snapshot::default();
    let switch = fabric.add(NodeKind::Switch, "leaf", 200);
    for port in 1..=200 {
        let node = fabric.add(NodeKind::Adapter, "host", 1);
        fabric.plug([End { node: switch, port }, End { node, port: 1 }], crate::testing::EDR);
    }
    fabric.edit("leaf", 7).errors = Some(Counters::new([(Counter::Symbol, 3)], false));
    let scanned = scan_losing(&fabric, 0, |_, _| false).unwrap();
    assert_eq!(scanned.port(scanned.end("leaf", 7)).errors, fabric.edit("leaf", 7).errors);
    assert!(scanned.show().to_string().contains("no adapter of a sample gave its error counters"));
}
