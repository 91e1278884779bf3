#!/usr/bin/env python3
"""Checks that the library's imports point down its layers, and those of the protocol down its parts.

The layers are the table in docs/architecture.md, and the parts are the list in protocol/mod.rs.
"""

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


def imports(code: str, root: str) -> Iterator[str]:
    """The first name of each path that starts with the pattern `root`."""
    code = re.sub(r"//.*", "", code)
    for found in re.finditer(rf"(?<![\w:])(?:{root})::(\{{[^;]*\}}|\w+)", code):
        path = found[1].removeprefix("{")
        while "{" in path:
            path = re.sub(r"\{[^{}]*\}", "", path)
        yield from re.findall(r"(?:^|,)\s*(\w+)", path.partition("}")[0])


def part_faults() -> Iterator[str]:
    folder = SOURCE / "protocol"
    ranks = re.findall(r"^//! - (.*)", (folder / "mod.rs").read_text(), re.MULTILINE)
    order = re.findall(r"`(\w+)`", " ".join(ranks))
    for file in sorted(set(folder.rglob("*.rs")) - {folder / "mod.rs"}):
        place = file.relative_to(folder)
        part = place.parts[0].removesuffix(".rs")
        if part not in order:
            yield f"protocol/{place} is in no part"
            continue
        depth = len(place.parts) - (file.name == "mod.rs")
        root = "(?:crate::)?protocol|" + "::".join(["super"] * depth)
        yield from (
            f"protocol/{place} imports {name}"
            for name in imports(file.read_text(), root)
            if name not in order[order.index(part) :]
        )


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
            for name in imports(file.read_text(), "crate")
            if name not in below
        )


if __name__ == "__main__":
    sys.exit("\n".join([*faults(layers()), *part_faults()]) or None)
