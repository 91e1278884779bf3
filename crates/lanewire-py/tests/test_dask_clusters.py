"""Whole Dask clusters. A test with the argument `scheme` also runs over tcp://, as its control."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import dask.array
import dask.dataframe
import numpy
import pandas
import pytest
from distributed import Client, LocalCluster, wait
from support import output_of, python, until

LOCAL_SECRET = "_LANEWIRE_LOCAL_SECRET"
# Even without a dashboard, the scheduler has an HTTP server.
ON_LOOPBACK = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(params=["lanewire", "tcp"])
def scheme(request):
    return request.param


def cluster_of(scheme, **options):
    options |= {"n_workers": 2, "threads_per_worker": 1}
    return LocalCluster(protocol=scheme, scheduler_kwargs=ON_LOOPBACK, **options)


def compute_in_every_way(client):
    values = numpy.random.rand(600, 600)
    array = dask.array.from_array(values, chunks=200)
    assert numpy.array_equal((array + array.T).compute(), values + values.T)
    assert numpy.array_equal(array.rechunk((600, 50), method="p2p").compute(), values)

    table = pandas.DataFrame({"key": numpy.arange(50_000) % 97, "value": range(50_000)})
    parts = dask.dataframe.from_pandas(table, npartitions=6)
    shuffled = parts.shuffle("key", shuffle_method="p2p")
    assert (
        shuffled.map_partitions(lambda part: part.key.nunique()).sum().compute() == 97
    )
    assert sorted(shuffled.value.compute()) == list(range(50_000))

    scattered = client.scatter(values, broadcast=True)
    assert numpy.array_equal(client.submit(numpy.negative, scattered).result(), -values)


def test_a_local_cluster_of_threads_needs_no_setting(scheme):
    with cluster_of(scheme, processes=False) as cluster, Client(cluster) as client:
        assert cluster.scheduler_address.startswith(f"{scheme}://127.0.0.1:")
        compute_in_every_way(client)


def test_a_local_cluster_of_processes_survives_a_killed_worker(scheme):
    with cluster_of(scheme) as cluster, Client(cluster) as client:
        pids = client.run(os.getpid)
        assert all(address.startswith(f"{scheme}://127.0.0.1:") for address in pids)
        compute_in_every_way(client)

        array = dask.array.arange(1 << 22, chunks=1 << 18).persist()
        wait(array)
        victim, pid = pids.popitem()
        assert client.has_what()[victim]
        total = client.compute((array + array[::-1]).sum())
        os.kill(pid, signal.SIGKILL)
        until(lambda: victim not in client.nthreads())
        assert total.result() == (1 << 22) * ((1 << 22) - 1)
        client.wait_for_workers(2)
        assert array.sum().compute() * 2 == total.result()


def test_the_commands_work_with_a_secret(scheme, tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWIRE_SECRET", "test")
    file = tmp_path / "scheduler.json"
    common = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"

    def start(line):
        command = [sys.executable, "-m", "dask", *f"{line} {common}".split()]
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path))
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        scheduler = start(
            f"scheduler --protocol {scheme} --port 0 --scheduler-file {file.name}"
        )
        until(lambda: file.exists() and file.read_text().endswith("}"))
        address = json.loads(file.read_text())["address"]
        assert address.startswith(f"{scheme}://")
        worker = start(f"worker {address} --nthreads 1")
        with Client(address) as client:
            assert client.submit(numpy.ones, 1 << 20).result().sum() == 1 << 20
            client.shutdown()
        assert (worker.wait(), scheduler.wait()) == (0, 0)


FORGETFUL = f"""
import logging, os, sys, dask
from distributed import Client, LocalCluster

if __name__ == "__main__":
    options = dict(n_workers=1, scheduler_kwargs={ON_LOOPBACK}, silence_logs=logging.DEBUG)
    client = Client(LocalCluster(protocol=sys.argv[1], **options))
    (pid,) = client.run(os.getpid).values()
    print(os.environ.get("{LOCAL_SECRET}"), pid)
    print(open(f"/proc/{{pid}}/cmdline").read(), dask.config.config, client.get_worker_logs())
"""


def test_a_cluster_left_open_ends_at_exit_and_shows_no_secret(scheme, tmp_path):
    (script := tmp_path / "forgetful.py").write_text(FORGETFUL)
    settings = os.environ | {"LANEWIRE_LOG": "debug"}
    settings.pop(LOCAL_SECRET, None)
    command = [sys.executable, script, scheme]
    done = subprocess.run(
        command, env=settings, capture_output=True, text=True, check=True
    )
    secret, pid, shown = done.stdout.split(maxsplit=2)
    assert "Traceback" not in done.stderr and "Closing Nanny" in done.stderr
    assert not Path("/proc", pid).exists()
    if scheme == "lanewire":
        assert len(secret) > 40 and secret not in shown + done.stderr
        assert secret != os.environ.get(LOCAL_SECRET)


BEYOND_LOOPBACK = """
    import asyncio, subprocess
    from distributed import Client, Scheduler, Worker
    from distributed.comm import connect, listen

    for line in ("link set lo up", "address add 192.0.2.1/24 dev lo"):
        subprocess.run(["ip", *line.split()], check=True)

    async def address_of_a_worker(host):
        options = {"protocol": sys.argv[1], "dashboard_address": f"{host}:0"}
        async with Scheduler(host=host, port=0, dashboard=False, **options) as scheduler:
            async with Worker(scheduler.address) as worker:
                async with Client(scheduler.address, asynchronous=True) as client:
                    assert await client.submit(abs, -3) == 3
                return worker.address.rpartition(":")[0]

    async def main():
        print(await address_of_a_worker("127.0.0.1"))
        for attempt in () if sys.argv[1] == "tcp" else (
            lambda: connect("lanewire://192.0.2.1:8786", timeout=1000),
            lambda: listen("lanewire://192.0.2.1:0", None),
            lambda: listen("lanewire://:0", None),
        ):
            try:
                await attempt()
            except lanewire.ConfigError as error:
                print("set LANEWIRE_SECRET" in str(error))
        os.environ["LANEWIRE_SECRET"] = "test"
        print(await address_of_a_worker("192.0.2.1"))

    import logging
    logging.disable(logging.WARNING)
    asyncio.run(main())
"""


def test_beyond_loopback_a_secret_is_needed_and_a_worker_finds_its_address(scheme):
    """It runs in a network namespace of its own."""
    with python(
        BEYOND_LOOPBACK, scheme, prefix=["unshare", "--map-root-user", "--net"]
    ) as process:
        lines = output_of(process).split()
    refusals = ["True"] * 3 if scheme == "lanewire" else []
    assert lines == [f"{scheme}://127.0.0.1", *refusals, f"{scheme}://192.0.2.1"]
