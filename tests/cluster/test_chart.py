"""What the chart renders and refuses, with no cluster."""

import json
import re
import subprocess

import httpx
import pytest
import yaml

from pdrouter.cli.fleet_flags import settings_from
from pdrouter.cli.main import build_parser
from pdrouter.config import fleet_file
from pdrouter.config.settings import Limits, TenantLimits, TenantSettings
from tests.cluster.chart import (
    CHART,
    EXAMPLES,
    ROOT,
    TOOLS,
    HelmError,
    helm,
    launch,
    mount_gateway,
    pod_templates,
    render,
)
from tests.gateway.fleet.kubernetes.mock_api import write_kubeconfig
from tests.planner.support import FAMILIES, flags_of
from tests.support.processes import Server, free_port

MIXED = "h200-mi350x"
EVENTS = {"enabled": True, "settings": {"max_blocks": 4_000_000}}
SECRET = {"name": "keys", "key": "k"}
TEAM = {"name": "a", "keys": [SECRET]}
UNCHECKED = {"kv": {"checkCompatibility": False}}
OURS = {"poolDefaults": {"kv": {"connector": "kvtransfer"}}}
EAGLE = '--speculative-config={"method": "eagle3", "model": "draft"}'
STORED = ROOT / "tests/cluster/stored"  # Values from the examples and manual of release 0.1.0.


def decode(**values):
    return {"pools": {"mi350x": values}}


def wide(gpus, vendor="amd"):
    return {"tensorParallel": gpus, "resources": {f"{vendor}.com/gpu": gpus}}


def args_of(objects, pool):
    return pod_templates(objects)[pool]["spec"]["containers"][0]["args"]


def native_pair(block_size):
    defaults = {"attentionBackend": "FLASH_ATTN", "kv": {"blockSize": block_size}}
    return {"poolDefaults": defaults} | decode(attentionBackend="ROCM_AITER_FA")


def matches(selector, template):
    return selector["matchLabels"].items() <= template["metadata"]["labels"].items()


@pytest.mark.parametrize("example", EXAMPLES)
def test_helm_finds_no_fault(example):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, example=example)


