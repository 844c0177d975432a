"""Records chat and agent traffic on two replicas, and sets its replay beside what was served.

    python -m bench.record_replay [--seconds 600] [--roles prefill,prefill,decode,decode]

The workers are emulated, and slow, so that the machine's own delays count for little. Chats share
a system prompt and agents a longer one with tools, and each turn quotes the answer before it. What
was served is as the clients saw it. The replay is `pdrouter simulate --trace` on the folder. The
exit status is 1 if they are too far apart, or if a file holds anything that a client wrote.
"""

import argparse
import asyncio
import json
import sys
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from random import Random
from typing import Any

import httpx

from bench.harness import command
from bench.harness.command import Report
from bench.harness.processes import BenchError, pdrouter_at
from bench.harness.routers import Launcher, url_of
from bench.replicas.group import group_of, parser_for
from pdrouter.gateway.telemetry.recorder import FLUSH_SECONDS
from pdrouter.measure.client.synthetic_prompts import spell
from pdrouter.measure.results.stats import summarize
from pdrouter.net import free_port
from pdrouter.workloads.request import Timing

PROFILE = {
    "version": 3,
    "name": "slow",
    "step_ms": 80,
    "prefill_token_ms": 1,
    "decode_token_ms": 4,
    "stated": {"kv_tokens": 60_000, "kv_bytes_per_token": 16},
}
SECRET = "zebra"  # In every text, session and salt.
TOOLS = [{"type": "function", "function": {"name": SECRET, "description": spell(bytes(200))}}]
HIT_POINTS, TIME_SHARE = 0.02, 0.10


@dataclass(frozen=True)
class Kind:
    """Lengths are in tokens, each drawn from a range."""

    sessions_per_s: float
    system: int
    opening: tuple[int, int]
    later: tuple[int, int]
    answer: tuple[int, int]
    turns: tuple[int, int]
    pause_seconds: tuple[int, int]
    fields: dict[str, object]


KINDS = (
    Kind(0.2, 150, (30, 600), (20, 200), (20, 90), (1, 5), (4, 20), {}),
    Kind(0.04, 1500, (300, 1200), (50, 600), (15, 60), (6, 16), (1, 5), {"tools": TOOLS}),
)


class Clients:
    def __init__(self, http: httpx.AsyncClient, urls: list[str], seconds: float) -> None:
        self.timings: list[Timing] = []
        self._http, self._urls, self._ends = http, cycle(urls), time.monotonic() + seconds

    async def arrive(self, kind: Kind, rng: Random) -> None:
        system = _text(rng, kind.system)
        async with asyncio.TaskGroup() as sessions:
            while time.monotonic() < self._ends:
                sessions.create_task(self._converse(kind, system, Random(rng.random())))
                gap = rng.expovariate(kind.sessions_per_s)
                await asyncio.sleep(min(gap, self._ends - time.monotonic() + 0.01))

    async def _converse(self, kind: Kind, system: str, rng: Random) -> None:
        messages, added = [{"role": "system", "content": system}], kind.opening
        fields = kind.fields | {"user": f"{SECRET}-{rng.random()}", "cache_salt": SECRET}
        for _ in range(rng.randint(*kind.turns)):
            messages.append({"role": "user", "content": _text(rng, rng.randint(*added))})
            body = fields | {"messages": messages, "max_tokens": rng.randint(*kind.answer)}
            messages.append({"role": "assistant", "content": await self._ask(body)})
            added, pause = kind.later, rng.uniform(*kind.pause_seconds)
            if time.monotonic() + pause > self._ends:
                return
            await asyncio.sleep(pause)

    async def _ask(self, body: dict[str, object]) -> str:
        body |= {"model": "emulated", "stream": True, "stream_options": {"include_usage": True}}
        body |= {"ignore_eos": True, **({"tool_choice": "none"} if "tools" in body else {})}
        timing, text = Timing(time.monotonic(), 0), ""
        async with self._http.stream("POST", next(self._urls), json=body) as response:
            if response.is_error:
                raise BenchError(f"a request failed: {await response.aread()!r}")
            async for line in response.aiter_lines():
                event = json.loads(line[6:]) if line.startswith("data: {") else {}
                for choice in event.get("choices", ()):
                    if piece := choice["delta"].get("content"):
                        text, timing.ended = text + piece, time.monotonic()
                        timing.first_token = timing.first_token or timing.ended
                if usage := event.get("usage"):
                    timing.input_tokens = usage["prompt_tokens"]
                    timing.output_tokens = usage["completion_tokens"]
                    details = usage.get("prompt_tokens_details") or {}
                    timing.cached_tokens = details.get("cached_tokens", 0)
        self.timings.append(timing)
        return text


