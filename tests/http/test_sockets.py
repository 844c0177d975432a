"""A splice between real sockets, whose far ends the test holds."""

import asyncio
import fcntl
import socket
import struct
from functools import wraps
from inspect import Signature, signature

import pytest
import uvloop

from pdrouter.http.client import Pool
from pdrouter.http.errors import Failure
from pdrouter.http.splice import Splice
from pdrouter.http.template import template_of, without_ids
from tests.gateway.proxy.relayed import HEAD, framed

EVENT = b'data: {"choices":[{"delta":{"content":" w%d"},"token_ids":[%d]}]}'


def token(number):
    return EVENT % (number, number) + b"\n\n"


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0)


class Stream:
    """It is also the call's listener, which passes on what the splice does not."""

    failure = None
    tokens = 0

    async def open(self):
        self.loop = asyncio.get_running_loop()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setblocking(False)
            self.client = socket.socket()
            self.client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            self.client.connect(listener.getsockname())
            self.client.setblocking(False)
            near, _ = await self.loop.sock_accept(listener)
            near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
            self.transport, _ = await self.loop.connect_accepted_socket(asyncio.Protocol, near)
            self.pool = Pool(f"http://127.0.0.1:{listener.getsockname()[1]}", None, 60)
            self.call = self.pool.call("/", b"", None, self)
            self.worker, _ = await self.loop.sock_accept(listener)
        self.worker.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await self.loop.sock_recv(self.worker, 4096)
        self.worker.send(HEAD)
        self.parsed, self.received = bytearray(), bytearray()
        self.call.splice = self.splice = Splice(self.transport, [], lambda: None)
        self.splice.expect(template_of(EVENT % (0, 0), hide_ids=True))
        await self.relay(3)
        assert self.splice.events == 2

    def on_head(self, status, headers):
        pass

    def on_body(self, data):
        self.parsed += data
        self.transport.write(framed(data))
        return data.endswith(b"\n\n")

    def on_failure(self, failure, detail):
        self.failure = failure

    @property
    def relayed(self):
        return self.splice.events + self.parsed.count(b"\n\n")

    def send(self, count=1):
        numbers = range(self.tokens, self.tokens + count)
        self.worker.sendall(b"".join(framed(token(number)) for number in numbers))
        self.tokens += count

    async def relay(self, reads, count=1):
        for _ in range(reads):
            self.send(count)
            await until(lambda: self.relayed == self.tokens)

    async def assert_all_arrive(self):
        self.transport.close()
        while data := await self.loop.sock_recv(self.client, 65536):
            self.received += data
        rest, body = bytes(self.received), b""
        while rest:
            size, _, rest = rest.partition(b"\r\n")
            body, rest = body + rest[: int(size, 16)], rest[int(size, 16) + 2 :]
        assert without_ids(body) == without_ids(b"".join(map(token, range(self.tokens))))
        assert body.count(b":null") == self.splice.events


def with_stream(test):
    """On the gateway's event loop. Nothing may raise there, or be left open."""

    async def run(**parameters):
        errors, stream = [], Stream()
        asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
        await stream.open()
        with stream.worker, stream.client:
            await test(stream, **parameters)
        await until(lambda: not stream.pool.connections)
        stream.transport.abort()
        assert not errors

    @wraps(test)
    def wrapper(**parameters):
        uvloop.run(run(**parameters))

    wrapper.__signature__ = Signature(list(signature(test).parameters.values())[1:])
    return wrapper


@pytest.mark.parametrize("count", [1, 2, 70, 400])
@with_stream
async def test_tokens_keep_their_order_while_the_client_is_behind(stream, count):
    while not stream.transport.get_write_buffer_size():
        await stream.relay(1, count)
    for _ in range(20):  # There is room in its socket now, and older tokens in the transport.
        stream.send()
        stream.received += await stream.loop.sock_recv(stream.client, 300)
        await stream.relay(1)
    await stream.assert_all_arrive()


@with_stream
async def test_a_paused_stream_is_not_read_and_is_spliced_again_afterwards(stream):
    stream.call.pause()
    stream.send()
    for _ in range(20):
        await asyncio.sleep(0)
    assert stream.relayed == 3
    stream.call.resume()
    await until(lambda: stream.relayed == 4)
    await stream.relay(2)
    assert stream.splice.events == 4
    await stream.assert_all_arrive()


@with_stream
async def test_nothing_is_forwarded_after_a_cancel(stream):
    stream.send()
    stream.call.cancel()
    await until(lambda: not stream.pool.connections)
    assert stream.relayed == 3


@with_stream
async def test_a_token_does_not_reach_whoever_has_a_lost_clients_descriptor(stream):
    near = stream.transport.get_extra_info("socket").fileno()
    ours, theirs = socket.socketpair()
    stream.transport.abort()
    await until(lambda: stream.transport.get_protocol() is None)
    with ours, theirs, socket.socket(fileno=fcntl.fcntl(ours, fcntl.F_DUPFD, near)):
        stream.send()
        stream.worker.close()
        await until(lambda: stream.failure)
        with pytest.raises(BlockingIOError):
            theirs.recv(1, socket.MSG_DONTWAIT)


@pytest.mark.parametrize("resets", [False, True])
@with_stream
async def test_a_worker_that_ends_right_after_a_token_is_noticed(stream, resets):
    stream.send()
    stream.worker.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
    stream.worker.close()
    await until(lambda: stream.failure)
    assert stream.failure is Failure.LOST
    assert resets or stream.relayed == 4


@with_stream
async def test_a_silent_spliced_stream_can_be_dropped(stream):
    before = stream.pool.progress()
    await stream.relay(1)
    stream.pool.drop_silent(before)
    await stream.relay(1)
    stream.pool.drop_silent(stream.pool.progress())
    await until(lambda: stream.failure)
