"""Trains a small transformer to continue text, under DDP and then under FSDP2. Every backend gives the same losses.

torchrun --nproc-per-node 2 examples/train.py lanewire
torchrun --nproc-per-node 2 examples/train.py gloo
"""

import argparse
from pathlib import Path

import lanewire.torch  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

WIDTH, CONTEXT, BATCH = 64, 32, 8
# The text is that of Python's own module `argparse`.
TEXT = torch.tensor(list(Path(argparse.__file__).read_bytes()))


class Transformer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.letters = nn.Embedding(256, WIDTH)
        self.places = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True)
            for _ in range(2)
        )
        self.scores = nn.Linear(WIDTH, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The loss in predicting each byte from those before it."""
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        state = self.letters(text[:, :-1]) + self.places
        for layer in self.layers:
            state = layer(state, mask, is_causal=True)
        return nn.functional.cross_entropy(self.scores(state).mT, text[:, 1:])


def sharded(model: Transformer) -> nn.Module:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in [*model.layers, model]:
        fully_shard(part, mesh=mesh)
    return model


def train(name: str, model: nn.Module, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    windows = TEXT.unfold(0, CONTEXT + 1, 1)
    generator = torch.Generator().manual_seed(dist.get_rank())
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = model(windows[torch.randint(len(windows), [BATCH], generator=generator)])
        loss.backward()
        optimizer.step()
        if step in (1, steps) or step % 20 == 0:
            dist.all_reduce(total := loss.detach().clone())
            if dist.get_rank() == 0:
                mean = total / dist.get_world_size()
                print(f"{name} step {step}: loss {mean:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", nargs="?", default="lanewire")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    dist.init_process_group(arguments.backend)
    for name, wrap in (("DDP", DistributedDataParallel), ("FSDP2", sharded)):
        torch.manual_seed(0)
        train(name, wrap(Transformer()), arguments.steps)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
