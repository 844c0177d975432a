"""A gateway's address and key, as commands take them, and calls to its admin routes."""

import argparse
import os
import time
from collections.abc import Mapping
from typing import TypeVar

import httpx
import msgspec

from pdrouter.config.access import KEY
from pdrouter.config.settings import MIB, Tls
from pdrouter.config.tls import client_context
from pdrouter.config.workers import normal_url
from pdrouter.errors import UsageError
from pdrouter.output.columns import printable

TIMEOUT_SECONDS = 10.0
MAX_REPLY_BYTES = 16 * MIB
MAX_MESSAGE_CHARS = 500

_Shape = TypeVar("_Shape")


class Unavailable(UsageError):
    """It may pass: a replica restarts, or the lead changes hands."""


class _Problem(msgspec.Struct):
    code: str
    message: str


class _Refusal(msgspec.Struct):
    error: _Problem


def add_address_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="of any replica (default: %(default)s)")
    add("--ca-file", metavar="FILE", help="the authority of the gateway's certificate")


class AdminClient:
    def __init__(self, args: argparse.Namespace, key: str | None, flag: str, variable: str) -> None:
        """`key` is what `flag` gave. Without one, it is read from `variable`."""
        try:
            self.url = normal_url(args.url).removesuffix("/dashboard")
        except ValueError:
            # The text is not repeated, because it may hold a password.
            message = "--url takes a gateway's address, such as http://127.0.0.1:8000."
            raise UsageError(message) from None
        try:
            self.trust = client_context(Tls(ca_file=args.ca_file))
        except ValueError as error:
            raise UsageError(f"{error}. Check --ca-file.") from None
        key = (os.environ.get(variable, "") if key is None else key).strip()
        if key and not KEY.fullmatch(key):
            raise UsageError("a key must be printable ASCII with no spaces.")
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        self._key_remedy = f"Pass {flag}, or set {variable}."

    def call(
        self, method: str, path: str, body: object = None, messages: Mapping[str, str] = {}
    ) -> bytes:
        """`messages` words the refusals that the caller expects, by their codes."""
        url = self.url
        try:
            with httpx.stream(
                method,
                url + path,
                json=body,
                headers=self.headers,
                verify=self.trust,
                timeout=TIMEOUT_SECONDS,
            ) as reply:
                content = self._read(path, reply)
        except httpx.HTTPError as error:
            cause = printable(str(error).rstrip(".") or type(error).__name__)
            untrusted = "CERTIFICATE_VERIFY_FAILED" in cause
            remedy = "Name its authority with --ca-file" if untrusted else "Check --url"
            raise Unavailable(f"cannot reach {url}: {cause}. {remedy}.") from None
        if reply.status_code != 200:
            raise self._refusal(path, reply.status_code, content, messages)
        return content

    def decode(self, path: str, body: bytes, shape: type[_Shape]) -> _Shape:
        try:
            return msgspec.json.decode(body, type=shape)
        except (ValueError, RecursionError):
            raise UsageError(self._not_a_gateway(path, "sent no status")) from None

    def key_refused(self) -> UsageError:
        problem = "refused the key" if self.headers else "needs a key"
        return UsageError(f"{self.url} {problem}. {self._key_remedy}")

    def _read(self, path: str, reply: httpx.Response) -> bytes:
        body = bytearray()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        for piece in reply.iter_bytes():
            body += piece
            if len(body) > MAX_REPLY_BYTES or time.monotonic() > deadline:
                raise UsageError(self._not_a_gateway(path, "sent too long a reply"))
        return bytes(body)

    def _refusal(
        self, path: str, status: int, body: bytes, messages: Mapping[str, str]
    ) -> UsageError:
        if status == 401:
            return self.key_refused()
        kind = Unavailable if status in (502, 503, 504) else UsageError
        try:
            error = msgspec.json.decode(body, type=_Refusal).error
        except (ValueError, RecursionError):
            return kind(self._not_a_gateway(path, f"answered {status}"))
        told = f"answered {status} on {path}: {error.message[:MAX_MESSAGE_CHARS]}"
        return kind(f"{self.url} {messages.get(error.code, told)}")

    def _not_a_gateway(self, path: str, what: str) -> str:
        return f"{self.url} {what} on {path}. Point --url at a pdrouter gateway."
