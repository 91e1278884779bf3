#!/usr/bin/env python3
"""Measure every power of two from 1 B to 64 MiB beside the best peer at each size, and print a Markdown table.

At each size the sides run back to back, and take turns to go first. It needs what compare.py needs.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import mpi
import mpi_jobs
import programs
from cases import AS_PERFTEST, as_mpi_bench
from curves import OURS, SIZES, Curves, plot, size_name, table
from programs import Measure
from results import figure, load, store

SECONDS = 0.03
# udp is measured at Ethernet's MTU, since loopback's 64 KiB would hide the cost per packet.
MTUS = {"shm": 65536, "tcp": 65536, "udp": 1500}
UNITS = {"latency": "us", "windows": "MiB/s", "stream": "MiB/s"}
# ucx_perftest's rough seconds per iteration and per byte, for choosing how many iterations it runs.
PERFTEST_COSTS = {
    ("shm", "tag_lat"): (2e-7, 2.5e-10),
    ("shm", "tag_bw"): (4e-8, 1.2e-10),
    ("tcp", "tag_lat"): (1e-5, 1.5e-9),
    ("tcp", "tag_bw"): (6e-6, 1e-9),
}


def rivals(panel: Curves) -> dict[str, str]:
    """The flags of each of Open MPI's transports that the panel compares with."""
    if panel.shape == "stream":
        return {}
    return mpi.DEFAULTS[panel.transport] | mpi.TUNED[panel.transport]


def sides(panel: Curves, size: int) -> list[tuple[str, Measure]]:
    """Lanewire is in the middle, so that no peer runs long before or after it."""
    window = min(max((4 << 20) // size, 1), 64)
    test, flags, mpi_name, ucx_test = {
        "latency": ("tag-lat", "", f"lat:{size}", "tag_lat"),
        "windows": ("tag-bw", as_mpi_bench(window), f"bw:{size}:{window}", ""),
        "stream": ("tag-bw", AS_PERFTEST, "", "tag_bw"),
    }[panel.shape]
    every = [
        (rival, mpi_jobs.mpi_bench(their_flags, mpi_name, SECONDS))
        for rival, their_flags in rivals(panel).items()
    ]
    if costs := PERFTEST_COSTS.get((panel.transport, ucx_test)):
        count = max(int(SECONDS / (costs[0] + size * costs[1])), 3)
        theirs = programs.perftest(panel.transport, ucx_test, size, count, panel.unit)
        every.append(("ucx_perftest", theirs))
    ours = programs.lanewire(panel.transport, test, size, flags, SECONDS)
    every.insert(len(every) // 2, (OURS, ours))
    return every


def measure_round(
    panel: Curves, sizes: list[int], number: int, keep: Path | None
) -> None:
    # No job may start between two runs that are compared.
    for flags in rivals(panel).values():
        mpi_jobs.job(flags)
    for index, size in enumerate(sizes):
        order = sides(panel, size)
        if (number + index) % 2:
            order.reverse()
        figures = {side: measure() for side, measure in order}
        runs = panel.runs.setdefault(size, {})
        for side, value in figures.items():
            runs.setdefault(side, []).append(value)
        line = ", ".join(f"{side} {figure(figures[side])}" for side in sorted(figures))
        print(f"  {panel.name}, {size_name(size)}: {line}", file=sys.stderr)
        if keep:
            store(keep, {f"{panel.name}/{size}": runs})


def measure(
    panels: list[Curves], sizes: list[int], rounds: int, keep: Path | None
) -> None:
    """Each round runs all sizes, so a slow period of the machine spoils one pair of each cell, not one cell."""
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for transport, mtu in MTUS.items():
            subprocess.run(["ip", "link", "set", "lo", "mtu", str(mtu)], check=True)
            with mpi_jobs.kept_alive():
                for panel in panels:
                    if panel.transport == transport:
                        measure_round(panel, sizes, number, keep)


def parse_sizes(text: str) -> list[int]:
    known = {size_name(size).replace(" ", "").rstrip("iB"): size for size in SIZES}
    try:
        return sorted(
            {known[word.strip().upper().rstrip("IB")] for word in text.split(",")}
        )
    except KeyError:
        raise argparse.ArgumentTypeError(
            "expected powers of two up to 64M, such as 8,64K,1M"
        ) from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PANEL",
        help="part of a name, such as shm or shm/latency",
    )
    parser.add_argument("--rounds", type=int, default=5, help="(default: 5)")
    parser.add_argument(
        "--sizes", type=parse_sizes, default=SIZES, help="only these, such as 8,64K,1M"
    )
    parser.add_argument(
        "--figures", action="store_true", help="also print every side's figures"
    )
    arguments = programs.parse_arguments(parser)
    every = [
        Curves(transport, shape, unit)
        for transport in MTUS
        for shape, unit in UNITS.items()
    ]
    chosen = [
        panel
        for panel in every
        if any(part.lower() in panel.name for part in arguments.patterns or [""])
    ]
    if not chosen:
        parser.error(f"the panels are {', '.join(panel.name for panel in every)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not arguments.report:
        if not arguments.isolated:
            programs.prepare()
        programs.isolate(arguments.isolated)
        measure(chosen, arguments.sizes, arguments.rounds, arguments.keep)
    kept = load(arguments.keep)
    for panel in every:
        for size in SIZES:
            if runs := kept.get(f"{panel.name}/{size}"):
                panel.runs[size] = runs
    panels = [panel for panel in every if panel.runs]
    print(table(panels))
    if arguments.figures:
        print("", *(panel.figures() for panel in panels), sep="\n\n")
    if arguments.plot:
        arguments.plot.write_text(plot(panels), encoding="utf-8")


if __name__ == "__main__":
    programs.run_main(main)
