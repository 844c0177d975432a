"""`pdrouter status`: what the dashboard shows, in a terminal."""

import argparse
import json
import re
from typing import TypeVar
from urllib.parse import urlencode

import msgspec

from pdrouter.cli.admin_client import AdminClient, add_address_arguments
from pdrouter.cli.arguments import bounded
from pdrouter.cli.request_text import render_listing, render_request
from pdrouter.cli.status_text import render
from pdrouter.cli.usage_text import FleetUsage, render_usage
from pdrouter.errors import UsageError
from pdrouter.gateway.protocol.admin import (
    LISTED_REQUESTS,
    MAX_LISTED_REQUESTS,
    RECENT_REQUESTS,
    REQUEST_ID_PATTERN,
    STATUS_VERSION,
    Explanation,
    Kind,
    Listing,
    Status,
)

KEY_VARIABLE = "PDROUTER_API_KEY"
REQUEST_ID = re.compile(REQUEST_ID_PATTERN)
REFUSALS = {
    "unknown_request": (
        "knows no such request, nor does a replica that it reaches. Each keeps its last "
        f"{RECENT_REQUESTS:,}, and an API key finds only its own tenant's."
    )
}


_Shape = TypeVar("_Shape")


class _Versioned(msgspec.Struct):
    version: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address_arguments(parser)
    add = parser.add_argument
    add("--api-key", metavar="KEY", help=f"an API key or the admin key; or {KEY_VARIABLE}")
    add("--json", action="store_true", help="print the gateway's reply as it is")
    add("--request", metavar="ID", help="explain this recent request, by its x-request-id")
    add("--usage", action="store_true", help="each tenant's tokens and GPU time, by model")
    add = parser.add_argument_group("to list requests").add_argument
    add("--list", choices=[kind.value for kind in Kind], help="which ones (default: all)")
    add("--worker", metavar="NAME", help="those with an attempt on this worker")
    add("--tenant", metavar="NAME", help="those of this tenant")
    limit = bounded(int, 1, MAX_LISTED_REQUESTS)
    add("--limit", type=limit, metavar="N", help=f"at most so many (default: {LISTED_REQUESTS})")


def run(args: argparse.Namespace) -> int:
    gateway = AdminClient(args, args.api_key, "--api-key", KEY_VARIABLE)
    given = {"only": args.list, "worker": args.worker, "tenant": args.tenant, "limit": args.limit}
    filters = {name: value for name, value in given.items() if value is not None}
    if sum((bool(filters), args.request is not None, args.usage)) > 1:
        raise UsageError("ask for one thing at a time: --request, --usage, or a list of requests.")
    is_well = True
    if filters:
        query = urlencode({"only": Kind.ALL} | filters, errors="replace")
        body, listing = _read(gateway, f"/admin/requests?{query}", Listing)
        text = render_listing(listing)
    elif args.request is not None:
        body, request = _read(gateway, _request_path(args.request), Explanation)
        text = render_request(request)
    elif args.usage:
        body, usage = _read(gateway, "/admin/usage", FleetUsage)
        text = render_usage(usage)
    else:
        body, status = _read(gateway, "/admin/status", Status)
        text = render(status, gateway.url)
        is_well = status.ready and all(pool.workers_up for pool in status.pools)
    print(json.dumps(json.loads(body), indent=2) if args.json else text)
    return 0 if is_well else 1


def _read(gateway: AdminClient, path: str, shape: type[_Shape]) -> tuple[bytes, _Shape]:
    body = gateway.call("GET", path, messages=REFUSALS)
    if (version := gateway.decode(path, body, _Versioned).version) != STATUS_VERSION:
        raise UsageError(
            f"{gateway.url} sends status version {version}, and this command reads version "
            f"{STATUS_VERSION}. Use the gateway's release of pdrouter."
        )
    return body, gateway.decode(path, body, shape)


def _request_path(request_id: str) -> str:
    if not REQUEST_ID.fullmatch(request_id := request_id.strip()):
        raise UsageError("--request takes the value of a response's x-request-id header.")
    return f"/admin/requests/{request_id.replace('.', '%2E')}"  # An id may be `..`.
