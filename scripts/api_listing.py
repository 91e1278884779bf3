#!/usr/bin/env python3
"""Compares the public API with docs/api.txt, or with --write rewrites that file.

The Rust items are read from rustdoc's pages, which need no nightly compiler. The
command is asked for its own flags and settings. Both builds are those that `.ci/run`
has made by then.
"""

import argparse
import difflib
import html
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LISTING = ROOT / "docs/api.txt"
HEAD = "# The public API. `scripts/api_listing.py` compares it with the code, and with --write rewrites it."
DOCUMENT = (
    "doc --locked --workspace --exclude lanewire-sim --lib --no-deps --all-features"
)
# The examples bring in the tests' features, so nothing is compiled a second time.
BUILD = "build --locked --bins --examples"
# The other marker traits come and go between versions of the compiler.
AUTO_TRAITS = re.compile(r" (Send|Sync|Unpin) for ")
# Items of the standard library that have the names of Lanewire's.
NAMESAKES = re.compile(
    r'<a [^>]*href="https://doc.rust-lang.org[^>]*>(Context|Error|Layout|Result|Waker)</a>'
)
SECTIONS = {
    "implementations",
    "trait-implementations",
    "synthetic-implementations",
    "foreign-impls",
    "implementors",
}


def cargo(arguments: str, wanted: str) -> Path:
    """Runs cargo, and gives the file of this name that it made for `lanewire`."""
    command = f"cargo {arguments} --quiet --message-format=json-render-diagnostics"
    environment = {**os.environ, "RUSTDOCFLAGS": "-D warnings"}
    messages = subprocess.check_output(command.split(), cwd=ROOT, env=environment)
    for message in map(json.loads, messages.splitlines()):
        for file in map(Path, message.get("filenames", [])):
            if message["target"]["name"] == "lanewire" and file.name == wanted:
                return file
    sys.exit(f"cargo {arguments} made no {wanted}")


def code(markup: str) -> str:
    """Rust on one line, however rustdoc has wrapped it."""
    markup = re.sub(NAMESAKES, r"std::\1", markup)
    text = html.unescape(re.sub(r"<[^>]*>", "", re.sub(r"</?div[^>]*>", " ", markup)))
    text = re.sub(r"#\[(must_use|inline)[^\]]*\]|ⓘ", "", text)
    text = re.sub(r",? \)", ")", " ".join(text.split()).replace("( ", "("))
    return text.replace(", }", " }").removesuffix(",")


def declaration(page: str) -> Iterator[str]:
    """The item itself, and then each field or variant in its order."""
    found = re.search(r'<pre class="rust item-decl">(.*?)</pre>', page, re.DOTALL)
    if not found:
        sys.exit("a page of rustdoc has no declaration; its markup may have changed")
    # A long list is folded away behind a summary.
    whole = re.sub(r"<summary.*?</summary>|</?details[^>]*>", "", found[1])
    head, _, body = whole.partition("{\n")
    members = [
        code(member)
        for member in re.split(r"\n    (?=[^ })])", "\n" + body.rpartition("}")[0])
    ]
    yield from (code(head), *("    " + member for member in members if member))


def implementations(page: str) -> Iterator[str]:
    """Each `impl`, sorted, with its inherent items and associated types."""
    blocks: dict[str, list[str]] = {}
    section, block = "", ""
    for title, level, markup in re.findall(
        r'<h2 id="([^"]+)"|<h([34]) class="code-header">(.*?)</h\2>', page, re.DOTALL
    ):
        section = title or section
        if title or section not in SECTIONS:
            continue
        # Versions of rustdoc show a constant's value in different ways.
        text = re.sub(r"^(pub const \w+: .*) = .*", r"\1", code(markup))
        if level == "3":
            block = text
            is_synthetic = section == "synthetic-implementations"
            if (
                AUTO_TRAITS.search(text)
                if is_synthetic
                else "StructuralPartialEq" not in text
            ):
                blocks.setdefault(block, [])
        elif section == "implementations" or text.startswith("type "):
            blocks[block].append(text)
    for block in sorted(blocks, key=lambda block: (" for " in block, block)):
        yield block
        yield from ("    " + item for item in sorted(blocks[block], key=name_of))


def name_of(item: str) -> str:
    return re.sub(r"^((pub|const|async|unsafe|fn|type) )*", "", item)


def rust_items(pages: Path) -> Iterator[str]:
    # The folder may still hold the pages of items that are gone, but the index does not.
    items = re.findall(
        r'<li><a href="([^"#]+\.html)">(.*?)</a>', (pages / "all.html").read_text()
    )
    for name, file in sorted((code(name), file) for file, name in items):
        page = (pages / file).read_text()
        yield from (
            "",
            f"## lanewire::{name}",
            *declaration(page),
            *implementations(page),
        )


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
    pages, program = cargo(DOCUMENT, "index.html").parent, cargo(BUILD, "lanewire")
    lines = [HEAD, *rust_items(pages), *commands(program), *settings(program)]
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
        "\nThe public API has changed. If that is meant, run scripts/api_listing.py --write",
        file=sys.stderr,
    )
    return 1


if __name__ == "__main__":
    sys.exit(main())
