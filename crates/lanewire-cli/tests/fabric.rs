//! `lanewire fabric` on files. The commands that need a subnet are in lanewire-fabric's system tests.

#[expect(dead_code, reason = "it serves the other commands' tests too")]
#[path = "command/support.rs"]
mod support;

use std::fs;

use serde_json::{Value, json};
use support::{Ended, finish, json_lines, lanewire};
use tempfile::TempDir;

const PORTS: &str = "\
CA     2  1 0x0000000000000011 4x EDR - SW     1  1 0x00000000000000a0 ( 'node1 mlx5_0' - 'leaf' )
CA     3  1 0x0000000000000021 4x EDR - SW     1  2 0x00000000000000a0 ( 'node2 mlx5_0' - 'leaf' )
SW     1  1 0x00000000000000a0 4x EDR - CA     2  1 0x0000000000000011 ( 'leaf' - 'node1 mlx5_0' )
SW     1  2 0x00000000000000a0 4x EDR - CA     3  1 0x0000000000000021 ( 'leaf' - 'node2 mlx5_0' )
";

/// Version 1 of the format, which must stay readable.
const SNAPSHOT: &str = r#"{"format":"lanewire-fabric","version":1,"nodes":[
{"kind":"adapter","description":"a","port_count":1,"ports":[{"number":1,"lid":1,"pkeys":["0xffff","0x0010"]}]},
{"kind":"router","description":"b","port_count":1,"ports":[{"number":1,"lid":2,"pkeys":["0x7fff","0x0010"]}]}],
"links":[{"ends":[{"node":0,"port":1},{"node":1,"port":1}],"width":"4x","speed":"HDR"}]}"#;

struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        for (name, contents) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
        Self(folder)
    }

    #[track_caller]
    fn run(&self, arguments: &str, status: i32) -> Ended {
        let ended = finish(lanewire(&format!("fabric {arguments}")).current_dir(&self.0));
        assert_eq!(ended.code, Some(status), "{ended:#?}");
        ended
    }

    #[track_caller]
    fn json(&self, arguments: &str, status: i32) -> Value {
        json_lines(&self.run(&format!("{arguments} --json"), status).stdout).remove(0)
    }
}

#[test]
fn ports_reads_a_copy_of_sysfs() {
    let folder = Folder::with(&[
        ("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n"),
        ("sys/class/infiniband/mlx5_0/ports/1/lid", "0x2a\n"),
        ("sys/class/infiniband/mlx5_0/ports/1/pkeys/0", "0xffff\n"),
    ]);
    let port = &folder.json("ports --sysfs sys", 0)[0];
    assert_eq!(
        json!([port["device"], port["port"], port["lid"], port["pkeys"]]),
        json!(["mlx5_0", 1, 42, ["0xffff"]])
    );
    folder.run("ports --sysfs nowhere", 2).fails_with("nowhere/class");
}

#[test]
fn show_gives_a_summary_a_node_or_a_partition() {
    let folder = Folder::with(&[("ports", PORTS), ("scan", SNAPSHOT)]);
    assert!(folder.run("show ports", 0).stdout.starts_with("2 adapters, 1 switch, 0 routers, 2 links\n"));
    let shown = folder.json("show scan", 0);
    assert_eq!(json!([shown["nodes"][0]["kind"], shown["nodes"][1]["kind"]]), json!(["adapter", "router"]));
    assert_eq!(shown["links"].as_array().unwrap().len(), 1);
    assert!(folder.run("show ports --node node2", 0).stdout.contains("leaf port 2"));
    assert_eq!(folder.json("show ports --node 3", 0)["nodes"][0]["description"], "node2 mlx5_0");
    let members = &folder.json("show scan --pkey 0xffff", 0)["members"];
    assert_eq!(json!([members[0]["full"], members[1]["full"]]), json!([true, false]));
    folder.run("show scan --pkey 0x99", 2).fails_with("the partitions are 0x0010, 0x7fff");
}

#[test]
fn the_exit_status_is_the_answer() {
    let slow = PORTS.replacen("4x", "1x", 1);
    let folder =
        Folder::with(&[("ports", PORTS), ("slow", &slow), ("scan", SNAPSHOT), ("cut", &PORTS[..150])]);
    assert_eq!(folder.json("reach scan a 2", 0)["pairs"][0]["pkeys"], json!(["0x7fff"]));
    assert_eq!(folder.json("reach scan a b --pkey 0x8010", 1)["pairs"][0]["obstacle"], "both-limited");
    folder.run("reach scan a c", 2).fails_with("no host, GUID or LID `c`");
    folder.run("reach scan a b --pkey 0x10000", 2).fails_with("not a partition key");
    folder.run("reach missing a b", 2).fails_with("missing: No such file");
    folder.run("check ports", 0);
    assert_eq!(folder.json("check slow", 1)["faults"][0]["kind"], "narrow-link");
    folder.run("check cut", 2).fails_with("cut: line 2: ");
    folder.run("diff ports ports", 0);
    assert_eq!(folder.json("diff ports slow", 1)["changes"][0]["kind"], "slowed");

    let (_, closed) = std::io::pipe().unwrap();
    let ended = finish(lanewire("fabric check slow").current_dir(&folder.0).stdout(closed));
    assert_eq!((ended.code, &*ended.stderr), (Some(1), ""));
}

#[test]
fn a_description_cannot_drive_the_terminal() {
    let odd = "\u{1b}[2J\u{9b}1m\u{202e}";
    let folder =
        Folder::with(&[("old", PORTS), ("new", &PORTS.replace("leaf", odd).replacen("4x", "1x", 1))]);
    for (arguments, status) in
        [("show new --node 1", 0), ("check new", 1), ("diff old new", 1), ("reach new 1 2", 0)]
    {
        for format in ["", "--json"] {
            let printed = folder.run(&format!("{arguments} {format}"), status).stdout;
            assert!(
                printed.is_ascii() && !printed.contains('\u{1b}') && printed.contains("[2J"),
                "{printed:?}"
            );
        }
    }
    assert_eq!(folder.json("show new --node 1", 0)["nodes"][0]["description"], odd);
}

#[test]
fn no_file_is_lost_to_a_command_that_fails() {
    let folder = Folder::with(&[("ports", PORTS)]);
    folder.run("map ports -o ./ports", 2).fails_with("would replace its own input");
    folder.run("map ports -o map.html --json", 2).fails_with("has no JSON");
    folder.run("scan -o ports --device no-such-adapter", 2);
    folder.run("scan -o missing/scan --device no-such-adapter", 2).fails_with("missing/scan: No such file");
    assert_eq!(fs::read_to_string(folder.0.path().join("ports")).unwrap(), PORTS);
    assert!(folder.run("map ports -o /dev/stdout", 0).stdout.contains("node2 mlx5_0"));
}
