"""Sends Python objects. Long arrays travel beside the pickle, from and into their own memory.

A message holds `MAGIC`, the number of parts, their lengths, and then the parts, each aligned.
"""

import io
import mmap
import operator
import pickle
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from . import _native
from ._errors import InvalidInputError
from ._native import Group

MAGIC = b"lw-obj-1"
ALIGNMENT = 64
# A shorter buffer costs less to copy into the pickle than to send on its own.
LONG_BUFFER = 64 << 10

# The pickle, and then the long buffers.
Parts = list[memoryview]


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """PyTorch would copy a tensor into the pickle, with all of its storage."""
        torch: Any = sys.modules.get("torch")
        is_plain = (
            torch is not None
            and type(value) is torch.Tensor
            and value.is_cpu
            and value.layout == torch.strided
            and not (value.is_quantized or value.is_nested or value.requires_grad)
            and not value.__dict__
        )
        if not is_plain or value.numel() == 0:
            return NotImplemented
        flat = value.resolve_conj().resolve_neg().contiguous().view(-1)
        memory = _native.memory_of(flat.as_strided([len(flat)], [1]).view(torch.uint8))
        return rebuild_tensor, (pickle.PickleBuffer(memory), value.dtype, value.shape)


def rebuild_tensor(memory: Any, dtype: Any, shape: Sequence[int]) -> Any:
    torch: Any = sys.modules["torch"]
    return torch.frombuffer(memory, dtype=dtype).view(shape).detach()


def dump(value: object) -> Parts:
    long: Parts = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if len(memory) >= LONG_BUFFER:
            long.append(memory)
        return len(memory) < LONG_BUFFER

    file = io.BytesIO()
    Pickler(file, 5, buffer_callback=is_in_band).dump(value)
    return [file.getbuffer(), *long]


def load(parts: Parts) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def pack(value: object) -> bytes | list[bytes | memoryview]:
    """The buffers of one message."""
    parts = dump(value)
    head = struct.pack(f"<8s{len(parts) + 1}Q", MAGIC, len(parts), *map(len, parts))
    pieces: list[bytes | memoryview] = [head]
    for part in parts:
        pieces += [bytes(-len(pieces[-1]) % ALIGNMENT), part]
    return pieces if len(parts) > 1 else b"".join(pieces)


def unpack(message: memoryview) -> Any:
    count = int.from_bytes(message[8:16], "little")
    end = 16 + 8 * count
    if message[:8] != MAGIC or not 16 < end <= len(message):
        raise InvalidInputError(
            "this message holds no object, as it was not sent with send_object"
        )
    parts = []
    for length in struct.unpack_from(f"<{count}Q", message, 16):
        start = end + -end % ALIGNMENT
        end = start + length
        parts.append(message[start:end])
    return load(parts)


def allocate(length: int) -> memoryview:
    """Long buffers are aligned, and are not written twice."""
    if length < LONG_BUFFER:
        return memoryview(bytearray(length))
    return memoryview(mmap.mmap(-1, length, mmap.MAP_PRIVATE))


def lengths_of(parts: Parts) -> memoryview:
    return memoryview(struct.pack(f"{len(parts)}Q", *map(len, parts))).cast("Q")


def words(count: int) -> memoryview:
    return memoryview(bytearray(8 * count)).cast("Q")


def cut(whole: memoryview, lengths: Sequence[int]) -> Parts:
    parts, start = [], 0
    for length in lengths:
        parts.append(whole[start : start + length])
        start += length
    return parts


def broadcast_lengths(
    group: Group, objects: list[Parts], count: int, root: int, timeout: float | None
) -> Parts:
    """The lengths of the parts of each of the root's objects."""
    counts = words(count)
    if group.rank == root:
        counts[:] = memoryview(struct.pack(f"{count}Q", *map(len, objects))).cast("Q")
    group.broadcast(counts, root, timeout=timeout)
    lengths = words(sum(counts))
    if group.rank == root:
        lengths[:] = lengths_of([part for parts in objects for part in parts])
    group.broadcast(lengths, root, timeout=timeout)
    return cut(lengths, counts)


