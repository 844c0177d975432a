"""Replays agents' sessions over chat, Messages and Responses, and compares their cache hits.

    python -m bench.agent_sessions --traces DIR [--sessions N] [--turns N] [--gateway-from DIR]

The sessions are the first of WEKA's Claude Code trace that have enough turns, with lengths divided
by `--shrink`. The trace has no text, so each prompt is tool calls and results of the right lengths,
which extend the earlier prompt that the trace names. Messages are sent as Claude Code sends them,
with a billing header that changes and a cache marker that moves. No session header is sent.

Four emulated workers serve them through a gateway on default flags. A first replay with no pauses
finds the fleet's peak. Then each session's gaps are scaled so that the mean load is 70% of that.
The exit status is 1 if an API's hits are over 2 points from chat's.
"""

import argparse
import asyncio
import csv
import json
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from itertools import accumulate, islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import httpx
import uvloop

from bench.harness import command
from bench.harness.processes import BenchError, describe_machine, pdrouter_at
from pdrouter.cli.arguments import positive_int
from pdrouter.engines.base import Api
from pdrouter.net import free_port
from pdrouter.translate import responses
from pdrouter.worker.emulated.language import SPELLINGS

TRACE = "weka_claude_code_sessions.csv"
TRACE_BLOCK_TOKENS = 64
WORKERS = 4
PROFILE = {"version": 1, "step_ms": 10, "prefill_token_ms": 0.1, "decode_token_ms": 1}
WORKER_FLAGS = ("--transport=tcp", "--kv-blocks=10000", "--max-model-len=131072")
LOAD = 0.7
POINTS = 2.0
LONGEST_GAP_SECONDS = 60  # Of the trace's. A person may leave a session for hours.
MOST_RESULT_TOKENS = 200
CALL_TOKENS = 20  # What a template writes around a tool's result.
TOOL = {"name": "read", "description": "Reads a file."}
SCHEMA = {"type": "object", "properties": {"line": {"type": "integer"}}}

Json = dict[str, Any]


class Turn(NamedTuple):
    due: float  # From 0 to 1, over its session.
    results: list[str]  # Of the tool calls so far.
    output_tokens: int


def read_sessions(args: argparse.Namespace) -> list[list[Turn]]:
    rows: dict[str, list[Json]] = defaultdict(list)
    with (args.traces / TRACE).open(newline="") as file:
        for row in csv.DictReader(file):
            rows[row["session"]].append(row)
    long_enough = (each[: args.turns] for each in rows.values() if len(each) >= args.turns)
    rng = Random(0)
    return [_turns(each, args.shrink, rng) for each in islice(long_enough, args.sessions)]


