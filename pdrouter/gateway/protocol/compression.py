"""Request bodies that come compressed, as Codex sends them."""

import zlib
from collections.abc import Callable, Iterator, Mapping

import zstandard

from pdrouter.gateway.protocol.errors import ApiError

PIECE_BYTES = 128 * 1024
MAX_WINDOW_BYTES = 8 * 1024 * 1024  # The most that RFC 9659 lets a sender use.
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def _inflate(body: bytes) -> Iterator[bytes]:
    inflater = zlib.decompressobj(GZIP_OR_ZLIB)
    for start in range(0, len(body), PIECE_BYTES):
        rest = body[start : start + PIECE_BYTES]
        while not inflater.eof and (piece := inflater.decompress(rest, PIECE_BYTES)):
            rest = inflater.unconsumed_tail
            yield piece
        if inflater.eof:
            return
        yield b""
    raise zlib.error("it is cut short")


def _unzstd(body: bytes) -> Iterator[bytes]:
    decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES)
    reader = decompressor.stream_reader(body, read_across_frames=True)
    while piece := reader.read(PIECE_BYTES):
        yield piece


DECODERS: Mapping[bytes, Callable[[bytes], Iterator[bytes]]] = {
    b"gzip": _inflate,
    b"x-gzip": _inflate,
    b"deflate": _inflate,
    b"zstd": _unzstd,
}


def decompress(encoding: bytes, body: bytes) -> Iterator[bytes]:
    """In pieces, so that the caller can stop at its limit. Raises ApiError."""
    try:
        yield from DECODERS[encoding](body)
    except (zlib.error, zstandard.ZstdError) as error:
        message = f"The body is not valid {encoding.decode()}: {error}."
        raise ApiError(400, "invalid_encoding", message) from None
