"""`pdrouter plan`: the best arrangement of some accelerators, or the cheapest fleet for a load."""

import argparse
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from pdrouter.cli import workload_flags
from pdrouter.cli.arguments import bounded
from pdrouter.cli.bench import question
from pdrouter.cli.bench.report import OVERWRITE_HELP
from pdrouter.config.settings import BadSetting, Settings, Targets
from pdrouter.config.workers import check
from pdrouter.errors import UsageError
from pdrouter.files.write import check_target, write_whole
from pdrouter.host.cores import shares_of_this_machine
from pdrouter.measure.reports import page, text
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.output.columns import printable
from pdrouter.output.document import to_json
from pdrouter.planner import cheapest_report
from pdrouter.planner.cheapest import cheapest
from pdrouter.planner.inventory import (
    MAX_GPUS,
    MAX_PRICE,
    MIN_PRICE,
    AcceleratorGroup,
    Entry,
    read_entries,
    resolve_inventory,
)
from pdrouter.planner.launch import launch_script
from pdrouter.planner.parsers import AUTO, Parsers
from pdrouter.planner.report import describe
from pdrouter.planner.schema import Report
from pdrouter.planner.search import Rated, plan
from pdrouter.planner.serving import Engine, Serving, serving_of
from pdrouter.planner.summary import report_of, report_of_cheapest
from pdrouter.planner.trials import GENERATED_REQUESTS, PlanInput
from pdrouter.routing.build import policy_name
from pdrouter.routing.policies.simple import DEFAULT_POLICY
from pdrouter.simulate.run import MAX_SECONDS
from pdrouter.workloads.request import Request
from pdrouter.workloads.shaping import cut_to_context

USUAL_JOBS = 8
SIZED_SECONDS = 1200  # Of a generated load at --rate.
FILES = ("fleet.yaml", "launch.sh", "values.yaml", "plan.json", "plan.html")


def counted(spelling: str) -> list[tuple[str, int]]:
    count = bounded(int, 1, MAX_GPUS)
    return [(name, count(it)) for name, it in _pairs(spelling, "NAME=COUNT, such as h200=8")]


def priced(spelling: str) -> list[tuple[str, float]]:
    price, form = bounded(float, MIN_PRICE, MAX_PRICE), "NAME=DOLLARS, such as h200=3.50"
    return [(name, price(it.removeprefix("$"))) for name, it in _pairs(spelling, form)]


def _pairs(spelling: str, form: str) -> Iterator[tuple[str, str]]:
    for item in filter(None, map(str.strip, spelling.split(","))):
        name, _, value = map(str.strip, item.rpartition("="))
        if not name:
            raise argparse.ArgumentTypeError(f"{item!r} is not {form}")
        yield name, value


def parser_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not a parser's name, such as hermes")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("hardware and model").add_argument
    for flag, metavar, words in (
        ("--gpus", "NAME=N,...", "so many of each accelerator, such as h200=8,mi350x=8"),
        ("--workers", "PROFILE=N,...", "so many workers of each profile, such as a fitted one"),
    ):
        add(flag, type=counted, action="extend", default=[], metavar=metavar, help=words)
    add("--inventory", type=Path, metavar="FILE", help="the same as YAML, with hosts and links")
    add(
        "--prices",
        type=priced,
        action="extend",
        default=[],
        metavar="NAME=DOLLARS,...",
        help="an hour of each GPU, or worker: find the cheapest fleet that holds --trace or --rate",
    )
    add("--model", help="a config.json, a folder, a hub name, or a built-in such as gpt-oss-120b")
    link = bounded(float, 0.001, 50_000)
    add("--link-gbit-per-s", type=link, metavar="G", help="of each GPU (default: 400)")
    workload_flags.add_arguments(parser)
    add = parser.add_argument_group("limits, for 99 of 100 requests").add_argument
    add(
        "--scenario",
        type=str.lower,
        choices=[Scenario.SERVER.value, Scenario.INTERACTIVE.value],
        default=Scenario.SERVER.value,
        help="take MLPerf's limits for the model (default: %(default)s)",
    )
    milliseconds = bounded(float, 0, 3_600_000, above=True)
    add("--ttft-ms", type=milliseconds, metavar="MS", help="to the first token")
    add(
        "--ttft-ms-per-1k-tokens",
        type=bounded(float, 0, 3_600_000),
        metavar="MS",
        help="added to it for each 1,000 prompt tokens",
    )
    add("--tpot-ms", type=milliseconds, metavar="MS", help="for each later token")
    add = parser.add_argument_group("search").add_argument
    add("--policy", type=policy_name, default=DEFAULT_POLICY, help="default: %(default)s")
    add(
        "--candidates",
        type=bounded(int, 1, 32),
        default=PlanInput.candidates,
        metavar="N",
        help="the whole, and the split, arrangements to simulate (default: %(default)s of each)",
    )
    add(
        "--duration",
        type=bounded(float, 0, 3600, above=True),
        metavar="S",
        help="of each full run (default: until it is steady)",
    )
    add(
        "--jobs",
        type=bounded(int, 1, 64),
        default=min(USUAL_JOBS, shares_of_this_machine(1)[0].threads),
        metavar="N",
        help=f"processes (default: one a core, up to {USUAL_JOBS})",
    )
    add = parser.add_argument_group("output").add_argument
    add("--engine", type=str.lower, choices=[e.value for e in Engine], default=Engine.VLLM.value)
    words = "how vLLM hands KV over. kvtransfer pairs any GPUs and widths (default: nixl)"
    add("--connector", type=str.lower, choices=["nixl", "kvtransfer"], default="nixl", help=words)
    add("--checkpoint", metavar="NAME", help="what the engines load (default: the model's own)")
    for kind in ("tool", "reasoning"):
        words = f"the engine's {kind} parser, or none (default: that of the model's family)"
        add(f"--{kind}-parser", type=parser_name, default=AUTO, metavar="NAME", help=words)
    add("--out", type=Path, metavar="DIR", help=f"write {', '.join(FILES)} here")
    add("--overwrite", action="store_true", help=OVERWRITE_HELP)
    add("--json", action="store_true", help="print the plan as JSON")


