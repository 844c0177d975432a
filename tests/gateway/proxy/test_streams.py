"""Stream framing, and streams that outlive their worker."""

import asyncio
import threading

import anthropic
import openai
import pytest

from pdrouter.routing.dispatcher import Dispatcher
from pdrouter.routing.events import Probe, Stalled, WorkerReport
from pdrouter.worker.emulated import language
from tests.support.mock_engine import chunk, sse
from tests.support.processes import wait_until
from tests.support.rig import CHAT, MESSAGES, answer, chat, events_in, pool, read_until, text_in

DONE = b"data: [DONE]\n\n"
ROLE = chunk({"role": "assistant"})
STOP = chunk({}, "stop")
USAGE = {"stream_options": {"include_usage": True}}
PROMPT_TOKENS = len(language.encode(language.chat_prompt(MESSAGES)))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_text_survives_any_framing(rig, newline):
    _, decode, front = rig.pair()
    words = ["żółw 🐢 亀", "[DONE]", '"error":', "\n\n", '"finish_reason":null', "x_params"]
    first, *rest = [chunk({"content": word}) for word in words]

    async def dribble(call):
        call.begin()
        for byte in (b": keep-alive\n\n" + ROLE + first + first).replace(b"\n", newline):
            await call.send(bytes([byte]))
            await asyncio.sleep(0)
        await call.send(b"".join([*rest, STOP, DONE]).replace(b"\n", newline))
        call.end()

    decode.behaviour = dribble
    events = front.events(chat())
    assert text_in(events) == words[0] + "".join(words)
    assert events[-1] == "[DONE]"


def test_each_event_is_relayed_before_the_next_is_written(rig):
    _, decode, front = rig.pair()
    seen = threading.Semaphore(0)
    events = [ROLE + chunk({"content": "a"}), chunk({"content": "b"}), STOP, DONE]

    async def step(call):
        call.begin()
        for event in events:
            await call.send(event)
            await asyncio.to_thread(seen.acquire, timeout=60)
        call.end()

    decode.behaviour = step
    with front.open(chat(stream=True)) as sock:
        assert b"content-type: text/event-stream" in read_until(sock, events[0])
        for event in events[1:]:
            seen.release()
            read_until(sock, event)
        seen.release()


def fleet(rig, sglang=False, **options):
    """Two decode workers, of which the first takes the first request."""
    prefill = rig.engine(sglang_role="prefill" if sglang else None)
    first, second = (rig.engine(sglang_role="decode" if sglang else None) for _ in range(2))
    front = rig.gateway(pool("prefill", prefill), pool("decode", first, second), **options)
    return (prefill, first, second), front


def assert_one_whole_answer(events, tokens, text=None, prompt_tokens=PROMPT_TOKENS):
    *chunks, usage, done = events
    assert text_in(events) == (text or answer(tokens))
    assert len({event["id"] for event in events[:-1]}) == 1
    assert [c["choices"][0]["finish_reason"] for c in chunks].count("length") == 1
    assert sum("role" in c["choices"][0].get("delta", {}) for c in chunks) <= 1
    counts = [usage["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")]
    assert counts == [prompt_tokens, tokens, prompt_tokens + tokens]
    assert done == "[DONE]"


# The events are: a role, eight tokens, the finish reason, the usage and [DONE].
@pytest.mark.parametrize("cut_after", [0, 1, 2, 5, 9, 10, 11])
@pytest.mark.parametrize("sglang", [False, True])
def test_a_stream_cut_anywhere_reaches_the_client_whole(rig, cut_after, sglang):
    (_, first, _), front = fleet(rig, sglang)
    first.once(lambda call: call.serve(cut_after))
    assert_one_whole_answer(front.events(chat(**USAGE)), 8)
    assert first.served
    front.assert_idle()


@pytest.mark.parametrize("how", ["end", "close", "reset", "hang"])
def test_however_it_is_cut(rig, how):
    (_, first, second), front = fleet(rig, limits={"between_tokens_seconds": 0.5})
    first.once(lambda call: call.serve(4, how))
    assert_one_whole_answer(front.events(chat(**USAGE)), 8)
    assert second.served[0].body["max_tokens"] == 5
    assert front.metric("streams_continued_total") == 1


@pytest.mark.parametrize(
    "last",
    [
        pytest.param(b'data: {"choices":[{"index":0,"delta":{"content":" hal', id="half-an-event"),
        pytest.param(sse({"error": {"message": "died", "code": 500}}) + DONE, id="error-event"),
        pytest.param(chunk({}, "abort") + DONE, id="aborted"),
        pytest.param(DONE, id="no-finish-reason"),
    ],
)
def test_a_bad_ending_is_replaced(rig, last):
    (_, first, _), front = fleet(rig)
    first.once(lambda call: call.stream([ROLE, chunk({"content": answer(1)}), last]))
    assert_one_whole_answer(front.events(chat(**USAGE)), 8)


