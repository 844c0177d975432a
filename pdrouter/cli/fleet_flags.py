"""The flags that describe a fleet and its gateway, laid over a fleet file's settings."""

import argparse
import copy
import logging
import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pdrouter.cli import arguments, target_flags, vllm_router
from pdrouter.config import fleet_file
from pdrouter.config.access import check_exposure
from pdrouter.config.routing import policy_names
from pdrouter.config.settings import (
    MAX_RANKS,
    BadSetting,
    PairProbe,
    PoolSettings,
    Settings,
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
    "allow_anonymous",
)

log = logging.getLogger(__name__)


class _Once(argparse.Action):
    """A second fleet file would replace the first, keys and all."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            raise argparse.ArgumentError(self, "give it only once")
        setattr(namespace, self.dest, values)


def add_arguments(parser: argparse.ArgumentParser, listens: bool = False) -> None:
    """`listens` is for a command that starts a gateway, and so decides who may call it."""
    parser.set_defaults(listens=listens)
    key: dict[str, Any] = {"type": arguments.text, "metavar": "KEY"}
    file: dict[str, Any] = {"type": arguments.text, "metavar": "FILE"}
    add = parser.add_argument_group("the fleet").add_argument
    add("--config", type=Path, action=_Once, metavar="FILE", help="a fleet file; flags override it")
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
    ranks = arguments.bounded(int, 1, MAX_RANKS)
    add("--data-parallel-size", type=ranks, metavar="N", help="ranks a server")
    add("--max-inflight", type=arguments.positive_int, metavar="N", help="requests a worker")
    add("--worker-api-key", **key, help="sent to the workers; or PDROUTER_WORKER_API_KEY")
    add("--worker-ca-file", **file, help="the authority of the workers' certificates")

    add = parser.add_argument_group("routing").add_argument
    add("--placement", type=Mode, choices=list(Mode), help="default: auto")
    names = ", ".join(policy_names()).replace("%", "%%")
    add("--policy", metavar="P", help=f"one of {names}; default: {Settings().policy}")
    add("--prefill-policy", metavar="P", help="for the prefill worker alone")
    add("--decode-policy", metavar="P", help="for the decode or whole worker alone")
    add(
        "--pair-probe",
        type=PairProbe,
        choices=list(PairProbe),
        help="off trusts unproven pairs; default: on",
    )

    target_flags.add_arguments(parser)

    add = parser.add_argument_group("clients").add_argument
    add("--host", type=arguments.text, help="default: 127.0.0.1")
    add("--port", type=arguments.port, help="default: 8000")
    add("--api-key", action="append", **key, help="repeatable; or PDROUTER_API_KEY")
    add("--admin-key", **key, help="allows changes to the fleet; or PDROUTER_ADMIN_KEY")
    add("--tls-cert", **file, help="serve HTTPS with this certificate")
    add("--tls-key", **file, help="its private key, if in a file of its own")
    add("--cors-origin", action="append", metavar="ORIGIN", help="a site that may call the API")
    add("--allowed-host", action="append", metavar="NAME", help="a name for a loopback gateway")
    add(
        "--allow-anonymous",
        action="store_const",
        const=True,
        help="serve whoever reaches --host, even with the workers' key",
    )
    if listens:
        words = "write the traffic there as a trace, with no text; see also PDROUTER_RECORD_KEY"
        parser.add_argument("--record", type=arguments.text, metavar="DIR", help=words)
    vllm_router.add_arguments(parser)


def settings_from(args: argparse.Namespace, running: Settings | None = None) -> Settings:
    """For a start, or for a reload of the gateway that has the settings `running`."""
    api_keys = args.api_key or _from_environment("PDROUTER_API_KEY")
    settings = Settings()
    if args.config:
        settings = fleet_file.load(args.config, keys_elsewhere=bool(api_keys))
    args = copy.copy(args)  # A reload starts from the same flags.
    settings = vllm_router.translate(args, settings)
    changes = _given(args, PLAIN_FLAGS) | _access_changes(settings, args, api_keys)
    changes["targets"] = target_flags.laid_over(settings.targets, args)
    if args.listens and (folder := args.record or settings.record.dir):
        key = _key(settings.record.key, "PDROUTER_RECORD_KEY")
        changes["record"] = replace(settings.record, dir=folder, key=key)
    if args.cors_origin:
        changes["cors_origins"] = args.cors_origin
    if args.allowed_host:
        changes["allowed_hosts"] = args.allowed_host
    pools = [_overridden(pool, args) for pool in (*settings.pools, *_pools_from(args))]
    if not pools and settings.kubernetes is None:
        raise UsageError("name some workers, with --prefill and --decode, --worker, or --config.")
    if not pools and _overridden(PoolSettings("any"), args) != PoolSettings("any"):
        raise UsageError(
            "the workers' key, authority and engine belong to pools, and the fleet file lists "
            "none. Add a pool for each value of the label pdrouter/pool."
        )
    settings = replace(settings, pools=pools, **changes)
    try:
        check(settings)
        if args.listens:
            _check_access(settings, running)
    except BadSetting as error:
        raise UsageError(f"{error}.") from None
    return settings


def _access_changes(
    settings: Settings, args: argparse.Namespace, api_keys: list[str]
) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if api_keys:
        if set(settings.api_keys) - set(api_keys):
            log.warning("--api-key or PDROUTER_API_KEY replaces the fleet file's `api_keys`")
        changes["api_keys"] = api_keys
    if (admin_key := _key(args.admin_key, "PDROUTER_ADMIN_KEY")) is not None:
        changes["admin_key"] = admin_key
    if args.tls_cert:
        changes["tls"] = replace(settings.tls, cert_file=args.tls_cert, key_file=args.tls_key)
    elif args.tls_key:
        changes["tls"] = replace(settings.tls, key_file=args.tls_key)
    return changes


def _check_access(settings: Settings, running: Settings | None) -> None:
    if running is not None:
        # These stay as they are until a restart.
        settings = replace(settings, host=running.host, tls=running.tls)
    check_exposure(settings)
    vllm_router.check_validation(settings)


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _from_environment(name: str) -> list[str]:
    """An empty variable is kept, and refused later: it must not turn a key check off."""
    return [os.environ[name].strip()] if name in os.environ else []


def _key(given: str | None, variable: str) -> str | None:
    return given or next(iter(_from_environment(variable)), None)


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
    key = _key(args.worker_api_key or pool.api_key, "PDROUTER_WORKER_API_KEY")
    changes["api_key"] = args.fallback_worker_key if key is None else key
    if args.worker_ca_file:
        changes["tls"] = replace(pool.tls, ca_file=args.worker_ca_file)
    return replace(pool, **changes)
