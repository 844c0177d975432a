"""The fields that belong to the gateway and its workers, and never to a client.

An engine trusts them: they name the KV blocks to read and the address to read them from, and a
malformed one can stop the engine. They are removed whatever the dialect, since a fleet may mix
engines and a request is stripped before its worker is chosen.
"""

import msgspec

from pdrouter.engines.base import Body

_TRANSFER = frozenset({"kv_transfer_params", "ec_transfer_params"})
_BOOTSTRAP = frozenset({"bootstrap_host", "bootstrap_port", "bootstrap_room"})
_RANKS = frozenset({"routed_dp_rank", "disagg_prefill_dp_rank", "data_parallel_rank"})
# NIXL push pairs legs by request id, MoRI-IO reads a peer's address out of it, and SGLang aborts
# every request whose id starts with that of a client that left.
_IDS = frozenset({"request_id", "rid"})
_REQUEST_FIELDS = _TRANSFER | _BOOTSTRAP | _RANKS | _IDS

# Free-form objects from which an engine also takes such fields.
_NESTED = {
    # The second makes vLLM report reused blocks as stored again, so they would outlive eviction.
    "vllm_xargs": _TRANSFER | {"kv_cache_report_mode"},
    "custom_params": frozenset({"supernode_peer"}),
}
_SUSPECT = _REQUEST_FIELDS.union(_NESTED)

REPLY_FIELDS = _TRANSFER | _BOOTSTRAP


def strip(body: Body) -> Body:
    """A client's request without the fields that no client may set. Edits make a copy."""
    if _SUSPECT.isdisjoint(body):
        return body
    kept = {key: value for key, value in body.items() if key not in _REQUEST_FIELDS}
    for key in _NESTED.keys() & kept.keys():
        try:
            kept[key] = _without(kept[key], _NESTED[key])
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            # The engine's parser is more lenient, and could find a field that this one cannot.
            del kept[key]
    return kept


def _without(value: object, private: frozenset[str]) -> object:
    fields = value
    if isinstance(value, msgspec.Raw):
        try:
            fields = msgspec.json.decode(value, type=dict[str, msgspec.Raw])
        except msgspec.ValidationError:
            return value  # Not an object, so the engine refuses it.
    if not isinstance(fields, dict) or private.isdisjoint(fields):
        return value
    return {key: item for key, item in fields.items() if key not in private}
