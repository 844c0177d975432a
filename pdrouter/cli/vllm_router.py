"""Accepts vllm-router's command line, so that moving over means changing the program's name."""

import argparse
import logging
import os
from collections.abc import Callable

from msgspec.structs import replace

from pdrouter.cli import arguments
from pdrouter.config.access import checks_clients
from pdrouter.config.settings import MAX_RANKS, MAX_SECONDS, Settings
from pdrouter.errors import UsageError
from pdrouter.routing.build import policy_name
from pdrouter.routing.types import Mode

SECONDS = arguments.bounded(float, 0, MAX_SECONDS, above=True)
LIMITS: dict[str, tuple[str, Callable[[str], float]]] = {
    "--max-payload-size": ("body_bytes", arguments.positive_int),
    "--queue-size": ("queue_length", arguments.bounded(int, 0)),
    "--queue-timeout-secs": ("queue_seconds", SECONDS),
    "--request-timeout-secs": ("unstreamed_seconds", SECONDS),
    "--health-check-interval-secs": ("probe_interval_seconds", SECONDS),
    "--health-check-timeout-secs": ("probe_timeout_seconds", SECONDS),
}
VALIDATION_VARIABLE = "API_KEY_VALIDATION_URLS"
POLICIES = {"kv-aware": "cache-aware", "sticky-least-loaded": "consistent-hash"}
# Tuning for mechanisms that pdrouter does not have, or runs without settings.
IGNORED = (
    "--balance-abs-threshold",
    "--balance-rel-threshold",
    "--cache-threshold",
    "--cb-failure-threshold",
    "--cb-success-threshold",
    "--cb-timeout-duration-secs",
    "--cb-window-duration-secs",
    "--disable-circuit-breaker",
    "--enable-igw",
    "--eviction-interval-secs",
    "--health-check-endpoint",
    "--health-failure-threshold",
    "--health-success-threshold",
    "--log-dir",
    "--max-tree-size",
    "--prometheus-host",
    "--prometheus-port",
    "--request-id-headers",
    "--retry-backoff-multiplier",
    "--retry-initial-backoff-ms",
    "--retry-jitter-factor",
    "--retry-max-backoff-ms",
    "--worker-startup-check-interval",
    "--worker-startup-timeout-secs",
)

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, **options: object) -> None:
        parser.add_argument(flag, help=argparse.SUPPRESS, **options)  # type: ignore[arg-type]

    parser.set_defaults(fallback_worker_key=None)
    add("--vllm-pd-disaggregation", action="store_true")
    add("--worker-urls", action="extend", nargs="*", default=[])
    add("--kv-connector", dest="connector")
    ranks = arguments.bounded(int, 1, MAX_RANKS)
    add("--intra-node-data-parallel-size", dest="data_parallel_size", type=ranks)
    add("--max-concurrent-requests", dest="max_inflight", type=arguments.positive_int)
    add("--cors-allowed-origins", dest="cors_origin", action="extend", nargs="*")
    add("--retry-max-retries", dest="attempts", type=arguments.positive_int)
    add("--disable-retries", dest="attempts", action="store_const", const=1)
    for flag, (_, kind) in LIMITS.items():
        add(flag, dest=flag, type=kind)
    for flag in IGNORED:
        add(flag, dest=flag, nargs="*")


def translate(args: argparse.Namespace, settings: Settings) -> Settings:
    """Rewrite `args` in pdrouter's terms, and return the settings with the limits that they set."""
    given = {flag: value for flag, value in vars(args).items() if value is not None}
    if ignored := [flag for flag in IGNORED if flag in given]:
        log.warning("these vllm-router flags have no effect here: %s", ", ".join(ignored))
    if args.vllm_pd_disaggregation and args.placement is None:
        args.placement = Mode.SPLIT
    args.worker = [*args.worker, *args.worker_urls]
    for key in given.keys() & {"policy", "prefill_policy", "decode_policy"}:
        setattr(args, key, POLICIES.get(policy_name(given[key]), given[key]))
    # There, --api-key is the workers' key. It still guards the gateway, as it does without these.
    if (args.vllm_pd_disaggregation or args.worker_urls) and args.api_key:
        args.fallback_worker_key = args.api_key[0]
    if (args.engine or "vllm") == "vllm" and args.connector in (None, "nixl") and not args.config:
        args.prefill = [[w for w in words if not w.isdecimal()] or words for words in args.prefill]
    limits = {name: given[flag] for flag, (name, _) in LIMITS.items() if flag in given}
    if args.attempts is not None:
        limits["retries"] = args.attempts - 1
    return replace(settings, limits=replace(settings.limits, **limits))


def check_validation(settings: Settings) -> None:
    """There, this variable alone makes the router check its clients."""
    if os.environ.get(VALIDATION_VARIABLE, "").strip() and not checks_clients(settings):
        raise UsageError(
            f"{VALIDATION_VARIABLE} is set, but pdrouter asks no server about a key. Give "
            "clients one with PDROUTER_API_KEY, or unset the variable."
        )
