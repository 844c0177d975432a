"""The grammars for the rest of a JSON answer, judged by vLLM's own xgrammar."""

import json
import subprocess

from pdrouter.gateway.proxy.migration.grammar import json_from
from tests.real_vllm.servers import VLLM_PYTHON

POINT = {"properties": {"x": {"type": "number"}, "y": {"type": "integer"}}, "required": ["x"]}
SCHEMA = {
    "type": "object",
    "$defs": {"point": {"type": "object", **POINT}},
    "properties": {
        "name": {"type": "string"},
        "open": {"type": "boolean"},
        "colour": {"enum": ["red", "rose", 3]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "path": {"type": "array", "items": {"$ref": "#/$defs/point"}},
    },
    "required": ["name", "colour", "path"],
}
PATH = [{"x": 10.25, "y": 0}, {"x": 0.5}]
RIGHT = [
    {"name": "é: [a]", "open": True, "colour": "rose", "note": None, "path": PATH},
    {"name": "", "colour": 3, "note": "s", "path": []},
]
WRONG = [
    {"name": "é: [a]", "open": True, "colour": "rosy", "path": []},
    {"name": "é: [a]", "open": True, "colour": "rose", "note": None, "path": [*PATH, {"y": 1}]},
    {"name": "é: [a]", "open": True, "colour": "rose", "path": [{"x": 10.25, "y": 0.5}]},
    {"name": "", "colour": 3, "note": "s"},
]
JUDGE = """
import json, sys, xgrammar
from xgrammar.testing import _is_grammar_accept_string as accepts
tags, texts = json.load(sys.stdin)
grammars = [xgrammar.Grammar.from_structural_tag(json.dumps(tag)) for tag in tags]
json.dump([[text for text in texts if accepts(grammar, text)] for grammar in grammars], sys.stdout)
"""


def test_from_any_point_they_allow_just_the_right_documents_that_begin_so():
    right, wrong = ([json.dumps(d, ensure_ascii=False) for d in some] for some in (RIGHT, WRONG))
    starts = [text[:end] for text in right for end in range(1, len(text) + 1)]
    tags = [{"type": "structural_tag", "format": json_from(start, SCHEMA)} for start in starts]
    given = json.dumps([tags, right + wrong])
    allowed = subprocess.check_output([VLLM_PYTHON, "-c", JUDGE], input=given, text=True)
    assert json.loads(allowed) == [[t for t in right if t.startswith(start)] for start in starts]
