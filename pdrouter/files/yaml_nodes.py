"""From YAML text to nodes, in time and memory that aliases cannot multiply."""

from dataclasses import dataclass

import yaml

MAX_VALUES = 100_000
MAX_DEPTH = 32


@dataclass(slots=True)
class _Size:
    """Of a node, with its aliases written out."""

    values: int = 1
    characters: int = 0
    depth: int = 0


def compose(text: str, max_characters: int, aliases: bool) -> yaml.Node | None:
    """Raises ValueError, which names the line and does not quote it: it may hold a key."""
    try:
        _check_size(text, max_characters, aliases)
        node: yaml.Node | None = yaml.compose(text, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        index = error.problem_mark.line if error.problem_mark else 0
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = _hint("".join(text.split("\n")[index : index + 1]))
        raise ValueError(f"line {index + 1}: not valid YAML: {problem}{hint}") from None
    except yaml.YAMLError:
        raise ValueError("it holds control characters") from None
    return node


def _hint(line: str) -> str:
    if line.lstrip(" ").startswith("\t"):
        return ". Indent with spaces, not tabs"
    return ". Inside [ ] or { }, put ${NAME} in quotes" if "${" in line else ""


def _check_size(text: str, max_characters: int, aliases: bool) -> None:
    """On the parser's events, before anything is built."""
    anchors: dict[str | None, _Size] = {}
    unclosed: list[tuple[str | None, _Size]] = [(None, _Size())]
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, _Size()))
            size = _Size(values=0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size = unclosed.pop()
            anchors[anchor] = size
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = size = _Size(characters=len(event.value))
        elif not isinstance(event, yaml.AliasEvent):
            continue
        elif not aliases:
            raise _refusal(event, "YAML aliases are not supported")
        elif event.anchor in anchors:
            size = anchors[event.anchor]
        else:
            raise _refusal(event, "an alias must come after the whole of what it names")
        parent = unclosed[-1][1]
        parent.values += size.values
        parent.characters += size.characters
        parent.depth = max(parent.depth, size.depth + 1)
        if len(unclosed) - 1 + size.depth > MAX_DEPTH:
            raise _refusal(event, f"it nests more than {MAX_DEPTH} deep")
        if parent.values > MAX_VALUES or parent.characters > max_characters:
            limits = f"{MAX_VALUES} values or {max_characters} characters"
            raise _refusal(event, f"it has more than {limits}, counting each use of an alias")


def _refusal(event: yaml.Event, problem: str) -> ValueError:
    assert event.start_mark is not None
    return ValueError(f"line {event.start_mark.line + 1}: {problem}")
