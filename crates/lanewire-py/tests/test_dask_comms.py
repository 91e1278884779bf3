"""The Dask backend's comms. A test with the argument `scheme` also runs over tcp://, as its control."""

import asyncio
import errno
import gc
import os
import socket
import tracemalloc
from contextlib import asynccontextmanager

import numpy
import pytest
from distributed.comm import CommClosedError, connect, listen
from distributed.comm.core import FatalCommClosedError
from distributed.protocol import to_serialize
from lanewire import _native
from support import python

MIB = 1 << 20


@pytest.fixture(params=["lanewire", "lanewire without shm", "tcp"])
def scheme(request, monkeypatch):
    if "without" in request.param:
        monkeypatch.setenv("LANEWIRE_TRANSPORTS", "tcp")
    return request.param.split()[0]


@pytest.fixture(autouse=True)
def nothing_is_logged(caplog):
    yield
    gc.collect()
    records = caplog.get_records("call") + caplog.records
    assert [each for each in records if each.name in ("lanewire", "asyncio")] == []


@asynccontextmanager
async def connected(scheme, count=1):
    """Gives the two ends of each of so many comms."""
    accepted, ends = asyncio.Queue(), []
    async with listen(f"{scheme}://127.0.0.1:0", accepted.put) as listener:
        for _ in range(count):
            ends += [await connect(listener.contact_address), await accepted.get()]
        yield ends
    for end in ends:
        end.abort()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def test_messages_of_every_size_arrive_whole_and_in_order(scheme):
    sizes = [0, 1, 1000, (64 << 10) - 9, 64 << 10, 300_000, 5 * MIB, 8]
    arrays = [numpy.random.randint(0, 256, size, "u1") for size in sizes]
    arrays += [numpy.random.rand(300, 200).T, numpy.random.rand(300, 200)[::2, ::3]]
    messages = [{"op": "ping"}, *(b"x" * size for size in sizes)]

    async def main():
        async with connected(scheme) as (near, far):
            assert near.same_host and far.same_host
            assert near.peer_address == far.local_address
            assert far.peer_address.startswith(f"{scheme}://127.0.0.1:")
            for message in messages:
                assert await near.write(message) >= len(message)
                await far.write(await far.read())
                assert await near.read() == message
            await near.write([to_serialize(array) for array in arrays])
            for got, sent in zip(await far.read(), arrays, strict=True):
                assert numpy.array_equal(got, sent) and got.flags.writeable

    asyncio.run(main())


def test_many_short_arrays_are_one_message_of_any_length(scheme, monkeypatch):
    arrays = [numpy.full(7000, number) for number in range(40)] + [numpy.ones(MIB)]

    async def main():
        async with connected(scheme) as (near, far):
            await near.write([to_serialize(array) for array in arrays])
            for got, sent in zip(await far.read(), arrays, strict=True):
                assert numpy.array_equal(got, sent)

    monkeypatch.setenv("LANEWIRE_MAX_ALLOCATION", "1M")
    asyncio.run(main())


