"""Dask's comm backend, by `dask_bench.py`, against Dask's own over TCP."""

from functools import cache

import torch_cases
from cases import Bound, Case
from programs import HERE, Measure, named_figure, run

# PyTorch's environment has Dask too.
prepare = torch_cases.prepare

TARGETS: dict[str, tuple[str, Bound, float]] = {
    "transfer_32m": ("MB/s", "at least", 2),
    "shuffle": ("us", "at most", 1),
    "transpose": ("us", "at most", 1),
}


@cache
def figures(protocol: str) -> str:
    """One run gives all cases. The cache is cleared before each round."""
    command = [torch_cases.PYTHON, HERE / "dask_bench.py"]
    return run([*command, protocol], OMP_NUM_THREADS="1")


def figure(name: str, protocol: str) -> Measure:
    return lambda: named_figure(figures(protocol), name)


CASES = [
    Case(
        f"dask/{name}",
        *target,
        figure(name, "lanewire"),
        figure(name, "tcp"),
        "Dask's tcp://",
    )
    for name, target in TARGETS.items()
]
