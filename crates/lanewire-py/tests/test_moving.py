"""Memory that its owner would move or free while Lanewire, or a forked child, still uses it."""

import ctypes
import mmap
import multiprocessing
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler

import lanewire
import numpy
import pyarrow
import pytest
import torch
import torch.multiprocessing
from support import LARGE, output_of, python, ranks

ONES = numpy.ones(1024, "f4")


@contextmanager
def in_region(pair, buffer):
    with pair.bob.context.register(buffer) as region:
        yield
        pair.alice.put(lanewire.Remote(pair.to_bob, region.key()), ONES)


@contextmanager
def in_receive(pair, buffer):
    receive = pair.bob.start_recv(1, buffer)
    yield
    pair.alice.send(pair.to_bob, 1, ONES)
    receive.wait()


@contextmanager
def in_get(pair, buffer):
    with pair.bob.context.register(ONES) as region:
        get = pair.alice.start_get(lanewire.Remote(pair.to_bob, region.key()), buffer)
        yield
        get.wait()


@contextmanager
def in_plan(pair, buffer):
    plan = pair.bob.plan()
    plan.queue().recv(1, buffer)
    yield
    pair.alice.send(pair.to_bob, 1, ONES)
    plan.run()


@contextmanager
def in_broadcast(pair, buffer):
    addresses = [pair.alice.address, pair.bob.address]
    with (
        lanewire.Job.from_addresses(pair.alice, addresses) as root,
        lanewire.Job.from_addresses(pair.bob, addresses) as job,
    ):
        broadcast = job.world().start_broadcast(buffer, 0)
        yield
        root.world().broadcast(ONES, 0)
        broadcast.wait()


@contextmanager
def in_blocking_receive(pair, buffer):
    is_waiting = threading.Event()
    # The handler runs inside `recv`, as nothing else calls that worker.
    pair.bob.on_message(1, lambda message: is_waiting.set())
    with ThreadPoolExecutor(1) as pool:
        receive = pool.submit(pair.bob.recv, 1, buffer)
        try:
            pair.alice.send_active(pair.to_bob, 1)
            is_waiting.wait()
            yield
        finally:
            pair.alice.send(pair.to_bob, 1, ONES)
        receive.result()


HOLDERS = [in_region, in_receive, in_get, in_plan, in_broadcast, in_blocking_receive]
VIEWS = {
    "tensor": torch.Tensor.detach,
    "numpy": torch.Tensor.numpy,
    "from_dlpack": numpy.from_dlpack,
    "tensor from_dlpack": torch.from_dlpack,
    "pickle": lambda tensor: pickle.PickleBuffer(tensor.numpy()),
    "arrow": lambda tensor: pyarrow.py_buffer(tensor.numpy()),
}


@pytest.fixture(params=["file_descriptor", "file_system"])
def strategy(request):
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(request.param)
    yield request.param
    torch.multiprocessing.set_sharing_strategy(before)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_tensor_moves_only_once_it_is_released(pair, holder, view, strategy):
    tensor = torch.zeros(1024)
    with holder(pair, view(tensor)):
        for move in (torch.Tensor.share_memory_, ForkingPickler.dumps):
            with pytest.raises(BufferError, match=r"call share_memory_\(\) before"):
                move(tensor[5:])
    assert tensor.share_memory_().is_shared() and tensor.sum() == 1024


def test_a_shared_tensor_goes_through_a_queue_and_stays_registered(pair, strategy):
    tensor, queue = torch.zeros(1024).share_memory_(), multiprocessing.SimpleQueue()
    with in_region(pair, tensor):
        queue.put(tensor)
        received = queue.get()
        (other,) = torch.multiprocessing.get_all_sharing_strategies() - {strategy}
        torch.multiprocessing.set_sharing_strategy(other)
        with pytest.raises(BufferError, match="cannot move"):
            tensor.share_memory_()
    assert tensor.sum() == received.sum() == 1024


def test_a_tensor_that_was_held_is_freed_without_the_garbage_collector(pair):
    tensor = torch.zeros(1024)
    with in_region(pair, tensor):
        storage = weakref.ref(tensor.untyped_storage())
    del tensor
    assert storage() is None


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_array_is_resized_only_once_it_is_released(pair, holder):
    values = numpy.zeros(2048, "f4")
    with holder(pair, values[:1024]), pytest.raises(ValueError, match="cannot resize"):
        values.resize(LARGE, refcheck=False)
    values.resize(LARGE, refcheck=False)
    assert values.sum() == 1024


