"""The blocks of code on the README's first screen."""

import re
import textwrap

from cluster import HERE, ROOT, Running

FIRST_SCREEN = (ROOT / "README.md").read_text().split("\n## Speed")[0]
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", FIRST_SCREEN, re.DOTALL | re.MULTILINE)


def block(language, holding=""):
    (found,) = (text for kind, text in BLOCKS if kind == language and holding in text)
    return found


def shell(holding):
    """The words that run the one block which holds this text."""
    return ["bash", "-ec", block("sh", holding)]


def start(holding, where, **settings):
    return Running([HERE / "isolated", *shell(holding)], where, **settings)


def is_quoted_from(language, example):
    source = (ROOT / example).read_text()
    return any(
        textwrap.indent(text, indent) in source
        for kind, text in BLOCKS
        if kind == language
        for indent in ("", " " * 4)
    )
