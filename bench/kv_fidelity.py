"""How FP8 KV changes a real model's output.

    python -m bench.kv_fidelity [--answer-tokens 64] [--json]

It starts built-in workers on loopback. No figure is a timing.
"""

import argparse
import asyncio
import json
import math
import platform
import sys
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from random import Random
from statistics import fmean
from typing import Any

import httpx

from bench.harness.command import progress, table
from bench.harness.processes import pdrouter_at
from pdrouter.cli.arguments import positive_int
from pdrouter.net import LOOPBACK, free_ports
from pdrouter.worker.checkpoint import fetch
from pdrouter.worker.settings import DEFAULT_MODEL
from tests.support.processes import metric

Json = dict[str, Any]
Distribution = dict[str, float]  # Log-probabilities of the likeliest tokens.

CALL_SECONDS = 900.0
ALTERNATIVES = 20
COMMON = ("--device=cpu", "--threads=1", "--transport=tcp", "--lease-seconds=900")
FN = ("--kv-dtype=fp8_e4m3fn", "--block-size=16", "--kv-layout=NHD")
FNUZ = ("--kv-dtype=fp8_e4m3fnuz", "--block-size=64", "--kv-layout=HND")
BF16 = ("--kv-dtype=bfloat16",)
QUESTIONS = (
    "Explain why the sky is blue, and why sunsets are red.",
    "Write a Python function that returns the n-th Fibonacci number, and explain it.",
    "Summarize: The ferry left at dawn with forty passengers. Fog closed the harbour at noon, so "
    "it anchored off the island until evening, and the passengers slept in the village school.",
    "Give me a recipe for pancakes for four people.",
    "A train covers 180 km in 2 hours and then 60 km in 1 hour. What is its average speed?",
    "Write a short letter asking a landlord to repair a leaking tap.",
    "What were the main causes of the French Revolution?",
    "Tell a story about a lighthouse keeper who finds a message in a bottle.",
    "Compare TCP and UDP. When would you choose each?",
    "Rewrite this politely: Your report is late again and full of mistakes. Fix it by Friday.",
    "List five tips for someone who is learning to play the piano.",
    "How does a vaccine train the immune system?",
)


async def post(url: str, path: str, body: Json) -> Json:
    async with httpx.AsyncClient(timeout=CALL_SECONDS, verify=False, trust_env=False) as client:
        reply: Json = (await client.post(url + path, json=body)).raise_for_status().json()
    return reply


async def generate(
    route: Sequence[str], prompt: list[int], tokens: int, rng: Random
) -> tuple[list[int], list[Distribution]]:
    """Greedily; whole on a route of one worker, and split on a route of two."""
    body: Json = {
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "logprobs": ALTERNATIVES,
        "return_token_ids": True,
        "cache_salt": f"{rng.getrandbits(128):x}",
    }
    if len(route) == 2:
        held = body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        reply = await post(route[0], "/v1/completions", held)
        body["kv_transfer_params"] = reply["kv_transfer_params"]
    choice = (await post(route[-1], "/v1/completions", body))["choices"][0]
    return choice["token_ids"], choice["logprobs"]["top_logprobs"]


async def follow(
    route: Sequence[str], prompt: list[int], answer: list[int], rng: Random
) -> list[tuple[int, Distribution]]:
    """The route's choice at each position of `answer`. Where it strays, it is put back."""
    steps: list[tuple[int, Distribution]] = []
    while rest := answer[len(steps) :]:
        tokens, distributions = await generate(route, prompt + answer[: len(steps)], len(rest), rng)
        for token, distribution, wanted in zip(tokens, distributions, rest, strict=False):
            steps.append((token, distribution))
            if token != wanted:
                break
    return steps


def kl_divergence(truth: Distribution, other: Distribution) -> float:
    """In nats, over the tokens that both list and one class for the rest: a lower bound."""
    shared = [(math.exp(truth[t]), math.exp(other[t])) for t in truth if t in other]
    rest = (1 - sum(p for p, _ in shared), 1 - sum(q for _, q in shared))
    return sum(p * math.log(p / q) for p, q in (*shared, rest) if min(p, q) > 1e-9)


async def fidelity(reference: str, routes: Mapping[str, Sequence[str]], tokens: int) -> list[Json]:
    rng = Random(0)
    chats = [{"messages": [{"role": "user", "content": question}]} for question in QUESTIONS]
    prompts = [(await post(reference, "/tokenize", chat))["tokens"] for chat in chats]
    truths = await asyncio.gather(*(generate([reference], p, tokens, rng) for p in prompts))
    runs = {"bf16": [list(zip(*truth, strict=True)) for truth in truths]}
    for name, route in routes.items():
        progress(f"following the bf16 answers: {name}")
        receiver = route[-1]
        before = metric(receiver, "vllm:nixl_xfer_time_seconds_count")
        work = (follow(route, p, truth[0], rng) for p, truth in zip(prompts, truths, strict=True))
        runs[name] = await asyncio.gather(*work)
        if metric(receiver, "vllm:nixl_xfer_time_seconds_count") - before < len(prompts):
            sys.exit(f"KV did not move for every answer of {name}")
    first, second = routes
    against = ((first, "bf16"), (second, "bf16"), (second, first))
    return [{"run": a, "against": b, **agreement(runs[a], runs[b])} for a, b in against]


def agreement(
    run: list[list[tuple[int, Distribution]]], truth: list[list[tuple[int, Distribution]]]
) -> Json:
    answers = [list(zip(a, b, strict=True)) for a, b in zip(run, truth, strict=True)]
    same = [[ours[0] == theirs[0] for ours, theirs in answer] for answer in answers]
    divergences = [
        kl_divergence(theirs[1], ours[1]) for answer in answers for ours, theirs in answer
    ]
    return {
        "positions": len(divergences),
        "top1_agreement": fmean(agrees for answer in same for agrees in answer),
        "identical_answers": f"{sum(map(all, same))} of {len(same)}",
        "mean_kl": fmean(divergences),
        "max_kl": max(divergences),
    }


async def measure(answer_tokens: int) -> Json:
    urls = fn, matched, fnuz, bf16 = [f"http://{LOOPBACK}:{port}" for port in free_ports(4)]
    async with AsyncExitStack() as stack:
        for url, flags in zip(urls, (FN, FN, FNUZ, BF16), strict=True):
            await stack.enter_async_context(pdrouter_at(url, "worker", *COMMON, *flags))
        routes = {"e4m3fn matched": (fn, matched), "e4m3fn/16/NHD to e4m3fnuz/64/HND": (fn, fnuz)}
        rows = await fidelity(bf16, routes, answer_tokens)
    about = f"measured, {DEFAULT_MODEL} with float32 weights on CPU ({platform.machine()})"
    return {"about": about, "fidelity": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--answer-tokens", type=positive_int, default=64)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    fetch(DEFAULT_MODEL)
    found = asyncio.run(measure(args.answer_tokens))
    if args.json:
        print(json.dumps(found, indent=2))
        return
    rows = found["fidelity"]
    cells = [[f"{v:.4g}" if isinstance(v, float) else v for v in row.values()] for row in rows]
    print(found["about"], "", *table([list(rows[0]), *cells]), sep="\n")


if __name__ == "__main__":
    main()
