"""What vLLM and SGLang spell alike: headers, addresses, and the shape of requests and replies."""

import msgspec
from msgspec import Raw, Struct

from pdrouter.engines.base import Api, Body, NoHandoff, Peer, value_of
from pdrouter.http import sse

Json = dict[str, object]

MAX_REPLY_LINES = 8192  # A prefill's stream has one token, and a comment now and then.
NULL = Raw(b"null")
# The client runs these tools. The engine runs any other itself, and then generates again.
_CLIENT_TOOLS = ("function", "custom", "namespace")


class _Tool(Struct, gc=False):
    type: str = ""


class _Details(Struct, gc=False):
    cached_tokens: Raw = NULL


class _Usage(Struct, gc=False):
    prompt_tokens_details: _Details | None = None  # Chat and completions.
    input_tokens_details: _Details | None = None  # Responses.
    cache_read_input_tokens: Raw = NULL  # Messages.


class _Answer(Struct, gc=False):
    usage: _Usage | None = None


class Reply(_Answer, gc=False):
    """All that is read of a prefill's reply, or of one event of it. The decoder skips the rest."""

    error: Raw = NULL
    kv_transfer_params: Raw = NULL
    prompt_token_ids: Raw = NULL
    message: _Answer | str | None = None
    response: _Answer | None = None
    object: str | None = None
    type: str | None = None


_TOOLS = msgspec.json.Decoder(list[_Tool] | None)
_REPLY = msgspec.json.Decoder(Reply)


def headers(request_id: str, worker: Peer) -> dict[str, str]:
    # MoRI-IO takes a peer's address from an id that holds `___prefill_addr_...___decode_addr_`.
    sent = {"x-request-id": request_id.replace("_addr_", "-addr-")}
    if worker.rank is not None:
        sent["x-data-parallel-rank"] = str(worker.rank)
    return sent


def host_of(peer: Peer, option: str) -> str:
    """The address that other workers use for this one: the option if given, or its URL's."""
    return str(peer.options.get(option) or peer.host).strip("[]")


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def is_set(body: Body, key: str) -> bool:
    """Whether a switch may be on. Engines also take "true" and 1, so anything unusual counts."""
    return value_of(body, key) not in (None, False)


def first_set(body: Body, *keys: str) -> str | None:
    return next((key for key in keys if key in body and is_set(body, key)), None)


def beyond_one_sequence(api: Api, body: Body, idle_tools: tuple[str, ...] = ()) -> str | None:
    """A field that makes the engine run more than one sequence, or read state of its own.

    `idle_tools` are hosted tools that this engine never runs.
    """
    if value_of(body, "n") not in (None, 1):
        return "n"
    if api is not Api.RESPONSES:
        return None
    if field := first_set(body, "previous_response_id", "background"):
        return field
    given = body.get("tools", NULL)
    try:
        tools = _TOOLS.decode(given if isinstance(given, Raw) else msgspec.json.encode(given))
    except (ValueError, RecursionError):
        return "tools"
    harmless = _CLIENT_TOOLS + idle_tools
    return None if all(tool.type in harmless for tool in tools or ()) else "tools"


def dig(value: object, *path: str) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def count(value: object) -> int | None:
    return value if type(value) is int and value >= 0 else None


def read_reply(reply: bytes) -> list[Reply]:
    """The objects of a prefill's 200 reply: one, or one for each event of a stream."""
    try:
        objects = list(map(_REPLY.decode, _documents(reply)))
    except (ValueError, RecursionError):
        objects = []
    if not objects:
        raise NoHandoff("the prefill worker's reply is neither a JSON object nor an event stream")
    if any(map(_is_error, objects)):
        raise NoHandoff("the prefill worker reported an error after it had answered 200")
    return objects


def cached_tokens(objects: list[Reply]) -> int | None:
    """How much of the prompt the worker already held, if it was started so as to tell."""
    for found in reversed(objects):
        for answer in (found, found.response, found.message):
            if isinstance(answer, _Answer) and (usage := answer.usage):
                details = usage.prompt_tokens_details or usage.input_tokens_details
                tokens = bytes(details.cached_tokens if details else usage.cache_read_input_tokens)
                if len(tokens) < 10 and tokens.isdigit():
                    return int(tokens)
    return None


def _documents(reply: bytes) -> list[bytes]:
    if reply.lstrip()[:1] == b"{":
        return [reply]
    if reply.count(b"\n") + reply.count(b"\r") > MAX_REPLY_LINES:
        raise NoHandoff(f"the prefill worker's reply has over {MAX_REPLY_LINES} lines")
    events = map(sse.split_event, sse.EventSplitter().feed(reply + b"\n\n"))
    return [data for _, data in events if data and data != b"[DONE]"]


def _is_error(found: Reply) -> bool:
    return (
        found.error != NULL or found.object == "error" or found.type in ("error", "response.failed")
    )
