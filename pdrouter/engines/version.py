"""The one reader of an engine's version, and of the settings that SGLang tells with it."""

import re

import msgspec

MAX_VERSION_BYTES = 2 * 1024 * 1024  # SGLang tells it among all the settings of each rank.
# Without a build's own suffix, as in 0.35.0+rocm, which differs between vendors.
RELEASE = re.compile(r"([\w.!-]{1,64})(\+.*)?", re.ASCII)


class _Reply(msgspec.Struct):
    version: str


class _Settings(msgspec.Struct):
    disable_radix_cache: bool = False


def may_cache_prefixes(reply: bytes) -> bool:
    try:
        return not msgspec.json.decode(reply, type=_Settings).disable_radix_cache
    except (ValueError, RecursionError):
        return True


def read_version(reply: bytes) -> str:
    """Empty if the reply tells none."""
    try:
        found = RELEASE.fullmatch(msgspec.json.decode(reply, type=_Reply).version)
    except (ValueError, RecursionError):
        return ""
    return found[1] if found else ""