def _turns(rows: list[Json], shrink: int, rng: Random) -> list[Turn]:
    gaps = [min(float(r["think_s"] or 0) + float(r["api_s"]), LONGEST_GAP_SECONDS) for r in rows]
    prompts: dict[str, list[str]] = {}
    turns = []
    for row, elapsed in zip(rows, accumulate(gaps, initial=0.0), strict=False):
        earlier = prompts.get(row["reused_from"], [])
        ends = list(accumulate(text.count(" ") + CALL_TOKENS for text in earlier))
        shared = (int(row["reused_tokens"]) + TRACE_BLOCK_TOKENS) // shrink + CALL_TOKENS
        kept = sum(end <= shared for end in ends)
        results = prompts[row["request"]] = earlier[:kept]
        left = max(1, int(row["input_length"]) // shrink - (ends[kept - 1] if kept else 0))
        while left > 0:
            words = rng.choices(SPELLINGS, k=max(1, min(left - CALL_TOKENS, MOST_RESULT_TOKENS)))
            results.append(" " + " ".join(words))
            left -= len(words) + CALL_TOKENS
        turns.append(Turn(elapsed / sum(gaps), results, int(row["output_length"]) // shrink + 1))
    return turns


def as_messages(turn: Turn, system: str) -> Json:
    said: list[Json] = [{"role": "user", "content": "Go on."}]
    for line, text in enumerate(turn.results):
        call = {"type": "tool_use", "id": f"c{line}", "name": "read", "input": {"line": line}}
        result = {"type": "tool_result", "tool_use_id": f"c{line}", "content": text}
        said += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    said[-1]["content"][0]["cache_control"] = {"type": "ephemeral"}
    billing = f"x-anthropic-billing-header: cch={Random(turn.results[-1]).getrandbits(20):05x};"
    return {
        "system": [{"type": "text", "text": text} for text in (billing, system)],
        "tools": [TOOL | {"input_schema": SCHEMA}],
        "messages": said,
        "max_tokens": turn.output_tokens,
    }


def as_responses(turn: Turn, system: str) -> Json:
    items: list[Json] = [{"role": "user", "content": [{"type": "input_text", "text": "Go on."}]}]
    for line, text in enumerate(turn.results):
        call = {"name": "read", "arguments": json.dumps({"line": line})}
        items.append({"type": "function_call", "call_id": f"c{line}", **call})
        items.append({"type": "function_call_output", "call_id": f"c{line}", "output": text})
    return {
        "instructions": system,
        "tools": [TOOL | {"type": "function", "parameters": SCHEMA}],
        "input": items,
        "max_output_tokens": turn.output_tokens,
        "store": False,
    }


def as_chat(turn: Turn, system: str) -> Json:
    usage = {"stream_options": {"include_usage": True}}
    return responses.to_chat(as_responses(turn, system)) | usage


BODIES = {Api.CHAT: as_chat, Api.MESSAGES: as_messages, Api.RESPONSES: as_responses}


def tokens_in(stream: str) -> tuple[int, int]:
    """The prompt's tokens, and those of them that were cached, by the stream's last usage."""
    event = json.loads(
        next(x for x in stream.split("\n")[::-1] if '"usage":{' in x)[len("data:") :]
    )
    usage = event.get("response", event)["usage"]
    if (cached := usage.get("cache_read_input_tokens")) is not None:
        return usage["input_tokens"] + cached, cached
    details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
    return usage.get("prompt_tokens") or usage["input_tokens"], details["cached_tokens"]


async def replay(url: str, api: Api, sessions: list[list[Turn]], seconds: float) -> Json:
    """Sessions start through the first half of `seconds`, and each lasts half of it."""
    counts, start = [], time.monotonic()
    system = f"Replay {start}: you are an agent."  # So that no replay finds another's cache.

    async def play(http: httpx.AsyncClient, number: int) -> None:
        for turn in sessions[number]:
            due = start + seconds * (number / len(sessions) + turn.due) / 2
            await asyncio.sleep(due - time.monotonic())
            reply = await http.post(api, json=BODIES[api](turn, system) | {"stream": True})
            if reply.status_code != 200:
                raise BenchError(f"{api} answered {reply.status_code}: {reply.text[:500]}")
            counts.append(tokens_in(reply.text))

    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as http:
        await asyncio.gather(*(play(http, number) for number in range(len(sessions))))
    prompt, cached = map(sum, zip(*counts, strict=True))
    took = time.monotonic() - start
    command.progress(f"{api}: {cached / prompt:.1%} in {took:.0f} s")
    return {"hits": 100 * cached / prompt, "mean_prompt": prompt / len(counts), "seconds": took}


async def measure(args: argparse.Namespace, profile: Path) -> tuple[float, dict[Api, Json]]:
    sessions = read_sessions(args)
    urls = [f"http://127.0.0.1:{free_port()}" for _ in range(WORKERS)]
    tree = args.gateway_from
    launcher = ("env", "-C", str(tree), f"PYTHONPATH={tree.resolve()}") if tree else ()

    async def through_a_new_gateway(api: Api, seconds: float) -> Json:
        url = f"http://127.0.0.1:{free_port()}"
        async with pdrouter_at(url, "serve", *(f"--worker={u}" for u in urls), launcher=launcher):
            return await replay(url, api, sessions, seconds)

    async with AsyncExitStack() as stack:
        for url in urls:
            worker = pdrouter_at(url, "worker", f"--emulate={profile}", *WORKER_FLAGS)
            await stack.enter_async_context(worker)
        at_peak = (await through_a_new_gateway(Api.CHAT, 0))["seconds"]
        return at_peak, {api: await through_a_new_gateway(api, at_peak / LOAD) for api in BODIES}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--traces", type=Path, required=True, help=f"the folder of {TRACE}")
    parser.add_argument("--sessions", type=positive_int, default=40, help="default: 40")
    parser.add_argument("--turns", type=positive_int, default=20, help="of each; default: 20")
    parser.add_argument("--shrink", type=positive_int, default=16, help="default: 16")
    parser.add_argument("--gateway-from", type=Path, help="a checkout of another release")
    args, machine = parser.parse_args(), describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        (profile := Path(folder, "worker.yaml")).write_text(json.dumps(PROFILE))
        try:
            at_peak, runs = uvloop.run(measure(args, profile))
        except (BenchError, OSError) as error:
            sys.exit(f"error: {error}")
    rows = [
        [str(api), run["hits"], run["mean_prompt"], 100 * at_peak / run["seconds"]]
        for api, run in runs.items()
    ]
    titles = ["Route", "Cache hits, %", "Mean prompt, tokens", "Load, % of peak"]
    print(f"Machine: {machine}", "Emulated workers.", *command.table([titles, *rows]), sep="\n")
    sys.exit(any(abs(run["hits"] - runs[Api.CHAT]["hits"]) > POINTS for run in runs.values()))


if __name__ == "__main__":
    main()
