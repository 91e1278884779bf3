"""Splits the frames of a Dask message into a head and long frames, and puts them together again.

The head has the number of frames, their lengths and the bytes of the short ones. Each long frame travels by itself,
from its own memory into a buffer of its own.
"""

import struct
from collections.abc import Callable, Sequence

# From this length on, a message of its own costs less than the copies.
LONG = 64 << 10


def pack(frames: Sequence[memoryview]) -> tuple[bytes, list[memoryview]]:
    """Gives the head and the long frames."""
    lengths = [frame.nbytes for frame in frames]
    table = struct.pack(f"<Q{len(frames)}Q", len(frames), *lengths)
    head = b"".join([table, *(frame for frame in frames if frame.nbytes < LONG)])
    return head, [frame for frame in frames if frame.nbytes >= LONG]


def unpack(
    head: memoryview, allocate: Callable[[int], memoryview]
) -> tuple[list[memoryview], list[memoryview]]:
    """Gives all frames, and the long ones among them, which have yet to be filled."""
    (count,) = struct.unpack_from("<Q", head)
    frames, start = [], 8 + 8 * count
    for length in struct.unpack_from(f"<{count}Q", head, 8):
        if length >= LONG:
            frames.append(allocate(length))
        else:
            # A copy is aligned, and an array in it does not keep the whole head alive.
            frames.append(memoryview(bytearray(head[start : start + length])))
            start += length
    return frames, [frame for frame in frames if frame.nbytes >= LONG]
