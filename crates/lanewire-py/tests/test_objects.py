"""What a user of mpi4py expects: objects, ranks as peers, callbacks, and errors that can be pickled."""

import pickle
import queue
import tracemalloc

import lanewire
import numpy
import pytest
import torch
from numpy.testing import assert_array_equal
from support import ranks


def sample(rank):
    return {
        "rank": rank,
        "long": numpy.asfortranarray(numpy.full((300, 100 + rank), rank, ">i4")),
        "strided": numpy.arange(10.0)[::2],
        "tensor": torch.full((200, 300), rank, dtype=torch.bfloat16).t(),
    }


def check(found, rank):
    wanted = sample(rank)
    assert found["rank"] == rank and found["long"].flags.writeable
    for name in ("long", "strided"):
        assert_array_equal(found[name], wanted[name], strict=True)
    torch.testing.assert_close(found["tensor"], wanted["tensor"])


def test_objects_keep_their_shapes_and_dtypes(context):
    def program(job):
        world, own = job.world(), sample(job.rank)
        send = job.start_send_object((job.rank + 1) % 3, 4, own)
        check(job.recv_object(4, source=(job.rank - 1) % 3), (job.rank - 1) % 3)
        send.wait()
        check(world.broadcast_object(own, 1), 1)
        check(world.scatter_objects([sample(rank) for rank in range(3)], 2), job.rank)
        gathered = world.gather_objects(own, 1)
        assert (gathered is None) == (job.rank != 1)
        for objects in (gathered or [], world.allgather_objects(own)):
            for rank, found in enumerate(objects):
                check(found, rank)

    ranks(context, 3, program)


def test_a_long_array_is_sent_from_its_own_memory(pair):
    array = numpy.ones(1 << 20)
    pair.alice.start_send_object(pair.to_bob, 2, None)
    tracemalloc.start()
    try:
        send = pair.alice.start_send_object(pair.to_bob, 1, [array])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes / 8
    assert_array_equal(pair.bob.recv_object(1)[0], array)
    send.wait()


def test_a_plain_message_is_not_unpickled(pair):
    pair.alice.send(pair.to_bob, 1, pickle.dumps([1]))
    with pytest.raises(lanewire.InvalidInputError, match="holds no object"):
        pair.bob.recv_object(1)


def test_an_object_that_cannot_be_pickled_leaves_nobody_waiting(context):
    def program(job):
        with pytest.raises(TypeError if job.rank else lanewire.RejectedError):
            job.world().allgather_objects(queue.Queue() if job.rank else 0)

    ranks(context, 2, program)


def test_only_a_job_takes_a_rank_and_only_its_own(context, pair):
    with pytest.raises((TypeError, ValueError), match="job"):
        pair.alice.send(0, 1, b"")
    with lanewire.Job.from_env(context) as job:
        for rank in (1, -1):
            with pytest.raises(ValueError, match="rank"):
                job.send(rank, 1, b"")


def test_a_callback_runs_though_nobody_waits(pair):
    called, heard = queue.Queue(), bytearray(2)
    receive = pair.bob.start_recv(1, heard)
    receive.add_done_callback(lambda request: called.put(request.wait().nbytes))
    assert called.empty()
    pair.alice.send(pair.to_bob, 1, b"hi")
    assert (called.get(), heard) == (2, b"hi")
    receive.add_done_callback(called.put)
    assert called.get_nowait() is receive


def test_a_pickled_error_keeps_its_peer(pair):
    pair.alice.wait_connected(pair.to_bob)
    pair.bob.close()
    with pytest.raises(lanewire.Error) as failure:
        pair.alice.recv(1, bytearray(1), source=pair.to_bob)
    copy = pickle.loads(pickle.dumps(failure.value))
    assert type(copy) is type(failure.value) and str(copy) == str(failure.value)
    assert copy.peer == pair.to_bob
