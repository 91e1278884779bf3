"""Times a local Dask cluster of two worker processes, and prints a line `name value unit` for each case.

python benches/dask_bench.py lanewire
python benches/dask_bench.py tcp --only transfer
"""

import argparse
import logging
import statistics
import time
from collections.abc import Callable
from typing import Any

import dask.array
import dask.dataframe
import numpy
import pandas
from distributed import Client, LocalCluster, wait
from distributed.worker import get_data_from_worker

NBYTES = 32 << 20
Figure = tuple[float, str]


async def fetch(key: str, owner: str, count: int, dask_worker: Any) -> float:
    """Runs on a worker, and fetches an array as that does for a task. Each copy is freed before the next comes."""
    start = time.perf_counter()
    for _ in range(count):
        reply: Any = await get_data_from_worker(dask_worker.rpc, [key], owner)
        if reply["data"].pop(key)[-1] != NBYTES // 8 - 1:
            raise ValueError("the array is wrong")
    return time.perf_counter() - start


def transfer_32m(client: Any, repeats: int) -> Figure:
    owner, reader = client.nthreads()
    wait(array := client.submit(numpy.arange, NBYTES // 8, workers=[owner]))
    times = [
        client.run(fetch, array.key, owner, 8, workers=[reader])[reader]
        for _ in range(1 + repeats)
    ]
    return 8 * NBYTES / statistics.median(times[1:]) / 1e6, "MB/s"


def median_time(
    compute: Callable[[], object], expected: object, repeats: int
) -> Figure:
    """The first run is the warm-up."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        if compute() != expected:
            raise SystemExit("the result is wrong")
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6, "us"


def partition(number: int) -> Any:
    values = numpy.random.default_rng(number).integers(1 << 30, size=(1 << 17, 8))
    return pandas.DataFrame(values, columns=list("abcdefgh"))


def shuffle(client: Any, repeats: int) -> Figure:
    """128 MiB in 16 partitions, by Dask's default method."""
    wait(table := client.persist(dask.dataframe.from_map(partition, range(16))))
    # Dask would optimise the shuffle away if only its length or its sum were asked for.
    lengths = table.shuffle("a").map_partitions(lambda part: part.to_numpy().shape[0])
    return median_time(lambda: lengths.compute().sum(), 16 << 17, repeats)


def transpose(client: Any, repeats: int) -> Figure:
    """128 MiB in 16 chunks, added to its transpose."""
    wait(array := client.persist(dask.array.ones((4096, 4096), chunks=1024) + 1))
    return median_time((array + array.T).sum().compute, 4 * 4096 * 4096, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("protocol")
    parser.add_argument("--only", default="", help="a part of the cases' names")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    cluster = LocalCluster(
        protocol=arguments.protocol,
        n_workers=2,
        threads_per_worker=1,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.ERROR,
    )
    with cluster, Client(cluster) as client:
        for case in (transfer_32m, shuffle, transpose):
            if arguments.only in case.__name__:
                value, unit = case(client, arguments.repeats)
                print(f"{case.__name__} {value:.2f} {unit}", flush=True)


if __name__ == "__main__":
    main()
