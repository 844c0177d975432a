"""`pdrouter plan`: the best arrangement of some accelerators, found in the simulator."""

import argparse
import re
from collections.abc import Sequence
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
from pdrouter.planner.inventory import (
    MAX_GPUS,
    AcceleratorGroup,
    Entry,
    read_entries,
    resolve_inventory,
)
from pdrouter.planner.launch import launch_script
from pdrouter.planner.parsers import AUTO, Parsers
from pdrouter.planner.report import describe
from pdrouter.planner.schema import Report
from pdrouter.planner.search import plan
from pdrouter.planner.serving import Engine, serving_of
from pdrouter.planner.summary import report_of
from pdrouter.planner.trials import GENERATED_REQUESTS, PlanInput
from pdrouter.routing.build import policy_name
from pdrouter.routing.policies.simple import DEFAULT_POLICY
from pdrouter.workloads.request import Request
from pdrouter.workloads.shaping import cut_to_context

USUAL_JOBS = 8
FILES = ("fleet.yaml", "launch.sh", "values.yaml", "plan.json", "plan.html")


def counted(spelling: str) -> list[tuple[str, int]]:
    pairs = []
    for item in filter(None, map(str.strip, spelling.split(","))):
        name, _, count = map(str.strip, item.rpartition("="))
        if not name:
            raise argparse.ArgumentTypeError(f"{item!r} is not NAME=COUNT, such as h200=8")
        pairs.append((name, bounded(int, 1, MAX_GPUS)(count)))
    return pairs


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
    add("--model", help="a config.json, a folder, a hub name, or a built-in such as gpt-oss-120b")
    link = bounded(float, 0.001, 50_000)
    add("--link-gbit-per-s", type=link, metavar="G", help="of each GPU (default: 400)")
    workload_flags.add_arguments(parser, rate=False)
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
    inventory, notes = resolve_inventory(_entries(args), args.model, engine)
    inputs, workload = _plan_input(args, inventory, notes)
    longest = max(request.input_tokens + request.output_tokens for request in inputs.requests)
    found = plan([hardware.holding(longest) for hardware in inventory], inputs, args.jobs)
    if not found.ranking:
        raise UsageError(
            f"no arrangement serves {workload} within a TTFT of {inputs.limits.ttft_ms:g} "
            f"ms and a TPOT of {inputs.limits.tpot_ms:g} ms. Raise --ttft-ms or --tpot-ms."
        )
    parsers = Parsers(args.tool_parser, args.reasoning_parser)
    serving = serving_of(found.ranking[0].arrangement, engine, args.checkpoint, longest, parsers)
    _show(report_of(found, inputs, serving, workload, notes), args)
    return 0


def _check(args: argparse.Namespace) -> None:
    for name in FILES if args.out else ():
        check_target(args.out / name, args.overwrite)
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
    link = args.link_gbit_per_s
    return [msgspec.structs.replace(e, link_gbit_per_s=link or e.link_gbit_per_s) for e in entries]


def _plan_input(
    args: argparse.Namespace, inventory: list[AcceleratorGroup], notes: list[str]
) -> tuple[PlanInput, str]:
    model = next(
        (hardware.sample.model.name for hardware in inventory if hardware.sample.model), ""
    )
    workload = workload_flags.build(
        args, default_workload=question.default_workload(model), default_requests=GENERATED_REQUESTS
    )
    notes += workload.assumed
    longest = min(hardware.longest_held for hardware in inventory)
    if cut := sum(r.input_tokens + r.output_tokens > longest for r in workload.requests):
        notes.append(f"{cut:,} requests were cut to a context of {longest:,} tokens.")
    requests = cut_to_context(workload.requests, longest)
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
    document, script = describe(report), launch_script(report.launch, Engine(args.engine))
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