@pytest.mark.parametrize("example", [*EXAMPLES, None])
def test_the_gateway_starts_from_the_rendered_file_even_with_no_api_server(example, tmp_path):
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", f"http://127.0.0.1:{free_port()}", "t")
    objects = render(example, {"gateway": {"settings": {"kubernetes": {"kubeconfig": kubeconfig}}}})
    templates = pod_templates(objects)
    spec = templates.pop("gateway")["spec"]
    args, env = mount_gateway(objects, tmp_path)
    with Server("serve", *args, "--host=127.0.0.1", env=env) as gateway:
        assert httpx.get(f"{gateway.url}/ready").status_code == 503
        assert [json.loads(line) for line in gateway.log.splitlines()]
    settings = fleet_file.load(tmp_path / "fleet.yaml")
    assert {pool.name: pool.role for pool in settings.pools} == {
        name: template["metadata"]["labels"]["pdrouter/role"]
        for name, template in templates.items()
    }
    limits = settings.limits
    assert spec["terminationGracePeriodSeconds"] > limits.drain_delay_seconds + limits.drain_seconds


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (decode(version="0.35.1"), '`version` is "0.35.0" and "0.35.1"'),
        ({"poolDefaults": {"version": "0.33.0"}}, "decodes from reused blocks"),
        ({"poolDefaults": {"version": "nightly"}}, "decodes from reused blocks"),
        ({"poolDefaults": UNCHECKED} | decode(version="0.34.9"), "decodes from reused blocks"),
        (decode(kv={"leaseSeconds": 30}), "`kv.leaseSeconds` is 360 and 30"),
        (decode(kv={"leaseSeconds": 5}), "/kv/leaseSeconds"),
        (decode(kv={"connector": "mooncake"}), "is for vLLM with NIXL"),
        ({"keys": {"worker": SECRET}}, "would lend `keys.worker`"),
        ({"keys": {"worker": SECRET, "admin": SECRET}}, "would lend `keys.worker`"),
        ({"gateway": {"service": {"type": "LoadBalancer"}}}, "a LoadBalancer would open"),
        ({"gateway": {"service": {"type": "NodePort"}}}, "a NodePort would open"),
        ({"gateway": {"settings": {"allow_anonymous": True}}}, "/allow_anonymous"),
        (decode(env={"VLLM_API_KEY": "own"}), "name that in `keys.worker`"),
        (decode(extraArgs=["--api_key", "own"]), "name that in `keys.worker`"),
        ({"keys": {"client": {"name": "", "key": ""}}}, "/keys/client/name"),
        ({"keys": {"client": None}}, "client"),
        ({"networkPolicy": {"enabled": None}}, "enabled"),
        ({"poolDefaults": {"kv": {"checkCompatibility": None}}}, "checkCompatibility"),
        (decode(model="/models/gpt-oss", servedModelName="openai/gpt-oss-120b"), "`model` is"),
        (decode(attentionBackend="ROCM_AITER_FA"), "`attentionBackend` is"),
        ({"poolDefaults": {"attentionBackend": ""}}, "chooses its own attention backend"),
        ({"poolDefaults": {"attentionBackend": ""}}, "TRITON_MLA, which an MLA model needs"),
        (decode(accelerator="cpu"), "a CPU has an attention backend that no GPU has"),
        (native_pair(64), "Set `kv.blockSize` to 32"),
        (decode(kv={"blockSize": 16}), "`kv.blockSize` is 64 and 16"),
        (decode(kv={"dtype": "auto"}), "`kv.dtype` is fp8 and auto"),
        (decode(kv={"fp8Encoding": "fnuz"}), "`kv.fp8Encoding` is fn and fnuz"),
        (decode(kv={"fp8Encoding": ""}), "set `kv.fp8Encoding`"),
        (decode(kv={"nixlBackend": "UCX"}), "`kv.nixlBackend` is UCCL and UCX"),
        (decode(kv={"checkCompatibility": False}), "`kv.checkCompatibility` is true and false"),
        (decode(kv={"connector": "mori"}), "is nixl, mooncake or kvtransfer"),
        (decode(kv={"connector": "kvtransfer"}), "`kv.connector` is nixl and kvtransfer"),
        (OURS | decode(image={"repository": ""}), "in which pdrouter is installed"),
        (OURS | decode(extraArgs=["-pp", "2"]), "no pipeline or context parallelism"),
        (OURS | decode(extraArgs=["--decode_context_parallel_size=11"]), "or context parallelism"),
        (OURS | decode(attentionBackend="ROCM_ATTN"), "cannot read the KV of ROCM_ATTN"),
        (OURS | decode(kv={"dtype": "fp8_e5m2"}), "only with `attentionBackend: FLASHINFER`"),
        (OURS | decode(accelerator="cpu"), "reads only `kv.dtype: auto`"),
        (decode(engine="builtin", kv={"options": {"a": 1}}), "are for vLLM"),
        (decode(kv={"options": {"kv_lease_duration": 9}}), "/kv/options/kv_lease_duration"),
        (
            decode(tensorParallel=4, resources={"amd.com/gpu": "2"}),
            "need 4 GPUs, and `resources` asks for 2",
        ),
        (decode(dataParallel=2), "need 2 GPUs"),
        (decode(extraArgs=["--kv_offloading_size", "8"]), "would replace the pool's KV connector"),
        (decode(extraArgs=["-tp", "2"]), "Take it out of `extraArgs`"),
        (decode(extraArgs=["-ac.backend=FLASH_ATTN"]), "a second attention backend"),
        (decode(extraArgs=["-ac", '{"backend": "FLASH_ATTN"}']), "a second attention backend"),
        (decode(extraArgs=["--dtype", "float16"]), '--dtype is "auto" and "float16"'),
        (decode(extraArgs=[EAGLE]), 'draft is "none" and "eagle3"'),
        (decode(extraArgs=["-sc.method", "deepseek_mtp"]), 'draft is "none" and "mtp"'),
        (decode(extraArgs=["--disable-hybrid-kv-cache-manager"]), 'is "false" and "true"'),
        (decode(revision="0a1b"), '`revision` is "" and "0a1b"'),
        (decode(parsers={"tools": "a b"}), "/parsers/tools"),
        (decode(model="openai/gpt-oss-20b"), "no other pool"),
        (decode(engine="builtin"), "no other pool"),
        ({"pools": {"h200": wide(2, "nvidia"), "mi350x": wide(3)}}, "divide"),
        (decode(extraArgs=["--block_size=16"]), "Take it out of `extraArgs`"),
        (decode(kvEvents=EVENTS, extraArgs=["--kv-events-config={}"]), "out of `extraArgs`"),
        (decode(kvEvents=EVENTS) | {"listenAddress": "::"}, "KV events on IPv4 only"),
        (decode(kvEvents={"settings": {"port": 1}}), "/kvEvents/settings"),
        (decode(resources={"cpu": "500m"}), "whole number above `reservedCores`"),
        (decode(autoscaling={"kind": "keda"}), "set `autoscaling.prometheusUrl`"),
        (decode(model=""), "set `model`"),
        (decode(replica=2), "replica"),
        (decode(role="encode"), "/pools/mi350x/role"),
        ({"pools": {"gateway": {}}}, "that name is the gateway's"),
        ({"pools": {"My_Pool": {}}}, "My_Pool"),
        ({"keys": {"client": {"name": "keys"}}}, "/keys/client"),
        ({"gateway": {"settings": {"api_keys": ["plain"]}}}, "/gateway/settings/api_keys"),
        ({"gateway": {"settings": {"tenants": [TEAM]}}}, "/gateway/settings/tenants"),
        ({"tenants": [TEAM | {"keys": ["plain"]}]}, "/tenants/0/keys/0"),
        ({"tenants": [TEAM | {"keys": [{}]}]}, "/tenants/0/keys/0"),
        ({"tenants": [TEAM | {"name": "${PDROUTER_ADMIN_KEY}"}]}, "/tenants/0/name"),
        ({"tenants": [TEAM, TEAM]}, "two tenants have that name"),
        ({"tenants": [TEAM], "keys": {"admin": SECRET}}, "`keys.admin` has the key k"),
    ],
)
def test_bad_values_are_refused_with_their_cause(values, cause):
    with pytest.raises(HelmError, match=re.escape(cause)):
        render(MIXED, values)


