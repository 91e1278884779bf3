"""Workers for the tests, and a watchdog over each."""

import faulthandler
import os
import signal
import sys

import pytest

# The processes that the tests start inherit this environment too.
for name in [name for name in os.environ if name.startswith("LANEWIRE_")]:
    del os.environ[name]
os.environ["LANEWIRE_DEVICES"] = "lo"
os.environ["LANEWIRE_SITE_FILE"] = os.environ["LANEWIRE_USER_FILE"] = os.devnull
# A shell starts its background jobs with Ctrl-C ignored, and those processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

import lanewire
from support import Pair

# A duplicate of standard error. pytest captures the original, which would lose the watchdog's report.
REPORT = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[REPORT] = os.dup(sys.__stderr__.fileno())


@pytest.fixture(autouse=True)
def watchdog(request):
    """faulthandler needs no GIL, so this also ends a test that hangs while holding the GIL."""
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
