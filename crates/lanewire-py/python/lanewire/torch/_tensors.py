"""Lends tensors to the library, through a contiguous copy where it cannot use them in place."""

from collections.abc import Callable, Sequence

import torch

from .._native import Borrowed

# What must be done once an operation has ended.
Finish = list[Callable[[], object]]


def is_usable(tensor: torch.Tensor) -> bool:
    """A subclass that wraps another tensor has no address."""
    return bool(
        (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and tensor.data_ptr()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def borrow(tensor: torch.Tensor) -> Borrowed:
    storage, nbytes, itemsize = tensor.untyped_storage(), tensor.nbytes, tensor.itemsize
    if nbytes and tensor.storage_offset() * itemsize + nbytes > storage.nbytes():
        raise ValueError("this tensor's storage has been shrunk, and cannot hold it")
    stream = (
        torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else None
    )
    return Borrowed(storage, tensor.data_ptr(), nbytes, itemsize, tensor.dtype, stream)


def check(tensor: torch.Tensor) -> None:
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout is not torch.strided:
        raise ValueError(
            f"the lanewire backend takes dense tensors on the CPU or on CUDA, and this is {tensor.layout} on {tensor.device}"
        )
    if type(tensor) is torch.Tensor and tensor.numel() and not tensor.data_ptr():
        raise ValueError("this tensor's storage has been freed")


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    check(tensor)
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor.detach())


def to_read(tensor: torch.Tensor) -> Borrowed:
    return borrow(tensor if is_usable(tensor) else copy_of(tensor))


def to_write(tensor: torch.Tensor, finish: Finish) -> Borrowed:
    """Its values can be read too."""
    if is_usable(tensor):
        return borrow(tensor)
    copy = copy_of(tensor)
    if copy.numel():
        finish.append(lambda: tensor.copy_(copy))
    return borrow(copy)


def counts_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def room_for(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A flat tensor, and then its part for each of these."""
    for tensor in tensors:
        check(tensor)
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) != 1:
        raise ValueError(f"a list's tensors must have one dtype, and have {dtypes}")
    flat = torch.empty(
        sum(counts_of(tensors)), dtype=dtypes.pop(), device=tensors[0].device
    )
    parts = zip(flat.split(counts_of(tensors)), tensors, strict=True)
    return [flat, *(part.view(tensor.shape) for part, tensor in parts)]


def list_to_read(tensors: Sequence[torch.Tensor]) -> Borrowed:
    flat, *parts = room_for(tensors)
    for part, tensor in zip(parts, tensors, strict=True):
        part.copy_(tensor.detach())
    return borrow(flat)


def list_to_write(tensors: Sequence[torch.Tensor], finish: Finish) -> Borrowed:
    """Its values cannot be read."""
    flat, *parts = room_for(tensors)
    pairs = list(zip(tensors, parts, strict=True))
    finish.append(lambda: [tensor.copy_(part) for tensor, part in pairs])
    return borrow(flat)
