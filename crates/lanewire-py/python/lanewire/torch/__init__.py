"""Lanewire as a backend of `torch.distributed`.

Importing this module registers it, for `init_process_group("lanewire")`. With `init_method="lanewire://"`,
the ranks find each other through whichever launcher started them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from .._native import Group, Job
from ._process_group import ProcessGroup
from ._work import translated_errors

__all__ = ["register", "shrink"]

NAME = "lanewire"
# The job and the group that the next default process group takes, in place of joining through its store.
_prepared: list[tuple[Job, Group]] = []


def _default_group() -> ProcessGroup | None:
    world = dist.group.WORLD
    return world if isinstance(world, ProcessGroup) else None


def _create(options: Any, _backend_options: object) -> ProcessGroup:
    ranks, default = options.global_ranks_in_group, _default_group()
    timeout = options.timeout.total_seconds()
    with translated_errors():
        if ranks and default is not None:
            job, group = default.job, default.group.subgroup(ranks, timeout=timeout)
        elif _prepared:
            job, group = _prepared.pop()
        else:
            place = options.group_rank, options.group_size
            job = Job.from_store(options.store, *place, timeout=timeout)
            group = job.world()
    owns_job = default is None or job is not default.job
    return ProcessGroup(job, group, options.group_id, timeout, owns_job)


@contextmanager
def _preparing(job: Job, group: Group) -> Iterator[None]:
    _prepared.append((job, group))
    try:
        yield
    finally:
        _prepared.clear()


def _rendezvous(_url: str, **_options: object) -> Iterator[tuple[Any, int, int]]:
    """The store is this process's own, as the backend needs none."""
    with translated_errors():
        job = Job.from_env()
    _prepared[:] = [(job, job.world())]
    yield dist.HashStore(), job.rank, job.size


def shrink() -> list[int]:
    """Replaces the default process group by one of the ranks that are left, and gives their old ranks in the new order.

    Every rank that is alive calls it, usually after an operation has raised. All other process groups are
    destroyed, so make them again, and also whatever holds one, such as a `DistributedDataParallel`.
    """
    default = _default_group()
    if default is None:
        raise ValueError("the default process group is not Lanewire's")
    # Ranks that wait in another group must come out of it.
    for other in ProcessGroup.sharing(default.job):
        other.abort()
    with translated_errors():
        group = default.group.shrink(timeout=default.timeout)
    old_ranks = {rank: old for old, rank in enumerate(default.group.ranks_in_job or [])}
    default.owns_job = False
    dist.destroy_process_group()
    with _preparing(default.job, group):
        dist.init_process_group(
            NAME,
            store=dist.HashStore(),
            rank=group.rank,
            world_size=group.size,
            timeout=default.timeout_as_delta(),
        )
    return [old_ranks[rank] for rank in group.ranks_in_job or []]


def register() -> None:
    """Registers the backend. Importing this module has done so, and PyTorch calls it through the package's entry point."""
    if NAME not in dist.Backend.backend_list:
        dist.register_rendezvous_handler(NAME, _rendezvous)
    dist.Backend.register_backend(
        NAME, _create, extended_api=True, devices=["cpu", "cuda"]
    )


register()
