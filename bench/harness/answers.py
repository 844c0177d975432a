"""Each kind of streamed answer, byte for byte as vLLM writes it, and the request that asks for it.

An `Answer` is built twice for a call: as the worker sends it, and as the client must get it. The
first has token ids if the router asked for them, and the fields of a handoff.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

# Their number is prime, so a token that is lost, repeated or moved shows.
WORDS = tuple(b" w%d" % number for number in range(1009))
# In JSON, about three tokens in eight hold a quotation mark, which the event escapes.
_AROUND_WORDS = {1: rb"\":", 2: rb" \"", 7: rb"\", \""}
JSON_WORDS = tuple(_AROUND_WORDS.get(at % 8, word) for at, word in enumerate(WORDS))
IDS = tuple(number * 7919 % 150_000 for number in range(len(WORDS)))
REASONED_SHARE = 0.8


class Asked(NamedTuple):
    name: bytes
    prompt_tokens: int
    tokens: int
    ids: bool = False
    handoff: bytes = b""  # Fields that no client may see.


class Answer(NamedTuple):
    opening: list[bytes]
    token: Callable[[int], bytes]  # From 1.
    ending: Callable[[], list[bytes]]


class Kind(NamedTuple):
    path: bytes
    body: bytes  # With places for the limit and the prompt.
    answer: Callable[[Asked], Answer]


_CHAT_BODY = (
    b'{"model":"mock","stream":true,"stream_options":{"include_usage":true},"max_tokens":%%d,%b'
    b'"messages":[{"role":"user","content":"%%b"}]}'
)
_SCHEMA = b'{"type":"object","additionalProperties":{"type":"string"}}'
_CHAT_PREFIX = (
    b'data: {"id":"chatcmpl-%b","object":"chat.completion.chunk","created":1700000000,'
    b'"model":"mock","choices":['
)
_ROLE = (
    b'{"index":0,"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null}],'
    b'"prompt_token_ids":%b,"prompt_text":null}\n\n'
)
_CHOICE = b'{"index":0,"delta":%b,"logprobs":null,"finish_reason":null,"token_ids":%b}]}\n\n'
_FINISH = (
    b'{"index":0,"delta":{"content":""},"logprobs":null,"finish_reason":"length",'
    b'"stop_reason":null,"token_ids":%b}]}\n\n'
)
_USAGE = (
    b'],"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d,'
    b'"prompt_tokens_details":{"cached_tokens":0}},"system_fingerprint":"mock"}\n\n'
)
_CONTENT = b'{"content":"%b"}'
_REASONING = b'{"reasoning":"%b"}'
_ARGUMENTS = b'{"content":null,"tool_calls":[{"index":0,"function":{"arguments":"%b"}}]}'
_CALL = (
    b'{"content":null,"tool_calls":[{"id":"chatcmpl-tool-0","type":"function","index":0,'
    b'"function":{"name":"write"}}]}'
)


@cache
def prompt_ids(count: int) -> bytes:
    return b",".join([b"%d" % IDS[at % len(IDS)] for at in range(count)])


@cache
def _choices(delta: bytes, is_json: bool, ids: bool) -> list[bytes]:
    words = JSON_WORDS if is_json else WORDS
    return [
        _CHOICE % (delta % word, b"[%d]" % token_id if ids else b"null")
        for word, token_id in zip(words, IDS, strict=True)
    ]


def _chat(fields: bytes, delta: bytes, is_json: bool = False, reasons: bool = False) -> Kind:
    def answer(asked: Asked) -> Answer:
        prefix, ids = _CHAT_PREFIX % asked.name, asked.ids
        own, reasoning = _choices(delta, is_json, ids), _choices(_REASONING, False, ids)
        reasoned = int(asked.tokens * REASONED_SHARE) if reasons else 0
        prompt, tokens = asked.prompt_tokens, asked.tokens
        opening = [prefix + _ROLE % (b"[%b]" % prompt_ids(prompt) if ids else b"null")]
        if delta is _ARGUMENTS:
            opening.append(prefix + _CHOICE % (_CALL, b"[1]" if ids else b"null"))
        return Answer(
            opening,
            lambda number: prefix + (own if number > reasoned else reasoning)[number % len(own)],
            lambda: [
                prefix + _FINISH % (b"[2]" if ids else b"null"),
                prefix + _USAGE % (prompt, prompt + tokens, tokens),
                b"data: [DONE]\n\n",
            ],
        )

    return Kind(b"/v1/chat/completions", _CHAT_BODY % fields, answer)


_RESPONSE = (
    b'"response":{"id":"resp_%b","created_at":1700000000,"incomplete_details":null,'
    b'"instructions":null,"metadata":null,"model":"mock","object":"response","output":[%b],'
    b'"parallel_tool_calls":true,"temperature":1.0,"tool_choice":"none","tools":[],"top_p":1.0,'
    b'"background":false,"max_output_tokens":%d,"max_tool_calls":null,"previous_response_id":null,'
    b'"prompt":null,"reasoning":null,"service_tier":"auto","status":"%b","text":null,'
    b'"top_logprobs":null,"truncation":"disabled","usage":%b,"user":null,"presence_penalty":0.0,'
    b'"frequency_penalty":0.0,%b"input_messages":null,"output_messages":null}'
)
_RESPONSE_USAGE = (
    b'{"input_tokens":%d,"input_tokens_details":{"cached_tokens":0},"output_tokens":%d,'
    b'"output_tokens_details":{"reasoning_tokens":0},"total_tokens":%d}'
)
_ITEM = (
    b'{"id":"msg_%b","content":[%b],"role":"assistant","status":"%b","type":"message","phase":null}'
)
_PART = b'{"annotations":[],"text":"%b","type":"output_text","logprobs":null}'
_RESPONSES_EVENT = b'event: response.%b\ndata: {%b,"sequence_number":%d,"type":"response.%b"}\n\n'


def _responses(asked: Asked) -> Answer:
    name, prompt, tokens = asked.name, asked.prompt_tokens, asked.tokens
    item_id = b'"item_id":"msg_%b"' % name
    place = b'"content_index":0,%b,"output_index":0' % item_id

    def numbered(first: int, *events: tuple[bytes, bytes]) -> list[bytes]:
        pairs = enumerate(events, first)
        return [_RESPONSES_EVENT % (kind, fields, at, kind) for at, (kind, fields) in pairs]

    def token(number: int) -> bytes:
        fields = b'"content_index":0,"delta":"%b",%b,"logprobs":[],"output_index":0'
        kind, word = b"output_text.delta", WORDS[number % len(WORDS)]
        return _RESPONSES_EVENT % (kind, fields % (word, item_id), number + 3, kind)

    def ending() -> list[bytes]:
        text = b"".join([WORDS[number % len(WORDS)] for number in range(1, tokens + 1)])
        item = _ITEM % (name, _PART % text, b"completed")
        usage = _RESPONSE_USAGE % (prompt, tokens, prompt + tokens)
        return numbered(
            tokens + 4,
            (b"output_text.done", b'%b,"logprobs":[],"text":"%b"' % (place, text)),
            (b"content_part.done", b'%b,"part":%b' % (place, _PART % text)),
            (b"output_item.done", b'"item":%b,"output_index":0' % item),
            (b"completed", _RESPONSE % (name, item, tokens, b"completed", usage, asked.handoff)),
        )

    begun = _RESPONSE % (name, b"", tokens, b"in_progress", b"null", asked.handoff)
    opening = numbered(
        0,
        (b"created", begun),
        (b"in_progress", begun),
        (b"output_item.added", b'"item":%b,"output_index":0' % _ITEM % (name, b"", b"in_progress")),
        (b"content_part.added", b'%b,"part":%b' % (place, _PART % b"")),
    )
    return Answer(opening, token, ending)


def _message_event(kind: bytes, fields: bytes) -> bytes:
    return b'event: %b\ndata: {"type":"%b"%b}\n\n' % (kind, kind, fields)


_TEXT_DELTAS = [
    _message_event(b"content_block_delta", b',"delta":{"type":"text_delta","text":"%b"},"index":0')
    % word
    for word in WORDS
]


def _messages(asked: Asked) -> Answer:
    start = (
        b',"message":{"id":"chatcmpl-%b","type":"message","role":"assistant","content":[],'
        b'"model":"mock","stop_reason":null,"stop_sequence":null,'
        b'"usage":{"input_tokens":%d,"output_tokens":0}}'
    ) % (asked.name, asked.prompt_tokens)
    stop = (
        b',"delta":{"stop_reason":"max_tokens","stop_sequence":null},"usage":{"input_tokens":%d,'
        b'"output_tokens":%d,"cache_creation_input_tokens":0,"cache_read_input_tokens":0}'
    ) % (asked.prompt_tokens, asked.tokens)
    block = b',"content_block":{"type":"text","text":""},"index":0'
    return Answer(
        [_message_event(b"message_start", start), _message_event(b"content_block_start", block)],
        lambda number: _TEXT_DELTAS[number % len(WORDS)],
        lambda: [
            _message_event(b"content_block_stop", b',"index":0'),
            _message_event(b"message_delta", stop),
            _message_event(b"message_stop", b""),
        ],
    )


KINDS = {
    "text": _chat(b"", _CONTENT),
    "reasoning": _chat(b'"reasoning_effort":"high",', _CONTENT, reasons=True),
    "tool-call": _chat(
        b'"tools":[{"type":"function","function":{"name":"write","parameters":%b}}],' % _SCHEMA,
        _ARGUMENTS,
        is_json=True,
    ),
    "json-schema": _chat(
        b'"response_format":{"type":"json_schema","json_schema":{"name":"a","schema":%b}},'
        % _SCHEMA,
        _CONTENT,
        is_json=True,
    ),
    "responses": Kind(
        b"/v1/responses",
        b'{"model":"mock","stream":true,"max_output_tokens":%d,'
        b'"input":[{"role":"user","content":"%b"}]}',
        _responses,
    ),
    "messages": Kind(
        b"/v1/messages",
        b'{"model":"mock","stream":true,"max_tokens":%d,'
        b'"messages":[{"role":"user","content":"%b"}]}',
        _messages,
    ),
}
