"""What a monitor reports of a server on a real socket, whatever that server sends."""

import asyncio
import contextlib
import json
import resource

import pytest

from pdrouter.config.settings import Limits, PoolSettings, Settings, WorkerEntry
from pdrouter.config.workers import check
from pdrouter.gateway.fleet.endpoint import Server
from pdrouter.gateway.fleet.health import Monitor
from pdrouter.routing.events import Probe

ENDLESS = object()
SOUND = {
    "/health": b"",
    "/metrics": b"vllm:num_requests_running 2\nvllm:num_requests_waiting 1\n",
    "/v1/models": json.dumps({"data": [{"id": "m", "new": [1]}]}).encode(),
    "/query": b'{"0": {"engine_id": "e"}}',
}


class Probed:
    """A Mooncake server, since that one is asked for the most."""

    def __init__(self):
        self.routes = dict(SOUND)
        self.reports = asyncio.Queue()

    async def talk(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            while True:
                body = self.routes[(await reader.readuntil(b"\r\n\r\n")).split()[1].decode()]
                size = 1 << 40 if body is ENDLESS else len(body)
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % size)
                while body is ENDLESS:
                    writer.write(bytes(1 << 16))
                    await writer.drain()
                writer.write(body)

    def attach(self, port):
        entry = WorkerEntry(f"127.0.0.1:{port}", options={"bootstrap_port": port})
        (config,) = check(Settings(pools=[PoolSettings("p", [entry], connector="mooncake")]))
        self.server = Server(config, 1)
        limits = Limits(probe_interval_seconds=0.01, probe_timeout_seconds=60, connect_seconds=1)
        self.monitor = Monitor(self.server, limits, self.reports.put_nowait)

    async def next_reports(self, count=1):
        running = asyncio.create_task(self.monitor.run())
        try:
            return [await self.reports.get() for _ in range(count)]
        finally:
            running.cancel()
            await asyncio.wait([running])


@pytest.fixture
async def probed():
    probed = Probed()
    async with await asyncio.start_server(probed.talk, "127.0.0.1", 0) as listener:
        probed.attach(listener.sockets[0].getsockname()[1])
        yield probed
        probed.server.pool.close_idle(0)


async def test_a_sound_server(probed):
    (report,) = await probed.next_reports()
    assert (report.probe, report.requests, report.models) == (Probe.HEALTHY, 3, {"m"})
    assert probed.server.model_cards == [{"id": "m", "new": [1]}]
    assert probed.server.endpoints[0].peer.discovered == {"engine_id": "e"}


@pytest.mark.parametrize(
    ("path", "limit", "probe", "has_load", "has_models"),
    [
        ("/health", 64 << 10, Probe.UNHEALTHY, False, False),
        ("/query", 512 << 10, Probe.UNHEALTHY, False, False),
        ("/metrics", 8 << 20, Probe.HEALTHY, False, True),
        ("/v1/models", 2 << 20, Probe.HEALTHY, True, False),
    ],
)
async def test_each_reply_has_a_limit(probed, caplog, path, limit, probe, has_load, has_models):
    probed.routes[path] = ENDLESS
    report, _ = await probed.next_reports(2)
    assert (report.probe, bool(report.requests), bool(report.models)) == (
        probe,
        has_load,
        has_models,
    )
    assert caplog.text.count(f"over {limit} bytes") == 1


@pytest.mark.parametrize("has_a_connection", [False, True], ids=["health", "discovery"])
async def test_a_gateway_that_is_short_of_sockets_blames_no_worker(probed, has_a_connection):
    if has_a_connection:
        await probed.next_reports()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        (report,) = await probed.next_reports()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert report.probe is Probe.BUSY
    assert "short of sockets" in probed.server.problem
