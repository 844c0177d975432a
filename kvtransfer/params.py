"""vLLM's `kv_transfer_params` in pull mode, to and from handles. It needs no vLLM or torch."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvtransfer.errors import BadHandle
from kvtransfer.format import MAX_RANKS
from kvtransfer.handle import Handle


@dataclass(frozen=True)
class RemoteKv:
    """Where a prompt's KV waits: one handle for each tensor-parallel rank of the sender."""

    handles: tuple[Handle, ...]
    lease_seconds: float
    cached_tokens: int | None = None  # What the sender found in its prefix cache.


class _Rank(Struct):
    remote_engine_id: str
    remote_request_id: str  # The lease.
    remote_host: str
    remote_port: int
    remote_block_ids: Annotated[list[list[int]], Meta(min_length=1)]  # For each cache group.
    remote_num_tokens: int
    remote_first_tokens: tuple[int, ...] = ()


class _Params(_Rank, kw_only=True):
    remote_lease_seconds: Annotated[float, Meta(gt=0)]
    remote_other_ranks: Annotated[list[_Rank], Meta(max_length=MAX_RANKS - 1)] = []
    remote_prefill_cached_tokens: Annotated[int, Meta(ge=0, le=1 << 32)] | None = None


def write_params(remote: RemoteKv) -> dict[str, Any]:
    first, *others = map(_fields_of, remote.handles)
    params = {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "transfer_mode": "pull",
        "tp_size": len(remote.handles),
        "dcp_size": 1,
        "pp_size": 1,
        **first,
        "remote_blocks_expiry_time": None,
        "remote_other_ranks": others,
        "remote_lease_seconds": remote.lease_seconds,
    }
    if remote.cached_tokens is not None:
        params["remote_prefill_cached_tokens"] = remote.cached_tokens
    return params


def read_params(params: object) -> RemoteKv:
    try:
        found = msgspec.convert(params, _Params)
    except msgspec.ValidationError as error:
        raise BadHandle(
            f"{error}. Run the same connector on both servers, and pass its handle on unchanged"
        ) from None
    handles = tuple(map(_handle_of, (found, *found.remote_other_ranks)))
    return RemoteKv(handles, found.remote_lease_seconds, found.remote_prefill_cached_tokens)


def _handle_of(rank: _Rank) -> Handle:
    return Handle(
        engine_id=rank.remote_engine_id,
        host=rank.remote_host,
        port=rank.remote_port,
        lease=rank.remote_request_id,
        block_ids=tuple(block for group in rank.remote_block_ids for block in group),
        num_tokens=rank.remote_num_tokens,
        group_sizes=tuple(map(len, rank.remote_block_ids)),
        first_tokens=rank.remote_first_tokens,
    )


def _fields_of(handle: Handle) -> dict[str, Any]:
    fields = {
        "remote_engine_id": handle.engine_id,
        "remote_request_id": handle.lease,
        "remote_host": handle.host,
        "remote_port": handle.port,
        "remote_block_ids": [list(group) for group in handle.groups],
        "remote_num_tokens": handle.num_tokens,
    }
    if handle.first_tokens:
        fields["remote_first_tokens"] = list(handle.first_tokens)
    return fields
