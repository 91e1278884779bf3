"""Helpers that several test files share."""

import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import lanewire

# Above every eager limit, so a send of it waits for its receive.
LARGE = 4 << 20


class Pair(NamedTuple):
    alice: lanewire.Worker
    bob: lanewire.Worker
    to_bob: lanewire.Endpoint
    to_alice: lanewire.Endpoint


def move(pair, source, target):
    """Sends one message from Alice to Bob, and gives its status."""
    send = pair.alice.start_send(pair.to_bob, 1, source)
    status = pair.bob.recv(1, target)
    send.wait()
    return status


def until(condition):
    """Polls until the condition holds. The watchdog limits the wait."""
    while not condition():
        time.sleep(0.002)


@contextmanager
def serving(worker):
    """Runs a worker's handlers on another thread, and closes it at the end."""
    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(worker.serve)
        try:
            yield
        finally:
            worker.close()
        assert served.result() is None


def ranks(context, size, program):
    """Runs `program(job)` as each rank of a job of threads, and gives the results."""
    workers = [context.worker() for _ in range(size)]
    addresses = [worker.address for worker in workers]
    jobs = [lanewire.Job.from_addresses(worker, addresses) for worker in workers]
    with ThreadPoolExecutor(size) as pool:
        try:
            return list(pool.map(program, jobs))
        finally:
            for job in jobs:
                job.close()


@contextmanager
def python(program, *arguments, prefix=(), **options):
    """Another interpreter, with its standard streams as pipes."""
    source = "import lanewire, os, sys, time\n" + textwrap.dedent(program)
    command = [*prefix, sys.executable, "-c", source, *map(str, arguments)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    """Waits for a process that must exit with 0 and print no errors, and returns its output."""
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    return output
