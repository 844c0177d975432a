"""Accepts vllm-router's command line, so that moving over means changing the program's name."""

import argparse
import logging

import msgspec
from msgspec.structs import asdict, replace

from pdrouter.cli import arguments
from pdrouter.config.settings import Limits, Settings, policy_name
from pdrouter.errors import UsageError
from pdrouter.routing.types import Mode

LIMITS = {
    "--max-payload-size": "body_bytes",
    "--queue-size": "queue_length",
    "--queue-timeout-secs": "queue_seconds",
    "--request-timeout-secs": "unstreamed_seconds",
    "--health-check-interval-secs": "probe_interval_seconds",
    "--health-check-timeout-secs": "probe_timeout_seconds",
}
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

    add("--vllm-pd-disaggregation", action="store_true")
    add("--worker-urls", action="extend", nargs="*", default=[])
    add("--kv-connector", dest="connector")
    add("--intra-node-data-parallel-size", dest="data_parallel_size", type=arguments.positive_int)
    add("--max-concurrent-requests", dest="max_inflight", type=arguments.positive_int)
    add("--cors-allowed-origins", dest="cors_origin", action="extend", nargs="*")
    add("--retry-max-retries", dest="attempts", type=arguments.positive_int)
    add("--disable-retries", dest="attempts", action="store_const", const=1)
    for flag in LIMITS:
        add(flag, dest=flag, type=int)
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
        args.worker_api_key = args.worker_api_key or args.api_key[0]
    if (args.engine or "vllm") == "vllm" and args.connector in (None, "nixl") and not args.config:
        args.prefill = [[w for w in words if not w.isdecimal()] or words for words in args.prefill]
    limits = settings.limits
    if args.attempts is not None:
        limits = replace(limits, retries=args.attempts - 1)
    for flag in LIMITS.keys() & given.keys():
        try:
            limits = msgspec.convert(asdict(limits) | {LIMITS[flag]: given[flag]}, Limits)
        except msgspec.ValidationError:
            raise UsageError(f"{flag} cannot be {given[flag]}.") from None
    return replace(settings, limits=limits)
