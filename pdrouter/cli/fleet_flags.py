"""The flags that describe a fleet and its gateway, laid over a fleet file's settings."""

import argparse
import copy
import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pdrouter.cli import arguments, target_flags, vllm_router
from pdrouter.config import fleet_file
from pdrouter.config.routing import policy_names
from pdrouter.config.settings import (
    BadSetting,
    PairProbe,
    PoolSettings,
    Settings,
    Tls,
    WorkerEntry,
)
from pdrouter.config.workers import check
from pdrouter.engines.registry import CONNECTORS, ENGINES
from pdrouter.errors import UsageError
from pdrouter.routing.types import Mode, Role

POOL_FLAGS = ("engine", "connector", "data_parallel_size", "max_inflight")
PLAIN_FLAGS = (
    "placement",
    "policy",
    "prefill_policy",
    "decode_policy",
    "pair_probe",
    "host",
    "port",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the fleet").add_argument
    add("--config", type=Path, metavar="FILE", help="a YAML fleet file; other flags override it")
    add(
        "--prefill",
        action="append",
        nargs="+",
        default=[],
        metavar=("URL", "BOOTSTRAP_PORT"),
        help="a prefill worker; repeat the flag for more",
    )
    urls: dict[str, Any] = {"action": "extend", "nargs": "+", "default": [], "metavar": "URL"}
    add("--decode", **urls, help="a decode worker")
    add("--worker", **urls, help="a worker with the role `both`")
    add("--engine", type=str.lower, choices=ENGINES, help="default: vllm")
    add("--connector", type=str.lower, choices=CONNECTORS, help="default: nixl")
    add("--data-parallel-size", type=arguments.positive_int, metavar="N", help="ranks a server")
    add("--max-inflight", type=arguments.positive_int, metavar="N", help="requests a worker")
    add("--worker-api-key", metavar="KEY", help="sent to the workers; or PDROUTER_WORKER_API_KEY")
    add("--worker-ca-file", metavar="FILE", help="the authority of the workers' certificates")

    add = parser.add_argument_group("routing").add_argument
    add("--placement", type=Mode, choices=list(Mode), help="default: auto")
    names = ", ".join(policy_names()).replace("%", "%%")
    add("--policy", metavar="P", help=f"one of {names}; default: {Settings().policy}")
    add("--prefill-policy", metavar="P", help="for the prefill worker alone")
    add("--decode-policy", metavar="P", help="for the decode or whole worker alone")
    add(
        "--pair-probe", type=PairProbe, choices=list(PairProbe), help="check new pairs; default: on"
    )

    target_flags.add_arguments(parser)

    add = parser.add_argument_group("clients").add_argument
    add("--host", help="default: 127.0.0.1")
    add("--port", type=arguments.port, help="default: 8000")
    add("--api-key", action="append", metavar="KEY", help="repeatable; or PDROUTER_API_KEY")
    add("--admin-key", metavar="KEY", help="allows changes to the fleet; or PDROUTER_ADMIN_KEY")
    add("--tls-cert", metavar="FILE", help="serve HTTPS with this certificate")
    add("--tls-key", metavar="FILE", help="its private key, if in a file of its own")
    add("--cors-origin", action="append", metavar="ORIGIN", help="a site that may call the API")
    add("--allowed-host", action="append", metavar="NAME", help="a name for a loopback gateway")
    vllm_router.add_arguments(parser)


def settings_from(args: argparse.Namespace) -> Settings:
    settings = fleet_file.load(args.config) if args.config else Settings()
    args = copy.copy(args)  # A reload starts from the same flags.
    settings = vllm_router.translate(args, settings)
    changes = _given(args, PLAIN_FLAGS)
    if api_keys := args.api_key or _from_environment("PDROUTER_API_KEY"):
        changes["api_keys"] = api_keys
    admin_keys = _from_environment("PDROUTER_ADMIN_KEY")
    if admin_keys := admin_keys if args.admin_key is None else [args.admin_key]:
        changes["admin_key"] = admin_keys[0]
    if args.tls_cert or args.tls_key:
        changes["tls"] = Tls(args.tls_cert, args.tls_key)
    changes["targets"] = target_flags.laid_over(settings.targets, args)
    if args.cors_origin:
        changes["cors_origins"] = args.cors_origin
    if args.allowed_host:
        changes["allowed_hosts"] = args.allowed_host
    pools = [_overridden(pool, args) for pool in (*settings.pools, *_pools_from(args))]
    if not pools and settings.kubernetes is None:
        raise UsageError("name some workers, with --prefill and --decode, --worker, or --config.")
    settings = replace(settings, pools=pools, **changes)
    try:
        check(settings)
    except BadSetting as error:
        raise UsageError(f"{error}.") from None
    return settings


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _from_environment(name: str) -> list[str]:
    """An empty variable is kept, and refused later: it must not turn a key check off."""
    return [os.environ[name].strip()] if name in os.environ else []


def _pools_from(args: argparse.Namespace) -> list[PoolSettings]:
    prefill = [entry for words in args.prefill for entry in _prefill_entries(words)]
    by_role = {Role.PREFILL: prefill, Role.DECODE: args.decode, Role.BOTH: args.worker}
    return [
        PoolSettings("worker" if role is Role.BOTH else str(role), workers, role)
        for role, workers in by_role.items()
        if workers
    ]


def _prefill_entries(words: list[str]) -> list[WorkerEntry]:
    entries: list[WorkerEntry] = []
    for word in words:
        if entries and word.isdecimal():
            entries[-1] = replace(entries[-1], options={"bootstrap_port": int(word)})
        elif not (entries and word.lower() == "none"):
            entries.append(WorkerEntry(word))
    return entries


def _overridden(pool: PoolSettings, args: argparse.Namespace) -> PoolSettings:
    changes = _given(args, POOL_FLAGS)
    if args.worker_api_key is not None:
        changes["api_key"] = args.worker_api_key
    elif pool.api_key is None and (keys := _from_environment("PDROUTER_WORKER_API_KEY")):
        changes["api_key"] = keys[0]
    if args.worker_ca_file:
        changes["tls"] = replace(pool.tls, ca_file=args.worker_ca_file)
    return replace(pool, **changes)
