"""Reads a YAML file into a msgspec Struct. Every refusal names the line and the key.

The YAML is walked beside the schema, so `no` and `1.10` stay text where text is due.
"""

import difflib
import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect as schema

from pdrouter.files.text import read_text
from pdrouter.files.yaml_nodes import compose

VARIABLE = re.compile(r"\$\{(\w+)\}|\$\{")
NUMBER = re.compile(r"[+-]?(\d[\d_]*(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NULL_TAG = "tag:yaml.org,2002:null"
MERGE_TAG = "tag:yaml.org,2002:merge"
NO_VALUE = "it has no value. Give one, or take the line out"
# Marks a list or a section that must not be left blank, nor have a blank entry.
NEVER_BLANK = msgspec.Meta(extra={"never_blank": True})

KeyPath = tuple[str | int, ...]
Content = TypeVar("Content")

_short = reprlib.Repr()
_short.maxstring = 80


@dataclass(frozen=True)
class Format:
    """What differs between the kinds of file."""

    newest_version: int  # Every version from 1 to this one is read.
    max_bytes: int  # Also with its aliases written out.
    aliases: bool = False
    blank_is_default: bool = False  # Or it is refused, since a template may have left it.
    environment: Mapping[str, str] | None = None  # For `${NAME}`.
    lower_case: Collection[str] = ()  # The keys whose text has no case.
    # For each Struct that a name may stand for, what loads it.
    named: Mapping[type, Callable[[str], object]] = field(default_factory=dict)


class YamlFile:
    def __init__(self, path: Path, form: Format) -> None:
        """Raises OSError, or ValueError with the cause."""
        self._form = form
        self._lines: dict[KeyPath, int] = {}
        self._expanded = 0
        self._root = compose(read_text(path, form.max_bytes), form.max_bytes, form.aliases)

    def read(self, kind: type[Content], **defaults: object) -> Content:
        """Raises ValueError."""
        pairs = self._top()
        # First, because a later version's keys would all be reported as unknown.
        version = self._version(pairs.pop("version", None))
        struct = schema.type_info(kind)
        assert isinstance(struct, schema.StructType)
        if any(known.name == "version" for known in struct.fields):
            defaults["version"] = version
        content: Content = self._section(pairs, struct, (), defaults)
        return content

    def version(self) -> int:
        """Raises ValueError."""
        return self._version(self._top().get("version"))

    def _top(self) -> dict[str, yaml.Node]:
        return self._pairs(self._root, ()) if isinstance(self._root, yaml.MappingNode) else {}

    def has(self, *path: str | int) -> bool:
        return path in self._lines

    def refusal(self, path: KeyPath, problem: object) -> ValueError:
        known = next((path[:n] for n in range(len(path), 0, -1) if path[:n] in self._lines), None)
        if known is None:
            return ValueError(str(problem))
        steps = (f"[{s}]" if isinstance(s, int) else f".{_short.repr(s)[1:-1]}" for s in path)
        return ValueError(f"line {self._lines[known]}, `{''.join(steps)[1:]}`: {problem}")

    def _version(self, node: yaml.Node | None) -> int:
        newest = self._form.newest_version
        versions = {text: n for n in range(1, newest + 1) for text in (f"{n}", f"{n}.0")}
        lines = " or ".join(f"`version: {n}`" for n in range(1, newest + 1))
        if not isinstance(node, yaml.ScalarNode):
            raise ValueError(f"it must be a YAML mapping with {lines}")
        if (text := node.value.strip()) not in versions:
            problem = f"this pdrouter reads {lines}, not {_short.repr(text)}. Upgrade it"
            raise self.refusal(("version",), problem)
        return versions[text]

    def _pairs(self, node: yaml.Node, path: KeyPath) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            raise self.refusal(path, "expected `key: value` lines here")
        merged: dict[str, yaml.Node] = {}
        own: dict[str, yaml.Node] = {}
        lines = {}
        for key_node, item in node.value:
            if key_node.tag == MERGE_TAG:
                for source in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    for key, value in self._pairs(source, path).items():
                        merged.setdefault(key, value)
                continue
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode):
                raise ValueError(f"line {line}: a key must be a single word")
            key = _spelled(key_node.value)
            lines[(*path, key)] = line
            if key in own:
                self._lines |= lines
                raise self.refusal((*path, key), "this key is given twice")
            own[key] = item
        self._lines |= lines
        return merged | own

    def _section(
        self,
        pairs: dict[str, yaml.Node],
        kind: schema.StructType,
        path: KeyPath,
        defaults: dict[str, object],
    ) -> Any:
        fields = {known.name: known for known in kind.fields}
        section = dict(defaults)
        for key, item in pairs.items():
            if key not in fields:
                close = difflib.get_close_matches(key[:80], fields, n=1)
                advice = f"Did you mean `{close[0]}`" if close else f"Known: {', '.join(fields)}"
                raise self.refusal((*path, key), f"unknown key. {advice}")
            if not self._is_left_out(item, fields[key].type, (*path, key)):
                section[key] = self._value(item, fields[key].type, (*path, key))
        for name, known in fields.items():
            if known.required and name not in section:
                raise self.refusal(path, f"`{name}` is missing")
        try:
            return msgspec.convert(section, kind.cls)
        except msgspec.ValidationError as error:
            raise self.refusal(path, error) from None

    def _is_left_out(self, node: yaml.Node, kind: schema.Type, path: KeyPath) -> bool:
        """Whether a key with no value stands for its default. Raises ValueError if it may not."""
        if not _is_blank(node):
            return False
        members = kind.types if isinstance(kind, schema.UnionType) else (kind,)
        says_none = node.value.strip() and any(isinstance(m, schema.NoneType) for m in members)
        is_group = isinstance(members[0], schema.StructType | schema.ListType | schema.DictType)
        if says_none or is_group or self._form.blank_is_default:
            return True
        raise self.refusal(path, NO_VALUE)

    def _value(self, node: yaml.Node, kind: schema.Type, path: KeyPath) -> object:
        self._lines.setdefault(path, node.start_mark.line + 1)
        never_blank = False
        if isinstance(kind, schema.Metadata):
            never_blank, kind = kind.extra == NEVER_BLANK.extra, kind.type
        if isinstance(kind, schema.UnionType):
            kind = _member_for(node, kind)
        if isinstance(kind, schema.StructType):
            if isinstance(node, yaml.ScalarNode) and kind.cls in self._form.named:
                return self._form.named[kind.cls](node.value.strip())
            return self._section(self._pairs(node, path), kind, path, {})
        if isinstance(kind, schema.DictType):
            return {
                key: self._value(item, kind.value_type, (*path, key))
                for key, item in self._pairs(node, path).items()
                if not self._is_left_out(item, kind.value_type, (*path, key))
            }
        if isinstance(kind, schema.ListType):
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            kept = (item for item in items if never_blank or not _is_blank(item))
            return [self._value(item, kind.item_type, (*path, i)) for i, item in enumerate(kept)]
        if not isinstance(node, yaml.ScalarNode):
            raise self.refusal(path, "expected a single value here")
        if _is_blank(node):
            raise self.refusal(path, NO_VALUE)
        try:
            return _scalar(self._text(node, path), kind)
        except ValueError as error:
            raise self.refusal(path, error) from None

    def _text(self, node: yaml.ScalarNode, path: KeyPath) -> str:
        text: str = node.value
        if self._form.environment is not None:
            text = VARIABLE.sub(self._look_up, text)
        key = next(step for step in reversed(path) if isinstance(step, str))
        return text.strip().lower() if key in self._form.lower_case else text.strip()

    def _look_up(self, variable: re.Match[str]) -> str:
        if (name := variable[1]) is None:
            raise ValueError("write a variable as ${NAME}, with no default")
        if not (value := (self._form.environment or {}).get(name, "").strip()):
            raise ValueError(f"the environment variable {name[:80]} is not set")
        self._expanded += len(value)
        if self._expanded > self._form.max_bytes:
            raise ValueError(f"the variables add more than {self._form.max_bytes} characters")
        return value


