"""What all of vLLM's KV connectors share. Each has its own `kv_transfer_params`."""

import msgspec

from pdrouter.engines import vllm_load, wire
from pdrouter.engines.base import (
    CHUNKED_APIS,
    Api,
    Body,
    Dialect,
    Handoff,
    Load,
    Message,
    NoHandoff,
    Peer,
    value_of,
)
from pdrouter.engines.wire import Json

PARAMS = "kv_transfer_params"
PROMPT_IDS = "prompt_token_ids"
MAX_METRIC_LINES = 100_000  # Each costs time, however short. A rank has about 600.
MAX_HANDLE_BYTES = 1024 * 1024  # Over 100,000 blocks.
_Blocks = list[list[int]]

# vLLM refuses `min_tokens` above the limit, and `stream_options` without a stream. An id is
# for the answer, and too long for a lease's renewal.
_NOT_FOR_PREFILL = ("min_tokens", "stream_options", "request_id")
# Beam search runs many sequences, and `prompt_embeds` adds prompts to `prompt`.
_MANY_SEQUENCES = ("use_beam_search", "prompt_embeds")
# Codex always lists the first. vLLM's own search goes by the name `web_search_preview`.
_IDLE_TOOLS = ("web_search", "tool_search")
# Every field that `split_barred_by` reads of a chat or completions request.
_MAY_BAR_A_SPLIT = frozenset(
    {"n", "echo", "prompt_logprobs", "truncate_prompt_tokens", "truncation", *_MANY_SEQUENCES}
)


class Vllm(Dialect):
    health_path = "/health"
    load_path = "/metrics"
    max_load_bytes = 8 * 1024 * 1024  # A rank takes about 50 KB.
    streams_token_ids = True

    def split_barred_by(self, api: Api, body: Body) -> str | None:
        if api in CHUNKED_APIS and _MAY_BAR_A_SPLIT.isdisjoint(body):
            return None
        return (
            wire.beyond_one_sequence(api, body, _IDLE_TOOLS)
            or wire.first_set(body, *_MANY_SEQUENCES)
            or _scores_prompt(api, body)
            or _truncates_to_fit(body)
        )

    def whole(self, api: Api, body: Body, request_id: str, worker: Peer) -> Message:
        return Message(body, wire.headers(request_id, worker))

    def read_load(self, reply: bytes) -> dict[int, Load]:
        return vllm_load.read_load(reply) if reply.count(b"\n") <= MAX_METRIC_LINES else {}


def _scores_prompt(api: Api, body: Body) -> str | None:
    """To give the prompt's logprobs, the decode worker ignores remote KV and computes it again."""
    if value_of(body, "prompt_logprobs") is not None:
        return "prompt_logprobs"
    # Chat's `top_logprobs` defaults to 0, which with `echo` already asks for them.
    has_logprobs = api is Api.CHAT or value_of(body, "logprobs") is not None
    return "echo" if has_logprobs and wire.is_set(body, "echo") else None


def _truncates_to_fit(body: Body) -> str | None:
    """Where vLLM cuts such a prompt depends on the output limit, which differs between the legs."""
    keep = value_of(body, "truncate_prompt_tokens")
    if keep is not None and wire.count(keep) is None:
        return "truncate_prompt_tokens"
    return "truncation" if value_of(body, "truncation") == "auto" else None


def prefill_leg(handoff: Handoff, params: Json, request_id: str = "") -> Message:
    """The client's request, unstreamed and cut to one token. All that shapes the prompt stays."""
    body = handoff.body.copy()
    for key in _NOT_FOR_PREFILL:
        body.pop(key, None)
    body["stream"] = False
    if handoff.api is Api.RESPONSES:
        body |= {"max_output_tokens": 1, "store": False}
    else:
        body["max_tokens"] = 1
    if "max_completion_tokens" in body:
        body["max_completion_tokens"] = 1
    own = {"do_remote_decode": True, "do_remote_prefill": False, **params}
    body[PARAMS] = _beside_prompt_ids(body, own)
    return Message(body, wire.headers(request_id or handoff.request_id, handoff.prefill))


def ending_by_length(api: Api, leg: Message) -> Message:
    """For connectors that drop the blocks when the prefill's one token is an end token."""
    body = {key: value for key, value in leg.body.items() if key != "stop_token_ids"}
    # Messages has no `ignore_eos`; a minimum of one token bars the end token instead.
    body |= {"min_tokens": 1} if api is Api.MESSAGES else {"ignore_eos": True}
    return Message(body, leg.headers)


