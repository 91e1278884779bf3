"""The backend of `torch.distributed`, by `torch_bench.py`, against Gloo."""

import subprocess
import sys
from functools import cache

from cases import Case
from programs import CACHE, HERE, Measure, Words, named_figure, run

PYTHON = CACHE / "torch" / "bin" / "python"
# How the ranks are scheduled decides Gloo's speed, as each has several threads.
GLOO_SETTINGS = ["", "--unpinned", "--batch-policy"]
TARGETS = {
    "all_reduce_4k": 0.1,
    "all_reduce_256k": 0.1,
    "all_reduce_16m": 0.3,
    "all_reduce_16m_bfloat16": 0.3,
    "ddp_step": 0.8,
}


def prepare() -> None:
    """Install PyTorch, and build and install this checkout's release wheel."""
    tools = subprocess.check_output([HERE.parent / "scripts/python-env"], text=True)
    venv = ["-m", "venv", "--system-site-packages", "--without-pip"]
    steps: list[Words] = [
        [f"{tools.strip()}/bin/python", *venv, PYTHON.parents[1]],
        [PYTHON, "-m", "pip", "install", "--quiet", "--force-reinstall", HERE.parent],
    ]
    for step in steps:
        subprocess.run(step, check=True, stdout=sys.stderr)


@cache
def figures(arguments: str) -> str:
    """One run gives all cases. The cache is cleared before each round."""
    command: Words = [PYTHON, HERE / "torch_bench.py", *arguments.split()]
    return run(command, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")


def best(name: str, runs: list[str]) -> Measure:
    return lambda: min(named_figure(figures(arguments), name) for arguments in runs)


CASES = [
    Case(
        f"torch/{name}/{rival}",
        "us",
        "at most",
        target,
        best(name, ["lanewire --unpinned"]),
        best(name, [f"gloo {flags}" for flags in settings]),
        against,
    )
    for name, target in TARGETS.items()
    for rival, settings, against in (
        ("defaults", ["--unpinned"], "Gloo at its defaults"),
        ("tuned", GLOO_SETTINGS, "Gloo at its best settings"),
    )
]
