"""Events that differ from an earlier one only in their text.

Such an event means what that one did, and can hold no other field. So it needs no parsing.
"""

import re
from typing import NamedTuple

MAX_EVENT_BYTES = 640
# The inside of one JSON string that is not empty.
TEXT = re.compile(rb'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})++')
TEXT_FIELD = re.compile(
    rb'"(?:content|text|reasoning|reasoning_content|thinking|arguments|partial_json)": ?"(%b)"'
    % TEXT.pattern
)


class Template(NamedTuple):
    head: bytes
    tail: bytes

    def matches(self, event: bytes) -> bool:
        head, tail = self
        return (
            len(event) <= MAX_EVENT_BYTES
            and event.startswith(head)
            and event.endswith(tail)
            and TEXT.fullmatch(event, len(head), len(event) - len(tail)) is not None
        )


def template_of(event: bytes) -> Template | None:
    """The event's data must be valid JSON."""
    found = TEXT_FIELD.search(event) if len(event) <= MAX_EVENT_BYTES else None
    return Template(event[: found.start(1)], event[found.end(1) :]) if found else None
