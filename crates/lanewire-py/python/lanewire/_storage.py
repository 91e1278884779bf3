"""Keeps PyTorch and ctypes from moving memory that Lanewire uses.

Neither has a way to keep memory in place, so the functions that move it are wrapped. The wrappers compare
addresses, as a view such as `numpy.from_dlpack(tensor)` does not lead back to its tensor.
"""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from ._cache import cached

# Each gives a storage new memory and frees the old, even if something still points there.
# `share_memory_`, and pickling for `multiprocessing`, call one of the first two.
MOVING_METHODS = ("_share_fd_cpu_", "_share_filename_cpu_", "_swap_data_ptr_")


class MoveGuard:
    """While this lives, a storage or a ctypes object that contains `address` refuses to move."""

    __slots__ = ("pin", "storage")
    # The process and the address of each guard, by its `id`.
    live: ClassVar[dict[int, tuple[int, int]]] = {}

    def __init__(self, address: int, storage: Any = None, pin: object = None) -> None:
        self.storage, self.pin = storage, pin
        self.live[id(self)] = (os.getpid(), address)

    def __del__(self) -> None:
        self.live.pop(id(self), None)


def guard_tensor(torch: Any, tensor: Any) -> MoveGuard:
    storage = tensor.untyped_storage()
    wrap_moving_methods(torch)
    # A pin would hide that a storage is shared, and PyTorch cannot give such a one new memory.
    is_shared = storage.is_shared()
    pin = None if is_shared else pin_of(torch, storage)
    if is_shared or not hasattr(storage, "_lanewire_pin"):
        # The memory may be another tensor's, as after `torch.from_dlpack(tensor)`.
        wrap_resizing_methods(torch)
    return MoveGuard(storage.data_ptr(), storage, pin)


def is_guarded(storage: Any) -> bool:
    return storage.device.type == "cpu" and has_guard(
        storage.data_ptr(), storage.nbytes()
    )


def has_guard(start: int, size: int) -> bool:
    # A forked child has its own copy of the memory, which no transfer uses.
    own = os.getpid()
    return any(
        pid == own and start <= address < start + size
        for pid, address in MoveGuard.live.copy().values()
    )


class Pin:
    """While this lives, a storage cannot be resized. It has swapped its memory for a view of it, and that cannot be."""

    def __init__(self, torch: Any, storage: Any) -> None:
        view = (storage.data_ptr(), storage.device, storage.nbytes())
        self.owner = torch._C._construct_storage_from_data_pointer(*view)
        # The subclass's method is wrapped.
        self.swap = functools.partial(torch._C.StorageBase._swap_data_ptr_, storage)
        self.swap(self.owner)

    def __del__(self) -> None:
        self.swap(self.owner)


def pin_of(torch: Any, storage: Any) -> Pin | None:
    """What keeps a storage from being resized. None if it never can be."""
    pin: Pin | None = getattr(storage, "_lanewire_pin", lambda: None)()
    if pin is None and storage.resizable():
        if hasattr(storage, "_swap_data_ptr_"):
            pin = Pin(torch, storage)
        else:
            # An older PyTorch has only this way, which cannot be undone.
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        storage._lanewire_pin = (lambda: None) if pin is None else weakref.ref(pin)
    return pin


def wrap(owner: type, name: str, check: Callable[[Any], None]) -> None:
    """Makes a method call `check(self)` first."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def checked(self: Any, *arguments: Any, **options: Any) -> Any:
        check(self)
        return method(self, *arguments, **options)

    setattr(owner, name, checked)


@cached
def wrap_moving_methods(torch: Any) -> None:
    def check(name: str, storage: Any) -> None:
        if (
            MoveGuard.live
            and is_guarded(storage)
            and name != current_sharing_method(storage)
        ):
            raise BufferError(
                "this tensor's memory cannot move, as a Lanewire region, plan or request holds it;"
                " call share_memory_() before giving it to Lanewire, or share a clone()"
            )

    for name in MOVING_METHODS:
        if hasattr(torch.UntypedStorage, name):
            wrap(torch.UntypedStorage, name, functools.partial(check, name))


@cached
def wrap_resizing_methods(torch: Any) -> None:
    """For guards whose storage is unknown."""

    def check_storage(storage: Any) -> None:
        if MoveGuard.live and is_guarded(storage) and storage.resizable():
            raise RuntimeError(
                "this tensor's storage is not resizable, as a Lanewire region, plan or request holds a view of it"
            )

    def check_tensor(tensor: Any) -> None:
        # Sparse tensors and most subclasses have no storage to ask for.
        if (
            MoveGuard.live
            and type(tensor) is torch.Tensor
            and torch._C._has_storage(tensor)
        ):
            check_storage(tensor.untyped_storage())

    wrap(torch.UntypedStorage, "resize_", check_storage)
    wrap(torch.Tensor, "resize_", check_tensor)
    wrap(torch.Tensor, "resize_as_", check_tensor)


@cached
def wrap_ctypes_resize(ctypes: Any) -> None:
    def check(value: Any) -> None:
        if has_guard(ctypes.addressof(value), ctypes.sizeof(value)):
            raise BufferError(
                "this object cannot be resized, as a Lanewire region, plan or request holds it"
            )

    wrap(ctypes, "resize", check)


def current_sharing_method(storage: Any) -> str | None:
    """The method by which a storage is shared already. Calling it again moves nothing."""
    if not storage.is_shared():
        return None
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return "_share_filename_cpu_"
    return "_share_fd_cpu_"
