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
from ._errors import *
from ._native import Address as Address
from ._native import Claim as Claim
from ._native import Context as Context
from ._native import Counter as Counter
from ._native import Endpoint as Endpoint
from ._native import Grid as Grid
from ._native import Group as Group
from ._native import Halo as Halo
from ._native import Job as Job
from ._native import Key as Key
from ._native import LaneChange as LaneChange
from ._native import LargeMessage as LargeMessage
from ._native import Message as Message
from ._native import Plan as Plan
from ._native import Queue as Queue
from ._native import Region as Region
from ._native import Remote as Remote
from ._native import Reply as Reply
from ._native import Request as Request
from ._native import Status as Status
from ._native import Torus as Torus
from ._native import Worker as Worker

__version__: str = _native.__version__

_atexit.register(_native.close_all)
