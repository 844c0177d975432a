"""Fleets for the doctor's tests, and the doctor as a user runs it."""

import json
import math
import random
import subprocess
from contextlib import ExitStack, contextmanager

import httpx

from pdrouter.worker.emulated import language
from tests.pair_probe import lying_worker
from tests.support.mock_engine import known_answer
from tests.support.processes import PDROUTER, Server

LIES = {"encoding": ("--kv-dtype", "fp8_e4m3fnuz"), "scales": ()}


def worker(*flags, lie=None, **options):
    if lie is None:
        return Server("worker", *flags, **options)
    return Server("worker", *flags, *LIES[lie], command=lying_worker.command(lie), **options)


def emulated(*flags, **options):
    return worker("--emulate", "instant", *flags, **options)


@contextmanager
def running(*servers):
    """They start side by side."""
    with ExitStack() as stack:
        for server in servers:
            stack.push(server)
        yield [server.wait_ready() for server in servers]


def fleet_flags(prefill, decode):
    return ["--prefill", *(w.url for w in prefill), "--decode", *(w.url for w in decode)]


def doctor(*flags):
    return subprocess.run([*PDROUTER, "doctor", *map(str, flags)], capture_output=True, text=True)


def doctor_json(*flags):
    done = doctor("--json", "--timeout", 240, *flags)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == {"ok": 0, "fault": 1, "unchecked": 3}[report["status"]]
    assert report["ok"] == (done.returncode == 0)
    return report


def verdicts(report):
    return {(pair["prefill"], pair["decode"]): pair["verdict"] for pair in report["pairs"]}


def pair_verdicts(gateway):
    return httpx.get(f"{gateway.url}/admin/status", verify=False).json()["pairs"]["verdicts"]


def placements(gateway, requests):
    """The (prefill, decode) workers and the text of each of several requests."""
    found = []
    with httpx.Client(base_url=gateway.url, timeout=240, verify=False) as http:
        for number in range(requests):
            body = {"prompt": f"{number} is a number", "max_tokens": 2, "temperature": 0}
            reply = http.post("/v1/completions", json=body).raise_for_status()
            split = reply.headers["x-pdrouter-placement"] == "split"
            prefill = reply.headers["x-pdrouter-prefill"] if split else None
            text = reply.json()["choices"][0]["text"]
            found.append((prefill, reply.headers["x-pdrouter-decode"], body["prompt"], text))
    return found


class Scoring:
    """Makes a mock engine give log-probabilities, and count the KV that it receives, as vLLM does.

    `drift` is the share of probability that a handoff moves to another token, at every position.
    `lean` is the share that its own kernels move when it serves whole.
    """

    def __init__(self, engine, drift=lambda: 0.0):
        self.engine, self.drift = engine, drift
        self.received = self.failures = self.lean = 0
        self.pulls = self.counts = self.steady = True
        self.overflows = False  # As e4m3fn's minus zero makes an e4m3fnuz reader do.
        self.decode_reply = None  # Sent in place of a decode leg's answer.
        engine.behaviour = self._serve
        self._publish()

    def _publish(self):
        self.engine.metrics = self.counts * (
            "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n"
            f'vllm:prompt_tokens_by_source_total{{source="external_kv_transfer"}} {self.received}\n'
            f"vllm:nixl_num_failed_transfers_total {self.failures}\n"
        )

    async def _serve(self, call):
        role = self.engine.sglang_role
        if call.handoff.get("do_remote_decode") or role == "prefill":
            await call.serve()
            return
        split = role == "decode" or bool(call.handoff)
        if split and self.decode_reply:
            call.reply(*self.decode_reply)
            return
        [prompt] = await call._kv()
        if split and self.overflows:
            call.error(400, "Out of range float values are not JSON compliant: nan")
            return
        tokens = len(language.encode(prompt))
        self.received += tokens * (split and self.pulls)
        self.failures *= 2 if split else 1
        self._publish()
        drift = self.drift() if split else self.lean
        text = prompt if self.steady else str(random.random())
        words = language.expected_answer(text, call.limit).split()
        likeliest = [
            {word: math.log(0.99 - drift), "other": math.log(0.01 + drift)} for word in words
        ]
        choice = {"text": known_answer(text) or " ".join(words)}
        if "logprobs" in call.body:
            choice["logprobs"] = {"tokens": words, "top_logprobs": likeliest}
        call.reply(200, {"choices": [choice], "usage": {"prompt_tokens": tokens}})


def spoil(prefill, when=lambda prompt: True):
    """Makes a mock engine hand over the KV of another prompt. Its own answers stay right."""
    serve = prefill.behaviour

    def spoiling(call):
        hands_over = call.handoff or prefill.sglang_role
        if hands_over and when(prompt := call.prompts()[0]):
            call.prompts = lambda: [prompt[::-1]]
        return serve(call)

    prefill.behaviour = spoiling
    return prefill
