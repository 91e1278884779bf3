"""Jobs of `mpi_bench.c` that stay alive between figures, as starting one takes longer than measuring."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from programs import (
    MEMORY_LIMIT,
    PEERS,
    SECONDS,
    TIME_LIMIT,
    Failure,
    Measure,
    Words,
    built,
    environment,
    named_figure,
)


class Job:
    """Two ranks, which sleep on a pipe each until they are asked for a figure."""

    def __init__(self, flags: str, settings: dict[str, str]) -> None:
        self.flags = flags
        self.folder = tempfile.TemporaryDirectory()
        self.pipes = []
        for rank in range(2):
            path = f"{self.folder.name}/{rank}"
            os.mkfifo(path)
            # Opening both ends does not wait for the rank.
            self.pipes.append(os.open(path, os.O_RDWR))
        words = f"--allow-run-as-root -n 2 --bind-to core {flags}".split()
        program: Words = [built() / "mpi_bench", "--serve", self.folder.name]
        self.process = subprocess.Popen(
            [*MEMORY_LIMIT, PEERS / "mpirun", *words, *program],
            env=environment(**settings),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def read(self, name: str) -> float:
        watchdog = threading.Timer(TIME_LIMIT, self.process.terminate)
        watchdog.start()
        try:
            output = ""
            for line in self.process.stdout or []:
                if line.startswith(f"{name} "):
                    return named_figure(line, name)
                output += line
            raise Failure(f"`mpirun {self.flags}` ended without {name}:\n{output}")
        finally:
            watchdog.cancel()

    def measure(self, name: str, seconds: float) -> float:
        for pipe in self.pipes:
            os.write(pipe, f"{name} {seconds}\n".encode())
        return self.read(name)

    def close(self) -> None:
        for pipe in self.pipes:
            os.close(pipe)
        try:
            self.process.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            self.process.terminate()
            self.process.communicate()
        self.folder.cleanup()


running: dict[str, Job] = {}


def job(flags: str, **settings: str) -> Job:
    """The job with these flags and settings. The first use starts it."""
    key = f"{flags} {settings}"
    if key in running and running[key].process.poll() is not None:
        running.pop(key).close()
    if key not in running:
        running[key] = Job(flags, settings)
        running[key].read("ranks")
    return running[key]


@contextmanager
def kept_alive() -> Iterator[None]:
    """End the jobs on leaving. Each round has its own, so that one job's luck with its pages decides no median."""
    try:
        yield
    finally:
        with ExitStack() as stack:
            while running:
                stack.callback(running.popitem()[1].close)


def mpi_bench(
    flags: str, name: str, seconds: float = SECONDS, /, **settings: str
) -> Measure:
    return lambda: job(flags, **settings).measure(name, seconds)
