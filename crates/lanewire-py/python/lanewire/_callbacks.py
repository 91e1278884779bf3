"""Runs the callbacks of requests. A worker has a thread for that while any are outstanding."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from . import _native
from ._errors import ClosedError
from ._native import Request, Worker

Callback = Callable[[Request[Any]], object]
LOG = logging.getLogger("lanewire")
EXIT_TIMEOUT = 10


class Watcher(threading.Thread):
    def __init__(self, worker: Worker) -> None:
        super().__init__(name="lanewire-callbacks", daemon=True)
        self.worker = worker
        # Both are guarded by `lock`. Cancelling the second makes the thread look at the first again.
        self.added: list[tuple[Request[Any], Callback]] = []
        self.interruption: Request[None] | None = None

    def run(self) -> None:
        watched: list[tuple[Request[Any], Callback]] = []
        while True:
            try:
                interruptions = [self.worker.start_serve()]
            except (ClosedError, SystemExit):
                # Every request has ended, and the second says that the process exits.
                interruptions = []
            with lock:
                watched += self.added
                self.added, self.interruption = [], next(iter(interruptions), None)
                if not watched:
                    del watchers[self.worker]
                    return
            try:
                requests = [request for request, _ in watched]
                first = self.worker.wait_any(requests + interruptions)
            except Exception:
                LOG.exception("A worker's callback raised, as requests were awaited")
                continue
            if first is not None and first < len(watched):
                run(*watched.pop(first))
            del requests


def run(request: Request[Any], callback: Callback) -> None:
    try:
        callback(request)
    except Exception:
        LOG.exception("A request's callback raised")


def add(worker: Worker, request: Request[Any], callback: Callback) -> None:
    if not callable(callback):
        raise TypeError(f"a callback is a function, not {type(callback).__name__}")
    if request.test():
        run(request, callback)
        return
    with lock:
        watcher = watchers.get(worker)
        if watcher is None:
            watcher = Watcher(worker)
            watcher.start()
            watchers[worker] = watcher
        watcher.added.append((request, callback))
        interruption, watcher.interruption = watcher.interruption, None
    if interruption is not None:
        interruption.cancel()


def finish() -> None:
    """Runs at exit. Closing ends every request, so that its callback runs. PyTorch aborts if a future's callback is cut off."""
    if remaining := list(watchers.values()):
        _native.close_all()
        deadline = time.monotonic() + EXIT_TIMEOUT
        for watcher in remaining:
            watcher.join(deadline - time.monotonic())


def forget_watchers() -> None:
    global lock, watchers
    lock, watchers = threading.Lock(), {}


lock = threading.Lock()
watchers: dict[Worker, Watcher] = {}
os.register_at_fork(after_in_child=forget_watchers)
atexit.register(finish)
