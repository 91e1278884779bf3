"""Ranks that disagree on a collective, refuse one, or never call it."""

import array
import ctypes
import inspect
import threading
from collections.abc import Callable
from typing import Any

import lanewire
import numpy
import pyarrow
import pytest
import torch
from support import output_of, python, ranks

DISAGREEMENT = (lanewire.InvalidInputError, lanewire.RejectedError)
Collective = Callable[[lanewire.Group, Callable[[int], Any]], object]

# Each runs one collective. Its second argument makes a buffer with a given number of elements.
COLLECTIVES: list[Collective] = [
    lambda group, make: group.broadcast(make(2)),
    lambda group, make: group.allgather(make(2), make(2 * group.size)),
    lambda group, make: group.all_to_all(make(group.size), make(group.size)),
]


def zeros(dtype: Any) -> Callable[[int], Any]:
    library = torch if isinstance(dtype, torch.dtype) else numpy
    return lambda count: library.zeros(count, dtype=dtype)


def test_dtypes_that_differ_fail_every_rank(context: lanewire.Context) -> None:
    pairs = [
        (zeros("f4"), zeros("i4"), "(float32.*int32|int32.*float32)"),
        (zeros("<f8"), zeros(">f8"), "endian float64"),
        (zeros("u1"), zeros(bool), "bool"),
        (zeros(torch.float16), zeros(torch.bfloat16), "bfloat16"),
        (zeros("M8[s]"), zeros("M8[ms]"), "datetime64"),
        (zeros("f4,i4"), zeros("i4,f4"), "records of 8 bytes"),
        (zeros("f4"), lambda count: array.array("i", [0] * count), "int32"),
    ]

    def program(job: lanewire.Job) -> None:
        for usual, odd, name in pairs:
            for collective in COLLECTIVES:
                group = job.world().split(0)
                with pytest.raises(DISAGREEMENT, match=f"the element type .*{name}"):
                    collective(group, odd if job.rank == 2 else usual)
                    group.broadcast(bytearray(1))

    ranks(context, 3, program)


def test_one_type_agrees_across_libraries_and_with_plain_bytes(
    context: lanewire.Context,
) -> None:
    record = numpy.dtype([("x", "f4"), ("n", "i2", 2)])
    alike = [
        zeros("f8"),
        zeros(torch.float64),
        lambda count: array.array("d", [0] * count),
        lambda count: (ctypes.c_double * count)(),
        lambda count: bytearray(8 * count),
        lambda count: memoryview(numpy.zeros(count, "i8")).cast("B"),
        lambda count: pyarrow.allocate_buffer(8 * count),
    ]

    def program(job: lanewire.Job) -> None:
        world = job.world()
        for collective in COLLECTIVES:
            for make in alike:
                collective(world, make if job.rank else alike[0])
            collective(world, zeros("l" if job.rank else "q"))
            view = memoryview if job.rank else numpy.asarray
            collective(world, lambda count, view=view: view(numpy.zeros(count, record)))
        world.allgather(numpy.float32(job.rank).tobytes(), all := numpy.ones(2, "f4"))
        assert all.tolist() == [0, 1]
        world.allgather(pyarrow.array([job.rank]), all := numpy.ones(2, "i8"))
        assert all.tolist() == [0, 1]

    ranks(context, 2, program)


def test_calls_that_differ_are_named(context: lanewire.Context) -> None:
    def halo(group: lanewire.Group, dtype: str) -> None:
        group.torus(lanewire.Grid([2], [True])).halo(numpy.zeros(3, dtype))

    cases: list[tuple[Callable[[lanewire.Group, int], object], str]] = [
        (lambda g, r: g.allreduce(numpy.ones(1), ["min", "max"][r]), "operation"),
        (lambda g, r: g.allreduce(numpy.ones(1, ["u8", "i8"][r])), "element type"),
        (lambda g, r: g.broadcast(bytearray(1), root=r), "root"),
        (lambda g, r: g.broadcast(bytearray(1), root=1 - r), "root"),
        (lambda g, r: g.reduce(numpy.ones(1 + r)), "length"),
        (lambda g, r: g.split(0) if r else g.barrier(), "kind"),
        (lambda g, r: halo(g, ["f4", "i4"][r]), "element type"),
    ]

    def program(job: lanewire.Job) -> None:
        for call, what in cases:
            group = job.world().split(0)
            with pytest.raises(DISAGREEMENT, match=f"the {what} of .*rank .*rank "):
                call(group, job.rank)
                group.reduce(numpy.ones(1))

    ranks(context, 2, program)


