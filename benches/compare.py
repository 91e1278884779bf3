#!/usr/bin/env python3
"""Compare Lanewire with UCX, with Open MPI and with the machine's floors, and print a Markdown table.

Each ratio is the median over pairs of runs made back to back. The first use installs UCX and Open MPI from
conda-forge into the user's cache, with micromamba. Everything is measured on two cores, in network
namespaces of its own; that takes root, or a kernel that allows user namespaces, and iproute2 and nftables.
"""

import argparse
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import applications
import dask_cases
import mpi_jobs
import networks
import programs
import python_cases
import stream_cases
import torch_cases
from cases import CASES, Case
from results import Result, figure, kept, plot, store, table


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
        "--list", action="store_true", help="print the names of the cases and exit"
    )
    arguments = programs.parse_arguments(parser)
    if arguments.pairs < 1:
        parser.error("--pairs must be at least 1")
    for pattern in arguments.patterns:
        if not select([pattern]):
            parser.error(f"no case matches {pattern!r}; --list shows them")
    return arguments


def select(patterns: list[str]) -> list[Case]:
    return [
        case
        for case in [
            *CASES,
            *stream_cases.CASES,
            *python_cases.CASES,
            *torch_cases.CASES,
            *dask_cases.CASES,
        ]
        if any(fnmatchcase(case.name, f"*{part.lower()}*") for part in patterns or [""])
    ]


def measure_pair(result: Result) -> None:
    """The sides take turns to go first."""
    case = result.case
    if case.theirs is None:
        ours = case.ours()
    elif len(result.ours) % 2:
        theirs, ours = case.theirs(), case.ours()
    else:
        ours, theirs = case.ours(), case.theirs()
    result.ours.append(ours)
    line = f"  {case.name}: {figure(ours)} {case.unit}"
    if case.theirs:
        result.theirs.append(theirs)
        line += f", against {figure(theirs)}"
    print(line, file=sys.stderr)


def measure(
    cases: list[Case], pairs: int, keep: Path | None
) -> tuple[list[Result], list[str]]:
    """Return the results, and the names of the cases that failed. Those are left out of later rounds.

    Each round runs all cases, so a slow period of the machine spoils one pair of each, not one case.
    """
    results = [Result(case) for case in cases]
    failed: list[str] = []
    for number in range(pairs):
        print(f"round {number + 1} of {pairs}", file=sys.stderr)
        programs.shared_bench_rows.cache_clear()
        networks.incast.cache_clear()
        applications.hpcc_summary.cache_clear()
        torch_cases.figures.cache_clear()
        dask_cases.figures.cache_clear()
        with mpi_jobs.kept_alive():
            for result in results:
                name = result.case.name
                if name in failed or number >= (result.case.max_runs or pairs):
                    continue
                try:
                    measure_pair(result)
                except programs.Failure as failure:
                    print(f"  {name}: {failure}", file=sys.stderr)
                    failed.append(name)
                if keep and result.ours:
                    store(keep, {name: [result.ours, result.theirs]})
    return [result for result in results if result.ours], failed


def main() -> None:
    arguments = parse_arguments()
    cases = select(arguments.patterns)
    if arguments.list:
        print("\n".join(case.name for case in cases))
        return
    failed: list[str] = []
    if not arguments.report:
        if not arguments.isolated:
            programs.prepare()
            if any(case.name.startswith("application/") for case in cases):
                applications.prepare()
            for package in (python_cases, torch_cases, dask_cases):
                if not arguments.programs and any(c in package.CASES for c in cases):
                    package.prepare()
        programs.isolate(arguments.isolated)
        results, failed = measure(cases, arguments.pairs, arguments.keep)
    if arguments.keep:
        results = kept(arguments.keep)
    print(table(results))
    if arguments.plot:
        arguments.plot.write_text(plot(results), encoding="utf-8")
    if failed:
        raise programs.Failure(f"these cases failed: {', '.join(failed)}")


if __name__ == "__main__":
    programs.run_main(main)
