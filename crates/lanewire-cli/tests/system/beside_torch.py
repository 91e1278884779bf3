"""A rank that runs a program before and while `torch.distributed` uses MASTER_PORT, and then reads the store."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist

subprocess.run(sys.argv[1:], check=True)
dist.init_process_group("gloo")
subprocess.run(sys.argv[1:], check=True)
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == dist.get_world_size()

if dist.get_rank() == 0:
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    call = store.get("lanewire/call").decode().removeprefix("/")
    is_clear = store.get(f"{call}/outcome").startswith(b"lw:")
    agent = os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    print(f"agent: {agent}, addresses in the clear: {is_clear}")
dist.destroy_process_group()
