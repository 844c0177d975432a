"""Control messages: an 8-byte header (magic, version, body length), then the body.

The body is one msgpack map and its XXH3-64. A grant says what the blocks mean and where they lie,
so a damaged one would give wrong KV from sound bytes.

A reader opens one connection for each pull:

    Claim -> Grant, then any number of (Fetch -> Ok and the bytes | Checksum -> Digest),
    then Confirm -> Ok or Release -> Ok

`Renew` and `Release` may also be a connection's only message. Any reply may be a `Refusal`.
Unknown fields are ignored, so adding an optional one needs no new version.
"""

import struct
from typing import Annotated

import msgspec
import xxhash

from kvtransfer.errors import BadHandle, KvTransferError, StaleHandle, TransferFailed
from kvtransfer.format import KvFormat

VERSION = 2
MAX_BODY_BYTES = 4 << 20
HEADER = struct.Struct(">3sBI")
_MAGIC = b"KVT"
_SUM_BYTES = 8

_Index = Annotated[int, msgspec.Meta(ge=0)]
_Count = Annotated[int, msgspec.Meta(ge=1)]


class _Message(msgspec.Struct, frozen=True, tag=str.lower, tag_field="type"):
    pass


class Claim(_Message, frozen=True):
    engine_id: str
    lease: str
    block_ids: tuple[int, ...]
    num_tokens: int
    content: bytes


class Grant(_Message, frozen=True):
    format: KvFormat
    transports: dict[str, bytes]  # What a reader needs to reach the pool by each.
    lease_seconds: Annotated[float, msgspec.Meta(gt=0)]
    require_rdma: bool
    checksums: bool


class Fetch(_Message, frozen=True):
    """Asks a two-sided transport for blocks, by their places in the lease: no others exist."""

    transport: str
    first: _Index
    count: _Count
    details: bytes = b""


class Checksum(_Message, frozen=True):
    first: _Index
    count: _Count


class Digest(_Message, frozen=True):
    value: bytes


class Confirm(_Message, frozen=True):
    pass


class Renew(_Message, frozen=True):
    engine_id: str
    lease: str


class Release(_Message, frozen=True):
    engine_id: str
    lease: str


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


Message = Claim | Grant | Fetch | Checksum | Digest | Confirm | Renew | Release | Ok | Refusal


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
        message: Message = msgspec.msgpack.decode(packed, type=Message)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise TransferFailed(f"malformed control message: {str(error)[:200]}") from None
    return message
