"""PyTorch's tensors on a real GPU, between two ranks. `scripts/gpu-check` runs it."""

import copy
import time
from datetime import timedelta

import lanewire.torch  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

dist.init_process_group(
    "lanewire", init_method="lanewire://", timeout=timedelta(seconds=60)
)
job, RANK = dist.group.WORLD.job, dist.get_rank()
COUNT = 16 << 20


def late(value, count=COUNT):
    """A tensor that gets its value only after a kernel of about 50 ms."""
    tensor = torch.zeros(count, device="cuda")
    torch.cuda._sleep(100_000_000)
    return tensor.add_(value)


def case_a_tensor_is_mapped_in_its_streams_order():
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = late(RANK + 1)
        request = job.start_recv(1, tensor) if RANK else job.start_send(1, 1, tensor)
        assert not request.test()
    request.wait()
    assert tensor.eq(1).all()
    assert RANK or "for one copy" in job.explain(1), job.explain(1)


def case_a_registered_tensor_stays_mapped_and_is_freed():
    tensor = torch.full((2, COUNT), RANK + 1.0, device="cuda")
    with job.context.register(tensor):
        for _ in range(2):
            start = time.perf_counter()
            for row in range(100):
                job.recv(1, tensor[row % 2]) if RANK else job.send(
                    1, 1, tensor[row % 2]
                )
        seconds = (time.perf_counter() - start) / 100
    assert tensor.eq(1).all()
    if RANK == 0:
        assert "its mapping of the buffer" in job.explain(1), job.explain(1)
        print(f"64 MiB of a registered tensor take {seconds * 1e6:.0f} us")
    del tensor
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() == 0


def case_views_and_other_types_arrive():
    matrix = torch.arange(12, device="cuda").reshape(3, 4).to(torch.bfloat16)
    if RANK == 0:
        job.send(1, 1, matrix[:, 1])
        job.send(1, 1, matrix)
    else:
        target, pinned = (
            torch.zeros_like(matrix),
            torch.zeros_like(matrix, device="cpu").pin_memory(),
        )
        job.recv(1, target.t()[2])
        job.recv(1, pinned)
        assert_close((target[:, 2], pinned), (matrix[:, 1], matrix.cpu()))


def case_a_held_tensor_is_not_resized():
    tensor = torch.zeros(8, device="cuda")
    with job.context.register(tensor):
        try:
            tensor.resize_(1 << 20)
        except RuntimeError:
            return
    raise AssertionError("it was resized")


def case_the_backend_takes_them():
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor, parts = (
            late(RANK + 1),
            [torch.zeros(3, device="cuda") for _ in range(2)],
        )
        works = [
            dist.all_reduce(tensor, async_op=True),
            dist.all_gather(parts, late(RANK, 3), async_op=True),
        ]
    for work in works:
        work.wait()
    assert tensor.eq(3).all() and [part[0].item() for part in parts] == [0, 1]
    columns = torch.full((4, 2), float(RANK), device="cuda", dtype=torch.float16)
    dist.broadcast(columns[:, 0], 1)
    assert columns[3].tolist() == [1, RANK]
    tensor = late(RANK + 5)
    dist.recv(tensor, 0) if RANK else dist.send(tensor, 1)
    assert tensor.eq(5).all()
    dist.barrier()


def case_ddp_trains_as_one_process():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 4000), nn.Tanh(), nn.Linear(4000, 24)).cuda()
    batches, alone = torch.randn(3, 2, 4, 24, device="cuda"), copy.deepcopy(model)
    for trained, own in (
        (alone, batches),
        (DistributedDataParallel(model), batches[:, RANK]),
    ):
        optimizer = torch.optim.SGD(trained.parameters(), lr=0.01)
        for batch in own:
            optimizer.zero_grad()
            trained(batch).square().mean().backward()
            optimizer.step()
    assert_close(list(model.parameters()), list(alone.parameters()))


# Loading a kernel waits for the device, so each is used once beforehand.
late(1).eq(1).all().item()
for name, case in list(globals().items()):
    if name.startswith("case_"):
        dist.barrier()
        case()
        if RANK == 0:
            print(f"{name} passed", flush=True)
dist.destroy_process_group()
