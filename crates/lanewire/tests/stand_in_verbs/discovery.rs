//! Which ports, GIDs and keys a host finds, and how two hosts pair them.

use std::array;

use lanewire::ErrorKind;

use crate::{
    adapter::Adapter,
    host::{connect, exchange, run_as_rank, run_on_node, with_adapters, worker},
    library::{Device, Event},
    support::{MIB, Settings, Transport, assert_mentions, eventually, failure},
};

/// Four on each socket. They share the subnet prefix, and have no path between them.
fn eight_rails() -> [Adapter; 8] {
    array::from_fn(|at| {
        let adapter = Adapter::infiniband(&format!("mlx5_{at}"), 1 + at as u16).rate(400);
        adapter.numa_node(at as u32 / 4).with("rail", at as i64)
    })
}

fn talk(near: Settings<'_>, far: Settings<'_>) {
    exchange(&mut worker(near), &mut worker(far), 8);
}

fn why_no_verbs(settings: Settings<'_>) -> String {
    let builder = Transport::TCP.builder().transports("verbs").devices("all");
    let builder = settings.iter().fold(builder, |builder, (name, value)| builder.set(name, value));
    failure(builder.build(), ErrorKind::Config).to_string()
}

fn last_key_slot(device: &Device) -> i64 {
    device.pairs().last().unwrap().pkey_index
}

#[test]
fn ranks_on_opposite_sockets_pair_rail_with_rail() {
    with_adapters(eight_rails(), |devices| {
        let mut near = worker(&[]);
        run_on_node(1);
        run_as_rank(5);
        let mut far = worker(&[]);
        exchange(&mut near, &mut far, 4 * MIB);
        eventually(|| devices.iter().filter(|device| device.count("bytes") != 0).count() == 4);
        for device in devices {
            // Bulk adds queue pairs, and one without an MTU is not connected yet.
            let pairs = device.pairs();
            assert!(
                pairs.iter().all(|pair| pair.path_mtu == 0 || pair.target.get() == device.name()),
                "{pairs:?}"
            );
            assert_eq!(device.count("retries_exceeded"), 0);
        }
    });
}

#[test]
fn the_ranks_of_a_host_send_their_messages_through_a_port_each() {
    with_adapters(eight_rails(), |devices| {
        let mut far = worker(&[]);
        let mut busiest: [_; 8] = array::from_fn(|rank| {
            run_on_node(rank / 4);
            run_as_rank(rank);
            let (before, mut near) = (devices.each_ref().map(|device| device.count("sends")), worker(&[]));
            (0..40).for_each(|_| exchange(&mut near, &mut far, 8));
            (0..8).max_by_key(|&at| devices[at].count("sends") - before[at]).unwrap()
        });
        busiest.chunks_mut(4).for_each(<[_]>::sort);
        assert_eq!(busiest, [0, 1, 2, 3, 4, 5, 6, 7]);
    });
}

#[test]
fn a_container_finds_the_ninth_device() {
    let adapter = |at: usize| Adapter::infiniband(&format!("mlx5_{at}"), 1 + at as u16);
    let adapters: [_; 10] = array::from_fn(|at| if at == 8 { adapter(at) } else { adapter(at).unlisted() });
    with_adapters(adapters, |devices| {
        talk(&[], &[]);
        assert!(devices[8].count("sends") > 0);
        assert_mentions(why_no_verbs(&[("devices", "mlx5_0")]), &["mlx5_0:1: libibverbs cannot drive it"]);
    });
}

#[test]
fn a_container_finds_its_gid_at_the_end_of_the_table() {
    with_adapters([Adapter::roce_from_slot("mlx5_0", "10.0.0.1", 252)], |[device]| {
        talk(&[], &[("gid_index", "255")]);
        assert!(device.pairs().iter().all(|pair| pair.gid_index == 255));
    });
}

#[test]
fn adapters_that_cannot_work_are_named() {
    let usnic = Adapter::roce("usnic_0", "10.0.0.1").file("node_type", "6: usNIC UDP");
    let iwarp = Adapter::roce("cxgb4_0", "10.0.0.2").file("node_type", "4: RNIC");
    with_adapters([Adapter::efa("rdmap16s27"), usnic, iwarp, Adapter::infiniband("smi0", 1)], |devices| {
        let reasons = [
            "rdmap16s27:1: it is an EFA",
            "usnic_0:1: it is a usNIC",
            "cxgb4_0:1: iWARP",
            "smi0:1: it is a subnet management",
        ];
        assert_mentions(why_no_verbs(&[]), &reasons);
        let mut near = worker(&[("transports", "verbs,tcp")]);
        let far = worker(&[("transports", "verbs,tcp")]);
        let peer = connect(&mut near, &far);
        assert_mentions(near.explain(peer).unwrap(), &["tcp/lo", "an EFA adapter"]);
        assert!(devices.iter().all(|device| device.count("opens") == 0));
    });
}

#[test]
fn a_tenant_uses_its_full_key_wherever_that_lies() {
    let tenant = Adapter::infiniband("mlx5_0", 1).key(0, 0x7fff).key(100, 0x8010).key(127, 0x8020);
    with_adapters([tenant], |[device]| {
        talk(&[], &[]);
        assert_eq!(last_key_slot(device), 100);
        talk(&[("partition", "0x20")], &[("partition", "0x20")]);
        assert_eq!(last_key_slot(device), 127);
    });
}

#[test]
fn a_tenant_reaches_a_server_outside_its_partition_by_the_default_key() {
    let tenant = Adapter::infiniband("mlx5_0", 1).key(0, 0x8010).key(70, 0x7fff);
    with_adapters([tenant, Adapter::infiniband("mlx5_1", 2)], |[tenant, _]| {
        let [inside, outside] = ["mlx5_0", "mlx5_1"].map(|name| [("devices", name)]);
        for (near, far, slot) in [(inside, inside, 0), (inside, outside, 70), (outside, inside, 70)] {
            talk(&near, &far);
            assert_eq!(last_key_slot(tenant), slot);
        }
    });
}

#[test]
fn roce_v2_takes_the_ports_traffic_class_or_else_106() {
    let set_up = Adapter::roce("mlx5_1", "10.0.0.2").file("tc/1/traffic_class", "Global tclass=162");
    with_adapters([Adapter::roce("mlx5_0", "10.0.0.1"), set_up], |devices| {
        for (setting, wanted) in [("auto", [106, 162]), ("0", [0, 0]), ("96", [96, 96])] {
            let [near, far] =
                ["mlx5_0", "mlx5_1"].map(|name| [("devices", name), ("traffic_class", setting)]);
            talk(&near, &far);
            assert_eq!(devices.each_ref().map(|device| device.pairs().last().unwrap().traffic_class), wanted);
        }
    });
}

#[test]
fn a_port_keeps_its_offered_key_when_the_table_changes() {
    with_adapters([Adapter::infiniband("mlx5_0", 1).key(0, 0x8010)], |[device]| {
        let [mut near, mut far] = [(); 2].map(|()| worker(&[]));
        device.change_port(&[("pkeys/0", "0x8020"), ("pkeys/9", "0x8010")], Event::PkeyChange);
        exchange(&mut near, &mut far, 8);
        assert_eq!(last_key_slot(device), 9);
    });
}

#[test]
fn start_up_reads_no_key_behind_the_one_that_it_uses() {
    with_adapters([Adapter::infiniband("mlx5_0", 1).port_file("pkeys/1", "unreadable")], |_| {
        talk(&[], &[]);
        assert_mentions(why_no_verbs(&[("partition", "0x10")]), &["pkeys/1", "is not a partition key"]);
    });
}
