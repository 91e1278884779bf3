//! Ordinary traffic, and the check of the stand-in itself.

use std::{env, io, process::Command};

use crate::{
    adapter::Adapter,
    host::{verbs, with_adapters},
    library,
    support::{KIB, MIB, Pair, cap_memory, eventually},
};

#[test]
fn messages_cross_infiniband_and_roce_and_leave_nothing_behind() {
    with_adapters([Adapter::infiniband("mlx5_0", 1), Adapter::roce("mlx5_1", "10.0.0.1")], |devices| {
        for device in devices {
            let mut pair = Pair::new(verbs(device));
            for len in [0, 8, 5000, 100 * KIB, 3 * MIB] {
                let send = pair.start_send(1, 7, len);
                pair.expect_next(1, 7, len);
                pair.expect_sent([send]);
            }
            assert!(device.count("bytes") > 3 * MIB as i64 && device.count("inline_posts") > 0);
            assert!(device.pairs().iter().all(|pair| pair.target.get() == device.name()));
            drop(pair);
            eventually(|| device.count("live_contexts") == 0);
        }
    });
}

/// Each process of the command has a fabric of its own.
fn run_on_stand_in(command: &str) {
    cap_memory(16 << 30);
    let mut shell = Command::new("bash");
    shell.args(["-ec", command]).env_remove("TEST_CHILD_ROLE").env("LD_LIBRARY_PATH", library::build());
    assert!(shell.env("RDMA_TEST_PORT", "mlx5_0:1").stdout(io::stderr()).status().unwrap().success());
}

#[test]
fn the_stand_in_is_as_strict_as_an_adapter() {
    with_adapters([Adapter::infiniband("a", 1), Adapter::infiniband("b", 2)], |_| {
        run_on_stand_in(
            r#"cc tests/stand_in_verbs/self_check.c "$LD_LIBRARY_PATH/libibverbs.so.1" -o "$LD_LIBRARY_PATH/self_check"
            timeout 60 "$LD_LIBRARY_PATH/self_check""#,
        );
    });
}

/// `STAND_IN_SETTINGS` changes the adapter, as in `srq=0 windows=0`.
#[test]
#[ignore = "scripts/stand-in-conformance gives it a command"]
fn a_command() {
    let settings = env::var("STAND_IN_SETTINGS").unwrap_or_default();
    let adapter = settings.split_whitespace().fold(Adapter::infiniband("mlx5_0", 1), |adapter, setting| {
        let (name, value) = setting.split_once('=').expect("a setting is name=value");
        adapter.with(name, value.parse().unwrap())
    });
    with_adapters([adapter], |_| run_on_stand_in(&env::var("STAND_IN_COMMAND").unwrap()));
}
