"""The flags for a fleet file's `targets`."""

import argparse
from typing import Any

from msgspec.structs import replace

from pdrouter.cli.arguments import bounded
from pdrouter.config.settings import MAX_SECONDS, Targets
from pdrouter.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("latency targets").add_argument
    seconds: dict[str, Any] = {
        "type": bounded(float, 0, MAX_SECONDS, above=True),
        "metavar": "SECONDS",
    }
    add("--ttft-seconds", **seconds, help="the time to first token that routing aims for")
    add(
        "--ttft-seconds-per-1k-tokens",
        type=bounded(float, 0, MAX_SECONDS),
        metavar="SECONDS",
        help="added for each 1,000 prompt tokens",
    )
    add("--tpot-seconds", **seconds, help="the time per output token that it aims for")
    add(
        "--refuse-late",
        action=argparse.BooleanOptionalAction,
        help="answer 429 to a request that would miss them",
    )


def laid_over(targets: Targets, args: argparse.Namespace) -> Targets:
    flags = {name: getattr(args, name) for name in Targets.__struct_fields__}
    targets = replace(targets, **{name: it for name, it in flags.items() if it is not None})
    if args.refuse_late and not (targets.ttft_seconds or targets.tpot_seconds):
        raise UsageError("--refuse-late needs --ttft-seconds or --tpot-seconds.")
    return targets
