"""`pdrouter status`: what the dashboard shows, in a terminal."""

import argparse
import json
import os
import re
import ssl
import time
from typing import TypeVar

import httpx
import msgspec

from pdrouter.cli.status_text import render, render_request
from pdrouter.config.access import KEY
from pdrouter.config.settings import MIB, Tls
from pdrouter.config.tls import client_context
from pdrouter.config.workers import normal_url
from pdrouter.errors import UsageError
from pdrouter.gateway.protocol.admin import (
    RECENT_REQUESTS,
    REQUEST_ID_PATTERN,
    STATUS_VERSION,
    Explanation,
    Status,
)
from pdrouter.output.columns import printable

KEY_VARIABLE = "PDROUTER_API_KEY"
TIMEOUT_SECONDS = 10.0
MAX_REPLY_BYTES = 16 * MIB
REQUEST_ID = re.compile(REQUEST_ID_PATTERN)

_Shape = TypeVar("_Shape")


class _Versioned(msgspec.Struct):
    version: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="of the gateway (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"an API key or the admin key; or {KEY_VARIABLE}")
    add("--ca-file", metavar="FILE", help="the authority of the gateway's certificate")
    add("--request", metavar="ID", help="explain this recent request, by its x-request-id")
    add("--json", action="store_true", help="print the gateway's reply as it is")


def run(args: argparse.Namespace) -> int:
    url = _gateway_url(args.url)
    key = os.environ.get(KEY_VARIABLE, "") if args.api_key is None else args.api_key
    path = "/admin/status" if args.request is None else _request_path(args.request)
    body = _fetch(url, path, key.strip(), _trust(args.ca_file))
    if args.request is None:
        text = render(_decode(url, path, body, Status), url)
    else:
        text = render_request(_decode(url, path, body, Explanation))
    if args.json:
        text = json.dumps(json.loads(body), indent=2)
    print(text)
    return 0


def _gateway_url(text: str) -> str:
    try:
        return normal_url(text).removesuffix("/dashboard")
    except ValueError:
        # The text is not repeated, because it may hold a password.
        message = "--url takes a gateway's address, such as http://127.0.0.1:8000."
        raise UsageError(message) from None


def _request_path(request_id: str) -> str:
    if not REQUEST_ID.fullmatch(request_id := request_id.strip()):
        raise UsageError("--request takes the value of a response's x-request-id header.")
    return f"/admin/requests/{request_id.replace('.', '%2E')}"  # An id may be `..`.


def _trust(ca_file: str | None) -> ssl.SSLContext:
    try:
        return client_context(Tls(ca_file=ca_file))
    except ValueError as error:
        raise UsageError(f"{error}. Check --ca-file.") from None


def _fetch(url: str, path: str, key: str, trust: ssl.SSLContext) -> bytes:
    if key and not KEY.fullmatch(key):
        raise UsageError("a key must be printable ASCII with no spaces.")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        with httpx.stream(
            "GET", url + path, headers=headers, verify=trust, timeout=TIMEOUT_SECONDS
        ) as reply:
            if reply.status_code == 401:
                problem = "refused the key" if key else "needs a key"
                raise UsageError(f"{url} {problem}. Pass --api-key, or set {KEY_VARIABLE}.")
            body = _read(url, path, reply)
            if reply.status_code == 404 and b'"unknown_request"' in body:
                raise UsageError(
                    f"{url} knows no such request. Each replica keeps only its own, and only "
                    f"the last {RECENT_REQUESTS:,}."
                )
            if reply.status_code != 200:
                raise _not_a_gateway(url, path, f"answered {reply.status_code}")
            return body
    except httpx.HTTPError as error:
        cause = printable(str(error).rstrip(".") or type(error).__name__)
        untrusted = "CERTIFICATE_VERIFY_FAILED" in cause
        remedy = "Name its authority with --ca-file" if untrusted else "Check --url"
        raise UsageError(f"cannot reach {url}: {cause}. {remedy}.") from None


def _read(url: str, path: str, reply: httpx.Response) -> bytes:
    body = bytearray()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    for piece in reply.iter_bytes():
        body += piece
        if len(body) > MAX_REPLY_BYTES or time.monotonic() > deadline:
            raise _not_a_gateway(url, path, "sent too long a reply")
    return bytes(body)


def _decode(url: str, path: str, body: bytes, shape: type[_Shape]) -> _Shape:
    try:
        version = msgspec.json.decode(body, type=_Versioned).version
        if version != STATUS_VERSION:
            raise UsageError(
                f"{url} sends status version {version}, and this command reads version "
                f"{STATUS_VERSION}. Use the gateway's release of pdrouter."
            )
        return msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError):
        raise _not_a_gateway(url, path, "sent no status") from None


def _not_a_gateway(url: str, path: str, what: str) -> UsageError:
    return UsageError(f"{url} {what} on {path}. Point --url at a pdrouter gateway.")
