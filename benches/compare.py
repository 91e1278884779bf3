#!/usr/bin/env python3
"""Compare Lanewire with UCX, with Open MPI and with the machine's floors, and print a Markdown table.

Each ratio is the median over pairs of runs made back to back. The first use installs UCX and Open MPI from
conda-forge into the user's cache, with micromamba. Everything is measured on two cores, in network
namespaces of its own; that takes root, or a kernel that allows user namespaces, and iproute2 and nftables.
"""

import argparse
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import networks
import programs
import python_cases
from cases import CASES, Case
from results import Result, keep, plot, table


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="CASE",
        help="part of a name, such as tag-lat or 'shm*floor'",
    )
    parser.add_argument(
        "--pairs",
        type=int,
        default=15,
        help="pairs of runs for each case (default: 15)",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE.svg", help="also draw the ratios"
    )
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FILE.json",
        help="add the figures to this file, and report on all that it holds",
    )
    parser.add_argument(
        "--list", action="store_true", help="print the names of the cases and exit"
    )
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if arguments.pairs < 1:
        parser.error("--pairs must be at least 1")
    for path in filter(None, [arguments.plot, arguments.keep]):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            parser.error(f"cannot write to {path}")
    for pattern in arguments.patterns:
        if not select([pattern]):
            parser.error(f"no case matches {pattern!r}; --list shows them")
    return arguments


def select(patterns: list[str]) -> list[Case]:
    return [
        case
        for case in [*CASES, *python_cases.CASES]
        if any(fnmatchcase(case.name, f"*{part.lower()}*") for part in patterns or [""])
    ]


def measure(cases: list[Case], pairs: int) -> list[Result]:
    """Each round runs all cases, so a slow period of the machine spoils one pair of each, not one case."""
    results = [Result(case) for case in cases]
    for number in range(pairs):
        print(f"round {number + 1} of {pairs}", file=sys.stderr)
        programs.shared_bench_rows.cache_clear()
        networks.incast.cache_clear()
        for result in results:
            if number >= (result.case.max_runs or pairs):
                continue
            sides = [
                (result.case.ours, result.ours),
                (result.case.theirs, result.theirs),
            ]
            # The sides take turns to go first.
            for run, figures in reversed(sides) if number % 2 else sides:
                if run:
                    figures.append(run())
    return results


def main() -> None:
    arguments = parse_arguments()
    cases = select(arguments.patterns)
    if arguments.list:
        print("\n".join(case.name for case in cases))
        return
    if not arguments.isolated:
        programs.prepare()
        if any(case in python_cases.CASES for case in cases):
            python_cases.prepare()
    programs.isolate(arguments.isolated)
    results = measure(cases, arguments.pairs)
    if arguments.keep:
        results = keep(arguments.keep, results)
    print(table(results))
    if arguments.plot:
        arguments.plot.write_text(plot(results), encoding="utf-8")


if __name__ == "__main__":
    programs.run_main(main)
