"""The sends and receives of a process group."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._errors import InvalidInputError, TimedOutError
from .._native import Group, Request
from ._work import Work

# A wait looks this often whether its group has failed, as the peer may then never come.
CHECK_PERIOD = 0.25


class Message(Work):
    """Its timeout counts from the wait, as a receive is often posted long before that."""

    def __init__(
        self,
        request: Request[Any],
        tensor: torch.Tensor,
        finish: Sequence[Callable[[], object]],
        what: str,
        group: Group,
        timeout: float,
        unawaited: dict[int, Request[Any]] | None = None,
    ) -> None:
        self.what, self.group, self.default_timeout = what, group, timeout
        self.nbytes, self.unawaited = tensor.nbytes, unawaited
        self.source: int | None = None
        super().__init__([request], [tensor], finish)

    def wait_for(self, request: Request[Any], seconds: float | None) -> None:
        seconds = self.default_timeout if seconds is None else seconds
        deadline = time.monotonic() + seconds
        if self.unawaited:
            self.unawaited.pop(id(request), None)
        while True:
            try:
                status = request.wait(
                    max(0, min(CHECK_PERIOD, deadline - time.monotonic()))
                )
                break
            except TimedOutError:
                if time.monotonic() >= deadline:
                    text = f"{self.what} did not complete within {seconds:g} s"
                    raise TimedOutError(text) from None
            self.group.check()
        if status is not None:
            # A send's data word is its rank in the group.
            self.source = status.data
            if status.nbytes != self.nbytes:
                text = f"{self.what} got {status.nbytes} bytes for a tensor of {self.nbytes}"
                raise InvalidInputError(text)

    def source_rank(self) -> int | None:
        self.wait()
        return self.source

    _source_rank = source_rank