def test_tenants_get_their_keys_from_secrets_and_are_billed_for_every_gpu(started):
    secrets = [{"name": "b", "key": entry} for entry in ("old", "new")]
    other = {"name": "no", "keys": secrets, "weight": 0.5, "limits": {"tokens_per_minute": 10**7}}
    values = {"tenants": [TEAM, other], "gateway": {"service": {"type": "LoadBalancer"}}}
    settings, _ = started(render(MIXED, values | decode(**wide(4))))
    assert settings.tenants == [
        TenantSettings("a", ["keys/k"]),
        TenantSettings("no", ["b/old", "b/new"], 0.5, limits=TenantLimits(None, 10**7)),
    ]
    assert not settings.allow_anonymous
    assert {pool.name: pool.gpus for pool in settings.pools} == {"h200": 1, "mi350x": 4}


def test_flags_that_leave_the_handshake_alone_may_differ():
    ngram = ["--speculative-config", '{"method": "ngram"}', "-ac.flash_attn_version=3"]
    values = decode(extraArgs=["--dtype", "bfloat16", *ngram])
    values["pools"]["h200"] = {"extraArgs": ["--dtype=bfloat16", "--max-num-seqs", "8"]}
    assert args_of(render(MIXED, values), "mi350x")[-3:] == ngram


