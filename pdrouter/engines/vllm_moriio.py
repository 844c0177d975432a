"""vLLM's MoRI-IO connector, for AMD GPUs. A server is a producer or a consumer, never both."""

from collections.abc import Mapping
from typing import ClassVar

from pdrouter.engines import vllm, wire
from pdrouter.engines.base import Abilities, Api, Handoff, Message, Peer, PrefillReply

_ADDRESS = (
    "transfer_id",
    "remote_engine_id",
    "remote_host",
    "remote_handshake_port",
    "remote_notify_port",
)


class MoriRead(vllm.Vllm):
    """The prefill's reply names its blocks and ports, and the decode worker reads them."""

    name = "vllm/moriio-read"
    abilities = Abilities(
        # In vLLM 0.32 a consumer takes every prompt for remote, and would decode from empty blocks.
        whole_in_any_role=False,
        both_can_split=False,
        legs_together=False,
        lease_seconds=60.0,
        can_release=True,
    )

    def prefill(self, handoff: Handoff) -> Message:
        leg = vllm.ending_by_length(handoff.api, vllm.prefill_leg(handoff, _transfer(handoff)))
        return vllm.asking_for_prompt_ids(handoff, leg)

    def read_prefill(self, handoff: Handoff, reply: bytes) -> PrefillReply:
        objects = wire.read_reply(reply)
        return PrefillReply(vllm.read_params(objects, _ADDRESS), wire.cached_tokens(objects))

    def decode(self, handoff: Handoff, handle: object) -> Message:
        return vllm.decode_leg(handoff, handle)

    def release(self, handoff: Handoff, handle: object) -> tuple[Api, Message]:
        return vllm.refused_leg(handoff, handle)


class MoriWrite(vllm.Vllm):
    """Each leg names the other's ports, and the prefill worker writes layer by layer."""

    name = "vllm/moriio"
    abilities = Abilities(
        whole_in_any_role=True,
        both_can_split=False,
        legs_together=True,
        lease_seconds=60.0,
        can_release=False,
    )
    option_defaults: ClassVar[Mapping[str, str | int | None]] = {
        "host_ip": None,
        "handshake_port": 6301,
        "notify_port": 61005,
        "tp_size": 1,
    }

    def prefill(self, handoff: Handoff) -> Message:
        leg = vllm.prefill_leg(handoff, _transfer(handoff) | _remote(handoff.decode))
        return vllm.ending_by_length(handoff.api, leg)

    def read_prefill(self, handoff: Handoff, reply: bytes) -> PrefillReply:
        objects = wire.read_reply(reply)
        vllm.read_params(objects, _ADDRESS)
        return PrefillReply(None, wire.cached_tokens(objects))

    def decode(self, handoff: Handoff, handle: object) -> Message:
        # Without a leader, a decode rank may leave it to another rank to notify the prefill.
        params = _transfer(handoff) | _remote(handoff.prefill) | {"is_request_leader": True}
        return vllm.decode_leg(handoff, vllm.awaiting_kv(params))


def _transfer(handoff: Handoff) -> wire.Json:
    # The connector indexes the last two keys even where it has no use for them.
    return {
        "transfer_id": f"tx-{handoff.nonce:016x}",
        "remote_engine_id": None,
        "remote_block_ids": None,
    }


def _remote(peer: Peer) -> wire.Json:
    """The connector adds each rank's offset to the ports itself."""
    return {
        "remote_host": wire.host_of(peer, "host_ip"),
        "remote_handshake_port": int(peer.options["handshake_port"]),
        "remote_notify_port": int(peer.options["notify_port"]),
        "remote_tp_size": int(peer.options["tp_size"]),
        "remote_dp_size": peer.ranks,
        "remote_dp_rank": peer.rank or 0,
    }
