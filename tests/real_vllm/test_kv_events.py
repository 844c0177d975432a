"""The exact index must foretell the `cached_tokens` that a real vLLM server then reports."""

import json
import logging
from random import Random

import httpx
import pytest

from pdrouter.config.kv_events import KvEvents
from pdrouter.config.settings import PoolSettings
from pdrouter.net import free_ports
from tests.engines import calls
from tests.gateway.kv_events.support import request_of
from tests.real_vllm import servers
from tests.support.processes import MODEL, wait_until

BLOCK = 32
BLOCKS = 40
WORDS = ["heron", "river", "stone", "cloud", "maple", "lantern", "north", "quiet"]
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def vllm():
    port, replay_port = free_ports(2)
    ends = {"endpoint": f"tcp://*:{port}", "replay_endpoint": f"tcp://*:{replay_port}"}
    server = servers.Vllm(
        *servers.GENERATING,
        *("--max-model-len", BLOCK * (BLOCKS - 2), "--block-size", BLOCK),
        *("--num-gpu-blocks-override", BLOCKS),
        *("--kv-events-config", json.dumps({"enable_kv_cache_events": True, **ends})),
    )
    with servers.running(server):
        yield server, (port, replay_port)


def bodies(seed):
    random = Random(seed)

    def text(words):
        return " ".join(random.choices(WORDS, k=words))

    first = {"role": "user", "content": text(120)}
    later = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": text(60)}]
    parts = [{"type": "text", "text": first["content"]}, {"type": "text", "text": text(40)}]
    prompt = text(100)
    return [
        {"messages": [first]},
        {"messages": [first]},
        {"messages": [first, *later]},
        {"messages": [first, *later], "tools": [TOOL]},
        {"messages": [{"role": "user", "content": parts}]},
        {"messages": [first], "cache_salt": "tenant"},
        {"messages": [first, *later], "cache_salt": "tenant"},
        {"prompt": prompt},
        {"prompt": [f"{prompt} {text(40)}"]},
        {"messages": [first]},
        {"prompt": random.choices(range(1000), k=BLOCK * (BLOCKS - 4) + 1)},  # Evicts most.
        {"messages": [first]},
        {"prompt": prompt},
    ]


@pytest.mark.parametrize("tokenizer", [None, MODEL], ids=["its-own-tokens", "local-tokenizer"])
def test_the_index_foretells_cached_tokens(vllm, rig, tokenizer, caplog, monkeypatch):
    (server, ports), (first, *rest) = vllm, bodies(tokenizer or "")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    caplog.set_level(logging.INFO)

    def send(body):
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = body | {"model": calls.MODEL, "max_tokens": 1}
        usage = httpx.post(server.url + path, json=body, timeout=300).json()["usage"]
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    def foretold(body):
        found = rig.run(locator.locate(request_of(body | {"model": calls.MODEL})))
        return found.tokens, found.held["vllm-0"]

    send(first)  # Before the gateway starts, so it must come by replay.
    events = KvEvents(*ports, tokenizer=tokenizer, tokenize_seconds=30)
    front = rig.gateway(PoolSettings("vllm", [server.url], kv_events=events))
    locator = front.gateway._locator
    facts = locator.streams["vllm-0"]
    wait_until(lambda: facts.state == "synced")
    wait_until(lambda: not tokenizer or "is ready" in caplog.text, 120)
    cached = []
    for body in rest:
        tokens, held = foretold(body)
        assert (tokens, held) == send(body)
        cached.append(held)
        whole = (tokens - 1) // BLOCK * BLOCK
        wait_until(lambda body=body, whole=whole: foretold(body)[1] == whole)
    assert min(cached[:4]) > 0
    assert cached[-2] < cached[-4]
    assert (facts.replayed > 0, facts.unreadable, facts.resets) == (True, 0, 0)