def test_each_pool_gets_its_familys_parsers_unless_it_names_its_own():
    qwen = "Qwen/Qwen3-32B"
    cases = [({"model": name}, parsers) for name, parsers in FAMILIES.items()] + [
        ({"model": "/weights", "servedModelName": qwen}, ("hermes", "qwen3")),
        ({"model": qwen, "parsers": {"tools": "none", "reasoning": "mine"}}, ("none", "mine")),
        ({"model": qwen, "extraArgs": ["--tool_call_parser", "mine"]}, ("none", "qwen3")),
    ]
    pools = {f"p{place}": pool for place, (pool, _) in enumerate(cases)}
    objects = render(None, {"poolDefaults": {"version": "0.35.0"}, "pools": pools})
    for name, (_, parsers) in zip(pools, cases, strict=True):
        flags = flags_of(args_of(objects, name))
        assert (
            tuple(flags.get(f"--{it}-parser", "none") for it in ("tool-call", "reasoning"))
            == parsers
        )
        assert ("--enable-auto-tool-choice" in flags) == (parsers[0] != "none")


@pytest.mark.parametrize(("version", "told"), [("0.35.0", False), ("0.36.0rc1", True)])
def test_vllm_takes_a_broken_streams_token_ids(version, told):
    objects = render("whole-request", {"pools": {"amd": {"version": version}}})
    assert ("--enable-prompt-token-ids" in args_of(objects, "amd")) == told


def test_h200_and_amd_pair_on_their_own_kernels():
    (container,) = pod_templates(render(MIXED, native_pair(32)))["mi350x"]["spec"]["containers"]
    args, env = launch(container, "")
    assert ("--attention-backend=ROCM_AITER_FA" in args, env["VLLM_ROCM_USE_AITER"]) == (True, "1")


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_gateway_listens_where_workers_publish_kv_events(example, tmp_path):
    objects = render(example, {"poolDefaults": {"kvEvents": EVENTS}})
    mount_gateway(objects, tmp_path)
    admitted = objects["NetworkPolicy", "worker"]["spec"]["ingress"][0]["ports"]
    for pool in fleet_file.load(tmp_path / "fleet.yaml").pools:
        events = pool.kv_events
        flags = " ".join(pod_templates(objects)[pool.name]["spec"]["containers"][0]["args"])
        assert re.search(rf'("endpoint":"tcp://\*:|events-port=){events.port}', flags)
        assert re.search(rf'(replay_endpoint":"tcp://\*:|replay-port=){events.replay_port}', flags)
        assert admitted[-2:] == [{"port": events.port}, {"port": events.replay_port}]
        assert events.max_blocks == 4_000_000
    assert "5557" not in str([it for (kind, _), it in render(example).items() if kind != "Secret"])


@pytest.fixture
def started(tmp_path, monkeypatch):
    """The settings with which the rendered gateway would start, and each pool's container."""

    def started(objects):
        containers = {
            name: it["spec"]["containers"][0] for name, it in pod_templates(objects).items()
        }
        del containers["gateway"]
        args, env = mount_gateway(objects, tmp_path)
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        return settings_from(build_parser("serve").parse_args(["serve", *args])), containers

    return started


@pytest.mark.parametrize("example", ["emulated", "whole-request"])
@pytest.mark.parametrize(
    ("values", "key"),
    [
        ({}, "llm-worker-key/key"),
        ({"keys": {"client": SECRET}}, "llm-worker-key/key"),
        ({"keys": {"worker": SECRET}, "gateway": {"allowAnonymous": True}}, "keys/k"),
        ({"keys": {"generateWorker": False}}, None),
    ],
)
def test_every_engine_gets_the_key_that_the_gateway_sends(started, example, values, key):
    objects = render(example, values)
    settings, containers = started(objects)
    assert (("Secret", "worker-key") in objects) == (key == "llm-worker-key/key")
    for pool in settings.pools:
        args, env = launch(containers[pool.name], "")
        held = [value for name, value in env.items() if name.endswith("API_KEY")]
        assert (pool.api_key, held) == (key, [key] if key else [])
        assert not [word for word in args if "api-key" in word]


