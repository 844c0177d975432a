import asyncio
import itertools
import ssl
import time
from time import monotonic

import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from pdrouter.config.settings import Tls
from pdrouter.engines.models import MAX_MODELS_BYTES
from pdrouter.errors import UsageError
from pdrouter.measure.client import synthetic_prompts
from pdrouter.measure.client.endpoint import Endpoint, Route, connect
from pdrouter.measure.client.loops import closed_loop, open_loop
from pdrouter.measure.client.sender import Options
from pdrouter.measure.client.stream import Stream
from pdrouter.worker.emulated import language
from pdrouter.workloads.request import BLOCK_TOKENS, Request, Timing
from tests.measure.scripted import (
    DONE,
    STREAM_HEAD,
    Scripted,
    chunk,
    event,
    plain,
    streamed,
    text_of,
    token,
    usage,
    whole_answer,
)

ONE = [Request(0, 40, 7)]
LAST = token(finish="length")


async def sent(server, requests=ONE, options=None, **endpoint):
    async with server, connect(Endpoint(server.url, **endpoint)) as client:
        return await open_loop(client, requests, options or Options())


def slow(seconds):
    return Scripted(lambda path, body: [seconds, whole_answer(body)])


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        pytest.param(streamed(token("many words at once"), LAST, usage(9, 7), DONE), "", id="good"),
        pytest.param(streamed(token(), LAST, usage(9, 7)), "", id="no-done"),
        pytest.param(streamed(": ping\n\n", LAST, usage(9, 7), DONE), "", id="comment"),
        pytest.param(plain(429), "HTTP 429", id="refused"),
        pytest.param([STREAM_HEAD + chunk(token()), None], "cut stream", id="connection-lost"),
        pytest.param(streamed(token(), usage(9, 7)), "cut stream", id="ends-cleanly-unfinished"),
        pytest.param(streamed(token(), event(error={"a": 1}), DONE), "error event", id="error"),
        pytest.param(streamed(token(finish="abort"), usage(9, 7), DONE), "aborted", id="abort"),
        pytest.param(streamed(token(), LAST, DONE), "no usage", id="no-usage"),
        pytest.param(streamed("data: {nonsense\n\n"), "bad event", id="not-json"),
        pytest.param(streamed(usage(9, 0), DONE), "empty answer", id="empty"),
        pytest.param(streamed(LAST, usage(9, 10**30), DONE), "bad event", id="absurd-usage"),
        # These three never end, so only a limit can end them.
        pytest.param(STREAM_HEAD + chunk(token() * 20_000), "reply too long", id="endless-tokens"),
        pytest.param(
            STREAM_HEAD + chunk(token() + "x" * 200_000), "reply too long", id="endless-event"
        ),
        pytest.param(plain(500, " " * 9000)[:-1], "HTTP 500", id="endless-refusal"),
    ],
)
async def test_only_a_whole_answer_counts_and_by_its_usage(reply, error):
    [timing] = (await sent(Scripted(lambda path, body: reply))).timings
    assert (timing.error, timing.output_tokens) == (error, 0 if error else 7)


async def test_a_silent_server_times_out():
    [timing] = (await sent(slow(60), silence_seconds=0.5)).timings
    assert timing.error == "timed out"


async def test_only_output_keeps_a_request_alive():
    idle = [": ping\n\n", event(), event(choices=[]), token(""), usage(9, 7), DONE]
    cases = [("", each) for each in idle[:5]] + [(token(), token("", "stop"))]
    cases += [(LAST + usage(9, 7), each) for each in (idle[0], DONE)]

    def script(path, body):
        head, filler = cases[len(text_of(body).split()) - 1]
        start = STREAM_HEAD + (chunk(head) if head else b"")
        return itertools.chain([start], itertools.cycle([chunk(filler), 0.05]))

    requests = [Request(0, words + 1, 7) for words in range(len(cases))]
    outcome = await sent(Scripted(script), requests, silence_seconds=0.5)
    assert [timing.error for timing in outcome.timings] == ["timed out"] * 6 + [""] * 2


