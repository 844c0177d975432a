import asyncio
import json
import signal
import socket
import sys

import httpx
import pytest

from pdrouter.config.settings import Kubernetes, PoolSettings
from pdrouter.errors import UsageError
from pdrouter.gateway.fleet.kubernetes.api import Pods
from pdrouter.gateway.fleet.kubernetes.discovery import Discovery
from pdrouter.gateway.fleet.membership import Membership
from tests.gateway.fleet.kubernetes.mock_api import SELECTOR, pod, write_kubeconfig
from tests.support.processes import Server, wait_until
from tests.support.rig import Rig, answer, chat, read_until

EXPIRED = {"type": "ERROR", "object": {"code": 410, "message": "too old resource version"}}
BROKEN = {"type": "ERROR", "object": {"code": 500, "message": "etcd is down"}}


@pytest.fixture
def rig():
    rig = Rig()
    yield rig
    rig.close()


@pytest.fixture
def discover(rig, api, kubeconfig):
    """Starts a gateway whose watches last `seconds`: by default, longer than any test."""

    def start(*pools, seconds=600):
        front = rig.gateway(*pools)
        settings = Kubernetes(SELECTOR, kubeconfig=kubeconfig)
        discovery = Discovery(settings, front.gateway._membership, seconds)
        rig.loop.call_soon_threadsafe(front.gateway._tasks.spawn, discovery.run())
        wait_until(lambda: api.watches, what="a watch")
        return front

    return start


def backed(rig, name, **options):
    return pod(name, port=rig.engine().port, **options)


def wait_fleet(front, *names):
    def states():
        return {name: worker["state"] for name, worker in front.workers().items()}

    wait_until(lambda: states() == dict.fromkeys(names, "healthy"), what=f"exactly {names}")


def assert_answers(front, placement="whole"):
    reply = front.post()
    assert reply.json()["choices"][0]["message"]["content"] == answer()
    assert placement in (None, reply.headers["x-pdrouter-placement"])
    return reply


def test_pods_join_and_leave_through_one_watch(rig, api, discover):
    for name in "abcde":
        api.put(backed(rig, name))
    front = discover()
    wait_fleet(front, *"abcde")
    api.put(backed(rig, "f"))
    api.put(backed(rig, "loading", ready=False))
    api.tell_watches({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "9"}}})
    api.put(api.pods["a"] | {"status": pod("a", ready=False)["status"]})
    api.delete("b")
    wait_fleet(front, *"cdef")
    assert api.lists == 1


def test_a_label_gives_a_worker_another_role(rig, api, discover):
    port = rig.engine().port
    api.put(pod("p", port=port, labels={"pdrouter/role": "prefill"}))
    front = discover()
    wait_fleet(front, "p")
    api.put(pod("p", port=port, labels={"pdrouter/role": "decode"}))
    wait_until(lambda: front.workers()["p"]["role"] == "decode")


def test_an_ipv6_pod_is_probed_and_called(rig, api, discover):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    engine = rig.engine(host="::1")
    api.put(pod("p", ip="::1", port=engine.port))
    front = discover()
    wait_fleet(front, "p")
    assert front.workers()["p"]["url"] == f"http://[::1]:{engine.port}"
    assert_answers(front)


def test_a_deleted_pod_gets_no_more_requests_and_finishes_its_streams(rig, api, discover):
    old, go_on = rig.engine(), asyncio.Event()

    async def pause_midway(call):
        send = call.send

        async def send_and_wait(data):
            await send(data)
            if b'"content":"' in data and b'"content":""' not in data:
                await go_on.wait()

        call.send = send_and_wait
        await call.serve()

    old.behaviour = pause_midway
    api.put(pod("old", port=old.port))
    front = discover()
    wait_fleet(front, "old")
    with front.open(chat(stream=True)) as stream:
        read_until(stream, b"data: ")
        api.put(backed(rig, "new"))
        api.put(pod("old", port=old.port, deletionTimestamp="2026-01-01T00:00:00Z"))
        front.wait_state("old", "draining")
        front.wait_state("new", "healthy")
        assert {assert_answers(front).headers["x-pdrouter-decode"] for _ in range(4)} == {"new"}
        rig.loop.call_soon_threadsafe(go_on.set)
        assert b'"finish_reason":"length"' in read_until(stream, b"[DONE]")
    assert front.metric("streams_continued_total") == 0
    wait_fleet(front, "new")


@pytest.mark.parametrize(
    "ending",
    ["end", "cut", EXPIRED, BROKEN, b"<html>\n", "silence"],
    ids=["ended", "cut", "expired", "error", "garbage", "silent"],
)
def test_a_relist_removes_the_pod_that_a_watch_missed(rig, api, discover, ending):
    api.put(backed(rig, "stays"))
    api.put(backed(rig, "vanishes"))
    front = discover(seconds=1 if ending == "silence" else 600)
    wait_fleet(front, "stays", "vanishes")
    wait_until(lambda: api.watches)
    api.tell_watches(ending)
    api.delete("vanishes")
    wait_fleet(front, "stays")
    assert api.lists >= 2


