use tempfile::TempDir;

use super::*;

/// Writes a sysfs tree from lines of `DEVICE/PORT/FILE CONTENTS`.
fn sysfs(files: &str) -> TempDir {
    let root = TempDir::new().unwrap();
    fs::create_dir(root.path().join("class")).unwrap();
    for (name, contents) in files.lines().filter_map(|line| line.trim().split_once(' ')) {
        let file = root.path().join("class/infiniband").join(name.replacen('/', "/ports/", 1));
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, format!("{contents}\n")).unwrap();
    }
    root
}

#[test]
fn reads_an_infiniband_port() {
    let ports = local_ports(sysfs(
        "mlx5_0/1/state 4: ACTIVE
         mlx5_0/1/phys_state 5: LinkUp
         mlx5_0/1/lid 0x1a
         mlx5_0/1/rate 2.5 Gb/sec (1X SDR)
         mlx5_0/1/gids/0 fe80:0000:0000:0000:0002:c903:0000:0001
         mlx5_0/1/gids/1 fe80:0000:0000:0000:0000:0000:0000:0000
         mlx5_0/1/pkeys/0 0x7fff
         mlx5_0/1/pkeys/1 0x0000
         mlx5_0/1/pkeys/10 0x8010
         mlx5_0/1/pkeys/11 0x8000
         mlx5_0/1/counters/symbol_error 7
         mlx5_0/1/counters/link_downed N/A (no PMA)
         mlx5_0/1/counters/port_rcv_data 99",
    ))
    .unwrap();
    let [port] = &ports[..] else { panic!("{ports:?}") };
    assert_eq!((port.technology, port.state), (Technology::InfiniBand, Some(PortState::Active)));
    assert_eq!((port.lid, port.lid_usable, port.gigabits), (26, true, Some(2.5)));
    assert_eq!(port.gids.iter().map(|gid| gid.gid.to_string()).collect::<Vec<_>>(), ["fe80::2:c903:0:1"]);
    assert_eq!((port.pkeys.len(), port.pkeys[0], port.pkeys[10]), (11, Pkey(0x7fff), Pkey(0x8010)));
    assert_eq!(port.error_counters, [("symbol_error".into(), 7)].into());
    assert!(port.to_string().contains("[10] 0x8010, full"), "{port}");
}

#[test]
fn a_lid_is_usable_only_while_the_link_is_up() {
    for (state, physical) in
        [("1: DOWN", "2: Polling"), ("2: INIT", "5: LinkUp"), ("4: ACTIVE", "3: Disabled")]
    {
        let tree =
            sysfs(&format!("hfi1_0/1/state {state}\nhfi1_0/1/phys_state {physical}\nhfi1_0/1/lid 0x10005"));
        let port = &local_ports(tree).unwrap()[0];
        assert_eq!(port.technology, Technology::OmniPath);
        assert_eq!((port.lid, port.lid_usable, port.stale_lid), (0, false, Some(0x10005)));
        assert!(port.to_string().contains("not usable"), "{port}");
    }
}

#[test]
fn roce_has_typed_gids_and_no_lid() {
    let ports = local_ports(sysfs(
        "rxe10/1/link_layer Ethernet
         rxe2/1/link_layer Ethernet
         rxe2/1/state 4: ACTIVE
         rxe2/1/lid 0x0
         rxe2/1/gids/1 0000:0000:0000:0000:0000:ffff:c000:0201
         rxe2/1/gid_attrs/types/1 RoCE v2
         rxe2/1/gid_attrs/ndevs/1 eth0",
    ))
    .unwrap();
    assert_eq!(joined(ports.iter().map(|port| &port.device), " "), "rxe2 rxe10");
    assert_eq!((ports[0].technology, ports[0].lid_usable), (Technology::Roce, false));
    assert!(ports[0].to_string().contains("[1] ::ffff:192.0.2.1, RoCE v2, eth0"), "{}", ports[0]);
}

#[test]
fn no_adapter_is_no_error_but_a_wrong_folder_or_value_is() {
    assert_eq!(local_ports(sysfs("")).unwrap(), []);
    assert!(matches!(local_ports(TempDir::new().unwrap()), Err(Error::Io { .. })));
    let error = local_ports(sysfs("mlx5_0/1/lid banana")).unwrap_err().to_string();
    assert!(error.ends_with("ports/1/lid: `banana` is not a LID"), "{error}");
}

#[test]
fn the_brief_listing_lacks_only_the_counters_and_far_slots() {
    let tree = sysfs(
        "mlx5_0/1/state 4: ACTIVE
         mlx5_0/1/gids/0 fe80::1
         mlx5_0/1/gids/255 fe80::2
         mlx5_0/1/gids/256 fe80::3
         mlx5_0/1/pkeys/100 0x8010
         mlx5_0/1/counters/symbol_error 7",
    );
    let mut whole = local_ports(&tree).unwrap();
    assert_eq!((whole[0].gids.pop().map(|gid| gid.index), whole[0].error_counters.len()), (Some(256), 1));
    whole[0].error_counters.clear();
    assert_eq!(local_ports_in_brief(&tree).unwrap(), whole);
}

#[test]
fn keys_are_read_only_as_far_as_they_are_needed() {
    let tree = sysfs(
        "mlx5_0/1/state 4: ACTIVE
         mlx5_0/1/pkeys/0 0x7fff
         mlx5_0/1/pkeys/1 0x8010
         mlx5_0/1/pkeys/2 banana
         mlx5_1/1/state 1: DOWN
         mlx5_1/1/pkeys/0 banana",
    );
    let ports = local_ports_up_to_key(&tree, |keys| keys.contains(&Pkey(0x8010))).unwrap();
    assert_eq!([&ports[0].pkeys[..], &ports[1].pkeys], [&[Pkey(0x7fff), Pkey(0x8010)][..], &[]]);
    assert!(local_ports_up_to_key(&tree, |_| false).is_err());
}
