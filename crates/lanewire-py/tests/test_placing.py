"""Choosing a buffer once a message's length is known: claims, and large active messages."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import lanewire
import numpy
import pytest
import torch
from support import LARGE, serving


@pytest.mark.parametrize("count", [3, LARGE // 8])
def test_a_claimed_message_is_for_its_claim_alone(pair, count):
    assert pair.bob.try_claim(1) is None
    with pytest.raises(TimeoutError, match="no matching message"):
        pair.bob.claim(1, timeout=0.01)
    send = pair.alice.start_send(pair.to_bob, 1, numpy.arange(count))
    pair.alice.send(pair.to_bob, 1, b"next")
    claim = pair.bob.claim(None, source=pair.to_alice)
    assert (claim.status.tag, claim.status.nbytes) == (1, 8 * count)
    assert pair.bob.recv_payload(1)[1] == b"next"

    with pytest.raises(BufferError):
        pair.bob.recv_claimed(claim, b"read-only")
    matrix = numpy.zeros((count, 2), int)
    assert pair.bob.recv_claimed(claim, matrix[:, 1]).source == pair.to_alice
    assert (matrix[:, 1] == numpy.arange(count)).all()
    send.wait()
    with pytest.raises(ValueError, match="received or released already"):
        pair.bob.recv_claimed(claim, matrix)


def test_a_claim_that_is_given_up_returns_its_message(pair):
    async def main():
        pair.alice.send(pair.to_bob, 1, b"first")
        claim = await pair.bob.start_claim(1)
        receive = asyncio.create_task(pair.bob.start_recv_payload(1))
        await asyncio.sleep(0.01)
        assert not receive.done()
        claim.release()
        assert (await receive)[1] == b"first"

    asyncio.run(main())
    for text in (b"second", b"third"):
        pair.alice.send(pair.to_bob, 1, text, level="delivered")
    assert pair.bob.try_claim(1).status.nbytes == 6
    assert pair.bob.start_claim(1).test()
    assert pair.bob.recv_payload(1)[1] == b"second"


def test_a_large_message_goes_where_it_is_told(pair):
    tensor, offers, seen = torch.zeros(LARGE + 1, dtype=torch.uint8), [], []

    def choose(message):
        offers.append((message.source, message.args, message.nbytes))
        if message.args == (2,):
            message.refuse()
        return tensor if message.args == (0,) else None

    def handle(message):
        seen.append((message.buffer is tensor, len(message.payload)))
        message.reply(message.payload[-1:])

    pair.bob.on_message(1, handle)
    pair.bob.on_large_message(1, choose)
    with serving(pair.bob):
        for way, payload in [(0, b"a" * LARGE), (1, b"b" * LARGE), (0, b"c")]:
            reply = pair.alice.call(pair.to_bob, 1, payload, args=[way])
            assert reply.payload == payload[-1:]
        with pytest.raises(lanewire.RejectedError):
            pair.alice.call(pair.to_bob, 1, bytes(LARGE), args=[2])
    assert offers == [(pair.to_alice, (way,), LARGE) for way in range(3)]
    assert seen == [(True, LARGE), (False, LARGE), (False, 1)]
    assert tensor.numpy().tobytes() == b"a" * LARGE + b"\0"


def test_a_placement_callback_that_fails_refuses_its_message(pair, caplog):
    pair.bob.on_message(1, lambda message: message.reply())
    for choose, error, reason in [
        (lambda _: 1 / 0, ZeroDivisionError, "zero"),
        (lambda _: bytearray(9), ValueError, "a buffer of 9"),
        (lambda _: bytes(LARGE), BufferError, "read-only"),
        (lambda _: pair.bob.stats(), ValueError, "cannot use a worker"),
        (lambda _: pair.bob.disconnect(pair.to_alice), ValueError, "cannot use"),
        (lambda _: pair.bob.close(), ValueError, "cannot use a worker"),
    ]:
        pair.bob.on_large_message(1, choose)
        call = pair.alice.start_call(pair.to_bob, 1, bytes(LARGE))
        caplog.clear()
        while not caplog.records:
            pair.bob.serve(0.01)
        (raised,) = (record.exc_info[1] for record in caplog.records)
        assert isinstance(raised, error) and reason in str(raised)
        with pytest.raises(lanewire.RejectedError):
            call.wait()


def test_a_receive_that_a_placement_callback_drops_is_withdrawn(pair):
    receives = [pair.bob.start_recv(5, bytearray(4))]
    pair.bob.on_message(1, lambda message: message.reply())
    pair.bob.on_large_message(1, lambda _: receives.clear())
    with serving(pair.bob):
        pair.alice.call(pair.to_bob, 1, bytes(LARGE))
        pair.alice.send(pair.to_bob, 5, b"kept")
        assert pair.bob.recv_payload(5)[1] == b"kept"


def test_a_worker_that_a_placement_callback_drops_closes_on_another_thread(
    pair, context
):
    workers = [context.worker()]
    workers[0].send(workers[0].connect(pair.bob.address), 5, b"kept")
    pair.bob.on_message(1, lambda message: message.reply())
    pair.bob.on_large_message(1, lambda _: workers.clear())
    from_it = pair.bob.recv_payload(5)[0].source
    with serving(pair.bob):
        pair.alice.call(pair.to_bob, 1, bytes(LARGE), timeout=5)
        with pytest.raises(lanewire.ClosedError):
            pair.bob.recv_payload(5, source=from_it)


def test_other_threads_go_on_beside_a_placement_callback(pair):
    def choose(message):
        # Sleeping releases the GIL while the worker's lock is held.
        return numpy.zeros(message.nbytes, "u1") + 1

    def ask(_):
        pair.bob.stats()
        return pair.alice.call(pair.to_bob, 1, bytes(100_000)).args

    pair.bob.on_message(1, lambda message: message.reply(args=[message.buffer.sum()]))
    pair.bob.on_large_message(1, choose)
    with serving(pair.bob), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(60))) == [(0,)] * 60


def test_a_placement_callback_moves_to_a_job_and_does_not_keep_it_alive(context):
    worker, cycle = context.worker(), []
    worker.on_message(1, lambda message: message.reply(args=[len(message.buffer)]))
    worker.on_large_message(1, lambda _, cycle=cycle: bytearray(LARGE + len(cycle)))
    cycle.append(job := lanewire.Job.from_addresses(worker, [worker.address]))
    del worker
    assert job.call(job.peer(0), 1, bytes(LARGE)).args == (LARGE + 1,)
    kept = weakref.ref(job)
    del job, cycle
    gc.collect()
    assert kept() is None
