"""`pdrouter serve`: the gateway alone."""

import argparse
import gc
import ipaddress
import logging
import socket
from functools import partial

import uvloop

from pdrouter import logs, net
from pdrouter.cli import fleet_flags
from pdrouter.config.access import checks_clients
from pdrouter.config.settings import Settings
from pdrouter.gateway.server import Gateway

LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
YOUNG_OBJECTS = 10_000

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    fleet_flags.add_arguments(parser, listens=True)
    parser.add_argument("--log-level", type=str.lower, choices=LOG_LEVELS, default="info")
    parser.add_argument("--log-format", type=str.lower, choices=("text", "json"), default="text")
    parser.add_argument("--access-log", action="store_true", help="log a line for each request")


def run(args: argparse.Namespace) -> int:
    logs.configure(args.log_level, args.log_format == "json", args.access_log)
    settings = fleet_flags.settings_from(args)
    with net.bind(settings.host, settings.port) as listener:
        warn_if_open(settings, listener)
        uvloop.run(_serve(settings, args, listener))
    return 0


def warn_if_open(settings: Settings, listener: socket.socket) -> None:
    if checks_clients(settings) or settings.allow_anonymous:
        return
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("anyone who can reach %s can use this gateway; see --api-key", settings.host)


async def _serve(settings: Settings, args: argparse.Namespace, listener: socket.socket) -> None:
    reread = partial(fleet_flags.settings_from, args, running=settings)
    gateway = Gateway(settings, reread if args.config else None)
    gateway.obey_signals()
    # Requests leave next to no cycles, and each collection delays every stream.
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    scheme = "https" if settings.tls.cert_file else "http"
    url = f"{scheme}://{net.authority(settings.host, settings.port)}"
    await gateway.serve(listener, lambda: log.info("listening on %s", url))
