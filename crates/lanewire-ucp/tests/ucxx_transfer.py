"""A UCXX client and its server echo tagged and active messages, in two processes."""

import asyncio
import sys

import numpy
import ucxx

SIZES = [1, 1000, 4 << 20]


async def serve():
    is_done = asyncio.Event()

    async def echo(endpoint):
        for size in SIZES:
            data = numpy.empty(size, "uint8")
            await endpoint.recv(data)
            await endpoint.am_send(data)
        await endpoint.recv(data[:1])
        await endpoint.close()
        is_done.set()

    listener = ucxx.create_listener(echo)
    client = await asyncio.create_subprocess_exec(
        sys.executable, __file__, str(listener.port)
    )
    assert await client.wait() == 0
    await is_done.wait()
    listener.close()
    print("arrived")


async def call(port):
    endpoint = await ucxx.create_endpoint("127.0.0.1", port)
    for size in SIZES:
        data = numpy.random.default_rng(size).integers(256, size=size, dtype="uint8")
        await endpoint.send(data)
        assert bytes(await endpoint.am_recv()) == data.tobytes()
    await endpoint.send(data[:1])
    await endpoint.close()


asyncio.run(call(int(sys.argv[1])) if sys.argv[1:] else serve())
ucxx.reset()
