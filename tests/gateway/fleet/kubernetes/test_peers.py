import asyncio
import itertools
from types import SimpleNamespace

import msgspec
import pytest

from pdrouter.config.settings import Kubernetes
from pdrouter.gateway.fleet.kubernetes.peers import ReplicaWatch, replica_addresses
from pdrouter.gateway.fleet.kubernetes.pods import Pod
from tests.gateway.fleet.kubernetes.mock_api import SELECTOR, pod


def replica(name, second, ip=None, phase="Running", **more):
    created = f"2026-01-01T00:00:{second:02}Z"
    made = pod(name, name if ip is None else ip, pool=None, creationTimestamp=created, **more)
    made["status"]["phase"] = phase
    return made


@pytest.mark.parametrize(
    ("pods", "order"),
    [
        pytest.param([replica("a", 10), replica("b", 9), replica("c", 11)], "bac", id="oldest"),
        pytest.param([replica("a", 1), replica("b", 1)], "ab", id="one-second"),
        pytest.param([replica("a", 1, ready=False), replica("b", 2)], "ab", id="not-ready"),
        pytest.param([replica("a", 1, deletionTimestamp="t"), replica("b", 2)], "ab", id="drains"),
        pytest.param([replica("a", 1, ip=""), replica("b", 2)], "b", id="not-scheduled"),
        pytest.param(
            [replica("a", 1, ip="c", phase="Failed"), replica("b", 2), replica("c", 3)],
            "bc",
            id="evicted-and-its-address-reused",
        ),
    ],
)
def test_every_replica_finds_one_order_however_it_heard_of_the_pods(pods, order):
    for heard in itertools.permutations(msgspec.convert(pods, list[Pod])):
        assert replica_addresses(heard) == list(order)


def test_only_changes_of_the_order_are_told(api, kubeconfig):
    async def follow():
        told = asyncio.Queue()
        watch = ReplicaWatch(Kubernetes(SELECTOR, kubeconfig=kubeconfig), told.put_nowait)
        running = asyncio.create_task(watch.run())
        assert await told.get() == []
        api.put(replica("b", 2, ready=False))
        api.put(replica("b", 2))
        api.put(replica("a", 1))
        api.delete("b")
        assert [await told.get() for _ in range(3)] == [["b"], ["a", "b"], ["a"]]
        running.cancel()

    asyncio.run(asyncio.wait_for(follow(), 60))


@pytest.mark.parametrize(("header", "seconds"), [("8", 8), ("86400", 60), ("soon", 0), ("-1", 0)])
def test_an_overloaded_api_server_is_left_alone_as_long_as_it_asks(
    api, kubeconfig, monkeypatch, header, seconds
):
    async def stop_at_the_pause(pause):
        raise InterruptedError(pause)

    clock = SimpleNamespace(**vars(asyncio) | {"sleep": stop_at_the_pause})
    monkeypatch.setattr("pdrouter.gateway.fleet.kubernetes.watch.asyncio", clock)
    api.failure = lambda _: (429, {"message": "too many requests"}, [("retry-after", header)])
    with pytest.raises(InterruptedError) as paused:
        asyncio.run(ReplicaWatch(Kubernetes(SELECTOR, kubeconfig=kubeconfig), print).run())
    assert int(paused.value.args[0]) == seconds
