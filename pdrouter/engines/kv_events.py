"""Reads the batches of KV events that vLLM and SGLang publish.

A batch is msgpack: `[time, events, rank]`. An event is a map with a `type`. One event can hold a
whole prompt, so the reader yields None wherever its caller may pause, and cuts a long event into
short ones. Between two pauses it reads a bounded number of bytes, and across a pause it keeps
only numbers and text, so no shape of batch can hold the caller up or fill its memory.
"""

import contextlib
import io
import re
from array import array
from collections.abc import Callable, Generator, Iterator
from itertools import groupby, islice
from typing import Any

import msgpack
import xxhash
from msgspec import Struct

BYTES_A_READ = 16 * 1024
MAX_STEP_BYTES = 256 * 1024
ITEMS_A_STEP = 2048
BLOCKS_A_PIECE = 64
MAX_FIELDS = 256
MAX_LIST_ITEMS = 1 << 21
GPU, CPU, STORAGE = range(3)
# Other kinds of layer keep a window or a state, so their blocks say little about a prefix.
FULL_ATTENTION = (None, "full_attention", "mla_attention", "sink_full_attention")
SHORT_FIELDS: dict[str, type | tuple[type, ...]] = {
    "type": str,
    "parent_block_hash": (int, bytes),
    "block_size": int,
    "medium": str,
    "lora_name": str,
    "cache_salt": str,
    "group_idx": int,
    "kv_cache_spec_kind": str,
    "locality": str,
    "ownership": str,
}
SINGLE_REMOVAL = re.compile(rb"[\x82-\x8f]\xa4type\xacBlockRemoved\xacblock_hashes\x91")
NO_KEYS, OTHER_KEYS = 0, 1

Fields = dict[str, Any]


class Stored(Struct, frozen=True, gc=False):
    """Consecutive blocks. An id is the engine's own hash, and means nothing elsewhere."""

    ids: list[int]
    parent: int | None
    tokens: bytes  # As `array("I")` packs them. Empty if the engine names the blocks only.
    block_size: int
    tier: int
    adapter: str | None = None
    salt: str | None = None
    opaque: frozenset[int] = frozenset()  # Those whose KV also depends on an image or the like.


class Removed(Struct, frozen=True, gc=False):
    ids: list[int]
    tier: int


class Cleared(Struct, frozen=True):
    pass


Event = Stored | Removed | Cleared


class Unreadable(Exception):
    pass


class _Metered(io.BytesIO):
    """msgpack builds a value in one go, at up to 64 times its size. This stops a large one."""

    left = MAX_STEP_BYTES

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.left -= len(data)
        if self.left < 0:
            raise ValueError
        return data


class Reader:
    """Of one publisher. A hybrid model reports each group of layers apart; one is followed."""

    def __init__(self) -> None:
        self._group: int | None = None
        self._saw_other_kinds = False

    @property
    def is_blind(self) -> bool:
        """Whether the engine has stored blocks, and none of a kind that can be followed."""
        return self._saw_other_kinds and self._group is None

    def read(self, payload: bytes) -> Iterator[Event | None]:
        """Raises only `Unreadable`, perhaps after some events."""
        metered = _Metered(payload)
        source = msgpack.Unpacker(
            metered,
            use_list=False,  # Tuples cost the garbage collector less.
            read_size=BYTES_A_READ,
            max_buffer_size=MAX_STEP_BYTES,
            max_array_len=MAX_FIELDS,  # A list is allocated as soon as its length is read.
        )
        try:
            for step in self._batch(source, payload):
                metered.left = MAX_STEP_BYTES
                yield step
        except (ValueError, TypeError, LookupError, msgpack.UnpackException):
            raise Unreadable from None  # The cause could quote a prompt.

    def _batch(self, source: Any, payload: bytes) -> Iterator[Event | None]:
        if source.read_array_header() < 2:
            raise ValueError
        source.skip()
        left = source.read_array_header()
        while left:
            if runs := _read_single_removals(source, payload, min(left, BLOCKS_A_PIECE)):
                for fields in runs:
                    left -= len(fields["block_hashes"])
                    yield from self._events(fields)
            else:
                left -= 1
                yield from self._events((yield from _read_event(source, payload)))
            yield None

    def _events(self, fields: Fields) -> Iterator[Event]:
        kind, group = fields["type"], fields.get("group_idx", 0)
        if kind == "AllBlocksCleared":
            yield Cleared()
        elif kind == "BlockRemoved" and group == self._group:
            ids, tier = fields["block_hashes"], _tier(fields)
            for start in range(0, len(ids), BLOCKS_A_PIECE):
                yield Removed(ids[start : start + BLOCKS_A_PIECE].tolist(), tier)
        elif kind == "BlockStored" and self._follows(group, fields):
            yield from _pieces(fields)

    def _follows(self, group: int, fields: Fields) -> bool:
        if fields.get("kv_cache_spec_kind") not in FULL_ATTENTION:
            self._saw_other_kinds = True
            return False
        if self._group is None and fields["token_ids"]:
            self._group = group
        return group == self._group


