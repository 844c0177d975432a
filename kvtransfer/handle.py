"""The values that cross the package's boundary: a handle, how its lease ended, a receipt."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import accumulate, pairwise

from kvtransfer.errors import BadHandle
from kvtransfer.format import MAX_GROUPS

MAX_BLOCKS = 1 << 18
_MAX_NUMBER = (1 << 31) - 1
_TOKEN = r"[\x21-\x7e]{1,128}"
_HOST = r"[A-Za-z0-9_.:%-]{1,253}"


class LeaseEnd(StrEnum):
    READ = "read"
    RELEASED = "released"
    EXPIRED = "expired"


@dataclass(frozen=True)
class Handle:
    """Where a prompt's blocks wait. Whoever knows `lease` can read them, once."""

    engine_id: str
    host: str
    port: int
    lease: str = field(repr=False)
    block_ids: tuple[int, ...]
    num_tokens: int
    group_sizes: tuple[int, ...] = ()  # How many of `block_ids` each cache group has, if several.
    first_tokens: tuple[int, ...] = ()  # Where each group's blocks begin, unless all at 0.

    def __post_init__(self) -> None:
        _check_text("engine_id", self.engine_id, _TOKEN, "1 to 128 visible ASCII characters")
        _check_text("lease", self.lease, _TOKEN, "1 to 128 visible ASCII characters")
        _check_text("host", self.host, _HOST, "a host name or an IP address")
        _check_number("port", self.port, 1, 65535)
        _check_number("num_tokens", self.num_tokens, 1, _MAX_NUMBER)
        if not isinstance(self.block_ids, tuple | list):
            raise BadHandle("the KV handle's block_ids must be a list of block numbers")
        _check_number("block count", len(self.block_ids), 1, MAX_BLOCKS)
        for block_id in self.block_ids:
            _check_number("block id", block_id, 0, _MAX_NUMBER)
        object.__setattr__(self, "block_ids", tuple(self.block_ids))
        if not isinstance(self.group_sizes, tuple | list) or len(self.group_sizes) > MAX_GROUPS:
            raise BadHandle(f"the KV handle's group_sizes must list at most {MAX_GROUPS} groups")
        sizes = tuple(self.group_sizes) or (len(self.block_ids),)
        for size in sizes:
            _check_number("block count", size, 1, self.num_tokens)
        if sum(sizes) != len(self.block_ids):
            raise BadHandle("the KV handle's group_sizes must add up to its block count")
        object.__setattr__(self, "group_sizes", sizes if len(sizes) > 1 else ())
        firsts = self.first_tokens
        if not isinstance(firsts, tuple | list) or len(firsts) not in (0, len(sizes)):
            raise BadHandle("the KV handle's first_tokens must list a token for each group")
        for token in firsts:
            _check_number("first token", token, 0, self.num_tokens - 1)
        object.__setattr__(self, "first_tokens", tuple(firsts) if any(firsts) else ())

    def first_token(self, group: int) -> int:
        return self.first_tokens[group] if self.first_tokens else 0

    @property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        """The block ids of each cache group."""
        edges = accumulate(self.group_sizes or (len(self.block_ids),), initial=0)
        return tuple(self.block_ids[start:end] for start, end in pairwise(edges))


def _check_text(name: str, value: object, pattern: str, expected: str) -> None:
    if not isinstance(value, str) or not re.fullmatch(pattern, value):
        raise BadHandle(f"the KV handle's {name} must be {expected}")


def _check_number(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise BadHandle(f"the KV handle's {name} must be a whole number from {low} to {high}")


@dataclass(frozen=True)
class Transfer:
    """The receipt of one pull."""

    bytes_moved: int
    descriptors: int  # Contiguous pieces, after neighbouring blocks were merged.
    seconds: float
    transport: str
    lane: str
    converted: bool = False
    saturated: int = 0  # Values clipped to the range of the reader's dtype.
    first_tokens: tuple[int, ...] = ()  # The first that arrived, for each group of the reader.
