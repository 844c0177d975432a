"""What the fields of a request mean for continuing its stream."""

from pdrouter.engines.base import CHUNKED_APIS, GENERATING_APIS, Api, Body, value_of
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.proxy.migration.answer import CannotContinue

DEFAULT_COMPLETION_TOKENS = 16
MAX_PROMPT_IDS = 500_000  # They come back in one event, which has a limit.
LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")
# A grammar never sees the prompt, so it would begin a second document.
GRAMMAR_FIELDS = (
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structural_tag",
    "json_schema",
    "regex",
    "ebnf",
)
UNCONTINUABLE_FIELDS = frozenset(
    {
        "background",
        "echo",
        "suffix",
        "previous_response_id",
        "prompt_embeds",
        "return_token_ids",
        "truncate_prompt_tokens",
        "use_beam_search",
    }
)
# These act on what the engine has generated, and a longer prompt hides that from them.
STATEFUL_FIELDS = (
    "presence_penalty",
    "frequency_penalty",
    "include_stop_str_in_output",
    "bad_words",
    "repetition_detection",
    "logits_processors",
    "custom_logit_processor",
)


def obstacle(request: ClientRequest) -> str | None:
    """Why no stream of this request can be continued, whatever was sent."""
    if request.api not in GENERATING_APIS:
        return f"{request.api} has no way to continue an answer"
    if request.sequences != 1:
        return "it has several choices"
    for name in UNCONTINUABLE_FIELDS.intersection(request.body):
        if value_of(request.body, name):
            return f"it sets `{name}`"
    return None


def needs_token_ids(request: ClientRequest) -> bool:
    """Whether to ask for them on the gateway's own behalf."""
    hashes = request.prefix_hashes
    return (
        request.streamed
        and request.api in CHUNKED_APIS
        and obstacle(request) is None
        and not (hashes and hashes[-1][1] > MAX_PROMPT_IDS)
    )


def has_grammar(body: Body) -> bool:
    """Whether one rules all that follows the reasoning."""
    return (
        value_of(body, "response_format") not in (None, {"type": "text"})
        or value_of(body, "tool_choice") not in (None, "none", "auto")
        or any(value_of(body, name) for name in GRAMMAR_FIELDS)
    )


def is_greedy(body: Body) -> bool:
    return value_of(body, "temperature") == 0 or value_of(body, "top_k") == 1


def hides_reasoning(body: Body) -> bool:
    return "include_reasoning" in body and value_of(body, "include_reasoning") is False


def check_stateless(body: Body) -> None:
    names = [name for name in STATEFUL_FIELDS if value_of(body, name)]
    if value_of(body, "repetition_penalty") not in (None, 1):  # SGLang's leaves the prompt out.
        names.append("repetition_penalty")
    if value_of(body, "seed") is not None and not is_greedy(body):
        names.append("seed")
    if names:
        raise CannotContinue(f"it sets `{names[0]}`")


def limits_after(api: Api, body: Body, tokens: int) -> dict[str, int] | None:
    """The limits on output for the rest of the answer, or None if nothing is left."""
    limits: dict[str, int] = {}
    if api is Api.COMPLETIONS and "max_tokens" not in body:
        limits = {"max_tokens": DEFAULT_COMPLETION_TOKENS - tokens}
    for name in reversed(LIMIT_FIELDS):  # The first that is set wins, as it does in the engines.
        if isinstance(limit := value_of(body, name), int | float):
            limits = dict.fromkeys(body.keys() & LIMIT_FIELDS, int(limit) - tokens)
    if min(limits.values(), default=1) < 1:
        return None
    if isinstance(minimum := value_of(body, "min_tokens"), int):
        limits["min_tokens"] = max(0, minimum - tokens)
    return limits
