"""Runs PyTorch's own `distributed_test` on a backend, and prints each test's outcome as JSON.

    python torch_suite.py lanewire [PART_OF_A_NAME]

Each rank is a fork of this process, as importing PyTorch takes longer than most tests. Every skip counts as one,
also those that PyTorch would report as passes. PyTorch selects many tests by the backend's name, so every backend gets Gloo's.
"""

import json
import os
import signal
import sys
import tempfile
import traceback
import unittest
from pathlib import Path

BACKEND, PART = sys.argv[1], "".join(sys.argv[2:])
RANKS, AT_ONCE, TIME_LIMIT, SKIPPED = 3, 3, 100, 70
os.environ.update(
    BACKEND="gloo",
    WORLD_SIZE=str(RANKS),
    GLOO_SOCKET_IFNAME="lo",
    LANEWIRE_DEVICES="lo",
    MASTER_ADDR="127.0.0.1",
    OMP_NUM_THREADS="1",
)

import lanewire.torch  # noqa: F401
import torch._dynamo  # noqa: F401
import torch.distributed as dist
from torch.testing._internal.common_distributed import TEST_SKIPS
from torch.testing._internal.distributed import distributed_test as suite


class NameThatPassesForGloo(str):
    """Some bodies compare the name too. Process groups are made from its text."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (BACKEND, "gloo")

    def __ne__(self, other):
        return not self == other


os.environ["BACKEND"] = suite.BACKEND = NameThatPassesForGloo(BACKEND)
# PyTorch offers `monitored_barrier` for Gloo alone, and the other test expects the words of Gloo's error.
GLOOS_OWN = ("test_monitored_barrier_gloo", "test_barrier_timeout_full_group")


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def run_test(self, name, _pipe):
        assert dist.group.WORLD.name() == BACKEND
        getattr(self, name)()


def run_rank(name, rank, folder):
    signal.alarm(TIME_LIMIT)
    try:
        Tests._run(rank, name, f"{folder}/store", None)
    except unittest.SkipTest:
        return SKIPPED
    except SystemExit as end:
        skips = {skip.exit_code for skip in TEST_SKIPS.values()}
        return SKIPPED if end.code in skips else end.code
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    return 1


def fork(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        status = function(*arguments)
        sys.stderr.flush()
        os._exit(status or 0)
    finally:
        os._exit(1)


def run_test(name):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TEMP_DIR"] = folder
        for part in ("barrier", "test_dir", "init_dir"):
            Path(folder, part).mkdir()
        errors, log = os.dup(2), Path(folder, "log")
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        alive = {fork(run_rank, name, rank, folder) for rank in range(RANKS)}
        status = 0
        while alive:
            pid, ended = os.wait()
            alive.remove(pid)
            if status == 0 and (status := os.waitstatus_to_exitcode(ended)):
                for other in alive:
                    os.kill(other, signal.SIGKILL)
        if status in (0, SKIPPED):
            return status
        os.write(errors, f"== {name}: status {status}\n".encode() + log.read_bytes())
        return 1


def main():
    names = [name for name in dir(Tests) if name.startswith("test_") and PART in name]
    skipped = [
        name
        for name in names
        if getattr(getattr(Tests, name), "__unittest_skip__", False)
        or (BACKEND != "gloo" and name.startswith(GLOOS_OWN))
    ]
    waiting = [name for name in names if name not in skipped]
    outcomes, running = dict.fromkeys(skipped, "skipped"), {}
    while waiting or running:
        while waiting and len(running) < AT_ONCE:
            name = waiting.pop()
            running[fork(run_test, name)] = name
        pid, ended = os.wait()
        status = os.waitstatus_to_exitcode(ended)
        known = {0: "passed", SKIPPED: "skipped"}
        outcomes[running.pop(pid)] = known.get(status, "failed")
    json.dump(outcomes, sys.stdout, indent=0, sort_keys=True)


main()