@pytest.mark.parametrize(
    ("values", "seconds"),
    [
        ({}, 360),
        ({"poolDefaults": {"kv": {"leaseSeconds": 0}}}, Limits().first_token_seconds + 60),
        (
            {
                "poolDefaults": {"kv": {"leaseSeconds": 0}},
                "gateway": {"settings": {"limits": {"first_token_seconds": 900.5}}},
            },
            961,
        ),
        ({"poolDefaults": {"kv": {"leaseSeconds": 0, "nixlBackend": "UCX"}}}, None),
    ],
)
def test_the_gateway_and_vllm_have_one_lease(started, values, seconds):
    settings, containers = started(render(MIXED, values))
    for pool in settings.pools:
        args = containers[pool.name]["args"]
        extra = json.loads(args[args.index("--kv-transfer-config") + 1])[
            "kv_connector_extra_config"
        ]
        assert pool.lease_seconds == extra.get("kv_lease_duration") == seconds


def test_the_gateway_and_vllm_count_the_same_ranks(started):
    ranks = {"dataParallel": 4, "maxInflight": 64, "resources": {"amd.com/gpu": 4}}
    objects = render(MIXED, decode(kvEvents=EVENTS, **ranks))
    pool = started(objects)[0].pools[1]
    assert (pool.data_parallel_size, pool.max_inflight) == (4, 64)
    assert "--data-parallel-size=4" in args_of(objects, "mi350x")
    assert objects["NetworkPolicy", "worker"]["spec"]["ingress"][0]["ports"][-2:] == [
        {"port": port, "endPort": port + 3}
        for port in (pool.kv_events.port, pool.kv_events.replay_port)
    ]


def test_our_connector_pairs_formats_that_nixl_cannot(started):
    unlike = decode(kv={"fp8Encoding": "fnuz", "blockSize": 16}, attentionBackend="ROCM_AITER_FA")
    unlike["pools"]["mi350x"] |= wide(3) | {"extraArgs": [EAGLE, "-pp=1"]}
    unlike["pools"]["h200"] = wide(2, "nvidia")
    settings, _ = started(render(MIXED, OURS | unlike))
    assert {(p.connector, p.kv, p.lease_seconds) for p in settings.pools} == {("nixl", None, 360)}


def test_the_gateway_and_built_in_workers_have_one_lease(started):
    settings, containers = started(
        render("emulated", {"poolDefaults": {"kv": {"leaseSeconds": 9}}})
    )
    for pool in settings.pools:
        worker = build_parser("worker").parse_args(["worker", *containers[pool.name]["args"]])
        assert pool.lease_seconds == worker.lease_seconds == 9


@pytest.mark.parametrize(
    "overlay", [None, *sorted(STORED.glob("overlay-*"))], ids=lambda it: it and it.stem
)
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("cpu-only", {}),
        ("emulated", {}),
        ("whole-request", {}),
        (MIXED, {"poolDefaults": {"kv": {"nixlBackend": "UCX"}}}),  # As that manual offered.
        (MIXED, {"poolDefaults": {"version": "0.35.0"}}),
    ],
)
def test_stored_values_still_give_their_fleet(started, name, change, overlay):
    written = yaml.safe_load((STORED / f"{name}.yaml").read_text())
    more = ("--values", overlay) if overlay else ()
    settings, containers = started(render(STORED / f"{name}.yaml", change, *more))
    assert {pool.name: pool.role for pool in settings.pools} == {
        pool: own.get("role", "both") for pool, own in written["pools"].items()
    }
    assert containers.keys() == written["pools"].keys()


