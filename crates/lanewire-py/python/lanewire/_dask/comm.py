"""Dask's comm, connector and listener."""

import asyncio
import errno
import ipaddress
import logging
import os
import socket
import sys
import weakref
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any

from distributed.comm.addressing import (
    get_address_host,
    parse_host_port,
    unparse_host_port,
)
from distributed.comm.core import (
    BaseListener,
    Comm,
    CommClosedError,
    Connector,
    FatalCommClosedError,
)
from distributed.comm.utils import ensure_concrete_host, from_frames, to_frames
from distributed.utils import get_ip

from .._errors import IncompatibleError, SystemCallError
from .._native import Context
from .channel import Channel
from .hub import Hub
from .settings import ADVICE, has_secret, make_context

PREFIX = "lanewire://"
LOG = logging.getLogger("lanewire")


def address_of(host: str, port: int) -> str:
    return f"{PREFIX}{unparse_host_port(host, port)}"


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def own_ip_towards(ip: str) -> str:
    return ip if is_loopback(ip) else str(get_ip(ip))


async def resolve(host: str) -> str:
    """Lanewire's own resolver would block the loop. IPv4 is preferred, as it is by Dask."""
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


class LanewireComm(Comm):
    def __init__(
        self, channel: Channel, local_addr: str, peer_addr: str, deserialize: bool
    ) -> None:
        super().__init__(deserialize=deserialize)
        self._channel = channel
        # `distributed.comm.connect` reads these two.
        self._local_addr, self._peer_addr = local_addr, peer_addr
        weakref.finalize(self, channel.abort).atexit = False

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    async def read(self, deserializers: Any = None) -> Any:
        try:
            frames = await self._channel.receive()
        except BaseException as error:
            # After a cancelled read, the next reader would get the answer to an earlier request.
            self.abort()
            if isinstance(error, CommClosedError):
                raise CommClosedError(f"in {self}: {error}") from None
            raise
        return await from_frames(
            frames,
            deserialize=self.deserialize,
            deserializers=deserializers,
            allow_offload=self.allow_offload,
        )

    async def write(
        self, msg: Any, serializers: Any = None, on_error: str | None = "message"
    ) -> int:
        options = self.handshake_options
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={
                "sender": self.local_info,
                "recipient": self.remote_info,
                **options,
            },
            # Only a compressor needs short frames, and Dask would copy them in order to join them.
            frame_split_size=None if options.get("compression") else sys.maxsize,
        )
        try:
            return await self._channel.send(frames)
        except CommClosedError as error:
            raise CommClosedError(f"in {self}: {error}") from None

    async def close(self) -> None:
        self._channel.close()
        if self._channel.sending:
            await asyncio.wait(self._channel.sending)

    def abort(self) -> None:
        self._channel.abort()

    def closed(self) -> bool:
        return self._channel.is_closed()


# The hubs that dial, by the loop, whether their targets are on loopback, and whether encryption is required.
DIALLERS = weakref.WeakValueDictionary[tuple[object, bool, bool], Hub]()


@lru_cache(maxsize=64)
def log_once(text: str) -> None:
    LOG.error("%s", text)


class LanewireConnector(Connector):
    prefix = PREFIX

    async def connect(
        self, address: str, deserialize: bool = True, **connection_args: Any
    ) -> LanewireComm:
        host, port = parse_host_port(address)
        ip = await resolve(host)
        encrypts = bool(connection_args.get("require_encryption"))
        key = (asyncio.get_running_loop(), is_loopback(ip), encrypts)
        if (hub := DIALLERS.get(key)) is None or hub.is_closed:
            context = make_context(
                is_loopback=is_loopback(ip),
                encrypts=encrypts,
                what=f"connecting to {PREFIX}{address}",
            )
            hub = DIALLERS[key] = Hub(context)
        own_address = address_of(own_ip_towards(ip), 0)
        try:
            channel = await hub.open(unparse_host_port(ip, port))
        except IncompatibleError as error:
            advice = (
                f"\nTo mend that, {ADVICE}" if "secret" in str(error).lower() else ""
            )
            # A worker that is registering tries again after any `OSError`, and does not say why.
            log_once(text := f"{error}{advice}")
            raise FatalCommClosedError(text) from None
        return LanewireComm(channel, own_address, PREFIX + address, deserialize)


class LanewireListener(BaseListener):
    prefix = PREFIX

    def __init__(
        self,
        address: str,
        comm_handler: Callable[[LanewireComm], Awaitable[None] | None],
        deserialize: bool = True,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **connection_args: Any,
    ) -> None:
        super().__init__()
        self._host, self._port = parse_host_port(address, default_port)
        self._comm_handler = comm_handler
        self._deserialize, self._allow_offload = deserialize, allow_offload
        self._contact_host = default_host
        self._encrypts = bool(connection_args.get("require_encryption"))
        self._hub: Hub | None = None
        self._handlers: set[asyncio.Task[None]] = set()

    async def _route_to_scheduler(self) -> str | None:
        """The address by which a worker reaches its scheduler. Dask passes that as `default_host` only to its own listeners."""
        server = getattr(self._comm_handler, "__self__", None)
        address = getattr(getattr(server, "scheduler", None), "address", None)
        return address and own_ip_towards(await resolve(get_address_host(address)))

    async def start(self) -> None:
        ip = await resolve(self._host or "0.0.0.0")
        if ipaddress.ip_address(ip).is_unspecified and not self._contact_host:
            self._contact_host = route = await self._route_to_scheduler()
            if not self._host and route and is_loopback(route):
                ip = ip if has_secret(Context()) else route
        what = f"listening on {address_of(ip, self._port)}"
        hub = Hub(
            make_context(
                is_loopback=is_loopback(ip), encrypts=self._encrypts, what=what
            )
        )
        try:
            self._port = hub.listen(unparse_host_port(ip, self._port), self._accept)
        except SystemCallError as error:
            # Dask then tries the next port of a range.
            if os.strerror(errno.EADDRINUSE).lower() in str(error).lower():
                raise OSError(errno.EADDRINUSE, str(error)) from None
            raise
        self._host, self._hub = ip, hub

    def stop(self) -> None:
        hub, self._hub = self._hub, None
        if hub is not None:
            hub.stop_listening()

    def _accept(self, channel: Channel) -> None:
        connection, own_address = channel.connection, self.contact_address
        ip, port = connection.worker.peer_addr(connection.peer) or ("::1", 0)
        # Dask compares the two hosts, to see whether the peer is on this one.
        host = get_address_host(own_address) if is_loopback(ip) else ip
        comm = LanewireComm(
            channel, own_address, address_of(host, port), self._deserialize
        )
        comm.allow_offload = self._allow_offload
        task = connection.loop.create_task(self._serve(comm))
        self._handlers.add(task)
        task.add_done_callback(self._handlers.discard)

    async def _serve(self, comm: LanewireComm) -> None:
        # If the listener has stopped since, its `abort_handshaking_comms` has missed this one.
        if self._hub is None:
            return comm.abort()
        try:
            await self.on_connection(comm)
        except CommClosedError:
            return LOG.info("%s closed before its handshake", comm.peer_address)
        try:
            if (handling := self._comm_handler(comm)) is not None:
                await handling
        except Exception:
            LOG.exception("The handler of %r raised", comm)
            comm.abort()

    def get_host_port(self) -> tuple[str, int]:
        return self._host, self._port

    @property
    def listen_address(self) -> str:
        return address_of(self._host, self._port)

    @property
    def contact_address(self) -> str:
        host = ensure_concrete_host(self._host, default_host=self._contact_host)
        return address_of(host, self._port)
