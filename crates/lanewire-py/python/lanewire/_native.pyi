from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from types import GenericAlias, TracebackType
from typing import (
    Any,
    ClassVar,
    Literal,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    final,
)

from typing_extensions import Buffer, disjoint_base

from ._errors import Error

__all__ = [
    "Address",
    "Borrowed",
    "BufferPool",
    "Claim",
    "Context",
    "Counter",
    "Endpoint",
    "Grid",
    "Group",
    "Halo",
    "Job",
    "Key",
    "LaneChange",
    "LargeMessage",
    "Message",
    "PeerEvent",
    "PeerEvents",
    "Plan",
    "Queue",
    "Region",
    "Remote",
    "Reply",
    "Request",
    "Status",
    "Torus",
    "Worker",
    "__version__",
    "close_all",
    "command",
    "descriptors",
    "finish",
    "idle_stream",
    "leave_open_at_exit",
    "memory_of",
    "run_handlers",
    "turn",
    "unpickle_endpoint",
    "watch",
]
__version__: str

class _DLPack(Protocol):
    def __dlpack_device__(self) -> object: ...

_Buffer: TypeAlias = Buffer | _DLPack | Borrowed
_AddressForm: TypeAlias = Address | str | Buffer
_Payload: TypeAlias = _Buffer | Sequence[_Buffer] | None
_Peer: TypeAlias = Endpoint | int
_Level: TypeAlias = Literal["local", "delivered", "matched"]
_Operation: TypeAlias = Literal[
    "sum",
    "average",
    "product",
    "min",
    "max",
    "and",
    "or",
    "xor",
    "logical_and",
    "logical_or",
    "logical_xor",
    "replace",
    "keep",
]
_Side: TypeAlias = Literal["low", "high"]
_Number = TypeVar("_Number", int, float)
_Result_co = TypeVar("_Result_co", covariant=True)

class _RdmaWork(TypedDict):
    posts: int
    inline_posts: int
    doorbells: int
    completions: int
    copied: int
    written: int
    read: int
    registrations: int
    refused_registrations: int
    windows: int
    atomics: int
    queue_pairs: int

class _LaneStats(TypedDict):
    name: str
    peer: Endpoint | None
    messages_sent: int
    bytes_sent: int
    messages_received: int
    bytes_received: int
    rendezvous: int
    single_copies: int
    reconnects: int
    wire_sent: int
    wire_received: int
    lost_packets: int
    failures: int
    is_up: bool
    mtu: int | None
    rdma: _RdmaWork | None

class _Stats(TypedDict):
    lanes: list[_LaneStats]
    posted_receives: int
    unmatched_messages: int
    unmatched_bytes: int
    strangers: int
    drops: dict[str, int]

@final
class Context:
    def __new__(cls, **settings: str | float | Sequence[str] | None) -> Self: ...
    def worker(self) -> Worker: ...
    def allocate(self, nbytes: int) -> Region: ...
    def message_buffer(self, nbytes: int) -> memoryview: ...
    def register(self, buffer: _Buffer) -> Region: ...
    def counter(self) -> Counter: ...
    @property
    def resource_names(self) -> list[str]: ...
    @property
    def settings(self) -> dict[str, str]: ...