def test_it_survives_twice_and_past_the_point_where_events_are_folded(rig):
    (_, first, second), front = fleet(rig)
    first.once(lambda call: call.serve(1700))
    second.once(lambda call: call.serve(1600))
    body = chat(max_completion_tokens=4000, min_tokens=2500, **USAGE)
    assert_one_whole_answer(front.events(body), 4000)
    assert second.served[0].body["min_tokens"] == 2500 - 1699


def test_tokens_are_counted_by_the_tokenizer_and_not_by_events(rig):
    (_, first, _), front = fleet(rig)
    first.tokens_per_event = 3
    first.once(lambda call: call.serve(3))
    assert_one_whole_answer(front.events(chat(**USAGE)), 8)


def test_without_a_tokenizer_the_answer_is_asked_for_again(rig):
    engines, front = fleet(rig)
    for engine in engines:
        engine.can_tokenize = False
    engines[1].once(lambda call: call.serve(3))
    assert_one_whole_answer(front.events(chat(**USAGE)), 8)


def test_a_space_that_the_template_trims_is_not_repeated(rig):
    engines, front = fleet(rig)
    for engine in engines:
        engine.trims = True
    sent = [ROLE, chunk({"content": answer(2)}), chunk({"content": " "})]
    engines[1].once(lambda call: call.stream(sent, cut_after=3))
    assert_one_whole_answer(front.events(chat(**USAGE)), 8)


@pytest.mark.parametrize("prompt", ["red fox", ["red fox"], language.encode("red fox")])
def test_a_completion_continues_to_its_default_limit(rig, prompt):
    (_, first, _), front = fleet(rig)
    first.once(lambda call: call.serve(5))
    events = front.events({"model": "m", "prompt": prompt, **USAGE}, "/v1/completions")
    assert_one_whole_answer(events, 16, answer(16, "red fox"), prompt_tokens=2)


def test_the_official_client_reads_a_continued_stream_as_one(rig):
    (_, first, _), front = fleet(rig)
    first.once(lambda call: call.serve(4))
    client = openai.OpenAI(base_url=f"{front.url}/v1", api_key="none", max_retries=0)
    stream = client.chat.completions.create(**chat(stream=True))
    assert "".join(piece.choices[0].delta.content or "" for piece in stream) == answer()


TEXT = chunk({"content": "abc"})


@pytest.mark.parametrize(
    ("fields", "sent", "obstacle"),
    [
        ({}, chunk({"tool_calls": [{"index": 0, "function": {"name": "f"}}]}), "tool call"),
        ({}, chunk({"reasoning_content": "Hm"}), "reasoning"),
        ({}, chunk({"content": "x" * 2000}), "1000 bytes"),
        ({"response_format": {"type": "json_object"}}, TEXT, "structured"),
        ({"structured_outputs": {"regex": "a.*"}}, TEXT, "structured"),
        ({"tool_choice": "required"}, TEXT, "tool call"),
        ({"n": 2}, TEXT + STOP, "several choices"),
        ({"echo": True}, TEXT, "echo"),
    ],
)
def test_what_cannot_be_continued_ends_in_an_error(rig, fields, sent, obstacle):
    (_, first, second), front = fleet(rig, limits={"failover_bytes": 1000})
    first.once(lambda call: call.stream([ROLE, sent], cut_after=2))
    events = front.events(chat(**fields))
    assert obstacle in events[-1]["error"]["message"]
    assert "[DONE]" not in events
    assert len(second.served) <= 1
    assert front.metric("requests_total", route=CHAT, outcome="failed") == 1


def test_a_continued_stream_goes_on_beyond_what_is_kept(rig):
    (_, first, _), front = fleet(rig, limits={"failover_bytes": 100})
    first.once(lambda call: call.serve(4))
    assert_one_whole_answer(front.events(chat(max_tokens=80, **USAGE)), 80)


def test_with_no_worker_left_the_client_is_told(rig):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine))

    async def die(call):
        call.begin()
        await call.send(ROLE + TEXT)
        await asyncio.sleep(0.05)
        await engine.kill()

    engine.behaviour = die
    client = openai.OpenAI(base_url=f"{front.url}/v1", api_key="none", max_retries=0)
    with pytest.raises(openai.APIError):
        list(client.chat.completions.create(**chat(stream=True)))


def named(payload):
    return f"event: {payload['type']}\n".encode() + sse(payload)


