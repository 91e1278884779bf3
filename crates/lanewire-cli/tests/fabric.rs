//! `lanewire fabric` on files, and on a stand-in for libibumad. The tests that need a whole subnet are in lanewire-fabric's system tests.

#[expect(dead_code, reason = "it serves the other commands' tests too")]
#[path = "command/support.rs"]
mod support;

use std::{fs, process::Command};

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

    /// A folder with the stand-in for libibumad, built with these flags.
    fn with_stand_in(flags: &[&str]) -> Self {
        let folder = Self::with(&[("umad.c", include_str!("fabric/umad.c"))]);
        let mut compiler = Command::new("cc");
        compiler
            .args(["-shared", "-fPIC", "-o", "libibumad.so.3", "umad.c"])
            .args(flags)
            .current_dir(&folder.0);
        let ended = finish(&mut compiler);
        assert_eq!(ended.code, Some(0), "{ended:#?}");
        folder
    }

    #[track_caller]
    fn run(&self, arguments: &str, status: i32) -> Ended {
        let ended = finish(
            lanewire(&format!("fabric {arguments}"))
                .current_dir(&self.0)
                .env("LD_LIBRARY_PATH", self.0.path()),
        );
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

#[test]
fn separate_management_ports_and_ports_that_need_a_global_route_work() {
    for (flags, device) in [
        (&[][..], ""),
        (&["-DPLANES"], ""),
        (&["-DPLANES"], "--device smi0"),
        (&["-DGLOBAL"], ""),
        (&["-DPLANES", "-DGLOBAL"], "--device mlx5_0:1"),
    ] {
        let folder = Folder::with_stand_in(flags);
        assert_eq!(folder.json(&format!("scan -o scan {device}"), 0)["links"], 1);
        let check = folder.run("check scan", 1).stdout;
        assert!(check.contains("node1 port 1 has SymbolErrorCounter 41"), "{flags:?} {check}");
        assert!(check.contains("node2 port 1 has SymbolErrorCounter 42"), "{flags:?} {check}");
        assert_eq!(folder.json(&format!("pkeys {device}"), 0)["pkeys"], json!(["0xffff"]));
        assert_eq!(folder.json(&format!("path node2 node1 {device}"), 0)["path"]["destination_lid"], 1);
    }
}

#[test]
fn a_scan_that_cannot_read_counters_keeps_the_rest_and_says_why() {
    let folder = Folder::with_stand_in(&["-DNO_COUNTERS"]);
    for command in ["scan -o scan", "check scan"] {
        assert!(folder.run(command, 0).stdout.contains("reading the error counters failed: mlx5_0 port 1"));
    }
    assert!(!folder.run("scan -o scan --no-counters", 0).stdout.contains("counters"));
}

#[test]
fn a_node_name_map_applies_to_every_command_on_files() {
    let hosts = "Ca\t: 0x0000000000000010 ports 1 \"node1 mlx5_0\"\n";
    let folder = Folder::with(&[
        ("ports", PORTS),
        ("hosts", hosts),
        ("names", "0x10 \"login\"\r\n0xa0 \"rack 1\"\r\n"),
    ]);
    for (command, status, said) in [
        ("show ports --node login", 0, "rack 1 port 1"),
        ("reach ports login node2", 0, "login port 1 can talk"),
        (
            "diff ports hosts",
            1,
            "node-vanished: adapter node2 mlx5_0\n\
             note: the new file has no switches, no cables, so what it lacks was not compared\n1 change",
        ),
        ("show hosts --node login", 0, "1 port\n  the file lists no ports"),
        ("map ports -o /dev/stdout", 0, "rack 1"),
    ] {
        let printed = folder.run(&format!("{command} --node-name-map names"), status).stdout;
        assert!(printed.contains(said), "{printed}");
    }
    folder.run("check ports --node-name-map ports", 2).fails_with("ports: line 1: expected a node's GUID");
    folder.run("map ports -o names --node-name-map names", 2).fails_with("would replace its own input");
}

#[test]
fn the_one_slow_host_is_named_before_those_that_are_slow_by_design() {
    let host = |port: usize| {
        let name =
            if port <= 24 { format!("compute-{port:02} mlx5_0") } else { format!("storage-{port} HCA-1") };
        let rate = if port == 7 || port > 24 { "4x EDR" } else { "4x HDR" };
        let (host, switch) = (format!("CA {} 1 {:#x}", port + 1, port << 8), format!("SW 1 {port} 0xa0"));
        format!(
            "{host} {rate} - {switch} ( '{name}' - 'leaf' )\n{switch} {rate} - {host} ( 'leaf' - '{name}' )\n"
        )
    };
    let folder = Folder::with(&[("ports", &(1..=36).map(host).collect::<String>())]);
    let printed = folder.run("check ports", 1).stdout;
    let lines: Vec<_> = printed.lines().filter(|line| line.starts_with("slow-link")).collect();
    assert!(
        lines.len() == 2 && lines[0].contains("compute-07") && lines[1].contains("12 links"),
        "{printed}"
    );
    assert_eq!(folder.json("check ports", 1)["faults"][1]["places"].as_array().unwrap().len(), 24);
    assert_eq!(folder.json("check ports --all", 1)["faults"].as_array().unwrap().len(), 13);
}

#[test]
fn a_line_of_partitions_that_is_too_long_for_opensm_is_a_fault() {
    let partitions = format!(
        "Default=0x7fff : ALL=full;\nBig=0x10, defmember=full : {}0x11;\n",
        "0x0000000000000011, ".repeat(260)
    );
    let folder = Folder::with(&[("ports", PORTS), ("partitions", &partitions)]);
    let printed = folder.run("check ports --partitions partitions", 1).stdout;
    assert!(printed.starts_with("long-line: line 2 of the partitions file has 5232 bytes"), "{printed}");
}

#[test]
fn a_partitions_file_saved_as_opensm_cannot_read_it_gives_the_same_result_and_a_warning() {
    let folder = Folder::with(&[("scan", SNAPSHOT), ("clean", "A=0x10 :\n ALL;\n")]);
    let clean = folder.run("check scan --partitions clean", 1);
    assert_eq!(clean.stderr, "");
    for (text, cause) in [
        ("A=0x10 :\r\n ALL;\r\n", "Windows line ends"),
        ("\u{feff}A=0x10 :\n ALL;\n", "byte order mark"),
        ("A=0x10 :\n ALL\n;\n", "line 3"),
        ("A=0x10 :\n ALL;;\n", "line 2"),
    ] {
        fs::write(folder.0.path().join("saved"), text).unwrap();
        let saved = folder.run("check scan --partitions saved", 1);
        assert!(saved.stdout == clean.stdout && saved.stderr.contains(cause), "{saved:#?}");
    }
}
