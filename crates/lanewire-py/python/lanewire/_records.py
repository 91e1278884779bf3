"""Tells a view of some fields of a record array from an array of whole records."""

from bisect import bisect_right
from collections.abc import Iterator
from math import gcd, prod
from pickle import PickleBuffer
from typing import Any

from ._cache import cached

Runs = tuple[tuple[int, int], ...]


def fields_of(exporter: Any) -> tuple[int, Runs] | None:
    """A record's size and the `(offset, length)` runs that it owns, or `None` if it owns all its bytes.

    NumPy describes the fields that a view leaves out as padding. So the gaps between fields count
    as padding only if they are gaps also in every array whose memory this one views.
    """
    arrays = list(arrays_behind(exporter))
    if not arrays or getattr(arrays[0].dtype, "names", None) is None:
        return None
    view, *bases = arrays
    size, runs = view.dtype.itemsize, runs_of(view.dtype)
    if runs == ((0, size),) or size == 0:
        return None
    if all(gaps_are_padding(view, base) for base in bases):
        return None
    given = view if exporter is view else memoryview(exporter)
    if given.itemsize != size and not (
        given.contiguous and given.nbytes == view.nbytes
    ):
        raise BufferError(
            "this is a slice of the raw bytes of a view of some fields, and would carry the other"
            " fields; slice the array instead, or use numpy.lib.recfunctions.repack_fields"
        )
    return size, runs


def has_hidden_objects(exporter: Any) -> bool:
    """Whether the records hold Python objects, perhaps in fields that the view leaves out."""
    view = next(arrays_behind(exporter), None)
    return view is not None and bool(getattr(view.dtype, "hasobject", False))


def why_not_whole(exporter: Any) -> str:
    """The reason and the advice for an error, where `fields_of` has given runs."""
    _, *bases = arrays_behind(exporter)
    if all(getattr(base.dtype, "names", None) is not None for base in bases):
        return "this array is a view of some fields; give it the array of all fields, or a copy"
    return (
        f"these records have gaps and lie in an array of {bases[-1].dtype}, so they may be a view"
        " of some fields; if the gaps are padding, make the records with"
        " numpy.frombuffer(array.data, dtype) from that array"
    )


def arrays_behind(exporter: Any) -> Iterator[Any]:
    """The array that an object exports, and then the arrays whose memory that one views."""
    has_array = False
    while exporter is not None:
        if isinstance(exporter, PickleBuffer):
            exporter = memoryview(exporter)
        elif isinstance(exporter, memoryview):
            # An array over a memoryview without records was given its dtype by the program. A view
            # of its fields would have that array as its base, not the memoryview.
            if has_array and not exporter.format.startswith("T{"):
                return
            exporter = exporter.obj
        else:
            if hasattr(exporter, "dtype"):
                has_array = True
                yield exporter
            if not hasattr(exporter, "__array_interface__"):
                return
            exporter = getattr(exporter, "base", None)


def gaps_are_padding(view: Any, base: Any) -> bool:
    """Whether no gap in the records of `view` overlaps a field of `base`."""
    if getattr(base.dtype, "names", None) is None:
        return False
    size = base.dtype.itemsize
    if size == view.dtype.itemsize and runs_of(base.dtype) == runs_of(view.dtype):
        return True
    if size == 0 or any(stride % size for stride in base.strides):
        return False
    # A scalar's interface describes a copy, so its place in the base is unknown.
    if not hasattr(view, "ctypes") or not hasattr(base, "ctypes"):
        return False
    offset = (view.ctypes.data - base.ctypes.data) % size
    return gaps_miss_fields(view.dtype, offset, view.shape, view.strides, base.dtype)


@cached
def gaps_miss_fields(
    dtype: Any,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    outer: Any,
) -> bool:
    """For records of `dtype` that start `offset` bytes into an array of `outer` records."""
    size, fields = outer.itemsize, runs_of(outer)
    offsets = {offset}
    for count, stride in zip(shape, strides, strict=True):
        steps = range(min(count, size // gcd(size, stride)))
        offsets = {(at + step * stride) % size for at in offsets for step in steps}
    edges = [
        0,
        *(edge for at, n in runs_of(dtype) for edge in (at, at + n)),
        dtype.itemsize,
    ]
    gaps = [
        (at, end) for at, end in zip(edges[::2], edges[1::2], strict=True) if at < end
    ]
    ends = [at + n for at, n in fields]

    def is_padding(start: int, length: int) -> bool:
        following = bisect_right(ends, start)
        return start + length <= (
            fields[following][0] if following < len(ends) else size
        )

    return all(
        is_padding((first + at) % size, end - at)
        for first in offsets
        for at, end in gaps
    )


@cached
def runs_of(dtype: Any) -> Runs:
    """In the order of their offsets, with neighbours joined."""
    if getattr(dtype, "subdtype", None) is not None:
        element, shape = dtype.subdtype
        if runs_of(element) == ((0, element.itemsize),):
            return ((0, dtype.itemsize),)
        parts = [(element, index * element.itemsize) for index in range(prod(shape))]
    elif getattr(dtype, "names", None) is not None:
        parts = [dtype.fields[name][:2] for name in dtype.names]
    else:
        return ((0, dtype.itemsize),)
    pieces = [(at + start, size) for part, at in parts for start, size in runs_of(part)]
    runs: list[tuple[int, int]] = []
    for start, size in sorted(pieces):
        if runs and start <= sum(runs[-1]):
            runs[-1] = (runs[-1][0], max(sum(runs[-1]), start + size) - runs[-1][0])
        else:
            runs.append((start, size))
    return tuple(runs)
