"""Checks the settings by which replicas find each other."""

from urllib.parse import urlsplit

from pdrouter.config.settings import BadSetting, Replicas
from pdrouter.config.tls import peer_context

MAX_REPLICAS = 256


def check_replicas(replicas: Replicas) -> None:
    """The path of a `BadSetting` starts inside `replicas`."""
    if bool(replicas.addresses) == bool(replicas.selector):
        raise BadSetting((), "give the replicas' `addresses` or their `selector`, and not both")
    if len(replicas.addresses) > MAX_REPLICAS:
        raise BadSetting(("addresses",), f"there may be {MAX_REPLICAS} replicas at most")
    for index, text in enumerate(replicas.addresses):
        try:
            address_of(text, replicas.port)
        except ValueError as error:
            raise BadSetting(("addresses", index), str(error)) from None
    try:
        peer_context(replicas.tls, accepts=True)
    except ValueError as error:
        raise BadSetting(("tls",), str(error)) from None


def address_of(text: str, port: int) -> tuple[str, int]:
    """Raises ValueError."""
    bad = ValueError(f"{text[:200]!r} is not a replica's address, such as 10.0.0.5:{port}")
    text = text.strip()
    if text.count(":") > 1 and not text.startswith("["):
        text = f"[{text}]"
    try:
        parts = urlsplit(f"//{text}")
        host, given = parts.hostname or "", parts.port
        host.encode("idna")
    except ValueError:
        raise bad from None
    if not host or given == 0 or parts.netloc != text or "@" in text or " " in text:
        raise bad
    return host, given or port
