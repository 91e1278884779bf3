"""Asks a tensor for its DLPack capsule."""

import array
import mmap
import sys
from typing import Any

from ._storage import Pin, pin_tensor, wrap_resizing_methods

# The processor's memory, also where CUDA or ROCm has pinned it.
HOST_DEVICES = {1, 3, 11}
# Their memory is never a tensor's.
SELF_OWNING = (bytearray, array.array, mmap.mmap)


def capsule_of(tensor: Any) -> tuple[object, Pin | None]:
    """The capsule, and for PyTorch what keeps its memory in place."""
    kind, number = tensor.__dlpack_device__()
    if kind not in HOST_DEVICES:
        device = getattr(tensor, "device", f"{number} of DLPack's type {int(kind)}")
        raise BufferError(
            f"this {type(tensor).__name__} is on the device {device}, and Lanewire reaches"
            " only host memory; copy it to the CPU first"
        )
    torch: Any = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(tensor, torch.Tensor)
    if is_torch and not tensor.requires_grad:
        # A capsule holds only the tensor, which `set_` or `.data =` would part from its storage.
        tensor = tensor.detach()
    try:
        capsule = tensor.__dlpack__(max_version=(1, 0))
    except TypeError:
        capsule = tensor.__dlpack__()
    if is_torch and tensor.is_neg():
        raise BufferError("this Tensor is negated lazily; call resolve_neg() first")
    return capsule, pin_tensor(torch, tensor) if is_torch else None


def pin_owner(owner: Any, address: int) -> object:
    """What keeps the memory at `address` in place. `owner` ends a chain of views, and is no NumPy array."""
    torch: Any = sys.modules.get("torch")
    if torch is not None and isinstance(owner, torch.Tensor):
        return pin_tensor(torch, owner)
    try:
        # `numpy.ndarray(buffer=owner)` keeps no export, so the owner could be resized or closed.
        export = memoryview(owner)
    except (TypeError, ValueError, BufferError):
        export = None
    if torch is None or isinstance(owner, SELF_OWNING):
        return export
    # The owner may wrap a tensor, as a DLPack capsule or an Arrow buffer can.
    if export is None:
        wrap_resizing_methods(torch)
    return export, Pin(torch, address)
