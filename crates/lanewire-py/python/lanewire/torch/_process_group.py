"""PyTorch's operations, as calls on a Lanewire group."""

import functools
import hashlib
import warnings
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist

from .._errors import Error
from .._native import Group, Job, Request
from ._calls import (
    Call,
    Tensors,
    collective,
    counts_of_splits,
    listed,
    only,
    operation_of,
    timeout_of,
)
from ._messages import Message
from ._tensors import (
    Finish,
    borrow,
    counts_of,
    is_usable,
    list_to_read,
    list_to_write,
    to_read,
    to_write,
)
from ._work import Work, translated, translated_errors


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """All process groups under a default group of Lanewire's share its job, and so one worker."""

    supports_coalescing = supports_splitting = False
    live: ClassVar["weakref.WeakValueDictionary[int, ProcessGroup]"] = (
        weakref.WeakValueDictionary()
    )

    def __init__(
        self, job: Job, group: Group, name: str, timeout: float, owns_job: bool
    ) -> None:
        super().__init__(group.rank, group.size)
        self.job, self.group, self.timeout, self.owns_job = (
            job,
            group,
            timeout,
            owns_job,
        )
        self.names = [name, "undefined"]
        # The collectives that were left to run.
        self.unfinished: list[Sequence[Request[None]]] = []
        # The collectives that have yet to copy their results.
        self.copying: weakref.WeakValueDictionary[int, Work] = (
            weakref.WeakValueDictionary()
        )
        # The receives that nobody has waited for. Dropping one would cancel it.
        self.unawaited: dict[int, Request[Any]] = {}
        self.prune_at = 0
        # Messages have the group's digest in their channel and the high half of their tag.
        digest = hashlib.blake2s(f"{name} {group.id}".encode(), digest_size=6).digest()
        self.channel, self.tag_base = (
            int.from_bytes(digest[:2]),
            int.from_bytes(digest[2:]) << 32,
        )
        self.live[id(self)] = self

    @classmethod
    def sharing(cls, job: Job) -> list["ProcessGroup"]:
        return [group for group in cls.live.values() if group.job is job]

    def refuse(self, error: BaseException) -> NoReturn:
        """Otherwise this rank's next collective would be matched with the others' current one."""
        self.group.refuse(str(error))
        raise translated(error) if isinstance(error, Error) else error

    def track(self, work: Work) -> Work:
        while self.unfinished and all(request.test() for request in self.unfinished[0]):
            del self.unfinished[0]
        self.unfinished.append(work.requests)
        if work.finish:
            self.copying[id(work)] = work
        return work

    def getBackendName(self) -> str:
        return "lanewire"

    name = _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self.names[0]

    def setGroupName(self, name: str) -> None:
        self.names[0] = name

    def getGroupDesc(self) -> str:
        return self.names[1]

    def setGroupDesc(self, description: str) -> None:
        self.names[1] = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        if device.type not in ("cpu", "cuda"):
            raise RuntimeError(f"the lanewire backend has no tensors on {device}")
        return self

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout.total_seconds()

    def timeout_as_delta(self) -> timedelta:
        return timedelta(seconds=self.timeout)

    def abort(self) -> None:
        self.group.refuse("it has aborted the process group")
        for requests in self.unfinished:
            for request in requests:
                request.cancel()

    def shutdown(self) -> None:
        """The other ranks may still need this one's part in a collective that nobody has waited for."""
        while self.unfinished:
            for request in self.unfinished.pop():
                self.job.wait_any([request])
        try:
            if self.owns_job:
                self.job.close()
        except Error as error:
            warnings.warn(f"lanewire: {error}", RuntimeWarning, stacklevel=3)

    @collective(0)
    def barrier(self, call: Call) -> Tensors:
        """As under Gloo, it ends after this group's earlier collectives."""
        call.start(self.group.start_barrier)
        earlier = [request for requests in self.unfinished for request in requests]
        call.requests += [request for request in earlier if not request.test()]
        call.finish += [work.wait for work in self.copying.values() if work.finish]
        return []

    @collective(1)
    def broadcast(self, call: Call, tensors: Tensors) -> Tensors:
        tensors, root = listed(tensors), call.root()
        first = getattr(call.options, "rootTensor", 0)
        source = tensors[first]
        held = to_read(source) if root == self.rank() else to_write(source, call.finish)
        call.start(self.group.start_broadcast, held, root)
        call.finish += [
            functools.partial(other.copy_, source)
            for other in tensors
            if other is not source
        ]
        return tensors

    def allreduce(self, tensors: Any, opts: Any = None, **named: Any) -> Any:
        """A blocking call on one plain tensor needs no request, which halves the time of a short one."""
        if (
            type(opts) is not dist.AllreduceOptions
            or opts.asyncOp
            or type(tensors) is not list
            or len(tensors) != 1
            or not is_usable(tensors[0])
        ):
            return self.start_allreduce(tensors, opts=opts, **named)
        try:
            held, timeout = borrow(tensors[0]), timeout_of(opts, self.timeout)
            self.group.allreduce(held, operation_of(opts), timeout=timeout)
        except BaseException as error:  # noqa: BLE001
            self.refuse(error)
        return Work((), tensors)

    @collective(1)
    def start_allreduce(self, call: Call, tensors: Tensors) -> Tensors:
        (tensor,) = tensors = only(listed(tensors))
        if tensor.is_sparse:
            self.allreduce_sparse(call, tensor)
        else:
            call.start(
                self.group.start_allreduce,
                to_write(tensor, call.finish),
                call.operation(),
            )
        return tensors

    def allreduce_sparse(self, call: Call, tensor: torch.Tensor) -> None:
        """It blocks until it knows each rank's number of entries."""
        if call.operation() != "sum":
            raise ValueError("sparse tensors can only be summed")
        own = tensor.detach().coalesce()
        shape = [own.sparse_dim(), *own.shape]
        heads = torch.empty(self.size(), 1 + len(shape), dtype=torch.int64)
        head = torch.tensor([len(own.values()), *shape])
        self.group.allgather(to_read(head), to_write(heads, []), timeout=call.timeout)
        if (heads[:, 1:] != head[1:]).any():
            raise ValueError("the ranks' sparse tensors have different shapes")
        entries, parts = heads[:, 0].tolist(), []
        for part in (own.indices().t(), own.values()):
            parts.append(part.new_empty(sum(entries), *part.shape[1:]))
            counts = counts_of_splits(part, entries)
            call.start(
                self.group.start_allgather,
                to_read(part),
                to_write(parts[-1], []),
                counts=counts,
            )

        def add() -> None:
            whole = torch.sparse_coo_tensor(
                parts[0].t(), parts[1], own.shape, check_invariants=True
            )
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(whole.clone().coalesce())

        call.finish.append(add)

    @collective(1)
    def allreduce_coalesced(self, call: Call, tensors: Tensors) -> Tensors:
        for tensor in tensors:
            call.start(
                self.group.start_allreduce,
                to_write(tensor, call.finish),
                call.operation(),
            )
        return tensors

    @collective(1)
    def reduce(self, call: Call, tensors: Tensors) -> Tensors:
        (tensor,) = only(listed(tensors))
        call.start(
            self.group.start_reduce,
            to_write(tensor, call.finish),
            call.operation(),
            call.root(),
        )
        return [tensor]

    @collective(2)
    def allgather(self, call: Call, lists: list[Tensors], tensors: Tensors) -> Tensors:
        (outputs,), (tensor,) = (
            only([lists] if isinstance(tensors, torch.Tensor) else lists),
            only(listed(tensors)),
        )
        output = list_to_write(outputs, call.finish)
        call.start(
            self.group.start_allgather,
            to_read(tensor),
            output,
            counts=counts_of(outputs),
        )
        return outputs

    @collective(2)
    def allgather_coalesced(
        self, call: Call, lists: list[Tensors], tensors: Tensors
    ) -> Tensors:
        """`lists` has a list for each rank."""
        for outputs in lists:
            if [output.shape for output in outputs] != [
                tensor.shape for tensor in tensors
            ]:
                raise ValueError(
                    "each rank's outputs must have the shapes of the inputs"
                )
        for number, tensor in enumerate(tensors):
            output = list_to_write([outputs[number] for outputs in lists], call.finish)
            call.start(self.group.start_allgather, to_read(tensor), output)
        return [output for outputs in lists for output in outputs]

    @collective(2)
    def all_gather_single_coalesced(
        self, call: Call, outputs: Tensors, tensors: Tensors
    ) -> Tensors:
        for output, tensor in zip(listed(outputs), listed(tensors), strict=True):
            call.start(
                self.group.start_allgather,
                to_read(tensor),
                to_write(output, call.finish),
            )
        return listed(outputs)

    @collective(2)
    def reduce_scatter_single_coalesced(
        self, call: Call, outputs: Tensors, tensors: Tensors
    ) -> Tensors:
        for output, tensor in zip(listed(outputs), listed(tensors), strict=True):
            held = to_read(tensor), to_write(output, call.finish)
            call.start(self.group.start_reduce_scatter, *held, call.operation())
        return listed(outputs)

    @collective(2)
    def reduce_scatter(
        self, call: Call, outputs: Tensors, lists: list[Tensors]
    ) -> Tensors:
        lists = [lists] if isinstance(outputs, torch.Tensor) else lists
        for output, tensors in zip(listed(outputs), lists, strict=True):
            held = list_to_read(tensors), to_write(output, call.finish)
            call.start(
                self.group.start_reduce_scatter,
                *held,
                call.operation(),
                counts=counts_of(tensors),
            )
        return listed(outputs)

    @collective(2)
    def gather(self, call: Call, lists: list[Tensors], tensors: Tensors) -> Tensors:
        (tensor,), outputs = only(tensors), self.list_of_root(call, lists, tensors)
        output = list_to_write(outputs, call.finish) if outputs else None
        call.start(self.group.start_gather, to_read(tensor), output, call.root())
        return outputs

    @collective(2)
    def gather_single(
        self, call: Call, output: torch.Tensor, tensor: torch.Tensor
    ) -> Tensors:
        held = to_write(output, call.finish) if call.root() == self.rank() else None
        call.start(self.group.start_gather, to_read(tensor), held, call.root())
        return [output]

    @collective(2)
    def scatter(self, call: Call, outputs: Tensors, lists: list[Tensors]) -> Tensors:
        (output,), tensors = only(outputs), self.list_of_root(call, lists, outputs)
        held = list_to_read(tensors) if tensors else None, to_write(output, call.finish)
        call.start(self.group.start_scatter, *held, call.root())
        return outputs

    def list_of_root(self, call: Call, lists: list[Tensors], own: Tensors) -> Tensors:
        if call.root() != self.rank():
            return []
        (tensors,) = only(lists)
        if counts_of(tensors) != counts_of(own) * self.size():
            raise ValueError(
                f"the root needs {self.size()} tensors of {own[0].numel()} elements, and has {counts_of(tensors)}"
            )
        return tensors

    @collective(2)
    def alltoall(self, call: Call, outputs: Tensors, tensors: Tensors) -> Tensors:
        call.start(
            self.group.start_all_to_all,
            list_to_read(tensors),
            list_to_write(outputs, call.finish),
            input_counts=counts_of(tensors),
            output_counts=counts_of(outputs),
        )
        return outputs

    @collective(4)
    def all_to_all_single(
        self,
        call: Call,
        output: torch.Tensor,
        tensor: torch.Tensor,
        output_splits: list[int],
        splits: list[int],
    ) -> Tensors:
        call.start(
            self.group.start_all_to_all,
            to_read(tensor),
            to_write(output, call.finish),
            input_counts=counts_of_splits(tensor, splits),
            output_counts=counts_of_splits(output, output_splits),
        )
        return [output]

    # PyTorch has each under two names, and the coalesced ones take single tensors too.
    all_gather_single = _allgather_base = allgather_into_tensor_coalesced = (
        all_gather_single_coalesced
    )
    reduce_scatter_single = _reduce_scatter_base = reduce_scatter_tensor_coalesced = (
        reduce_scatter_single_coalesced
    )
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single

    def tag_of(self, tag: int) -> int:
        return self.tag_base | tag & 0xFFFF_FFFF

    def send(self, tensors: Tensors, rank: int, tag: int = 0) -> Work:
        (tensor,) = only(tensors)
        with translated_errors():
            peer, held = self.group.peer(rank), to_read(tensor)
            request = self.job.start_send(
                peer, self.tag_of(tag), held, channel=self.channel, data=self.rank()
            )
        return Message(
            request,
            tensor,
            [],
            f"a send to rank {rank} with tag {tag}",
            self.group,
            self.timeout,
        )

    def recv(self, tensors: Tensors, rank: int | None, tag: int = 0) -> Work:
        finish: Finish = []
        (tensor,) = only(tensors)
        with translated_errors():
            source, held = (
                None if rank is None else self.group.peer(rank),
                to_write(tensor, finish),
            )
            request = self.job.start_recv(
                self.tag_of(tag), held, source=source, channel=self.channel
            )
        what = f"a receive from {'any rank' if rank is None else f'rank {rank}'} with tag {tag}"
        self.keep(request)
        return Message(
            request, tensor, finish, what, self.group, self.timeout, self.unawaited
        )

    def keep(self, receive: Request[Any]) -> None:
        if len(self.unawaited) > self.prune_at:
            for key, request in list(self.unawaited.items()):
                if request.test():
                    self.unawaited.pop(key, None)
            self.prune_at = 2 * len(self.unawaited)
        self.unawaited[id(receive)] = receive

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)
