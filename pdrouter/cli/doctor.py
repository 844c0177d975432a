"""`pdrouter doctor`: check a fleet, and this host, before they take traffic."""

import argparse
import asyncio
import json
from pathlib import Path

from pdrouter.cli import arguments, fleet_flags
from pdrouter.doctor.checks import Level
from pdrouter.doctor.fleet import check_fleet
from pdrouter.doctor.host import check_host, read_host
from pdrouter.doctor.report import Report
from pdrouter.errors import UsageError

EXIT_CODES = {Level.OK: 0, Level.FAULT: 1, Level.UNCHECKED: 3}  # 2 is a usage error.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print the findings as JSON")
    add(
        "--timeout",
        type=arguments.positive_float,
        default=60.0,
        metavar="SECONDS",
        help="for each call to a worker (default: %(default)g)",
    )
    add("--host-only", action="store_true", help="check this host, and no workers")
    add("--require-rdma", action="store_true", help="a host that cannot use RDMA is a fault")
    add(
        "--host-root",
        type=Path,
        default=Path("/"),
        metavar="DIR",
        help="where the host's sys, dev and proc are (default: /)",
    )
    fleet_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not args.host_root.is_dir():
        raise UsageError(f"--host-root {args.host_root} is not a folder.")
    host = check_host(read_host(args.host_root), args.require_rdma)
    if args.host_only:
        report = Report(host, [], [])
    else:
        settings = fleet_flags.settings_from(args)
        report = Report(host, *asyncio.run(check_fleet(settings, args.timeout)))
    print(json.dumps(report.to_json(), indent=2) if args.json else report.to_text())
    return EXIT_CODES[report.status]