def test_the_stored_values_that_could_answer_wrongly_are_refused():
    with pytest.raises(HelmError, match=r"Set `version` to 0\.35\.0"):
        render(STORED / f"{MIXED}.yaml")


def test_a_pools_false_and_zero_override_the_defaults():
    objects = render(MIXED, decode(ipcLock=False, replicas=0, env={"BYTES": 4_000_000_000}))
    assert objects["Deployment", "mi350x"]["spec"]["replicas"] == 0
    assert "IPC_LOCK" not in str(objects["Deployment", "mi350x"])
    assert "IPC_LOCK" in str(objects["Deployment", "h200"])
    assert "'4000000000'" in str(objects["Deployment", "mi350x"])


@pytest.mark.parametrize(("claim", "request_"), [("", "200Gi"), ("models", None)])
def test_a_download_to_the_nodes_disk_is_made_known_to_the_scheduler(claim, request_):
    objects = render(MIXED, decode(modelStorage="200Gi", cacheClaim=claim))
    resources = pod_templates(objects)["mi350x"]["spec"]["containers"][0]["resources"]
    assert resources["requests"].get("ephemeral-storage") == request_
    assert "ephemeral-storage" not in resources["limits"]


def test_gpu_pods_can_be_aligned_to_a_numa_node_and_keep_a_core_free():
    for pool, gpu in (("h200", "nvidia.com/gpu"), ("mi350x", "amd.com/gpu")):
        (container,) = pod_templates(render(MIXED))[pool]["spec"]["containers"]
        limits = container["resources"]["limits"]
        assert limits == container["resources"]["requests"]
        assert limits.keys() == {"cpu", "memory", "rdma/roce", gpu}
        assert int(launch(container, "")[1]["OMP_NUM_THREADS"]) == limits["cpu"] - 1


