"""The loads that `bench.relay_cost` puts on a rig. `size` scales the length of each."""

import asyncio
import math
import random
import time

from bench.harness.answers import KINDS
from bench.harness.command import percentile
from bench.harness.pacer import LOCKSTEP
from bench.harness.rig import PROMPT_TOKENS, Rig, Usage

Figures = dict[str, float]

PACED_TOKENS_PER_S = 10_000  # Well inside what either router relays.
PACED_SECONDS = 3
ANSWER_TOKENS = 500
PEAK_STREAMS = 256
REQUESTS_AT_ONCE = 32
LATENCY_PACE_MS = 10
LATENCY_SECONDS = 5
# Mostly short, so that a few seconds hold enough first tokens for a p99.
LATENCY_ANSWERS = (40,) * 9 + (400,)


def scaled(count: float, size: float) -> int:
    return max(3, round(count * size))


async def whole_answers(rig: Rig, size: float, streams: int, kind: str = "text") -> Figures:
    """Paced answers of a usual length, with their requests' own cost included."""
    rig.pacer.set(_pace_ms(streams))
    used = await _answer_all(rig, streams, scaled(ANSWER_TOKENS, size), kind)
    return {"cpu_us_per_token": 1e6 * used.router_cpu / used.tokens, **_rates(used)}


async def kinds(rig: Rig, size: float, streams: int) -> Figures:
    cost = {
        kind: (await whole_answers(rig, size, streams, kind))["cpu_us_per_token"] for kind in KINDS
    }
    text = cost.pop("text")
    return {"cpu_us_per_token": text} | {
        f"{kind}_over_text": us / text for kind, us in cost.items()
    }


async def open_streams(rig: Rig, size: float, streams: int) -> Figures:
    """Only tokens flow while this measures: the streams open before, and end after."""
    tokens = scaled(PACED_TOKENS_PER_S * PACED_SECONDS / streams, size)
    empty = rig.resident_bytes()
    await rig.open_streams(streams, tokens + 2)
    opened, start = rig.resident_bytes(), rig.usage()
    rig.pacer.set(_pace_ms(streams), hold_at=tokens + 1)
    await rig.wait_for_tokens(start.tokens + streams * tokens)
    used = rig.usage() - start
    rig.pacer.set(_pace_ms(streams))
    await rig.finish()
    figures = {"cpu_us_per_token": 1e6 * used.router_cpu / used.tokens, **_rates(used)}
    return figures | {"kib_per_open_stream": (opened - empty) / streams / 1024}


async def requests(rig: Rig, size: float, count: int, prompt_tokens: int) -> Figures:
    """Answers of one token."""
    count, start = scaled(count, size), rig.usage()
    await rig.ask_all((rig.calls.new(prompt_tokens, 1) for _ in range(count)), REQUESTS_AT_ONCE)
    used = rig.usage() - start
    cpu_us = 1e6 * used.router_cpu / count
    return {
        "cpu_us_per_request": cpu_us,
        "cpu_ns_per_prompt_token": 1000 * cpu_us / prompt_tokens,
        "requests_per_s": count / used.seconds,
    }


async def peak(rig: Rig, size: float, pace_ms: int) -> Figures:
    rig.pacer.set(pace_ms)
    used = await _answer_all(rig, PEAK_STREAMS, scaled(ANSWER_TOKENS, size))
    return _rates(used) | {"cpu_us_per_token": 1e6 * used.router_cpu / used.tokens}


async def latency(rig: Rig, size: float, tokens_per_s: float) -> Figures:
    """Poisson arrivals, the same for every router, timed once the load is level."""
    answers = [scaled(tokens, size) for tokens in LATENCY_ANSWERS]
    rate = tokens_per_s * len(answers) / sum(answers)
    rig.pacer.set(LATENCY_PACE_MS)
    await _arrive(rig, answers, rate, max(answers) * LATENCY_PACE_MS / 1000)
    start, rig.tally.timing = rig.usage(), True
    await _arrive(rig, answers, rate, LATENCY_SECONDS * size)
    used, rig.tally.timing = rig.usage() - start, False
    rig.pacer.set(LOCKSTEP)
    await rig.finish()
    figures = _rates(used) | {"timed_requests": float(len(rig.tally.ttft))}
    for name in ("ttft", "token_delay", "token_gap"):
        for label, share in (("p50", 0.5), ("p99", 0.99)):
            figures[f"{name}_{label}_ms"] = 1000 * percentile(getattr(rig.tally, name), share)
    return figures


async def _arrive(rig: Rig, answers: list[int], rate: float, seconds: float) -> None:
    chance, due, count = random.Random(0), time.monotonic(), 0
    end = due + seconds
    while (due := due + chance.expovariate(rate)) < end:
        await asyncio.sleep(max(0.0, due - time.monotonic()))
        call = rig.calls.new(PROMPT_TOKENS, answers[(count := count + 1) % len(answers)])
        call.sent_at = []
        rig.start(call)


async def _answer_all(rig: Rig, streams: int, tokens: int, kind: str = "text") -> Usage:
    start = rig.usage()
    calls = (rig.calls.new(PROMPT_TOKENS, tokens, kind) for _ in range(streams))
    await rig.ask_all(calls, streams)
    await rig.wait_for_tokens(start.tokens + 1)
    return rig.usage() - start


def _pace_ms(streams: int) -> int:
    return math.ceil(1000 * streams / PACED_TOKENS_PER_S)


def _rates(used: Usage) -> Figures:
    return {
        "tokens_per_s": used.tokens / used.seconds,
        "tokens_per_read": used.tokens / max(1, used.reads),
        "router_core_share": used.router_cpu / used.seconds,
        "generator_core_share": used.own_cpu / used.seconds,
    }