def test_a_cut_messages_stream_raises_in_anthropics_client(rig):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine))
    delta = {
        "type": "content_block_delta",
        "index": 0,
        "delta": {"type": "text_delta", "text": "a"},
    }
    engine.behaviour = lambda call: call.stream([named(delta)], cut_after=1)
    client = anthropic.Anthropic(base_url=front.url, api_key="none", max_retries=0)
    with pytest.raises(anthropic.APIError, match="incomplete"):
        list(client.messages.create(**chat(stream=True)))


def test_a_responses_stream_is_retried_before_output(rig):
    engines = [rig.engine(), rig.engine()]
    front = rig.gateway(pool("both", *engines))
    kinds = ["response.created", "response.output_text.delta", "response.completed"]
    events = [named({"type": kind}) for kind in kinds]
    engines[0].behaviour = lambda call: call.stream(events, cut_after=1)
    engines[1].behaviour = lambda call: call.stream(events)
    assert [e["type"] for e in front.events({"model": "m", "input": "x"}, "/v1/responses")] == kinds


def test_a_block_that_an_abort_closes_goes_on(rig):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine, rig.engine()))
    message = {"id": "a", "content": [], "usage": {"input_tokens": 7, "output_tokens": 0}}
    delta = {"type": "text_delta", "text": answer(2)}
    events = [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": None}},
    ]
    engine.token_seconds = 0.002
    engine.once(lambda call: call.stream(list(map(named, events))))
    client = anthropic.Anthropic(base_url=front.url, api_key="none", max_retries=0)
    with client.messages.stream(**chat()) as stream:
        assert [block.text for block in stream.get_final_message().content] == [answer()]


@pytest.mark.parametrize(
    ("kind", "status"),
    [("invalid_request_error", 400), ("overloaded_error", 503), ("api_error", 502)],
)
def test_an_error_event_of_messages_has_the_status_of_its_type(rig, kind, status):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine))
    error = named({"type": "error", "error": {"type": kind, "message": "no"}})
    engine.behaviour = lambda call: call.stream([error])
    assert front.post(chat(stream=True), "/v1/messages").status_code == status


def test_a_silent_stream_waits_just_as_long_as_its_worker_generates(rig, monkeypatch):
    stalls, handle = [], Dispatcher.handle
    generating = True

    def overhear(self, event, now):
        if isinstance(event, Stalled) and generating:  # A report that no slow machine can delay.
            stalls.append(event)
            handle(
                self, WorkerReport(event.leg.worker, Probe.HEALTHY, output_tokens=len(stalls)), now
            )
        return handle(self, event, now)

    monkeypatch.setattr(Dispatcher, "handle", overhear)
    (_, first, second), front = fleet(rig, limits={"between_tokens_seconds": 0.1})
    first.once(lambda call: call.serve(3, "hang"))
    with front.open(chat(stream=True)) as sock:
        wait_until(lambda: len(stalls) >= 3)
        assert not second.served
        generating = False
        assert b"error" not in read_until(sock, DONE)
    assert second.served


@pytest.mark.parametrize("sequences", [1, 2])
def test_a_long_prefill_is_kept_alive(rig, sequences):
    prefill, _, front = rig.pair(sglang=True, limits={"keep_alive_seconds": 0.05})
    may_answer = asyncio.Event()

    async def slowly(call):
        await may_answer.wait()
        await call.serve()

    prefill.behaviour = slowly
    with front.open(chat(stream=True, n=sequences)) as sock:
        assert read_until(sock, b": keep-alive\n\n", 2).startswith(b"HTTP/1.1 200")
        rig.loop.call_soon_threadsafe(may_answer.set)
        assert b"HTTP/1.1" not in (rest := read_until(sock, DONE))
    assert text_in(events_in(rest.decode()), sequences - 1) == answer()


def test_a_long_wait_in_the_queue_is_kept_alive(rig):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine, max_inflight=1), limits={"keep_alive_seconds": 0.05})
    engine.once(lambda call: call.serve(2, "hang"))
    with front.open(chat(stream=True)) as first:
        read_until(first, b"content")
        second = front.open(chat(stream=True))
        assert read_until(second, b": keep-alive").startswith(b"HTTP/1.1 200")
    with second:
        assert text_in(events_in(read_until(second, DONE).decode())) == answer()


def test_a_refusal_from_the_queue_keeps_its_status(rig):
    engine = rig.engine()
    limits = {"queue_seconds": 0.8, "keep_alive_seconds": 0.3}
    front = rig.gateway(pool("both", engine, max_inflight=1), limits=limits)
    engine.once(lambda call: call.serve(2, "hang"))
    with front.open(chat(stream=True)) as sock:
        read_until(sock, b"content")
        assert front.post(chat(stream=True)).status_code == 429
