#!/usr/bin/env python3
"""Count the instructions that an 8-byte MPI message costs on one host: in Open MPI, and in the provider.

It needs valgrind, and the Open MPI and the release build that `benches/compare.py` prepares.
"""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[2] / "benches"))

import mpi
import programs

# How many receives are posted at once, how many messages go in one turn, and how many are counted.
PATTERNS = {
    "one at a time": (1, 1, 1024),
    "windows of 32": (32, 32, 4096),
    "16,384 deep": (16384, 32, 16384),
}
PATHS = {
    "lanewire": f"{mpi.LIBFABRIC} lanewire",
    "ob1": programs.OPEN_MPI_SHM,
    "ucx": f"{programs.UCX} -x UCX_TLS=sm,self",
}
PROVIDER = "/liblanewire_fi.so"
CALLGRIND = "valgrind -q --tool=callgrind --instr-atstart=no --collect-atstart=no --compress-strings=no"


def costs(profile: Path, program: Path) -> tuple[int, int]:
    """All instructions outside the program itself, and those in the provider with all that it calls."""
    whole, ours, caller, called, is_call = 0, 0, "", "", False
    for line in profile.read_text().splitlines():
        key, _, value = line.partition("=")
        if re.match(r"[-+*\d]\S* \d", line):
            cost = int(line.split()[1])
            if not is_call and caller != str(program):
                whole += cost
            elif is_call and called.endswith(PROVIDER) and caller != called:
                ours += cost
        if is_call:
            called = ""
        elif key == "ob":
            caller = value
        elif key == "cob":
            called = value
        is_call = key == "calls"
    return whole, ours


def count(program: Path, path: str, pattern: str, provider: Path) -> list[Path]:
    """The profiles of the sender and the receiver."""
    stem = program.with_name(f"{path}-{list(PATTERNS).index(pattern)}")
    programs.run(
        [
            programs.PEERS / "mpirun",
            *f"--allow-run-as-root -n 2 {PATHS[path]} {CALLGRIND}".split(),
            f"--callgrind-out-file={stem}.%q{{OMPI_COMM_WORLD_RANK}}",
            program,
            program.parent,
            *map(str, PATTERNS[pattern]),
        ],
        FI_PROVIDER_PATH=str(provider),
        LANEWIRE_TRANSPORTS="self,shm",
    )
    return [stem.with_suffix(f".{rank}") for rank in (0, 1)]


def report(work: Path, paths: list[str], provider: Path) -> None:
    program = work / "instructions"
    compiler: programs.Words = [programs.PEERS / "mpicc", "-O2", "-o", program]
    programs.run([*compiler, HERE / "instructions.c"], OMPI_CC="cc")
    for rank in "01":
        os.mkfifo(work / rank)
    print("| messages | path | side | all | in the provider |\n|---|---|---|---|---|")
    for pattern, (*_, messages) in PATTERNS.items():
        for path in paths:
            # ob1's single match list makes this pattern quadratic, which takes minutes under callgrind.
            if (path, pattern) == ("ob1", "16,384 deep"):
                continue
            profiles = count(program, path, pattern, provider)
            for side, profile in zip(("sender", "receiver"), profiles, strict=True):
                whole, ours = (cost / messages for cost in costs(profile, program))
                if not whole or bool(ours) != (path == "lanewire"):
                    sys.exit(f"the {side} did not take the path {path}")
                print(f"| {pattern} | {path} | {side} | {whole:.0f} | {ours:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", choices=PATHS, help="only this one")
    parser.add_argument("--provider", type=Path, help="the directory of another build")
    parser.add_argument("--keep", type=Path, help="a new directory for the profiles")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.keep:
            arguments.keep.mkdir()
        report(
            (arguments.keep or Path(scratch)).resolve(),
            [arguments.path] if arguments.path else list(PATHS),
            arguments.provider or programs.built(),
        )


if __name__ == "__main__":
    main()
