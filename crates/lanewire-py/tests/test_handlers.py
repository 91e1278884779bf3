"""Active messages and calls."""

import asyncio
import gc
import weakref

import lanewire
import numpy
import pytest
from support import LARGE, serving, until


@pytest.mark.parametrize("size", [0, 100, LARGE])
def test_a_call_gets_its_reply(pair, size):
    def add(message):
        assert (message.source, message.expects_reply) == (pair.to_alice, True)
        answer = bytearray(message.payload[::-1])
        message.reply(answer, args=[sum(message.args)])
        answer.clear()

    pair.bob.on_message(1, add)
    payload = numpy.random.bytes(size)
    with serving(pair.bob):
        reply = pair.alice.call(pair.to_bob, 1, payload, args=(2, 3))
    assert (reply.args, reply.payload) == ((5,), payload[::-1])


def test_handlers_run_in_order_and_may_wait(pair):
    alice, bob, to_bob, _ = pair
    seen = []

    def note(message):
        seen.append(message.args[0])
        seen.append(bob.recv_payload(7)[1][0])

    bob.on_message(1, note)
    for number in range(50):
        alice.send_active(to_bob, 1, args=[number])
    for number in range(50):
        alice.send(to_bob, 7, bytes([number]))
    until(lambda: bob.serve(0) or len(seen) == 100)
    assert seen == [number // 2 for number in range(100)]


def test_a_reply_may_be_deferred(pair):
    kept = []
    pair.bob.on_message(1, lambda message: kept.append(message) or message.defer())
    answered, dropped = (pair.alice.start_call(pair.to_bob, 1) for _ in range(2))
    until(lambda: pair.bob.progress() or len(kept) == 2)
    column = numpy.arange(20).reshape(10, 2)[:, 1]
    kept[0].start_reply(column).wait()
    with pytest.raises(ValueError, match="has been answered"):
        kept[0].reply()
    kept.clear()
    pair.bob.progress()
    assert answered.wait().payload == column.tobytes()
    with pytest.raises(lanewire.RejectedError, match="gave no reply"):
        dropped.wait()


def test_a_call_without_an_answer_is_rejected(pair):
    kept = []
    pair.bob.on_message(1, kept.append)
    with serving(pair.bob):
        for handler, why in [(1, "gave no reply"), (2, "has no handler 2")]:
            with pytest.raises(lanewire.RejectedError, match=why):
                pair.alice.call(pair.to_bob, handler)
        with pytest.raises(ValueError, match="at most 8 arguments"):
            pair.alice.call(pair.to_bob, 1, args=range(9))


def test_a_handler_that_raises_fails_its_own_call_and_nothing_else(pair, caplog):
    alice, bob, to_bob, _ = pair

    def divide(message):
        message.defer()
        alice.send(to_bob, 5, b"kept")
        message.reply(args=[6 // message.args[0]])

    bob.on_message(1, divide)
    failed = alice.start_call(to_bob, 1, args=[0])
    assert bob.recv_payload(5)[1] == b"kept"
    with serving(bob):
        with pytest.raises(lanewire.RejectedError):
            failed.wait()
        with pytest.raises(lanewire.RejectedError):
            alice.call(to_bob, 1, args=[0])
        assert alice.call(to_bob, 1, args=[2]).args == (3,)
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError] * 2


def test_a_handler_that_meets_a_cancelled_future_cancels_nothing(pair, caplog):
    def fail(_):
        pair.alice.send(pair.to_bob, 5, b"kept")
        raise asyncio.CancelledError

    pair.bob.on_message(1, fail)
    call = pair.alice.start_call(pair.to_bob, 1)
    assert pair.bob.recv_payload(5)[1] == b"kept"
    with pytest.raises(lanewire.RejectedError):
        call.wait()
    assert [record.exc_info[0] for record in caplog.records] == [asyncio.CancelledError]


def test_a_handler_that_exits_fails_its_call_and_loses_no_message(pair):
    alice, bob, to_bob, _ = pair

    def fail(message):
        message.defer()
        alice.send(to_bob, 5, b"kept", level="matched")
        raise SystemExit

    bob.on_message(1, fail)
    call = alice.start_call(to_bob, 1)
    with pytest.raises(SystemExit):
        bob.recv_payload(5)
    with pytest.raises(lanewire.RejectedError):
        call.wait()
    assert bob.recv_payload(5)[1] == b"kept"


def test_a_handler_may_close_its_worker(pair):
    pair.bob.on_message(1, lambda _: pair.bob.close())
    pair.alice.send_active(pair.to_bob, 1)
    assert pair.bob.serve() is None


def test_a_worker_that_only_its_handler_holds_is_collected(context):
    def make():
        worker = context.worker()
        request = worker.start_probe(1)
        worker.on_message(1, lambda _: request.wait())
        return weakref.ref(worker)

    life = make()
    assert life() is not None
    gc.collect()
    assert life() is None
