#!/bin/bash
# The slice of the outside suites that CI runs. `suites/run.py` alone runs all of them.
exec "$(dirname "$0")/suites/run.py" --slice