def run(args: argparse.Namespace) -> int:
    _check(args)
    engine = Engine(args.engine)
    entries = _entries(args)
    sizes = _sizes(args, entries)
    inventory, notes = resolve_inventory(entries, args.model, engine)
    inputs, workload = _plan_input(args, inventory, notes, sizes)
    longest = max(request.input_tokens + request.output_tokens for request in inputs.requests)
    converts = args.connector == "kvtransfer"
    inventory = [replace(hardware.holding(longest), converts=converts) for hardware in inventory]

    def serving(ranking: Sequence[Rated], remedy: str = "") -> Serving:
        if not ranking:
            raise UsageError(
                f"no arrangement serves {workload} within a TTFT of {inputs.limits.ttft_ms:g} ms "
                f"and a TPOT of {inputs.limits.tpot_ms:g} ms. Raise --ttft-ms or --tpot-ms{remedy}."
            )
        parsers = Parsers(args.tool_parser, args.reasoning_parser)
        return serving_of(ranking[0].arrangement, engine, args.checkpoint, longest, parsers)

    if sizes:
        fleets = cheapest(inventory, inputs)
        is_limited = any(entry.count < MAX_GPUS for entry in entries)
        best = serving(fleets.holding, ", or allow more hardware" if is_limited else "")
        _show(report_of_cheapest(fleets, inputs, best, workload, notes), args)
    else:
        found = plan(inventory, inputs, args.jobs)
        _show(report_of(found, inputs, serving(found.ranking), workload, notes), args)
    return 0


def _check(args: argparse.Namespace) -> None:
    for name in FILES if args.out else ():
        check_target(args.out / name, args.overwrite)
    if args.connector == "kvtransfer" and args.engine != Engine.VLLM:
        raise UsageError("--connector kvtransfer is for vLLM. Leave it out, or use --engine vllm.")
    if args.checkpoint and (args.checkpoint.startswith("-") or not args.checkpoint.isprintable()):
        raise UsageError("--checkpoint cannot start with a dash, or hold a control character.")
    try:
        check(Settings(policy=args.policy))
    except BadSetting as error:
        raise UsageError(f"{error}.") from None


def _entries(args: argparse.Namespace) -> list[Entry]:
    entries = read_entries(args.inventory) if args.inventory else []
    entries += [Entry(count, accelerator=name) for name, count in args.gpus]
    entries += [Entry(count, profile=name) for name, count in args.workers]
    entries = entries or [Entry(MAX_GPUS, accelerator=name) for name, _ in args.prices]
    prices = {name.lower(): price for name, price in args.prices}
    if unknown := prices.keys() - {_name(entry).lower() for entry in entries}:
        names = ", ".join(map(_name, entries))
        raise UsageError(f"--prices names {min(unknown)!r}, and the hardware is: {names}.")
    return [
        msgspec.structs.replace(
            entry,
            link_gbit_per_s=args.link_gbit_per_s or entry.link_gbit_per_s,
            dollars_per_hour=prices.get(_name(entry).lower(), entry.dollars_per_hour),
        )
        for entry in entries
    ]


