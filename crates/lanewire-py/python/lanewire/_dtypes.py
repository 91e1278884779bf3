"""Names for the types of buffers' elements, which are the same in every array library."""

import sys
from typing import Any

_SWAPPED = "big-endian " if sys.byteorder == "little" else "little-endian "
_OWN_ORDER = "@=" + ("<" if sys.byteorder == "little" else ">!")
_FAMILIES = {
    **dict.fromkeys("bhilqn", "int"),
    **dict.fromkeys("BHILQN", "uint"),
    **dict.fromkeys("efdg", "float"),
    **dict.fromkeys(["Zf", "Zd", "Zg", "F", "D", "G"], "complex"),
}


def name_of_dtype(dtype: Any) -> str:
    """NumPy's name, with the byte order if that is not this host's."""
    if getattr(dtype, "names", None) is not None:
        fields = [(name, *dtype.fields[name][:2]) for name in dtype.names]
        listed = [f"{name}: {name_of_dtype(of)} at {at}" for name, of, at in fields]
        return f"records of {dtype.itemsize} bytes ({', '.join(listed)})"
    if getattr(dtype, "subdtype", None) is not None:
        return f"{name_of_dtype(dtype.subdtype[0])}{list(dtype.subdtype[1])}"
    if not getattr(dtype, "isnative", True):
        return _SWAPPED + name_of_dtype(dtype.newbyteorder("="))
    return str(dtype).removeprefix("torch.")


def name_of_format(buffer: Any) -> str | None:
    """For an object that has the buffer protocol and no dtype. None for plain bytes."""
    with memoryview(buffer) as view:
        code, size = view.format.lstrip("@=<>!"), view.itemsize
        order = _SWAPPED if view.format[0] in set("<>!") - set(_OWN_ORDER) else ""
        dtype = getattr(view.obj, "dtype", None)
    if code in ("B", "b", "c"):
        return None
    if code == "?":
        return "bool"
    if code in _FAMILIES:
        return f"{order}{_FAMILIES[code]}{8 * size}"
    # A view can be cast only to the codes above, so it has its array's type.
    return f"{order}{code!r} of {size} bytes" if dtype is None else name_of_dtype(dtype)
