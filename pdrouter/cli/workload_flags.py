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
from pdrouter.workloads.columns import PROMPTS, TRACE, Vocabulary, listed, plain
from pdrouter.workloads.generators import PRESETS, generate, with_poisson_arrivals
from pdrouter.workloads.lines import Note, about
from pdrouter.workloads.prompts import BYTES_PER_TOKEN, Prompt, read_prompts
from pdrouter.workloads.request import MAX_REQUESTS, MAX_TOKENS, Request
from pdrouter.workloads.timestamps import UNITS
from pdrouter.workloads.traces import read_traces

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
    for flag, text in (
        ("--trace", "the folder of `serve --record`, or times and lengths as CSV or JSON"),
        ("--prompts", "texts: one a line, a table, ShareGPT or an OpenAI batch"),
    ):
        text += ". Several files are merged"
        source.add_argument(flag, type=Path, nargs="+", action="extend", metavar="PATH", help=text)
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
    group.add_argument("--trace-model", metavar="NAME", help="play one model of a recording")
    group.add_argument(
        "--column",
        type=_role_and_name,
        action="append",
        metavar="ROLE=NAME",
        help="the file's column for time, input, output, session, cached, priority or prompt",
    )
    for flag, low, high, text in (
        ("--input-tokens", 1, MAX_TOKENS, "the mean prompt length; for agentic, what a turn adds"),
        ("--output-tokens", 1, MAX_TOKENS, "the mean answer length; with a file, every answer's"),
        ("--context-tokens", 2, 2 * MAX_TOKENS, "cut each prompt to fit in this with its answer"),
        ("--requests", 1, MAX_REQUESTS, "how many to generate, or to take from a file's start"),
    ):
        group.add_argument(flag, type=bounded(int, low, high), metavar="N", help=text)
    group.add_argument(
        "--length-ratio",
        type=bounded(float, 0, 1),
        metavar="SHARE",
        help="draw each generated length evenly from this share of it to all of it, such as 0.8",
    )
    if rate:
        text = "requests a second; a trace keeps its own unless this is given"
        group.add_argument("--rate", type=bounded(float, 1e-4, 1e6), metavar="R", help=text)
    group.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")


def _role_and_name(text: str) -> tuple[str, str]:
    role, _, name = text.partition("=")
    if not plain(name):
        raise argparse.ArgumentTypeError("write it as ROLE=NAME, such as time=started")
    return plain(role), name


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
        name = f"trace {listed([path.absolute().name for path in args.trace])}"
        named = _named(args, TRACE)
        requests = read_traces(args.trace, args.time_unit, assumed.append, named, args.trace_model)
        requests = requests[: args.requests]
        if args.output_tokens:
            requests = [replace(request, output_tokens=args.output_tokens) for request in requests]
        if rate:
            requests = shaping.at_rate(requests, rate)
    elif args.prompts:
        name = f"prompts {listed([path.name for path in args.prompts])}"
        texts, requests = _own_prompts(args, rate or default_rate, assumed.append)
    else:
        sized = args.input_tokens or args.output_tokens
        name = args.workload or ("fixed" if sized else default_workload)
        count = args.requests or default_requests
        if count * (args.input_tokens or 0) > MAX_GENERATED_TOKENS:
            raise UsageError(f"a workload has at most {MAX_GENERATED_TOKENS:,} tokens in all.")
        if PRESETS[name].assumed:
            assumed.append(f"The workload {name} is synthetic. It assumes {PRESETS[name].assumed}.")
        ratio = 1.0 if args.length_ratio is None else args.length_ratio
        lengths = args.input_tokens, args.output_tokens, ratio
        requests = generate(name, count, rate or default_rate, args.seed, *lengths)
    if args.context_tokens:
        requests = shaping.cut_to_context(requests, args.context_tokens)
    prompt = sum(request.input_tokens for request in requests) / len(requests)
    answer = sum(request.output_tokens for request in requests) / len(requests)
    name = f"{name}, {prompt:,.0f} tokens in and {answer:,.0f} out"
    return Workload(name, requests, texts, list(dict.fromkeys(assumed)))


def _check(args: argparse.Namespace) -> None:
    if args.time_unit and not args.trace:
        raise UsageError("--time-unit is for the times of a --trace.")
    if args.trace_model is not None and not args.trace:
        raise UsageError("--trace-model is for a recording, which --trace names.")
    if args.column and not (args.trace or args.prompts):
        raise UsageError("--column is for the file of --trace or --prompts.")
    if (args.input_tokens or args.length_ratio is not None) and (args.trace or args.prompts):
        flag = "--input-tokens" if args.input_tokens else "--length-ratio"
        raise UsageError(f"{flag} is for a generated workload. A file has its own prompts.")
    if args.context_tokens and args.prompts:
        raise UsageError("--context-tokens cannot cut the text of --prompts. Shorten the prompts.")


def _named(args: argparse.Namespace, vocabulary: Vocabulary) -> dict[str, str]:
    """A role may also go by any name of its column, as in timestamp=started."""
    roles = {plain(name): role for role, names in vocabulary.items() for name in (*names, role)}
    if unknown := [role for role, _ in args.column or () if role not in roles]:
        raise UsageError(
            f"--column knows no role {listed(unknown)} in this kind of file. "
            f"The roles are {', '.join(vocabulary)}."
        )
    return {roles[role]: name for role, name in args.column or ()}


def _own_prompts(
    args: argparse.Namespace, rate: float, note: Note
) -> tuple[list[str], list[Request]]:
    prompts: list[Prompt] = []
    for path in args.prompts:
        prompts += read_prompts(path, about(path, args.prompts, note), _named(args, PROMPTS))
        if len(prompts) > MAX_REQUESTS:
            raise UsageError(f"the files have more than {MAX_REQUESTS:,} prompts in all.")
    usual = round(PRESETS["fixed"].output.mean)
    note(f"A text's length is estimated at {BYTES_PER_TOKEN} bytes a token.")
    if not args.output_tokens and (unstated := sum(not p.output_tokens for p in prompts)):
        note(f"Prompts with no answer length, which get {usual} tokens: {unstated:,}.")
    once = [
        Request(0.0, prompt.estimated_tokens, args.output_tokens or prompt.output_tokens or usual)
        for prompt in prompts
    ]
    count = args.requests or len(prompts)
    texts = [prompt.text for prompt in itertools.islice(itertools.cycle(prompts), count)]
    requests = list(itertools.islice(itertools.cycle(once), count))
    return texts, with_poisson_arrivals(requests, rate, args.seed)