def _spelled(word: str) -> str:
    return re.sub(r"[-\s]+", "_", word.strip().lower())


def _is_blank(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and (node.tag == NULL_TAG or not node.value.strip())


def _member_for(node: yaml.Node, union: schema.UnionType) -> schema.Type:
    members = [member for member in union.types if not isinstance(member, schema.NoneType)]
    wanted: type[schema.Type] = schema.StructType
    if isinstance(node, yaml.ScalarNode):
        wanted = schema.IntType if node.value.isdecimal() else schema.StrType
    elif isinstance(node, yaml.SequenceNode):
        wanted = schema.ListType
    return next((member for member in members if isinstance(member, wanted)), members[0])


def _scalar(text: str, kind: schema.Type) -> object:
    if isinstance(kind, schema.EnumType):
        return _choice(text, [member.value for member in kind.cls])
    if isinstance(kind, schema.LiteralType):
        return _choice(text, list(kind.values))
    if isinstance(kind, schema.IntType | schema.FloatType):
        return _number(text, kind)
    if isinstance(kind, schema.BoolType):
        if _spelled(text) not in TRUTHS:
            raise ValueError(f"{_short.repr(text)} is not true or false")
        return TRUTHS[_spelled(text)]
    assert isinstance(kind, schema.StrType)
    if len(text) > (kind.max_length or len(text)):
        raise ValueError(f"must be at most {kind.max_length} characters long")
    return text


def _choice(text: str, choices: list[Any]) -> object:
    by_spelling = {_spelled(str(choice)): choice for choice in choices}
    if _spelled(text) not in by_spelling:
        raise ValueError(f"{_short.repr(text)} is not one of: {', '.join(map(str, choices))}")
    return by_spelling[_spelled(text)]


def _number(text: str, kind: schema.IntType | schema.FloatType) -> float:
    whole = isinstance(kind, schema.IntType)
    number = float(text.replace("_", "")) if NUMBER.fullmatch(text) else None
    if number is None or (whole and not number.is_integer()):
        raise ValueError(f"{_short.repr(text)} is not a {'whole' if whole else 'plain'} number")
    if kind.gt is not None and number <= kind.gt:
        raise ValueError(f"must be above {kind.gt}")
    if kind.ge is not None and number < kind.ge:
        raise ValueError(f"must be at least {kind.ge}")
    if kind.le is not None and number > kind.le:
        raise ValueError(f"must be at most {kind.le:.15g}")
    return int(number) if whole else number
