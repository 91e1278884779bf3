"""Debian's HPCC and LAMMPS on two ranks, on the UCP library and on each of Open MPI's other transports."""

import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from mpi import DEFAULTS, TUNED
from programs import HERE, PEERS, UCX, Failure, Measure, preloaded, run

HPCC_INPUT = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
MELT = "/usr/share/lammps/examples/melt/in.melt"
# The name of each figure in HPCC's summary, and its unit.
HPCC = {
    "ring-latency": ("RandomlyOrderedRingLatency_usec", "us"),
    "ring-bandwidth": ("RandomlyOrderedRingBandwidth_GBytes", "GB/s"),
    "random-access": ("MPIRandomAccess_GUPs", "GUP/s"),
}


def prepare() -> None:
    install = HERE.parent / "scripts/install-packages"
    packages = ["hpcc", "lammps", "lammps-examples"]
    subprocess.run([install, *packages], check=True, stdout=sys.stderr)


def mpirun(flags: str, command: str) -> str:
    """Without flags, it runs on Lanewire. Debian's programs load the Open MPI of the other cases, which has the same ABI."""
    settings = {} if flags else preloaded()
    words = f"--allow-run-as-root -n 2 --bind-to core {flags or UCX} {command}".split()
    libraries = str(PEERS.parent / "lib")
    return run([PEERS / "mpirun", *words], LD_LIBRARY_PATH=libraries, **settings)


def number_after(label: str, output: str) -> float:
    found = re.search(rf"^{label}(\S+)", output, re.MULTILINE)
    if not found:
        raise Failure(f"no {label!r} in:\n{output}")
    return float(found[1])


@cache
def hpcc_summary(flags: str) -> str:
    """One run gives all of HPCC's figures. The cache is cleared before each round."""
    with tempfile.TemporaryDirectory() as folder:
        one_row = re.sub(r"(?m)^2( +Ps)", r"1\1", HPCC_INPUT.read_text())
        Path(folder, "hpccinf.txt").write_text(one_row)
        mpirun(flags, f"--wdir {folder} hpcc")
        summary = Path(folder, "hpccoutf.txt").read_text()
    if number_after("Success=", summary) != 1:
        raise Failure(f"HPCC's checks failed:\n{summary}")
    return summary


def figure(name: str, flags: str) -> float:
    if name in HPCC:
        return number_after(f"{HPCC[name][0]}=", hpcc_summary(flags))
    output = mpirun(flags, f"lmp -log none -in {MELT}")
    return number_after("Loop time of ", output)


def on_lanewire(name: str) -> Measure:
    return lambda: figure(name, "")


def best_rival(name: str, is_time: bool) -> Measure:
    rivals, best = DEFAULTS["shm"] | TUNED["shm"], min if is_time else max
    return lambda: best(figure(name, flags) for flags in rivals.values())
