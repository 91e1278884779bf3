"""A rank that runs a program before and while `torch.distributed` uses MASTER_PORT, and then reads the store."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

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
    call = "lanewire/" + store.get("lanewire/call")[:16].hex()
    values = store.get(f"{call}/1") + store.get(f"{call}/outcome")
    # Every address holds its host's identity.
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    network = Path("/proc/self/ns/net").stat().st_ino.to_bytes(8, "little")
    host = hashlib.blake2s(boot + network).digest()[:4]
    is_clear = b"lw:" in values or host in values
    agent = os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    print(f"agent: {agent}, addresses in the clear: {is_clear}")
dist.destroy_process_group()
