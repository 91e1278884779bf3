"""Keeps PyTorch and ctypes from moving memory that Lanewire uses.

Neither has a way to keep memory in place, so the functions that move it are wrapped. The wrappers compare
addresses, as a view such as `numpy.from_dlpack(tensor)` does not lead back to its tensor.
"""

import functools
import os
import threading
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
    # A pin would hide that a storage is shared, and PyTorch cannot give such a one new memory. One on a GPU
    # counts as shared, and must not be swapped: its allocator would not hear of the streams that use it.
    pin = None if storage.is_shared() else Pin(torch, storage)
    if pin is None or pin.swap is None:
        # The memory may be another tensor's, as after `torch.from_dlpack(tensor)`.
        wrap_resizing_methods(torch)
    return MoveGuard(storage.data_ptr(), storage, pin)


def is_guarded(storage: Any) -> bool:
    return storage.device.type in ("cpu", "cuda") and has_guard(
        storage.data_ptr(), storage.nbytes()
    )


def has_guard(start: int, size: int) -> bool:
    # A forked child has its own copy of the memory, which no transfer uses.
    own = os.getpid()
    return any(
        pid == own and start <= address < start + size
        for pid, address in MoveGuard.live.copy().values()
    )


def forbid_resizing(torch: Any, storage: Any) -> None:
    """This cannot be undone, and needs NumPy."""
    torch._C.TensorBase.numpy(
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    )


class Swap:
    """A storage that has swapped its memory for a view of it, which cannot be resized."""

    # By the address of the storage. `lock` guards it.
    live: ClassVar[dict[int, "Swap"]] = {}
    lock: ClassVar[threading.RLock] = threading.RLock()

    def __init__(self, torch: Any, storage: Any) -> None:
        self.torch, self.storage = torch, storage
        self.pins: set[int] = set()
        # `tensor.numpy()` relies on the storage never being resized again.
        self.has_numpy_view = False
        view = (storage.data_ptr(), storage.device, storage.nbytes())
        self.owner = torch._C._construct_storage_from_data_pointer(*view)
        self.exchange()
        self.live[storage._cdata] = self

    def exchange(self) -> None:
        # The subclass's method is wrapped.
        self.torch._C.StorageBase._swap_data_ptr_(self.storage, self.owner)

    def release(self, pin: int) -> None:
        with self.lock:
            self.pins.discard(pin)
            if not self.pins and self.live.pop(self.storage._cdata, None) is not None:
                self.exchange()
                if self.has_numpy_view:
                    forbid_resizing(self.torch, self.storage)


os.register_at_fork(
    before=Swap.lock.acquire,
    after_in_parent=Swap.lock.release,
    after_in_child=Swap.lock._at_fork_reinit,  # type: ignore[attr-defined]
)


class Pin:
    """While this lives, a storage cannot be resized. It has no `swap` if the storage never can be."""

    swap: Swap | None = None

    def __init__(self, torch: Any, storage: Any) -> None:
        if not hasattr(storage, "_swap_data_ptr_"):
            # An older PyTorch has only this way.
            forbid_resizing(torch, storage)
            return
        wrap_numpy(torch)
        with Swap.lock:
            # The collector may end a swap's last pin at any moment, also on this thread.
            while self.swap is None or Swap.live.get(storage._cdata) is not self.swap:
                self.swap = Swap.live.get(storage._cdata)
                if self.swap is None and not storage.resizable():
                    return
                self.swap = self.swap or Swap(torch, storage)
                self.swap.pins.add(id(self))

    def __del__(self) -> None:
        if self.swap is not None:
            self.swap.release(id(self))


def wrap(owner: type, name: str, check: Callable[[Any], None]) -> None:
    """Makes a method call `check(self)` first."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def checked(self: Any, *arguments: Any, **options: Any) -> Any:
        check(self)
        return method(self, *arguments, **options)

    setattr(owner, name, checked)


@cached
def wrap_numpy(torch: Any) -> None:
    method = torch.Tensor.numpy

    @functools.wraps(method)
    def numpy(tensor: Any, **options: Any) -> Any:
        with Swap.lock:
            if Swap.live and torch._C._has_storage(tensor):
                swap = Swap.live.get(torch._C._storage_address(tensor))
                if swap is not None:
                    swap.has_numpy_view = True
            return method(tensor, **options)

    torch.Tensor.numpy = numpy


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
