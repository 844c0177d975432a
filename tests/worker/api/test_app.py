"""The routes, on emulated workers."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtransfer import KvClaim
from pdrouter.worker.api.bodies import ChatBody, CompletionBody
from pdrouter.worker.emulated.language import chat_prompt, encode, expected_answer
from tests.worker.support import CHAT, COMPLETIONS, Worker, text_of, uncached

MESSAGES = [{"role": "user", "content": "Tell me about Zürich, 東京 and the sea. " * 4}]
PROMPT = "Once upon a time"


@pytest.fixture(scope="module")
def worker():
    flags = "--served-model-name", "m", "--max-model-len", 4096
    with Worker("--emulate", "instant", *flags) as worker:
        yield worker
        worker.wait_idle()
        assert "Traceback" not in worker.log
        assert "Zürich" not in worker.log


@pytest.fixture(scope="module")
def client(worker):
    with openai.OpenAI(base_url=f"{worker.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_chat(client):
    reply = client.chat.completions.create(
        model="m", messages=MESSAGES, max_tokens=99, max_completion_tokens=5
    )
    assert reply.choices[0].message.content == expected_answer(MESSAGES, 5)
    assert reply.choices[0].finish_reason == "length"
    assert reply.usage.prompt_tokens == len(encode(chat_prompt(MESSAGES)))
    assert reply.usage.completion_tokens == 5


def test_a_chat_with_no_limit_ends_by_itself(client):
    (choice,) = client.chat.completions.create(model="m", messages=MESSAGES).choices
    assert choice.message.content == expected_answer(MESSAGES, None)
    assert choice.finish_reason == "stop"


def test_a_stream_has_one_event_for_each_token(client):
    role, *tokens, usage = client.chat.completions.create(
        model="m",
        messages=MESSAGES,
        max_tokens=7,
        stream=True,
        stream_options={"include_usage": True},
        extra_headers={"X-Request-Id": "mine"},
    )
    assert role.choices[0].delta.role == "assistant"
    words = expected_answer(MESSAGES, 7).split()
    assert [chunk.choices[0].delta.content for chunk in tokens] == [f" {word}" for word in words]
    assert [chunk.choices[0].finish_reason for chunk in tokens] == [None] * 6 + ["length"]
    assert (usage.choices, usage.usage.completion_tokens) == ([], 7)
    assert {chunk.id for chunk in (role, *tokens, usage)} == {"chatcmpl-mine"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("spell", [str, encode])
def test_batches_with_n(worker, stream, spell):
    prompts = ["one " * 30, "two"]
    body = {"prompt": [spell(prompt) for prompt in prompts], "n": 3, "echo": True}
    texts = [""] * 6
    for reply in worker.events(body) if stream else [worker.answer(body)]:
        for choice in reply["choices"]:
            texts[choice["index"]] += choice["text"]
    assert texts == [prompt + expected_answer(prompt, 16) for prompt in prompts for _ in range(3)]


def test_continuing_a_message_gives_the_rest_of_the_answer(worker):
    sent = expected_answer(MESSAGES, 4)
    body = {
        "messages": [*MESSAGES, {"role": "assistant", "content": sent}],
        "max_tokens": 6,
        "continue_final_message": True,
        "add_generation_prompt": False,
    }
    assert sent + text_of(worker.answer(body)) == expected_answer(MESSAGES, 10)


ANSWER = expected_answer(PROMPT, 16)
THIRD_TOKEN = encode(ANSWER)[2]


@pytest.mark.parametrize(
    ("options", "text", "finish", "stop_reason"),
    [
        ({"stop": ANSWER[10:14]}, ANSWER[:10], "stop", ANSWER[10:14]),
        ({"stop": ["?", ANSWER[-2:] + "!"]}, ANSWER, "length", None),
        (
            {"stop": ANSWER[2:6], "include_stop_str_in_output": True},
            ANSWER[:6],
            "stop",
            ANSWER[2:6],
        ),
        ({"stop": " ", "min_tokens": 3}, ANSWER[:12], "stop", " "),
        ({"stop_token_ids": [THIRD_TOKEN]}, ANSWER[:12], "stop", THIRD_TOKEN),
    ],
)
def test_stopping(worker, options, text, finish, stop_reason):
    body = {"prompt": PROMPT} | options
    events, whole = worker.events(body), worker.answer(body)
    assert "".join(map(text_of, events)) == text_of(whole) == text
    for (choice,) in (events[-1]["choices"], whole["choices"]):
        assert (choice["finish_reason"], choice["stop_reason"]) == (finish, stop_reason)


def test_a_stop_token_cannot_come_before_min_tokens(worker):
    first = encode(ANSWER)[0]
    body = {"prompt": PROMPT, "min_tokens": 5, "stop_token_ids": [first], "return_token_ids": True}
    tokens = worker.answer(body)["choices"][0]["token_ids"]
    assert len(tokens) >= 5
    assert first not in tokens[:5]


def test_token_ids_agree_with_tokenize(worker):
    body = {"messages": MESSAGES, "max_tokens": 3, "return_token_ids": True}
    tokenized = worker.http.post("/tokenize", json={"messages": MESSAGES}).json()
    reply, (first, *events) = worker.answer(body), worker.events(body)
    assert reply["prompt_token_ids"] == first["prompt_token_ids"] == tokenized["tokens"]
    assert (tokenized["count"], tokenized["max_model_len"]) == (len(tokenized["tokens"]), 4096)
    streamed = [token for event in events for token in event["choices"][0]["token_ids"]]
    assert reply["choices"][0]["token_ids"] == streamed == encode(text_of(reply))
    assert worker.http.post("/tokenize", json={"prompt": PROMPT}).json()["tokens"] == encode(PROMPT)


FORTY_WORDS = [{"role": "user", "content": " abc" * 40}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("completions", {"prompt": list(range(1, 41))}),
        ("chat/completions", {"messages": FORTY_WORDS}),
        ("responses", {"input": FORTY_WORDS}),
        ("messages", {"messages": FORTY_WORDS, "max_tokens": 1}),
    ],
)
def test_cached_tokens_follow_the_salt(worker, path, body):
    def cached(body):
        usage = worker.http.post(f"/v1/{path}", json=body).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    body = uncached(body)
    assert [cached(body), cached(body), cached(uncached(body))] == [0, 32, 0]


def test_it_says_that_it_is_emulated(worker, client):
    (card,) = client.models.list().data
    assert (card.id, card.emulated, card.max_model_len) == ("m", True, 4096)
    assert worker.answer({"prompt": "x"})["system_fingerprint"].endswith("-emulated")
    assert worker.metric("pdrouter_worker_info", emulated="true", profile="instant") == 1
    assert "Emulated worker ready" in worker.log


def test_metrics_describe_the_pool(worker):
    claim = KvClaim("emulated/HuggingFaceTB/SmolLM2-135M-Instruct", 1, 1, 8, 16).to_labels()
    known = {name: value for name, value in claim.items() if value and name != "converts"}
    assert worker.metric("kvtransfer_format_info", dtype="fp8_e4m3fn", **known) == 1
    assert worker.metric("kvtransfer_transport_info", transport="tcp") == 1
    assert worker.metric("vllm:cache_config_info", block_size="16", num_gpu_blocks="65536") == 1
    assert worker.metric("process_start_time_seconds") > 0
    assert "_created" not in worker.http.get("/metrics").text
    assert worker.http.get("/version").json()["version"]


def test_harmless_fields_are_ignored(worker):
    extras = {"tools": [], "response_format": {"type": "text"}, "stop": None, "new_field": [1]}
    parts = [{"role": "user", "content": [{"type": "text", "text": MESSAGES[0]["content"]}]}]
    reply = worker.answer({"messages": parts, "max_tokens": 2} | extras)
    assert text_of(reply) == expected_answer(MESSAGES, 2)


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"prompt": "x", "model": "other"}, 404, "`other` does not exist"),
        ({"prompt": "x", "model": 5}, 400, "model"),
        ({}, 400, "prompt"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": ["x", ""]}, 400, "empty"),
        ({"prompt": [[]]}, 400, "empty"),
        ({"prompt": [1, -1]}, 400, "token ids"),
        ({"prompt": [True]}, 400, "token ids"),
        ({"prompt": [1, "x"]}, 400, "token ids"),
        ({"prompt": [2**32]}, 400, "token ids"),
        ({"prompt": [{}]}, 400, "text or a list"),
        ({"prompt": ["x"] * 129}, 400, "128"),
        ({"prompt": ["x"] * 2, "n": 65}, 400, "128"),
        ({"prompt": [1] * 4081}, 400, "maximum context length is 4096"),
        ({"prompt": "x" * 300_000}, 400, "maximum context length is 4096"),
        ({"prompt": "x", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": "x", "min_tokens": 17}, 400, "min_tokens"),
        ({"prompt": "x", "temperature": -1}, 400, "temperature"),
        ({"prompt": "x", "top_p": 0}, 400, "top_p"),
        ({"prompt": "x", "n": 0}, 400, "$.n"),
        ({"prompt": "x", "stop": [""]}, 400, "stop"),
        ({"prompt": "x", "logprobs": 21}, 400, "logprobs"),
        ({"prompt": "x", "logit_bias": {"-1": 1}}, 400, "logit_bias"),
        ({"prompt": "x", "cache_salt": ""}, 400, "cache_salt"),
        ({"prompt": "x", "stream_options": {"include_usage": True}}, 400, "stream_options"),
        ({"prompt": "x", "echo": True, "logprobs": 0}, 400, "echo"),
        ({"prompt": "x", "prompt_logprobs": 0}, 400, "prompt_logprobs"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"content": "x"}]}, 400, "role"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "image_url"),
        ({"messages": MESSAGES, "tools": [{"type": "function"}]}, 400, "tools"),
        ({"messages": MESSAGES, "response_format": {"type": "json_schema"}}, 400, "json_schema"),
        ({"messages": MESSAGES, "tool_choice": "required"}, 400, "tool_choice"),
        ({"messages": MESSAGES, "kv_transfer_params": {"prompt_token_ids": []}}, 400, "token_ids"),
        (
            {"messages": MESSAGES, "kv_transfer_params": {"prompt_token_ids": [-1]}},
            400,
            "token ids",
        ),
        ({"messages": MESSAGES, "continue_final_message": True}, 400, "add_generation_prompt"),
        ({"messages": MESSAGES, "top_logprobs": 2}, 400, "logprobs"),
    ],
)
def test_bad_requests(worker, body, status, cause):
    reply = worker.post(body)
    assert reply.status_code == reply.json()["error"]["code"] == status
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("method", "path", "content", "status"),
    [
        ("POST", COMPLETIONS, b"", 400),
        ("POST", COMPLETIONS, b"[]", 400),
        ("POST", COMPLETIONS, b'{"prompt": "\xff"}', 400),
        ("POST", COMPLETIONS, b'{"prompt": "\\ud800"}', 400),
        pytest.param("POST", COMPLETIONS, b'{"prompt":' + b"[" * 100_000, 400, id="deep"),
        ("POST", "/tokenize", b"{}", 400),
        ("POST", "/tokenize", b'{"prompt": ["a", "b"]}', 400),
        ("GET", CHAT, b"", 405),
        ("POST", "/v1/embeddings", b"{}", 404),
    ],
)
def test_bad_http(worker, method, path, content, status):
    reply = worker.http.request(method, path, content=content)
    assert reply.status_code == reply.json()["error"]["code"] == status


@pytest.mark.parametrize("origin", ["https://example.com", "http://{host}", "null"])
@pytest.mark.parametrize("path", [COMPLETIONS, "/tokenize", "/health"])
def test_a_web_page_cannot_call_a_worker_with_no_key(worker, origin, path):
    host = f"example.com:{worker.port}"
    headers = {"host": host, "origin": origin.format(host=host), "content-type": "text/plain"}
    reply = worker.http.post(path, content='{"prompt": "x"}', headers=headers)
    assert reply.status_code == reply.json()["error"]["code"] == 403


@pytest.mark.parametrize(
    ("flags", "variable"), [(["--api-key", "secret"], "other"), ([], "secret\n")]
)
def test_a_key_guards_all_but_health_and_metrics(worker, flags, variable):
    split = worker.prefill({"prompt": PROMPT})
    calls = [("POST", path) for path in (CHAT, COMPLETIONS, "/tokenize", "/health", "/nothing")]
    calls += [("GET", "/v1/models"), ("GET", "/version")]
    environment = {"PDROUTER_WORKER_API_KEY": variable}
    with Worker("--emulate", "instant", *flags, env=environment) as keyed:
        for shown in (None, "Bearer other", "Bearer secre", "Basic secret"):
            headers = {"authorization": shown} if shown else {}
            replies = [keyed.http.request(*call, json=split, headers=headers) for call in calls]
            assert {reply.status_code for reply in replies} == {401}
        assert keyed.metric("vllm:prompt_tokens_total") == 0
        # The handle is still good, so the worker did not act on it for a stranger.
        reply = keyed.post(split, headers={"authorization": "Bearer secret"})
        assert text_of(reply.json()) == ANSWER
        assert "secret" not in keyed.log


def test_an_oversized_body_is_refused_before_it_is_sent(worker):
    with socket.create_connection(("127.0.0.1", worker.port), timeout=60) as sock:
        sock.sendall(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 40000000\r\n\r\n")
        assert sock.recv(100).startswith(b"HTTP/1.1 413")


FIELDS = sorted({*ChatBody.__struct_fields__, *CompletionBody.__struct_fields__} - {"stream"})
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.integers()
    | st.floats()
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@settings(max_examples=300)
@given(
    st.sampled_from([CHAT, COMPLETIONS, "/tokenize"]),
    st.dictionaries(st.sampled_from([*FIELDS, "kv_transfer_params"]), VALUES, max_size=2),
)
def test_no_body_is_a_server_error(worker, path, fields):
    body = {"prompt": "x", "messages": MESSAGES, "max_tokens": 2} | fields
    assert worker.http.post(path, content=json.dumps(body)).status_code in (200, 400)


def test_a_full_pool_queues_and_preempts(slow_profile):
    prompts = [f"story {number} " * 10 for number in range(12)]
    with Worker("--emulate", slow_profile, "--kv-blocks", 16) as worker:
        with ThreadPoolExecutor(len(prompts)) as threads:
            bodies = [{"prompt": prompt, "max_tokens": 60} for prompt in prompts]
            replies = list(threads.map(worker.answer, bodies))
        assert list(map(text_of, replies)) == [expected_answer(prompt, 60) for prompt in prompts]
        assert worker.metric("vllm:num_preemptions_total") > 0
        worker.wait_idle()


def test_a_request_may_fill_the_whole_pool():
    with Worker("--emulate", "instant", "--kv-blocks", 2) as worker:
        reply = worker.answer({"messages": [{"role": "u", "content": ""}], "ignore_eos": True})
        assert reply["usage"]["total_tokens"] == 32


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_request(slow_profile, stream):
    with Worker("--emulate", slow_profile) as worker:
        with worker.send({"prompt": "x", "max_tokens": 100_000, "n": 2, "stream": stream}):
            worker.wait_for("vllm:num_requests_running", 2)
        worker.wait_idle()
        assert worker.metric("vllm:request_success_total", finished_reason="abort") == 2
