"""Gets a tensor's DLPack capsule, and guards the owners of views."""

import array
import mmap
import sys
from typing import Any

from . import _storage
from ._native import idle_stream
from ._storage import MoveGuard, guard_tensor

# DLPack's device types for host memory: the CPU's, and what CUDA or ROCm has pinned.
HOST_DEVICES = {1, 3, 11}
# A GPU's own memory, and managed memory.
CUDA_DEVICES = {2, 13}
# Their memory is never a tensor's.
SELF_OWNING = (bytearray, array.array, mmap.mmap)


def capsule_of(tensor: Any) -> tuple[object, MoveGuard | None, int | None]:
    """The capsule, for a PyTorch tensor the guard that keeps its memory in place, and on a GPU the stream that waits for it."""
    kind, number = tensor.__dlpack_device__()
    if kind not in HOST_DEVICES | CUDA_DEVICES:
        device = getattr(tensor, "device", f"{number} of DLPack's type {int(kind)}")
        raise BufferError(
            f"this {type(tensor).__name__} is on the device {device}, and Lanewire reaches"
            " only host and CUDA memory; copy it to the CPU first"
        )
    torch: Any = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(tensor, torch.Tensor)
    if is_torch and not tensor.requires_grad:
        # A capsule holds only the tensor, and `set_` or `.data =` would give that another storage.
        tensor = tensor.detach()
    stream = idle_stream(number) if kind in CUDA_DEVICES else None
    if stream is None:
        capsule = export(tensor)
    elif is_torch:
        # PyTorch exports only from the current device.
        with torch.cuda.device(number):
            capsule = export(tensor, stream=stream)
    else:
        capsule = export(tensor, stream=stream)
    if is_torch and tensor.is_neg():
        raise BufferError("this Tensor is negated lazily; call resolve_neg() first")
    return capsule, guard_tensor(torch, tensor) if is_torch else None, stream


def export(tensor: Any, **options: int) -> object:
    try:
        return tensor.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return tensor.__dlpack__(**options)


def guard_owner(owner: Any, address: int) -> object:
    """What keeps the memory at `address` in place, or False if nothing can.

    `owner` ends a chain of views, and is no NumPy array.
    """
    torch: Any = sys.modules.get("torch")
    if torch is not None and isinstance(owner, torch.Tensor):
        guard = guard_tensor(torch, owner)
        offset = address - guard.storage.data_ptr()
        if owner.numel() and not 0 <= offset <= guard.storage.nbytes():
            raise BufferError(
                "this array's tensor has moved to other memory; call its numpy() again"
            )
        return guard
    if isinstance(owner, getattr(sys.modules.get("pyarrow"), "ResizableBuffer", ())):
        return False
    try:
        # `numpy.ndarray(buffer=owner)` keeps no export, so the owner could be resized or closed.
        export = memoryview(owner)
    except (TypeError, ValueError, BufferError):
        export = None
    ctypes: Any = sys.modules.get("ctypes")
    # The common base class of ctypes objects has no public name.
    if ctypes is not None and isinstance(owner, ctypes.Array.__base__):
        _storage.wrap_ctypes_resize(ctypes)
    elif torch is None or isinstance(owner, SELF_OWNING):
        return export
    # The owner may wrap a tensor, as a DLPack capsule or an Arrow buffer can.
    if torch is not None:
        _storage.wrap_moving_methods(torch)
        if export is None:
            _storage.wrap_resizing_methods(torch)
    return export, MoveGuard(address)
