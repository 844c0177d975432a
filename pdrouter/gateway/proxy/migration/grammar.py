"""Grammars that make a sampling engine write again what the client has, and then go on.

They are xgrammar's structural tags. For JSON, the rest is what its schema still allows.
"""

import json
import re
from typing import Any

from pdrouter.gateway.protocol.streams import Json
from pdrouter.gateway.proxy.migration.answer import CannotContinue

# A schema with any other keyword could be broken by the rest of a value that it applies to.
KEYWORDS = frozenset(
    {"$defs", "$schema", "additionalProperties", "const", "default", "definitions", "description"}
    | {"enum", "examples", "items", "properties", "required", "title", "type"}
)
TYPES = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
LITERALS: dict[str, list[object]] = {"boolean": [True, False], "null": [None]}
KEY = re.compile(r'\s*,?\s*("(?:[^"\\]|\\.)*")\s*:')
OPEN_NUMBER = re.compile(r"-?([0-9]+)(\.[0-9]*)?")
OPEN_STRING = re.compile(r'"(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+')
REST_OF_STRING = r'([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
SPACE: Json = {"type": "regex", "pattern": " ?"}
DECODER = json.JSONDecoder()


def text_from(begun: str) -> Json:
    return _sequence([_text(begun), {"type": "any_text"}])


def json_from(begun: str, schema: Json) -> Json:
    """Raises CannotContinue."""
    try:
        return _sequence([_text(begun), *(_Document(begun, schema).read(schema) or ())])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CannotContinue("its schema cannot be applied from the middle") from None


class _Document:
    def __init__(self, text: str, root: Json) -> None:
        self._text, self._at, self._root = text, 0, root

    def read(self, schema: Json) -> list[Json] | None:
        """What completes the next value, or None if it is whole. Raises ValueError."""
        if not (left := self._left()):
            return [SPACE, self._whole(schema)]
        number = OPEN_NUMBER.fullmatch(left)
        if not number and self._skip_value():
            return None
        kind = TYPES.get(left[0], "number")
        schema = self._branch(schema, kind)
        options = [schema["const"]] if "const" in schema else schema.get("enum", LITERALS.get(kind))
        if options is not None:
            texts = (json.dumps(option, ensure_ascii=False) for option in options)
            return [_any_of([[_text(t[len(left) :])] for t in texts if t.startswith(left)])]
        if number:
            digits = "+" if number[2] == "." else "{0}" if number[0].strip("-") == "0" else "*"
            fraction = r"(\.[0-9]+)?" if "number" in schema["type"] and not number[2] else ""
            return [{"type": "regex", "pattern": f"[0-9]{digits}{fraction}"}]
        if OPEN_STRING.fullmatch(left):
            return [{"type": "regex", "pattern": REST_OF_STRING}]
        self._at += 1
        return {"object": self._members, "array": self._items}[kind](schema)

    def _left(self) -> str:
        self._at = len(self._text) - len(self._text[self._at :].lstrip())
        return self._text[self._at :]

    def _skip_value(self) -> bool:
        try:
            self._at = DECODER.raw_decode(self._text, self._at)[1]
        except ValueError:
            return False
        return True

    def _members(self, schema: Json) -> list[Json]:
        """Grammars write them in the schema's order."""
        names, lead = list(schema["properties"]), ""
        while key := KEY.match(self._text, self._at):
            name, self._at, lead = json.loads(key[1]), key.end(), ", "
            names = names[names.index(name) + 1 :]
            if (rest := self.read(schema["properties"][name])) is not None:
                return rest + self._later_members(schema, names)
        left, ways = self._left(), []
        if left and lead:
            left, lead = left.removeprefix(",").lstrip(), ""
        for at, name in enumerate(names):
            if (member := f"{lead}{_key(name)}").startswith(left):
                value = self._whole(schema["properties"][name])
                later = self._later_members(schema, names[at + 1 :])
                space = [] if left else [SPACE]
                ways.append([*space, _text(member[len(left) :]), value, *later])
            if name in schema.get("required", ()):
                return [_any_of(ways)]
        return [_any_of(ways if self._left() else [*ways, [_text("}")]])]

    def _later_members(self, schema: Json, names: list[str]) -> list[Json]:
        parts = []
        for name in names:
            member = _sequence([_text(f", {_key(name)}"), self._whole(schema["properties"][name])])
            is_required = name in schema.get("required", ())
            parts.append(member if is_required else {"type": "optional", "content": member})
        return [*parts, _text("}")]

    def _items(self, schema: Json) -> list[Json]:
        item = schema["items"]
        more = {"type": "star", "content": _sequence([_text(", "), self._whole(item)])}
        if not self._left():
            return [
                {"type": "optional", "content": _sequence([self._whole(item), more])},
                _text("]"),
            ]
        while (rest := self.read(item)) is None and self._left():
            self._at += 1  # A comma.
        return [*(rest or ()), more, _text("]")]

    def _branch(self, schema: Any, kind: str) -> Json:
        """The one part of a schema that a value of this kind can fit."""
        [found] = self._branches(schema, {kind, "integer"} if kind == "number" else {kind})
        if not KEYWORDS.issuperset(found):
            raise ValueError
        return found

    def _branches(self, schema: Any, kinds: set[str]) -> list[Json]:
        if "$ref" in schema:
            _, folder, name = schema["$ref"].split("/")
            return self._branches(self._root[folder][name], kinds)
        if "anyOf" in schema:
            return [found for each in schema["anyOf"] for found in self._branches(each, kinds)]
        types = schema.get("type", list(kinds))
        return [schema] if kinds.intersection([types] if isinstance(types, str) else types) else []

    def _whole(self, schema: Json) -> Json:
        if '"$ref": "#"' in json.dumps(schema):
            raise ValueError  # It would name this part, and not the root.
        shared = {name: self._root[name] for name in ("$defs", "definitions") if name in self._root}
        return {"type": "json_schema", "json_schema": schema | shared}


def _key(name: str) -> str:
    return f"{json.dumps(name, ensure_ascii=False)}: "


def _text(value: str) -> Json:
    return {"type": "const_string", "value": value}


def _sequence(elements: list[Json]) -> Json:
    return {"type": "sequence", "elements": elements}


def _any_of(ways: list[list[Json]]) -> Json:
    if not ways:
        raise ValueError
    return {"type": "or", "elements": list(map(_sequence, ways))}
