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

import atexit as _atexit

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
    Claim,
    Context,
    Counter,
    Endpoint,
    Grid,
    Group,
    Halo,
    Job,
    Key,
    LaneChange,
    LargeMessage,
    Message,
    PeerEvent,
    PeerEvents,
    Plan,
    Queue,
    Region,
    Remote,
    Reply,
    Request,
    Status,
    Torus,
    Worker,
)

__all__ = [
    "Address",
    "CancelledError",
    "Claim",
    "ClosedError",
    "ConfigError",
    "Context",
    "Counter",
    "DeniedError",
    "Endpoint",
    "Error",
    "ForkedError",
    "Grid",
    "Group",
    "Halo",
    "IncompatibleError",
    "InvalidInputError",
    "Job",
    "Key",
    "LaneChange",
    "LargeMessage",
    "LimitError",
    "Message",
    "PeerEvent",
    "PeerEvents",
    "PeerLostError",
    "Plan",
    "ProtocolError",
    "Queue",
    "Region",
    "RejectedError",
    "Remote",
    "Reply",
    "Request",
    "Status",
    "SystemCallError",
    "TimedOutError",
    "Torus",
    "TruncatedError",
    "UnreachableError",
    "Worker",
]
__version__: str = _native.__version__

_atexit.register(_native.close_all)