@pytest.mark.parametrize(
    ("failure", "logged"),
    [
        pytest.param(lambda _: (503, b"upstream down"), "503", id="down"),
        pytest.param(lambda _: (403, {"message": "pods is forbidden"}), "forbidden", id="rbac"),
        pytest.param(lambda _: (200, {"metadata": {}}), "missing", id="not-a-list"),
        pytest.param(lambda query: "continue" in query and (410, {}), "410", id="half-a-list"),
    ],
)
def test_an_outage_keeps_the_last_known_fleet(rig, api, discover, caplog, failure, logged):
    for name in "abcd":
        api.put(backed(rig, name))
    front = discover()
    wait_fleet(front, *"abcd")
    api.failure = failure
    api.tell_watches("end")
    api.delete("a")
    wait_until(lambda: api.refusals >= 2)
    wait_fleet(front, *"abcd")
    assert_answers(front, placement=None)
    api.failure = None
    wait_fleet(front, *"bcd")
    (warning,) = [line for line in caplog.messages if "last known fleet" in line]
    assert logged in warning


def test_a_rotated_token_is_read_again_and_never_logged(rig, api, discover, tmp_path, caplog):
    front = discover()
    api.token = "second"
    api.tell_watches("end")
    api.put(backed(rig, "p"))
    wait_until(lambda: api.refusals)
    (tmp_path / "kubeconfig").write_text(f"token: *{api.token}")
    wait_until(lambda: "cannot load" in caplog.text)
    write_kubeconfig(tmp_path / "kubeconfig", api.url, api.token)
    wait_fleet(front, "p")
    assert api.token not in caplog.text


def test_a_wrongly_labelled_pod_is_reported_once_and_harms_no_other(rig, api, discover, caplog):
    api.put(backed(rig, "wrong", pool="typo"))
    api.put(backed(rig, "first"))
    front = discover(PoolSettings("a"))
    wait_fleet(front, "first")
    api.put(backed(rig, "second"))
    wait_fleet(front, "first", "second")
    assert sum("'wrong' is left out" in line for line in caplog.messages) == 1


def test_the_fleet_files_pools_describe_pods_also_after_a_reload(rig, api, kubeconfig, tmp_path):
    def write(*pools):
        kubernetes = {"selector": SELECTOR, "kubeconfig": kubeconfig}
        fleet.write_text(json.dumps({"version": 1, "kubernetes": kubernetes, "pools": pools}))

    def seen():
        workers = httpx.get(f"{gateway.url}/admin/workers").json()["workers"]
        return sorted((w["pool"], w["role"], w["dialect"]) for w in workers)

    api.put(backed(rig, "p", pool="a"))
    api.put(backed(rig, "d", pool="b"))
    fleet = tmp_path / "fleet.yaml"
    write({"name": "a", "role": "prefill"})
    with Server("serve", "--config", fleet) as gateway:
        wait_until(lambda: seen() == [("a", "prefill", "vllm/nixl")])
        write({"name": "a", "role": "both"}, {"name": "b", "engine": "sglang", "role": "decode"})
        gateway.process.send_signal(signal.SIGHUP)
        wait_until(lambda: seen() == [("a", "both", "vllm/nixl"), ("b", "decode", "sglang/nixl")])


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "No such file"), ("", "not a kubeconfig"), ("token: [secret", "not a kubeconfig")],
)
def test_a_bad_kubeconfig_is_a_usage_error(tmp_path, text, cause):
    path = tmp_path / "kubeconfig"
    if text is not None:
        path.write_text(text)
    with pytest.raises(UsageError, match=cause) as refusal:
        Discovery(Kubernetes(SELECTOR, kubeconfig=str(path)), None)
    assert "secret" not in str(refusal.value).replace(str(path), "")


def test_a_missing_extra_is_a_usage_error(monkeypatch, kubeconfig):
    monkeypatch.delitem(sys.modules, "pdrouter.gateway.fleet.kubernetes.api", raising=False)
    monkeypatch.setitem(sys.modules, "kubernetes_asyncio", None)
    with pytest.raises(UsageError, match="the `kubernetes` extra"):
        Discovery(Kubernetes(SELECTOR, kubeconfig=kubeconfig), None)


@pytest.mark.parametrize(
    ("owner", "method", "error"),
    [(Pods, "list_all", asyncio.CancelledError), (Membership, "set_members", RuntimeError)],
)
def test_discovery_outlives_an_unforeseen_error_and_logs_it(
    rig, api, discover, monkeypatch, caplog, owner, method, error
):
    front = discover()
    real = getattr(owner, method)

    def fail_once(*_):
        monkeypatch.setattr(owner, method, real)
        raise error

    monkeypatch.setattr(owner, method, fail_once)
    api.tell_watches(EXPIRED)
    api.put(backed(rig, "a"))
    wait_until(lambda: error.__name__ in caplog.text)
    wait_fleet(front, "a")
