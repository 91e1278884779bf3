"""Asks a tensor for its DLPack capsule."""

import sys
from typing import Any

# The processor's memory, also where CUDA or ROCm has pinned it.
HOST_DEVICES = {1, 3, 11}


def capsule_of(tensor: Any) -> tuple[object, bool]:
    """The capsule, and whether its memory is writable even if the capsule is too old to say."""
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
    if is_torch:
        if tensor.is_neg():
            raise BufferError("this Tensor is negated lazily; call resolve_neg() first")
        forbid_resizing(torch, tensor.untyped_storage())
    return capsule, is_torch


def forbid_resizing(torch: Any, storage: Any) -> None:
    """`resize_` would free the memory behind a capsule. Only `numpy()` forbids it, and for good."""
    if storage.resizable():
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
