"""What may be a buffer, and how long it is held."""

import array
import ctypes
import gc
import mmap
import weakref
from types import SimpleNamespace

import lanewire
import numpy
import pyarrow
import pytest
import torch
from support import LARGE, move
from torch.multiprocessing.reductions import StorageWeakRef

VIEWS = {
    "column": lambda cube: cube[:, 2, 3],
    "block": lambda cube: cube[1:5, ::2, 2:7],
    "transposed": lambda cube: cube.T,
    "reversed": lambda cube: cube[::-1, :, ::-3],
    "one element": lambda cube: cube[1, 2, 3, ...],
    "empty": lambda cube: cube[:0, ::2],
}


class OnlyDLPack:
    """Hides an array's buffer protocol."""

    def __init__(self, inner):
        self.__dlpack__ = inner.__dlpack__
        self.__dlpack_device__ = inner.__dlpack_device__


@pytest.mark.parametrize("wrap", [numpy.asarray, OnlyDLPack])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_arrays_travel_in_c_order(pair, view, wrap):
    cube = numpy.arange(1.0, 1 + 60 * 70 * 80).reshape(60, 70, 80)
    flat = numpy.zeros(view(cube).size)
    move(pair, wrap(view(cube)), flat)
    assert (flat == view(cube).ravel()).all()

    target, expected = numpy.zeros_like(cube), numpy.zeros_like(cube)
    view(expected)[...] = view(cube)
    move(pair, flat, wrap(view(target)))
    assert (target == expected).all()


@pytest.mark.parametrize("step", [2, -2])
def test_a_short_message_leaves_the_rest_of_a_strided_buffer(pair, step):
    target = numpy.full(8, 9, numpy.uint8)
    move(pair, b"\1\2", target[::step])
    assert target[::step].tolist() == [1, 2, 9, 9]
    assert (target == 9).sum() == 6


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(16),
        lambda: array.array("d", [0, 0]),
        lambda: mmap.mmap(-1, 16),
        lambda: (ctypes.c_int32 * 4)(),
        lambda: memoryview(bytearray(32))[::2],
        lambda: numpy.zeros(1, [("Omega", "f8"), ("b", "i8")]),
        lambda: pyarrow.allocate_buffer(16),
    ],
)
def test_any_exporter_sends_and_receives(pair, make):
    move(pair, bytes(range(16)), buffer := make())
    move(pair, buffer, copy := bytearray(16))
    assert memoryview(buffer).tobytes() == copy == bytes(range(16))


def test_dates_travel_though_numpy_has_no_format_for_them(pair):
    dates = numpy.arange("2026-01-01", "2026-01-09", dtype="datetime64[D]")[::2]
    move(pair, dates, received := numpy.zeros_like(dates))
    assert (received == dates).all()


def test_arrow_arrays_are_sent_and_never_written(pair):
    column = pyarrow.array(range(10), pyarrow.int32()).slice(3, 4)
    move(pair, column, received := numpy.zeros(4, numpy.int32))
    assert received.tolist() == [3, 4, 5, 6]
    with pytest.raises(BufferError, match="Int32Array is read-only"):
        pair.bob.recv(1, column)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_tensors_travel(pair, dtype):
    sent = (torch.arange(35).reshape(5, 7) % 3).to(dtype)
    whole = torch.zeros(9, 6, dtype=dtype)
    move(pair, sent.t(), whole[1:8, 1:])
    assert torch.equal(whole[1:8, 1:], sent.t())
    assert whole.count_nonzero() == sent.count_nonzero()


@pytest.mark.parametrize("zeros", [numpy.zeros, torch.zeros])
@pytest.mark.parametrize("step", [1, 2])
def test_no_copy_is_made(pair, zeros, step):
    """A copy would have been made when the send started, or be handed over when the receive is waited for."""
    source, target = zeros(LARGE // 4)[::step], zeros(LARGE // 4)[::step]
    send = pair.alice.start_send(pair.to_bob, 1, source, level="matched")
    source[:] = 5
    receive = pair.bob.start_recv(1, target)
    send.wait()
    assert (target == 5).all()
    receive.wait()


def read_only(values):
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    ("buffer", "why"),
    [
        (b"abc", "bytes is read-only"),
        (read_only(numpy.zeros(3)), "ndarray is read-only"),
        (OnlyDLPack(read_only(numpy.zeros(3))), "is read-only"),
        (pyarrow.py_buffer(b"abc"), "is read-only"),
        (torch.zeros(1).expand(3), "was broadcast"),
    ],
)
def test_what_cannot_be_written_can_only_be_sent(pair, buffer, why):
    with pytest.raises(BufferError, match=why):
        pair.bob.recv(1, buffer)
    assert move(pair, buffer, bytearray(24)).nbytes in (3, 12, 24)


AROUND_OBJECTS = numpy.zeros(2, "i8,O,i8")[["f0", "f2"]]


class OnRocm:
    def __dlpack_device__(self):
        return (10, 0)

    def __dlpack__(self, **_):
        raise AssertionError("it must not be asked")


