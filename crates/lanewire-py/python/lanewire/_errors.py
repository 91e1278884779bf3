"""The exceptions. Each is an `Error`, and also the built-in exception that fits."""

from ._native import Endpoint, Status


class Error(Exception):
    """A call or an operation failed. The text names the peer, the cause and any remedy."""

    peer: Endpoint | None = None
    """The peer that the failure concerns, if there is one."""
    rank: int | None = None
    """That peer's rank in its job, if it has one."""
    status: Status | None = None
    """For a message that did not fit, its source, tag and true length."""

    __module__ = "lanewire"

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "lanewire"

    def __reduce__(self) -> tuple[type["Error"], tuple[object, ...], dict[str, object]]:
        return type(self), self.args, {**vars(self), "status": None}


class InvalidInputError(Error, ValueError):
    """The caller passed something that cannot work."""


class ConfigError(Error, ValueError):
    """A setting is wrong or missing."""


class TruncatedError(Error):
    """The message was longer than the buffer. `status` has its true length."""


class CancelledError(Error):
    """The request was cancelled. A task that is cancelled gets asyncio's own exception."""


class TimedOutError(Error, TimeoutError):
    """The deadline passed. The peer may be alive, and a send may have been delivered."""


class UnreachableError(Error, ConnectionError):
    """No allowed path leads to the peer."""


class IncompatibleError(Error, ConnectionRefusedError):
    """The peer has another secret or wire version, or its partition rules the pair out."""


class PeerLostError(Error, ConnectionResetError):
    """The peer died, or the network to it went silent."""


class ClosedError(Error, ConnectionError):
    """The peer closed gracefully, or this side's endpoint, worker or region was closed."""


class RejectedError(Error):
    """The peer declined this one operation, and goes on."""


class DeniedError(Error, PermissionError):
    """The key is stale or lacks the right, or the bytes are out of its range or misaligned."""


class ProtocolError(Error, ConnectionError):
    """The peer broke the protocol and was disconnected."""


class LimitError(Error):
    """A limit on memory or descriptors was reached."""


class ForkedError(Error, RuntimeError):
    """The object belongs to the process that this one was forked from."""


class SystemCallError(Error, OSError):
    """A system call failed."""
