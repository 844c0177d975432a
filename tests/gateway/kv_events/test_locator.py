"""Which workers a request is looked up in, as the fleet changes."""

import asyncio
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing

import msgspec
import pytest

from pdrouter.config.kv_events import EventPorts, KvEvents
from pdrouter.config.settings import BadSetting, PoolSettings, Settings
from pdrouter.config.workers import check
from pdrouter.engines.base import Api
from pdrouter.gateway.fleet.endpoint import Server
from pdrouter.gateway.kv_events.facts import Sync
from pdrouter.gateway.kv_events.locator import Locator
from pdrouter.net import free_port, free_ports
from tests.gateway.kv_events.support import FlakyPublisher, request_of, stored, until

A = list(range(10_001))
LOCAL = ["127.0.0.1:1", "127.0.0.1:2"]


def free_run(length):
    while True:
        first = free_port()
        try:
            with ExitStack() as held:
                for port in range(first, first + length):
                    held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
        except (OSError, OverflowError):
            continue


def servers(*urls, **pool):
    return check(Settings(pools=[PoolSettings("p", list(urls), **pool)]))


async def held(locator, model):
    found = await locator.locate(request_of({"model": model, "prompt": A}))
    return found and found.held


async def test_ranks_adapters_and_changes_to_the_fleet():
    port, url, locator = free_run(4), f"http://127.0.0.1:{free_port()}", Locator()

    def config(**events):
        return servers(url, data_parallel_size=2, kv_events=KvEvents(port, port + 2, **events))[0]

    def synced():
        return [facts.state for facts in locator.streams.values()] == ["synced"] * 2

    server = Server(config(), 1)
    server.model_cards = [{"id": "base"}, {"id": "sql", "parent": "base"}]
    with ExitStack() as stack:
        ranks = [FlakyPublisher(port + rank, port + 2 + rank) for rank in range(2)]
        for rank, fields in zip(ranks, ({}, {"lora_name": "sql"}), strict=True):
            stack.enter_context(closing(rank)).send(stored(A, **fields))
        try:
            locator.follow(server)
            await until(synced)
            assert await held(locator, "base") == {"p-0/dp0": 10_000, "p-0/dp1": 0}
            assert await held(locator, "sql") == {"p-0/dp0": 0, "p-0/dp1": 10_000}
            assert await held(locator, "other") is None

            locator.streams["p-0/dp0"].state = Sync.LAGGING
            assert await held(locator, "base") == {"p-0/dp1": 0}
            ranks[0].send()
            await until(synced)

            server.reconfigure(config(tokenize_seconds=1))
            locator.follow(server)
            assert synced()

            server.reconfigure(config(max_blocks=100))
            locator.follow(server)
            await until(lambda: {facts.state for facts in locator.streams.values()} == {"partial"})
            assert await held(locator, "base") == {"p-0/dp0": 400}

            locator.forget(server)
            assert (locator.needed, locator.streams) == (False, {})
            await until(lambda: len(locator._tracker._index) == 0)
        finally:
            await locator.close()
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_events_and_replay_over_unix_sockets():
    locator = Locator()
    with tempfile.TemporaryDirectory() as folder:
        live, replay = f"ipc://{folder}/{{port}}", f"ipc://{folder}/{{port}}-replay"
        events = KvEvents(endpoint=live, replay_endpoint=replay)
        with closing(FlakyPublisher(live.format(port=81), replay.format(port=81))) as publisher:
            publisher.send(stored(A))
            locator.follow(Server(servers("127.0.0.1:81", kv_events=events)[0], 1))
            try:
                await until(lambda: locator.streams["p-0"].state == "synced")
                assert await held(locator, "m") == {"p-0": 10_000}
            finally:
                await locator.close()


@pytest.mark.parametrize(
    ("host", "bound", "family"),
    [("localhost", "127.0.0.1", socket.AF_INET), ("[::1]", "[::1]", socket.AF_INET6)],
)
async def test_a_host_may_be_a_name_or_an_ipv6_address(host, bound, family):
    try:
        socket.create_server((bound.strip("[]"), 0), family=family).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    locator, ports = Locator(), free_ports(2)
    with closing(FlakyPublisher(*(f"tcp://{bound}:{port}" for port in ports))) as publisher:
        publisher.send(stored(A))
        locator.follow(Server(servers(f"{host}:81", kv_events=KvEvents(*ports))[0], 1))
        try:
            await until(lambda: locator.streams["p-0"].state == "synced")
            assert await held(locator, "m") == {"p-0": 10_000}
        finally:
            await locator.close()


async def test_only_generating_requests_for_a_followed_model_are_covered():
    def covered():
        requests = [request_of({"model": model, "prompt": "a"}) for model in ("m", None, "other")]
        embedding = msgspec.structs.replace(requests[0], api=Api.EMBEDDINGS)
        return [locator.covers(request) for request in (*requests, embedding)]

    locator, events = Locator(), KvEvents(free_port())
    server = Server(servers(f"127.0.0.1:{free_port()}", kv_events=events)[0], 1)
    assert covered() == [False] * 4
    locator.follow(server)
    assert covered() == [True, True, True, False]  # It has listed no models yet.
    server.model_cards = [{"id": "m"}]
    locator.follow(server)
    assert covered() == [True, True, False, False]
    locator.forget(server)
    assert covered() == [False] * 4
    await locator.close()


@pytest.mark.parametrize(
    ("urls", "ranks", "events", "cause"),
    [
        (["a:1", "b:1"], 1, KvEvents(), None),
        (["a:1", "a:2"], 1, KvEvents(), "share a KV events port"),
        (["a:1", "a:2"], 1, KvEvents(ports=[EventPorts(2, 5558)]), None),
        (["a:1", "a:2"], 2, KvEvents(ports=[EventPorts(2, 5558)]), "share a KV events port"),
        (["a:1"], 2, KvEvents(5557, 5558), "overlap"),
        (["a:1"], 2, KvEvents(65535), "pass 65535"),
        (LOCAL, 1, KvEvents(endpoint="ipc:///run/{port}"), None),
        (LOCAL, 1, KvEvents(endpoint="ipc:///run/kv"), "share a KV events"),
        (LOCAL, 2, KvEvents(endpoint="ipc:///run/{port}"), "share a socket"),
        (LOCAL, 1, KvEvents(endpoint="ipc:///" + "x" * 107), "over 107 bytes"),
        (["a:1"], 1, KvEvents(endpoint="ipc:///run/{port}"), "not on loopback"),
    ],
)
def test_no_two_streams_may_share_a_port(urls, ranks, events, cause):
    if cause is None:
        assert len(servers(*urls, data_parallel_size=ranks, kv_events=events)) == 2
        return
    with pytest.raises(BadSetting, match=cause):
        servers(*urls, data_parallel_size=ranks, kv_events=events)


def test_a_gateway_without_kv_events_imports_none_of_it():
    code = "import sys, pdrouter.cli.serve, pdrouter.gateway.server; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pdrouter.gateway.kv_events.locator" in loaded
    assert not {"zmq", "transformers", "pdrouter.routing.prefix.exact"}.intersection(loaded)
