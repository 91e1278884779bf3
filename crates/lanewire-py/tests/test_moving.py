"""Memory that its owner would move or free while Lanewire, or a forked child, still uses it."""

import multiprocessing
import weakref
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler

import lanewire
import numpy
import pytest
import torch
import torch.multiprocessing
from support import LARGE, output_of, python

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


HOLDERS = [in_region, in_receive, in_get, in_plan]


@pytest.fixture(params=["file_descriptor", "file_system"])
def strategy(request):
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(request.param)
    yield request.param
    torch.multiprocessing.set_sharing_strategy(before)


@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.Tensor.numpy])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_tensor_moves_only_once_it_is_let_go(pair, holder, view, strategy):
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
def test_an_array_is_resized_only_once_it_is_let_go(pair, holder):
    values = numpy.zeros(2048, "f4")
    with holder(pair, values[:1024]), pytest.raises(ValueError, match="cannot resize"):
        values.resize(LARGE, refcheck=False)
    values.resize(LARGE, refcheck=False)
    assert values.sum() == 1024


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
