"""`pdrouter bench fit`: a profile from the times of a live worker."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import uvloop

from pdrouter.cli.arguments import positive_float, positive_int
from pdrouter.cli.bench import endpoint_flags
from pdrouter.errors import UsageError
from pdrouter.hardware.files import load_profile, profile_text
from pdrouter.hardware.profile import Profile, Stated
from pdrouter.measure.client.endpoint import Client, connect
from pdrouter.measure.fit.live import read_facts, time_bursts
from pdrouter.measure.fit.profile import Burst, Timed, bursts_for, fit
from pdrouter.output.columns import printable, table
from pdrouter.simulate.setup import Machine

USUAL_INPUT_TOKENS = 2048
CONTEXT_MARGIN = 0.9  # A prompt's length is only known roughly before it is sent.
POOR_FIT = 0.15
RANGES = {
    "input_tokens": (64, 131_072),
    "output_tokens": (8, 4096),
    "concurrency": (4, 1024),
    "repeats": (1, 25),
    "prefill_budget": (16, 1 << 20),
    "kv_tokens": (1024, 1 << 32),
    "kv_bytes_per_token": (1, 10**9),
    "watts": (0.001, 10**6),
}


class Row(msgspec.Struct, frozen=True):
    burst: Burst
    measured_ms: float
    fitted_ms: float
    error: float


class Fitted(msgspec.Struct, frozen=True):
    basis: str  # Of the times: measured or emulated.
    profile: Profile
    bursts: list[Row]
    warnings: list[str]
    version: int = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    endpoint_flags.add_arguments(parser)
    add = parser.add_argument_group("what is timed").add_argument
    for flag, default, text in (
        ("--input-tokens", None, f"the longest prompt (default: {USUAL_INPUT_TOKENS}, if it fits)"),
        ("--output-tokens", 64, "of each answer (default: %(default)s)"),
        ("--concurrency", 32, "the largest batch (default: %(default)s)"),
        ("--repeats", 3, "of each burst; the middle one counts (default: %(default)s)"),
    ):
        add(flag, type=positive_int, default=default, metavar="N", help=text)
    add = parser.add_argument_group("the profile").add_argument
    add("--base", metavar="ACCELERATOR:MODEL[:GPUS]", help="adjust this profile's efficiencies")
    for flag, default, text in (
        ("--prefill-budget", Machine.prefill_budget, "the worker's prompt tokens in a step"),
        ("--kv-tokens", None, "what its KV pool holds, if its metrics do not tell"),
        ("--kv-bytes-per-token", None, "if neither its metrics nor --base tell"),
    ):
        add(flag, type=positive_int, default=default, metavar="N", help=text)
    add("--watts", type=positive_float, metavar="W", help="the worker's power")
    add("--out", type=Path, metavar="FILE", help="write the profile here (default: print it)")
    add("--json", action="store_true", help="print the profile and the errors as JSON")


def run(args: argparse.Namespace) -> int:
    for name, (low, high) in RANGES.items():
        if (value := getattr(args, name)) is not None and not low <= value <= high:
            raise UsageError(f"--{name.replace('_', '-')} must be from {low:,} to {high:,}.")
    if args.out and (args.out.is_dir() or not args.out.parent.is_dir()):
        raise UsageError(f"--out {args.out} is not a file in a folder that exists.")
    base = load_profile(args.base) if args.base else Profile(version=2)
    if args.base and base.model is None:
        raise UsageError("--base takes an accelerator and a model, such as h200:gpt-oss-120b.")
    fitted = uvloop.run(_measure(args, base))
    text = profile_text(fitted.profile)
    if args.out:
        try:
            args.out.write_text(text, encoding="utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {args.out}: {error.strerror}.") from None
    if args.json:
        print(msgspec.json.format(msgspec.json.encode(fitted)).decode())
    else:
        ending = [f"Wrote {args.out}."] if args.out else text.splitlines()
        print("\n".join(map(printable, [*_render(fitted), "", *ending])))
    return 0


async def _measure(args: argparse.Namespace, base: Profile) -> Fitted:
    async with connect(endpoint_flags.endpoint_from(args)) as client:
        facts = await read_facts(client)
        base = _described(base, facts.stated, client, args)
        room = int(min(base.context_tokens, base.kv_tokens) * CONTEXT_MARGIN) - args.output_tokens
        longest = args.input_tokens or min(USUAL_INPUT_TOKENS, room)
        if not RANGES["input_tokens"][0] <= longest <= room:
            raise UsageError(
                f"the worker has room for prompts of about {max(0, room):,} tokens. "
                "Lower --input-tokens or --output-tokens."
            )
        bursts = bursts_for(longest, args.output_tokens, args.concurrency)
        observed, warnings = await time_bursts(client, bursts, args.repeats)
    worker = Machine("worker", base, prefill_budget=args.prefill_budget)
    profile, predicted = fit(replace(worker, samples_with_prefill=not facts.is_built_in), observed)
    rows = [_row(*pair) for pair in zip(observed, predicted, strict=True)]
    if (worst := max(abs(row.error) for row in rows)) > POOR_FIT:
        warnings.append(f"The fit is up to {worst:.0%} off. Was the worker idle? Try --repeats 5.")
    if not profile.kv_bytes_per_token:
        warnings.append("Its KV size is unknown, so transfers are free. Pass --kv-bytes-per-token.")
    if not (profile.stated.kv_tokens or profile.model):
        warnings.append(
            f"Its KV pool is taken to be {profile.kv_tokens:,} tokens: see --kv-tokens."
        )
    return Fitted("emulated" if client.emulated else "measured", profile, rows, warnings)


def _described(base: Profile, told: Stated, client: Client, args: argparse.Namespace) -> Profile:
    stated = Stated(
        args.kv_tokens or told.kv_tokens,
        args.kv_bytes_per_token or (None if base.model else told.kv_bytes_per_token),
        told.context_tokens,
        args.watts,
    )
    source = (
        f"Fitted by `pdrouter bench fit` on {datetime.now(UTC):%Y-%m-%d} to "
        f"{'an emulated' if client.emulated else 'a live'} worker of {(client.model or '?')[:200]}"
        f"{f', starting from {base.name}' if args.base else ''}."
    )
    name = args.out.stem if args.out else "fitted"
    return msgspec.structs.replace(base, name=name, basis="fitted", source=source, stated=stated)


def _row(observed: Timed, predicted: Timed) -> Row:
    measured, fitted = max(observed.last_token, 1e-6), predicted.last_token
    return Row(observed.burst, 1000 * measured, 1000 * fitted, fitted / measured - 1)


def _render(fitted: Fitted) -> Iterator[str]:
    rows = (
        (str(row.burst), f"{row.measured_ms:,.1f}", f"{row.fitted_ms:,.1f}", f"{row.error:+.1%}")
        for row in fitted.bursts
    )
    yield from table(("BURST", f"{fitted.basis.upper()} MS", "FITTED MS", "ERROR"), rows, 1)
    yield from (f"Warning: {warning}" for warning in fitted.warnings)
