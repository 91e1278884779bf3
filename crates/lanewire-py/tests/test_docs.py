"""The programs of the manual."""

import re
from pathlib import Path

from support import output_of, python

MANUAL = Path(__file__).parents[3] / "docs" / "python.md"


def test_the_manuals_programs_run():
    programs = re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    assert programs
    for program in programs:
        with python(program) as process:
            assert output_of(process) == ""
