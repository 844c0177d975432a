"""The streams that are cut under real vLLM, and what each must then read as.

`test_continuing.py` runs them, and with `--record` keeps what the servers said. In `make test`,
`tests/gateway/proxy/test_recorded_cuts.py` runs them against that recording.
"""

import functools
import gzip
import json
import re
from typing import NamedTuple

from bench.harness.reading import read
from pdrouter.engines.base import Api
from tests.engines.recording import RECORDED
from tests.real_vllm.script import pattern, turn_for

MODELS = ("qwen3", "gpt-oss")
POINTS = 10
SAMPLED = 0.4  # Low enough to keep a model to its script.


def strings(*names):
    return {name: {"type": "string"} for name in names}


def object_of(properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


TOOLS = {
    "write": object_of(strings("path", "text")),
    "weather": object_of(strings("city") | {"days": {"type": "integer"}}),
}
FOODS = {"type": "array", "items": {"type": "string"}}
ANIMAL = object_of(strings("name") | {"legs": {"type": "integer"}, "foods": FOODS})
FUNCTIONS = [{"name": name, "description": name, "parameters": p} for name, p in TOOLS.items()]
CHAT_TOOLS = {"tools": [{"type": "function", "function": function} for function in FUNCTIONS]}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "animal", "schema": ANIMAL}}


class Kind(NamedTuple):
    api: Api
    question: str
    fields: dict
    goes_on_sampled: bool = True


KINDS = {
    "text": Kind(
        Api.CHAT, "Describe a heron.", {"chat_template_kwargs": {"enable_thinking": False}}
    ),
    "reasoning": Kind(Api.CHAT, "Is seven prime?", {}),
    # The engine holds text back, so its ids run ahead. Half a token is more than the models know.
    "stop-string": Kind(Api.CHAT, "Is seven prime?", {"stop": ["Never said"]}, False),
    "tools": Kind(Api.CHAT, "Write my list down.", CHAT_TOOLS),
    "forced-tool": Kind(Api.CHAT, "Will it rain?", CHAT_TOOLS | {"tool_choice": "required"}, False),
    "schema": Kind(Api.CHAT, "Name an animal.", {"response_format": SCHEMA}),
    "responses": Kind(
        Api.RESPONSES,
        "Write my list down.",
        {"tools": [{"type": "function", "strict": False, **function} for function in FUNCTIONS]},
    ),
    "messages": Kind(
        Api.MESSAGES,
        "Write my list down.",
        {"tools": [{"name": n, "description": n, "input_schema": p} for n, p in TOOLS.items()]},
    ),
}


def body_of(name, temperature):
    api, question, fields, _ = KINDS[name]
    messages = [
        {"role": "user", "content": "The models were trained with some words before the question."},
        {"role": "assistant", "content": "Ask."},
        {"role": "user", "content": question},
    ]
    own = {"messages": messages, "max_tokens": 200}
    if api is Api.RESPONSES:
        own = {"input": messages, "max_output_tokens": 200}
    elif api is Api.CHAT:
        own["stream_options"] = {"include_usage": True}
    return {"model": "tiny", "stream": True, "temperature": temperature, **own, **fields}


read_once = functools.cache(read)


def check(model, name, temperature, stream, undisturbed):
    """`undisturbed` is the greedy stream that the server gave with no gateway."""
    kind = KINDS[name]
    last = stream.rstrip().rpartition("\n")[2]
    # Only the chat route has grammars, and its Harmony parser cannot start inside the reasoning.
    in_harmony_reasoning = model == "gpt-oss" and name == "schema" and '"content":"{' not in stream
    if temperature and '"error"' in last and (in_harmony_reasoning or not kind.goes_on_sampled):
        assert "cannot be continued" in last
        return
    got, want = read(kind.api, stream.encode()), read_once(kind.api, undisturbed.encode())
    if temperature == 0 and kind.api is Api.CHAT:
        assert got == want
    turn = turn_for(kind.question, model == "gpt-oss")
    said = [got.reasoning.strip(), got.text.strip(), *(part for call in got.calls for part in call)]
    script = [turn.reasoning, turn.text, *(part for call in turn.calls for part in call)]
    assert len(said) == len(script), got
    assert all(map(re.fullmatch, map(pattern, script), said)), got
    assert got.finish == want.finish


def save(model, recording):
    text = json.dumps(recording, indent=0, ensure_ascii=False)
    (RECORDED / f"cuts-{model}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def load(model):
    return json.loads(gzip.decompress((RECORDED / f"cuts-{model}.json.gz").read_bytes()))
