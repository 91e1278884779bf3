"""The build backend: maturin's, except that a wheel also gets the libfabric provider and the UCP library."""

import argparse
import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

PACKAGE = Path(__file__).parents[1] / "python/lanewire"
LIBRARIES = {"liblanewire_fi.so": "lanewire-ofi", "liblanewire_ucp.so": "lanewire-ucp"}


def build_libraries(maturin_flags: list[str]) -> list[Path]:
    """Builds them with those of maturin's flags that it would pass on to cargo."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--profile", default="release")
    parser.add_argument("--config", action="append", default=[])
    parser.add_argument("--target", action="append", default=[])
    given, others = parser.parse_known_args(maturin_flags)
    command = [
        os.environ.get("CARGO", "cargo"),
        "build",
        "--message-format=json-render-diagnostics",
        f"--profile={given.profile}",
        *(f"--config={setting}" for setting in given.config),
        *(f"--target={target}" for target in given.target),
        *({"--locked", "--offline", "--frozen"} & {*others}),
        *(f"--package={package}" for package in LIBRARIES.values()),
    ]
    messages = map(json.loads, subprocess.check_output(command).splitlines())
    files = (Path(file) for it in messages for file in it.get("filenames", []))
    return [file for file in files if file.name in LIBRARIES]


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    with ExitStack() as copies:
        for file in build_libraries(maturin.get_maturin_pep517_args(config_settings)):
            copies.callback(os.unlink, shutil.copy(file, PACKAGE))
        return str(
            maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
        )