def allgather_lengths(group: Group, parts: Parts, timeout: float | None) -> Parts:
    """The lengths of each member's parts."""
    own, counts = words(1), words(group.size)
    own[0] = len(parts)
    group.allgather(own, counts, timeout=timeout)
    lengths = words(sum(counts))
    group.allgather(lengths_of(parts), lengths, counts=counts.tolist(), timeout=timeout)
    return cut(lengths, counts)


def long_parts(lengths: Parts) -> Iterator[tuple[int, int, list[int]]]:
    """The rank and the number of each, and counts that hold only that part."""
    for rank, of_rank in enumerate(lengths):
        for number in range(1, len(of_rank)):
            counts = [0] * len(lengths)
            counts[rank] = of_rank[number]
            yield rank, number, counts


# Each collective below gives a function that unpickles its result. An exception there leaves the group usable.
Result = Callable[[], Any]


def broadcast_object(
    group: Group, value: object = None, root: int = 0, *, timeout: float | None = None
) -> Result:
    is_root = group.rank == root
    own = dump(value) if is_root else []
    (lengths,) = broadcast_lengths(group, [own], 1, root, timeout)
    parts = own or [allocate(length) for length in lengths]
    for part in parts:
        group.broadcast(part, root, timeout=timeout)
    return lambda: value if is_root else load(parts)


def gather(
    group: Group, value: object, root: int | None, timeout: float | None
) -> Result:
    """Without a root, every member gets the list."""
    own, gets_all, parts = group.rank, root in (None, group.rank), dump(value)
    lengths = allgather_lengths(group, parts, timeout)
    counts = [of_rank[0] for of_rank in lengths]
    pickles = allocate(sum(counts) if gets_all else 0)
    if root is None:
        group.allgather(parts[0], pickles, counts=counts, timeout=timeout)
    else:
        group.gather(parts[0], pickles, root, counts=counts, timeout=timeout)
    objects = [[part] for part in cut(pickles, counts)]
    for rank, number, counts in long_parts(lengths):
        sent = parts[number] if rank == own else b""
        received = allocate(counts[rank] if gets_all and rank != own else 0)
        if root is None:
            group.broadcast(sent or received, rank, timeout=timeout)
        elif rank != root:
            group.gather(sent, received, root, counts=counts, timeout=timeout)
        objects[rank].append(received)
    if not gets_all:
        return lambda: None
    return lambda: [value if at == own else load(it) for at, it in enumerate(objects)]


def gather_objects(
    group: Group, value: object, root: int = 0, *, timeout: float | None = None
) -> Result:
    return gather(group, value, operator.index(root), timeout)


def allgather_objects(
    group: Group, value: object, *, timeout: float | None = None
) -> Result:
    return gather(group, value, None, timeout)


def scatter_objects(
    group: Group,
    values: Sequence[object] | None = None,
    root: int = 0,
    *,
    timeout: float | None = None,
) -> Result:
    own, is_root = group.rank, group.rank == root
    given = list(values) if is_root and values is not None else []
    if is_root and len(given) != group.size:
        raise InvalidInputError(
            f"the root needs an object for each of {group.size} ranks, and has {len(given)}"
        )
    objects = [dump(None if rank == root else it) for rank, it in enumerate(given)]
    lengths = broadcast_lengths(group, objects, group.size, root, timeout)
    counts, parts = [it[0] for it in lengths], list(map(allocate, lengths[own]))
    pickles = b"".join(it[0] for it in objects)
    group.scatter(pickles, parts[0], root, counts=counts, timeout=timeout)
    for rank, number, counts in long_parts(lengths):
        sent = objects[rank][number] if is_root else b""
        received = parts[number] if rank == own else bytearray()
        group.scatter(sent, received, root, counts=counts, timeout=timeout)
    return lambda: given[root] if is_root else load(parts)


def call(
    group: Group, name: str, args: Sequence[Any], keywords: dict[str, Any] | None
) -> Any:
    """Runs the collective of that name. The other members must not wait for a part of it that this one never starts."""
    try:
        result: Result = globals()[name](group, *args, **keywords or {})
    except BaseException as error:
        group.refuse(f"{type(error).__name__}: {error}")
        raise
    return result()
