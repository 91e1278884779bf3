"""Connecting, tagged messages, requests and errors."""

import doctest
import pickle
import socket

import lanewire
import numpy
import pytest
from support import LARGE, move, until


def test_the_package_docstring_runs():
    assert doctest.testmod(lanewire) == (0, 3)


def test_settings_are_taken_as_python_writes_them():
    context = lanewire.Context(
        transports=["shm", "tcp"], encrypt=True, peer_timeout=2.5, spin=None
    )
    assert context.settings["LANEWIRE_PEER_TIMEOUT"] == "2.5s"
    assert context.settings["LANEWIRE_ENCRYPT"] == "1"
    assert {"shm/memory", "tcp/lo"} <= set(context.resource_names)
    with pytest.raises(ValueError, match="there is no setting .*transport") as raised:
        lanewire.Context(transport="shm")
    assert isinstance(raised.value, lanewire.ConfigError)


def test_an_address_travels_in_every_form(pair):
    address = pair.bob.address
    for form in (str(address), bytes(address), pickle.loads(pickle.dumps(address))):
        assert {lanewire.Address(form)} == {address}
        assert pair.alice.connect(form) == pair.to_bob
    assert str(address)[-20:] not in repr(address)
    with pytest.raises(ValueError, match="not a Lanewire address"):
        pair.alice.connect("node1:7000")
    with pytest.raises(TypeError, match="not int"):
        pair.alice.connect(7)


@pytest.mark.parametrize("size", [0, 8, 5000, 100_000, LARGE])
def test_a_message_arrives_whole(pair, size):
    sent, received = numpy.random.bytes(size), bytearray(size + 3)
    status = move(pair, sent, received)
    assert (status.source, status.tag, status.nbytes) == (pair.to_alice, 1, size)
    assert received == sent + bytes(3)


def test_filters_choose_among_messages(pair):
    alice, bob, to_bob, to_alice = pair
    alice.send(to_bob, 0x1_05, b"channel", channel=2)
    alice.send(to_bob, 0x2_05, b"other")
    alice.send(to_bob, 0x1_07, b"masked", data=2**64 - 1)
    status, payload = bob.recv_payload(0x1_00, mask=0xF_00, source=to_alice)
    assert (payload, status.tag, status.data) == (b"masked", 0x1_07, 2**64 - 1)
    assert bob.recv_payload(None)[1] == b"other"
    status, payload = bob.recv_payload(None, channel=2)
    assert (payload, status.channel, status.data) == (b"channel", 2, None)


def test_a_probe_leaves_the_message(pair):
    assert pair.bob.try_probe(4) is None
    with pytest.raises(TimeoutError, match="no matching message came"):
        pair.bob.probe(4, timeout=0.01)
    pair.alice.send(pair.to_bob, 4, b"12345")
    assert pair.bob.probe(4).nbytes == pair.bob.try_probe(None).nbytes == 5
    assert pair.bob.recv_payload(4)[1] == b"12345"


def test_a_long_message_is_truncated(pair):
    pair.alice.send(pair.to_bob, 1, b"0123456789")
    with pytest.raises(lanewire.TruncatedError) as raised:
        pair.bob.recv(1, buffer := bytearray(4))
    assert (buffer, raised.value.status.nbytes) == (b"0123", 10)
    assert raised.value.peer == pair.to_alice
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), str(copy)) == (lanewire.TruncatedError, str(raised.value))


def test_small_sends_never_wait_for_their_receives():
    context = lanewire.Context(transports="shm", unmatched_budget="64K")
    with context.worker() as alice, context.worker() as bob:
        to_bob = alice.connect(bob.address)
        for number in range(200):
            alice.send(to_bob, 1, bytes([number]) * 8000)
        assert [bob.recv_payload(1)[1][-1] for _ in range(200)] == list(range(200))


def test_timeouts(pair):
    with pytest.raises(TimeoutError, match="no matching message came within 10ms"):
        pair.bob.recv(1, bytearray(1), timeout=0.01)
    with pytest.raises(lanewire.TimedOutError):
        pair.alice.send(pair.to_bob, 2, b"x", level="matched", timeout=0.01)
    request = pair.bob.start_recv_payload(3)
    with pytest.raises(TimeoutError, match="goes on"):
        request.wait(0)
    pair.alice.send(pair.to_bob, 3, b"late")
    assert request.wait(float("inf"))[1] == b"late"
    assert request.wait() is request.wait()


def test_bad_arguments_name_the_cause(pair):
    alice, bob, to_bob, _ = pair
    with pytest.raises(ValueError, match="choose from local, delivered, matched"):
        alice.send(to_bob, 1, b"", level="sync")
    for timeout in (-1, float("nan")):
        with pytest.raises(ValueError, match="a timeout is 0 or more"):
            alice.probe(1, timeout=timeout)
    with pytest.raises(ValueError, match="a mask needs a tag"):
        alice.probe(None, mask=1)
    with pytest.raises(OverflowError):
        alice.send(to_bob, -1, b"")
    with pytest.raises(ValueError, match="another worker"):
        alice.wait_any([bob.start_probe(1)])


def test_a_cancelled_request_has_no_effect(pair):
    receive = pair.bob.start_recv(1, bytearray(1))
    send = pair.alice.start_send(pair.to_bob, 2, bytes(LARGE))
    for request in (receive, send, pair.bob.start_probe(1)):
        assert not request.test()
        request.cancel()
        with pytest.raises(lanewire.CancelledError):
            request.wait()
    pair.alice.send(pair.to_bob, 1, b"x")
    assert pair.bob.recv_payload(None)[1] == b"x"


