"""Turns the frames of a Dask message into a short head and long buffers, and back.

Each long frame travels by itself, from its own memory into a buffer of its own. The *bundle* has the lengths of all
frames, and the bytes of the short ones. The head has the lengths of the long buffers, and then the bundle, unless that
is long too and so follows as the last buffer.
"""

import struct
from collections.abc import Callable, Sequence

# From this length on, a message of its own costs less than the copies.
LONG = 64 << 10


def pack_lengths(buffers: Sequence[memoryview]) -> bytes:
    lengths = [buffer.nbytes for buffer in buffers]
    return struct.pack(f"<Q{len(lengths)}Q", len(lengths), *lengths)


def unpack_lengths(packed: memoryview) -> tuple[tuple[int, ...], memoryview]:
    """Gives the lengths, and the bytes after them."""
    (count,) = struct.unpack_from("<Q", packed)
    return struct.unpack_from(f"<{count}Q", packed, 8), packed[8 + 8 * count :]


def pack(frames: Sequence[memoryview]) -> tuple[bytes, list[memoryview]]:
    """Gives the head and the long buffers."""
    short = (frame for frame in frames if frame.nbytes < LONG)
    bundle = b"".join([pack_lengths(frames), *short])
    buffers = [frame for frame in frames if frame.nbytes >= LONG]
    if len(bundle) >= LONG:
        buffers.append(memoryview(bundle))
        bundle = b""
    return pack_lengths(buffers) + bundle, buffers


def prepare(
    head: memoryview, allocate: Callable[[int], memoryview]
) -> tuple[memoryview, list[memoryview]]:
    """Gives the bundle and the long buffers, which must be filled before `unpack`."""
    lengths, bundle = unpack_lengths(head)
    buffers = [allocate(length) for length in lengths]
    return bundle or buffers[-1], buffers


def unpack(bundle: memoryview, buffers: Sequence[memoryview]) -> list[memoryview]:
    lengths, short = unpack_lengths(bundle)
    frames, long = [], iter(buffers)
    for length in lengths:
        if length >= LONG:
            frames.append(next(long))
        else:
            # A copy is aligned, and an array in it does not keep the whole bundle alive.
            frames.append(memoryview(bytearray(short[:length])))
            short = short[length:]
    return frames
