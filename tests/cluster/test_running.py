"""The chart's emulated example, running: real controllers, gateways and workers."""

import base64
import subprocess
import time

import httpx
import pytest

from tests.cluster.chart import RELEASE
from tests.cluster.kubelet import Kubelet
from tests.deploy.traffic import Traffic, repairs_in
from tests.support.processes import PDROUTER, metric, wait_until

KEY, ADMIN_KEY = "a-client-key", "an-admin-key"
PROMPT_SECONDS = 2


class Release:
    def __init__(self, plane, folder):
        self.plane, self.namespace = plane, plane.namespace()
        self.api = f"/api/v1/namespaces/{self.namespace}"
        keys = {"k": KEY, "a": ADMIN_KEY}
        plane.post(f"{self.api}/secrets", {"metadata": {"name": "keys"}, "stringData": keys})
        self.values = {
            "gateway": {
                "drainDelaySeconds": 2,
                "settings": {"kubernetes": {"kubeconfig": str(folder / "kubeconfig")}},
            },
            "keys": {"client": {"name": "keys", "key": "k"}, "admin": {"name": "keys", "key": "a"}},
            "poolDefaults": {"drainSeconds": 4, "rollout": {"minReadySeconds": 1}},
        }
        self.http = httpx.Client(headers={"authorization": f"Bearer {KEY}"}, timeout=30)
        self.node = Kubelet(plane, self.namespace, folder)

    def upgrade(self):
        self.plane.install(self.namespace, "emulated", self.values)

    def scale(self, pool, replicas):
        path = f"/apis/apps/v1/namespaces/{self.namespace}/deployments/{RELEASE}-{pool}/scale"
        self.plane.patch(path, {"spec": {"replicas": replicas}})

    def delete(self, pod):
        self.plane.call("DELETE", f"{self.api}/pods/{pod}")

    def views(self):
        """Each gateway's workers that take requests."""
        for gateway in self.node.live("gateway").values():
            workers = self.http.get(f"{gateway.url}/admin/workers").json()["workers"]
            yield {worker["name"] for worker in workers if worker["state"] == "healthy"}

    def settle(self, workers=4, without=(), draining=()):
        def is_settled():
            live = self.node.live("worker").keys()
            pods = {pod["metadata"]["name"] for pod in self.plane.items(f"{self.api}/pods")}
            counts = len(pods), len(live), len(self.node.endpoints)
            if counts != (workers + 2, workers, 2) or pods & set(without):
                return False
            joined = [metric(url, "pdrouter_replicas_joined") for url in self.node.endpoints]
            return list(self.views()) == [live - set(draining)] * 2 and joined == [2, 2]

        wait_until(lambda: time.sleep(0.1) or is_settled(), 240, "the pods to settle")

    def secret(self, name):
        return self.plane.call("GET", f"{self.api}/secrets/{RELEASE}-{name}")["data"]

    def run(self, *words, url):
        command = [*PDROUTER, *words, "--url", url]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def traffic(self):
        return Traffic(lambda: self.node.endpoints, "emulated", tokens=100, clients=8, key=KEY)

    def repairs(self):
        gateways = (pod for pod in self.node.pods.values() if pod.component == "gateway")
        return [line for pod in gateways for line in repairs_in(pod.log)]


@pytest.fixture(scope="module")
def release(plane, tmp_path_factory):
    release = Release(plane, tmp_path_factory.mktemp("node"))
    try:
        release.upgrade()
        release.settle()
        yield release
    finally:
        release.node.stop()


def test_the_gateway_knows_its_pods_and_requires_the_secrets_key(release):
    url = release.node.endpoints[0]
    workers = release.http.get(f"{url}/admin/workers").json()["workers"]
    assert sorted((w["pool"], w["role"], w["topology"]["node"]) for w in workers) == [
        (role, role, "node-1") for role in ("decode", "decode", "prefill", "prefill")
    ]
    assert httpx.get(f"{url}/v1/models").status_code == 401


def test_workers_require_the_charts_key_which_an_upgrade_keeps(release):
    before, certificate = release.secret("worker-key"), release.secret("link")
    release.upgrade()
    assert (release.secret("worker-key"), release.secret("link")) == (before, certificate)
    own = {"authorization": f"Bearer {base64.b64decode(before['key']).decode()}"}
    for worker in release.node.live("worker").values():
        url = f"{worker.url}/v1/models"
        assert [httpx.get(url, headers=shown).status_code for shown in ({}, own)] == [401, 200]


