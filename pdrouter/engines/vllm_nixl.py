"""vLLM's NIXL connectors. The NIXL backend (UCX or UCCL) does not show on the wire."""

from collections.abc import Mapping
from typing import ClassVar

from pdrouter.engines import vllm, wire
from pdrouter.engines.base import (
    Abilities,
    Api,
    Handoff,
    Message,
    NoHandoff,
    Options,
    Peer,
    PrefillReply,
)

_ADDRESS = ("remote_engine_id", "remote_request_id", "remote_host", "remote_port")
SHORT_ID_CHARS = 12
NONCE_CHARS = 4


class NixlPull(vllm.Vllm):
    """The prefill's reply names its blocks, and the decode worker reads them."""

    name = "vllm/nixl"
    abilities = Abilities(
        whole_in_any_role=True,
        both_can_split=True,
        legs_together=False,
        lease_seconds=30.0,
        can_release=True,
    )

    def prefill(self, handoff: Handoff) -> Message:
        leg = vllm.prefill_leg(handoff, {}, _short_id(handoff))
        return vllm.asking_for_prompt_ids(handoff, leg)

    def read_prefill(self, handoff: Handoff, reply: bytes) -> PrefillReply:
        return PrefillReply(*_read(reply, "pull", "nixl-push"))

    def decode(self, handoff: Handoff, handle: object) -> Message:
        return vllm.decode_leg(handoff, handle)

    def release(self, handoff: Handoff, handle: object) -> tuple[Api, Message]:
        return vllm.refused_leg(handoff, handle)


class NixlPush(vllm.Vllm):
    """The decode worker offers empty blocks, and the prefill worker writes into them."""

    name = "vllm/nixl-push"
    abilities = Abilities(
        whole_in_any_role=True,
        both_can_split=True,
        legs_together=True,
        lease_seconds=30.0,
        can_release=False,
    )
    option_defaults: ClassVar[Mapping[str, str | int | None]] = {
        "engine_id": None,
        "side_channel_host": None,
        "side_channel_port": 5600,
        "tp_size": 1,
        "pp_size": 1,
    }

    def missing_options(self, role: str, options: Options) -> list[str]:
        return [] if role == "decode" or options.get("engine_id") else ["engine_id"]

    def prefill(self, handoff: Handoff) -> Message:
        return _paired(handoff, handoff.prefill, vllm.prefill_leg(handoff, {}))

    def read_prefill(self, handoff: Handoff, reply: bytes) -> PrefillReply:
        params, cached = _read(reply, "push", "nixl")
        if params["remote_engine_id"] != _engine_id(handoff.prefill):
            raise NoHandoff(
                "the prefill worker's engine id is not the fleet's. Set the same engine_id in "
                "its --kv-transfer-config and in its options"
            )
        return PrefillReply(None, cached)

    def decode(self, handoff: Handoff, handle: object) -> Message:
        source = handoff.prefill
        params = {
            "remote_engine_id": _engine_id(source),
            "remote_request_id": _pair_id(handoff),
            "remote_host": wire.host_of(source, "side_channel_host"),
            "remote_port": int(source.options["side_channel_port"]) + (source.rank or 0),
            "tp_size": int(source.options["tp_size"]),
            "pp_size": int(source.options["pp_size"]),
        }
        return _paired(handoff, handoff.decode, vllm.decode_leg(handoff, vllm.awaiting_kv(params)))


def _read(reply: bytes, mode: str, other_connector: str) -> tuple[wire.Json, int | None]:
    objects = wire.read_reply(reply)
    params = vllm.read_params(objects, _ADDRESS)
    if params.get("transfer_mode", mode) != mode:
        raise NoHandoff(
            f"the prefill worker is not in NIXL's {mode} mode. Use the connector {other_connector}"
        )
    # Unlike the usage, this is there without --enable-prompt-tokens-details.
    cached = wire.count(params.get("remote_prefill_cached_tokens"))
    return params, wire.cached_tokens(objects) if cached is None else cached


def _short_id(handoff: Handoff) -> str:
    """A decode worker renews its leases in one message that lists the prefills' ids, and UCCL
    drops one of over 233 bytes. Ids differ most at their ends. vLLM adds a random suffix too."""
    if len(given := handoff.request_id) <= SHORT_ID_CHARS:
        return given
    return given[NONCE_CHARS - SHORT_ID_CHARS :] + f"{handoff.nonce:016x}"[-NONCE_CHARS:]


def _engine_id(peer: Peer) -> str:
    configured = str(peer.options["engine_id"])
    return configured if peer.rank is None else f"{configured}_dp{peer.rank}"


def _pair_id(handoff: Handoff) -> str:
    """Only this id pairs the legs. The nonce keeps one client from naming another's."""
    prefix = "resp_" if handoff.api is Api.RESPONSES else f"{handoff.request_id}-"
    # The gateway's own id for a response has the nonce in it too.
    return str(handoff.body.get("request_id") or f"{prefix}{handoff.nonce:016x}")


def _paired(handoff: Handoff, worker: Peer, leg: Message) -> Message:
    if handoff.api is Api.RESPONSES:  # That route takes its id from the body alone.
        return Message({**leg.body, "request_id": _pair_id(handoff)}, leg.headers)
    return Message(leg.body, wire.headers(_pair_id(handoff), worker))
