"""Tells a view of some fields of a record array from an array of whole records."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Any

Runs = tuple[tuple[int, int], ...]


def fields_of(exporter: Any) -> Runs | None:
    """The `(offset, length)` runs that each record owns, or `None` if it owns all its bytes.

    A view calls the fields that it leaves out padding. So the bytes between fields count as
    padding only if every array that it was made from has the same records.
    """
    dtypes = [each.dtype for each in owners(exporter) if hasattr(each, "dtype")]
    if not dtypes or getattr(dtypes[0], "names", None) is None:
        return None
    size, runs = dtypes[0].itemsize, runs_of(dtypes[0])
    if runs == ((0, size),) or size == 0:
        return None
    is_padding = all(
        getattr(dtype, "itemsize", None) == size and runs_of(dtype) == runs
        for dtype in dtypes[1:]
    )
    return None if is_padding else runs


def owners(exporter: Any) -> Iterator[Any]:
    """The object, and those whose memory it views."""
    while exporter is not None:
        yield exporter
        if isinstance(exporter, memoryview):
            exporter = exporter.obj
        elif hasattr(exporter, "__array_interface__"):
            exporter = getattr(exporter, "base", None)
        else:
            return


@lru_cache(maxsize=256)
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
