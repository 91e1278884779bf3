#!/usr/bin/env python3
"""Compares the command's flags and the settings with docs/api.txt, or with --write rewrites that file.

Both are read from the command's own output. scripts/semver checks the Rust API.
"""

import argparse
import difflib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LISTING = ROOT / "docs/api.txt"
HEAD = "# The command's flags and the settings. `scripts/api_listing.py` compares them with the code, and with --write rewrites this file."
# The examples turn on the same features as the tests, so after `cargo test` nothing is compiled again.
BUILD = "cargo build --locked --bins --examples --quiet --message-format=json-render-diagnostics"


def build() -> Path:
    """Builds the command, and returns its path."""
    messages = subprocess.check_output(BUILD.split(), cwd=ROOT)
    for message in map(json.loads, messages.splitlines()):
        if message.get("executable") and message["target"]["name"] == "lanewire":
            return Path(message["executable"])
    sys.exit("cargo did not build the command")


def output_of(program: Path, *arguments: str) -> str:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("LANEWIRE_")
    }
    return subprocess.check_output(
        [program, *arguments], env={**environment, "NO_COLOR": "1"}, text=True
    )


def commands(program: Path, *words: str) -> Iterator[str]:
    """A command's usage and flags without their prose, and then its subcommands."""
    usage, *parts = re.split(
        r"^(Commands|Arguments|Options):\n",
        output_of(program, *words, "-h"),
        flags=re.MULTILINE,
    )
    yield from (
        "",
        f"## {' '.join(('lanewire', *words))}",
        " ".join(usage.partition("Usage:")[2].split()),
    )
    subcommands = []
    for title, table in zip(parts[::2], parts[1::2], strict=True):
        # An entry's text may begin on its next line, which is indented further.
        for entry in re.split(r"\n(?= {2,6}\S)", table.partition("\n\n")[0].rstrip()):
            name, *text = re.split(r"\s{2,}", entry.strip())
            if title == "Commands":
                subcommands.append(name)
            elif name != "-h, --help":
                notes = re.findall(
                    r"\[(?:default|possible values|alias|aliases): [^\]]*\]",
                    " ".join(text),
                )
                yield "    " + " ".join([name, *notes])
    for name in sorted(set(subcommands) - {"help"}):
        yield from commands(program, *words, name)


def settings(program: Path) -> Iterator[str]:
    found = json.loads(output_of(program, "info", "--json"))["settings"]
    yield from (
        "",
        "## settings",
        *sorted(f"{setting['name']}={setting['default']}" for setting in found),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="rewrite the listing")
    writes = parser.parse_args().write
    program = build()
    lines = [HEAD, *commands(program), *settings(program)]
    if writes:
        LISTING.write_text("\n".join(lines) + "\n")
        return 0
    listed = LISTING.read_text().splitlines()
    if listed == lines:
        return 0
    print(
        *difflib.unified_diff(listed, lines, "docs/api.txt", "the code", lineterm=""),
        sep="\n",
    )
    print(
        "\nFlags or settings have changed. If that is intended, run scripts/api_listing.py --write",
        file=sys.stderr,
    )
    return 1


if __name__ == "__main__":
    sys.exit(main())
