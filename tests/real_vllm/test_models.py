"""Tiny gpt-oss and DeepSeek models cross our connector, from two ranks to one and from one to two.

The servers get the arguments and environment that the chart renders for its two-vendor examples,
changed only where a CPU needs it. Each pool takes both roles, so that two servers will do.
"""

import contextlib
import functools
import json
import random
import secrets
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from tests.cluster import chart
from tests.engines import calls
from tests.real_vllm import servers
from tests.real_vllm.pair import Pair
from tests.support.processes import PDROUTER

WINDOW = 64
LENGTHS = (3 * WINDOW, 4 * WINDOW + 1, 300)
WORDS = list(range(40, 48))  # So few that n-grams recur.
TOLERANCE = 2e-3  # In nats. Sums over two ranks round otherwise than over one.
KEY = "llm-worker-key/key"
SPLIT = "--placement", "split", "--worker-api-key", KEY
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
FOR_A_CPU = [
    *("--max-model-len=1024", "--max-num-seqs=4", "--kv-cache-memory-bytes=64M"),
    "--worker-extension-cls=controls.Controls",
]
# Each model's example, and what else its wide and its narrow pool get.
FLEETS = {
    "gpt-oss": (
        "h200-mi350x",
        {"extraArgs": ["--max-num-batched-tokens=160"], "env": {"VLLM_SYSTEM_START_DATE": "2001"}},
        {"extraArgs": [f"--speculative-config={json.dumps(NGRAM)}"], "kv": {"blockSize": 32}},
    ),
    "deepseek": ("deepseek-h200-mi300x", {}, {}),
}


def rendered(model, folder):
    example, *pools = FLEETS[model]
    written = yaml.safe_load((chart.EXAMPLE_FOLDER / f"{example}.yaml").read_text())
    defaults = written["poolDefaults"]
    values = {
        "gateway": {"settings": {"placement": "split"}},
        "poolDefaults": {
            "model": str(folder),
            "servedModelName": defaults["model"],
            "attentionBackend": "",
            "reservedCores": 0,
            "kv": {
                "connector": "kvtransfer",
                "dtype": "auto",
                "options": {"require_rdma": False, "stall_seconds": 60},
            },
        },
        "pools": {
            name: {"role": "both", "accelerator": "cpu", "tensorParallel": width}
            | {"resources": {"nvidia.com/gpu": 0, "amd.com/gpu": 0}}
            | own
            | {"extraArgs": defaults.get("extraArgs", []) + FOR_A_CPU + own.get("extraArgs", [])}
            for name, width, own in zip(written["pools"], (2, 1), pools, strict=True)
        },
    }
    templates = chart.pod_templates(chart.render(example, values))
    return [
        chart.launch(templates[it]["spec"]["containers"][0], "127.0.0.1") for it in written["pools"]
    ]


@pytest.fixture(scope="module", params=FLEETS)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def fleet(model, random_models, packages):
    """The wide server and the narrow one."""
    path = [packages, Path(__file__).parent, chart.CHART / "files"]
    own = {"PYTHONPATH": ":".join(map(str, path)), "VLLM_SERVER_DEV_MODE": "1"}

    def start(args, env):
        env = {name: env[name] for name in env.keys() - {"HOME", "HF_HOME"}}
        return servers.Vllm("--model", *args, env=env | own)

    launches = rendered(model, random_models / model)
    with servers.running(*(start(*launch) for launch in launches)) as started:
        yield started


@pytest.fixture(params=["2-to-1", "1-to-2"])
def pair(request, fleet):
    return Pair(*(fleet if request.param == "2-to-1" else reversed(fleet)))


@pytest.fixture(scope="module")
def gateways(fleet):
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda pair: stack.enter_context(calls.gateway(*pair.flags, *SPLIT)))


@pytest.fixture
def gateway(gateways, pair):
    return gateways(pair)


def post(server, path, **body):
    headers = {"authorization": f"Bearer {KEY}"}
    return httpx.post(server.url + path, json=body, headers=headers, timeout=calls.TIMEOUT)


def control(server, method, *args):
    reply = post(server, "/collective_rpc", method=method, args=args).raise_for_status()
    return reply.content and reply.json()["results"]


def prompt_of(length):
    return random.Random(length).choices(WORDS, k=length)


