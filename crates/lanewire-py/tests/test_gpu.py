"""Arrays on a GPU, through DLPack, on the stand-in for NVIDIA's driver. `gpu_cases.py` has PyTorch's, for a real one."""

import ctypes
import subprocess
import weakref
from pathlib import Path

import lanewire
import numpy
import pytest
from support import LARGE, move, ranks

STAND_IN = Path(__file__).parents[2] / "lanewire/tests/device/stand_in.c"
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
drivers = []


@pytest.fixture(autouse=True, scope="module")
def driver(tmp_path_factory):
    built = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", STAND_IN, "-o", built],
        check=True,
    )
    drivers.append(ctypes.CDLL(str(built)))
    assert drivers[0].cuInit(0) == 0


def call(name, *arguments):
    """With the primary context current. If the first argument is None, that is the result."""
    (cuda,), context, made = drivers, ctypes.c_size_t(), ctypes.c_size_t()
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    cuda.cuCtxPushCurrent_v2(context)
    words = [
        ctypes.byref(made) if it is None else ctypes.c_size_t(it) for it in arguments
    ]
    assert getattr(cuda, name)(*words) == 0
    cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
    return made.value


class OnGpu:
    """A producer whose work is on a stream of its own. `shadow` has its shape, and is what NumPy exports."""

    def __init__(self, values, address=None, stream=None):
        self.shadow, self.dtype = values, values.dtype
        self.address = address or call("cuMemAlloc_v2", None, max(values.nbytes, 1))
        self.stream = stream or call("cuStreamCreate", None, 1)
        if address is None:
            call(
                "cuMemcpyAsync",
                self.address,
                values.ctypes.data,
                values.nbytes,
                self.stream,
            )

    def __getitem__(self, index):
        view = self.shadow[index]
        return OnGpu(
            view, self.address + view.ctypes.data - self.shadow.ctypes.data, self.stream
        )

    def values(self):
        values = numpy.empty_like(self.shadow)
        call(
            "cuMemcpyAsync",
            values.ctypes.data,
            self.address,
            values.nbytes,
            self.stream,
        )
        call("cuStreamSynchronize", self.stream)
        return values

    def __dlpack_device__(self):
        return (2, 0)

    def __dlpack__(self, *, stream, max_version):
        event = call("cuEventCreate", None, 0)
        call("cuEventRecord", event, self.stream)
        call("cuStreamWaitEvent", stream, event, 0)
        capsule = self.shadow.__dlpack__(max_version=max_version)
        tensor = capsule_pointer(capsule, b"dltensor_versioned") + 32
        ctypes.c_size_t.from_address(tensor).value = self.address
        ctypes.c_int32.from_address(tensor + 8).value = 2
        return capsule


def zeros(*shape):
    return OnGpu(numpy.zeros(shape))


@pytest.mark.parametrize("count", [0, 3, 20_000, LARGE // 8 + 1])
def test_messages_pass_in_the_producers_order(pair, count):
    values, target, host = numpy.arange(float(count)), zeros(count), numpy.zeros(count)
    assert move(pair, OnGpu(values), target).nbytes == values.nbytes
    move(pair, target, host)
    assert (host == values).all()
    move(pair, values + 1, target)
    assert (target.values() == values + 1).all()


def test_a_request_holds_its_array_until_the_stream_is_ready(pair):
    source, flag = zeros(4), numpy.zeros(1, "u4")
    call("cuStreamWaitValue32_v2", source.stream, flag.ctypes.data, 1, 0)
    call("cuMemsetD8Async", source.address, 7, 32, source.stream)
    send, is_alive = (
        pair.alice.start_send(pair.to_bob, 1, source),
        weakref.ref(source.shadow),
    )
    del source
    with pytest.raises(lanewire.TimedOutError):
        pair.bob.recv_payload(1, timeout=0.05)
    assert is_alive() is not None
    flag[0] = 1
    assert bytes(pair.bob.recv_payload(1)[1]) == b"\7" * 32
    send.wait()
    assert is_alive() is None


def test_strided_views_are_used_in_place(pair):
    matrix, target = numpy.arange(12.0).reshape(3, 4), zeros(3, 2)
    move(pair, OnGpu(matrix)[:, 2], target[:, 1])
    assert target.values().tolist() == [[0, 2], [0, 6], [0, 10]]


def test_claims_and_active_messages_take_it(pair):
    target, payloads = zeros(2), []
    pair.alice.send(pair.to_bob, 1, OnGpu(numpy.ones(2)))
    pair.bob.recv_claimed(pair.bob.claim(1), target)
    pair.bob.on_message(1, lambda message: payloads.append(bytes(message.payload)))
    pair.alice.send_active(pair.to_bob, 1, target)
    while not payloads:
        pair.bob.progress()
    assert payloads == [numpy.ones(2).tobytes()]


def test_a_region_is_put_to_and_got_from(pair, context):
    memory, values, back = zeros(LARGE // 8), numpy.arange(LARGE / 8), zeros(LARGE // 8)
    with context.register(memory) as region:
        remote = lanewire.Remote(pair.to_bob, region.key())
        pair.alice.put(remote, OnGpu(values))
        pair.alice.get(remote, back)
        with pytest.raises(lanewire.DeniedError, match="device memory"):
            pair.alice.fetch(remote, "sum", 1)
        with pytest.raises(BufferError, match="on a GPU"):
            region.memory  # noqa: B018
    assert (memory.values() == values).all() and (back.values() == values).all()


@pytest.mark.parametrize("context", ["shm"], indirect=True)
def test_views_of_a_registered_array_stay_mapped(pair, context):
    values, target = numpy.arange(LARGE / 4), zeros(LARGE // 8)
    source = OnGpu(values)

    def way(start):
        move(pair, source[start : start + LARGE // 8], target)
        assert target.values()[0] == start
        return pair.alice.explain(pair.to_bob)

    assert all("for one copy" in way(start) for start in (0, 1))
    with context.register(source):
        assert "for one copy" in way(2)
        assert all("its mapping of the buffer" in way(start) for start in (3, 4))
    assert "for one copy" in way(5)


def test_collectives_take_it(context):
    def program(job):
        world = job.world()
        total, gathered = OnGpu(numpy.full((2, 3), job.rank + 1.0)), zeros(3)
        world.allreduce(total[:, 1])
        world.allgather(OnGpu(numpy.array([job.rank * 2.0])), gathered)
        world.broadcast(total[1:, 2], root=2)
        on_host = numpy.zeros(1)
        world.reduce_scatter(gathered, on_host)
        return total.values().tolist(), gathered.values().tolist(), on_host[0]

    assert ranks(context, 3, program) == [
        ([[own, 6, own], [own, 6, 3]], [0, 2, 4], 6 * (own - 1)) for own in (1, 2, 3)
    ]


def test_what_cannot_take_it_says_so(pair, context):
    array, remote = zeros(4), lanewire.Remote(pair.to_bob, context.counter().key)
    for attempt in (
        lambda: pair.alice.send(pair.to_bob, 1, [array, b"x"]),
        lambda: pair.alice.call(pair.to_bob, 1, array),
        lambda: pair.alice.accumulate(remote, "sum", array),
        lambda: pair.alice.plan().queue().put(remote, array),
    ):
        with pytest.raises(BufferError, match="on a GPU.*copy it to the CPU"):
            attempt()
    with pytest.raises(BufferError, match="backwards"):
        pair.alice.send(pair.to_bob, 1, array[::-1])
