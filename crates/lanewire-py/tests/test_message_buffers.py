"""Memory from the library, which a peer on the same host maps."""

import gc

import lanewire
import numpy
import pytest

COUNT = 1 << 18


def single_copies(worker):
    return sum(lane["single_copies"] for lane in worker.stats()["lanes"])


def test_views_of_a_message_buffer_take_one_copy_on_shm(context, pair):
    source, target = (
        numpy.frombuffer(context.message_buffer(16 * COUNT), "float64")
        for _ in range(2)
    )
    gc.collect()
    assert not source.any()
    source[:] = numpy.arange(2 * COUNT)
    receive = pair.bob.start_recv(1, target[:COUNT])
    pair.alice.send(pair.to_bob, 1, source[COUNT:])
    receive.wait()
    assert (target[:COUNT] == source[COUNT:]).all() and not target[COUNT:].any()
    is_shm = context.settings["LANEWIRE_TRANSPORTS"].count("shm")
    assert single_copies(pair.bob) == is_shm


def test_a_message_buffer_past_the_limit_is_refused():
    with pytest.raises(lanewire.LimitError, match="LANEWIRE_MAX_ALLOCATION"):
        lanewire.Context(max_allocation="1M").message_buffer(2 << 20)
