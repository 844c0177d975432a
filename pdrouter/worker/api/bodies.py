"""The request bodies that the worker reads, and the limits on their fields."""

import math
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from pdrouter.worker.engine.grammar import Form, Schema
from pdrouter.worker.errors import ApiError

MAX_CHOICES = 128  # Prompts times n.
MAX_TOOLS = 1024
Length = Annotated[int, Meta(ge=1, le=1 << 40)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]
Name = Annotated[str, Meta(min_length=1, max_length=256)]
Bias = Annotated[float, Meta(ge=-100, le=100)]

# An escaped backslash, a pair of surrogates, or (in the group) a surrogate alone.
ESCAPES = re.compile(rb"(?i)\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f][0-9a-f]{2})")

# Fields that would change the answer, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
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
    name: str | None = None  # Of a `tool_reference`, which a search among deferred tools returns.


class CalledFunction(Struct):
    name: Name
    arguments: str = ""


class ToolCall(Struct):
    function: CalledFunction
    id: str = ""
    type: str = "function"


class Message(Struct):
    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Struct):
    name: Name
    description: str | None = None
    parameters: Schema | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class JsonSchema(Struct):
    schema: Schema


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("`json_schema` is required")


class Reasoning(Struct):
    """What a request has under `reasoning` or `thinking`."""

    effort: str | None = None
    type: str | None = None


class Body(Struct, kw_only=True):
    """The fields that shape a prompt. /tokenize reads these alone."""

    prompt: str | list[Any] | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    thinking: Reasoning | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def template_variables(self) -> dict[str, Any]:
        asked = self.reasoning or self.thinking
        own: dict[str, Any] = {"enable_thinking": asked.type != "disabled"} if asked else {}
        if effort := self.reasoning_effort or (asked and asked.effort):
            own = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return own | self.chat_template_kwargs

    @property
    def prompt_ids(self) -> list[Any] | None:
        """Token ids that stand in for the messages."""
        return None


class Tokens(Struct):
    tokens: list[int]


class ReusedPrompt(Struct):
    prompt_token_ids: Annotated[list[int], Meta(min_length=1)] | None = None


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
    response_format: ResponseFormat | None = None

    @property
    def form(self) -> Form | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        return Form(wanted.json_schema.schema if wanted.json_schema else {"type": "object"})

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
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    kv_transfer_params: ReusedPrompt | None = None

    def __post_init__(self) -> None:
        self.prompt = None
        if self.messages is None:
            raise ValueError("`messages` is required")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs: true`")
        if self.echo:
            raise ValueError("the built-in worker does not support `echo` in chat")
        if self.tool_choice not in ("none", "auto") and not self._forced:
            raise ValueError("`tool_choice` asks for a function that `tools` does not have")

    @property
    def _forced(self) -> dict[str, Schema]:
        """The parameters of the functions of which one must be called."""
        choice = self.tool_choice
        named = choice.function.name if isinstance(choice, Tool) else None
        return {
            function.name: (function.parameters or {"properties": {}}) | {"type": "object"}
            for function in (tool.function for tool in self.tools)
            if choice == "required" or function.name == named
        }

    @property
    def form(self) -> Form | None:
        if forced := self._forced:
            return Form(functions=forced, several_calls=self.parallel_tool_calls)
        return super().form

    @property
    def max_calls(self) -> float:
        """As in vLLM, a schema for the answer leaves no room for a call that is not demanded."""
        form = self.form
        if not self.tools or self.tool_choice == "none" or (form and not form.functions):
            return 0
        return math.inf if self.parallel_tool_calls else 1

    @property
    def prompt_ids(self) -> list[Any] | None:
        return self.kv_transfer_params.prompt_token_ids if self.kv_transfer_params else None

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
        if self.tools:
            raise ValueError("`tools` are for chat")
        if self.echo and self.logprobs is not None:
            raise ValueError("the built-in worker does not support `echo` with `logprobs`")

    @property
    def token_limit(self) -> int:
        return self.max_tokens or 16

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


BodyT = TypeVar("BodyT", bound=Struct)


def decode_fields(data: bytes) -> dict[str, Any]:
    """A body's fields. A null means the same as leaving the field out."""
    try:
        fields = _decode(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not a JSON object: {error}") from None
    return {name: value for name, value in fields.items() if value is not None}


def _decode(data: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except msgspec.DecodeError:
        # JavaScript can cut a tool's result inside a character, and every later turn repeats it.
        mended = ESCAPES.sub(lambda found: rb"\ufffd" if found[1] else found[0], data)
        fields = msgspec.json.decode(mended, type=dict[str, Any])
        if "prompt" in fields:  # It is taken exactly as it is written, or not at all.
            raise
        return fields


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