@pytest.mark.parametrize(
    ("delta", "told", "hidden", "warning"),
    [
        pytest.param("content", 80, 80, "in TTFT, not in TPOT", id="hidden-and-counted"),
        pytest.param("content", None, 0, "true TPOT is higher", id="hidden-in-silence"),
        pytest.param("reasoning", 80, 0, "true TPOT is higher", id="summed-up"),
    ],
)
async def test_hidden_reasoning_does_not_flatter_tpot(delta, told, hidden, warning):
    counts = {"completion_tokens": 100, "completion_tokens_details": {"reasoning_tokens": told}}
    shown = event(choices=[{"delta": {delta: " cat"}}]) * 19
    reply = streamed(shown, LAST, event(usage=counts), DONE)
    outcome = await sent(Scripted(lambda path, body: reply), [Request(0, 9, 100)])
    [timing] = outcome.timings
    assert timing.output_tokens == 100
    assert timing.tpot == (timing.ended - timing.first_token) / (99 - hidden)
    assert warning in outcome.warnings[-1]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (streamed(event(error={"message": "no\x1b\nroom"})), "error event: no room"),
        (streamed(token(), event(error="no room")), "error event: no room"),
        (streamed(event(object="error", message="no room")), "error event: no room"),
        (plain(400, '{"detail": "no room for sesame"}'), "HTTP 400: no room for ..."),
        (plain(502, "no room"), "HTTP 502: no room"),
        (plain(400, "bad 'my d\\u00e9ar secre' here"), "HTTP 400: bad '...' here"),
    ],
)
async def test_a_failure_has_the_servers_message_but_no_key_or_prompt(reply, cause):
    options = Options(prompts=["my d\u00e9ar secret"])
    outcome = await sent(Scripted(lambda path, body: reply), options=options, api_key="sesame")
    assert outcome.timings[0].error == cause


@pytest.mark.parametrize(
    ("in_probes", "ignore_eos", "warning"),
    [(False, True, "--no-ignore-eos"), (False, False, ""), (True, True, "refuses `ignore_eos`")],
)
async def test_ignore_eos_can_be_left_out(in_probes, ignore_eos, warning):
    def script(path, body):
        refusal = streamed(event(error={"message": "ignore_eos broke the parser"}))
        return refusal if "ignore_eos" in body else whole_answer(body)

    outcome = await sent(Scripted(script, scripts_probes=in_probes), ignore_eos=ignore_eos)
    assert bool(outcome.timings[0].error) is (ignore_eos and not in_probes)
    assert [warning in each for each in outcome.warnings] == [True] * bool(warning)


async def test_a_priority_is_sent():
    await sent(server := Scripted(), [Request(0, 9, 7, priority=3), Request(0.01, 9, 7)])
    assert [body.get("priority") for body in server.bodies] == [3, None]


async def test_a_huge_list_of_models_is_refused():
    with pytest.raises(UsageError, match="a reply of over"):
        await sent(Scripted(pages={"/v1/models": " " * (MAX_MODELS_BYTES + 1)}))


async def test_a_role_is_not_the_first_token():
    role = event(choices=[{"delta": {"role": "assistant", "content": ""}}])
    rest = chunk(LAST) + chunk(usage(9, 7)) + chunk("")
    outcome = await sent(Scripted(lambda path, body: [STREAM_HEAD + chunk(role), 0.1, rest]))
    assert outcome.timings[0].ttft >= 0.09


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.sets(st.integers(0, 400)), st.sampled_from(["\n", "\r\n"]))
def test_a_stream_reads_the_same_however_it_is_cut(cuts, newline):
    data = (token(" é") + token(" b") + LAST + usage(9, 7) + DONE).replace("\n", newline).encode()
    done = []
    stream = Stream(Timing(0, 0), 7, monotonic(), done.append, keeps_text=True)
    stream.on_head(200, {})
    edges = [0, *sorted(cuts), 1000]
    for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        stream.on_body(data[start:end])
    stream.on_end()
    assert done == [stream]
    assert (stream.text, stream.timing.output_tokens) == (" é b cat", 7)


async def test_a_stalled_generator_counts_the_delay_and_says_so():
    async with Scripted() as server, connect(Endpoint(server.url)) as client:
        asyncio.get_running_loop().call_later(0.01, time.sleep, 0.4)
        requests = [Request(0.1, 40, 7), Request(0.5, 40, 7), Request(0.5, 40, 7)]
        outcome = await open_loop(client, requests, Options())
    assert outcome.timings[0].due == 0.1
    assert outcome.timings[0].ttft >= 0.3
    assert outcome.generator_bound
    assert "load generator was itself a limit" in outcome.warnings[0]


async def test_the_wait_for_a_connection_counts():
    server = slow(0.05)
    outcome = await sent(server, [Request(0.01, 40, 7)] * 3, Options(max_inflight=1))
    assert server.most_inflight == 1
    assert outcome.timings[2].ttft >= 0.14
    assert "--max-inflight" in outcome.warnings[0]


