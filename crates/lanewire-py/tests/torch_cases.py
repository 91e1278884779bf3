"""Programs for the ranks of `test_torch.py`. One job runs them all, as starting PyTorch takes seconds."""

import copy
import sys
import tempfile
import time
from datetime import timedelta

import lanewire.torch  # noqa: F401
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

dist.init_process_group("lanewire", timeout=timedelta(seconds=60))
RANK, SIZE = dist.get_rank(), dist.get_world_size()
TOTAL = SIZE * (SIZE + 1) // 2


def model_and_batches():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 400), nn.Tanh(), nn.Linear(400, 24))
    return model, torch.randn(3, SIZE, 4, 24)


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def trains_as_one_process(wrap):
    model, batches = model_and_batches()
    expected = train(copy.deepcopy(model), batches)
    for found, wanted in zip(train(wrap(model), batches[:, RANK]), expected):
        whole = found.full_tensor() if hasattr(found, "full_tensor") else found
        assert_close(whole, wanted)


def sharded(mesh):
    def wrap(model):
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh)
        return model

    return wrap


def case_ddp():
    trains_as_one_process(DistributedDataParallel)


def case_fsdp2():
    trains_as_one_process(sharded(init_device_mesh("cpu", (SIZE,))))


def case_hsdp():
    names = ("replicate", "shard")
    mesh = init_device_mesh("cpu", (2, SIZE // 2), mesh_dim_names=names)
    trains_as_one_process(sharded(mesh))


def case_dtensor():
    torch.manual_seed(0)
    mesh, a, b = init_device_mesh("cpu", (SIZE,)), torch.randn(9, 8), torch.randn(8, 5)
    left = distribute_tensor(a, mesh, [Shard(1)])
    product = left @ distribute_tensor(b, mesh, [Shard(0)])
    for placement in (Replicate(), Shard(0), Shard(1)):
        assert_close(product.redistribute(mesh, [placement]).full_tensor(), a @ b)
    assert_close(left.redistribute(mesh, [Shard(0)]).full_tensor(), a)


def case_functional():
    own, world = torch.full((SIZE,), RANK + 1.0), dist.group.WORLD
    assert functional.all_reduce(own, "sum", world).tolist() == [TOTAL] * SIZE
    mixed = functional.all_to_all_single(own, None, None, world)
    assert mixed.tolist() == list(range(1, SIZE + 1))


def case_pipelining():
    torch.manual_seed(0)
    whole = nn.Sequential(*(nn.Linear(6, 6) for _ in range(SIZE)))
    own, (batch, target) = copy.deepcopy(whole[RANK]), torch.randn(2, 8, 6)
    nn.functional.mse_loss(whole(batch), target).backward()
    stage = PipelineStage(own, RANK, SIZE, torch.device("cpu"))
    schedule = Schedule1F1B(stage, SIZE, nn.functional.mse_loss)
    schedule.step(*[batch][: RANK == 0], target=target if RANK == SIZE - 1 else None)
    assert_close(own.weight.grad, whole[RANK].weight.grad)


def case_new_group():
    group = dist.new_group([1, 3])
    if RANK in (1, 3):
        dist.all_reduce(total := torch.tensor(RANK), group=group)
        assert total == 4


def case_messages():
    after, before = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    heard = torch.zeros(300, 300).t()
    send = dist.isend(torch.full((300, 300), float(RANK)), after, tag=3)
    assert dist.recv(heard, tag=3) == before and (heard == before).all()
    send.wait()


def case_objects():
    gathered = [None] * SIZE
    dist.all_gather_object(gathered, {"rank": "x" * RANK})
    assert gathered == [{"rank": "x" * rank} for rank in range(SIZE)]


def case_types_and_async():
    dtypes = [torch.float16, torch.bfloat16, torch.complex64, torch.int8]
    tensors = [torch.full((70_000,), RANK + 1, dtype=dtype) for dtype in dtypes]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    for tensor, work in zip(tensors, works):
        work.wait()
        assert (tensor == TOTAL).all()
    dist.all_reduce(flags := torch.tensor([RANK == 1, False]))
    assert flags.tolist() == [True, False]
    dist.all_reduce(mean := torch.tensor(RANK + 1.0), dist.ReduceOp.AVG)
    assert mean == TOTAL / SIZE


def case_a_tensor_can_be_resized_afterwards():
    for length in (4, 100_000):
        tensor = torch.ones(length)
        work = dist.all_reduce(tensor, async_op=True)
        work.wait()
        assert tensor.resize_(4 * length)[0] == SIZE
        tensor.untyped_storage().resize_(0)


def case_a_barrier_ends_after_the_copies_of_earlier_collectives():
    for _ in range(40):
        rows = torch.zeros(SIZE, 4)
        dist.all_gather(list(rows), torch.ones(4), async_op=True)
        dist.barrier()
        assert rows.all()


def case_a_dropped_receive_goes_on():
    heard = torch.zeros(1)
    dist.irecv(heard, (RANK - 1) % SIZE)
    dist.barrier()
    dist.send(torch.ones(1), (RANK + 1) % SIZE)
    while not heard:
        time.sleep(0.001)


def case_a_receive_ends_when_its_group_fails():
    group = dist.new_group()
    dist.barrier()
    if RANK == 0:
        group.abort()
    else:
        with pytest.raises(RuntimeError, match="aborted"):
            dist.recv(torch.zeros(1), 0, group=group)
    dist.barrier()


def case_a_checkpoint_is_saved_in_the_background():
    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(shared := [folder])
        saved, loaded = {"a": torch.arange(5.0)}, {"a": torch.zeros(5)}
        checkpoint.async_save(saved, checkpoint_id=shared[0]).result()
        checkpoint.load(loaded, checkpoint_id=shared[0])
        assert_close(loaded, saved)
        dist.barrier()


def case_a_timeout_names_the_rank():
    group = dist.new_group()
    if RANK != 2:
        group.set_timeout(timedelta(seconds=0.3))
        with pytest.raises(RuntimeError, match="rank 2"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()


def case_ranks_that_disagree_are_told():
    with pytest.raises(RuntimeError, match="disagree"):
        dist.all_reduce(torch.ones(1 + (RANK == 1)), group=dist.new_group())


for name, case in list(globals().items()):
    if name.startswith("case_") and "".join(sys.argv[1:]) in name:
        start = time.monotonic()
        case()
        if RANK == 0:
            print(f"{name} passed in {time.monotonic() - start:.1f} s", flush=True)
dist.destroy_process_group()
