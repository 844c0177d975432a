"""`pdrouter up`: a gateway and built-in workers on this machine."""

import argparse
import asyncio
import json
import logging
import os
import secrets
import shlex
import signal
import socket
import tempfile
from collections.abc import Sequence

import uvloop
from msgspec.structs import replace

from pdrouter import logs, net
from pdrouter.cli import arguments, fleet_flags
from pdrouter.cli.serve import warn_if_open
from pdrouter.cli.worker import KEY_VARIABLE, add_engine_arguments, engine_flags
from pdrouter.config.kv_events import KvEvents
from pdrouter.config.settings import BadSetting, Limits, Settings, WorkerEntry
from pdrouter.config.workers import check
from pdrouter.errors import UsageError
from pdrouter.gateway.server import Gateway
from pdrouter.host.cores import shares_of_this_machine
from pdrouter.local.gateway import failed_pairs
from pdrouter.local.supervisor import LocalWorker
from pdrouter.routing.policies.simple import DEFAULT_POLICY, POLICIES
from pdrouter.routing.types import Mode, Role
from pdrouter.worker.checkpoint import fetch
from pdrouter.worker.settings import socket_endpoints

# No load balancer stands in front of a laptop, and its CPU can take minutes over a long prompt.
LIMITS = Limits(drain_delay_seconds=0, drain_seconds=30, first_token_seconds=1800)
AS_IN_SERVE = (
    "host",
    "port",
    "placement",
    "policy",
    "api_key",
    "admin_key",
    "cors_origin",
    "allowed_host",
    "allow_anonymous",
)

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count, text = parser.add_argument, arguments.bounded(int, 0, 64), arguments.text
    add("--host", type=text, default=net.LOOPBACK, help="of the gateway (default: %(default)s)")
    add("--port", type=arguments.port, default=8000, help="of the gateway (default: %(default)s)")
    add("--prefill", type=count, default=1, metavar="N", help="workers (default: 1)")
    add("--decode", type=count, default=1, metavar="N", help="workers (default: 1)")
    add("--placement", type=Mode, choices=list(Mode), default=Mode.SPLIT, help="default: split")
    add("--policy", default=DEFAULT_POLICY, metavar="P", help=f"one of {', '.join(POLICIES)}")
    add("--api-key", action="append", type=text, metavar="KEY", help="or PDROUTER_API_KEY")
    add("--admin-key", type=text, metavar="KEY", help="or PDROUTER_ADMIN_KEY")
    add("--cors-origin", action="append", metavar="ORIGIN", help="a site that may call the API")
    add("--allowed-host", action="append", metavar="NAME", help="a name for a loopback gateway")
    add("--allow-anonymous", action="store_true", help="serve whoever reaches --host")
    add(
        "--kv-events",
        action=argparse.BooleanOptionalAction,
        help="route by what the workers say they hold (default: if a role has several workers)",
    )
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    counts = {Role.PREFILL: args.prefill, Role.DECODE: args.decode}
    if not (total := sum(counts.values())):
        raise UsageError("--prefill and --decode cannot both be 0.")
    key = os.environ.get(KEY_VARIABLE, secrets.token_hex(16)).strip()
    flags, events = engine_flags(args), None
    # KV events hold the prompts, so their sockets lie in a folder that only this user can enter.
    with net.bind(args.host, args.port) as listener, tempfile.TemporaryDirectory() as folder:
        if max(counts.values()) > 1 if args.kv_events is None else args.kv_events:
            flags.append(f"--kv-events-folder={folder}")
            live, replay = socket_endpoints(folder, "{port}")
            events = KvEvents(endpoint=live, replay_endpoint=replay)
        ports, shares = iter(net.free_ports(total)), iter(shares_of_this_machine(total))
        fleet = {
            role: [
                LocalWorker(
                    f"{role}-{index}", next(ports), [f"--role={role}", *flags], next(shares), key
                )
                for index in range(count)
            ]
            for role, count in counts.items()
        }
        settings = _settings(args, fleet, key, events)
        warn_if_open(settings, listener)
        if args.emulate is None:
            fetch(args.model, args.revision)  # Once, and not by every worker at the same time.
        workers = [worker for pool in fleet.values() for worker in pool]
        uvloop.run(_serve(settings, workers, listener))
    return 0


def _settings(
    args: argparse.Namespace,
    fleet: dict[Role, list[LocalWorker]],
    worker_key: str,
    events: KvEvents | None,
) -> Settings:
    """Those of `serve` in front of these workers, with its variables and its checks."""
    parser = argparse.ArgumentParser()
    fleet_flags.add_arguments(parser, listens=True)
    serve = parser.parse_args(
        [f"--{role}={worker.url}" for role, workers in fleet.items() for worker in workers]
    )
    vars(serve).update({name: getattr(args, name) for name in AS_IN_SERVE})
    serve.worker_api_key = worker_key
    settings = fleet_flags.settings_from(serve)
    pools = [
        replace(
            pool,
            workers=[WorkerEntry(worker.url, worker.name) for worker in fleet[pool.role]],
            lease_seconds=args.lease_seconds,
            kv_events=events,
        )
        for pool in settings.pools
    ]
    settings = replace(settings, pools=pools, limits=LIMITS)
    try:
        check(settings)
    except BadSetting as error:
        raise UsageError(f"{error}.") from None
    return settings


async def _serve(settings: Settings, workers: list[LocalWorker], listener: socket.socket) -> None:
    tasks = [asyncio.create_task(worker.start()) for worker in workers]
    starting = asyncio.gather(*tasks)
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop_signal, starting.cancel)
    try:
        await starting
        tasks = [asyncio.create_task(worker.keep_running()) for worker in workers]
        gateway = Gateway(settings)
        gateway.obey_signals()
        listening = asyncio.Event()
        tasks.append(asyncio.create_task(_announce_when_proven(settings, gateway, listening)))
        await gateway.serve(listener, listening.set)
    except asyncio.CancelledError:
        pass  # Stopped while the workers were loading.
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(worker.stop() for worker in workers))


async def _announce_when_proven(
    settings: Settings, gateway: Gateway, listening: asyncio.Event
) -> None:
    """So that the user's first request is split."""
    await listening.wait()
    host = {"0.0.0.0": net.LOOPBACK, "::": "::1"}.get(settings.host, settings.host)
    root = f"http://{net.authority(host, settings.port)}"
    log.info("checking that KV crosses rightly between the workers")
    try:
        failures = await failed_pairs(
            root, settings.admin_key or next(iter(settings.api_keys), None)
        )
    except UsageError as error:
        failures = [str(error)]
    for failure in failures:
        log.error("%s", failure)
    if failures:
        log.error("requests are split only over pairs that have passed, and otherwise served whole")
    await asyncio.to_thread(logs.flush)
    _announce(settings, root, gateway.models)


def _announce(settings: Settings, root: str, models: Sequence[str]) -> None:
    url = f"{root}/v1"
    body = {
        "model": models[0] if models else None,
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
    }
    key = ' -H "Authorization: Bearer $KEY"' if settings.api_keys else ""
    print(
        f"\npdrouter is ready at {url} (Ctrl-C stops it). Try:\n\n"
        f"  curl {url}/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n\n"
        f"Watch the fleet at {root}/dashboard\n",
        flush=True,
    )
