"""What a server needs: deadlines, cancellation, peers' addresses and events, and the ways to disconnect."""

import asyncio
import time

import lanewire
import numpy
import pytest
from support import LARGE, python, serving, until


def defer(pair, **options):
    """Starts a call of Alice's, and gives its request and Bob's message."""
    kept = []
    pair.bob.on_message(1, lambda message: kept.append(message) or message.defer())
    call = pair.alice.start_call(pair.to_bob, 1, **options)
    until(lambda: pair.alice.progress() or pair.bob.progress() or kept)
    return call, kept.pop()


def test_a_call_shows_its_deadline_on_this_hosts_clock(pair):
    start = time.monotonic()
    _call, message = defer(pair, timeout=500, args=range(8))
    assert start + 500 - 0.1 < message.deadline < time.monotonic() + 500 + 0.1
    assert (message.args, message.is_cancelled) == (tuple(range(8)), False)
    assert defer(pair)[1].deadline is None


@pytest.mark.parametrize("way", ["timeout", "drop", "cancel", "close", "abort"])
def test_a_call_shows_that_it_was_given_up(pair, way):
    call, message = defer(pair, timeout=1 if way == "timeout" else None)
    assert way == "timeout" or not message.is_cancelled
    wait = message.start_wait_cancelled()
    if way == "drop":
        del call
    elif way == "cancel":
        call.cancel()
    elif way == "close":
        pair.alice.close()
    elif way == "abort":
        pair.alice.abort(pair.to_bob)
    wait.wait()
    assert message.is_cancelled


def test_a_handler_that_computes_sees_its_callers_task_cancelled(pair):
    steps = []

    def compute(message):
        steps.append(message.is_cancelled)
        until(lambda: message.is_cancelled)
        steps.append(True)

    async def main():
        task = asyncio.create_task(pair.alice.start_call(pair.to_bob, 1))
        while len(steps) < 2:
            if steps:
                task.cancel()
            await asyncio.sleep(0.002)

    pair.bob.on_message(1, compute)
    with serving(pair.bob):
        asyncio.run(main())
    assert steps == [False, True]


def test_only_an_open_call_can_be_cancelled(pair):
    call, message = defer(pair)
    message.reply()
    call.wait()
    pair.alice.close()
    assert not message.is_cancelled
    with pytest.raises(ValueError, match="has been answered"):
        message.wait_cancelled()


def test_events_tell_of_clients_that_come_close_abort_and_die(context):
    async def main(server):
        events, port = server.peer_events(), server.listen("127.0.0.1:0")

        async def expect(kind):
            event = await anext(events)
            assert (event.kind, event.lane_change) == (kind, None)
            return event

        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(events), 0.01)
        with context.worker() as client:
            peer = await client.start_dial(f"127.0.0.1:{port}")
            assert client.peer_addr(peer) == ("127.0.0.1", port)
            first = await expect("connected")
            await client.start_disconnect(peer)
            closed = await expect("closed")
            assert (closed.peer, closed.error) == (first.peer, None)

            client.abort(await client.start_dial(f"127.0.0.1:{port}"))
            await expect("connected")
            assert "aborted" in str((await expect("lost")).error)

        program = """
            worker = lanewire.Context(secret="test").worker()
            worker.dial(f"127.0.0.1:{sys.argv[1]}")
            sys.stdin.read()
        """
        with python(program, port):
            peer = (await expect("connected")).peer
            host, client_port = server.peer_addr(peer)
            assert host == "127.0.0.1" and client_port not in (0, port)
        # On the network, its lane goes down before it is given up.
        while (lost := await anext(events)).kind == "lane":
            assert lost.lane_change.peer == peer and not lost.lane_change.is_up
        assert isinstance(lost.error, lanewire.PeerLostError) and lost.peer == peer
        assert server.peer_addr(peer) == (host, client_port)

        asyncio.get_running_loop().call_later(0.01, server.close)
        assert [event async for event in events] == []

    with context.worker() as server:
        asyncio.run(main(server))


def test_each_subscription_gets_every_event_without_a_loop_too(pair):
    first, second = pair.bob.peer_events(), pair.bob.peer_events()
    assert first.try_next() is None
    pair.alice.wait_connected(pair.to_bob)
    pair.alice.disconnect(pair.to_bob)
    events = iter(first)
    assert [next(events).kind, next(events).kind] == ["connected", "closed"]
    pair.bob.close()
    assert list(events) == []
    assert [event.peer for event in second] == [pair.to_alice] * 2


def test_an_abort_waits_for_nothing_and_fails_both_sides(pair):
    pair.alice.wait_connected(pair.to_bob)
    send = pair.alice.start_send(pair.to_bob, 1, bytes(LARGE))
    receive = pair.bob.start_recv_payload(2, source=pair.to_alice)
    pair.alice.abort(pair.to_bob)
    with pytest.raises(lanewire.ClosedError, match="aborted"):
        send.wait(0)
    with pytest.raises(lanewire.PeerLostError, match="aborted"):
        receive.wait()


def test_a_list_of_buffers_is_one_payload(pair):
    parts = [b"head", numpy.arange(LARGE // 4).reshape(-1, 2)[:, 1], bytearray(b"!")]
    whole, seen = b"head" + parts[1].tobytes() + b"!", []

    def echo(message):
        seen.append(message.payload == whole)
        if message.expects_reply:
            message.reply((message.payload, b"?"))

    pair.bob.on_message(1, echo)
    with serving(pair.bob):
        pair.alice.send_active(pair.to_bob, 1, parts)
        assert pair.alice.call(pair.to_bob, 1, parts).payload == whole + b"?"
        with pytest.raises(TypeError):
            pair.alice.call(pair.to_bob, 1, [b"", "text"])
    assert seen == [True, True]
