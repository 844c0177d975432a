"""What a request's `kv_transfer_params` ask of this worker."""

from dataclasses import dataclass

import msgspec

from kvtransfer import BadHandle, Handle
from kvtransfer.params import read_params
from pdrouter.worker.engine.blocks import chain_hash, root_hash
from pdrouter.worker.engine.scheduler import Sequence
from pdrouter.worker.errors import ApiError

FIELD = "kv_transfer_params"
VERSION_KEY = "remote_engine_version"


class Legs(msgspec.Struct):
    do_remote_prefill: bool | None = None
    do_remote_decode: bool | None = None
    engine_version: str | None = msgspec.field(default=None, name=VERSION_KEY)


@dataclass(slots=True)
class IncomingKv:
    """The remote KV that came with a request. Whoever sets `spent` pulls it or releases it."""

    handle: Handle
    cached_tokens: int | None
    lease_seconds: float
    engine_version: str | None
    spent: bool = False


def read_legs(params: object) -> tuple[IncomingKv | None, bool]:
    """The KV that a request brings, and whether it asks for its own to be held."""
    if params is None:
        return None, False
    try:
        legs = msgspec.convert(params, Legs)
        incoming = _incoming(params, legs.engine_version) if legs.do_remote_prefill else None
    except (msgspec.ValidationError, BadHandle) as error:
        raise ApiError(400, f"{FIELD} is malformed: {error}.", FIELD) from None
    return incoming, bool(legs.do_remote_decode)


def _incoming(params: object, engine_version: str | None) -> IncomingKv:
    remote = read_params(params)
    if len(remote.handles) > 1:
        raise BadHandle("it names several tensor-parallel ranks, and this worker has one")
    return IncomingKv(remote.handles[0], remote.cached_tokens, remote.lease_seconds, engine_version)


def prompt_digest(sequence: Sequence) -> bytes:
    return chain_hash(root_hash(sequence.salt), sequence.tokens[: sequence.prompt_length])
