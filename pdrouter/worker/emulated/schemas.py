"""Makes up JSON values that a schema allows.

Whether a schema can be followed is settled once, when it is compiled. An optional property or an
alternative that cannot be is left out.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from fractions import Fraction
from random import Random
from typing import Annotated, Any
from uuid import UUID

import msgspec
from msgspec import UNSET, Meta, Struct

from pdrouter.worker.emulated.language import SPELLINGS
from pdrouter.worker.engine.grammar import Schema

Maker = Callable[[Random], object]
Count = Annotated[int, Meta(ge=0)]

MAX_VALUES = 1 << 16  # A word of a string counts as one.
MAX_DEPTH = 32
UNSUPPORTED = frozenset(
    [
        "$dynamicRef",
        "contains",
        "dependencies",
        "dependentRequired",
        "dependentSchemas",
        "if",
        "maxProperties",
        "minProperties",
        "not",
        "pattern",
        "patternProperties",
    ]
)
ANNOTATIONS = frozenset(
    ["$comment", "$defs", "$schema", "default", "description", "examples", "title"]
)
FORMATS: dict[str, Maker] = {
    "date": lambda random: f"20{random.randint(10, 99)}-01-{random.randint(10, 28)}",
    "time": lambda random: f"12:{random.randint(10, 59)}:00Z",
    "date-time": lambda random: f"{FORMATS['date'](random)}T{FORMATS['time'](random)}",
    "duration": lambda random: f"PT{random.randint(1, 59)}M",
    "hostname": lambda random: f"{random.choice(SPELLINGS)}.example",
    "email": lambda random: f"{random.choice(SPELLINGS)}@example.com",
    "uri": lambda random: f"https://example.com/{random.choice(SPELLINGS)}",
    "uuid": lambda random: str(UUID(int=random.getrandbits(128), version=4)),
    "ipv4": lambda random: f"192.0.2.{random.randint(1, 254)}",
    "ipv6": lambda random: f"2001:db8::{random.randint(1, 9999)}",
}


class Unfollowable(ValueError):
    pass


class Keywords(Struct, rename="camel"):
    type: str | list[str] | None = None
    const: Any = UNSET
    enum: list[Any] | None = None
    properties: dict[str, Any] | None = None
    required: list[str] = []
    additional_properties: Any = True
    property_names: Any = None
    items: Any = True
    prefix_items: list[Any] = []
    min_items: Count = 0
    max_items: Count | None = None
    unique_items: bool = False
    format: str = ""
    min_length: Count = 0
    max_length: Count | None = None
    minimum: int | float | None = None
    maximum: int | float | None = None
    exclusive_minimum: int | float | None = None
    exclusive_maximum: int | float | None = None
    multiple_of: Annotated[float, Meta(gt=0)] | None = None


class Place(Struct, frozen=True):
    """Where in the document a schema applies."""

    references: tuple[str, ...] = ()  # Those being expanded, which must not be again.
    copies: int = 1  # The most values that it can make, in the arrays around it.
    depth: int = 0


class Compiler:
    """One for a request, so that all its schemas share one limit. Raises only ValueError."""

    def __init__(self) -> None:
        self._room = MAX_VALUES
        self._root: Schema = {}

    def compile(self, schema: Schema) -> Maker:
        self._root = schema
        return self._maker(schema, Place(("#",)))

    def _maker(self, schema: object, place: Place) -> Maker:
        self._spend(place.copies)
        place = Place(place.references, place.copies, place.depth + 1)
        if place.depth > MAX_DEPTH:
            raise Unfollowable(f"it nests deeper than {MAX_DEPTH} levels")
        if schema is False:
            raise Unfollowable("it allows no value")
        rest = {} if schema is True else dict(msgspec.convert(schema, Schema))
        if "$ref" in rest:
            return self._reference(msgspec.convert(rest.pop("$ref"), str), rest, place)
        if parts := msgspec.convert(rest.pop("allOf", []), list[Any]):
            return self._maker(self._merged(parts[0], rest | {"allOf": parts[1:]}), place)
        for key in ("anyOf", "oneOf"):
            if key in rest:
                options = msgspec.convert(rest.pop(key), list[Any])
                return self._any_of(options, rest, place)
        if unsupported := UNSUPPORTED & rest.keys():
            raise Unfollowable(f"the emulated worker cannot follow `{min(unsupported)}`")
        return self._plain(rest, place)

    def _spend(self, values: int) -> None:
        self._room -= values
        if self._room < 0:
            raise ValueError(f"it asks for over {MAX_VALUES} values")

    def _reference(self, pointer: str, rest: Schema, place: Place) -> Maker:
        if pointer in place.references:
            raise Unfollowable(f"{pointer[:100]!r} always contains itself")
        inside = Place((*place.references, pointer), place.copies, place.depth)
        return self._maker(self._merged(self._target(pointer), rest), inside)

    def _target(self, pointer: str) -> object:
        found: Any = {"#": self._root}
        try:
            for step in pointer.split("/"):
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"{pointer[:100]!r} names nothing in it") from None
        return found

    def _merged(self, schema: object, other: Schema) -> object:
        """A schema that asks for what both do."""
        if not isinstance(schema, dict):
            return other if schema is True else schema
        self._spend(len(schema) + len(other))
        both = schema | other
        for key in schema.keys() & other.keys() - ANNOTATIONS:
            first, second = schema[key], other[key]
            if key in ("required", "allOf") and type(first) is type(second) is list:
                both[key] = first + second
            elif key == "properties" and type(first) is type(second) is dict:
                shared = first.keys() & second.keys()
                both[key] = first | second | {k: {"allOf": [first[k], second[k]]} for k in shared}
            elif key == "$ref":
                both["allOf"] = [{key: first}, {"allOf": both.get("allOf", [])}]
            elif first != second:
                raise Unfollowable(f"the emulated worker cannot follow two of `{key[:40]}` at once")
        return both

    def _any_of(self, options: Iterable[object], rest: Schema, place: Place) -> Maker:
        makers, problem = [], Unfollowable("it allows no value")
        for option in options:
            try:
                makers.append(self._maker(self._merged(option, rest), place))
            except Unfollowable as error:
                problem = error
        if not makers:
            raise problem
        return lambda random: random.choice(makers)(random)

    def _plain(self, schema: Schema, place: Place) -> Maker:
        words = msgspec.convert(schema, Keywords)
        values = words.enum if words.const is UNSET else [words.const]
        if values is not None:
            if not values:
                raise Unfollowable("an `enum` is empty")
            self._spend(place.copies * max(len(msgspec.json.encode(v)) for v in values) // 4)
            return lambda random: random.choice(values)
        if isinstance(words.type, list):
            del schema["type"]
            return self._any_of([{"type": name} for name in words.type], schema, place)
        return self._typed(words, place)

    def _typed(self, words: Keywords, place: Place) -> Maker:
        match words.type or ("object" if words.properties else "string"):
            case "object":
                return self._object(words, place)
            case "array":
                return self._array(words, place)
            case "string":
                self._spend(place.copies * words.min_length // 4)
                return _string(words)
            case "integer" | "number":
                return _number(words)
            case "boolean":
                return lambda random: random.random() < 0.5
            case "null":
                return lambda random: None
        raise ValueError(f"{str(words.type)[:40]!r} is no type")

    def _object(self, words: Keywords, place: Place) -> Maker:
        is_free = words.properties is None and words.property_names is None
        others = [*words.required, *(["answer"] if is_free else [])]
        schemas = dict(words.properties or {})
        schemas |= {name: words.additional_properties for name in others if name not in schemas}
        makers, required = {}, set(words.required)
        for name, schema in schemas.items():
            self._spend(place.copies * len(name) // 4)
            with suppress(*(() if name in required else (Unfollowable,))):
                makers[name] = self._maker(schema, place)
        return lambda random: {name: make(random) for name, make in makers.items()}

    def _array(self, words: Keywords, place: Place) -> Maker:
        first = [self._maker(item, place) for item in words.prefix_items[: words.max_items]]
        fewest = max(words.min_items - len(first), 0)
        # Arrays within arrays stay short, as their lengths multiply.
        most = max(fewest, 0 if first else 1 if words.unique_items or place.copies > 3 else 3)
        if words.max_items is not None:
            most = min(most, words.max_items - len(first))
        if fewest > most:
            raise Unfollowable("`minItems` is over `maxItems`")
        if words.unique_items and len(first) + fewest > 1:
            raise Unfollowable("the emulated worker cannot follow `uniqueItems`")
        inside = Place(place.references, place.copies * max(most, 1), place.depth)
        with suppress(*(() if fewest else (Unfollowable,))):
            item, least = self._maker(words.items, inside), max(fewest, min(most, 1))
            return lambda random: [
                make(random) for make in first + [item] * random.randint(least, most)
            ]
        return lambda random: [make(random) for make in first]


def _string(words: Keywords) -> Maker:
    if words.format in FORMATS:
        return FORMATS[words.format]
    if words.max_length is not None and words.max_length < words.min_length:
        raise Unfollowable("`minLength` is over `maxLength`")

    def make(random: Random) -> str:
        count = words.min_length // 4 + random.randint(1, 4)
        return " ".join(random.choices(SPELLINGS, k=count))[: words.max_length]

    return make


def _number(words: Keywords) -> Maker:
    """A multiple of a step, of which a number with no `multipleOf` takes the largest that fits."""
    steps: Iterable[Fraction] = (Fraction(1, 4**power) for power in range(1, 32))
    if words.multiple_of or words.type == "integer":
        step = Fraction(str(words.multiple_of or 1))
        steps = [Fraction(step.numerator) if words.type == "integer" else step]
    for step in steps:
        lows = _multiples(step, words.minimum, words.exclusive_minimum)
        highs = _multiples(-step, words.maximum, words.exclusive_maximum)
        highs = [-factor for factor in highs]
        low = max([*lows, min([0, *highs])])  # As near to zero as the bounds allow.
        high = min([*highs, low + 99])
        if low <= high:
            kind = int if step.denominator == 1 else float
            return lambda random: kind(step * random.randint(low, high))
    raise Unfollowable("no number is within its bounds")


def _multiples(step: Fraction, inclusive: float | None, exclusive: float | None) -> list[int]:
    """The least factors of `step` that reach the one bound, and that pass the other."""
    reach = [] if inclusive is None else [math.ceil(Fraction(str(inclusive)) / step)]
    return reach + ([] if exclusive is None else [math.floor(Fraction(str(exclusive)) / step) + 1])
