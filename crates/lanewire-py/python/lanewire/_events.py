"""Iterates over a worker's `PeerEvents`."""

from collections.abc import Iterator

from ._errors import ClosedError
from ._native import PeerEvent, PeerEvents


def iterate(events: PeerEvents) -> Iterator[PeerEvent]:
    is_open = True
    while is_open:
        try:
            events.wait()
        except ClosedError:
            is_open = False
        yield from iter(events.try_next, None)


async def next_event(events: PeerEvents) -> PeerEvent:
    is_open = True
    while (event := events.try_next()) is None:
        if not is_open:
            raise StopAsyncIteration
        try:
            await events.start_wait()
        except ClosedError:
            is_open = False
    return event
