"""Processes that end while their workers are open."""

import signal
import subprocess
import sys
import time

import lanewire
import pytest
from support import output_of, python, until

COUNT = 1000


def receive_all(worker):
    messages = [worker.recv_payload(1, timeout=30) for _ in range(COUNT)]
    assert [int(bytes(payload)) for _, payload in messages] == list(range(COUNT))
    return messages[0][0].source


@pytest.mark.parametrize("sender", ["main", "thread"])
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_the_sends_of_a_multiprocessing_child_arrive(method, sender, tmp_path):
    program = f"""
import multiprocessing, sys, threading, lanewire

def send(address):
    peer = worker.connect(address)
    for number in range({COUNT}):
        worker.send(peer, 1, b"%1000d" % number)
    print("sent", flush=True)

def outlive(address):
    threading.main_thread().join()
    send(address)

def child(address):
    global worker
    worker = lanewire.Context().worker()
    if {sender!r} == "thread":
        threading.Thread(target=outlive, args=[address]).start()
    else:
        send(address)

if __name__ == "__main__":
    process = multiprocessing.get_context({method!r}).Process(target=child, args=sys.argv[1:])
    process.start()
    process.join()
    sys.exit(process.exitcode)
"""
    (script := tmp_path / "program.py").write_text(program)
    with lanewire.Context(unmatched_budget="64K").worker() as worker:
        command = [sys.executable, script, str(worker.address)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, **pipes) as process:
            assert process.stdout.readline() == "sent\n"
            peer = receive_all(worker)
            assert output_of(process) == ""
        with pytest.raises(lanewire.ClosedError):
            worker.recv_payload(2, source=peer)


def test_sends_arrive_when_an_extension_calls_exit():
    program = f"""
        import ctypes
        worker = lanewire.Context().worker()
        peer = worker.connect(sys.argv[1])
        for number in range({COUNT}):
            worker.send(peer, 1, b"%1000d" % number)
        print("sent", flush=True)
        ctypes.PyDLL(None).exit(0)
    """
    context = lanewire.Context(unmatched_budget="64K")
    with context.worker() as worker, python(program, worker.address) as process:
        assert process.stdout.readline() == "sent\n"
        receive_all(worker)
        assert output_of(process) == ""


def test_all_workers_share_one_deadline_and_print_their_losses():
    program = """
        context = lanewire.Context(close_timeout=1)
        workers = [context.worker() for _ in range(20)]
        for worker in workers:
            peer = worker.connect(sys.argv[1])
            for _ in range(30):
                worker.send(peer, 1, bytes(10_000))
        print("sent", flush=True)
    """
    context = lanewire.Context(unmatched_budget="64K")
    with context.worker() as worker, python(program, worker.address) as process:
        assert process.stdout.readline() == "sent\n"
        began = time.monotonic()
        assert process.communicate()[1].count("LANEWIRE_CLOSE_TIMEOUT") == 20
        assert time.monotonic() - began < 18


def test_an_idle_peer_that_is_stopped_does_not_delay_the_exit():
    server_program = """
        worker = lanewire.Context(transports="tcp").worker()
        print(worker.address, flush=True)
        worker.serve()
    """
    client_program = """
        worker = lanewire.Context(close_timeout=3600).worker()
        worker.send(worker.connect(sys.argv[1]), 1, b"", level="delivered")
        print("idle", flush=True)
        input()
    """

    def is_stopped(process):
        with open(f"/proc/{process.pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] == "T"

    with (
        python(server_program) as server,
        python(client_program, server.stdout.readline().strip()) as client,
    ):
        assert client.stdout.readline() == "idle\n"
        server.send_signal(signal.SIGSTOP)
        until(lambda: is_stopped(server))
        assert client.communicate("\n") == ("", "")


@pytest.mark.parametrize(
    "enter",
    [
        "worker.on_message(1, stay); worker.call(peer, 1)",
        "worker.send(peer, 1, SimpleNamespace(__dlpack__=0, __dlpack_device__=stay))",
    ],
    ids=["handler", "DLPack"],
)
def test_a_daemon_thread_may_be_in_python_code_that_lanewire_called(enter):
    """CPython ends such a thread by unwinding its stack, which would abort the process in a Rust frame."""
    program = """
        import threading
        from types import SimpleNamespace
        class SlowToFinalise:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)
        def stay(*_):
            is_inside.set()
            while True:
                time.sleep(0.001)
        worker, is_inside = lanewire.Context().worker(), threading.Event()
        peer = worker.connect(worker.address)
        threading.Thread(target=exec, args=(sys.argv[1], globals()), daemon=True).start()
        is_inside.wait()
        sys.modules["slow"] = SlowToFinalise()
    """
    with python(program, enter) as process:
        assert output_of(process) == ""
