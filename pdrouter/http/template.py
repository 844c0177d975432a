"""Events that differ from an earlier one only in their text, token ids and sequence number.

Such an event means what that one did, and can hold no other field. So it needs no parsing.
"""

import re
from typing import NamedTuple

MAX_EVENT_BYTES = 640
CHUNK_END = b"\n\n\r\n"  # Of an event, and of its HTTP chunk.
# The inside of one JSON string that is not empty.
TEXT = re.compile(rb'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})++')
NUMBER = re.compile(rb"0|[1-9][0-9]{0,17}")
NUMBERS = re.compile(rb"(?:%b)(?:, ?(?:%b))*+" % (NUMBER.pattern, NUMBER.pattern))
VALUES = (TEXT, NUMBER, NUMBERS)
# A group for each of those. A quotation mark after a backslash would be inside a string.
FIELD = re.compile(
    rb'"(?<=[{, ]")(?:'
    rb'(?:content|text|reasoning|reasoning_content|thinking|arguments|partial_json|delta)": ?"(%b)"'
    rb'|sequence_number": ?(%b)(?=[,}])'
    rb'|token_ids": ?\[(%b)\])' % tuple(value.pattern for value in VALUES)
)
TOKEN_IDS = re.compile(rb'("token_ids"(?<=[{, ]"token_ids"): ?)\[[0-9, ]*+\]')


class Template(NamedTuple):
    """An event is `head`, a piece and `tail`. A piece is values, with `gaps` between them."""

    head: bytes
    tail: bytes
    gaps: tuple[bytes, ...] = ()
    values: tuple[re.Pattern[bytes], ...] = (TEXT,)
    hides_ids: bool = False

    def event(self, piece: bytes) -> bytes:
        return self.head + piece + self.tail

    def merged(self, pieces: list[bytes]) -> bytes:
        """One event for these: their texts joined, their lists joined, and their last number."""
        lines = b"\n".join(pieces)
        for gap in sorted(self.gaps, key=len, reverse=True):
            lines = lines.replace(gap, b"\n")
        found, parts = lines.split(b"\n"), [self.head]
        for at, (value, after) in enumerate(zip(self.values, (*self.gaps, self.tail), strict=True)):
            own = found[at :: len(self.values)]
            parts += (
                own[-1] if value is NUMBER else (b"" if value is TEXT else b",").join(own),
                after,
            )
        return b"".join(parts)

    def extra_tokens(self, piece: bytes) -> int:
        """How many token ids it has beyond the first."""
        return piece.count(b",", piece.rfind(b"[") + 1) if self.values[-1] is NUMBERS else 0

    def fits(self, piece: bytes) -> bool:
        for gap, value in zip(self.gaps, self.values, strict=False):
            found, _, piece = piece.partition(gap)
            if not value.fullmatch(found):
                return False
        return self.values[-1].fullmatch(piece) is not None

    def apply(self, event: bytes) -> bytes | None:
        """What the client is sent for this event, if it fits."""
        head, tail = self.head, self.tail
        if (
            len(event) <= MAX_EVENT_BYTES
            and event.startswith(head)
            and event.endswith(tail)
            and self.fits(event[len(head) : len(event) - len(tail)])
        ):
            return without_ids(event) if self.hides_ids else event
        return None


Log = list[bytes | Template]  # Each template is followed by the pieces of events that fit it.


def template_of(event: bytes, hide_ids: bool = False) -> Template | None:
    """The event's data must be valid JSON."""
    if len(event) > MAX_EVENT_BYTES:
        return None
    fixed, values, at = [], [], 0
    for field in FIELD.finditer(event):
        group = field.lastindex or 0
        fixed.append(event[at : field.start(group)])
        values.append(VALUES[group - 1])
        at = field.end(group)
    if not values:
        return None
    hides_ids = hide_ids and TOKEN_IDS.search(event) is not None
    return Template(fixed[0], event[at:], tuple(fixed[1:]), tuple(values), hides_ids)


def without_ids(event: bytes) -> bytes:
    """As vLLM writes it when it is not asked for `token_ids`."""
    return TOKEN_IDS.sub(lambda ids: ids[1] + b"null", event)
