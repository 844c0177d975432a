"""`pdrouter status`: what the dashboard shows, in a terminal."""

import argparse
import json
import re

import msgspec

from pdrouter.cli.admin_client import AdminClient, add_address_arguments
from pdrouter.cli.status_text import render, render_request
from pdrouter.errors import UsageError
from pdrouter.gateway.protocol.admin import (
    RECENT_REQUESTS,
    REQUEST_ID_PATTERN,
    STATUS_VERSION,
    Explanation,
    Status,
)

KEY_VARIABLE = "PDROUTER_API_KEY"
REQUEST_ID = re.compile(REQUEST_ID_PATTERN)
REFUSALS = {
    "unknown_request": (
        "knows no such request, nor does a replica that it reaches. Each keeps its last "
        f"{RECENT_REQUESTS:,}."
    )
}


class _Versioned(msgspec.Struct):
    version: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address_arguments(parser)
    add = parser.add_argument
    add("--api-key", metavar="KEY", help=f"an API key or the admin key; or {KEY_VARIABLE}")
    add("--request", metavar="ID", help="explain this recent request, by its x-request-id")
    add("--json", action="store_true", help="print the gateway's reply as it is")


def run(args: argparse.Namespace) -> int:
    gateway = AdminClient(args, args.api_key, "--api-key", KEY_VARIABLE)
    path = "/admin/status" if args.request is None else _request_path(args.request)
    body = gateway.call("GET", path, messages=REFUSALS)
    if (version := gateway.decode(path, body, _Versioned).version) != STATUS_VERSION:
        raise UsageError(
            f"{gateway.url} sends status version {version}, and this command reads version "
            f"{STATUS_VERSION}. Use the gateway's release of pdrouter."
        )
    if args.request is None:
        text = render(gateway.decode(path, body, Status), gateway.url)
    else:
        text = render_request(gateway.decode(path, body, Explanation))
    if args.json:
        text = json.dumps(json.loads(body), indent=2)
    print(text)
    return 0


def _request_path(request_id: str) -> str:
    if not REQUEST_ID.fullmatch(request_id := request_id.strip()):
        raise UsageError("--request takes the value of a response's x-request-id header.")
    return f"/admin/requests/{request_id.replace('.', '%2E')}"  # An id may be `..`.
