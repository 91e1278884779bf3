"""Asks a tensor for its DLPack capsule."""

import sys
from typing import Any

from ._storage import Hold

# The processor's memory, also where CUDA or ROCm has pinned it.
HOST_DEVICES = {1, 3, 11}


def capsule_of(tensor: Any) -> tuple[object, Hold | None]:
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
    return capsule, Hold(torch, tensor.untyped_storage()) if is_torch else None


def hold_if_tensor(owner: Any) -> Hold | None:
    """For the owner of an array's memory, which is a tensor after `tensor.numpy()`."""
    torch: Any = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(owner, torch.Tensor)
    return Hold(torch, owner.untyped_storage()) if is_torch else None
