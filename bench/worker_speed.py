"""The built-in worker against transformers' `generate`, and what a handoff adds to TTFT.

    python -m bench.worker_speed [--threads N] [--json]

Everything is measured, on the CPU, with greedy sampling. Throughput counts output tokens over the
whole call, prefill included, and is the median of the rounds. The two sides take turns, so that
drift in the machine's speed reaches both. The worker is timed over HTTP, with its default FP8 KV
and with nothing in its prefix cache; this script's client shares its cores.
"""

import argparse
import asyncio
import json
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import httpx
import torch
import transformers

from bench.harness.command import table
from bench.harness.processes import Child, describe_machine, pdrouter_at
from pdrouter.cli.arguments import positive_int
from pdrouter.net import LOOPBACK, free_ports
from pdrouter.worker.checkpoint import fetch
from pdrouter.worker.settings import DEFAULT_MODEL

STREAMS = 16
PROMPT_TOKENS = 32
LONG_PROMPT_TOKENS = 1000
TEXT = "The harbour town kept its records in a tall stone house, where clerk %d wrote all day. "


def request(prompt: list[int], tokens: int) -> dict[str, Any]:
    fresh = {"cache_salt": uuid.uuid4().hex}
    return {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True} | fresh


async def stream(client: httpx.AsyncClient, url: str, body: dict[str, Any]) -> list[float]:
    """When each token arrived."""
    async with client.stream(
        "POST", f"{url}/v1/completions", json=body | {"stream": True}
    ) as reply:
        reply.raise_for_status()
        times = [time.perf_counter() async for line in reply.aiter_lines() if '"choices"' in line]
    if len(times) != body["max_tokens"]:
        sys.exit(f"got {len(times)} tokens, not {body['max_tokens']}")
    return times


def generate(model: Any, prompts: list[list[int]], tokens: int) -> None:
    inputs = torch.tensor(prompts)
    model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        do_sample=False,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
    )


async def throughput(
    client: httpx.AsyncClient,
    served: tuple[str, Child],
    model: Any,
    prompts: list[list[int]],
    args: argparse.Namespace,
) -> dict[str, dict[str, float]]:
    url, process = served
    generate(model, prompts[:1], 4)
    await stream(client, url, request(prompts[0], 4))
    rates, costs = defaultdict(list), defaultdict(list)

    @contextmanager
    def timed(name: str, tokens: int, cpu_seconds: Callable[[], float]) -> Iterator[None]:
        began, cpu = time.perf_counter(), cpu_seconds()
        yield
        rates[name].append(tokens / (time.perf_counter() - began))
        costs[name].append((cpu_seconds() - cpu) / tokens * 1000)

    for _ in range(args.rounds):
        for count in (1, STREAMS):
            with timed(f"generate_{count}", count * args.tokens, time.process_time):
                generate(model, prompts[:count], args.tokens)
            with timed(f"worker_{count}", count * args.tokens, process.cpu_seconds):
                bodies = [request(prompt, args.tokens) for prompt in prompts[:count]]
                await asyncio.gather(*(stream(client, url, body) for body in bodies))
    return {
        name: {"tokens_per_s": median(rates[name]), "cpu_ms_per_token": median(costs[name])}
        for name in rates
    }


async def handoff(
    client: httpx.AsyncClient, prefill: str, decode: str, prompt: list[int], rounds: int
) -> dict[str, Any]:
    whole, split, decode_leg = [], [], []
    for _ in range(rounds + 1):
        began = time.perf_counter()
        whole.append((await stream(client, prefill, request(prompt, 1)))[0] - began)
        body = request(prompt, 1)
        began = time.perf_counter()
        hold = {"kv_transfer_params": {"do_remote_decode": True}}
        reply = (await client.post(f"{prefill}/v1/completions", json=body | hold)).json()
        prefilled = time.perf_counter()
        body["kv_transfer_params"] = reply["kv_transfer_params"]
        (first_token,) = await stream(client, decode, body)
        split.append(first_token - began)
        decode_leg.append(first_token - prefilled)
    metrics = (await client.get(f"{decode}/metrics")).text.splitlines()
    # The first round also connects the two workers, so it is reported apart.
    return {
        "whole_ttft_ms": median(whole[1:]) * 1000,
        "split_ttft_ms": median(split[1:]) * 1000,
        "decode_leg_ms": median(decode_leg[1:]) * 1000,
        "first_decode_leg_ms": decode_leg[0] * 1000,
        "moved": [line for line in metrics if line.startswith("kvtransfer_bytes_total")],
    }


def hardware(threads: int) -> str:
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{describe_machine()}; {threads} threads, {versions}"


async def measure(args: argparse.Namespace) -> dict[str, Any]:
    result = {"basis": "measured", "model": args.model, "hardware": hardware(args.threads)}
    torch.set_num_threads(args.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = fetch(args.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = [tokenizer.encode(TEXT % number * 4)[:PROMPT_TOKENS] for number in range(STREAMS)]
    long_prompt = tokenizer.encode("".join(TEXT % n for n in range(100)))[:LONG_PROMPT_TOKENS]
    urls = [f"http://{LOOPBACK}:{port}" for port in free_ports(2)]
    words = "worker", f"--model={args.model}", f"--threads={args.threads}", "--device=cpu"
    async with (
        httpx.AsyncClient(timeout=600, trust_env=False) as client,
        pdrouter_at(urls[0], *words) as first,
        pdrouter_at(urls[1], *words),
    ):
        return result | {
            "throughput": await throughput(client, (urls[0], first), model, prompts, args),
            "handoff": await handoff(client, *urls, long_prompt, args.rounds),
        }


def show(result: dict[str, Any], tokens: int) -> None:
    rows, legs = result["throughput"], result["handoff"]
    base = rows["generate_1"]["tokens_per_s"]
    print(f"Measured: {result['model']} in float32 on {result['hardware']}")
    lines = [[f"{PROMPT_TOKENS} tokens in, {tokens} out", "tokens/s", "x generate", "CPU ms/token"]]
    for name, label in (
        ("generate_1", "generate, 1 prompt"),
        ("worker_1", "worker, 1 stream"),
        (f"generate_{STREAMS}", f"generate, batch of {STREAMS}"),
        (f"worker_{STREAMS}", f"worker, {STREAMS} streams"),
    ):
        rate = rows[name]["tokens_per_s"]
        lines.append([label, rate, rate / base, rows[name]["cpu_ms_per_token"]])
    print("", *table(lines), sep="\n")
    whole, split, leg = legs["whole_ttft_ms"], legs["split_ttft_ms"], legs["decode_leg_ms"]
    print(f"\nTTFT of a {LONG_PROMPT_TOKENS}-token prompt")
    print(f"whole {whole:.0f} ms, split {split:.0f} ms: {split / whole - 1:+.1%}")
    print(f"the decode leg alone (pull and one step) {leg:.0f} ms: {leg / whole:.1%} of whole")
    print(f"the first one, which also connects: {legs['first_decode_leg_ms']:.0f} ms")
    print(*legs["moved"], sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Speed of the built-in worker on the CPU.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=positive_int, default=torch.get_num_threads())
    parser.add_argument(
        "--tokens", type=positive_int, default=64, help="output tokens in a request"
    )
    parser.add_argument("--rounds", type=positive_int, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    result = asyncio.run(measure(args))
    if args.json:
        print(json.dumps(result))
    else:
        show(result, args.tokens)


if __name__ == "__main__":
    main()
