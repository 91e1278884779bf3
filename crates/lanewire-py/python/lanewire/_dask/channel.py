"""The messages of the comms between two workers. They share one endpoint, and each has a channel with its own window.

Every message starts as an active message, whose first argument is its channel's number. Its long buffers follow as
tagged messages. They are received at once, whether or not anybody reads, so only a lost peer keeps a transfer from
ending, and the window alone bounds the receiver's memory.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from distributed.comm.core import CommClosedError
from distributed.utils import ensure_memoryview

from .._asyncio import driver_of
from .._errors import ClosedError
from .._native import BufferPool, Endpoint, Message, Request, Worker
from .frames import LONG, pack, prepare, unpack

# The handlers. `SINGLE` is a message of one short frame, as most of the scheduler's are.
OPEN, SINGLE, FRAMES, READ, CLOSE = range(5)
# A write waits while the peer has this many bytes unread. So one message of any length never waits for a read.
WINDOW = 4 << 20
# The approximate bytes of an unread message's objects.
OVERHEAD = 512
# The news of a peer's end can overtake its last messages by a turn of the loop. They get this many seconds.
GRACE = 0.02


class Arrival(NamedTuple):
    """An unread message. Without a bundle, its buffers are its frames."""

    bundle: memoryview | None
    buffers: list[memoryview]
    # What it takes of the window.
    cost: int
    # What fills the buffers, if they did not come with the head.
    transfer: asyncio.Task[None] | None


class Connection:
    """An endpoint, its open channels and the transfers that are under way on it."""

    def __init__(
        self,
        worker: Worker,
        peer: Endpoint,
        pool: BufferPool,
        on_idle: Callable[["Connection"], None],
    ) -> None:
        self.worker, self.peer, self.pool, self.on_idle = worker, peer, pool, on_idle
        self.driver = driver_of(worker)
        self.loop = self.driver.loop
        self.channels: dict[int, Channel] = {}
        self.transfers: set[asyncio.Task[None]] = set()
        self.peer_pid = 0
        self.next_tag = 0
        self.has_failed = False

    def post(self, handler: int, args: Sequence[int], payload: Any = None) -> None:
        """Sends an active message. It goes on without its request, and a failure comes to `fail` by the worker's callbacks."""
        try:
            self.worker.start_send_active(self.peer, handler, payload, args=args)
        except ClosedError as error:
            self.fail(str(error))

    def send_frames(
        self, number: int, cost: int, frames: Sequence[memoryview]
    ) -> asyncio.Task[None] | None:
        head, buffers = pack(frames)
        first_tag, self.next_tag = self.next_tag, self.next_tag + len(buffers)
        self.post(FRAMES, (number, cost, first_tag), head)
        start = partial(self.worker.start_send, self.peer)
        return self.transfer(start, first_tag, buffers)

    def transfer(
        self,
        start: Callable[[int, memoryview], Request[Any]],
        first_tag: int,
        buffers: Sequence[memoryview],
    ) -> asyncio.Task[None] | None:
        """Starts to send or to receive the long buffers of a message, if it has any."""
        if not buffers:
            return None
        try:
            requests = [start(*each) for each in enumerate(buffers, first_tag)]
        except BaseException as error:
            # The peer would wait for the other frames for ever.
            self.fail(repr(error))
            raise
        task = self.loop.create_task(self.finish(requests))
        self.transfers.add(task)
        task.add_done_callback(self.on_transfer_end)
        return task

    async def finish(self, requests: list[Request[Any]]) -> None:
        # A peer in this process may need this very loop in order to go on.
        is_followed = self.peer_pid != os.getpid()
        self.driver.long_transfers += is_followed
        try:
            while requests:
                await requests.pop()
        finally:
            self.driver.long_transfers -= is_followed

    def on_transfer_end(self, task: asyncio.Task[None]) -> None:
        self.transfers.discard(task)
        if cause := failure_of(task):
            self.fail(cause)
        self.review()

    def on_single(self, message: Message) -> None:
        if channel := self.channels.get(message.args[0]):
            frame = message.payload
            channel.deliver(Arrival(None, [frame], OVERHEAD + frame.nbytes, None))

    def on_frames(self, message: Message) -> None:
        number, cost, first_tag = message.args
        try:
            bundle, buffers = prepare(message.payload, self.pool.take)
            start = partial(self.worker.start_recv, source=self.peer)
            transfer = self.transfer(start, first_tag, buffers)
        except Exception as error:
            # No later message may be read in the place of this one.
            self.end(f"a message could not be received: {error!r}")
            raise
        if channel := self.channels.get(number):
            channel.deliver(Arrival(bundle, buffers, cost, transfer))

    def on_read(self, message: Message) -> None:
        if channel := self.channels.get(message.args[0]):
            channel.unread_by_peer -= message.args[1]
            channel.wake()

    def on_close(self, message: Message) -> None:
        if channel := self.channels.get(message.args[0]):
            channel.end("the peer has closed it")

    def fail(self, cause: str) -> None:
        if not self.has_failed and not self.loop.is_closed():
            self.has_failed = True
            self.loop.call_later(GRACE, self.end, cause)

    def end(self, cause: str) -> None:
        self.has_failed = True
        try:
            self.worker.abort(self.peer)
        except ClosedError:
            pass
        for channel in list(self.channels.values()):
            channel.end(cause)
        self.review()

    def review(self) -> None:
        if not self.channels and not self.transfers:
            self.on_idle(self)


