"""Grids, tori and halos."""

import asyncio

import lanewire
import numpy
import pytest
import torch
from support import ranks


def test_a_grid_is_arithmetic():
    grid = lanewire.Grid.balanced(12, [True, True, False])
    assert grid == lanewire.Grid((3, 2, 2), grid.periodic) and grid.size == 12
    assert repr(grid) == "Grid((3, 2, 2), periodic=(True, True, False))"
    assert (grid.coordinates(7), grid.rank_at((1, 1, 1))) == ((1, 1, 1), 7)
    assert grid.rank_at((0, -1, 0)) is None
    assert (grid.neighbour(0, 0, "low"), grid.neighbour(0, 2, "low")) == (8, None)
    for arguments, reason in [
        ((12, 0, "low"), "no rank 12"),
        ((0, 3, "low"), "no dimension 3"),
        ((0, 0, "left"), "choose from low, high"),
    ]:
        with pytest.raises(ValueError, match=reason):
            grid.neighbour(*arguments)


@pytest.mark.parametrize(
    ("further", "dtype", "depth"),
    [((), "f8", 1), ((3,), "u1", 2), ((40, 50), "c16", 2)],
)
def test_ghosts_get_the_neighbours_faces(context, further, dtype, depth):
    whole = numpy.random.default_rng(1).integers(1, 200, (9, 4, *further)).astype(dtype)
    widths = [(depth, depth)] * 2 + [(0, 0)] * len(further)
    padded, inside = numpy.pad(whole, widths, "wrap"), slice(depth, -depth)

    def program(job):
        torus = job.world().torus(lanewire.Grid([3, 1], [True, True]))
        assert torus.coordinates == (torus.rank, 0) and torus.grid.extents == (3, 1)
        assert torus.neighbour(0, "high") == (torus.rank + 1) % 3
        first, last = [(0, 2), (2, 5), (5, 9)][torus.rank]
        block = padded[first : last + 2 * depth]
        halo = torus.halo(block, depth)
        for step in range(4):
            field, expected = numpy.zeros_like(block), numpy.zeros_like(block)
            field[inside, inside] = block[inside, inside] + step
            expected[inside] = block[inside] + step
            expected[:, inside] = block[:, inside] + step
            halo.exchange(field)
            assert (field == expected).all()
        torus.barrier()

    ranks(context, 3, program)


def test_groups_and_halos_are_awaited_in_one_loop(context):
    async def rank(job):
        backwards = await job.world().start_split(0, 9 - job.rank)
        torus = await backwards.start_torus(lanewire.Grid([2], [False]))
        field = torch.tensor([7, job.rank, 7], dtype=torch.bfloat16)
        halo = await torus.start_halo(field)
        await halo.start_exchange(field)
        return field.tolist()

    async def main():
        workers = [context.worker() for _ in range(2)]
        addresses = [worker.address for worker in workers]
        jobs = [lanewire.Job.from_addresses(worker, addresses) for worker in workers]
        with jobs[0], jobs[1]:
            return await asyncio.gather(*map(rank, jobs))

    assert asyncio.run(main()) == [[1, 0, 7], [7, 1, 0]]


def test_a_wrong_array_is_refused(context):
    with lanewire.Job.from_env(context) as job:
        field = numpy.arange(12.0).reshape(3, 4)
        frozen = field.copy()
        frozen.flags.writeable = False

        def torus():
            return job.world().torus(lanewire.Grid([1, 1], [True, False]))

        for like in (numpy.zeros(5), numpy.zeros((5, 2))):
            with pytest.raises(ValueError, match="2 axes of at least 3"):
                torus().halo(like)
        with pytest.raises(TypeError, match="bytearray has none"):
            torus().halo(bytearray(9))
        for array, error, reason in [
            (field.reshape(4, 3), ValueError, r"for the shape \[3, 4\]"),
            (field.astype("i8"), ValueError, "for float64, not int64"),
            (numpy.zeros((3, 4, 2)), ValueError, r"\[3, 4\], not \[3, 4, 2\]"),
            (
                memoryview(bytearray(24)).cast("B", (3, 4, 2)),
                ValueError,
                "96 bytes, not 24",
            ),
            (numpy.asfortranarray(field), BufferError, "in C order"),
            (frozen, BufferError, "read-only"),
        ]:
            halo = torus().halo(field)
            with pytest.raises(error, match=reason):
                halo.exchange(array)
            with pytest.raises(lanewire.RejectedError, match=reason):
                halo.exchange(field)
        torus().halo(field).exchange(field)
        assert field.tolist() == [[0, 5, 6, 3], [4, 5, 6, 7], [8, 5, 6, 11]]


def test_the_axes_after_the_grids_must_agree(context):
    def program(job):
        torus = job.world().torus(lanewire.Grid([3], [False]))
        with pytest.raises(ValueError, match="different shapes in the axes after"):
            torus.halo(numpy.zeros((4, 2, 3) if torus.rank == 2 else (4, 3, 2)))
        halo = torus.halo(numpy.zeros((4, 3, 2)))
        torus.barrier()
        with pytest.raises(ValueError, match=r"shape \[4, 3, 2\], not \[4, 2, 3\]"):
            halo.exchange(numpy.zeros((4, 2, 3)))

    ranks(context, 3, program)


def test_an_exchange_that_times_out_fails_the_torus(context):
    def program(job):
        torus = job.world().torus(lanewire.Grid([2], [True]), timeout=100)
        halo = torus.halo(field := numpy.zeros(3))
        job.world().barrier()
        if job.rank == 0:
            with pytest.raises(TimeoutError, match="rank 1 did not"):
                halo.exchange(field, timeout=0.01)
        job.world().barrier()
        with pytest.raises(TimeoutError):
            torus.barrier()

    ranks(context, 2, program)
