"""Reductions, the collectives that split and join blocks, and groups whose members change."""

import threading

import lanewire
import numpy
import pytest
import torch
from numpy.testing import assert_array_equal
from support import ranks

# One that goes in messages, and one that goes in segments.
LENGTHS = [5, 90_001]


def values_of(rank, length, dtype="f4"):
    return (numpy.arange(length) % 7 + rank).astype(dtype)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("dtype", ["f2", "f4", "c8", "c16", "i2"])
def test_reductions_agree_with_numpy(context, dtype, length):
    every = numpy.stack([values_of(rank, length, dtype) for rank in range(3)])
    sums = every.cumsum(0, dtype)

    def program(job):
        world, own, output = job.world(), every[job.rank].copy(), every[0] * 0
        world.allreduce(own, output=output)
        assert_array_equal(output, sums[-1])
        world.scan(own, output=output)
        assert_array_equal(output, sums[job.rank])
        world.scan(own, exclusive=True, output=output)
        if job.rank:
            assert_array_equal(output, sums[job.rank - 1])
        world.reduce(own, root=1, output=output)
        if job.rank == 1:
            assert_array_equal(output, sums[-1])
        assert_array_equal(own, every[job.rank])
        if dtype != "i2":
            world.allreduce(own, "average")
            assert_array_equal(own, every[1])

    ranks(context, 3, program)


def test_bfloat16_and_bool_are_reduced(context):
    def program(job):
        halves = torch.full((40_000,), job.rank + 0.5, dtype=torch.bfloat16)
        flags = numpy.array([job.rank == 0, True, False])
        job.world().allreduce(halves)
        job.world().allreduce(flags, "and")
        return halves.unique().tolist(), flags.tolist()

    assert ranks(context, 2, program) == [([2.0], [False, True, False])] * 2


@pytest.mark.parametrize("length", LENGTHS)
def test_blocks_of_varying_counts(context, length):
    counts = [length, 0, 3]
    whole = values_of(0, sum(counts))
    blocks = numpy.split(whole, numpy.cumsum(counts)[:-1])

    def program(job):
        world, own = job.world(), numpy.zeros(counts[job.rank], "f4")
        world.reduce_scatter(whole, own, counts=counts)
        assert_array_equal(own, 3 * blocks[job.rank])
        world.scatter(whole if job.rank == 2 else None, own, 2, counts=counts)
        assert_array_equal(own, blocks[job.rank])
        gathered = whole * 0 if job.rank == 1 else None
        world.gather(own, gathered, 1, counts=counts)
        return gathered

    assert_array_equal(ranks(context, 3, program)[1], whole)


def test_members_alone_make_a_group(context):
    def program(job):
        world = job.world()
        if job.rank != 1:
            pair = world.subgroup([2, 0])
            return pair.rank, pair.ranks_in_job, pair.allgather_objects(job.rank)

    both = [2, 0]
    assert ranks(context, 3, program) == [(1, both, both), None, (0, both, both)]


def test_survivors_shrink_and_admit_a_new_process(context):
    newcomer, joined = context.worker(), []

    def join():
        joined.append(newcomer.join_group(timeout=60).allgather_objects("new"))

    def program(job):
        world = job.world()
        world.barrier()
        if job.rank == 1:
            return job.close()
        with pytest.raises(lanewire.Error) as failure:
            world.allreduce(numpy.ones(1))
        assert failure.value.rank == 1
        grown = world.shrink().admit([newcomer.address])
        assert grown.ranks_in_job is None
        return grown.allgather_objects(job.rank)

    thread = threading.Thread(target=join)
    thread.start()
    with newcomer:
        members = [0, 2, "new"]
        assert ranks(context, 3, program) == [members, None, members]
        thread.join()
    assert joined == [members]