def test_an_array_that_is_kept_is_not_overwritten_by_later_ones(scheme):
    async def main():
        async with connected(scheme) as (near, far):
            kept = {}
            for number in range(12):
                await near.write(to_serialize(numpy.full(MIB // 4, number)))
                view = (await far.read())[5:].reshape(1, -1)
                if number % 3 == 0:
                    kept[number] = view
            assert all((view == number).all() for number, view in kept.items())

    asyncio.run(main())


def test_both_ends_may_write_a_long_message_before_either_reads(scheme):
    async def main():
        async with connected(scheme) as ends:
            for end in ends:
                await end.write(to_serialize(numpy.ones(MIB)))
            sums = await asyncio.gather(*(end.read() for end in ends))
            assert [each.sum() for each in sums] == [MIB, MIB]

    asyncio.run(main())


@pytest.mark.parametrize("closer", [0, 1])
def test_a_close_comes_after_the_last_message(scheme, closer):
    async def write_and_close(comm):
        for number in range(50):
            await comm.write(number)
        await comm.write(to_serialize(numpy.ones(MIB)))
        await comm.close()

    async def main():
        async with connected(scheme) as ends:
            writer, reader = ends[closer], ends[1 - closer]
            closing = asyncio.create_task(write_and_close(writer))
            await asyncio.sleep(0.1)
            assert [await reader.read() for _ in range(50)] == list(range(50))
            assert (await reader.read()).sum() == MIB
            await closing
            for end in (reader, writer):
                with pytest.raises(CommClosedError):
                    await end.read()
                with pytest.raises(CommClosedError):
                    await end.write("more")
                assert end.closed()

    asyncio.run(main())


@pytest.mark.parametrize("way", ["abort", "cancelled read", "garbage"])
def test_a_comm_that_is_given_up_ends_its_peers_read_and_no_other(scheme, way):
    async def main():
        async with connected(scheme, 2) as ends:
            pending = asyncio.create_task(ends[1].read())
            if way == "abort":
                ends[0].abort()
            elif way == "garbage":
                ends[0] = ends[1]
                gc.collect()
            else:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(ends[0].read(), 0.01)
            with pytest.raises(CommClosedError):
                await pending
            assert ends[0].closed()
            await ends[2].write("still open")
            assert await ends[3].read() == "still open"

    asyncio.run(main())


def test_an_idle_comm_notices_its_peers_close(scheme):
    async def main():
        async with connected(scheme) as (near, far):
            await far.close()
            await until(near.closed)

    asyncio.run(main())


def test_many_comms_to_many_listeners_keep_their_messages_apart(scheme):
    async def talk(near, far, number):
        for size in (1, 20_000):
            await near.write(to_serialize(numpy.full(size, number)))
            await far.write(to_serialize(await far.read() + 1))
            assert numpy.array_equal(await near.read(), numpy.full(size, number + 1))

    async def serve(first):
        async with connected(scheme, 20) as ends:
            await asyncio.gather(*map(talk, ends[::2], ends[1::2], range(first, 999)))

    async def main():
        await asyncio.gather(*(serve(100 * number) for number in range(4)))

    asyncio.run(main())


def test_each_thread_may_have_a_loop(scheme):
    async def ask(address):
        comm = await connect(address)
        answer = await comm.read()
        await comm.close()
        return answer

    async def greet(comm):
        await comm.write("hello")
        await comm.close()

    async def main():
        async with listen(f"{scheme}://127.0.0.1:0", greet) as listener:
            asks = (ask(listener.contact_address) for _ in range(3))
            threads = (asyncio.to_thread(asyncio.run, each) for each in asks)
            assert await asyncio.gather(*threads) == ["hello"] * 3

    asyncio.run(main())


def test_a_stopped_listener_keeps_its_comms_and_frees_its_port(scheme):
    async def main():
        old, new = asyncio.Queue(), asyncio.Queue()
        async with listen(f"{scheme}://127.0.0.1:0", old.put) as listener:
            address = listener.contact_address
            ends = [await connect(address), await old.get()]
            with pytest.raises(OSError) as taken:
                await listen(address, new.put)
            assert taken.value.errno == errno.EADDRINUSE
        with pytest.raises(OSError, match="Timed out"):
            await connect(address, timeout=0.2)
        async with listen(address, new.put):
            ends += [await connect(address), await new.get()]
        for near, far in (ends[:2], ends[2:]):
            await near.write("hello")
            assert await far.read() == "hello"
            await near.close()
            await far.close()

    asyncio.run(main())


def test_nothing_is_left_once_all_is_closed(scheme):
    def held():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    async def main():
        await asyncio.sleep(0.01)
        gc.collect()
        descriptors, threads = held()
        async with connected(scheme, 3) as ends:
            assert held()[0] > descriptors
        del ends
        await until(lambda: not gc.collect() and held() <= (descriptors, threads))

    asyncio.run(main())


SERVER = """
    import asyncio, numpy
    from distributed.comm import listen
    from distributed.protocol import to_serialize

    async def echo(comm):
        while True:
            await comm.write(to_serialize(await comm.read()))

    async def main():
        async with listen(f"{sys.argv[1]}://127.0.0.1:0", echo) as listener:
            print(listener.contact_address, flush=True)
            await asyncio.Event().wait()

    asyncio.run(main())
"""


def test_long_arrays_pass_between_processes_without_a_single_copy(scheme, monkeypatch):
    """That is how they travel under Yama."""

    async def main(server):
        comm = await connect(server.stdout.readline().strip())
        for _ in range(3):
            await comm.write(to_serialize(array := numpy.random.rand(MIB)))
            assert numpy.array_equal(await comm.read(), array)
        await comm.close()

    monkeypatch.setenv("LANEWIRE_SECRET", "test")
    monkeypatch.setenv("LANEWIRE_SINGLE_COPY", "off")
    with python(SERVER, scheme) as server:
        asyncio.run(main(server))


def test_a_killed_peer_ends_every_comm(scheme, monkeypatch):
    async def main(server):
        address = server.stdout.readline().strip()
        reading, writing, idle = [await connect(address) for _ in range(3)]
        await reading.write(to_serialize(array := numpy.random.rand(MIB)))
        assert numpy.array_equal(await reading.read(), array)
        pending = asyncio.create_task(reading.read())
        await writing.write(to_serialize(array))
        server.kill()
        with pytest.raises(CommClosedError):
            await pending
        with pytest.raises(CommClosedError):
            while True:
                await writing.write(to_serialize(array))
                await asyncio.sleep(0.005)
        await until(idle.closed)

    monkeypatch.setenv("LANEWIRE_SECRET", "test")
    with python(SERVER, scheme) as server:
        asyncio.run(main(server))


def test_a_connect_to_a_silent_port_times_out(scheme):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        address = f"{scheme}://127.0.0.1:{bound.getsockname()[1]}"
        with pytest.raises(OSError, match="Timed out"):
            asyncio.run(connect(address, timeout=0.2))


def test_an_array_is_neither_copied_nor_split(scheme):
    """tracemalloc sees what Python and NumPy allocate. Lanewire's receive buffer is neither's, and tcp's is NumPy's."""
    array = numpy.ones(80 * MIB, "u1")

    async def main():
        async with connected(scheme) as (near, far):
            tracemalloc.start()
            try:
                await near.write(to_serialize(array))
                assert (await far.read())[-1] == 1
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    assert asyncio.run(main()) // array.nbytes == {"lanewire": 0, "tcp": 1}[scheme]


@pytest.mark.parametrize("size", [1000, MIB])
def test_a_slow_reader_holds_up_only_its_own_writer(scheme, size):
    """The control shows what the limit is for: tcp:// takes everything."""
    count, written = 6 * MIB // size, []

    async def write(comm):
        for number in range(count):
            await comm.write([number, bytes(size)])
            written.append(number)

    async def main():
        async with connected(scheme, 2) as (near, far, other_near, other_far):
            writer = asyncio.create_task(write(near))
            await other_near.write("passes")
            assert await other_far.read() == "passes"
            await asyncio.wait([writer], timeout=0.2 if scheme == "lanewire" else None)
            assert len(written) * size <= 5 * MIB or scheme == "tcp"
            assert [(await far.read())[0] for _ in range(count)] == list(range(count))
            await writer

    asyncio.run(main())


def test_a_writer_that_waits_for_its_reader_hears_of_the_close():
    async def main():
        async with connected("lanewire") as (near, far):
            await near.write(bytes(5 * MIB))
            waiting = asyncio.create_task(near.write("held back"))
            far.abort()
            with pytest.raises(CommClosedError):
                await waiting

    asyncio.run(main())


def test_a_wrong_secret_fails_at_once_and_says_what_to_set(monkeypatch, caplog):
    async def main():
        async with listen("lanewire://127.0.0.1:0", asyncio.Queue().put) as listener:
            monkeypatch.setenv("LANEWIRE_SECRET", "another one")
            for _ in range(2):
                with pytest.raises(FatalCommClosedError, match="set LANEWIRE_SECRET"):
                    await connect(listener.contact_address, timeout=1000)

    asyncio.run(main())
    assert caplog.text.count("set LANEWIRE_SECRET") == 1
    caplog.clear()


@pytest.mark.parametrize("is_required", [False, True])
def test_required_encryption_also_applies_within_a_host(monkeypatch, is_required):
    async def main():
        accepted, options = asyncio.Queue(), {"require_encryption": is_required}
        async with listen(
            "lanewire://127.0.0.1:0", accepted.put, **options
        ) as listener:
            near = await connect(listener.contact_address)
            connection = near._channel.connection
            return connection.worker.explain(connection.peer)

    monkeypatch.setenv("LANEWIRE_TRANSPORTS", "tcp")
    assert (", encrypted" in asyncio.run(main())) == is_required


def test_the_pool_reuses_only_what_is_free_and_gives_it_back():
    def address(view):
        return numpy.frombuffer(view, "u1").ctypes.data

    def resident():
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    pool = _native.BufferPool()
    array = numpy.frombuffer(pool.take(64 * MIB), "u1")
    array[:] = 1
    first, tail = address(array), array[-1:]
    del array
    assert address(pool.take(64 * MIB)) != first
    del tail
    assert address(pool.take(64 * MIB)) == first
    pool.trim()
    before = resident()
    pool.trim()
    assert before - resident() > 60 * MIB
