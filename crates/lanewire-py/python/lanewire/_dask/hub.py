"""A Lanewire worker on an event loop, and its connections. Each listener has one, and each loop one to dial from."""

import asyncio
import itertools
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from distributed.comm.core import CommClosedError

from .. import _native
from .._asyncio import driver_of
from .._errors import Error, RejectedError
from .._native import Context, Endpoint, Message, Request
from .channel import CLOSE, FRAMES, OPEN, READ, SINGLE, Channel, Connection

# How often a hub looks for what it no longer needs. Dask counts free buffers against its limit on memory.
REVIEW_SECONDS = 0.5


class Hub:
    """It closes its worker once it neither listens nor has a connection."""

    def __init__(self, context: Context) -> None:
        self.worker = context.worker()
        self.loop = driver_of(self.worker).loop
        self.pool = _native.BufferPool()
        self.connections: dict[Endpoint, Connection] = {}
        self.disconnects: list[Request[None]] = []
        self.is_closed = False
        # While it listens, its port and the function that gets each new channel.
        self.listening: tuple[int, Callable[[Channel], None]] | None = None
        # The connections that new channels may use, by host and port.
        self.dialled: dict[str, Connection] = {}
        self.dial_locks = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self.numbers = itertools.count()
        self.opening = 0

        self.worker.on_message(OPEN, self.on_open)
        for handler, method in [
            (SINGLE, Connection.on_single),
            (FRAMES, Connection.on_frames),
            (READ, Connection.on_read),
            (CLOSE, Connection.on_close),
        ]:
            self.worker.on_message(handler, partial(self.dispatch, method))
        self.worker.on_error(lambda error: self.fail(error.peer, str(error)))
        self.worker.on_close(lambda peer: self.fail(peer, "the peer has closed it"))
        # Dask closes its clients and clusters at exit, after Lanewire's own exit function.
        _native.leave_open_at_exit(self.worker)
        self.loop.call_later(REVIEW_SECONDS, self.review)

    def review(self) -> None:
        # This timer also makes the loop keep the hub alive, as it would a socket.
        timer = self.loop.call_later(REVIEW_SECONDS, self.review)
        self.pool.trim()
        for connection in list(self.connections.values()):
            connection.review()
        # As with a socket, a peer that goes without reading everything is no error of a comm that is closed.
        for request in [each for each in self.disconnects if each.test()]:
            self.disconnects.remove(request)
        if not (self.listening or self.opening or self.connections or self.disconnects):
            self.is_closed = True
            timer.cancel()
            with suppress(Error):
                self.worker.close()

    def dispatch(
        self, method: Callable[[Connection, Message], None], message: Message
    ) -> None:
        if connection := self.connections.get(message.source):
            method(connection, message)

    def fail(self, peer: Endpoint | None, cause: str) -> None:
        if peer is not None and (connection := self.connections.get(peer)):
            connection.fail(cause)

    def connection_to(self, peer: Endpoint) -> Connection:
        if peer not in self.connections:
            connection = Connection(self.worker, peer, self.pool, self.on_idle)
            self.connections[peer] = connection
        return self.connections[peer]

    def listen(self, host_and_port: str, accept: Callable[[Channel], None]) -> int:
        self.listening = (self.worker.listen(host_and_port), accept)
        return self.listening[0]

    def stop_listening(self) -> None:
        """Open channels go on."""
        if self.listening is not None:
            (port, _), self.listening = self.listening, None
            self.worker.stop_listening(port)

    def on_open(self, message: Message) -> None:
        """A call that gets no reply is refused."""
        if self.listening is not None:
            connection = self.connection_to(message.source)
            number, connection.peer_pid = message.args
            message.reply(args=[os.getpid()])
            self.listening[1](Channel(connection, number))

    async def open(self, host_and_port: str) -> Channel:
        self.opening += 1
        try:
            async with self.dial_locks.setdefault(host_and_port, asyncio.Lock()):
                connection = self.dialled.get(host_and_port)
                if connection is None or connection.has_failed:
                    peer = await self.worker.start_dial(host_and_port)
                    connection = self.dialled[host_and_port] = self.connection_to(peer)
                return await self.open_on(connection)
        finally:
            self.opening -= 1

    async def open_on(self, connection: Connection) -> Channel:
        channel = Channel(connection, next(self.numbers))
        try:
            args = [channel.number, os.getpid()]
            reply = await self.worker.start_call(connection.peer, OPEN, args=args)
        except BaseException as error:
            if isinstance(error, Error):
                # Another listener may have the port by now, so the next attempt must dial.
                self.retire(connection)
            channel.close()
            if isinstance(error, RejectedError):
                raise CommClosedError("the listener has stopped") from None
            raise
        (connection.peer_pid,) = reply.args
        return channel

    def retire(self, connection: Connection) -> None:
        self.dialled = {
            place: other
            for place, other in self.dialled.items()
            if other is not connection
        }

    def on_idle(self, connection: Connection) -> None:
        """A listener leaves the disconnect to its client, which may be opening another channel."""
        is_kept = self.listening is not None and not connection.has_failed
        if not is_kept and connection.peer in self.connections:
            del self.connections[connection.peer]
            self.retire(connection)
            self.disconnects.append(self.worker.start_disconnect(connection.peer))
