"""Times `torch.distributed` on two ranks, and prints a line `name value unit` for each case.

python benches/torch_bench.py lanewire
python benches/torch_bench.py gloo --unpinned
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial

import lanewire.torch  # noqa: F401
import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

Step = Callable[[], object]


def all_reduce(nbytes: int, dtype: torch.dtype) -> Step:
    """The values are zeros, so that repeated sums stay finite."""
    dist.all_reduce(check := torch.ones(nbytes // dtype.itemsize, dtype=dtype))
    if not (check == 2).all():
        raise SystemExit("the sum is wrong")
    return partial(dist.all_reduce, check.zero_())


def ddp_step() -> Step:
    """25 M parameters, and a batch of 4."""
    layers = [part for _ in range(6) for part in (nn.Linear(2048, 2048), nn.ReLU())]
    model = DistributedDataParallel(
        nn.Sequential(*layers), gradient_as_bucket_view=True
    )
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(4, 2048)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


CASES: dict[str, Callable[[], Step]] = {
    "all_reduce_4k": partial(all_reduce, 4 << 10, torch.float32),
    "all_reduce_256k": partial(all_reduce, 256 << 10, torch.float32),
    "all_reduce_16m": partial(all_reduce, 16 << 20, torch.float32),
    "all_reduce_16m_bfloat16": partial(all_reduce, 16 << 20, torch.bfloat16),
    "ddp_step": ddp_step,
}


def time_per_step(step: Step, seconds: float) -> float:
    """Doubles the batch until one has 8 steps and lasts `seconds`, and times that one. The others are the warm-up."""
    count = 1
    while True:
        start = time.perf_counter()
        for _ in range(count):
            step()
        dist.broadcast(took := torch.tensor(time.perf_counter() - start), 0)
        if took >= seconds and count >= 8:
            return float(took) / count
        count *= 2


def run_rank(rank: int, arguments: argparse.Namespace, folder: str) -> None:
    if not arguments.unpinned:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[rank % len(cores)]])
    if arguments.batch_policy:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", 2)
    dist.init_process_group(arguments.backend, store=store, rank=rank, world_size=2)
    for name, prepare in CASES.items():
        if arguments.only in name:
            took = time_per_step(prepare(), arguments.seconds)
            if rank == 0:
                print(f"{name} {took * 1e6:.2f} us", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("backend")
    parser.add_argument("--only", default="", help="a part of the cases' names")
    parser.add_argument("--seconds", type=float, default=0.1)
    parser.add_argument("--unpinned", action="store_true")
    parser.add_argument(
        "--batch-policy",
        action="store_true",
        help="run under SCHED_BATCH, where a thread that wakes does not preempt the one that has woken it",
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run_rank, (parser.parse_args(), folder), 2, start_method="fork"
        )


if __name__ == "__main__":
    main()