def test_each_refusal_fails_the_group_at_every_rank(context: lanewire.Context) -> None:
    one, two = numpy.ones(1), numpy.ones(2)
    swapped = numpy.zeros(2, numpy.dtype(float).newbyteorder())
    refusals: list[tuple[Callable[[Any], object], type[Exception], str]] = [
        (lambda g: g.allreduce(b"read-only"), BufferError, "read-only"),
        (lambda g: g.start_allreduce([1.0]), TypeError, "list has neither"),
        (lambda g: g.allreduce(numpy.zeros(2, "S2")), TypeError, "can be combined"),
        (lambda g: g.allreduce(swapped), TypeError, "byte order"),
        (lambda g: g.allreduce(one, "mean"), ValueError, "choose from sum"),
        (lambda g: g.allreduce(one, "xor"), ValueError, "bitwise"),
        (lambda g: g.allreduce(one, max), TypeError, "argument 'operation'"),
        (lambda g: g.allreduce(one, timeout=-1), ValueError, "0 or more seconds"),
        (lambda g: g.allreduce(), TypeError, "missing required argument 'values'"),
        (lambda g: g.allreduce(one, op="sum"), TypeError, "unexpected keyword"),
        (lambda g: g.allreduce(one, values=one), TypeError, "multiple values"),
        (lambda g: g.barrier(1), TypeError, "at most 0 positional"),
        (lambda g: g.broadcast(one, -1), OverflowError, "negative"),
        (lambda g: g.broadcast(one, 2), ValueError, "no rank 2"),
        (lambda g: g.all_to_all(one, one), ValueError, "no multiple of 2"),
        (lambda g: g.allgather(one, two, counts=[2, 1]), ValueError, "add up to 2"),
        (lambda g: g.allgather(one, two.view("i8")), ValueError, "holds float64"),
        (lambda g: g.all_to_all(two, swapped), ValueError, "endian float64"),
        (lambda g: g.split("red"), TypeError, "argument 'colour'"),
        (lambda g: g.torus([2]), TypeError, "argument 'grid'"),
        (lambda g: g.halo(one), ValueError, "1 axes of at least 3"),
    ]
    has_failed = threading.Barrier(2, timeout=60)

    def program(job: lanewire.Job) -> None:
        for refusal, error, reason in refusals:
            torus = job.world().torus(lanewire.Grid([2], [True]))
            if torus.rank == 0:
                with pytest.raises(error, match=reason):
                    refusal(torus)
                # The other rank must get the error without another call on this rank.
                has_failed.wait()
            with pytest.raises(lanewire.RejectedError, match=f"rank 0 .*{reason}"):
                torus.allreduce(numpy.ones(1))
            if torus.rank == 1:
                has_failed.wait()

    ranks(context, 2, program)


def test_every_parameter_of_a_signature_is_taken_by_name(
    context: lanewire.Context,
) -> None:
    values = {"colour": 0, "grid": lanewire.Grid([1], [True]), "ranks": [0]}
    with lanewire.Job.from_env(context) as job:
        torus = job.world().torus(values["grid"])
        names = [name for name in dir(torus) if f"start_{name}" in dir(torus)]
        calls = [getattr(job.world().torus(values["grid"]), name) for name in names]
        for call in [*calls, torus.halo(numpy.ones(3)).exchange]:
            keywords = {
                name: values.get(name, numpy.ones(3))
                if parameter.default is parameter.empty
                else parameter.default
                for name, parameter in inspect.signature(call).parameters.items()
            }
            assert "timeout" in keywords
            if call.__name__ == "admit":
                keywords["addresses"] = []
            if call.__name__ == "gather":
                keywords["output"] = numpy.ones(3)
            call(**keywords)
        assert len(calls) == 16


def test_min_and_max_keep_a_nan_as_numpy_does(context: lanewire.Context) -> None:
    operands = numpy.arange(12.0).reshape(3, 4)
    numpy.fill_diagonal(operands, numpy.nan)

    def program(job: lanewire.Job) -> None:
        for name in ("min", "max"):
            job.world().allreduce(values := operands[job.rank].copy(), name)
            numpy.testing.assert_array_equal(values, getattr(operands, name)(axis=0))

    ranks(context, 3, program)


def test_a_timeout_names_the_rank_that_did_not_come(context: lanewire.Context) -> None:
    def program(job: lanewire.Job) -> None:
        world = job.world()
        world.all_to_all(bytes(4), bytearray(4))
        if job.rank != 1:
            with pytest.raises(TimeoutError, match="rank 1 did not come$") as caught:
                world.allreduce(numpy.ones(1), timeout=0.5)
            assert caught.value.peer == world.peers[1]

    ranks(context, 4, program)


@pytest.mark.parametrize(
    ("dtypes", "names"),
    [
        (["M8[s]", "M8[ns]"], ["datetime64[s]", "datetime64[ns]"]),
        (["S4", "u1,u1,u2"], ["|S4", "records of 4 bytes"]),
    ],
)
def test_each_process_gets_the_name_of_its_own_type(
    dtypes: list[str], names: list[str]
) -> None:
    program = """
        import numpy
        worker = lanewire.Context().worker()
        print(bytes(worker.address).hex(), flush=True)
        addresses = [bytes.fromhex(word) for word in input().split()]
        with lanewire.Job.from_addresses(worker, addresses) as job:
            try:
                job.world().broadcast(numpy.zeros(2, sys.argv[1]))
                job.world().barrier()
            except lanewire.Error as error:
                print(error)
    """
    with python(program, dtypes[0]) as first, python(program, dtypes[1]) as second:
        addresses = [process.stdout.readline().strip() for process in (first, second)]
        for process in (first, second):
            print(*addresses, file=process.stdin, flush=True)
        for rank, process in enumerate((first, second)):
            assert f"rank {rank} called broadcast(root 0, {names[rank]}" in output_of(
                process
            )
