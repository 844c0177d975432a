"""SGLang: both legs get the same request at once, and meet in a room on the prefill worker."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

import msgspec

from pdrouter.engines import wire
from pdrouter.engines.base import (
    GENERATING_APIS,
    LOOKUP_APIS,
    Abilities,
    Api,
    Body,
    Dialect,
    Handoff,
    Load,
    Message,
    Peer,
    PrefillReply,
)

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 32)]

# A session lives on one worker. The others ask for rows that the prefill computes and keeps.
_NEED_ONE_WORKER = ("session_params", "return_routed_experts", "return_hidden_states")


class _RankLoad(msgspec.Struct):
    num_running_reqs: _Count
    num_waiting_reqs: _Count  # Includes those that wait for the other leg.
    token_usage: Annotated[float, msgspec.Meta(ge=0)]
    dp_rank: _Count | None = None
    num_unreceived_reqs: _Count = 0  # Accepted while the scheduler is inside a forward pass.
    max_total_num_tokens: _Count = 0


class _Loads(msgspec.Struct):
    loads: list[_RankLoad]
    process_start_time: float | None = None


class Sglang(Dialect):
    abilities = Abilities(
        whole_in_any_role=False,
        both_can_split=False,
        legs_together=True,
        lease_seconds=300.0,
        can_release=False,
        decode_reports_cached=True,
        takes_adapter_suffix=True,
    )
    health_path = "/ready"  # `/health` generates a token, and takes a second or more.
    version_path = "/server_info"
    load_path = "/v1/loads?include=core"
    max_load_bytes = 512 * 1024  # A rank takes under 1 KB.
    low_priority_first = False  # By default.
    salts_messages = False
    unsalted_apis = frozenset(Api) - GENERATING_APIS - LOOKUP_APIS
    no_cache_flag = "--disable-radix-cache"
    option_defaults: ClassVar[Mapping[str, str | int | None]] = {
        "bootstrap_host": None,
        "bootstrap_port": 8998,
    }

    def split_barred_by(self, api: Api, body: Body) -> str | None:
        if wire.is_set(body, "echo") and wire.is_set(body, "logprobs"):
            return "echo"  # The prompt's logprobs stay on the prefill worker.
        return wire.beyond_one_sequence(api, body) or wire.first_set(body, *_NEED_ONE_WORKER)

    def whole(self, api: Api, body: Body, request_id: str, worker: Peer) -> Message:
        if worker.rank is not None:
            body = {**body, "routed_dp_rank": worker.rank}
        return Message(body, wire.headers(request_id, worker))

    def prefill(self, handoff: Handoff) -> Message:
        # The prefill worker stops after one token by itself.
        body = handoff.body | _bootstrap(handoff)
        return self.whole(handoff.api, body, handoff.request_id, handoff.prefill)

    def read_prefill(self, handoff: Handoff, reply: bytes) -> PrefillReply:
        return PrefillReply(None, wire.cached_tokens(wire.read_reply(reply)))

    def decode(self, handoff: Handoff, handle: object) -> Message:
        body = handoff.body | _bootstrap(handoff)
        if handoff.prefill.rank is not None:
            body["disagg_prefill_dp_rank"] = handoff.prefill.rank
        return self.whole(handoff.api, body, handoff.request_id, handoff.decode)

    def read_load(self, reply: bytes) -> dict[int, Load]:
        try:
            report = msgspec.json.decode(reply, type=_Loads)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return {}
        return {
            load.dp_rank or 0: Load(
                running=load.num_running_reqs,
                waiting=load.num_waiting_reqs + load.num_unreceived_reqs,
                kv_usage=min(load.token_usage, 1.0),
                started=report.process_start_time,
                kv_tokens=load.max_total_num_tokens or None,
            )
            for load in report.loads
        }


# The transfer backend does not show on the wire, but workers pair only within one.
class SglangNixl(Sglang):
    name = "sglang/nixl"


class SglangMooncake(Sglang):
    name = "sglang/mooncake"


class SglangMori(Sglang):
    name = "sglang/mori"


def _bootstrap(handoff: Handoff) -> Body:
    source = handoff.prefill
    # By default a prefill server expects room % ranks to be the rank that serves the request.
    room = handoff.nonce % (2**63 // source.ranks) * source.ranks + (source.rank or 0)
    return {
        "bootstrap_host": wire.bracketed(wire.host_of(source, "bootstrap_host")),
        "bootstrap_port": int(source.options["bootstrap_port"]),
        "bootstrap_room": room,
    }
