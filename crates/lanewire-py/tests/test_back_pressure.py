"""What a peer can make a worker's handlers hold, and who waits for it."""

import asyncio
import signal
import time

import lanewire
import pytest
from support import output_of, python, serving

MIB = 1 << 20

CALLER = """
    worker = lanewire.Context().worker()
    server = worker.connect(lanewire.Address(sys.argv[1]))
    calls = [worker.start_call(server, 1) for _ in range(400)]
    worker.send(server, 0, b"", level="delivered")
    print(flush=True)
    while calls:
        assert len(calls.pop(0).wait().payload) == 1 << 20
"""


def test_a_handler_that_waits_holds_back_only_the_sender_that_floods():
    context = lanewire.Context(transports="shm", unmatched_budget="8M")
    with context.worker() as alice, context.worker() as bob, context.worker() as carol:
        to_bob, payload, seen = alice.connect(bob.address), bytes(MIB), []

        def wait(_):
            with pytest.raises(TimeoutError):
                bob.recv_payload(1, timeout=0.5)
            seen.append(sum(request.test() for request in flood))
            other = carol.start_send_active(
                carol.connect(bob.address), 2, payload, level="delivered"
            )
            while not other.test():
                bob.progress()
            seen.append("carol")

        bob.on_message(1, wait)
        bob.on_message(2, lambda _: None)
        alice.send_active(to_bob, 1)
        flood = [alice.start_send_active(to_bob, 2, payload) for _ in range(100)]
        with serving(bob):
            while len(seen) < 2:
                time.sleep(0.01)
            assert [request.wait() for request in flood] == [None] * 100
        assert seen[0] <= 10


def test_the_tasks_of_an_async_handler_are_bounded():
    async def main():
        context = lanewire.Context(transports="shm", unmatched_budget="4M")
        go, started = asyncio.Event(), []

        async def slow(_):
            started.append(None)
            await go.wait()

        with context.worker() as alice, context.worker() as bob:
            bob.on_message(1, slow)
            bob.on_message(2, lambda message: message.reply(b"served"))
            serve = asyncio.create_task(bob.start_serve())
            to_bob, payload = alice.connect(bob.address), bytes(60_000)
            flood = [alice.start_send_active(to_bob, 1, payload) for _ in range(1000)]
            while len(started) < 60:
                await asyncio.sleep(0.01)
            with context.worker() as carol:
                reply = await carol.start_call(carol.connect(bob.address), 2)
            await asyncio.sleep(0.3)
            assert (bytes(reply.payload), len(started) < 80) == (b"served", True)
            go.set()
            await asyncio.gather(*flood)
            while len(started) < 1000:
                await asyncio.sleep(0.01)
        await serve

    asyncio.run(main())


@pytest.mark.parametrize(("is_async", "most"), [(False, 16), (True, 128)])
def test_a_stopped_caller_gets_few_replies_made(context, is_async, most):
    made, reply = [], bytearray(MIB)

    def answer(message):
        made.append(message.reply(reply))

    async def answer_later(message):
        await asyncio.sleep(0.01)
        answer(message)

    async def main():
        with context.worker() as server, python(CALLER, server.address) as caller:
            server.on_message(1, answer_later if is_async else answer)
            caller.stdout.readline()
            caller.send_signal(signal.SIGSTOP)
            serve = asyncio.create_task(server.start_serve())
            while len(made) < 4:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.7)
            assert len(made) <= most
            caller.send_signal(signal.SIGCONT)
            await asyncio.to_thread(output_of, caller)
        await serve

    asyncio.run(main())


def test_a_deadline_and_a_quiet_peer_do_not_wait_for_a_busy_handler(pair, context):
    handled = []
    pair.bob.on_message(1, lambda _: handled.append(time.sleep(0.005)))
    pair.bob.on_message(2, lambda message: message.reply())
    for _ in range(5000):
        pair.alice.send_active(pair.to_bob, 1)
    with pytest.raises(TimeoutError):
        pair.bob.recv_payload(1, timeout=0.01)
    assert 0 < len(handled) < 200
    with context.worker() as carol:
        call = carol.start_call(carol.connect(pair.bob.address), 2)
        while not call.test():
            pair.bob.progress()
    assert len(handled) < 1000


def test_a_blocking_send_to_a_peer_that_cannot_be_reached_raises(context):
    with context.worker() as gone:
        address = gone.address
    with context.worker() as worker:
        peer = worker.connect(address)
        with pytest.raises(lanewire.UnreachableError):
            worker.send(peer, 1, b"lost")
        assert worker.connect(address) != peer
