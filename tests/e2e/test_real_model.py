"""The whole path for real: the official client, the gateway, a model, and KV over UCX."""

import asyncio
import contextlib
import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import httpx
import openai
import pytest
from jsonschema import validate

from pdrouter.cli.up import LIMITS
from pdrouter.worker.settings import socket_endpoints
from tests.support.forked import Forked
from tests.support.processes import MODEL, Server, metric, wait_until
from tests.worker.support import workers as start_workers

pytestmark = pytest.mark.timeout(900)

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def wait_for_pairs(up):
    """Requests are served whole until the pair probe, if there is one, has passed."""

    def verdicts():
        return httpx.get(f"{up.url}/admin/status", verify=False).json()["pairs"]["verdicts"].keys()

    wait_until(lambda: "pending" not in verdicts(), 600, "the pair probe")
    assert verdicts() <= {"ok"}


@contextlib.contextmanager
def fleet(size, *flags):
    """A gateway and the last decode worker, as `up` would start them but with one load of the
    model. The walk-through's test runs `up` itself."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        flags = "--device=cpu", "--threads=1", f"--kv-events-folder={folder}", *flags
        live, replay = socket_endpoints(folder, "{port}")
        events, pools = {"endpoint": live, "replay_endpoint": replay}, []
        for role in "prefill", "decode":
            own = [(f"--role={role}", *flags)] * size
            started = stack.enter_context(start_workers(*own, popen=Forked))
            urls = [worker.url for worker in started]
            pools.append({"name": role, "role": role, "workers": urls, "kv_events": events})
        limits = {"drain_delay_seconds": 0, "first_token_seconds": LIMITS.first_token_seconds}
        config = Path(folder, "fleet.yaml")
        config.write_text(
            json.dumps({"version": 1, "placement": "split", "pools": pools, "limits": limits})
        )
        gateway = stack.enter_context(Server("serve", "--config", config, ready_path="/ready"))
        wait_for_pairs(gateway)
        yield gateway, started[-1]


@pytest.fixture(scope="module")
def up():
    with fleet(2) as (gateway, _):
        yield gateway


@pytest.fixture
def client(up):
    return openai.OpenAI(base_url=f"{up.url}/v1", api_key="none", max_retries=0)


def workers(up):
    return {w["name"]: w["url"] for w in httpx.get(f"{up.url}/admin/workers").json()["workers"]}


def ask(client, messages, **options):
    create = client.chat.completions.with_raw_response.create
    return create(model=MODEL, messages=messages, temperature=0, **options)


def test_a_streamed_answer_is_sensible_and_its_kv_crossed(up, client):
    def prompt_tokens(source):
        name = "vllm:prompt_tokens_by_source_total"
        decoders = [url for worker, url in workers(up).items() if worker.startswith("decode")]
        return sum(metric(url, name, source=source) for url in decoders)

    computed, received = prompt_tokens("local_compute"), prompt_tokens("external_kv_transfer")
    raw = ask(client, QUESTION, stream=True, max_tokens=20, stream_options={"include_usage": True})
    *pieces, last = raw.parse()
    assert "Paris" in "".join(piece.choices[0].delta.content or "" for piece in pieces)
    assert prompt_tokens("local_compute") - computed == 1
    assert prompt_tokens("external_kv_transfer") - received == last.usage.prompt_tokens - 1
    decode = workers(up)[raw.headers["x-pdrouter-decode"]]
    transport = "ucx" if sys.platform == "linux" else "tcp"
    assert metric(decode, "kvtransfer_bytes_total", transport=transport) > 0


def test_both_sdks_complete_a_forced_tool_call(up, client):
    schema = {
        "type": "object",
        "properties": {"country": {"type": "string", "maxLength": 20}},
        "required": ["country"],
    }
    function = {"name": "capital_of", "parameters": schema}
    chat = client.chat.completions.create(
        model=MODEL,
        messages=QUESTION,
        tools=[{"type": "function", "function": function}],
        tool_choice="required",
    )
    (call,) = chat.choices[0].message.tool_calls
    with client.responses.stream(
        model=MODEL,
        input=QUESTION,
        tools=[{"type": "function", **function}],
        tool_choice={"type": "function", "name": "capital_of"},
    ) as stream:
        (item,) = stream.get_final_response().output
    with anthropic.Anthropic(base_url=up.url, api_key="none", max_retries=0).messages.stream(
        model=MODEL,
        messages=QUESTION,
        max_tokens=200,
        tools=[{"name": "capital_of", "input_schema": schema}],
        tool_choice={"type": "tool", "name": "capital_of"},
    ) as stream:
        message = stream.get_final_message()
    (block,) = message.content
    assert (chat.choices[0].finish_reason, message.stop_reason) == ("tool_calls", "tool_use")
    assert call.function.name == item.name == block.name == "capital_of"
    for arguments in (json.loads(call.function.arguments), json.loads(item.arguments), block.input):
        validate(arguments, schema)


def test_a_second_turn_goes_to_the_prefill_worker_that_holds_the_first(client):
    topics = ["lighthouses", "volcanoes", "honey bees"]
    # The template's own system text would be a cached start that they all share.
    # They are long, or a busy machine could make another worker seem faster than the cache.
    talks = [[{"role": "system", "content": f"Write a sentence about {t}. " * 56}] for t in topics]
    with ThreadPoolExecutor() as together:  # So they spread, whichever worker seems the faster.
        firsts = list(together.map(lambda talk: ask(client, talk, max_tokens=6), talks))
    assert len({raw.headers["x-pdrouter-prefill"] for raw in firsts}) == 2
    for talk, first in zip(talks, firsts, strict=True):
        said = {"role": "assistant", "content": first.parse().choices[0].message.content}
        second = ask(client, [*talk, said, {"role": "user", "content": "Go on."}], max_tokens=2)
        assert second.headers["x-pdrouter-prefill"] == first.headers["x-pdrouter-prefill"]
        cached = second.parse().usage.prompt_tokens_details.cached_tokens
        assert cached > first.parse().usage.prompt_tokens - 16


async def test_200_requests_half_abandoned_leave_nothing_behind(up):
    rng, slots, limits = random.Random(2), asyncio.Semaphore(12), httpx.Limits(max_connections=None)

    async def request(http, number):
        body = {"prompt": f"{number} sheep. " * rng.randint(1, 4), "max_tokens": 4}
        body["stream"] = rng.random() < 0.7
        patience = rng.choice([0.01, 0.1, 1, 2]) * rng.random() if number % 2 else None
        async with slots:
            with contextlib.suppress(TimeoutError):
                reply = await asyncio.wait_for(http.post("/v1/completions", json=body), patience)
                assert reply.status_code == 200
                assert '"error"' not in reply.text

    async with httpx.AsyncClient(base_url=up.url, timeout=300, limits=limits) as http:
        await asyncio.gather(*(request(http, number) for number in range(200)))
    assert up.metric("pdrouter_requests_total", outcome="abandoned") > 30
    wait_until(lambda: up.metric("pdrouter_requests_active") == 0)
    assert up.metric("pdrouter_worker_inflight") == up.metric("pdrouter_kv_handles") == 0
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    for url in workers(up).values():
        for name in ("kvtransfer_leases", *(f"vllm:{gauge}" for gauge in gauges)):
            wait_until(lambda url=url, name=name: metric(url, name) == 0, 60, name)
        assert metric(url, "vllm:nixl_num_kv_expired_reqs_total") == 0  # Freed, not timed out.


def test_an_answer_outlives_its_decode_worker():
    story = [{"role": "user", "content": "Tell a short story about a lighthouse keeper."}]
    options = {"max_tokens": 60, "stream": True, "stream_options": {"include_usage": True}}
    with fleet(1, "--kv-dtype=float32") as (up, decode):
        client = openai.OpenAI(base_url=f"{up.url}/v1", api_key="none", max_retries=0)
        calm = list(ask(client, story, **options).parse())
        disturbed = []
        for piece in ask(client, story, **options).parse():
            disturbed.append(piece)
            if len(disturbed) == 10:
                decode.kill()
        assert up.metric("pdrouter_streams_continued_total") == 1

    def summary(pieces):
        text = "".join(piece.choices[0].delta.content or "" for piece in pieces[:-1])
        usage = pieces[-1].usage
        return text, usage.prompt_tokens, usage.completion_tokens, len({p.id for p in pieces})

    assert summary(disturbed) == summary(calm)
