"""Reads a YAML fleet file. Every refusal names the line and the key."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec
import yaml
from msgspec import inspect as schema

from pdrouter.config.settings import FORMAT_VERSION, BadSetting, Settings
from pdrouter.config.workers import check
from pdrouter.errors import UsageError
from pdrouter.files.text import read_text

MAX_FILE_BYTES = 1024 * 1024
MAX_VALUES = 100_000  # Aliases can make a small file expand without end.
VARIABLE = re.compile(r"\$\{(\w+)\}")
NUMBER = re.compile(r"[+-]?\d[\d_]*(\.\d*)?([eE][+-]?\d+)?", re.ASCII)
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NULL_TAG = "tag:yaml.org,2002:null"
MERGE_TAG = "tag:yaml.org,2002:merge"

KeyPath = tuple[str | int, ...]


def load(path: Path, environment: Mapping[str, str] = os.environ) -> Settings:
    reader = _Reader(environment)
    try:
        root = yaml.compose(_read_text(path), yaml.SafeLoader)
        _check_version(root)
        assert root is not None
        settings = msgspec.convert(reader.read(root, schema.type_info(Settings), ()), Settings)
        check(settings)
    except BadSetting as error:
        raise UsageError(f"{path}{reader.locate(error.path)}: {error}.") from None
    except yaml.MarkedYAMLError as error:
        # PyYAML's own text quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise UsageError(f"{path}, line {line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise UsageError(f"{path}: holds control characters, or nests too deeply.") from None
    return settings


def _read_text(path: Path) -> str:
    try:
        return read_text(path, MAX_FILE_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read the fleet file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"cannot read the fleet file {path}: {error}.") from None


def _check_version(root: yaml.Node | None) -> None:
    """First, because a later format's keys would all be reported as unknown."""
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    versions = [node.value for key, node in pairs if _spelled(str(key.value)) == "version"]
    if not versions:
        raise BadSetting((), f"a fleet file is a YAML mapping with `version: {FORMAT_VERSION}`")
    if versions[0] not in (str(FORMAT_VERSION), f"{FORMAT_VERSION}.0"):
        found = versions[0] if isinstance(versions[0], str) else "?"
        raise BadSetting(
            (), f"this pdrouter reads format version {FORMAT_VERSION}, not {found!r}. Upgrade it"
        )


def _spelled(word: str) -> str:
    return re.sub(r"[-\s]+", "_", word.strip().lower())


