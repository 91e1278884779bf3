#!/usr/bin/env python3
"""Times `lanewire fabric`: a scan beside ibnetdiscover, and `show` and `check` on 40,000 hosts."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

BED = Path(__file__).resolve().parents[1] / "tests/system"
PODS, LEAVES, HOSTS = 40, 32, 32
RATES = "1x 2x 4x SDR DDR QDR FDR EDR HDR NDR"

Port = tuple[str, int]


def measure(*command: str) -> tuple[float, float]:
    """The seconds and the peak megabytes of one run."""
    start = time.perf_counter()
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def compare_scans(lanewire: str, runs: int) -> None:
    scan = [lanewire, "fabric", "scan", "-o", "scan.json", "--no-counters"]
    for title, ours, theirs in [
        ("scan --no-keys / ibnetdiscover", [*scan, "--no-keys"], ["ibnetdiscover"]),
        (
            "the same, both with 8 in flight",
            [*scan, "--no-keys"],
            ["ibnetdiscover", "-o", "8"],
        ),
        ("scan with keys / ibnetdiscover", scan, ["ibnetdiscover"]),
    ]:
        pairs = [(measure(*ours)[0], measure(*theirs)[0]) for _ in range(runs)]
        ratio = statistics.median(a / b for a, b in pairs)
        a, b = (statistics.median(times) for times in zip(*pairs, strict=True))
        print(f"{title:32} {a:.2f} s / {b:.2f} s, median ratio {ratio:.2f}", flush=True)


def cables() -> Iterator[tuple[Port, Port]]:
    """A full fat tree of three tiers: 40,960 hosts, 3,584 switches and 122,880 cables."""
    for pod in range(PODS):
        for low in range(LEAVES):
            for high in range(HOSTS):
                leaf = f"leaf{pod}-{low}"
                yield (f"host{pod}-{low}-{high} mlx5_0", 1), (leaf, 1 + high)
                yield (leaf, 33 + high), (f"spine{pod}-{high}", 1 + low)
                yield (f"spine{pod}-{low}", 33 + high), (f"core{low}-{high}", 1 + pod)


def write_files() -> None:
    peers: dict[str, dict[int, Port]] = {}
    for a, b in cables():
        peers.setdefault(a[0], {})[a[1]] = b
        peers.setdefault(b[0], {})[b[1]] = a
    lids = {name: lid for lid, name in enumerate(peers, 1)}
    guids = {name: f"{0x2C90300000000 + 16 * lid:016x}" for name, lid in lids.items()}
    nodes, topology = [], []
    for name, ports in peers.items():
        is_host, lid, guid = name.startswith("host"), lids[name], guids[name]
        own = {"guid": f"0x{guid}", "lid": lid}
        state = {
            "state": "active",
            "physical_state": "LinkUp",
            "pkeys": ["0xffff", "0x8010", "0x0020"][: 2 + is_host],
        }
        outer = [
            {"number": number, **state, "supported": RATES, "enabled": RATES}
            for number in sorted(ports)
        ]
        listed = (
            [outer[0] | own]
            if is_host
            else [{"number": 0, **own, **state, "pkeys": ["0xffff", "0x8020"]}, *outer]
        )
        identity = {
            "kind": "adapter" if is_host else "switch",
            "guid": f"0x{guid}",
            "description": name,
        }
        nodes.append(
            identity
            | {
                "vendor_id": 713,
                "device_id": 4129,
                "port_count": len(ports),
                "ports": listed,
            }
        )
        kind, address = "Ca" if is_host else "Switch", f"lid {lid} lmc 0 "
        topology.append(
            f"\nvendid=0x2c9\ndevid=0x1021\nsysimgguid=0x{guid}\n{kind.lower()}guid=0x{guid}"
        )
        topology.append(
            f'{kind}\t{len(ports)} "N-{guid}"\t\t# "{name}" {"" if is_host else address}'
        )
        for number, (peer, port) in ports.items():
            start, comment = (
                (f"[{number}]({guid})", address) if is_host else (f"[{number}]", "")
            )
            topology.append(
                f'{start}\t"N-{guids[peer]}"[{port}]\t\t# {comment}"{peer}" lid {lids[peer]} 4xNDR'
            )
    links = [
        {
            "ends": [{"node": lids[name] - 1, "port": port} for name, port in ends],
            "width": "4x",
            "speed": "NDR",
        }
        for ends in cables()
    ]
    snapshot = {
        "format": "lanewire-fabric",
        "version": 1,
        "nodes": nodes,
        "links": links,
    }
    Path("snapshot").write_text(json.dumps(snapshot, separators=(",", ":")))
    Path("topology").write_text("\n".join(topology))
    Path("partitions").write_text(
        "Default=0x7fff: ALL=full; A=0x10: ALL_CAS=full; B=0x20: ALL_CAS, ALL_SWITCHES=full;"
    )


def time_files(lanewire: str, runs: int) -> None:
    for file in ["snapshot", "topology"]:
        print(f"{file}, {Path(file).stat().st_size / 1e6:.0f} MB:")
        for command in [
            "show",
            "show --json",
            "check",
            "check --partitions partitions",
        ]:
            times, sizes = zip(
                *(
                    measure(lanewire, "fabric", *command.split(), file)
                    for _ in range(runs)
                ),
                strict=True,
            )
            print(
                f"  {command:30} {statistics.median(times):.2f} s, {max(sizes):.0f} MB",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "lanewire", type=os.path.abspath, help="a release build of the command"
    )
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--step", choices=["scan", "write"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step == "scan":
        return compare_scans(options.lanewire, options.runs)
    if options.step == "write":
        return write_files()
    step = [
        sys.executable,
        os.path.abspath(__file__),
        options.lanewire,
        f"--runs={options.runs}",
        "--step",
    ]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("net").write_bytes(
            subprocess.check_output([BED / "fat-tree", "32", "64", "32"])
        )
        subprocess.run([BED / "ib-subnet", "--net", "net", *step, "scan"], check=True)
        # In a process of its own, since a child's peak memory starts from its parent's.
        subprocess.run([*step, "write"], check=True)
        time_files(options.lanewire, options.runs)


if __name__ == "__main__":
    main()
