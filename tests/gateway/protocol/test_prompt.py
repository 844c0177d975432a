"""A prompt is hashed and priced as the engine will see it."""

import base64
import json
from random import Random

import pytest

from pdrouter.engines.base import Api
from pdrouter.gateway.protocol import prompt
from pdrouter.gateway.protocol.request import parse, read_envelope
from pdrouter.translate import messages, responses

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
PICTURE = base64.b64encode(Random(0).randbytes(768 * 1024)).decode()
URL = f"data:image/png;base64,{PICTURE}"


def read(api, body, headers=None, **spelling):
    raw = json.dumps({"model": "m", **body}, **spelling).encode()
    return parse(api, read_envelope(headers or {}, False), raw, 128)


def hashes(api, body, **spelling):
    return read(api, body, **spelling).prefix_hashes


def conversation(seed, turns):
    """As Claude Code and Codex would send it after so many turns."""
    rng = Random(seed)

    def words():
        return " ".join(rng.choices(["héron", '"x"', "a\nb", "鷺", "🐦"], k=rng.randint(1, 300)))

    system, said, items = words(), [], []
    for turn in range(turns):
        ask, thought, reply, result, call = words(), words(), words(), words(), f"call_{turn}"
        said += [
            {"role": "user", "content": ask},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": thought, "signature": "s"},
                    {"type": "text", "text": reply},
                    {"type": "tool_use", "id": call, "name": "read", "input": {"path": ask}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": call, "content": result}],
            },
        ]
        items += [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": ask}]},
            {
                "type": "reasoning",
                "id": f"rs_{turns}",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": thought}],
            },
            {"role": "assistant", "content": [{"type": "output_text", "text": reply}]},
            {
                "type": "function_call",
                "call_id": call,
                "name": "read",
                "arguments": json.dumps({"path": ask}, ensure_ascii=False),
            },
            {"type": "function_call_output", "call_id": call, "output": result},
        ]
    said[-1]["content"][0]["cache_control"] = {"type": "ephemeral"}
    tool = {"name": "read", "description": "Reads."}
    as_messages = {
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={turns:05};"},
            {"type": "text", "text": system[:9]},
            {"type": "text", "text": system[9:], "cache_control": {"type": "ephemeral"}},
        ],
        "messages": said,
        "tools": [tool | {"input_schema": SCHEMA}],
        "max_tokens": 9,
    }
    tools = [tool | {"type": "function", "parameters": SCHEMA}]
    return as_messages, {"instructions": system, "input": items, "tools": tools}


@pytest.mark.parametrize("seed", range(5))
def test_one_conversation_has_the_same_hashes_in_every_api_and_spelling(seed):
    as_messages, as_responses = conversation(seed, 3)
    found = {
        hashes(Api.MESSAGES, as_messages),
        hashes(Api.MESSAGES, as_messages, ensure_ascii=False, indent=2),
        hashes(Api.MESSAGES, as_messages, indent=2000),  # So large that it is read in steps.
        hashes(Api.RESPONSES, as_responses),
        hashes(Api.CHAT, messages.to_chat(as_messages)),
        hashes(Api.CHAT, responses.to_chat(as_responses)),
    }
    assert len(found) == 1


@pytest.mark.parametrize(("api", "form"), [(Api.MESSAGES, 0), (Api.RESPONSES, 1)])
def test_a_turn_extends_the_one_before_it(api, form):
    first, second = (hashes(api, conversation(1, turns)[form]) for turns in (2, 3))
    assert second[: len(first)] == first != second
    assert hashes(api, conversation(2, 2)[form])[-1] not in second