def test_a_dropped_send_goes_on_and_a_dropped_receive_gives_its_message_back(pair):
    pair.alice.start_send(pair.to_bob, 1, numpy.arange(LARGE // 8))
    received = numpy.zeros(LARGE // 8, int)
    request = pair.bob.start_recv(1, received)
    until(lambda: pair.bob.progress() or received[-1] != 0)
    del request
    received[:] = 0
    pair.bob.recv(1, received)
    assert (received == numpy.arange(LARGE // 8)).all()


@pytest.mark.parametrize("count", [3, 300])
def test_wait_any_finds_the_one_that_ended(pair, count):
    alice, bob, to_bob, _ = pair
    requests = [bob.start_recv_payload(tag) for tag in range(count)]
    assert bob.wait_any(requests, timeout=0) is bob.wait_any([]) is None
    tags = list(range(count))
    for tag in numpy.random.default_rng(1).permutation(count):
        alice.send(to_bob, tag, b"")
        index = bob.wait_any(requests)
        assert requests.pop(index).wait()[0].tag == tags.pop(index) == tag


def test_a_client_dials_and_a_server_accepts():
    context = lanewire.Context(transports="tcp", secret="test")
    with context.worker() as server, context.worker() as client:
        port = server.listen("127.0.0.1:0")
        with pytest.raises(TimeoutError, match="no client came"):
            server.accept(timeout=0)
        to_server = client.dial(f"127.0.0.1:{port}")
        assert "lane     tcp/lo" in client.explain(to_server)
        to_client, closed = server.accept(), []
        client.send(to_server, 1, b"hello")
        assert server.recv_payload(1, source=to_client)[1] == b"hello"
        [lane] = client.stats()["lanes"]
        assert (lane["peer"], lane["bytes_sent"]) == (to_server, 5)

        server.on_close(closed.append)
        client.disconnect(to_server)
        with pytest.raises(ConnectionError, match="has closed"):
            server.recv_payload(1, source=to_client)
        until(lambda: server.progress() or closed)
        assert closed == [to_client]


def test_dialling_fails_as_a_connection_error():
    server = lanewire.Context(secret="one").worker()
    where = f"127.0.0.1:{server.listen('127.0.0.1:0')}"
    with lanewire.Context(secret="another").worker() as client:
        with pytest.raises(ConnectionRefusedError, match="secret"):
            client.dial(where)
        server.close()
        with pytest.raises(lanewire.UnreachableError):
            client.dial(where)


def test_closing_ends_what_is_pending_and_keeps_what_has_ended(pair):
    alice, bob, to_bob, _ = pair
    ended, pending = (
        bob.start_recv_payload(1),
        bob.start_recv(2, buffer := bytearray(1)),
    )
    alice.send(to_bob, 1, b"in time", level="matched")
    bob.close()
    bob.close()
    buffer.append(0)
    assert ended.wait()[1] == b"in time"
    for call in (pending.wait, bob.stats, lambda: bob.recv(1, buffer)):
        with pytest.raises(lanewire.ClosedError, match="the worker was closed"):
            call()


def test_a_port_can_be_closed(pair):
    port = pair.bob.listen("127.0.0.1:0")
    pair.bob.stop_listening(port)
    with pytest.raises(ValueError, match=f"does not listen on port {port}"):
        pair.bob.stop_listening(port)
    assert pair.alice.listen(f"127.0.0.1:{port}") == port


def test_wait_connected_connects_or_says_why_not(context):
    with context.worker() as alice, context.worker() as bob, context.worker() as gone:
        to_bob, to_gone = alice.connect(bob.address), alice.connect(gone.address)
        gone.close()
        assert alice.stats()["lanes"] == []
        assert alice.wait_connected(to_bob) is None
        assert [lane["peer"] for lane in alice.stats()["lanes"]] == [to_bob]
        assert alice.start_wait_connected(to_bob).wait() is None
        alice.wait_connected(alice.connect(alice.address))
        with pytest.raises(lanewire.UnreachableError):
            alice.wait_connected(to_gone)


def test_start_dial_raises_for_its_argument_and_its_request_for_the_peer(context):
    with context.worker() as client, context.worker() as server:
        with pytest.raises(lanewire.InvalidInputError, match="HOST:PORT"):
            client.start_dial("127.0.0.1")
        server.stop_listening(port := server.listen("127.0.0.1:0"))
        dial = client.start_dial(f"127.0.0.1:{port}")
        with pytest.raises(lanewire.UnreachableError):
            dial.wait()


def test_a_dial_that_is_not_answered_times_out(context):
    with socket.create_server(("127.0.0.1", 0)) as silent, context.worker() as client:
        where = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(TimeoutError, match=f"within 20ms; the server at {where}"):
            client.dial(where, timeout=0.02)


def test_every_kind_of_wait_is_cancelled_or_ends_with_its_worker(pair):
    bob = pair.bob
    bob.listen("127.0.0.1:0")
    starts = [bob.start_accept, lambda: bob.start_probe(1), lambda: bob.start_claim(1)]
    for start in (*starts, bob.start_serve):
        request = start()
        assert not request.test()
        request.cancel()
        with pytest.raises(lanewire.CancelledError):
            request.wait()
    requests, serving = [start() for start in starts], bob.start_serve()
    bob.close()
    assert serving.wait() is None
    for request in requests:
        with pytest.raises(lanewire.ClosedError):
            request.wait()
