"""Trains under DDP, kills a rank in the middle, and finishes with the others.

lanewire run --keep-going -n 3 python examples/survive.py
"""

import os
import signal

import lanewire.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS, FATAL_STEP, VICTIM = 30, 10, 1

dist.init_process_group("lanewire", init_method="lanewire://")
is_victim = dist.get_rank() == VICTIM
torch.manual_seed(dist.get_rank())
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
step = 0

while step < STEPS:
    try:
        # A rank may have finished a step in which another has failed, so all go on from rank 0's step and weights.
        dist.broadcast(agreed := torch.tensor(step), 0)
        step, parallel = int(agreed), DistributedDataParallel(model)
        while step < STEPS:
            optimizer.zero_grad()
            batch = torch.randn(32, 8)
            loss = nn.functional.mse_loss(parallel(batch), batch.sum(1, keepdim=True))
            if is_victim and step == FATAL_STEP:
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            optimizer.step()
            step += 1
    except RuntimeError as error:
        survivors = lanewire.torch.shrink()
        if dist.get_rank() == 0:
            print(f"backward failed in step {step}: {str(error).splitlines()[0]}")
            print(f"going on with the old ranks {survivors}")

weights = nn.utils.parameters_to_vector(model.parameters()).detach()
copies = [torch.empty_like(weights) for _ in range(dist.get_world_size())]
dist.all_gather(copies, weights)
assert all(torch.equal(copy, weights) for copy in copies)
if dist.get_rank() == 0:
    print(f"{len(copies)} ranks finished with the same weights, and loss {loss:.3f}")
dist.destroy_process_group()
