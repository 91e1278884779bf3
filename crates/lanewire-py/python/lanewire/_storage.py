"""Keeps a PyTorch storage's memory in place while Lanewire holds it."""

import os
import weakref
from functools import partial
from typing import Any

# Each gives a storage other memory and frees what it had, whoever still points there.
# `share_memory_`, and pickling for `multiprocessing`, call one of the first two.
MOVERS = ("_share_fd_cpu_", "_share_filename_cpu_", "_swap_data_ptr_")


class Hold:
    """While this lives, its storage refuses to move."""

    __slots__ = ("__weakref__", "pid", "storage")

    def __init__(self, torch: Any, storage: Any) -> None:
        self.pid, self.storage = os.getpid(), storage
        if storage.resizable():
            # Only `numpy()` forbids resizing, and for good.
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        attributes = vars(storage)
        guard = attributes.get("_lanewire_guard") or attributes.setdefault(
            "_lanewire_guard", Guard(storage)
        )
        guard.holds.add(self)
        if MOVERS[0] not in attributes:
            for name in reversed(MOVERS):
                if hasattr(storage, name):
                    attributes[name] = partial(guard.move, name)


class Guard:
    """Stands in for one storage's movers. A strong reference to it would be a cycle."""

    def __init__(self, storage: Any) -> None:
        self.storage = weakref.ref(storage)
        self.holds: weakref.WeakSet[Hold] = weakref.WeakSet()

    def move(self, name: str, *arguments: Any, **options: Any) -> Any:
        storage: Any = self.storage()
        # A forked child has its own copy of the memory, which nothing transfers.
        is_held = any(hold.pid == os.getpid() for hold in self.holds)
        if is_held and name != mover_that_stays(storage):
            raise BufferError(
                "this tensor's memory cannot move, as a Lanewire region, plan or request holds it;"
                " call share_memory_() before giving it to Lanewire, or share a clone()"
            )
        return getattr(type(storage), name)(storage, *arguments, **options)


def mover_that_stays(storage: Any) -> str | None:
    """A storage stays where it is if it is shared in the same way already."""
    if not storage.is_shared():
        return None
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return "_share_filename_cpu_"
    return "_share_fd_cpu_"
