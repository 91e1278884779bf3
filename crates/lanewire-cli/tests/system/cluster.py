"""Running programs under a watchdog, on this host and on a second one.

`system.sh` starts each module in namespaces of its own, so that nothing here reaches a real network or outlives it.
"""

import os
import signal
import subprocess
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[3]
BUILD = Path(os.environ["LAUNCH_TARGET"]) / "debug"
LANEWIRE = BUILD / "lanewire"
RING = BUILD / "examples/ring"
RANK = BUILD / "examples/rank"
WATCHDOG = 180
MEMORY_CAP = ["prlimit", f"--as={16 << 30}", "--core=0"]
NEAR, FAR = "10.0.0.1", "10.0.0.2"
ON_FAR = ["ip", "netns", "exec", "far"]


def ring_lines(size):
    return [f"rank {rank} heard from rank {(rank - 1) % size}" for rank in range(size)]


def work_lines(*lanes):
    return [
        f"rank {rank} of {len(lanes)} reaches the next by {lane}"
        for rank, lane in enumerate(lanes)
    ]


def add_far_host():
    script = f"""
        ip netns add far
        ip link add name wire type veth peer name wire netns far
        ip address add {NEAR}/24 dev wire; ip link set wire up
        ip -n far address add {FAR}/24 dev wire; ip -n far link set wire up; ip -n far link set lo up
    """
    if not Path("/run/netns/far").exists():
        subprocess.run(["sh", "-ec", script], check=True, timeout=WATCHDOG)


class Running:
    def __init__(self, command, where=None, **settings):
        self.command = command
        # Files, as a launcher may leave ranks behind that would hold a pipe open.
        self.outputs = [tempfile.TemporaryFile("w+", errors="replace") for _ in "oe"]  # noqa: SIM115
        self.process = subprocess.Popen(
            [*MEMORY_CAP, *map(str, command)],
            cwd=where,
            env={**os.environ, **{name: str(text) for name, text in settings.items()}},
            stdin=subprocess.DEVNULL,
            stdout=self.outputs[0],
            stderr=self.outputs[1],
            start_new_session=True,
        )

    def finish(self, watchdog=WATCHDOG):
        try:
            self.status = self.process.wait(watchdog)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.status = None
        texts = []
        for output in self.outputs:
            with output:
                output.seek(0)
                texts.append(output.read())
        self.stdout, self.stderr = texts
        assert self.status is not None, f"it does not end: {self}"
        return self

    def success(self, watchdog=WATCHDOG):
        assert self.finish(watchdog).status == 0, self
        return self.stdout

    def lines(self):
        return sorted(self.success().splitlines())

    def fails_with(self, reason):
        self.finish()
        assert self.status != 0 and reason in self.stderr, f"not {reason!r}: {self}"

    def __str__(self):
        return f"{self.command} gave {self.status}\n{self.stdout}\n{self.stderr}"


class Case(unittest.TestCase):
    maxDiff = None

    def scratch(self):
        return Path(self.enterContext(tempfile.TemporaryDirectory()))


class AnyLauncher:
    """What every launcher must pass. A subclass gives `launcher(size)`, the words before the program."""

    def launch(self, size, *program, **settings):
        return Running([*self.launcher(size), *program], **settings)

    def test_ranks_find_each_other_with_two_workers_each(self):
        job = self.launch(3, RANK, "join", "work", "close")
        self.assertEqual(job.lines(), work_lines(*["shm/memory"] * 3))

    def test_a_rank_that_never_arrives_is_named(self):
        script = (
            '[ "${RANK-${PMI_RANK-$PMIX_RANK}}" = 1 ] && exec sleep 1000; exec "$0"'
        )
        job = self.launch(3, "sh", "-c", script, RING, LANEWIRE_CONNECT_TIMEOUT="4s")
        job.fails_with("TimedOut: rank 1 did not join the job within 4s")

    def test_lanewire_run_inside_it_starts_a_job_of_its_own(self):
        job = self.launch(2, LANEWIRE, "run", "-n", "3", RING)
        self.assertEqual(job.lines(), sorted(ring_lines(3) * 2))
