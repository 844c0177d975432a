"""Whose fault a failure is: the request's, one worker's, or a link's."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.processes import wait_until
from tests.support.rig import answer, chat, pool, text_in

DEAD = "EngineCore encountered an issue. See stack trace (above) for the root cause."
IDLE = "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n"


def content(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("how", ["process", "engine-core"])
def test_a_request_that_crashes_engines_costs_three_of_sixteen(rig, how):
    """A dead engine core leaves its server up, and answering 500."""
    engines = [rig.engine() for _ in range(16)]
    front, dead, go_on = rig.gateway(pool("both", *engines)), set(), asyncio.Event()

    async def run(call):
        engine = call.engine
        if call.body.get("seed") == 666:
            dead.add(engine)
            engine.health = 503
            if how == "process":
                await engine.kill()
        while engine not in dead and not go_on.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        if engine in dead:
            call.error(500, DEAD)
        else:
            await call.serve()

    for engine in engines:
        engine.behaviour = run
    client = openai.OpenAI(base_url=f"{front.url}/v1", api_key="k")
    with client, ThreadPoolExecutor(48) as threads:
        others = [threads.submit(front.post, chat(stream=number % 2 > 0)) for number in range(48)]
        try:
            wait_until(lambda: front.metric("requests_active") == 48)
            for _ in range(3):
                with pytest.raises(openai.UnprocessableEntityError, match="Three workers"):
                    client.chat.completions.create(**chat(seed=666))
        finally:
            rig.loop.call_soon_threadsafe(go_on.set)
        replies = [other.result() for other in others]
    assert [each.text for each in replies if each.is_error or "error" in each.text] == []
    assert len(dead) == 3
    assert content(front.post(chat(seed=667))) == answer()
    front.assert_idle()


@pytest.mark.parametrize("listed", [True, False])
def test_a_prompt_too_long_for_one_worker_goes_to_another(rig, listed):
    short, long = [rig.engine() for _ in range(3)], rig.engine()

    def limit(engine, tokens):
        def run(call):
            if len(call.raw) // 4 + call.limit > tokens:
                return call.error(400, f"This model's maximum context length is {tokens} tokens.")
            return call.reply(200, {"choices": []})

        engine.behaviour, engine.card = run, {"max_model_len": tokens} if listed else {}

    for engine in (*short, long):
        limit(engine, 65_536 if engine is long else 8192)
    front = rig.gateway(pool("both", *short, long), policy="round-robin")
    for _ in range(4):
        assert front.post(chat(messages=[{"role": "user", "content": "word" * 20_000}])).is_success
    assert any(engine.served for engine in short) != listed
    assert front.post(chat(max_tokens=20_000)).is_success
    refused = front.post(chat(max_tokens=70_000))
    assert (refused.status_code, "context length" in refused.text) == (400, True)
    assert sum(len(engine.served) for engine in short) <= (2 if listed else 18)
    assert front.metric("worker_breaker_open") == 0


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, '"auto" tool choice requires --enable-auto-tool-choice to be set'),
        (400, "At most 1 image(s) may be provided in one prompt."),
        (404, "Not Found"),
        (501, "The model does not support Responses API"),
    ],
)
def test_a_refusal_that_is_one_workers_own_goes_to_another(rig, status, message):
    engines = [rig.engine() for _ in range(3)]
    front = rig.gateway(pool("both", *engines), policy="round-robin")
    for engine in engines[1:]:
        engine.behaviour = lambda call: call.error(status, message)
    assert [content(front.post()) for _ in range(8)] == [answer()] * 8
    engines[0].behaviour = engines[1].behaviour
    refused = front.post()
    assert (refused.status_code, refused.json()["error"]["message"]) == (status, message)
    assert front.metric("worker_breaker_open") == 0


def test_sglang_serves_an_adapter_named_after_its_base(rig):
    sglang, other = rig.engine(), rig.engine(models=("n",))
    front = rig.gateway(pool("both", sglang, engine="sglang"), pool("both", other, name="vllm"))
    sglang._generates = lambda call: True
    sglang.behaviour = lambda call: call.reply(200, {"model": call.body["model"]})
    assert front.post(chat(model="m:sql")).json() == {"model": "m:sql"}
    assert front.post(chat(model="n:sql")).json()["error"]["code"] == "model_not_found"


def test_a_broken_kv_link_costs_no_request_and_rests_until_a_probe_passes(rig):
    prefill, decodes = rig.engine(), [rig.engine() for _ in range(6)]
    front = rig.gateway(pool("prefill", prefill), pool("decode", *decodes), placement="split")
    rig.link.is_broken = True
    for stream in [False, True] * 8:
        assert (text_in(front.events(chat())) if stream else content(front.post())) == answer()
    assert 1 <= front.metric("leg_faults_total", fault="error") <= len(decodes)
    assert front.metric("worker_breaker_open") == 0
    wait_until(lambda: "failed" in [row["verdict"] for row in front.gateway._pairs.verdicts()])
    rig.link.is_broken = False
    wait_until(lambda: front.metric("pairs_barred") == 0, 60)
    assert front.post().headers["x-pdrouter-placement"] == "split"
    front.assert_idle()


@pytest.mark.parametrize("fails_first", ["prefill", "decode"])
@pytest.mark.parametrize("other", ["pair", "whole"])
def test_sglang_goes_round_a_broken_link(rig, fails_first, other):
    def prefill(port):
        engine = rig.engine(sglang_role="prefill")
        return pool("prefill", engine, name=f"p{port}", options={"bootstrap_port": port})

    decodes = pool("decode", *(rig.engine(sglang_role="decode") for _ in range(6)))
    way_out = prefill(2) if other == "pair" else pool("both", rig.engine(), engine="sglang")
    front = rig.gateway(prefill(1), way_out, decodes, placement="split", policy="round-robin")
    rig.link.blocked_ports, rig.link.fails_first = {1}, fails_first
    for _ in range(30):
        assert content(front.post()) == answer()
    assert 1 <= front.metric("leg_faults_total") == front.metric("pairs_barred") <= 6
    rig.link.blocked_ports = set()
    wait_until(lambda: front.metric("pairs_barred") == 0, 60)


def test_one_failed_request_does_not_rest_the_only_pair(rig):
    _, decode, front = rig.pair(sglang=True)
    decode.once(lambda call: call.error(500, "Internal server error"))
    assert [front.post().status_code for _ in range(2)] == [502, 200]


def sleep(engine, asleep):
    state = 'vllm:engine_sleep_state{{engine="0",sleep_state="{}"}} {:d}\n'.format
    engine.metrics = IDLE + state("awake", not asleep) + state("discard_all", asleep)


def hang(engine, hung):
    engine.routes["/health_generate"] = lambda call: call.reply(503 if hung else 200, {})


@pytest.mark.parametrize("stall", [sleep, hang])
def test_an_engine_that_passes_health_and_runs_nothing_is_out_until_it_does(rig, stall):
    stuck, other = rig.engine(), rig.engine()
    stall(stuck, False)
    front = rig.gateway(pool("both", stuck, other), policy="round-robin")
    usual, stuck.behaviour = stuck.behaviour, lambda call: call.cut("hang")
    with ThreadPoolExecutor(2) as threads:
        answers = [threads.submit(front.post) for _ in range(2)]
        wait_until(lambda: stuck.open)
        probes = stuck.probes
        wait_until(lambda: stuck.probes > probes + 6)
        assert front.workers()["both-0"]["state"] == "healthy"  # It is only slow.
        stall(stuck, True)
        assert [content(each.result()) for each in answers] == [answer()] * 2
    assert [front.post().headers["x-pdrouter-decode"] for _ in range(3)] == ["both-1"] * 3
    stuck.behaviour = usual
    stall(stuck, False)
    front.wait_state("both-0", "healthy")


def test_requests_wait_for_the_only_worker_while_it_answers_nothing(rig):
    engine, awake = rig.engine(), asyncio.Event()
    front = rig.gateway(pool("both", engine), limits={"probe_timeout_seconds": 0.3})
    front.wait_state("both-0", "healthy")  # A slow machine can miss the first probe.

    async def serve_on_waking(call):
        await awake.wait()
        await call.serve()

    def wake(call):
        for each in (*probes, call):
            if not each.writer.is_closing():  # The gateway keeps only one overdue probe open.
                each.reply(200, b"")
        probes.clear()

    engine.behaviour, probes = serve_on_waking, []
    with ThreadPoolExecutor(4) as threads:
        answers = [threads.submit(front.post) for _ in range(4)]
        try:
            wait_until(lambda: engine.open == 4)
            engine.routes["/health"] = probes.append
            front.wait_state("both-0", "down")
        finally:
            engine.routes["/health"] = wake
            rig.loop.call_soon_threadsafe(awake.set)
        assert [content(each.result()) for each in answers] == [answer()] * 4