def test_every_replica_lists_the_gateway_pods_oldest_first_with_one_leader(release):
    release.delete(replaced := min(release.node.live("gateway")))
    release.settle(without=[replaced])
    old, new = release.node.live("gateway").values()  # In the order in which they came.
    wanted = [(f"{old.ip}:8700", "leader"), (f"{new.ip}:8700", "follower")]

    def listed(pod):
        replicas = release.http.get(f"{pod.url}/admin/status").json()["replicas"]
        return [(it["address"], it["state"]) for it in replicas]

    wait_until(lambda: listed(old) == listed(new) == wanted, 60, wanted)


def test_a_drain_outlives_each_gateway_and_a_new_certificate(release):
    worker, before = min(release.node.live("worker")), release.secret("link")
    drain = ("drain", worker, "--admin-key", ADMIN_KEY)
    release.run(*drain, "--wait", url=release.node.endpoints[0])
    release.plane.call("DELETE", f"{release.api}/secrets/{RELEASE}-link")
    release.upgrade()
    assert release.secret("link") != before
    old = release.node.live("gateway")
    for pod in old.values():
        pod.mount_again()
    for name in old:
        release.delete(name)
        release.settle(without=[name], draining=[worker])
    release.run(*drain, "--undo", url=release.node.endpoints[1])
    release.settle()


def test_pods_join_and_leave_within_two_seconds(release):
    joins, leaves = [], []
    for _ in range(3):
        before = release.node.live("worker").keys()
        leaving = min(before)
        began = time.monotonic()
        release.delete(leaving)
        wait_until(lambda gone=leaving: all(gone not in view for view in release.views()))
        leaves.append(time.monotonic() - began)
        (joining,) = wait_until(lambda old=before: release.node.live("worker").keys() - old, 60)
        wait_until(lambda new=joining: all(new in view for view in release.views()))
        joins.append(time.monotonic() - release.node.pods[joining].ready_at)
    release.settle()
    print(f"slowest of 3, on both gateways: join {max(joins):.2f} s, leave {max(leaves):.2f} s")
    assert max(joins + leaves) < PROMPT_SECONDS


def test_an_api_restart_drops_no_request(release):
    workers, gateways = release.node.live("worker"), release.node.live("gateway").values()
    with release.traffic() as traffic:
        traffic.wait_served(*workers)
        release.plane.kill("kube-apiserver")
        try:
            wait_until(lambda: all("last known fleet" in gateway.log for gateway in gateways))
            traffic.wait_served(*workers, *release.node.endpoints)
        finally:
            release.plane.start_api()
        release.scale("decode", 3)
        release.settle(workers=5)
        traffic.wait_served(*release.node.live("worker"))
        release.scale("decode", 2)
        release.settle()
    print(f"{traffic.answered} requests across an API restart, none failed")
    assert not release.repairs()


@pytest.mark.timeout(600)
def test_replacing_every_worker_and_each_gateway_under_load_fails_no_request(release):
    node = release.node
    old = node.live("worker") | node.live("gateway")
    with release.traffic() as traffic:
        traffic.wait_served(*node.live("worker"), *node.endpoints)
        node.room = 5  # One spare for both pools, whose new version cannot hand off to the old.
        release.values["poolDefaults"]["version"] = "2.0.0"
        release.upgrade()
        release.settle(without=[name for name in old if old[name].component == "worker"])
        traffic.wait_served(*node.live("worker"))
        assert metric(node.endpoints[0], "pdrouter_revision_workers_up", revision="2.0.0") == 4

        release.delete(evicted := min(node.live("gateway")))
        release.settle(without=[evicted])
        traffic.wait_served(*node.endpoints)

        before = node.live("gateway")
        release.values["gateway"]["settings"]["targets"] = {"ttft_seconds": 1}
        release.upgrade()
        release.settle(without=before)
        traffic.wait_served(*node.endpoints)
    print(f"{traffic.answered} requests while {len(old) + 1} pods were replaced, none failed")
    assert {pod.exit_status for pod in old.values()} == {0}
    assert not release.repairs()
