//! Ordinary traffic, which also shows that the stand-in works.

use std::{env, process::Command};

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

/// Runs the shell command in `STAND_IN_COMMAND`, such as the conformance suite. Each of its processes has a fabric of
/// its own.
#[test]
#[ignore = "system.sh gives it a command"]
fn a_command() {
    with_adapters([Adapter::infiniband("mlx5_0", 1)], |_| {
        cap_memory(16 << 30);
        let mut shell = Command::new("sh");
        shell.args(["-c", &env::var("STAND_IN_COMMAND").unwrap()]).env_remove("TEST_CHILD_ROLE");
        shell.env("LD_LIBRARY_PATH", library::build()).env("RDMA_TEST_PORT", "mlx5_0:1");
        assert!(shell.stdout(std::io::stderr()).status().unwrap().success());
    });
}
