"""The Python package, by `python_bench.py`, against mpi4py and against Rust."""

import subprocess
import sys

from cases import MIB, Case
from programs import (
    CACHE,
    HERE,
    OPEN_MPI_SHM,
    PEERS,
    SECONDS,
    Measure,
    Words,
    lanewire,
    named_figure,
    run,
)

TOOLS = CACHE / "python" / "bin"
# NumPy would ask for huge pages, which the Rust side's buffers do not get, and start threads for its BLAS.
PLAIN_NUMPY = {"NUMPY_MADVISE_HUGEPAGE": "0", "OPENBLAS_NUM_THREADS": "1"}


def prepare() -> None:
    """Install NumPy and mpi4py, and build and install this checkout's release wheel."""
    pip: Words = [TOOLS / "python", "-m", "pip", "install", "--quiet"]
    steps: list[Words] = [
        [sys.executable, "-m", "venv", TOOLS.parent],
        [*pip, "--only-binary=:all:", "numpy", "mpi4py==4.1.2"],
        [*pip, "--force-reinstall", HERE.parent],
    ]
    for step in steps:
        subprocess.run(step, check=True, stdout=sys.stderr)


def bench(launcher: Words, library: str, name: str, **settings: str) -> Measure:
    program: Words = [TOOLS / "python", HERE / "python_bench.py", library, name]
    command = [*launcher, *program, f"--seconds={SECONDS}"]
    return lambda: named_figure(run(command, **PLAIN_NUMPY, **settings), name)


def package(transport: str, name: str) -> Measure:
    launcher: Words = [TOOLS / "lanewire", "run", "-n", "2"]
    return bench(launcher, "lanewire", name, LANEWIRE_TRANSPORTS=transport)


def mpi4py(name: str) -> Measure:
    """On Open MPI's own shared memory, at its defaults."""
    flags = f"--allow-run-as-root -n 2 --bind-to core {OPEN_MPI_SHM}".split()
    library = str(PEERS.parent / "lib" / "libmpi.so.40")
    return bench([PEERS / "mpirun", *flags], "mpi4py", name, MPI4PY_LIBMPI=library)


def versus_rust(transport: str) -> Case:
    """Both have one message in flight, from one buffer into one."""
    return Case(
        f"python/{transport}/tag-bw/64m/rust",
        "MiB/s",
        "at least",
        0.9,
        package(transport, "bw_64m"),
        lanewire(transport, "tag-bw", 64 * MIB, "--window 1 --buffers one"),
        "Rust",
    )


CASES = [
    Case(
        "python/shm/tag-lat/8/mpi4py",
        "us",
        "at most",
        1,
        package("shm", "lat_8"),
        mpi4py("lat_8"),
        "mpi4py on Open MPI",
    ),
    versus_rust("shm"),
    versus_rust("tcp"),
]
