#!/usr/bin/env python3
"""Measure every power of two from 1 B to 64 MiB beside the best peer at each size, and print a Markdown table.

It needs what compare.py needs.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import mpi
import programs
from curves import SIZES, Curves, plot, table

SECONDS = 0.03
# udp is measured at Ethernet's MTU, since loopback's 64 KiB would hide the cost per packet.
MTUS = {"shm": 65536, "tcp": 65536, "udp": 1500}
# ucx_perftest's rough seconds per message and per byte, for choosing how many messages it sends.
PERFTEST_COSTS = {"shm": (2e-7, 1.5e-10), "tcp": (8e-6, 1e-9)}

Sweep = Callable[[], list[float]]


@dataclass
class Panel:
    curves: Curves
    sweeps: dict[str, Sweep]


def window_of(size: int) -> int:
    return min(max((4 << 20) // size, 1), 64)


def lanewire(transport: str, test: str, flags: str, sizes: list[int]) -> list[float]:
    listed = ",".join(map(str, sizes))
    rows = programs.bench_rows(
        f"{test} --transports {transport} --size {listed} --seconds {SECONDS} {flags}"
    )
    return [programs.pick(rows, {"size": size}) for size in sizes]


def lanewire_in_windows(transport: str) -> list[float]:
    flags = "--buffers per-slot --lockstep --window"
    return [
        figure
        for window, sizes in groupby(SIZES, window_of)
        for figure in lanewire(transport, "tag-bw", f"{flags} {window}", list(sizes))
    ]


def under_mpi(transport: str, names: list[str]) -> dict[str, Sweep]:
    rivals = mpi.DEFAULTS[transport] | mpi.TUNED[transport]
    return {
        rival: partial(programs.mpi_figures, flags, names)
        for rival, flags in rivals.items()
    }


def perftest(transport: str, test: str, unit: str) -> dict[str, Sweep]:
    if transport not in PERFTEST_COSTS:
        return {}
    each, for_a_byte = PERFTEST_COSTS[transport]
    counts = {size: max(int(SECONDS / (each + size * for_a_byte)), 3) for size in SIZES}
    return {
        "ucx_perftest": partial(
            programs.perftest_figures, transport, test, counts, unit
        )
    }


def panels(transport: str) -> list[Panel]:
    def panel(shape: str, unit: str, ours: Sweep, theirs: dict[str, Sweep]) -> Panel:
        return Panel(Curves(transport, shape, unit), {"Lanewire": ours, **theirs})

    return [
        panel(
            "latency",
            "us",
            partial(lanewire, transport, "tag-lat", "", SIZES),
            perftest(transport, "tag_lat", "us")
            | under_mpi(transport, [f"lat:{size}" for size in SIZES]),
        ),
        panel(
            "windows",
            "MiB/s",
            partial(lanewire_in_windows, transport),
            under_mpi(transport, [f"bw:{size}:{window_of(size)}" for size in SIZES]),
        ),
        panel(
            "stream",
            "MiB/s",
            partial(lanewire, transport, "tag-bw", "--window 32 --buffers one", SIZES),
            perftest(transport, "tag_bw", "MiB/s"),
        ),
    ]


def measure(chosen: list[Panel], rounds: int) -> None:
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for panel in chosen:
            mtu = str(MTUS[panel.curves.transport])
            subprocess.run(["ip", "link", "set", "lo", "mtu", mtu], check=True)
            # Each side takes its turn to go first.
            sweeps = list(panel.sweeps.items())
            first = number % len(sweeps)
            for name, sweep in sweeps[first:] + sweeps[:first]:
                panel.curves.runs.setdefault(name, []).append(sweep())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PANEL",
        help="part of a name, such as shm/latency",
    )
    parser.add_argument("--rounds", type=int, default=5, help="(default: 5)")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="also draw it")
    parser.add_argument(
        "--figures", action="store_true", help="also print every side's figures"
    )
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    every = [panel for transport in MTUS for panel in panels(transport)]
    chosen = [
        panel
        for panel in every
        if any(part.lower() in panel.curves.name for part in arguments.patterns or [""])
    ]
    if not chosen:
        parser.error(
            f"the panels are {', '.join(panel.curves.name for panel in every)}"
        )
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not arguments.isolated:
        programs.prepare()
    programs.isolate(arguments.isolated)
    measure(chosen, arguments.rounds)
    curves = [panel.curves for panel in chosen]
    print(table(curves))
    if arguments.figures:
        print("", *(panel.figures() for panel in curves), sep="\n\n")
    if arguments.plot:
        arguments.plot.write_text(plot(curves), encoding="utf-8")


if __name__ == "__main__":
    programs.run_main(main)