@pytest.mark.parametrize(
    "resize",
    [
        lambda tensor: tensor.resize_(LARGE),
        lambda tensor: tensor.resize_as_(torch.empty(LARGE)),
        lambda tensor: tensor.untyped_storage().resize_(0),
    ],
)
@pytest.mark.parametrize("view", [numpy.from_dlpack, torch.from_dlpack])
def test_a_tensor_behind_a_dlpack_capsule_is_not_resized(pair, view, resize):
    tensor = torch.zeros(1024)
    with in_region(pair, view(tensor)):
        resize(torch.zeros(8))
        with pytest.raises(RuntimeError, match="not resizable"):
            resize(tensor)
    assert tensor.untyped_storage().nbytes() == 4096


@pytest.mark.parametrize(
    ("make", "free"),
    [(bytearray, bytearray.clear), (lambda size: mmap.mmap(-1, size), mmap.mmap.close)],
)
def test_the_buffer_under_an_array_is_freed_only_once_it_is_released(pair, make, free):
    owner = make(4096)
    with in_region(pair, numpy.ndarray(1024, "f4", owner)), pytest.raises(BufferError):
        free(owner)
    assert owner[:] == ONES.tobytes()
    free(owner)


def test_resizing_is_wrapped_only_for_a_tensor_that_may_be_a_view():
    program = """
        import torch
        context, tensor, resize = lanewire.Context(), torch.zeros(8), torch.Tensor.resize_
        context.register(tensor), context.register(tensor)
        print(torch.Tensor.resize_ is resize)
        with context.register(torch.from_dlpack(owner := torch.zeros(8))):
            try:
                owner.resize_(1 << 20)
            except RuntimeError as error:
                print("not resizable" in str(error))
    """
    with python(program) as process:
        assert output_of(process) == "True\nTrue\n"


@pytest.mark.parametrize("view", [lambda values: values, numpy.ctypeslib.as_array])
@pytest.mark.parametrize("holder", [in_region, in_receive])
def test_a_ctypes_object_is_resized_only_once_it_is_released(pair, holder, view):
    values = (ctypes.c_float * 1024)()
    with holder(pair, view(values)):
        ctypes.resize((ctypes.c_float * 8)(), LARGE)
        with pytest.raises(BufferError, match="cannot be resized"):
            ctypes.resize(values, LARGE)
    ctypes.resize(values, LARGE)
    assert sum(values) == 1024


