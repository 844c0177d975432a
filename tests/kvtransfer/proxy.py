"""A TCP proxy on loopback that may change what passes through it."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress


def flip_at(position):
    """Flips one bit of a stream."""

    def change(data):
        nonlocal position
        data = bytearray(data)
        if 0 <= position < len(data):
            data[position] ^= 1
        position -= len(data)
        return data

    return change


@asynccontextmanager
async def proxy_to(port, there=bytes, back=bytes):
    """Yields its own port."""

    async def copy(source, sink, change):
        with closing(sink), suppress(ConnectionError):
            while data := await source.read(1 << 16):
                sink.write(change(data))
                await sink.drain()

    async def relay(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(
            copy(from_client, to_server, there), copy(from_server, to_client, back)
        )

    with closing(await asyncio.start_server(relay, "127.0.0.1", 0)) as server:
        yield server.sockets[0].getsockname()[1]
