"""What each column of a user's file means, by its name. Every format is read through these."""

import re
from collections.abc import Iterable, Mapping, Sequence

MAX_NAMES = 10_000  # That are remembered. A file may give each row new ones.
NAMES_SHOWN = 12
UNIT_WORDS = {
    "s": ("s", "sec", "secs", "seconds"),
    "ms": ("ms", "msec", "millis", "milliseconds"),
    "us": ("us", "usec", "micros", "microseconds"),
    "ns": ("ns", "nanos", "nanoseconds"),
}

# A role's names, the likeliest first. Letter case and punctuation do not count.
Vocabulary = Mapping[str, Sequence[str]]
Row = dict[str, object]  # The values that are not empty, by role.


def _with_units(names: str) -> list[str]:
    endings = ["", *(word for words in UNIT_WORDS.values() for word in words)]
    return [name + ending for name in names.split() for ending in endings]


TRACE: Vocabulary = {
    # A bare `time` comes late: beside one of the others, it is how long the request took.
    "time": _with_units("timestamp arrival_time arrived_at start_time created_at created time t"),
    "input": [
        *("input_length", "ContextTokens", "input_tokens", "prompt_tokens"),
        *("num_prefill_tokens", "Request tokens", "in"),
    ],
    "output": [
        *("output_length", "GeneratedTokens", "output_tokens", "completion_tokens"),
        *("num_decode_tokens", "Response tokens", "out"),
    ],
    "priority": ["priority"],
    "tier": ["service_tier"],
    "tenant": ["tenant", "tenant_id"],
    "hashes": ["hash_ids"],
    "block": ["block_size"],
    "session": ["session_id", "session", "conversation_id"],
    "cached": ["cached_tokens", "reused_tokens"],
    "turn": ["request"],
    "source": ["reused_from"],
    "think": ["think_s", "think_time"],
    "requests": ["requests"],
}
PROMPTS: Vocabulary = {
    "prompt": [
        *("prompt", "prompts", "text", "text_input", "question", "input", "instruction"),
        "messages",
    ],
    "conversation": ["conversations", "conversation"],
    "output": [
        *("output_tokens", "max_tokens", "max_completion_tokens", "max_output_tokens"),
        "output_length",
    ],
}


def plain(spelling: str) -> str:
    return re.sub(r"[\W_]+", "", spelling[:200]).lower()


def unit_in(name: str) -> str | None:
    """Of a column such as `t_s`, `timeMs` or `Time (ms)`."""
    ending = re.split(r"[\W_]|time|stamp", name.lower().rstrip(" )]"))[-1]
    return next((unit for unit, words in UNIT_WORDS.items() if ending in words), None)


class Columns:
    """Finds the roles in one file's records, and remembers which columns it used."""

    def __init__(self, vocabulary: Vocabulary, named: Mapping[str, str]) -> None:
        self.used: dict[str, str] = {}  # The role of each column that gave a value.
        self.seen: dict[str, None] = {}
        self.named = {plain(name): role for role, name in named.items()}
        self._known = {
            plain(name): (rank, role)
            for role, names in vocabulary.items()
            for rank, name in enumerate(names)
        }
        self._plans: dict[tuple[str, ...], list[tuple[str, str]]] = {}

    def roles(self, names: Iterable[str]) -> list[tuple[str, str]]:
        """Roles and their columns, the best first. `usage.prompt_tokens` goes by its last part."""
        found = []
        for name in names:
            for spelling in (plain(name), plain(name.rpartition(".")[2])):
                if spelling in self.named:
                    found.append((-1, 0, self.named[spelling], name))
                elif spelling in self._known:
                    found.append((name.count("."), *self._known[spelling], name))
                else:
                    continue
                break
        by_user = {role for depth, _, role, _ in found if depth < 0}
        return [
            (role, name)
            for depth, _, role, name in sorted(found)
            if depth < 0 or role not in by_user
        ]

    def pick(self, values: Mapping[str, object]) -> Row:
        names = tuple(values)
        if (plan := self._plans.get(names)) is None:
            plan = self.roles(names)
            # Another column of times has its own unit and start, so it cannot fill a gap.
            for other in [each for each in plan if each[0] == "time"][1:]:
                plan.remove(other)
            if len(self.seen) < MAX_NAMES and len(self._plans) < MAX_NAMES:
                self.seen.update(dict.fromkeys(names))
                self._plans[names] = plan
        row: Row = {}
        for role, name in plan:
            if role not in row and (value := values[name]) is not None and value != "":
                row[role] = value
                self.used[name] = role
        return row

    def column_of(self, role: str) -> str:
        return next((name for name, its in self.used.items() if its == role), "")

    def absent(self) -> set[str]:
        """The roles for which the user named a column that the file does not have."""
        spellings = {plain(part) for name in self.seen for part in (name, name.rpartition(".")[2])}
        return {role for name, role in self.named.items() if name not in spellings}

    def ignored(self, idle_roles: Sequence[str] = ()) -> str:
        """For a sentence. Columns in `idle_roles` were read, but had no effect."""
        names = [n for n in self.seen if n not in self.used or self.used[n] in idle_roles]
        return listed([name for name in names if name.strip()])


def listed(names: Sequence[str]) -> str:
    shown = [repr(name.strip()[:40])[1:-1] for name in names[:NAMES_SHOWN]]
    more = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
    return ", ".join(shown) + more
