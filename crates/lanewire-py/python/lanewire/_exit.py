"""Closes the workers of a forked `multiprocessing` child, which ends with `os._exit`."""

import atexit
import os
import sys
import threading

from . import _native


def prepare() -> None:
    """Runs when a process makes its first worker."""
    if not is_forked_by_multiprocessing():
        return
    if sys.version_info >= (3, 13):
        # Such a child runs the exit functions that were registered after the fork.
        atexit.register(_native.close_all)
        return
    try:
        # The child's last steps are to run these functions and to join its threads.
        threading._register_atexit(start_closing, os.getpid())  # type: ignore[attr-defined]
    except RuntimeError:
        start_closing(os.getpid())


def is_forked_by_multiprocessing() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None:
        return False
    own_method = getattr(multiprocessing.current_process(), "_start_method", None)
    method: str | None = own_method or multiprocessing.get_start_method(allow_none=True)
    return method != "spawn"


def start_closing(pid: int) -> None:
    # The child's own children inherit this function.
    if pid == os.getpid():
        threading.Thread(
            target=close_after_threads, name="lanewire-exit", daemon=False
        ).start()


def close_after_threads() -> None:
    """Closes the workers once all other non-daemon threads have ended, as those may use them."""
    this = threading.current_thread()
    while others := [
        thread
        for thread in threading.enumerate()
        if thread is not this and not thread.daemon and thread.is_alive()
    ]:
        others[0].join()
    _native.close_all()
