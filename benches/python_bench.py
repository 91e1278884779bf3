"""Two ranks exchange NumPy arrays by blocking calls, and the first prints `name value unit`.

lanewire run -n 2 python benches/python_bench.py lanewire lat_8
mpirun -n 2 --bind-to core python benches/python_bench.py mpi4py lat_8
"""

import argparse
import os
import time
from collections.abc import Callable
from itertools import repeat
from typing import Any, NamedTuple

import numpy

SIZES = {"lat_8": 8, "bw_64m": 64 << 20}


class Side(NamedTuple):
    """One rank's loops. Each library's calls are written out, as a wrapper would be timed too."""

    rank: int
    ping_pong: Callable[[Any, Any, int], None]
    stream: Callable[[Any, int], None]
    broadcast: Callable[[Any], None]
    barrier: Callable[[], None]


def on_lanewire() -> Side:
    import lanewire

    # As `lanewire bench` does, and before the service thread starts.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(os.environ["PMI_RANK"]) % len(cores)]])
    job = lanewire.Job.from_env()
    peer, world = job.peer(1 - job.rank), job.world()

    def ping_pong(outgoing: Any, incoming: Any, count: int) -> None:
        if job.rank == 0:
            for _ in repeat(None, count):
                job.send(peer, 0, outgoing)
                job.recv(0, incoming, source=peer)
        else:
            for _ in repeat(None, count):
                job.recv(0, incoming, source=peer)
                job.send(peer, 0, outgoing)

    def stream(buffer: Any, count: int) -> None:
        for _ in repeat(None, count):
            if job.rank == 0:
                job.send(peer, 0, buffer)
            else:
                job.recv(0, buffer, source=peer)

    return Side(job.rank, ping_pong, stream, world.broadcast, world.barrier)


def on_mpi4py() -> Side:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    peer = 1 - world.rank

    def ping_pong(outgoing: Any, incoming: Any, count: int) -> None:
        if world.rank == 0:
            for _ in repeat(None, count):
                world.Send(outgoing, peer, 0)
                world.Recv(incoming, peer, 0)
        else:
            for _ in repeat(None, count):
                world.Recv(incoming, peer, 0)
                world.Send(outgoing, peer, 0)

    def stream(buffer: Any, count: int) -> None:
        for _ in repeat(None, count):
            if world.rank == 0:
                world.Send(buffer, peer, 0)
            else:
                world.Recv(buffer, peer, 0)

    return Side(world.rank, ping_pong, stream, world.Bcast, world.Barrier)


def time_per_step(side: Side, steps: Callable[[int], None], seconds: float) -> float:
    """Doubles the batch until one lasts `seconds`, and times that one. The others are the warm-up."""
    count, took = 1, numpy.zeros(1)
    while True:
        start = time.perf_counter()
        steps(count)
        side.barrier()
        took[0] = time.perf_counter() - start
        side.broadcast(took)
        if took[0] >= seconds and count > 1:
            return float(took[0]) / count
        count *= 2


def main() -> None:
    libraries = {"lanewire": on_lanewire, "mpi4py": on_mpi4py}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("library", choices=libraries)
    parser.add_argument("name", choices=SIZES)
    parser.add_argument("--seconds", type=float, default=0.2)
    arguments = parser.parse_args()
    side, size = libraries[arguments.library](), SIZES[arguments.name]
    own = numpy.full(size // 8, float(side.rank + 1))
    if arguments.name.startswith("lat_"):
        arrived = numpy.zeros_like(own)
        took = time_per_step(
            side, lambda count: side.ping_pong(own, arrived, count), arguments.seconds
        )
        figure = f"{took / 2 * 1e6:.4f} us"
    else:
        arrived = own
        took = time_per_step(
            side, lambda count: side.stream(own, count), arguments.seconds
        )
        figure = f"{size / took / (1 << 20):.1f} MiB/s"
    if side.rank == 0:
        print(arguments.name, figure)
    elif not (arrived == 1).all():
        raise SystemExit("the first rank's values did not arrive")


if __name__ == "__main__":
    main()
