"""Regions, puts, gets, atomics and counters."""

import pickle

import lanewire
import numpy
import pytest
import torch
from lanewire import Remote
from support import LARGE


@pytest.fixture(params=["allocated", "registered"])
def region(request, context):
    is_allocated = request.param == "allocated"
    made = (
        context.allocate(LARGE) if is_allocated else context.register(bytearray(LARGE))
    )
    with made:
        yield made


def test_put_and_get(pair, region):
    key = lanewire.Key(int(pickle.loads(pickle.dumps(region.key()))))
    matrix = numpy.arange(120_000.0).reshape(400, 300)
    for sent in (matrix, matrix[:, ::2], matrix[::-1]):
        pair.alice.put(Remote(pair.to_bob, key, 8), sent)
        assert (
            numpy.frombuffer(region.memory)[1 : 1 + sent.size] == sent.ravel()
        ).all()
        back = numpy.zeros(sent.shape[::-1]).T
        pair.alice.start_get(Remote(pair.to_bob, key, 8), back).wait()
        assert (back == sent).all()


def test_pages_are_one_transfer(pair, region):
    key = region.key()
    pair.alice.put(Remote.pages(pair.to_bob, [(key, 10, 2), (key, 0, 3)]), b"abcde")
    assert region.memory[:12] == b"cde" + bytes(7) + b"ab"


def test_keys_are_checked(pair, region):
    readable, revoked = region.key(16, 8, read=True), region.key()
    region.revoke(revoked)
    region.memory[16:18] = b"hi"
    pair.alice.get(Remote(pair.to_bob, readable), buffer := bytearray(2))
    assert buffer == b"hi"
    for key, why in [(readable, "lacks the right"), (revoked, "revoked")]:
        with pytest.raises(PermissionError, match=why):
            pair.alice.put(Remote(pair.to_bob, key), b"x")
    with pytest.raises(PermissionError, match="lacks the right"):
        pair.alice.fetch(Remote(pair.to_bob, readable), "replace", 1)
    with pytest.raises(ValueError, match="allow nothing"):
        region.key(write=False)
    with pytest.raises(lanewire.DeniedError, match="past the end"):
        pair.alice.get(Remote(pair.to_bob, readable, 7), buffer)
    pair.alice.put(Remote(pair.to_bob, revoked, level="local"), b"x")
    with pytest.raises(lanewire.DeniedError):
        pair.alice.flush(pair.to_bob)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (None, -5),
        ("uint64", 2**64 - 9),
        (numpy.int8, -5),
        (numpy.dtype("uint16"), 60_000),
        (torch.float32, -1.5),
        (float, 0.25),
    ],
)
def test_atomics(pair, region, dtype, value):
    at, alice = Remote(pair.to_bob, region.key(), 8), pair.alice
    assert alice.fetch(at, "sum", value, dtype=dtype) == 0
    assert alice.compare_swap(at, 1, 2, dtype=dtype) == value
    assert alice.compare_swap(at, value, 3, dtype=dtype) == value
    assert alice.start_fetch(at, "keep", 0, dtype=dtype).wait() == 3


def test_accumulate(pair, region):
    at = Remote(pair.to_bob, region.key())
    misaligned = numpy.frombuffer(bytearray(13), numpy.int32, offset=1)
    misaligned[:] = [1, 2, 3]
    for operands in (misaligned, numpy.arange(6, dtype=numpy.int32)[::2]):
        pair.alice.accumulate(at, "sum", operands)
    assert region.memory.cast("i")[:4].tolist() == [1, 4, 7, 0]
    with pytest.raises(TypeError, match="not float16"):
        pair.alice.accumulate(at, "sum", numpy.zeros(2, numpy.float16))
    with pytest.raises(ValueError, match="bitwise"):
        pair.alice.fetch(at, "xor", 1, dtype="float64")


def test_counters_and_notices_tell_that_bytes_have_landed(pair, context, region):
    alice, bob, to_bob, to_alice = pair
    landed, fetched, key = context.counter(), context.counter(), region.key()
    with pytest.raises(TimeoutError):
        bob.wait_counter(landed, 1, timeout=0)
    alice.put(Remote(to_bob, key, counter=landed.key, level="local"), b"abc")
    alice.fence(to_bob)
    alice.put(Remote(to_bob, key, 3, notice=9), b"de")
    bob.wait_counter(landed, 3, source=to_alice)
    bob.recv_payload(9)
    assert region.memory[:5] == b"abcde"
    alice.get(Remote(to_bob, key, local_counter=fetched), bytearray(5))
    fetched.add(-1)
    assert (landed.value, fetched.value) == (3, 4)


def test_a_registered_buffer_is_held_until_the_region_and_its_views_are_gone(
    pair, context
):
    region = context.register(buffer := bytearray(4))
    at, view = Remote(pair.to_bob, region.key()), region.memory
    pair.alice.put(at, b"abcd")
    region.close()
    with pytest.raises(BufferError):
        buffer.clear()
    with pytest.raises(lanewire.DeniedError):
        pair.alice.put(at, b"late")
    with pytest.raises(lanewire.ClosedError, match="the region was closed"):
        region.key()
    assert view == buffer == b"abcd"
    del view
    buffer.clear()


def test_a_view_outlives_its_allocated_region(context):
    values = numpy.frombuffer(context.allocate(8000).memory)
    values += 1
    assert values.sum() == 1000


def test_what_can_be_registered(pair, context):
    with pytest.raises(BufferError, match="contiguous"):
        context.register(numpy.zeros(8)[::2])
    with context.register(b"constant") as region:
        with pytest.raises(BufferError, match="read-only"):
            region.key()
        at = Remote(pair.to_bob, region.key(read=True))
        pair.alice.get(at, buffer := bytearray(8))
        assert (buffer, region.memory.readonly) == (b"constant", True)
    with context.register(tensor := torch.zeros(4)) as region:
        pair.alice.put(Remote(pair.to_bob, region.key(), 4), torch.ones(2))
    assert tensor.tolist() == [0, 1, 1, 0]


def test_a_remote_may_be_strided(context, pair):
    matrix = numpy.zeros((4, 6), "i4")
    part, values = matrix[1::2, 1::2], numpy.arange(6, dtype="i4")
    with context.register(matrix) as region:
        place = pair.to_bob, region.key(), 7 * 4, part.shape
        pair.alice.put(lanewire.Remote.strided(*place, part.strides, 4), values)
        with pytest.raises(ValueError, match="2 axes need as many strides"):
            lanewire.Remote.strided(*place, [4], 4)
    assert part.tolist() == [[0, 1, 2], [3, 4, 5]] and matrix.sum() == 15
