"""The programs of the manual, and the examples."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import output_of, python

ROOT = Path(__file__).parents[3]
MANUAL = ROOT / "docs" / "python.md"


def test_the_manuals_programs_run():
    programs = re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    assert programs
    for program in programs:
        with python(program) as process:
            assert output_of(process) == ""


@pytest.mark.parametrize(("size", "grid"), [(1, "1 x 1"), (4, "2 x 2")])
def test_the_heat_example_agrees_with_a_serial_run(size, grid):
    launcher = [sys.executable, "-m", "lanewire", "run", "-n", str(size)]
    command = [*launcher, sys.executable, ROOT / "examples" / "heat.py"]
    output = subprocess.check_output(command, text=True, timeout=100)
    assert re.fullmatch(
        rf"{grid} ranks agree with a serial run after \d{{2,}} steps\n", output
    )