def decode_leg(handoff: Handoff, params: object) -> Message:
    if wire.first_set(handoff.body, "return_prompt_text"):  # Only rendering gives that text.
        params = _without_prompt_ids(params)
    body = {**handoff.body, PARAMS: _beside_prompt_ids(handoff.body, params)}
    return Message(body, wire.headers(handoff.request_id, handoff.decode))


def with_token_ids(leg: Message) -> Message:
    return Message({**leg.body, "return_token_ids": True}, leg.headers)


def asking_for_prompt_ids(handoff: Handoff, leg: Message) -> Message:
    """For a prefill whose reply the decode leg waits for. Only chat gives and takes them.

    A decode worker that renders the messages itself may get other tokens, as gpt-oss's template
    holds the server's own date.
    """
    return with_token_ids(leg) if handoff.api is Api.CHAT and PARAMS not in handoff.body else leg


def with_prompt_ids(chat: Body, ids: list[int]) -> Body:
    """They replace the messages, unless those hold media or the server does not allow it."""
    return chat | {PARAMS: {PROMPT_IDS: ids}}


def _beside_prompt_ids(body: Body, params: object) -> object:
    given = body.get(PARAMS)
    return params | given if isinstance(given, dict) and isinstance(params, dict) else params


def _without_prompt_ids(params: object) -> Json:
    assert isinstance(params, dict)
    return {key: value for key, value in params.items() if key != PROMPT_IDS}


def with_grammar(chat: Body, grammar: Json) -> Body:
    """A structural tag's format, in place of any schema."""
    tag = msgspec.json.encode({"type": "structural_tag", "format": grammar}).decode()
    kept = {key: value for key, value in chat.items() if key != "response_format"}
    return kept | {"structured_outputs": {"structural_tag": tag}}


def awaiting_kv(params: Json) -> Json:
    return {"do_remote_decode": False, "do_remote_prefill": True, **params}


def refused_leg(handoff: Handoff, handle: object) -> tuple[Api, Message]:
    """A request for a model that nobody serves.

    The prefill worker has no route that frees blocks, but a decode worker that refuses a request
    tells it to, and moves no KV.
    """
    body: Body = {
        "model": f"pdrouter-release-{handoff.nonce:016x}",
        "prompt": "release",
        "max_tokens": 1,
        PARAMS: _without_prompt_ids(handle),
    }
    return Api.COMPLETIONS, Message(body, wire.headers(handoff.request_id, handoff.decode))


def read_params(objects: list[wire.Reply], required: tuple[str, ...]) -> Json:
    """The prefill's `kv_transfer_params` and its prompt's ids, if they are safe to pass on.

    vLLM checks none of this over HTTP: a handle with no blocks fails an assertion in the decode
    worker's scheduler, which stops the server.
    """
    handle = wire.NULL
    for found in objects:
        if (handle := found.kv_transfer_params) != wire.NULL:
            break
    if len(handle) > MAX_HANDLE_BYTES:
        raise NoHandoff(f"the prefill worker's {PARAMS} are over {MAX_HANDLE_BYTES} bytes")
    try:
        params = msgspec.json.decode(handle)
    except (ValueError, RecursionError):
        params = None
    if not (isinstance(params, dict) and params):
        raise NoHandoff(
            f"the prefill worker's reply has no {PARAMS}. Start it with --kv-transfer-config, "
            "and name the same connector in the fleet"
        )
    if params.get("do_remote_prefill") is not True or params.get("do_remote_decode"):
        raise NoHandoff(f"the prefill worker's {PARAMS} are not addressed to a decode worker")
    if not _holds_blocks(params.get("remote_block_ids")):
        raise NoHandoff(f"the prefill worker's {PARAMS} name no KV blocks")
    values = list(map(params.get, required))
    if None in values or "" in values:
        missing = [key for key in required if params.get(key) in (None, "")]
        raise NoHandoff(
            f"the prefill worker's {PARAMS} lack {', '.join(missing)}. "
            "Check that the fleet names the connector that it runs"
        )
    ids = objects[0].prompt_token_ids  # Never decoded, as there may be a million.
    return params if ids == wire.NULL else params | {PROMPT_IDS: ids}


def _holds_blocks(groups: object) -> bool:
    """One list of ids for each KV cache group, or a flat list from a server with only one."""
    if not (isinstance(groups, list) and groups):
        return False
    try:
        return any(msgspec.convert(groups if type(groups[0]) is list else [groups], _Blocks))
    except msgspec.ValidationError:
        return False
