"""The emulated worker's JSON, judged by the jsonschema library."""

from random import Random

import pytest
from jsonschema import Draft202012Validator

from pdrouter.worker.emulated.schemas import FORMATS, Compiler

TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}, "parent": {"$ref": "#"}},
    "required": ["kids"],
}
LIST = {
    "$ref": "#/$defs/a~1node",
    "$defs": {
        "a/node": {
            "properties": {"next": {"anyOf": [{"$ref": "#/$defs/a~1node"}, {"type": "null"}]}},
            "required": ["next"],
        }
    },
}
CODE = {"type": "string", "pattern": "^[0-9]+$"}


def assert_followed(schema):
    make = Compiler().compile(schema)
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    for seed in range(5):
        validator.validate(make(Random(seed)))


@pytest.mark.parametrize(
    "schema",
    [
        {},
        TREE,
        LIST,
        {"const": None},
        {"type": ["integer", "null"], "maximum": -500},
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.001},
        {"type": "integer", "multipleOf": 1.5, "minimum": 1},
        {"type": "integer", "minimum": -(2**53), "maximum": 2**53},
        {"type": "object", "additionalProperties": False},
        {"type": "object", "additionalProperties": {"type": "integer"}, "required": ["a"]},
        {"type": "object", "propertyNames": CODE},
        {"type": "object", "properties": {"code": CODE}},
        {"type": "array", "prefixItems": [{"type": "boolean"}], "items": False},
        {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True},
        {"oneOf": [CODE, {"type": "boolean"}]},
        {
            "allOf": [
                {"properties": {"a": {"minimum": 200}}, "required": ["a"]},
                {"properties": {"a": {"type": "integer"}, "b": {}}, "required": ["b"]},
            ]
        },
        *({"type": "string", "format": name} for name in FORMATS),
    ],
    ids=str,
)
def test_a_schema_is_followed(schema):
    assert_followed(schema)


def random_schema(random, depth=3):
    low = random.randint(0, 9)
    high = low + random.randint(0, 3)
    leaves = [
        {"type": "string", "minLength": low, "maxLength": high},
        {"type": "integer", "minimum": low - 5, "exclusiveMaximum": high - 4},
        {"type": "number", "exclusiveMinimum": low / 7, "maximum": (high + 1) / 7},
        {"enum": ["é", '"', 1.5, None]},
    ]
    if not depth:
        return random.choice(leaves)
    first, second = random_schema(random, depth - 1), random_schema(random, depth - 1)
    containers = [
        {"type": "array", "items": first, "minItems": low // 3, "maxItems": high},
        {"type": "object", "properties": {"a": first, "b": second}, "required": ["b"]},
        {"anyOf": [first, second]},
    ]
    return random.choice(containers)


def test_random_schemas_are_followed():
    for seed in range(60):
        assert_followed(random_schema(Random(seed)))


def nested(levels):
    return {"type": "array", "minItems": 1, "items": nested(levels - 1)} if levels else {}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (CODE, "`pattern`"),
        ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "contains itself"),
        ({"$ref": "https://example.com/schema"}, "names nothing"),
        ({"type": "text"}, "no type"),
        ({"type": "array", "minItems": "many"}, "minItems"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "bounds"),
        ({"type": "string", "minLength": 10**9}, "65536"),
        ({"type": "array", "minItems": 300, "items": {"type": "array", "minItems": 300}}, "65536"),
        (nested(40), "32 levels"),
        ({"enum": []}, "empty"),
    ],
)
def test_what_cannot_be_followed_is_named(schema, cause):
    with pytest.raises(ValueError, match=cause):
        Compiler().compile(schema)
