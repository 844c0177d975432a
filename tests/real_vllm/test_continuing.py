"""A real server is killed under every kind of stream, and another goes on with each.

The models are tiny, and answer at once. So a proxy passes on only the first events of each stream,
and holds it there. When all are held, their server gets SIGKILL, and the proxy drops them.

A sampled case can fail because the model left its script. `--record` keeps what the servers said,
which tells that from a fault of the gateway.
"""

import contextlib
import re
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.engines import calls
from tests.engines.recording import Cut, Reply, comparable, stand_in
from tests.real_vllm import cuts, servers
from tests.support.processes import wait_until

PARSERS = {
    "qwen3": ("--reasoning-parser", "qwen3", "--tool-call-parser", "hermes"),
    "gpt-oss": ("--reasoning-parser", "openai_gptoss", "--tool-call-parser", "openai"),
}
CASES = [(name, temperature) for temperature in (0, cuts.SAMPLED) for name in cuts.KINDS]


class Proxies:
    """One before each server. They record each exchange under its case, which a header names."""

    def __init__(self, http, doomed, spare):
        self.http, self.doomed, self.spare = http, doomed, spare
        self.points, self.exchanges, self.held = {}, defaultdict(list), []
        self.spare_is_in, self.killed = threading.Event(), threading.Event()

    def to_doomed(self, method, path, headers, body):
        reply = self._forward(self.doomed, method, path, headers, body)
        if method == "GET":
            return reply
        case = headers["baggage"]
        events = re.split(r"(?<=\n\n)", reply.body)[:-1]
        # From just after the first output to just before the last event.
        least = next(at + 1 for at, event in enumerate(events) if at and "delta" in event)
        kept = least + round(self.points[case] * (len(events) - 1 - least) / (cuts.POINTS - 1))
        reply = reply._replace(body="".join(events[:kept]))
        self.exchanges[case].append({"path": path, "request": comparable(body), "cut": reply})
        self.held.append(case)
        return Cut(reply, self.killed)

    def to_spare(self, method, path, headers, body):
        if not self.spare_is_in.is_set():
            raise ConnectionError
        reply = self._forward(self.spare, method, path, headers, body)
        if method == "POST":
            exchange = {"path": path, "request": comparable(body), "reply": reply}
            self.exchanges[headers["baggage"]].append(exchange)
        return reply

    def _forward(self, server, method, path, headers, body):
        kept = {name: headers[name] for name in ("content-type", "x-request-id") if name in headers}
        try:
            reply = self.http.request(method, server.url + path, headers=kept, content=body)
        except httpx.TransportError:
            raise ConnectionError from None
        return Reply(reply.status_code, reply.headers.get("content-type", "text/plain"), reply.text)


@pytest.fixture(scope="module", params=cuts.MODELS)
def run(request, tmp_path_factory):
    model, folder = request.param, tmp_path_factory.mktemp("model")
    servers.run_module("tiny_models", model, folder)
    flags = ("--model", folder, "--served-model-name", "tiny", "--max-model-len", 2048)
    flags += ("--enable-auto-tool-choice", *PARSERS[model], "--enable-prompt-tokens-details")
    with servers.running(servers.Vllm(*flags), servers.Vllm(*flags)) as (doomed, spare):
        recording = kill_under_streams(doomed, spare)
    streams = recording.pop("streams")
    if request.config.getoption("--record"):
        cuts.save(model, recording)
    return model, recording["undisturbed"], streams


def kill_under_streams(doomed, spare):
    with contextlib.ExitStack() as stack:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        http = stack.enter_context(httpx.Client(timeout=calls.TIMEOUT, limits=limits))

        def ask(url, name, temperature, case="undisturbed"):
            body, headers = cuts.body_of(name, temperature), {"baggage": case}
            reply = http.post(url + cuts.KINDS[name].api, json=body, headers=headers)
            return reply.raise_for_status().text

        undisturbed = {name: ask(spare.url, name, 0) for name in cuts.KINDS}
        proxies = Proxies(http, doomed, spare)
        urls = [stack.enter_context(stand_in(to)) for to in (proxies.to_doomed, proxies.to_spare)]
        proxies.spare_is_in.set()
        gateway = stack.enter_context(calls.gateway("--worker", urls[0], "--worker", urls[1]))

        def wait_for_spare(state):
            def states():
                workers = http.get(f"{gateway.url}/admin/workers").json()["workers"]
                return [worker["state"] for worker in workers if worker["url"] == urls[1]]

            wait_until(lambda: states() == [state], calls.TIMEOUT, f"the spare to be {state}")

        proxies.spare_is_in.clear()
        wait_for_spare("down")
        threads = stack.enter_context(ThreadPoolExecutor(len(CASES) * cuts.POINTS))
        stack.callback(proxies.killed.set)
        asked = {}
        for name, temperature in CASES:
            for point in range(cuts.POINTS):
                proxies.points[case := f"{name}:{temperature}:{point}"] = point
                asked[case] = threads.submit(ask, gateway.url, name, temperature, case)
            wait_until(lambda: len(proxies.held) == len(asked), calls.TIMEOUT, "streams to be held")
        proxies.spare_is_in.set()
        wait_for_spare("healthy")
        doomed.kill()
        proxies.killed.set()
        streams = {case: future.result() for case, future in asked.items()}
    return {"undisturbed": undisturbed, "exchanges": proxies.exchanges, "streams": streams}


@pytest.mark.parametrize(("name", "temperature"), CASES)
@pytest.mark.parametrize("point", range(cuts.POINTS))
def test_a_stream_outlives_its_server(run, name, temperature, point):
    model, undisturbed, streams = run
    cuts.check(
        model, name, temperature, streams[f"{name}:{temperature}:{point}"], undisturbed[name]
    )
