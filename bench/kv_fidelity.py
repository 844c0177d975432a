"""How FP8 KV changes a real model's output, and how well the pair probe tells right from wrong.

    python -m bench.kv_fidelity [--probes 100] [--answer-tokens 64] [--json]

Run it from the repository's root. It starts built-in workers on loopback. No figure is a timing.
"""

import argparse
import asyncio
import json
import math
import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from random import Random
from statistics import fmean, median
from typing import Any

import httpx

from pdrouter.cli.arguments import positive_int
from pdrouter.config.settings import PoolSettings, Settings
from pdrouter.config.workers import check
from pdrouter.doctor.fleet import survey_all
from pdrouter.pair_probe.judge import TOLERANCE, probe
from pdrouter.pair_probe.pairs import Pair
from pdrouter.pair_probe.prompts import recall_prompt
from tests.pair_probe import lying_worker
from tests.support.processes import MODEL, PDROUTER, Server

Json = dict[str, Any]
Distribution = dict[str, float]  # Log-probabilities of the likeliest tokens.

CALL_SECONDS = 900.0
PROBES_AT_ONCE = 10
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


@contextmanager
def started(*servers: Server) -> Iterator[Sequence[Server]]:
    with ExitStack() as stack:
        for server in servers:
            stack.push(server)
        yield [server.wait_ready(CALL_SECONDS) for server in servers]


def worker(flags: Sequence[str], lie: str | None = None) -> Server:
    return Server("worker", *COMMON, *flags, command=lying_worker.command(lie) if lie else PDROUTER)


async def post(server: Server, path: str, body: Json) -> Json:
    async with httpx.AsyncClient(timeout=CALL_SECONDS, verify=False, trust_env=False) as client:
        reply: Json = (await client.post(server.url + path, json=body)).raise_for_status().json()
    return reply


async def generate(
    route: Sequence[Server], prompt: list[int], tokens: int, rng: Random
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
    route: Sequence[Server], prompt: list[int], answer: list[int], rng: Random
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


async def fidelity(
    reference: Server, routes: Mapping[str, Sequence[Server]], tokens: int
) -> list[Json]:
    rng = Random(0)
    chats = [{"messages": [{"role": "user", "content": question}]} for question in QUESTIONS]
    prompts = [(await post(reference, "/tokenize", chat))["tokens"] for chat in chats]
    truths = await asyncio.gather(*(generate([reference], p, tokens, rng) for p in prompts))
    runs = {"bf16": [list(zip(*truth, strict=True)) for truth in truths]}
    for name, route in routes.items():
        note(f"following the bf16 answers: {name}")
        receiver = route[-1]
        before = receiver.metric("vllm:nixl_xfer_time_seconds_count")
        work = (follow(route, p, truth[0], rng) for p, truth in zip(prompts, truths, strict=True))
        runs[name] = await asyncio.gather(*work)
        if receiver.metric("vllm:nixl_xfer_time_seconds_count") - before < len(prompts):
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


async def probe_many(name: str, prefill: Server, decode: Server, probes: int) -> Json:
    note(f"probing {probes} times: {name}")
    pools = [PoolSettings("prefill", [prefill.url]), PoolSettings("decode", [decode.url])]
    _, fleet = await survey_all(check(Settings(pools=pools)), CALL_SECONDS)
    pair, rng, slots = Pair(*fleet), Random(0), asyncio.Semaphore(PROBES_AT_ONCE)

    async def distance(prompt: str) -> float:
        async with slots:
            return (await probe(pair, pair.decode, prompt, CALL_SECONDS)).comparison.distance

    before = decode.metric("vllm:nixl_xfer_time_seconds_count")
    distances = await asyncio.gather(*(distance(recall_prompt(rng)) for _ in range(probes)))
    row = {
        "pair": name,
        "probes": probes,
        "handoffs": int(decode.metric("vllm:nixl_xfer_time_seconds_count") - before),
        "alarms": sum(distance > TOLERANCE for distance in distances),
        "least": min(distances),
        "median": median(distances),
        "most": max(distances),
    }
    note(table([row]))
    return row


def measure(probes: int, answer_tokens: int) -> Json:
    converted = "e4m3fn/16/NHD to e4m3fnuz/64/HND"
    with started(worker(FN), worker(FN), worker(FNUZ), worker(BF16)) as (fn, matched, fnuz, bf16):
        routes = {"e4m3fn matched": (fn, matched), converted: (fn, fnuz)}
        outputs = asyncio.run(fidelity(bf16, routes, answer_tokens))
        note(table(outputs))
        pairs = [(converted, fn, fnuz, probes), ("e4m3fn to bf16", fn, bf16, probes)]
        rows = [asyncio.run(probe_many(*pair)) for pair in pairs]
        with started(worker(FNUZ, "encoding"), worker(FN, "scales")) as (encoding, scales):
            liars = {"e4m3fnuz stated as e4m3fn": encoding, "V scales halved": scales}
            fewer = -(-probes // 4)
            rows += [asyncio.run(probe_many(n, liar, fn, fewer)) for n, liar in liars.items()]
    about = f"measured, {MODEL} with float32 weights on CPU ({platform.machine()})"
    return {"about": about, "tolerance": TOLERANCE, "fidelity": outputs, "probes": rows}


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def table(rows: list[Json]) -> str:
    cells = [[f"{v:.4g}" if isinstance(v, float) else str(v) for v in r.values()] for r in rows]
    lines = [list(rows[0]), *cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--probes", type=positive_int, default=100, help="of a healthy pair")
    parser.add_argument("--answer-tokens", type=positive_int, default=64)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    found = measure(args.probes, args.answer_tokens)
    if args.json:
        print(json.dumps(found, indent=2))
    else:
        print(f"{found['about']}\n\n{table(found['fidelity'])}\n")
        print(f"Probe distances; over {TOLERANCE} is an alarm\n{table(found['probes'])}")


if __name__ == "__main__":
    main()
