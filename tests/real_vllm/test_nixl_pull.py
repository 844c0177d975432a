"""The gateway in front of two real vLLM servers with NixlConnector."""

import contextlib
import functools
import http.client
import itertools
import json

import httpx
import pytest

from tests.engines import calls
from tests.engines.recording import Reply, stand_in
from tests.real_vllm import servers
from tests.real_vllm.pair import Pair
from tests.support.processes import Server, wait_until

pytestmark = calls.QUIET

COUNTING = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"
STORY = [{"role": "user", "content": "Tell me a long story about a fox."}]


@pytest.fixture(scope="module")
def pair():
    with servers.running(
        servers.generating("kv_producer"), servers.generating("kv_consumer")
    ) as started:
        yield Pair(*started)


@pytest.fixture(scope="module")
def direct(pair):
    """What vLLM answers to a named call with no gateway and no handoff."""
    with calls.connect(pair.prefill.url) as clients:
        yield functools.cache(lambda name: calls.CALLS[name].run(clients))


@pytest.fixture(scope="module")
def recorded_gateways(pair, recorder):
    flags = [f"--{role}={recorder.watch(role, server)}" for role, server in pair._asdict().items()]
    with contextlib.ExitStack() as stack:
        clients = {}
        for name in calls.GATEWAYS:
            gateway = stack.enter_context(calls.named_gateway(name, *flags))
            clients[name] = stack.enter_context(calls.connect(gateway.url))
        yield clients


@pytest.fixture(scope="module")
def split(pair):
    with (
        calls.gateway(*pair.flags, "--placement", "split") as gateway,
        calls.connect(gateway.url) as clients,
    ):
        yield clients


@pytest.mark.parametrize(("via", "name"), calls.CASES)
def test_the_same_answer_as_directly(pair, direct, recorded_gateways, recorder, via, name):
    call, want = calls.CALLS[name], direct(name)
    with (
        recorder.call(f"{via}/{name}", want),
        pair.moving(calls.transfers(via, call)),
    ):
        assert call.run(recorded_gateways[via]) == want


@pytest.mark.parametrize("name", ["chat-stream", "completion-stream"])
def test_a_split_stream_that_is_cut_goes_on_from_its_ids(pair, direct, name):
    streams = []

    def cut_the_first(method, path, headers, body):
        sent = {"content-type": "application/json"}
        got = httpx.request(method, pair.decode.url + path, headers=sent, content=body, timeout=240)
        reply = Reply(got.status_code, got.headers.get("content-type", "text/plain"), got.text)
        if reply.content_type.startswith("text/event-stream"):
            streams.append(json.loads(body))
            if len(streams) == 1:
                return reply._replace(body="".join(reply.body.splitlines(True)[:6]))
        return reply

    want = direct(name)
    with (
        stand_in(cut_the_first) as one,
        stand_in(cut_the_first) as another,  # Or the rest would be served whole.
        calls.named_gateway(
            "split", "--prefill", pair.prefill.url, "--decode", one, "--decode", another
        ) as gateway,
        calls.connect(gateway.url) as clients,
        pair.moving(2),
    ):
        assert calls.CALLS[name].run(clients) == want
    _, rest = streams
    ids = rest.get("prompt") or rest["kv_transfer_params"]["prompt_token_ids"]
    assert len(ids) + rest["max_tokens"] == want["usage"][2]
    assert len(ids) > want["usage"][0]


def test_a_prompt_of_several_blocks_is_computed_once_and_moved(pair, split):
    filler = "The sky is blue and the grass is green. " * 28
    prompt = f"The password is walrus. {filler}As I said, the password is"
    received = pair.received_tokens()
    with pair.moving(1):
        answer = calls.complete(split, prompt=prompt)
    assert answer["usage"][0] > 2 * 128
    assert pair.received_tokens() - received == answer["usage"][0]
    assert "walrus" in answer["choices"][0]["text"]
    with calls.connect(pair.prefill.url) as clients:
        assert answer == calls.complete(clients, prompt=prompt)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": calls.QUESTION, "max_tokens": 2}),
        ("/v1/completions", {"prompt": COUNTING, "max_tokens": 2}),
        ("/v1/responses", {"input": calls.QUESTION, "max_output_tokens": 2}),
        ("/v1/messages", {"messages": calls.QUESTION, "max_tokens": 2}),
    ],
    ids=["chat", "completions", "responses", "messages"],
)
def test_a_client_neither_sets_nor_sees_handoff_fields(pair, split, path, fields, stream):
    # Were these to reach vLLM, it would hold blocks for nobody and reply with its address.
    mine = {"kv_transfer_params": {"do_remote_decode": True}, "request_id": "chosen"}
    mine["vllm_xargs"] = {"kv_transfer_params": "chosen"}
    body = {**calls.GREEDY, **fields, **mine, "stream": stream}
    with pair.moving(1):
        reply = split.http.post(path, json=body, headers={"x-data-parallel-rank": "7"})
    assert reply.status_code == 200
    assert reply.headers["x-pdrouter-placement"] == "split"
    for private in ("transfer_params", "remote_", "chosen", '"error":{'):
        assert private not in reply.text


