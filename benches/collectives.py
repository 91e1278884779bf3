#!/usr/bin/env python3
"""Time collectives with one rank on each core of this host, beside Open MPI, and count the job's shared memory.

The rival of each row is whichever of Open MPI's shared-memory transports has the lowest median. Counting memory needs root.
"""

import argparse
import os
from pathlib import Path
from statistics import median

import programs
from programs import OPEN_MPI_SHM, PEERS, TUNED_UCX, UCX, Words, built, run
from results import figure, spread
from shared_memory import mebibytes_a_rank

NAMES = [
    "barrier:8",
    *(f"allreduce:{size}" for size in (8, 4 << 10, 256 << 10, 16 << 20)),
    *(f"broadcast:{size}" for size in (8, 16 << 20)),
    *(
        f"{kind}:{size}"
        for kind in ("allgather", "reduce_scatter", "all_to_all")
        for size in (16 << 10, 16 << 20)
    ),
]
RIVALS = {
    "sm": OPEN_MPI_SHM,
    "UCX": f"{UCX} -x UCX_TLS=sm,self",
    "tuned UCX": TUNED_UCX["shm"],
}


def times(command: Words, **settings: str) -> list[float]:
    output = run([*command, *NAMES], **settings)
    return [programs.named_figure(output, name) for name in NAMES]


def through_mpi(ranks: int, flags: str, **settings: str) -> list[float]:
    words = (
        f"--allow-run-as-root -n {ranks} --use-hwthread-cpus --bind-to hwthread {flags}"
    )
    program = built() / "mpi_collectives"
    return times([PEERS / "mpirun", *words.split(), program], **settings)


def one_round(ranks: int) -> dict[str, list[float]]:
    program = built() / "examples" / "collectives"
    return {
        "native": times([built() / "lanewire", "run", "-n", str(ranks), program]),
        **{name: through_mpi(ranks, flags) for name, flags in RIVALS.items()},
        "drop-in": through_mpi(ranks, UCX, **programs.preloaded()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument(
        "--programs",
        type=Path,
        metavar="FOLDER",
        help="build and install nothing, and use the programs in this folder",
    )
    arguments = parser.parse_args()
    if arguments.programs:
        programs.prebuilt = arguments.programs.resolve()
    else:
        programs.prepare()
    rounds = [one_round(arguments.ranks) for _ in range(arguments.pairs)]
    print("| call | bytes | Lanewire | Open MPI's best | ratio | MPI on Lanewire |")
    print("|---|---:|---:|---:|---:|---:|")
    for index, name in enumerate(NAMES):
        row = {side: [each[side][index] for each in rounds] for side in rounds[0]}
        best = min(RIVALS, key=lambda side: median(row[side]))
        cells = [*name.split(":"), f"{figure(median(row['native']))} us"]
        cells.append(f"{figure(median(row[best]))} us ({best})")
        for side in ("native", "drop-in"):
            ratios = [a / b for a, b in zip(row[side], row[best], strict=True)]
            cells.append(figure(median(ratios)) + spread(ratios))
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nShared memory: {mebibytes_a_rank(arguments.ranks)():.2f} MiB a rank")


if __name__ == "__main__":
    programs.run_main(main)
