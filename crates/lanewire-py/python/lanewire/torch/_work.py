"""An operation of a process group, as PyTorch waits for it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._callbacks import Watcher
from .._errors import Error
from .._native import Request


def translated(error: Error) -> RuntimeError:
    """PyTorch's programs catch `RuntimeError`."""
    new: Any = dist.DistBackendError(str(error))
    new.rank, new.__cause__ = error.rank, error
    return new  # type: ignore[no-any-return]


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise translated(error) from error


class Work(dist.Work):  # type: ignore[misc]
    """`finish` holds the steps that follow the requests, such as copying to a tensor that is not contiguous."""

    def __init__(
        self,
        requests: Sequence[Request[Any]],
        outputs: list[torch.Tensor],
        finish: Sequence[Callable[[], object]] = (),
    ) -> None:
        super().__init__()
        self.requests, self.outputs, self.finish = requests, outputs, finish
        self.lock = threading.Lock()
        self.future: Any = None
        if finish and requests:
            # The outputs must be filled even if nobody waits.
            self.get_future()

    def wait_for(self, request: Request[Any], seconds: float | None) -> None:
        request.wait(seconds)

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            for request in self.requests:
                # To PyTorch, 0 stands for no timeout.
                self.wait_for(request, timeout.total_seconds() if timeout else None)
        except Error as error:
            raise translated(error) from error
        if self.finish:
            with self.lock, torch.inference_mode():
                for step in self.finish:
                    step()
                # The steps may have run on another stream than the one that reads the outputs next.
                for device in {it.device for it in self.outputs if it.is_cuda}:
                    torch.cuda.current_stream(device).synchronize()
                self.finish = ()
        return True

    def has_ended(self) -> bool:
        return all(request.test() for request in self.requests)

    def is_completed(self) -> bool:
        if not self.has_ended():
            return False
        # This fills the outputs.
        self.exception()
        return True

    def exception(self) -> RuntimeError | None:
        try:
            if self.has_ended():
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.has_ended() and self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def value(self) -> list[torch.Tensor]:
        """PyTorch aborts if a future's callback raises `SystemExit`, which is how a daemon thread hears of the exit."""
        try:
            return self.result()
        except SystemExit:
            raise RuntimeError(
                "the process exited before the operation had ended"
            ) from None

    def synchronize(self) -> None:
        """The outputs are complete for every stream once `wait` has returned."""

    def get_future(self) -> Any:
        if self.future is None:
            # An exception reaches C++, and so `backward`, only if a callback of `then` raises it.
            ended: Any = torch.futures.Future()
            self.future = ended.then(lambda _: self.value())
            if isinstance(threading.current_thread(), Watcher):
                # A callback may wait for this future, as PowerSGD's hook does. No other thread would complete it.
                ended.set_result(None)
            else:
                self.after(list(self.requests), lambda: ended.set_result(None))
        return self.future

    def after(self, requests: list[Request[Any]], then: Callable[[], object]) -> None:
        while requests and requests[-1].test():
            requests.pop()
        if requests:
            requests.pop().add_done_callback(lambda _: self.after(requests, then))
        else:
            then()
