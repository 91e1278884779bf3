#!/usr/bin/env python3
"""Count the instructions that an 8-byte message costs, with callgrind, and fail if one is above its ceiling.

It needs valgrind. The ceilings are for x86-64, and leave about a tenth for differences between compilers, except
where that would pass the target of 300.
"""

import argparse
import re
import tempfile
from pathlib import Path

import programs

MESSAGES = 4096
# How the receives of a row may differ from those with one tag and one source: `tags` gives each its own tag, and `any`
# takes any source. `reversed` posts them in the opposite order to their messages, so that they are indexed.
MATCHINGS = ["", "tags", "any", "tags,any"]
# By transport, call, how many messages pass in a row, and matching. All operations of a row are started before the
# first is waited for. Over the network, timers and the kernel's timing change the counts from run to run, so those have
# no ceiling.
CEILINGS: dict[tuple[str, str, int, str], int | None] = {
    ("shm", "send", 1, ""): 165,
    ("shm", "start_send", 1, ""): 165,
    ("shm", "recv", 1, ""): 210,
    ("shm", "start_recv", 1, ""): 415,
    ("shm", "completions", 1, ""): 460,
    ("shm", "raw_poll", 1, ""): 415,
    ("shm", "raw_drain", 1, ""): 400,
    ("shm", "send_active", 1, ""): 145,
    ("shm", "handle", 1, ""): 300,
    ("shm", "send", 64, ""): 125,
    ("shm", "start_send", 32, ""): 130,
    ("shm", "recv", 64, ""): 175,
    ("shm", "handle", 64, ""): 155,
    **{
        ("shm", call, 32, matching): ceiling
        for call, ceiling in [
            ("start_recv", 280),
            ("completions", 300),
            ("raw_poll", 290),
            ("raw_drain", 255),
        ]
        for matching in MATCHINGS
    },
    ("shm", "start_recv", 32, "tags,reversed"): 490,
    ("tcp", "send", 1, ""): None,
    ("tcp", "recv", 1, ""): None,
    ("udp", "send", 1, ""): None,
    ("udp", "recv", 1, ""): None,
}


def count(transport: str, call: str, burst: int, matching: str, folder: Path) -> int:
    profile = folder / f"{transport}-{call}-{burst}-{matching}"
    programs.run(
        [
            "valgrind",
            "--tool=callgrind",
            f"--toggle-collect=instructions::steps::{call}",
            "--zero-before=instructions::end_warm_up",
            f"--callgrind-out-file={profile}",
            programs.built() / "examples" / "instructions",
            call,
            str(burst),
            matching,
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
        "| transport | call | in a row | matching | instructions | ceiling |\n|---|---|---:|---|---:|---:|"
    )
    above = []
    with tempfile.TemporaryDirectory() as scratch:
        for (transport, call, burst, matching), ceiling in CEILINGS.items():
            found = count(
                transport, call, burst, matching, arguments.keep or Path(scratch)
            )
            print(
                f"| {transport} | {call} | {burst} | {matching} | {found} | {ceiling or ''} |",
                flush=True,
            )
            if ceiling and found > ceiling:
                above.append(
                    f"{transport} {call} ({burst} in a row) {matching}".strip()
                )
    if above:
        raise programs.Failure(f"above the ceiling: {', '.join(above)}")


if __name__ == "__main__":
    programs.run_main(main)
