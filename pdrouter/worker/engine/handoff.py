"""vLLM's `kv_transfer_params` for NIXL in pull mode, to and from kvtransfer's handles."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvtransfer import BadHandle, Handle
from kvtransfer.pull_fields import PullFields, fields_of
from pdrouter.worker.engine.blocks import chain_hash, root_hash
from pdrouter.worker.engine.scheduler import Sequence
from pdrouter.worker.errors import ApiError

FIELD = "kv_transfer_params"


class Legs(Struct):
    do_remote_prefill: bool | None = None
    do_remote_decode: bool | None = None


class Remote(PullFields):
    remote_prefill_cached_tokens: Annotated[int, Meta(ge=0, le=1 << 32)] | None = None
    remote_lease_seconds: Annotated[float, Meta(gt=0)] = 30.0


@dataclass(slots=True)
class Ticket:
    """A handle that came with a request. Whoever sets `spent` pulls it or releases it."""

    handle: Handle
    cached_tokens: int | None
    lease_seconds: float
    spent: bool = False


def read_params(params: object) -> tuple[Ticket | None, bool]:
    """The KV that a request brings, and whether it asks for its own to be held."""
    if params is None:
        return None, False
    try:
        legs = msgspec.convert(params, Legs)
        ticket = _ticket(msgspec.convert(params, Remote)) if legs.do_remote_prefill else None
    except (msgspec.ValidationError, BadHandle) as error:
        raise ApiError(
            400,
            f"{FIELD} is malformed: {error}. Pass on the prefill worker's object unchanged.",
            FIELD,
        ) from None
    return ticket, bool(legs.do_remote_decode)


def _ticket(remote: Remote) -> Ticket:
    return Ticket(remote.handle(), remote.remote_prefill_cached_tokens, remote.remote_lease_seconds)


def write_params(handle: Handle, cached_tokens: int, lease_seconds: float) -> dict[str, Any]:
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        **fields_of(handle),
        "tp_size": 1,
        "dcp_size": 1,
        "pp_size": 1,
        "remote_blocks_expiry_time": None,
        "transfer_mode": "pull",
        "remote_prefill_cached_tokens": cached_tokens,
        "remote_lease_seconds": lease_seconds,
    }


def prompt_digest(sequence: Sequence) -> bytes:
    return chain_hash(root_hash(sequence.salt), sequence.tokens[: sequence.prompt_length])