async def test_a_turn_is_due_after_the_answer_that_it_follows():
    requests = [Request(0, 600, 7, (1,)), Request(0.05, 1200, 7, (1, 2), follows=0)]
    server = slow(0.02)
    first, second = (await sent(server, requests)).timings
    assert second.due == first.ended + 0.05
    one, two = (text_of(body).split() for body in server.bodies)
    assert one[:BLOCK_TOKENS] == two[:BLOCK_TOKENS]
    assert one[BLOCK_TOKENS:] != two[BLOCK_TOKENS:600]


async def test_a_stopped_run_has_a_timing_for_every_request():
    requests = [Request(0, 9, 7), Request(60, 9, 7), Request(0, 9, 7, follows=1)]
    async with Scripted() as server, connect(Endpoint(server.url)) as client:
        outcome = await open_loop(client, requests, Options(), stop=lambda *_: True)
    assert [timing.error for timing in outcome.timings] == ["", "unfinished", "unfinished"]


async def test_a_closed_loop_keeps_its_concurrency_and_never_repeats_a_prompt():
    async with slow(0.02) as server, connect(Endpoint(server.url)) as client:
        once = await closed_loop(client, ONE * 7, Options(), concurrency=3)
        timed = await closed_loop(client, ONE, Options(), concurrency=3, seconds=0.2)
    assert (len(once.timings), server.most_inflight) == (7, 3)
    assert len(timed.timings) >= 3
    assert all(timing.due < 0.2 and not timing.error for timing in timed.timings)
    assert server.bodies[0]["cache_salt"] != server.bodies[7]["cache_salt"]
    assert len({text_of(body) for body in server.bodies}) == len(server.bodies)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(1, 3000), st.lists(st.integers(0, 3), max_size=8))
def test_a_prompt_has_its_length_on_the_emulated_worker(tokens, blocks):
    text = synthetic_prompts.prompt_for(
        Request(0, tokens, 1, tuple(blocks)), 0, "seed", synthetic_prompts.TokenCalibration()
    )
    assert len(language.encode(text)) == tokens


async def test_lengths_are_calibrated_from_usage():
    server = Scripted(lambda path, body: whole_answer(body, 1.5, 30), scripts_probes=True)
    [timing] = (await sent(server, [Request(0, 3000, 7)])).timings
    assert timing.input_tokens == 3000
    assert server.bodies[0]["model"] == "listed"


@pytest.mark.parametrize(
    "refused", [{"ignore_eos"}, {"cache_salt"}, {"ignore_eos", "cache_salt", "max_tokens"}]
)
async def test_fields_that_a_server_refuses_are_left_out(refused):
    def script(path, body):
        return plain(400) if refused & body.keys() else whole_answer(body)

    server = Scripted(script, scripts_probes=True)
    outcome = await sent(server)
    assert not outcome.timings[0].error
    assert {"ignore_eos", "cache_salt", "max_tokens"} - server.bodies[0].keys() == refused
    assert "refuses" in outcome.warnings[0]


async def test_a_server_without_chat_gets_completions():
    def script(path, body):
        return plain(404) if "chat" in path else whole_answer(body)

    server = Scripted(script, scripts_probes=True)
    await sent(server, options=Options(prompts=["my own"]))
    assert server.bodies[0]["prompt"] == "my own"


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (plain(401), "HTTP 401. Check the key"),
        (plain(404, "no model for sesame"), r"HTTP 404 \(no model for \.\.\.\)"),
        (plain(200, "<html>"), "does not stream"),
        (streamed(LAST, DONE), "no `usage`"),
    ],
)
async def test_an_endpoint_that_cannot_be_measured_is_refused(reply, message):
    with pytest.raises(UsageError, match=message):
        await sent(Scripted(lambda path, body: reply, scripts_probes=True), api_key="sesame")


async def test_a_closed_port_is_refused(closed_url):
    with pytest.raises(UsageError, match="cannot be reached"):
        async with connect(Endpoint(f"{closed_url}/v1/chat/completions")):
            pass


async def test_tls_and_a_key(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with pytest.raises(UsageError, match="TLS handshake"):
        await sent(Scripted(tls=context))
    server = Scripted(tls=context)
    tls = Tls(ca_file=str(tmp_path / "ca.pem"))
    outcome = await sent(server, tls=tls, api_key="sesame", route=Route.CHAT)
    assert not outcome.timings[0].error
    assert all("authorization: Bearer sesame\r\n" in head for head in server.heads)