def test_plain_chat_is_hashed_as_any_other():
    texts = [("system", "x-anthropic-billing-header: 1"), ("user", "é" * 900), ("assistant", "")]
    plain = [{"role": role, "content": text} for role, text in texts]
    parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in texts]
    assert hashes(Api.CHAT, {"messages": plain}) == hashes(Api.CHAT, {"messages": parts})
    assert hashes(Api.CHAT, {"messages": plain}) == hashes(Api.RESPONSES, {"input": "é" * 900})


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_an_image_is_hashed_alike_in_every_api_and_by_its_bytes():
    def as_chat(url):
        part = {"type": "image_url", "image_url": {"url": url}}
        return hashes(Api.CHAT, {"messages": user(part)})

    source = {"type": "base64", "media_type": "image/png", "data": PICTURE}
    assert (
        as_chat(URL)
        == hashes(Api.MESSAGES, {"messages": user({"type": "image", "source": source})})
        == hashes(Api.RESPONSES, {"input": user({"type": "input_image", "image_url": URL})})
    )
    assert set(as_chat(URL)).isdisjoint(as_chat(URL[:-4] + "AAAA"))


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ("image", {"type": "image_url", "image_url": {"url": URL, "detail": "high"}}),
        ("image", {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}),
        ("image", {"type": "image_url", "image_url": None, "uuid": "seen-before"}),
        ("image", {"image_url": URL}),
        ("image", {"type": "image_embeds", "image_embeds": PICTURE}),
        ("image", {"type": "tool_result", "content": [{"type": "image", "source": {"data": URL}}]}),
        ("audio", {"type": "input_audio", "input_audio": {"data": PICTURE, "format": "wav"}}),
        ("audio", {"type": "audio_url", "audio_url": {"url": URL}}),
        ("video", {"type": "video_url", "video_url": {"url": URL}}),
        ("file", {"type": "file", "file": {"file_data": URL}}),
        ("file", {"type": "input_file", "file_data": URL}),
        ("file", {"type": "document", "source": {"type": "base64", "data": PICTURE}}),
    ],
    ids=lambda value: value if isinstance(value, str) else value.get("type"),
)
def test_media_is_priced_as_media(kind, part):
    assert hashes(Api.CHAT, {"messages": user(part)})[-1][1] == prompt.MEDIA_TOKENS[kind]


@pytest.mark.parametrize(
    "odd", [[{"role": "user", "content": 5}], [1, 2], [{}] * 20_000, user({"text": {"a": 1}})]
)
def test_a_prompt_of_no_known_shape_is_still_hashed(odd):
    assert hashes(Api.CHAT, {"messages": odd}) != hashes(Api.CHAT, {"messages": odd * 2})


@pytest.mark.parametrize(
    ("headers", "body", "session"),
    [
        ({b"x-claude-code-session-id": b"s"}, {"metadata": {"user_id": "u"}}, "s"),
        ({b"x-claude-code-session-id": b"s", b"x-claude-code-agent-id": b"a"}, {}, "a"),
        ({b"session-id": b"s", b"thread-id": b"t"}, {"prompt_cache_key": "k"}, "t"),
        ({b"session_id": b"s", b"x-tenant-id": b"t"}, {}, "s"),
        ({b"x-session-affinity": b"s"}, {}, "s"),
        ({}, {"session_id": "s", "prompt_cache_key": "k"}, "s"),
        ({}, {"prompt_cache_key": "k", "user": "u"}, "k"),
        ({}, {"metadata": {"user_id": "u"}}, "u"),
        ({}, {"metadata": [], "prompt_cache_key": 7, "user": "u"}, "u"),
        ({}, {"metadata": {"user_id": None}}, ""),
    ],
)
def test_the_narrowest_name_is_the_session(headers, body, session):
    assert read(Api.CHAT, body, headers).envelope.session == session


@pytest.mark.parametrize("api", [Api.CHAT, Api.COMPLETIONS, Api.RESPONSES, Api.MESSAGES])
@pytest.mark.parametrize("tier", ["flex", "auto"])
def test_flex_is_read_and_kept_from_the_api_that_lacks_it(api, tier):
    request = read(api, {"service_tier": tier})
    assert request.flex == (tier == "flex")
    assert ("service_tier" not in request.body) == (request.flex and api is Api.MESSAGES)
