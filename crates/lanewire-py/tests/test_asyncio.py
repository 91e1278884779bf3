"""Requests as coroutines."""

import asyncio
import gc
import os
import random
import selectors
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import lanewire
import numpy
import pytest
from support import LARGE, until


async def cancelled(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_every_kind_of_request_is_awaited_without_a_thread():
    context = lanewire.Context(transports="tcp", secret="test")
    region, counter = context.allocate(LARGE), context.counter()

    async def main(client, server):
        threads = len(os.listdir("/proc/self/task"))
        where = f"127.0.0.1:{server.listen('127.0.0.1:0')}"
        to_client, to_server = await asyncio.gather(
            server.start_accept(), client.start_dial(where)
        )
        sent, received = numpy.arange(LARGE // 8), numpy.zeros(LARGE // 8, int)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(client.start_send(to_server, 1, sent))
            assert (await server.start_probe(1)).nbytes == LARGE
            assert (await server.start_recv(1, received)).source == to_client
        assert (received == sent).all()

        server.on_message(1, lambda message: message.reply(args=message.args))
        assert (await client.start_call(to_server, 1, args=[4])).args == (4,)
        at = lanewire.Remote(to_server, region.key(), counter=counter.key)
        await asyncio.gather(
            server.start_wait_counter(counter, LARGE), client.start_put(at, sent)
        )
        at = lanewire.Remote(to_server, region.key(), 8)
        assert await client.start_fetch(at, "sum", 1) == 1
        with pytest.raises(TimeoutError):
            await server.start_recv_payload(2, timeout=0.01)
        assert len(os.listdir("/proc/self/task")) <= threads

    with context.worker() as client, context.worker() as server:
        asyncio.run(main(client, server))


def test_ranks_in_one_loop_reduce(context):
    workers = [context.worker() for _ in range(3)]
    addresses = [worker.address for worker in workers]
    jobs = [lanewire.Job.from_addresses(worker, addresses) for worker in workers]
    values = numpy.arange(3.0).reshape(3, 1)

    async def main():
        await asyncio.gather(*(j.world().start_allreduce(values[j.rank]) for j in jobs))

    asyncio.run(main())
    assert (values == 3).all()


def test_a_thousand_tasks_each_get_their_own_message(pair):
    async def main():
        receives = asyncio.gather(*map(pair.bob.start_recv_payload, range(1000)))
        for tag in random.Random(1).sample(range(1000), 1000):
            await pair.alice.start_send(pair.to_bob, tag, b"%d" % tag)
            if tag % 50 == 0:
                await asyncio.sleep(0)
        return [int(payload) for _, payload in await receives]

    assert asyncio.run(main()) == list(range(1000))


@pytest.mark.parametrize("steps", range(6))
@pytest.mark.parametrize("size", [8, LARGE])
def test_cancelling_at_any_step_loses_no_message(pair, steps, size):
    alice, bob, to_bob, _ = pair
    first, buffer = numpy.random.bytes(size), bytearray(size)

    async def main():
        await alice.start_send(to_bob, 2, b"", level="delivered")
        await bob.start_recv_payload(2)
        task = asyncio.create_task(bob.start_recv(1, buffer))
        sends = [alice.start_send(to_bob, 1, each) for each in (first, b"second")]
        for _ in range(steps):
            await asyncio.sleep(0)
        if not task.done():
            await cancelled(task)
            buffer[:] = bytes(size + 1)
            buffer.pop()
            await bob.start_recv(1, buffer)
        assert (buffer, (await bob.start_recv_payload(1))[1]) == (first, b"second")
        await asyncio.gather(*sends)

    asyncio.run(main())


def test_a_task_that_is_cancelled_after_its_message_came_gives_it_back(pair):
    buffer = bytearray(4)

    async def receive():
        await pair.bob.start_recv(1, buffer)

    async def main():
        task = asyncio.create_task(receive())
        await asyncio.sleep(0)
        pair.alice.send(pair.to_bob, 1, b"once", level="matched")
        assert buffer == b"once"
        await cancelled(task)
        buffer.clear()
        assert (await pair.bob.start_recv_payload(1))[1] == b"once"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pair.bob.start_recv_payload(1), 0.01)

    asyncio.run(main())


def test_a_cancelled_accept_loses_no_client():
    context = lanewire.Context(secret="test")

    async def main(client, server):
        where = f"127.0.0.1:{server.listen('127.0.0.1:0')}"
        task = asyncio.create_task(server.start_accept())
        await asyncio.sleep(0)
        client.send(client.dial(where), 1, b"")
        status = server.probe(1)
        await cancelled(task)
        assert await server.start_accept() == status.source

    with context.worker() as client, context.worker() as server:
        asyncio.run(main(client, server))


def test_async_handlers_become_tasks(pair):
    async def main():
        gate, failures = asyncio.Event(), []
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, news: failures.append(news["exception"]))

        async def divide(message):
            if message.args == (1,):
                await gate.wait()
            gate.set()
            await message.start_reply(args=[6 // message.args[0]])

        pair.bob.on_message(1, divide)
        server = asyncio.create_task(pair.bob.start_serve())
        calls = (pair.alice.start_call(pair.to_bob, 1, args=[n]) for n in (1, 2, 0))
        slow, quick, failed = await asyncio.gather(*calls, return_exceptions=True)
        assert (slow.args, quick.args) == ((6,), (3,))
        assert isinstance(failed, lanewire.RejectedError)
        assert [type(failure) for failure in failures] == [ZeroDivisionError]
        pair.bob.close()
        assert await server is None

    asyncio.run(main())


def test_an_async_handler_without_a_loop_is_an_error(pair):
    async def handler(_):
        pass

    pair.bob.on_message(1, handler)
    pair.alice.send_active(pair.to_bob, 1)
    with pytest.raises(RuntimeError, match="needs an event loop"):
        pair.bob.serve()


def test_threads_and_a_loop_share_a_worker(pair):
    alice, bob, to_bob, to_alice = pair

    def echo(tag):
        for _ in range(100):
            bob.send(to_alice, tag, bob.recv_payload(tag)[1])

    async def async_echo(tag):
        for _ in range(100):
            await bob.start_send(to_alice, tag, (await bob.start_recv_payload(tag))[1])

    def play():
        for turn in range(100):
            for tag in range(3):
                alice.send(to_bob, tag, bytes([turn]))
                assert alice.recv_payload(tag)[1] == bytes([turn])

    async def main():
        threads = [asyncio.to_thread(*call) for call in [(echo, 0), (echo, 1), (play,)]]
        await asyncio.gather(async_echo(2), *threads)

    asyncio.run(main())


def test_an_idle_loop_sleeps(pair):
    class Counting(selectors.DefaultSelector):
        calls = 0

        def select(self, timeout=None):
            self.calls += 1
            return super().select(timeout)

    async def main():
        await pair.alice.start_send(pair.to_bob, 1, b"", level="delivered")
        before = selector.calls
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pair.bob.start_recv_payload(2), 0.3)
        return selector.calls - before

    selector = Counting()
    with asyncio.Runner(
        loop_factory=lambda: asyncio.SelectorEventLoop(selector)
    ) as runner:
        assert runner.run(main()) < 100


def test_loops_take_turns_but_do_not_share(pair):
    async def receive():
        return (await pair.bob.start_recv_payload(1))[1]

    for word in (b"one", b"two"):
        with ThreadPoolExecutor(1) as pool:
            is_waiting = threading.Event()

            async def first(is_waiting=is_waiting):
                asyncio.get_running_loop().call_soon(is_waiting.set)
                return await receive()

            received = pool.submit(asyncio.run, first())
            is_waiting.wait()
            with pytest.raises(RuntimeError, match="another event loop"):
                asyncio.run(receive())
            until(lambda: pair.bob.stats()["posted_receives"] == 1)
            pair.alice.send(pair.to_bob, 1, word)
            assert received.result() == word


def test_a_worker_that_closes_or_is_dropped_leaves_the_loop(context):
    async def main():
        gc.collect()
        descriptors = len(os.listdir("/proc/self/fd"))
        closed, dropped = context.worker(), context.worker()
        tasks = [asyncio.create_task(each.start_probe(1)) for each in (closed, dropped)]
        await asyncio.sleep(0)
        await asyncio.to_thread(closed.close)
        with pytest.raises(lanewire.ClosedError):
            await tasks.pop(0)
        await cancelled(tasks.pop())
        life = weakref.ref(dropped)
        del closed, dropped
        while life() or len(os.listdir("/proc/self/fd")) > descriptors:
            gc.collect()
            await asyncio.sleep(0.01)

    asyncio.run(main())