class _Reader:
    """Walks the YAML beside the schema, so that `no` and `1.10` stay text where text is due."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._lines: dict[KeyPath, int] = {}
        self._values = 0

    def locate(self, path: KeyPath) -> str:
        known = next((path[:n] for n in range(len(path), 0, -1) if path[:n] in self._lines), None)
        if known is None:
            return ""
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
        return f", line {self._lines[known]}, `{key[1:]}`"

    def read(self, node: yaml.Node, kind: schema.Type, path: KeyPath) -> object:
        self._lines.setdefault(path, node.start_mark.line + 1)
        self._count(path)
        if isinstance(kind, schema.UnionType):
            kind = _member_for(node, kind)
        if isinstance(kind, schema.StructType):
            return self._read_section(node, kind, path)
        if isinstance(kind, schema.DictType):
            pairs = self._pairs(node, path).items()
            return {key: self.read(item, kind.value_type, (*path, key)) for key, item in pairs}
        if isinstance(kind, schema.ListType):
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            filled = (item for item in items if item.tag != NULL_TAG)
            return [self.read(item, kind.item_type, (*path, i)) for i, item in enumerate(filled)]
        if not isinstance(node, yaml.ScalarNode):
            raise BadSetting(path, "expected a single value here")
        return _read_scalar(self._expand(node.value, path), kind, path)

    def _count(self, path: KeyPath) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            raise BadSetting(path, f"the file holds more than {MAX_VALUES} values")

    def _read_section(self, node: yaml.Node, kind: schema.StructType, path: KeyPath) -> object:
        fields = {field.name: field for field in kind.fields}
        section = {}
        for key, item in self._pairs(node, path).items():
            if key not in fields:
                close = difflib.get_close_matches(key, fields, n=1)
                advice = f"Did you mean `{close[0]}`" if close else f"Known: {', '.join(fields)}"
                raise BadSetting((*path, key), f"unknown key. {advice}")
            section[key] = self.read(item, fields[key].type, (*path, key))
        for name, field in fields.items():
            if field.required and name not in section:
                raise BadSetting(path, f"`{name}` is missing")
        return section

    def _pairs(self, node: yaml.Node, path: KeyPath) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            raise BadSetting(path, "expected `key: value` lines here")
        merged: dict[str, yaml.Node] = {}
        own: dict[str, yaml.Node] = {}
        for key_node, item in node.value:
            self._count(path)
            if key_node.tag == MERGE_TAG:
                for source in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    merged = self._pairs(source, path) | merged
                continue
            key = _spelled(key_node.value) if isinstance(key_node, yaml.ScalarNode) else "?"
            self._lines[(*path, key)] = key_node.start_mark.line + 1
            if key in own:
                raise BadSetting((*path, key), "this key is given twice")
            own[key] = item
        return {key: item for key, item in (merged | own).items() if item.tag != NULL_TAG}

    def _expand(self, text: str, path: KeyPath) -> str:
        def look_up(match: re.Match[str]) -> str:
            if not (value := self._environment.get(match[1], "").strip()):
                raise BadSetting(path, f"the environment variable {match[1]} is not set")
            return value

        return VARIABLE.sub(look_up, text).strip()


def _member_for(node: yaml.Node, union: schema.UnionType) -> schema.Type:
    members = [member for member in union.types if not isinstance(member, schema.NoneType)]
    wanted: type[schema.Type] = schema.StructType
    if isinstance(node, yaml.ScalarNode):
        wanted = schema.IntType if node.value.isdecimal() else schema.StrType
    return next((member for member in members if isinstance(member, wanted)), members[0])


def _read_scalar(text: str, kind: schema.Type, path: KeyPath) -> object:
    if isinstance(kind, schema.EnumType):
        by_spelling = {_spelled(member.value): member for member in kind.cls}
        if _spelled(text) not in by_spelling:
            choices = ", ".join(member.value for member in kind.cls)
            raise BadSetting(path, f"{text!r} is not one of: {choices}")
        return by_spelling[_spelled(text)]
    if isinstance(kind, schema.IntType | schema.FloatType):
        return _read_number(text, kind, path)
    if isinstance(kind, schema.BoolType):
        if _spelled(text) not in TRUTHS:
            raise BadSetting(path, f"{text!r} is not true or false")
        return TRUTHS[_spelled(text)]
    assert isinstance(kind, schema.StrType)
    shortest, longest = kind.min_length or 0, kind.max_length or MAX_FILE_BYTES
    if not shortest <= len(text) <= longest:
        raise BadSetting(path, f"must be {shortest} to {longest} characters long")
    return text


def _read_number(text: str, kind: schema.IntType | schema.FloatType, path: KeyPath) -> float:
    whole = isinstance(kind, schema.IntType)
    number = float(text.replace("_", "")) if NUMBER.fullmatch(text) else None
    if number is None or (whole and not number.is_integer()):
        raise BadSetting(path, f"{text!r} is not a {'whole' if whole else 'plain'} number")
    if kind.gt is not None and number <= kind.gt:
        raise BadSetting(path, f"must be above {kind.gt}")
    if kind.ge is not None and number < kind.ge:
        raise BadSetting(path, f"must be at least {kind.ge}")
    if kind.le is not None and number > kind.le:
        raise BadSetting(path, f"must be at most {kind.le:g}")
    return int(number) if whole else number
