"""Drives workers from asyncio's loop, by their descriptors and without a thread."""

import asyncio
import logging
import os
import weakref
from collections.abc import Coroutine
from typing import Any

from . import _native
from ._errors import ClosedError
from ._native import Message, Worker

# The futures that tasks sleep on, by the id of their request.
Futures = dict[int, list[asyncio.Future[None]]]


class Driver:
    """Drives one worker from one loop, from the first await until either is closed."""

    def __init__(
        self, worker: Worker, loop: asyncio.AbstractEventLoop, futures: Futures
    ) -> None:
        self.loop = loop
        self.worker = weakref.ref(worker)
        # Shared with the previous driver, whose last turn may still find requests that have ended.
        self.futures = futures
        # The loop holds its tasks only weakly.
        self.tasks: set[asyncio.Task[object]] = set()
        # While a framework counts any here, turns follow them without the GIL.
        self.long_transfers = 0
        self.descriptors = _native.descriptors(worker)
        weakref.finalize(self, close_all, self.descriptors).atexit = False
        for descriptor in self.descriptors:
            loop.add_reader(descriptor, self.turn)

    def turn(self) -> None:
        worker = self.worker()
        if worker is None or DRIVERS.get(worker) is not self:
            self.stop()
            return
        is_closed = True
        try:
            ended, is_closed = _native.turn(worker, self.long_transfers > 0)
        finally:
            if is_closed:
                self.stop()
        for request in ended:
            self.wake(request)
        _native.run_handlers(worker)

    def wake(self, request: int) -> None:
        for future in self.futures.pop(request, ()):
            if future.get_loop() is self.loop:
                resolve(future)
            elif not future.get_loop().is_closed():
                future.get_loop().call_soon_threadsafe(resolve, future)

    def stop(self) -> None:
        while self.descriptors:
            descriptor = self.descriptors.pop()
            self.loop.remove_reader(descriptor)
            os.close(descriptor)

    def is_awaited(self) -> bool:
        waiting = (each for many in list(self.futures.values()) for each in many)
        return not self.loop.is_closed() and not all(each.done() for each in waiting)

    def run(self, handler: Coroutine[Any, Any, object], event: object) -> None:
        def finish(task: asyncio.Task[object]) -> None:
            self.tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if isinstance(event, Message):
                _native.finish(event, task.cancelled() or error is not None)
            if error is not None:
                report(error, task=task)

        task = self.loop.create_task(handler)
        self.tasks.add(task)
        task.add_done_callback(finish)


DRIVERS: weakref.WeakKeyDictionary[Worker, Driver] = weakref.WeakKeyDictionary()


def report(error: BaseException, **details: object) -> None:
    """Gives a handler's exception to the running loop's exception handler, or else logs it."""
    message = "Exception in a Lanewire handler"
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        logging.getLogger("lanewire").error(message, exc_info=error)
    else:
        loop.call_exception_handler({"message": message, "exception": error, **details})


def resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def driver_of(worker: Worker) -> Driver:
    loop, driver = asyncio.get_running_loop(), DRIVERS.get(worker)
    if driver is None or driver.loop is not loop:
        if driver is not None and driver.is_awaited():
            raise RuntimeError("another event loop is awaiting this worker")
        futures = {} if driver is None else driver.futures
        driver = DRIVERS[worker] = Driver(worker, loop, futures)
    return driver


def future_for(worker: Worker, request: int) -> object:
    """What a coroutine must yield so that its task sleeps until the request has ended."""
    try:
        driver = driver_of(worker)
    except ClosedError:
        # Another thread closed the worker, which ended the request. None makes the task poll again.
        return None
    future: asyncio.Future[None] = driver.loop.create_future()
    driver.futures.setdefault(request, []).append(future)
    sleep = next(future.__await__())
    if not _native.watch(worker, request):
        driver.wake(request)
    return sleep


def spawn(worker: Worker, handler: Coroutine[Any, Any, object], event: object) -> None:
    """Makes a task of an `async def` handler's coroutine. Any waiting thread may call this."""
    driver = DRIVERS.get(worker)
    if driver is None or driver.loop.is_closed():
        try:
            driver = driver_of(worker)
        except RuntimeError:
            handler.close()
            raise RuntimeError(
                "an async handler needs an event loop; await worker.start_serve() in one"
            ) from None
    # Scheduled even on the loop's own thread, so that tasks start in the order of their messages.
    driver.loop.call_soon_threadsafe(driver.run, handler, event)