@pytest.mark.parametrize("step", [1, 2])
def test_a_resizable_arrow_buffer_is_sent_from_a_copy(pair, step):
    buffer = pyarrow.allocate_buffer(LARGE, resizable=True)
    values = numpy.frombuffer(buffer, "u1")[::step]
    values[:] = 7
    send = pair.alice.start_send(pair.to_bob, 1, values)
    values[:] = 0
    buffer.resize(0, shrink_to_fit=True)
    assert pair.bob.recv_payload(1)[1] == b"\7" * (LARGE // step)
    send.wait()


@pytest.mark.parametrize("holder", [in_region, in_receive, in_get, in_plan])
def test_a_resizable_arrow_buffer_is_never_held(pair, holder):
    buffer = pyarrow.allocate_buffer(4096, resizable=True)
    with (
        pytest.raises(BufferError, match="without resizable=True"),
        holder(pair, buffer),
    ):
        pytest.fail("it was held")


@pytest.mark.parametrize("holder", [in_region, in_receive, in_plan])
def test_an_array_whose_tensor_has_moved_is_refused(pair, holder):
    tensor = torch.zeros(1024)
    stale = tensor.numpy()
    tensor.share_memory_()
    with pytest.raises(BufferError, match="tensor has moved"), holder(pair, stale):
        pytest.fail("it was held")
    with holder(pair, tensor.numpy()):
        pass
    assert tensor.sum() == 1024


@pytest.mark.parametrize("size", [8, LARGE])
def test_a_send_that_waits_for_the_workers_lock_never_reads_freed_memory(pair, size):
    """A short send has copied its bytes by then, and a long one has guarded them."""
    values = numpy.full(size, 7, "u1")
    is_locked, may_unlock = threading.Event(), threading.Event()

    def hold_lock(message):
        is_locked.set()
        may_unlock.wait()

    pair.bob.wait_connected(pair.to_alice)
    pair.bob.on_large_message(1, hold_lock)
    pair.bob.on_message(1, lambda message: None)
    pair.alice.start_send_active(pair.to_bob, 1, bytes(LARGE))
    with ThreadPoolExecutor(3) as pool, without_preemption():
        pool.submit(pair.bob.recv_payload, 2)
        received = pool.submit(pair.alice.recv_payload, 1)
        is_locked.wait()
        # `start` returns once the thread releases the GIL, which it first does to wait for the lock.
        send = threading.Thread(target=pair.bob.send, args=(pair.to_alice, 1, values))
        send.start()
        try:
            if size == LARGE:
                with pytest.raises(ValueError, match="cannot resize"):
                    values.resize(0, refcheck=False)
            else:
                values[:] = 0
                values.resize(LARGE, refcheck=False)
        finally:
            may_unlock.set()
            send.join()
            pair.alice.send(pair.to_bob, 2, b"")
    assert received.result()[1] == b"\7" * size


@contextmanager
def without_preemption():
    before = sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def test_a_root_broadcasts_from_read_only_memory(context):
    def program(job):
        values = (
            bytearray(LARGE) if job.rank else mmap.mmap(-1, LARGE, prot=mmap.PROT_READ)
        )
        if job.rank:
            values[-1] = 1
        for _ in range(2):
            job.world().broadcast(values, 0)
        return values[-1]

    assert ranks(context, 3, program) == [0, 0, 0]


def test_replies_and_large_messages_guard_their_arrays(pair):
    payload, reply, requests = numpy.zeros(LARGE, "u1"), numpy.ones(LARGE, "u1"), []

    def answer(message):
        requests.append(message.start_reply(reply))
        for array in (payload, reply):
            with pytest.raises(ValueError, match="cannot resize"):
                array.resize(1, refcheck=False)

    pair.bob.on_large_message(1, lambda message: payload)
    pair.bob.on_message(1, answer)
    call = pair.alice.start_call(pair.to_bob, 1, bytes(LARGE))
    while not call.test():
        pair.bob.progress()
    assert call.wait().payload == reply.tobytes()


def test_interleaved_views_are_in_transfers_at_once(pair):
    values, half = numpy.zeros(LARGE // 4, "i4"), LARGE // 8
    with pair.bob.context.register(numpy.full(half, 2, "i4")) as region:
        remote = lanewire.Remote(pair.to_bob, region.key())
        requests = [
            pair.alice.start_recv(1, values[::2]),
            pair.alice.start_get(remote, values[1::2]),
            pair.bob.start_send(pair.to_alice, 1, numpy.ones(2 * half, "i4")[1::2]),
        ]
        for request in requests:
            request.wait()
    assert (values.reshape(-1, 2) == [1, 2]).all()


def test_a_get_whose_request_is_dropped_fills_an_array_that_needs_a_copy(pair):
    target = numpy.zeros(1000)
    with pair.bob.context.register(numpy.arange(1000.0)) as region:
        pair.alice.start_get(lanewire.Remote(pair.to_bob, region.key()), target[::-1])
        pair.alice.flush(pair.to_bob)
    assert (target[::-1] == numpy.arange(1000.0)).all()


def test_a_forked_child_keeps_its_views_even_once_the_region_has_gone():
    program = """
        import gc, warnings, numpy, torch
        warnings.simplefilter("ignore", DeprecationWarning)
        context = lanewire.Context()
        regions = [context.allocate(1 << 20), context.register(tensor := torch.zeros(8))]
        arrays = [numpy.frombuffer(region.memory, "f4") for region in regions]
        for array in arrays:
            array[-1] = 7
        reader, writer = os.pipe()
        if os.fork() == 0:
            os.read(reader, 1)
            print(*(array[-1] for array in arrays), tensor.share_memory_()[-1].item(), flush=True)
            os._exit(0)
        del regions, arrays, array
        gc.collect()
        os.write(writer, b"x")
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    with python(program) as process:
        assert output_of(process) == "7.0 7.0 7.0\n0\n"


def test_a_tensor_can_be_resized_once_nothing_holds_it(context):
    tensor, viewed = torch.ones(8), torch.ones(8)
    regions = [context.register(each) for each in (tensor, tensor[2:], viewed)]
    array = viewed.numpy()
    del regions[0]
    with pytest.raises(RuntimeError, match="not resizable"):
        torch.ones(1 << 20, out=tensor.set_(tensor.untyped_storage(), 0, [0]))
    regions.clear()
    assert tensor.resize_(1 << 20)[:8].sum() == 8
    with pytest.raises(RuntimeError, match="not resizable"):
        viewed.resize_(1 << 20)
    assert array.sum() == 8


def test_threads_that_hold_one_tensor_keep_it_in_place(context):
    tensor, interval = torch.ones(8), sys.getswitchinterval()

    def hold(_):
        for _ in range(3000):
            region = context.register(tensor)
            assert not tensor.untyped_storage().resizable()
            del region

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(hold, range(2)))
    finally:
        sys.setswitchinterval(interval)
    assert tensor.untyped_storage().resizable() and tensor.sum() == 8