def _read_single_removals(source: Any, payload: bytes, most: int) -> list[Fields]:
    """vLLM sends an event for each block that it evicts, so these are most of all events."""
    events: list[Fields] = []
    while len(events) < most and SINGLE_REMOVAL.match(payload, source.tell()):
        events.append(source.unpack())
    runs = []
    for shared, alike in groupby(events, lambda event: event | {"block_hashes": None}):
        fields = {"block_hashes": _ids([event["block_hashes"][0] for event in alike])}
        for name in shared.keys() & SHORT_FIELDS:
            _keep(fields, name, shared[name])
        runs.append(fields)
    return runs


def _read_event(source: Any, payload: bytes) -> Generator[None, None, Fields]:
    fields: Fields = {}
    if (size := source.read_map_header()) > MAX_FIELDS:
        raise ValueError
    for _ in range(size):
        name = source.unpack()
        if name in SHORT_FIELDS:
            _keep(fields, name, source.unpack())
        elif not _is_array(payload[source.tell()]):
            source.skip()
        elif (length := source.read_array_header()) > MAX_LIST_ITEMS:
            raise ValueError
        elif name in LONG_FIELDS:
            if name == "extra_keys" and length:
                fields["first_keys"], length = _texts(source.unpack()), length - 1
            fields[name] = yield from _read_list(source, length, *LONG_FIELDS[name])
        else:
            for done in range(1, length + 1):
                source.skip()
                if done % BLOCKS_A_PIECE == 0:
                    yield None
    return fields


def _keep(fields: Fields, name: str, value: object) -> None:
    if isinstance(value, SHORT_FIELDS[name]):
        fields[name] = value
    elif value is not None:
        raise TypeError


def _is_array(lead: int) -> bool:
    return 0x90 <= lead <= 0x9F or lead in (0xDC, 0xDD)


def _read_list(
    source: Any, size: int, convert: Callable[[list[Any]], "array[int]"], step: int
) -> Generator[None, None, "array[int]"]:
    items = convert([])
    for start in range(0, size, step):
        if start:
            yield None
        items += convert(list(islice(source, min(step, size - start))))
        if len(items) < min(start + step, size):
            raise ValueError
    return items


def _tokens(items: list[Any]) -> "array[int]":
    with contextlib.suppress(TypeError, OverflowError):
        return array("I", items)
    # With speculative decoding, SGLang pairs each token with the next.
    firsts = (item[0] if isinstance(item, tuple) else item for item in items)
    return array("I", [token & 0xFFFFFFFF for token in firsts])


def _ids(items: list[Any]) -> "array[int]":
    with contextlib.suppress(TypeError, OverflowError):
        return array("Q", items)
    return array("Q", map(_id, items))


def _id(value: Any) -> int:
    """vLLM's hashes are unsigned or bytes, and SGLang's are signed."""
    return xxhash.xxh3_64_intdigest(value) if isinstance(value, bytes) else value & (1 << 64) - 1


def _texts(keys: Any) -> list[str | None]:
    """A block's extra keys. An adapter's name and a salt are bare text, and no other key is."""
    return [key if isinstance(key, str) else None for key in keys or ()]


def _key_codes(items: list[Any]) -> "array[int]":
    return array("q", [_key_code(_texts(keys)) if keys else NO_KEYS for keys in items])


def _key_code(keys: list[str | None]) -> int:
    return hash(keys[0]) if len(keys) == 1 and keys[0] else OTHER_KEYS


LONG_FIELDS: dict[str, tuple[Callable[[list[Any]], "array[int]"], int]] = {
    "token_ids": (_tokens, ITEMS_A_STEP),
    "block_hashes": (_ids, ITEMS_A_STEP // 2),
    "extra_keys": (_key_codes, ITEMS_A_STEP // 8),
}


def _tier(fields: Fields) -> int:
    medium = (fields.get("medium") or "GPU").upper()
    if fields.get("locality") == "REMOTE" or fields.get("ownership"):
        return STORAGE
    return GPU if medium == "GPU" else CPU if medium.startswith("CPU") else STORAGE


def _pieces(fields: Fields) -> Iterator[Stored]:
    ids, tokens, tier = fields["block_hashes"], fields["token_ids"], _tier(fields)
    size = fields.get("block_size", 0)
    if len(tokens) != len(ids) * size:  # Blocks were skipped, and nothing says which.
        tokens, size = tokens[:0], 0
    parent = None if (given := fields.get("parent_block_hash")) is None else _id(given)
    adapter, salt = fields.get("lora_name"), fields.get("cache_salt")
    first = fields.get("first_keys", [])
    if adapter and first[:1] == [adapter]:
        first = first[1:]
    if parent is None and len(first) == 1 and first[0]:  # vLLM's place for the salt.
        salt, first = first[0], []
    codes = fields.get("extra_keys", array("q"))
    codes.insert(0, OTHER_KEYS if first else NO_KEYS)
    plain = (NO_KEYS, _key_code([adapter]) if adapter else NO_KEYS)
    for start in range(0, len(ids), BLOCKS_A_PIECE):
        end = start + BLOCKS_A_PIECE
        piece = ids[start:end].tolist()
        coded = zip(piece, codes[start:end], strict=False)
        opaque = frozenset([block for block, code in coded if code not in plain])
        packed = tokens[start * size : end * size].tobytes()
        yield Stored(piece, parent, packed, size, tier, adapter, salt, opaque)
        parent = piece[-1]