def failure_of(transfer: asyncio.Task[None]) -> str | None:
    if transfer.cancelled():
        return "a transfer was cancelled"
    return None if transfer.exception() is None else str(transfer.exception())


class Channel:
    """One comm's two queues of messages. Only `abort` may be called from outside the event loop."""

    def __init__(self, connection: Connection, number: int) -> None:
        self.connection, self.number = connection, number
        connection.channels[number] = self
        self.arrived: deque[Arrival] = deque()
        self.sending: set[asyncio.Task[None]] = set()
        self.waiters: list[asyncio.Future[None]] = []
        self.unread_by_peer = 0
        self.read_unreported = 0
        # Why no more can be sent. What has arrived can still be read, unless it was closed from this side.
        self.cause: str | None = None
        self.is_closed_here = False

    def is_closed(self) -> bool:
        return self.is_closed_here or (self.cause is not None and not self.arrived)

    def changed(self) -> asyncio.Future[None]:
        self.waiters.append(waiter := self.connection.loop.create_future())
        return waiter

    def wake(self) -> None:
        while self.waiters:
            if not (waiter := self.waiters.pop(0)).done():
                waiter.set_result(None)

    def error(self) -> Exception:
        error: Exception = CommClosedError(self.cause or "it was closed from this side")
        return error

    async def send(self, frames: Sequence[Any]) -> int:
        """Gives the frames' length, once they are on their way."""
        while self.unread_by_peer >= WINDOW and self.cause is None:
            await self.changed()
        if self.cause is not None or self.is_closed_here:
            raise self.error()
        if len(frames) == 1 and (nbytes := len(frames[0])) < LONG:
            self.connection.post(SINGLE, (self.number,), frames[0])
        else:
            views = [ensure_memoryview(frame) for frame in frames]
            nbytes = sum(view.nbytes for view in views)
            if task := self.connection.send_frames(
                self.number, OVERHEAD + nbytes, views
            ):
                self.sending.add(task)
                task.add_done_callback(self.sending.discard)
        self.unread_by_peer += OVERHEAD + nbytes
        return nbytes

    def deliver(self, arrival: Arrival) -> None:
        self.arrived.append(arrival)
        if arrival.transfer is None:
            self.wake()
        else:
            arrival.transfer.add_done_callback(lambda _: self.wake())

    async def receive(self) -> list[memoryview]:
        while not self.is_closed():
            if self.arrived and (
                (task := self.arrived[0].transfer) is None or task.done()
            ):
                return self.take()
            await self.changed()
        raise self.error()

    def take(self) -> list[memoryview]:
        bundle, buffers, cost, transfer = self.arrived.popleft()
        if transfer is not None and (cause := failure_of(transfer)):
            raise CommClosedError(cause)
        self.read_unreported += cost
        if self.read_unreported >= WINDOW // 2 and self.cause is None:
            self.connection.post(READ, (self.number, self.read_unreported))
            self.read_unreported = 0
        return buffers if bundle is None else unpack(bundle, buffers)

    def end(self, cause: str) -> None:
        if self.cause is None:
            self.cause = cause
            del self.connection.channels[self.number]
            self.connection.review()
        self.wake()

    def close(self) -> None:
        """The peer reads what was sent before, and then the end."""
        self.is_closed_here = True
        self.arrived.clear()
        if self.cause is None:
            self.connection.post(CLOSE, (self.number,))
        self.end("it was closed from this side")

    def abort(self) -> None:
        """As `close`, from any thread and from a finaliser."""
        self.is_closed_here = True
        try:
            self.connection.loop.call_soon_threadsafe(self.close)
        except RuntimeError:
            # The loop is closed, so nothing else uses the channel.
            if self.cause is None:
                self.connection.post(CLOSE, (self.number,))
