import math
from random import Random

import pytest

from pdrouter.worker.api.parser import Parser

TRICKY = r'{"a": {"b": "}</tool_call> \" \\"}}'


def call(arguments="{}", name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def parsed(pieces, in_reasoning, max_calls):
    parser, said = Parser(in_reasoning, max_calls), {}
    for number, piece in enumerate(pieces, 1):
        delta = parser.feed(piece, number == len(pieces))
        for each in delta.pop("tool_calls", ()):
            if "id" in each:
                said[each["index"]] = each["function"]["name"]
            said[each["index"]] += each["function"]["arguments"]
        for key, text in delta.items():
            said[key] = said.get(key, "") + text
    return said


@pytest.mark.parametrize(
    ("text", "in_reasoning", "max_calls", "said"),
    [
        ("a <b> c <", False, 1, {"content": "a <b> c <"}),
        ("\n<think>a < b</think>c", False, 0, {"reasoning": "a < b", "content": "c"}),
        ("a</think>b<think>", True, 0, {"reasoning": "a", "content": "b<think>"}),
        ("a</thi", True, 0, {"reasoning": "a</thi"}),
        (call(), True, 1, {"reasoning": call()}),
        (call(), False, 0, {"content": call()}),
        (f"Hm.{call(TRICKY)}", False, 1, {"content": "Hm.", 0: f"f{TRICKY}"}),
        (f"{call()}\n{call(name='g')}\n", False, math.inf, {0: "f{}", 1: "g{}"}),
        (f"{call()}\n{call(name='g')} so on", False, 1, {0: "f{}", "content": "so on"}),
        ('<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', False, 1, {0: 'f{"a": 1}'}),
        ("<tool_call>[]</tool_call>a", False, 1, {"content": "<tool_call>[]</tool_call>a"}),
        ('<tool_call>{"name": "f", "arguments": {"a', False, 1, {0: 'f{"a'}),
        ('<tool_call>{"name": "f", "arguments": {</tool_call>', False, 1, {0: "f{"}),
        ('"a"}}</tool_call>', False, 1, {"content": '"a"}}</tool_call>'}),
    ],
)
def test_the_parts_do_not_depend_on_where_tokens_divide(text, in_reasoning, max_calls, said):
    divisions = [[text], list(text)]
    for seed in range(10):
        cuts = sorted(Random(seed).choices(range(len(text)), k=4))
        divisions.append([text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
    for pieces in divisions:
        assert parsed(pieces, in_reasoning, max_calls) == said