def _text(rng: Random, tokens: int) -> str:
    return SECRET + spell(rng.randbytes(tokens))


async def _serve(args: argparse.Namespace, logs: Path, profile: Path) -> list[Timing]:
    async with AsyncExitStack() as stack:
        flags = [f"--record={logs / 'recording'}"]
        for role in args.roles:
            url = url_of(free_port())
            words = f"--emulate={profile}", "--transport=tcp", "--served-model-name=emulated"
            await stack.enter_async_context(pdrouter_at(url, "worker", *words))
            flags += ["--worker" if role == "both" else f"--{role}", url]
        group = await stack.enter_async_context(group_of(2, logs, flags))
        await asyncio.sleep(args.settle)
        urls = [url_of(replica.port, "/v1/chat/completions") for replica in group.replicas]
        http = await stack.enter_async_context(httpx.AsyncClient(trust_env=False, timeout=600))
        clients = Clients(http, urls, args.seconds)
        arrivals = (clients.arrive(kind, Random(f"{args.seed} {kind}")) for kind in KINDS)
        await asyncio.gather(*arrivals)
        await asyncio.sleep(3 * FLUSH_SECONDS)
        return clients.timings


async def _replay(args: argparse.Namespace, logs: Path, profile: Path) -> Any:
    hardware = {"profile": str(profile), "samples_with_prefill": False}
    pools = [
        {"name": role, "role": role, "simulated": hardware | {"workers": args.roles.count(role)}}
        for role in dict.fromkeys(args.roles)
    ]
    (config := logs / "simulated.yaml").write_text(json.dumps({"version": 1, "pools": pools}))
    words = f"--config={config}", f"--trace={logs / 'recording'}", "--gateways=2", "--json"
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "pdrouter", "simulate", *words, stdout=asyncio.subprocess.PIPE
    )
    if not (result := (await child.communicate())[0]):
        raise BenchError("the replay failed.")
    return json.loads(result)["runs"][0]["point"]


async def measure(args: argparse.Namespace, launcher: Launcher) -> Report:
    logs = launcher.logs.absolute()
    (profile := logs / "slow.yaml").write_text(json.dumps(PROFILE))
    served = summarize(await _serve(args, logs, profile))
    point = await _replay(args, logs, profile)
    hits = served.cached_tokens / served.input_tokens
    replayed_hits = point["cached_tokens"] / point["input_tokens"]
    times = {
        "Median TTFT, ms": (served.ttft_ms.p50, point["ttft_ms"]["p50"]),
        "Median TPOT, ms": (served.tpot_ms.p50, point["tpot_ms"]["p50"]),
    }
    stored = b"".join(file.read_bytes() for file in (logs / "recording").iterdir())
    has_text = SECRET.encode() in stored or b" " in stored  # Each word follows a space.
    return {
        "basis": f"Emulated, and then simulated: {args.seconds:g} s on {', '.join(args.roles)}.",
        "figures": {
            "Requests": (served.requests, point["requests"]),
            "Prompt tokens": (served.input_tokens, point["input_tokens"]),
            "Output tokens": (served.output_tokens, point["output_tokens"]),
            "Cache hits, %": (100 * hits, 100 * replayed_hits),
            **times,
            "P90 TTFT, ms": (served.ttft_ms.p90, point["ttft_ms"]["p90"]),
        },
        "bytes_a_request": round(len(stored) / served.requests),
        "has_text": has_text,
        "passed": not has_text
        and served.requests == point["requests"]
        and abs(hits - replayed_hits) <= HIT_POINTS
        and all(abs(replayed / real - 1) <= TIME_SHARE for real, replayed in times.values()),
    }


def render(report: Report) -> list[str]:
    rows = [(name, *pair) for name, pair in report["figures"].items()]
    text = "some" if report["has_text"] else "none"
    return [
        *command.table([("", "Served", "Replayed"), *rows]),
        f"The files have {report['bytes_a_request']} bytes a request, and {text} of its text.",
    ]


def main() -> None:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=600.0, help="default: %(default)s")
    add("--roles", type=lambda text: text.split(","), default="prefill,prefill,decode,decode")
    add("--settle", type=float, default=30.0, metavar="S", help="for the pair probe; default: 30")
    add("--seed", type=int, default=0)
    command.run(parser, measure, render)


if __name__ == "__main__":
    main()
