"""What web pages may do. A page on any site can make its visitor's browser call a gateway."""

import ipaddress
from collections.abc import Mapping
from functools import lru_cache

from pdrouter.config.settings import Settings
from pdrouter.gateway.protocol.errors import ApiError

MAX_HOST_BYTES = 300  # A name has at most 253.
EXPOSED_HEADERS = (
    b"access-control-expose-headers: retry-after, retry-after-ms, x-should-retry, "
    b"x-ratelimit-limit-requests, x-ratelimit-remaining-requests, x-ratelimit-reset-requests, "
    b"x-ratelimit-limit-tokens, x-ratelimit-remaining-tokens, x-ratelimit-reset-tokens, "
    b"request-id, x-request-id, "
    b"x-pdrouter-placement, x-pdrouter-prefill, x-pdrouter-decode\r\n"
)


class BrowserPolicy:
    def __init__(self, settings: Settings) -> None:
        self._host = settings.host
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._origins = {origin.rstrip("/").lower().encode() for origin in settings.cors_origins}
        names = ("localhost", self._host, *settings.allowed_hosts)
        self._names = {_name_in(name.encode()) for name in names}

    def check(self, headers: Mapping[bytes, bytes], local_address: str) -> None:
        """For a gateway that has no key to keep other sites' pages out."""
        host, origin = headers.get(b"host"), headers.get(b"origin")
        # A site can point its own name at this machine, and its pages are then of our origin.
        ours = host is None or self._is_our_name(host)
        if not ours and _is_loopback(local_address):
            message = (
                "This gateway has no API key, so it answers only to an address, `localhost` or a "
                "name in `allowed_hosts`."
            )
            raise ApiError(403, "host_not_allowed", message)
        if origin is None or self._is_listed(origin):
            return
        scheme, _, authority = origin.partition(b"://")
        if authority != host or not (ours or scheme == b"https"):  # No site has our certificate.
            message = (
                "This gateway has no API key, so it takes requests only from its own pages and "
                "those of `cors_origins`. If this is its own, list the name in `allowed_hosts`."
            )
            raise ApiError(403, "origin_not_allowed", message)

    def cors_headers(self, origin: bytes) -> bytes:
        if not self._is_listed(origin):
            return b""
        return b"access-control-allow-origin: %b\r\nvary: origin\r\n%b" % (origin, EXPOSED_HEADERS)

    def _is_listed(self, origin: bytes) -> bool:
        return origin in self._origins or b"*" in self._origins

    def _is_our_name(self, host: bytes) -> bool:
        name = _name_in(host[:MAX_HOST_BYTES])
        return not name or name in self._names


def preflight_headers(headers: Mapping[bytes, bytes]) -> bytes:
    """They allow nothing without `cors_headers`."""
    return (
        b"access-control-allow-methods: GET, POST, DELETE\r\naccess-control-max-age: 600\r\n"
        b"access-control-allow-headers: %b\r\n"
    ) % headers.get(b"access-control-request-headers", b"")


@lru_cache(maxsize=64)
def _name_in(host: bytes) -> bytes:
    """Without its port. Empty for an address."""
    name = host[1:].partition(b"]")[0] if host.startswith(b"[") else host.partition(b":")[0]
    try:
        ipaddress.ip_address(name.decode())
    except ValueError:
        return name.lower().rstrip(b".")
    return b""


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
