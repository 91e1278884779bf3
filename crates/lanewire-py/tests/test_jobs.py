"""Jobs, groups and collectives."""

import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import lanewire
import numpy
import pytest
import torch
from support import ranks


def test_alone_it_is_a_job_of_one(context):
    with lanewire.Job.from_env(context) as job:
        assert (job.rank, job.size, job.context) == (0, 1, context)
        job.send(job.peer(0), 1, b"me")
        assert job.rank_of(job.recv_payload(1)[0].source) == 0
        with pytest.raises(ValueError, match="no rank 1 in a job of 1"):
            job.peer(1)


def test_a_job_comes_from_an_allgather(context):
    parts, barrier = [None] * 3, threading.Barrier(3)

    def rank(number):
        def allgather(own):
            parts[number] = own
            barrier.wait()
            return parts if number else b"".join(parts)

        with lanewire.Job.from_allgather(allgather, context) as job:
            job.world().allreduce(total := numpy.array([job.rank]))
            return job.rank, total[0]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(rank, range(3))) == [(0, 3), (1, 3), (2, 3)]
    with pytest.raises(ZeroDivisionError):
        lanewire.Job.from_allgather(lambda _: 1 / 0, context)


def test_a_list_that_holds_itself_is_refused(context):
    endless = []
    endless.append(endless)
    with pytest.raises(lanewire.ConfigError, match="transports takes no list within"):
        lanewire.Context(transports=endless)
    with pytest.raises(TypeError, match="list has neither"):
        lanewire.Job.from_allgather(lambda _: endless, context)


def test_a_job_takes_over_its_worker(context):
    worker = context.worker()
    worker.on_message(1, lambda message: message.reply(b"still here"))
    with lanewire.Job.from_addresses(worker, [str(worker.address)]) as job:
        worker.close()
        assert job.call(job.peer(0), 1).payload == b"still here"
        with pytest.raises(ValueError, match="a job already"):
            lanewire.Job.from_addresses(job, [job.address])


def test_collectives(context):
    def program(job):
        world, rank = job.world(), job.rank
        world.barrier()
        world.broadcast(word := b"root" if rank == 1 else bytearray(4), root=1)
        assert word == b"root"

        matrix = numpy.full((50_000, 2), rank + 1.0)
        world.allreduce(matrix[:, 0])
        assert (matrix == [6, rank + 1]).all()
        world.reduce(tensor := torch.tensor([rank, -rank]), "max", root=2)
        assert tensor.tolist() == ([2, 0] if rank == 2 else [rank, -rank])

        in_place = numpy.full((3, 2), rank)
        world.allgather(in_place[rank], in_place)
        assert in_place.tolist() == [[0, 0], [1, 1], [2, 2]]
        world.allgather(
            numpy.full(rank, rank), all := numpy.zeros(3, int), counts=[0, 1, 2]
        )
        assert all.tolist() == [1, 2, 2]

        world.start_all_to_all(numpy.arange(3) + 10 * rank, all).wait()
        assert all.tolist() == [rank, 10 + rank, 20 + rank]
        sent, received = numpy.full(3, rank), numpy.zeros(3 * rank, int)
        world.all_to_all(
            sent, received, input_counts=[0, 1, 2], output_counts=[rank] * 3
        )
        assert received.tolist() == numpy.repeat([0, 1, 2], rank).tolist()

        half = world.split(rank % 2, order=9 - rank)
        return half.rank, [job.rank_of(peer) for peer in half.peers]

    assert ranks(context, 3, program) == [(1, [2, 0]), (0, [1]), (0, [2, 0])]


def test_a_collective_that_times_out_fails_at_the_others(context):
    has_failed = threading.Event()

    def program(job):
        if job.rank == 1:
            has_failed.wait()
        with pytest.raises(TimeoutError):
            while True:
                job.world().barrier(timeout=None if job.rank else 0.01)
        has_failed.set()

    ranks(context, 2, program)


def test_each_rank_adds_a_worker():
    program = """
        with lanewire.Job.from_env() as job, job.add_worker() as second:
            second.send(second.peer(1 - job.rank), 1, bytes([second.rank]))
            assert second.recv_payload(1)[1][0] == 1 - job.rank
            assert second.address != job.address and second.context is job.context
    """
    rank = [sys.executable, "-c", "import lanewire\n" + textwrap.dedent(program)]
    launcher = [sys.executable, "-m", "lanewire", "run", "-n", "2"]
    subprocess.run([*launcher, *rank], check=True, timeout=100)
