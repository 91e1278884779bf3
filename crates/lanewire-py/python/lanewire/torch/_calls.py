"""How a method of a process group takes PyTorch's arguments and options, and gives its work."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._native import Request
from ._tensors import Finish
from ._work import Work

Item = TypeVar("Item")
Tensors = list[torch.Tensor]
OPERATIONS: dict[Any, Any] = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "average",
    dist.ReduceOp.PRODUCT: "product",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}


def operation_of(options: Any) -> Any:
    kind = options.reduceOp.op
    if operation := OPERATIONS.get(kind):
        return operation
    raise ValueError(f"the lanewire backend has no {kind}")


def timeout_of(options: Any, default: float) -> float:
    """PyTorch's value for no timeout is negative."""
    seconds = 0.0 if options is None else options.timeout.total_seconds()
    return seconds if seconds > 0 else default


class Call:
    """One call of a collective, which may take several of the group's."""

    __slots__ = ("finish", "options", "requests", "timeout")

    def __init__(self, options: Any, timeout: float) -> None:
        self.options, self.timeout = options, timeout_of(options, timeout)
        self.requests: list[Request[None]] = []
        self.finish: Finish = []

    def operation(self) -> Any:
        return "sum" if self.options is None else operation_of(self.options)

    def root(self) -> int:
        return 0 if self.options is None else int(self.options.rootRank)

    def start(
        self, start: Callable[..., Request[None]], *args: Any, **keywords: Any
    ) -> None:
        self.requests.append(start(*args, **keywords, timeout=self.timeout))


def collective(parameters: int) -> Callable[[Callable[..., Tensors]], Any]:
    """Makes a method of the process group from one that starts a `Call` and gives its outputs.

    PyTorch passes that many arguments, and then perhaps the options or, for a reduction, its operation.
    """

    def decorate(start: Callable[..., Tensors]) -> Any:
        @functools.wraps(start)
        def method(self: Any, *args: Any, opts: Any = None, **named: Any) -> Work:
            try:
                if len(args) > parameters:
                    *given, opts = args
                else:
                    given = list(args)
                if named or not (opts is None or hasattr(opts, "timeout")):
                    opts = options_of(opts, **named)
                call = Call(opts, self.timeout)
                outputs = start(self, call, *given)
            except BaseException as error:  # noqa: BLE001
                self.refuse(error)
            if getattr(opts, "asyncOp", True):
                started: Work = self.track(Work(call.requests, outputs, call.finish))
                return started
            work = Work((), outputs, call.finish)
            work.requests = call.requests
            work.wait()
            return work

        return method

    return decorate


def options_of(
    value: Any = None,
    op: Any = None,
    root: int | None = None,
    timeout: timedelta | None = None,
) -> Any:
    """PyTorch's process groups also take a root or an operation in place of the options."""
    options = dist.ReduceOptions()
    root, op = (
        (value, op) if isinstance(value, int) else (root, value if op is None else op)
    )
    options.rootRank = root or 0
    options.reduceOp = dist.ReduceOp.SUM if op is None else op
    options.timeout = timeout or options.timeout
    return options


def listed(tensors: Any) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def counts_of_splits(
    tensor: torch.Tensor, splits: Sequence[int] | None
) -> list[int] | None:
    """Splits count rows of the first dimension."""
    return [split * tensor.shape[1:].numel() for split in splits] if splits else None


def only(items: list[Item]) -> list[Item]:
    if len(items) != 1:
        raise ValueError(
            f"the lanewire backend takes one tensor or list for each rank, not {len(items)}"
        )
    return items
