"""A real API server judges the chart's objects."""

import pytest

from tests.cluster.chart import EXAMPLES, RELEASE, pod_templates, render
from tests.support.processes import wait_until

NO_IPC_LOCK = {"poolDefaults": {"ipcLock": False}}
EVERY_OPTION = {
    "gateway": {"service": {"type": "LoadBalancer", "annotations": {"a": "b"}}},
    "keys": {name: {"name": "keys", "key": name} for name in ("client", "admin", "worker")},
    "networkPolicy": {"monitoring": [{"namespaceSelector": {"matchLabels": {"a": "b"}}}]},
    "imagePullSecrets": [{"name": "pull"}],
    "listenAddress": "::",
    "poolDefaults": {
        "autoscaling": {"kind": "hpa"},
        "cacheClaim": "models",
        "volumes": [{"name": "templates", "configMap": {"name": "templates"}}],
        "volumeMounts": [{"name": "templates", "mountPath": "/templates"}],
        "podSecurityContext": {"supplementalGroups": [44]},
        "rollout": {"maxSurge": "25%"},
    },
}


@pytest.mark.parametrize(
    ("example", "values", "pod_security"),
    [
        *((name, {}, "privileged" if "h200" in name else "restricted") for name in EXAMPLES),
        pytest.param("h200-mi350x", NO_IPC_LOCK, "restricted", id="rdma-restricted"),
        pytest.param(
            "h200-mi350x", NO_IPC_LOCK | {"openshift": True}, "restricted", id="openshift"
        ),
        pytest.param("whole-request", EVERY_OPTION, "restricted", id="every-option"),
        pytest.param(None, {}, "restricted", id="defaults"),
    ],
)
def test_the_objects_and_their_pods_are_accepted(plane, example, values, pod_security):
    namespace = plane.namespace(pod_security)
    plane.install(namespace, example, values)

    def counts(group, kind, field):
        objects = plane.items(f"/apis/{group}/namespaces/{namespace}/{kind}")
        return {it["metadata"]["name"]: field(it) for it in objects}

    # A budget counts only the pods that were admitted and that its selector matches.
    wanted = counts("apps/v1", "deployments", lambda it: it["spec"]["replicas"])
    assert wanted
    wait_until(
        lambda: (
            wanted
            == counts("policy/v1", "poddisruptionbudgets", lambda it: it["status"]["expectedPods"])
        ),
        60,
        f"the pods of {wanted}",
    )


def test_a_pool_keeps_its_size_when_an_autoscaler_takes_over(plane):
    namespace = plane.namespace()
    path = f"/apis/apps/v1/namespaces/{namespace}/deployments/{RELEASE}-cpu"
    scaled = {"pools": {"cpu": {"autoscaling": {"kind": "hpa"}}}}
    plane.install(namespace, "cpu-only")
    plane.install(namespace, "cpu-only", scaled)
    assert plane.call("GET", path)["spec"]["replicas"] == 2
    plane.patch(f"{path}/scale", {"spec": {"replicas": 5}})
    plane.install(namespace, "cpu-only", scaled)
    assert plane.call("GET", path)["spec"]["replicas"] == 5


def test_ipc_lock_is_what_the_restricted_policy_refuses(plane):
    namespace = plane.namespace("restricted")
    plane.install(namespace, None)
    pod = pod_templates(render("h200-mi350x"))["h200"]
    pod["metadata"]["name"] = "rdma"
    reply = plane.http.post(f"/api/v1/namespaces/{namespace}/pods?dryRun=All", json=pod)
    assert reply.status_code == 403
    assert "IPC_LOCK" in reply.text


@pytest.mark.parametrize(
    ("account", "rights"), [("gateway", {("pods", "list"), ("pods", "watch")}), ("worker", set())]
)
def test_an_account_has_these_rights_and_no_more(plane, account, rights):
    namespace = plane.namespace()
    plane.install(namespace, None)

    def rights_in(where):
        review = plane.call(
            "POST",
            "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews",
            {"spec": {"namespace": where}},
            headers={"authorization": f"Bearer {plane.token(namespace, f'{RELEASE}-{account}')}"},
        )
        rules = review["status"]["resourceRules"]
        granted = {(kind, verb) for r in rules for kind in r["resources"] for verb in r["verbs"]}
        return {right for right in granted if not right[0].startswith("selfsubject")}

    assert rights_in(namespace) == rights
    assert not rights_in("default")
