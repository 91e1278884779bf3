"""Fast, safe messaging between the processes of HPC and AI clusters.

A `Context` finds this host's resources. Its `Worker`s exchange messages with other workers,
and reach their regions. A `Job` connects ranks that were started together.

>>> context = Context(transports="shm")
>>> with context.worker() as alice, context.worker() as bob:
...     alice.send(alice.connect(bob.address), 7, b"hello")
...     status, payload = bob.recv_payload(7)
>>> bytes(payload)
b'hello'

With asyncio, await the `start_` form of any call: `await bob.start_recv(7, buffer)`.
"""

import atexit
import os

from . import _native
from ._errors import (
    CancelledError,
    ClosedError,
    ConfigError,
    DeniedError,
    Error,
    ForkedError,
    IncompatibleError,
    InvalidInputError,
    LimitError,
    PeerLostError,
    ProtocolError,
    RejectedError,
    SystemCallError,
    TimedOutError,
    TruncatedError,
    UnreachableError,
)
from ._native import (
    Address,
    Context,
    Counter,
    Endpoint,
    Group,
    Job,
    Key,
    LaneChange,
    Message,
    Region,
    Remote,
    Reply,
    Request,
    Status,
    Worker,
)

__all__ = [
    "Address",
    "CancelledError",
    "ClosedError",
    "ConfigError",
    "Context",
    "Counter",
    "DeniedError",
    "Endpoint",
    "Error",
    "ForkedError",
    "Group",
    "IncompatibleError",
    "InvalidInputError",
    "Job",
    "Key",
    "LaneChange",
    "LimitError",
    "Message",
    "PeerLostError",
    "ProtocolError",
    "Region",
    "RejectedError",
    "Remote",
    "Reply",
    "Request",
    "Status",
    "SystemCallError",
    "TimedOutError",
    "TruncatedError",
    "UnreachableError",
    "Worker",
]
__version__: str = _native.__version__

atexit.register(_native.close_all)
os.register_at_fork(after_in_child=_native.note_fork)
