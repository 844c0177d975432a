"""Control messages: an 8-byte header (magic, version, body length), then the body.

The body is one msgpack map and its XXH3-64. A grant says what the blocks mean and where they lie,
so a damaged one would give wrong KV from sound bytes.

A reader keeps its connections. Each carries one exchange at a time, of two kinds:

    Claim -> Grant the first time and Ok after that,
        then any number of (Fetch -> Ok and the bytes | Checksum -> Digest),
        then Confirm -> Ok or Decline -> Ok
    Notices -> Noted

Any reply may be a `Refusal`, which ends the connection.
Unknown fields are ignored, so adding an optional one needs no new version.
"""

import struct
from collections.abc import Sequence
from typing import Annotated

import msgspec
import xxhash

from kvtransfer.errors import BadHandle, KvTransferError, StaleHandle, TransferFailed
from kvtransfer.format import MAX_GROUPS, MAX_RANKS, KvFormat
from kvtransfer.memory import offsets_of

VERSION = 3
MAX_BODY_BYTES = 4 << 20
MAX_NOTICES = 4096
HEADER = struct.Struct(">3sBI")
_MAGIC = b"KVT"
_SUM_BYTES = 8

_Index = Annotated[int, msgspec.Meta(ge=0)]
_Count = Annotated[int, msgspec.Meta(ge=1)]
_Ranks = Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]


class _Message(msgspec.Struct, frozen=True, tag=str.lower, tag_field="type"):
    pass


class Claim(_Message, frozen=True):
    engine_id: str
    lease: str
    groups: tuple[tuple[int, ...], ...]
    num_tokens: int
    content: bytes
    rank: _Index = 0  # The reader's.
    ranks: _Ranks = 1


class Grant(_Message, frozen=True):
    formats: Annotated[tuple[KvFormat, ...], msgspec.Meta(max_length=MAX_GROUPS)]
    starts: tuple[_Index, ...]  # Where the blocks of each group begin in the pool.
    transports: dict[str, bytes]  # What a reader needs to reach the pool by each.
    require_rdma: bool
    checksums: bool

    def __post_init__(self) -> None:
        if len(self.starts) != len(self.formats) or all(group.draft for group in self.formats):
            raise ValueError("a grant needs a cache group, and a start for each")

    def offsets(self, stripe: "Stripe", block_ids: Sequence[int]) -> list[int]:
        """Where each run of a stripe lies in the pool, given the lease's blocks of its group."""
        blocks = block_ids[stripe.first : stripe.first + stripe.count]
        start = self.starts[stripe.group] + stripe.offset
        return offsets_of(blocks, self.formats[stripe.group].block_bytes, start)


class Stripe(msgspec.Struct, frozen=True, array_like=True):
    """The same bytes of each of some blocks, named by their places in the lease."""

    group: _Index
    first: _Index
    count: _Count
    offset: _Index
    length: _Count


class Fetch(_Message, frozen=True):
    """Asks a two-sided transport for bytes of the lease: no others exist."""

    transport: str
    stripes: list[Stripe]
    details: bytes = b""


class Checksum(_Message, frozen=True):
    stripes: list[Stripe]


class Digest(_Message, frozen=True):
    value: bytes


class Confirm(_Message, frozen=True):
    pass


class Decline(_Message, frozen=True):
    pass


class Renew(_Message, frozen=True):
    engine_id: str
    lease: str


class Release(_Message, frozen=True):
    engine_id: str
    lease: str
    rank: _Index
    ranks: _Ranks


class Notices(_Message, frozen=True):
    notices: Annotated[list[Renew | Release], msgspec.Meta(max_length=MAX_NOTICES)]


class Ok(_Message, frozen=True):
    details: bytes = b""  # As in Fetch, for the transport's own use.


class Refusal(_Message, frozen=True):
    error: str
    reason: str

    @classmethod
    def of(cls, error: KvTransferError) -> "Refusal":
        return cls(type(error).__name__, str(error))

    def as_error(self) -> KvTransferError:
        kinds = {kind.__name__: kind for kind in (BadHandle, StaleHandle)}
        reason = "".join(char if char.isprintable() else " " for char in self.reason[:500])
        return kinds.get(self.error, TransferFailed)(reason)


class Noted(_Message, frozen=True):
    refusals: list[Refusal | None]  # For each notice.
    lease_seconds: Annotated[float, msgspec.Meta(gt=0)]


Message = (
    Claim | Grant | Fetch | Checksum | Digest | Confirm | Decline | Notices | Noted | Ok | Refusal
)
_DECODER: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> bytes:
    body = seal(msgspec.msgpack.encode(message))
    return HEADER.pack(_MAGIC, VERSION, len(body)) + body


def seal(packed: bytes) -> bytes:
    return packed + xxhash.xxh3_64_digest(packed)


def body_length(header: bytes) -> int:
    magic, version, length = HEADER.unpack(header)
    if magic != _MAGIC:
        raise TransferFailed("the peer does not speak kvtransfer. Check the handle's host and port")
    if version != VERSION:
        raise TransferFailed(
            f"kvtransfer protocol versions {version} and {VERSION} met. Run one release on both"
        )
    if length > MAX_BODY_BYTES:
        raise TransferFailed(f"a control message has {length} bytes; the limit is {MAX_BODY_BYTES}")
    return int(length)


def decode(body: bytes) -> Message:
    packed = body[:-_SUM_BYTES]
    if seal(packed) != body:
        raise TransferFailed("a control message failed its checksum")
    try:
        return _DECODER.decode(packed)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise TransferFailed(f"malformed control message: {str(error)[:200]}") from None
