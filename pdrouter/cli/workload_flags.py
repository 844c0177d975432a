"""The flags that say which requests to send. `simulate`, `bench` and `plan` share them."""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from pdrouter.cli.arguments import bounded
from pdrouter.errors import UsageError
from pdrouter.workloads import shaping
from pdrouter.workloads.generators import PRESETS, generate, with_poisson_arrivals
from pdrouter.workloads.prompts import read_prompts
from pdrouter.workloads.request import MAX_REQUESTS, MAX_TOKENS, Request
from pdrouter.workloads.timestamps import UNITS
from pdrouter.workloads.traces import read_trace

DEFAULT_REQUESTS = 1000
DEFAULT_RATE = 10.0
MAX_GENERATED_TOKENS = 10**11  # Their block ids take memory.


@dataclass(frozen=True)
class Workload:
    name: str  # For reports. It holds no prompt and no directory.
    requests: Sequence[Request]
    texts: Sequence[str] = ()  # With --prompts, each request's own.
    assumed: Sequence[str] = ()  # Sentences, for a report's notes.


def add_arguments(parser: argparse.ArgumentParser, *, rate: bool = True) -> None:
    group = parser.add_argument_group("workload")
    source = group.add_mutually_exclusive_group()
    source.add_argument("--trace", type=Path, metavar="FILE", help="a Mooncake or Azure trace")
    source.add_argument(
        "--prompts", type=Path, metavar="FILE", help="your own prompts: text lines, JSONL or CSV"
    )
    source.add_argument(
        "--workload",
        type=lambda name: name.strip().lower().replace("_", "-"),
        choices=list(PRESETS),
        metavar="NAME",
        help=f"a generated load: {', '.join(PRESETS)}",
    )
    group.add_argument(
        "--time-unit",
        type=str.lower,
        choices=list(UNITS),
        help="of a trace's times that are plain numbers (default: by their column and size)",
    )
    for flag, low, high, text in (
        ("--input-tokens", 1, MAX_TOKENS, "the mean prompt length; for agentic, what a turn adds"),
        ("--output-tokens", 1, MAX_TOKENS, "the mean answer length; with a file, every answer's"),
        ("--context-tokens", 2, 2 * MAX_TOKENS, "cut each prompt to fit in this with its answer"),
        ("--requests", 1, MAX_REQUESTS, "how many to generate, or to take from a file's start"),
    ):
        group.add_argument(flag, type=bounded(int, low, high), metavar="N", help=text)
    if rate:
        text = "requests a second; a trace keeps its own unless this is given"
        group.add_argument("--rate", type=bounded(float, 1e-4, 1e6), metavar="R", help=text)
    group.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")


def build(
    args: argparse.Namespace,
    *,
    default_workload: str = "fixed",
    default_requests: int = DEFAULT_REQUESTS,
    default_rate: float = DEFAULT_RATE,
) -> Workload:
    """Lengths with no --workload mean fixed lengths. Raises UsageError."""
    _check(args)
    rate = getattr(args, "rate", None)
    texts: Sequence[str] = ()
    assumed: list[str] = []
    if args.trace:
        name = f"trace {args.trace.name}"
        requests = read_trace(args.trace, args.time_unit, assumed.append)[: args.requests]
        if args.output_tokens:
            requests = [replace(request, output_tokens=args.output_tokens) for request in requests]
        if rate:
            requests = shaping.at_rate(requests, rate)
    elif args.prompts:
        name = f"prompts {args.prompts.name}"
        texts, requests = _own_prompts(args, rate or default_rate)
    else:
        sized = args.input_tokens or args.output_tokens
        name = args.workload or ("fixed" if sized else default_workload)
        count = args.requests or default_requests
        if count * (args.input_tokens or 0) > MAX_GENERATED_TOKENS:
            raise UsageError(f"a workload has at most {MAX_GENERATED_TOKENS:,} tokens in all.")
        if PRESETS[name].assumed:
            assumed.append(f"The workload {name} is synthetic. It assumes {PRESETS[name].assumed}.")
        requests = generate(
            name, count, rate or default_rate, args.seed, args.input_tokens, args.output_tokens
        )
    if args.context_tokens:
        requests = shaping.cut_to_context(requests, args.context_tokens)
    prompt = sum(request.input_tokens for request in requests) / len(requests)
    answer = sum(request.output_tokens for request in requests) / len(requests)
    name = f"{name}, {prompt:,.0f} tokens in and {answer:,.0f} out"
    return Workload(name, requests, texts, assumed)


def _check(args: argparse.Namespace) -> None:
    if args.time_unit and not args.trace:
        raise UsageError("--time-unit is for the times of a --trace.")
    if args.input_tokens and (args.trace or args.prompts):
        raise UsageError("--input-tokens is for a generated workload. A file has its own prompts.")
    if args.context_tokens and args.prompts:
        raise UsageError("--context-tokens cannot cut the text of --prompts. Shorten the prompts.")


def _own_prompts(args: argparse.Namespace, rate: float) -> tuple[list[str], list[Request]]:
    prompts = read_prompts(args.prompts)
    usual = round(PRESETS["fixed"].output.mean)
    once = [
        Request(0.0, prompt.estimated_tokens, args.output_tokens or prompt.output_tokens or usual)
        for prompt in prompts
    ]
    count = args.requests or len(prompts)
    texts = [prompt.text for prompt in itertools.islice(itertools.cycle(prompts), count)]
    requests = list(itertools.islice(itertools.cycle(once), count))
    return texts, with_poisson_arrivals(requests, rate, args.seed)
