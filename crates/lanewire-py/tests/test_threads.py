"""One worker under several threads."""

from concurrent.futures import ThreadPoolExecutor

import lanewire
import numpy
import pytest
from support import LARGE, until


def test_a_waiting_thread_lets_others_use_its_worker(pair):
    alice, bob, to_bob, to_alice = pair
    with ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(bob.recv_payload, tag) for tag in range(4)]
        until(lambda: bob.stats()["posted_receives"] == 4)
        bob.send(to_alice, 9, b"meanwhile")
        assert alice.recv_payload(9)[1] == b"meanwhile"
        for tag in (2, 0, 3, 1):
            alice.send(to_bob, tag, bytes([tag]))
            assert waits[tag].result()[1] == bytes([tag])


def test_many_threads_ping_pong_on_two_workers(pair):
    def play(worker, peer, tag, serves):
        for turn in range(50):
            ball = numpy.full(LARGE // 8 if turn % 50 == 7 else 4, turn + tag)
            if serves:
                worker.send(peer, tag, ball)
            assert worker.recv_payload(tag)[1] == ball.tobytes()
            if not serves:
                worker.send(peer, tag, ball)

    sides = [(pair.alice, pair.to_bob, True), (pair.bob, pair.to_alice, False)]
    with ThreadPoolExecutor(12) as pool:
        players = [
            pool.submit(play, worker, peer, tag, serves)
            for tag in range(6)
            for worker, peer, serves in sides
        ]
        assert [player.result() for player in players] == [None] * 12


def test_several_threads_wait_for_one_request(pair):
    request = pair.bob.start_recv_payload(1)
    with ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(request.wait) for _ in range(4)]
        pair.alice.send(pair.to_bob, 1, b"shared")
        assert [wait.result()[1] for wait in waits] == [b"shared"] * 4


def test_closing_ends_the_waits_of_other_threads(pair):
    with ThreadPoolExecutor(3) as pool:
        waits = [pool.submit(pair.bob.recv, 1, bytearray(1)) for _ in range(3)]
        until(lambda: pair.bob.stats()["posted_receives"] == 3)
        pair.bob.close()
        for wait in waits:
            with pytest.raises(lanewire.ClosedError):
                wait.result()
