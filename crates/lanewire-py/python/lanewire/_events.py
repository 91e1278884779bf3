"""Iterates over a worker's `PeerEvents`."""

from collections.abc import Iterator
from contextlib import suppress

from ._asyncio import driver_of
from ._errors import ClosedError
from ._native import PeerEvent, PeerEvents, Worker


def iterate(events: PeerEvents) -> Iterator[PeerEvent]:
    is_open = True
    while is_open:
        try:
            events.wait()
        except ClosedError:
            is_open = False
        yield from iter(events.try_next, None)


async def next_event(worker: Worker, events: PeerEvents) -> PeerEvent:
    # The loop must run the worker's handlers from now on, even if there is no need to wait.
    with suppress(ClosedError):
        driver_of(worker)
    is_open = True
    while (event := events.try_next()) is None:
        if not is_open:
            raise StopAsyncIteration
        try:
            await events.start_wait()
        except ClosedError:
            is_open = False
    return event
