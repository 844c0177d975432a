"""The request bodies that the worker reads, and the limits on their fields."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from pdrouter.worker.errors import ApiError

MAX_CHOICES = 128  # Prompts times n.
Length = Annotated[int, Meta(ge=1, le=1 << 40)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]
Bias = Annotated[float, Meta(ge=-100, le=100)]

# Fields that would change the answer, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "modalities": (["text"],),
    "audio": (),
    "documents": ([],),
    "chat_template": (),
    "suffix": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Part(Struct):
    type: str
    text: str | None = None


class Message(Struct):
    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None


class Body(Struct, kw_only=True):
    """The fields that shape a prompt. /tokenize reads these alone."""

    prompt: str | list[Any] | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class GenerationBody(Body, kw_only=True):
    request_id: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Length | None = None
    min_tokens: Annotated[int, Meta(ge=0, le=1 << 40)] = 0
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=1 << 40)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=1024)] = {}
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=32)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    return_token_ids: bool = False
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None

    @property
    def token_limit(self) -> int | None:
        raise NotImplementedError

    @property
    def alternatives(self) -> int | None:
        raise NotImplementedError


class ChatBody(GenerationBody, kw_only=True):
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def __post_init__(self) -> None:
        self.prompt = None
        if self.messages is None:
            raise ValueError("`messages` is required")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs: true`")
        if self.echo:
            raise ValueError("the built-in worker does not support `echo` in chat")

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class CompletionBody(GenerationBody, kw_only=True):
    logprobs: Alternatives | None = None

    def __post_init__(self) -> None:
        self.messages = None
        if self.prompt is None:
            raise ValueError("`prompt` is required")
        if self.echo and self.logprobs is not None:
            raise ValueError("the built-in worker does not support `echo` with `logprobs`")

    @property
    def token_limit(self) -> int:
        return self.max_tokens or 16

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


BodyT = TypeVar("BodyT", bound=Body)


def decode_fields(data: bytes) -> dict[str, Any]:
    """A body's fields. A null means the same as leaving the field out."""
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not a JSON object: {error}") from None
    return {name: value for name, value in fields.items() if value is not None}


def read_body(fields: dict[str, Any], kind: type[BodyT]) -> BodyT:
    for name in sorted(fields.keys() & UNSUPPORTED.keys()):
        if fields[name] not in UNSUPPORTED[name]:
            raise ApiError(
                400,
                f"the built-in worker does not support this `{name}`. "
                "Leave it out, or serve the model with vLLM or SGLang.",
                name,
            )
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"invalid request: {error}") from None
