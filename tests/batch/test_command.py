import asyncio
import contextlib
import re
import resource
import signal
import subprocess
import time

import pytest
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from pdrouter.net import free_port
from tests.batch.support import request
from tests.support.processes import PDROUTER, Server, wait_until
from tests.support.rig import pool, read_until


def in_turn(engine, *behaviours):
    for behaviour in reversed(behaviours):
        engine.once(behaviour)


def test_the_output_is_openais(batch):
    asked = {
        "/v1/chat/completions": (request(0)["body"] | {"stream": True}, ChatCompletion),
        "/v1/completions": ({"model": "m", "prompt": "a", "max_tokens": 4}, Completion),
        "/v1/responses": ({"model": "m", "input": "a", "max_output_tokens": 16}, Response),
    }
    rows = [request(url) | {"url": url, "body": body} for url, (body, _) in asked.items()]
    batch.write([*rows, request("bad", model="other")])
    flags = ("--emulate=instant", "--served-model-name=m", "--prefill=0", "--api-key=k")
    with Server("up", *flags, "--transport=tcp", ready_path="/ready") as gateway:
        assert (batch.run(gateway.url), batch.rows) == (2, {})
        assert "needs a key. Pass --api-key" in batch.said
        assert batch.run(f"{gateway.url}/v1", "--api-key=k") == 1
    assert "3 of 4 answered, 1 failed, such as line 4 ('qbad')" in batch.said
    for url, (_, shape) in asked.items():
        row = batch.rows[f"q{url}"]
        assert ([*row], row["error"]) == (["id", "custom_id", "response", "error"], None)
        assert [*row["response"]] == ["status_code", "request_id", "body"]
        assert row["response"]["request_id"]
        assert shape.model_validate(row["response"]["body"]).usage.total_tokens > 0
    failed = batch.rows["qbad"]["response"]
    assert (failed["status_code"], failed["body"]["error"]["code"]) == (404, "model_not_found")


@pytest.mark.usefixtures("_no_bytecode")
def test_kills_and_a_full_disk_lose_no_line_and_double_none(rig, batch):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine))
    batch.write(map(request, range(60)))
    command, serve = [*PDROUTER, *batch.words(front.url)], engine.behaviour

    def fill_disk_early():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    def hear_interrupts():
        """A test run in the background passes on that they are ignored."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    full = subprocess.run(command, preexec_fn=fill_disk_early, capture_output=True, text=True)
    assert (full.returncode, "cannot write" in full.stderr) == (2, True), full.stderr
    assert 0 < len(batch.rows) < 15
    for sent, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        front.assert_idle()
        due = len(batch.rows) + 10
        engine.behaviour = lambda call: call.cut("hang")
        in_turn(engine, *[serve] * 10)
        with subprocess.Popen(command, preexec_fn=hear_interrupts) as process:
            try:
                wait_until(lambda due=due: batch.out.read_bytes().count(b"\n") == due, 120)
            finally:
                process.send_signal(sent)
        assert process.returncode == status
    front.assert_idle()
    engine.behaviour, engine.calls[:] = serve, []
    assert batch.run(front.url) == 0
    batch.assert_each_answered_once()
    assert [call.body["service_tier"] for call in engine.served] == ["flex"] * (60 - due)


def test_a_flex_answer_tells_how_long_it_was_queued(rig):
    engine, go = rig.engine(), asyncio.Event()
    front = rig.gateway(pool("both", engine, max_inflight=1))

    async def hold(call):
        await go.wait()
        await call.serve()

    engine.once(hold)
    body = request(0, service_tier="flex")["body"]
    with front.open(body), contextlib.ExitStack() as stack:
        wait_until(lambda: engine.open)
        second = stack.enter_context(front.open(body))
        wait_until(lambda: front.http.get("/admin/status").json()["queued"] == 1)
        time.sleep(0.05)
        rig.loop.call_soon_threadsafe(go.set)
        head = read_until(second, b"\r\n\r\n")
    assert int(re.search(rb"x-pdrouter-queue-ms: (\d+)", head)[1]) >= 40
    assert "x-pdrouter-queue-ms" not in front.post().headers


def reply(status, *headers, body='{"error": {"message": "No."}}'):
    head = "".join(f"{line}\r\n" for line in (*headers, f"content-length: {len(body)}"))
    return lambda call: call.writer.write(f"HTTP/1.1 {status} X\r\n{head}\r\n{body}".encode())


def drop(call):
    call.writer.transport.abort()


@pytest.mark.parametrize(
    ("replies", "calls", "ends"),
    [
        pytest.param([reply(429), reply(503)] * 2, 5, 200, id="refusals"),
        pytest.param([drop, reply(502, body="<html>")] * 2, 5, 200, id="gateway-away"),
        pytest.param([reply(502)] * 2, 3, 200, id="error-passes"),
        pytest.param([reply(502)] * 3, 3, 502, id="error-stays"),
        pytest.param([reply(502, "x-should-retry: false")], 1, 502, id="was-retried"),
        pytest.param([reply(422)], 1, 422, id="clients-mistake"),
        pytest.param([reply(200, body="<html>")], 1, "invalid_response", id="not-json"),
    ],
)
def test_what_is_sent_again(rig, batch, replies, calls, ends):
    gateway = rig.engine()
    in_turn(gateway, *replies)
    batch.write([request(0)])
    assert (batch.run(gateway.url), len(gateway.calls)) == (int(ends != 200), calls)
    [row] = batch.rows.values()
    assert ends == (
        BatchError(**row["error"]).code if row["error"] else row["response"]["status_code"]
    )
    assert batch.run(gateway.url) == 0
    batch.assert_each_answered_once()


def test_nothing_is_sent_before_the_time_that_a_refusal_names(rig, batch):
    gateway, times = rig.engine(), []

    def limited(call):
        times.append(time.monotonic())
        return (reply(429, "retry-after-ms: 300") if len(times) == 1 else type(call).serve)(call)

    gateway.behaviour = limited
    batch.write(map(request, range(3)))
    assert batch.run(gateway.url, "--concurrency=1") == 0
    assert times[1] - times[0] > 0.29
    batch.assert_each_answered_once()


def test_an_outage_stops_the_run_and_fails_no_line(rig, batch, monkeypatch):
    monkeypatch.setattr("pdrouter.batch.runner.OUTAGE_SECONDS", 0.05)
    batch.write(map(request, range(3)))
    assert batch.run(f"http://127.0.0.1:{free_port()}") == 2
    assert "cannot be reached" in batch.said
    gateway = rig.engine()
    gateway.behaviour = reply(503)
    assert (batch.run(gateway.url), batch.rows) == (2, {})
    assert "the gateway answered 503: No. The same command" in batch.said


def test_a_gateway_may_restart_before_its_first_answer(rig, batch):
    gateway = rig.engine()

    async def restart():
        await gateway.kill()
        await asyncio.sleep(0.1)
        await gateway.start()

    gateway.once(lambda _: asyncio.shield(restart()))
    batch.write([request(0)])
    assert batch.run(gateway.url) == 0
    batch.assert_each_answered_once()


def test_the_input_is_never_the_output(batch):
    batch.write([request(0)])
    batch.out.symlink_to(batch.source)
    assert batch.run(f"http://127.0.0.1:{free_port()}", "--overwrite") == 2
    assert batch.source.stat().st_size
