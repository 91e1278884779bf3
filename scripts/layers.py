#!/usr/bin/env python3
"""Checks that the library's imports point down the table of layers in docs/architecture.md."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "crates/lanewire/src"
# The protocol reaches transports only through `link`.
HIDDEN = {"protocol": {"transport", "wireup"}}


def layers() -> list[str]:
    """From the top down."""
    rows = re.findall(
        r"^\| (`.*?`) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE
    )
    return re.findall(r"`(\w+)(?:/|\.rs)`", " ".join(rows))


def imports(code: str) -> Iterator[str]:
    """The first name of each path that starts at the crate's root."""
    for path in re.findall(r"\bcrate::(\{[^;]*\}|\w+)", re.sub(r"//.*", "", code)):
        path = path.removeprefix("{")
        while "{" in path:
            path = re.sub(r"\{[^{}]*\}", "", path)
        yield from re.findall(r"(?:^|,)\s*(\w+)", path)


def faults(order: list[str]) -> Iterator[str]:
    for file in sorted(SOURCE.rglob("*.rs")):
        place = file.relative_to(SOURCE)
        layer = place.parts[0].removesuffix(".rs")
        if layer in ("lib", "exports") or file.stem.endswith("tests"):
            continue
        if layer not in order:
            yield f"{place} is in no layer"
            continue
        below = set(order[order.index(layer) :]) - HIDDEN.get(layer, set())
        yield from (
            f"{place} imports {name}"
            for name in imports(file.read_text())
            if name not in below
        )


if __name__ == "__main__":
    sys.exit("\n".join(faults(layers())) or None)
