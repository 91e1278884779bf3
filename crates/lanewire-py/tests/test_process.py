"""Signals, deaths, forks and exits, in processes of their own."""

import os
import signal
import socket
import subprocess
import sys

import lanewire
import pytest
from support import output_of, python, until


def is_asleep(process):
    with open(f"/proc/{process.pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] == "S"


@pytest.mark.parametrize(
    "wait",
    [
        "job.recv(1, buffer)",
        "job.send(job.peer(1), 1, buffer)",
        "job.call(job.peer(1), 1, buffer)",
        "job.start_probe(1).wait()",
        "job.wait_counter(context.counter(), 1)",
        "job.world().split(0)",
        "job.serve()",
        "asyncio.run(job.start_recv(1, buffer))",
    ],
)
def test_ctrl_c_interrupts_a_wait_and_leaves_the_worker_usable(wait):
    program = f"""
        import asyncio
        context, buffer = lanewire.Context(), bytearray(1 << 20)
        own, silent = context.worker(), context.worker()
        job = lanewire.Job.from_addresses(own, [own.address, silent.address])
        try:
            print("waiting", flush=True)
            {wait}
        except KeyboardInterrupt:
            job.send(job.peer(0), 1, b"usable")
            print(bytes(job.recv_payload(1)[1]))
    """
    with python(program) as process:
        assert process.stdout.readline() == "waiting\n"
        until(lambda: is_asleep(process))
        process.send_signal(signal.SIGINT)
        assert output_of(process) == "b'usable'\n"


def test_ctrl_c_interrupts_the_wait_for_other_ranks():
    launcher, ranks_end = socket.socketpair()
    place = {"PMI_FD": str(ranks_end.fileno()), "PMI_RANK": "0", "PMI_SIZE": "2"}
    settings = os.environ | place | {"LANEWIRE_CONNECT_TIMEOUT": "1h"}
    options = {"env": settings, "pass_fds": [ranks_end.fileno()]}
    with launcher, ranks_end, python("lanewire.Job.from_env()", **options) as process:
        assert launcher.recv(100).startswith(b"cmd=init")
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate()[1]


def test_a_killed_peer_is_a_connection_error(context):
    program = """
        worker = lanewire.Context().worker()
        worker.send(worker.connect(sys.argv[1]), 1, b"")
        worker.serve()
    """
    with context.worker() as worker, python(program, worker.address) as process:
        errors, peer = [], worker.recv_payload(1)[0].source
        worker.on_error(errors.append)
        process.kill()
        with pytest.raises(ConnectionError, match="is lost") as raised:
            worker.recv_payload(2, source=peer)
        until(lambda: worker.progress() or errors)
        for error in (raised.value, *errors):
            assert (type(error), error.peer) == (lanewire.PeerLostError, peer)


def test_exit_delivers_what_was_sent_and_waits_for_nothing_else(context):
    program = """
        import asyncio, threading
        worker = lanewire.Context().worker()
        pending = worker.start_recv(1, bytearray(8))
        region = worker.context.register(bytearray(8))
        def poll():
            while True:
                worker.try_probe(1)
        awaited = worker.start_recv_payload(1)
        for wait in (worker.serve, lambda: worker.probe(1), poll, lambda: asyncio.run(awaited)):
            threading.Thread(target=wait, daemon=True).start()
        peer = worker.connect(sys.argv[1])
        for tag in range(100):
            worker.send(peer, tag, b"last words")
    """
    with context.worker() as worker, python(program, worker.address) as process:
        assert output_of(process) == ""
        assert [worker.recv_payload(None)[0].tag for _ in range(100)] == list(
            range(100)
        )


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing(method, tmp_path):
    """The parent forks while one of its threads holds the worker, asleep."""
    program = """
import multiprocessing, sys, threading, lanewire

def child(address):
    if sys.argv[1] == "fork":
        for call in (worker.stats, pending.wait, context.worker, region.key):
            try:
                call()
            except lanewire.ForkedError:
                continue
            sys.exit(f"{call} worked in a child")
        worker.close()
        region.close()
    with lanewire.Context().worker() as own:
        return bytes(own.call(own.connect(address), 1, b"echo").payload)

def fail():
    lanewire.Context().worker().probe(1, timeout=0)

if __name__ == "__main__":
    context = lanewire.Context()
    worker, region = context.worker(), context.allocate(8)
    worker.on_message(1, lambda message: message.reply(message.payload))
    pending = worker.start_recv_payload(1)
    threading.Thread(target=worker.serve, daemon=True).start()
    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        print(pool.map(child, [worker.address] * 3))
        try:
            pool.apply(fail)
        except TimeoutError as error:
            print(repr(error))
"""
    (script := tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-W", "ignore:This process", script, method]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert ended.stdout.splitlines() == [
        "[b'echo', b'echo', b'echo']",
        "TimedOutError('no matching message came within 0ns')",
    ]


def test_a_forked_child_exits_without_disturbing_its_parent():
    program = """
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        context = lanewire.Context()
        alice, bob, counter = context.worker(), context.worker(), context.counter()
        to_bob, pending = alice.connect(bob.address), bob.start_recv_payload(2)
        alice.send(to_bob, 1, b"", level="delivered")
        threading.Thread(target=bob.serve, daemon=True).start()
        if os.fork() == 0:
            del alice, pending, counter
            sys.exit(3)
        alice.send(to_bob, 2, b"fine")
        print(os.waitstatus_to_exitcode(os.wait()[1]), bytes(pending.wait()[1]))
    """
    with python(program) as process:
        assert output_of(process) == "3 b'fine'\n"
