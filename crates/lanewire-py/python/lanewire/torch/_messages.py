"""The sends and receives of a process group."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._errors import InvalidInputError, TimedOutError
from .._native import Request
from ._work import Work


class Message(Work):
    """Its timeout counts from the wait, as a receive is often posted long before that."""

    def __init__(
        self,
        request: Request[Any],
        tensor: torch.Tensor,
        finish: Sequence[Callable[[], object]],
        what: str,
        timeout: float,
    ) -> None:
        self.what, self.timeout, self.nbytes = what, timeout, tensor.nbytes
        self.source: int | None = None
        super().__init__([request], [tensor], finish)

    def wait_for(self, request: Request[Any], seconds: float | None) -> None:
        seconds = self.timeout if seconds is None else seconds
        try:
            status = request.wait(seconds)
        except TimedOutError:
            text = f"{self.what} did not complete within {seconds:g} s"
            raise TimedOutError(text) from None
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
