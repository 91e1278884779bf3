"""Workers for the tests, and a watchdog over each."""

import faulthandler
import os
import signal
import sys

import pytest

# Also for the processes that the tests start.
for name in [name for name in os.environ if name.startswith("LANEWIRE_")]:
    del os.environ[name]
os.environ["LANEWIRE_DEVICES"] = "lo"
# A shell starts its background jobs with Ctrl-C ignored, and those processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

import lanewire
from support import Pair

# pytest captures the usual descriptor, and would take the watchdog's report with it.
REPORT = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[REPORT] = os.dup(sys.__stderr__.fileno())


@pytest.fixture(autouse=True)
def watchdog(request):
    """It needs no GIL, so it also ends a test that hangs while holding that."""
    faulthandler.dump_traceback_later(120, exit=True, file=request.config.stash[REPORT])
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(params=["shm", "tcp"])
def context(request):
    return lanewire.Context(transports=request.param, secret="test")


@pytest.fixture
def pair(context):
    with context.worker() as alice, context.worker() as bob:
        yield Pair(alice, bob, alice.connect(bob.address), bob.connect(alice.address))
