"""`pdrouter bench fit`: a profile from the times of a live worker."""

import argparse
from pathlib import Path

import uvloop

from pdrouter.cli.arguments import bounded
from pdrouter.cli.bench import endpoint_flags, report
from pdrouter.errors import UsageError
from pdrouter.files.write import check_target, write_whole
from pdrouter.hardware.files import load_profile, profile_text
from pdrouter.hardware.profile import Profile, Stated
from pdrouter.measure.fit import live
from pdrouter.measure.fit.report import describe
from pdrouter.measure.reports import text
from pdrouter.output.columns import printable
from pdrouter.output.document import to_json
from pdrouter.simulate.setup import Machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    endpoint_flags.add_arguments(parser)
    add = parser.add_argument_group("what is timed").add_argument
    longest = f"the longest prompt (default: {live.USUAL_INPUT_TOKENS}, if it fits)"
    for flag, low, high, default, words in (
        ("--input-tokens", live.LEAST_INPUT_TOKENS, 131_072, None, longest),
        ("--output-tokens", 8, 4096, 64, "of each answer (default: %(default)s)"),
        ("--concurrency", 4, 1024, 32, "the largest batch (default: %(default)s)"),
        ("--repeats", 1, 25, 3, "of each burst; the middle one counts (default: %(default)s)"),
    ):
        add(flag, type=bounded(int, low, high), default=default, metavar="N", help=words)
    add = parser.add_argument_group("the profile").add_argument
    add("--base", metavar="ACCELERATOR:MODEL[:GPUS]", help="adjust this profile's efficiencies")
    for flag, low, high, words in (
        ("--prefill-budget", 16, 1 << 20, "the worker's prompt tokens in a step"),
        ("--kv-tokens", 1024, live.MOST_KV_TOKENS, "in its KV pool, if its metrics do not tell"),
        ("--kv-bytes-per-token", 1, live.MOST_KV_BYTES_PER_TOKEN, "if nothing else tells"),
    ):
        add(flag, type=bounded(int, low, high), metavar="N", help=words)
    add("--watts", type=bounded(float, 0.001, 10**6), metavar="W", help="the worker's power")
    add("--out", type=Path, metavar="FILE", help="write the profile here (default: print it)")
    add("--overwrite", action="store_true", help=report.OVERWRITE_HELP)
    add("--json", action="store_true", help="print the profile and the errors as JSON")


def run(args: argparse.Namespace) -> int:
    if args.out:
        check_target(args.out, args.overwrite)
    base = load_profile(args.base) if args.base else Profile(version=3)
    if args.base and base.model is None:
        raise UsageError("--base takes an accelerator and a model, such as h200:gpt-oss-120b.")
    settings = live.FitSettings(
        args.out.stem if args.out else "fitted",
        base,
        Stated(args.kv_tokens, args.kv_bytes_per_token, watts=args.watts),
        args.input_tokens,
        args.output_tokens,
        args.concurrency,
        args.repeats,
        args.prefill_budget or Machine.prefill_budget,
    )
    fitted = uvloop.run(live.fit_worker(endpoint_flags.endpoint_from(args), settings))
    profile = profile_text(fitted.profile)
    if args.out:
        write_whole(args.out, profile, args.overwrite)
    if args.json:
        print(to_json(fitted))
    else:
        ending = [f"Wrote {args.out}."] if args.out else profile.splitlines()
        print(text.render(describe(fitted)), "", *map(printable, ending), sep="\n")
    return 0
