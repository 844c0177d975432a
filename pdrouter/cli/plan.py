"""`pdrouter plan`: the best arrangement of some accelerators, found in the simulator."""

import argparse
from pathlib import Path

import msgspec

from pdrouter.cli import workload_flags
from pdrouter.cli.arguments import positive_float, positive_int
from pdrouter.config.settings import BadSetting, Settings, policy_name
from pdrouter.config.workers import check
from pdrouter.errors import UsageError
from pdrouter.host.cores import shares_of_this_machine
from pdrouter.measure.scenarios.presets import P99, PRESETS, Preset, Scenario
from pdrouter.output.columns import printable
from pdrouter.planner.fleet_text import fleet_text
from pdrouter.planner.inventory import (
    MAX_GPUS,
    AcceleratorGroup,
    Entry,
    read_entries,
    resolve_inventory,
)
from pdrouter.planner.launch import Engine, launch_lines, launch_script
from pdrouter.planner.report import Report, render, report_of
from pdrouter.planner.search import plan
from pdrouter.planner.trials import MOST_REQUESTS, PlanInput
from pdrouter.routing.policies.simple import DEFAULT_POLICY
from pdrouter.workloads.shaping import cut_to_context

USUAL_JOBS = 8
USUAL_LIMITS = Preset(P99(2000, 80), P99(1000, 30))  # For a model that MLPerf has none for.
MOST = {"ttft_ms": 3_600_000, "tpot_ms": 3_600_000, "candidates": 32, "duration": 3600, "jobs": 64}


def counted(text: str) -> list[tuple[str, int]]:
    pairs = []
    for item in filter(None, map(str.strip, text.split(","))):
        name, _, count = map(str.strip, item.rpartition("="))
        if not (name and count.isdecimal() and len(count) < 9 and 1 <= int(count) <= MAX_GPUS):
            raise argparse.ArgumentTypeError(
                f"{item!r} is not NAME=COUNT, such as h200=8, with a count from 1 to {MAX_GPUS}"
            )
        pairs.append((name, int(count)))
    return pairs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("hardware and model").add_argument
    for flag, metavar, text in (
        ("--gpus", "NAME=N,...", "so many of each accelerator, such as h200=8,mi350x=8"),
        ("--workers", "PROFILE=N,...", "so many workers of each profile, such as a fitted one"),
    ):
        add(flag, type=counted, action="extend", default=[], metavar=metavar, help=text)
    add("--inventory", type=Path, metavar="FILE", help="the same as YAML, with hosts and links")
    add("--model", metavar="NAME", help="a built-in model, such as gpt-oss-120b, or a YAML file")
    add("--link-gbit-per-s", type=positive_float, metavar="G", help="of each GPU (default: 400)")
    workload_flags.add_arguments(parser, rate=False)
    add = parser.add_argument_group("limits, for 99 of 100 requests").add_argument
    add(
        "--scenario",
        type=str.lower,
        choices=[Scenario.SERVER.value, Scenario.INTERACTIVE.value],
        default=Scenario.SERVER.value,
        help="take MLPerf's limits for the model (default: %(default)s)",
    )
    add("--ttft-ms", type=positive_float, metavar="MS", help="to the first token")
    add("--tpot-ms", type=positive_float, metavar="MS", help="for each later token")
    add = parser.add_argument_group("search").add_argument
    add("--policy", type=policy_name, default=DEFAULT_POLICY, help="default: %(default)s")
    add(
        "--candidates",
        type=positive_int,
        default=PlanInput.candidates,
        metavar="N",
        help="how many whole, and how many split, arrangements to simulate (default: %(default)s)",
    )
    add("--duration", type=positive_float, metavar="S", help="of each simulated run")
    add(
        "--jobs",
        type=positive_int,
        default=min(USUAL_JOBS, shares_of_this_machine(1)[0].threads),
        metavar="N",
        help=f"processes (default: one a core, up to {USUAL_JOBS})",
    )
    add = parser.add_argument_group("output").add_argument
    add("--engine", type=str.lower, choices=[e.value for e in Engine], default=Engine.VLLM.value)
    add("--checkpoint", metavar="NAME", help="what the engines load (default: the model's own)")
    add("--out", type=Path, metavar="DIR", help="write fleet.yaml, launch.sh and plan.json here")
    add("--json", action="store_true", help="print the plan as JSON")


def run(args: argparse.Namespace) -> int:
    _check(args)
    engine = Engine(args.engine)
    inventory, notes = resolve_inventory(_entries(args), args.model)
    inputs, workload = _plan_input(args, inventory, notes)
    if args.out:
        _write(args.out, {})  # Before the search, which takes a while.
    found = plan(inventory, inputs, args.jobs)
    arrangement, rate = found.ranking[0]
    if not rate:
        raise UsageError(
            f"no arrangement serves {workload} within a TTFT of {inputs.ttft_seconds * 1000:g} "
            f"ms and a TPOT of {inputs.tpot_seconds * 1000:g} ms. Raise --ttft-ms or --tpot-ms."
        )
    fleet = fleet_text(arrangement, inputs, engine)
    launch = launch_lines(arrangement, engine, args.checkpoint)
    _show(report_of(found, inputs, workload, notes, fleet, launch), args)
    return 0


def _check(args: argparse.Namespace) -> None:
    for name, most in MOST.items():
        if (getattr(args, name) or 0) > most:
            raise UsageError(f"--{name.replace('_', '-')} must be at most {most:,}.")
    if args.link_gbit_per_s and not 0.001 <= args.link_gbit_per_s <= 50_000:
        raise UsageError("--link-gbit-per-s must be from 0.001 to 50,000.")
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
        args, default_workload=model if model in PRESETS else "chat", default_requests=MOST_REQUESTS
    )
    longest = min(hardware.sample.context_tokens for hardware in inventory)
    if cut := sum(r.input_tokens + r.output_tokens > longest for r in workload.requests):
        notes.append(f"{cut:,} requests were cut to the model's context of {longest:,} tokens.")
    limits = PRESETS.get(model, USUAL_LIMITS).limits(Scenario(args.scenario))
    inputs = PlanInput(
        cut_to_context(workload.requests, longest),
        (args.ttft_ms or limits.ttft_ms) / 1000,
        (args.tpot_ms or limits.tpot_ms) / 1000,
        args.policy,
        roles_are_fixed=args.engine == Engine.SGLANG,
        seconds=args.duration,
        candidates=args.candidates,
        seed=args.seed,
    )
    return inputs, workload.name


def _show(report: Report, args: argparse.Namespace) -> None:
    as_json = msgspec.json.format(msgspec.json.encode(report)).decode()
    files = {"fleet.yaml": report.fleet_file, "launch.sh": launch_script(report.launch)}
    if args.out:
        _write(args.out, files | {"plan.json": as_json + "\n"})
    if args.json:
        print(as_json)
        return
    lines = list(render(report))
    if args.out:
        lines.append(f"Wrote fleet.yaml, launch.sh and plan.json in {args.out}.")
    else:
        for name, text in files.items():
            lines += ["", f"--- {name} (--out DIR writes it)", *text.splitlines()]
    print("\n".join(map(printable, lines)))


def _write(folder: Path, files: dict[str, str]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write in {folder}: {error.strerror}. Check --out.") from None
