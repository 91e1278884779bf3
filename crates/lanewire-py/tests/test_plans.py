"""Plans."""

import asyncio
import gc
import weakref

import lanewire
import numpy
import pytest


def test_each_kind_of_step_runs_on_the_buffers_as_they_are(context, pair):
    target, landed = numpy.zeros(8, int), context.counter()
    source, back = numpy.zeros((4, 2), int), numpy.zeros((4, 2), int)
    one, swap = numpy.ones(1, int), numpy.zeros(2, int)
    fetched, swapped, heard = numpy.zeros((3, 1), int)
    with context.register(target) as region:
        key, plan = region.key(), pair.alice.plan()
        # Steps go to their own queue, whichever came last.
        first, second = plan.queue(), plan.queue()
        first.put(lanewire.Remote(pair.to_bob, key, counter=landed.key), source[:, 0])
        second.wait_counter(landed, 32, each_run=True)
        second.get(lanewire.Remote(pair.to_bob, key), back[:, 1])
        first.accumulate(lanewire.Remote(pair.to_bob, key, 32), "sum", one)
        first.fetch(lanewire.Remote(pair.to_bob, key, 32), "sum", one, fetched)
        first.compare_swap(lanewire.Remote(pair.to_bob, key, 40), swap, swapped)
        first.send(pair.to_bob, 5, fetched, data=9)
        second.recv(6, heard, source=pair.to_bob)
        for run in range(3):
            source[:, 0], swap[:] = numpy.arange(4) + run, [run, run + 1]
            request = plan.start_run()
            status, payload = pair.bob.recv_payload(5)
            pair.bob.send(pair.to_alice, 6, payload)
            request.wait()
            assert back[:, 1].tolist() == source[:, 0].tolist() and not back[:, 0].any()
            assert (status.data, heard[0], swapped[0]) == (9, 2 * run + 1, run)
    assert target.tolist() == [2, 3, 4, 5, 6, 3, 0, 0]


def test_a_plan_outlasts_a_run_that_fails_or_is_cancelled_or_dropped(pair):
    plan, heard = pair.bob.plan(), bytearray(1)
    (queue := plan.queue()).recv(1, heard)
    request = plan.start_run()
    with pytest.raises(ValueError, match="has been started"):
        plan.run()
    request.cancel()
    with pytest.raises(lanewire.CancelledError):
        request.wait()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(plan.start_run(), 0.01))
    pair.alice.send(pair.to_bob, 1, b"long")
    with pytest.raises(lanewire.TruncatedError):
        plan.run()

    plan.start_run()
    for tag, text in [(1, b"a"), (1, b"b"), (2, b"")]:
        pair.alice.send(pair.to_bob, tag, text)
    pair.bob.recv_payload(2)
    pair.bob.progress()
    plan.run()
    assert heard == b"b"
    for change in (plan.queue, lambda: queue.recv(1, heard)):
        with pytest.raises(ValueError, match="once it has run"):
            change()


def test_a_plan_keeps_its_buffers_until_it_goes(pair):
    plan, values = pair.alice.plan(), numpy.arange(3)
    plan.queue().send(pair.to_bob, 1, values)
    plan.queue().send(pair.to_bob, 2, b"")
    kept = weakref.ref(values)
    del values
    gc.collect()
    plan.run()
    assert pair.bob.recv_payload(1)[1] == kept().tobytes()
    assert pair.bob.recv_payload(2)[1] == b""
    del plan
    assert kept() is None


def test_a_buffer_that_would_need_a_copy_is_refused(pair):
    queue, values = pair.alice.plan().queue(), numpy.zeros(4)
    remote = lanewire.Remote(pair.to_bob, lanewire.Key(1))
    with pytest.raises(BufferError, match="where it lies"):
        queue.put(remote, values[::-1])
    with pytest.raises(BufferError, match="where it lies"):
        queue.accumulate(remote, "sum", values[::2])
    with pytest.raises(BufferError, match="read-only"):
        queue.get(remote, b"four")
    with pytest.raises(ValueError, match="same dtype"):
        queue.fetch(remote, "sum", values, values.astype(int))
