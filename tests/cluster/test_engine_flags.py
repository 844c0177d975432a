"""The engines' own parsers read what the chart renders, and its pools can hand off."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import pytest
import yaml

from pdrouter.engines.registry import find
from pdrouter.planner.parsers import NONE, VLLM_FAMILIES, Parsers
from tests.cluster import call_vllm, parse_flags
from tests.cluster.chart import ROOT, launch, pod_templates, render

POD_IP = "192.0.2.7"
PYTHONS = {"vllm": ROOT / ".venv-vllm/bin/python", "sglang": sys.executable}
KEYS = {"keys": {name: {"name": "keys", "key": name} for name in ("client", "worker")}}
# Stands in for SGLang's entry point: it gives what the parser would get, and what `ps` shows.
LAUNCH_SERVER = """import json, sys
assert __name__ == "__main__"
print(json.dumps([sys.argv[1:], open("/proc/self/cmdline").read()]))
"""
SGLANG = {"engine": "sglang", "version": "0.5.23", "attentionBackend": "triton"}
SGLANG_ROCM = {"mi350x": {"image": {"tag": "v0.5.23-rocm"}}}
NATIVE = {"attentionBackend": "", "kv": {"checkCompatibility": False}}
SPARE = {"spare": {"role": "both", "tensorParallel": 2}}
OURS = {"connector": "kvtransfer", "options": {"wire_dtype": "fp8_e4m3fn"}}
OFFLOADER = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
OFFLOADING = {"otherConnectors": [OFFLOADER], "loadFailurePolicy": "recompute"}

CASES = {
    "h200-mi350x": ("h200-mi350x", KEYS),
    "whole-request": ("whole-request", {}),
    "cpu-only": ("cpu-only", {}),
    "pinned": ("whole-request", {"poolDefaults": {"revision": "0a1b"}}),
    "native-attention": ("h200-mi350x", {"poolDefaults": NATIVE}),
    "with-both": ("h200-mi350x", {"pools": SPARE}),
    "vllm-kvtransfer": ("h200-mi350x", {"poolDefaults": {"kv": OURS}}),
    "vllm-offloading": ("h200-mi350x", {"poolDefaults": {"kv": OFFLOADING}}),
    "vllm-mooncake": (
        "h200-mi350x",
        {"poolDefaults": {"kv": {"connector": "mooncake", "leaseSeconds": 0}}},
    ),
    **{
        f"sglang-{connector}": (
            "h200-mi350x",
            KEYS
            | {
                "poolDefaults": SGLANG | {"kv": {"connector": connector, "leaseSeconds": 0}},
                "pools": SGLANG_ROCM,
            },
        )
        for connector in ("nixl", "mooncake", "mori")
    },
}


@dataclass
class Pool:
    engine: str
    role: str
    tag: str
    words: list
    env: dict
    args: dict = None


def pools_of(example, values):
    templates = pod_templates(render(example, values))
    del templates["gateway"]
    for template in templates.values():
        (container,) = template["spec"]["containers"]
        engine = "vllm" if container["command"] == ["vllm", "serve"] else "sglang"
        role, tag = (
            template["metadata"]["labels"]["pdrouter/role"],
            container["image"].split(":")[1],
        )
        words, env = launch(container, POD_IP)
        if engine == "sglang":
            words = as_sglang_gets_them([*container["command"], *words], env)
        yield Pool(engine, role, tag, words, env)


def as_sglang_gets_them(command, env):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sglang").mkdir()
        Path(folder, "sglang/launch_server.py").write_text(LAUNCH_SERVER)
        output = subprocess.check_output(command, executable=sys.executable, env=env, cwd=folder)
    words, process_list = json.loads(output)
    assert env["WORKER_API_KEY"] not in process_list
    return words


def bare_metal_pools():
    text = (ROOT / "docs/bare-metal.md").read_text().replace("\\\n", "")
    for role, line in zip(
        ("prefill", "decode"), re.findall(r".* vllm serve .*", text), strict=True
    ):
        prefix, _, flags = line.partition(" vllm serve ")
        env = dict(re.findall(r"(\w+)=(\S+)", prefix))
        yield Pool("vllm", role, "", shlex.split(flags), env)


@pytest.fixture(scope="module")
def fleets(tmp_path_factory):
    fleets = {name: list(pools_of(*case)) for name, case in CASES.items()}
    fleets["bare-metal"] = list(bare_metal_pools())
    fleets["misspelt"] = [
        Pool("vllm", "both", "", ["m", "--kv-cache-dtype=fp9"], {}),
        Pool("sglang", "both", "", ["--model-path=m", "--block-size=64"], {}),
    ]
    fleets["families"] = [
        Pool(
            "vllm",
            "both",
            "",
            ["m", *Parsers(it.get("tools", NONE), it.get("reasoning", NONE)).flags()],
            {},
        )
        for it in [*yaml.safe_load(VLLM_FAMILIES.read_text()), {"tools": "x"}, {"reasoning": "x"}]
    ]
    home = str(tmp_path_factory.mktemp("home"))
    for engine, python in PYTHONS.items():
        pools = [pool for fleet in fleets.values() for pool in fleet if pool.engine == engine]
        done = subprocess.run(
            [python, "-B", parse_flags.__file__, engine],
            input=json.dumps([pool.words for pool in pools]),
            env=os.environ | {"HOME": home, "HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
        for pool, args in zip(pools, json.loads(done.stdout), strict=True):
            pool.args = args
    return fleets


def pairs(fleet):
    sources = [pool for pool in fleet if pool.role != "decode"]
    destinations = [pool for pool in fleet if pool.role != "prefill"]
    assert sources
    assert destinations
    return product(sources, destinations)


@pytest.mark.parametrize("name", [*CASES, "bare-metal"])
def test_the_engine_accepts_the_flags_and_knows_the_variables(fleets, name):
    sglang_source = "".join(
        (parse_flags.SGLANG / "srt" / path).read_text()
        for path in ("environ.py", "utils/network.py")
    )
    for pool in fleets[name]:
        assert pool.args, pool.words
        known = pool.args.get("variables") or re.findall(r"SGLANG_\w+", sglang_source)
        assert {name for name in pool.env if name.startswith(pool.engine.upper())} <= set(known)


def test_both_engines_load_the_revision(fleets):
    assert [pool.args["revision"] for pool in fleets["pinned"]] == ["0a1b", "0a1b"]


def test_the_parsers_can_refuse(fleets):
    assert [pool.args for pool in fleets["misspelt"]] == [None, None]


@pytest.mark.parametrize("name", ["h200-mi350x", "native-attention", "with-both", "bare-metal"])
def test_vllm_pools_pass_the_nixl_handshake(fleets, name):
    for source, destination in pairs(fleets[name]):
        ours, theirs = source.args, destination.args
        sending, receiving = ours["kv_transfer_config"], theirs["kv_transfer_config"]
        assert sending["kv_connector"] == receiving["kv_connector"] == "NixlConnector"
        assert sending["kv_role"] != "kv_consumer"
        assert receiving["kv_role"] != "kv_producer"
        extra = sending["kv_connector_extra_config"]
        assert extra == receiving["kv_connector_extra_config"]
        for key in ("model_tag", "served_model_name", "dtype", "kv_cache_dtype", "block_size"):
            assert ours[key] == theirs[key]
        assert ours["block_size"]  # Left to themselves, the vendors choose different ones.
        assert source.tag == destination.tag
        if name == "native-attention":
            assert extra["enforce_handshake_compat"] is False
        else:
            assert extra.get("enforce_handshake_compat", True)
            assert ours["attention_backend"] == theirs["attention_backend"] == "TRITON_ATTN"


@pytest.mark.parametrize("name", ["h200-mi350x", "native-attention", "with-both"])
def test_the_side_channel_is_on_the_pods_address(fleets, name):
    assert {pool.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] for pool in fleets[name]} == {POD_IP}


def test_vllm_has_every_familys_parsers(fleets):
    unknown = [pool.words[1] for pool in fleets["families"] if not pool.args]
    assert unknown == ["--tool-call-parser=x", "--reasoning-parser=x"]


def test_our_connector_gets_its_options_and_the_pods_address(fleets):
    for pool in fleets["vllm-kvtransfer"]:
        transfer = pool.args["kv_transfer_config"]
        source = ROOT / f"{transfer['kv_connector_module_path'].replace('.', '/')}.py"
        assert f"class {transfer['kv_connector']}(" in source.read_text()
        assert transfer["kv_connector_extra_config"] == OURS["options"] | {"kv_lease_duration": 360}
        assert pool.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] == POD_IP


def test_an_offloader_runs_after_the_handoffs_connector(fleets):
    for pool in fleets["vllm-offloading"]:
        transfer = pool.args["kv_transfer_config"]
        handoff, other = transfer["kv_connector_extra_config"]["connectors"]
        assert (handoff["kv_connector"], other) == ("NixlConnector", OFFLOADER)
        assert transfer["kv_load_failure_policy"] == "recompute"


def test_the_mixed_vendor_example_moves_fp8_through_uccl(fleets):
    for pool in fleets["h200-mi350x"]:
        assert pool.args["kv_cache_dtype"] == "fp8"
        extra = pool.args["kv_transfer_config"]["kv_connector_extra_config"]
        assert (extra["backends"], extra["kv_lease_duration"]) == (["UCCL"], 360)
        assert pool.env["VLLM_API_KEY"] == "keys/worker"


@pytest.mark.parametrize("connector", ["nixl", "mooncake", "mori"])
def test_sglang_pools_meet_where_the_gateway_sends_them(fleets, connector):
    ((source, destination),) = pairs(fleets[f"sglang-{connector}"])
    for key in ("model_path", "served_model_name", "page_size", "kv_cache_dtype"):
        assert source.args[key] == destination.args[key]
    for pool in (source, destination):
        assert pool.args["disaggregation_mode"] == pool.role
        assert pool.args["disaggregation_transfer_backend"] == connector
        assert pool.args["api_key"] == "keys/worker"
        assert pool.env["SGLANG_HOST_IP"] == POD_IP
    expected_port = find("sglang", connector).option_defaults["bootstrap_port"]
    assert source.args["disaggregation_bootstrap_port"] == expected_port


def test_pools_that_serve_whole_load_no_connector(fleets):
    for pool in fleets["whole-request"] + fleets["cpu-only"]:
        assert pool.args.get("kv_transfer_config") is None
        assert pool.args.get("disaggregation_mode", "null") == "null"


def test_vllm_requires_the_key_on_every_route_but_health_and_metrics(tmp_path):
    objects = render("cpu-only", {"poolDefaults": {"env": {"PYTHONPATH": "/own"}}})
    spec = pod_templates(objects)["cpu"]["spec"]
    words, env = launch(container := spec["containers"][0], POD_IP)
    (volume,) = (it for it in spec["volumes"] if it.get("configMap") == {"name": "llm-worker"})
    (mount,) = (it for it in container["volumeMounts"] if it["name"] == volume["name"])
    assert env["PYTHONPATH"] == f"/own:{mount['mountPath']}"
    for name, text in objects["ConfigMap", "worker"]["data"].items():
        (tmp_path / name).write_text(text)
    env |= {"PYTHONPATH": str(tmp_path), "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [PYTHONS["vllm"], "-B", call_vllm.__file__, *words]
    assert json.loads(subprocess.check_output(command, env=os.environ | env)) == {
        "/health": [200, 200],
        "/metrics": [200, 200],
        "/v1/completions": [401, 200],
        "/invocations": [401, 200],
        "/tokenize": [401, 200],
    }
