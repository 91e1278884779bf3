#!/usr/bin/env python3
"""Count the instructions that an 8-byte message costs, with callgrind, and fail if one is above its ceiling.

It needs valgrind. The ceilings are for x86-64, and leave about a tenth for differences between compilers.
"""

import argparse
import re
import tempfile
from pathlib import Path

import programs

MESSAGES = 4096
# By transport, call, and how many messages pass in a row. Over the network, timers and the kernel's
# timing change the counts from run to run, so those have no ceiling.
CEILINGS = {
    ("shm", "send", 1): 165,
    ("shm", "recv", 1): 215,
    ("shm", "start_recv", 1): 650,
    ("shm", "send_active", 1): 160,
    ("shm", "handle", 1): 475,
    ("shm", "send", 64): 125,
    ("shm", "recv", 64): 170,
    ("shm", "start_recv", 64): 605,
    ("shm", "completions", 64): 680,
    ("shm", "handle", 64): 200,
    ("tcp", "send", 1): None,
    ("tcp", "recv", 1): None,
    ("udp", "send", 1): None,
    ("udp", "recv", 1): None,
}


def count(transport: str, call: str, burst: int, folder: Path) -> int:
    profile = folder / f"{transport}-{call}-{burst}"
    programs.run(
        [
            "valgrind",
            "--tool=callgrind",
            "--toggle-collect=instructions::counted*",
            f"--callgrind-out-file={profile}",
            programs.built() / "examples" / "instructions",
            call,
            str(burst),
            str(MESSAGES),
        ],
        LANEWIRE_TRANSPORTS=transport,
    )
    total = re.search(r"^totals: ([1-9]\d*)$", profile.read_text(), re.MULTILINE)
    if not total:
        raise programs.Failure(f"callgrind counted nothing in {profile.name}")
    return round(int(total[1]) / MESSAGES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a directory for the profiles")
    arguments = parser.parse_args()
    programs.cargo("build", "--locked", "--release", "--example", "instructions")
    print(
        "| transport | call | in a row | instructions | ceiling |\n|---|---|---:|---:|---:|"
    )
    above = []
    with tempfile.TemporaryDirectory() as scratch:
        for (transport, call, burst), ceiling in CEILINGS.items():
            found = count(transport, call, burst, arguments.keep or Path(scratch))
            print(
                f"| {transport} | {call} | {burst} | {found} | {ceiling or ''} |",
                flush=True,
            )
            if ceiling and found > ceiling:
                above.append(f"{transport} {call} ({burst} in a row)")
    if above:
        raise programs.Failure(f"above the ceiling: {', '.join(above)}")


if __name__ == "__main__":
    programs.run_main(main)