def test_a_whole_request_cannot_ask_for_a_handoff(pair, recorded_gateways):
    body = {**calls.GREEDY, "prompt": COUNTING, "max_tokens": 2}
    body["kv_transfer_params"] = {"do_remote_decode": True}
    with pair.moving(0):
        reply = recorded_gateways["whole"].http.post("/v1/completions", json=body)
    assert reply.status_code == 200
    assert "transfer_params" not in reply.text


def test_blocks_are_freed_when_the_decode_server_never_reads_the_handle(pair, split):
    # The prefill leg has no stream_options, and the decode server refuses it before any handler.
    body = {**calls.GREEDY, "prompt": COUNTING, "stream_options": {"include_usage": True}}
    with pair.moving(0):
        reply = split.http.post("/v1/completions", json=body)
    assert reply.status_code == 400
    assert "stream" in reply.json()["error"]["message"].lower()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_answer_and_frees_its_blocks(pair, split, stream):
    def generated():
        return pair.decode.metric("vllm:generation_tokens_total")

    body = {**calls.GREEDY, "prompt": COUNTING, "max_tokens": 1500, "ignore_eos": True}
    before = generated()
    with pair.moving(1), posting(split, "/v1/completions", body | {"stream": stream}):
        wait_until(lambda: generated() > before + 2, 120)
    assert generated() < before + 1500


def test_a_client_that_leaves_during_prefill_frees_its_blocks(pair, split):
    def prefilled():
        return pair.prefill.metric("vllm:prefix_cache_queries_total")

    # The server computes 256 tokens a step, and reports after each.
    body = {**calls.GREEDY, "prompt": "Nobody will read this. " * 350}
    before = prefilled()
    with pair.moving(0), posting(split, "/v1/completions", body):
        wait_until(lambda: prefilled() > before, 120)


@contextlib.contextmanager
def posting(clients, path, body):
    """Send a request, read nothing, and hang up at the end of the block."""
    url = clients.http.base_url
    with contextlib.closing(http.client.HTTPConnection(url.host, url.port)) as connection:
        connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
        yield


def test_with_only_urls_the_gateway_probes_the_pair_and_serves(pair, direct):
    def verdicts():
        found = clients.http.get("/admin/status").json()["pairs"]["verdicts"]
        return {verdict for verdict, count in found.items() if count} - {"pending"}

    with (
        Server("serve", *pair.flags, ready_path="/ready") as gateway,
        calls.connect(gateway.url) as clients,
    ):
        assert wait_until(verdicts, 240, "the pair probe") == {"ok"}
        assert calls.chat(clients) == direct("chat")


# Last, because it kills a server of the pair.
def test_streams_continue_on_the_other_server_when_decode_is_killed(pair, split):
    with calls.connect(pair.prefill.url) as clients:
        want = [calls.reduce(stream) for stream in open_streams(clients)]

    streams = open_streams(split)
    heads = [list(itertools.islice(stream, 6)) for stream in streams]
    before = pair.prefill.metric("vllm:generation_tokens_total")
    assert pair.decode.metric("vllm:num_requests_running") == len(streams)
    pair.decode.kill()

    got = [calls.reduce([*head, *rest]) for head, rest in zip(heads, streams, strict=True)]
    assert got == want
    assert pair.prefill.metric("vllm:generation_tokens_total") > before
    assert calls.chat(split)["choices"][0]["text"] == "The capital of France is Paris"


def open_streams(clients):
    fields = {**calls.GREEDY, **calls.STREAM, "max_tokens": 60}
    return [
        clients.openai.chat.completions.create(messages=STORY, **fields),
        clients.openai.completions.create(prompt=COUNTING, **fields),
    ]
