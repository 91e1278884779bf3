"""Once a call has raised or its task was cancelled, its buffer is the caller's again."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import lanewire
import numpy
import pytest

# More than the lanes can hold, so a transfer is still under way when it is given up.
HUGE = 32 << 20
OLD, NEW = 1, 2


def cancel_its_task(pair, start, _):
    async def main():
        task = asyncio.create_task(start())
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())


def raise_in_a_handler(pair, _, block):
    pair.alice.on_message(1, lambda _: sys.exit())
    pair.alice.start_send_active(pair.alice.connect(pair.alice.address), 1)
    with pytest.raises(SystemExit):
        block()


WAYS = pytest.mark.parametrize("give_up", [cancel_its_task, raise_in_a_handler])


@pytest.fixture(autouse=True)
def connected(pair):
    pair.alice.send(pair.to_bob, 9, b"", level="delivered")
    pair.bob.recv_payload(9)


def finish_all(pair):
    """Returns when both sides have dealt with all that was started."""
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pair.bob.recv_payload, 9)
        pair.alice.flush(pair.to_bob)
        pair.alice.send(pair.to_bob, 9, bytes(HUGE), level="matched")
        received.result()


@pytest.mark.parametrize("turns", [0, 2])
def test_a_send_that_has_matched_delivers_no_later_bytes(pair, turns):
    alice, bob, to_bob, _ = pair
    source, target = numpy.full(HUGE, OLD, "u1"), numpy.zeros(HUGE, "u1")
    send = alice.start_send(to_bob, 1, source)
    bob.probe(1)
    receive = bob.start_recv(1, target)
    for _ in range(turns):
        alice.progress()
    cancel_its_task(pair, lambda: send, None)
    source[:] = NEW
    # The receive takes this one, unless the first had arrived whole.
    alice.start_send(to_bob, 1, bytes(HUGE))
    while not receive.test():
        alice.progress()
    assert receive.wait().nbytes == HUGE
    assert target.min() == target.max() != NEW


@WAYS
def test_a_put_writes_no_later_bytes(pair, context, give_up):
    source, target = numpy.full(HUGE, OLD, "u1"), numpy.zeros(HUGE, "u1")
    with context.register(target) as region:
        at = lanewire.Remote(pair.to_bob, region.key())
        start, block = pair.alice.start_put, pair.alice.put
        give_up(pair, lambda: start(at, source), lambda: block(at, source))
        source[:] = NEW
        finish_all(pair)
    assert NEW not in target


@pytest.mark.parametrize("turns", [1, 2, 4])
def test_a_put_that_is_landing_writes_no_later_bytes(pair, context, turns):
    source, target = numpy.full(HUGE, OLD, "u1"), numpy.zeros(HUGE, "u1")
    with context.register(target) as region:
        put = pair.alice.start_put(lanewire.Remote(pair.to_bob, region.key()), source)
        for _ in range(turns):
            pair.alice.progress()
            pair.bob.progress()
        cancel_its_task(pair, lambda: put, None)
        source[:] = NEW
        finish_all(pair)
    assert NEW not in target


@WAYS
def test_a_get_writes_no_more(pair, context, give_up):
    source, target = numpy.full(HUGE, OLD, "u1"), numpy.zeros(HUGE, "u1")
    with context.register(source) as region:
        at = lanewire.Remote(pair.to_bob, region.key())
        start, block = pair.alice.start_get, pair.alice.get
        give_up(pair, lambda: start(at, target), lambda: block(at, target))
        target[:] = NEW
        finish_all(pair)
    assert (target == NEW).all()


def test_a_send_that_a_close_ends_releases_its_buffer_before_it_raises(pair):
    alice, bob, to_bob, _ = pair
    send = alice.start_send(to_bob, 1, source := bytearray(HUGE))
    bob.probe(1)
    with ThreadPoolExecutor(1) as pool:
        closed = pool.submit(alice.close)
        with pytest.raises(lanewire.ClosedError):
            send.wait()
        # This would raise if anything still held the buffer.
        source.clear()
        closed.result()