def _name(entry: Entry) -> str:
    return entry.accelerator or entry.profile or ""


def _sizes(args: argparse.Namespace, entries: Sequence[Entry]) -> bool:
    """Whether to find the cheapest fleet for a load, and not the most that hardware serves."""
    unpriced = [_name(entry) for entry in entries if not entry.dollars_per_hour]
    if len(unpriced) == len(entries):
        if args.rate:
            raise UsageError("--rate needs --prices. Without them, the planner finds the rate.")
        return False
    if unpriced:
        raise UsageError(f"{unpriced[0]} has no price. Give every kind one, with --prices.")
    if args.prices and not (args.trace or args.rate):
        raise UsageError("--prices needs the load to hold: a --trace, or a --rate.")
    if args.duration and (args.trace or args.rate):
        raise UsageError("with prices, the load is played once. Leave out --duration.")
    return bool(args.trace or args.rate)


def _plan_input(
    args: argparse.Namespace, inventory: list[AcceleratorGroup], notes: list[str], sizes: bool
) -> tuple[PlanInput, str]:
    model = next(
        (hardware.sample.model.name for hardware in inventory if hardware.sample.model), ""
    )
    count = GENERATED_REQUESTS
    if args.rate:
        count = min(count, max(workload_flags.DEFAULT_REQUESTS, round(args.rate * SIZED_SECONDS)))
    workload = workload_flags.build(
        args, default_workload=question.default_workload(model), default_requests=count
    )
    notes += workload.assumed
    longest = min(hardware.longest_held for hardware in inventory)
    if cut := sum(r.input_tokens + r.output_tokens > longest for r in workload.requests):
        notes.append(f"{cut:,} requests were cut to a context of {longest:,} tokens.")
    requests = cut_to_context(workload.requests, longest)
    if sizes:
        requests = _to_hold(requests, notes)
    inputs = PlanInput(
        requests,
        _targets(args, model, requests, notes),
        is_trace=bool(args.trace),
        policy=args.policy,
        roles_are_fixed=args.engine == Engine.SGLANG,
        seconds=args.duration,
        candidates=args.candidates,
        seed=args.seed,
    )
    played = inputs.bounded()
    if args.trace and played is not inputs:
        notes.append(
            f"The trace has {len(requests):,} requests. Every figure is for its "
            f"{'busiest' if inputs.own_rate else 'first'} {len(played.requests):,} in a row."
        )
    return played, workload.name


def _to_hold(requests: list[Request], notes: list[str]) -> list[Request]:
    if max(request.at for request in requests) > MAX_SECONDS:
        raise UsageError("the workload lasts over a week. Name a part of it, or lower --requests.")
    kept = [request for request in requests if not request.flex]
    if len(kept) in (0, len(requests)) or any(r.follows is not None for r in requests):
        return requests
    notes.append(f"{len(requests) - len(kept):,} flex requests are left out: they run on slack.")
    return kept


def _targets(
    args: argparse.Namespace, model: str, requests: Sequence[Request], notes: list[str]
) -> Targets:
    usual = question.default_limits(model, Scenario(args.scenario))
    allowance = args.ttft_ms_per_1k_tokens
    if allowance is None and not args.ttft_ms:
        allowance = question.default_allowance(usual, requests)
        if allowance:
            notes.append(
                f"These prompts are longer than the usual limits allow for, so TTFT may take "
                f"{allowance:g} ms more for each 1,000 prompt tokens. --ttft-ms sets a flat limit."
            )
    milliseconds = args.ttft_ms or usual.ttft_ms, args.tpot_ms or usual.tpot_ms, allowance or 0.0
    ttft, tpot, more = (each / 1000 for each in milliseconds)
    return Targets(ttft, tpot, more)


def _show(report: Report, args: argparse.Namespace) -> None:
    sizing, script = report.sizing, launch_script(report.launch, Engine(args.engine))
    document = cheapest_report.describe(report, sizing) if sizing else describe(report)
    texts = (
        report.fleet_file,
        script,
        report.helm_values,
        f"{to_json(report)}\n",
        page.render(document),
    )
    files = list(zip(FILES, texts, strict=True))
    try:
        for name, content in files if args.out else ():
            write_whole(args.out / name, content, args.overwrite)
    finally:  # Neither a full disk nor a closed pipe loses the search.
        print(to_json(report) if args.json else text.render(document), flush=True)
    lines = []
    if args.out:
        lines = ["", f"Wrote {', '.join(FILES)} in {args.out}."]
    else:
        for name, content in files[:3]:
            lines += ["", f"--- {name} (--out DIR writes it)", *content.splitlines()]
    if not args.json:
        print("\n".join(map(printable, lines)))