def answer(server, prompt, max_tokens=8):
    """Its tokens and their log-probabilities. The salt keeps it from any cache."""
    fields = {"temperature": 0, "logprobs": 0, "allowed_token_ids": WORDS, "max_tokens": max_tokens}
    reply = post(server, "/v1/completions", prompt=prompt, cache_salt=secrets.token_hex(), **fields)
    assert reply.status_code == 200, server.log
    logprobs = reply.json()["choices"][0]["logprobs"]
    return logprobs["tokens"], logprobs["token_logprobs"]


def gap(one, other):
    return max(abs(a - b) for a, b in zip(one[1], other[1], strict=True))


def test_split_equals_whole(fleet, pair, gateway):
    ranks = 2 if pair.decode is fleet[0] else 1
    for prompt in map(prompt_of, LENGTHS):
        whole, received = answer(pair.prefill, prompt), pair.received_tokens()
        with pair.moving(ranks):
            split = answer(gateway, prompt)
        print(f"{len(prompt)} tokens: log-probabilities within {gap(split, whole):.1e}")
        assert pair.received_tokens() - received == len(prompt) - 1
        assert split[0] == whole[0]
        assert gap(split, whole) < TOLERANCE
    assert fleet[1].metric("vllm:spec_decode_num_draft_tokens_total") > 0


def test_the_comparison_fails_if_one_rank_loses_one_group(pair, gateway, model):
    prompt = prompt_of(LENGTHS[-1])
    whole = answer(pair.prefill, prompt)
    for group in ("0", "1") if model == "gpt-oss" else ("0",):
        control(pair.decode, "lose_kv", group)
        try:
            split = answer(gateway, prompt)
        finally:
            control(pair.decode, "lose_kv", "none")
        print(f"without group {group}: log-probabilities off by {gap(split, whole):.2f}")
        assert gap(split, whole) > 20 * TOLERANCE


def test_only_the_kv_that_will_be_read_crosses(fleet, pair, gateway, model):
    before = pair.decode.metric("vllm:nixl_bytes_transferred_sum")
    ranks = 2 if pair.decode is fleet[0] else 1
    with pair.moving(ranks):
        answer(gateway, prompt_of(8 * WINDOW + 1), 1)
    # In float32. Each rank needs all of DeepSeek's three layers, the draft's included.
    values = {
        "gpt-oss": (8 * WINDOW + WINDOW) * 2 * 2 * 2 * 32,
        "deepseek": 8 * WINDOW * 3 * 576 * ranks,
    }
    assert pair.decode.metric("vllm:nixl_bytes_transferred_sum") - before == 4 * values[model]


def test_what_only_this_model_needs(pair, gateway, model):
    {"gpt-oss": check_prompt_ids, "deepseek": check_draft_layer}[model](pair, gateway)


def test_the_pair_passes_its_probe(pair):
    command = [*PDROUTER, "doctor", *pair.flags, "--worker-api-key", KEY, "--json"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    (found,) = json.loads(run.stdout)["pairs"]
    assert (found["verdict"], found["probed"]) == ("ok", True), found


def check_prompt_ids(pair, gateway):
    """The two servers put different dates in a chat's prompt."""
    path, messages = "/v1/chat/completions", [{"role": "user", "content": "Hello. " * 100}]
    chat = {"messages": messages, "temperature": 0, "max_tokens": 4}
    whole = post(pair.prefill, path, **chat, return_token_ids=True, cache_salt="whole").json()
    asked = post(gateway, path, **chat, return_token_ids=True)
    assert asked.headers["x-pdrouter-placement"] == "split"
    assert asked.json()["prompt_token_ids"] == whole["prompt_token_ids"]
    assert asked.json()["choices"][0]["token_ids"] == whole["choices"][0]["token_ids"]
    assert post(gateway, path, **chat).json()["prompt_token_ids"] is None

    chat["cache_salt"] = secrets.token_hex()
    leg = chat | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    handle = post(pair.prefill, path, **leg).json()["kv_transfer_params"]
    assert post(pair.decode, path, **chat, kv_transfer_params=handle).status_code == 500


def check_draft_layer(pair, gateway):
    """No answer shows a draft's KV, so this looks in the cache."""
    weights = []
    for server in (pair.decode, gateway):
        control(pair.decode, "weigh_and_clear_cache")
        answer(server, prompt_of(LENGTHS[0]), 1)
        weights.append(control(pair.decode, "weigh_and_clear_cache")[-1])
    assert len(weights[0]) == 3
    assert min(weights[0]) > 0
    # After a load, vLLM pads the first step with one more token.
    assert weights[1] == pytest.approx(weights[0], rel=1.5 / LENGTHS[0])
