"""The `lanewire` command."""

import signal
import sys
from pathlib import Path

from . import _native


def main() -> int:
    # Python's own handler would run only once the command had returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # -P keeps a folder named lanewire in the working directory from being run in its place.
    again = [sys.executable, "-P", "-m", "lanewire"]
    return _native.command(again, str(Path(__file__).parent), sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