@pytest.mark.parametrize(
    ("buffer", "error", "why"),
    [
        (
            OnRocm(),
            BufferError,
            "on the device 0 of DLPack's type 10.*copy it to the CPU",
        ),
        (torch.zeros(3, device="meta"), (BufferError, ValueError), "meta"),
        (torch.zeros(3, requires_grad=True), BufferError, "detach"),
        (numpy.array([1, None]), TypeError, "pointers to Python objects"),
        (numpy.zeros(2, "i8,O"), TypeError, "pointers to Python objects"),
        (AROUND_OBJECTS, TypeError, "pointers to Python objects"),
        (memoryview(AROUND_OBJECTS), TypeError, "pointers to Python objects"),
        (numpy.zeros(2, "M8[s],O"), TypeError, "pointers to Python objects"),
        (numpy.array(["a"], "T"), TypeError, "pointers to Python objects"),
        ("text", TypeError, "str has neither"),
        ({1, 2}, TypeError, "set has neither"),
    ],
)
def test_what_is_no_host_buffer_is_refused(pair, buffer, error, why):
    with pytest.raises(error, match=why):
        pair.alice.send(pair.to_bob, 1, buffer)
    with pytest.raises(error, match=why):
        pair.bob.recv(1, buffer)


@pytest.mark.parametrize(
    ("make", "resize"),
    [
        (lambda: bytearray(8), lambda buffer: buffer.extend(bytes(LARGE))),
        (lambda: mmap.mmap(-1, 8), lambda buffer: buffer.close()),
        (lambda: torch.zeros(8, dtype=torch.bfloat16), lambda t: t.resize_(LARGE)),
        (lambda: torch.zeros(8)[2:], lambda t: t.untyped_storage().resize_(0)),
    ],
)
def test_a_buffer_cannot_be_resized_under_a_transfer(pair, make, resize):
    request = pair.bob.start_recv(1, buffer := make())
    with pytest.raises((BufferError, RuntimeError), match="resiz|export"):
        resize(buffer)
    pair.alice.send(pair.to_bob, 1, b"12345678")
    assert request.wait().nbytes == 8


@pytest.mark.parametrize("wrap", [numpy.asarray, OnlyDLPack])
def test_a_buffer_lives_as_long_as_its_transfer_and_no_longer(pair, wrap):
    values = numpy.full(LARGE, 7, numpy.uint8)
    life = weakref.ref(values)
    pair.alice.start_send(pair.to_bob, 1, wrap(values))
    del values
    gc.collect()
    assert life() is not None
    assert pair.bob.recv_payload(1)[1] == b"\7" * LARGE
    while life() is not None:
        pair.alice.progress()


@pytest.mark.parametrize("options", [{}, {"max_version": (1, 0)}])
def test_a_capsule_is_used_once_and_its_tensor_deleted_once(pair, options):
    values = numpy.full(LARGE, 7, numpy.uint8)
    life, capsule = weakref.ref(values), values.__dlpack__(**options)
    adapter = SimpleNamespace(
        __dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (1, 0)
    )
    del values
    send = pair.alice.start_send(pair.to_bob, 1, adapter)
    with pytest.raises(ValueError, match="name"):
        numpy.from_dlpack(adapter)
    with pytest.raises(BufferError, match="used already"):
        pair.alice.start_send(pair.to_bob, 1, adapter)
    assert life() is not None
    assert pair.bob.recv_payload(1)[1] == b"\7" * LARGE
    send.wait()
    assert life() is None


def test_a_tensors_storage_lives_though_the_tensor_takes_another(pair):
    tensor = torch.zeros(8)
    life = StorageWeakRef(tensor.untyped_storage())
    request = pair.bob.start_recv(1, tensor)
    tensor.set_()
    gc.collect()
    assert not life.expired()
    del request
    gc.collect()
    assert life.expired()


def test_every_end_releases_the_buffer(pair):
    alice, bob, to_bob, _ = pair
    buffer = bytearray(4)
    alice.send(to_bob, 1, buffer)
    buffer.append(0)
    request = bob.start_recv(1, buffer)
    request.wait()
    buffer.append(0)
    with pytest.raises(TimeoutError):
        bob.recv(1, buffer, timeout=0)
    buffer.append(0)
    bob.start_recv(1, buffer)
    buffer.append(0)
    with pytest.raises(ValueError):
        lanewire.Job.from_env().world().allgather(buffer, buffer, counts=[1])
    buffer.append(0)


def test_a_buffer_may_call_the_worker_from_its_finaliser(pair):
    class Herald(bytearray):
        def __del__(self):
            pair.alice.send(pair.to_bob, 2, b"gone")

    pair.alice.start_send(pair.to_bob, 1, Herald(LARGE))
    pair.bob.recv_payload(1)
    while pair.bob.try_probe(2) is None:
        pair.alice.progress()
    assert pair.bob.recv_payload(2)[1] == b"gone"


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_buffer_may_ask_its_own_request_from_its_finaliser(pair, is_cancelled):
    def ask():
        answers.append(request.test())
        with pytest.raises(lanewire.Error) as raised:
            request.wait()
        answers.append(raised.type)

    answers, buffer = [], numpy.zeros(1)
    weakref.finalize(buffer, ask)
    request = pair.bob.start_recv(1, buffer)
    del buffer
    if is_cancelled:
        request.close()
        assert answers == [True, lanewire.CancelledError]
    else:
        pair.alice.send(pair.to_bob, 1, bytes(8))
        assert request.wait().nbytes == 8
        assert answers == [True, lanewire.InvalidInputError]


def test_a_payload_is_aligned_writable_and_outlives_its_worker(pair):
    pair.alice.send(pair.to_bob, 1, numpy.arange(100.0))
    values = numpy.frombuffer(pair.bob.recv_payload(1)[1])
    pair.bob.close()
    values += 1
    assert (values.ctypes.data % 64, values.sum()) == (0, 5050)
