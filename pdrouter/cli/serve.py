"""`pdrouter serve`: the gateway alone."""

import argparse
import gc
import ipaddress
import logging
import os
import socket
from functools import partial

import uvloop

from pdrouter import logs, net
from pdrouter.cli import arguments, fleet_flags
from pdrouter.config.access import checks_clients
from pdrouter.config.recording import prepare
from pdrouter.config.settings import Settings
from pdrouter.gateway.fleet.saved_drains import SavedDrains, drains_file
from pdrouter.gateway.replicas.peers import bind_link
from pdrouter.gateway.replicas.supervisor import MAX_PROCESSES, Child, Supervisor
from pdrouter.gateway.server import Gateway, reloaded

LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
YOUNG_OBJECTS = 10_000

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    fleet_flags.add_arguments(parser, listens=True)
    parser.add_argument(
        "--processes",
        type=arguments.bounded(int, 1, MAX_PROCESSES),
        default=1,
        metavar="N",
        help="processes that relay on the one port, and route as one; default: 1",
    )
    parser.add_argument("--log-level", type=str.lower, choices=LOG_LEVELS, default="info")
    parser.add_argument("--log-format", type=str.lower, choices=("text", "json"), default="text")
    parser.add_argument("--access-log", action="store_true", help="log a line for each request")


def run(args: argparse.Namespace) -> int:
    logs.configure(args.log_level, args.log_format == "json", args.access_log)
    settings = fleet_flags.settings_from(args)
    prepare(settings)  # Before there are several processes to fail at it.
    with net.bind(settings.host, settings.port) as listener:
        warn_if_open(settings, listener)
        if args.processes == 1:
            uvloop.run(_serve(settings, args, listener))
            return 0
    return _run_several(settings, args)


def _run_several(settings: Settings, args: argparse.Namespace) -> int:
    def reread(running: Settings) -> Settings:
        return reloaded(running, fleet_flags.settings_from(args, running))

    if settings.replicas is not None:
        bind_link(settings, settings.replicas).close()
    # The plain bind before these has found that no other gateway is sharing the port.
    listeners = [net.bind(settings.host, settings.port, shared=True) for _ in range(args.processes)]
    child = Supervisor(settings, listeners, reread if args.config else None).run()
    if not isinstance(child, Child):
        return child
    logs.configure(args.log_level, args.log_format == "json", args.access_log)
    uvloop.run(_serve(child.settings, args, child.listener, child))
    return 0


def warn_if_open(settings: Settings, listener: socket.socket) -> None:
    if checks_clients(settings) or settings.allow_anonymous:
        return
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("anyone who can reach %s can use this gateway; see --api-key", settings.host)


async def _serve(
    settings: Settings,
    args: argparse.Namespace,
    listener: socket.socket,
    child: Child | None = None,
) -> None:
    reread = partial(fleet_flags.settings_from, args, running=settings)
    place = child.place if child else None
    drains = SavedDrains(drains_file(settings.host, settings.port, os.environ))
    gateway = Gateway(settings, reread if args.config else None, place, drains)
    gateway.obey_signals()
    if child is not None:
        gateway.on_reloaded = child.note_reload
        child.obey_parent(gateway.begin_drain)
    # Requests leave next to no cycles, and each collection delays every stream.
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    scheme = "https" if settings.tls.cert_file else "http"
    url = f"{scheme}://{net.authority(settings.host, settings.port)}"
    await gateway.serve(listener, lambda: log.info("listening on %s", url))
