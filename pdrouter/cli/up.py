"""`pdrouter up`: a gateway and built-in workers on this machine."""

import argparse
import asyncio
import json
import shlex
import signal
import socket
from collections.abc import Sequence

import uvloop

from pdrouter import net
from pdrouter.cli import arguments
from pdrouter.cli.serve import warn_if_open
from pdrouter.cli.worker import add_engine_arguments, engine_flags
from pdrouter.config.kv_events import EventPorts, KvEvents
from pdrouter.config.settings import (
    BadSetting,
    Limits,
    PairProbe,
    PoolSettings,
    Settings,
    WorkerEntry,
)
from pdrouter.config.workers import check
from pdrouter.errors import UsageError
from pdrouter.gateway.server import Gateway
from pdrouter.host.cores import shares_of_this_machine
from pdrouter.local.supervisor import LocalWorker
from pdrouter.routing.policies.simple import DEFAULT_POLICY, POLICIES
from pdrouter.routing.types import Mode, Role
from pdrouter.worker.checkpoint import fetch

MAX_WORKERS_A_ROLE = 64
PORTS_A_WORKER = 3  # HTTP, KV events and their replay.
# No load balancer stands in front of a laptop, and its CPU can take minutes over a long prompt.
LIMITS = Limits(drain_delay_seconds=0, drain_seconds=30, first_token_seconds=1800)


def worker_count(text: str) -> int:
    if not (text.isdecimal() and int(text) <= MAX_WORKERS_A_ROLE):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {MAX_WORKERS_A_ROLE}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default=net.LOOPBACK, help="of the gateway (default: %(default)s)")
    add("--port", type=arguments.port, default=8000, help="of the gateway (default: %(default)s)")
    add("--prefill", type=worker_count, default=1, metavar="N", help="workers (default: 1)")
    add("--decode", type=worker_count, default=1, metavar="N", help="workers (default: 1)")
    add("--placement", type=Mode, choices=list(Mode), default=Mode.SPLIT, help="default: split")
    add("--policy", default=DEFAULT_POLICY, metavar="P", help=f"one of {', '.join(POLICIES)}")
    add("--api-key", action="append", default=[], metavar="KEY", help="what clients must send")
    add(
        "--kv-events",
        action=argparse.BooleanOptionalAction,
        help="route by what the workers say they hold (default: if a role has several workers)",
    )
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    counts = {Role.PREFILL: args.prefill, Role.DECODE: args.decode}
    if not any(counts.values()):
        raise UsageError("--prefill and --decode cannot both be 0.")
    shares = iter(shares_of_this_machine(sum(counts.values())))
    flags = engine_flags(args)
    publishes = max(counts.values()) > 1 if args.kv_events is None else args.kv_events
    with net.bind(args.host, args.port) as listener:
        free = iter(net.free_ports(PORTS_A_WORKER * sum(counts.values())))
        fleet: dict[Role, list[LocalWorker]] = {role: [] for role in counts}
        events: list[EventPorts] = []
        for role, count in counts.items():
            for index in range(count):
                port, own = next(free), [f"--role={role}", *flags]
                if publishes:
                    events.append(ports := EventPorts(port, next(free), next(free)))
                    own += [
                        f"--kv-events-port={ports.port}",
                        f"--kv-replay-port={ports.replay_port}",
                    ]
                fleet[role].append(LocalWorker(f"{role}-{index}", port, own, next(shares)))
        settings = _settings(args, fleet, KvEvents(ports=events) if events else None)
        warn_if_open(settings, listener)
        if args.emulate is None:
            fetch(args.model)  # Once, and not by every worker at the same time.
        workers = [worker for pool in fleet.values() for worker in pool]
        uvloop.run(_serve(settings, workers, listener))
    return 0


def _settings(
    args: argparse.Namespace, fleet: dict[Role, list[LocalWorker]], events: KvEvents | None
) -> Settings:
    pools = [
        PoolSettings(
            str(role),
            [WorkerEntry(worker.url, worker.name) for worker in workers],
            role,
            lease_seconds=args.lease_seconds,
            kv_events=events,
        )
        for role, workers in fleet.items()
    ]
    settings = Settings(
        pools=pools,
        placement=args.placement,
        policy=args.policy,
        pair_probe=PairProbe.OFF,  # Every worker runs the same code with the same flags.
        host=args.host,
        port=args.port,
        api_keys=args.api_key,
        limits=LIMITS,
    )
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
        await gateway.serve(listener, lambda: _announce(settings, gateway.models))
    except asyncio.CancelledError:
        pass  # Stopped while the workers were loading.
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(worker.stop() for worker in workers))


def _announce(settings: Settings, models: Sequence[str]) -> None:
    host = net.LOOPBACK if settings.host in ("0.0.0.0", "::") else settings.host
    root = f"http://{net.authority(host, settings.port)}"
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