@pytest.mark.parametrize(
    ("values", "args"),
    [({"openshift": True}, ()), ({}, ("--api-versions", "security.openshift.io/v1"))],
)
def test_on_openshift_the_cluster_chooses_the_ids(values, args):
    objects = render(MIXED, values | {"poolDefaults": {"ipcLock": False}}, *args)
    for template in pod_templates(objects).values():
        assert template["spec"]["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}


def test_workers_admit_only_gateways_and_each_other():
    objects = render(MIXED, {"networkPolicy": {"clients": []}})
    templates = pod_templates(objects)

    def selected(selector):
        return {name for name, template in templates.items() if matches(selector, template)}

    policy = objects["NetworkPolicy", "worker"]["spec"]
    assert selected(policy["podSelector"]) == {"h200", "mi350x"}
    peers = [selected(peer["podSelector"]) for rule in policy["ingress"] for peer in rule["from"]]
    assert peers == [{"gateway"}, {"h200", "mi350x"}]
    (only,) = objects["NetworkPolicy", "gateway"]["spec"]["ingress"]
    assert [selected(peer["podSelector"]) for peer in only["from"]] == [{"gateway"}]
    assert only["ports"] == [{"port": "link"}]


def test_replicas_look_for_gateway_pods_on_the_port_that_they_open(started):
    objects = render(MIXED)
    replicas, templates = started(objects)[0].replicas, pod_templates(objects)
    selector = {"matchLabels": dict(pair.split("=") for pair in replicas.selector.split(","))}
    assert [name for name, it in templates.items() if matches(selector, it)] == ["gateway"]
    ports = templates["gateway"]["spec"]["containers"][0]["ports"]
    assert {"name": "link", "containerPort": replicas.port} in ports


def test_an_operators_secret_takes_the_place_of_the_charts_certificate():
    objects = render(MIXED, {"gateway": {"linkSecret": "from-cert-manager"}})
    assert ("Secret", "link") not in objects
    assert "'secretName': 'from-cert-manager'" in str(objects["Deployment", "gateway"])


@pytest.mark.parametrize(
    ("gateway", "requests", "limit"),
    [
        ({}, {"cpu": 1, "memory": "512Mi"}, "4Gi"),
        ({"processes": 4}, {"cpu": 4, "memory": "2048Mi"}, "16Gi"),
        (
            {"processes": 2, "resources": {"requests": {"cpu": "1500m"}}},
            {"cpu": "1500m", "memory": "1024Mi"},
            "8Gi",
        ),
    ],
)
def test_a_gateways_resources_follow_its_processes(gateway, requests, limit):
    (container,) = pod_templates(render(None, {"gateway": gateway}))["gateway"]["spec"][
        "containers"
    ]
    assert container["resources"] == {"requests": requests, "limits": {"memory": limit}}


@pytest.mark.parametrize(
    ("kind", "scaler"), [("keda", "ScaledObject"), ("hpa", "HorizontalPodAutoscaler")]
)
def test_autoscalers_own_the_replicas_and_read_gauges_that_the_gateway_has(kind, scaler):
    scaling = {"kind": kind, "prometheusUrl": "http://p:9090"}
    objects = render(MIXED, decode(autoscaling=scaling))
    deployment, spec = objects["Deployment", "mi350x"], objects[scaler, "mi350x"]["spec"]
    assert "replicas" not in deployment["spec"]
    assert spec["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert (scaler, "h200") not in objects
    assert re.findall(r"pdrouter_pool_\w+", str(spec)) == ["pdrouter_pool_workers_wanted"]
    scaling |= {"requestsPerWorker": 32, "kvUsage": 0.8}
    ranks = {"dataParallel": 2, "resources": {"amd.com/gpu": 2}}
    spec = render(MIXED, decode(autoscaling=scaling, **ranks))[scaler, "mi350x"]["spec"]
    assert re.findall(r"(?:threshold|[vV]alue)': '([\d.]+)'", str(spec)) == ["2", "32", "0.8"]
    gauges = re.findall(r"pdrouter_pool_\w+", str(spec))
    with (
        Server("worker", "--emulate=instant") as worker,
        Server("serve", "--decode", worker.url, ready_path="/ready") as gateway,
    ):
        assert [gateway.metric(gauge, pool="decode") for gauge in gauges] == [0, 0, 0]


@pytest.mark.parametrize(
    ("claim", "key", "volume"),
    [("", {}, "emptyDir"), ("shared", {"name": "mine", "key": "k"}, "persistentVolumeClaim")],
)
def test_gateways_record_on_a_volume_with_one_key(claim, key, volume):
    assert "record" not in str(pod_templates(render(MIXED))["gateway"])
    values = {"gateway": {"record": {"enabled": True, "claim": claim}}, "keys": {"record": key}}
    objects = render(MIXED, values)
    pod = pod_templates(objects)["gateway"]["spec"]
    (container,) = pod["containers"]
    (mount,) = [
        it for it in container["volumeMounts"] if f"--record={it['mountPath']}" in container["args"]
    ]
    assert [volume in it for it in pod["volumes"] if it["name"] == mount["name"]] == [True]
    (given,) = [it["valueFrom"] for it in container["env"] if it["name"] == "PDROUTER_RECORD_KEY"]
    assert given["secretKeyRef"] == (key or {"name": "llm-record-key", "key": "key"})
    assert (("Secret", "record-key") in objects) == (not key)


def test_the_pages_values_render():
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    overlays = [
        it
        for text in blocks
        for it in yaml.safe_load_all(text)
        if it.keys() & {"keys", "poolDefaults"}
    ]
    assert overlays
    plain = render(MIXED)
    key = {name: it for name, it in plain.items() if name[0] == "Secret"}  # New each time.
    for values in overlays:
        assert render(MIXED, values) | key != plain


def test_compose_accepts_its_file():
    command = [TOOLS / "docker-compose", "--file", ROOT / "deploy/compose.yaml", "config"]
    services = yaml.safe_load(subprocess.check_output(command))["services"]
    assert services["gateway-2"]["build"]["context"] == str(ROOT)