@disjoint_base
class Worker:
    @property
    def address(self) -> Address: ...
    @property
    def context(self) -> Context: ...
    def connect(self, address: _AddressForm) -> Endpoint: ...
    def listen(self, host_and_port: str) -> int: ...
    def stop_listening(self, port: int) -> None: ...
    def dial(self, host_and_port: str, *, timeout: float | None = None) -> Endpoint: ...
    def start_dial(
        self, host_and_port: str, *, timeout: float | None = None
    ) -> Request[Endpoint]: ...
    def accept(self, *, timeout: float | None = None) -> Endpoint: ...
    def start_accept(self, *, timeout: float | None = None) -> Request[Endpoint]: ...
    def wait_connected(self, peer: _Peer, *, timeout: float | None = None) -> None: ...
    def start_wait_connected(
        self, peer: _Peer, *, timeout: float | None = None
    ) -> Request[None]: ...
    def disconnect(self, peer: _Peer) -> None: ...
    def start_disconnect(self, peer: _Peer) -> Request[None]: ...
    def abort(self, peer: _Peer) -> None: ...
    def peer_addr(self, peer: _Peer) -> tuple[str, int] | None: ...
    def peer_events(self) -> PeerEvents: ...
    def send(
        self,
        peer: _Peer,
        tag: int,
        buffer: _Buffer | Sequence[_Buffer],
        *,
        channel: int = 0,
        data: int | None = None,
        level: _Level = "local",
        timeout: float | None = None,
    ) -> None: ...
    def start_send(
        self,
        peer: _Peer,
        tag: int,
        buffer: _Buffer | Sequence[_Buffer],
        *,
        channel: int = 0,
        data: int | None = None,
        level: _Level = "local",
        timeout: float | None = None,
    ) -> Request[None]: ...
    def recv(
        self,
        tag: int | None,
        buffer: _Buffer,
        *,
        source: _Peer | None = None,
        mask: int | None = None,
        channel: int = 0,
        timeout: float | None = None,
    ) -> Status: ...
    def start_recv(
        self,
        tag: int | None,
        buffer: _Buffer,
        *,
        source: _Peer | None = None,
        mask: int | None = None,
        channel: int = 0,
        timeout: float | None = None,
    ) -> Request[Status]: ...
    def send_object(
        self,
        peer: _Peer,
        tag: int,
        value: object,
        *,
        channel: int = 0,
        level: _Level = "local",
        timeout: float | None = None,
    ) -> None: ...
    def start_send_object(
        self,
        peer: _Peer,
        tag: int,
        value: object,
        *,
        channel: int = 0,
        level: _Level = "local",
        timeout: float | None = None,
    ) -> Request[None]: ...
    def recv_object(
        self,
        tag: int | None,
        *,
        source: _Peer | None = None,
        mask: int | None = None,
        channel: int = 0,
        with_status: bool = False,
        timeout: float | None = None,
    ) -> Any: ...
    def start_recv_object(
        self,
        tag: int | None,
        *,
        source: _Peer | None = None,
        mask: int | None = None,
        channel: int = 0,
        with_status: bool = False,
        timeout: float | None = None,
    ) -> Request[Any]: ...
    def join_group(self, *, timeout: float | None = None) -> Group: ...
    def start_join_group(self, *, timeout: float | None = None) -> Request[Group]: ...
    def recv_payload(
        self,
        tag: int | None,
        *,
        source: _Peer | None = None,
        mask: int | None = None,
        channel: int = 0,
        timeout: float | None = None,
    ) -> tuple[Status, memoryview]: ...
    def start_recv_payload(
        self,
        tag: int | None,
        *,
        source: _Peer | None = None,
        mask: int | None = None,
        channel: int = 0,
        timeout: float | None = None,
    ) -> Request[tuple[Status, memoryview]]: ...
    def probe(
        self,
        tag: int | None,
        *,
        source: _Peer | None = None,
        mask: int | None = None,
        channel: int = 0,
        timeout: float | None = None,
    ) -> Status: ...
    def start_probe(
        self,
        tag: int | None,
        *,
        source: _Peer | None = None,
        mask: int | None = None,
        channel: int = 0,
        timeout: float | None = None,
    ) -> Request[Status]: ...
    def try_probe(
        self,
        tag: int | None,
        *,
        source: _Peer | None = None,
        mask: int | None = None,
        channel: int = 0,
    ) -> Status | None: ...
    def claim(
        self,
        tag: int | None,
        *,
        source: _Peer | None = None,
        mask: int | None = None,
        channel: int = 0,
        timeout: float | None = None,
    ) -> Claim: ...
    def start_claim(
        self,
        tag: int | None,
        *,
        source: _Peer | None = None,
        mask: int | None = None,
        channel: int = 0,
        timeout: float | None = None,
    ) -> Request[Claim]: ...
    def try_claim(
        self,
        tag: int | None,
        *,
        source: _Peer | None = None,
        mask: int | None = None,
        channel: int = 0,
    ) -> Claim | None: ...
    def recv_claimed(self, claim: Claim, buffer: _Buffer) -> Status: ...
    def start_recv_claimed(self, claim: Claim, buffer: _Buffer) -> Request[Status]: ...
    def send_active(
        self,
        peer: _Peer,
        handler: int,
        payload: _Payload = None,
        *,
        args: Sequence[int] = (),
        level: _Level = "local",
        timeout: float | None = None,
    ) -> None: ...
    def start_send_active(
        self,
        peer: _Peer,
        handler: int,
        payload: _Payload = None,
        *,
        args: Sequence[int] = (),
        level: _Level = "local",
        timeout: float | None = None,
    ) -> Request[None]: ...
    def call(
        self,
        peer: _Peer,
        handler: int,
        payload: _Payload = None,
        *,
        args: Sequence[int] = (),
        timeout: float | None = None,
    ) -> Reply: ...
    def start_call(
        self,
        peer: _Peer,
        handler: int,
        payload: _Payload = None,
        *,
        args: Sequence[int] = (),
        timeout: float | None = None,
    ) -> Request[Reply]: ...
    def put(
        self, remote: Remote, buffer: _Buffer, *, timeout: float | None = None
    ) -> None: ...
    def start_put(
        self, remote: Remote, buffer: _Buffer, *, timeout: float | None = None
    ) -> Request[None]: ...
    def get(
        self, remote: Remote, buffer: _Buffer, *, timeout: float | None = None
    ) -> None: ...
    def start_get(
        self, remote: Remote, buffer: _Buffer, *, timeout: float | None = None
    ) -> Request[None]: ...
    def fetch(
        self,
        remote: Remote,
        operation: _Operation,
        operand: _Number,
        *,
        dtype: object = None,
        timeout: float | None = None,
    ) -> _Number: ...
    def start_fetch(
        self,
        remote: Remote,
        operation: _Operation,
        operand: _Number,
        *,
        dtype: object = None,
        timeout: float | None = None,
    ) -> Request[_Number]: ...
    def compare_swap(
        self,
        remote: Remote,
        expected: _Number,
        new: _Number,
        *,
        dtype: object = None,
        timeout: float | None = None,
    ) -> _Number: ...
    def start_compare_swap(
        self,
        remote: Remote,
        expected: _Number,
        new: _Number,
        *,
        dtype: object = None,
        timeout: float | None = None,
    ) -> Request[_Number]: ...
    def accumulate(
        self,
        remote: Remote,
        operation: _Operation,
        operands: _Buffer,
        *,
        timeout: float | None = None,
    ) -> None: ...
    def start_accumulate(
        self,
        remote: Remote,
        operation: _Operation,
        operands: _Buffer,
        *,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def flush(self, peer: _Peer, *, timeout: float | None = None) -> None: ...
    def start_flush(
        self, peer: _Peer, *, timeout: float | None = None
    ) -> Request[None]: ...
    def wait_counter(
        self,
        counter: Counter,
        value: int,
        *,
        source: _Peer | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_wait_counter(
        self,
        counter: Counter,
        value: int,
        *,
        source: _Peer | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def serve(self, timeout: float | None = None) -> None: ...
    def start_serve(self) -> Request[None]: ...
    def fence(self, peer: _Peer) -> None: ...
    def plan(self) -> Plan: ...
    def wait_any(
        self, requests: Sequence[Request[object]], timeout: float | None = None
    ) -> int | None: ...
    def on_message(
        self, handler: int, function: Callable[[Message], object]
    ) -> None: ...
    def on_large_message(
        self, handler: int, function: Callable[[LargeMessage], _Buffer | None]
    ) -> None: ...
    def on_error(self, function: Callable[[Error], object]) -> None: ...
    def on_close(self, function: Callable[[Endpoint], object]) -> None: ...
    def on_lane_change(self, function: Callable[[LaneChange], object]) -> None: ...
    def progress(self) -> None: ...
    def explain(self, peer: _Peer) -> str: ...
    def stats(self) -> _Stats: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Request(Coroutine[Any, Any, _Result_co]):
    def wait(self, timeout: float | None = None) -> _Result_co: ...
    def test(self) -> bool: ...
    def cancel(self) -> None: ...
    def add_done_callback(self, callback: Callable[[Self], object]) -> None: ...
    def __await__(self) -> Generator[Any, None, _Result_co]: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Any: ...
    def send(self, value: Any, /) -> Any: ...
    def throw(
        self,
        exception: type[BaseException] | BaseException,
        value: object = None,
        traceback: TracebackType | None = None,
        /,
    ) -> Any: ...
    def close(self) -> None: ...
    @classmethod
    def __class_getitem__(cls, item: Any, /) -> GenericAlias: ...

@final
class Job(Worker):
    @staticmethod
    def from_env(context: Context | None = None) -> Job: ...
    @staticmethod
    def from_allgather(
        allgather: Callable[[bytes], _Buffer | Sequence[_Buffer]],
        context: Context | None = None,
    ) -> Job: ...
    @staticmethod
    def from_store(
        store: Any,
        rank: int,
        size: int,
        context: Context | None = None,
        *,
        timeout: float | None = None,
    ) -> Job: ...
    @staticmethod
    def from_addresses(worker: Worker, addresses: Sequence[_AddressForm]) -> Job: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def add_worker(self) -> Job: ...
    def peer(self, rank: int) -> Endpoint: ...
    def rank_of(self, peer: Endpoint) -> int | None: ...
    def world(self) -> Group: ...

@disjoint_base
class Group:
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def peers(self) -> list[Endpoint]: ...
    @property
    def ranks_in_job(self) -> list[int] | None: ...
    @property
    def id(self) -> int: ...
    def peer(self, rank: int) -> Endpoint: ...
    def check(self) -> None: ...
    def refuse(self, reason: str) -> None: ...
    def split(
        self, colour: int, order: int = 0, *, timeout: float | None = None
    ) -> Group: ...
    def start_split(
        self, colour: int, order: int = 0, *, timeout: float | None = None
    ) -> Request[Group]: ...
    def torus(self, grid: Grid, *, timeout: float | None = None) -> Torus: ...
    def start_torus(
        self, grid: Grid, *, timeout: float | None = None
    ) -> Request[Torus]: ...
    def barrier(self, *, timeout: float | None = None) -> None: ...
    def start_barrier(self, *, timeout: float | None = None) -> Request[None]: ...
    def broadcast(
        self, values: _Buffer, root: int = 0, *, timeout: float | None = None
    ) -> None: ...
    def start_broadcast(
        self, values: _Buffer, root: int = 0, *, timeout: float | None = None
    ) -> Request[None]: ...
    def reduce(
        self,
        values: _Buffer,
        operation: _Operation = "sum",
        root: int = 0,
        *,
        output: _Buffer | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_reduce(
        self,
        values: _Buffer,
        operation: _Operation = "sum",
        root: int = 0,
        *,
        output: _Buffer | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def allreduce(
        self,
        values: _Buffer,
        operation: _Operation = "sum",
        *,
        output: _Buffer | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_allreduce(
        self,
        values: _Buffer,
        operation: _Operation = "sum",
        *,
        output: _Buffer | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def scan(
        self,
        values: _Buffer,
        operation: _Operation = "sum",
        *,
        exclusive: bool = False,
        output: _Buffer | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_scan(
        self,
        values: _Buffer,
        operation: _Operation = "sum",
        *,
        exclusive: bool = False,
        output: _Buffer | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def reduce_scatter(
        self,
        input: _Buffer,
        output: _Buffer,
        operation: _Operation = "sum",
        *,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_reduce_scatter(
        self,
        input: _Buffer,
        output: _Buffer,
        operation: _Operation = "sum",
        *,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def gather(
        self,
        own: _Buffer,
        output: _Buffer | None = None,
        root: int = 0,
        *,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_gather(
        self,
        own: _Buffer,
        output: _Buffer | None = None,
        root: int = 0,
        *,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def scatter(
        self,
        input: _Buffer | None,
        own: _Buffer,
        root: int = 0,
        *,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_scatter(
        self,
        input: _Buffer | None,
        own: _Buffer,
        root: int = 0,
        *,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def subgroup(
        self, ranks: Sequence[int], *, timeout: float | None = None
    ) -> Group: ...
    def start_subgroup(
        self, ranks: Sequence[int], *, timeout: float | None = None
    ) -> Request[Group]: ...
    def shrink(self, *, timeout: float | None = None) -> Group: ...
    def start_shrink(self, *, timeout: float | None = None) -> Request[Group]: ...
    def admit(
        self, addresses: Sequence[_AddressForm], *, timeout: float | None = None
    ) -> Group: ...
    def start_admit(
        self, addresses: Sequence[_AddressForm], *, timeout: float | None = None
    ) -> Request[Group]: ...
    def broadcast_object(
        self, value: object = None, root: int = 0, *, timeout: float | None = None
    ) -> Any: ...
    def gather_objects(
        self, value: object, root: int = 0, *, timeout: float | None = None
    ) -> list[Any] | None: ...
    def allgather_objects(
        self, value: object, *, timeout: float | None = None
    ) -> list[Any]: ...
    def scatter_objects(
        self,
        values: Sequence[object] | None = None,
        root: int = 0,
        *,
        timeout: float | None = None,
    ) -> Any: ...
    def allgather(
        self,
        own: _Buffer,
        output: _Buffer,
        *,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_allgather(
        self,
        own: _Buffer,
        output: _Buffer,
        *,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...
    def all_to_all(
        self,
        input: _Buffer,
        output: _Buffer,
        *,
        input_counts: Sequence[int] | None = None,
        output_counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def start_all_to_all(
        self,
        input: _Buffer,
        output: _Buffer,
        *,
        input_counts: Sequence[int] | None = None,
        output_counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> Request[None]: ...

@final
class Grid:
    def __new__(cls, extents: Sequence[int], periodic: Sequence[bool]) -> Self: ...
    @staticmethod
    def balanced(size: int, periodic: Sequence[bool]) -> Grid: ...
    @property
    def extents(self) -> tuple[int, ...]: ...
    @property
    def periodic(self) -> tuple[bool, ...]: ...
    @property
    def size(self) -> int: ...
    def coordinates(self, rank: int) -> tuple[int, ...]: ...
    def rank_at(self, coordinates: Sequence[int]) -> int | None: ...
    def neighbour(self, rank: int, dimension: int, side: _Side) -> int | None: ...
    def __eq__(self, other: object, /) -> bool: ...
    __hash__: ClassVar[None]  # type: ignore[assignment]

@final
class Torus(Group):
    @property
    def grid(self) -> Grid: ...
    @property
    def coordinates(self) -> tuple[int, ...]: ...
    def neighbour(self, dimension: int, side: _Side) -> int | None: ...
    def halo(
        self, like: _Buffer, depth: int = 1, *, timeout: float | None = None
    ) -> Halo: ...
    def start_halo(
        self, like: _Buffer, depth: int = 1, *, timeout: float | None = None
    ) -> Request[Halo]: ...

@final
class Halo:
    def exchange(self, array: _Buffer, *, timeout: float | None = None) -> None: ...
    def start_exchange(
        self, array: _Buffer, *, timeout: float | None = None
    ) -> Request[None]: ...

@final
class Plan:
    def queue(self) -> Queue: ...
    def run(self) -> None: ...
    def start_run(self) -> Request[None]: ...

@final
class Queue:
    def put(
        self, remote: Remote, buffer: _Buffer, *, timeout: float | None = None
    ) -> None: ...
    def get(
        self, remote: Remote, buffer: _Buffer, *, timeout: float | None = None
    ) -> None: ...
    def accumulate(
        self,
        remote: Remote,
        operation: _Operation,
        operands: _Buffer,
        *,
        timeout: float | None = None,
    ) -> None: ...
    def fetch(
        self,
        remote: Remote,
        operation: _Operation,
        operands: _Buffer,
        results: _Buffer,
        *,
        timeout: float | None = None,
    ) -> None: ...
    def compare_swap(
        self,
        remote: Remote,
        operands: _Buffer,
        results: _Buffer,
        *,
        timeout: float | None = None,
    ) -> None: ...
    def send(
        self,
        peer: _Peer,
        tag: int,
        buffer: _Buffer,
        *,
        channel: int = 0,
        data: int | None = None,
        level: _Level = "local",
        timeout: float | None = None,
    ) -> None: ...
    def recv(
        self,
        tag: int | None,
        buffer: _Buffer,
        *,
        source: _Peer | None = None,
        mask: int | None = None,
        channel: int = 0,
        timeout: float | None = None,
    ) -> None: ...
    def wait_counter(
        self,
        counter: Counter,
        value: int,
        *,
        each_run: bool = False,
        source: _Peer | None = None,
        timeout: float | None = None,
    ) -> None: ...

@final
class Claim:
    @property
    def status(self) -> Status: ...
    def release(self) -> None: ...

@final
class LargeMessage:
    @property
    def source(self) -> Endpoint: ...
    @property
    def args(self) -> tuple[int, ...]: ...
    @property
    def nbytes(self) -> int: ...
    def refuse(self) -> None: ...

@final
class Message:
    @property
    def source(self) -> Endpoint: ...
    @property
    def args(self) -> tuple[int, ...]: ...
    @property
    def payload(self) -> memoryview: ...
    @property
    def buffer(self) -> Any: ...
    @property
    def expects_reply(self) -> bool: ...
    @property
    def deadline(self) -> float | None: ...
    @property
    def is_cancelled(self) -> bool: ...
    def wait_cancelled(self) -> None: ...
    def start_wait_cancelled(self) -> Request[None]: ...
    def reply(self, payload: _Payload = None, *, args: Sequence[int] = ()) -> None: ...
    def start_reply(
        self, payload: _Payload = None, *, args: Sequence[int] = ()
    ) -> Request[None]: ...
    def defer(self) -> None: ...

@final
class Reply:
    @property
    def args(self) -> tuple[int, ...]: ...
    @property
    def payload(self) -> memoryview: ...

@final
class Region:
    @property
    def nbytes(self) -> int: ...
    @property
    def memory(self) -> memoryview: ...
    def key(
        self,
        offset: int = 0,
        nbytes: int | None = None,
        *,
        read: bool | None = None,
        write: bool | None = None,
        atomic: bool | None = None,
        adapter_atomic: bool | None = None,
    ) -> Key: ...
    def revoke(self, key: Key) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Counter:
    @property
    def key(self) -> Key: ...
    @property
    def value(self) -> int: ...
    def add(self, amount: int) -> None: ...

@final
class Remote:
    def __new__(
        cls,
        peer: _Peer,
        key: Key,
        offset: int = 0,
        *,
        counter: Key | None = None,
        local_counter: Counter | None = None,
        notice: int | None = None,
        level: _Level = "delivered",
    ) -> Self: ...
    @staticmethod
    def strided(
        peer: _Peer,
        key: Key,
        offset: int,
        shape: Sequence[int],
        strides: Sequence[int],
        itemsize: int,
        *,
        counter: Key | None = None,
        local_counter: Counter | None = None,
        notice: int | None = None,
        level: _Level = "delivered",
    ) -> Remote: ...
    @staticmethod
    def pages(
        peer: _Peer,
        pages: Sequence[tuple[Key, int, int]],
        *,
        counter: Key | None = None,
        local_counter: Counter | None = None,
        notice: int | None = None,
        level: _Level = "delivered",
    ) -> Remote: ...

@final
class Address:
    def __new__(cls, form: _AddressForm, /) -> Self: ...
    def __bytes__(self) -> bytes: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Key:
    def __new__(cls, number: int, /) -> Self: ...
    def __index__(self) -> int: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Endpoint:
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Status:
    @property
    def source(self) -> Endpoint: ...
    @property
    def tag(self) -> int: ...
    @property
    def channel(self) -> int: ...
    @property
    def data(self) -> int | None: ...
    @property
    def nbytes(self) -> int: ...

@final
class LaneChange:
    @property
    def peer(self) -> Endpoint: ...
    @property
    def lane(self) -> str: ...
    @property
    def is_up(self) -> bool: ...

@final
class PeerEvent:
    @property
    def kind(self) -> Literal["connected", "closed", "lost", "lane"]: ...
    @property
    def peer(self) -> Endpoint: ...
    @property
    def error(self) -> Error | None: ...
    @property
    def lane_change(self) -> LaneChange | None: ...

@final
class PeerEvents:
    def try_next(self) -> PeerEvent | None: ...
    def wait(self, *, timeout: float | None = None) -> None: ...
    def start_wait(self, *, timeout: float | None = None) -> Request[None]: ...
    def __iter__(self) -> Iterator[PeerEvent]: ...
    def __aiter__(self) -> Self: ...
    def __anext__(self) -> Coroutine[Any, Any, PeerEvent]: ...

@final
class BufferPool:
    def __new__(cls) -> Self: ...
    def take(self, nbytes: int) -> memoryview: ...
    def trim(self) -> None: ...

def close_all() -> None: ...
def leave_open_at_exit(worker: Worker) -> None: ...
def command(
    self_command: Sequence[str], package: str, arguments: Sequence[str]
) -> int: ...
def descriptors(worker: Worker) -> list[int]: ...
def watch(worker: Worker, request: int) -> bool: ...
def turn(worker: Worker, lingers: bool) -> tuple[list[int], bool]: ...
def run_handlers(worker: Worker) -> None: ...
def finish(message: Message, has_raised: bool) -> None: ...

@final
class Borrowed:
    def __new__(
        cls,
        owner: object,
        address: int,
        nbytes: int,
        item_size: int,
        dtype: object,
        stream: int | None = None,
    ) -> Self: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def dtype(self) -> Any: ...

def idle_stream(device: int) -> int: ...
def memory_of(buffer: _Buffer) -> memoryview: ...
def unpickle_endpoint(token: int, bits: int) -> Endpoint: ...
